"""Posteriors with several modes, against quadrature."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from lightning_dlrom.errors import InputError, SolverError
from lightning_dlrom.uq import Likelihood, infer
from lightning_dlrom.uq.descent import Descent
from lightning_dlrom.uq.diagnostics import diagnose
from lightning_dlrom.uq.laplace import Laplace, Mixture
from lightning_dlrom.uq.modes import Landscape
from lightning_dlrom.uq.sampling import _lost_mode
from lightning_dlrom.uq.tempering import temper


@dataclass
class Case:
    """A map of one or two oblique coordinates z of ξ, and an event that tells its modes apart."""

    function: Any
    active: int
    dimension: int
    values: list
    noise: Any
    event: Any
    n_modes: int | None

    def __post_init__(self):
        rng = np.random.default_rng(self.dimension)
        self.axes = torch.from_numpy(np.linalg.qr(rng.normal(size=(self.dimension, self.active)))[0])
        self.likelihood = Likelihood(np.array(self.values), np.ones(len(self.values)) * self.noise)

    def __call__(self, xi):
        return self.function(xi @ self.axes)

    def by_quadrature(self):
        axis = torch.linspace(-5, 5, 100_001 if self.active == 1 else 1201, dtype=torch.float64)
        z = torch.cartesian_prod(*[axis] * self.active).reshape(-1, self.active)
        chi2 = ((self.function(z) - torch.tensor(self.values)) / torch.tensor(self.noise)).square().sum(dim=1)
        return float((-(chi2.nan_to_num(1e9) + z.square().sum(dim=1)) / 2).softmax(dim=0)[self.event(z)].sum())

    def check(self, surrogate=None, tolerance=0.03, **options):
        posterior = infer(surrogate or self, self.likelihood, self.dimension, **{"steps": 300, **options})
        z = torch.from_numpy(posterior.draws).flatten(0, 1) @ self.axes
        assert posterior.mixed
        assert float(self.event(z).double().mean()) == pytest.approx(self.by_quadrature(), abs=tolerance)
        assert (len(posterior.modes) if posterior.counted else None) == self.n_modes
        return posterior


def beyond(limit):
    return lambda z: z[:, 0] > limit


def hollow(z):
    """Fits the readings in a small hollow far out, and misses the second by three deviations elsewhere."""
    outside = 1 - torch.exp(-((z - 1.6) ** 2) / 0.1)
    return torch.cat([z * outside, outside], dim=1)


PARABOLA = Case(lambda z: (z - 0.6) ** 2, 1, 1, [0.49], 0.01, beyond(0.6), 2)
HIDDEN = replace(PARABOLA, dimension=30)
CASES = {
    "two": PARABOLA,
    "hidden in 30 dimensions": HIDDEN,
    "one 40 times narrower": Case(lambda z: torch.maximum(20 * (z - 1), (1 - z) / 2), 1, 20, [1.7], 0.01, beyond(1), 2),
    "three": Case(lambda z: z**3 - 2 * z, 1, 4, [0.3], 0.02, beyond(0.8), 3),
    "four": Case(lambda z: (z + 0.3) ** 2, 2, 24, [1.0, 0.6], 0.03, lambda z: (z > -0.3).all(dim=1), 4),
    "in the tail": Case(lambda z: torch.cat([(z - 2) ** 2, z], dim=1), 1, 3, [4.0, 4.0], [0.02, 1.0], beyond(2), 2),
    "hollow": Case(hollow, 1, 2, [0.0, 0.0], [0.05, 0.33], beyond(1), 2),
    "partly NaN": Case(lambda z: (z**2 - 0.4).sqrt() + 0.1 * z, 1, 2, [0.9], 0.02, beyond(0), 2),
    "ring": Case(lambda z: (z - 0.3).square().sum(dim=1, keepdim=True), 2, 20, [1.7], 0.03, beyond(0.3), 1),
    "two rings": Case(
        lambda z: (z.norm(dim=1, keepdim=True) - 1.3) ** 2, 2, 2, [0.4], 0.03, lambda z: z.norm(dim=1) > 1.3, 2
    ),
    "no gradient": Case(lambda z: (4 * (z.detach() - 0.3).abs()).floor(), 1, 3, [3.0], 0.2, beyond(0.3), None),
}


@pytest.mark.parametrize("name", CASES)
def test_modes_are_found_and_weighed(name):
    CASES[name].check()


def test_every_seed_weighs_two_modes_rightly():
    for seed in range(20):
        posterior = PARABOLA.check(steps=150, seed=seed)
        assert [float(mode.laplace.mean @ PARABOLA.axes) for mode in posterior.modes] == pytest.approx(
            [-0.1, 1.3], abs=1e-3
        )
        assert posterior.modes[1].weight == pytest.approx(PARABOLA.by_quadrature(), abs=0.03)
        assert ((posterior.draws @ PARABOLA.axes.numpy() > 0.6)[..., 0] == posterior.labels).all()


def test_a_map_in_numpy_is_searched_by_differences():
    HIDDEN.check(lambda xi: (xi.numpy() @ HIDDEN.axes.numpy() - 0.6) ** 2)


WRONG = {
    "differently at each mode": lambda z: (z - 0.6) ** 2 + 0.15 * torch.sin(2 * z),
    "in its slopes": lambda z: (z - 0.6) ** 2 * (1.1 + 0.4 * z.tanh()),
    "so that the modes merge": lambda z: (z - 0.6) ** 2 + 0.8,
    "with no trace of one mode": lambda z: (z.clamp_max(0.6) - 0.6) ** 2,
}


@pytest.mark.parametrize("how", WRONG)
def test_the_error_of_a_wrong_surrogate_is_measured_at_every_mode(how):
    posterior = HIDDEN.check(lambda xi: WRONG[how](xi @ HIDDEN.axes), true=HIDDEN)
    readings = HIDDEN(torch.from_numpy(posterior.draws).flatten(0, 1))
    assert float(readings.mean()) == pytest.approx(0.49, abs=0.002)
    assert float(readings.std()) == pytest.approx(0.01, rel=0.15)


def test_exact_chains_weigh_modes_by_the_true_map():
    # The ripples are too fine for a few solves to learn, so only the second stage can take them out.
    posterior = HIDDEN.check(
        lambda xi: HIDDEN(xi) + 0.1 + 0.02 * torch.sin(9 * xi[:, :3].sum(dim=1, keepdim=True)),
        tolerance=0.05,
        true=HIDDEN,
        exact=True,
        steps=500,
    )
    assert float(HIDDEN(torch.from_numpy(posterior.draws).flatten(0, 1)).std()) == pytest.approx(0.01, rel=0.1)


def test_a_solver_may_fail_far_from_the_posterior():
    def fragile(xi):
        if (xi.abs() > 1.6).any():
            raise SolverError("No convergence.")
        return PARABOLA(xi)

    PARABOLA.check(lambda xi: PARABOLA(xi) + 0.1, true=fragile)


def test_too_many_modes_for_the_effort_are_refused():
    readings = Likelihood(np.full(12, 0.49), np.full(12, 0.01))
    assert not infer(lambda xi: (xi - 0.6) ** 2, readings, 12, chains=16, steps=100).mixed


def test_a_map_that_is_nowhere_finite_is_refused():
    with pytest.raises(InputError, match="not finite"):
        infer(lambda xi: xi * torch.nan, PARABOLA.likelihood, 1)


def test_a_chain_that_is_stuck_in_a_mode_shows_in_rhat():
    rng = np.random.default_rng(0)
    draws, labels = rng.normal(size=(64, 200, 2)), np.zeros((64, 200), int)
    assert diagnose(draws, Laplace.prior(2), (rng.random(labels.shape) < 1 / 64).astype(int))[0] < 1.01
    labels[0] = 1
    assert diagnose(draws, Laplace.prior(2), labels)[0] > 2


def test_populations_give_the_evidence_and_are_doubted_without_a_known_mode():
    residual, generator = PARABOLA.likelihood.residual(PARABOLA), torch.Generator().manual_seed(0)
    descent = Descent.of(residual, 1)
    landscape = Landscape(descent, descent.peaks(torch.tensor([[-2.0], [2.0]], dtype=torch.float64)))
    found = temper(residual, landscape.peaks[0].laplace, 16, 256, 8, generator)
    grid = torch.linspace(-5, 5, 100_001, dtype=torch.float64)[:, None]
    evidence = torch.trapezoid(torch.exp(-(residual(grid) ** 2 + grid**2) / 2), grid, dim=0) / (2 * np.pi) ** 0.5
    assert float(found.log_evidence.exp().mean()) == pytest.approx(float(evidence), rel=0.1)
    labels = landscape.labels(found.particles)
    assert _lost_mode(landscape, found, labels, generator) is None
    assert "narrow mode" in _lost_mode(landscape, found, torch.zeros_like(labels), generator)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(0, 99))
def test_a_mixture_has_the_density_and_the_whitening_of_its_gaussians(ranks, seed):
    rng = np.random.default_rng(seed)
    slopes, means = [3 * rng.normal(size=(rank, 4)) for rank in ranks], rng.normal(size=(len(ranks), 4))
    weights, xi = rng.dirichlet(np.ones(len(ranks))), torch.from_numpy(rng.normal(size=(5, 4)))
    parts = [Laplace.at(torch.from_numpy(mean), torch.from_numpy(j)) for mean, j in zip(means, slopes, strict=True)]
    mixture, which = Mixture(parts, torch.from_numpy(weights)), torch.arange(5) % len(ranks)
    gaussians = [multivariate_normal(m, np.linalg.inv(np.eye(4) + j.T @ j)) for m, j in zip(means, slopes, strict=True)]
    expected = logsumexp([g.logpdf(xi) for g in gaussians], axis=0, b=weights[:, None]) + 2 * np.log(2 * np.pi)
    assert mixture.log_density(xi).numpy() == pytest.approx(expected, abs=1e-3)
    assert mixture.colour(mixture.whiten(xi, which), which).numpy() == pytest.approx(xi.numpy())
