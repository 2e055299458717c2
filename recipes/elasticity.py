"""A plate with a hole, clamped on the left and pulled on the right, in plane stress. It needs Firedrake.

Young's modulus is a lognormal field about 200 GPa, and the pull is uniform between 50 and 150 MPa.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Law, LogNormal, Matern, Uniform
from lightning_dlrom.problems import FiredrakeProblem, fd
from lightning_dlrom.problems.firedrake.spaces import mesh_from_arrays
from recipes import PRESETS
from recipes.plate import plate_with_hole


class Elasticity(FiredrakeProblem):
    """Linear elasticity on the unit square without a disc.

    Args:
        spacing: The size of the cells.
        poisson: Poisson's ratio.
    """

    def __init__(self, spacing: float = 0.03, poisson: float = 0.3) -> None:
        self.spacing, self.poisson = spacing, poisson

    def mesh(self) -> Any:
        return mesh_from_arrays(
            *plate_with_hole(self.spacing), boundaries={1: lambda x: x[:, 0] < 1e-9, 2: lambda x: x[:, 0] > 1 - 1e-9}
        )

    def output_space(self, mesh: Any) -> Any:
        return fd.VectorFunctionSpace(mesh, "CG", 1, name="displacement")

    def law(self) -> dict[str, Law]:
        field = GaussianField(Matern(length=0.5, variance=0.09, smoothness=2.5), mean=np.log(200e9))
        return {"young": LogNormal(field), "load": Uniform(50e6, 150e6)}

    def residual(self, u: Any, v: Any, young: Any, load: Any) -> Any:
        nu, strain = self.poisson, fd.sym(fd.grad(u))
        stress = young / (1 - nu**2) * ((1 - nu) * strain + nu * fd.tr(strain) * fd.Identity(2))
        return fd.inner(stress, fd.grad(v)) * fd.dx - load * v[0] * fd.ds(2)

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0, 1)]

    def quantities(self) -> dict[str, Callable[..., float]]:
        return {"stretch": lambda u: u[:, 0].max()}


if __name__ == "__main__":
    main(Elasticity, PRESETS / "elasticity")
