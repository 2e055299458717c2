"""The project as it is installed: from a built wheel, and from a git URL."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, SMALL_DARCY, command, read_json


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_fit_runs_from_another_folder(source, tmp_path):
    for name in ("lightning_dlrom", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "clone")
    if source == "wheel":
        command("-m build --wheel --no-isolation --outdir dist clone")
        (target,) = Path("dist").glob("*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm all"):
            subprocess.run(["git", "-C", "clone", *step.split()], check=True)
        target = f"git+{(tmp_path / 'clone').as_uri()}"
    command(f"-m pip install --no-index --no-deps --no-build-isolation --target installed {target}")
    shutil.rmtree("clone")

    env = {"PYTHONPATH": str(tmp_path / "installed")}
    where = command("-c 'import lightning_dlrom, recipes; print(lightning_dlrom.__file__, recipes.__file__)'", env=env)
    assert all(path.startswith(env["PYTHONPATH"]) for path in where.stdout.split())
    command(f"-m recipes.darcy fit {SMALL_DARCY} --preset rough --trainer.max_steps 20 --run_dir run", env=env)
    assert read_json("run/metrics.json")["latent_dim"] == 16
    assert "advise" in command("installed/bin/dlrom --help", env=env).stdout
    assert Path("installed/recipes/sweeps/latent_dim.yaml").exists()


@pytest.mark.parametrize(
    ("commands", "installs"),
    [
        (["-m recipes.darcy fit", "my_problem.py fit", "-m lightning_dlrom fit"], ["."]),
        (["-m recipes.darcy fit", "-m recipes.darcy export", "-m recipes.darcy fit"], [".", ".[onnx]"]),
        (["-m recipes.darcy fit", "-m pytest -n 2", "-m recipes.darcy fit", "my_problem.py export"], [".", ".[dev]"]),
        (["-m mkdocs build", "-m pytest -k export"], [".[dev]"]),
    ],
)
def test_the_run_script_installs_only_what_each_command_needs(commands, installs):
    shutil.copytree(ROOT / "scripts", "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    # In place of Python, a program that writes down its arguments.
    python = Path(".venv/bin/python")
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$@" >> calls\n')
    python.chmod(0o755)
    for arguments in commands:
        subprocess.run(["scripts/run", *arguments.split()], check=True)
    calls = Path("calls").read_text().splitlines()
    assert [call.split()[-1] for call in calls if call.startswith("-m pip install")] == installs
    assert [call for call in calls if not call.startswith("-m pip install")] == commands
