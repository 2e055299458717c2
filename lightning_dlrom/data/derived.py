"""Derived outputs, such as a drag or a stress: functions of an input and its solution, which take no solve."""

import tempfile

import numpy as np

from lightning_dlrom.problems.derived import derive, describe_derived
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.snapshots import IN_MEMORY_BYTES, Side, Snapshots
from lightning_dlrom.spaces import Array, Indices


def add_derived(snapshots: Snapshots, pool: SolverPool) -> None:
    """Fill `snapshots.derived` for every row, and note in the set's origin by what `derived` it was filled."""
    inputs, outputs, count = snapshots.inputs, snapshots.outputs, len(snapshots.inputs.rows)
    first = np.arange(1)
    [(spaces, signature)] = pool.apply(describe_derived, inputs.take(first), outputs.take(first))
    if not spaces:
        return
    rows = {name: _allocate(count, space.size) for name, space in spaces.items()}
    row_bytes = 8 * sum(space.size for space in (inputs.space, outputs.space, *spaces.values()))
    for some in _stretches(count, max(pool.count, IN_MEMORY_BYTES // (4 * row_bytes))):
        for name, values in derive(pool, inputs.take(some), outputs.take(some)).items():
            rows[name][some] = values
    snapshots.derived = {name: Side(rows[name], space, inputs.splits) for name, space in spaces.items()}
    snapshots.origin["derived_signature"] = signature


def _stretches(count: int, length: int) -> list[Indices]:
    return np.split(np.arange(count), range(length, count, length))


def _allocate(count: int, size: int) -> Array:
    """Room for rows: in a temporary file if they are too many for memory."""
    if 8 * count * size <= IN_MEMORY_BYTES:
        return np.empty((count, size))
    with tempfile.TemporaryFile() as file:  # The mapping outlives it.
        return np.memmap(file, np.float64, "w+", shape=(count, size))
