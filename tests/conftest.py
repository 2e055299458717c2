import logging
import os

# Small networks run fastest on one thread, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
# ONNX Runtime, which checks our exports, would otherwise report to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import settings

from lightning_dlrom.problems.lazy import has_firedrake
from tests.helpers import command, darcy_data

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-firedrake", action="store_true", help="fail, not skip, where Firedrake is needed")


def pytest_runtest_setup(item):
    if item.get_closest_marker("firedrake") and not has_firedrake():
        (pytest.fail if item.config.getoption("--require-firedrake") else pytest.skip)("needs Firedrake")


@pytest.fixture(autouse=True, scope="session")
def isolated(tmp_path_factory):
    """Keeps caches and W&B's files out of the home folder, and any of the user's W&B settings out of the tests."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            patch.setenv(name, str(home / name.lower()))
        patch.setenv("NETRC", str(home / "netrc"))
        yield


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def untaught():
    """A small set would otherwise get thousands of labels. The tests of teachers name one, or undo this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_dlrom.data.lessons.OUTNUMBER", 10**6)
        yield


@pytest.fixture(scope="session")
def darcy(isolated):
    """A small Darcy set, loaded."""
    data = darcy_data()
    data.load()
    return data


@pytest.fixture(scope="session")
def fitted(tmp_path_factory, isolated):
    """The folder of a real `python -m recipes.darcy fit` on that set, and what it printed."""
    folder = tmp_path_factory.mktemp("fitted")
    done = command(
        "-m recipes.darcy fit --run_dir run --problem.cells 8 --data.n_snapshots 400 --data.backend embedded "
        "--data.teacher none --model.latent_dim 8 --trainer.max_steps 400",
        cwd=folder,
    )
    return folder / "run", done.stdout + done.stderr


@pytest.fixture
def told(caplog, monkeypatch):
    """What the library logs, even after the command line has taken over its logger."""
    monkeypatch.setattr(logging.getLogger("lightning_dlrom"), "handlers", [caplog.handler])
    return caplog


@pytest.fixture
def brief(monkeypatch):
    """A default fit plans for four seconds of training, and its trials for their share of that."""
    monkeypatch.setattr("lightning_dlrom.models.plan.SECONDS", 4.0)


@pytest.fixture
def one_fold(monkeypatch):
    """The kernel is tuned once. On a small set its further folds take longer than a test's training."""
    monkeypatch.setattr("lightning_dlrom.models.kernel_fit.FOLDS", 1)
