"""A teacher that interpolates solutions and their tangents together (Hermite interpolation by a kernel).

The kernel is k(x, y) = (1 + |x − y|²)^−½. It fits what the mean slope leaves. The point x is ξ along the directions
in which the slope varies, each stretched by how much it does. A tangent is one more equation, with the kernel's
derivative in place of the kernel.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import scipy.linalg as la
from scipy.stats import norm

from lightning_dlrom.spaces import Array
from lightning_dlrom.teachers.base import Draws, Evidence, Labels, Teacher
from lightning_dlrom.teachers.modes import FLOOR

# The most equations in the final fit, and in those that tune it. The former take a few seconds.
MOST_EQUATIONS, TUNING_EQUATIONS = 6000, 1200
# What is tried, one after another; `_Settings` says what each is.
OPTIONS: dict[str, tuple[Any, ...]] = {"power": (1.0, 0.7, 0.5), "length": (1.5, 3, 6, 12), "noise": (1e-9, 1e-6, 1e-4)}
# No direction's effect counts as less than this share of the greatest.
NO_EFFECT = 1e-4
# Points that are evaluated at a time.
BLOCK = 512


def effects(slopes: Array) -> tuple[Array, Array]:
    """The directions in which a function changes most, as columns, and its root mean square slope along each.

    They are the eigenpairs of E[JᵀJ], with `slopes` by sample, axis and value.
    """
    squares, vectors = np.linalg.eigh(np.mean(slopes @ slopes.transpose(0, 2, 1), axis=0))
    return vectors[:, ::-1], np.sqrt(squares[::-1].clip(0))


@dataclass(frozen=True)
class _Data:
    """Values at points, and the slopes along each coordinate at the first of them."""

    points: Array
    values: Array
    slopes: Array

    def with_amplitude(self) -> "_Data":
        """The same for (log|y|, y/|y|), which is much smoother where the inputs scale the solution."""
        norms = np.linalg.norm(self.values, axis=1, keepdims=True)
        shapes, count = self.values / norms, len(self.slopes)
        relative = self.slopes / norms[:count, None]
        growth = relative @ shapes[:count, :, None]
        slopes = np.concatenate([growth, relative - growth * shapes[:count, None]], axis=2)
        return _Data(self.points, np.hstack([np.log(norms), shapes]), slopes)


def _without_amplitude(values: Array) -> Array:
    return np.exp(values[:, :1]) * values[:, 1:] / np.linalg.norm(values[:, 1:], axis=1, keepdims=True)


class _Interpolant:
    """The kernel's fit to data, with coordinates stretched by given factors."""

    def __init__(self, data: _Data, stretch: Array, noise: float) -> None:
        self._stretch, self._points, self._count = stretch, data.points * stretch, len(data.slopes)
        self._mean = data.values.mean(axis=0)
        slopes = (data.slopes / stretch[:, None]).reshape(-1, data.values.shape[1])
        matrix = self._matrix()
        # Stretching must not change how noisy a slope is taken to be.
        of_slopes = np.tile(np.mean(stretch**2) / stretch**2, self._count)
        matrix[np.diag_indices_from(matrix)] += noise * np.concatenate([np.ones(len(data.points)), of_slopes])
        factor = la.cho_factor(matrix.T, overwrite_a=True, check_finite=False, lower=True)
        self._weights = la.cho_solve(factor, np.vstack([data.values - self._mean, slopes]), check_finite=False)

    def _rows(self, x: Array) -> Array:
        """k(x, y) for each point y, and then ∂k/∂y = k³ (x − y) for those with slopes."""
        squares = (x**2).sum(axis=1)[:, None] + (self._points**2).sum(axis=1) - 2 * x @ self._points.T
        k = (1 + squares.clip(0)) ** -0.5
        derivatives = k[:, : self._count, None] ** 3 * (x[:, None] - self._points[: self._count])
        return np.hstack([k, derivatives.reshape(len(x), -1)])

    def _matrix(self) -> Array:
        """The upper triangle of the equations' matrix. Its last block is ∂²k/∂x∂y = k³ I − 3k⁵ (x − y)(x − y)ᵀ."""
        top, (count, dimension), sloped = self._rows(self._points), self._points.shape, self._points[: self._count]
        matrix = np.zeros((top.shape[1], top.shape[1]))
        matrix[:count] = top
        for i, x in enumerate(sloped):
            k, offsets, start = top[i, i : self._count], x - sloped[i:], count + i * dimension
            blocks = offsets.T[:, :, None] * (-3 * k[:, None] ** 5 * offsets)
            blocks[np.arange(dimension), :, np.arange(dimension)] += k**3
            matrix[start : start + dimension, start:] = blocks.reshape(dimension, -1)
        return matrix

    def __call__(self, points: Array) -> Array:
        blocks = np.split(points * self._stretch, range(BLOCK, len(points), BLOCK))
        return self._mean + np.vstack([self._rows(block) @ self._weights for block in blocks])


@dataclass(frozen=True)
class _Settings:
    """What is tuned.

    Attributes:
        amplitude: Whether to split off the logarithm of the solution's norm.
        power: A direction is stretched by this power of its effect.
        length: The kernel's, in units of the points' spread.
        noise: As a share of the kernel's own variance.
    """

    amplitude: bool = False
    power: float = 0.7
    length: float = 6
    noise: float = 1e-9


class _Fit:
    """An interpolant in the coordinates that some settings give."""

    def __init__(self, data: _Data, settings: _Settings) -> None:
        self._amplitude = settings.amplitude
        data = data.with_amplitude() if settings.amplitude else data
        self._trend = data.slopes.mean(axis=0)
        data = _Data(data.points, data.values - data.points @ self._trend, data.slopes - self._trend)
        rotation, sizes = effects(data.slopes)
        sizes = np.maximum(sizes, NO_EFFECT * sizes[0] or 1.0)
        self._rotation, stretch = rotation, sizes**settings.power
        turned = _Data(data.points @ self._rotation, data.values, self._rotation.T @ data.slopes)
        self._interpolant = _Interpolant(turned, stretch / (settings.length * np.linalg.norm(stretch)), settings.noise)

    def __call__(self, points: Array) -> Array:
        values = points @ self._trend + self._interpolant(points @ self._rotation)
        return _without_amplitude(values) if self._amplitude else values


class Regression(Teacher):
    """It asks nothing of the equations but their tangents, and a label costs next to nothing."""

    name = "regression with tangents"

    def __init__(self, evidence: Evidence) -> None:
        self._axes, self._modes = evidence.axes, evidence.basis.modes
        train, analysis = evidence.rows("train"), evidence.basis.gram @ self._modes
        sloped = sorted(evidence.tangents)[: MOST_EQUATIONS // (1 + len(self._axes))]
        order = np.argsort(~np.isin(train, sloped), kind="stable")
        values = evidence.snapshots.outputs.take(train) @ analysis
        single = analysis.astype(np.float32)  # As the tangents are.
        slopes = np.stack([evidence.tangents[row] @ single for row in sloped]).astype(float)
        self._uniform, xi = list(evidence.uniform), evidence.normals[train[order]]
        data = _Data(self._points(xi), values[order], self._along_points(xi[: len(slopes)], slopes))
        self._fit = _fitted(data, _tuned(data))

    def _points(self, xi: Array) -> Array:
        """ξ along the axes. A uniform number takes its own value, at variance 1: as a function of ξ it levels off."""
        z = xi.copy()
        z[:, self._uniform] = np.sqrt(12) * (norm.cdf(xi[:, self._uniform]) - 0.5)
        return z @ self._axes.T

    def _along_points(self, xi: Array, slopes: Array) -> Array:
        """Slopes by those coordinates, from slopes by ξ: the chain rule divides a uniform number's by dz/dξ."""
        own, rates = self._axes[:, self._uniform], np.sqrt(12) * norm.pdf(xi[:, self._uniform])
        return slopes + own @ ((1 / rates - 1)[:, :, None] * (own.T @ slopes))

    def coefficients(self, draws: Draws) -> Array:
        """Its solutions in the evidence's `basis`."""
        return self._fit(self._points(draws.normals))

    def label(self, draws: Draws) -> Labels:
        return Labels(self.coefficients(draws) @ self._modes.T, seconds=0.0)


def _fitted(data: _Data, settings: _Settings) -> _Fit:
    """All the data may need more noise than those that tuned it, if round-off makes their matrix indefinite."""
    try:
        return _Fit(data, settings)
    except la.LinAlgError:
        if settings.noise > 1:
            raise
        return _fitted(data, replace(settings, noise=100 * settings.noise))


def _tuned(data: _Data) -> _Settings:
    """The settings with which a fit to some of the data predicts the rest best."""
    count = max(1, min(3 * len(data.slopes) // 4, TUNING_EQUATIONS // (1 + data.points.shape[1])))
    some = _Data(data.points[:count], data.values[:count], data.slopes[:count])
    norms = np.linalg.norm(data.values, axis=1)
    levels = np.maximum(norms, FLOOR * norms.mean())

    @cache
    def error(settings: _Settings) -> float:
        try:
            errors = np.linalg.norm(_Fit(some, settings)(data.points) - data.values, axis=1) / levels
        except la.LinAlgError:
            return np.inf
        return float(np.nan_to_num(errors[count:].mean(), nan=np.inf))

    best = _Settings()
    for name, options in {"amplitude": (False, bool(norms.min() > 0)), **OPTIONS}.items():
        best = min((replace(best, **{name: option}) for option in options), key=error)
    return best
