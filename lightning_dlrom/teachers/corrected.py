"""A teacher that corrects the solutions c of a cheaper solver by the few true ones: u ≈ ρ T c + δ(c, μ).

T interpolates into the true solutions' space, ρ is a factor for each field, and δ is a kernel regression. Where no T
exists, δ relates the two alone.
"""

from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from lightning_dlrom.assessment.scores import sizes
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Side
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.teachers.base import Draws, Labels, Teacher
from lightning_dlrom.teachers.carrying import Carrier, carrier
from lightning_dlrom.teachers.modes import FLOOR
from lightning_dlrom.teachers.ridge import Ridge, as_side, at_most

# The fewest and the most true solves that a correction learns from.
FEWEST_PAIRS, MOST_PAIRS = 2, 512
# A cheap solution has blown up if it is so many times farther from the median one than is usual.
BLOWN_UP = 100.0


class CheapSolver(ABC):
    """A cheaper and less accurate source of solutions.

    Attributes:
        name: What the record of choices calls it.
        space: That of its solutions.
    """

    name: str
    space: Space

    @abstractmethod
    def __call__(self, inputs: Array) -> Labels:
        """Its solutions for flat inputs of the true problem."""


class Correction:
    """The map from inputs and cheap solutions to true ones.

    Args:
        inputs: Those of some true solves, as a training split.
        cheap: Their cheap solutions.
        outputs: Their true ones.

    Attributes:
        is_interpolated: Whether T exists.
        error: The score on those solves, with each left out.
    """

    def __init__(self, inputs: Side, cheap: Side, outputs: Side) -> None:
        self._inputs, self._cheap, self._space = inputs.unskewed, cheap, outputs.space
        mu, c, u = (side.take(side.splits["train"]) for side in (inputs, cheap, outputs))
        self._carry: Carrier = lambda rows: np.zeros((len(rows), outputs.space.size))
        self.is_interpolated = False
        with suppress(InputError):
            self._carry, self.is_interpolated = carrier(cheap.space, outputs.space), True
        carried = self._carry(c)
        self._factors = _factors(carried, u, outputs.space)
        differences = u - self._factors * carried

        def fitted(is_relative: bool) -> Ridge:
            scales = self._scales(c, is_relative)
            views = [(c / scales, cheap.space), (self._inputs.warp(mu), inputs.space)]
            return Ridge(views, differences / scales, outputs, scales[:, 0])

        fits = {is_relative: fitted(is_relative) for is_relative in (False, True)}
        self._is_relative, self._ridge = min(fits.items(), key=lambda item: item[1].error)
        self.error = self._ridge.error

    def _scales(self, cheap: Array, is_relative: bool) -> Array:
        """A column of ‖c‖, or of ones. Where the inputs scale the solution, they scale the cheap solver's error too."""
        return sizes(self._cheap, cheap)[:, None].clip(FLOOR) if is_relative else np.ones((len(cheap), 1))

    def __call__(self, inputs: Array, cheap: Array) -> Array:
        scales = self._scales(cheap, self._is_relative)
        differences = scales * self._ridge(cheap / scales, self._inputs.warp(inputs))
        return self._space.filled(self._factors * self._carry(cheap) + differences)


def _factors(carried: Array, true: Array, space: Space) -> Array:
    """ρ at each dof: the least-squares slope of each field. It also converts between units."""
    x, y, factors = carried - carried.mean(axis=0), true - true.mean(axis=0), np.ones(space.size)
    weighted = x @ space.gram
    covariances, variances = (weighted * y).sum(axis=0), (weighted * x).sum(axis=0)
    for field in space.fields.values():
        if (variance := variances[field.dofs].sum()) > 0:
            factors[field.dofs] = covariances[field.dofs].sum() / variance
    return factors


class Corrected(Teacher):
    """A cheap solver, with its correction if enough of its solves succeed.

    Args:
        solver: The cheap solver.
        inputs: The true solves' inputs. Only their training split is read.
        outputs: Their solutions.
    """

    def __init__(self, solver: CheapSolver, inputs: Side, outputs: Side) -> None:
        self._solver, self._size, self.name = solver, outputs.space.size, solver.name
        rows = at_most(inputs.splits["train"], MOST_PAIRS)
        cheap = solver(inputs.take(rows)).solutions
        finite = cheap[np.isfinite(cheap).all(axis=1)]
        self._correction: Correction | None = None
        if len(finite) < FEWEST_PAIRS:
            return
        self._median = np.median(finite, axis=0)
        self._reach = BLOWN_UP * np.median(solver.space.norm(finite - self._median)) or np.inf
        sound = self._are_sound(cheap)
        mu, u = (as_side(side.take(rows[sound]), side.space) for side in (inputs, outputs))
        self._correction = Correction(mu, as_side(cheap[sound], solver.space), u)
        how = "corrected" if self._correction.is_interpolated else "related to the true solves by regression"
        self.name, self.own_error = f"{solver.name}, {how}", self._correction.error
        self.answered = tuple(sound.tolist())

    def _are_sound(self, cheap: Array) -> NDArray[np.bool_]:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._solver.space.norm(cheap - self._median) < self._reach

    def corrected(self, inputs: Array, cheap: Array) -> Array:
        """The labels of inputs whose cheap solutions are known; NaN where those failed."""
        labels = np.full((len(inputs), self._size), np.nan)
        if self._correction is not None and (sound := self._are_sound(cheap)).any():
            labels[sound] = self._correction(inputs[sound], cheap[sound])
        return labels

    def label(self, draws: Draws) -> Labels:
        cheap, seconds = self._solver(draws.inputs)
        return Labels(self.corrected(draws.inputs, cheap), seconds)
