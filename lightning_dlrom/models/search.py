"""Settles by held-out error what the user has left open of the default architecture: transforms, family and size."""

import math
import time
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from lightning_dlrom.assessment.scores import score, sizes
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.models.architectures import Request
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.family import Family
from lightning_dlrom.models.kernel_fit import KernelFit, best_kernel
from lightning_dlrom.models.narrowing import UNNOTICED
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.models.pointwise import Pointwise
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.models.stepper import Stepper
from lightning_dlrom.models.transforms import kernel_transforms, with_transforms
from lightning_dlrom.models.trials import Partner, Trial, fold_sets, has_time, race
from lightning_dlrom.reduction import Basis, is_best_centred
from lightning_dlrom.snapshots import USUAL_RANK, Snapshots

if TYPE_CHECKING:
    from lightning_dlrom.models.compressed import Compressed

# The families that enter the trials. The first candidate of the first is taken if there are none.
FAMILIES: list[type[Family]] = [Dense, Operator, Stepper, Pointwise]

# The least score that float32 networks reached on any development problem. Below it a kernel needs no rival.
NETWORKS_FLOOR = 2e-4
# A network still adds to a kernel's accuracy while its own error is within this factor of the kernel's.
STILL_HELPS = 2.0
# The most that a nonlinear decoder gained on POD at the same n, on the development problems, while φ still mattered.
DECODER_GAIN = 5.0
# A network between two bases gives at most so many modes. A subclass's reach at least this tail.
MOST_MODES, LARGEST_TAIL = 2 * USUAL_RANK, 0.01

OPTION = "--model.architecture.family"
NO_TRIALS_RAN = "the options or the limits leave no trials"


def search(architecture: "Compressed", snapshots: Snapshots, request: Request) -> Prepared:
    """Choose the transforms, tune the kernel, and let the families of networks try to beat it.

    Args:
        architecture: What the user has set. Those options are kept, and a given family has no rivals.
        snapshots: The set. Only its training and validation splits are read.
        request: n, if it is given, and the Trainer's limits.

    Returns:
        The winner, with the weights that its trial reached.
    """
    architecture, choices = with_transforms(architecture, snapshots, request)
    contest = _Contest(architecture, snapshots, request, choices)
    if architecture.given_family is None and architecture.leaves_size_open and has_time(snapshots, request.limits):
        prepared = contest.by_trials()
    else:
        prepared = contest.unopposed(NO_TRIALS_RAN)
    return replace(prepared, choices={**choices, **prepared.choices})


@dataclass
class _Contest:
    """The kernel and the families on one set. Each figure is computed once, and only if the outcome needs it.

    Attributes:
        choices: The record, which has the transforms already.
    """

    architecture: "Compressed"
    snapshots: Snapshots
    request: Request
    choices: Choices

    def by_trials(self) -> Prepared:
        """The network that wins the race, or the kernel alone if none can add to it."""
        if self.kernel_error <= max(NETWORKS_FLOOR, self.projection_error / DECODER_GAIN) and self.kernel_competes:
            return self._without_winner()
        families = {_described(family): family for family in self.families}
        candidates = {name: partial(self._prepared, family) for name, family in families.items()}
        to_beat = STILL_HELPS * max(self.kernel_error, self.projection_error) if self.kernel_competes else math.inf
        partner = Partner(self.kernel, self.kernel_error) if self.request.narrows and self.architecture.kernel else None

        start = time.perf_counter()
        best, trials = race(candidates, self.sets, self.request.loss, self.request.limits, to_beat, partner)
        seconds = time.perf_counter() - start
        if not trials:  # Time ran out before the first round, so nothing is known of the networks.
            return replace(self.unopposed(NO_TRIALS_RAN), trial_seconds=seconds)
        self._record_trials(trials, seconds)
        if best is None:
            return replace(self._without_winner(), trial_seconds=seconds)
        self.choices["reduced_map"] = Choice(families[best.name].label, "it did best in the trials", OPTION)
        return replace(best.prepared, kernel=self.kernel, trial_seconds=seconds)

    def unopposed(self, why: str) -> Prepared:
        """The family that the user gave, or else the first that applies."""
        family = self.families[0]
        if self.architecture.given_family is None:
            self.choices["reduced_map"] = Choice(family.label, why, OPTION)
        return replace(self._prepared(family, self.snapshots), kernel=self.kernel if self.request.narrows else None)

    def _without_winner(self) -> Prepared:
        """Where no network would help, the fit takes one step, unless it has an autoencoder to train."""
        if self.kernel_competes and self.projection_error >= self.kernel_error:
            return self.unopposed("at this n the autoencoder is the limit")
        prepared = self.unopposed("no network can add to the kernel")
        if not self.kernel_competes or self.request.limits.counts_steps:
            return prepared
        plan = replace(prepared.plan, steps=1, trains=False, reason="no network would add to the kernel")
        return replace(prepared, plan=plan)

    def _prepared(self, family: Family, some: Snapshots) -> Prepared:
        if self.request.narrows:
            return self.architecture.built_wide(some, min(self.n, some.count("train")), self.request.dtype, family)
        return self.architecture.built(some, self.n, self.request.dtype, family)

    def _record_trials(self, trials: list[Trial], seconds: float) -> None:
        scores = {"kernel": self.kernel_error, **{trial.name: trial.scores[-1] for trial in trials}}
        why = f"held-out errors as shares of the solutions' spread, after {seconds:.0f} s"
        self.choices["trials"] = Choice({name: _rounded(value) for name, value in scores.items()}, why, OPTION)

    @cached_property
    def families(self) -> list[Family]:
        """The one that the user gave, or all that apply."""
        if given := self.architecture.given_family:
            return [given]
        every = [each for kind in FAMILIES for each in kind.candidates(self.snapshots)]
        return [family for family in every if self.request.narrows or not family.needs_free_n]

    @cached_property
    def sets(self) -> list[Snapshots]:
        """The folds on which networks are compared."""
        return fold_sets(self.snapshots)

    @cached_property
    def kernel(self) -> KernelFit:
        """The closed-form candidate."""
        transforms = kernel_transforms(self.architecture, self.snapshots, self.choices)
        return best_kernel(self.snapshots, transforms, self.request.dtype, self.request.loss.floor)

    @cached_property
    def kernel_error(self) -> float:
        """Its score on the networks' folds."""
        return self.kernel.score(self.request.loss.floor, len(self.sets))

    @property
    def kernel_competes(self) -> bool:
        """Whether it may stand in for φ. It knows nothing of a subclass's own loss."""
        return bool(self.architecture.kernel) and self.request.loss.trains_reduced_map and not self.request.is_extended

    @cached_property
    def n(self) -> int:
        """The given n, or the modes whose tail goes unnoticed beside the kernel's error, and at least those to 1%."""
        if self.request.latent_dim is not None:
            return self.request.latent_dim
        least = self.families[0].least_modes
        spectrum = self._basis(max(least, MOST_MODES)).spectrum
        noticed = int((spectrum.tails > min(UNNOTICED * self.kernel_error, LARGEST_TAIL)).sum())
        n = min(spectrum.rank, max(least, noticed))
        if not self.request.narrows:
            why = "with more, the closed-form kernel would be no more accurate"
            self.choices["latent_dim"] = Choice(n, why, "--model.latent_dim")
        return n

    @cached_property
    def projection_error(self) -> float:
        """The score of n modes on validation, if n is fixed before training. Where it is the larger, any φ will do."""
        if self.request.narrows:
            return 0.0
        outputs, basis = self.snapshots.outputs, self._basis(self.n)
        u = next(outputs.blocks("val"))
        return score(sizes(outputs, u - basis.project(u)), sizes(outputs, u), self.request.loss.floor)

    def _basis(self, rank: int) -> Basis:
        outputs = self.snapshots.outputs
        return Basis.fit(outputs, rank, centred=is_best_centred(outputs, self.kernel.amplitude))


def _rounded(error: float) -> float | str:
    """Three digits of an error. JSON has no infinity."""
    return float(f"{error:.3g}") if math.isfinite(error) else "diverged"


def _described(family: Family) -> str:
    """A family's name, with the arguments that are not its defaults."""
    known = fields(family) if hasattr(family, "__dataclass_fields__") else ()  # type: ignore[arg-type]
    changed = [
        f"{each.name} {getattr(family, each.name)}" for each in known if getattr(family, each.name) != each.default
    ]
    return f"{family.label} ({', '.join(changed)})" if changed else family.label
