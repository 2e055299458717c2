"""Random fields and solvers on even grids. Arrays hold samples along the first axis and space along the last."""

import math
from collections.abc import Callable

import numpy as np
from scipy import fft, signal
from scipy.interpolate import make_interp_spline
from scipy.linalg import solveh_banded

from benchmarks.suite.problem import Problem
from lightning_dlrom.spaces import Array

# Points on the circle over which the weights of ETDRK4 are averaged. Kassam and Trefethen take as many.
CONTOUR_POINTS = 32


def wavenumbers(shape: tuple[int, ...], length: float = 1.0) -> list[Array]:
    """The angular wavenumbers along each axis of a periodic box, laid out as `rfftn` does."""
    axes = [*(fft.fftfreq(n, length / n) for n in shape[:-1]), fft.rfftfreq(shape[-1], length / shape[-1])]
    return list(np.meshgrid(*(2 * np.pi * axis for axis in axes), indexing="ij"))


def periodic_field(rng: np.random.Generator, shape: tuple[int, ...], scale: float, smoothness: float) -> Array:
    """A Matérn field of unit variance on the periodic unit box, with density (1 + |k|²ℓ²/2ν)^−(ν + d/2).

    Args:
        rng: The source of randomness.
        shape: Points along each axis.
        scale: ℓ, the correlation length.
        smoothness: ν.
    """
    squared = sum(k**2 for k in wavenumbers(shape))
    density = (1 + squared * scale**2 / (2 * smoothness)) ** -(smoothness + len(shape) / 2)
    variance = fft.irfftn(density, shape).flat[0]
    return fft.irfftn(np.sqrt(density / variance) * fft.rfftn(rng.standard_normal(shape)), shape)


def bounded_field(rng: np.random.Generator, shape: tuple[int, ...], scale: float, smoothness: float) -> Array:
    """A Matérn field on the unit box: a corner of a periodic one on a box twice as long."""
    return periodic_field(rng, tuple(2 * n for n in shape), scale / 2, smoothness)[tuple(map(slice, shape))]


def etdrk4(state: Array, linear: Array, nonlinear: Callable[[Array], Array], duration: float, steps: int) -> Array:
    """Advance v′ = Lv + N(v), with diagonal L, by Cox and Matthews' exponential Runge-Kutta method of order 4."""
    dt = duration / steps
    # The weights' formulas cancel near z = 0, but their means over a circle around z do not.
    z = dt * linear[..., None] + np.exp(2j * np.pi * (np.arange(CONTOUR_POINTS) + 0.5) / CONTOUR_POINTS)
    half_weight = dt * np.mean((np.exp(z / 2) - 1) / z, axis=-1)
    first = dt * np.mean((-4 - z + np.exp(z) * (4 - 3 * z + z**2)) / z**3, axis=-1)
    middle = dt * np.mean(2 * (2 + z + np.exp(z) * (z - 2)) / z**3, axis=-1)
    last = dt * np.mean((-4 - 3 * z - z**2 + np.exp(z) * (4 - z)) / z**3, axis=-1)
    half_decay, decay = np.exp(dt * linear / 2), np.exp(dt * linear)
    for _ in range(steps):
        halfway, slope = half_decay * state, nonlinear(state)
        a = halfway + half_weight * slope
        slope_a = nonlinear(a)
        slope_b = nonlinear(halfway + half_weight * slope_a)
        slope_c = nonlinear(half_decay * a + half_weight * (2 * slope_b - slope))
        state = decay * state + first * slope + middle * (slope_a + slope_b) + last * slope_c
    return state


def face_conductances(coefficient: Array, axis: int) -> Array:
    """k/h² on the n + 1 faces along an axis of the unit box: harmonic means inside, and half a cell at each wall."""
    cells = coefficient.shape[axis]
    resistance = np.pad(0.5 / np.moveaxis(coefficient, axis, -1), [(0, 0)] * (coefficient.ndim - 1) + [(1, 1)])
    return np.moveaxis(cells**2 / (resistance[..., :-1] + resistance[..., 1:]), -1, axis)


def diffuse(coefficient: Array, source: Array, walls: tuple[int, ...]) -> Array:
    """Solve −∇·(k∇u) = f for one sample on the unit box, by cell-centred finite volumes.

    Args:
        coefficient: k in each cell.
        source: f in each cell.
        walls: The axes at whose two ends u = 0. The other sides are sealed.
    """
    shape = coefficient.shape
    bands = np.zeros((math.prod(shape[1:]) + 1, coefficient.size), order="F")
    for axis in range(len(shape)):
        faces = np.moveaxis(face_conductances(coefficient, axis), axis, 0)
        if axis not in walls:
            faces[[0, -1]] = 0
        bands[0] += np.moveaxis(faces[:-1] + faces[1:], 0, axis).ravel()
        # The last cell has no next one to couple with.
        faces[-1] = 0
        bands[math.prod(shape[axis + 1 :])] -= np.moveaxis(faces[1:], 0, axis).ravel()
    return solveh_banded(bands, source.ravel(), overwrite_ab=True, lower=True, check_finite=False).reshape(shape)


def halved_periodic(solve: Callable[[Array], Array], dimensions: int = 1) -> Callable[[Array], Array]:
    """A solver on half the points of a periodic grid, with trigonometric interpolation there and back."""

    def resampled(values: Array, factor: float) -> Array:
        for axis in range(-dimensions, 0):
            values = signal.resample(values, round(factor * values.shape[axis]), axis=axis)
        return values

    return lambda inputs: resampled(solve(resampled(inputs, 0.5)), 2)


def periodic_problem(
    name: str,
    traits: str,
    draw: Callable[[np.random.Generator], Array],
    solve: Callable[[Array], Array],
    dimensions: int = 1,
    noise: float = 0.0,
) -> Problem:
    """A problem on a periodic grid, whose coarse solver is the same one on half the points."""
    coarse = halved_periodic(solve, dimensions)
    return Problem(name, traits, draw, solve, coarse, dimensions=dimensions, periodic=True, noise=noise)


def doubled_cells(values: Array, dimensions: int) -> Array:
    """Values at cell centres, interpolated linearly to twice the cells a side."""
    for axis in range(-dimensions, 0):
        centres = np.arange(2 * values.shape[axis]) / 2 - 0.25
        values = make_interp_spline(np.arange(values.shape[axis]), values, k=1, axis=axis)(centres)
    return values


def halved_cells(solve: Callable[[Array], Array], dimensions: int) -> Callable[[Array], Array]:
    """A solver on half the cells a side: geometric means of its positive input, and linear interpolation back."""

    def coarse(inputs: Array) -> Array:
        for axis in range(-dimensions, 0):
            cells = np.moveaxis(inputs, axis, 0)
            inputs = np.moveaxis(np.sqrt(cells[::2] * cells[1::2]), 0, axis)
        return doubled_cells(solve(inputs), dimensions)

    return coarse
