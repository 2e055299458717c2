"""Fitting and measuring each contender on one problem."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.common import errors_of, ranking_of, seconds_of, timed_fit
from benchmarks.peers import KERNEL_PEERS, Predictor, Setting, fno, with_validation
from benchmarks.suite.problem import Problem
from benchmarks.suite.results import COARSE, COMPARE, OURS, Row
from lightning_dlrom import DLROM, ArrayDataModule

# By the dimensions of space. Those in 1D and 2D suit half a minute on a CPU, and 3D is sized for a step of like cost.
FNO_DEFAULTS = {
    1: {"modes": 32, "width": 24, "batch": 8},
    2: {"modes": 16, "width": 16, "batch": 8},
    3: {"modes": 8, "width": 12, "batch": 2},
}
FNO_RATE = 1e-2
# The timed batch of queries, and the least seconds for which it is repeated.
QUERIES, QUERY_SECONDS = 64, 0.1

Fitted = tuple[Predictor, dict[str, Any]]
"""A map of flat rows, and what is worth telling of it."""


@dataclass(frozen=True)
class Limits:
    """What a contender may spend.

    Attributes:
        seconds: For an FNO's steps.
        clock: Tells the time.
        trainer: Options of our Trainer. Any of them makes the fit another than the default one.
    """

    seconds: float
    clock: Callable[[], float]
    trainer: dict[str, Any]


def _ours(problem: Problem, data: ArrayDataModule, limits: Limits) -> Fitted:
    model = DLROM()
    timed_fit(model, data, limits.trainer)
    rom, shape = model.surrogate(), data.load().inputs.space.shape
    family = model.choices["answered_by"].value.replace("network", model.choices["reduced_map"].value)
    notes = {"n": rom.latent_dim, "family": family, **limits.trainer}
    return lambda rows: rom(rows.reshape(-1, *shape)), notes


def _compare(problem: Problem, data: ArrayDataModule, limits: Limits) -> Fitted:
    (rom, ranking), shape = ranking_of(DLROM(), data, limits.trainer), data.load().inputs.space.shape
    errors = {row["method"]: row["test"]["relative"] for row in ranking}
    return lambda rows: rom(rows.reshape(-1, *shape)), {"kept": ranking[0]["method"], **errors}


def _fno(shrink: int, problem: Problem, data: ArrayDataModule, limits: Limits) -> Fitted:
    snapshots = with_validation(data.load())
    space = snapshots.outputs.space
    shape = None if space.cells is not None else space.shape[-problem.dimensions :]
    setting: Setting = dict(FNO_DEFAULTS[len(shape) if shape else space.field().nodes.shape[1]])
    setting["modes"] //= shrink
    setting["batch"] //= shrink
    options: Setting = {"lr": FNO_RATE, "shape": shape, "periodic": problem.periodic, "clock": limits.clock}
    return fno(snapshots, limits.seconds, **setting, **options), setting


def _kernel_peer(label: str, problem: Problem, data: ArrayDataModule, limits: Limits) -> Fitted:
    peer, snapshots = KERNEL_PEERS[label], data.load()
    setting = peer.tuned(snapshots)
    with warnings.catch_warnings(action="ignore"):
        return peer.fit(with_validation(snapshots), limits.seconds, **setting), setting


def _coarse(problem: Problem, data: ArrayDataModule, limits: Limits) -> Fitted:
    shape, solve = data.load().inputs.space.shape, problem.coarse
    assert solve is not None
    return lambda rows: solve(rows.reshape(-1, *shape)), {}


# Ours comes first, since the FNOs get its seconds.
CONTENDERS: dict[str, Callable[[Problem, ArrayDataModule, Limits], Fitted]] = {
    OURS: _ours,
    "FNO": partial(_fno, 1),
    # Half the modes and half the batch: fewer weights for a small set to determine, and more steps.
    "small FNO": partial(_fno, 2),
    **{label: partial(_kernel_peer, label) for label in ("tuned kernel", "EZyRB POD-RBF", "pyMOR")},
    COARSE: _coarse,
    COMPARE: _compare,
}


def measured(contender: str, problem: Problem, count: int, limits: Limits) -> Row:
    """Fit a contender on `count` snapshots and test it. Its time runs from loaded snapshots to a finished map."""
    # Each contender loads its own set, and so pays for its own statistics.
    data = problem.datamodule(count)
    snapshots = data.load()
    torch.manual_seed(0)
    start = limits.clock()
    predict, notes = CONTENDERS[contender](problem, data, limits)
    seconds = limits.clock() - start
    queries = snapshots.inputs.take(snapshots.inputs.splits["test"][:QUERIES])
    return Row(
        problem=problem.name,
        count=count,
        contender=contender,
        error=errors_of(predict, snapshots)["relative"],
        seconds=seconds,
        query_seconds=seconds_of(lambda: predict(queries), QUERY_SECONDS) / len(queries),
        threads=torch.get_num_threads(),
        notes=notes,
    )
