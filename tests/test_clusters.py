"""A SLURM job's life, with a stand-in for `scontrol`: its time limit, its locks and its W&B run."""

import errno
import fcntl
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import wandb
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback

from lightning_dlrom import DLROM, Run
from lightning_dlrom.data import generation
from lightning_dlrom.errors import InputError, Interrupted
from lightning_dlrom.executors import LocalWorkers
from lightning_dlrom.models.compressed import PODNN
from lightning_dlrom.storage import Protection, locks
from lightning_dlrom.storage.inputs import entries_of
from lightning_dlrom.workflows.fit import fit
from lightning_dlrom.workflows.folder import claimed
from lightning_dlrom.workflows.prepare import generate
from tests.helpers import QUIET, InProcess, bump_data, command, darcy_data, read_json, wandb_records
from tests.test_faults import SLURM


@pytest.fixture
def scontrol(monkeypatch):
    """Puts the test in job 7. Gives a function that lists the calls of `scontrol`, which does nothing else."""
    program = Path("bin/scontrol").resolve()
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "$@" >> {program}.calls\nexit ${{SCONTROL_STATUS:-0}}\n')
    program.chmod(0o755)
    calls = program.with_suffix(".calls")
    calls.touch()
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    for name, value in {**SLURM, "PATH": str(program.parent)}.items():
        monkeypatch.setenv(name, value)
    return lambda: calls.read_text().splitlines()


@pytest.fixture
def own_wandb(monkeypatch):
    """W&B in this process, whose service and variables later tests must not inherit."""
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SILENT", "true")
    yield
    wandb.teardown()


def at_step(step, *signals):
    def send(trainer, *_):
        for number in signals if trainer.global_step == step else ():
            signal.raise_signal(number)

    return LambdaCallback(on_train_batch_end=send)


def fit_in(folder, *callbacks, mode="disabled"):
    trainer = {"max_steps": 40, "log_every_n_steps": 1, "callbacks": list(callbacks), "enable_progress_bar": False}
    fit(DLROM(3, PODNN()), bump_data(batch_size=16), Run(folder, trainer, mode, options={"seed": 0}))


def test_a_fit_on_one_device_is_requeued_and_goes_on_in_the_same_wandb_run(scontrol, own_wandb):
    with pytest.raises(Interrupted):
        # SLURM answers a request to requeue with SIGTERM.
        fit_in("run", at_step(10, signal.SIGUSR1, signal.SIGTERM), mode="offline")
    assert scontrol() == ["requeue 7"]
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    Path("first").mkdir()
    Path("run/wandb").rename("first/wandb")
    fit_in("run", mode="offline")

    parts = [wandb_records(folder) for folder in ("first", "run")]
    first, second = (next(each["run"] for each in part if each["type"] == "run") for part in parts)
    assert first["run_id"] == second["run_id"] == read_json("run/run.json")["id"]
    assert (first.get("resume"), bool(second.get("resume"))) == (None, True)
    rows = [each["history"]["item"] for part in parts for each in part if each["type"] == "history"]
    assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == list(range(40))


def test_an_overwritten_run_is_a_new_one():
    with suppress(KeyboardInterrupt), claimed(Path("run"), "fit", {"n": 1}) as first:
        raise KeyboardInterrupt
    with claimed(Path("run"), "fit", {"n": 2}, Protection(overwrite=True)) as second:
        assert (second.id != first.id, second.is_resumed) == (True, False)


class Warned(InProcess):
    def start(self):
        signal.raise_signal(signal.SIGUSR1)
        return super().start()


def test_the_task_of_an_array_is_requeued_during_its_solves(scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "5")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    generate(darcy_data(n_snapshots=20, cache_dir="cache", workers=Warned()), Run())
    assert scontrol() == ["requeue 5_2"]


def test_a_worker_survives_the_warning(scontrol):
    with LocalWorkers(1).start() as pool:
        assert pool.submit(signal.raise_signal, signal.SIGUSR1).result() is None


@pytest.mark.parametrize(
    ("command", "folder", "rank", "message"),
    [("fit", None, 0, "needs --run_dir"), ("uq", "run", 0, "cannot resume"), ("fit", "run", 1, "")],
)
def test_only_the_first_rank_requeues_and_only_what_would_resume(
    command, folder, rank, message, scontrol, told, monkeypatch
):
    monkeypatch.setenv("NODE_RANK", str(rank))
    with Run(folder, options={"seed": 0}).open(command):
        signal.raise_signal(signal.SIGUSR1)
    assert scontrol() == []
    assert message in told.text


def test_a_job_that_slurm_will_not_requeue_goes_on(scontrol, told, monkeypatch):
    monkeypatch.setenv("SCONTROL_STATUS", "1")
    with Run("run").open("generate"):
        signal.raise_signal(signal.SIGUSR1)
    assert "submit it again" in told.text
    assert read_json("run/run.json")["finished"]


def test_a_plain_trainer_is_requeued_by_lightning_and_resumes(scontrol):
    def trained(*callbacks):
        model, steps = DLROM(3, PODNN()), []
        count = LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
        trainer = Trainer(max_steps=12, accelerator="cpu", callbacks=[*callbacks, count], **QUIET)
        trainer.fit(model, bump_data(batch_size=16))
        return steps

    trained(at_step(8, signal.SIGUSR1))
    assert scontrol() == ["requeue 7"]
    assert trained() == [8, 9, 10, 11]


KILLED_ELSEWHERE = """
import errno, fcntl, os, pathlib, socket, sys
from lightning_dlrom.storage import locks

def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, socket.gethostname, locks.LEASE_SECONDS = no_flock, lambda: "another-node", float(sys.argv[1])
with locks.lock(pathlib.Path("run/.lightning_dlrom.lock"), wait=False):
    os._exit(0)
"""


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_without_flock_a_job_that_was_killed_on_another_node_gives_way(no_flock, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    Path("run").mkdir()
    Path("job.py").write_text(KILLED_ELSEWHERE)
    command(f"job.py {locks.LEASE_SECONDS}")
    assert "another-node" in Path("run/.lightning_dlrom.lock.lease").read_text()
    with claimed(Path("run"), "fit", {"seed": 0}):
        pass
    assert entries_of(".") == ["./job.py"]  # It is still known as a run folder.


def test_without_flock_a_set_is_locked_by_a_lease(no_flock, monkeypatch):
    leases, keep = [], generation._keep
    monkeypatch.setattr(generation, "_keep", lambda *args: (leases.extend(Path("cache").glob("*.lease")), keep(*args)))
    darcy_data(n_snapshots=20, cache_dir="cache").generate()
    assert leases


def test_without_flock_a_live_run_keeps_others_out(no_flock, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE", 0.0)
    with claimed(Path("run"), "fit", {"seed": 0}):
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        with pytest.raises(InputError, match="Another process"), claimed(Path("run"), "fit", {"seed": 0}):
            pass


def test_without_flock_a_refused_run_leaves_no_folder(no_flock):
    with pytest.raises(InputError), claimed(Path("run"), "fit", {"seed": 0}):
        raise InputError("a bad option")
    assert not Path("run").exists()
