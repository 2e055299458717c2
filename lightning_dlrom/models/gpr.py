"""POD-GPR (Guo and Hesthaven 2018): the kernel regression of POD coefficients, with no network."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Figures, measure, on_arrays
from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.models.features import TrainVal, applied, input_transform
from lightning_dlrom.models.kernel_tuning import PROFILES, by_likelihood
from lightning_dlrom.models.regression import Kernel
from lightning_dlrom.nn.dense import Chart, InverseChart
from lightning_dlrom.reduction import Basis, has_amplitude, is_best_centred
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.surrogate import Surrogate

# Modes stop at the round-off of their POD, or where more would take minutes.
TOLERANCE, INPUT_MODES, OUTPUT_MODES = 1e-7, 256, 512
# The most snapshots that rank the kernels, which then takes about a second.
RANKING_CENTRES = 1500


@dataclass(frozen=True)
class _Candidate:
    """A kernel for the coefficients y of a basis, in the coordinates of a chart."""

    kernel: Kernel
    basis: Basis
    chart: Chart
    y: TrainVal

    def error(self, x: TrainVal) -> float:
        """The mean error on validation and, since that may be tiny, at each training snapshot left out in turn."""
        centres, y = x.train[:RANKING_CENTRES], self.y.train[:RANKING_CENTRES]
        targets = self.chart(y)
        left_out = targets - self.kernel.left_out_residuals(centres, targets)
        predicted = torch.cat([left_out, self.kernel.fit(centres, targets)(x.val)])
        errors = InverseChart(self.chart)(predicted) - torch.cat([y, self.y.val])
        return float(errors.norm(dim=1).mean().nan_to_num(torch.inf))

    def network(self, to_features: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
        """Flat inputs to flat solutions, through the regression of y on features x."""
        regression = self.kernel.fit(x, self.chart(y))
        return nn.Sequential(to_features, regression, InverseChart(self.chart), self.basis.synthesis(torch.float64))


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
        to_features = input_transform(inputs.unskewed, INPUT_MODES, TOLERANCE, torch.float64, None, {})
        kept = torch.randperm(inputs.n_augmented, generator=torch.Generator().manual_seed(0))[: self.max_centres]
        x = TrainVal(applied(to_features, inputs, "train", True)[kept], applied(to_features, inputs, "val"))
        candidates = []
        for amplitude in sorted({False, has_amplitude(outputs)}):
            size = (self.latent_dim, 0.0) if self.latent_dim else (OUTPUT_MODES, TOLERANCE)
            basis = Basis.fit(outputs, *size, centred=is_best_centred(outputs, amplitude))
            analysis = basis.analysis(torch.float64)
            y = TrainVal(applied(analysis, outputs, "train", True)[kept], applied(analysis, outputs, "val"))
            chart = Chart(y.train, amplitude)
            chart.scale.fill_(1.0)  # The likelihood should weigh each mode as the error does.
            some = x.train[: self.tuning_size], chart(y.train[: self.tuning_size])
            candidates += [_Candidate(by_likelihood(*some, profile), basis, chart, y) for profile in PROFILES]
        best = min(candidates, key=lambda candidate: candidate.error(x))

        network = best.network(to_features, x.train, best.y.train)
        apply = on_arrays(network)
        validation = measure(snapshots, "val", {"rom": lambda mu, u: apply(mu)})["rom"]
        if len(x.train) < self.max_centres:
            network = best.network(to_features, torch.cat([x.train, x.val]), torch.cat([best.y.train, best.y.val]))
        latent_dim = self.latent_dim or best.basis.rank
        return calibrated(network, snapshots, method="POD-GPR", latent_dim=latent_dim), validation
