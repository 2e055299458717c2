"""Run folders and checkpoints as each release wrote them."""

import shutil

import numpy as np
import pytest
from pytorch_lightning import Trainer

from lightning_dlrom import DLROM, ArrayDataModule, load
from tests.helpers import QUIET, ROOT, cli, read_json

FIXTURES = ROOT / "tests/fixtures"


def test_an_unfinished_run_with_a_version_2_checkpoint_ends_as_it_would_have():
    # It stopped at step 4. Its 100 rows come in equal pairs, which a new run would split otherwise.
    # The expected values are those of the same release's run that did not stop.
    shutil.copytree(FIXTURES / "v2/unfinished", ".", dirs_exist_ok=True)
    sizes = ("width 4", "depth 1", "output_rank 6", "local.width 4")
    cli(
        "fit --run_dir run --data.inputs set.npz:mu --data.outputs set.npz:u --model.latent_dim 3 --model.steps 12 "
        + " ".join(f"--model.architecture.{size}" for size in sizes)
    )
    metrics, expected = read_json("run/metrics.json"), np.load("expected.npy")
    assert (metrics["steps"], metrics["n_train"]) == (12, 80)
    found = load("run/surrogate.pt")(np.load("set.npz")["mu"][:10:2], check=False)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["v3/corrected.pt", "v3/last.ckpt", "v4/operator.pt", "v4/last.ckpt"])
def test_surrogates_and_checkpoints_keep_their_answers(name):
    # v3 has two fields and a kernel correction, and v4 an operator whose n was "auto".
    # The last input lies outside the training range.
    path = FIXTURES / name
    stored = np.load(path.with_name("expected.npz"))
    rom = load(path) if name.endswith(".pt") else DLROM.load_from_checkpoint(path).surrogate()
    found = rom.predict(stored["inputs"])
    assert found.value == pytest.approx(stored["value"], rel=1e-3, abs=1e-3)
    assert found.bound == pytest.approx(stored["bound"], rel=1e-3)
    assert np.array_equal(found.flagged, stored["flagged"])


def test_training_goes_on_from_a_version_3_checkpoint():
    path, stored = FIXTURES / "v3/last.ckpt", np.load(FIXTURES / "v3/expected.npz")
    model = DLROM.load_from_checkpoint(path)
    Trainer(max_steps=12, **QUIET).fit(model, ArrayDataModule(stored["mu"], stored["u"]), ckpt_path=path)
    moments = next(iter(model.trainer.optimizers[0].state.values()))
    assert (model.steps_taken, moments["step"], model.choices["kernel"].value) == (12, 12, True)


def test_training_goes_on_from_a_version_4_checkpoint():
    path, stored = FIXTURES / "v4/last.ckpt", np.load(FIXTURES / "v4/expected.npz")
    model = DLROM.load_from_checkpoint(path)
    Trainer(max_steps=125, **QUIET).fit(model, ArrayDataModule(stored["mu"], stored["u"]), ckpt_path=path)
    assert (model.steps_taken, model.trainer.optimizers[0].param_groups[0]["step"]) == (125, 125)
    found, expected = model.surrogate()(stored["inputs"][:-1], check=False), stored["value"][:-1]
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["mesh", "stepper", "pointwise"])
def test_stored_surrogates_of_the_shared_networks_keep_their_answers(name):
    stored = np.load(FIXTURES / "v4/expected.npz")
    found = load(FIXTURES / f"v4/{name}.pt")(stored[f"{name}_inputs"], check=False)
    assert found == pytest.approx(stored[f"{name}_value"], rel=1e-3, abs=1e-3)
