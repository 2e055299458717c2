"""The autoencoder against POD, and the advice in the norm and basis that the model uses."""

import numpy as np
import pytest
import torch

from lightning_dlrom import DLROM, ArrayDataModule, Loss
from lightning_dlrom.assessment.errors import measure, measure_fields
from lightning_dlrom.models.compressed import PODNN, Compressed
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.spaces import Space
from tests.helpers import trained

X = np.linspace(0, 1, 30)


def two_fields(count=300):
    """A pressure near 1e5 of rank 2, beside a velocity near 1e-3 that needs many modes."""
    mu = np.random.default_rng(0).normal(size=(count, 16))
    velocity = 1e-3 * (mu * 0.6 ** np.arange(16)) @ np.sin(np.pi * np.arange(1, 17)[:, None] * X)
    pressure = 1e5 + 1e4 * (mu[:, -1:] * X + mu[:, -2:-1] * X**2)
    spaces = [Space.vectors(16), Space.product({"pressure": Space.grid(30), "velocity": Space.grid(30)})]
    return ArrayDataModule(mu, np.hstack([pressure, velocity]), spaces=spaces)


def test_the_headline_is_the_worst_field_s():
    snapshots = two_fields().load()
    off = {"rom": lambda mu, u: u * np.repeat([1.001, 1.5], 30)}
    assert measure(snapshots, "test", off)["rom"]["relative"] == pytest.approx(0.5)
    assert measure_fields(snapshots, "test", off)["rom"]["pressure"]["relative"] == pytest.approx(0.001)


@pytest.mark.parametrize("kind", ["normalized", "centered"])
def test_the_advice_s_errors_are_those_of_a_dense_pod_of_the_scaled_fields(kind):
    data = two_fields()
    train, val = (next(data.load().outputs.blocks(split)) for split in ("train", "val"))
    mean = train.mean(axis=0)
    units = np.repeat([np.linalg.norm(part) for part in np.split(train - mean, 2, axis=1)], 30)
    modes, expected = np.linalg.svd((train - mean) / units)[2], []
    for n in range(1, 13):
        lost = (val - mean) - ((val - mean) / units) @ modes[:n].T @ modes[:n] * units
        fields = zip(np.split(lost, 2, axis=1), np.split(val - mean * (kind == "centered"), 2, axis=1), strict=True)
        expected.append(max(np.linalg.norm(e, axis=1).mean() / np.linalg.norm(u, axis=1).mean() for e, u in fields))
    assert data.advise(0.01, kind).held_out_errors[:12] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("tolerance", [0.2, 0.03])
def test_a_guaranteed_n_meets_the_tolerance_in_every_field(tolerance):
    data = two_fields()
    advice = data.advise(tolerance)
    model = trained(DLROM(advice.latent_dim), data, 60)
    by_field = measure_fields(data.load(), "val", model.approximations())["autoencoder"]
    assert advice.guaranteed
    assert 0.3 * tolerance < max(errors["normalized"] for errors in by_field.values()) <= tolerance


@pytest.mark.parametrize(
    "architecture",
    [Compressed(), PODNN(), Compressed(local=LocalMap(4, 2, 8, 2, (1, 2)))],
    ids=["dense", "pod-nn", "local"],
)
@pytest.mark.parametrize("n", [2, 8])
def test_the_saved_autoencoder_is_no_worse_than_pod_on_validation(darcy, architecture, n):
    model = trained(DLROM(n, architecture, lr=0.03), darcy, 40)
    found = measure(darcy.load(), "val", model.approximations())
    assert all(found["autoencoder"][key] <= 1.003 * found["pod"][key] for key in ("normalized", "relative"))


def test_pod_replaces_an_autoencoder_that_training_has_spoilt(darcy):
    errors = []
    for fall_back in (False, True):
        torch.manual_seed(0)
        # With no term of its own, the autoencoder drifts.
        model = trained(DLROM(6, Compressed(fall_back=fall_back), Loss(autoencoder=0, latent=0)), darcy, 100)
        found = measure(darcy.load(), "val", model.approximations())
        errors.append(found["autoencoder"]["normalized"] / found["pod"]["normalized"])
    mu = torch.from_numpy(darcy.load().inputs.rows[:5])
    assert errors[0] > 1.2 > 1.003 > errors[1]
    assert (model.choices["saved_autoencoder"].value, model.latent(mu).shape) == ("POD", (5, 6))
    assert model.surrogate()(mu, check=False).numpy() == pytest.approx(model.decode(model.latent(mu)).detach().numpy())
