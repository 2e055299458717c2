"""Null spaces, multipliers, continuation and the user's own solve, against exact answers or Firedrake's solver."""

import numpy as np
import pytest

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import Uniform
from lightning_dlrom.problems import FiredrakeProblem, TimeDependentProblem, fd
from lightning_dlrom.problems.firedrake.spaces import from_function
from tests.test_singular import CG, LU, Cavity, Diffusion, solved

pytestmark = pytest.mark.firedrake


class Floating(Diffusion):
    def nullspace(self, space):
        return fd.VectorSpaceBasis(constant=True, comm=space.comm)


@pytest.mark.parametrize("options", [None, CG], ids=["default", "cg"])
def test_a_null_space_of_constants_gives_zero_mean(options):
    u, space = solved(Floating("line", degree=3, options=options), 0.5, 0.5)
    assert u == pytest.approx(np.cos(2 * np.pi * space.coordinates[:, 0]) / (4 * np.pi**2), abs=1e-8)


def test_vectors_that_are_not_null_are_refused():
    with pytest.raises(InputError, match="not in the null space"):
        solved(Floating("line", has_reaction=True), 0.5, 0.5)


class OpenLevel(Cavity):
    def nullspace(self, space):
        return fd.MixedVectorSpaceBasis(space, [space.sub(0), fd.VectorSpaceBasis(constant=True, comm=space.comm)])


class Multiplier(Cavity):
    def output_space(self, mesh):
        return super().output_space(mesh) * fd.FunctionSpace(mesh, "R", 0, name="multiplier")

    def residual(self, w, test, viscosity):
        (u, p, r), (v, q, s) = fd.split(w), fd.split(test)
        form = viscosity * fd.inner(fd.grad(u), fd.grad(v)) - p * fd.div(v) - q * fd.div(u) + r * q + p * s
        return (form + fd.inner(fd.grad(u) * u, v)) * fd.dx


def test_a_null_space_a_multiplier_and_a_penalty_agree_on_a_cavity():
    reference, _ = solved(Cavity(convection=True, penalty=1e-7), 0.05)
    assert solved(OpenLevel(convection=True), 0.05)[0] == pytest.approx(reference, abs=1e-5)
    with_multiplier, space = solved(Multiplier(), 0.05)
    assert with_multiplier[:-1] == pytest.approx(reference, abs=1e-5)
    assert with_multiplier[space.field("multiplier").dofs].item() == 0


def test_a_multiplier_that_is_not_zero_is_kept():
    class Balanced(FiredrakeProblem):
        """−u″ + r = source, with no flux and zero mean: r is the source."""

        def mesh(self):
            return fd.UnitIntervalMesh(8)

        def output_space(self, mesh):
            return fd.FunctionSpace(mesh, "CG", 1) * fd.FunctionSpace(mesh, "R", 0)

        def law(self):
            return Uniform(1, 2)

        def residual(self, w, test, source):
            (u, r), (v, s) = fd.split(w), fd.split(test)
            return (u.dx(0) * v.dx(0) + (r - source) * v + u * s) * fd.dx

    assert solved(Balanced(), 1.5)[0] == pytest.approx([0] * 9 + [1.5], abs=1e-12)


def test_time_steps_keep_a_null_space():
    class Unsteady(OpenLevel, TimeDependentProblem):
        end_time, steps, saved = 20.0, 10, 1

        def time_term(self, rate, test):
            return (rate[0] * test[0] + rate[1] * test[1]) * fd.dx

    assert solved(Unsteady(), 1)[0] == pytest.approx(solved(OpenLevel(), 1)[0], abs=1e-6)


class Beam(FiredrakeProblem):
    """A neo-Hookean cantilever under a load at its tip, or with its tip pushed down by `push`."""

    def __init__(self, push=False, options=None):
        self.push, self.solver_parameters = push, options

    def mesh(self):
        return fd.RectangleMesh(10, 1, 10, 1)

    def output_space(self, mesh):
        return fd.VectorFunctionSpace(mesh, "CG", 2)

    def law(self):
        return Uniform(0, 1)

    def residual(self, u, v, load):
        gradient = fd.Identity(2) + fd.grad(u)
        stress = 0.4 * (gradient - fd.inv(gradient).T) + 0.6 * fd.ln(fd.det(gradient)) * fd.inv(gradient).T
        return fd.inner(stress, fd.grad(v)) * fd.dx(degree=4) + fd.Constant(not self.push) * load * v[1] * fd.ds(2)

    def boundary_conditions(self, space, load):
        pushed = [fd.DirichletBC(space, fd.as_vector([-load / 8, -load]), 2)] if self.push else []
        return [fd.DirichletBC(space, 0, 1), *pushed]


def by_firedrake(problem, load, increments):
    space, level = problem.output_space(problem.mesh()), fd.Constant(0.0)
    u = fd.Function(space)
    form, conditions = problem.residual(u, fd.TestFunction(space), level), problem.boundary_conditions(space, level)
    solver = fd.NonlinearVariationalSolver(fd.NonlinearVariationalProblem(form, u, conditions))
    for share in np.linspace(0, 1, increments + 1)[1:]:
        level.assign(share * load)
        solver.solve()
    return from_function(u).ravel()


def test_newton_succeeds_where_firedrakes_default_does():
    assert solved(Beam(), 0.003)[0] == pytest.approx(by_firedrake(Beam(), 0.003, 1), abs=1e-7)


@pytest.mark.parametrize(("push", "load", "options"), [(False, 0.05, None), (True, 4, None), (True, 4, LU)])
def test_continuation_takes_over_and_leaves_no_trace(push, load, options):
    with pytest.raises(fd.ConvergenceError):
        by_firedrake(Beam(push), load, 1)
    solver = Beam(push, options).solver("firedrake")
    small = solver(np.array([load / 100]))
    assert solver(np.array([load])) == pytest.approx(by_firedrake(Beam(push), load, 100), abs=1e-5)
    assert np.array_equal(solver(np.array([load / 100])), small)


class Roots(FiredrakeProblem):
    """u² + u = level at each point."""

    def mesh(self):
        return fd.UnitIntervalMesh(3)

    def law(self):
        return Uniform(0, 6)

    def residual(self, u, v, level):
        return (u**2 + u - level) * v * fd.dx


def test_a_load_with_no_solution_says_how_far_it_got():
    with pytest.raises(SolverError, match="stopped at 25% of the load"):
        solved(Roots(), -1)


def test_an_initial_guess_chooses_the_branch():
    class Negative(Roots):
        def initial_guess(self, space, level):
            return -level

    assert solved(Roots(), 6)[0] == pytest.approx(2)
    assert solved(Negative(), 6)[0] == pytest.approx(-3)


def test_the_users_own_solve_gets_the_inputs_and_gives_the_snapshot():
    class Own(FiredrakeProblem):
        mesh, law = Roots.mesh, Roots.law

        def solve(self, space, level):
            return fd.Function(space).interpolate(level * fd.SpatialCoordinate(space.mesh())[0])

    class Growing(Own, TimeDependentProblem):
        steps = saved = 2

        def solve(self, space, level):
            u = super().solve(space, level)
            yield u
            yield u.assign(2 * u)

    class Overwritten(Growing):
        def solve(self, space, level):
            return list(super().solve(space, level))

    assert Own().backend("auto", None) == "firedrake"
    assert solved(Own(), 3)[0] == pytest.approx([0, 1, 2, 3])
    assert solved(Growing(), 3)[0] == pytest.approx([0, 1, 2, 3, 0, 2, 4, 6])
    with pytest.raises(InputError, match="one Function for several times"):
        solved(Overwritten(), 3)
