"""Arrays whose values stay in their files until they are indexed."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Indices

Index = tuple[Any, ...]
"""One entry for each axis: a slice, or on at most one axis an array of increasing numbers."""

ALL = slice(None)
# So many values stay in the processor's cache between being read and being converted.
PIECE = 2**19


class Lazy(ABC):
    """An array that is read a part at a time. It takes slices, and increasing numbers along one axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def _read(self, index: Index) -> Any:
        """The values at an index that has an entry for each axis."""

    def __getitem__(self, index: Any) -> Any:
        return self._read(spelled_out(index if isinstance(index, tuple) else (index,), len(self.shape)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[...], dtype)


def spelled_out(index: Index, rank: int) -> Index:
    """An index with an entry for each of `rank` axes, and no `...`.

    >>> spelled_out((..., 0), 2)
    (slice(None, None, None), 0)
    """
    at = next((i for i, entry in enumerate(index) if entry is ...), len(index))
    before, after = index[:at], index[at + 1 :]
    return (*before, *[ALL] * (rank - len(before) - len(after)), *after)


def shape_at(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    """The shape of the part of an array that an index takes."""
    entries = zip(shape, index, strict=True)
    return tuple(len(range(length)[entry] if isinstance(entry, slice) else entry) for length, entry in entries)


def as_run(numbers: Indices) -> slice | Indices:
    """Numbers as a slice if each follows the last, since files are read much faster so."""
    is_run = len(numbers) and (np.diff(numbers) == 1).all()
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if is_run else numbers


def along(axis: int, entry: Any) -> Index:
    """The index that takes `entry` along one axis."""
    return (ALL,) * axis + (entry,)


def in_pieces(array: Any, index: Index) -> Any:
    """`array[index]`. Single precision becomes double a few rows at a time, which is about twice as fast."""
    # A chunk would be unpacked again for each piece.
    is_contiguous = getattr(array, "chunks", "unknown") is None
    if not (is_contiguous and array.dtype == np.float32 and index and isinstance(index[0], slice)):
        return array[index]
    block, rows = np.empty(shape_at(array.shape, index)), range(array.shape[0])[index[0]]
    count = max(1, PIECE * len(rows) // max(1, block.size))
    for start in range(0, len(rows), count):
        piece = rows[start : start + count]
        block[start : start + count] = array[piece.start : piece.stop : piece.step, *index[1:]]
    return block


class Reopened(Lazy):
    """An array of a file that is open only while it is read, so that its owner can open it too."""

    def __init__(self, opened: Callable[[], AbstractContextManager[Any]], like: Any) -> None:
        self.opened, self.shape, self.dtype = opened, tuple(like.shape), like.dtype

    def _read(self, index: Index) -> Any:
        with self.opened() as array:
            return in_pieces(array, index)


class KeptOpen(Reopened):
    """The same for a file that is slow to open. It stays open from its first read until the array is dropped."""

    @cached_property
    def _array(self) -> Any:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(self.opened())

    def _read(self, index: Index) -> Any:
        return in_pieces(self._array, index)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}


class Transposed(Lazy):
    """An array with its axes reversed."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, tuple(array.shape[::-1]), array.dtype

    def _read(self, index: Index) -> Any:
        return self.array[index[::-1]].T


class Sliced(Lazy):
    """`array[cut]`, where `cut` has a number or a forward slice for each axis."""

    def __init__(self, array: Any, cut: Index) -> None:
        self.array, self.dtype = array, array.dtype
        self.kept = [range(length)[entry] for length, entry in zip(array.shape, cut, strict=True)]
        self.shape = tuple(len(kept) for kept in self.kept if isinstance(kept, range))

    def _read(self, index: Index) -> Any:
        entries, inner, dropped = iter(index), [], []
        for axis, kept in enumerate(self.kept):
            if isinstance(kept, int):
                inner.append(slice(kept, kept + 1))
                dropped.append(axis)
            elif isinstance(entry := next(entries), slice):
                inner.append(slice(kept[entry].start, kept[entry].stop, kept[entry].step))
            else:
                inner.append(kept.start + kept.step * entry)
        return self.array[tuple(inner)].squeeze(tuple(dropped))


class Reordered(Lazy):
    """The entries `order` of an array along one axis. Where `order` is −1, an entry is NaN."""

    def __init__(self, array: Any, axis: int, order: Indices) -> None:
        self.array, self.axis, self.order, self.dtype = array, axis, order, np.dtype(np.float64)
        self.shape = (*array.shape[:axis], len(order), *array.shape[axis + 1 :])

    def _read(self, index: Index) -> Any:
        wanted = self.order[index[self.axis]]
        increasing, places = np.unique(wanted.clip(0), return_inverse=True)
        block = self.array[(*index[: self.axis], as_run(increasing), *index[self.axis + 1 :])]
        block = np.take(np.asarray(block, self.dtype), places, self.axis)
        block[along(self.axis, wanted < 0)] = np.nan
        return block


class Stacked(Lazy):
    """Arrays of one shape along a new first axis.

    Args:
        names: What messages call each.
        opened: Gives the array of a number, for the length of a `with` block.
    """

    def __init__(self, names: Sequence[object], opened: Callable[[int], AbstractContextManager[Any]]) -> None:
        self.names, self.opened, self.dtype = names, opened, np.dtype(np.float64)
        with opened(0) as first:
            check_numeric(first.dtype, names[0])
            self.shape = (len(names), *first.shape)

    def _read(self, index: Index) -> Any:
        numbers, inner = np.arange(len(self.names))[index[0]], index[1:]
        block = np.empty(shape_at(self.shape, index))
        for place, number in enumerate(numbers.tolist()):
            with self.opened(number) as array:
                check_numeric(array.dtype, self.names[number])
                check_shape(array.shape, self.names[number], self.shape[1:], self.names[0])
                block[place] = array[inner]
        return block


class Joined(Lazy):
    """The samples of several arrays, flattened and laid end to end.

    Args:
        arrays: Each array with its sample axis.
        samples_last: Whether the result has its samples in columns.
    """

    def __init__(self, arrays: list[tuple[Any, int]], samples_last: bool) -> None:
        self.arrays, self.samples_last, self.dtype = arrays, samples_last, np.dtype(np.float64)
        count = arrays[0][0].shape[arrays[0][1]]
        width = sum(int(np.prod(array.shape)) for array, _ in arrays) // count
        self.shape = (width, count) if samples_last else (count, width)

    def _read(self, index: Index) -> Any:
        samples, values = index[::-1] if self.samples_last else index
        blocks = [np.moveaxis(array[along(axis, samples)], axis, 0) for array, axis in self.arrays]
        rows = np.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)[:, values]
        return rows.T if self.samples_last else rows


def check_numeric(dtype: Any, name: object) -> None:
    """Refuse what is not real numbers."""
    dtype = np.dtype(dtype)
    if dtype.kind in "fiub":
        return
    if dtype.kind == "c" or set(dtype.names or ()) in ({"real", "imag"}, {"r", "i"}):
        raise InputError(f"{name} is complex. Stack its real and imaginary parts as two channels.")
    kind = "text" if dtype.kind in "SU" else "records" if dtype.names else f"{dtype} values"
    raise InputError(f"{name} holds {kind}, not numbers. Save one numeric array with a sample axis.")


def check_shape(shape: tuple[int, ...], name: object, expected: tuple[int, ...], first: object) -> None:
    """Refuse a case whose shape is not that of the first."""
    if shape != expected:
        raise InputError(
            f"{name} has shape {shape}, but {first} has {expected}. Put all cases on one mesh and one set of times, "
            "or name only the cases with a pattern such as 'u_*'."
        )
