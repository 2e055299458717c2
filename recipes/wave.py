"""A random force on a spot sends waves through a membrane of random speed. It needs Firedrake.

∂²u/∂t² − ∇·(c²∇u) = q(t) f(x) on the unit square, from rest, with u = 0 on the boundary. The output is the trajectory
of u and ∂u/∂t.
"""

from typing import Any

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Law, LogNormal, Matern
from lightning_dlrom.problems import TimeDependentProblem, fd
from recipes import PRESETS


class Wave(TimeDependentProblem):
    """The wave equation, as a system of first order. The scheme adds no energy and takes none.

    Args:
        cells: Cells along each side.
    """

    end_time, steps, saved, include_start, scheme = 1.0, 40, 40, True, "gauss"

    def __init__(self, cells: int = 20) -> None:
        self.cells = cells

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(self.cells, self.cells, comm=fd.COMM_SELF)

    def law(self) -> dict[str, Law]:
        speed = LogNormal(GaussianField(Matern(length=0.5, variance=0.01, smoothness=2.5)))
        return {"speed": speed, "force": GaussianField(Matern(length=0.2), mean=2.0)}

    def input_space(self, mesh: Any, name: str) -> Any:
        return self.time_space() if name == "force" else fd.FunctionSpace(mesh, "CG", 1)

    def output_space(self, mesh: Any) -> Any:
        return fd.FunctionSpace(mesh, "CG", 1, name="displacement") * fd.FunctionSpace(mesh, "CG", 1, name="velocity")

    def residual(self, w: Any, test: Any, speed: Any, force: Any) -> Any:
        (u, velocity), (a, b) = fd.split(w), fd.split(test)
        x, y = fd.SpatialCoordinate(speed.function_space().mesh())
        spot = fd.exp(-40 * ((x - 0.4) ** 2 + (y - 0.45) ** 2))
        return (speed**2 * fd.inner(fd.grad(u), fd.grad(b)) - velocity * a - force * spot * b) * fd.dx(degree=2)

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(part, 0, "on_boundary") for part in space]

    def derived(self, w: Any, speed: Any) -> dict[str, Any]:
        u, velocity = fd.split(w)
        return {"energy": (velocity**2 + speed**2 * fd.inner(fd.grad(u), fd.grad(u))) / 2 * fd.dx}


if __name__ == "__main__":
    main(Wave, PRESETS / "wave")
