"""Settles by held-out error what the user has left open of the default architecture: transforms, family and size."""

import math
import time
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.models.architectures import Request
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.family import Family
from lightning_dlrom.models.held_out import CLEAR_GAIN, score, sizes
from lightning_dlrom.models.kernel_fit import CrossValidation, KernelFit
from lightning_dlrom.models.kernel_tuning import MAX_SEPARATE
from lightning_dlrom.models.narrowing import UNNOTICED
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.models.pointwise import Pointwise
from lightning_dlrom.models.preparation import Prepared
from lightning_dlrom.models.stepper import Stepper
from lightning_dlrom.models.trials import Partner, Trial, fold_sets, has_time, race
from lightning_dlrom.reduction import Basis, has_amplitude, is_best_centred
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


def search(architecture: "Compressed", snapshots: Snapshots, request: Request) -> Prepared:
    """Choose the transforms, tune the kernel, and let the families of networks try to beat it.

    Args:
        architecture: What the user has set. Those options are kept, and a given family has no rivals.
        snapshots: The set. Only its training and validation splits are read.
        request: n, if it is given, and the Trainer's limits.

    Returns:
        The winner, with the weights that its trial reached.
    """
    choices: Choices = {}
    architecture = _with_transforms(architecture, snapshots, request, choices)
    given, n = architecture.given_family, request.latent_dim
    families = [given] if given else [each for kind in FAMILIES for each in kind.candidates(snapshots)]
    if not request.narrows:
        families = [family for family in families if given or not family.needs_free_n]
    is_open = given is None and architecture.leaves_size_open and has_time(snapshots, request.limits)
    if n is not None and not is_open:
        return _recorded(architecture.built(snapshots, n, request.dtype, families[0]), choices, given, families[0])

    floor = request.loss.floor
    kernel = tuned_kernel(architecture, snapshots, request.dtype, floor, choices)
    sets = fold_sets(snapshots)
    error = kernel.score(floor, len(sets))
    if n is None:
        n = _enough_modes(snapshots, kernel, error, families[0].least_modes)
        if not request.narrows:
            why = "with more, the closed-form kernel would be no more accurate"
            choices["latent_dim"] = Choice(n, why, "--model.latent_dim")

    def prepare(family: Family, some: Snapshots) -> Prepared:
        if request.narrows:
            return architecture.built_wide(some, min(n, some.count("train")), request.dtype, family)
        return architecture.built(some, n, request.dtype, family)

    # At a given n the autoencoder's own error comes on top. Where that is the larger, any φ will do.
    projection = 0.0 if request.narrows else _projection_error(snapshots, n, kernel, floor)
    rival = (
        error if architecture.kernel and request.loss.trains_reduced_map and not request.is_extended else float("inf")
    )
    best, trials = None, list[Trial]()
    start = time.perf_counter()
    may_gain = rival > max(NETWORKS_FLOOR, projection / DECODER_GAIN)
    if is_open and may_gain:
        candidates = {_described(family): partial(prepare, family) for family in families}
        partner = Partner(kernel, error) if request.narrows and architecture.kernel else None
        best, trials = race(
            candidates, sets, request.loss, request.limits, STILL_HELPS * max(rival, projection), partner
        )
    seconds = time.perf_counter() - start

    family = families[0] if best is None else next(each for each in families if _described(each) == best.name)
    prepared = prepare(family, snapshots) if best is None else best.prepared
    if trials:
        scores = {"kernel": error, **{trial.name: trial.scores[-1] for trial in trials}}
        why = f"held-out errors as shares of the solutions' spread, after {seconds:.0f} s"
        choices["trials"] = Choice({name: _rounded(value) for name, value in scores.items()}, why, OPTION)
    # Where time ran out before the first round, nothing is known of the networks.
    is_beaten = is_open and best is None and (bool(trials) or not may_gain)
    if is_beaten and projection < rival < float("inf") and not request.limits.counts_steps:
        why = "no network would add to the kernel"
        prepared = replace(prepared, plan=replace(prepared.plan, steps=1, trains=False, reason=why))
    no_gain = "no network can add to the kernel" if projection < rival else "at this n the autoencoder is the limit"
    verdict = "it did best in the trials" if best else no_gain if is_beaten else None
    return replace(_recorded(prepared, choices, given, family, verdict), kernel=kernel, trial_seconds=seconds)


def tuned_kernel(
    architecture: "Compressed", snapshots: Snapshots, dtype: torch.dtype, floor: float, choices: Choices
) -> KernelFit:
    """The best kernel for the transforms that the choices record, or else that the architecture has."""
    amplitude = choices["log_amplitude"].value if "log_amplitude" in choices else architecture.amplitude
    was_logged = architecture.inputs_of(snapshots).logged is not None
    if "input_logarithm" in choices and choices["input_logarithm"].value != was_logged:
        architecture = replace(architecture, logarithm=not was_logged)
    sides = [architecture.inputs_of(snapshots)]
    if "input_logarithm" in choices and sides[0].logged is not None and snapshots.inputs.space.size <= MAX_SEPARATE:
        # A few parameters can each get a warp of their own, which may beat the logarithm that the quick kernel chose.
        sides.append(snapshots.inputs)
    fits = [CrossValidation(snapshots, side, bool(amplitude), dtype, quick=False).best(floor) for side in sides]
    return min(fits, key=lambda fit: fit.score(floor))


def _recorded(
    prepared: Prepared, choices: Choices, given: Family | None, family: Family, why: str | None = None
) -> Prepared:
    if given is None:
        choices["reduced_map"] = Choice(family.label, why or "the options or the limits leave no trials", OPTION)
    return replace(prepared, choices={**choices, **prepared.choices})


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


def _with_transforms(
    architecture: "Compressed", snapshots: Snapshots, request: Request, choices: Choices
) -> "Compressed":
    """The architecture with the logarithm and the amplitude that give a quick kernel its least held-out error."""
    scores: dict[tuple[int, bool], float] = {}

    def error(option: "Compressed") -> float:
        inputs, amplitude = option.inputs_of(snapshots), bool(option.amplitude)
        if (key := (id(inputs), amplitude)) not in scores:
            validation = CrossValidation(snapshots, inputs, amplitude, request.dtype, quick=True)
            scores[key] = validation.quick_score(request.loss.floor)
        return scores[key]

    def better(usual: "Compressed", other: "Compressed") -> tuple["Compressed", str]:
        why = f"a kernel's held-out error is {error(other) / (error(usual) or 1.0):.2g} times as large"
        if error(other) < CLEAR_GAIN * error(usual):
            return other, f"{why} this way"
        return usual, f"{why} the other way"

    given = architecture.given_family
    if architecture.amplitude is None and not architecture.centred:
        why = "this reduced map takes none" if given and not given.takes_amplitude() else None
        why = why or (
            None if has_amplitude(snapshots.outputs) else "the solutions differ in more than size, or little in it"
        )
        if why is None:
            architecture, why = better(replace(architecture, amplitude=True), replace(architecture, amplitude=False))
        choices["log_amplitude"] = Choice(bool(architecture.amplitude), why, "--model.architecture.amplitude")
    if architecture.logarithm is None:
        is_logged = snapshots.inputs.unskewed.logged is not None
        why = "no input is positive"
        if snapshots.inputs.logarithms.logged is not None:
            architecture, why = better(architecture, replace(architecture, logarithm=not is_logged))
        taken = architecture.inputs_of(snapshots).logged is not None
        choices["input_logarithm"] = Choice(taken, why, "--model.architecture.logarithm")
    return architecture


def _basis(snapshots: Snapshots, rank: int, kernel: KernelFit) -> Basis:
    return Basis.fit(snapshots.outputs, rank, centred=is_best_centred(snapshots.outputs, kernel.amplitude))


def _enough_modes(snapshots: Snapshots, kernel: KernelFit, error: float, least: int) -> int:
    """The modes whose tail goes unnoticed beside the kernel's error. A network may be better, so at least to 1%."""
    spectrum = _basis(snapshots, max(least, MOST_MODES), kernel).spectrum
    noticed = int((spectrum.tails > min(UNNOTICED * error, LARGEST_TAIL)).sum())
    return min(spectrum.rank, max(least, noticed))


def _projection_error(snapshots: Snapshots, n: int, kernel: KernelFit, floor: float) -> float:
    """The score of projecting the validation solutions on n modes."""
    outputs, basis = snapshots.outputs, _basis(snapshots, n, kernel)
    u = next(outputs.blocks("val"))
    return score(sizes(outputs, u - basis.project(u)), sizes(outputs, u), floor)
