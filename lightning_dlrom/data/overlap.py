"""Which rows of a second set have the same input as some of a first, up to rounding and to another mesh's error."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightning_dlrom.data.copies import MAX_MOVE
from lightning_dlrom.data.sampling import some_of
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.teachers.ridge import View

# Inputs that differ by less than this share of their spread are equal.
EQUAL = 1e-4
# They are copies below this share of the distance within which so many of the set's rows have another.
NEAR, CROWDED = 0.25, 0.05


class Overlap:
    """Measures how far inputs lie from those of a set, in units of its spread.

    Args:
        inputs: The set, as a training split.
        dofs: Whether each value counts; by default all do.
    """

    def __init__(self, inputs: Side, dofs: NDArray[np.bool_] | None = None) -> None:
        self._inputs, self._rows, self._dofs = inputs, inputs.splits["train"], True if dofs is None else dofs

    def _distances(self, others: Array) -> Iterator[Array]:
        """For each block of the set, a row for each of its inputs and a column for each of the others."""
        frame = self._inputs.frame
        view = View(np.where(self._dofs, others, frame.offset), frame)
        for block in self._inputs.blocks("train", size=256):
            yield np.sqrt(view(np.where(self._dofs, block, frame.offset)).squares)

    @cached_property
    def limit(self) -> float:
        """The distance below which two inputs are copies: much closer than the set's distinct inputs come."""
        some = self._inputs.take(some_of(self._rows, self._inputs.space.size))
        gaps = np.min([np.where(block > EQUAL, block, np.inf).min(axis=0) for block in self._distances(some)], axis=0)
        return max(EQUAL, NEAR * float(np.quantile(gaps, CROWDED))) if np.isfinite(gaps).all() else EQUAL

    def copies_of(self, others: Array) -> Indices:
        """The set's rows that are a copy of any of the others."""
        return self._rows[np.concatenate([block.min(axis=1) for block in self._distances(others)]) < self.limit]

    def nearest_to(self, others: Array) -> tuple[Indices, Array]:
        """For each of the others, the set's nearest row and its distance."""
        distances = np.vstack(list(self._distances(others)))
        return self._rows[distances.argmin(axis=0)], distances.min(axis=0)


def dofs_of_cases(inputs: Array, cases: Indices) -> NDArray[np.bool_]:
    """The values of an input that tell its case: those that vary between cases, and within none.

    >>> dofs_of_cases(np.array([[0.3, 0, 1], [0.3, 1, 1], [0.8, 0, 1]]), np.array([0, 0, 1]))
    array([ True, False, False])
    """
    _, first, inverse = np.unique(cases, return_index=True, return_inverse=True)
    return np.abs(inputs - inputs[first[inverse]]).max(axis=0) < MAX_MOVE * np.ptp(inputs, axis=0)
