"""An array that a user gave, before and after its sample axis is known."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_dlrom.data.readers.lazy import along, as_run, check_numeric
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import BLOCK_VALUES
from lightning_dlrom.spaces import Array, Indices, Space

MAX_SAMPLES = 10**7
MAX_DOFS = 10**8
MAX_VALUES = 10**12
# As many sample numbers as fit in a line of a message.
MAX_LISTED = 10
# As many letters of names as fit in two lines.
MAX_LETTERS = 160


@dataclass(frozen=True)
class Source:
    """An array that may still be on disk.

    Attributes:
        array: Anything with `shape`, `dtype` and NumPy's indexing along one axis.
        name: What messages call it.
        axis: The sample axis, if the format settles it.
        space: The space of a sample, if the file has a mesh.
        columns: The names of the columns, if it is a table with a header.
        table: Whether it is a table of text.
        labels: The columns that name samples and hold no data: for each header, the text in every row.
        notes: What the reader left out or decided, each as a short phrase that the run prints.
        doubtful_header: Whether the first row, which `array` holds, could as well be pandas' column numbers.
        cases: The name of each sample's file or group, if each has its own.
        variables: If the key listed several, the source of each. A sample has theirs end to end.
        turned: The same variables with their last axes counting the samples, if those agree too.
        key: The name of the one array that the user picked from a file, without its groups.
        points_move: Whether some samples have the cells of `space`, but their points elsewhere.
        points: Then the points of each sample, by sample, point and coordinate; None if they move within a sample too.
    """

    array: Any
    name: str
    axis: int | None = None
    space: Space | None = None
    columns: list[str] | None = None
    table: bool = False
    labels: dict[str, list[str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    doubtful_header: bool = False
    cases: list[str] | None = None
    variables: dict[str, "Source"] = field(default_factory=dict)
    turned: "Source | None" = None
    key: str | None = None
    points_move: bool = False
    points: Any = None

    def __post_init__(self) -> None:
        check_numeric(self.array.dtype, self.name)
        shape = self.shape
        if not shape or not math.prod(shape):
            raise InputError(f"{self.name} has shape {shape}, which holds no samples. Check the file and its key.")
        if math.prod(shape) > MAX_VALUES:
            raise InputError(
                f"{self.name} has shape {shape}, beyond the limit of {MAX_VALUES:.0e} values. Use a subset."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return tuple(int(length) for length in self.array.shape)


def end_axes(source: Source) -> list[int]:
    """The axes that could count a source's samples: the first that is longer than 1, and the last."""
    if source.axis is not None:
        return [source.axis % len(source.shape)]
    if source.labels:
        return [0]
    long = [axis for axis, length in enumerate(source.shape) if length > 1]
    return sorted({long[0], len(source.shape) - 1} & set(long)) if long else [0]


def choose_key(file: object, key: str | None, keys: Iterable[str]) -> str:
    """The key asked for, or the only one."""
    present = sorted(keys)
    if key is None and len(present) == 1:
        return present[0]
    if key is not None and key.lstrip("/") in present:
        return key.lstrip("/")
    problem = f"holds {len(present)} arrays" if key is None else f"has no key {key!r}"
    raise InputError(f"{file} {problem}. Name one as FILE:KEY; the keys are: {some(present, MAX_LETTERS) or 'none'}.")


class Samples:
    """The samples of one or more sources, end to end, each with its sample axis moved first.

    Attributes:
        shape: The shape of one sample.
    """

    def __init__(self, parts: list[tuple[Source, int]]) -> None:
        self.parts = [(source, axis % len(source.shape)) for source, axis in parts]
        self.starts = np.cumsum([0] + [source.shape[axis] for source, axis in self.parts])
        shapes = [source.shape[:axis] + source.shape[axis + 1 :] for source, axis in self.parts]
        self.shape, self.name = shapes[0], parts[0][0].name
        for (source, _), shape in zip(self.parts, shapes, strict=True):
            if solid(shape) != solid(self.shape):
                raise InputError(
                    f"Samples of {source.name} have shape {shape}, but those of {self.name} have {self.shape}. "
                    "Test samples must be on the training mesh."
                )
        if len(self) > MAX_SAMPLES or math.prod(self.shape) > MAX_DOFS:
            raise InputError(
                f"{self.name} has {len(self)} samples of {math.prod(self.shape)} values, beyond the limits of "
                f"{MAX_SAMPLES:.0e} samples and {MAX_DOFS:.0e} values. Check the sample axis, or use a subset."
            )

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, indices: Indices) -> Array:
        blocks = []
        for (source, axis), start, stop in zip(self.parts, self.starts, self.starts[1:], strict=False):
            here = (indices >= start) & (indices < stop)
            if here.any():
                try:
                    block = source.array[along(axis, as_run(indices[here] - start))]
                except (OSError, RuntimeError) as error:
                    raise InputError(f"Cannot read {source.name}: it is damaged ({error}). Write it again.") from error
                # A copy is made only of what is not yet float64 in C order, or belongs to someone else.
                block = np.require(np.moveaxis(block, axis, 0) if axis else block, np.float64, ("C", "O", "W", "E"))
                blocks.append((here, block.reshape(len(block), -1)))
        if len(blocks) == 1:
            return blocks[0][1]
        rows = np.empty((len(indices), math.prod(self.shape)))
        for here, block in blocks:
            rows[here] = block
        return rows

    def blocks(self) -> Iterable[Indices]:
        """The indices of all samples, a block at a time."""
        size = max(1, BLOCK_VALUES // math.prod(self.shape))
        return (np.arange(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def not_finite(self) -> Indices:
        """The samples that hold NaN or infinity."""
        return np.concatenate([block[~np.isfinite(self[block]).all(axis=1)] for block in self.blocks()])

    def check_finite(self, remedy: str = "Remove those samples from inputs and outputs, or mend them.") -> None:
        """Refuse NaN and infinity, naming the samples."""
        if len(bad := self.not_finite()):
            part = int(np.searchsorted(self.starts, bad[0], side="right")) - 1
            local = bad[bad < self.starts[part + 1]] - self.starts[part]
            raise InputError(
                f"{self.parts[part][0].name} has NaN or infinity in sample {listed(local)} (counting from 0). {remedy}"
            )


class Selection(Samples):
    """Some samples, given by their increasing numbers."""

    def __init__(self, samples: Samples, numbers: Indices) -> None:
        self.samples, self.numbers = samples, numbers
        super().__init__(samples.parts)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, indices: Indices) -> Array:
        return self.samples[self.numbers[indices]]


def listed(numbers: Indices) -> str:
    """The first numbers of a list, for a message."""
    rest = len(numbers) - MAX_LISTED
    return ", ".join(map(str, numbers[:MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def some(names: Sequence[object], letters: int = MAX_LETTERS // 3) -> str:
    """The first names of a list that fit in so many letters, for a message.

    >>> some(["alpha", "beta", "gamma"], 12)
    'alpha, beta and 1 more'
    """
    texts = [str(name)[:MAX_LETTERS] for name in names[:letters]]
    count = max(1, int((np.cumsum([len(text) + 2 for text in texts]) - 2 <= letters).sum()))
    return ", ".join(texts[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")


def solid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape without its axes of length 1."""
    return tuple(length for length in shape if length != 1)
