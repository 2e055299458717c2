"""A solver's derived outputs, computed in its workers from pairs that are solved already."""

from contextlib import suppress
from functools import partial

import numpy as np

from lightning_dlrom.errors import DLROMError, SolverError
from lightning_dlrom.problems.base import Solver
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.spaces import Array, Space


def derive(pool: SolverPool, inputs: Array, outputs: Array, may_fail: bool = False) -> dict[str, Array]:
    """Each derived output by name, with a flat row for each pair of a flat input and its flat solution.

    With `may_fail`, a pair for which that raises gets NaN.
    """
    blocks = pool.apply(partial(derive_rows, may_fail=may_fail), inputs, outputs)
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def describe_derived(solver: Solver, inputs: Array, outputs: Array) -> tuple[dict[str, Space], str]:
    """The solver's derived spaces and signature. It may need a pair to learn them from."""
    derive_rows(solver, inputs, outputs)
    return solver.derived_spaces, solver.derived_signature


def derive_rows(solver: Solver, inputs: Array, outputs: Array, may_fail: bool = False) -> dict[str, Array]:
    """`derive` in one process."""
    found = [dict[str, Array]() for _ in inputs]
    for values, mu, u in zip(found, inputs, outputs, strict=True):
        with suppress(*[SolverError] * may_fail):
            values.update(_derive_one(solver, mu, u))
    return {
        name: np.array([one.get(name, np.full(space.size, np.nan)) for one in found], np.float64)
        for name, space in solver.derived_spaces.items()
    }


def _derive_one(solver: Solver, mu: Array, u: Array) -> dict[str, Array]:
    remedy = "Mend `derived`; that costs no solves."
    try:
        values = solver.derive(mu, u)
    except DLROMError:
        raise
    except Exception as error:  # Users' code may raise anything, and not all of it can be sent back.
        raise SolverError(f"The problem's `derived` raised {type(error).__name__}: {error}. {remedy}") from error
    sizes = {name: np.size(value) for name, value in values.items()}
    expected = {name: space.size for name, space in solver.derived_spaces.items()}
    if sizes != expected:
        raise SolverError(
            f"`derived` must give the same names and sizes for every sample, but gave {expected} and {sizes}. {remedy}"
        )
    for name, value in values.items():
        if not np.isfinite(value).all():
            raise SolverError(f"The derived output {name!r} is NaN or infinite for some solutions. {remedy}")
    return {name: np.ravel(value) for name, value in values.items()}
