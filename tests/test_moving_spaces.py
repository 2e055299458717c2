"""Spaces on meshes whose points move, against exact integrals and against Firedrake."""

import numpy as np
import pytest
import pyvista as pv

from lightning_dlrom.errors import InputError
from lightning_dlrom.problems import fd
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.spaces.moving import MovingSpace
from tests.mesh_files import grid_of, quads, read

VERTICES, CELLS = unit_square(4)
P1 = Space.p1(VERTICES, CELLS)
POINTS_SPACE = P1.with_components(2)


def trapezium(x):
    """The unit square, moved to 0 < x < 1, 0 < y < 1 + x. Its area is 3/2, and ∫x² = 7/12."""
    return np.c_[x[:, 0], x[:, 1] * (1 + x[:, 0]), x[:, 2:]]


MOVED = trapezium(VERTICES)


def test_mixed_trajectories_have_the_exact_norm_on_their_own_shape():
    parts = {"u": P1.with_components(2), "k": Space.piecewise_constant(VERTICES, CELLS), "a": Space.parameters(["a"])}
    moving = MovingSpace(Space.product(parts).over(np.arange(2.0)), POINTS_SPACE)
    state = np.r_[np.c_[MOVED[:, 0], np.ones(25)].ravel(), np.full(32, 2.0), 3.0]
    row = np.r_[state, 3 * state][None]
    squares = 5 * np.array([7 / 12 + 3 / 2, 4 * 3 / 2, 9])
    assert moving.field_norms(MOVED, row)[0] ** 2 == pytest.approx(squares)
    own = moving.on(MOVED)
    assert own.norm(row) ** 2 == pytest.approx([squares.sum()])
    assert own.field("u").nodes == pytest.approx(MOVED)
    assert own.field("k").nodes == pytest.approx(MOVED[CELLS].mean(axis=1))
    assert not moving.fixed_norms
    with pytest.raises(InputError, match="those of one sample"):
        moving.on(np.stack([MOVED, MOVED]))


def test_masked_values_do_not_count():
    moving = MovingSpace(P1.with_mask(np.array([0, 1])), POINTS_SPACE)
    row = np.r_[np.nan, np.nan, np.ones(23)][None]
    expected = Space.p1(MOVED, CELLS).gram[2:, 2:].sum()
    assert moving.field_norms(MOVED, row)[0] ** 2 == pytest.approx([expected])
    assert moving.on(MOVED).norm(row) ** 2 == pytest.approx([expected])


def test_a_flat_mesh_may_bend():
    tilted = np.c_[VERTICES, VERTICES[:, 0]]
    assert MovingSpace(P1, P1.with_components(3)).on(tilted).gram.sum() == pytest.approx(np.sqrt(2))


@pytest.mark.parametrize("kind", [pv.CellType.QUAD, pv.CellType.LAGRANGE_QUADRILATERAL, pv.CellType.POLYGON])
def test_fields_of_a_file_move_with_its_points(kind):
    points, cells = quads()
    grid = grid_of(points, cells, kind, T=points[:, 0], x=points[:, :2])
    grid.cell_data["k"] = np.ones(len(cells))
    grid.save("u.vtu")
    source = read("u.vtu", "T,k")
    moving = MovingSpace(source.space, read("u.vtu", "x").space)
    assert moving.field_norms(trapezium(points)[:, :2], source.array)[0] ** 2 == pytest.approx([7 / 12, 3 / 2])
    assert moving.on(trapezium(points)[:, :2]).mesh["meshes"][0]["points"] == pytest.approx(trapezium(points))


def _firedrake_case(mesh, make_space, norm="L2"):
    """A moving space, a shape, a random sample, and its Firedrake function once the mesh has that shape."""
    from lightning_dlrom.problems.firedrake.spaces import Layout

    layout, of_points = Layout(make_space(mesh), norm), Layout(mesh.coordinates.function_space())
    rng = np.random.default_rng(0)
    reference = of_points.read(mesh.coordinates)
    points, sample = 1.5 * reference + rng.uniform(-0.08, 0.08, reference.shape), rng.normal(size=layout.space.size)
    function = fd.Function(layout.function_space)
    layout.write(function, sample)
    of_points.write(mesh.coordinates, points)
    return MovingSpace(layout.space, of_points.space), points, sample, function


@pytest.mark.firedrake
@pytest.mark.parametrize(
    ("mesh", "make_space"),
    [
        (lambda: fd.UnitSquareMesh(3, 3), lambda m: fd.VectorFunctionSpace(m, "CG", 4) * fd.FunctionSpace(m, "DG", 1)),
        (lambda: fd.UnitSquareMesh(3, 3, quadrilateral=True), lambda m: fd.FunctionSpace(m, "CG", 3)),
        (lambda: fd.UnitCubeMesh(2, 2, 2), lambda m: fd.FunctionSpace(m, "CG", 2)),
        (lambda: fd.UnitCubeMesh(2, 2, 2, hexahedral=True), lambda m: fd.FunctionSpace(m, "CG", 1)),
    ],
    ids=["triangles", "quadrilaterals", "tetrahedra", "hexahedra"],
)
def test_the_norm_is_firedrakes_on_the_moved_mesh(mesh, make_space):
    moving, points, sample, function = _firedrake_case(mesh(), make_space)
    expected = np.sqrt(fd.assemble(fd.inner(function, function) * fd.dx(degree=10)))
    assert moving.on(points).norm(sample[None]) == pytest.approx([expected], rel=1e-9)
    assert np.linalg.norm(moving.field_norms(points, sample[None])) == pytest.approx(expected, rel=1e-9)


@pytest.mark.firedrake
@pytest.mark.parametrize(("family", "norm"), [("CG", "H1"), ("RT", "L2")])
def test_other_norms_stay_those_of_the_reference_mesh(family, norm):
    moving, points, sample, _ = _firedrake_case(fd.UnitSquareMesh(3, 3), lambda m: fd.FunctionSpace(m, family, 1), norm)
    assert moving.fixed_norms == ["u"]
    assert moving.field_norms(points, sample[None])[0] == pytest.approx(moving.space.norm(sample[None]))
    assert moving.on(points).norm(sample[None]) == pytest.approx(moving.space.norm(sample[None]))
