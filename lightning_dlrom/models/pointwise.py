"""The reduced map for sharp features that move with a few parameters: a network of parameters and position."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.coding import Coding
from lightning_dlrom.models.domain import Domain, Values, domain_for_trials, domain_of
from lightning_dlrom.models.family import Family, ReducedMap, Task
from lightning_dlrom.models.patches import Stencils
from lightning_dlrom.models.plan import QUERY_SHARE, Plan, planned_seconds
from lightning_dlrom.models.positions import box_features, mean_and_spread, varies_with_position
from lightning_dlrom.nn.networks import NetworksAtSomeDofs
from lightning_dlrom.nn.operators import PointNetwork
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array

# Trials leave this family out beyond so many parameters, and beyond so many dofs, where a query takes 10 ms.
MOST_PARAMETERS, MOST_DOFS = 24, 30_000
# These were set on the development half of the benchmark suite.
BATCH, LEARNING_RATE, BETAS = 32, 1e-2, (0.9, 0.95)
# The seconds that a block takes in a training step on one core: at least, and for each squared width.
BLOCK_SECONDS, WIDTH_SECONDS = 6e-4, 8e-7


@dataclass
class Pointwise(Family):
    """u(x) = f(μ, x), for one small network f. A front that moves is a simple function of both, but needs many modes.

    Args:
        width: Features of f.
        depth: Its blocks.
    """

    width: int = 32
    depth: int = 4

    name = "pointwise"
    needs_free_n = True

    def __post_init__(self) -> None:
        if min(self.width, self.depth) < 1:
            raise InputError(f"Width and depth must be at least 1: {self}.")

    @classmethod
    def candidates(cls, snapshots: Snapshots) -> list[Self]:
        parameters = snapshots.parameter_count
        few = parameters is not None and parameters <= MOST_PARAMETERS and snapshots.outputs.space.size <= MOST_DOFS
        return [cls()] if few and domain_for_trials(snapshots) is not None else []

    def build(self, task: Task) -> ReducedMap:
        domain, outputs = domain_of(task.snapshots), task.snapshots.outputs
        if domain is None:
            raise InputError(
                "A pointwise map needs solutions with positions, in every field. Give --data.mesh, or another family."
            )
        # Each point is a patch of its own, with the constant as its shape function.
        alone = [Stencils(np.arange(len(v.points))[:, None], np.ones((len(v.points), 1, 1))) for v in domain.outputs]
        coding = Coding(
            outputs, [(v.dofs, shapes) for v, shapes in zip(domain.outputs, alone, strict=True)], task.dtype
        )
        scales = coding.orthonormalising()(torch.ones(1, coding.size, dtype=task.dtype))[0].numpy()
        positions = np.hstack([_positions(task.snapshots, domain, values) for values in domain.outputs])
        transform, features = task.features()
        network: nn.Module = PointNetwork(features.size, positions, scales, self.width, self.depth)

        step_seconds = self.depth * (BLOCK_SECONDS + WIDTH_SECONDS * self.width**2)
        plan = Plan(
            steps=round(planned_seconds(task.snapshots) / step_seconds),
            batch_size=BATCH,
            lr=LEARNING_RATE,
            betas=BETAS,
            single_thread=True,
            step_seconds=step_seconds,
            query_seconds=QUERY_SHARE * step_seconds / BATCH * coding.size / NetworksAtSomeDofs.DOFS,
            reason="for a pointwise map",
        )
        return ReducedMap(transform, network, replace(plan, kernel_worthwhile=0.95), NetworksAtSomeDofs, coding)


def _positions(snapshots: Snapshots, domain: Domain, values: Values) -> Array:
    """What tells one field's dofs from all others, with a column for each: place, time, and which quantity it is."""
    outputs, (channels, points) = snapshots.outputs, values.dofs.shape
    rows = [np.tile(box_features(values.points, domain), channels)]
    if varies_with_position(outputs, domain):
        rows.append(np.array([each.ravel() for each in mean_and_spread(outputs, values.dofs)]))
    times = values.frames
    time, component = np.divmod(np.arange(channels).repeat(points), max(1, channels // times))
    if times > 1:
        rows.append(12**0.5 * (time[None] / (times - 1) - 0.5))
    counts = [len(each.dofs) // each.frames for each in domain.outputs]
    if sum(counts) > 1:
        earlier = sum(counts[: [each is values for each in domain.outputs].index(True)])
        rows.append(np.eye(sum(counts))[:, earlier + component])
    return np.vstack(rows)
