"""The benchmark suite's solvers against independent answers, and its bookkeeping."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import circulant
from scipy.spatial import Delaunay
from scipy.special import erfc
from skfem import Basis, ElementTriP1, MeshTri
from skfem.models import unit_load

from benchmarks.peers import kernel, with_validation
from benchmarks.peers.search import searched
from benchmarks.peers.transforms import Targets, features, training_rows
from benchmarks.suite import development, grids, published, results, unseen, unseen_solvers
from benchmarks.suite.__main__ import named_problems
from benchmarks.suite.meshes import matern_field, square_mesh, transferred
from benchmarks.suite.problem import TEST_SAMPLES, Problem
from lightning_dlrom import ArrayDataModule

PROBLEMS = {name: group[0] for name, group in named_problems().items() if group[0].name == name}
CHEAP = Problem("cheap", "", lambda rng: rng.standard_normal(16), np.tanh, counts=(30,))


def relative(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


def drawn(name):
    return PROBLEMS[name].draw(np.random.default_rng(0))[None]


def ring(points, length=1.0):
    return length * np.arange(points) / points


def centres(cells):
    return (np.arange(cells) + 0.5) / cells


def derivative_matrix(points, length):
    """Trigonometric differentiation on an even number of points, by its closed form."""
    steps = np.arange(1, points)
    return circulant(np.r_[0, np.pi / length * (-1.0) ** steps / np.tan(np.pi * steps / points)])


def test_allen_cahn_follows_its_ode_and_settles_into_tanh_profiles():
    growth = 0.01 * np.exp(5.0)
    flat = development.allen_cahn(np.full((1, 128), 0.01))
    assert np.allclose(flat, growth / np.sqrt(1 - 0.01**2 + growth**2), rtol=1e-6)
    x = ring(128)
    settled = development.allen_cahn(np.cos(2 * np.pi * x)[None], duration=12.0)[0]
    assert relative(settled, np.tanh((abs(x - 0.5) - 0.25) / (np.sqrt(2) * 0.015))) < 1e-4


def test_burgers_matches_the_cole_hopf_integral():
    x, y, viscosity, time = ring(256)[:, None], np.linspace(-1, 2, 3000), 0.003, 0.3
    action = (x - y) ** 2 / (2 * time) - 0.6 * np.cos(2 * np.pi * y) / (2 * np.pi)
    exact = np.average((x - y) / time, weights=np.exp(-action / (2 * viscosity)), axis=1)
    assert relative(development.burgers(0.6 * np.sin(2 * np.pi * x.T))[0], exact) < 1e-4


def test_kuramoto_sivashinsky_matches_another_integrator():
    initial, d = drawn("kuramoto"), derivative_matrix(128, 64.0)
    linear = -d @ d - np.linalg.matrix_power(d, 4)
    exact = solve_ivp(lambda t, u: linear @ u - u * (d @ u), (0, 4), initial[0], t_eval=[1, 2, 3, 4], rtol=1e-6).y.T
    assert relative(development.kuramoto_sivashinsky(initial)[0, :4], exact) < 1e-3


def test_navier_stokes_has_the_right_decay_and_advection():
    x, y = np.meshgrid(*[ring(32, 2 * np.pi)] * 2, indexing="ij")
    vortices = np.cos(x) * np.cos(2 * y)
    assert np.allclose(development.navier_stokes(vortices[None])[0], np.exp(-5 * 0.02 * 3) * vortices)
    # ψ = cos x + cos(2y)/4 gives −v·∇ω = 3/2 sin x sin 2y.
    shear, moment = (np.cos(x) + np.cos(2 * y))[None], 1e-5
    rate = (development.navier_stokes(shear, viscosity=0.0, duration=moment) - shear) / moment
    assert relative(rate[0], 1.5 * np.sin(x) * np.sin(2 * y)) < 1e-4


def test_layers_in_series_carry_the_flux_of_their_harmonic_mean():
    permeability = drawn("layer")[0, :, 0]
    pressure, flux = development.layer(np.tile(permeability[:, None], (1, 1, 32)))[0]
    resistances = 1e-3 * (100 / 32) / permeability
    assert np.allclose(flux, 2e5 / resistances.sum(), rtol=1e-9, atol=0)
    assert np.allclose(pressure, 2e5 - flux * (np.cumsum(resistances) - resistances / 2)[:, None])


def test_a_rough_layer_carries_the_same_water_through_every_section():
    through = development.layer(drawn("layer"))[0, 1].sum(axis=1)
    assert np.ptp(through) < 1e-9 * through.mean()


def test_finite_volumes_converge_at_second_order_in_3d():
    def error(cells):
        axes = np.meshgrid(*[centres(cells)] * 3, indexing="ij")
        slopes, u = (1.0, -0.5, 0.3), np.prod(np.sin(np.pi * np.array(axes)), axis=0)
        k = np.exp(sum(slope * x for slope, x in zip(slopes, axes, strict=True)))
        drift = sum(slope * np.pi / np.tan(np.pi * x) for slope, x in zip(slopes, axes, strict=True))
        return relative(grids.diffuse(k, k * u * (3 * np.pi**2 - drift), walls=(0, 1, 2)), u)

    assert error(8) / error(16) == pytest.approx(4, rel=0.05)


def test_the_cube_has_the_mean_of_its_sine_series():
    i, j, k = np.meshgrid(*[np.arange(1.0, 60, 2)] * 3)
    exact = np.sum(512 / (np.pi**8 * (i * j * k) ** 2 * (i**2 + j**2 + k**2)))
    assert development.cube(np.full((1, 16, 16, 16), 2.0)).mean() == pytest.approx(exact / 2, rel=0.03)


def test_advection_has_the_exact_layers_of_a_free_stream():
    angle, step, spacing = 0.4, 0.3, development.ADVECTION_SPACING
    x, y = square_mesh(spacing).p
    u = development.advection(np.array([[angle, -2.0, step]]))[0]
    along, across = x * np.cos(angle) + (y - step) * np.sin(angle), (y - step) * np.cos(angle) - x * np.sin(angle)
    inside = (x > 0.3) & (x < 0.85) & (y < 0.9)
    assert abs(u[inside] - erfc(across[inside] / np.sqrt(4e-2 * along[inside].clip(0.01))) / 2).max() < 0.04
    u, low = development.advection(np.array([[0.0, -1.7, 2.0]]))[0], abs(y - 0.3) < 0.1
    assert abs(u[low] + np.expm1((x[low] - 1) / 10**-1.7)).max() < 0.04


def test_the_plate_matches_an_exact_solution_on_an_annulus():
    rim = np.exp(2j * np.pi * ring(96))
    z = np.outer(np.linspace(0.5, 1, 21), rim).ravel()
    points, r = np.stack([z.real, z.imag]), abs(z)
    cells = Delaunay(points.T).simplices
    annulus = MeshTri(points, cells[(cells >= len(rim)).any(axis=1)].T.copy())
    assert relative(development.plate(np.log(r)[None], annulus)[0], 0.75 - r / 2 - 0.25 / r) < 5e-3


def test_helmholtz_matches_its_cosine_series():
    t, m = np.linspace(0, 1, 101), np.arange(200)[:, None, None]
    flux = np.where(m > 0, 2, 1) * (0.65 * np.sinc(0.65 * m) - 0.35 * np.sinc(0.35 * m))
    decay = np.sqrt((np.pi * m) ** 2 - 5.0**2 + 0j)
    exact = (flux * np.cos(np.pi * m * t[:, None]) * np.cosh(decay * t) / (decay * np.sinh(decay))).sum(axis=0).real
    assert relative(published.helmholtz(np.full((1, 101, 101), 1000 / 5.0))[0], exact) < 2e-3


def test_schroedinger_carries_a_soliton():
    x = ring(256, 30.0) - 15
    real, imaginary = unseen_solvers.schroedinger((1.5 / np.cosh(1.5 * x))[None])[0]
    assert relative(real + 1j * imaginary, 1.5 / np.cosh(1.5 * x) * np.exp(1.5**2 * 1j)) < 1e-6


def test_cahn_hilliard_has_its_growth_rate_and_its_steady_stripes():
    x, y = np.meshgrid(*[ring(48)] * 2, indexing="ij")
    ripple, squared = 1e-6 * np.cos(2 * np.pi * (2 * x + 3 * y)), 13 * (2 * np.pi) ** 2
    growth = np.exp(0.01 * squared * (1 - 0.025**2 * squared))
    stripes = np.tanh((abs(x - 0.5) - 0.25) / (np.sqrt(2) * 0.025))
    grown, kept = unseen_solvers.cahn_hilliard(np.array([ripple, stripes]))
    assert relative(grown, growth * ripple) < 1e-6
    assert relative(kept, stripes) < 1e-3


def test_lorenz96_matches_another_integrator():
    def rate(t, x):
        return [(x[(j + 1) % 40] - x[j - 2]) * x[j - 1] - x[j] + 8 for j in range(40)]

    initial, times = drawn("lorenz96"), np.linspace(0.05, 0.6, 12)
    exact = solve_ivp(rate, (0, 0.6), initial[0], t_eval=times, rtol=1e-9, atol=1e-9).y.T
    assert relative(unseen_solvers.lorenz96(initial)[0], exact) < 1e-4


def test_the_shock_tube_has_the_exact_states_and_shock_of_sods_problem():
    gas, speeds = unseen_solvers.shock_tube(np.array([[1, 1, 0.125, 0.1, 0.5]]))[0], (centres(256) - 0.5) / 0.15
    for speed, density in ((0.45, 0.42632), (1.35, 0.26557)):
        assert gas[:, abs(speeds - speed).argmin()] == pytest.approx([density, 0.92745, 0.30313], rel=5e-3)
    assert speeds[gas[2] > 0.2].max() == pytest.approx(1.75216, abs=speeds[1] - speeds[0])


def test_first_arrivals_converge_to_the_circular_rays_of_a_linear_velocity():
    def error(cells):
        depth, offset = np.meshgrid(2000 * centres(cells), 2000 * centres(cells) - 1000, indexing="ij")
        velocity = 2000 + 0.75 * depth
        exact = np.arccosh(1 + 0.75**2 * (depth**2 + offset**2) / (2 * 2000 * velocity)) / 0.75
        return relative(unseen_solvers.first_arrivals(velocity[None])[0], exact)

    assert error(128) < 0.65 * error(64) < 0.65 * 0.02


def test_poisson_boltzmann_recovers_a_manufactured_potential():
    x, y, z = np.meshgrid(*[np.pi * centres(20)] * 3, indexing="ij")
    u = 2.5 * np.sin(x) * np.sin(2 * y) * np.sin(3 * z)
    assert relative(unseen_solvers.poisson_boltzmann((14 * np.pi**2 * u + 50 * np.sinh(u))[None])[0], u) < 1e-6


def test_the_meniscus_climbs_a_wall_to_its_exact_height_and_weighs_what_the_walls_pull():
    mesh, bond, angles = square_mesh(unseen.SPACING, unseen.ROD), 100.0, np.array([[40.0, 90, 90], [60, 75, 120]])
    climbing, mixed = unseen_solvers.meniscus(np.insert(angles, 0, bond, axis=1), mesh)
    height = np.sqrt(2 * (1 - np.sin(np.radians(40))) / bond)
    assert climbing[mesh.p[0] == 0].mean() == pytest.approx(height, rel=0.02)
    volume = unit_load.assemble(Basis(mesh, ElementTriP1())) @ mixed
    assert bond * volume == pytest.approx(np.cos(np.radians(angles[1])) @ [2, 2, 2 * np.pi * unseen.ROD[2]], rel=2e-3)


def test_fisher_carries_the_exact_front_of_ablowitz_and_zeppetella():
    mesh, rate, diffusivity = square_mesh(unseen.SPACING), 1.5, 4e-4

    def front(time):
        return (1 + np.exp(np.sqrt(rate / (6 * diffusivity)) * (mesh.p[0] - 0.35) - 5 * rate * time / 6)) ** -2

    final = unseen_solvers.fisher(np.full((1, mesh.nvertices), rate), front(0), mesh, diffusivity, duration=4.0)[0]
    assert relative(final, front(4.0)) < 0.01


@pytest.mark.parametrize("hole", [None, development.PLATE_HOLE])
def test_meshes_cover_their_domain_with_sound_triangles(hole):
    mesh, coarse = square_mesh(1 / 40, hole), square_mesh(1 / 20, hole)
    corners = (mesh.p[0] + 1j * mesh.p[1])[mesh.t]
    sides = corners - np.roll(corners, 1, axis=0)
    area = abs((sides[0] * sides[1].conj()).imag).sum() / 2
    assert area == pytest.approx(1 - np.pi * hole[2] ** 2 if hole else 1, abs=1e-3)
    assert abs(np.angle(-sides / np.roll(sides, 1, axis=0), deg=True)).min() > 15
    assert np.allclose(transferred(coarse.p, coarse, mesh), mesh.p)


def test_random_fields_have_their_covariance():
    rng, mesh = np.random.default_rng(0), square_mesh(1 / 4)
    rough = np.array([grids.bounded_field(rng, (200,), scale=0.2, smoothness=0.5) for _ in range(2000)])
    assert np.mean(rough**2) == pytest.approx(1, abs=0.05)
    assert np.mean(rough[:, 40:] * rough[:, :-40]) == pytest.approx(np.exp(-1), abs=0.05)
    draw = matern_field(mesh, scale=np.sqrt(3) / 4)
    smooth = np.array([draw(rng) for _ in range(4000)])
    assert np.mean(smooth[:, 0] * smooth[:, 1]) == pytest.approx(2 / np.e, abs=0.05)


@pytest.mark.parametrize("name", [problem.name for problem in development.PROBLEMS + unseen.PROBLEMS if problem.coarse])
def test_coarse_solvers_are_near_the_fine_ones(name):
    fine, coarse = PROBLEMS[name].solve(drawn(name)), PROBLEMS[name].coarse(drawn(name))
    assert coarse.shape == fine.shape
    assert 0 < relative(coarse, fine) < 0.25


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DLROM_SUITE_DATA", str(tmp_path))
    monkeypatch.setattr(results, "RESULTS", tmp_path)


def test_stored_samples_are_reused_until_the_solver_changes(folder):
    solved = []
    counting = replace(CHEAP, solve=lambda rows: solved.extend(rows) or np.tanh(rows))
    first = counting.samples(210)
    assert np.array_equal(first, counting.samples(210))
    assert len(solved) == TEST_SAMPLES + 30 + 1
    inputs, outputs = replace(CHEAP, solve=np.sin).samples(210)
    assert np.array_equal(inputs, first[0]) and np.allclose(outputs, np.sin(inputs))


def test_noise_spares_the_test_set_and_peers_see_no_held_out_sample(folder):
    snapshots = with_validation(replace(CHEAP, noise=0.01).datamodule(200).load())
    splits = snapshots.inputs.splits
    errors = {
        key: relative(snapshots.outputs.take(at), np.tanh(snapshots.inputs.take(at))) for key, at in splits.items()
    }
    assert errors["test"] == 0 and errors["train"] == pytest.approx(0.01, rel=0.1)
    assert sorted(np.r_[splits["train"], splits["calibration"], splits["test"]]) == list(range(200 + TEST_SAMPLES))


@pytest.fixture(scope="module")
def two_fields():
    mu = np.random.default_rng(0).uniform(1, 2, (30, 2))
    waves = np.sin(mu[:, :, None] * np.linspace(1, 3, 20))
    return ArrayDataModule(mu, waves * np.array([[1e5], [1e-5]])).load()


@pytest.mark.parametrize("amplitude", [False, True])
def test_targets_weigh_fields_alike_and_lead_back(two_fields, amplitude):
    targets = Targets(two_fields.outputs, amplitude)
    assert np.allclose(targets.restore(targets.rows), training_rows(two_fields.outputs), atol=0)
    energies = ((targets.rows + targets.mean)[:, :40] ** 2).reshape(-1, 2, 20).sum(axis=2).mean(axis=0)
    assert np.allclose(energies, 1)


def test_leave_one_out_equals_a_fit_without_the_sample(two_fields):
    x, y = features(two_fields.inputs, 2, 0.0)(training_rows(two_fields.inputs)), training_rows(two_fields.outputs)
    gram, mean = (1 + ((x[:, None] - x) ** 2).sum(axis=2) / 4) ** -0.5, y.mean(axis=0)
    refit = mean + gram[0, 1:] @ np.linalg.solve(gram[1:, 1:] + 1e-3 * np.eye(len(x) - 1), y[1:] - mean)
    found = kernel.leave_one_out(kernel.inverse_multiquadric, two_fields, 2, 0.0, 2.0, 1e-3, amplitude=False)
    assert np.allclose(found[0], refit, atol=0)


@given(st.integers(0, 8), st.integers(0, 8))
def test_the_search_follows_a_diagonal_valley_to_its_floor(a, b):
    def error(setting):
        x, y = setting["a"] - a, setting["b"] - b
        return 1 + 10 * abs(x - y) + abs(x + y)

    assert searched(error, {"a": list(range(9)), "b": list(range(9))}) == ({"a": a, "b": b}, 1)


def test_the_table_compares_with_the_best_peer_and_not_with_the_coarse_solver_or_ourselves(folder):
    errors = {"ours": (0.01, 0.001), "FNO": (0.02, None), "pyMOR": (0.5, 0.008), "coarse solver": (1e-6, 1e-6)}
    errors[results.COMPARE] = (1e-5, 1e-5)
    for contender, pair in errors.items():
        for count, error in zip((100, 1000), pair, strict=True):
            results.Row("p", count, contender, error, 1.0, 1e-6, 1, {"n": 7, "family": "local"}).store()
    text = results.tables([("p", 100), ("p", 1000), ("unrun", 100)], list(errors))
    assert "| p | 1000 | 0.1 | failed | 0.8 | 0.0001 | 0.001 | 8 | 7 | local |" in text
    assert "over 2 cases: geometric mean 4, least 2." in text
