"""The norm on every kind of cell, against integrals worked out by hand."""

from itertools import product
from pathlib import Path

import meshio
import netCDF4
import numpy as np
import pytest
import pyvista as pv
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.elements import as_vtk_block, reference_nodes
from lightning_dlrom.spaces.evaluation import evaluation
from lightning_dlrom.spaces.formats import open_mesh
from lightning_dlrom.spaces.on_mesh import scalar_space
from lightning_dlrom.spaces.paraview import write_vtu
from lightning_dlrom.spectra import pod
from tests.mesh_files import MU, grid_of, quads, read, smooth

Kind = pv.CellType


def space_of(path, in_cells=False):
    return scalar_space(open_mesh(Path(path)), in_cells)


def square_of(space, values):
    return space.norm(values[None])[0] ** 2


# With each reference cell, the integral of x²ᵏ over it, as a function of n = 2k.
BOX, TRIANGLE = (lambda n: 1 / (n + 1)), (lambda n: 1 / (n + 1) / (n + 2))
CELLS = [
    (Kind.LAGRANGE_CURVE, 5, 4, BOX),
    (Kind.LAGRANGE_TRIANGLE, 3, 1, TRIANGLE),
    (Kind.LAGRANGE_TRIANGLE, 15, 4, TRIANGLE),
    (Kind.LAGRANGE_QUADRILATERAL, 16, 3, BOX),
    (Kind.LAGRANGE_TETRAHEDRON, 20, 3, lambda n: TRIANGLE(n) / (n + 3)),
    (Kind.LAGRANGE_HEXAHEDRON, 27, 2, BOX),
    (Kind.LAGRANGE_WEDGE, 18, 2, TRIANGLE),
    (Kind.QUADRATIC_QUAD, 8, 2, BOX),
    (Kind.BIQUADRATIC_QUAD, 9, 2, BOX),
    (Kind.QUADRATIC_HEXAHEDRON, 20, 2, BOX),
    (Kind.QUADRATIC_WEDGE, 15, 2, TRIANGLE),
    (Kind.WEDGE, 6, 1, TRIANGLE),
    (Kind.VOXEL, 8, 1, BOX),
]


@pytest.mark.parametrize(("kind", "count", "degree", "integral"), CELLS)
def test_the_norm_of_a_cells_own_polynomials_is_exact(kind, count, degree, integral):
    points = reference_nodes(kind, count) * [3, 1, 1]
    grid_of(points, np.arange(count)[None], kind).save("cell.vtu")
    exact = 3 ** (2 * degree + 1) * integral(2 * degree)
    assert square_of(space_of("cell.vtu"), points[:, 0] ** degree) == pytest.approx(exact, rel=1e-8)
    assert space_of("cell.vtu", in_cells=True).gram.sum() == pytest.approx(3 * integral(0))


def test_a_curved_cell_has_its_true_area():
    points = reference_nodes(Kind.BIQUADRATIC_QUAD, 9)
    points[:, 1] *= 1 + points[:, 0] ** 2
    grid_of(points, np.arange(9)[None], Kind.BIQUADRATIC_QUAD).save("cell.vtu")
    assert space_of("cell.vtu").gram.sum() == pytest.approx(4 / 3)


def test_lagrange_triangles_are_evaluated_at_their_degree():
    points = reference_nodes(Kind.LAGRANGE_TRIANGLE, 10)
    grid_of(points, np.arange(10)[None], Kind.LAGRANGE_TRIANGLE).save("cell.vtu")
    matrix = evaluation(space_of("cell.vtu").field(), np.array([[0.2, 0.1]]))[0]
    assert matrix @ points[:, 0] ** 3 == pytest.approx([0.008])


@given(st.sampled_from([("quad", 4, 70, 16), ("tetra", 4, 71, 20), ("hexahedron", 8, 29, 27)]), st.randoms())
def test_nodes_in_any_formats_order_are_brought_into_vtks(cell, random):
    name, corners, kind, count = cell
    points = reference_nodes(kind, count) @ np.array([[2, 0.3, 0], [0.5, 1, 0], [0, 0.2, 0.7]])
    order = np.r_[:corners, random.sample(range(corners, count), count - corners)]
    found, nodes = as_vtk_block(name, order[None], points + 0.03 * points**2, "mesh")
    assert (found, nodes.tolist()) == (kind, [list(range(count))])


def test_boundary_lines_and_repeated_cells_are_no_part_of_the_domain():
    points, at = quads(4)[0], np.arange(25).reshape(5, 5)
    cells = [at[j : j + 3, i : i + 3].ravel()[[0, 2, 8, 6, 1, 5, 7, 3, 4]] for i, j in product((0, 2), repeat=2)]
    blocks = [("line3", [[0, 2, 1], [2, 4, 3]]), ("quad9", [*cells, cells[0]])]
    meshio.Mesh(points, blocks).write("mesh.msh", "gmsh22")
    assert square_of(space_of("mesh.msh"), points[:, 0] * points[:, 1] ** 2) == pytest.approx(1 / 15)


def test_polyhedra_and_polygons_keep_their_faces():
    # An L of three unit squares, and the prism over it.
    outline = np.array([[0, 0, 0], [2, 0, 0], [2, 1, 0], [1, 1, 0], [1, 2, 0], [0, 2, 0]], float)
    pv.PolyData(outline, [6, *range(6)]).save("polygon.vtk")
    assert space_of("polygon.vtk").gram.sum() == pytest.approx(3)
    faces = [[5, 4, 3, 2, 1, 0], [6, 7, 8, 9, 10, 11], *([i, (i + 1) % 6, (i + 1) % 6 + 6, i + 6] for i in range(6))]
    stream = [len(faces), *(number for face in faces for number in (len(face), *face))]
    grid = pv.UnstructuredGrid([len(stream), *stream], [Kind.POLYHEDRON], np.r_[outline, outline + np.eye(3)[2]])
    grid.cell_data["p"] = [2.0]
    grid.save("prism.vtu")
    source = read("prism.vtu")
    assert source.space.gram.sum() == pytest.approx(3)
    written = pv.read(write_vtu("p.vtu", source.array, source.space)[0])
    assert [face.point_ids for face in written.get_cell(0).faces] == faces


@pytest.mark.parametrize("with_unused", [True, False])
def test_points_that_no_cell_uses_may_have_values_or_not(with_unused):
    points, cells = quads()
    every = np.r_[[[5.0, 5.0, 0.0]], points]
    meshio.Mesh(every, [("vertex", [[0]]), ("quad", cells + 1)]).write("mesh.vtu")
    at = every if with_unused else points
    space = ArrayDataModule(MU, smooth(at), mesh="mesh.vtu").load().outputs.space
    assert square_of(space, at[:, 0]) == pytest.approx(1 / 3)
    assert np.linalg.eigvalsh(space.gram.toarray()).min() > 0
    written = pv.read(write_vtu("u.vtu", at[:, 0], space)[0])
    assert np.array_equal(written["u"], written.points[:, 0])


@pytest.mark.parametrize("form", ["NETCDF3_64BIT_OFFSET", "NETCDF4"])
def test_exodus_blocks_and_steps(form):
    points, cells = quads(2)
    blocks = {"QUAD4": cells[:2], "tri3": np.r_[cells[2:, :3], cells[2:, [0, 2, 3]]]}
    with netCDF4.Dataset("out.e", "w", format=form) as file:

        def store(name, values):
            axes = [file.createDimension(f"{name}_{axis}", length) for axis, length in enumerate(values.shape)]
            variable = file.createVariable(name, values.dtype, axes)
            variable[:] = values
            return variable

        for name, values in {"coordx": points[:, 0], "coordy": points[:, 1], "time_whole": np.arange(24.0)}.items():
            store(name, values)
        for number, (name, nodes) in enumerate(blocks.items(), start=1):
            store(f"connect{number}", np.int32(nodes + 1)).elem_type = name
            store(f"vals_elem_var1eb{number}", np.full((24, len(nodes)), float(number)))
        store("vals_nod_var1", smooth(points))
        store("name_nod_var", np.array([b"temp"], "S33").view("S1")[None])
        store("name_elem_var", np.array([b"k"], "S33").view("S1")[None])
    assert square_of(space_of("out.e"), points[:, 0]) == pytest.approx(1 / 3)
    assert np.array_equal(read("out.e", "temp").array, smooth(points))
    cellwise = read("out.e", "k")
    assert square_of(cellwise.space, cellwise.array[5]) == pytest.approx((1 + 4) / 2)


def test_cells_that_cannot_be_used_are_named_and_not_called_damaged():
    grid_of(reference_nodes(Kind.LAGRANGE_TRIANGLE, 6), np.arange(6)[None], Kind.BEZIER_TRIANGLE).save("bezier.vtu")
    pv.PolyData(quads()[0]).save("cloud.vtk")
    Path("markers.xml").write_text("<dolfin><mesh_function/></dolfin>")
    Path("part.step").write_text("ISO-10303-21;")
    causes = {"bezier.vtu": "Bézier", "cloud.vtk": "no lines", "markers.xml": "no mesh", "part.step": "format"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause) as refusal:
            space_of(name)
        assert "damaged" not in str(refusal.value)


def test_points_that_only_ghosts_use_are_reproduced_by_the_modes():
    points, cells = quads(8)
    grid = grid_of(points, cells)
    grid.cell_data["vtkGhostType"] = np.uint8(points[cells].mean(axis=1)[:, 0] > 0.7)
    grid.save("piece.vtu")
    u = smooth(points, np.random.default_rng(0).uniform(size=(200, 2)))
    modes = pod(lambda: [u], space_of("piece.vtu").gram, rank=512).truncated(12)
    assert np.abs(modes.project(u) - u).max() < 0.02
