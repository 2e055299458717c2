"""How the closed-form kernel is tuned for a few parameters, and when a network may replace it."""

import numpy as np
import pytest
import torch

from lightning_dlrom import DLROM, ArrayDataModule
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.models.held_out import is_within_chance
from lightning_dlrom.models.kernel_tuning import by_likelihood
from tests.helpers import trained


def test_the_likeliest_metric_finds_the_one_direction_that_matters():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(60, 3)))
    direction = torch.tensor([1.0, -2.0, 2.0], dtype=torch.float64) / 3
    metric = by_likelihood(x, torch.sin(2 * x @ direction)[:, None], "squared exponential").metric
    axes, lengths, _ = torch.linalg.svd(metric)
    assert abs(float(axes[:, 0] @ direction)) == pytest.approx(1, abs=1e-3)
    assert lengths[1] < 0.05 * lengths[0]


def test_the_default_fit_is_as_sharp_as_pod_gpr_on_few_snapshots():
    # The temperature of a rod whose two halves have conductivities k, held at 0 and heated with a unit flux.
    k, x = np.random.default_rng(0).uniform(0.1, 1, (140, 2)), np.linspace(0, 1, 30)
    u = np.minimum(x, 0.5) / k[:, :1] + np.maximum(x - 0.5, 0) / k[:, 1:] + x**2 / k.sum(axis=1, keepdims=True)
    data = ArrayDataModule(k[:40], u[:40], k[40:], u[40:])
    ours, theirs = (
        np.mean(np.linalg.norm(rom(k[40:], check=False) - u[40:], axis=1) / np.linalg.norm(u[40:], axis=1))
        for rom in (trained(DLROM(), data, 1).surrogate(), PODGPR().fit(data.load())[0])
    )
    assert ours < min(1e-4, 2 * theirs + 1e-5)


@pytest.mark.parametrize(
    ("gains", "expected"), [([3, -2, 1, -1], True), ([1, 2, 1, 0], False), ([-1, -1], True), ([1], False)]
)
def test_a_gain_counts_only_beyond_its_standard_error(gains, expected):
    assert is_within_chance(np.array(gains, float)) == expected
