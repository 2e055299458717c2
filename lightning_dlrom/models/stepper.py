"""The reduced map for trajectories that follow one law at all times: an operator that takes a step in time."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.models.domain import SAMPLES, Domain, domain_for_trials
from lightning_dlrom.models.family import ReducedMap, Task
from lightning_dlrom.models.operator import Layout, Operator
from lightning_dlrom.nn.stepping import NetworksInSteps, Rollout
from lightning_dlrom.snapshots import Snapshots

# Trials leave this family out for fewer frames, which may be components, and for more, where a query takes 0.1 s.
FEWEST_FRAMES, MOST_FRAMES = 4, 128
# Directions of the input with less than this share of its largest spread do not enter the first guess of y₀.
NEGLIGIBLE = 1e-3


@dataclass
class Stepper(Operator):
    """uₜ = uₜ₋₁ + f(uₜ₋₁, μ, t), for one `Operator` f. Each pair of frames is then a sample, and chaos is no obstacle.

    A query takes one pass of f for each frame. Its arguments are those of `Operator`.
    """

    name = "stepper"
    needs_free_n = True

    @classmethod
    def candidates(cls, snapshots: Snapshots) -> list[Self]:
        domain = domain_for_trials(snapshots)
        return [cls()] if domain is not None and FEWEST_FRAMES <= _frames(domain) <= MOST_FRAMES else []

    def build(self, task: Task) -> ReducedMap:
        layout = Layout.of(task, self.patches)
        coding, frames = layout.coding, _frames(layout.domain)
        if frames < 2:
            raise InputError("A stepper needs trajectories, with the same times for all fields. Choose another family.")
        read, positions, channels = coding.smoothing(frames), coding.by_frame(frames), coding.size // frames
        channels //= layout.count

        step = self.network(layout, Rollout.CLOCK + layout.shared, layout.given + channels, channels)
        assert step.of_patch is not None and step.of_shared is not None
        with torch.no_grad():  # Many laws depend on the state alone, so time and input start without effect.
            step.of_shared.weight[:, : Rollout.CLOCK] = 0
            step.of_patch.weight[:, : layout.given] = 0

        snapshots = task.snapshots
        mu, u = (
            torch.from_numpy(next(side.blocks("train", size=SAMPLES))) for side in (snapshots.inputs, snapshots.outputs)
        )
        states = read(coding.from_solution(u)[:, positions].flatten(0, 1)).unflatten(0, (len(u), frames))
        gain = float(states.diff(dim=1).square().mean().sqrt()) or 1.0
        start = _least_squares(layout.transform(mu)[:, layout.shared :], states[:, 0], layout.count)
        network = Rollout(layout.in_pieces(step), read, coding.orthonormalising(frames), positions, start, gain)

        plan = self.plan(task, layout)
        plan = replace(plan, query_seconds=frames * plan.query_seconds)
        return ReducedMap(layout.transform, network, plan, NetworksInSteps, coding)


def _frames(domain: Domain) -> int:
    """How many times all the solutions' fields have; 1 if they differ in that."""
    counts = {values.frames for values in domain.outputs}
    return counts.pop() if len(counts) == 1 else 1


def _least_squares(given: Tensor, wanted: Tensor, patches: int) -> Tensor:
    """The one matrix that best maps a patch's given channels to its wanted ones."""
    given, wanted = (
        each.reshape(len(each), each.shape[1] // patches, patches).mT.flatten(0, 1) for each in (given, wanted)
    )
    return (torch.linalg.pinv(given, rtol=NEGLIGIBLE) @ wanted).T.contiguous()
