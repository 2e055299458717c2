"""The arrays that a key names, in one container file or in one for each case."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import scipy.sparse as sp

from lightning_dlrom.data.readers.case_names import distinctive
from lightning_dlrom.data.readers.containers import CONTAINERS, Contents
from lightning_dlrom.data.readers.keys import Place, locate, split_cut, split_names
from lightning_dlrom.data.readers.lazy import ALL, Index, Joined, Sliced, Stacked, spelled_out
from lightning_dlrom.data.readers.source import Source, end_axes
from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import IN_MEMORY_BYTES
from lightning_dlrom.storage import reading

REMEDY = "If it was cut short, copy or write it again."


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """The contents of a container file."""
    with reading(path, REMEDY), CONTAINERS[path.suffix.lower()](path) as contents:
        yield contents


def find(path: Path, contents: Contents, key: str | None) -> Place:
    """Where the variable of a key lies. A file's names are listed only if the key is not one of them."""
    if key is not None and contents.get(key) is not None:
        return Place([key])
    names = contents.names()
    if names == [""] and key is not None:
        raise InputError(f"{path} holds one array and has no keys. Leave out ':{key}'.")
    return locate(path, key, names)


def read_variables(paths: list[Path], cases: list[str] | None, key: str | None, name: str) -> Source:
    """The variables that a key lists, each with its slice.

    Args:
        paths: One file, or one for each case.
        cases: The name of each case, if the files are cases.
        key: Names with commas between them.
        name: What messages call the result.
    """
    sources = {}
    with opened(paths[0]) as contents:
        is_literal = key is None or (("," in key or "[" in key) and contents.get(key) is not None)
        keys = [(key, None)] if is_literal or key is None else list(map(split_cut, split_names(key)))
        for number, (variable, cut) in enumerate(keys or [(None, None)]):
            place = find(paths[0], contents, variable)
            title = f"{variable} of {name}" if len(keys) > 1 else name
            key_name = re.split(r"[/.]", (variable or "").rstrip("/*_"))[-1] or None
            source = replace(_variable(paths, cases, contents, place, title), key=key_name)
            repeated = [each for each, _ in keys].count(variable) > 1
            sources[f"{variable} {number}" if repeated else str(variable)] = sliced(source, cut)
    sources = {variable: _held_if_small(source) for variable, source in sources.items()}
    return joined(sources, name) if len(sources) > 1 else sources.popitem()[1]


def _variable(paths: list[Path], cases: list[str] | None, first: Contents, place: Place, name: str) -> Source:
    if cases is not None:
        return Source(Stacked(paths, partial(_opened_case, paths, place)), name, 0, cases=cases)
    array = _array(paths[0], first, place)
    array = first.later(partial(_opened_case, paths, place, 0), array) if first.later else array
    return Source(array, name, 0 if place.cases else None, cases=place.cases)


@contextmanager
def _opened_case(paths: list[Path], place: Place, number: int) -> Iterator[Any]:
    with opened(paths[number]) as contents:
        yield _array(paths[number], contents, place)


def _array(path: Path, contents: Contents, place: Place) -> Any:
    def member(number: int) -> Any:
        array = contents.get(place.members[number])
        if array is None:
            raise InputError(f"{path} has no array {place.members[number]!r}. Every case needs one.")
        return array.toarray() if sp.issparse(array) else array

    if place.cases is None:
        return member(0)
    return Stacked([f"{path}:{name}" for name in place.members], lambda number: nullcontext(member(number)))


def _held_if_small(source: Source) -> Source:
    """Opening each case costs more than reading it, so it is done once if they all fit in memory."""
    is_small = source.cases is not None and 8 * math.prod(source.shape) <= IN_MEMORY_BYTES
    return replace(source, array=source.array[...]) if is_small else source


def sliced(source: Source, cut: Index | None) -> Source:
    """A source cut as NumPy would cut its whole array, with its names of samples and columns cut alike."""
    if cut is None:
        return source
    shape = source.shape
    cut = spelled_out(cut, len(shape))
    if len(cut) > len(shape) or any(isinstance(i, int) and not -n <= i < n for i, n in zip(cut, shape, strict=False)):
        raise InputError(f"The slice in {source.name} does not fit the array, whose shape is {shape}.")
    # The space of test files may be that of whole trajectories, while these are the steps of one.
    spatial = min(len(source.space.shape), len(shape) - 1) if source.space else int(bool(source.variables))
    if any(entry != ALL for entry in cut[len(cut) - spatial :]):
        raise InputError(f"The slice in {source.name} would cut its mesh. Slice only the cases and the steps.")
    # A known sample axis stays an axis, and a table stays a table.
    kept = len(cut) if source.table else int(source.axis == 0)
    slices: list[slice] = [slice(entry, entry + 1 or None) if isinstance(entry, int) else entry for entry in cut]
    array = Sliced(source.array, (*slices[:kept], *cut[kept:]))
    return replace(
        source,
        array=array[...] if source.table else array,
        columns=source.columns and source.columns[slices[-1]],
        labels={header: cells[slices[0]] for header, cells in source.labels.items()},
        cases=source.cases and source.cases[slices[0]],
        points=None if source.points is None else source.points[slices[0]],
        doubtful_header=source.doubtful_header and not slices[0].start,
    )


def joined(variables: dict[str, Source], name: str, samples_last: bool | None = None) -> Source:
    """Several variables as one source, whose sample has theirs end to end.

    Args:
        variables: The source of each.
        name: What messages call the result.
        samples_last: Whether their last axes count the samples. By default they do only if the first axes differ.
    """
    sources = list(variables.values())
    ends = [end_axes(source) for source in sources]
    agree = [len({s.shape[axes[end]] for s, axes in zip(sources, ends, strict=True)}) == 1 for end in (0, -1)]
    samples_last = not agree[0] if samples_last is None else samples_last
    cases = {tuple(distinctive(source.cases)) for source in sources if source.cases}
    if not agree[samples_last] or len(cases) > 1:
        shapes = ", ".join(f"{variable} has shape {source.shape}" for variable, source in variables.items())
        raise InputError(f"The arrays of {name} are not of the same samples: {shapes}. Check the keys.")
    axes = [each[-1 if samples_last else 0] for each in ends]
    parts = {key: replace(variables[key], axis=axis) for key, axis in zip(variables, axes, strict=True)}
    array = Joined([(source.array, axis) for source, axis in zip(sources, axes, strict=True)], samples_last)
    if array.shape[not samples_last] == len(variables):
        rows = array[...].T if samples_last else array[...]
        return Source(rows, name, 0, columns=list(variables), cases=sources[0].cases)
    either_end = all(agree) and any(len(each) > 1 for each in ends)
    source = Source(array, name, int(samples_last), cases=sources[0].cases, variables=parts)
    return replace(source, turned=joined(variables, name, True)) if either_end and not samples_last else source
