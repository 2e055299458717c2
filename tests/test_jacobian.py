"""The Jacobian's tail, against maps whose singular values are known."""

import csv
from pathlib import Path

import numpy as np
import pytest
from pytorch_lightning.loggers import CSVLogger

from lightning_dlrom import ArrayDataModule
from lightning_dlrom.assessment import jacobian
from lightning_dlrom.assessment.advice import advise
from lightning_dlrom.fields import GaussianField, Matern
from lightning_dlrom.problems import fd
from lightning_dlrom.spaces import Space
from lightning_dlrom.workflows import prepare
from lightning_dlrom.workflows.run import Run
from recipes.darcy import Darcy
from tests.helpers import InProcess, darcy_data, read_json


def linear_map(sizes, values=150):
    """Snapshots of u = 1 + Jξ, and Jᵀ. The singular values of J in the grid's norm are `sizes`."""
    rng = np.random.default_rng(0)
    slopes = sizes[:, None] * np.linalg.qr(rng.normal(size=(values, len(sizes))))[0].T * values**0.5
    xi = rng.normal(size=(400, len(sizes)))
    return ArrayDataModule(xi, 1 + xi @ slopes, spaces=[Space.grid(len(sizes)), Space.grid(values)]).load(), slopes


def tails_of(sizes):
    return np.sqrt(np.cumsum(sizes[::-1] ** 2)[::-1][1:])


def test_the_tail_is_that_of_the_singular_values_in_any_axes():
    snapshots, slopes = linear_map(sizes := 0.1 * 0.5 ** np.arange(12))
    turned = np.linalg.qr(np.random.default_rng(1).normal(size=(12, 12)))[0] @ slopes
    advice = advise(snapshots, 0.003, tangents=[turned] * 3)
    assert advice.tails.jacobian[:11] == pytest.approx(tails_of(sizes), rel=1e-6)
    assert advice.jacobian_bound[:11] == pytest.approx(tails_of(sizes), rel=0.02)  # ‖u‖ is about 1.
    assert advice.candidates["Jacobian's tail"] == 6  # 0.115 · 2⁻ⁿ ≤ 0.003 / 1.5


def test_axes_without_tangents_are_allowed_for():
    snapshots, slopes = linear_map(sizes := 0.1 / np.arange(1, 1001), values=1000)
    advice = advise(snapshots, 0.005, tangents=[slopes[:100]] * 2)
    assert advice.tails.jacobian == pytest.approx(tails_of(sizes)[:100], rel=0.06)
    assert advice.candidates["Jacobian's tail"] is None


def test_few_samples_do_not_flatter_the_tail():
    # Each sample changes along one direction of its own, so four of them span four directions of forty.
    snapshots, slopes = linear_map(np.ones(40))
    directions = np.random.default_rng(2).normal(size=(4, 40, 1))
    (tail,) = jacobian.jacobian_tails(snapshots.outputs, list(directions * slopes[0]))
    assert tail[3] > 0.8 * tail[0]


class Smoothed(Darcy):
    """u − Δu / 50 = μ, so J = (M + K / 50)⁻¹ M times the law's factor."""

    stand_in = None

    def law(self):
        return GaussianField(Matern(length=0.3))

    def residual(self, u, v, mu):
        return (u * v + fd.inner(fd.grad(u), fd.grad(v)) / 50 - mu * v) * fd.dx

    def symmetries(self):
        return []


@pytest.mark.firedrake
def test_a_linear_pde_s_tail_is_that_of_its_solution_operator():
    data = darcy_data(Smoothed(5), 20, backend="firedrake", workers=InProcess())
    tail, spaces = data.advise(0.05).tails.jacobian, data.load()
    law = Smoothed().law().spectrum(spaces.inputs.space)
    with data.solver() as pool:
        responses = pool((law.modes * np.sqrt(law.values)).T.copy())
    expected = tails_of(np.sqrt(np.linalg.eigvalsh(responses @ pool.output_space.gram @ responses.T)[::-1].clip(0)))
    assert tail[:12] == pytest.approx(expected[:12], rel=1e-3)


def test_a_set_without_tangents_gets_a_few_without_a_solve():
    data = darcy_data(None, 100, cache_dir="cache")
    assert data.tangents() == []
    solves = data.n_solves
    assert len(data.tangents(8)) == len(data.tangents()) == 8
    assert data.n_solves == solves


def test_advise_prints_saves_and_logs_the_tail(capsys):
    prepare.advise(darcy_data(cache_dir="cache"), Run("run", {"logger": CSVLogger("logs", version=0)}))
    advice = read_json("run/advice.json")
    (row,) = csv.DictReader(Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines())
    history = {key: float(value) for key, value in row.items()}
    assert "Jacobian's tail" in capsys.readouterr().out
    assert advice["latent_dim"] <= advice["candidates"]["Jacobian's tail"]
    assert history["tails/jacobian"] == advice["tails"]["jacobian"][advice["latent_dim"] - 1]
    assert history["tails/jacobian_slope"] == advice["tails"]["jacobian_slope"] < -0.5
