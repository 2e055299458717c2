"""Divides a space into one field for each variable, so that each is scaled, learnt and reported in its own unit."""

import math
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lightning_dlrom.data.readers.source import solid
from lightning_dlrom.data.sizes import MAX_CHANNELS, Sizes, are_variables, interleaved, scalars_at_ends, stacked
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Field, Indices, Space

Fields = dict[str, Field]

# The components of one vector, such as a slender beam's displacement, may differ by this factor.
VECTOR_FACTOR = 50.0
# The most scalars that each get a field of their own.
MAX_SCALAR_FIELDS = 256
FORMS = "one, axis=K, interleaved=K, or lengths such as p=81,u=162"


def find_fields(space: Space, sizes: Sizes, columns: list[str] | None, is_output: bool) -> tuple[Space, str]:
    """A space with the variables that some samples show.

    Args:
        space: What the shape of a sample suggests.
        sizes: The sizes of its dofs in those samples.
        columns: The names of the dofs, if they are the columns of a table.
        is_output: Whether it is the space of the outputs.

    Returns:
        The space, and a phrase that says how its fields were found.
    """
    found: tuple[Space, str] | None = None
    if space.element != "parameters" and len(solid(space.shape)) > 1:
        found = _by_axes(space, sizes)
    elif space.element in ("grid", "vector"):
        found = _in_flat(space, sizes, columns, is_output)
    if found is not None:
        return found
    return space, "no part differs abruptly in size" if len(space.fields) == 1 else "by the shape of a sample"


def stated_fields(space: Space, statement: str, option: str) -> Space:
    """A space with the fields that the user states in one of the `FORMS`."""
    if statement == "one":
        return space if len(space.fields) == 1 else _along(space, [])
    if not re.fullmatch(r"[^=,]+=-?\d+(,[^=,]+=-?\d+)*", statement):
        raise InputError(f"{option} cannot be {statement!r}. Give {FORMS}.")
    pairs = [(name.strip(), int(number)) for name, number in (part.split("=") for part in statement.split(","))]
    names, numbers = (list(column) for column in zip(*pairs, strict=True))
    rank = len(space.shape)
    if set(names) == {"axis"}:
        if all(-rank <= axis < rank and axis % rank != _mesh_axis(space) for axis in numbers):
            return _along(space, sorted({axis % rank for axis in numbers}))
    elif _mesh_axis(space) is None and min(numbers) > 0:
        if names == ["interleaved"] and space.size % numbers[0] == 0:
            return _interleaved(space, numbers[0])
        if sum(numbers) == space.size and len(set(names)) == len(names):
            return _pieces(
                space, dict(zip(names, np.split(np.arange(space.size), np.cumsum(numbers)[:-1]), strict=True))
            )
    raise InputError(
        f"{option} {statement} does not fit samples of shape {space.shape}. Axes count within a sample, lengths must "
        f"sum to {space.size}, and on a mesh the variables must lie along another axis than the mesh's."
    )


def _mesh_axis(space: Space) -> int | None:
    """The axis of a sample that counts the nodes of a mesh, if there is one."""
    field = space.field()
    return space.shape.index(len(field.nodes)) if field.cells is not None and len(field.nodes) in space.shape else None


def _slices(space: Space, axis: int) -> Indices:
    """The dofs of each slice along an axis, as rows."""
    return np.moveaxis(np.arange(space.size).reshape(space.shape), axis, 0).reshape(space.shape[axis], -1)


def _by_axes(space: Space, sizes: Sizes) -> tuple[Space, str] | None:
    """Variables along the axes of samples that have several."""
    mesh_axis, shape = _mesh_axis(space), space.shape
    if mesh_axis is None and space.element not in ("grid", "vector"):
        return None
    if mesh_axis is not None and len(space.fields) > 1:
        return None
    axes = []
    for axis in [axis for axis, length in enumerate(shape) if length > 1 and axis != mesh_axis]:
        may_be_vector = mesh_axis is not None and shape[axis] in (space.field().nodes.shape[1], 3)
        odd_one = shape.count(shape[axis]) == 1 and shape[axis] ** 2 < space.size
        short = mesh_axis is not None or shape[axis] < max(shape) or odd_one
        if are_variables(sizes, _slices(space, axis), short, VECTOR_FACTOR if may_be_vector else None):
            axes.append(axis)
    # The channels that the shape alone suggests stay channels.
    suggested = [a for a in range(len(shape)) if np.array_equal(_slices(space, a)[0], space.field().dofs.ravel())]
    if set(axes) <= set(suggested):
        return None
    axes = sorted({*axes, *(suggested if len(space.fields) > 1 else ())})
    return _along(space, axes), f"sizes differ abruptly along axis {' and '.join(map(str, axes))} of a sample"


def _along(space: Space, axes: list[int]) -> Space:
    """A field for each entry along some axes. The other axes keep their meaning."""
    mesh_axis, others = _mesh_axis(space), [axis for axis in range(len(space.shape)) if axis not in axes]
    lengths = [space.shape[axis] for axis in others]
    channels = np.arange(space.size).reshape(space.shape).transpose(*axes, *others).reshape(-1, math.prod(lengths))
    names = [f"channel {i}" for i in range(len(channels))] if axes else ["u"]
    if mesh_axis is None:
        fields = {name: _on_grid(dofs, solid(tuple(lengths))) for name, dofs in zip(names, channels, strict=True)}
        return replace(space, fields=fields)
    base, times = space.field(), math.prod(lengths[: others.index(mesh_axis)])
    fields = {
        name: replace(base, dofs=dofs.reshape(times, len(base.nodes), -1).transpose(0, 2, 1))
        for name, dofs in zip(names, channels, strict=True)
    }
    # The norm is a mean over times but a sum over fields.
    gram = space.gram * (len(base.dofs) / times)
    return replace(space, gram=gram, fields=fields, times=np.arange(times, dtype=float) if times > 1 else None)


def _on_grid(dofs: Indices, counts: tuple[int, ...]) -> Field:
    """A field on an even grid. A scalar has no position, and neither have values with more than three axes."""
    nodes = Space.grid(*counts).field().nodes if 0 < len(counts) <= 3 else np.empty((len(dofs), 0))
    return Field(dofs.reshape(1, 1, -1), nodes)


def _pieces(space: Space, parts: dict[str, Indices]) -> Space:
    return replace(space, fields={name: _on_grid(dofs, solid((len(dofs),))) for name, dofs in parts.items()})


def _interleaved(space: Space, count: int) -> Space:
    return _pieces(space, {f"channel {i}": np.arange(i, space.size, count) for i in range(count)})


def _in_flat(space: Space, sizes: Sizes, columns: list[str] | None, is_output: bool) -> tuple[Space, str] | None:
    """Variables within samples that have one axis."""
    dofs = np.arange(space.size)
    if columns and (parts := _by_names(columns)):
        return _pieces(space, parts), "by the names of the columns"
    if space.size > MAX_CHANNELS and (count := interleaved(sizes)):
        return _interleaved(space, count), f"sizes repeat every {count} values"
    if space.size <= MAX_SCALAR_FIELDS and are_variables(sizes, dofs[:, None], short=space.size <= MAX_CHANNELS):
        names = columns if columns and len(set(columns)) == space.size else [f"value {i}" for i in dofs]
        return _pieces(space, dict(zip(names, dofs[:, None], strict=True))), "single values differ abruptly in size"
    before, after = scalars_at_ends(sizes, any_size=not is_output)
    inner = dofs[before : space.size - after]
    ends = [*range(before + 1), *stacked(sizes, inner), *range(space.size - after, space.size + 1)]
    if len(ends) == 2:
        return None
    parts = {f"values {a} to {b - 1}" if b > a + 1 else f"value {a}": dofs[a:b] for a, b in pairwise(ends)}
    return _pieces(space, parts), "they lie end to end, and sizes change abruptly between them"


def _by_names(columns: list[str]) -> dict[str, Indices]:
    """The columns of each variable, if there are several: `p1` and `p(0.5)` are of one, and `lift` is another."""
    stems = np.array([re.sub(r"[-+]?\d[\d.]*([eE][-+]?\d+)?|[\W_]", "", name) for name in columns])
    parts = {stem: np.flatnonzero(stems == stem) for stem in dict.fromkeys(stems.tolist())}
    if not 1 < len(parts) <= MAX_SCALAR_FIELDS:
        return {}
    named: dict[str, Indices] = {}
    for stem, dofs in parts.items():
        # A few numbered columns, such as `sigma1` and `sigma2`, are scalars that need not be alike.
        few = len(dofs) <= MAX_CHANNELS // 2 and len({columns[i] for i in dofs}) == len(dofs)
        named |= {columns[i]: np.array([i]) for i in dofs} if few else {stem or "u": dofs}
    return named
