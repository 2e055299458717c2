"""Puts the columns of one table in the order of another's, and settles a first row that may be a header."""

from dataclasses import replace

import numpy as np

from lightning_dlrom.data.readers.cells import as_numbers, is_number
from lightning_dlrom.data.readers.margins import names_rows
from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.errors import InputError
from lightning_dlrom.surrogate.names import are_names, locate, order_of, quoted


def matched(source: Source, wanted: list[str] | None) -> Source:
    """A table with its columns in the order of training. Other names are refused.

    Args:
        source: Test samples or queries.
        wanted: The names of the columns in training. If either side has no names, columns go by position.

    Returns:
        The source with exactly the wanted columns.
    """
    if not wanted or not are_names(wanted):
        return source
    # A query is often typed with a line for each parameter.
    for cells in source.labels.values() if source.table else ():
        if len(cells) == len(wanted) and any(place is not None for place in locate(wanted, cells)):
            notes = ("took each row for a parameter",)
            source = Source(source.array.T, source.name, 0, columns=cells, table=True, notes=notes)
    if not source.columns or not are_names(source.columns):
        return source
    # A `run` that repeated in training was an input, but looks like an id in a table where it does not.
    lacking = [name for name, place in zip(wanted, locate(wanted, source.columns), strict=True) if place is None]
    headers = list(source.labels)
    regained = [headers[place] for place in locate(lacking, headers) if place is not None]
    regained = [header for header in regained if all(map(is_number, source.labels[header]))]
    order = order_of(wanted, [*source.columns, *regained], source.name, "FILE:name,name picks columns.")
    array = np.column_stack([source.array, *(as_numbers(source.labels[header], "") for header in regained)])
    labels = {header: cells for header, cells in source.labels.items() if header not in regained}
    return replace(source, array=array[:, order], columns=list(wanted), labels=labels)


def settled(source: Source, other: Source) -> Source:
    """A source without a first row 0, 1, … if the count of samples on the other side shows that to be its header.

    Args:
        source: The inputs or the outputs.
        other: The other of the two, as it was read.

    Returns:
        The source, no longer in doubt.
    """
    if not source.doubtful_header:
        return source
    counts = {other.shape[axis] for axis in ((0, -1) if other.axis is None else (other.axis,))}
    # Two tables that both start so were both written by pandas: no solution counts 0, 1, 2 where its input does.
    both = other.doubtful_header and other.shape[0] == source.shape[0] and source.shape[1] + other.shape[1] > 2
    if both or (source.shape[0] not in counts and source.shape[0] - 1 in counts):
        return without_header(source)
    return replace(source, doubtful_header=False)


def with_labels_of(source: Source, other: Source) -> Source:
    """A table without the ids that the other side has as labels, such as the case of each time step."""
    if not source.table or not source.columns:
        return source
    headers = [header for header in other.labels if header]
    places = {
        place: name for name, place in zip(headers, locate(headers, source.columns), strict=True) if place is not None
    }
    ids = {name: source.array[:, place] for place, name in places.items() if names_rows(name)}
    kept = [place for place in range(len(source.columns)) if places.get(place) not in ids]
    if not ids or not kept:
        return source
    return replace(
        source,
        array=source.array[:, kept],
        columns=[source.columns[place] for place in kept],
        labels=source.labels | {name: [f"{value:.15g}" for value in values] for name, values in ids.items()},
        notes=(*source.notes, f"left out column {quoted(list(ids))}"),
    )


def without_header(source: Source) -> Source:
    """A table whose first row, 0, 1, …, is taken as its header."""
    return replace(
        source,
        array=source.array[1:],
        axis=0,
        columns=[str(i) for i in range(source.shape[1])],
        labels={header: cells[1:] for header, cells in source.labels.items()},
        notes=(*source.notes, "took the first row for the numbers of the columns"),
        doubtful_header=False,
    )


def doubtful_header(name: object) -> InputError:
    """The refusal of a first row 0, 1, … that nothing settles."""
    return InputError(
        f"The first row of {name} counts 0, 1, …, so it may be data or the header that pandas writes by default. "
        "If it is data, put a line of names above it or write 0.0; if not, remove it."
    )
