import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pytorch_lightning import Trainer

from lightning_dlrom import ArrayDataModule, ProblemDataModule
from lightning_dlrom.cli import main
from lightning_dlrom.executors import Workers
from recipes import PRESETS
from recipes.darcy import Darcy

ROOT = Path(__file__).parent.parent
SMALL_DARCY = "--problem.cells 8 --data.n_snapshots 400 --data.backend embedded --data.workers 1 --data.teacher none"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class InProcess(Workers):
    """Solves in a thread, which saves starting a process where the workers are not what is tested."""

    count = 1

    @contextmanager
    def start(self):
        with ThreadPoolExecutor(1) as pool:
            yield pool


def darcy_data(problem=None, n_snapshots=400, **options):
    return ProblemDataModule(
        problem or Darcy(8), n_snapshots, **{"backend": "embedded", "workers": InProcess(), **options}
    )


def bumps(count=120, size=40, seed=0):
    """Three parameters, and a smooth nonlinear field of them."""
    mu = np.random.default_rng(seed).uniform(size=(count, 3))
    x = np.linspace(0, 1, size)
    return mu, (1 + mu[:, :1]) * np.exp(-8 * (x - mu[:, 1:2]) ** 2) + mu[:, 2:] * x


def bump_data(**options):
    return ArrayDataModule(*bumps(), **options)


def trained(model, data, steps=100, **options):
    defaults = {
        "accelerator": "cpu",
        "num_sanity_val_steps": 0,
        "check_val_every_n_epoch": None,
        "val_check_interval": 50,
    }
    Trainer(max_steps=steps, **{**QUIET, **defaults, **options}).fit(model, data)
    return model


def cli(arguments, problem=None, presets=None):
    """Run a subcommand in this process, without W&B."""
    main(problem, presets and PRESETS / presets, [*shlex.split(arguments), "--wandb", "disabled"])


def darcy_cli(subcommand, arguments=""):
    cli(f"{subcommand} {SMALL_DARCY} {arguments}", Darcy, "darcy")


def start(arguments, env=None, **options):
    """Start a real Python process, in a session of its own."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **options}
    return subprocess.Popen(
        [sys.executable, *shlex.split(arguments)], env=env, text=True, start_new_session=True, **options
    )


def finish(process, check=True):
    out, err = process.communicate(timeout=150)
    assert not check or process.returncode == 0, out[-2000:] + err[-3000:]
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def command(arguments, check=True, **options):
    return finish(start(arguments, **options), check)


def read_json(path):
    return json.loads(Path(path).read_text())


def wandb_records(folder):
    """The records of the one offline run in a folder, as W&B's own reader gives them."""
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    lines = command(f"-m wandb leet inspect --json {path}", env={"WANDB_ERROR_REPORTING": "false"}).stdout.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def wandb_values(records, kind):
    """The last value of each key in the "history" or the "config" of some records."""
    if kind == "config":
        return next(record["run"]["config"]["update"] for record in records if record["type"] == "run")
    return {key: x for record in records if record["type"] == "history" for key, x in record["history"]["item"].items()}
