"""What a law is, how samples are drawn from one, and the laws that need no kernel.

Torch is imported only where a sampler is built, because solver workers import this module.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space

if TYPE_CHECKING:
    from lightning_dlrom.nn.samplers import Sampler

Profile = float | Callable[[Array], Array]
"""A constant, or a function of an array of points with one row each."""


class Law(ABC):
    """The distribution of a problem's input."""

    @abstractmethod
    def sampler(self, space: Space) -> "Sampler":
        """The map from standard normal vectors to samples in `space`.

        Args:
            space: That of this input.

        Returns:
            A torch module from shape (N, its `dimension`) to flat samples, of shape (N, space.size).
        """

    def signature(self, space: Space) -> list[Array]:
        """Arrays that change when the law does, however the change was made."""
        return [draw(self.sampler(space), 0, range(8))]

    @property
    def n_parameters(self) -> int | None:
        """The number of random parameters p; None for a field, which has infinitely many."""
        return None


def normals(dimension: int, seed: int, indices: Iterable[int], stream: int = 0) -> Array:
    """Standard normal vectors that depend on seed, stream and their own index alone. Snapshots use stream 0."""
    return np.stack([np.random.default_rng([seed, stream, int(index)]).standard_normal(dimension) for index in indices])


def draw(sampler: "Sampler", seed: int, indices: Iterable[int], stream: int = 0) -> Array:
    """The samples that a law makes of those `normals`.

    Args:
        sampler: From `Law.sampler`.
        seed: As `--data.seed`.
        indices: The numbers of the N samples.
        stream: 0 gives the inputs of the snapshots, and any other gives new ones.

    Returns:
        Flat inputs, of shape (N, size).
    """
    import torch

    xi = torch.from_numpy(normals(sampler.dimension, seed, indices, stream))
    with torch.no_grad():
        samples: Array = sampler(xi).numpy()
    return samples


def evaluate(profile: Profile, space: Space) -> Array:
    """The profile's value at each dof."""
    values = np.asarray(profile(space.coordinates) if callable(profile) else profile, dtype=np.float64)
    if values.shape not in ((), (space.size,)) or not np.isfinite(values).all():
        raise InputError(
            f"A mean must give one finite value for each of {space.size} points; got shape {values.shape}."
        )
    return np.broadcast_to(values, space.size).copy()


class Scalar(Law):
    """The law of one number."""

    @property
    def n_parameters(self) -> int:
        return 1

    def _check(self, space: Space) -> None:
        if space.size != 1:
            raise InputError(f"{type(self).__name__} is the law of one number, but the input has {space.size}.")


class Uniform(Scalar):
    """A number that is uniform on [low, high]."""

    def __init__(self, low: float, high: float) -> None:
        if not low < high:
            raise InputError(f"Uniform needs low < high, not {low} and {high}.")
        self.low, self.high = low, high

    def sampler(self, space: Space) -> "Sampler":
        from lightning_dlrom.nn.samplers import UniformSampler

        self._check(space)
        return UniformSampler([self.low], [self.high])


class Normal(Scalar):
    """A normal number."""

    def __init__(self, mean: float = 0.0, deviation: float = 1.0) -> None:
        if not deviation > 0:
            raise InputError(f"Normal needs a positive deviation, not {deviation}.")
        self.mean, self.deviation = mean, deviation

    def sampler(self, space: Space) -> "Sampler":
        from lightning_dlrom.nn.samplers import SeriesSampler

        self._check(space)
        return SeriesSampler([self.mean], [[self.deviation]])


class GaussianSeries(Law):
    """mean + Σₖ ηₖ fₖ with independent standard normal ηₖ.

    Args:
        terms: Maps points, one row each, to the values of fₖ, one row for each k.
        mean: The mean.
    """

    def __init__(self, terms: Callable[[Array], Array], mean: Profile = 0.0) -> None:
        self.terms, self.mean = terms, mean

    def sampler(self, space: Space) -> "Sampler":
        from lightning_dlrom.nn.samplers import SeriesSampler

        terms = np.asarray(self.terms(space.coordinates))
        if terms.shape[1:] != (space.size,):
            raise InputError(f"A series needs one row of {space.size} values for each term; got shape {terms.shape}.")
        return SeriesSampler(evaluate(self.mean, space), terms)


class Joint(Law):
    """Independent laws for the named fields of a space."""

    def __init__(self, laws: dict[str, Law]) -> None:
        self.laws = laws

    def sampler(self, space: Space) -> "Sampler":
        from lightning_dlrom.nn.samplers import JointSampler

        return JointSampler({name: law.sampler(space.part(name)) for name, law in self.laws.items()})

    def signature(self, space: Space) -> list[Array]:
        return [piece for name, law in self.laws.items() for piece in law.signature(space.part(name))]

    @property
    def n_parameters(self) -> int | None:
        counts = [law.n_parameters for law in self.laws.values()]
        return None if None in counts else sum(filter(None, counts))
