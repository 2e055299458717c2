"""Files as releases up to 0.3 read them, which their checkpoints know their snapshots by."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.readers.cells import is_number
from lightning_dlrom.data.readers.files import TABLE_SUFFIXES, read
from lightning_dlrom.data.readers.lazy import Reordered
from lightning_dlrom.data.readers.mesh_variables import PREFIXES
from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.data.readers.tables import Table
from lightning_dlrom.errors import InputError
from lightning_dlrom.storage.inputs import split_key

# A first column of distinct ids was left out under these names. All other columns of numbers were data.
_COUNTERS = {"", "#", "id", "index", "idx", "no", "no.", "nr", "sample", "snapshot", "run", "case", "unnamed: 0"}


def read_as_before(given: Any, role: str, like: Source | None = None) -> Source:
    """What `read` gives, but with most ids as data, points before cells, and files in the order of their digits."""
    source = read(given, role, like)
    if not isinstance(given, str | Path):
        return source
    path, key = split_key(given)
    if key is None and source.labels and source.table and path.suffix.lower() in TABLE_SUFFIXES:
        return _with_ids(source, Table.read(path))
    arrays = source.space.mesh["arrays"] if source.space and source.space.mesh else []
    if len(arrays) == 1 and arrays[0]["in_cells"]:
        with suppress(InputError):  # There is none of that name at the points.
            source = read(f"{path}:{PREFIXES[False]}{arrays[0]['name']}", role, like)
    return _by_digits(source, source.cases) if source.cases else source


def _with_ids(source: Source, table: Table) -> Source:
    columns = [i for i in table.filled_columns if any(map(is_number, table.rows.column(i)))]
    first = table.rows.column(columns[0])
    is_counter = table.names[columns[0]].lower() in _COUNTERS and len(set(first)) == len(first)
    if table.header and is_counter and columns[0] in table.label_columns:
        columns = columns[1:]
    names = [table.names[i] for i in columns]
    return replace(source, array=table.numbers(columns), columns=names if all(names) else None, labels={}, notes=())


def _by_digits(source: Source, cases: list[str]) -> Source:
    keys = [[int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", case))] for case in cases]
    order = sorted(range(len(cases)), key=keys.__getitem__)
    return replace(source, array=Reordered(source.array, 0, np.array(order)), cases=[cases[i] for i in order])
