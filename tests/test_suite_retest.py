"""The solvers of the suite's retest against independent answers."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from benchmarks.suite import retest
from benchmarks.suite.meshes import square_mesh


def centres(cells):
    return (np.arange(cells) + 0.5) / cells


def test_ginzburg_landau_matches_finite_differences():
    def rate(t, a):
        near, far = (np.roll(a, shift) + np.roll(a, -shift) for shift in (1, 2))
        return a + (1 + 1.5j) * (16 * near - far - 30 * a) / (12 * (50 / 192) ** 2) - (1 - 1.5j) * abs(a) ** 2 * a

    angle = 2 * np.pi * np.arange(192) / 192
    initial = np.array([0.3 + 0.5 * np.cos(3 * angle), 0.4 * np.sin(2 * angle + 1)])
    other = solve_ivp(rate, (0, 2), initial[0] + 1j * initial[1], t_eval=[0.5, 1, 1.5, 2], rtol=1e-7, atol=1e-9).y.T
    assert abs(retest.ginzburg_landau(initial[None], frames=4)[0] - abs(other) ** 2).max() < 5e-3


def test_shallow_water_has_its_seiches_and_keeps_its_energy():
    x, y = np.meshgrid(*[np.pi * centres(40)] * 2, indexing="ij")
    mode = np.cos(x) * np.cos(2 * y)
    seiche = retest.shallow_water(np.full((1, 40, 40), 0.64), 1e-7 * mode)[0, 0]
    assert abs(1e7 * seiche - mode * np.cos(0.8 * np.pi * np.sqrt(5) * 0.5)).max() < 1e-5
    depth, surface = 1 + 0.4 * np.cos(2 * x) * np.cos(y), 0.2 * mode
    eta, u, v = retest.shallow_water(depth[None], surface)[0]
    assert np.sum(eta**2 + (depth + eta) * (u**2 + v**2)) == pytest.approx(np.sum(surface**2), rel=1e-4)


def test_the_weld_matches_the_heat_kernel_and_stores_its_latent_heat():
    energy, travel, width = 0.05, 0.5, 0.08
    x, shares = centres(32), centres(200)[:, None]
    variance = width**2 + 2 * retest.WELD_TIME * (1 - shares)

    def mirrored(points, source, length):
        images = (source, -source, 2 * length - source)
        return sum(np.exp(-((points - at) ** 2) / (2 * variance)) for at in images) / np.sqrt(2 * np.pi * variance)

    along, across = mirrored(x, retest.WELD_START + travel * shares, 1), mirrored(x[:16], 0, 0.5)
    exact = energy * np.einsum("ti,tj,tk->ijk", along, across, across) / len(shares)
    plain, melted = retest.weld(np.array([[energy, travel, width, 0], [energy, travel, width, 0.5]]))
    assert abs(plain - exact).max() < 0.02 * exact.max()
    # Cells at the melting point hold any part of the latent heat.
    hidden = energy * 32**3 - melted.sum()
    assert 0 < 0.5 * np.sum(melted > 1 + 1e-9) < hidden < 0.5 * np.sum(melted > 1 - 1e-9)


def test_contact_converges_to_a_manufactured_sag_with_a_flat_patch():
    def error(spacing):
        mesh = square_mesh(spacing)
        x, y = np.pi * mesh.p
        # With s = sin x sin y, the sag 1 − (1 − 2s)₊² meets the floor at 1 with no slope.
        s = np.sin(x) * np.sin(y)
        slopes = np.pi**2 * ((np.cos(x) * np.sin(y)) ** 2 + (np.sin(x) * np.cos(y)) ** 2)
        clearance = (1 - 2 * s).clip(min=0)
        load = 8 * slopes + 8 * np.pi**2 * s * clearance
        return np.sqrt(np.mean((retest.contact(load[None], mesh, gap=1.0)[0] - 1 + clearance**2) ** 2))

    assert error(1 / 48) < 0.4 * error(1 / 24) < 0.4 * 0.02


@pytest.mark.parametrize("problem", retest.PROBLEMS, ids=lambda problem: problem.name)
def test_coarse_solvers_are_near_the_fine_ones(problem):
    inputs = problem.draw(np.random.default_rng(0))[None]
    fine, coarse = problem.solve(inputs), problem.coarse(inputs)
    assert coarse.shape == fine.shape
    assert 0 < np.linalg.norm(coarse - fine) < 0.25 * np.linalg.norm(fine)
