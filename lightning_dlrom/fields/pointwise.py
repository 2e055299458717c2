"""Laws made by applying a function to each value of another law."""

from abc import abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from lightning_dlrom.fields.laws import Law
from lightning_dlrom.spaces import Array, Space

if TYPE_CHECKING:
    from torch.nn import Module

    from lightning_dlrom.nn.samplers import Sampler


class Pointwise(Law):
    """f(μ) for a sample μ of `law`, where f is `layer()`."""

    def __init__(self, law: Law) -> None:
        self.law = law

    @abstractmethod
    def layer(self) -> "Module":
        """f, as a torch layer."""

    def sampler(self, space: Space) -> "Sampler":
        from lightning_dlrom.nn.samplers import MappedSampler

        return MappedSampler(self.law.sampler(space), self.layer())

    def signature(self, space: Space) -> list[Array]:
        import torch

        layer = self.layer()
        constants = np.array([value for value in vars(layer).values() if type(value) in (int, float)], float)
        return [*self.law.signature(space), layer(torch.linspace(-4, 4, 65).double()).numpy(), constants]

    @property
    def n_parameters(self) -> int | None:
        return self.law.n_parameters


class LogNormal(Pointwise):
    """e^μ, for a Gaussian field or number μ."""

    def layer(self) -> "Module":
        from lightning_dlrom.nn.samplers import Exp

        return Exp()


class Clipped(Pointwise):
    """μ clamped to [low, high].

    Args:
        law: That of μ.
        low: The least value.
        high: The greatest.
    """

    def __init__(self, law: Law, low: float, high: float) -> None:
        super().__init__(law)
        self.low, self.high = low, high

    def layer(self) -> "Module":
        from torch.nn import Hardtanh

        return Hardtanh(float(self.low), float(self.high))


class Thresholded(Pointwise):
    """Two phases: `low` where μ < level, and `high` elsewhere.

    Args:
        law: That of μ.
        low: The value in one phase.
        high: That in the other.
        level: The value of μ that parts them.
    """

    def __init__(self, law: Law, low: float, high: float, level: float = 0.0) -> None:
        super().__init__(law)
        self.low, self.high, self.level = low, high, level

    def layer(self) -> "Module":
        from lightning_dlrom.nn.samplers import Step

        return Step(float(self.low), float(self.high), float(self.level))
