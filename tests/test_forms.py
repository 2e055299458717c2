"""Time schemes, inputs in time and on a boundary, moving meshes and derived outputs, against exact answers."""

import numpy as np
import pytest

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import GaussianField, Uniform
from lightning_dlrom.problems import FiredrakeProblem, TimeDependentProblem, fd
from lightning_dlrom.problems.firedrake.spaces import mesh_from_arrays
from tests.test_singular import solved
from tests.test_solvers import rates

pytestmark = pytest.mark.firedrake


class String(TimeDependentProblem):
    """u = sin(πx) cos(πct), as a system of first order."""

    saved, include_start = 2, True

    def __init__(self, steps, scheme="radau"):
        self.steps, self.scheme = steps, scheme

    def mesh(self):
        return fd.UnitIntervalMesh(8)

    def output_space(self, mesh):
        return fd.FunctionSpace(mesh, "CG", 5, name="u") * fd.FunctionSpace(mesh, "CG", 5, name="speed")

    def law(self):
        return Uniform(1, 2)

    def initial_condition(self, space):
        return fd.as_vector([fd.sin(np.pi * fd.SpatialCoordinate(space.mesh().unique())[0]), 0])

    def residual(self, w, test, c):
        (u, speed), (a, b) = fd.split(w), fd.split(test)
        return (c**2 * u.dx(0) * b.dx(0) - speed * a) * fd.dx

    def boundary_conditions(self, space):
        return [fd.DirichletBC(space.sub(i), 0, "on_boundary") for i in range(2)]

    def derived(self, w, c):
        u, speed = fd.split(w)
        return {"energy": (speed**2 + c**2 * u.dx(0) ** 2) / 2 * fd.dx}


@pytest.mark.parametrize(("scheme", "order"), [("euler", 1), ("midpoint", 2), ("radau", 3), (("GaussLegendre", 2), 4)])
def test_each_scheme_has_its_order(scheme, order):
    errors = []
    for steps in (16, 32) if order > 1 else (128, 256):
        w, space = solved(String(steps, scheme), 1.3)
        (u, speed), angle = space.fields.values(), 1.3 * np.pi * space.times[:, None]
        shape = np.sin(np.pi * u.nodes[:, 0])
        phase = w[u.dofs[:, 0]] - 1j * w[speed.dofs[:, 0]] / (1.3 * np.pi)
        errors.append(np.abs(phase - shape * np.exp(1j * angle)).max())
    assert list(space.times) == [0, 0.5, 1]
    assert rates(errors) == pytest.approx(order, abs=0.1)


def test_gauss_conserves_energy():
    solver, mu = String(4, "gauss").solver("firedrake"), np.array([2.0])
    assert solver.derive(mu, solver(mu))["energy"] == pytest.approx([np.pi**2] * 3, rel=1e-8)


class Tank(TimeDependentProblem):
    """u′ = q(t) everywhere, or with `held` u = q(t) on the boundary of a rod that conducts at once."""

    end_time, steps, saved = 2.0, 4, 4

    def __init__(self, held=False):
        self.held = held

    def mesh(self):
        return fd.UnitIntervalMesh(2)

    def law(self):
        return GaussianField()

    def input_space(self, mesh, name):
        return self.time_space(2)

    def residual(self, u, v, q):
        return (1e9 * u.dx(0) * v.dx(0) if self.held else -q * v) * fd.dx

    def boundary_conditions(self, space, q):
        return [fd.DirichletBC(space, q, 1)] if self.held else []

    def derived(self, u, q):
        return {"inflow": q * fd.dx(u.function_space().mesh())}


@pytest.mark.parametrize(("held", "power"), [(False, 3), (True, 2)])
def test_an_input_may_be_a_process_in_time(held, power):
    solver = Tank(held).solver("firedrake")
    q, t = solver.input_space.coordinates[:, 0] ** 2, solver.output_space.times
    u = solver(q)
    assert u.reshape(4, 3)[:, 2] == pytest.approx(t**power / (1 if held else 3), rel=1e-7)
    assert solver.derive(q, u)["inflow"] == pytest.approx(t**2, rel=1e-7)


def test_a_process_must_cover_the_time():
    class Short(Tank):
        def mesh(self):
            return fd.UnitSquareMesh(1, 1)

        def input_space(self, mesh, name):
            return fd.FunctionSpace(fd.UnitIntervalMesh(4), "CG", 1)

    with pytest.raises(InputError, match=r"covers 0 to 2\.0"):
        Short().solver("firedrake")


@pytest.mark.parametrize("dimension", [2, 3])
def test_an_input_may_lie_on_a_boundary(dimension):
    class Flux(FiredrakeProblem):
        """u = xy, by its flux y through the side x = 1 and its values elsewhere."""

        def mesh(self):
            return fd.UnitSquareMesh(3, 4) if dimension == 2 else fd.UnitCubeMesh(2, 2, 1)

        def output_space(self, mesh):
            return fd.FunctionSpace(mesh, "CG", 2)

        def input_space(self, mesh, name):
            return self.boundary_space(mesh, 2)

        def law(self):
            return GaussianField()

        def residual(self, u, v, flux):
            return fd.inner(fd.grad(u), fd.grad(v)) * fd.dx - flux * v * fd.ds(2)

        def boundary_conditions(self, space):
            x = fd.SpatialCoordinate(space.mesh())
            return [fd.DirichletBC(space, x[0] * x[1], (1, 3, 4))]

    solver = Flux().solver("firedrake")
    on_side, x = solver.input_space.coordinates, solver.output_space.coordinates
    assert on_side[:, 0] == pytest.approx(np.ones(5 if dimension == 2 else 6))
    assert solver.input_space.norm(on_side[:, 1][None]) == pytest.approx(3**-0.5)
    assert solver(on_side[:, 1].copy()) == pytest.approx(x[:, 0] * x[:, 1], abs=1e-12)


class Ring(FiredrakeProblem):
    """Laplace's equation between the radii `inner` and 2, with the values 1 and 0."""

    def __init__(self, by_boundary):
        self.by_boundary = by_boundary

    def mesh(self):
        return _ring()

    def output_space(self, mesh):
        return fd.FunctionSpace(mesh, "CG", 2)

    def law(self):
        return Uniform(0.7, 1.4)

    def mesh_motion(self, mesh, inner):
        x = fd.SpatialCoordinate(mesh)
        radius = fd.sqrt(fd.dot(x, x))
        return {1: (inner - 1) * x} if self.by_boundary else (inner - 1) * (2 - radius) * x / radius

    def residual(self, u, v):
        return fd.inner(fd.grad(u), fd.grad(v)) * fd.dx

    def boundary_conditions(self, space):
        return [fd.DirichletBC(space, 1, 1), fd.DirichletBC(space, 0, 2)]

    def derived(self, u):
        steepness = fd.sqrt(fd.inner(fd.grad(u), fd.grad(u)))
        smooth = fd.FunctionSpace(u.function_space().mesh(), "CG", 1)
        return {"heat": steepness**2 * fd.dx, "gradient": fd.grad(u), "steepness": (steepness, smooth)}


def _ring():
    points = np.outer(np.linspace(1, 2, 7), np.exp(2j * np.pi * np.arange(64) / 64)).ravel()
    first = np.arange(6 * 64)
    beside = first - first % 64 + (first + 1) % 64
    cells = np.vstack([np.c_[first, beside, first + 64], np.c_[beside, beside + 64, first + 64]])
    circles = {1: lambda x: np.hypot(*x.T) < 1.01, 2: lambda x: np.hypot(*x.T) > 1.99}
    return mesh_from_arrays(np.c_[points.real, points.imag], cells, circles)


@pytest.mark.parametrize("by_boundary", [False, True])
def test_the_inputs_move_the_mesh_and_derived_outputs_are_of_the_moved_shape(by_boundary):
    solver = Ring(by_boundary).solver("firedrake")
    first = solver(np.array([0.7]))
    for inner in (1.4, 0.7):
        mu, slope = np.array([inner]), 1 / np.log(2 / inner)
        derived = solver.derive(mu, solver(mu))
        radii = np.hypot(*derived["points"].reshape(-1, 2).T)
        assert (radii.min(), radii.max()) == pytest.approx((inner, 2))
        assert derived["heat"] == pytest.approx(2 * np.pi * slope, rel=3e-3)
        assert derived["steepness"] == pytest.approx(slope / radii, rel=0.02)
        assert solver.derived_spaces["gradient"].shape == (3 * 12 * 64, 2)
    with pytest.raises(SolverError, match="tangled"):
        solver(np.array([2.1]))
    assert np.array_equal(solver(np.array([0.7])), first)
