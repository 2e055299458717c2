"""The space of several keys at once, as in FILE:p,U."""

import math
from collections.abc import Callable
from dataclasses import replace

from lightning_dlrom.data.readers.source import Samples, Source, end_axes, solid
from lightning_dlrom.spaces import Array, Field, Indices, Space


class _Variable(Samples):
    """One variable of some samples, whose values start at `start`."""

    def __init__(self, samples: Samples, source: Source, start: int) -> None:
        self.samples, self.start = samples, start
        super().__init__([(source, end_axes(source)[0])])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, indices: Indices) -> Array:
        return self.samples[indices][:, self.start : self.start + math.prod(self.shape)]


def end_to_end(samples: Samples, space_of: Callable[[Samples], Space]) -> Space:
    """The spaces of some variables laid end to end, with fields that are named after their keys.

    Args:
        samples: Samples whose source has `variables`.
        space_of: Finds the space of one variable that is not a scalar.
    """
    parts: dict[str, Space] = {}
    fields: dict[str, Field] = {}
    start = 0
    for key, source in samples.parts[0][0].variables.items():
        variable = _Variable(samples, source, start)
        part = parts[key] = space_of(variable) if solid(variable.shape) else Space.parameters([key])
        for name, field in part.fields.items():
            fields[key if len(part.fields) == 1 else f"{key} {name}"] = replace(field, dofs=field.dofs + start)
        start += part.size
    whole = Space.product(parts)
    elements = {part.element for part in parts.values()} - {"parameters"}
    steps = {None if part.times is None else len(part.times) for part in parts.values()}
    return replace(
        whole,
        fields=fields,
        element=elements.pop() if len(elements) == 1 else whole.element,
        times=part.times if len(steps) == 1 else None,
    )
