"""Matching samples by what they are called: a column such as `file` or `case`, or the names of their files."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_dlrom.data.readers.case_names import Number, numbers_in
from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.spaces import Indices
from lightning_dlrom.surrogate.names import split_unit

MISSING = -1
# A column whose header has one of these words claims to identify the samples. Any other may be a remark or row number.
_IDENTIFYING = re.compile(
    r"(file(name)?|path|folder|dir(ectory)?|case|run|sample|snapshot|job|sim(ulation)?)(id|no)?|id"
)
# What pandas calls the index that it writes.
_INDEX_HEADERS = ("", "index", "unnamed 0")


def words(text: str) -> list[str]:
    """The words of a name, without its unit, whatever their case and the marks between them.

    >>> words("Inlet_velocity (m/s)")
    ['inlet', 'velocity']
    """
    return re.findall(r"[^\W_]+", split_unit(text)[0].casefold())


@dataclass(frozen=True)
class Label:
    """What each sample of a source is called.

    Attributes:
        header: The column that says so; None for the names of files or groups.
        cells: The text for each sample.
        owner: What messages call the source.
    """

    header: str | None
    cells: list[str]
    owner: str

    def __str__(self) -> str:
        return f"the names in {self.owner}" if self.header is None else f"column {self.name!r} of {self.owner}"

    @property
    def name(self) -> str:
        """What the user calls the column."""
        return self.header or "index"

    @property
    def identifies(self) -> bool:
        """Whether it claims to identify the samples."""
        return self.header is None or any(map(_IDENTIFYING.fullmatch, words(self.header)))

    @property
    def is_index(self) -> bool:
        """Whether it is the index of a DataFrame, which a shuffle or a sort leaves behind."""
        return self.header is not None and " ".join(words(self.header)) in _INDEX_HEADERS

    @property
    def is_mostly_distinct(self) -> bool:
        """Whether cells repeat only by way of exception, unlike a status or the case of a time step."""
        return 2 * len(set(self.cells)) > len(self.cells)

    @cached_property
    def numbers(self) -> list[Number]:
        """The numbers that differ between its cells."""
        return numbers_in([re.sub(r"^(\d+)\.0+$", r"\1", cell) for cell in self.cells])

    @property
    def counter(self) -> Number | None:
        """The number in it that counts the samples, if any."""
        return next((number for number in self.numbers if number.is_unique and number.counts), None)

    @property
    def only_numbers_rows(self) -> bool:
        """Whether it says nothing that the order of the rows does not."""
        counter = self.counter
        return not self.identifies and counter is not None and bool((np.diff(counter.values) == 1).all())


def labels_of(source: Source) -> list[Label]:
    """All that a source's samples are called."""
    names = [] if source.cases is None else [Label(None, source.cases, source.name)]
    return names + [Label(header, cells, source.name) for header, cells in source.labels.items()]


def join(wanted: Iterable[Hashable], present: Iterable[Hashable]) -> Indices:
    """Where each wanted key is among those present, or `MISSING`. Equal keys are taken in turn.

    >>> join("bab", "abc")
    array([ 1,  0, -1])
    """

    def in_turn(keys: Iterable[Hashable]) -> Iterable[tuple[Hashable, int]]:
        seen: Counter[Hashable] = Counter()
        for key in keys:
            seen[key] += 1
            yield key, seen[key]

    places = {key: place for place, key in enumerate(in_turn(present))}
    return np.array([places.get(key, MISSING) for key in in_turn(wanted)])


def _aliases(cell: str) -> list[str]:
    """What a path may be called, most exact first: itself, without its first folders or its ending, and its folders."""
    parts = [part for part in re.split(r"[/\\]", cell.strip().casefold()) if part not in ("", ".")]
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    stems = [re.sub(r"\.[a-z]\w*$", "", tail) for tail in tails]
    return list(dict.fromkeys([*tails, *stems, *parts[:-1]]))


def by_text(rows: Label, names: Label) -> Indices:
    """For each row, the sample of the same name."""
    if rows.cells == names.cells:
        return np.arange(len(rows.cells))
    if len(set(names.cells)) < len(names.cells):
        return join(*([cell.strip().casefold() for cell in label.cells] for label in (rows, names)))
    owners: dict[str, int] = {}
    for number, cell in enumerate(names.cells):
        for alias in _aliases(cell):
            owners[alias] = MISSING if alias in owners else number
    found = [
        next((owners[a] for a in _aliases(cell) if owners.get(a, MISSING) != MISSING), MISSING) for cell in rows.cells
    ]
    return join(found, range(len(names.cells)))


def by_numbers(rows: Label, names: Label) -> Indices:
    """For each row, the sample whose name has the same numbers, as 7 and job_007.vtu have."""
    ours, theirs = rows.numbers, names.numbers
    if len(ours) != len(theirs):
        ours, theirs = (
            [label.counter] if label.counter else [number for number in label.numbers if number.is_unique][:1]
            for label in (rows, names)
        )
    if not ours or not theirs:
        return np.full(len(rows.cells), MISSING)
    return join(*(zip(*(number.values for number in numbers), strict=True) for numbers in (ours, theirs)))
