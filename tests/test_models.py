import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from torch import nn

from lightning_dlrom import DLROM, ArrayDataModule, Loss, load
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.metrics import FieldErrors
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.sparse import MeshInformed
from lightning_dlrom.spaces.neighbours import within
from lightning_dlrom.training.limits import NO_TRIALS
from lightning_dlrom.training.soap import SOAP
from tests.helpers import QUIET, bump_data, bumps, darcy_data, trained


def errors(model, data, split="test"):
    return measure(data.load(), split, model.approximations())


def dense_networks(inputs, outputs, n):
    def mlp(a, b):
        return nn.Sequential(nn.Linear(a, 24), nn.Tanh(), nn.Linear(24, b))

    return {"encoder": mlp(outputs, n), "decoder": mlp(n, outputs), "reduced_map": mlp(inputs, n)}


@pytest.mark.parametrize("relative", [(True, False), (False, True)])
@pytest.mark.parametrize("offset", [0.0, 3.0])
def test_the_compressed_loss_equals_the_full_space_loss(darcy, relative, offset):
    sides = darcy.load().inputs, darcy.load().outputs
    data = ArrayDataModule(sides[0].rows, sides[1].rows + offset, spaces=[side.space for side in sides])
    loss = Loss(0.3, 0.7, 0.2, *relative, floor=1e-9, scaled=False)
    small = DLROM(4, Compressed(output_rank=7), loss)
    small.build(data, "64-true", NO_TRIALS)
    for parameter in small.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    codec, networks = small.codec, small.networks
    full = DLROM(
        loss=loss,
        encoder=nn.Sequential(codec.from_solution, networks.encoder),
        decoder=nn.Sequential(networks.decoder, codec.to_solution),
        reduced_map=nn.Sequential(codec.from_input, networks.reduced_map),
    )
    full.build(data, "64-true")

    mu, u = map(torch.from_numpy, next(data.load().blocks("train")))
    mass = torch.from_numpy(sides[1].space.gram.toarray())
    terms = []
    for approximation, is_relative in zip((small(mu), small.reconstruct(u)), relative, strict=True):
        squared = ((u - approximation) @ mass * (u - approximation)).sum(dim=1)
        terms.append((squared / (u @ mass * u).sum(dim=1)).sqrt().mean() if is_relative else squared.mean())
    latent = (full.networks.encoder(u) - full.networks.reduced_map(mu)).square().sum(dim=1).mean()
    expected = (0.3 * terms[0] + 0.7 * terms[1] + 0.2 * latent).item()
    for model in (small, full):
        assert model.loss_of((mu, u)).item() == pytest.approx(expected, rel=1e-9)


def test_the_sparse_norm_has_the_right_gradient(darcy):
    norm = SquaredNorm(darcy.load().outputs.space.gram, torch.float64)
    assert torch.autograd.gradcheck(norm, torch.randn(2, 81, dtype=torch.float64, requires_grad=True))


@given(st.integers(0, 100), st.integers(1, 30))
def test_errors_do_not_depend_on_the_batch_size(seed, size):
    error, norm, deviation = np.random.default_rng(seed).uniform(0.1, 1, (3, 30))
    norm[:4] = 0
    metric = FieldErrors()
    for part in torch.from_numpy(np.array([error, norm, deviation])).split(size, dim=1):
        metric.update(*part)
    expected = [
        error.mean(),
        (error[4:] / norm[4:]).mean(),
        error.mean() / norm.mean(),
        error.mean() / deviation.mean(),
    ]
    assert [float(value) for value in metric.compute().values()] == pytest.approx(expected, rel=1e-12)


def test_a_plain_trainer_beats_pod(darcy, brief):
    model = DLROM(6)
    Trainer(max_epochs=60, **QUIET).fit(model, darcy)
    found = errors(model, darcy)
    assert found["rom"]["relative"] < 0.9 * found["pod"]["relative"]


@pytest.mark.parametrize("n", [2, 8, 45])
def test_the_autoencoder_starts_as_pod(darcy, n):
    model = DLROM(n)
    model.build(darcy, limits=NO_TRIALS)
    found = errors(model, darcy, "train")
    assert found["autoencoder"]["normalized"] < 1.1 * found["pod"]["normalized"] + 1e-6


def test_test_snapshots_have_no_influence():
    mu, u = bumps()
    results = []
    for scale in (1, 50):
        torch.manual_seed(0)
        rom = trained(DLROM(), ArrayDataModule(mu[:100], u[:100], scale * mu[100:], scale * u[100:]), 20).surrogate()
        results.append([*rom.state_dict().values(), torch.from_numpy(rom.info["calibration"]["scores"])])
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


def test_the_best_weights_are_kept_and_checkpoints_hold_them():
    data = bump_data()
    start = DLROM(3)
    start.build(data, limits=NO_TRIALS)
    # Gradient ascent: every step is worse than the start.
    model = DLROM(3, Compressed(kernel=False), optimizer=lambda weights: torch.optim.SGD(weights, 1e-4, maximize=True))
    trained(model, data, 20).trainer.save_checkpoint("last.ckpt")
    assert "state_dict" in torch.load("last.ckpt", weights_only=True)
    mu = torch.from_numpy(bumps()[0])
    for other in (model, DLROM.load_from_checkpoint("last.ckpt")):
        assert torch.equal(other(mu), start(mu))


@pytest.mark.parametrize("lr", [30.0, 1e12])
def test_divergence_is_an_error(lr):
    with pytest.raises(TrainingError, match="diverged"):
        trained(DLROM(3, lr=lr), bump_data(), 150)


def test_two_stages_train_the_autoencoder_and_then_the_reduced_map():
    from pytorch_lightning.callbacks import LambdaCallback

    seen = []

    def note(trainer, model, *_):
        seen.append(
            [next(net.parameters()).detach().clone() for net in (model.networks.decoder, model.networks.reduced_map)]
        )

    model = DLROM(loss=Loss(two_stage=0.5), **dense_networks(3, 40, 3))
    trained(model, bump_data(), 10, callbacks=[LambdaCallback(on_train_batch_end=note)])
    moved = [[not torch.equal(a, b) for a, b in zip(seen[i], seen[j], strict=True)] for i, j in ((0, 4), (4, 9))]
    assert moved == [[True, False], [False, True]]


def test_the_schedule_fits_max_time():
    model = trained(DLROM(3), bump_data(), -1, max_time={"seconds": 1})
    assert model.trainer.optimizers[0].param_groups[0]["lr"] < 0.5 * model.plan.lr


def test_soap_outruns_adam_on_an_ill_conditioned_problem():
    rotation = torch.linalg.qr(torch.randn(12, 12)).Q
    x, target = (torch.randn(200, 12) * torch.logspace(0, -3, 12)) @ rotation, torch.randn(5, 12)
    found = []
    for kind in (SOAP, torch.optim.Adam):
        weight = nn.Parameter(torch.zeros(5, 12))
        optimizer = kind([weight], lr=0.1)
        for step in range(1000):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 1000)
            optimizer.zero_grad()
            (x @ (weight - target).T).square().mean().backward()
            optimizer.step()
        found.append(float((weight.detach() - target).norm()))
    assert found[0] < 0.05 * found[1]


@given(st.integers(0, 100), st.integers(1, 3))
def test_a_mesh_informed_layer_is_a_masked_dense_one(seed, dimension):
    targets, sources = np.split(np.random.default_rng(seed).uniform(size=(50, dimension)), [15])
    mask = torch.from_numpy(np.linalg.norm(targets[:, None] - sources, axis=2) <= 0.3)
    layer = MeshInformed(within(targets, sources, 0.3)).double()
    dense = torch.zeros(mask.shape, dtype=torch.float64).masked_scatter(mask, layer.weight)
    x = torch.randn(4, 35, dtype=torch.float64, requires_grad=True)
    outputs = layer(x), x @ dense.T + layer.bias
    gradients = [torch.autograd.grad(y.sin().sum(), (x, layer.weight)) for y in outputs]
    assert layer.weight.numel() == mask.sum()
    torch.testing.assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]))


def test_lognormal_inputs_are_compressed_in_logarithms(darcy):
    sides = darcy.load().inputs, darcy.load().outputs
    found = []
    for inputs in (sides[0].rows, 1e-12 * np.exp(sides[0].rows)):
        data = ArrayDataModule(inputs, sides[1].rows, spaces=[side.space for side in sides])
        found.append(errors(trained(DLROM(8), data, 1), data)["rom"]["relative"])
    assert found[1] == pytest.approx(found[0], rel=0.02)


def test_gaussian_process_regression_is_exact_on_linear_maps_and_sharp_on_smooth_ones():
    mu, u = bumps()
    for outputs, limit in ((mu @ u[:3] + 5, 1e-7), (u, 2e-3)):
        surrogate, _ = PODGPR().fit(ArrayDataModule(mu[:100], outputs[:100], mu[100:], outputs[100:]).load())
        surrogate.save("gpr.pt")
        assert np.linalg.norm(load("gpr.pt")(mu[100:], check=False) - outputs[100:]) < limit * np.linalg.norm(
            outputs[100:]
        )


def test_no_basis_is_left_behind_by_a_change_of_dtype_or_device(darcy):
    model = trained(DLROM(4), darcy, 2)
    for moved in (model.surrogate().double(), copy.deepcopy(nn.Sequential(model.codec, model.networks)).double()):
        assert {t.dtype for t in moved.state_dict().values() if t.is_floating_point()} == {torch.float64}
    mu = torch.from_numpy(darcy.load().inputs.rows[:3])
    rom = model.surrogate()
    torch.testing.assert_close(copy.deepcopy(rom).double()(mu), rom(mu), rtol=1e-4, atol=1e-6)
    assert rom.to("meta")(mu.to("meta"), check=False).device.type == "meta"


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_train_and_report_true_errors(darcy, precision):
    model = trained(DLROM(4), darcy, 100, precision=precision)
    logged = Trainer(precision=precision, **QUIET).test(model, darcy, verbose=False)[0]
    found = errors(model, darcy)
    assert logged["test/rom/relative"] == pytest.approx(found["rom"]["relative"], rel=1e-6)
    assert found["rom"]["relative"] < 1.3 * found["pod"]["relative"]
    assert model.codec.to_solution.weight.dtype == (torch.float64 if precision == "64-true" else torch.float32)


def test_a_model_refuses_other_data(darcy):
    from recipes.darcy import Darcy

    model = trained(DLROM(4), darcy, 2)
    for data, message in ((darcy_data(Darcy(7), 40), "another mesh"), (darcy_data(seed=1), "other snapshots")):
        with pytest.raises(InputError, match=message):
            Trainer(**QUIET).test(model, data)


def test_the_other_lightning_namespace_gets_the_remedy(darcy):
    import lightning.pytorch

    from lightning_dlrom import EigenvalueTails

    with pytest.raises(TypeError, match="from pytorch_lightning import Trainer"):
        lightning.pytorch.Trainer(**QUIET).fit(DLROM(4), darcy)
    with pytest.raises(TypeError, match="from pytorch_lightning import Trainer"):
        lightning.pytorch.Trainer(callbacks=[EigenvalueTails()], **QUIET)
