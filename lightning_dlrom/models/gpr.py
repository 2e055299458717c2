"""POD-GPR (Guo and Hesthaven 2018): Gaussian process regression of POD coefficients."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Figures, measure, on_arrays
from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.models.reduction import Basis, applied, has_amplitude, input_reader
from lightning_dlrom.models.regression import cholesky
from lightning_dlrom.nn.dense import Chart, InverseChart
from lightning_dlrom.nn.kernels import FAMILIES, GaussianProcess
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.surrogate import Surrogate

# Features beyond this many share their hyperparameters: the snapshots could not tell them all.
MAX_SEPARATE = 40


@dataclass
class PODGPR:
    """Fits kernels by marginal likelihood, and picks one by its errors on left-out snapshots.

    Args:
        latent_dim: POD modes; by default all above round-off, up to 512.
        tuning_size: The most snapshots that the hyperparameters are fitted to.
        max_centres: The most snapshots that the final predictor uses.
    """

    latent_dim: int | None = None
    tuning_size: int = 500
    max_centres: int = 5000

    def fit(self, snapshots: Snapshots) -> tuple[Surrogate, Figures]:
        """The surrogate, and its validation errors from before the validation split joined its centres."""
        inputs, outputs = snapshots.inputs, snapshots.outputs
        reader = input_reader(inputs, 256, 1e-7, torch.float64)
        x, held_x = applied(reader, inputs, "train", True), applied(reader, inputs, "val")
        # Snapshots first, then their symmetric images, as far as there is room.
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: self.max_centres]
        x, candidates = x[order], []
        for gain in {False, has_amplitude(outputs)}:
            basis = Basis.fit(outputs, self.latent_dim or 512, 0.0 if self.latent_dim else 1e-7, gain=gain)
            packer = basis.analysis(torch.float64)
            y, held_y = applied(packer, outputs, "train", True)[order], applied(packer, outputs, "val")
            chart = Chart(y, gain)
            chart.scale.fill_(1.0)
            for process, noise in self._tuned(x[: self.tuning_size], chart(y[: self.tuning_size])):
                score = _left_out_error(process, noise, chart, x[:1500], y[:1500], held_x, held_y)
                candidates.append((score, process, noise, chart, basis, y, held_y))
        _, process, noise, chart, basis, y, held_y = min(candidates, key=lambda candidate: candidate[0])

        network = nn.Sequential(reader, process, InverseChart(chart), basis.synthesis(torch.float64))
        _condition(process, noise, x, chart(y))
        apply = on_arrays(network)
        validation = measure(snapshots, "val", {"rom": lambda mu, u: apply(mu)})["rom"]
        if len(x) < self.max_centres:
            _condition(process, noise, torch.cat([x, held_x]), chart(torch.cat([y, held_y])))
        latent_dim = self.latent_dim or basis.spectrum.rank
        return calibrated(network, snapshots, method="POD-GPR", latent_dim=latent_dim), validation

    def _tuned(self, x: Tensor, targets: Tensor) -> Iterator[tuple[GaussianProcess, float]]:
        spread = float(x.var(dim=0, correction=0).sum().sqrt()) or 1.0
        # The likelihood sees the targets only through their products, so few columns can stand for many.
        left, values, _ = torch.linalg.svd(targets, full_matrices=False)
        targets = (left * values)[:, :64] / (values[0] + 1e-300)
        for family in FAMILIES:
            process = GaussianProcess(family, torch.full((x.shape[1],), 0.7 / spread))
            yield process, _maximise_likelihood(process, x, targets)


def _maximise_likelihood(process: GaussianProcess, x: Tensor, targets: Tensor) -> float:
    """Fit the process's hyperparameters in place, and return its noise variance."""
    count, separate = x.shape[1], min(x.shape[1], MAX_SEPARATE)
    shared = torch.arange(count).clamp_max(separate - 1)
    start = [*process.log_scales[:separate].tolist(), *[-1.5] * separate, *[0.0] * separate, -2.0, -12.0]
    bounds = [(-9, 4)] * separate + [(-3, 3)] * separate + [(-4, 4)] * separate + [(-12, 14), (-32, 1)]
    prior = torch.tensor(start, dtype=torch.float64)
    del process.log_scales, process.log_bends, process.shifts, process.log_linear

    def assign(point: Tensor) -> None:
        process.log_scales, process.log_bends, process.shifts = point[:-2].reshape(3, separate)[:, shared]
        process.log_linear = point[-2]  # type: ignore[assignment]

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, requires_grad=True)
        assign(point)
        noise = point[-1].exp()
        with torch.no_grad():
            factor = cholesky(process.covariance(x, x), noise)
            inverse = torch.cholesky_inverse(factor)
            solved = torch.cholesky_solve(targets, factor)
            misfit = (targets * solved).sum() + 1e-300
            value = misfit.log() + 2 * factor.diagonal().log().mean()
            slope = inverse / len(x) - solved @ solved.T / misfit
        # A weak pull keeps the warps straight unless the data ask for a bend.
        pull = 0.25 * (point - prior)[separate:-2].square().sum() / len(x)
        ((slope * process.covariance(x, x)).sum() + slope.trace() * noise + pull).backward()
        assert point.grad is not None
        return float(value + pull.detach()), point.grad.numpy()

    best = scipy.optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 80}
    ).x
    assign(torch.tensor(best))
    for name in ("log_scales", "log_bends", "shifts", "log_linear"):
        setattr(process, name, nn.Parameter(getattr(process, name).clone(), requires_grad=False))
    return float(np.exp(best[-1]))


def _condition(process: GaussianProcess, noise: float, x: Tensor, targets: Tensor) -> Tensor:
    factor = cholesky(process.covariance(x, x), noise)
    process.centres, process.weights = x, torch.cholesky_solve(targets, factor)
    return factor


def _left_out_error(
    process: GaussianProcess, noise: float, chart: Chart, x: Tensor, y: Tensor, held_x: Tensor, held_y: Tensor
) -> float:
    """The mean error over the validation split and, since that may be tiny, each training snapshot left out in turn."""
    inverse = torch.cholesky_inverse(_condition(process, noise, x, chart(y)))
    left_out = chart(y) - process.weights / inverse.diagonal()[:, None]
    errors = InverseChart(chart)(torch.cat([left_out, process(held_x)])) - torch.cat([y, held_y])
    return float(errors.norm(dim=1).mean().nan_to_num(torch.inf))
