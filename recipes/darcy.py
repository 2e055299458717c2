"""Darcy flow with a random log-permeability μ (Franco et al., §5.1.1).

−∇·(e^μ ∇u) = 10 on the unit square, and u = 0 on its boundary.
"""

from collections.abc import Callable
from typing import Any

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Kernel, Law
from lightning_dlrom.problems import FiredrakeProblem, Reflection, Symmetry, fd
from recipes import PRESETS
from recipes.stand_ins import DarcyStandIn


class Darcy(FiredrakeProblem):
    """Darcy flow.

    Args:
        cells: Cells along each side.
        kernel: The covariance of μ; exp(−|x − y|²) by default.
        field: Any other law of μ, in place of a Gaussian field with that kernel.
    """

    stand_in = DarcyStandIn()

    def __init__(self, cells: int = 50, kernel: Kernel | None = None, field: Law | None = None) -> None:
        self.cells, self.kernel, self.field = cells, kernel, field

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(self.cells, self.cells, comm=fd.COMM_SELF)

    def law(self) -> Law:
        return self.field or GaussianField(self.kernel)

    def residual(self, u: Any, v: Any, mu: Any) -> Any:
        return fd.exp(mu) * fd.inner(fd.grad(u), fd.grad(v)) * fd.dx(degree=2) - 10 * v * fd.dx

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0, "on_boundary")]

    def symmetries(self) -> list[Symmetry]:
        # The mesh's diagonals all lean one way, which leaves three of the square's seven.
        return [Reflection(lambda x: x[:, ::-1]), Reflection(lambda x: 1 - x), Reflection(lambda x: 1 - x[:, ::-1])]

    def quantities(self) -> dict[str, Callable[..., float]]:
        return {"peak": lambda u: u.max(), "average": lambda u: u.mean()}


if __name__ == "__main__":
    main(Darcy, PRESETS / "darcy")
