"""A solution map that is identity plus compact, and invertible (Furuya et al., A.1).

Δu − 20u³ = Δx on the unit interval or square, with u = 0 on the boundary and x a random sine series.
"""

from itertools import product
from typing import Any, Literal

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianSeries, Law
from lightning_dlrom.problems import FiredrakeProblem, Reflection, SignFlip, Symmetry, fd
from lightning_dlrom.spaces import Array
from recipes import PRESETS
from recipes.stand_ins import SemilinearStandIn


class Semilinear(FiredrakeProblem):
    """A semilinear elliptic equation. The operator works in H¹₀, and errors are reported in L2.

    Args:
        cells: Cells along each side.
        dimension: 1, or 2, which needs Firedrake.
    """

    input_norm = "H10"
    stand_in = SemilinearStandIn()

    def __init__(self, cells: int = 256, dimension: Literal[1, 2] = 1) -> None:
        self.cells, self.dimension = cells, dimension

    def mesh(self) -> Any:
        if self.dimension == 1:
            return fd.UnitIntervalMesh(self.cells, comm=fd.COMM_SELF)
        return fd.UnitSquareMesh(self.cells, self.cells, comm=fd.COMM_SELF)

    def law(self) -> Law:
        def terms(points: Array) -> Array:
            # 64 terms either way: sin(kπt) / k², or products of sines over the mean of their k².
            waves = np.array(list(product(range(1, 65 if self.dimension == 1 else 9), repeat=self.dimension)))
            return np.sin(np.pi * waves[:, None] * points).prod(axis=2) / (waves**2).mean(axis=1, keepdims=True)

        return GaussianSeries(terms)

    def residual(self, u: Any, v: Any, x: Any) -> Any:
        return (fd.inner(fd.grad(u - x), fd.grad(v)) + 20 * u**3 * v) * fd.dx

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0, "on_boundary")]

    def symmetries(self) -> list[Symmetry]:
        return [SignFlip(), Reflection(lambda x: 1 - x)]


if __name__ == "__main__":
    main(Semilinear, PRESETS / "semilinear")
