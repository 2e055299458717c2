"""A network that gives a trajectory one step at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_dlrom.nn.networks import NetworksWithoutAutoencoder

# The share of training samples that learn the first step, whose errors all later frames inherit, beyond its own.
FIRST_STEPS = 0.1


class Rollout(nn.Module):
    """x ↦ (y₁, …, y_T), where yₜ = yₜ₋₁ + write(gain · step(clockₜ, x, read(yₜ₋₁))) and y₀ = write(x · start).

    Args:
        step: The network that is the same for all times.
        read: From a frame of y to the numbers that `step` sees of it, by channel and patch.
        write: From such numbers to a frame of y.
        positions: Where each frame lies in y, as rows.
        start: From the last channels of x to those of y₀, at each patch.
        gain: The usual size of a step's change.
    """

    positions: Tensor
    places: Tensor
    clock: Tensor

    # How many numbers tell the time: whether it is the first step, and the share of all steps that have passed.
    CLOCK = 2

    def __init__(
        self, step: nn.Module, read: nn.Module, write: nn.Module, positions: Any, start: Tensor, gain: float
    ) -> None:
        super().__init__()
        self.step, self.read, self.write, self.gain = step, read, write, gain
        self.start = nn.Parameter(start)
        self.register_buffer("positions", torch.tensor(positions).long())
        self.register_buffer("places", self.positions.flatten().argsort())
        shares = torch.linspace(0, 1, len(positions))
        self.register_buffer("clock", torch.stack([(shares == 0).float(), 2 * shares - 1], dim=1))

    def _initial(self, x: Tensor) -> Tensor:
        wanted, given = self.start.shape
        patches = self.positions.shape[1] // wanted
        if not given:  # ONNX Runtime up to 1.31 leaves a product of empty matrices uninitialised.
            return self.write(x.new_zeros(x.shape[0], wanted * patches))
        local = x[:, x.shape[1] - given * patches :].reshape(x.shape[0], given, patches)
        return self.write((self.start @ local).flatten(1))

    def _advanced(self, x: Tensor, state: Tensor, clock: Tensor) -> Tensor:
        return state + self.write(self.gain * self.step(torch.cat([clock, x, self.read(state)], dim=1)))

    def forward(self, x: Tensor) -> Tensor:
        frames = [self._initial(x)]
        for clock in self.clock:
            frames.append(self._advanced(x, frames[-1], clock.expand(x.shape[0], -1)))
        return torch.cat(frames[1:], dim=1).index_select(1, self.places)

    def misses(self, x: Tensor, y: Tensor) -> Tensor:
        """The error of one random step for each sample, from the true frame before it."""
        times = torch.randint(len(self.clock), (len(x),)) * (torch.rand(len(x)) > FIRST_STEPS)
        times = times.to(x.device)
        before, after = y.gather(1, self.positions[times - 1]), y.gather(1, self.positions[times])
        before = torch.where(times[:, None] == 0, self._initial(x), before)
        return self._advanced(x, before, self.clock[times]) - after


class NetworksInSteps(NetworksWithoutAutoencoder):
    """Networks whose reduced map is a `Rollout`. It trains on single steps, and is validated on whole trajectories."""

    reduced_map: Rollout

    def _errors(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.training:
            return super()._errors(x, y)
        return self.squared_norm(self.reduced_map.misses(x, y)) * len(self.reduced_map.clock)
