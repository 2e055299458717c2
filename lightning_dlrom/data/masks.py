"""Points that hold no value in any sample, such as land or the inside of an obstacle.

They stay in the sample, so that a grid stays a grid. Each takes the value of the nearest point that has one, which
adds no jump, no new unit and no new mode, and it is left out of the norm.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data.fill_values import find_fill_values
from lightning_dlrom.data.readers.source import Samples, listed, solid
from lightning_dlrom.data.sampling import flat, some_of
from lightning_dlrom.data.screening import FIELD_DOFS, MAX_SHARE
from lightning_dlrom.data.sizes import FEW_CHANNELS, Sizes, interleaved
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Rows
from lightning_dlrom.spaces import Array, Indices, Space

OPTION = "--data.fill_value"


@dataclass(frozen=True)
class Mask:
    """The points of the inputs, or of the outputs, that hold no value.

    Attributes:
        role: "input" or "output".
        masked: Their dofs; it may be empty.
        stand_ins: The nearest other dof of each, going by the shape of a sample alone.
        fill_values: What says "no value" besides NaN and infinity.
    """

    role: str
    masked: Indices
    stand_ins: Indices
    fill_values: list[float]

    @classmethod
    def of(cls, samples: Samples, is_output: bool, fill_value: float | None = None) -> Self:
        """Find the points that are NaN, infinite or a fill value in every sample that is not blank.

        Args:
            samples: The samples, without the user's own test.
            is_output: Whether they are solutions.
            fill_value: The one that the user states; NaN for none. By default fill values are found.

        Returns:
            The mask, which is empty for most sets.
        """
        role, size, none = "output" if is_output else "input", math.prod(samples.shape), np.empty(0, int)
        sample = _not_blank(samples[some_of(np.arange(len(samples)), size)])
        if not len(sample) or not (is_output or size >= FIELD_DOFS):
            return cls(role, none, none, [])
        found = find_fill_values(sample, samples.shape, is_output) if fill_value is None and size >= FIELD_DOFS else []
        fills = found if fill_value is None else [fill_value, float(np.float32(fill_value))]

        is_masked = np.asarray(_missing(sample, fills).all(axis=0))
        for indices in samples.blocks() if is_masked.any() else ():
            is_masked &= _missing(_not_blank(samples[indices]), fills).all(axis=0)
        # A stated value, such as 0, may be a true one elsewhere.
        gaps = _missing(sample, found) & ~is_masked
        if gaps.any(axis=1).mean() > 1 - MAX_SHARE and not is_masked.all():
            raise InputError(
                f"Most samples of {samples.name} have {_marks(found)} at points where others have values, such as "
                f"point {listed(np.flatnonzero(gaps.any(axis=0))[:3])}. Only a mask that all samples share can be left "
                "out: mask each such point in all samples, or fill it with a true value, such as 0 for a velocity."
                + (f" If that is a true value, pass {OPTION} nan." if found else "")
            )
        if not is_masked.any() or is_masked.all():
            return cls(role, none, none, found)
        stand_ins = _nearest_by_shape(is_masked, _grid(samples.shape, is_masked, sample[~gaps.any(axis=1)]))
        return cls(role, np.flatnonzero(is_masked), stand_ins, found)

    def filled(self, samples: Samples) -> Samples:
        """Samples with a value at each masked point. Fill values elsewhere become NaN, and count as failures."""
        return _FilledSamples(samples, self) if len(self.masked) or self.fill_values else samples

    def applied(self, rows: Rows, space: Space, choices: Choices) -> tuple[Rows, Space]:
        """The last step, once the fields are known: stand-ins from the same field, and a norm without the mask.

        Args:
            rows: The `filled` samples.
            space: Their space.
            choices: Gets a record of the mask.

        Returns:
            The rows and the space of the set.
        """
        if not len(self.masked):
            return rows, space
        fate = "left out of the norm and predicted as NaN" if self.role == "output" else "ignored"
        reason = f"of {space.size}, these are {_marks(self.fill_values)} in every sample, so they are {fate}"
        choices[f"masked {self.role} values"] = Choice(len(self.masked), reason, OPTION)
        space = space.with_mask(self.masked)
        filled = _FilledRows(rows, space)
        return filled[np.arange(len(rows))] if isinstance(rows, np.ndarray) else filled, space


def _not_blank(rows: Array) -> Array:
    """Without the rows that have one value everywhere, as a failed solve may leave them."""
    return rows[(rows != rows[:, :1]).any(axis=1) & np.isfinite(rows).any(axis=1)]


def _missing(rows: Array, fill_values: list[float]) -> NDArray[np.bool_]:
    return ~np.isfinite(rows) | np.isin(rows, fill_values)


def _marks(fill_values: list[float]) -> str:
    return " or ".join(f"{value:g}" for value in fill_values) or "NaN or a fill value"


def _grid(shape: tuple[int, ...], is_masked: NDArray[np.bool_], sample: Array) -> tuple[int, ...]:
    """The shape of a sample, with an axis for the variables if they take turns along a flat one."""
    turns = interleaved(Sizes.of(sample[:, ~is_masked])) if len(solid(shape)) == 1 else None
    return (len(is_masked) // turns, turns) if turns and len(is_masked) % turns == 0 else solid(shape)


def _nearest_by_shape(is_masked: NDArray[np.bool_], shape: tuple[int, ...]) -> Indices:
    """The nearest unmasked dof of each masked one. A short axis may hold variables, and is crossed last."""
    steps = [sum(shape) if length <= FEW_CHANNELS else 1 for length in shape]
    nearest = distance_transform_edt(is_masked.reshape(shape), steps, return_distances=False, return_indices=True)
    return np.ravel(np.ravel_multi_index(tuple(nearest), shape))[is_masked]


class _FilledSamples(Samples):
    def __init__(self, samples: Samples, mask: Mask) -> None:
        self.samples, self.mask = samples, mask
        super().__init__(samples.parts)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, indices: Indices) -> Array:
        rows = self.samples[indices]
        rows[:, self.mask.masked] = rows[:, self.mask.stand_ins]
        rows[np.isin(rows, self.mask.fill_values)] = np.nan
        return rows


@dataclass(frozen=True)
class _FilledRows:
    rows: Rows
    space: Space

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> Array:
        return self.space.filled(flat(self.rows, indices))
