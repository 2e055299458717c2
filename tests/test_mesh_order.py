"""Values beside a mesh: their order must be the mesh's, and a flat vector field finds its layout."""

import numpy as np
import pytest
import pyvista as pv
from scipy.spatial import KDTree
from scipy.stats import qmc

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.data.ordering import is_misplaced
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.paraview import write_vtu
from tests.mesh_files import MU, grid_of, quads, smooth

POINTS, CELLS = quads(20)
X, Y, _ = POINTS.T
A, B = MU.T[:, :, None]
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(len(MU), len(POINTS)))


@pytest.fixture(autouse=True)
def mesh():
    grid_of(POINTS, CELLS).save("mesh.vtu")


def space_of(u, **options):
    return ArrayDataModule(MU, u, **({"mesh": "mesh.vtu"} | options), keep_outliers=True).load().outputs.space


@pytest.mark.parametrize("order", [RNG.permutation(len(X)), np.lexsort((X, np.round(X - Y, 9)))], ids=["any", "banded"])
def test_values_in_another_order_are_refused(order):
    with pytest.raises(InputError, match="not in the order of mesh"):
        space_of(smooth(POINTS[order]))
    assert space_of(smooth(POINTS[order]), check_order=False).element == "P1"
    with pytest.raises(InputError, match="not in the order of mesh"):
        space_of(np.stack([smooth(POINTS[order])] * 2, axis=-1))


def test_cell_values_in_another_order_are_refused():
    centres = POINTS[CELLS].mean(axis=1)
    assert space_of(smooth(centres)).element == "DG0"
    with pytest.raises(InputError, match="not in the order of mesh"):
        space_of(smooth(RNG.permutation(centres)))


ROUGH = {
    "noise": NOISE,
    "noisy": smooth(POINTS) + 0.3 * NOISE,
    "shock": 1.0 + (X + 0.3 * Y > A),
    "front": np.tanh(60 * (X + Y / 3 - A)) + B * Y,
    "short wave": np.sin(35 * (1 + 0.1 * A) * X + B) * np.sin(35 * Y + A),
    "checkerboard": (1 + A * X + B) * (-1.0) ** np.arange(len(X)),
    "grains": MU[:, RNG.integers(2, size=150)[KDTree(RNG.uniform(size=(150, 2))).query(POINTS[:, :2])[1]]],
    "rough coefficient": np.exp(NOISE[0]) * smooth(POINTS),
    "a blown-up solve": smooth(POINTS) + 1e3 * NOISE * (A.max() == A),
    "one rough pattern": A * NOISE[0],
}


@pytest.mark.parametrize("name", ROUGH)
def test_rough_fields_in_the_right_order_pass(name):
    assert space_of(ROUGH[name]).gram.sum() == pytest.approx(1)


@pytest.mark.parametrize("axis", [1, 2], ids=["blocked", "interleaved"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_flat_vector_field_of_alike_components(axis, count):
    components = [smooth(POINTS) + 0.1 * number * Y for number in range(count)]
    flat = np.stack(components, axis=axis).reshape(len(MU), -1)
    space = space_of(flat)
    assert space.shape == flat.shape[1:]
    (path,) = write_vtu("u.vtu", flat[0], space)
    assert np.array_equal(pv.read(path)["u"][:, :count], np.stack(components, axis=-1)[0])
    mass = space_of(components[0]).gram
    weights = space_of(flat, mesh=None, mass=mass).gram.diagonal()
    assert weights / weights.sum() == pytest.approx(space.gram.diagonal() / space.gram.diagonal().sum())


def test_a_flat_field_whose_layout_does_not_show_is_refused():
    with pytest.raises(InputError, match="layout is not clear"):
        space_of(np.c_[NOISE, NOISE[::-1]])


@pytest.mark.parametrize("count", [144, 400, 2500])
@pytest.mark.parametrize("samples", [12, 60])
def test_noise_and_short_waves_on_scattered_nodes_pass_and_a_shuffled_field_does_not(count, samples):
    rng, nodes = np.random.default_rng(0), qmc.Halton(2, seed=0).random(count)
    a, b = rng.uniform(size=(2, samples, 1))
    # Cauchy frequencies give the covariance exp(−r / 0.02).
    waves = 50 * rng.standard_cauchy((300, 1)) * rng.normal(size=(300, 2))
    matern = rng.normal(size=(samples, 300)) @ np.cos(waves @ nodes.T + rng.uniform(0, 7, (300, 1))) / 12
    k = 2 * np.pi * count**0.5 / 3  # Three nodes a wavelength.
    fields = {
        "white": rng.normal(size=(samples, count)),
        "lognormal": np.exp(2 * matern),
        "two-phase": 1.0 + 9 * (matern > 0),
        "plane wave": np.sin(k * (1 - 0.1 * a) * (nodes @ [0.8, 0.6]) + b),
        "circular wave": np.cos((k - 2 * a) * np.linalg.norm(nodes - 0.3, axis=1) + b),
        "shuffled": smooth(rng.permutation(nodes), np.c_[a, b]),
    }
    assert [name for name, u in fields.items() if is_misplaced(u.T, nodes)] == ["shuffled"]
