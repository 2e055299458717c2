"""Tables of numbers in text, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from charset_normalizer import from_path

from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array

_NUMBER = re.compile(r"[+-]?((\d[\d.,]*|[.,]\d+)([ed][+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|#NV")
_REMARKS = {"name", "label", "note", "notes", "comment", "comments", "remark", "remarks", "file"}
_COUNTERS = {"", "#", "id", "index", "idx", "no", "no.", "nr", "sample", "snapshot", "run", "case", "unnamed: 0"}

Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """The cells of a table, without its title, comments and blank rows.

    Attributes:
        path: The file.
        header: The names of the columns, if it has any.
        lines: The line number and cells of each row of data.
        separator: What stands between cells.
    """

    path: Path
    header: list[str] | None
    lines: list[Line]
    separator: str

    @classmethod
    def read(cls, path: Path) -> "Table":
        """Find the separator, the header and the data."""
        text = str(from_path(path).best() or "").lstrip("\ufeff").replace("−", "-").replace("\xa0", " ")
        sample = "\n".join(text.splitlines()[:200])
        separator = max(";\t|, ", key=lambda candidate: _fit(_split(sample, candidate), candidate))
        rows = _split(text, separator)
        widths = Counter(len(cells) for _, cells in rows if _numbers(cells) and not _is_comment(cells))
        if not widths:
            raise InputError(f"{path} holds no rows of numbers. Save it as CSV, with one sample in each row.")
        width = widths.most_common(1)[0][0]
        start = next(i for i, (_, cells) in enumerate(rows) if _is_data(cells, width))
        titles = [[cell.lstrip("# ") or cell for cell in cells] for _, cells in rows[:start]]
        titles = [cells[1:] if cells[0] == "#" and len(cells) > width else cells for cells in titles]
        named = [cells for cells in titles if len(cells) >= width and sum(map(bool, cells)) >= len(cells) - 1]
        # Between spaces, the words of a title would pass for names.
        named = [cells for cells in named if len(cells) == width or not (separator == " " or _numbers(cells))]
        # A row of units may stand under the names.
        header = next((cells for cells in reversed(named) if not all(c[:1] in "[(-" for c in cells)), None)
        lines = [line for line in rows[start:] if not _is_comment(line[1]) and line[1] != header]
        counted = [cell for cell in lines[0][1] if cell]
        if (
            header is None
            and len(counted) > 1
            and counted == [str(i) for i in range(len(counted))]
            and (not lines[0][1][0] or any("." in cell for _, cells in lines[1:] for cell in cells))
        ):
            header, lines = lines[0][1], lines[1:]  # The column numbers that pandas writes by default.
        return cls(path, header, lines, separator)

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.header) if self.header else Counter(len(c) for _, c in self.lines).most_common(1)[0][0]

    def data_columns(self) -> list[int]:
        """All columns but blank ones, remarks, and a first one that only numbers the rows."""
        names = [name.lower() for name in self.header or [""] * self.width]
        columns = [i for i, name in enumerate(names) if name or any(any(cells[i : i + 1]) for _, cells in self.lines)]
        columns = [i for i in columns if names[i] not in _REMARKS or self.is_numeric(i)] or columns
        first = [cells[columns[0]] for _, cells in self.lines if columns[0] < len(cells)]
        whole = not any(_NUMBER.fullmatch(cell) and not cell.isdigit() for cell in first)
        counter = (
            self.header and self.header[columns[0]].lower() in _COUNTERS and whole and len(set(first)) == len(first)
        )
        return columns[1:] if counter and len(columns) > 1 else columns

    def is_numeric(self, column: int) -> bool:
        """Whether a column holds any number."""
        return any(_numbers(cells[column : column + 1]) for _, cells in self.lines)

    def numbers(self, columns: list[int], optional: int | None = None) -> Array:
        """Some columns as numbers. Blank cells are refused, except in the `optional` column, where they are NaN."""
        width, cells = self.width, []
        for number, row in self.lines:
            if len(row) > width:
                raise InputError(
                    f"{self.path}, line {number}: {len(row)} cells where the table has {width}. Mend that row."
                )
            cells.append([row[i] if i < len(row) else "" for i in columns])
            for i, cell in zip(columns, cells[-1], strict=True):
                if not (_NUMBER.fullmatch(cell) or (i == optional and not cell)):
                    raise self._bad(number, cell, "is not a number. Mend or remove it; FILE:name,name picks columns")
        flat = [(number, cell) for (number, _), row in zip(self.lines, cells, strict=True) for cell in row]
        self._check_marks(flat)
        return np.array([float(cell.lower().replace(",", ".").replace("d", "e") or "nan") for _, cell in flat]).reshape(
            len(cells), len(columns)
        )

    def _check_marks(self, cells: list[tuple[int, str]]) -> None:
        """Refuse a table in which a comma or point could be a decimal mark or could group thousands."""
        commas, points = ([entry for entry in cells if mark in entry[1]] for mark in ",.")
        doubtful = [entry for entry in commas + points if entry[1].count(",") + entry[1].count(".") > 1]
        if commas and points:
            doubtful += commas if len(commas) < len(points) else points
        if self.separator != ";" and all(_GROUPED.fullmatch(cell) for _, cell in commas):
            doubtful += commas
        if doubtful:
            raise self._bad(*doubtful[0], "is ambiguous. Use one decimal mark throughout, and no thousands separators")

    def _bad(self, number: int, cell: str, problem: str) -> InputError:
        return InputError(f"{self.path}, line {number}: {repr(cell) if cell else 'an empty cell'} {problem}.")


def _split(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    lines = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append((reader.line_num, cells))
    return lines


def _is_comment(cells: list[str]) -> bool:
    # A spreadsheet's #DIV/0! or #N/A is a damaged value, and its row must not vanish.
    return cells[0].startswith("#") and not _SHEET_ERROR.fullmatch(cells[0])


def _numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _is_data(cells: list[str], width: int) -> bool:
    # A damaged first row must be refused as data, not skipped as a title.
    filled = sum(map(bool, cells))
    return not _is_comment(cells) and (
        _numbers(cells) == filled > width // 2 or (len(cells) == width and _numbers(cells) > 0)
    )


def _fit(lines: list[Line], separator: str) -> float:
    """How well a separator explains some lines. Ties go to the earlier separator."""
    data = [cells for _, cells in lines if _numbers(cells)]
    if not data:
        return 0.0
    width, count = Counter(map(len, data)).most_common(1)[0]
    if width > 1:
        # One name over rows such as "1,5" is one column with decimal commas.
        lone = separator == "," and width == 2 and len(lines[0][1]) == 1 and not _numbers(lines[0][1])
        whole = all(cell.lstrip("+-").isdigit() for cells in data for cell in cells)
        headed = any(len(cells) == 2 and not _numbers(cells) for _, cells in lines)
        return 0.0 if lone and whole and not headed else count + sum(map(_numbers, data)) / sum(map(len, data))
    return 0.5


def read_table(path: Path, key: str | None, name: str) -> Source:
    """One sample in each row. `key` lists the columns to take, by name and separated by commas."""
    table = Table.read(path)
    columns = table.data_columns()
    if key is not None:
        present = [column.casefold() for column in table.header or []]
        wanted = [column.strip() for column in key.split(",")]
        if missing := [column for column in wanted if column.casefold() not in present]:
            raise InputError(
                f"{path} has no column {missing[0]!r}. Its columns are: {', '.join(table.header or ['unnamed'])}."
            )
        columns = [present.index(column.casefold()) for column in wanted]
    names = table.header and [table.header[i] for i in columns]
    names = names if names and all(names) and len(set(names)) == len(names) else None
    return Source(table.numbers(columns), name, 0 if table.header else None, columns=names, table=True)
