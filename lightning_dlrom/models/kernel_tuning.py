"""Ways to choose a kernel: quickly by its length alone or from a first fit's gradients, or by marginal likelihood."""

import math
from dataclasses import replace

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from lightning_dlrom.models.regression import Kernel, cholesky, spread
from lightning_dlrom.nn.kernels import KernelSum, Warp

# The most rows that learn the metric, and that search length and ridge: each then takes under a second.
METRIC_CENTRES, SEARCH_CENTRES = 1600, 1024
# These were set on the validation splits of the shipped recipes.
FIRST_SPREAD, SECOND_SPREAD, FIRST_RIDGE = 0.2, 0.15, 1e-9  # spreads of the rows, in the kernel's lengths
METRIC_POWER = 0.3  # the metric is this power of the gradients' covariance
MIXTURES = 4  # random mixtures of the outputs that estimate that covariance
# The search multiplies ridge or length by its step, for as long as the error falls below LEAST_GAIN of what it was.
RIDGE_STEP, LENGTH_STEP, MOST_STEPS, LEAST_GAIN = 30.0, 2.0, 6, 0.995

# The radial profiles that the likelihood is tried with. The first, of middling smoothness, compares transforms.
PROFILES = ("Matérn 5/2", "squared exponential", "inverse multiquadric", "Matérn 3/2")
# Features beyond this many share their hyperparameters: the snapshots could not tell them all.
MAX_SEPARATE = 40
# The likelihood sees the targets only through their products, so their leading singular vectors can stand for them.
TARGET_COLUMNS = 64
# These were set on the parametric sets of benchmarks/own_data.py.
LIKELY_SPREAD, EVALUATIONS = 0.7, 80
# Each kind of hyperparameter's first value, if not 0, and its range. All but shift and shear are logarithms.
START = {"bend": -1.5, "shift": 0.0, "linear": -2.0, "ridge": -12.0}
RANGES = {"scale": (-9, 4), "bend": (-3, 3), "shift": (-4, 4), "linear": (-12, 14), "ridge": (-32, 1), "shear": (-4, 4)}
# Weak pulls to the first values keep the warps straight, and the metric diagonal, unless the data ask for more.
PULLS = {"bend": 0.25, "shift": 0.25, "shear": 1.0}


def isotropic(x: Tensor, targets: Tensor) -> Kernel:
    """An inverse multiquadric in the rows' own distances, whose length and ridge have the least leave-one-out error."""
    return _descended(_first_guess(x), x[:SEARCH_CENTRES], targets[:SEARCH_CENTRES])


def _first_guess(x: Tensor) -> Kernel:
    return Kernel(torch.eye(x.shape[1]).to(x) * (FIRST_SPREAD / spread(x)), FIRST_RIDGE)


def by_gradients(x: Tensor, targets: Tensor) -> Kernel:
    """A kernel that is short along the directions in which the targets bend, and long in the others.

    Args:
        x: Float64 rows.
        targets: One row for each.

    Returns:
        An inverse multiquadric, whose length and ridge have the least leave-one-out error.
    """
    x, targets = x[:METRIC_CENTRES], targets[:METRIC_CENTRES]
    metric = _bending(_first_guess(x).fit(x, targets), x)
    second = Kernel(metric * (SECOND_SPREAD / spread(x @ metric)), FIRST_RIDGE)
    return _descended(second, x[:SEARCH_CENTRES], targets[:SEARCH_CENTRES])


def _bending(fit: KernelSum, x: Tensor) -> Tensor:
    """A power of the covariance of the fit's gradients over its centres x.

    This is the average gradient outer product (Radhakrishnan et al., Science 2024), without the mean gradient,
    which the kernel's linear term follows anyway. Random mixtures of the outputs stand in for whole Jacobians.
    """
    points, slopes, generator = x @ fit.metric, fit.kernel(x) ** 3, torch.Generator().manual_seed(0)
    mean = fit.weights.T @ (slopes.sum(dim=1, keepdim=True) * points - slopes @ points) / len(x)
    covariance = x.new_zeros(fit.metric.shape)
    for _ in range(MIXTURES):
        mixtures = torch.randn(fit.weights.shape, generator=generator, dtype=x.dtype)
        pulls = (mixtures @ fit.weights.T).mul_(slopes)
        gradients = (pulls @ points - pulls.sum(dim=1, keepdim=True) * points - mixtures @ mean) @ fit.metric.T
        covariance += gradients.T @ gradients
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp_min(1e-12 * values[-1]) ** METRIC_POWER if values[-1] > 0 else fit.metric


def _descended(kernel: Kernel, x: Tensor, targets: Tensor) -> Kernel:
    """Change the ridge and then the length by steps, as long as that lowers the leave-one-out error."""

    def error(trial: Kernel) -> float:
        return float(trial.left_out_residuals(x, targets).norm(dim=1).mean().nan_to_num(torch.inf))

    lowest = error(kernel)
    for longer, stiffer in ((1.0, RIDGE_STEP), (LENGTH_STEP, 1.0)):
        for sign in (1, -1):
            start = kernel
            for _ in range(MOST_STEPS):
                trial = replace(kernel, metric=kernel.metric / longer**sign, ridge=kernel.ridge * stiffer**sign)
                if not (found := error(trial)) < LEAST_GAIN * lowest:
                    break
                kernel, lowest = trial, found
            if kernel is not start:
                break
    return kernel


def by_likelihood(x: Tensor, targets: Tensor, profile: str) -> Kernel:
    """The likeliest kernel of a radial profile, with a warp for each feature and a metric that may mix them."""
    hyperparameters = _Hyperparameters(x, profile)
    first = {**START, "scale": math.log(LIKELY_SPREAD / spread(x))}
    return _likeliest(x, targets, hyperparameters, hyperparameters.filled(first))


def likelier(x: Tensor, targets: Tensor, start: Kernel) -> Kernel:
    """A kernel from `by_likelihood`, tuned further on these rows."""
    hyperparameters = _Hyperparameters(x, start.profile)
    return _likeliest(x, targets, hyperparameters, hyperparameters.of(start))


class _Hyperparameters:
    """A kernel for some rows as one vector. Its metric is diag(exp(scale)) (I + shear).

    Solutions often depend most on a ratio or a sum of parameters, which no length along an axis can express. The
    shear does. It has no diagonal, and is left out if there are more pairs of features than rows.
    """

    def __init__(self, x: Tensor, profile: str) -> None:
        count, features = x.shape
        self.profile, self.separate = profile, min(features, MAX_SEPARATE)
        self.owner = torch.arange(features).clamp_max(self.separate - 1)
        self.mixed = ~torch.eye(features, dtype=torch.bool) & (math.comb(features, 2) <= count)
        each = dict.fromkeys(("scale", "bend", "shift"), self.separate)
        self.counts = {**each, "linear": 1, "ridge": 1, "shear": int(self.mixed.sum())}
        self.kinds = [kind for kind, count in self.counts.items() for _ in range(count)]

    def filled(self, values: dict[str, float]) -> Tensor:
        """The vector with one value for each kind, or 0."""
        return torch.tensor([values.get(kind, 0.0) for kind in self.kinds], dtype=torch.float64)

    def kernel(self, vector: Tensor) -> Kernel:
        """The kernel that a vector stands for."""
        scales, bends, shifts, linear, ridge, shear = vector.split(list(self.counts.values()))
        mixing = torch.eye(len(self.owner)).to(vector).masked_scatter(self.mixed, shear)
        warp, weight = Warp(bends[self.owner].exp(), shifts[self.owner]), linear[0].exp()
        return Kernel(scales[self.owner, None].exp() * mixing, ridge[0].exp(), self.profile, warp, weight, weight)

    def of(self, kernel: Kernel) -> Tensor:
        """The inverse of `kernel`."""
        assert kernel.warp is not None
        scales = kernel.metric.diagonal()
        each = torch.stack([scales.log(), kernel.warp.bends.log(), kernel.warp.shifts])[:, : self.separate]
        weights = scales.new_tensor([float(kernel.linear), float(kernel.ridge)]).log()
        return torch.cat([each.flatten(), weights, (kernel.metric / scales[:, None])[self.mixed]])


def _likeliest(x: Tensor, targets: Tensor, hyperparameters: _Hyperparameters, start: Tensor) -> Kernel:
    """The kernel under which the targets are likeliest, by L-BFGS from a vector of hyperparameters.

    It minimises log tr(TᵀK⁻¹T) + (log det K) / N, which is the negative log-likelihood of N rows of targets T
    at their best variance (Rasmussen and Williams 2006, §5.4).
    """
    left, values, _ = torch.linalg.svd(targets, full_matrices=False)
    targets = (left * values)[:, :TARGET_COLUMNS] / (values[0] + 1e-300)
    pulls, rest = hyperparameters.filled(PULLS) / len(x), hyperparameters.filled(START)

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        vector = torch.tensor(values, requires_grad=True)
        kernel = hyperparameters.kernel(vector)
        matrix = kernel.matrix(x)
        with torch.no_grad():
            factor = cholesky(matrix.clone(), kernel.ridge)
            solved = torch.cholesky_solve(targets, factor)
            misfit = (targets * solved).sum() + 1e-300
            value = misfit.log() + 2 * factor.diagonal().log().mean()
            slope = torch.cholesky_inverse(factor) / len(x) - solved @ solved.T / misfit  # with respect to K
        pull = pulls @ (vector - rest).square()
        (gradient,) = torch.autograd.grad((slope * matrix).sum() + slope.trace() * kernel.ridge + pull, vector)
        return float(value + pull.detach()), gradient.numpy()

    bounds, options = [RANGES[kind] for kind in hyperparameters.kinds], {"maxfun": EVALUATIONS}
    best = scipy.optimize.minimize(
        objective, start.numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return hyperparameters.kernel(torch.tensor(best.x))
