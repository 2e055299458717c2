"""Tables of numbers with one sample in each row, as people and spreadsheets save them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Self

import numpy as np

from lightning_dlrom.data.readers import comsol
from lightning_dlrom.data.readers.cells import (
    HEAD_LINES,
    AmbiguousMarkError,
    Line,
    Rows,
    as_numbers,
    is_comment,
    is_number,
    read_text,
    split_plain_text,
    split_text,
)
from lightning_dlrom.data.readers.headers import Head, find_head
from lightning_dlrom.data.readers.margins import count_totals, is_label, is_total
from lightning_dlrom.data.readers.sheets import WORKBOOKS, Sheet, read_sheet, split_plain_sheet, split_sheet
from lightning_dlrom.data.readers.source import Source, listed
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array
from lightning_dlrom.surrogate.names import locate, quoted

# A first row that counts 0, 1, 2, … this far, above decimals only, is pandas' default header and no sample.
SURELY_NUMBERED = 5


@dataclass(frozen=True)
class Table:
    """The data of a table, without its titles, comments, blank rows and totals.

    Attributes:
        path: The file.
        header: The names of the columns, if it has any.
        rows: The data.
        notes: What was left out.
        doubtful_header: Whether the first row, 0, 1, …, may be pandas' default header as well as data.
    """

    path: Path
    header: list[str] | None
    rows: Rows
    notes: tuple[str, ...] = ()
    doubtful_header: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """The table in a text file, or the only one in a workbook."""
        if path.suffix.lower() in WORKBOOKS:
            return cls.of_sheet(path, read_sheet(path, None)[0])
        return cls.of_text(path, read_text(path))

    @classmethod
    def of_text(cls, path: Path, text: str) -> Self:
        """The table in the text of a file."""
        return cls._of_plain(path, split_plain_text(text)) or cls.of_lines(path, *split_text(text))

    @classmethod
    def of_sheet(cls, path: Path, sheet: Sheet) -> Self:
        """The table in a sheet of a workbook."""
        return cls._of_plain(path, split_plain_sheet(sheet)) or cls.of_lines(path, split_sheet(sheet), "")

    @classmethod
    def _of_plain(cls, path: Path, plain: tuple[list[Line], Rows] | None) -> Self | None:
        """The table of rows that are parsed already, unless some lines above them are data too."""
        if plain is None:
            return None
        above, rows = plain
        first = [(rows.line_numbers[row], rows.cells(row)) for row in range(min(2, len(rows)))]
        head = find_head(above + first, rows.separator)
        return cls._of(path, head, rows, []) if head is not None and head.start == len(above) else None

    @classmethod
    def of_lines(cls, path: Path, lines: list[Line], separator: str) -> Self:
        """The table in the split lines of a file."""
        head = find_head(lines[:HEAD_LINES], separator)
        if head is None:
            raise InputError(f"{path} holds no rows of numbers. Save it as CSV, with one sample in each row.")
        data = [line for line in lines[head.start :] if not is_comment(line[1]) and line[1] != head.header]
        footer: list[int] = []
        while sum(map(is_number, data[0][1])) > 1 and len(data[-1][1]) == 1 and not is_number(data[-1][1][0]):
            footer.insert(0, data.pop()[0])
        return cls._of(path, head, Rows.of(data, separator), footer)

    @classmethod
    def _of(cls, path: Path, head: Head, rows: Rows, footer: list[int]) -> Self:
        table = cls(path, head.names, rows)._with_numbered_header()
        end = len(table.rows) - count_totals(table.rows)
        left_out = {"a title": head.titles, "totals": table.rows.line_numbers[end:], "a footer": footer}
        notes = [f"left out line {listed(np.array(lines))}, {what}" for what, lines in left_out.items() if lines]
        return replace(table, rows=table.rows.part(slice(end)), notes=tuple(notes))

    def _with_numbered_header(self) -> Self:
        """This table with a first row 0, 1, … as its header, if only pandas can have written it."""
        first = self.rows.cells(0)
        counted = [cell for cell in first if cell]
        if self.header or len(self.rows) < 2 or counted != [str(i) for i in range(len(counted))]:
            return self
        has_index = not first[0] and bool(self.rows.cells(1)[0])
        # Pandas writes every float with a point, so it has not written a column that mixes "1" and "0.5".
        below = [self.rows.cells(row)[: len(first)] for row in range(1, min(len(self.rows), HEAD_LINES))]
        kinds = [{cell.lstrip("-").isdigit() for cell in column} for column in zip(*below, strict=False)]
        may_be_pandas = all(len(kind) == 1 for kind in kinds) and {False} in kinds
        if has_index or (may_be_pandas and len(counted) >= SURELY_NUMBERED):
            return self.with_first_row_as_header()
        return replace(self, doubtful_header=may_be_pandas)

    def with_first_row_as_header(self) -> Self:
        """This table without its first row, which names the columns."""
        return replace(self, header=self.rows.cells(0), rows=self.rows.part(slice(1, None)), doubtful_header=False)

    @cached_property
    def names(self) -> list[str]:
        """The name of each column; empty where it has none."""
        header, parsed = self.header or [], self.rows.parsed
        width = mode(map(len, self.rows.content)) if parsed is None else parsed.shape[1]
        return header + [""] * (width - len(header))

    @cached_property
    def filled_columns(self) -> list[int]:
        """The columns that have a name or hold anything."""
        first = self.rows.cells(0)
        is_filled = [name or any(first[i : i + 1]) or any(self.rows.column(i)) for i, name in enumerate(self.names)]
        return [i for i, filled in enumerate(is_filled) if filled]

    @cached_property
    def label_columns(self) -> list[int]:
        """The columns of ids, file names and remarks. A table of nothing else has none."""
        filled = self.filled_columns
        labels = [i for i in filled if is_label(self.names[i] if self.header else None, self.rows, i, i == filled[0])]
        return labels if len(labels) < len(filled) else []

    def labels(self, columns: list[int]) -> dict[str, list[str]]:
        """The text of some columns by name. The first that has no name is under "", and others by their number."""
        found: dict[str, list[str]] = {}
        for column in columns:
            cells = self.rows.column(column)
            found[f"column {column + 1}" if self.names[column] in found else self.names[column]] = cells
            for row, cell in enumerate(cells if "total" in "".join(cells).casefold() else []):
                if is_total(cell):
                    raise self._bad(row, cell, "is not at the end of the table. Remove that row, or rename its case")
        return found

    def numbers(self, columns: list[int], optional: int | None = None, hint: str = "") -> Array:
        """Some columns as numbers.

        Args:
            columns: Their positions.
            optional: The one whose blank cells are NaN. Others are refused.
            hint: What the refusal of a cell ends with.
        """
        parsed, width = self.rows.parsed, len(self.names)
        if parsed is None:
            values = np.full((len(self.rows), len(columns)), np.nan)
        else:
            values = parsed if columns == list(range(parsed.shape[1])) else parsed.take(columns, axis=1)
        unread = [place for place, column in enumerate(columns) if self.rows.parsed_column(column) is None]
        places, texts = [], []
        for row in range(len(self.rows) if unread else 0):
            cells = self.rows.cells(row)
            if len(cells) > width:
                raise InputError(
                    f"{self.path}, line {self.rows.line_numbers[row]}: {len(cells)} cells where the table has {width}. "
                    "Mend that row."
                )
            cells += [""] * (width - len(cells))
            for place in unread:
                if is_number(cell := cells[columns[place]]):
                    places.append(row * len(columns) + place)
                    texts.append(cell)
                elif cell or columns[place] != optional:
                    raise self._bad(row, cell, f"is not a number. Mend or remove it{hint}")
        try:
            values.flat[places] = as_numbers(texts, self.rows.separator)
        except AmbiguousMarkError as error:
            (cell,) = error.args
            problem = "is ambiguous. Use one decimal mark throughout, and no thousands separators"
            raise self._bad(places[texts.index(cell)] // len(columns), cell, problem) from None
        return values

    def _bad(self, row: int, cell: str, problem: str) -> InputError:
        shown = repr(cell) if cell else "an empty cell"
        return InputError(f"{self.path}, line {self.rows.line_numbers[row]}: {shown} {problem}.")


def read_table(path: Path, key: str | None, name: str) -> Source:
    """The samples in a text file or a workbook.

    Args:
        path: The file.
        key: The columns to take, by name and separated by commas. In a workbook, SHEET or SHEET!COLUMNS too.
        name: What messages call it.

    Returns:
        A sample for each row, with the label columns apart; or for each case, if the file is an export of COMSOL.
    """
    if path.suffix.lower() in WORKBOOKS:
        sheet, key = read_sheet(path, key)
        table = Table.of_sheet(path, sheet)
    elif comsol.is_export(text := read_text(path)):
        table = Table.of_text(path, comsol.without_head(text))
        return comsol.read_export(text, table.numbers(table.filled_columns), key, name)
    else:
        table = Table.of_text(path, text)

    if key is not None and table.doubtful_header:
        table = table.with_first_row_as_header()
    labels = table.label_columns
    columns = [i for i in table.filled_columns if i not in labels] if key is None else _picked(table, key)
    names = [table.names[i] for i in columns]
    beside = table.labels([i for i in labels if i not in columns])
    notes = [f"left out column {quoted([name or '(unnamed)' for name in beside])}"] if beside and key is None else []
    return Source(
        table.numbers(columns, hint="; FILE:name,name picks columns"),
        name,
        0 if table.header else None,
        columns=names if all(names) and len(set(names)) == len(names) else None,
        table=True,
        labels=beside,
        notes=(*table.notes, *notes),
        doubtful_header=table.doubtful_header,
    )


def _picked(table: Table, key: str) -> list[int]:
    wanted = [name.strip() for name in key.split(",")]
    places = locate(wanted, table.names)
    if None in places:
        has = f"Its columns are {quoted(table.names)}" if table.header else "Its columns have no names"
        raise InputError(f"{table.path} has no column {wanted[places.index(None)]!r}. {has}.")
    return [place for place in places if place is not None]
