"""Carries samples between the spaces of two versions of a problem, whose meshes and saved times may differ."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.interpolate import make_interp_spline

from lightning_dlrom.spaces import Array, Field, Space
from lightning_dlrom.spaces.cells import Cells
from lightning_dlrom.spaces.evaluation import transfer

Carrier = Callable[[Array], Array]
"""Maps flat rows of one space to those of another."""


def carrier(source: Space, target: Space) -> Carrier:
    """Interpolation in time and in space. Raises InputError if the fields or the domains differ.

    >>> carrier(Space.finite_volumes(4), Space.finite_volumes(2))(np.array([[1.0, 3.0, 4.0, 8.0]])).round(12)
    array([[2., 6.]])
    """
    in_time: Carrier = np.asarray
    if source.times is not None and target.times is not None and not np.array_equal(source.times, target.times):
        in_time, source = _to_times(source, target.times), source.state_space().over(target.times)
    if _are_alike(source, target):
        return in_time
    matrix = transfer(replace(source, fields={name: _smooth(field) for name, field in source.fields.items()}), target)
    return lambda rows: in_time(rows) @ matrix.T


def carrier_of_inputs(source: Space, target: Space) -> Carrier:
    """The same, within the range that each field has in its row: a positive coefficient has to stay positive."""
    carry = carrier(source, target)
    names = source.fields if source.fields.keys() == target.fields.keys() else target.fields

    def bounded(rows: Array) -> Array:
        result = np.array(carry(rows), order="C")
        for old, name in zip(source.fields.values(), names, strict=True):
            values, dofs = rows[:, old.dofs.ravel()], target.fields[name].dofs.ravel()
            result[:, dofs] = result[:, dofs].clip(values.min(axis=1)[:, None], values.max(axis=1)[:, None])
        return target.filled(result)

    return bounded


def _are_alike(source: Space, target: Space) -> bool:
    """Whether values can stay as they are. That serves any element, even one that has no point values."""
    is_reordered = source.fields.keys() == target.fields.keys() and list(source.fields) != list(target.fields)
    return source.digest == target.digest and len(source.fields) == len(target.fields) and not is_reordered


def _smooth(field: Field) -> Field:
    """Cell averages as values at the cells' centres, to be joined linearly. Steps would be an order less accurate."""
    if field.degree != 0 or not field.nodes.shape[1] or Cells.of(field).dimension < field.nodes.shape[1]:
        return field
    return Field(field.dofs, field.nodes) if np.ptp(field.nodes, axis=0).all() else field


def _to_times(space: Space, times: Array) -> Carrier:
    """A spline through the saved states, evaluated at other times."""
    assert space.times is not None
    count = len(space.times)
    weights = make_interp_spline(space.times, np.eye(count), k=min(3, count - 1))(times)
    by_time = np.empty(space.size, int)
    for ours, theirs in zip(space.fields.values(), space.state_space().over(space.times).fields.values(), strict=True):
        by_time[theirs.dofs] = ours.dofs
    return lambda rows: (weights @ rows[:, by_time].reshape(len(rows), count, -1)).reshape(len(rows), -1)
