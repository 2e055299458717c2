"""Firedrake's extruded meshes as arrays."""

import meshio
import numpy as np
import pytest

from lightning_dlrom.problems import fd
from lightning_dlrom.problems.firedrake.motion import Motion
from lightning_dlrom.problems.firedrake.spaces import from_function, space_of, to_function
from lightning_dlrom.spaces.evaluation import evaluation, transfer
from lightning_dlrom.spaces.paraview import write_vtu

pytestmark = pytest.mark.firedrake

MESHES = {
    "quadrilaterals": lambda: fd.ExtrudedMesh(fd.UnitIntervalMesh(2), 3),
    "prisms": lambda: fd.ExtrudedMesh(fd.UnitSquareMesh(2, 1), 3),
    "hexahedra": lambda: fd.ExtrudedMesh(fd.UnitSquareMesh(2, 1, quadrilateral=True), 3),
}


@pytest.mark.parametrize(("name", "degree"), [("hexahedra", 1), ("prisms", 2)])
def test_polynomials_of_the_elements_degree_are_exact_everywhere(name, degree):
    def polynomial(x):
        return (1 + x @ np.arange(1, x.shape[1] + 1)) ** degree

    mesh = MESHES[name]()
    x, function_space = fd.SpatialCoordinate(mesh), fd.FunctionSpace(mesh, "CG", degree)
    function = fd.Function(function_space).interpolate((1 + sum((i + 1) * x[i] for i in range(len(x)))) ** degree)
    space, sample = space_of(function_space), from_function(function)
    points = np.random.default_rng(0).uniform(size=(100, len(x)))
    matrix, outside = evaluation(space.field(), points)
    assert matrix @ sample == pytest.approx(polynomial(points))
    assert outside.max() < 1e-9
    assert np.array_equal(to_function(sample, function_space).dat.data_ro, function.dat.data_ro)
    written = meshio.read(write_vtu("u.vtu", sample, space)[0])
    assert written.point_data["u"] == pytest.approx(polynomial(written.points[:, : len(x)]))


def test_unequal_degrees_move_to_other_meshes_and_have_the_norm_of_h10():
    source = space_of(fd.FunctionSpace(MESHES["quadrilaterals"](), "CG", 2, vfamily="CG", vdegree=1), "H10")
    target = space_of(fd.FunctionSpace(fd.UnitSquareMesh(2, 2), "CG", 1))
    assert transfer(source, target) @ source.coordinates == pytest.approx(target.coordinates)
    # For y, the gradient gives 1, the top 1, and each side 1/3.
    assert source.norm(source.coordinates[:, 1][None]) ** 2 == pytest.approx(2 + 2 / 3)


def test_layers_may_close_into_a_ring():
    mesh = fd.ExtrudedMesh(fd.UnitIntervalMesh(1), 12, periodic=True)
    space = space_of(fd.FunctionSpace(mesh, "CG", 2))
    points = np.random.default_rng(0).uniform(size=(100, 2))
    values = evaluation(space.field(), points)[0] @ np.sin(2 * np.pi * space.coordinates[:, 1])
    assert values == pytest.approx(np.sin(2 * np.pi * points[:, 1]), abs=2e-3)


def test_a_field_that_is_constant_along_the_layers_has_the_nodes_of_the_base():
    space = space_of(fd.FunctionSpace(MESHES["quadrilaterals"](), "CG", 1, vfamily="R", vdegree=0))
    assert space.coordinates[:, 0] == pytest.approx([0, 0.5, 1])


def test_a_moved_top_keeps_its_shift():
    mesh = MESHES["quadrilaterals"]()
    x, _ = fd.SpatialCoordinate(mesh)
    assert Motion(mesh, {"top": fd.as_vector([0, x * (1 - x)])}).move().max() == pytest.approx(1.25)
