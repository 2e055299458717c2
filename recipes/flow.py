"""Steady flow round a cylinder, or in a cavity under a moving lid. It needs Firedrake.

(u·∇)u − ∇·σ = 0 and ∇·u = 0, with σ = ν(∇u + ∇uᵀ) − pI. The viscosity ν is a random field. The speed along the
inflow, or the lid, is a parabola of height 1 times a random profile. With both at their medians, the flow round the
cylinder is case 2D-1 of Schäfer and Turek.
"""

from typing import Any

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Law, LogNormal, Matern, SquaredExponential
from lightning_dlrom.problems import FiredrakeProblem, fd
from recipes import PRESETS
from recipes.channel import CYLINDER, DIAMETER, channel

WALLS, DRIVEN, MEAN_SPEED = (1, 2, 3), 4, 2 / 3


def stress(w: Any, viscosity: Any) -> Any:
    """σ, from the velocity and pressure in w."""
    u, p = fd.split(w)
    return 2 * viscosity * fd.sym(fd.grad(u)) - p * fd.Identity(2)


def constant_pressure(space: Any) -> Any:
    """The null space of an enclosed flow."""
    return fd.MixedVectorSpaceBasis(space, [space.sub(0), fd.VectorSpaceBasis(constant=True, comm=space.comm)])


class Flow(FiredrakeProblem):
    """The Navier-Stokes equations, by Taylor-Hood elements.

    Args:
        cells: Cells across the channel or the cavity.
        reynolds: The parabola's mean speed, times the width of the cylinder or the lid, over the median viscosity.
        cavity: Whether to solve in the unit square, whose top is the lid.
    """

    def __init__(self, cells: int = 8, reynolds: float = 20.0, cavity: bool = False) -> None:
        self.cells, self.reynolds, self.cavity = cells, reynolds, cavity
        self.body, self.width = (DRIVEN, 1.0) if cavity else (CYLINDER, DIAMETER)
        self.nullspace = constant_pressure if cavity else None

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(self.cells, self.cells, comm=fd.COMM_SELF) if self.cavity else channel(self.cells)

    def law(self) -> dict[str, Law]:
        median = MEAN_SPEED * self.width / self.reynolds
        field = GaussianField(Matern(length=1.0, variance=0.1, smoothness=2.5), mean=np.log(median))
        profile = GaussianField(SquaredExponential(length=0.4, variance=0.04), mean=1.0)
        return {"viscosity": LogNormal(field), "profile": profile}

    def input_space(self, mesh: Any, name: str) -> Any:
        return self.boundary_space(mesh, DRIVEN, degree=2) if name == "profile" else fd.FunctionSpace(mesh, "CG", 1)

    def output_space(self, mesh: Any) -> Any:
        return fd.VectorFunctionSpace(mesh, "CG", 2, name="velocity") * fd.FunctionSpace(mesh, "CG", 1, name="pressure")

    def residual(self, w: Any, test: Any, viscosity: Any) -> Any:
        (u, _), (v, q) = fd.split(w), fd.split(test)
        return (fd.inner(fd.grad(u) * u, v) + fd.inner(stress(w, viscosity), fd.grad(v)) - q * fd.div(u)) * fd.dx

    def boundary_conditions(self, space: Any, profile: Any) -> list[Any]:
        along = fd.SpatialCoordinate(space.sub(0).mesh())[0 if self.cavity else 1]
        driving = fd.as_vector([4 * along * (1 - along) * profile, 0])
        return [fd.DirichletBC(space.sub(0), driving, DRIVEN), fd.DirichletBC(space.sub(0), 0, WALLS)]

    def derived(self, w: Any, viscosity: Any) -> dict[str, Any]:
        """The coefficients of the force on the cylinder or the lid."""
        normal = fd.FacetNormal(viscosity.function_space().mesh())
        force = -2 / (MEAN_SPEED**2 * self.width) * stress(w, viscosity) * normal
        return {"drag": force[0] * fd.ds(self.body), "lift": force[1] * fd.ds(self.body)}


if __name__ == "__main__":
    main(Flow, PRESETS / "flow")
