"""How "auto" chooses n, and how the validation split then joins the model."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning import Trainer

from lightning_dlrom import DLROM, ArrayDataModule, EigenvalueTails, Loss, Run
from lightning_dlrom.assessment.errors import measure, on_arrays
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.spaces import Space
from lightning_dlrom.spectra import pod_of_few
from lightning_dlrom.workflows.fit import fit
from tests.fields_on_domains import SETS, on, random_fields
from tests.helpers import QUIET, bump_data, bumps, read_json, trained


def modes(rank, size=50):
    """Orthonormal in the mean square."""
    return 2**0.5 * np.cos(np.pi * np.outer(np.arange(1, rank + 1), (np.arange(size) + 0.5) / size))


def error(model, data, split):
    return measure(data.load(), split, model.approximations())["rom"]["centered"]


@settings(max_examples=4)
@given(st.integers(0, 100), st.integers(1, 9))
def test_auto_is_the_rank_of_solutions_that_have_one(seed, rank):
    mu = np.random.default_rng(seed).normal(size=(60, 12))
    data = ArrayDataModule(mu, (mu[:, :rank] * 0.5 ** np.arange(rank)) @ modes(rank))
    model = trained(DLROM(), data, 1)
    assert model.latent_dim == model.choices["latent_dim"].value == rank
    assert error(model, data, "test") < 1e-3


def test_auto_leaves_out_modes_that_no_map_can_predict():
    rng = np.random.default_rng(0)
    mu = rng.normal(size=(300, 8))
    data = ArrayDataModule(mu, mu[:, :3] @ modes(3) + 0.01 * rng.normal(size=(300, 50)))
    assert trained(DLROM(), data, 1).latent_dim == 3


@pytest.mark.parametrize(("tolerance", "n"), [(0.1, 4), (0.01, 7), (0.0015, 10)])
def test_a_tolerance_gives_the_smallest_n_that_meets_it(tolerance, n):
    # The tail at n is 2⁻ⁿ of the whole.
    u = (np.random.default_rng(0).normal(size=(1000, 30)) * 0.5 ** np.arange(30)) @ modes(30)
    data = on(Space.grid(50), Space.grid(50), u, u)
    model = trained(DLROM(latent_tolerance=tolerance), data, 1)
    assert model.latent_dim == n
    assert measure(data.load(), "test", model.approximations())["autoencoder"]["centered"] < tolerance


@pytest.mark.parametrize(("n", "tolerance"), [(4, 0.01), ("auto", 0.0), ("auto", 5.0)])
def test_a_tolerance_that_cannot_apply_is_refused(n, tolerance):
    with pytest.raises(InputError, match="tolerance"):
        DLROM(n, latent_tolerance=tolerance).build(bump_data())


@pytest.mark.parametrize("tolerance", [None, 0.2])
def test_a_fit_writes_the_advice_and_shows_it_if_n_follows_it(tolerance):
    rom = fit(DLROM(latent_tolerance=tolerance), bump_data(), Run("run", {"max_steps": 1}, "disabled"))
    advice = read_json("run/advice.json")
    assert advice["tolerance"] == (tolerance or 0.01)
    assert (advice["latent_dim"] == rom.latent_dim) == (tolerance is not None)
    assert ("for a centered error of" in Path("run/report.html").read_text()) == (tolerance is not None)


@pytest.mark.parametrize("warp", [np.positive, np.exp])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_field_of_rank_4_is_advised_n_4(warp, dtype):
    mu = warp(np.random.default_rng(0).uniform(-1, 1, (300, 4)) @ modes(4, 100))
    advice = ArrayDataModule(mu.astype(dtype), np.sin(3 * mu).cumsum(axis=1)).advise(0.01)
    assert (advice.latent_dim, advice.bound) == (4, "parameter count")
    assert advice.candidates["output tail"] > 8


@pytest.mark.parametrize(("count", "width"), [(300, 1.5), (300, 6), (12, 1.5)])
def test_no_parameters_are_found_in_a_field_whose_modes_only_fade(count, width):
    mu = random_fields(count, 100, width=width)
    assert ArrayDataModule(mu, np.tanh(mu)).load().parameter_count is None


MODELS = {
    "kernel": lambda: DLROM(),
    "dense": lambda: DLROM(architecture=Compressed(kernel=False)),
    "operator": lambda: DLROM(architecture=Compressed(family=Operator(16, 2))),
}


@pytest.mark.parametrize("name", MODELS)
def test_all_that_the_decoder_learns_passes_through_n_numbers(name):
    data = SETS["ring"](60)
    model = trained(MODELS[name](), data, 60)
    mu, u = map(torch.from_numpy, next(data.load().blocks("test")))
    assert model.latent(mu).shape == model.encode(u).shape == (len(mu), model.surrogate().latent_dim)
    assert torch.equal(model.decode(model.latent(mu)), model(mu))
    torch.testing.assert_close(model.encode(model(mu)), model.latent(mu), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.surrogate()(mu, check=False).float(), model(mu).float())


@pytest.mark.parametrize("name", MODELS)
def test_the_model_learns_from_the_validation_split_and_its_validation_figures_do_not(name):
    data, tails = SETS["ring"](60), EigenvalueTails()
    model = MODELS[name]()
    fit(model, data, Run("run", {"max_steps": 100, "callbacks": [tails], "enable_progress_bar": False}, "disabled"))
    before = error(model.validated(), data, "val")
    assert error(model, data, "val") < 0.98 * before

    logged = Trainer(**QUIET).validate(DLROM(), data, "run/checkpoints/last.ckpt", verbose=False)[0]
    reported = [read_json("run/metrics.json")["validation"], tails.summary.errors["rom"]]
    assert [logged["val/rom/centered"], *(each["centered"] for each in reported)] == pytest.approx([before] * 3, 1e-3)


def test_validation_figures_are_like_test_figures_where_the_kernel_interpolates():
    mu = np.random.default_rng(0).uniform(size=(200, 3))
    u = np.sin(6 * mu * mu[:, ::-1]) @ modes(3)  # Not so smooth that all errors are round-off.
    fit(model := DLROM(), data := ArrayDataModule(mu, u), Run("run", {"max_steps": 1}, "disabled"))
    metrics = read_json("run/metrics.json")
    assert error(model, data, "val") < 0.2 * metrics["validation"]["centered"]
    assert 0.2 < metrics["validation"]["centered"] / metrics["errors"]["rom"]["centered"] < 5


def test_the_basis_does_not_cap_a_local_map_beyond_the_snapshots_span():
    mu, new = (random_fields(count, 256, width=1, seed=seed) for seed, count in enumerate((24, 10)))
    u, expected = np.tanh(mu), np.tanh(new)
    model = trained(DLROM(architecture=Compressed(family=Operator(16, 2))), ArrayDataModule(mu, u), 150)
    within_span = np.linalg.lstsq(u.T, expected.T)[0].T @ u
    assert model.latent_dim > len(u)
    assert np.linalg.norm(on_arrays(model)(new) - expected) < 0.2 * np.linalg.norm(within_span - expected)


class Clamped(DLROM):
    def forward(self, mu):
        return super().forward(mu).clamp_min(0.3)


class Pinned(DLROM):
    def extra_loss(self, batch):
        return 30 * self(batch.mu)[:, 0].square().mean()


def test_auto_keeps_what_a_subclass_adds():
    mu, u = bumps(30, seed=7)
    clamped, pinned = (trained(kind(), bump_data(), 150).surrogate()(mu, check=False) for kind in (Clamped, Pinned))
    assert clamped == pytest.approx(u.clip(0.3), abs=0.1)
    assert np.abs(pinned[:, 0]).mean() < 0.3 * np.abs(u[:, 0]).mean()


@pytest.mark.parametrize("loss", [Loss(two_stage=0.5), Loss(rom=0, latent=0)], ids=["two stages", "autoencoder"])
def test_auto_serves_the_other_losses(loss):
    model = trained(DLROM(loss=loss), data := bump_data(), 40)
    assert model.choices["latent_dim"].value == model.latent_dim
    assert measure(data.load(), "test", model.approximations())["autoencoder"]["centered"] < 0.01


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
@pytest.mark.parametrize("name", ["kernel", "operator"])
def test_auto_in_other_precisions(name, precision):
    data = SETS["ring"](60)
    found, usual = (error(trained(MODELS[name](), data, 60, precision=p), data, "test") for p in (precision, "32-true"))
    assert found < 1.5 * usual


def test_further_training_chooses_n_anew():
    data = SETS["ring"](60)
    model = trained(MODELS["operator"](), data, 2)
    first = model.latent_dim, error(model, data, "test")
    trained(model, data, 150)
    assert model.choices["latent_dim"].value == model.latent_dim >= first[0]
    assert error(model, data, "test") < 0.5 * first[1]


def test_an_own_optimiser_goes_on_from_a_finished_checkpoint():
    class Mine(DLROM):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    data, architecture = SETS["ring"](60), Compressed(family=Operator(16, 2), kernel=False)
    trained(Mine(architecture=architecture), data, 5).trainer.save_checkpoint("last.ckpt")
    Trainer(max_steps=8, **QUIET).fit(model := Mine(architecture=architecture), data, ckpt_path="last.ckpt")
    assert {int(moments["step"]) for moments in model.trainer.optimizers[0].state.values()} == {8}


def test_the_method_of_snapshots_agrees_with_a_dense_svd():
    rng = np.random.default_rng(0)
    rows, masses = rng.standard_normal((30, 50)) * 0.8 ** np.arange(50), rng.uniform(0.5, 2, 50)
    spectrum = pod_of_few(rows, sp.diags_array(masses, format="csr"), rank=12)
    _, values, vectors = np.linalg.svd(rows * masses**0.5 / 30**0.5)
    assert np.allclose(spectrum.values, values[:12] ** 2) and np.isclose(spectrum.total, (values**2).sum())
    assert np.allclose(abs(vectors[:12] @ (masses[:, None] ** 0.5 * spectrum.modes)), np.eye(12), atol=1e-8)


def test_parameters_near_zero_are_not_left_to_a_logarithm_that_a_warp_beats():
    # The solution follows log(0.1 + μ), so log μ suits a plain kernel, but throws samples near 0 far out.
    mu = np.random.default_rng(0).uniform(size=(260, 2))
    u = np.sin(np.log(0.1 + mu) @ np.linspace([0.2, 1.0], [1.0, 0.2], 12).T)
    errors = []
    for logarithm in (None, True):
        model = trained(DLROM(architecture=Compressed(logarithm=logarithm)), ArrayDataModule(mu[:60], u[:60]), 1)
        errors.append(np.abs(model.surrogate()(mu[60:], check=False) - u[60:]).mean())
    assert errors[0] < 0.7 * errors[1]


def test_a_network_that_was_not_trained_never_answers(monkeypatch):
    """On a few validation solves it can be lucky, which a cap of zero stands for."""
    monkeypatch.setattr("lightning_dlrom.models.narrowing.CAPPED", 0.0)
    mu = np.random.default_rng(0).normal(size=(60, 2))
    model = DLROM()
    Trainer(**QUIET, accelerator="cpu").fit(model, ArrayDataModule(mu, mu @ modes(2)))
    assert not model.plan.trains
    assert model.choices["answered_by"].value == "kernel"
