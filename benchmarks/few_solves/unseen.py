"""Two problems that the teachers were not developed on."""

from typing import Any

from lightning_dlrom.fields import GaussianField, LogNormal, Matern, SquaredExponential, Uniform
from lightning_dlrom.problems import FiredrakeProblem, TimeDependentProblem, fd


class Convection(FiredrakeProblem):
    """Boussinesq flow of air in a square, heated unevenly from the left, at Rayleigh numbers from 3000 to 30,000."""

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(16, 16, comm=fd.COMM_SELF)

    def law(self) -> Any:
        return {"rayleigh": Uniform(3e3, 3e4), "wall": GaussianField(Matern(length=0.3, variance=0.04), mean=1.0)}

    def input_space(self, mesh: Any, name: str) -> Any:
        return self.boundary_space(mesh, 1, degree=2)

    def output_space(self, mesh: Any) -> Any:
        velocity = fd.VectorFunctionSpace(mesh, "CG", 2, name="velocity")
        return (
            velocity * fd.FunctionSpace(mesh, "CG", 1, name="pressure") * fd.FunctionSpace(mesh, "CG", 2, name="heat")
        )

    def residual(self, w: Any, test: Any, rayleigh: Any) -> Any:
        (u, p, heat), (v, q, s), prandtl = fd.split(w), fd.split(test), 0.71
        momentum = prandtl * fd.inner(fd.grad(u), fd.grad(v)) + fd.inner(fd.grad(u) * u, v) - p * fd.div(v)
        energy = fd.inner(fd.grad(heat), fd.grad(s)) + fd.inner(u, fd.grad(heat)) * s
        return (momentum - rayleigh * prandtl * heat * v[1] - q * fd.div(u) + energy) * fd.dx

    def boundary_conditions(self, space: Any, wall: Any) -> list[Any]:
        still = fd.DirichletBC(space.sub(0), 0, "on_boundary")
        return [still, fd.DirichletBC(space.sub(2), wall, 1), fd.DirichletBC(space.sub(2), 0, 2)]

    def nullspace(self, space: Any) -> Any:
        constant = fd.VectorSpaceBasis(constant=True, comm=space.comm)
        return fd.MixedVectorSpaceBasis(space, [space.sub(0), constant, space.sub(2)])


class Invasion(TimeDependentProblem):
    """Fisher's equation: a population spreads from a random place through a habitat of random growth rate."""

    end_time, steps, saved = 1.0, 15, 5

    def mesh(self) -> Any:
        return fd.UnitSquareMesh(24, 24, comm=fd.COMM_SELF)

    def law(self) -> Any:
        growth = LogNormal(GaussianField(SquaredExponential(length=0.4, variance=0.1), mean=1.6))
        return {"growth": growth, "x": Uniform(0.3, 0.7), "y": Uniform(0.3, 0.7)}

    def initial_condition(self, space: Any, x: Any, y: Any) -> Any:
        offset = fd.SpatialCoordinate(space.mesh()) - fd.as_vector([x, y])
        return 0.5 * fd.exp(-30 * fd.dot(offset, offset))

    def residual(self, u: Any, v: Any, growth: Any) -> Any:
        return (0.02 * fd.inner(fd.grad(u), fd.grad(v)) - growth * u * (1 - u) * v) * fd.dx


PROBLEMS = {"convection": Convection, "invasion": Invasion}
