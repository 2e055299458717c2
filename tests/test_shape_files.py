"""Users' snapshots whose mesh has other points in each sample: how they load, and how their errors are measured."""

from pathlib import Path

import numpy as np
import pytest
import pyvista as pv
import torch

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import POINTS, Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.spaces.paraview import write_vtu
from tests.mesh_files import MU, grid_of, quads, write_pvd

VERTICES, CELLS = unit_square(4)
CELLS[::2] = CELLS[::2, ::-1]  # Meshes need not list their cells one way round.
# Trapezia of width 1 + a, whose height rises from 1 to 1 + b.
SHAPES = np.stack([VERTICES * np.c_[np.full(25, 1 + a), 1 + b * VERTICES[:, 0]] for a, b in MU])
AREAS = (1 + MU[:, 0]) * (1 + MU[:, 1] / 2)
U = 1 + SHAPES[..., 0] + np.sin(SHAPES[..., 1])


def write_cases(folder="out", shapes=SHAPES, values=U):
    Path(folder).mkdir()
    grids = [
        grid_of(np.c_[x, np.zeros(25)], CELLS, pv.CellType.TRIANGLE, T=u) for x, u in zip(shapes, values, strict=True)
    ]
    for number, grid in enumerate(grids):
        grid.save(f"{folder}/case_{number}.vtu")
    return grids


def points_of(snapshots):
    side = snapshots.derived[POINTS]
    return side.take(np.arange(len(side.rows))).reshape(-1, *side.space.shape)


def assert_errors_are_on_own_shapes(snapshots):
    """An error of 1 everywhere has the norm √area."""
    expected = np.sqrt(AREAS[snapshots.inputs.splits["test"]]).mean()
    assert measure(snapshots, "test", {"rom": lambda mu, u: u + 1})["rom"]["mean"] == pytest.approx(expected)


@pytest.mark.parametrize("place", ["out", "u.pvd"])
def test_mesh_files_bring_their_shapes(place):
    write_pvd("u.pvd", write_cases())
    snapshots = ArrayDataModule(MU, place).load()
    assert points_of(snapshots) == pytest.approx(SHAPES)
    assert "own shape" in snapshots.choices["shapes"].reason
    assert_errors_are_on_own_shapes(snapshots)
    assert points_of(ArrayDataModule(MU[3::2], f"{place}:T[3::2]").load()) == pytest.approx(SHAPES[3::2])


def test_shapes_follow_their_outputs_when_names_pair_them():
    write_cases()
    order = np.random.default_rng(0).permutation(24)
    Path("mu.csv").write_text("file,a,b\n" + "\n".join(f"case_{i}.vtu,{MU[i, 0]},{MU[i, 1]}" for i in order))
    assert points_of(ArrayDataModule("mu.csv", "out").load()) == pytest.approx(SHAPES[order])


def test_test_files_have_shapes_of_their_own():
    write_cases("out", SHAPES[:20], U[:20])
    write_cases("test", SHAPES[20:], U[20:])
    snapshots = ArrayDataModule(MU[:20], "out", MU[20:], "test").load()
    assert points_of(snapshots) == pytest.approx(SHAPES)
    alone = ArrayDataModule(outputs="out", test_outputs="test").load()
    assert alone.inputs.take(alone.inputs.splits["test"]) == pytest.approx(SHAPES[20:].reshape(4, -1))
    assert_errors_are_on_own_shapes(alone)


@pytest.mark.parametrize("layout", ["keys in columns", "keys in rows", "samples first", "samples last", "mesh files"])
def test_points_beside_arrays(layout):
    write_cases()
    x, y = torch.tensor(SHAPES).unbind(-1)
    torch.save({"x": x.T, "y": y.T, "X": x, "Y": y, "triang": torch.tensor(CELLS), "u": torch.tensor(U.T)}, "a.pt")
    options = {
        "keys in columns": {"points": "a.pt:x,y", "cells": "a.pt:triang"},
        "keys in rows": {"points": "a.pt:X,Y", "cells": CELLS.T + 1.0},  # As MATLAB has them.
        "samples first": {"points": SHAPES, "mesh": "out/case_5.vtu"},
        "samples last": {"points": SHAPES.T, "cells": CELLS},
        "mesh files": {"points": "out", "mesh": "out/case_0.vtu"},
    }[layout]
    snapshots = ArrayDataModule(MU, "a.pt:u", **options).load()
    assert points_of(snapshots) == pytest.approx(SHAPES)
    assert_errors_are_on_own_shapes(snapshots)


@pytest.mark.parametrize("number", [0, 7])
def test_a_tangled_sample_is_a_failed_solve(number):
    shapes = SHAPES.copy()
    shapes[number, 12] = shapes[number, 24]
    write_cases(shapes=shapes)
    with pytest.raises(InputError, match=f"tangled in sample {number} .*skip_failed"):
        ArrayDataModule(MU, "out").load()
    snapshots = ArrayDataModule(MU, "out", skip_failed=True).load()
    assert points_of(snapshots) == pytest.approx(np.delete(SHAPES, number, 0))
    assert snapshots.origin["n_failed"] == 1
    assert snapshots.failed_inputs == pytest.approx(MU[[number]])
    assert "tangled" in snapshots.choices["snapshots left out"].reason


def test_a_polygon_that_is_no_longer_convex_is_not_tangled():
    points, cells = quads()
    shapes = np.array([points] * 24)
    shapes[:, 12, :2] += 0.2 * MU * np.where(np.arange(24) % 2, 1, -1)[:, None]
    write_pvd("u.pvd", [grid_of(x, cells, pv.CellType.POLYGON, T=u) for x, u in zip(shapes, U, strict=True)])
    assert len(points_of(ArrayDataModule(MU, "u.pvd").load())) == 24


def test_each_trajectory_has_one_shape():
    for number, grid in enumerate(write_cases()):
        write_pvd(f"run{number}.pvd", [grid, grid])
    snapshots = ArrayDataModule(MU, "run*.pvd").load()
    assert snapshots.outputs.space.shape == (2, 25)
    assert points_of(snapshots) == pytest.approx(SHAPES)
    assert_errors_are_on_own_shapes(snapshots)


def test_points_that_move_in_time_keep_the_first_norm():
    grids = write_cases()
    for number in range(12):
        write_pvd(f"run{number}.pvd", grids[2 * number : 2 * number + 2])
    snapshots = ArrayDataModule(MU[:12], "run*.pvd").load()
    assert not snapshots.derived
    assert "move in time" in snapshots.choices["outputs"].reason


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"points": SHAPES}, "need their cells"),
        ({"cells": CELLS}, "with --data.points"),
        ({"points": SHAPES[:-1], "cells": CELLS}, "points of 23 samples"),
        ({"points": SHAPES[:, :-1], "cells": CELLS}, "has 25 points"),
        ({"points": SHAPES, "cells": CELLS / 2}, "no table of point numbers"),
        ({"points": SHAPES, "cells": CELLS, "test_points": SHAPES}, "test_points"),
        ({"inputs": None}, "only if the shape varies"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(InputError, match=cause):
        ArrayDataModule(**{"inputs": MU, "outputs": U, **options}).load()


def test_a_file_has_its_samples_shape_and_derived_outputs():
    space, times = Space.p1(VERTICES, CELLS), np.arange(2.0)
    derived = {
        POINTS: (SHAPES[:2], space.with_components(2)),
        "x": (SHAPES[:2, CELLS, 0].mean(axis=2), Space.piecewise_constant(VERTICES, CELLS)),
        "top": (SHAPES[:2, 4::5, 1], Space.p1(VERTICES[4::5], np.c_[:4, 1:5])),
        "drag": (np.array([[1.0, 2.0], [3.0, 4.0]]), Space.parameters(["drag"]).over(times)),
    }
    paths = write_vtu("u.vtu", np.stack([U[:2], -U[:2]], axis=1), space.over(times), derived)
    for path, sample, sign, drag in zip(paths, (0, 0, 1, 1), (1, -1, 1, -1), (1, 2, 3, 4), strict=True):
        grid = pv.read(path)
        assert grid.area == pytest.approx(AREAS[sample])
        assert grid["u"] == pytest.approx(sign * (1 + grid.points[:, 0] + np.sin(grid.points[:, 1])))
        assert grid.cell_data["x"] == pytest.approx(grid.cell_centers().points[:, 0])
        on_top = np.isfinite(grid["top"])
        assert grid["top"][on_top] == pytest.approx(SHAPES[sample, 4::5, 1])
        assert grid.points[on_top, :2] == pytest.approx(SHAPES[sample, 4::5])
        assert grid.field_data["drag"] == [drag]
