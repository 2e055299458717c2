"""Faults, on real processes."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import h5py
import psutil
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from benchmarks.soak import soak
from lightning_dlrom import DLROM, Run, load
from lightning_dlrom.callbacks import checkpoints
from lightning_dlrom.errors import InputError, Interrupted, StorageError
from lightning_dlrom.workflows.fit import train
from lightning_dlrom.workflows.folder import claimed
from recipes.darcy import Darcy
from tests.helpers import SMALL_DARCY, bump_data, cli, command, darcy_cli, darcy_data, finish, read_json, start
from tests.test_generation import COUNTING, chunks

FIT = f"-m recipes.darcy fit {SMALL_DARCY} --model.latent_dim 4 --trainer.max_steps 1500 --wandb disabled --run_dir"
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "fit",
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


def wait_for(pattern, process):
    while not list(Path().glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def all_gone(processes):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        if not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
            return True
        time.sleep(0.1)
    return False


def test_sigkill_in_generation_training_and_saving(tmp_path):
    assert soak(tmp_path, rounds=3) == 3


def test_a_stopped_run_resumes_to_the_uninterrupted_result(capsys):
    whole = start(f"{FIT} whole")
    for number, env in ((signal.SIGINT, {}), (signal.SIGTERM, SLURM)):
        process = start(f"{FIT} run", env=env)
        next(line for line in process.stderr if "step" in line)
        os.killpg(process.pid, number)
        done = finish(process, check=False)
        assert done.returncode == 128 + number
        assert "To resume, run the same command with --run_dir run" in done.stderr
        assert Path("run/checkpoints/last.ckpt").exists()
        assert not Path("run/surrogate.pt").exists()
    with pytest.raises(SystemExit):
        darcy_cli("fit", "--model.latent_dim 5 --trainer.max_steps 1500 --run_dir run")
    assert "other options (model.latent_dim)" in capsys.readouterr().err
    assert "Resuming" in command(f"{FIT} run", env={**SLURM, "SLURM_RESTART_COUNT": "1"}).stderr
    finish(whole)
    for key in ("steps", "errors"):
        assert read_json("run/metrics.json")[key] == read_json("whole/metrics.json")[key]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_a_stopped_generation(number):
    Path("counting.py").write_text(COUNTING)
    process = start(
        "counting.py generate --data.workers 2 --data.cache_dir cache",
        env={"PAUSE": "0.2"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job passes it on as ignored.
    )
    wait_for("cache/*/samples-*.h5", process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    done = finish(process, check=False)
    assert done.returncode != 0
    assert number == signal.SIGKILL or ("To resume" in done.stderr and "Traceback" not in done.stderr)
    assert len(children) >= 2
    assert all_gone(children)


@pytest.mark.parametrize("subcommand", ["generate --data.n_snapshots 900", "fit --trainer.max_steps 5"])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(subcommand):
    darcy_data(cache_dir="cache").load()
    before = chunks("cache")

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    name, options = subcommand.split(maxsplit=1)
    done = command(
        f"-m recipes.darcy {name} {SMALL_DARCY} {options} --data.cache_dir cache --wandb disabled",
        check=False,
        preexec_fn=no_room,
    )
    assert done.returncode == 1
    assert "error: Cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert before.items() <= chunks("cache").items()
    assert not list(Path().rglob(".partial-*"))
    assert darcy_data(n_snapshots=900, cache_dir="cache").load().count("test") == 90


def test_a_read_only_cache_serves_what_it_has_and_refuses_more():
    darcy_data(cache_dir="cache").load()
    for path in (Path("cache"), *Path("cache").rglob("*")):
        path.chmod(0o555)

    def obey_permissions():
        import ctypes

        # Root writes anywhere unless it gives up CAP_DAC_OVERRIDE (1), by PR_CAPBSET_DROP (24).
        assert os.geteuid() != 0 or ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0

    generate = f"-m recipes.darcy generate {SMALL_DARCY} --data.cache_dir cache"
    runs = [start(f"{generate} --data.n_snapshots {count}", preexec_fn=obey_permissions) for count in (400, 401)]
    finish(runs[0])
    assert "Choose a writable --data.cache_dir" in finish(runs[1], check=False).stderr


def test_a_corrupted_or_newer_cache_is_a_clear_error():
    rows = darcy_data(cache_dir="cache").load().outputs.rows
    path = max(chunks("cache"))
    content = path.read_bytes()
    for damaged in (content[:3000], content.replace(rows[-1].tobytes(), rows[-2].tobytes())):
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match=f"{path.name}.*Delete that one file"):
            darcy_data(cache_dir="cache").load()
    path.unlink()
    assert (darcy_data(cache_dir="cache").load().outputs.rows == rows).all()
    with h5py.File(path.with_name("set.h5"), "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(StorageError, match="Upgrade"):
        darcy_data(cache_dir="cache").load()


@pytest.mark.parametrize(
    ("options", "message"), [("--problem.cells 7", "another mesh"), ("--data.seed 3", "other snapshots")]
)
def test_a_checkpoint_refuses_other_data(fitted, options, message, capsys):
    shutil.copy(fitted[0] / "checkpoints/last.ckpt", "last.ckpt")
    for subcommand in ("fit", "test"):
        with pytest.raises(SystemExit):
            cli(f"{subcommand} --ckpt_path last.ckpt --data.workers 1 {options}", Darcy, "darcy")
        assert message in capsys.readouterr().err


def test_a_checkpoint_trains_on_in_a_new_folder(fitted):
    cli(f"fit --ckpt_path {fitted[0]}/checkpoints/last.ckpt --run_dir run --trainer.max_steps 420", Darcy, "darcy")
    assert (
        read_json("run/metrics.json")["validation"]["mean"]
        <= 1.001 * read_json(fitted[0] / "metrics.json")["validation"]["mean"]
    )
    assert load("run/surrogate.pt").latent_dim == 8


def test_a_diverging_trial_exits_non_zero_and_writes_no_surrogate():
    done = command(f"{FIT} run --model.lr 1e4", check=False)
    assert done.returncode == 1
    assert "diverged" in done.stderr
    assert not Path("run/surrogate.pt").exists()
    assert not Path("run/metrics.json").exists()


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 60}])
@pytest.mark.parametrize("stop", [5, 24, 26])
@pytest.mark.parametrize("long_epochs", [False, True])
def test_resuming_is_exact_between_epochs_and_within_long_ones(limit, stop, long_epochs, monkeypatch):
    monkeypatch.setattr(checkpoints, "LONG_EPOCH_SECONDS", -1e-9 if long_epochs else 1e9)

    def signal_at_stop(trainer, *_):
        if trainer.global_step == stop:
            signal.raise_signal(signal.SIGTERM)

    def weights(folder, callbacks=()):
        torch.manual_seed(0)
        model, path = DLROM(3), Path(folder, "last.ckpt")
        run = Run(
            folder,
            {**limit, "callbacks": list(callbacks), "val_check_interval": 6, "enable_progress_bar": False},
            "disabled",
        )
        _, steps = train(model, bump_data(batch_size=4), run, path)
        return steps, model.state_dict()

    with pytest.raises(Interrupted):
        weights("stopped", [LambdaCallback(on_train_batch_end=signal_at_stop)])
    torch.testing.assert_close(weights("stopped"), weights("whole"), rtol=0, atol=0)


def test_an_unfinished_run_resumes_under_a_release_with_more_options(tmp_path):
    with pytest.raises(KeyboardInterrupt), claimed(tmp_path / "run", "fit", {"old": 1}):
        raise KeyboardInterrupt
    for options in ({"old": 2, "new": 1}, {"new": 1}):
        with pytest.raises(InputError, match="other options"), claimed(tmp_path / "run", "fit", options):
            pass
    with claimed(tmp_path / "run", "fit", {"old": 1, "new": 1}):
        pass
    assert read_json("run/run.json")["finished"]
