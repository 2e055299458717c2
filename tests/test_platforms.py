"""Other systems than Linux with UTF-8."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_dlrom import Run
from tests.helpers import ROOT


def test_a_run_prints_to_a_stream_in_cp1252(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    with Run("run").open("advise"):
        print("‖u − Ψ(φ(μ))‖ ≤ 2 m², é")
    assert written.getvalue().decode("cp1252").strip() == "||u - Psi(phi(mu))|| <= 2 m², é"
    assert sys.stdout.errors == "strict"


def program(path, body):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(("system", "compiler"), [("Linux", "gcc"), ("Darwin", "clang")])
def test_the_firedrake_installer_names_gcc_and_its_library_on_linux_alone(system, compiler, tmp_path):
    Path("scripts").mkdir()
    shutil.copy(ROOT / "scripts/install-firedrake", "scripts")
    # Stand-ins for all that the script runs, in an environment that only needs its packages renewed.
    program("bin/uname", f"echo {system}")
    program("bin/micromamba", 'echo "$@" > packages')
    program("scripts/install", "")
    program(".firedrake/bin/python", f"echo {tmp_path}")
    for step in ("petsc", "firedrake"):
        Path(f".firedrake/.{step}-installed").touch()
    subprocess.run(["scripts/install-firedrake"], env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}, check=True)

    hook = Path("sitecustomize.py").read_text()
    compile(hook, "sitecustomize.py", "exec")
    assert f'"OMPI_CC", "{compiler}"' in hook
    assert ("libstdc++.so" in hook) == ("gcc=14" in Path("packages").read_text()) == (system == "Linux")
