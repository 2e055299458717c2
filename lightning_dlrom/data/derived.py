"""Derived outputs, such as a drag or a stress: functions of an input and its solution, which take no solve."""

import logging
import tempfile
from dataclasses import replace

import numpy as np

from lightning_dlrom.data.store import Store, StoredRows
from lightning_dlrom.errors import StorageError
from lightning_dlrom.problems.derived import derive, describe_derived
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.snapshots import IN_MEMORY_BYTES, Side, Snapshots
from lightning_dlrom.spaces import Array, Indices, Space
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.hdf5 import read_tree, write_tree

log = logging.getLogger(__name__)

DERIVED = Format("record of derived outputs", 1)
FILE = "derived.h5"
# The file is built in memory.
MOST_STORED_BYTES = 2**31

_WITHOUT_SNAPSHOTS = "To learn them, fit with the problem's own solver, without --data.snapshots."


def add_derived(snapshots: Snapshots, pool: SolverPool) -> None:
    """Fill `snapshots.derived` for every row, and note in the set's origin by what `derived` it was filled."""
    snapshots.derived, signature = _derived(snapshots.inputs, snapshots.outputs, pool)
    if snapshots.derived:
        snapshots.origin["derived_signature"] = signature


def with_derived_labels(taught: Snapshots, pool: SolverPool) -> Snapshots:
    """A set with labels, and its derived outputs. A label that has none, as on a tangled mesh, leaves its split."""
    derived = _derived(taught.inputs, taught.outputs, pool, may_fail=True)[0]
    is_sound = np.all([np.isfinite(side.rows[:, 0]) for side in derived.values()], axis=0)
    splits = {name: rows[is_sound[rows]] for name, rows in taught.inputs.splits.items()}
    return replace(taught, derived=derived).with_splits(train=splits["train"], val=splits["val"])


def _derived(inputs: Side, outputs: Side, pool: SolverPool, may_fail: bool = False) -> tuple[dict[str, Side], str]:
    """The derived outputs of all rows by name, and the solver's signature of them."""
    first, count = np.arange(1), len(inputs.rows)
    [(spaces, signature)] = pool.apply(describe_derived, inputs.take(first), outputs.take(first))
    rows = {name: _allocate(count, space.size) for name, space in spaces.items()}
    row_bytes = 8 * sum(space.size for space in (inputs.space, outputs.space, *spaces.values()))
    for some in _stretches(count, max(pool.count, IN_MEMORY_BYTES // (4 * row_bytes))) if spaces else []:
        for name, values in derive(pool, inputs.take(some), outputs.take(some), may_fail).items():
            rows[name][some] = values
    return {name: Side(rows[name], space, inputs.splits) for name, space in spaces.items()}, signature


def _stretches(count: int, length: int) -> list[Indices]:
    return np.split(np.arange(count), range(length, count, length))


def _allocate(count: int, size: int) -> Array:
    """Room for rows: in a temporary file if they are too many for memory."""
    if 8 * count * size <= IN_MEMORY_BYTES:
        return np.empty((count, size))
    with tempfile.TemporaryFile() as file:  # The mapping outlives it.
        return np.memmap(file, np.float64, "w+", shape=(count, size))


def store_derived(store: Store, pool: SolverPool) -> None:
    """Keep the derived outputs of a whole set in its folder, for a fit on a machine that lacks the solver."""
    keyed = zip(("inputs", "outputs"), store.spaces, strict=True)
    inputs, outputs = (Side(StoredRows(store, key, store.indices), space, {}) for key, space in keyed)
    derived, signature = _derived(inputs, outputs, pool)
    if not derived and not (store.folder / FILE).exists():
        return
    if 8 * len(store.indices) * sum(side.space.size for side in derived.values()) > MOST_STORED_BYTES:
        log.warning("The derived outputs are too large to be stored with the set. %s", _WITHOUT_SNAPSHOTS)
        derived = {}
    stored = {name: {"rows": side.rows, "space": side.space.state()} for name, side in derived.items()}
    try:
        write_tree(store.folder / FILE, DERIVED, {"indices": store.indices, "signature": signature, "derived": stored})
    except StorageError as error:  # A read-only cache still serves its solves.
        log.warning("The derived outputs were not stored with the set. %s", error)


def add_stored_derived(snapshots: Snapshots, store: Store) -> None:
    """Give the snapshots of a whole set the derived outputs that `store_derived` kept, if any."""
    if not (store.folder / FILE).exists():
        return
    tree = read_tree(store.folder / FILE, DERIVED, "Delete that one file, and run `generate` again.")
    if np.array_equal(tree["indices"], store.indices):
        for name, one in tree["derived"].items():
            snapshots.derived[name] = Side(one["rows"], Space.from_state(one["space"]), snapshots.inputs.splits)
        snapshots.origin["derived_signature"] = tree["signature"]
    elif tree["derived"]:
        log.warning(
            "The set has grown since its derived outputs were stored, so they are left out. Run `generate` again."
        )
