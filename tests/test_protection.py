"""No command replaces a file of the user's, or imports what only a checkpoint names."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import h5py
import meshio
import numpy as np
import pytest
import torch

from lightning_dlrom.data.readers import read
from lightning_dlrom.data.writers import Destination
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.storage import Protection
from lightning_dlrom.workflows.folder import CONFIG, LOCK, MARKER, RESULTS, claimed
from recipes.darcy import Darcy
from tests.helpers import bumps, cli


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with snapshots in study.h5, their fit in run, and inputs in q.npy."""
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        mu, u = bumps(40, 12)
        with h5py.File("study.h5", "w") as file:
            file.update(mu=mu, u=u)
        np.save("q.npy", mu[:3])
        data = "--data.inputs study.h5:mu --data.outputs study.h5:u"
        cli(f"fit --run_dir run {data} --model.latent_dim 2 --trainer.max_steps 2")
    return folder


@pytest.fixture
def here(study):
    shutil.copytree(study, ".", dirs_exist_ok=True)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != LOCK}


def refused(arguments, capsys, *recipe):
    """The message of a command that must fail and leave every file as it was."""
    before = contents()
    with pytest.raises(SystemExit) as stop:
        cli(arguments, *recipe)
    assert stop.value.code == 2
    assert contents() == before
    return capsys.readouterr().err


PREDICT = "predict --surrogate run/surrogate.pt --inputs q.npy"
FROM_CHECKPOINT = "predict --ckpt_path run/checkpoints/last.ckpt"


def test_a_users_file_is_replaced_only_when_asked(here, capsys):
    shutil.copytree("run", "other")
    Path("mine").mkdir()
    for name in ("mine/predictions.npy", "mine/surrogate.onnx", "mine.pt2"):
        Path(name).write_text("mine")
    for arguments in (
        f"{PREDICT} --out study.h5",
        f"{PREDICT} --out other/surrogate.pt",
        f"{PREDICT} --run_dir mine",
        "export --surrogate run/surrogate.pt --run_dir mine",
        "export --surrogate run/surrogate.pt --out mine.pt2",
    ):
        assert "--overwrite" in refused(arguments, capsys)
    cli(f"{PREDICT} --run_dir mine --overwrite")
    assert np.load("mine/predictions.npy").shape == (3, 12)


def test_a_file_being_read_is_never_replaced(here, capsys):
    Path("soft.npy").symlink_to("q.npy")
    os.link("study.h5", "hard.h5")
    for arguments in (
        f"{PREDICT} --out soft.npy",
        f"{PREDICT} --out run/../run/surrogate.pt",
        "predict --surrogate run/surrogate.pt --inputs study.h5:mu --out hard.h5",
        f"{FROM_CHECKPOINT} --out study.h5",
        "fit --config run/config.yaml --run_dir run",
        "fit --ckpt_path run/checkpoints/last.ckpt --run_dir run",
    ):
        assert "being read" in refused(f"{arguments} --overwrite", capsys)


def test_an_own_prediction_is_written_again_until_the_user_changes_or_moves_it(here, capsys):
    for _ in range(2):
        cli(f"{PREDICT} --out p.csv")
    shutil.copy2("p.csv", "kept.csv")
    with Path("p.csv").open("a") as file:
        file.write("# checked\n")
    for name in ("p.csv", "kept.csv"):
        assert "--overwrite" in refused(f"{PREDICT} --out {name}", capsys)


def test_the_parts_of_what_is_read_are_protected():
    Path("series").mkdir()
    Path("series/u_0001.vtu").write_text("mine")
    Path("u.pvd").write_text('<DataSet timestep="0" file="series/u_0001.vtu"/>')
    with meshio.xdmf.TimeSeriesWriter("u.xdmf") as writer:
        writer.write_points_cells(np.eye(3), [("triangle", np.array([[0, 1, 2]]))])
    with pytest.raises(InputError, match="being read"):
        Destination(Path("u.h5"), Protection(("u.xdmf:u",), overwrite=True))
    for spec in ("series:u", "u.pvd", "series/u_*.vtu:u"):
        with pytest.raises(InputError, match="being read"):
            Destination(Path("series/u.vtu"), Protection((spec,), overwrite=True)).check(2, Space.grid(3, 3))


def test_each_file_of_a_vtu_series_is_protected():
    space, destination = Space.grid(3, 3), Destination(Path("u.vtu"), Protection())
    Path("u_0002.vtu").write_text("mine")
    for _ in range(2):
        destination.check(2, space)
        destination.write({"value": np.ones((2, 3, 3))}, space)
    with pytest.raises(InputError, match=r"u_0002\.vtu exists"):
        destination.check(3, space)


@pytest.mark.parametrize("command", RESULTS)
def test_a_run_folder_keeps_the_users_files(command):
    for pattern in (MARKER, CONFIG, *RESULTS[command]):
        path = Path("folder", pattern.replace("*", "mine"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
        with pytest.raises(InputError, match="--overwrite"), claimed(Path("folder"), command, {"a": 1}):
            pass
        assert contents() == {path: b"{}"}
        path.unlink()


def test_a_fit_writes_only_what_is_declared(study):
    written = {path.relative_to(study / "run").as_posix() for path in (study / "run").rglob("*") if path.is_file()}
    assert written <= {MARKER, CONFIG, LOCK, *RESULTS["fit"]}


def test_a_resumed_run_removes_only_its_own_partial_files():
    mine = [Path(name) for name in (".lock", ".partial-download.bin", "sub/.partial-0123abcd-metrics.json")]
    Path("sub").mkdir()
    for path in mine:
        path.write_text("mine")
    own = Path(".partial-0123abcd-metrics.json")
    with pytest.raises(KeyboardInterrupt), claimed(Path(), "fit", {"a": 1}):
        own.touch()
        Path("surrogate.pt").touch()
        raise KeyboardInterrupt
    Path("report.html").write_text("added since")
    with pytest.raises(InputError, match=r"report\.html"), claimed(Path(), "fit", {"a": 1}):
        pass
    Path("report.html").unlink()
    with claimed(Path(), "fit", {"a": 1}):
        assert not own.exists()
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_overwrite_starts_anew_but_a_refused_run_costs_nothing(here, capsys):
    fit = "fit --run_dir run --overwrite --model.latent_dim 3 --trainer.max_steps 1 --data.inputs study.h5:mu"
    assert "no key" in refused(f"{fit} --data.outputs study.h5:typo", capsys)
    cli(f"{fit} --data.outputs study.h5:u")
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == 1
    assert not list(Path().rglob(".partial-*"))
    assert "overwrite" not in Path("run/config.yaml").read_text()


class WithFunction(Darcy):
    def __init__(self, source: Callable[[float], float] | None = None, label: str = "", **kwargs):
        super().__init__(**kwargs)


def with_options(**options):
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    torch.save({**checkpoint, "options": options}, "mine.ckpt")


@pytest.mark.parametrize(
    "options",
    [
        {"problem": {"source": "mine.source"}},
        {"problem": {"kernel": {"class_path": "mine.Kernel"}}},
        {"problem": {"kernel": '{"class_path": "mine.Kernel"}'}},
        {"problem": {}, "model": {"optimizer": "mine.source"}},
    ],
)
def test_a_checkpoint_imports_only_what_the_user_names(here, options, capsys, monkeypatch):
    Path("mine.py").write_text(
        "from lightning_dlrom.fields import Exponential\nclass Kernel(Exponential): ...\ndef source(x): ..."
    )
    monkeypatch.syspath_prepend(Path.cwd())
    with_options(**options)
    message = refused("test --ckpt_path mine.ckpt --run_dir mine.run", capsys, WithFunction)
    assert "mine" not in sys.modules
    with pytest.raises(SystemExit) as printed:
        cli(f"test --ckpt_path mine.ckpt {message.rpartition(': add ')[2]} --print_config", WithFunction)
    assert printed.value.code == 0
    del sys.modules["mine"]


def test_a_checkpoint_may_hold_presets_and_text_that_looks_like_a_module(here, monkeypatch):
    Path("mine.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "recipes.two_phase", raising=False)
    with_options(
        problem={"field": {"class_path": "recipes.two_phase.TwoPhase"}, "label": "mine.txt"},
        model={"optimizer": {"class_path": "torch.optim.Adam"}},
    )
    with pytest.raises(SystemExit) as printed:
        cli("test --ckpt_path mine.ckpt --print_config", WithFunction, "darcy")
    assert printed.value.code == 0


def test_a_checkpoint_builds_no_class_of_the_standard_library(here, capsys):
    with_options(data={"inputs": {"class_path": "io.StringIO"}})
    assert "io.StringIO" in refused("test --ckpt_path mine.ckpt", capsys)


@pytest.mark.parametrize(
    ("spec", "part"),
    [
        ("cases", "cases/7/final/u.npy"),
        ("cases/*:u", "cases/7/final/u.npy"),
        ("cases/**/u.npy[:,0]", "cases/7/final/u.npy"),
        ("cases/7/final/u.npy[::2]", "cases/7/final/u.npy"),
        ("store/u.h5:p[:,0],U[:,0]", "store/u.h5"),
        ("blocks.vtm:p,U", "store/a&b.vtu"),
        ("series.pvd:p[-1]", "store/a&b.vtu"),
        ("cases/**/*.xdmf", "store/u.h5"),
        ("cases", "store/u.h5"),
    ],
)
def test_every_file_that_a_reader_can_reach_is_protected(spec, part):
    files = {
        **dict.fromkeys(("cases/7/final/u.npy", "store/a&b.vtu", "store/u.h5", "store/other.npy"), "mine"),
        "blocks.vtm": '<DataSet index="0" file="store/a&amp;b.vtu"/>',
        "series.pvd": '<DataSet timestep="0" file="blocks.vtm"/>',
        "cases/7/u.xdmf": '<DataItem Format="HDF">\n  ../../store/u.h5:u\n</DataItem>',
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    protection = Protection((spec,), overwrite=True)
    with pytest.raises(InputError, match="being read"):
        protection.check([Path(part)], "--out")
    protection.check([Path("store/other.npy")], "--out")


def test_a_run_among_the_cases_is_no_case_and_can_be_overwritten():
    for case in range(3):
        Path(f"cases/{case}").mkdir(parents=True)
        np.save(f"cases/{case}/u.npy", [case, case])
    for _ in range(2):
        with claimed(Path("cases/run"), "fit", {"a": 1}, Protection(("cases",), overwrite=True)):
            Path("cases/run/surrogate.pt").touch()
    assert read("cases", "outputs").array.tolist() == [[0, 0], [1, 1], [2, 2]]
