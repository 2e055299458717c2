"""Reduced maps that are shared along a grid."""

import numpy as np
import pytest
import scipy.fft
import torch
from torch import nn

from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import Exponential
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.nn.local import GridMap, SpectralMap
from lightning_dlrom.spaces import Space
from recipes.darcy import Darcy
from tests.helpers import darcy_data, trained


def errors(model, data):
    return measure(data.load(), "test", model.approximations())


@pytest.mark.parametrize("grid", [(41,), (23, 26)])
def test_the_local_map_is_shared_along_the_grid(grid):
    network = GridMap(grid, (2, 3), window=6, stride=2, width=8, depth=2)
    nn.init.normal_(network.head.weight)
    x, axes = torch.randn(1, 2, *grid), tuple(range(2, 2 + len(grid)))
    plain, moved = (network(z.flatten(1)).reshape(1, 3, *grid) for z in (x, x.roll([4] * len(grid), axes)))
    inside = (..., *[slice(8, -4)] * len(grid))
    torch.testing.assert_close(moved[inside], plain.roll([4] * len(grid), axes)[inside])


def test_a_local_map_learns_from_rough_inputs_what_a_dense_one_cannot():
    mu = np.random.default_rng(0).normal(size=(150, 64))
    data = ArrayDataModule(mu[:, :, None], np.tanh(mu) * np.roll(mu, 1, axis=1), inputs_axis=0)
    data.spaces = [Space.grid(64)] * 2
    dilated = LocalMap(width=48, dilations=(1, 2, 4, 8, 16, 32, 1))
    local, dense = (trained(DLROM(64, Compressed(local=choice)), data, 150) for choice in (dilated, None))
    assert errors(local, data)["rom"]["relative"] < 0.4 * errors(dense, data)["rom"]["relative"]


@pytest.mark.parametrize("grid", [(7,), (5, 6)])
def test_spectral_layers_use_the_discrete_sine_and_cosine_transforms(grid):
    layers, x = SpectralMap(grid, (1, 1), 1, 1, 4, 1, 2).mixing, torch.randn(*grid, 3, 4)
    for layer, transform in zip(layers, (scipy.fft.dstn, scipy.fft.dctn), strict=True):
        found = layer._transform(x, inverse=False)
        assert found.numpy() == pytest.approx(transform(x.numpy(), axes=range(len(grid)), norm="ortho"), abs=1e-5)
        torch.testing.assert_close(layer._transform(found, inverse=True), x, atol=1e-5, rtol=0)


def test_a_spectral_map_beats_a_dense_one_on_rough_fields_at_large_n():
    data = darcy_data(Darcy(25, Exponential()), 600, symmetries=False)
    choices = LocalMap(6, 2, 32, spectral=3), None
    local, dense = (trained(DLROM(160, Compressed(local=choice, kernel=False)), data, 300) for choice in choices)
    assert errors(local, data)["rom"]["relative"] < 0.8 * errors(dense, data)["rom"]["relative"]


def test_pooling_averages_the_input_and_spreads_the_output(darcy):
    model = DLROM(4, Compressed(local=LocalMap(pooling=2)))
    model.build(darcy)
    whole = DLROM(4, Compressed(local=LocalMap()))
    whole.build(darcy)
    mu, coarse = torch.from_numpy(darcy.load().inputs.rows[:3]), torch.randn(3, 1, 5, 5)
    expected = nn.functional.avg_pool2d(whole.codec.from_input(mu).reshape(3, 1, 9, 9), 2, ceil_mode=True)
    torch.testing.assert_close(model.codec.from_input(mu), expected.flatten(1))
    fine = nn.functional.interpolate(coarse, scale_factor=2)[..., :9, :9]
    found, expected = (m.networks.reduced_map[1](x.flatten(1)) for m, x in ((model, coarse), (whole, fine)))
    torch.testing.assert_close(found, expected)


def test_dilations_and_spectral_layers_exclude_each_other():
    with pytest.raises(InputError, match="not both"):
        LocalMap(dilations=(1,), spectral=1)
