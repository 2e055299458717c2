import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import kstest

from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import (
    Exponential,
    GaussianField,
    Joint,
    LogNormal,
    Matern,
    Normal,
    SquaredExponential,
    Thresholded,
    Uniform,
    draw,
    gaussian,
)
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from recipes.plate import plate_with_hole
from tests.test_spaces import interval


def covariance_of(sampler):
    """Exact, since the sampler is affine."""
    rows = (
        sampler(torch.eye(sampler.dimension).double()) - sampler(torch.zeros(1, sampler.dimension).double())
    ).numpy()
    return rows.T @ rows


def test_kl_eigenvalues_of_brownian_motion():
    values = GaussianField(lambda x, y: np.minimum(x, y)[..., 0]).spectrum(interval(200)).values
    assert values[:5] == pytest.approx(1 / (np.pi * (np.arange(5) + 0.5)) ** 2, rel=1e-3)


def test_kl_eigenvalues_of_the_exponential_kernel():
    def equation(w):
        return (w * w - 1) * np.sin(w) - 2 * w * np.cos(w)

    roots = np.array([brentq(equation, k * np.pi + 1e-6, (k + 1) * np.pi) for k in range(5)])
    assert GaussianField(Exponential()).spectrum(interval(300)).values[:5] == pytest.approx(
        2 / (1 + roots**2), rel=1e-3
    )


@pytest.mark.parametrize("kernel", [SquaredExponential(0.5, 2.0), Exponential(), Matern(0.3, 1.5, 2.5)])
def test_the_sampler_has_the_kernel_as_its_covariance(kernel):
    space = Space.p1(*plate_with_hole(0.05))
    points = space.coordinates
    assert covariance_of(GaussianField(kernel).sampler(space)) == pytest.approx(
        kernel(points[:, None], points[None]), abs=1e-8
    )


def test_rough_kernels_keep_their_variance_and_roughness_on_large_meshes(monkeypatch):
    monkeypatch.setattr(gaussian, "DENSE_DOFS", 10)
    monkeypatch.setattr(gaussian, "MAX_RANK", 50)
    space = Space.p1(*plate_with_hole(0.03))
    exact = Exponential()(space.coordinates[:, None], space.coordinates[None])
    found = covariance_of(GaussianField(Exponential()).sampler(space))
    # Conditioning on 30 neighbours drops long links: the worst of a million covariances is off by 0.036, as the
    # manual says. The mean shows a fault that the maximum would hide.
    assert 1e-8 < np.abs(found - exact).max() < 0.04
    assert np.abs(found - exact).mean() < 0.003
    assert found.diagonal() == pytest.approx(1, rel=0.01)
    a, b = space.cells[:, :2].T
    assert found[a, a] + found[b, b] - 2 * found[a, b] == pytest.approx(2 - 2 * exact[a, b], rel=0.01)


def test_matern_has_its_closed_form():
    r = np.linspace(0, 3, 20)
    assert Matern(smoothness=1.5).correlation(r) == pytest.approx((1 + 3**0.5 * r) * np.exp(-(3**0.5) * r))


def test_samples_depend_on_seed_and_index_alone():
    space = Space.p1(*unit_square(5))
    sampler = GaussianField(mean=lambda x: 100 * x[:, 0]).sampler(space)
    many = draw(sampler, 3, range(10))
    assert draw(sampler, 3, [7])[0] == pytest.approx(many[7], abs=1e-12)
    assert np.abs(draw(sampler, 4, [7])[0] - many[7]).max() > 0.1
    assert np.abs(many - 100 * space.coordinates[:, 0]).max() < 5


def test_joint_laws_are_independent_and_have_their_marginals():
    laws = {"k": LogNormal(GaussianField()), "a": Uniform(2, 5), "b": Normal(1, 3), "c": Thresholded(Normal(), 3, 12)}
    space = Space.product({name: interval(4) if name == "k" else Space.parameters([name]) for name in laws})
    samples = draw(Joint(laws).sampler(space), 0, range(2000))
    k, a, b, c = np.log(samples[:, 0]), *samples[:, 5:].T
    assert min(kstest(k, "norm").pvalue, kstest(a, "uniform", (2, 3)).pvalue, kstest(b, "norm", (1, 3)).pvalue) > 0.01
    assert set(c) == {3, 12}
    assert np.abs(np.corrcoef([k, a, b, c]) - np.eye(4)).max() < 0.08


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x, y: 1 - 5 * np.abs(x - y)[..., 0] ** 2, "not positive semi-definite"),
        (lambda x, y: np.sum(x - y), "axis=-1"),
    ],
)
def test_bad_kernels_are_refused(kernel, message):
    with pytest.raises(InputError, match=message):
        GaussianField(kernel).sampler(interval(20))
