import meshio
import numpy as np
import pytest
import skfem
from hypothesis import given
from hypothesis import strategies as st
from skfem.models import laplace, mass

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Field, Space
from lightning_dlrom.spaces.evaluation import evaluation, project, transfer
from lightning_dlrom.spaces.laplace import laplacian_modes, stiffness, with_h1_norm
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.spaces.neighbours import within
from lightning_dlrom.spaces.paraview import write_vtu
from recipes.plate import plate_with_hole


def interval(cells):
    first = np.arange(cells)
    return Space.p1(np.linspace(0, 1, cells + 1)[:, None], np.stack([first, first + 1], axis=1))


@pytest.mark.parametrize(
    "mesh", [skfem.MeshLine().refined(3), skfem.MeshTri.init_circle(2), skfem.MeshTet().refined(1)]
)
def test_mass_and_stiffness_match_scikit_fem(mesh):
    basis = skfem.Basis(mesh, mesh.elem())
    assert abs(Space.p1(mesh.p.T, mesh.t.T).gram - mass.assemble(basis)).max() < 1e-14
    assert abs(stiffness(mesh.p.T, mesh.t.T) - laplace.assemble(basis)).max() < 1e-12


@given(st.integers(0, 1000))
def test_quadratic_elements_reproduce_quadratics(seed):
    rng, basis = np.random.default_rng(seed), skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP2())
    field = Field.scalar(basis.doflocs.T, basis.element_dofs.T, basis.mesh.p.T[basis.mesh.t.T], 2)
    form, points = rng.normal(size=(2, 2)), rng.uniform(size=(20, 2))
    matrix, outside = evaluation(field, points)
    values = matrix @ np.einsum("ij,jk,ik->i", field.nodes, form, field.nodes)
    assert values == pytest.approx(np.einsum("ij,jk,ik->i", points, form, points), abs=1e-12)
    assert outside.max() < 1e-9


def test_transfer_keeps_components_and_times_apart():
    spaces = [Space.p1(*unit_square(cells)).with_components(2).over(np.array([1.0, 2.0])) for cells in (3, 7)]
    coarse, fine = (np.array([1.0, -2.0])[:, None, None] * s.field().nodes for s in spaces)
    assert transfer(*spaces) @ coarse.ravel() == pytest.approx(fine.ravel())


def test_transfer_refuses_another_domain():
    vertices, cells = unit_square(4)
    with pytest.raises(InputError, match="same domain"):
        transfer(Space.p1(vertices, cells), Space.p1(2 * vertices, cells))


def test_projection_in_h10_is_interpolation_in_one_dimension():
    fine, coarse = (with_h1_norm(interval(cells), zero_boundary=True) for cells in (32, 8))
    wave = np.sin(3 * np.pi * fine.coordinates)
    assert project(wave, fine, coarse) == pytest.approx(wave[::4], abs=1e-12)


def test_laplacian_modes_are_sines():
    space = interval(64)
    modes = laplacian_modes(space, 3, np.arange(1, 64))
    assert np.abs(modes) == pytest.approx(2**0.5 * np.abs(np.sin(np.pi * space.coordinates * [1, 2, 3])), abs=5e-3)


def test_geodesic_distance_goes_round_a_hole():
    mesh = plate_with_hole(0.05)
    left, others = np.array([[0.3, 0.5]]), np.array([[0.7, 0.5], [0.3, 0.85]])
    assert within(left, others, 0.5).toarray().tolist() == [[True, True]]
    assert within(left, others, 0.5, mesh).toarray().tolist() == [[False, True]]


def test_digest_ignores_round_off_but_not_the_mesh():
    vertices, cells = unit_square(10)
    digest = Space.p1(vertices, cells).digest
    assert Space.p1(vertices * (1 + 1e-15), cells).digest == digest
    assert Space.from_state(Space.p1(vertices, cells).state()).digest == digest
    assert digest not in {Space.p1(other, cells).digest for other in (2 * vertices, vertices + 1, vertices**1.01)}


def test_paraview_files_hold_the_values_at_their_points(tmp_path):
    space = Space.p1(*unit_square(3)).with_components(2).over(np.array([1.0, 2.0]))
    paths = write_vtu(tmp_path / "u.vtu", np.array([1.0, 5.0])[:, None, None] * space.field().nodes, space)
    last = meshio.read(paths[1])
    assert len(paths) == 2
    assert last.point_data["u"] == pytest.approx(5 * last.points)
