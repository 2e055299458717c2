"""Networks that give a whole field: a neural operator on patches, and a function of position.

Their state has one row for each feature, and a column for each sample and place. So mixing features is one matrix
product, and so is a transform along the last axis of the places.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Gates start this much steeper than torch's default, which makes them as nonlinear as a tanh.
GATE_SLOPE = 2.0
# Filters start as the identity, with this much scatter between features and between scales.
FILTER_SCATTER = 0.3


def _affine(layer: nn.Linear, state: Tensor, slope: float = 1.0) -> Tensor:
    return torch.addmm(layer.bias[:, None], layer.weight, state, alpha=slope)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Filter(nn.Module):
    """Filters each feature alone: v ↦ Σₖ fₖ ⟨v, aₖ⟩ sₖ, for waves aₖ and sₖ that are products over the axes.

    The features are divided evenly among groups, each with waves of its own. Where sₖ is the derivative of aₖ, the
    filter differentiates. f is a smooth function of the wave vector, plus a free number for each wave.

    Args:
        analyses: For each axis, the a by group, wave and place.
        syntheses: The s, likewise.
        repeats: For each axis, how many consecutive runs of its waves share one f, as cosines and sines do on a ring.
        profiles: Smooth functions of the wave vector, as rows. Their sum with `identity` as weights is 1.
        identity: See `profiles`.
        width: The number of features.
        freedom: The weight of the free numbers. They learn resonances and dispersion, but overfit small sets.
    """

    profiles: Tensor

    def __init__(
        self,
        analyses: list[Any],
        syntheses: list[Any],
        repeats: list[int],
        profiles: Any,
        identity: Any,
        width: int,
        freedom: float,
    ) -> None:
        super().__init__()
        self.runs = [(count, waves.shape[1] // count) for count, waves in zip(repeats, analyses, strict=True)]
        self.freedom = freedom
        for axis, (analysis, synthesis) in enumerate(zip(analyses, syntheses, strict=True)):
            self.register_buffer(f"analysis{axis}", torch.tensor(analysis).float().contiguous())
            self.register_buffer(f"synthesis{axis}", torch.tensor(synthesis).float().mT.contiguous())
        self.register_buffer("profiles", torch.tensor(profiles).float().contiguous())
        self.smooth = nn.Parameter(torch.tensor(identity).float() + FILTER_SCATTER * torch.randn(width, len(profiles)))
        # As a vector it gets plain Adam. Preconditioning so many waves would take a fifth of each step.
        self.free = nn.Parameter(torch.zeros(width * profiles.shape[1])) if freedom else None

    def _transformed(self, state: Tensor, kind: str) -> Tensor:
        *others, last = (self.get_buffer(f"{kind}{axis}") for axis in range(len(self.runs)))
        groups, later = len(last), last.shape[1]
        state = torch.bmm(state.reshape(groups, -1, last.shape[2]), last.mT)
        for matrix in reversed(others):
            state = matrix[:, None] @ state.reshape(groups, -1, matrix.shape[2], later)
            later *= matrix.shape[1]
        return state

    def forward(self, state: Tensor) -> Tensor:
        width, factors = len(self.smooth), self.smooth @ self.profiles
        if self.free is not None:
            factors = factors.add(self.free.view_as(factors), alpha=self.freedom)
        spectrum = self._transformed(state, "analysis").reshape(width, -1, *(n for run in self.runs for n in run))
        spectrum = spectrum * factors.reshape(width, 1, *(n for _, waves in self.runs for n in (1, waves)))
        return self._transformed(spectrum, "synthesis").reshape(width, -1)


class GatedBlock(nn.Module):
    """v ↦ v + C (Ah + a) σ(Bh + b), where h is v together with its filtered copy, if there is a filter.

    This is a product of features for small v. It grows only linearly, which keeps a deep stack stable.
    """

    def __init__(self, width: int, spectral: Filter | None = None) -> None:
        super().__init__()
        self.spectral = spectral
        self.inner = nn.Linear(width if spectral is None else 2 * width, 2 * width)
        self.outer = nn.Linear(width, width, bias=False)

    def forward(self, state: Tensor) -> Tensor:
        seen = state if self.spectral is None else torch.cat([state, self.spectral(state)])
        return torch.addmm(state, self.outer.weight, functional.glu(_affine(self.inner, seen, GATE_SLOPE), 0))


class PatchOperator(nn.Module):
    """Maps some numbers for each patch to others, by blocks that are the same at every patch.

    The result is scaled by the exponential of a linear function of the mean state, which is its log-amplitude.

    Args:
        shared: Numbers at the start of a sample that all patches see.
        channels: Numbers for each patch, in the rest of a sample and in the result.
        positions: What tells the patches apart, with a row for each feature and a column for each patch.
        filters: One for each block.
        placed: Whether the result is known to depend on position. If not, the positions start without effect.
    """

    positions: Tensor

    def __init__(
        self, shared: int, channels: tuple[int, int], positions: Any, filters: list[Filter], placed: bool
    ) -> None:
        super().__init__()
        width = len(filters[0].smooth)
        self.shared, self.channels = shared, tuple(channels)
        self.register_buffer("positions", torch.tensor(positions).float().contiguous())
        self.of_patch = nn.Linear(channels[0], width, bias=False) if channels[0] else None
        self.of_shared = nn.Linear(shared, width, bias=False) if shared else None
        self.of_position = nn.Linear(len(positions), width)
        if not placed:
            nn.init.zeros_(self.of_position.weight)
        self.blocks = nn.Sequential(*(GatedBlock(width, each) for each in filters))
        self.head, self.amplitude = _zeroed(nn.Linear(width, channels[1])), _zeroed(nn.Linear(width, 1))

    def forward(self, batch: Tensor) -> Tensor:
        width, patches = self.head.in_features, self.positions.shape[1]
        state = _affine(self.of_position, self.positions)[:, None]
        if self.of_shared is not None:
            state = state + (self.of_shared.weight @ batch[:, : self.shared].T)[..., None]
        if self.of_patch is not None:
            local = batch[:, self.shared :].unflatten(1, (self.channels[0], patches)).transpose(0, 1).flatten(1)
            state = state + (self.of_patch.weight @ local).unflatten(1, (-1, patches))
        state = self.blocks(state.reshape(width, -1))
        amplitude = _affine(self.amplitude, state.unflatten(1, (-1, patches)).mean(dim=2)).exp()
        values = _affine(self.head, state).unflatten(1, (-1, patches)) * amplitude[..., None]
        return values.transpose(0, 1).flatten(1)


class PointNetwork(nn.Module):
    """(x, i) ↦ scaleᵢ · f(x, positionᵢ): one small network gives the value at each dof i.

    Args:
        inputs: The length of x.
        positions: What tells the dofs apart, with a row for each feature and a column for each dof.
        scales: One for each dof.
        width: Features of the state.
        depth: Blocks.
    """

    positions: Tensor
    scales: Tensor

    # The most columns of the state at once, so that it stays in the processor's cache.
    COLUMNS = 4096

    def __init__(self, inputs: int, positions: Any, scales: Any, width: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("positions", torch.tensor(positions).float().contiguous())
        self.register_buffer("scales", torch.tensor(scales).float())
        self.of_input, self.of_position = nn.Linear(inputs, width), nn.Linear(len(positions), width, bias=False)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(depth)))
        self.head = _zeroed(nn.Linear(width, 1))

    def forward(self, batch: Tensor, dofs: Tensor | None = None) -> Tensor:
        positions, scales = (
            (self.positions, self.scales) if dofs is None else (self.positions[:, dofs], self.scales[dofs])
        )
        placed = self.of_position.weight @ positions
        if torch.compiler.is_exporting():
            return self._values(batch, placed) * scales
        samples = math.ceil(self.COLUMNS / len(scales))
        return torch.cat([self._values(some, placed) for some in batch.split(samples)]) * scales

    def _values(self, batch: Tensor, placed: Tensor) -> Tensor:
        state = _affine(self.of_input, batch.T)[..., None] + placed[:, None]
        return _affine(self.head, self.blocks(state.flatten(1))).reshape(-1, placed.shape[1])


class InPieces(nn.Module):
    """A network that takes a large batch a few samples at a time, so that its state stays in the processor's cache."""

    def __init__(self, network: nn.Module, samples: int) -> None:
        super().__init__()
        self.network, self.samples = network, samples

    def forward(self, batch: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or len(batch) <= self.samples:
            return self.network(batch)
        return torch.cat([self.network(some) for some in batch.split(self.samples)])
