"""What teachers are made from, and what they do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_dlrom.assessment.scores import score, sizes
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.spectra import Spectrum
from lightning_dlrom.teachers.modes import FLOOR, modes_of_samples, modes_of_states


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
        own_error: Its score on training solves that were each left out, if it knows that. One or two validation
            solves may be easy by chance.
        answered: Whether it answered at each of those.
    """

    name: str
    own_error = 0.0
    answered: tuple[bool, ...] = ()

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
        uniform: The entries of ξ that stand for uniform numbers.
    """

    snapshots: Snapshots
    normals: Array
    axes: Array
    tangents: dict[int, Array]
    uniform: tuple[int, ...] = ()

    @classmethod
    def of_values(cls, snapshots: Snapshots) -> "Evidence":
        """Solves with no tangents, whose ξ need not be known."""
        return cls(snapshots, np.empty((len(snapshots.inputs.rows), 0)), np.empty((0, 0)), {})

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
        return modes_of_samples(self.snapshots.outputs, self.tangents)

    @cached_property
    def basis_of_states(self) -> Spectrum:
        """The same for the single states of trajectories."""
        outputs = self.snapshots.outputs
        return self.basis if outputs.space.times is None else modes_of_states(outputs, self.tangents)
