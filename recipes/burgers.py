"""Inviscid Burgers flow from a random initial state μ (Franco et al., §5.1.2).

∂v/∂t + ∂(c v²)/∂x = 0 on (0, 5), with v(0, t) = μ(0). The output is v at the end time.
"""

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import Clipped, GaussianSeries, Law
from lightning_dlrom.problems import PythonProblem
from lightning_dlrom.spaces import Array, Space
from recipes import PRESETS

LENGTH = 5.0


class Burgers(PythonProblem):
    """Burgers' equation, by upwind finite volumes.

    Args:
        cells: The number of cells.
        time_step: Δt.
        end_time: T.
        flux: c. The paper prints 1/4; the textbook equation has 1/2.
    """

    def __init__(self, cells: int = 500, time_step: float = 0.01, end_time: float = 2.0, flux: float = 0.25) -> None:
        if min(cells, time_step, end_time, flux) <= 0:
            raise InputError("cells, time_step, end_time and flux must all be positive.")
        self.cells, self.flux = cells, flux
        self.steps = int(np.ceil(end_time / time_step - 1e-9))
        self.ratio = end_time / self.steps * cells / LENGTH
        self._check_cfl(0.5)

    def law(self) -> Law:
        def terms(x: Array) -> Array:
            k = np.arange(1, self.cells + 1)[:, None]
            return np.sin(k * np.pi * x[:, 0] / LENGTH) / (2 * k**2)

        def bump(x: Array) -> Array:
            return ((x[:, 0] - 1) * (2 - x[:, 0])).clip(0) / 2

        return Clipped(GaussianSeries(terms, bump), 0.0, 0.5)

    def output_space(self) -> Space:
        return Space.finite_volumes(self.cells, LENGTH)

    def solve(self, mu: Array) -> Array:
        self._check_cfl(np.abs(mu).max())
        v = np.concatenate([mu[:1], mu, mu[-1:]])
        backward = v.min() < 0
        for _ in range(self.steps):
            # Godunov's flux, which is the upwind one where v ≥ 0.
            flux = np.maximum(v[:-1].clip(0), -v[1:].clip(None, 0)) ** 2 if backward else v[:-1] ** 2
            v[1:-1] -= self.flux * self.ratio * (flux[1:] - flux[:-1])
        return v[1:-1]

    def _check_cfl(self, largest: float) -> None:
        number = 2 * self.flux * largest * self.ratio
        if number > 1 + 1e-12:
            raise InputError(f"The CFL number is {number:.3g}, above 1. Divide time_step by at least that.")


if __name__ == "__main__":
    main(Burgers, PRESETS / "burgers")
