"""What solves the simplest recipes where Firedrake is absent.

Each stand-in quotes the one statement that it solves. An edit to a recipe's mesh, spaces, form or
boundary conditions changes the recipe's statement, and the stand-in is then refused.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.problems.base import Solver
from lightning_dlrom.problems.forms import StandIn
from lightning_dlrom.spaces import Array, Space

_P1 = "fd.FunctionSpace(mesh, 'CG', 1)"
_SQUARE = "fd.UnitSquareMesh({0}, {0}, comm=fd.COMM_SELF)\n" + _P1 + "\n"
_GRADIENTS = "fd.inner(fd.grad(u), fd.grad(v))"


class DarcyStandIn(StandIn):
    """−∇·(e^μ ∇u) = 10, with the three-point rule that Firedrake uses for degree 2."""

    def statement(self, problem: Any) -> str:
        return (
            f"{_SQUARE.format(problem.cells)}[{_P1}]\n"
            f"(((fd.exp(mu) * {_GRADIENTS}) * fd.dx(degree=2)) - ((10 * v) * fd.dx))\n"
            "[fd.DirichletBC(V, 0, 'on_boundary')]\n('L2', 'L2', None, False, 9)"
        )

    def solver(self, problem: Any, mesh_file: Path | None) -> Solver:
        from lightning_dlrom.problems.embedded import Diffusion

        diffusion = Diffusion(problem.cells, mesh_file)
        at_points = diffusion.quadrature((np.array([[1, 1, 4], [1, 4, 1]]) / 6, np.full(3, 1 / 6)))[2]
        load = 10 * diffusion.space.gram.sum(axis=1)
        average = np.full(3, 1 / 3)
        return diffusion.solver(lambda mu: (np.exp(at_points @ mu).reshape(-1, 3) @ average, load), diffusion.space)


class InclusionStandIn(StandIn):
    """The inclusion problem. Its source is integrated only in the cells that it reaches."""

    def statement(self, problem: Any) -> str:
        x, y = (f"fd.SpatialCoordinate(u.function_space().mesh())[{axis}]" for axis in (0, 1))
        inside = f"fd.conditional(fd.lt(fd.max_value(abs(({x} - 0.5)), abs(({y} - 0.5))), 0.2), 1, 0)"
        source = f"(fd.exp(((-((({x} - x) ** 2) + (({y} - y) ** 2))) / 0.0002)) / {2e-4 * np.pi!r})"
        return (
            f"{_SQUARE.format(problem.cells)}[]\n"
            f"((((0.5 + (contrast * {inside})) * {_GRADIENTS}) * fd.dx(degree=1))"
            f" - (({source} * v) * fd.dx(degree=17)))\n"
            "[fd.DirichletBC(V, 0.1, 'on_boundary')]\n('L2', 'L2', None, False, 15)"
        )

    def solver(self, problem: Any, mesh_file: Path | None) -> Solver:
        from skfem.quadrature import get_quadrature_tri

        from lightning_dlrom.problems.embedded import Diffusion

        diffusion = Diffusion(problem.cells, mesh_file)
        points, weights, at_points = diffusion.quadrature(get_quadrature_tri(17))
        shapes = at_points.data.reshape(*weights.shape, 3) * weights[..., None]
        dofs = at_points.indices.reshape(shapes.shape)[:, 0]
        corners = diffusion.space.coordinates[dofs]
        centres, reach = corners.mean(axis=1), 0.09 + np.ptp(corners, axis=1).max()
        inside = np.abs(centres - 0.5).max(axis=1) < 0.2

        def terms(mu: Array) -> tuple[Array, Array]:
            near = np.flatnonzero(np.hypot(*(centres - mu[1:]).T) < reach)
            source = np.exp(-((points[near] - mu[1:]) ** 2).sum(axis=-1) / 2e-4) / (2e-4 * np.pi)
            load = np.bincount(dofs[near].ravel(), (source[:, None] @ shapes[near]).ravel(), diffusion.space.size)
            return 0.5 + mu[0] * inside, load.astype(float)

        return diffusion.solver(terms, Space.parameters(list(problem.laws())), boundary=0.1)


class SemilinearStandIn(StandIn):
    """u″ − 20u³ = x″ on the unit interval, by Newton's method on the tridiagonal Galerkin system."""

    def statement(self, problem: Any) -> str:
        return (
            f"fd.UnitIntervalMesh({problem.cells}, comm=fd.COMM_SELF)\n{_P1}\n[{_P1}]\n"
            "((fd.inner(fd.grad((u - mu)), fd.grad(v)) + ((20 * (u ** 3)) * v)) * fd.dx)\n"
            "[fd.DirichletBC(V, 0, 'on_boundary')]\n('L2', 'H10', None, False, 7)"
        )

    def solver(self, problem: Any, mesh_file: Path | None) -> Solver:
        from scipy.linalg import solveh_banded
        from scipy.sparse import diags_array

        from lightning_dlrom.problems.embedded import ArraySolver, Equations
        from lightning_dlrom.spaces.laplace import with_h1_norm

        if mesh_file is not None:
            raise InputError(
                "The embedded semilinear solver has its own mesh. Leave out --data.mesh, or use Firedrake."
            )
        h, first = 1 / problem.cells, np.arange(problem.cells)
        space = Space.p1(np.linspace(0, 1, problem.cells + 1)[:, None], np.stack([first, first + 1], axis=1))
        # Three Gauss points integrate the quartic terms exactly.
        points, weights = np.polynomial.legendre.leggauss(3)
        right, weights = (points + 1) / 2, weights * h / 2
        left = 1 - right

        def linearised(x: Array, u: Array) -> tuple[Array, Array]:
            """The residual at the inner nodes, and the Jacobian's diagonal above its subdiagonal."""
            values = np.outer(u[:-1], left) + np.outer(u[1:], right)
            source, slope = 20 * values**3 * weights, 60 * values**2 * weights
            residual = -np.diff(u - x, 2) / h + source[1:] @ left + source[:-1] @ right
            band = [2 / h + slope[1:] @ left**2 + slope[:-1] @ right**2, slope[1:] @ (left * right) - 1 / h]
            return residual, np.array(band)

        def equations(x: Array) -> Equations:
            def jacobian(u: Array) -> Any:
                diagonal, below = np.pad(linearised(x, u)[1], [(0, 0), (1, 1)], constant_values=1)
                return diags_array([below[:-1], diagonal, below[:-1]], offsets=[-1, 0, 1], format="csr")

            return Equations(lambda u: np.pad(linearised(x, u)[0], 1), jacobian)

        def solve(x: Array) -> Array:
            u = np.zeros_like(x)
            for _ in range(100):
                residual, band = linearised(x, u)
                step = solveh_banded(band, residual, lower=True)
                u[1:-1] -= step
                if np.abs(step).max() <= 1e-11 * np.abs(u).max():
                    return u
            raise SolverError("Newton's method did not converge.")

        inputs, ends = with_h1_norm(space, zero_boundary=True), np.array([0, problem.cells])
        return ArraySolver(solve, inputs, space, equations, ends, is_affine=False)
