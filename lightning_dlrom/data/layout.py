"""What users' arrays leave unsaid: which axis counts the samples."""

import numpy as np

from lightning_dlrom.data.readers.source import Source, solid
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array
from lightning_dlrom.spaces.meshes import holds


def _axes(source: Source, chosen: int | None) -> list[int]:
    """The axes that could count a source's samples: the first or the last."""
    dimensions = len(source.shape)
    if chosen is not None and not -dimensions <= chosen < dimensions:
        raise InputError(f"{source.name} has {dimensions} axes, so its sample axis cannot be {chosen}.")
    if (known := source.axis if chosen is None else chosen) is not None:
        return [known % dimensions]
    return [axis for axis in sorted({0, dimensions - 1}) if source.shape[axis] > 1] or [0]


def sample_axes(
    inputs: Source, outputs: Source, chosen: tuple[int | None, int | None], dofs: set[int]
) -> tuple[int, int]:
    """The sample axis of the inputs and of the outputs.

    Args:
        inputs: The inputs.
        outputs: The outputs.
        chosen: The axes that the user gave, if any.
        dofs: Sizes that the mesh or mass matrix allows for an output, if there is one.
    """
    pairs = [
        (a, b)
        for a in _axes(inputs, chosen[0])
        for b in _axes(outputs, chosen[1])
        if inputs.shape[a] == outputs.shape[b]
    ]
    shapes = f"{inputs.name} has shape {inputs.shape} and {outputs.name} has shape {outputs.shape}"
    if not pairs:
        raise InputError(f"The counts of samples differ: {shapes}. Give one output for each input.")
    fitting = [
        (a, b) for a, b in pairs if any(holds(outputs.shape[:b] + outputs.shape[b + 1 :], size) for size in dofs)
    ]
    pairs = fitting or pairs
    counts = {inputs.shape[a] for a, _ in pairs}
    # Two arrays of one shape match both ways. Samples come first by convention, unless the values say otherwise.
    if len(pairs) == len(counts) == 2 and pairs[0] == (0, 0) and not all(map(_in_columns, (inputs, outputs))):
        return 0, 0
    if len(pairs) > 1:
        raise InputError(
            f"The sample axis is ambiguous: {shapes}. Settle it with --data.inputs_axis and --data.outputs_axis "
            "(0 for samples in rows, -1 for samples in columns)."
        )
    return pairs[0]


def matching_axis(source: Source, shape: tuple[int, ...], preferred: int) -> int:
    """The sample axis of a source whose samples should have a known shape."""
    axes = sorted({0, len(source.shape) - 1} if source.axis is None else {source.axis}, key=lambda a: a != preferred)
    return next((a for a in axes if solid(source.shape[:a] + source.shape[a + 1 :]) == solid(shape)), axes[0])


def roughness(rows: Array) -> float:
    """About 1 if neighbouring rows are independent, and near 0 if they are alike."""
    spread = rows.var(axis=0).sum()
    return (
        float((np.diff(rows, axis=0) ** 2).mean(axis=0).sum() / (2 * spread)) if len(rows) > 1 and spread > 0 else 1.0
    )


def _in_columns(source: Source) -> bool:
    """Whether the values run smoothly along the first axis and jump along the last, as columns of fields do."""
    corner = np.asarray(source.array[tuple(slice(64) for _ in source.shape)], float)
    first, last = (roughness(np.moveaxis(corner, axis, 0).reshape(corner.shape[axis], -1)) for axis in (0, -1))
    return first < 0.25 and last > 0.6
