"""Covariance kernels."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Self

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array

Period = float | list[float]


class Kernel(ABC):
    """A covariance function. Any function with the signature of `__call__` serves as well."""

    @abstractmethod
    def __call__(self, x: Array, y: Array) -> Array:
        """Cov(x, y) for arrays of points that broadcast, with coordinates on the last axis."""


class Isotropic(Kernel):
    """variance · ρ(|x − y| / length).

    Args:
        length: The correlation length.
        variance: The variance at each point.
        period: The length after which samples repeat: one for all axes, or one for each, with inf for an axis that
            does not repeat. By default that of the mesh. An axis that repeats is bent into a circle, and |x − y| is
            measured straight across it.

    >>> Exponential(period=2.0)(np.array([0.1]), np.array([2.1])).round(12)
    np.float64(1.0)
    """

    period: Period | None = None

    def __init__(self, length: float = 1.0, variance: float = 1.0, period: Period | None = None) -> None:
        if not (length > 0 and variance > 0):
            raise InputError(f"A kernel needs a positive length and variance, not {length} and {variance}.")
        self.length, self.variance = length, variance
        if period is not None:
            if not (np.asarray(period) > 0).all():
                raise InputError(f"A kernel's period must be positive, or inf where there is none; not {period}.")
            self.period = period

    @abstractmethod
    def correlation(self, r: Array) -> Array:
        """ρ(r)."""

    def repeating(self, periods: Array | None) -> Self:
        """This kernel on a mesh with these periods, if any. A period of its own comes first."""
        if periods is None or self.period is not None:
            return self
        kernel = copy(self)
        kernel.period = periods.tolist()
        return kernel

    def positions(self, points: Array) -> Array:
        """Where points lie once each axis that repeats is bent into a circle, which takes one more coordinate."""
        if self.period is None:
            return points
        if np.size(self.period) not in (1, points.shape[-1]):
            raise InputError(f"The kernel has the periods {self.period}, but points have {points.shape[-1]} axes.")
        radii = np.broadcast_to(self.period, points.shape[-1]) / (2 * np.pi)
        repeats = np.isfinite(radii)
        circles = radii[repeats] * np.exp(1j * points[..., repeats] / radii[repeats])
        return np.concatenate([points[..., ~repeats], circles.real, circles.imag], axis=-1)

    def __call__(self, x: Array, y: Array) -> Array:
        x, y = self.positions(x), self.positions(y)
        squared = sum((x[..., k] - y[..., k]) ** 2 for k in range(x.shape[-1]))
        return self.variance * self.correlation(np.sqrt(squared) / self.length)


class SquaredExponential(Isotropic):
    """ρ(r) = exp(−r²). Samples are infinitely smooth."""

    def correlation(self, r: Array) -> Array:
        return np.exp(-(r**2))


class Exponential(Isotropic):
    """ρ(r) = exp(−r). Samples are continuous but nowhere differentiable."""

    def correlation(self, r: Array) -> Array:
        return np.exp(-r)


class Matern(Isotropic):
    """ρ(r) = 2¹⁻ᵛ/Γ(ν) sᵛ Kᵥ(s), with s = √(2ν) r.

    Args:
        length: The correlation length.
        variance: The variance at each point.
        smoothness: ν; 1/2 gives the exponential kernel.
        period: The length after which samples repeat, as in `Isotropic`.

    >>> Matern(smoothness=0.5).correlation(np.array([0.0, 1.0])).round(4)
    array([1.    , 0.3679])
    """

    def __init__(
        self, length: float = 1.0, variance: float = 1.0, smoothness: float = 1.5, period: Period | None = None
    ) -> None:
        super().__init__(length, variance, period)
        if not 0 < smoothness <= 20:
            raise InputError(f"Matérn smoothness must be in (0, 20], not {smoothness}. Beyond, use SquaredExponential.")
        self.smoothness = smoothness

    def correlation(self, r: Array) -> Array:
        from scipy.special import gamma, kv

        nu = self.smoothness
        s = np.maximum(np.sqrt(2 * nu) * r, 1e-12)
        return np.where(r > 0, 2 ** (1 - nu) / gamma(nu) * s**nu * kv(nu, s), 1.0)
