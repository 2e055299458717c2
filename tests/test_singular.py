"""Singular systems give no snapshot, and badly scaled ones are solved."""

import numpy as np
import pytest

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import GaussianField, Uniform
from lightning_dlrom.problems import FiredrakeProblem, TimeDependentProblem, fd
from lightning_dlrom.problems.firedrake import factor, system

pytestmark = pytest.mark.firedrake

CG = {"snes_type": "ksponly", "ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-10}
LU = {"ksp_type": "preonly", "pc_type": "lu"}


class Diffusion(FiredrakeProblem):
    """−Δu + wind·∂ₓu + reaction·u = cos 2πx with no flux, or periodic. The source has zero mean."""

    def __init__(self, mesh="square", degree=1, nonlinear=False, options=None, has_reaction=False):
        self.kind, self.degree, self.nonlinear, self.has_reaction = mesh, degree, nonlinear, has_reaction
        self.solver_parameters = options

    def mesh(self):
        return {
            "square": lambda: fd.UnitSquareMesh(16, 16),
            "line": lambda: fd.UnitIntervalMesh(64),
            "ring": lambda: fd.PeriodicUnitIntervalMesh(37),
        }[self.kind]()

    def output_space(self, mesh):
        return fd.FunctionSpace(mesh, "CG", self.degree)

    def law(self):
        return {"reaction": Uniform(0, 1), "wind": Uniform(0, 1)}

    def residual(self, u, v, reaction, wind):
        x = fd.SpatialCoordinate(u.function_space().mesh())[0]
        form = (1 + u**2 if self.nonlinear else 1) * fd.inner(fd.grad(u), fd.grad(v)) - fd.cos(2 * np.pi * x) * v
        if self.has_reaction:
            form += (reaction * u + fd.max_value(wind - 2, 0) * u.dx(0)) * v
        return form * fd.dx(degree=8)


def solved(problem, *mu):
    solver = problem.solver("firedrake")
    return solver(np.resize(np.array(mu, float), solver.input_space.size)), solver.output_space


@pytest.mark.parametrize(
    "settings",
    [{}, {"mesh": "line"}, {"mesh": "ring", "degree": 3}, {"nonlinear": True}, {"options": CG}, {"options": LU}],
    ids=str,
)
def test_a_level_that_nothing_fixes_stops_the_run(settings):
    with pytest.raises(InputError, match=r"singular for every input.*constants in 'u'"):
        solved(Diffusion(**settings), 0.5, 0.5)


def test_constants_are_found_where_lu_is_too_dear(monkeypatch):
    monkeypatch.setattr(system, "SMALL_SYSTEM", 0)
    with pytest.raises(InputError, match="constants"):
        solved(Diffusion(options=CG), 0.5, 0.5)
    solved(Diffusion(options=CG, has_reaction=True), 1e-6, 0)


@pytest.mark.parametrize(("nonlinear", "small"), [(False, 10**4), (False, 0), (True, 10**4)])
@pytest.mark.parametrize("mesh", ["square", "line"])
def test_one_singular_input_fails_alone_and_leaves_no_trace(mesh, nonlinear, small, monkeypatch):
    monkeypatch.setattr(factor, "SMALL_SYSTEM", small)
    solver = Diffusion(mesh, nonlinear=nonlinear, has_reaction=True).solver("firedrake")
    before = solver(np.array([0.5, 0.0]))
    with pytest.raises(SolverError, match=r"singular for this input.*constants"):
        solver(np.array([0.0, 0.0]))
    solver(np.array([0.5, 50.0]))
    with pytest.raises((SolverError, fd.ConvergenceError), match=r"not finite|converge"):
        solver(np.array([np.nan, 0.0]))
    assert np.array_equal(solver(np.array([0.5, 0.0])), before)


@pytest.mark.parametrize("reaction", [1e-6, -30.0])
def test_the_suggested_small_term_and_helmholtz_are_solved(reaction):
    u, space = solved(Diffusion(degree=3, has_reaction=True), reaction, 0)
    exact = np.cos(2 * np.pi * space.coordinates[:, 0]) / (4 * np.pi**2 + reaction)
    assert u == pytest.approx(exact, abs=1e-3 * exact.max())


class Cavity(FiredrakeProblem):
    def __init__(self, convection=False, penalty=0.0, degree=2):
        self.convection, self.penalty, self.degree = convection, penalty, degree

    def mesh(self):
        return fd.UnitSquareMesh(6, 6)

    def output_space(self, mesh):
        velocity = fd.VectorFunctionSpace(mesh, "CG", self.degree, name="velocity")
        return velocity * fd.FunctionSpace(mesh, "CG", 1, name="pressure")

    def law(self):
        return Uniform(1, 2)

    def residual(self, w, test, viscosity):
        (u, p), (v, q) = fd.split(w), fd.split(test)
        form = viscosity * fd.inner(fd.grad(u), fd.grad(v)) - p * fd.div(v) - q * fd.div(u)
        if self.penalty:
            form -= fd.Constant(self.penalty) / viscosity * p * q
        return (form + fd.inner(fd.grad(u) * u, v) if self.convection else form) * fd.dx

    def boundary_conditions(self, space):
        x, y = fd.SpatialCoordinate(space.mesh().unique())
        return [fd.DirichletBC(space.sub(0), fd.as_vector([4 * x * (1 - x) * y, 0]), "on_boundary")]


@pytest.mark.parametrize(("convection", "viscosity"), [(False, 1e-9), (False, 1), (False, 1e9), (True, 0.05)])
def test_an_enclosed_flow_leaves_its_pressure_open(convection, viscosity):
    with pytest.raises(InputError, match="constants in 'pressure'"):
        solved(Cavity(convection), viscosity)


def test_spurious_pressure_modes_are_found_too():
    class Pinned(Cavity):
        def output_space(self, mesh):
            return fd.VectorFunctionSpace(mesh, "CG", 1) * fd.FunctionSpace(mesh, "DG", 0, name="pressure")

        def boundary_conditions(self, space):
            return [fd.DirichletBC(space.sub(0), fd.Constant((1, 0)), (1, 3, 4))]

    with pytest.raises(InputError, match=r"a mode of.*'pressure'"):
        solved(Pinned(), 1)


def test_a_small_penalty_gives_the_zero_mean_pressure_in_any_units():
    reference, space = solved(Cavity(penalty=1e-6), 1)
    dofs = space.field("pressure").dofs.ravel()
    assert abs((space.gram @ reference)[dofs].sum()) < 1e-6
    for viscosity in (1e-12, 1e12):
        w, _ = solved(Cavity(penalty=1e-10), viscosity)
        assert w[dofs] / viscosity == pytest.approx(reference[dofs], abs=1e-3)
    solved(Cavity(convection=True, penalty=1e-6), 0.05)


def test_time_steps_do_not_fix_a_pressure():
    class Unsteady(Cavity, TimeDependentProblem):
        steps = saved = 2

        def time_term(self, rate, test):
            return (rate[0] * test[0] + rate[1] * test[1]) * fd.dx

    with pytest.raises(InputError, match="constants in 'pressure'"):
        solved(Unsteady(), 1)


@pytest.mark.parametrize(("sliding", "motions"), [(False, "rotations and translations"), (True, r"\(translations")])
def test_a_body_that_is_not_held_names_its_rigid_motions(sliding, motions):
    class Pulled(FiredrakeProblem):
        def mesh(self):
            return fd.UnitSquareMesh(5, 5)

        def output_space(self, mesh):
            return fd.VectorFunctionSpace(mesh, "CG", 2)

        def law(self):
            return Uniform(1e11, 2e11)

        def residual(self, u, v, modulus):
            pull = 1e6 * fd.inner(fd.FacetNormal(u.function_space().mesh()), v) * fd.ds
            return modulus * fd.inner(fd.sym(fd.grad(u)), fd.sym(fd.grad(v))) * fd.dx - pull

        def boundary_conditions(self, space):
            return [fd.DirichletBC(space.sub(0), 0, 1)] if sliding else []

    with pytest.raises(InputError, match=f"{motions}.*'u'"):
        solved(Pulled(), 2e11)


@pytest.mark.parametrize("scale", [1e-20, 1.0])
def test_a_floating_inclusion_of_high_contrast_is_solved(scale):
    class Layers(FiredrakeProblem):
        def mesh(self):
            return fd.UnitIntervalMesh(30)

        def input_space(self, mesh, name):
            return fd.FunctionSpace(mesh, "DG", 0)

        def law(self):
            return GaussianField()

        def residual(self, u, v, k):
            return k * u.dx(0) * v.dx(0) * fd.dx

        def boundary_conditions(self, space):
            return [fd.DirichletBC(space, 0, 1), fd.DirichletBC(space, 1, 2)]

    k = scale * np.repeat([1, 1e10, 1], 10)
    assert solved(Layers(), *k)[0][1:] == pytest.approx(np.cumsum(1 / k) / np.sum(1 / k), abs=1e-4)
