"""Arrays of Firedrake's spaces: on periodic meshes, on boxes, and whatever the mesh's numbering."""

import meshio
import numpy as np
import pytest
import skfem
from matplotlib.figure import Figure

from lightning_dlrom import numbering
from lightning_dlrom.errors import InputError
from lightning_dlrom.figures.painters import painter_of
from lightning_dlrom.problems import fd
from lightning_dlrom.problems.firedrake.spaces import Layout, from_function, mesh_from_arrays, space_of, to_function
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.evaluation import evaluation, transfer
from lightning_dlrom.spaces.laplace import with_h1_norm
from lightning_dlrom.spaces.paraview import write_vtu

pytestmark = [pytest.mark.firedrake, pytest.mark.filterwarnings("ignore:Discontinuous Lagrange element requested")]


def sheared(mesh):
    x = mesh.coordinates.dat.data
    x[:, 0] += 0.3 * x[:, 1] * (1 + x[:, 0])
    return mesh


MESHES = {
    "ring": lambda: fd.PeriodicIntervalMesh(3, 2.0),
    "torus": lambda: fd.PeriodicRectangleMesh(4, 3, 2.0, 1.0),
    "cylinder of quadrilaterals": lambda: fd.PeriodicUnitSquareMesh(3, 4, direction="x", quadrilateral=True),
    "uneven quadrilaterals": lambda: sheared(fd.UnitSquareMesh(3, 2, quadrilateral=True)),
    "hexahedra": lambda: fd.UnitCubeMesh(2, 1, 2, hexahedral=True),
}


def random_function(space):
    function = fd.Function(space)
    function.dat.data[:] = np.random.default_rng(0).normal(size=function.dat.data.shape)
    return function


@pytest.mark.parametrize("name", MESHES)
@pytest.mark.parametrize(("family", "degree"), [("CG", 1), ("CG", 2), ("DG", 0), ("DG", 1)])
def test_point_values_are_firedrakes_in_every_cell(name, family, degree):
    mesh = MESHES[name]()
    function = random_function(fd.FunctionSpace(mesh, family, degree))
    # The nodes of DG2 lie inside the cells, where Firedrake's interpolation gives the function's values.
    inner = fd.VectorFunctionSpace(mesh, "DG", 2)
    points = fd.Function(inner).interpolate(fd.SpatialCoordinate(mesh)).dat.data_ro.reshape(inner.node_count, -1)
    expected = fd.Function(fd.FunctionSpace(mesh, "DG", 2)).interpolate(function).dat.data_ro
    matrix, outside = evaluation(Space.from_state(space_of(function.function_space()).state()).field(), points)
    assert matrix @ from_function(function) == pytest.approx(expected, abs=1e-9)
    assert outside.max() < 1e-9


@pytest.mark.parametrize("quadrilateral", [False, True])
def test_periodic_fields_reach_both_sides_of_the_seam(quadrilateral):
    def wave(points):
        return np.cos(2 * np.pi * points[:, 0]) + np.sin(2 * np.pi * points[:, 1])

    coarse, fine = (
        space_of(fd.FunctionSpace(fd.PeriodicUnitSquareMesh(n, n, quadrilateral=quadrilateral), "CG", 2))
        for n in (8, 11)
    )
    values = wave(coarse.coordinates)
    assert transfer(coarse, fine) @ values == pytest.approx(wave(fine.coordinates), abs=0.01)
    written = meshio.read(write_vtu("u.vtu", values, coarse)[0])
    assert len(written.points) == 81
    assert written.point_data["u"] == pytest.approx(wave(written.points), abs=1e-9)


def test_a_picture_of_a_periodic_field_shows_its_values():
    mesh = fd.PeriodicUnitSquareMesh(24, 24)
    mesh.coordinates.dat.data[:, 1] **= 2  # An even grid would be drawn without its cells.
    space = space_of(fd.FunctionSpace(mesh, "CG", 1))
    axes = Figure().subplots()
    painter_of(space.field()).draw(axes, np.cos(2 * np.pi * space.coordinates[None, :, 0]))
    (image,) = axes.images
    assert image.get_extent() == pytest.approx([0, 1, 0, 1])
    assert np.abs(image.get_array() - np.cos(2 * np.pi * np.linspace(0, 1, 72))).max() < 0.01


def test_the_h1_norm_of_a_periodic_mesh_is_firedrakes():
    space = fd.FunctionSpace(MESHES["torus"](), "CG", 1)
    assert abs(with_h1_norm(space_of(space)).gram - space_of(space, "H1").gram).max() < 1e-12


def renumbered(mesh, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(mesh.p.shape[1])
    cells = rng.permuted(rng.permutation(np.argsort(order)[mesh.t.T]), axis=1)
    return mesh_from_arrays(np.ascontiguousarray(mesh.p.T[order]), cells)


@pytest.mark.parametrize(
    ("dimension", "family", "degree"),
    [(2, "RT", 1), (2, "RT", 3), (2, "BDM", 2), (2, "N1curl", 2), (2, "N2curl", 1), (3, "RT", 2), (3, "N1curl", 2)],
)
def test_moments_do_not_depend_on_the_numbering(dimension, family, degree):
    shape = skfem.MeshTri.init_circle(1) if dimension == 2 else skfem.MeshTet()
    spaces = [fd.FunctionSpace(renumbered(shape, seed), family, degree) for seed in (0, 1)]
    first, second = map(space_of, spaces)
    assert first.digest == second.digest
    sample = np.random.default_rng(0).normal(size=first.size)
    functions = [to_function(sample, space) for space in spaces]
    broken = [fd.VectorFunctionSpace(space.mesh(), "DG", 2) for space in spaces]
    values = [from_function(fd.Function(b).interpolate(f)) for b, f in zip(broken, functions, strict=True)]
    assert values[0] == pytest.approx(values[1], abs=1e-8)
    assert from_function(functions[0]) == pytest.approx(sample)
    assert first.norm(sample[None])[0] == pytest.approx(fd.norm(functions[0]))


def test_moments_on_a_periodic_mesh_keep_their_function():
    function = random_function(fd.FunctionSpace(MESHES["torus"](), "BDM", 2))
    assert fd.errornorm(function, to_function(from_function(function), function.function_space())) < 1e-10


def test_samples_in_the_earlier_order_are_never_misread(monkeypatch):
    monkeypatch.setattr(numbering, "_opened_sizes", set())
    space, other = (fd.FunctionSpace(renumbered(skfem.MeshTri.init_circle(1), seed), "RT", 1) for seed in (0, 1))
    function, earlier = random_function(space), Layout(space, orient=False)
    stored, sample = Space.from_state(earlier.space.state()), earlier.read(function)
    assert stored.digest != space_of(space).digest
    assert fd.errornorm(function, to_function(sample, space, stored)) < 1e-12
    with pytest.raises(InputError, match="Pass the space"):
        to_function(sample, space)
    with pytest.raises(InputError, match="numbered otherwise"):
        to_function(sample, other, stored)


def test_moments_on_quadrilaterals_need_their_stored_space():
    space = fd.FunctionSpace(fd.UnitSquareMesh(2, 2, quadrilateral=True), "RTCF", 1)
    function, stored = random_function(space), space_of(space)
    with pytest.raises(InputError, match="Pass the space"):
        from_function(function)
    assert fd.errornorm(function, to_function(from_function(function, stored), space, stored)) < 1e-12


def test_the_compiler_builds_kernels_that_give_the_right_values():
    """GCC 15 does not: it leaves some values of this vector field uninitialised."""
    mesh = fd.UnitSquareMesh(3, 2)
    x, vectors = fd.SpatialCoordinate(mesh), fd.VectorFunctionSpace(mesh, "CG", 3)
    p = fd.Function(fd.FunctionSpace(mesh, "CG", 3)).interpolate(1 + x[0])
    points = fd.Function(vectors).interpolate(x).dat.data_ro
    assert fd.Function(vectors).interpolate(p * x).dat.data_ro == pytest.approx((1 + points[:, :1]) * points)
