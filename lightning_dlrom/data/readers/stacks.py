"""Rows that arrive one at a time, gathered into an array that need not fit in memory."""

import tempfile
from collections.abc import Iterable
from typing import IO

import numpy as np

from lightning_dlrom.errors import StorageError
from lightning_dlrom.snapshots import IN_MEMORY_BYTES
from lightning_dlrom.spaces import Array


class Stack:
    """Arrays of one shape along a new first axis. They go to a temporary file if they are too large for memory."""

    def __init__(self) -> None:
        self._held: list[Array] = []
        self._file: IO[bytes] | None = None
        self._shape: tuple[int, ...] = ()

    def append(self, row: Array) -> None:
        """Add one."""
        self._held.append(row)
        self._shape = row.shape
        # Stacking needs room for a second copy.
        if self._file is not None or 2 * len(self._held) * row.nbytes > IN_MEMORY_BYTES:
            self._write()

    def _write(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (`array` closes it)
            self._file.writelines(np.ascontiguousarray(row, np.float64).data for row in self._held)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot keep the snapshots in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with "
                "room."
            ) from error
        self._held.clear()

    def array(self) -> Array:
        """All of them. Call it once, at the end."""
        if self._file is None:
            return np.array(self._held)
        with self._file:
            return np.memmap(self._file, np.float64, "r").reshape(-1, *self._shape)


def stacked(rows: Iterable[Array]) -> Array:
    """Arrays of one shape as one array."""
    stack = Stack()
    for row in rows:
        stack.append(row)
    return stack.array()


class ShapeStack:
    """The points of each snapshot of a series. It holds nothing while none has moved, as in most series."""

    def __init__(self) -> None:
        self._stack: Stack | None = None
        self._n_unmoved = 0

    def append(self, moved: Array | None, reference: Array) -> None:
        """Add a snapshot's points: the `moved` ones, or if there are none those of the reference mesh."""
        if self._stack is None:
            if moved is None:
                self._n_unmoved += 1
                return
            self._stack = Stack()
            for _ in range(self._n_unmoved):
                self._stack.append(reference)
        self._stack.append(reference if moved is None else moved)

    def array(self) -> Array | None:
        """The points by snapshot; None if none has moved."""
        return None if self._stack is None else self._stack.array()
