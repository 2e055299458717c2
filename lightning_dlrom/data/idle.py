"""Fields that hold nothing but a constant and round-off. Scaled to unit size, that round-off would drown the rest."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dlrom.data.sampling import flat
from lightning_dlrom.data.sizes import Sizes
from lightning_dlrom.snapshots import Rows
from lightning_dlrom.spaces import Array, Indices, Space

# White noise is round-off if it is below this share of its own level, or of every true field's: the first in single
# precision or from an iterative solver, the second in double precision.
LOOSE, STRICT = 1e-6, 1e-13
# Fewer dofs than this do not show whether they are white.
MIN_WHITE_DOFS = 8
# Values within this many standard deviations of the constant are round-off. Others are left as they are.
REACH = 30.0


@dataclass(frozen=True)
class Idle:
    """A field that is constant up to round-off.

    Attributes:
        dofs: Its dofs.
        value: The constant at each.
        tolerance: How far round-off reaches from it.
    """

    dofs: Indices
    value: Array
    tolerance: float


def idle_fields(space: Space, sizes: Sizes, sample: Array) -> dict[str, Idle]:
    """The fields of which some flat samples, with these sizes, show only round-off."""
    parts = {name: field.dofs.ravel() for name, field in space.fields.items()}
    if len(parts) == 1:
        return {}
    white = {name for name, dofs in parts.items() if len(dofs) >= MIN_WHITE_DOFS and _is_white(sizes, dofs)}
    levels = {name: float(sizes.level[dofs].mean()) for name, dofs in parts.items()}
    found = {}
    for name, dofs in parts.items():
        share, median = LOOSE if name in white else STRICT, np.median(sample[:, dofs], axis=0)
        jitter = float(np.quantile(np.abs(sample[:, dofs] - median), 0.8, axis=0).max())
        others = [levels[other] for other in parts if other not in (name, *white) and sizes.spread[parts[other]].any()]
        faint = levels[name] < share * min(others, default=0.0) or (
            name in white and levels[name] < STRICT * max(others, default=0.0)
        )
        # A small true field, such as a permeability, has one sign, or else it is not white.
        centred = sample[:, dofs].min() < 0 < sample[:, dofs].max() and (name in white or len(dofs) < MIN_WHITE_DOFS)
        if faint and centred:
            found[name] = Idle(dofs, 0 * median, REACH * float(sizes.level[dofs].max()))
        elif jitter < share * levels[name] and np.ptp(sample[:, dofs], axis=0).any():
            found[name] = Idle(dofs, median, REACH * max(jitter, STRICT * levels[name]))
    return found


def _is_white(sizes: Sizes, dofs: Indices) -> bool:
    """Whether no pattern stands out: the largest singular value is near that of a random matrix (Marchenko–Pastur)."""
    live = dofs[sizes.spread[dofs] > 0]
    # As many dofs as samples, spread over the field, are enough to tell.
    standard = sizes.ranks[:, live[:: max(1, len(live) // len(sizes.ranks))]]
    count, width = standard.shape
    edge = 1 + (width / count) ** 0.5
    return width > 0 and bool(np.linalg.norm(standard, 2) < min(1.3 * edge, (edge + width**0.5) / 2))


class Steadied:
    """Samples in which idle fields are exactly constant."""

    def __init__(self, rows: Rows, idle: list[Idle]) -> None:
        self.rows, self.idle = rows, idle

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> Array:
        rows = flat(self.rows, indices).copy()
        for field in self.idle:
            values = rows[:, field.dofs]
            rows[:, field.dofs] = np.where(np.abs(values - field.value) <= field.tolerance, field.value, values)
        return rows
