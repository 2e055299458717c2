from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_dlrom import ArrayDataModule, InvertibleOperator, load
from lightning_dlrom.assessment.invertibility import Invertibility
from lightning_dlrom.callbacks.invertibility import InvertibilityMonitor
from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.fields import draw
from lightning_dlrom.models.invertible import Layers
from lightning_dlrom.nn.contractions import recu_spline
from lightning_dlrom.nn.invertible import ResidualLayers
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.laplace import with_h1_norm
from recipes.semilinear import Semilinear
from tests.helpers import cli, darcy_data, read_json, trained
from tests.test_spaces import interval


@pytest.fixture(scope="module")
def data(isolated):
    return darcy_data(Semilinear(32), 200)


@pytest.fixture(scope="module")
def operator(data):
    torch.manual_seed(0)
    return trained(InvertibleOperator(8, layers=Layers(3, 0.85, 16, 2)), data, 300).surrogate()


def h10(cells):
    return with_h1_norm(interval(cells), zero_boundary=True)


def random_operator(data, seed, **options):
    torch.manual_seed(seed)
    model = InvertibleOperator(5, check=False, **options)
    model.build(data)
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * (5 if "generators" in name else 1)
    return model.surrogate()


def check_certificate(op, seed):
    space, rng = op.input_space, np.random.default_rng(seed)
    basis = op.network.blocks[0].basis.numpy()
    x = 3 * rng.normal(size=(60, basis.shape[1])) @ basis.T + 0.01 * rng.normal(size=(60, space.size))
    y = x + rng.normal(size=(60, basis.shape[1])) * 10 ** rng.uniform(-3, 1, (60, 1)) @ basis.T
    ratios = space.norm(op(x, check=False) - op(y, check=False)) / space.norm(x - y)
    assert op.certificate.lower * (1 - 1e-9) <= ratios.min() <= ratios.max() <= op.certificate.upper * (1 + 1e-9)

    layers = []
    for block in op.network.blocks:
        if isinstance(block, ResidualLayers):
            layers += [
                lambda z, b=block, w=weights: z + b.networks(z @ b.dual, w) @ b.basis.T
                for weights in block.networks.weights()
            ]
        else:
            layers.append(block)
    for layer, bounds in zip(layers, op.certificate.layers, strict=True):
        change = (layer(torch.from_numpy(x)) - layer(torch.from_numpy(y))).numpy()
        assert (
            np.einsum("ij,ji->i", change, space.gram @ (x - y).T)
            >= (bounds.monotonicity - 1e-9) * space.norm(x - y) ** 2
        ).all()

    for scale in (1, 100):
        assert np.abs(op.inverse(op(scale * x, check=False)) - scale * x).max() < 1e-10 * scale * np.abs(x).max()
    point = torch.from_numpy(x[:1])
    jacobian = torch.autograd.functional.jacobian(op.network, point)[0, :, 0]
    assert op.log_det(point).item() == pytest.approx(jacobian.slogdet()[1].item(), abs=1e-9)
    assert torch.autograd.gradcheck(op.inverse, point.requires_grad_(), fast_mode=True)


@given(
    seed=st.integers(0, 1000),
    activation=st.sampled_from(["groupsort", "recu"]),
    basis=st.sampled_from(["kl", "pod", "laplacian"]),
    extras=st.booleans(),
    cells=st.sampled_from([32, 7, 45, 128]),
)
def test_the_certificate_holds_for_random_weights_on_any_mesh(data, seed, activation, basis, extras, cells):
    op = random_operator(
        data, seed, basis=basis, layers=Layers(2, 0.9, 10, 2, activation), reflection=extras, linear=extras
    )
    check_certificate(op.on(h10(cells)), seed)


@pytest.mark.parametrize("cells", [32, 8, 50])
def test_and_for_trained_weights(operator, cells):
    operator.save("op.pt")
    check_certificate(load("op.pt").on(h10(cells)), 0)


def test_a_pointwise_activation_needs_lumped_l2(data):
    with pytest.raises(InputError, match="lumped L2"):
        random_operator(data, 0, pointwise=True)
    sides = data.load().inputs, data.load().outputs
    lumped = replace(sides[1].space, gram=sp.diags_array(sides[1].space.gram.sum(axis=1), format="csr"))
    check_certificate(
        random_operator(ArrayDataModule(sides[0].rows, sides[1].rows, spaces=[lumped] * 2), 0, pointwise=True), 0
    )


def test_the_recu_spline_is_three_recu_units():
    x = torch.linspace(-4, 4, 81, dtype=torch.float64)
    torch.testing.assert_close(recu_spline(x), ((x + 1).relu() ** 3 - 2 * x.relu() ** 3 + (x - 1).relu() ** 3) / 6)


def test_the_inverse_has_gradients_in_the_weights_too(data):
    network = random_operator(data, 0, layers=Layers(2, 0.8, 6, 1, "recu")).network
    holder, y = nn.Module(), torch.from_numpy(data.load().outputs.rows[:2])
    holder.network, holder.forward = network, network.inverse
    name, biases = (
        "network.blocks.0.networks.biases",
        network.blocks[0].networks.biases.detach().clone().requires_grad_(),
    )
    assert torch.autograd.gradcheck(lambda b: torch.func.functional_call(holder, {name: b}, (y,)), biases)


def test_float32_round_trips_and_failure_to_converge_raises(operator, data):
    operator.save("op.pt")
    op, x = load("op.pt").float(), data.load().inputs.rows.astype(np.float32)
    for scaled in (x, 100 * x):
        assert np.abs(op.inverse(op(scaled, check=False)) - scaled).max() < 1e-5 * np.abs(scaled).max()
    with pytest.raises(SolverError, match="did not converge"):
        op.inverse(x, max_iterations=2)


def test_discretizations_converge_and_need_the_right_inner_product(operator):
    def on(cells):
        x = draw(Semilinear().law().sampler(h10(cells)), 1, range(20))
        return operator.on(h10(cells))(x, check=False)[:, :: cells // 4]

    gaps = [np.abs(on(cells) - on(32)).max() for cells in (8, 16, 64)]
    assert gaps[0] > 2 * gaps[1] > 1e-9 > gaps[2]
    with pytest.raises(InputError, match="inner product"):
        operator.on(interval(64))


def test_estimates_are_exact_for_a_known_linear_map():
    x = np.random.default_rng(0).normal(size=(300, 2))
    found = Invertibility.of_map(lambda rows: rows * [0.5, -3], x, Space.vectors(2))
    assert (found.lower, found.upper, found.monotonicity, found.recovered) == pytest.approx((0.5, 3, -3, 1), rel=1e-3)


def test_maps_that_cannot_be_fitted_are_refused_before_training(darcy, data):
    x, space = data.load().inputs.rows, data.load().inputs.space
    first = data.load().inputs.spectrum(1)
    folded = x + (np.abs(first.coefficients(x)) - first.coefficients(x)) @ first.modes.T
    cases = [(darcy, "far from invertible"), (ArrayDataModule(x, folded, spaces=[space] * 2), "far from invertible")]
    for source, message in (*cases, (ArrayDataModule(x, 3 * x, spaces=[space] * 2), "not identity plus compact")):
        with pytest.raises(InputError, match=f"{message}.*DL-ROM"):
            InvertibleOperator(8).build(source)


def test_the_monitor_stays_within_the_certificate(data):
    monitor = InvertibilityMonitor()
    certificate = trained(InvertibleOperator(8), data, 3, callbacks=[monitor]).surrogate().certificate
    assert certificate.lower < monitor.estimates["model"].lower < monitor.estimates["model"].upper < certificate.upper
    assert 0 < monitor.estimates["data"].monotonicity < monitor.estimates["data"].upper <= 1.01


def test_the_recipe_fits_and_inverts():
    options = (
        "--problem.cells 32 --data.n_snapshots 200 --data.backend embedded --data.workers 1 --trainer.max_steps 300"
    )
    cli(f"fit --run_dir run {options}", Semilinear, "semilinear")
    metrics = read_json("run/metrics.json")
    assert max(metrics["errors"]["rom"]["relative"], metrics["inverse_errors"]["relative"]) < 0.06
    assert metrics["errors"]["identity"]["relative"] > 0.3
    cli("test --run_dir test --ckpt_path run/checkpoints/last.ckpt", Semilinear, "semilinear")
    assert read_json("test/metrics.json")["errors"]["rom"] == pytest.approx(metrics["errors"]["rom"], rel=1e-3)
