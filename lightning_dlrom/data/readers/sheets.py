"""The cells of a workbook's sheet."""

from collections import Counter
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom.data.readers.cells import HEAD_LINES, Line, Rows, is_number, trimmed
from lightning_dlrom.errors import InputError
from lightning_dlrom.surrogate.names import locate, quoted

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")

Sheet = list[list[Any]]
"""Rows of equal length, with floats, text and dates as calamine gives them."""


def read_sheet(path: Path, key: str | None) -> tuple[Sheet, str | None]:
    """One sheet of a workbook.

    Args:
        path: The workbook.
        key: SHEET, SHEET!COLUMNS or COLUMNS. Without a sheet, only one may hold a table of numbers.

    Returns:
        The sheet, and the part of the key that names columns.
    """
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as book:
        wanted, mark, columns = (key or "").partition("!")
        (place,) = locate([wanted], book.sheet_names)
        if place is None and mark:
            raise InputError(f"{path} has no sheet {wanted!r}. Its sheets are {quoted(book.sheet_names)}.")
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in (book.sheet_names if place is None else [book.sheet_names[place]])
        }
    # Notes may hold a number or two, but no column of them.
    heights = {name: _longest_column(sheet) if len(sheets) > 1 else 0 for name, sheet in sheets.items()}
    if len(tables := [name for name, height in heights.items() if height > 1]) > 1:
        raise InputError(
            f"{path} has numbers on the sheets {quoted(tables)}. Name one as FILE:SHEET or FILE:SHEET!a,b."
        )
    return sheets[max(heights, key=heights.__getitem__)], key if place is None else columns or None


def split_sheet(sheet: Sheet) -> list[Line]:
    """The rows of a sheet that are not blank, as text."""
    return [(number, cells) for number, row in enumerate(sheet, 1) if (cells := trimmed(list(map(_text, row))))]


class _TypedRows(Rows):
    """Rows of a sheet that become text only on demand."""

    def cells(self, row: int) -> list[str]:
        return trimmed(list(map(_text, self.content[row])))

    def column(self, column: int) -> list[str]:
        return [_text(row[column]).strip() for row in self.content]


def split_plain_sheet(sheet: Sheet) -> tuple[list[Line], Rows] | None:
    """The rows above the data, and the data, if from some row on all have floats just where the last has."""
    kinds = [type(value) is float for row in sheet[-1:] for value in row]
    start = next((i for i, row in enumerate(sheet) if [type(value) is float for value in row] == kinds), 0)
    body = sheet[start:]
    parsed = np.full((len(body), len(kinds)), np.nan)
    for column, is_float in enumerate(kinds):
        values = list(map(itemgetter(column), body))
        if is_float and set(map(type, values)) == {float}:
            parsed[:, column] = values
        elif is_float or any(is_number(text) or text.startswith(("#", "%")) for text in map(_text, values)):
            return None
    texts = [column for column, is_float in enumerate(kinds) if not is_float]
    rows = _TypedRows(range(start + 1, len(sheet) + 1), body, "", parsed, texts)
    return (split_sheet(sheet[:start]), rows) if any(kinds) else None


def _text(value: Any) -> str:
    # A workbook holds whole numbers as floats, and a case 7 must not become 7.0.
    return repr(value).removesuffix(".0") if type(value) is float else str(value)


def _longest_column(sheet: Sheet) -> int:
    lines = split_sheet(sheet[:HEAD_LINES])
    return max(Counter(i for _, cells in lines for i, cell in enumerate(cells) if is_number(cell)).values(), default=0)
