"""Run folders and checkpoints as each release wrote them."""

import shutil

import numpy as np
import pytest

from lightning_dlrom import load
from tests.helpers import ROOT, cli, read_json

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
