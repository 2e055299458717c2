"""Folders, patterns, groups, structs, slices and lists of keys."""

import errno
import logging
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import meshio
import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.data.readers import read
from lightning_dlrom.data.readers.lazy import Sliced
from lightning_dlrom.data.readers.source import Samples
from lightning_dlrom.errors import DLROMError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.storage import reading
from tests.helpers import bumps, trained

MU, U = bumps(12, 25)
SERIES = np.stack([U, 2 * U, 3 * U], axis=1)
VERTICES, CELLS = unit_square(4)


def load(inputs, outputs, **options):
    return ArrayDataModule(inputs, outputs, keep_outliers=True, **options).load()


def values(spec):
    return np.asarray(read(spec, "").array[...])


def refused(spec, message):
    with pytest.raises(DLROMError, match=message) as error:
        load(MU, spec)
    assert len(str(error.value)) < 400
    assert "damaged" not in str(error.value) or "damaged" in message


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_netcdf(path, arrays):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        for key, array in arrays.items():
            axes = [file.createDimension(f"{key}{i}", length).name for i, length in enumerate(array.shape)]
            file.createVariable(key, "f8", axes)[...] = array
            file.createVariable(axes[0], "f8", axes[:1])[...] = np.arange(len(array))


def save_mesh(path, arrays):
    meshio.write_points_cells(path, np.pad(VERTICES, [(0, 0), (0, 1)]), [("triangle", CELLS)], arrays)


def save_points(path, arrays, order=slice(None)):
    table = np.column_stack([VERTICES, *arrays.values()])[order]
    np.savetxt(path, table, delimiter=",", header=",".join(["x", "y", *arrays]), comments="")


WRITERS = {
    ".npz": lambda path, arrays: np.savez(path, **arrays),
    ".h5": save_hdf5,
    ".nc": save_netcdf,
    ".mat": scipy.io.savemat,
    ".pt": lambda path, arrays: torch.save({key: torch.tensor(value) for key, value in arrays.items()}, path),
    ".csv": save_points,
    ".vtu": save_mesh,
    ".vtk": save_mesh,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_one_file_or_folder_for_each_case(suffix):
    for i, u in enumerate(U):
        for path in (Path(f"flat/c{i}{suffix}"), Path(f"deep/case_{i}/end/result{suffix}")):
            path.parent.mkdir(parents=True, exist_ok=True)
            WRITERS[suffix](path, {"T": u, "p": -5 * u})
    for stray in ("flat/notes.txt", "flat/run.log", f"flat/._c1{suffix}", "deep/parameters.csv"):
        Path(stray).write_text("stray")
    for spec in ("flat", f"flat/c*{suffix}", "deep", "deep/case_*", f"deep/**/result{suffix}"):
        assert load(MU, f"{spec}:T").outputs.rows == pytest.approx(U)
    both = load(MU, "flat:p,T")
    assert list(both.outputs.space.fields) == ["p", "T"]
    assert both.outputs.rows == pytest.approx(np.c_[-5 * U, U])
    assert "notes.txt" in both.choices["outputs"].reason
    assert values("flat:T[2:5]").reshape(3, -1) == pytest.approx(U[2:5])


def test_tables_of_points_lose_their_coordinates_and_are_put_in_one_order():
    Path("out").mkdir()
    for i, u in enumerate(U):
        save_points(f"out/{i}.csv", {"T": u}, np.random.default_rng(i).permutation(25) if i else slice(None))
    for spec in ("out", "out:T"):
        assert np.array_equal(load(MU, spec).outputs.rows, U)
    assert "left out x, y" in load(MU, "out").choices["outputs"].reason


@pytest.mark.parametrize("key", ["T", "T,p"])
def test_tables_of_points_give_their_fields_names_and_places(key):
    order = np.random.default_rng(0).permutation(25)
    for folder, rows in (("out", order), ("other", order[::-1])):
        Path(folder).mkdir()
        for i, u in enumerate(U):
            save_points(f"{folder}/{i}.csv", {"T": u, "p": -u}, rows)
    space = load(MU, f"out:{key}", test_inputs=MU + 1, test_outputs=f"out:{key}").outputs.space
    assert list(space.fields) == key.split(",")
    assert space.field().grid == (5, 5)
    assert np.array_equal(VERTICES[order][space.field().dofs[0, 0]], space.field().nodes)
    with pytest.raises(DLROMError, match="listed in another order"):
        load(MU, f"out:{key}", test_inputs=MU + 1, test_outputs=f"other:{key}")


def test_one_coordinate_of_two_places_nothing():
    Path("out").mkdir()
    for i, u in enumerate(U):
        np.savetxt(f"out/{i}.txt", np.c_[VERTICES, u], header="x r T")
    assert read("out", "").space is None


def test_tables_of_nodes_are_put_in_the_order_of_their_ids():
    Path("out").mkdir()
    for i, u in enumerate(U):
        nodes = np.roll(np.arange(25), i)
        Path(f"out/{i}.csv").write_text("id,T\n" + "".join(f"{node},{u[node]}\n" for node in nodes))
    assert np.array_equal(values("out"), U)


def test_grids_in_text_keep_their_constant_edges():
    Path("out").mkdir()
    grids = np.concatenate([np.broadcast_to(np.arange(25.0)[:, None], (12, 25, 1)), U[:, :, None] * np.ones(15)], 2)
    for i, grid in enumerate(grids):
        np.savetxt(f"out/{i}.txt", grid)
    assert np.array_equal(values("out"), grids)


def test_a_series_for_each_case_is_a_trajectory():
    for i, steps in enumerate(SERIES):
        with meshio.xdmf.TimeSeriesWriter(f"run{i}.xdmf") as series:
            series.write_points_cells(VERTICES, [("triangle", CELLS)])
            for t, u in enumerate(steps):
                series.write_data(t, point_data={"u": u})
    outputs = load(MU, ".", test_inputs=MU[10:] + 1, test_outputs="run1?.xdmf").outputs
    assert np.array_equal(outputs.rows[:12], SERIES.reshape(12, -1))
    assert outputs.space.digest == Space.p1(VERTICES, CELLS).over(np.arange(3.0)).digest
    later = load(MU[:10], "run?.xdmf:u[:,1:]", test_inputs=MU[10:], test_outputs="run1?.xdmf:u[:,1:]").outputs
    assert np.array_equal(later.rows, SERIES[:, 1:].reshape(12, -1))
    last = load(MU, "run*.xdmf:u[:,-1]").outputs
    assert np.array_equal(last.rows, 3 * U)
    assert last.space.digest == Space.p1(VERTICES, CELLS).digest
    refused("run0.xdmf:u[:,:5]", "would cut its mesh")


def test_folders_with_two_readings_are_refused_with_a_pattern_that_settles_them():
    for i, u in enumerate(U):
        Path(f"out/c{i}").mkdir(parents=True)
        for step in (5, 10):
            np.save(f"out/c{i}/t{step}.npy", step * u)
        np.save(f"u{i}.npy", u)
        np.savetxt(f"u{i}.txt", u)
    refused("out", r"'out/\*/\*\*/t10.npy'")
    assert np.array_equal(values("out/*/**/t10.npy"), 10 * U)
    refused("u*", r"several kinds.*\*\.(npy|txt)")
    refused("nothing/*.npy:u", r"nothing/\*.npy matches no file")
    np.save("u7.npy", U[7, :20])
    refused("u*.npy", r"u7.npy has shape \(20,\)")
    Path("u7.npy").write_bytes(Path("u6.npy").read_bytes()[:-50])
    refused("u*.npy", "u7.npy: it is damaged")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("{:04d}/data", ["data", "*/data"]),
        ("train/sample_{}/u", ["u", "train/u", "/train/*/u"]),
        ("snapshots/{}", ["snapshots"]),
        ("u_{}", ["u_*"]),
    ],
)
def test_a_group_or_dataset_for_each_sample(name, keys):
    save_hdf5("a.h5", {name.format(i): u for i, u in enumerate(SERIES)})
    for spec in ("a.h5", *(f"a.h5:{key}" for key in keys)):
        assert np.array_equal(values(spec), SERIES)
    assert np.array_equal(values(f"a.h5:{keys[0]}[:,-1]"), 3 * U)
    refused("a.h5:v", r"the keys are: [\w/]*\*[\w/]*\.$")


def test_scalars_in_the_groups_are_named_parameters():
    arrays = {f"{i}/{key}": value for i, mu in enumerate(MU) for key, value in zip("abu", (*mu[:2], U[i]), strict=True)}
    save_hdf5("a.h5", arrays)
    inputs = load("a.h5:b,a", "a.h5:u").inputs
    assert np.array_equal(inputs.rows, MU[:, [1, 0]])
    assert list(inputs.space.fields) == ["b", "a"]


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_file_can_be_read_while_its_owner_has_it_open(mode):
    save_hdf5("a.h5", {"u": U})
    source = read("a.h5", "")
    with h5py.File("a.h5", mode) as file:
        assert np.array_equal(values("a.h5"), U)
        assert np.array_equal(source.array[...], file["u"])


def test_a_file_can_be_read_while_another_process_writes_it():
    code = "import h5py; f = h5py.File('a.h5', 'w', libver='latest'); f['u'] = [1, 2]; f.flush(); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        found = values("a.h5:u")
        writer.communicate(b"\n")
    assert found.tolist() == [1, 2]


ENTRIES = st.integers(-3, 2) | st.builds(slice, st.none() | st.integers(-2, 1), st.none(), st.integers(1, 2))


@given(cut=st.tuples(ENTRIES, ENTRIES, st.just(slice(1, 20, 3))), data=st.data())
def test_slices_are_numpys(cut, data):
    sliced, expected = Sliced(SERIES, cut), SERIES[cut]
    axis = data.draw(st.integers(0, expected.ndim - 1))
    some = np.array(sorted(data.draw(st.sets(st.integers(0, expected.shape[axis] - 1), min_size=1))))
    assert np.array_equal(sliced[(slice(None),) * axis + (some,)], expected.take(some, axis))


def test_a_slice_in_the_key():
    for suffix in (".h5", ".npz", ".nc", ".mat", ".pt"):
        WRITERS[suffix](f"a{suffix}", {"u": SERIES})
        snapshots = load(f"a{suffix}:u[:, 0]", f"a{suffix}:u[:,1:,::2]")
        assert np.array_equal(snapshots.inputs.rows, U)
        assert np.array_equal(snapshots.outputs.rows, SERIES[:, 1:, ::2].reshape(12, -1))
    np.save("a.npy", SERIES)
    for spec in ("a.npy[:,0]", "a.npy:[:,0]", "a.npy:[...,0,:]"):
        assert np.array_equal(values(spec), U)
    np.savetxt("a.csv", MU, delimiter=",", header="u[0],u[1],u[2]", comments="")
    assert np.array_equal(values("a.csv:u[1]"), MU[:, 1:2])
    assert np.array_equal(load("a.csv[:,1]", U).inputs.rows, MU[:, 1:2])
    assert read("a.csv[:5,1:]", "").columns == ["u[1]", "u[2]"]
    refused("a.h5:u[:,3]", r"shape is \(12, 3, 25\)")
    refused("a.h5:u[::-1]", "forward slices")


def test_masked_and_fill_values_are_nan():
    import netCDF4

    expected = np.where(np.arange(25) == 3, np.nan, U)
    with netCDF4.Dataset("a.nc", "w", format="NETCDF3_CLASSIC") as file:
        axes = [file.createDimension(name, length).name for name, length in (("case", 12), ("x", 25))]
        packed = file.createVariable("u", "i2", axes, fill_value=-32767)
        packed.scale_factor, packed.add_offset = 1e-3, 1.0
        packed[...] = np.ma.array(U, mask=np.isnan(expected))
    with h5py.File("a.h5", "w") as file:
        file["u"] = np.nan_to_num(expected, nan=9.96921e36).astype("f4")
        file["u"].attrs["_FillValue"] = 9.96921e36
    for spec in ("a.nc", "a.h5", np.ma.array(U, mask=np.isnan(expected))):
        assert values(spec) == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_matlab_structs_struct_arrays_and_cells():
    runs, cells = np.empty(12, [("u", object)]), np.empty(12, object)
    for i, u in enumerate(U):
        runs[i], cells[i] = (u,), u
    scipy.io.savemat("v5.mat", {"data": {"title": "x", "out": {"u": U}}, "runs": runs, "cells": cells})
    with h5py.File("v73.mat", "w", userblock_size=512) as file:
        file["data/out/u"] = U.T
        references = [[file.create_dataset(f"#refs#/{i}", data=u[:, None]).ref] for i, u in enumerate(U)]
        for name in ("runs/u", "cells"):
            file.create_dataset(name, data=references, dtype=h5py.ref_dtype)
    for path in ("v5.mat", "v73.mat"):
        for key in ("data.out.u", "data/out/u", "runs.u", "cells"):
            assert np.array_equal(load(MU, f"{path}:{key}").outputs.rows, U)
        refused(f"{path}:data", "data/out/u")


@pytest.mark.parametrize("name", ["u.h5", "u.nc"])
def test_single_precision_is_read_in_pieces(name, monkeypatch):
    monkeypatch.setattr("lightning_dlrom.data.readers.lazy.PIECE", 100)
    stored = SERIES.astype("f4")
    with h5py.File(name, "w") as file:
        file["u"] = stored
    array = read(f"{name}:u", "").array
    for index in (np.s_[:], np.s_[1:12:2, 1:], np.s_[3:, :, np.array([0, 7])], np.s_[np.array([2, 5])]):
        assert np.array_equal(array[index], stored[index])


def test_leading_axes_of_length_one_are_passed_over():
    for inputs, outputs in ((MU, U[None]), (MU[None], U[None, None]), (MU, U.T[None])):
        assert np.array_equal(load(inputs, outputs).outputs.rows, U)
    tested = load(MU[:9], U[None, :9], test_inputs=MU[9:], test_outputs=U[None, 9:])
    assert np.array_equal(tested.outputs.rows, U)
    assert tested.outputs.space.shape == (25,)
    refused(np.stack([U, U]), "pass --data.outputs_axis 1")


@pytest.mark.parametrize("in_columns", [False, True])
@pytest.mark.parametrize("keys", ["p,T", "p,U,lift"])
def test_several_keys_are_fields(keys, in_columns):
    arrays = {"p": 1e5 * U, "T": U, "U": np.stack([U, -U], axis=-1), "lift": MU[:, 0]}
    np.savez("a.npz", **{key: np.moveaxis(array, 0, -1) if in_columns else array for key, array in arrays.items()})
    save_mesh("mesh.vtu", {})
    data = ArrayDataModule(MU, f"a.npz:{keys}", mesh="mesh.vtu")
    outputs, gram = data.load().outputs, Space.p1(VERTICES, CELLS).gram
    assert list(outputs.space.fields) == keys.split(",")
    assert np.array_equal(outputs.rows, np.hstack([arrays[key].reshape(12, -1) for key in keys.split(",")]))
    assert abs(outputs.space.part("p").gram - gram).max() < 1e-15
    assert trained(DLROM(2), data, 2).surrogate()(MU, check=False).shape == outputs.rows.shape


def test_sound_files_are_not_called_damaged():
    ragged = np.empty(2, object)
    ragged[:] = [MU, U]
    np.savez("pair.npz", X=ragged)
    np.save("dict.npy", {"u": U})
    torch.save({"u": U}, "numpy.pt")
    for name in ("text.mat", "text.h5"):
        np.savetxt(name, U)
    Path("empty.npy").touch()
    save_hdf5("many.h5", {"q" * (i + 1): U for i in range(60)} | {"names": ["a", "b"]})
    for spec in ("pair.npz", "dict.npy", "numpy.pt"):
        refused(spec, "holds Python objects")
    refused("text.mat", "not a binary MAT-file")
    refused("text.h5", "not an HDF5 file")
    refused("empty.npy", "it is empty")
    refused("many.h5", r"and \d+ more")
    refused("many.h5:names", "not numbers")
    with pytest.raises(DLROMError, match="permission denied"), reading(Path("many.h5"), ""):
        raise PermissionError(errno.EACCES, "")


@pytest.mark.parametrize("spec", ["groups.h5:u", "out"])
def test_cases_stream_when_they_are_too_many_for_memory(spec, monkeypatch):
    monkeypatch.setattr("lightning_dlrom.data.readers.keyed.IN_MEMORY_BYTES", 0)
    big = np.random.default_rng(0).normal(size=(40, 20_000))
    save_hdf5("groups.h5", {f"{i}/u": u for i, u in enumerate(big)})
    Path("out").mkdir()
    for i, u in enumerate(big):
        np.save(f"out/{i}.npy", u)
    tracemalloc.start()
    samples = Samples([(read(spec, ""), 0)])
    for i in range(0, 38, 4):
        assert np.array_equal(samples[np.array([i, i + 2])], big[i : i + 3 : 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 4
    assert np.array_equal(pickle.loads(pickle.dumps(samples))[np.arange(2)], big[:2])


def test_a_run_says_how_it_read_the_data(caplog):
    Path("out").mkdir()
    for i, u in enumerate(U):
        save_mesh(f"out/c{i}.vtu", {"T": u})
    Path("mu.csv").write_text("a,file,note\n" + "".join(f"{mu[0]},c{i}.vtu,ok\n" for i, mu in enumerate(MU)))
    logging.getLogger("lightning_dlrom").addHandler(caplog.handler)
    with caplog.at_level("INFO", "lightning_dlrom"):
        load("mu.csv", "out")
    lines = set(caplog.text.splitlines())
    assert len(lines) <= 7
    for phrase in (
        "12 samples of shape (25,)",
        "field T at 25 nodes",
        "mass matrix",
        "by file",
        "'note'",
        "parameter a",
    ):
        assert phrase in caplog.text
