"""Small views of sets that may not fit in memory: a few whole rows, and a few numbers for every row."""

from collections.abc import Iterator

import numpy as np

from lightning_dlrom.snapshots import BLOCK_VALUES, Rows
from lightning_dlrom.spaces import Array, Indices, Space

# Enough rows to measure a spread or a correlation to about a tenth.
SAMPLE_ROWS = 128
# Rows of up to this many values are their own summary. Longer ones are averaged over about as many pieces.
SUMMARY_WIDTH = 16


def flat(rows: Rows, indices: Indices) -> Array:
    """The samples at increasing indices, as flat float64 rows."""
    return np.asarray(rows[indices], np.float64).reshape(len(indices), -1)


def blocks(rows: Rows, size: int) -> Iterator[tuple[Indices, Array]]:
    """A pass over all samples of `size` values each: the indices of a block, and its rows."""
    length = max(1, BLOCK_VALUES // size)
    for start in range(0, len(rows), length):
        indices = np.arange(start, min(start + length, len(rows)))
        yield indices, flat(rows, indices)


def some_of(indices: Indices, size: int) -> Indices:
    """A fixed random choice among indices, in increasing order, whose samples of `size` values fit in memory."""
    count = min(len(indices), SAMPLE_ROWS, max(16, 4 * BLOCK_VALUES // size))
    return np.sort(np.random.default_rng(0).choice(indices, count, replace=False))


def summaries(rows: Rows, space: Space) -> Array:
    """A few numbers for each sample, which agree where samples agree.

    Each is a mean over one piece of one field, with random weights, so that moving a feature changes it too.
    """
    if space.size <= SUMMARY_WIDTH:
        return flat(rows, np.arange(len(rows)))
    parts = [np.sort(field.dofs, axis=None) for field in space.fields.values()]
    if len(parts) > SUMMARY_WIDTH:
        parts = [np.concatenate(parts)]
    pieces = [piece for dofs in parts for piece in np.array_split(dofs, min(len(dofs), SUMMARY_WIDTH // len(parts)))]
    weights = np.random.default_rng(0).uniform(1, 2, space.size)

    def summarise(block: Array) -> Array:
        # Not a matrix product, whose round-off may depend on a row's place in its block.
        return np.column_stack([np.average(block[:, dofs], axis=1, weights=weights[dofs]) for dofs in pieces])

    return np.concatenate([summarise(block) for _, block in blocks(rows, space.size)])
