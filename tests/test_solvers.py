import runpy

import meshio
import numpy as np
import pytest
from skfem.quadrature import get_quadrature_tri

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import draw
from lightning_dlrom.problems import embedded, forms
from lightning_dlrom.problems.embedded import Diffusion
from lightning_dlrom.spaces.evaluation import transfer
from recipes.burgers import Burgers
from recipes.darcy import Darcy
from recipes.inclusion import Inclusion
from recipes.plate import plate_with_hole
from recipes.semilinear import Semilinear
from tests.helpers import ROOT


def rates(errors):
    return np.log2(np.divide(errors[:-1], errors[1:]))


@pytest.mark.parametrize("banded", [True, False])
def test_embedded_solver_converges_at_second_order(banded, monkeypatch):
    monkeypatch.setattr(embedded, "MAX_BAND", 2**24 * banded)
    errors = []
    for cells in (8, 16, 32):
        diffusion = Diffusion(cells)
        points, weights, at_points = diffusion.quadrature(get_quadrature_tri(4))
        x, y = np.pi * np.moveaxis(points, -1, 0)
        sigma, exact = np.exp(points[..., 0]), np.sin(x) * np.sin(y)
        source = sigma * (2 * np.pi**2 * exact - np.pi * np.cos(x) * np.sin(y))
        u = diffusion.solve(np.average(sigma, axis=1, weights=weights), at_points.T @ (source * weights).ravel())
        errors.append(np.sqrt(weights.ravel() @ (at_points @ u - exact.ravel()) ** 2))
    assert rates(errors) == pytest.approx(2, abs=0.1)


def test_darcy_has_the_series_solution_for_constant_permeability():
    k = np.arange(1, 200, 2)
    centre = (
        160 / np.pi**4 * (np.outer((-1.0) ** (k // 2) / k, (-1.0) ** (k // 2) / k) / np.add.outer(k**2, k**2)).sum()
    )
    assert Darcy(50).solver("embedded")(np.full(2601, np.log(2))).max() == pytest.approx(centre / 2, rel=1e-3)


@pytest.fixture
def no_firedrake(monkeypatch):
    monkeypatch.setattr(forms, "has_firedrake", lambda: False)


@pytest.mark.parametrize(
    ("old", "new", "served"),
    [
        ("# The mesh's diagonals", "# An edited comment on diagonals", True),
        ("GaussianField(self.kernel)", "GaussianField(self.kernel, mean=1.0)", True),
        ("10 * v", "20 * v", False),
        ("fd.exp(mu)", "fd.exp(2 * mu)", False),
        ('0, "on_boundary"', "0, 1", False),
        ("UnitSquareMesh(self.cells, self.cells", "UnitSquareMesh(self.cells, 3", False),
        ("        return fd.exp(mu)", "        mu.assign(0)\n        return fd.exp(mu)", False),
        ("        return fd.exp(mu)", "        mu.dat.data[:] = 0\n        return fd.exp(mu)", False),
        ("    stand_in =", "    norm = 'H1'\n    stand_in =", False),
    ],
)
def test_the_embedded_solver_never_stands_in_for_an_edited_form(old, new, served, tmp_path, no_firedrake):
    source = (ROOT / "recipes/darcy.py").read_text()
    assert old in source
    (tmp_path / "mine.py").write_text(source.replace(old, new))
    problem = runpy.run_path(str(tmp_path / "mine.py"))["Darcy"]()
    if served:
        assert problem.backend("auto", None) == "embedded"
    else:
        with pytest.raises(SolverError, match="scripts/install-firedrake"):
            problem.backend("auto", None)


def test_nor_for_an_overridden_one(no_firedrake):
    class Doubled(Darcy):
        def residual(self, u, v, mu):
            return super().residual(u, v, 2 * mu)

    with pytest.raises(SolverError, match="unedited"):
        Doubled().backend("embedded", None)


def test_asking_for_firedrake_without_it_gives_the_install_command(no_firedrake):
    with pytest.raises(SolverError, match="scripts/install-firedrake"):
        Darcy().backend("firedrake", None)


def test_a_mesh_file_replaces_the_square(tmp_path):
    vertices, cells = plate_with_hole(0.1)
    meshio.write_points_cells(tmp_path / "plate.vtu", np.pad(vertices, [(0, 0), (0, 1)]), [("triangle", cells)])
    solver = Darcy().solver("embedded", tmp_path / "plate.vtu")
    u, radius = solver(np.zeros(len(vertices))), np.hypot(*(solver.output_space.coordinates - 0.5).T)
    assert u[radius < 0.2001].max() == 0 < u.max()


def test_the_inclusion_source_is_integrated_accurately():
    # Reciprocity holds only if both narrow sources are integrated as the same smoothing of u.
    solver = Inclusion().solver("embedded")
    a, b = np.array([0.2031, 0.4177]), np.array([0.8112, 0.6593])
    points, weights, at_points = Diffusion(60).quadrature(get_quadrature_tri(19))

    def smoothed(u, centre):
        return (
            (np.exp(-((points - centre) ** 2).sum(axis=-1) / 2e-4) * weights).ravel() @ (at_points @ u) / (2e-4 * np.pi)
        )

    assert smoothed(solver(np.array([2, *a])), b) == pytest.approx(smoothed(solver(np.array([2, *b])), a), rel=1e-8)


@pytest.mark.parametrize("flux", [0.25, 0.5])
@pytest.mark.parametrize("shock", [True, False])
def test_burgers_converges_to_the_exact_riemann_solution(shock, flux):
    errors = []
    for cells in (250, 1000):
        x = (np.arange(cells) + 0.5) * 5 / cells
        left, right = (0.5, 0.1) if shock else (0.1, 0.5)
        exact = np.where(x < 2 + 2 * flux * 0.6, left, right) if shock else np.clip((x - 2) / (4 * flux), left, right)
        errors.append(np.abs(Burgers(cells, 5 / cells, flux=flux).solve(np.where(x < 2, left, right)) - exact).mean())
    assert errors[1] < min(errors[0] / 2.5, 2e-3)


def test_burgers_conserves_mass_and_keeps_zero():
    x = (np.arange(500) + 0.5) / 100
    mu = 0.5 * np.exp(-20 * (x - 2) ** 2)
    assert Burgers().solve(mu).sum() == pytest.approx(mu.sum(), rel=1e-13)
    assert not Burgers().solve(np.zeros(500)).any()


def test_burgers_refuses_a_step_past_the_cfl_limit():
    with pytest.raises(InputError, match="CFL"):
        Burgers(time_step=0.05)
    with pytest.raises(InputError, match="CFL"):
        Burgers().solve(np.full(500, 3.0))


def test_semilinear_galerkin_converges_at_second_order():
    # For u = sin(πt), x″ = u″ − 20u³ has this solution.
    errors, fine = [], Semilinear(1024).solver("embedded").output_space
    for cells in (16, 32, 64):
        solver = Semilinear(cells).solver("embedded")
        t = np.pi * solver.input_space.coordinates[:, 0]
        x = np.sin(t) + 5 * (3 * np.sin(t) - np.sin(3 * t) / 9) / np.pi**2
        errors.append(
            fine.norm((transfer(solver.output_space, fine) @ solver(x) - np.sin(np.pi * fine.coordinates[:, 0]))[None])[
                0
            ]
        )
    assert rates(errors) == pytest.approx(2, abs=0.05)


@pytest.mark.firedrake
@pytest.mark.parametrize("problem", [Darcy(), Inclusion(), Semilinear()], ids=lambda p: type(p).__name__)
def test_both_back_ends_get_the_same_fields_and_agree(problem):
    solvers = [problem.solver(problem.backend(name, None)) for name in ("embedded", "firedrake")]
    assert len({(s.input_space.digest, s.output_space.digest) for s in solvers}) == 1
    inputs = [draw(problem.joint_law().sampler(s.input_space), 0, range(3)) for s in solvers]
    assert inputs[0] == pytest.approx(inputs[1], abs=1e-8, rel=0)
    outputs = [np.array([s(mu) for mu in rows]) for s, rows in zip(solvers, inputs, strict=True)]
    assert np.abs(outputs[0] - outputs[1]).max() < 1e-8 * np.abs(outputs[0]).max()
