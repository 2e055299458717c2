"""Error against solves and against time. All runs on one core, and is timed by CPU time."""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import seconds_of, show, timed_fit
from benchmarks.few_solves.cases import Case, Fitted
from benchmarks.few_solves.intrusive import coarse_mesh, reduced_basis
from benchmarks.peers import KERNEL_PEERS, Predictor, fno, with_validation
from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array
from lightning_dlrom.teachers.axes import directions, leading_axes
from lightning_dlrom.uq import ReducedMap

# name: (recipe, solves)
CASES = {
    "darcy": ("darcy", 32),
    "rough": ("darcy --preset rough", 50),
    "helmholtz": ("helmholtz", 100),
    "flow": ("flow", 40),
    "heat": ("heat", 40),
    "elasticity": ("elasticity", 40),
    "convection": ("convection", 40),
    "invasion": ("invasion", 40),
    "cylinder": ("flow", 200),
    "cavity": ("flow --preset cavity", 200),
    "beam": ("beam", 200),
    "beam-3d": ("beam --preset 3d", 200),
    "wave": ("wave", 200),
    "hole": ("hole", 200),
}
QUERIES = 32


def _kernel(snapshots: Snapshots) -> Predictor:
    peer = KERNEL_PEERS["tuned kernel"]
    return peer.fit(with_validation(snapshots), 0.0, **peer.tuned(snapshots))


def _row(name: str, errors: dict[str, float], seconds: float, predict: Predictor, case: Case) -> list[Any]:
    inputs = case.test_set.inputs.take(np.arange(min(QUERIES, case.tests)))
    listed = ", ".join(f"{field} {error:.3g}" for field, error in errors.items())
    return [
        name,
        listed,
        round(seconds, 1),
        1e6 * seconds_of(lambda: predict(inputs), 0.1, time.process_time) / len(inputs),
    ]


def _ours(case: Case, fit: Fitted) -> list[Any]:
    snapshots = fit.data.load()
    labels = len(snapshots.inputs.rows) - len(snapshots.solved.inputs.rows)
    name = f"{fit.data.n_solves} solves; {fit.teacher}; {labels} labels; n = {fit.rom.latent_dim}"
    return _row(name, case.all_errors(fit.rom), fit.seconds, on_arrays(fit.rom.network), case)


def errors(name: str, solves: int | None, rivals: list[str]) -> None:
    """The default fit and its rivals on the same solves, whose time counts for all that use them."""
    line, usual = CASES[name]
    case, solves = Case(line), solves or usual
    fit = case.fitted(solves)
    rows, solved = [_ours(case, fit)], replace(fit.data.load().solved, derived={})
    solve_seconds = max(fit.solve_seconds - fit.data.teaching.get("seconds", {}).get("tangents", 0.0), 0.0)
    peers: dict[str, Callable[[], Predictor]] = {
        "kernel": partial(_kernel, solved),
        "fno": lambda: fno(
            with_validation(solved), fit.seconds - solve_seconds, 16, 16, 8, 1e-2, clock=time.process_time
        ),
        "pymor": partial(reduced_basis, case.problem, solved),
        "coarse": partial(coarse_mesh, case.problem, solved),
    }
    for rival in rivals:
        if rival == "values":
            rows.append(_ours(case, case.fitted(solves, teacher="none")))
            continue
        start = time.process_time() - solve_seconds * (rival != "coarse")
        predict = peers[rival]()
        seconds = time.process_time() - start
        rows.append(_row(rival, case.errors(predict), seconds, predict, case))
    show(f"few solves {name} {solves}", ["", "relative error %", "seconds", "µs a query"], rows)
    print(fit.data.load().choices.get("teacher"), fit.data.teaching)


def jacobian() -> None:
    """The surrogate's derivatives by the law's leading modes against the solver's, in the Frobenius norm."""
    case = Case("darcy")
    fit, solver, shares = case.fitted(32), case.problem.solver("firedrake"), []
    sampler, space = fit.data.problem.law().sampler(solver.input_space), solver.output_space
    axes = leading_axes(sampler, solver.input_space)
    for xi in np.random.default_rng(1).standard_normal((20, sampler.dimension)):
        mu, along = sampler(torch.from_numpy(xi[None])), directions(sampler, xi, axes)
        true = solver.differentiated(mu[0].numpy(), along)[1].values
        ours = torch.autograd.functional.jvp(fit.rom.network, mu.repeat(len(along), 1), torch.from_numpy(along))[1]
        shares.append(100 * np.linalg.norm(space.norm(ours.numpy() - true)) / np.linalg.norm(space.norm(true)))
    show("few solves jacobian", ["mean %", "worst %"], [[np.mean(shares), max(shares)]])


def time_to_accuracy(cells: int, solves: int, target: float = 0.2) -> None:
    """The 3D beam. True solves in their hundreds would take hours, so labels stand in for them in the rival."""
    case = Case(f"beam --preset 3d --problem.cells {cells}", tests=6)
    fit = case.fitted(solves)
    snapshots, each = fit.data.load(), (fit.solve_seconds - fit.data.teaching["seconds"]["tangents"]) / solves
    rows = [[f"{solves} solves and {fit.teacher}", max(case.errors(on_arrays(fit.rom.network)).values()), fit.seconds]]
    print(f"{snapshots.outputs.space.size} dofs, {each:.1f} s a solve; {snapshots.choices['teacher'].reason}")
    for count in (100, 140, 200, 280, 400, 560, 800):
        if count > len(snapshots.inputs.rows) or (len(rows) > 1 and rows[-1][1] <= target):
            break
        sides, model, start = (snapshots.inputs, snapshots.outputs), DLROM(), time.process_time()
        pairs = (side.take(np.arange(count)).reshape(count, *side.space.shape) for side in sides)
        timed_fit(model, ArrayDataModule(*pairs, spaces=tuple(side.space for side in sides)))
        seconds = count * each + time.process_time() - start
        rows.append([f"{count} values alone", max(case.errors(on_arrays(model.surrogate().network)).values()), seconds])
    show("few solves time", ["", "relative error %", "seconds"], rows)


def mean_field(cells: int, solves: int, labels: int, tolerance: float = 1e-3) -> None:
    """Darcy's mean by Sobol points through the surrogate, and how many solves they would take without it."""
    case = Case(f"darcy --problem.cells {cells}", tests=20)
    fit = case.fitted(solves, n_labels=labels)
    start, space, rng = time.process_time(), fit.rom.output_space, np.random.default_rng(0)
    reduced = ReducedMap.of(fit.rom, case.problem.joint_law().sampler(fit.rom.input_space))

    def mean_of(count: int) -> Array:
        return reduced.expand(
            np.concatenate([reduced.reduced(xi) for xi in reduced.points(count, rng)]).mean(axis=0)[None]
        )

    mean = mean_of(2**16)
    seconds, size = fit.seconds + time.process_time() - start, space.norm(mean)[0]
    # The surrogate's bias on true solves bounds the mean's error; Sobol's own is measured through the surrogate.
    bias, count = max(case.errors(on_arrays(fit.rom.network)).values()), 256
    while np.sqrt(np.mean([space.norm(mean_of(count) - mean) ** 2 for _ in range(16)])) > tolerance * size:
        count *= 2
    solver = case.problem.solver("firedrake")
    each = seconds_of(partial(solver, case.test_set.inputs.take(np.arange(1))[0]), clock=time.process_time)
    rows = [[f"ours, with a mean error of {bias:.2g}%", solves, seconds], ["Sobol points", count, count * each]]
    show(f"few solves mean {cells}", [f"{space.size} dofs, {each:.2f} s a solve", "solves", "seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*CASES, "jacobian", "time", "mean"])
    parser.add_argument("--solves", type=int)
    parser.add_argument("--labels", type=int, default=4096, help="the most, for `mean`")
    parser.add_argument("--cells", type=int, help="of the beam for `time`, and of Darcy for `mean`")
    parser.add_argument(
        "--rivals", nargs="*", default=["values", "kernel"], help="of values, kernel, fno, pymor, coarse"
    )
    options = parser.parse_args()
    del sys.argv[1:]  # PETSc would read them too.
    torch.set_num_threads(1)
    with threadpool_limits(1):
        if options.part == "jacobian":
            jacobian()
        elif options.part == "time":
            time_to_accuracy(options.cells or 5, options.solves or 8)
        elif options.part == "mean":
            mean_field(options.cells or 256, options.solves or 12, options.labels)
        else:
            errors(options.part, options.solves, options.rivals)
