"""Whether a map reads its inputs in logarithms and splits a log-amplitude off its solutions, by held-out error."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.models.architectures import Request
from lightning_dlrom.models.held_out import CLEAR_GAIN
from lightning_dlrom.models.kernel_fit import CrossValidation, Transforms
from lightning_dlrom.models.kernel_tuning import MAX_SEPARATE
from lightning_dlrom.reduction import has_amplitude
from lightning_dlrom.snapshots import Snapshots

if TYPE_CHECKING:
    from lightning_dlrom.models.compressed import Compressed


def with_transforms(architecture: "Compressed", snapshots: Snapshots, request: Request) -> tuple["Compressed", Choices]:
    """The architecture with the logarithm and the amplitude that give a quick kernel its least held-out error."""
    choices: Choices = {}
    scores: dict[Transforms, float] = {}

    def error(option: "Compressed") -> float:
        if (transforms := Transforms(option.inputs_of(snapshots), bool(option.amplitude))) not in scores:
            validation = CrossValidation(snapshots, transforms, request.dtype, request.loss.floor, quick=True)
            scores[transforms] = validation.quick_score()
        return scores[transforms]

    def better(usual: "Compressed", other: "Compressed") -> tuple["Compressed", str]:
        why = f"a kernel's held-out error is {error(other) / (error(usual) or 1.0):.2g} times as large"
        if error(other) < CLEAR_GAIN * error(usual):
            return other, f"{why} this way"
        return usual, f"{why} the other way"

    given = architecture.given_family
    if architecture.amplitude is None and not architecture.centred:
        if given and not given.takes_amplitude():
            why = "this reduced map takes none"
        elif not has_amplitude(snapshots.outputs):
            why = "the solutions differ in more than size, or little in it"
        else:
            architecture, why = better(replace(architecture, amplitude=True), replace(architecture, amplitude=False))
        choices["log_amplitude"] = Choice(bool(architecture.amplitude), why, "--model.architecture.amplitude")
    if architecture.logarithm is None:
        is_logged = snapshots.inputs.unskewed.logged is not None
        why = "no input is positive"
        if snapshots.inputs.logarithms.logged is not None:
            architecture, why = better(architecture, replace(architecture, logarithm=not is_logged))
        taken = architecture.inputs_of(snapshots).logged is not None
        choices["input_logarithm"] = Choice(taken, why, "--model.architecture.logarithm")
    return architecture, choices


def kernel_transforms(architecture: "Compressed", snapshots: Snapshots, choices: Choices) -> Iterator[Transforms]:
    """The transforms that a fit has chosen or was given, and then their rivals for a kernel.

    Args:
        architecture: With or without what `with_transforms` has settled.
        snapshots: The set.
        choices: The fit's record. It has only those transforms that the user left open.
    """
    amplitude, logarithm = choices.get("log_amplitude"), choices.get("input_logarithm")
    if logarithm is not None and logarithm.value != (architecture.inputs_of(snapshots).logged is not None):
        architecture = replace(architecture, logarithm=logarithm.value)
    first = Transforms(
        architecture.inputs_of(snapshots), amplitude.value if amplitude else bool(architecture.amplitude)
    )
    return with_rivals(first, snapshots, logarithm is not None, amplitude is not None)


def with_rivals(
    first: Transforms, snapshots: Snapshots, any_logarithm: bool = True, any_amplitude: bool = True
) -> Iterator[Transforms]:
    """Some transforms, and then the others that are open to a kernel with a warp for each input.

    A warp can bend as a logarithm does, or less. So such a kernel may prefer what the quick one did not.
    """
    yield first  # Most kernels ask for no more, which saves a pass over the solutions.
    sides, amplitudes = [first.inputs], [first.amplitude]
    if any_logarithm and first.inputs.logged is not None and snapshots.inputs.space.size <= MAX_SEPARATE:
        sides.append(snapshots.inputs)
    if any_amplitude and has_amplitude(snapshots.outputs):
        amplitudes.append(not first.amplitude)
    yield from [Transforms(side, amplitude) for side in sides for amplitude in amplitudes][1:]
