"""What the benchmarks share: the recipes as their command lines configure them, and timed fits."""

import contextlib
import io
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_dlrom.assessment.errors import Figures, measure
from lightning_dlrom.cli.parser import CommandLine
from lightning_dlrom.report import Table
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array
from lightning_dlrom.workflows.compare import compare
from lightning_dlrom.workflows.fit import train
from lightning_dlrom.workflows.run import Run
from recipes import PRESETS

RESULTS = Path("runs/benchmarks")
# name: (recipe and options, the error figure that is its headline)
PROBLEMS = {
    "darcy": ("darcy", "relative"),
    "rough": ("darcy --preset rough", "relative"),
    "burgers": ("burgers", "normalized"),
    "inclusion": ("inclusion", "normalized"),
    "elasticity": ("elasticity", "relative"),
    "heat": ("heat", "relative"),
    "two-phase": ("darcy --preset fno", "relative"),
}

warnings.filterwarnings("ignore", module="pytorch_lightning")


def configured(line: str) -> tuple[Any, Any, dict[str, Any]]:
    """The model, the data and the Trainer's options of `python -m recipes.LINE fit`."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    recipe, *options = line.split()
    problem = getattr(import_module(f"recipes.{recipe}"), recipe.capitalize())
    parsed = CommandLine("fit", problem, PRESETS / recipe, recipe, [], options)
    return parsed.config_init["model"], parsed.config_init["data"], parsed.run.trainer_options


def timed_fit(model: Any, data: Any, options: dict[str, Any] | None = None, **limits: Any) -> float:
    """Train, and return the seconds taken, with compression and all set-up but without the snapshots."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(folder, {**(options or {}), "enable_progress_bar": False, **limits}, "disabled")
        return train(model, data, run, None)[0]


def ranking_of(model: Any, data: Any, options: dict[str, Any] | None = None) -> tuple[Any, list[dict[str, Any]]]:
    """The surrogate that `compare` keeps, and its ranking of the methods."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        kept = compare(model, data, Run(folder, {**(options or {}), "enable_progress_bar": False}, "disabled"))
        return kept, json.loads(Path(folder, "metrics.json").read_text())["ranking"]


def errors_of(predict: Callable[[Array], Array], snapshots: Snapshots, split: Split = "test") -> Figures:
    """The four figures of any map of flat rows."""
    return measure(snapshots, split, {"rom": lambda mu, u: predict(mu).reshape(u.shape)})["rom"]


def seconds_of(
    function: Callable[[], Any], at_least: float = 0.5, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The median time of a call, after one to warm up."""
    function()
    times: list[float] = []
    while sum(times) < at_least or len(times) < 3:
        start = clock()
        function()
        times.append(clock() - start)
    return float(np.median(times))


def show(name: str, header: list[str], rows: list[list[Any]]) -> None:
    """Print a table, and keep it under `runs/benchmarks`."""
    print(f"\n{name} ({torch.get_num_threads()} threads)\n{Table(header, rows)}", flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps([header, *rows], default=float))
