"""Whether a solver gives stored solutions again, as nearly as it repeats its own."""

import numpy as np

from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.spaces import Array, Space

# Differences below this share of a field's size are those of round-off and of iterative solvers.
ROUND_OFF = 1e-7
# A field that is zero but for round-off cannot be reproduced relative to its own size, but only to the largest one's.
ZERO_FIELD = 1e-13
# The solver's noise is measured on at least this many pairs of solves, and on twice as many before a refusal.
PAIRS = 4
# A difference may be from 1.5 to 10 times the largest between two repeats: the more their sizes vary, the more.
# Noise that is one random number for the whole solution passes 10 in about one check of 100,000.
LEAST_MARGIN, GREATEST_MARGIN = 1.5, 10.0


def reproduces(pool: SolverPool, inputs: Array, outputs: Array, tolerance: float = ROUND_OFF) -> bool:
    """Whether the solver gives these outputs for these inputs, field by field.

    If it does within the tolerance, that costs one solve for each. If not, they are solved again to measure how
    well the solver repeats itself, and the difference is judged against that.

    Args:
        pool: The solver.
        inputs: One row each.
        outputs: What it should give.
        tolerance: The relative difference that needs no further look.
    """
    if not len(inputs):
        return True
    solved, failures = pool.attempt(inputs)
    if failures:
        return False
    difference = np.sqrt(np.mean(_differences(solved, outputs, pool.output_space, tolerance) ** 2, axis=0))
    if (difference <= tolerance).all():
        return True

    noise = np.empty((0, len(difference)))
    while len(noise) < 2 * PAIRS:
        again, failures = pool.attempt(inputs)
        if failures:
            return False
        noise, solved = np.concatenate([noise, _differences(again, solved, pool.output_space, tolerance)]), again
        if not noise.any():
            return False
        if len(noise) >= PAIRS and (difference <= tolerance + _allowance(noise)).all():
            return True
    return False


def _differences(first: Array, second: Array, space: Space, tolerance: float) -> Array:
    """The root-mean-square difference, relative to the field's own, for each row and field."""
    floor = ZERO_FIELD / tolerance * np.abs(second).max(axis=1) + np.finfo(float).tiny

    def size(rows: Array) -> Array:
        return np.sqrt(np.mean(rows**2, axis=1))

    parts = [field.dofs.ravel() for field in space.fields.values()]
    return np.column_stack([size((first - second)[:, dofs]) / (size(second[:, dofs]) + floor) for dofs in parts])


def _allowance(noise: Array) -> Array:
    """For each field, the largest difference that is still like those between repeats."""
    largest, smallest = noise.max(axis=0), noise.min(axis=0)
    spread = np.minimum(largest / np.maximum(smallest, np.finfo(float).tiny), GREATEST_MARGIN)
    return largest * np.minimum(LEAST_MARGIN * spread**2, GREATEST_MARGIN)
