"""Sound of one frequency in a medium of random speed (de Hoop, Huang, Qian and Stuart 2022). It needs Firedrake.

−Δu − (1000/c)²u = 0 on the unit square, with flux 1 through the top for 0.35 < x < 0.65 and none elsewhere. The speed
is c = 20 + tanh(a), and the input a is a Gaussian field of covariance (−Δ + 9)⁻², cut to 100 modes.
"""

from typing import Any

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianSeries, Law
from lightning_dlrom.problems import FiredrakeProblem, fd
from lightning_dlrom.spaces import Array
from recipes import PRESETS

FREQUENCY, MEAN_SPEED, CELLS, MODES, SOURCE = 1000.0, 20.0, 100, 100, (0.35, 0.65)


def scaled_modes(points: Array) -> Array:
    """The leading non-constant orthonormal cosine modes, a row each, times their deviations (π²|k|² + 9)⁻¹."""
    pairs = sorted(np.ndindex(MODES, MODES), key=lambda k: k[0] ** 2 + k[1] ** 2)
    waves: Array = np.array(pairs[1 : MODES + 1])
    cosines = np.where(waves, np.sqrt(2), 1.0)[:, None] * np.cos(np.pi * waves[:, None] * points)
    return cosines.prod(axis=2) / (np.pi**2 * (waves**2).sum(axis=1, keepdims=True) + 9)


class Helmholtz(FiredrakeProblem):
    """The Helmholtz equation, by bilinear elements.

    Args:
        cells: Cells along each side. With a multiple of 20, the source ends at vertices.
    """

    def __init__(self, cells: int = CELLS) -> None:
        self.cells = cells

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(self.cells, self.cells, quadrilateral=True, comm=fd.COMM_SELF)

    def law(self) -> Law:
        return GaussianSeries(scaled_modes)

    def residual(self, u: Any, v: Any, a: Any) -> Any:
        x, _ = fd.SpatialCoordinate(u.function_space().mesh())
        wavenumber = FREQUENCY / (MEAN_SPEED + fd.tanh(a))
        flux = fd.conditional(fd.And(x > SOURCE[0], x < SOURCE[1]), 1, 0)
        return (fd.inner(fd.grad(u), fd.grad(v)) - wavenumber**2 * u * v) * fd.dx(degree=3) - flux * v * fd.ds(4)


if __name__ == "__main__":
    main(Helmholtz, PRESETS / "helmholtz")
