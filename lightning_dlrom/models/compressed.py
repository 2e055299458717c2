"""The default architecture: small networks between two POD bases."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import nn

from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.assessment.errors import is_worse, projection
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.architectures import Architecture, Request
from lightning_dlrom.models.autoencoder import Kind, autoencoder, chosen_kind, follows_parameters, linear_autoencoder
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.family import Family, ReducedMap, Task
from lightning_dlrom.models.features import TrainVal
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.models.search import search
from lightning_dlrom.nn.bases import SquaredNorm
from lightning_dlrom.nn.dense import Chart, InverseChart, Trailing
from lightning_dlrom.nn.local import Beside
from lightning_dlrom.nn.networks import Codec, Networks, NetworksThroughEncoder, NetworksWithoutAutoencoder
from lightning_dlrom.reduction import Basis, all_lean_one_way, is_best_centred
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.training.limits import NO_TRIALS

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

    The autoencoder starts as the POD projection. An argument that is left as None is chosen by held-out error.

    Args:
        width: Of the hidden layers of the autoencoder and of a dense reduced map.
        depth: Hidden layers of the decoder and of a dense reduced map.
        input_rank: Modes of the input.
        output_rank: Modes that the decoder ends in.
        local: A convolutional reduced map, or None for a dense one. "auto" leaves the family to trials.
        kernel: Whether a closed-form kernel may stand in for the reduced map or correct it; or "always".
        family: Any family of reduced maps, in place of what `local` gives. There are then no trials.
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

    chooses_latent_dim = True

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in (self.width, self.depth, self.input_rank, self.output_rank)):
            raise InputError(f"Widths, depths and ranks must be at least 1: {self}.")
        if self.amplitude and self.centred:
            raise InputError("An amplitude needs a basis that is not centred. Leave out one of the two.")

    @property
    def given_family(self) -> Family | None:
        """The family that the user has named, if any."""
        return self.family or (None if self.local == "auto" else self.local or Dense())

    @property
    def leaves_size_open(self) -> bool:
        """Whether the user has left the dense map alone. Whoever sizes it means to have it."""
        return self.width is None and self.depth == Compressed.depth and self.input_rank is None

    def inputs_of(self, snapshots: Snapshots) -> Side:
        """The inputs, with the logarithm taken as asked; by default of those that are positive and skewed."""
        inputs = snapshots.inputs
        return inputs.unskewed if self.logarithm is None else inputs.logarithms if self.logarithm else inputs

    def search(self, snapshots: Snapshots, request: Request) -> Prepared:
        if self.amplitude and not all_lean_one_way(snapshots.outputs):
            raise InputError("An amplitude needs solutions that all point about the same way. Leave it out.")
        return search(self, snapshots, request)

    def prepare(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Prepared:
        return self.search(snapshots, Request(latent_dim, dtype, Loss(), NO_TRIALS, is_extended=False))

    def built(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype, family: Family) -> Prepared:
        """One candidate, with an autoencoder that is trained at this n."""
        task, encoder, decoder = self._task(snapshots, latent_dim, dtype, family)
        return self._joined(task, encoder, decoder, family.build(task))

    def built_wide(self, snapshots: Snapshots, modes: int, dtype: torch.dtype, family: Family) -> Prepared:
        """One candidate whose n is left to the last stage. It gives so many POD coefficients, or a whole field."""
        rank = self.output_rank or modes
        wide = replace(self, output_rank=rank, autoencoder="closure", fall_back=False)
        task, encoder, decoder = wide._task(snapshots, rank, dtype, family)
        phi = family.build(task)
        if (coding := phi.coding) is None:
            prepared = wide._joined(task, encoder, decoder, phi)
        else:
            codec = Codec(phi.transform, coding.from_solution, coding.to_solution, task.basis.frame.weights)
            joined_by = phi.joined_by if phi.joined_by is not Networks else NetworksWithoutAutoencoder
            networks = joined_by(nn.Identity(), nn.Identity(), phi.network, SquaredNorm(), coding.size)
            prepared = Prepared(codec, networks.to(dtype), phi.plan, {})
        return replace(prepared, plan=replace(prepared.plan, narrows=True))

    def _task(
        self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype, family: Family
    ) -> tuple[Task, nn.Module, nn.Module]:
        """All that φ is built on, with the encoder and the decoder."""
        choices: Choices = {}
        outputs, parametric = snapshots.outputs, follows_parameters(snapshots, latent_dim)
        amplitude = bool(self.amplitude)
        basis = self._basis(snapshots, latent_dim, amplitude, family, choices)
        coefficients = TrainVal.of(basis.analysis(torch.float64), outputs)
        chart = Chart(coefficients.train, amplitude)
        kind = self.autoencoder or chosen_kind(latent_dim, basis.rank, parametric, choices)
        encoder, decoder = autoencoder(kind, chart, latent_dim, parametric, self.width, self.depth)

        task = Task(
            snapshots,
            self.inputs_of(snapshots),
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
        return task, encoder, decoder

    def _joined(self, task: Task, encoder: nn.Module, decoder: nn.Module, phi: ReducedMap) -> Prepared:
        """The three networks between the fixed maps of a POD basis."""
        basis, dtype, n = task.basis, task.dtype, task.latent_dim
        if phi.coding is not None:
            # The kernel correction reads the input's leading modes from the front of what φ is given.
            to_features, features = task.features()
            network = nn.Sequential(Trailing(features.size), phi.network, phi.coding.to_basis(basis))
            plan = replace(phi.plan, kernel_features=features.size)
            phi = ReducedMap(Beside(to_features, phi.transform), network, plan, NetworksThroughEncoder)
        linear = None
        if self.fall_back:
            linear = linear_autoencoder(InverseChart(task.chart)(task.targets.train), task.chart.gain, n).to(dtype)
        maps = phi.transform, basis.analysis(torch.float64), basis.synthesis(dtype)
        codec = Codec(*maps, basis.frame.weights, basis.frame.offset, linear)
        networks = phi.joined_by(encoder, decoder, phi.network, SquaredNorm(), n)
        return Prepared(codec, networks.to(dtype), self._with_kernel(phi.plan), task.choices)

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
    chooses_latent_dim = False

    @property
    def given_family(self) -> Family:
        return super().given_family or Dense()

    def advised(self, advice: Advice) -> int:
        # A linear decoder cannot use the nonlinear bounds.
        errors = advice.held_out_errors
        near_least, far_below = NEAR_LEAST_ERROR * errors[-1], advice.tolerance / BELOW_TOLERANCE
        return int((errors > max(near_least, far_below)).sum()) + 1

    def _modes(self, snapshots: Snapshots, n: int, centred: bool) -> tuple[Basis, str]:
        return Basis.fit(snapshots.outputs, n, centred=centred), "a linear decoder has n modes"
