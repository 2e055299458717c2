"""The default architecture: small networks between two POD bases."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.assessment.errors import is_worse, projection
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture
from lightning_dlrom.models.autoencoder import Kind, autoencoder, chosen_kind, follows_parameters, linear_autoencoder
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.family import Family, Task
from lightning_dlrom.models.features import TrainVal
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.dense import Chart
from lightning_dlrom.nn.networks import Codec
from lightning_dlrom.reduction import Basis, all_lean_one_way, has_amplitude, is_best_centred
from lightning_dlrom.snapshots import Side, Snapshots

# A fit takes the first of these that applies to its data and gives a reason to be preferred.
FAMILIES: list[type[Family]] = [LocalMap, Dense]

# The solutions' modes stop at this relative tail, a hundred times the round-off of float32.
OUTPUT_TOLERANCE = 1e-5
# The most modes: where n ≥ p, and elsewhere. Set on the validation splits of the shipped recipes.
PARAMETRIC_MODES, FIELD_MODES = 512, 96
MODES_PER_LATENT = 1.5
# With n < p, no decoder has been seen to gain this factor on the tail at n. Smaller modes are left out.
DECODER_GAIN = 50
# Further modes cost a linear decoder little. So POD-NN's n grows until the error is within this factor of the least
# that the snapshots allow, or this many times below the tolerance.
NEAR_LEAST_ERROR, BELOW_TOLERANCE = 1.5, 30


@dataclass
class Compressed(Architecture):
    """Projects inputs and outputs once on orthonormal bases, so that a step costs the same on any mesh.

    The autoencoder starts as the POD projection. An argument that is left as None is chosen from the snapshots.

    Args:
        width: Of the hidden layers of the autoencoder and of a dense reduced map.
        depth: Hidden layers of the decoder and of a dense reduced map.
        input_rank: Modes of the input.
        output_rank: Modes that the decoder ends in.
        local: A reduced map that is shared along a grid. "auto" takes one where a dense map would overfit.
        kernel: Whether a fit ends with a kernel correction of the reduced map where that clearly helps; or "always".
        family: Any family of reduced maps, in place of what `local` gives.
        autoencoder: "nonlinear"; "sharp", for few parameters that move a front; or "closure", whose encoder is POD.
        amplitude: Whether one latent number is the logarithm of the solution's size.
        centred: Whether the solutions' basis has their mean as its offset.
        logarithm: Whether positive inputs are read in logarithms.
        whiten: Whether the input's small modes are scaled up.
        fall_back: Whether POD replaces a trained autoencoder that is worse on validation.
    """

    width: int | None = None
    depth: int = 3
    input_rank: int | None = None
    output_rank: int | None = None
    local: LocalMap | Literal["auto"] | None = "auto"
    kernel: bool | Literal["always"] = True
    family: Family | None = None
    autoencoder: Kind | None = None
    amplitude: bool | None = None
    centred: bool | None = None
    logarithm: bool | None = None
    whiten: bool | None = None
    fall_back: bool = True

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.width, self.depth, self.input_rank, self.output_rank)):
            raise InputError(f"Widths, depths and ranks must be at least 1: {self}.")
        if self.amplitude and self.centred:
            raise InputError("An amplitude needs a basis that is not centred. Leave out one of the two.")

    def prepare(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Prepared:
        choices: Choices = {}
        outputs, parametric = snapshots.outputs, follows_parameters(snapshots, latent_dim)
        family = self._family(snapshots, latent_dim, choices)
        amplitude = self._amplitude(outputs, family, choices)
        basis = self._basis(snapshots, latent_dim, amplitude, family, choices)

        to_coefficients = basis.analysis(torch.float64)
        coefficients = TrainVal.of(to_coefficients, outputs)
        chart = Chart(coefficients.train, amplitude)
        kind = self.autoencoder or chosen_kind(latent_dim, basis.rank, parametric, choices)
        encoder, decoder = autoencoder(kind, chart, latent_dim, parametric, self.width, self.depth)

        task = Task(
            snapshots,
            self._inputs(snapshots.inputs, choices),
            latent_dim,
            basis,
            chart,
            coefficients.through(chart),
            sum(p.numel() for network in (encoder, decoder) for p in network.parameters()),
            dtype,
            self.width,
            self.depth,
            self.input_rank,
            self.whiten,
            choices,
        )
        phi = family.build(task)
        frame = basis.frame
        linear = linear_autoencoder(coefficients.train, amplitude, latent_dim).to(dtype) if self.fall_back else None
        codec = Codec(phi.transform, to_coefficients, basis.synthesis(dtype), frame.weights, frame.offset, linear)
        networks = phi.joined_by(encoder, decoder, phi.network, SquaredNorm(), latent_dim)
        return Prepared(codec, networks.to(dtype), self._with_kernel(phi.plan), choices)

    def rivals(self, snapshots: Snapshots, choices: Choices) -> dict[str, "Compressed"]:
        if "reduced_map" not in choices:
            return {}
        found = [kind.for_data(snapshots) for kind in FAMILIES if kind is not Dense]
        others = [family for family in found if family is not None and family.label != choices["reduced_map"].value]
        return {family.label: replace(self, family=family) for family in others}

    def _family(self, snapshots: Snapshots, latent_dim: int, choices: Choices) -> Family:
        if self.family is not None:
            return self.family
        if self.local != "auto":
            return self.local or Dense()
        applicable = filter(None, (kind.for_data(snapshots) for kind in FAMILIES))
        reasons = ((family, family.reason_to_prefer(snapshots, latent_dim)) for family in applicable)
        family, reason = next((family, reason) for family, reason in reasons if reason)
        choices["reduced_map"] = Choice(family.label, reason, "--model.architecture.family")
        return family

    def _inputs(self, inputs: Side, choices: Choices) -> Side:
        """The inputs, with the logarithm taken where that is asked for or helps."""
        if self.logarithm is not None:
            return inputs.in_logarithms() if self.logarithm else inputs
        taken = inputs.unskewed.logged is not None
        why = f"{'an' if taken else 'no'} input is positive and skewed"
        choices["input_logarithm"] = Choice(taken, why, "--model.architecture.logarithm")
        return inputs.unskewed

    def _amplitude(self, outputs: Side, family: Family, choices: Choices) -> bool:
        if self.amplitude and not all_lean_one_way(outputs):
            raise InputError("An amplitude needs solutions that all point about the same way. Leave it out.")
        if self.amplitude is not None or self.centred:
            return bool(self.amplitude)
        if not family.takes_amplitude():
            taken, why = False, "this reduced map takes none"
        elif has_amplitude(outputs):
            taken, why = True, "the solutions differ mostly in size"
        else:
            taken, why = False, "the solutions do not differ mostly in size"
        choices["log_amplitude"] = Choice(taken, why, "--model.architecture.amplitude")
        return taken

    def _basis(self, snapshots: Snapshots, n: int, amplitude: bool, family: Family, choices: Choices) -> Basis:
        """The solutions' basis. Unless the user says how to centre it, its first n modes are as good as POD's."""
        outputs = snapshots.outputs
        centred = is_best_centred(outputs, amplitude) if self.centred is None else self.centred
        basis, why_rank = self._modes(snapshots, n, centred)
        if self.output_rank is None:
            if (most := family.output_rank(n)) is not None and most < basis.rank:
                basis, why_rank = basis.truncated(most), "this reduced map has no use for more"
            choices["output_rank"] = Choice(basis.rank, why_rank, "--model.architecture.output_rank")
        if self.centred is not None:
            return basis

        why = "an amplitude needs no offset" if amplitude else f"{'no' if centred else 'some'} solutions vanish"
        leading = basis.truncated(n)
        if is_worse(snapshots, lambda mu, u: leading.project(u), projection(outputs, n)):
            basis = Basis.of_modes(outputs, *outputs.plain_pod(basis.rank))
            centred, why = False, "plain POD is better on validation"
        choices["centred_basis"] = Choice(centred, why, "--model.architecture.centred")
        return basis

    def _modes(self, snapshots: Snapshots, n: int, centred: bool) -> tuple[Basis, str]:
        """The basis that the decoder ends in, and why it has so many modes."""
        if self.output_rank is not None:
            if self.output_rank < n:
                raise InputError(f"output_rank {self.output_rank} is below latent_dim {n}. Raise it, or leave it out.")
            return Basis.fit(snapshots.outputs, self.output_rank, centred=centred), ""
        parametric = follows_parameters(snapshots, n)
        most = max(n, PARAMETRIC_MODES) if parametric else max(FIELD_MODES, int(MODES_PER_LATENT * n))
        basis = Basis.fit(snapshots.outputs, most, OUTPUT_TOLERANCE, n, centred)
        tails = basis.spectrum.tails
        if parametric or len(tails) <= n:
            return basis, f"all that the snapshots give down to a tail of {OUTPUT_TOLERANCE:g}, and at most {most}"
        within_reach = int(np.sum(tails > tails[n] / DECODER_GAIN))
        return basis.truncated(max(n, within_reach)), f"down to 1/{DECODER_GAIN} of the tail at n, and at most {most}"

    def _with_kernel(self, plan: Plan) -> Plan:
        if self.kernel == "always":
            return replace(plan, kernel_worthwhile=math.inf)
        return plan if self.kernel else replace(plan, kernel_features=0)


@dataclass
class PODNN(Compressed):
    """POD-NN (Hesthaven and Ubbiali 2018): a network to the coefficients of n POD modes, and no more decoder."""

    kernel: bool | Literal["always"] = False

    method = "POD-NN"

    def advised(self, advice: Advice) -> int:
        # A linear decoder cannot use the nonlinear bounds.
        errors = advice.held_out_errors
        near_least, far_below = NEAR_LEAST_ERROR * errors[-1], advice.tolerance / BELOW_TOLERANCE
        return int((errors > max(near_least, far_below)).sum()) + 1

    def _modes(self, snapshots: Snapshots, n: int, centred: bool) -> tuple[Basis, str]:
        return Basis.fit(snapshots.outputs, n, centred=centred), "a linear decoder has n modes"
