"""Heat from a spot spreads through a plate of random conductivity. It needs Firedrake.

∂u/∂t − ∇·(k∇u) = f on the unit square, with u = 0 at first and on the boundary. The output is the trajectory.
"""

from collections.abc import Callable
from typing import Any

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Law, LogNormal, SquaredExponential
from lightning_dlrom.problems import TimeDependentProblem, fd
from recipes import PRESETS


class Heat(TimeDependentProblem):
    """The heat equation.

    Args:
        cells: Cells along each side.
    """

    end_time, steps, saved, scheme = 0.1, 20, 10, "euler"

    def __init__(self, cells: int = 24) -> None:
        self.cells = cells

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(self.cells, self.cells, comm=fd.COMM_SELF)

    def law(self) -> Law:
        return LogNormal(GaussianField(SquaredExponential(length=0.5, variance=0.25)))

    def residual(self, u: Any, v: Any, k: Any) -> Any:
        x, y = fd.SpatialCoordinate(u.function_space().mesh())
        source = 100 * fd.exp(-50 * ((x - 0.3) ** 2 + (y - 0.4) ** 2))
        return k * fd.inner(fd.grad(u), fd.grad(v)) * fd.dx - source * v * fd.dx(degree=3)

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0, "on_boundary")]

    def quantities(self) -> dict[str, Callable[..., float]]:
        return {"final peak": lambda u: u[-1].max()}


if __name__ == "__main__":
    main(Heat, PRESETS / "heat")
