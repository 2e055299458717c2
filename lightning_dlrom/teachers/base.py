"""What teachers are made from, and what they do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from lightning_dlrom.assessment.scores import score, sizes
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.spectra import Spectrum, pod_of_few

# The floor of a relative error, as a share of the mean norm.
FLOOR = 0.05
# The most modes that a teacher works with, and the most states that they are found from.
MOST_MODES, MOST_STATES = 512, 1536


class Draws(NamedTuple):
    """Flat inputs, with the standard normal numbers that the law made each of."""

    inputs: Array
    normals: Array


class Labels(NamedTuple):
    """A teacher's flat solutions, NaN where it declines, and the CPU seconds that one takes it."""

    solutions: Array
    seconds: float


class Teacher(ABC):
    """A stand-in for the solver.

    Attributes:
        name: What the record of choices calls it.
    """

    name: str

    @abstractmethod
    def label(self, draws: Draws) -> Labels:
        """Its solution for each input."""


@dataclass(frozen=True)
class Evidence:
    """True solves. Teachers learn from the training split alone, and are judged on the validation split.

    Attributes:
        snapshots: The set.
        normals: The ξ of each of its rows.
        axes: The directions of ξ along which tangents were taken, one in each row.
        tangents: For some rows of the training split, the solution's change along each axis.
    """

    snapshots: Snapshots
    normals: Array
    axes: Array
    tangents: dict[int, Array]

    def rows(self, split: Split) -> Indices:
        """Those of a split."""
        return self.snapshots.inputs.splits[split]

    def draws(self, rows: Indices) -> Draws:
        """The inputs of some rows."""
        return Draws(self.snapshots.inputs.take(rows), self.normals[rows])

    def error(self, solutions: Array, rows: Indices) -> float:
        """The score of solutions for some rows."""
        outputs = self.snapshots.outputs
        true = outputs.take(rows)
        return score(sizes(outputs, solutions - true), sizes(outputs, true), FLOOR)

    @cached_property
    def basis(self) -> Spectrum:
        """The POD of the training solutions and their tangents, in a norm that weighs all fields equally."""
        return self._pod(self.snapshots.outputs.space.size)

    @cached_property
    def basis_of_states(self) -> Spectrum:
        """The same for the single states of trajectories."""
        space = self.snapshots.outputs.space
        return self.basis if space.times is None else self._pod(space.size // len(space.times))

    def _pod(self, size: int) -> Spectrum:
        outputs, train = self.snapshots.outputs, self.rows("train")
        norms = sizes(outputs, outputs.take(train))
        levels = np.maximum(norms, FLOOR * norms.mean() or 1.0)
        count = (len(train) + sum(map(len, self.tangents.values()))) * outputs.space.size // size
        blocks = []
        for row, level in zip(train.tolist(), levels, strict=True):
            samples = np.vstack([outputs.take(np.array([row])), *self.tangents.get(row, ())])
            blocks.append(_mixed(samples.reshape(-1, size), MOST_STATES / count, seed=row) / level)
        scaling = sp.diags_array(outputs.frame.weights[:size])
        return pod_of_few(
            np.vstack(blocks), sp.csr_array(scaling @ outputs.space.gram[:size, :size] @ scaling), MOST_MODES
        )


def _mixed(states: Array, share: float, seed: int) -> Array:
    """A share of as many rows, with about the same second moments: random mixtures, in which the large ones survive."""
    if share >= 1:
        return states
    count = int(np.ceil(share * len(states)))
    return np.random.default_rng(seed).standard_normal((count, len(states))) @ states / np.sqrt(count)
