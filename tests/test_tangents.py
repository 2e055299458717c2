"""Tangents against central differences of whole solves."""

import numpy as np
import pytest

from lightning_dlrom.fields import GaussianField, Uniform, draw
from lightning_dlrom.problems import TimeDependentProblem, fd
from recipes.darcy import Darcy
from recipes.inclusion import Inclusion
from recipes.semilinear import Semilinear
from tests.test_forms import Ring, String, Tank
from tests.test_singular import CG
from tests.test_solving import Beam, Floating, Multiplier, OpenLevel


class Cooling(TimeDependentProblem):
    """Nonlinear, with inputs in its initial state, its boundary values and its time term."""

    steps, saved, include_start = 4, 2, True

    def mesh(self):
        return fd.UnitIntervalMesh(6)

    def law(self):
        return {"start": GaussianField(), "level": Uniform(1, 2)}

    def initial_condition(self, space, start):
        return start**2

    def residual(self, u, v):
        return (u.dx(0) * v.dx(0) + u**3 * v) * fd.dx

    def time_term(self, rate, v, level):
        return level * rate * v * fd.dx

    def boundary_conditions(self, space, level, t):
        return [fd.DirichletBC(space, level * t, 1)]


class Windy(Floating):
    def residual(self, u, v, reaction, wind):
        return super().residual(u, v, reaction, wind) + reaction * u.dx(0) * v.dx(0) * fd.dx


def check(solver, mu, directions):
    (solution, found), step = solver.differentiated(mu, directions), 1e-4
    differences = [(solver(mu + step * each) - solver(mu - step * each)) / (2 * step) for each in directions]
    assert np.array_equal(solution, solver(mu))
    assert np.abs(differences).max() > 0
    assert found.values == pytest.approx(np.array(differences), abs=1e-4 * np.abs(differences).max())
    stored = solver.differentiated(mu, directions, known=solution)[1]
    assert stored.values == pytest.approx(found.values, abs=1e-4 * np.abs(differences).max())


@pytest.mark.parametrize("problem", [Darcy(6), Inclusion(20), Semilinear(cells=20)], ids=lambda p: type(p).__name__)
def test_the_embedded_solvers_tangents(problem):
    solver = problem.solver("embedded")
    mu, *others = draw(problem.joint_law().sampler(solver.input_space), 0, range(3))
    check(solver, mu, (others - mu) / 10)


@pytest.mark.firedrake
@pytest.mark.parametrize(
    ("problem", "size"),
    [
        pytest.param(Darcy(4), 1, id="field"),
        pytest.param(Beam(push=True), 0.5, id="nonlinear with boundary values"),
        pytest.param(OpenLevel(convection=True), 0.05, id="mixed with a null space"),
        pytest.param(Multiplier(), 0.05, id="real space"),
        pytest.param(Windy("line", options={**CG, "ksp_rtol": 1e-13}), 1, id="the user's options"),
        pytest.param(Ring(by_boundary=True), 1, id="moving mesh"),
        pytest.param(String(4), 1, id="wave"),
        pytest.param(Tank(), 1, id="process"),
        pytest.param(Cooling(), 1, id="initial state"),
    ],
)
def test_firedrakes_tangents(problem, size):
    solver = problem.solver("firedrake")
    mu, *directions = size * np.random.default_rng(0).uniform(0.8, 1.2, (3, solver.input_space.size))
    check(solver, mu, np.array(directions))
