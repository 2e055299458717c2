"""The solvers of the suite's blind check against independent answers."""

import numpy as np
import pytest
import skfem
from scipy.integrate import solve_ivp
from skfem.helpers import ddot, div, sym_grad
from skfem.models import unit_load

from benchmarks.suite import final
from benchmarks.suite.meshes import square_mesh


def test_infiltration_matches_the_pressure_form_and_keeps_its_water():
    conductivity, head, index, initial, rain, storm = row = [2.0, 20, 0.4, 0.4, 0.7, 3.51]
    dz = 100 / 128

    def rate(t, s):
        suction = head * s ** (-1 / index)
        k = conductivity * (head / suction) ** (2 + 3 * index)
        inner = (k[1:] + k[:-1]) / 2 * (1 + np.diff(suction) / dz)
        return -np.diff(np.r_[rain * conductivity * (t < storm), inner, k[-1]]) / (0.35 * dz)

    times = np.arange(1, 9)
    other = solve_ivp(rate, (0, 8), np.full(128, initial), "LSODA", times, rtol=1e-7, lband=1, uband=1).y.T
    # A second column shows whether one leaks into the next.
    found = final.infiltration(np.array([[3, 10, 0.6, 0.55, 0.9, 10], row]), hours=8)[1]
    assert np.linalg.norm(found - other) < 0.01 * np.linalg.norm(other - initial)
    water = conductivity * (rain * np.minimum(times, storm) - initial ** (3 + 2 / index) * times)
    assert 0.35 * dz * (found - initial).sum(axis=1) == pytest.approx(water, rel=1e-6)


def test_chemotaxis_matches_finite_differences():
    def slope(f, axis):
        near, far = (np.roll(f, -shift, axis) - np.roll(f, shift, axis) for shift in (1, 2))
        return (8 * near - far) / (12 * 14 / 144)

    def rate(t, state):
        n, c = state.reshape(2, 144, 144)
        spread = sum(slope(slope(n, axis) - 5.5 * n * slope(c, axis), axis) for axis in (0, 1))
        return np.ravel([spread + n * (1 - n), sum(slope(slope(c, axis), axis) for axis in (0, 1)) + n - c])

    x, y = np.meshgrid(*[2 * np.pi * np.arange(144) / 144] * 2, indexing="ij")
    initial = 1 + 0.4 * np.cos(2 * x + y) + 0.3 * np.sin(x - 3 * y)
    start = np.ravel([initial, np.ones_like(x)])
    other = solve_ivp(rate, (0, 4), start, "RK23", [4], rtol=1e-4).y.reshape(2, 144, 144)
    assert other[0].max() > 2
    assert abs(final.chemotaxis(initial[None, ::3, ::3])[0] - other[:, ::3, ::3]).max() < 0.02


def test_the_reactor_matches_a_sine_series():
    depths, tilt = np.array([0.9, 0.2, 0.55, 0.0]), 0.03
    z, k = (np.arange(800) + 0.5) / 800, np.pi * np.arange(1, 9)
    sines = np.sqrt(2) * np.sin(np.outer(z, k))

    def weighted(weight):
        return sines.T * weight @ sines / len(z)

    strips = [weighted((start < z) & (z < start + 0.25)) for start in (1 / 8, 5 / 8)]
    matrix = np.diag(60 / 200**2 * (k[:, None, None] ** 2 + k[:, None] ** 2 + k**2).ravel())
    matrix += np.kron(np.eye(64), weighted(tilt * z))
    for (i, j), depth in np.ndenumerate(depths.reshape(2, 2)):
        matrix += 0.08 * np.kron(np.kron(strips[i], strips[j]), weighted(z < depth))
    at_centres = np.sin(np.outer((np.arange(16) + 0.5) / 16, k))
    mode = np.linalg.eigh(matrix)[1][:, 0].reshape(8, 8, 8)
    other = np.einsum("abc,ia,jb,kc->ijk", mode, *[at_centres] * 3, optimize=True)
    found = final.reactor(np.r_[depths, tilt][None])[0]
    assert np.linalg.norm(found - other / other.mean()) < 0.02 * np.linalg.norm(found)


def test_ice_on_a_slippery_bed_has_the_quartic_profile_of_a_channel():
    mesh = square_mesh(1 / 32)
    exact = (0.5**4 - (mesh.p[1] - 0.5) ** 4) / (2 * final.HARDNESS**3)
    found = final.ice_velocity(np.zeros((1, mesh.nvertices)), mesh)[0]
    assert abs(found - np.outer(exact, [1, 0])).max() < 0.02 * exact.max()


def test_ice_around_the_rock_balances_its_forces():
    @skfem.LinearForm
    def stresses(v, w):
        d, spreading = sym_grad(w.velocity), div(w.velocity)
        squared = (ddot(d, d) + spreading**2) / 2 + final.SLOWEST_STRAIN**2
        return final.HARDNESS * squared ** (-1 / 3) * (ddot(d, sym_grad(v)) + spreading * div(v))

    mesh = square_mesh(final.SPACING, final.NUNATAK)
    friction = np.exp(2 * np.sin(5 * mesh.p[0] + 3 * mesh.p[1]))
    found = final.ice_velocity(friction[None], mesh)[0]
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP1()))
    masses = unit_load.assemble(skfem.Basis(mesh, skfem.ElementTriP1()))
    forces = stresses.assemble(basis, velocity=found.ravel()).reshape(-1, 2) / masses[:, None]
    assert abs(forces + friction[:, None] * found - [1, 0])[mesh.interior_nodes()].max() < 1e-3
    on_rock = np.isclose(np.linalg.norm(mesh.p.T - final.NUNATAK[:2], axis=1), final.NUNATAK[2])
    assert on_rock.any() and not found[on_rock].any()


@pytest.mark.parametrize("problem", final.PROBLEMS, ids=lambda problem: problem.name)
def test_halving_the_mesh_changes_little(problem):
    inputs = problem._inputs(2)
    fine = problem.solve(inputs)
    assert fine[0].size <= 5000
    assert 0 < np.linalg.norm(problem.coarse(inputs) - fine) / np.linalg.norm(fine) < 0.25
    # Stored samples are recognised by solving the first one alone.
    assert problem._is_current(inputs[:1], fine[:1])
