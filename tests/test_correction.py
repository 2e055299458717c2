"""The kernel that ends a fit."""

from unittest.mock import ANY

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from scipy.spatial.distance import cdist

from lightning_dlrom import DLROM, ArrayDataModule, load
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.choices import Choice
from lightning_dlrom.fields import Matern
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.kernel_tuning import by_gradients
from lightning_dlrom.models.regression import LINEAR, Kernel
from lightning_dlrom.nn.kernels import Warp
from tests.helpers import QUIET, trained


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@given(st.integers(0, 100), st.integers(2, 30), st.integers(1, 4))
def test_regression_and_its_left_out_error_match_dense_references(seed, count, size):
    torch.manual_seed(seed)
    x, y, new, kernel = normal(count, size), normal(count, 2), normal(300, size), Kernel(normal(size, size), 1e-3)

    def reference(x, y, new):
        def k(a, b):
            return (1 + cdist(a @ kernel.metric, b @ kernel.metric) ** 2) ** -0.5 + LINEAR * (a @ b.T).numpy()

        return k(new, x) @ np.linalg.solve(k(x, x) + kernel.ridge * np.eye(len(x)), y.numpy())

    assert kernel.fit(x, y)(new).numpy() == pytest.approx(reference(x, y, new), abs=1e-7)
    others = ~torch.eye(count, dtype=torch.bool)
    errors = [np.linalg.norm(reference(x[rest], y[rest], x[~rest]) - y[~rest].numpy()) for rest in others]
    assert kernel.left_out_residuals(x, y).norm(dim=1).numpy() == pytest.approx(errors, rel=1e-6)


@pytest.mark.parametrize(("profile", "nu"), [("Matérn 3/2", 1.5), ("Matérn 5/2", 2.5), ("squared exponential", None)])
def test_a_warped_kernel_is_the_gaussian_process_of_its_formula(profile, nu):
    x, y, new, bends, shifts = normal(20, 3), normal(20, 2), normal(9, 3), normal(3).exp(), normal(3)
    kernel = Kernel(torch.eye(3).double() / 2, 1e-4, profile, Warp(bends, shifts), 0.3, 0.7)

    def k(a, b):
        r = cdist(*(torch.asinh(bends * (rows - shifts)) / bends / 2 for rows in (a, b)))
        radial = np.exp(-(r**2) / 2) if nu is None else Matern(smoothness=nu).correlation(r)
        return radial + 0.3 * (a @ b.T).numpy() + 0.7

    expected = k(new, x) @ np.linalg.solve(k(x, x) + 1e-4 * np.eye(20), y.numpy())
    assert kernel.fit(x, y)(new).numpy() == pytest.approx(expected, abs=1e-7)


def test_the_metric_finds_the_direction_that_bends_and_not_the_one_that_is_steep():
    x, (bent, steep) = normal(400, 10) / 3, torch.linalg.qr(normal(10, 2)).Q.T
    metric = by_gradients(x, torch.stack([(3 * x @ bent).cos(), 5 * x @ steep], dim=1)).metric
    assert abs(torch.linalg.svd(metric).U[:, 0] @ bent) > 0.98


def test_the_bilinear_term_helps_where_the_solution_solves_a_linear_system():
    x, parts = normal(400, 12) / 12**0.5, 0.15 * normal(12, 3, 3)
    y = torch.linalg.solve(torch.eye(3) + torch.einsum("np,pij->nij", x, parts), torch.ones(400, 3).double())
    y -= y.mean(dim=0)
    kernel = by_gradients(x[:150], y[:150])
    plain = kernel.fit(x[:150], y[:150])
    errors = [(fit(x[150:]) - y[150:]).norm() for fit in (plain, kernel.fit_bilinear(plain, x[:150], y[:150], y[:150]))]
    assert errors[1] < 0.6 * errors[0]


def test_a_fit_gains_from_it_and_every_route_gives_that_result(darcy):
    plain, model = (trained(DLROM(40, Compressed(kernel=kernel)), darcy, 50) for kernel in (False, True))
    without, error = (measure(darcy.load(), "val", m.approximations())["rom"]["relative"] for m in (plain, model))
    assert error < 0.2 * without

    model.trainer.save_checkpoint("last.ckpt")
    model.surrogate().save("rom.pt")
    mu = torch.from_numpy(darcy.load().inputs.rows[:200])
    for other in (DLROM.load_from_checkpoint("last.ckpt"), load("rom.pt"), load("rom.pt").float()):
        torch.testing.assert_close(other(mu).float(), model(mu), rtol=1e-4, atol=1e-6)
    logged = Trainer(**QUIET).validate(DLROM(), darcy, "last.ckpt", verbose=False)[0]
    assert logged["val/rom/relative"] == pytest.approx(error, rel=0.01)

    # Adding c to μ divides u by e^c.
    u = load("rom.pt")(mu.requires_grad_(), check=False).sum()
    assert torch.autograd.grad(u, mu)[0].sum() == pytest.approx(-u.item(), rel=1e-3)


def test_further_training_drops_it_and_fits_it_again(darcy):
    first, during = trained(DLROM(40), darcy, 20), []
    first.trainer.save_checkpoint("last.ckpt")
    model, note = DLROM(40), LambdaCallback(on_train_batch_end=lambda _, m, *rest: during.append(m.finish))
    Trainer(max_steps=60, callbacks=[note], **QUIET).fit(model, darcy, ckpt_path="last.ckpt")
    assert during == [None] * 40
    assert first.finish is not None
    assert model.finish is not None


def test_there_is_none_where_the_autoencoder_is_the_limit(darcy):
    assert trained(DLROM(2), darcy, 300).choices["kernel"] == Choice(False, "the autoencoder limits the error", ANY)


@given(st.integers(0, 100), st.integers(3, 25), st.sampled_from(["repeated", "constant inputs", "constant", "noise"]))
def test_odd_sets_end_no_worse_on_validation(seed, count, kind):
    rng = np.random.default_rng(seed)
    mu = rng.integers(2, size=(count, 2)).astype(float) if kind == "repeated" else rng.normal(size=(count, 2))
    u = {"constant": np.ones((count, 3)), "noise": rng.normal(size=(count, 3))}.get(kind, np.sin(mu @ np.eye(2, 3)) + 2)
    data = ArrayDataModule(
        mu * (kind != "constant inputs"), u, inputs_axis=0, outputs_axis=0, groups="none", keep_outliers=True
    )
    errors = []
    for kernel in (False, True):
        torch.manual_seed(0)
        model = trained(DLROM(1, Compressed(kernel=kernel)), data, 1)
        errors.append(measure(data.load(), "val", model.approximations())["rom"]["relative"])
    assert errors[1] <= errors[0] * 1.05 + 1e-6
