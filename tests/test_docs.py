"""Runs the manual's examples as written, a page at a time.

A `python` block with a title is saved under that name, and any other is run. A `bash` block is run.
`console` blocks are for commands that need a full-size problem, an account or a cluster.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

BLOCK = re.compile(r'^```(python|bash)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PAGES = [path for path in sorted((ROOT / "docs").glob("*.md")) if BLOCK.search(path.read_text())]


def marks(page):
    return [pytest.mark.firedrake] if re.search(r"(Firedrake|TimeDependent)Problem\)", page.read_text()) else []


@pytest.mark.parametrize("page", [pytest.param(page, id=page.stem, marks=marks(page)) for page in PAGES])
def test_the_examples_run(page):
    env = {**os.environ, "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for language, title, code in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
            continue
        program = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
        done = subprocess.run([*program, code], env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, code + done.stderr[-3000:]
