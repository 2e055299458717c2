from pathlib import Path

import pytest

from tests.helpers import command

pytestmark = pytest.mark.firedrake


def test_petsc_warns_of_its_own_unused_options_and_not_of_ours():
    Path("mine.py").write_text("import firedrake\nfrom lightning_dlrom.cli import main\nmain()\n")
    done = command("mine.py --help --data.seed=3 --run_dir run", env={"PETSC_OPTIONS": "-ksp_misspelt"})
    left = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("Option left")]
    assert len(left) == 1
    assert "-ksp_misspelt" in left[0]
