"""What users' arrays leave unsaid: which axis counts the samples."""

from itertools import product

import numpy as np

from lightning_dlrom.data.readers.source import Source, end_axes, solid, some
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.meshes import holds


def _axes(source: Source, chosen: int | None) -> list[int]:
    """The axes that could count a source's samples."""
    dimensions = len(source.shape)
    if chosen is not None and not -dimensions <= chosen < dimensions:
        raise InputError(f"{source.name} has {dimensions} axes, so its sample axis cannot be {chosen}.")
    return end_axes(source) if chosen is None else [chosen % dimensions]


def sample_axes(
    inputs: Source, outputs: Source, chosen: tuple[int | None, int | None], dofs: set[int]
) -> tuple[int, int]:
    """The sample axis of the inputs and of the outputs.

    Args:
        inputs: The inputs.
        outputs: The outputs.
        chosen: The axes that the user gave, if any.
        dofs: Sizes that the mesh or mass matrix allows for an output, if there is one.

    Returns:
        The two axes. If there is no choice they may differ in length, since names may yet pair the samples.
    """
    candidates = list(product(_axes(inputs, chosen[0]), _axes(outputs, chosen[1])))
    if len(candidates) == 1:
        return candidates[0]
    pairs = [(a, b) for a, b in candidates if inputs.shape[a] == outputs.shape[b]]
    if not pairs:
        raise counts_differ(inputs, outputs)
    fitting = [
        (a, b) for a, b in pairs if any(holds(outputs.shape[:b] + outputs.shape[b + 1 :], size) for size in dofs)
    ]
    pairs = fitting or pairs
    counts = {inputs.shape[a] for a, _ in pairs}
    # Two arrays of one shape match both ways. Samples come first by convention, unless the values say otherwise.
    if len(pairs) == len(counts) == 2 and pairs[0] == candidates[0] and not all(map(_in_columns, (inputs, outputs))):
        return pairs[0]
    if len(pairs) > 1:
        raise _ambiguous(_shapes(inputs, outputs))
    return pairs[0]


def _shapes(inputs: Source, outputs: Source) -> str:
    return f"{inputs.name} has shape {inputs.shape} and {outputs.name} has shape {outputs.shape}"


def _ambiguous(shapes: str) -> InputError:
    return InputError(
        f"The sample axis is ambiguous: {shapes}. Settle it with --data.inputs_axis and --data.outputs_axis "
        "(0 for samples in rows, -1 for samples in columns)."
    )


def counts_differ(inputs: Source, outputs: Source) -> InputError:
    """The refusal of inputs and outputs that are not equally many, with the axis that would make them so, if any."""
    remedy = "Give one output for each input."
    for role, source, other in (("inputs", inputs, outputs), ("outputs", outputs, inputs)):
        counts = {other.shape[axis] for axis in end_axes(other)}
        inner = [axis for axis, n in enumerate(source.shape) if n in counts and axis not in end_axes(source)]
        if source.cases is not None:
            remedy = f"The cases are {some(source.cases)}. Give one for each row, or name them in a column `file`."
        elif inner and source.axis is None:
            remedy = f"If axis {inner[0]} of {source.name} counts the samples, pass --data.{role}_axis {inner[0]}."
    return InputError(f"The counts of samples differ: {_shapes(inputs, outputs)}. {remedy}")


def facing(source: Source, other: Source, chosen: int | None) -> Source:
    """A source of several keys as it is, or turned, whichever has the chosen sample axis or the other's count."""
    if source.turned is None:
        return source
    if chosen is not None:
        return source.turned if chosen else source
    counts = {other.shape[axis] for axis in end_axes(other)}
    first, last = source.shape[0] in counts, source.turned.shape[1] in counts
    if first and last and source.shape[0] == source.turned.shape[1]:
        raise _ambiguous(f"the arrays of {source.name} are square")
    return source.turned if last and not first else source


def matching_axis(source: Source, shape: tuple[int, ...], preferred: int) -> int:
    """The sample axis of a source whose samples should have a known shape."""
    is_open = source.axis is None and not source.labels
    ends = {0, *end_axes(source), len(source.shape) - 1} if is_open else end_axes(source)
    axes = sorted(ends, key=lambda axis: (axis != preferred, axis))
    return next((a for a in axes if solid(source.shape[:a] + source.shape[a + 1 :]) == solid(shape)), axes[0])


def roughness(rows: Array) -> float:
    """About 1 if neighbouring rows are independent, and near 0 if they are alike."""
    spread = rows.var(axis=0).sum()
    return (
        float((np.diff(rows, axis=0) ** 2).mean(axis=0).sum() / (2 * spread)) if len(rows) > 1 and spread > 0 else 1.0
    )


def _in_columns(source: Source) -> bool:
    """Whether the values run smoothly along the first axis and jump along the last, as columns of fields do."""
    corner = np.atleast_1d(np.squeeze(source.array[tuple(slice(64) for _ in source.shape)])).astype(float)
    first, last = (roughness(np.moveaxis(corner, axis, 0).reshape(corner.shape[axis], -1)) for axis in (0, -1))
    return first < 0.25 and last > 0.6
