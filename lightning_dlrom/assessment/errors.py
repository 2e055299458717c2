"""Errors of any map on a split, in full space and float64. Where the shape varies, each sample's own gives the norm."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from lightning_dlrom.metrics import FieldErrors
from lightning_dlrom.reduction import some_vanish
from lightning_dlrom.snapshots import Side, Snapshots, Split
from lightning_dlrom.spaces import POINTS, Array, Indices, Space
from lightning_dlrom.spaces.moving import moving_space

Approximation = Callable[[Array, Array], Array]
"""Maps flat rows (μ, u) to approximations of u."""

Figures = dict[str, float | None]

RATIOS = ("relative", "normalized", "centered")
# What float32 cannot tell apart: errors that differ by this share, and `centered` errors below this.
ROUND_OFF_SHARE, ROUND_OFF_ERROR = 1e-3, 1e-5


def on_arrays(network: Callable[[torch.Tensor], torch.Tensor], device: Any = "cpu") -> Callable[[Array], Array]:
    """A torch map of flat batches, as a map of NumPy arrays at full precision."""

    def apply(rows: Array) -> Array:
        with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
            return network(torch.from_numpy(rows).to(device)).flatten(1).double().cpu().numpy()

    return apply


def projection(outputs: Side, latent_dim: int) -> Approximation:
    """The projection on the training split's first n uncentred POD modes, with all fields weighted equally."""
    frame, spectrum = outputs.plain_pod(latent_dim)
    return lambda mu, u: frame.unit * spectrum.project(u / frame.unit)


def field_norms(space: Space, rows: Array) -> Array:
    """‖v‖ of each field: a row for each sample, and a column for each field."""
    columns = np.ascontiguousarray(space.filled(rows).T, dtype=np.float64)
    energies = columns * (space.gram @ columns)
    dofs = [field.dofs.ravel() for field in space.fields.values()]
    starts = np.cumsum([0, *map(len, dofs)])
    sums = sp.csr_array((np.ones(starts[-1]), np.concatenate(dofs), starts), shape=(len(dofs), space.size))
    return np.sqrt((sums @ energies).clip(0)).T


class OwnShapes(NamedTuple):
    """The moved points of some samples, as flat rows, and the space of those."""

    points: Array
    space: Space

    @classmethod
    def of(cls, snapshots: Snapshots, split: Split, positions: Indices) -> "OwnShapes | None":
        """Those at increasing positions within a split; None if the shape does not vary."""
        side = snapshots.derived.get(POINTS)
        if side is None or not len(positions):
            return None
        return cls(side.take(snapshots.inputs.splits[split][positions]), side.space)

    def field_norms(self, space: Space, blocks: Sequence[Array]) -> Array:
        """‖v‖ by block, sample and field. Each block has a row for each of these samples."""
        moving = moving_space(space, self.space)
        norms = [moving.field_norms(x, np.array([rows[i] for rows in blocks])) for i, x in enumerate(self.points)]
        return np.stack(norms, axis=1)


class ErrorTally:
    """Adds up the errors of one approximation, field by field.

    Args:
        space: Of the solutions.
        mean: ū, the mean of the training solutions.
        over_ranks: Whether the figures count the samples of all processes. All must then ask for them.
        device: Where the sums lie.
    """

    def __init__(self, space: Space, mean: Array, over_ranks: bool = False, device: Any = "cpu") -> None:
        self.space, self.mean = space, mean
        self.whole, self.fields = FieldErrors(over_ranks), [FieldErrors(over_ranks) for _ in space.fields]
        for metric in (self.whole, *self.fields):
            metric.to(device)

    def add(self, u: Array, approximation: Array) -> None:
        """Count some flat solutions and their approximations."""
        add_to_each([self], u, [approximation])

    def add_norms(self, norms: torch.Tensor) -> None:
        """Count some samples, given ‖e‖, ‖u‖ and ‖u − ū‖, each by sample and field."""
        self.whole.update(*norms.norm(dim=2))
        for metric, of_field in zip(self.fields, norms.unbind(dim=2), strict=True):
            metric.update(*of_field)

    def by_field(self) -> dict[str, Figures]:
        """The four figures of each field alone."""
        return {name: figures(metric) for name, metric in zip(self.space.fields, self.fields, strict=True)}

    def overall(self) -> Figures:
        """`mean` in the whole space's norm, and each ratio of the field where it is worst.

        A ratio of whole norms would show only the field with the largest numbers.
        """
        fields, mean = self.by_field().values(), figures(self.whole)["mean"]
        defined = {key: [x for field in fields if (x := field[key]) is not None and mean is not None] for key in RATIOS}
        return {"mean": mean, **{key: max(values, default=None) for key, values in defined.items()}}


def add_to_each(
    tallies: Sequence[ErrorTally], u: Array, approximations: Sequence[Array], shapes: OwnShapes | None = None
) -> None:
    """Count some solutions in several tallies of their space, each with its own approximation of them."""
    space = tallies[0].space
    blocks = [u, u - tallies[0].mean, *(u - approximation for approximation in approximations)]
    found = np.array([field_norms(space, v) for v in blocks]) if shapes is None else shapes.field_norms(space, blocks)
    sizes, deviations, *errors = torch.from_numpy(found)
    for tally, error in zip(tallies, errors, strict=True):
        tally.add_norms(torch.stack([error, sizes, deviations]))


def figures(metric: FieldErrors) -> Figures:
    """A metric's figures as plain numbers; None where one is not defined."""
    return {name: float(value) if math.isfinite(value) else None for name, value in metric.compute().items()}


def tallies(snapshots: Snapshots, split: Split, approximations: dict[str, Approximation]) -> dict[str, ErrorTally]:
    """The errors of each approximation, from one pass over a split."""
    found = {name: ErrorTally(snapshots.outputs.space, snapshots.outputs.mean) for name in approximations}
    for number, (mu, u) in enumerate(snapshots.blocks(split)):
        shapes = OwnShapes.of(snapshots, split, number * snapshots.block_size + np.arange(len(u)))
        add_to_each(list(found.values()), u, [approximate(mu, u) for approximate in approximations.values()], shapes)
    return found


def measure(snapshots: Snapshots, split: Split, approximations: dict[str, Approximation]) -> dict[str, Figures]:
    """The four error figures of each approximation. With several fields, each ratio is that of the worst."""
    return {name: tally.overall() for name, tally in tallies(snapshots, split, approximations).items()}


def measure_fields(
    snapshots: Snapshots, split: Split, approximations: dict[str, Approximation]
) -> dict[str, dict[str, Figures]]:
    """The four error figures by approximation and field."""
    return {name: tally.by_field() for name, tally in tallies(snapshots, split, approximations).items()}


def headline(outputs: Side) -> str:
    """The one figure that stands for an error: `relative`, unless some solutions vanish and make that erratic."""
    return "normalized" if some_vanish(outputs) else "relative"


def is_worse(snapshots: Snapshots, ours: Approximation, rival: Approximation) -> bool:
    """Whether a map has a larger validation error than a rival, by more than the round-off of float32.

    Both `normalized` and `relative` count; the latter only where no solution vanishes, which makes it erratic.
    """
    found, other = measure(snapshots, "val", {"ours": ours, "rival": rival}).values()
    if (found["centered"] or 0.0) <= ROUND_OFF_ERROR:
        return False
    keys = ["normalized"] if some_vanish(snapshots.outputs) else ["normalized", "relative"]
    return any((found[key] or 0.0) > (1 + ROUND_OFF_SHARE) * (other[key] or 0.0) for key in keys)
