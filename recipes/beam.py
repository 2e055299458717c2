"""A rubber cantilever bends far under a load on its tip. It needs Firedrake.

The beam is 10 long and 1 thick, and in two dimensions in plane strain. It is neo-Hookean: with F = I + ∇u and
J = det F, the stress is P = μ(F − F⁻ᵀ) + λ ln(J) F⁻ᵀ. Young's modulus is a lognormal field about 1. The load keeps its
direction, and lowers the tip by up to about four fifths of the length.
"""

from typing import Any, Literal

from lightning_dlrom.cli import main
from lightning_dlrom.fields import GaussianField, Law, LogNormal, Matern, Uniform
from lightning_dlrom.problems import FiredrakeProblem, fd
from recipes import PRESETS

LENGTH, CLAMPED, TIP = 10, 1, 2


class Beam(FiredrakeProblem):
    """Hyperelasticity, by quadratic elements.

    Args:
        cells: Cells through the thickness. In three dimensions 2 gives 3075 dofs, and 5 gives 36,663.
        dimension: That of the space.
        max_load: The greatest load for each unit of area. The least is a fifth of it.
        poisson: Poisson's ratio.
    """

    def __init__(
        self, cells: int = 3, dimension: Literal[2, 3] = 2, max_load: float = 0.006, poisson: float = 0.3
    ) -> None:
        self.cells, self.dimension, self.max_load, self.poisson = cells, dimension, max_load, poisson

    def mesh(self) -> Any:
        if self.dimension == 2:
            return fd.RectangleMesh(LENGTH * self.cells, self.cells, LENGTH, 1, comm=fd.COMM_SELF)
        return fd.BoxMesh(LENGTH * self.cells, self.cells, self.cells, LENGTH, 1, 1, comm=fd.COMM_SELF)

    def law(self) -> dict[str, Law]:
        young = LogNormal(GaussianField(Matern(length=3.0, variance=0.1)))
        return {"young": young, "load": Uniform(self.max_load / 5, self.max_load)}

    def output_space(self, mesh: Any) -> Any:
        return fd.VectorFunctionSpace(mesh, "CG", 2, name="displacement")

    def lame(self, young: Any) -> tuple[Any, Any]:
        """μ and λ."""
        mu = young / (2 * (1 + self.poisson))
        return mu, 2 * mu * self.poisson / (1 - 2 * self.poisson)

    def residual(self, u: Any, v: Any, young: Any, load: Any) -> Any:
        (mu, lam), F = self.lame(young), fd.Identity(self.dimension) + fd.grad(u)
        piola = mu * (F - fd.inv(F).T) + lam * fd.ln(fd.det(F)) * fd.inv(F).T
        return fd.inner(piola, fd.grad(v)) * fd.dx(degree=4) + load * v[1] * fd.ds(TIP)

    def boundary_conditions(self, space: Any) -> list[Any]:
        return [fd.DirichletBC(space, 0, CLAMPED)]

    def derived(self, u: Any, young: Any) -> dict[str, Any]:
        """The von Mises stress. Cauchy's stress PFᵀ/J is S = μ(FFᵀ − I)/J plus a pressure, which does not count."""
        (mu, _), F = self.lame(young), fd.Identity(self.dimension) + fd.grad(u)
        S = mu * (F * F.T - fd.Identity(self.dimension)) / fd.det(F)
        return {"von_mises": fd.sqrt(abs(3 * fd.inner(S, S) - fd.tr(S) ** 2) / 2)}


if __name__ == "__main__":
    main(Beam, PRESETS / "beam")
