"""POD-GPR (Guo and Hesthaven 2018): the kernel regression of POD coefficients, with no network."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Figures, measure, on_arrays
from lightning_dlrom.assessment.trust import calibrated
from lightning_dlrom.models.calibration import law_of
from lightning_dlrom.models.derived import learn_derived
from lightning_dlrom.models.features import applied
from lightning_dlrom.models.kernel_fit import LIKELY, CrossValidation, KernelFit, Transforms, level_chart, likeliest
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.transforms import with_rivals
from lightning_dlrom.nn.dense import InverseChart
from lightning_dlrom.nn.networks import PhysicalNetworks
from lightning_dlrom.reduction import Basis, is_best_centred
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.bottleneck import Bottleneck
from lightning_dlrom.training.limits import NO_TRIALS

# Modes stop at the round-off of their POD, or where more would take minutes.
TOLERANCE, OUTPUT_MODES = 1e-7, 512


@dataclass
class PODGPR:
    """Fits kernels by marginal likelihood, and picks one by cross-validation, as the default fit does.

    Args:
        latent_dim: POD modes; by default all above round-off, up to 512.
        tuning_size: The most snapshots that the hyperparameters are fitted to.
        max_centres: The most snapshots that the final predictor uses.
    """

    latent_dim: int | None = None
    tuning_size: int = LIKELY
    max_centres: int = 5000

    def fit(self, snapshots: Snapshots) -> tuple[Surrogate, Figures]:
        """Fit the kernel to a set.

        Args:
            snapshots: As `datamodule.load()` gives them.

        Returns:
            The surrogate with any derived outputs, and its validation errors from before that split joined its centres.
        """
        inputs, outputs, tuned = snapshots.inputs, snapshots.outputs, self._tuned(snapshots)
        size = (self.latent_dim, 0.0) if self.latent_dim else (OUTPUT_MODES, TOLERANCE)
        basis = Basis.fit(outputs, *size, centred=is_best_centred(outputs, tuned.amplitude))
        layers = (tuned.to_features, inputs), (basis.analysis(torch.float64), outputs)
        kept = torch.randperm(inputs.n_augmented, generator=torch.Generator().manual_seed(0))[: self.max_centres]
        x, y = (applied(layer, side, "train", augmented=True)[kept] for layer, side in layers)
        chart = level_chart(y, tuned.amplitude)

        encoder = nn.Sequential(basis.analysis(torch.float64), chart)
        decoder = nn.Sequential(InverseChart(chart), basis.synthesis(torch.float64))

        def regressing(x: Tensor, y: Tensor) -> PhysicalNetworks:
            phi = nn.Sequential(tuned.to_features, tuned.regression(x, y, chart(y)))
            return PhysicalNetworks(phi, encoder, decoder, basis.rank)

        networks = regressing(x, y)
        validated = networks.chain()
        apply = on_arrays(validated)
        validation = measure(snapshots, "val", {"rom": lambda mu, u: apply(mu)})["rom"]
        if len(x) < self.max_centres:
            x_val, y_val = (applied(layer, side, "val") for layer, side in layers)
            networks = regressing(torch.cat([x, x_val]), torch.cat([y, y_val]))
        network = networks.chain()
        made = calibrated(network, snapshots, method="POD-GPR", latent_dim=basis.rank)
        derived, _ = learn_derived(snapshots, network, validated, torch.float64, NO_TRIALS)
        bottleneck = Bottleneck.of(networks, inputs.take(inputs.splits["train"][:1]))
        return made.with_parts(derived=derived, bottleneck=bottleneck, law=law_of(snapshots)), validation

    def _tuned(self, snapshots: Snapshots) -> KernelFit:
        options = with_rivals(Transforms(snapshots.inputs.unskewed, amplitude=False), snapshots)
        validation, start = likeliest([CrossValidation(snapshots, each, torch.float64, Loss.floor) for each in options])
        return validation.likelier(start, self.tuning_size)
