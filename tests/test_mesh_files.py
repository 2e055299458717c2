"""Mesh files are read whole, or refused; and predictions go back onto their mesh."""

import html
import shutil
import tracemalloc
from pathlib import Path

import meshio
import numpy as np
import pytest
import pyvista as pv

from lightning_dlrom import ArrayDataModule, load
from lightning_dlrom.data import readers
from lightning_dlrom.data.readers import stacks
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces.formats import open_mesh
from lightning_dlrom.spaces.paraview import write_vtu
from tests.helpers import ROOT, cli
from tests.mesh_files import MU, SOLVERS, grid_of, quads, read, smooth, write_pvd

POINTS, CELLS = quads()
U = smooth(POINTS)


@pytest.mark.parametrize(
    ("name", "degree"),
    [
        ("dolfinx/u.pvd", 1),
        ("dolfinx/u.xdmf", 1),
        ("fenics/cells.xdmf", 0),
        ("fenics/quads.xdmf", 1),
        ("fenics/quartic.xdmf", 4),
        ("fenics/unnamed.xdmf", 1),
    ],
)
def test_the_files_of_dolfinx_and_fenics(name, degree):
    source = read(SOLVERS / name)
    nodes = source.space.field().nodes
    x, y, z = np.pad(nodes, [(0, 0), (0, 3 - nodes.shape[1])]).T
    exact = np.arange(3)[:, None] + x**degree + 2 * y**degree + 3 * x * z
    assert source.array.reshape(3, -1) == pytest.approx(exact)
    assert source.space.norm(x[None] ** degree) ** 2 == pytest.approx(1 / (2 * degree + 1))
    assert open_mesh(SOLVERS / name).dimension == nodes.shape[1]


def test_two_functions_of_different_degree_are_written_on_the_finer_nodes():
    source = read(SOLVERS / "fenics/taylor_hood.xdmf", "w,p")
    written = pv.read(write_vtu("u.vtu", source.array[2], source.space)[0])
    x, y, _ = written.points.T
    assert written.n_points == 7 * 5
    assert written["p"] == pytest.approx(2 + x + 2 * y)
    assert written["w"] == pytest.approx(2 + np.c_[x, x])
    with pytest.raises(InputError, match="the keys are: p, w"):
        read(SOLVERS / "fenics/taylor_hood.xdmf")
    assert len(open_mesh(SOLVERS / "fenics/mesh.xml.gz").domain) == 12


def test_cell_values_come_before_their_interpolation_to_points():
    path = SOLVERS / "openfoam/internal.vtu"
    true, source = meshio.read(path), read(path, "p, U")
    assert np.array_equal(source.array[0], np.r_[true.cell_data["p"][0], true.cell_data["U"][0].ravel()])
    assert source.space.part("p").gram.sum() == pytest.approx(1e-4)
    assert any("points/p" in note for note in source.notes)
    both = read(path, "points/p,cells/p")
    assert np.array_equal(both.array[0], np.r_[true.point_data["p"], true.cell_data["p"][0]])
    written = meshio.read(write_vtu("p.vtu", both.array, both.space)[0])
    assert np.array_equal(written.point_data["p"], true.point_data["p"])
    assert np.array_equal(written.cell_data["p"], true.cell_data["p"])


def test_all_pieces_count_but_boundary_patches_do_not():
    halves = [grid_of(POINTS * [0.5, 1, 1] + [shift, 0, 0], CELLS) for shift in (0, 0.5)]
    texts = []
    for number, half in enumerate(halves):
        half["x"] = half.points[:, 0]
        half.save(f"{number}.vtu", binary=False)
        texts.append(Path(f"{number}.vtu").read_text())
    second = texts[1][texts[1].index("<Piece") : texts[1].index("</UnstructuredGrid>")]
    Path("pieces.vtu").write_text(texts[0].replace("</Piece>", "</Piece>" + second))
    parts = "".join(f'<DataSet timestep="0" part="{i}" file="{i}.vtu"/>' for i in range(2))
    Path("parts.pvd").write_text(f"<VTKFile><Collection>{parts}</Collection></VTKFile>")
    pv.MultiBlock([*halves, pv.MultiBlock([pv.Line()])]).save("blocks.vtm")
    for name in ("pieces.vtu", "parts.pvd", "blocks.vtm"):
        source = read(name)
        assert source.space.norm(source.array) ** 2 == pytest.approx([1 / 3])


def test_steps_stay_in_the_order_of_writing_whatever_their_times():
    path = write_pvd("u.pvd", [grid_of(POINTS, CELLS, T=u) for u in U[:4]], times=[3, 0, 0, -1])
    assert np.array_equal(read(path).array, U[:4])


def test_functions_in_steps_of_their_own_are_joined_by_time():
    grids = [grid_of(POINTS, CELLS, **{name: sign * u}) for u in U[:2] for name, sign in (("T", 1), ("p", -1))]
    path = write_pvd("u.pvd", grids, times=[0, 0, 1, 1])
    assert np.array_equal(read(path, "p,T").array, np.c_[-U[:2], U[:2]])
    with pytest.raises(InputError, match="the keys are: T, p"):
        read(path)
    with pytest.raises(InputError, match="no key 'q'"):
        read(path, "T,q")
    with pytest.raises(InputError, match="different times"):
        read(write_pvd("v.pvd", grids), "T,p")
    assert "left out 2 of 4 times" in read("v.pvd", "T").notes[0]


@pytest.mark.parametrize("key", ["T", "k"])
@pytest.mark.parametrize("discontinuous", [False, True])
def test_the_same_mesh_in_another_order_is_renumbered(key, discontinuous):
    points, cells = (POINTS[CELLS.ravel()], np.arange(CELLS.size).reshape(-1, 4)) if discontinuous else (POINTS, CELLS)
    rng = np.random.default_rng(0)
    by_point, by_cell = rng.permutation(len(points)), rng.permutation(len(cells))
    first = grid_of(points, cells, T=rng.normal(size=len(points)))
    second = grid_of(points[by_point].astype(np.float32), np.argsort(by_point)[cells[by_cell]], T=first["T"][by_point])
    first.cell_data["k"] = rng.normal(size=len(cells))
    second.cell_data["k"] = first["k"][by_cell]
    source = read(write_pvd("u.pvd", [first, second, second, first]), key)
    assert np.array_equal(source.array, [first[key]] * 4)
    assert "renumbered" in source.notes[0]
    assert np.array_equal(read("u_1.vtu", key, like=source).array, [first[key]])


def test_other_meshes_and_other_arrays_are_refused():
    finer, finer_cells = quads(5)
    first = grid_of(POINTS, CELLS, T=U[0])
    others = {
        r"u_1.vtu is on another mesh \(36 points": grid_of(finer, finer_cells, T=finer[:, 0]),
        "values of shape": grid_of(POINTS, CELLS, T=POINTS),
        "Name one as FILE:KEY": grid_of(POINTS, CELLS, p=U[0]),
    }
    for cause, other in others.items():
        with pytest.raises(InputError, match=cause):
            read(write_pvd("u.pvd", [first, other]))
        with pytest.raises(InputError, match=cause):
            read("u_1.vtu", like=read("u_0.vtu"))


@pytest.mark.parametrize("key", ["T", "k"])
@pytest.mark.parametrize("place", ["u.pvd", "u_*.vtu"])
def test_points_that_move_keep_their_numbers_but_only_training_may_start_that(place, key):
    grids = [grid_of(POINTS * [1 + i / 1000, 1, 1], CELLS, T=u) for i, u in enumerate(U)]
    for grid in grids:
        grid.cell_data["k"] = grid["T"][CELLS].mean(axis=1)
    write_pvd("u.pvd", grids)
    snapshots = ArrayDataModule(MU, f"{place}:{key}", MU + 1, f"{place}:{key}").load()
    assert np.array_equal(snapshots.outputs.rows, [grid[key] for grid in grids] * 2)
    assert snapshots.outputs.space.gram.sum() == pytest.approx(1)
    assert "points move" in snapshots.choices["outputs"].reason
    with pytest.raises(InputError, match="points have moved"):
        readers.read(f"u_1.vtu:{key}", "outputs", like=readers.read(f"u_0.vtu:{key}", "outputs"))


@pytest.mark.parametrize("storage", ["XML", "HDF", "Binary"])
def test_xdmf_with_mixed_cells(storage):
    triangles = np.r_[CELLS[8:, :3], CELLS[8:, [0, 2, 3]]]
    blocks = [("quad", CELLS[:8]), ("line", [[0, 1]]), ("triangle", triangles)]
    cell_data = {"k": [np.ones(8), [9.0], np.full(16, 2.0)]}
    meshio.xdmf.write("u.xdmf", meshio.Mesh(POINTS, blocks, {"T": U[0]}, cell_data), data_format=storage)
    assert read("u.xdmf", "T").array == pytest.approx(U[:1])
    cellwise = read("u.xdmf", "k")
    assert cellwise.space.norm(cellwise.array) ** 2 == pytest.approx([(1 + 4) / 2])
    written = pv.read(write_vtu("k.vtu", cellwise.array, cellwise.space)[0])
    assert np.array_equal(written["k"], np.r_[np.ones(8), np.nan, np.full(16, 2.0)], equal_nan=True)


@pytest.mark.parametrize("name", ["u.vtu", "u.vtk"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_file_that_was_cut_short_is_never_read_in_part(name, binary, capfd):
    grid_of(POINTS, CELLS, T=U[0]).save(name, binary=binary)
    assert read(name).array == pytest.approx(U[:1])
    whole = Path(name).read_bytes()
    for length in range(0, len(whole) - 40, 37):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(InputError, match=name):
            read(name, "T")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "part", "named"),
    [("u.pvd", "u_p1_000002.vtu", "piece 1"), ("u.pvd", "u000002.pvtu", "u000002.pvtu"), ("u.xdmf", "u.h5", "u.h5")],
)
def test_a_missing_part_is_named(name, part, named):
    shutil.copytree(SOLVERS / "dolfinx", "run", ignore=shutil.ignore_patterns(part))
    with pytest.raises(InputError, match=named):
        read(Path("run", name))


def test_a_long_series_does_not_stay_in_memory(monkeypatch):
    monkeypatch.setattr(stacks, "IN_MEMORY_BYTES", 2**18)
    tracemalloc.start()
    rows = stacks.stacked(np.full(4096, float(number)) for number in range(256))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(rows[:, -1], np.arange(256))
    assert peak < rows.nbytes / 10


def test_a_saved_surrogate_predicts_onto_the_users_mesh():
    order = np.random.default_rng(0).permutation(len(POINTS))
    points, cells, name = POINTS[order], np.argsort(order)[CELLS], 'T "<wall>" in °C'
    grids = [grid_of(points, cells, **{html.escape(name): u}) for u in smooth(points)]
    for grid, u in zip(grids, smooth(points[cells].mean(axis=1)), strict=True):
        grid.cell_data["flux"] = np.c_[1e4 * u, u**2]
    write_pvd("u.pvd", grids)
    np.savez("mu.npz", all=MU, one=MU[0])
    for run, key in enumerate([f"{name},flux", "flux"]):
        fit = f"fit --run_dir {run} --data.inputs mu.npz:all --model.latent_dim 4 --trainer.max_steps 3"
        cli(f"{fit} --data.outputs 'u.pvd:{key}'")
        cli(f"predict --surrogate {run}/surrogate.pt --inputs mu.npz:one --out {run}.vtu")
        written = pv.read(f"{run}.vtu")
        assert np.array_equal(written.points, points)
        assert np.array_equal(written.cells, grids[0].cells)
        assert np.array_equal(written.celltypes, grids[0].celltypes)
        assert sorted(written.array_names) == sorted(key.split(","))
        assert written["flux"].shape == (len(cells), 2)
        flat = np.concatenate([written[array].ravel() for array in key.split(",")])
        assert flat == pytest.approx(load(f"{run}/surrogate.pt")(MU[0], check=False).ravel(), rel=1e-5)


def test_a_version_3_surrogate_keeps_its_answers_its_mask_and_its_mesh():
    rom, stored = load(ROOT / "tests/fixtures/v4/masked_mesh.pt"), np.load(ROOT / "tests/fixtures/v4/masked_mesh.npz")
    found = rom.predict(stored["inputs"])
    assert found.bound == pytest.approx(stored["bound"], rel=1e-3)
    assert np.flatnonzero(np.isnan(found.value[0])).tolist() == [6, 7]
    written = pv.read(write_vtu("p.vtu", found.value[0], rom.output_space)[0])
    assert np.array_equal(written.points, POINTS)
    assert np.array_equal(written.cells_dict[pv.CellType.QUAD], CELLS)
    assert np.allclose(written["T"], stored["value"][0], atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("key", "names"), [("", ["u"]), (":run/T[::1]", ["T"])])
def test_an_array_beside_a_mesh_is_written_under_its_key(key, names):
    grid_of(POINTS, CELLS).save("mesh.vtu")
    np.savez("u.npz", **{"run/T": U})
    space = ArrayDataModule(MU, f"u.npz{key}", mesh="mesh.vtu").load().outputs.space
    assert pv.read(write_vtu("p.vtu", U[0], space)[0]).array_names == names


def test_a_mesh_beside_files_that_hold_it_changes_nothing():
    path = write_pvd("u.pvd", [grid_of(POINTS, CELLS, T=u, p=-u) for u in U])
    meshio.Mesh(POINTS[::-1], [("quad", len(POINTS) - 1 - CELLS)]).write("mesh.xdmf")
    space = ArrayDataModule(MU, f"{path}:T,p", mesh="mesh.xdmf").load().outputs.space
    assert space.digest == read(path, "T,p").space.digest


@pytest.mark.parametrize("statement", ["one", "a=10,b=40"])
def test_the_users_arrays_are_written_however_the_fields_were_stated(statement):
    path = write_pvd("u.pvd", [grid_of(POINTS, CELLS, T=u, p=-u) for u in U])
    space = ArrayDataModule(MU, f"{path}:T,p", output_fields=statement).load().outputs.space
    written = pv.read(write_vtu("p.vtu", np.r_[U[0], -U[0]], space)[0])
    assert np.array_equal([written["T"], written["p"]], [U[0], -U[0]])


def test_a_folder_for_each_case_as_foam_to_vtk_writes_it():
    for case, time in np.ndindex(3, 2):
        grid = grid_of(*quads(), p=np.full(25, case + 0.5 * time))
        Path(f"foam/run{case}/VTK").mkdir(parents=True, exist_ok=True)
        blocks = pv.MultiBlock({"internal": grid, "wall": grid.extract_feature_edges()})
        blocks.save(f"foam/run{case}/VTK/run{case}_{100 * time}.vtm")
    with pytest.raises(InputError, match="holds 2 files") as refusal:
        readers.read("foam:p", "outputs")
    suggested = str(refusal.value).split("'")[1]
    assert readers.read(f"{suggested}:p", "outputs").array[:, 0].tolist() == [0.5, 1.5, 2.5]
