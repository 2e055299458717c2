"""A point-like source beside a conductive inclusion: three parameters (Franco et al., §2.2).

−∇·(σ∇u) = f on the unit square, and u = 0.1 on its boundary. σ = 1/2 + contrast inside the inclusion
and 1/2 outside; f is a Gaussian of width 0.01 about (x, y). The paper's text does not give the
inclusion's shape: here it is the square (0.3, 0.7)², which follows the mesh.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.fields import Law, Uniform
from lightning_dlrom.problems import FiredrakeProblem, Reflection, Symmetry, fd
from lightning_dlrom.spaces import Array
from recipes import PRESETS
from recipes.stand_ins import InclusionStandIn


class Inclusion(FiredrakeProblem):
    """Diffusion from a moving source.

    Args:
        cells: Cells along each side.
    """

    stand_in = InclusionStandIn()

    def __init__(self, cells: int = 60) -> None:
        self.cells = cells

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(self.cells, self.cells, comm=fd.COMM_SELF)

    def law(self) -> dict[str, Law]:
        return {"contrast": Uniform(1, 4), "x": Uniform(0.1, 0.9), "y": Uniform(0.1, 0.9)}

    def residual(self, u: Any, v: Any, contrast: Any, x: Any, y: Any) -> Any:
        at = fd.SpatialCoordinate(u.function_space().mesh())
        inside = fd.conditional(fd.lt(fd.max_value(abs(at[0] - 0.5), abs(at[1] - 0.5)), 0.2), 1, 0)
        source = fd.exp(-((at[0] - x) ** 2 + (at[1] - y) ** 2) / 2e-4) / (2e-4 * np.pi)
        stiffness = (0.5 + contrast * inside) * fd.inner(fd.grad(u), fd.grad(v)) * fd.dx(degree=1)
        # The source is narrower than a cell, so it needs a rule of high degree.
        return stiffness - source * v * fd.dx(degree=17)

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0.1, "on_boundary")]

    def symmetries(self) -> list[Symmetry]:
        def moving(isometry: Callable[[Array], Array]) -> Symmetry:
            return Reflection(isometry, lambda mu: np.column_stack([mu[:, 0], isometry(mu[:, 1:])]))

        return [moving(lambda x: x[:, ::-1]), moving(lambda x: 1 - x), moving(lambda x: 1 - x[:, ::-1])]


if __name__ == "__main__":
    main(Inclusion, PRESETS / "inclusion")
