import logging
from pathlib import Path

import h5py
import meshio
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch

from lightning_dlrom import DLROM, ArrayDataModule, load
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.data.readers import read
from lightning_dlrom.errors import DLROMError, InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from tests.helpers import bumps, cli, read_json, trained

MU, U = bumps(30, 25)
VERTICES, CELLS = unit_square(4)


def loaded(*args, **options):
    snapshots = ArrayDataModule(*args, **options).load()
    return [side.take(np.arange(len(side.rows))) for side in (snapshots.inputs, snapshots.outputs)]


def save_matlab_73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({key: value.T for key, value in arrays.items()})


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "a.h5": save_hdf5,
    "v5.mat": scipy.io.savemat,
    "v73.mat": save_matlab_73,
    "a.pt": lambda path, arrays: torch.save({key: torch.tensor(value) for key, value in arrays.items()}, path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("columns", [False, True])
def test_each_format_gives_the_same_samples(name, columns):
    grids = np.pad(U, [(0, 0), (0, 5)]).reshape(30, 5, 6)
    WRITERS[name](name, {"mu": MU.T if columns else MU, "u": np.moveaxis(grids, 0, -1) if columns else grids})
    mu, u = loaded(f"{name}:mu", f"{name}:u")
    assert np.array_equal(mu, MU)
    assert np.array_equal(u.reshape(grids.shape), grids)
    with pytest.raises(InputError, match="the keys are: mu, u"):
        loaded(f"{name}:mu", f"{name}:v")
    Path(f"short-{name}").write_bytes(Path(name).read_bytes()[:-900])
    with pytest.raises(DLROMError, match=f"short-{name}"):
        loaded(f"short-{name}:mu", f"short-{name}:u")


def test_vtu_folders_and_xdmf_series_bring_their_mesh():
    Path("vtu").mkdir()
    with meshio.xdmf.TimeSeriesWriter("u.xdmf") as series:
        series.write_points_cells(VERTICES, [("triangle", CELLS)])
        for i, u in enumerate(U):
            series.write_data(i, point_data={"u": u})
            meshio.write_points_cells(
                f"vtu/u{i}.vtu", np.pad(VERTICES, [(0, 0), (0, 1)]), [("triangle", CELLS)], {"u": u}
            )
    for source in ("vtu", "u.xdmf:u"):
        outputs = ArrayDataModule(MU, source).load().outputs
        assert np.array_equal(outputs.rows, U)
        assert outputs.space.digest == Space.p1(VERTICES, CELLS).digest


def test_the_inner_product_comes_from_a_mesh_or_a_matrix(caplog):
    gram = Space.p1(VERTICES, CELLS).gram
    meshio.write_points_cells("mesh.vtk", np.pad(VERTICES, [(0, 0), (0, 1)]), [("triangle", CELLS)])
    sp.save_npz("mass.npz", gram)
    scipy.io.mmwrite("mass.mtx", gram)
    scipy.io.savemat("mass.mat", {"M": gram})
    np.save("mass.npy", gram.toarray())
    for options in ({"mesh": "mesh.vtk"}, *({"mass": f"mass.{kind}"} for kind in ("npz", "mtx", "mat", "npy"))):
        assert abs(ArrayDataModule(MU, U, **options).load().outputs.space.gram - gram).max() < 1e-15
        with pytest.raises(InputError, match=next(iter(options.values()))):
            loaded(MU, U[:, :20], **options)
    vectors = ArrayDataModule(MU, np.ones((30, 25, 2)), mesh="mesh.vtk").load().outputs
    assert vectors.norms == pytest.approx(2**0.5)
    logging.getLogger("lightning_dlrom").addHandler(caplog.handler)
    with caplog.at_level("INFO", "lightning_dlrom"):
        loaded(MU, U)
    assert "uniform weights" in caplog.text


def centered_error(mu, u):
    torch.manual_seed(0)
    data = ArrayDataModule(mu, u)
    model = trained(DLROM(3), data, 30)
    model.surrogate().save("rom.pt")
    test = data.load().inputs.splits["test"]
    error, spread = (
        load("rom.pt")(mu[test], check=False) - u[test],
        u[test] - u[data.load().inputs.splits["train"]].mean(axis=0),
    )
    found = (
        np.linalg.norm(error.reshape(len(test), -1), axis=1).mean()
        / np.linalg.norm(spread.reshape(len(test), -1), axis=1).mean()
    )
    assert measure(data.load(), "test", model.approximations())["rom"]["centered"] == pytest.approx(found, rel=1e-4)
    return found


@pytest.mark.parametrize(
    "change",
    [
        lambda mu, u: (mu * [1e11, 1e-9, 1], u * 1e-30),
        lambda mu, u: (mu + 1e7, u * 1e40),
        lambda mu, u: (mu, np.asfortranarray(u.reshape(-1, 1, 5, 8))),
        lambda mu, u: (np.repeat(mu, 2, axis=0)[::2], u[:, ::-1][:, ::-1]),
    ],
)
def test_units_and_layouts_do_not_change_the_result(change):
    assert centered_error(*change(*bumps())) == pytest.approx(centered_error(*bumps()), rel=0.02)


@pytest.mark.parametrize(
    "change",
    [
        lambda mu, u: (mu, u + 1e8),
        lambda mu, u: (np.c_[mu, np.full(len(mu), 9.81)], u),
        lambda mu, u: ((mu * 1e4).astype(int), u),
    ],
)
def test_offsets_constant_columns_and_integers_change_it_little(change):
    assert centered_error(*change(*bumps())) < 1.3 * centered_error(*bumps())


def test_splits_are_shuffled():
    splits = ArrayDataModule(*bumps(200)).load().inputs.splits
    assert abs(splits["test"].mean() - 100) < 30
    assert len(set(np.diff(splits["test"]))) > 3


def with_nan(array, row):
    return np.where(np.arange(len(array))[:, None] == row, np.inf, array)


@pytest.mark.parametrize(
    ("inputs", "outputs", "options", "message"),
    [
        (MU, with_nan(U, 17), "", "u.npy has NaN or infinity in sample 17"),
        (MU, U[:29], "", "counts of samples differ: mu.npy has shape (30, 3) and u.npy has shape (29, 25)"),
        (MU[:25], U[:25], "", "--data.outputs_axis"),
        (U.T, U.T, "", "--data.inputs_axis"),
        (MU, U * 1j, "", "u.npy is complex"),
        (MU, U, "--model.latent_dim 26", "Use at most 24"),
        (MU[:2], U[:2], "", "Give at least 3"),
        (MU, np.array([{}] * 30), "", "u.npy"),
        (MU, U, "--data.mesh none.msh", "none.msh: it does not exist"),
        (MU, U, "--model.loss.rom -1", "must not be negative"),
    ],
)
def test_bad_data_is_refused_in_one_message_and_leaves_nothing(inputs, outputs, options, message, capsys):
    np.save("mu.npy", inputs)
    np.save("u.npy", outputs)
    with pytest.raises(SystemExit) as exit:
        cli(f"fit --run_dir run --data.inputs mu.npy --data.outputs u.npy {options}")
    assert exit.value.code != 0
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_absurd_sizes_are_refused_without_reading():
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("u", (10**8, 10), "f4", chunks=True)
    with pytest.raises(InputError, match="beyond the limits"):
        loaded("huge.h5", "huge.h5")


def test_the_axis_option_and_test_files_settle_square_arrays():
    assert np.array_equal(loaded(MU[:25], U[:25].T, outputs_axis=-1)[1], U[:25])
    assert np.array_equal(loaded(MU[:25], U[:25].T, MU[25:], U[25:].T)[1], U)


def test_large_files_stream_to_the_same_model(monkeypatch):
    save_hdf5("a.h5", dict(zip("ab", bumps(), strict=True)))
    whole = trained(DLROM(3), ArrayDataModule("a.h5:a", "a.h5:b"), 5)
    for module in ("data.arrays", "snapshots"):
        monkeypatch.setattr(f"lightning_dlrom.{module}.IN_MEMORY_BYTES", 0)
    torch.manual_seed(0)
    streamed = trained(DLROM(3), data := ArrayDataModule("a.h5:a", "a.h5:b"), 5)
    assert not isinstance(data.load().outputs.rows, np.ndarray)
    assert torch.equal(whole(torch.from_numpy(MU)), streamed(torch.from_numpy(MU)))


@pytest.mark.parametrize("subcommand", ["fit", "compare", "study", "advise"])
@pytest.mark.parametrize("outputs", [U[:6], np.ones((6, 25)), U[:6, 0] > 0.3], ids=["fields", "constant", "bool"])
def test_six_snapshots_run(subcommand, outputs):
    np.savez("six.npz", mu=MU[:6], u=outputs)
    more = "--latent_dims [1]" if subcommand == "study" else ""
    cli(f"{subcommand} --run_dir run --data.inputs six.npz:mu --data.outputs six.npz:u --trainer.max_steps 3 {more}")
    assert read_json("run/run.json")["finished"]
    if subcommand in ("fit", "compare"):
        assert np.isfinite(load("run/surrogate.pt")(MU, check=False)).all()
        assert [read_json("run/metrics.json")[f"n_{split}"] for split in ("train", "val", "test")] == [4, 1, 1]


def test_predict_reads_columns_by_name_and_writes_each_format(capsys):
    np.savetxt("p.csv", MU, delimiter=",", header="a,b,c", comments="")
    np.savetxt("q.csv", MU[:, ::-1], delimiter=";", header="c;b;a", comments="")
    np.save("u.npy", U.reshape(30, 5, 5))
    cli("fit --run_dir run --data.inputs p.csv --data.outputs u.npy --trainer.max_steps 3")
    expected = load("run/surrogate.pt")(MU, check=False)
    for out in ("o.npy", "o.npz:value", "o.h5:value", "o.mat:value", "o.pt:value", "o.csv"):
        cli(f"predict --surrogate run/surrogate.pt --inputs q.csv --out {out.partition(':')[0]}")
        assert np.reshape(read(out, "").array, expected.shape) == pytest.approx(expected)
    for arguments, message in (
        ("--inputs u.npy --out o.npy", "takes samples of shape (3,)"),
        ("--inputs p.csv --out p.csv", "being read"),
    ):
        with pytest.raises(SystemExit):
            cli(f"predict --surrogate run/surrogate.pt {arguments}")
        assert message in capsys.readouterr().err
