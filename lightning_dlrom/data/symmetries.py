"""Checks a problem's symmetries against its solver. Workers import this, so it must not import PyTorch."""

import hashlib
import logging
from contextlib import suppress

from lightning_dlrom.data.repeatability import reproduces
from lightning_dlrom.data.store import Store, write_note
from lightning_dlrom.errors import StorageError
from lightning_dlrom.problems.base import Problem, Solver
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.problems.system import imbalance
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array

log = logging.getLogger(__name__)

# A symmetry is checked on so many snapshots. An image may be off by about a solver's tolerance.
SYMMETRY_CHECKS = 3
SYMMETRY_TOLERANCE, SYMMETRY_RESIDUAL = 1e-6, 1e-9


def add_symmetries(problem: Problem, snapshots: Snapshots, pool: SolverPool, store: Store) -> None:
    """Give the snapshots each of the problem's symmetries that the mesh and the solver have."""
    some = snapshots.inputs.splits["train"][:SYMMETRY_CHECKS]
    mu, u = snapshots.inputs.take(some), snapshots.outputs.take(some)
    for number, symmetry in enumerate(problem.symmetries(), 1):
        maps = symmetry.on(pool.input_space, pool.output_space)
        if maps is not None and _are_solutions(maps[0](mu), maps[1](u), pool, store):
            snapshots.inputs.symmetries.append(maps[0])
            snapshots.outputs.symmetries.append(maps[1])
        else:
            holder = "mesh" if maps is None else "solver"
            log.warning(
                "Symmetry %d of %s is not used: the %s does not have it.", number, type(problem).__name__, holder
            )


def _fit_their_equations(solver: Solver, inputs: Array, outputs: Array) -> bool:
    """Steady linear equations have one solution, so a residual of zero shows it without a solve."""
    system = solver.system
    if system is None or system.steps is not None or not system.is_affine:
        return False
    return all(imbalance(system, mu, u) < SYMMETRY_RESIDUAL for mu, u in zip(inputs, outputs, strict=True))


def _are_solutions(inputs: Array, outputs: Array, pool: SolverPool, store: Store) -> bool:
    """Whether the solver gives these outputs. The set remembers it, so that later runs need not solve."""
    note = {"confirmed": hashlib.sha256(inputs.tobytes() + outputs.tobytes()).hexdigest()}
    if note not in store.notes:
        is_shown = pool.has_system and all(pool.apply(_fit_their_equations, inputs, outputs))
        if not is_shown and not reproduces(pool, inputs, outputs, SYMMETRY_TOLERANCE):
            return False
        with suppress(StorageError):  # A read-only cache is checked each time.
            write_note(store.folder, note)
    return True
