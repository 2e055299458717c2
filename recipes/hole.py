"""A steel plate in tension, whose hole varies in size, place and outline. It needs Firedrake.

The plate is the unit square in plane stress, clamped on the left and pulled on the right. In the direction n from its
centre, the hole's edge lies at centre + radius · exp(outline) · n, where the outline is a Gaussian field on that edge.
"""

from typing import Any

import numpy as np

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Law, Matern, Uniform
from lightning_dlrom.problems import FiredrakeProblem, fd
from lightning_dlrom.problems.firedrake.spaces import mesh_from_arrays
from recipes import PRESETS
from recipes.plate import plate_with_hole

LEFT, RIGHT, HOLE = 1, 2, 3
# The hole of the reference mesh, which lies in the middle of the plate.
REFERENCE_RADIUS = 0.2
YOUNG, POISSON, PULL = 200e9, 0.3, 100e6


def stress(u: Any) -> Any:
    """σ = E / (1 − ν²) · ((1 − ν) ε + ν tr(ε) I)."""
    strain = fd.sym(fd.grad(u))
    return YOUNG / (1 - POISSON**2) * ((1 - POISSON) * strain + POISSON * fd.tr(strain) * fd.Identity(2))


class Hole(FiredrakeProblem):
    """Linear elasticity on a domain that the inputs shape.

    Args:
        spacing: The size of the cells.
    """

    def __init__(self, spacing: float = 0.025) -> None:
        self.spacing = spacing

    def mesh(self) -> Any:
        boundaries = {
            LEFT: lambda x: x[:, 0] < 1e-9,
            RIGHT: lambda x: x[:, 0] > 1 - 1e-9,
            HOLE: lambda x: np.linalg.norm(x - 0.5, axis=1) < REFERENCE_RADIUS + 1e-9,
        }
        return mesh_from_arrays(*plate_with_hole(self.spacing, REFERENCE_RADIUS), boundaries)

    def output_space(self, mesh: Any) -> Any:
        return fd.VectorFunctionSpace(mesh, "CG", 1, name="displacement")

    def input_space(self, mesh: Any, name: str) -> Any:
        return self.boundary_space(mesh, HOLE)

    def law(self) -> dict[str, Law]:
        outline = GaussianField(Matern(length=0.2, variance=0.06**2, smoothness=2.5))
        return {"radius": Uniform(0.15, 0.25), "x": Uniform(0.42, 0.58), "y": Uniform(0.42, 0.58), "outline": outline}

    def mesh_motion(self, mesh: Any, radius: Any, x: Any, y: Any, outline: Any) -> dict[int, Any]:
        at = fd.SpatialCoordinate(mesh)
        direction = (at - fd.as_vector([0.5, 0.5])) / REFERENCE_RADIUS
        return {HOLE: fd.as_vector([x, y]) + radius * fd.exp(outline) * direction - at}

    def residual(self, u: Any, v: Any) -> Any:
        return fd.inner(stress(u), fd.grad(v)) * fd.dx - PULL * v[0] * fd.ds(RIGHT)

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0, LEFT)]

    def derived(self, u: Any) -> dict[str, Any]:
        s = stress(u)
        von_mises = fd.sqrt(s[0, 0] ** 2 - s[0, 0] * s[1, 1] + s[1, 1] ** 2 + 3 * s[0, 1] ** 2)
        return {"von_mises": von_mises, "stretch": u[0] * fd.ds(RIGHT)}


if __name__ == "__main__":
    main(Hole, PRESETS / "hole")
