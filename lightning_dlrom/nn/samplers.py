"""Differentiable float64 maps from standard normal vectors ξ to samples of a law."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class Sampler(nn.Module):
    """Maps a batch of ξ ~ N(0, I) to flat samples.

    Attributes:
        dimension: The length of ξ. Earlier entries matter more, where the law has such an order.
        is_affine: Whether samples are an affine map of ξ, which a linear layer can then be folded with.
    """

    dimension: int

    @property
    def is_affine(self) -> bool:
        return False

    def logarithm(self) -> "Sampler | None":
        """The sampler of the logarithms of these samples, if they are the exponentials of another's."""
        return None

    def labels(self) -> list[str]:
        """A name for each entry of ξ."""
        return [f"mode {i + 1}" for i in range(self.dimension)]

    def is_uniform(self) -> Tensor:
        """For each entry of ξ, whether it stands for a uniform number."""
        return torch.zeros(self.dimension, dtype=torch.bool)


class SeriesSampler(Sampler):
    """ξ ↦ mean + Σ ξᵢ termsᵢ."""

    mean: Tensor
    terms: Tensor

    def __init__(self, mean: Any, terms: Any) -> None:
        super().__init__()
        self.dimension = len(terms)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("terms", torch.tensor(terms, dtype=torch.float64).contiguous())

    @property
    def is_affine(self) -> bool:
        return True

    def forward(self, xi: Tensor) -> Tensor:
        return torch.addmm(self.mean, xi, self.terms)


class ConditionalSampler(Sampler):
    """Draws each point given earlier neighbours: xᵢ = Σⱼ weightsᵢⱼ x[neighboursᵢⱼ] + deviationsᵢ ξᵢ.

    Points between two `stages` do not depend on each other. Dof k is point `position[k]`.
    """

    mean: Tensor
    neighbours: Tensor
    weights: Tensor
    deviations: Tensor
    position: Tensor

    def __init__(self, mean: Any, neighbours: Any, weights: Any, deviations: Any, position: Any, stages: Any) -> None:
        super().__init__()
        self.dimension = len(mean)
        self.stages = [int(stage) for stage in stages]
        arrays = {"mean": mean, "neighbours": neighbours, "weights": weights, "deviations": deviations}
        for name, array in {**arrays, "position": position}.items():
            self.register_buffer(name, torch.tensor(array))

    @property
    def is_affine(self) -> bool:
        return True

    def forward(self, xi: Tensor) -> Tensor:
        values = (xi * self.deviations).T.contiguous()
        for start, stop in pairwise(self.stages):
            known = values[self.neighbours[start:stop]]
            values[start:stop] += (self.weights[start:stop, None] @ known)[:, 0]
        return values[self.position].T + self.mean


class UniformSampler(Sampler):
    """ξ ↦ low + (high − low) Φ(ξ), with Φ the normal distribution function."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        self.dimension = len(low)
        self.register_buffer("low", torch.tensor(low, dtype=torch.float64))
        self.register_buffer("high", torch.tensor(high, dtype=torch.float64))

    def is_uniform(self) -> Tensor:
        return torch.ones(self.dimension, dtype=torch.bool)

    def forward(self, xi: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, torch.special.ndtr(xi))


class MappedSampler(Sampler):
    """Another sampler, followed by a pointwise layer."""

    def __init__(self, sampler: Sampler, layer: nn.Module) -> None:
        super().__init__()
        self.dimension = sampler.dimension
        self.sampler, self.layer = sampler, layer

    def logarithm(self) -> Sampler | None:
        return self.sampler if isinstance(self.layer, Exp) else None

    def is_uniform(self) -> Tensor:
        return self.sampler.is_uniform()

    def forward(self, xi: Tensor) -> Tensor:
        mapped: Tensor = self.layer(self.sampler(xi))
        return mapped


class JointSampler(Sampler):
    """Independent samplers, end to end. Their entries of ξ alternate, so the leading ones come first."""

    def __init__(self, parts: dict[str, Sampler]) -> None:
        super().__init__()
        self.names, self.parts = list(parts), nn.ModuleList(parts.values())
        self.sizes = [part.dimension for part in parts.values()]
        self.dimension = sum(self.sizes)

    @property
    def is_affine(self) -> bool:
        return all(part.is_affine for part in self.parts)

    def _order(self) -> Tensor:
        return torch.cat([torch.arange(size) for size in self.sizes]).argsort(stable=True)

    def labels(self) -> list[str]:
        named = zip(self.names, self.sizes, strict=True)
        labels = [name if size == 1 else f"{name}, mode {i + 1}" for name, size in named for i in range(size)]
        return [labels[i] for i in self._order()]

    def is_uniform(self) -> Tensor:
        return torch.cat([part.is_uniform() for part in self.parts])[self._order()]  # type: ignore[operator]

    def forward(self, xi: Tensor) -> Tensor:
        pieces = xi[:, self._order().argsort()].split(self.sizes, dim=1)
        return torch.cat([part(piece) for part, piece in zip(self.parts, pieces, strict=True)], dim=1)


class Exp(nn.Module):
    """x ↦ eˣ."""

    def forward(self, x: Tensor) -> Tensor:
        return x.exp()


class Step(nn.Module):
    """x ↦ `low` below `level`, and `high` from there on."""

    def __init__(self, low: float, high: float, level: float) -> None:
        super().__init__()
        self.low, self.high, self.level = low, high, level

    def forward(self, x: Tensor) -> Tensor:
        return torch.full_like(x, self.low).masked_fill(x >= self.level, self.high)
