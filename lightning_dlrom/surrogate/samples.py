"""Between samples as users hold them, and the flat rows that networks take."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_dlrom.errors import InputError
from lightning_dlrom.surrogate.names import order_of

if TYPE_CHECKING:
    from lightning_dlrom.spaces import Space


class Samples:
    """How the inputs or the solutions of a surrogate are laid out.

    Args:
        state: Their space, as `Space.state` gives it.
        noun: What errors call one.
        columns: The names of a table's columns in training, if it had any.
    """

    def __init__(self, state: dict[str, Any], noun: str, columns: list[str] | None = None) -> None:
        self.state, self.noun, self.columns = state, noun, columns
        self.shape = tuple(state["shape"])
        self.size, self.masked = math.prod(self.shape), state.get("masked")

    @cached_property
    def space(self) -> "Space":
        """Their space. It needs SciPy, which a plain query should not have to import."""
        from lightning_dlrom.spaces import Space

        return Space.from_state(self.state)

    def flat(self, value: Any) -> tuple[Any, tuple[int, ...]]:
        """A flat batch of floats, as a tensor or an array like the one given, and the batch's own shape."""
        if isinstance(value, dict):
            rows, leading = self._joined(value)
            return self.filled(as_floats(rows, self.noun)), leading
        if type(value) is not np.ndarray and not isinstance(value, Tensor):
            value = self._in_order(value)
        value = as_floats(value, self.noun)
        leading = self._leading(tuple(value.shape))
        return self.filled(value.reshape(-1, self.size)), leading

    def shaped(self, rows: Any, leading: tuple[int, ...]) -> Any:
        """The inverse of `flat`: samples in their shape, and NaN at masked points. An array is changed in place."""
        if self.masked is not None:
            rows = rows.clone() if isinstance(rows, Tensor) else rows
            rows[:, self.masked] = math.nan
        shape = leading + self.shape
        return rows.reshape(shape) if shape else rows[0, 0]

    def named(self, rows: Any, leading: tuple[int, ...]) -> dict[str, Any]:
        """Flat rows as the dict that `flat` takes: a number or a flat field for each sample, by name."""
        dofs = {name: self._dofs(name) for name in self.state["fields"]}
        return {
            name: rows[:, own].reshape(leading + ((len(own),) if len(own) > 1 else ()))[()]
            for name, own in dofs.items()
        }

    def filled(self, rows: Any) -> Any:
        """Flat rows as the network knows them: each masked point has the value of its stand-in."""
        if self.masked is not None:
            rows = rows.clone() if isinstance(rows, Tensor) else rows.copy()
            rows[:, self.masked] = rows[:, self.state["stand_ins"]]
        return rows

    def _dofs(self, name: str) -> Any:
        return np.sort(self.state["fields"][name]["dofs"], axis=None)

    def _in_order(self, value: Any) -> Any:
        """A data frame's values, by the names of its columns; anything else as it is."""
        given = list(getattr(value, "columns", ()))
        if given and all(isinstance(name, str) for name in given) and self.columns:
            return np.asarray(value)[:, order_of(self.columns, given, f"The {self.noun}")]
        return value

    def _joined(self, named: Mapping[str, Any]) -> tuple[Any, tuple[int, ...]]:
        """The rows and the batch's shape of fields by name, whose batches broadcast."""
        names, values = list(self.state["fields"]), list(named.values())
        order = order_of(names, list(map(str, named)), f"The {self.noun}")
        devices = [value.device for value in values if isinstance(value, Tensor)]
        device = max(devices, key=lambda each: each.type != "cpu", default=None)  # The accelerator, if any is there.
        dofs, pieces = [self._dofs(name) for name in names], []
        for name, own, place in zip(names, dofs, order, strict=True):
            piece = values[place]
            piece = piece if isinstance(piece, Tensor) else torch.from_numpy(np.array(piece, np.float64))
            if len(own) == 1 and (piece.ndim < 2 or piece.shape[-1] > 1):
                piece = piece[..., None]
            if piece.shape[-1:] != (len(own),):
                raise InputError(
                    f"{self.noun.capitalize()} {name!r} needs {len(own)} values a sample; got {tuple(piece.shape)}."
                )
            pieces.append(piece.to(device or "cpu"))
        try:
            batch = np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
        except ValueError:
            counts = ", ".join(f"{name} {tuple(x.shape[:-1])}" for name, x in zip(names, pieces, strict=True))
            raise InputError(f"The batches differ in shape: {counts}. Give one value of each, or as many.") from None
        rows = torch.cat([piece.expand(*batch, -1) for piece in pieces], dim=-1).reshape(-1, self.size)
        rows = rows[:, np.argsort(np.concatenate(dofs))]
        return rows.numpy() if device is None else rows, batch

    def _leading(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """The batch axes of an array of samples."""
        sample = self.shape
        if given[len(given) - len(sample) :] == sample:
            return given[: len(given) - len(sample)]
        # Axes of length 1 carry no order, so they may be added or left out.
        solid = tuple(length for length in sample if length != 1)
        for axes in (0, 1):
            if tuple(length for length in given[axes:] if length != 1) == solid:
                return given[:axes]
        raise InputError(
            f"The {self.noun} has shape {given}, but this surrogate takes one sample of shape {sample} or a batch of "
            f"shape (N, {', '.join(map(str, sample))}). For another mesh of the same domain, use its `on` method."
        )


def as_floats(value: Any, noun: str) -> Any:
    """A tensor of floats from a tensor; from all else an array of floats that torch can share."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise InputError(f"The {noun} must be real numbers, not complex ones.")
        return value if value.is_floating_point() else value.float()
    if type(value) is not np.ndarray:
        value = np.asarray(value.astype(float).filled(np.nan) if hasattr(value, "filled") else value)
    if value.dtype.kind not in "fiub":
        raise InputError(f"The {noun} must be real numbers, not {value.dtype}.")
    value = np.asarray(value, np.float32 if value.dtype == np.float32 else np.float64, order="C")
    # Torch takes neither read-only arrays nor negative strides, which NumPy allows on an axis of length 1.
    return value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy()


def vectors(value: Any, length: int, noun: str) -> tuple[Any, tuple[int, ...]]:
    """One vector or a batch as rows of floats, and the batch's own shape."""
    value = as_floats(value, noun)
    if value.shape[-1:] != (length,):
        raise InputError(
            f"The {noun} have shape {tuple(value.shape)}, but this surrogate takes {length} of them for each sample: "
            f"the shape ({length},), or (N, {length}) for a batch."
        )
    return value.reshape(-1, length), tuple(value.shape[:-1])
