"""The cells of a text file, and the numbers in them. What they mean is for `tables` to say."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_dlrom.spaces import Array

# Where several explain a file equally well, the earlier wins: a comma may be a decimal mark, and a space in a remark.
SEPARATORS = ";\t|, "
# Enough lines to get past any title.
HEAD_LINES = 200

_NUMBER = re.compile(r"[+-]?((\d([\d.,]|[ ']\d{3}(?!\d))*|[.,]\d+)([ed][+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_MISSING = re.compile(r"#[A-Z/0]+[!?]|#?N/?A|#NV|NULL|NONE", re.IGNORECASE)
# A cell with any letter that no number has.
_WORD = re.compile(r"[^\W\ded]", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WITH_THOUSANDS = {
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}

Line = tuple[int, list[str]]
"""The number of a line, counting from 1, and its cells up to the last that is not blank."""


def is_number(cell: str) -> bool:
    """Whether a cell is a number in any usual notation."""
    return _NUMBER.fullmatch(cell if cell.isascii() else _in_ascii(cell)) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell says that a value is lacking, as `n/a` and a spreadsheet's `#DIV/0!` do."""
    return _MISSING.fullmatch(cell) is not None


def is_comment(cells: list[str]) -> bool:
    """Whether a line starts with # or %."""
    return cells[0].startswith(("#", "%")) and not is_missing(cells[0])


def _in_ascii(cell: str) -> str:
    # Only wide digits and special spaces: the rest of NFKC would turn 10³ into 103.
    letters = (unicodedata.normalize("NFKC", c) if c.isspace() or c >= "\uff00" else c for c in cell)
    return "".join(letters).replace("−", "-").replace("’", "'")


class AmbiguousMarkError(ValueError):
    """Its argument is a cell in which a comma or point could be a decimal mark or could group thousands."""


def as_numbers(cells: list[str], separator: str) -> list[float]:
    """The values of cells that are numbers, with one decimal mark for all of them.

    Thousands may be grouped by the other mark only if some cell shows that, by having two marks.

    >>> as_numbers(["1.234,5", "2.000", "0,25"], ";")
    [1234.5, 2000.0, 0.25]
    """
    written = [cell if cell.isascii() else _in_ascii(cell) for cell in cells]
    marked = {mark: [i for i, cell in enumerate(written) if mark in cell] for mark in ",."}
    commas, points = marked.values()
    twice = next((written[i] for i in commas + points if written[i].count(",") + written[i].count(".") > 1), None)
    thousands = "" if twice is None else next(letter for letter in twice if letter in ",.")
    if thousands:
        doubtful = [i for i in marked[thousands] if not _WITH_THOUSANDS[thousands].fullmatch(written[i])]
        doubtful += [i for i, cell in enumerate(written) if cell.count(",.".replace(thousands, "")) > 1]
    elif commas and points:
        doubtful = commas if len(commas) < len(points) else points
    else:
        # Semicolons are what spreadsheets write where the comma is the decimal mark.
        doubtful = commas if separator != ";" and all(_MAYBE_THOUSANDS.fullmatch(written[i]) for i in commas) else []
    if doubtful:
        raise AmbiguousMarkError(cells[doubtful[0]])
    to_python = str.maketrans({",": ".", "d": "e", "D": "e", **dict.fromkeys(f" '{thousands}")})
    return [float(cell.translate(to_python)) for cell in written]


@dataclass(frozen=True)
class Rows:
    """Some lines of a file.

    Attributes:
        line_numbers: Where each stands.
        content: The cells of each.
        separator: What stands between cells; empty in a workbook.
        parsed: The numbers, if a library has read them already.
        unparsed: The columns of text, which are NaN in `parsed`.
    """

    line_numbers: Sequence[int]
    content: list[Any]
    separator: str
    parsed: Array | None = None
    unparsed: Sequence[int] = ()

    @classmethod
    def of(cls, lines: list[Line], separator: str) -> Self:
        """Rows from split lines."""
        return cls([number for number, _ in lines], [cells for _, cells in lines], separator)

    def __len__(self) -> int:
        return len(self.content)

    def cells(self, row: int) -> list[str]:
        """The cells of a row."""
        return list(self.content[row])

    def column(self, column: int) -> list[str]:
        """The cells of a column."""
        return [cells[column] if column < len(cells) else "" for cells in self.content]

    def parsed_column(self, column: int) -> Array | None:
        """The numbers in a column, if they have been read already."""
        is_read = self.parsed is not None and column < self.parsed.shape[1] and column not in self.unparsed
        return self.parsed[:, column] if self.parsed is not None and is_read else None

    def part(self, rows: slice) -> Self:
        """Some of the rows."""
        parsed = None if self.parsed is None else self.parsed[rows]
        return replace(self, line_numbers=self.line_numbers[rows], content=self.content[rows], parsed=parsed)


class PlainRows(Rows):
    """Lines that NumPy has parsed, as it can most large files. Their content is text, split only on demand."""

    def cells(self, row: int) -> list[str]:
        """The cells of a row."""
        return trimmed(self.content[row].split(self.separator.strip(" ") or None))

    def column(self, column: int) -> list[str]:
        """The cells of a column."""
        separator = self.separator.strip(" ") or None
        if self.parsed is not None and column >= self.parsed.shape[1]:
            return [""] * len(self)
        cells = np.loadtxt(self.content, object, comments=None, delimiter=separator, usecols=column, ndmin=1)
        return list(map(str.strip, cells.tolist()))


def read_text(path: Path) -> str:
    """A file's text, with plain line ends."""
    from bs4.dammit import UnicodeDammit

    # A byte-order mark outranks these. Detectors that score text as prose take short UTF-8 headers for other encodings.
    text = UnicodeDammit(path.read_bytes() or b"\n", user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return io.StringIO(text, newline=None).read() if "\r" in text else text


def split_text(text: str) -> tuple[list[Line], str]:
    """The lines of a text that are not blank, and the separator that explains them best."""
    head = "\n".join(text.split("\n", HEAD_LINES)[:HEAD_LINES])
    separator = max(SEPARATORS, key=lambda candidate: _fit(_split(head, candidate), candidate))
    return _split(text, separator), separator


def split_plain_text(text: str) -> tuple[list[Line], PlainRows] | None:
    """The lines above the data, and the data, if every line from some line on is like the last and NumPy reads them.

    This is many times faster than `split_text`.
    """
    lines = text.split("\n")
    while len(lines) > 1 and not lines[-1].strip():
        lines.pop()
    separator = next((mark for mark in SEPARATORS if mark in lines[-1].strip(" ")), SEPARATORS[0])
    delimiter = separator.strip(" ") or None
    last = [cell.strip() for cell in lines[-1].split(delimiter)]
    kinds = list(map(is_number, last))
    texts = [i for i, kind in enumerate(kinds) if not kind]
    # "1,5" may be one number, and "1,5 2,5" two.
    maybe_decimal_comma = separator == "," and len(last) == 2 and "." not in lines[-1]
    if maybe_decimal_comma or not any(kinds) or not all(_WORD.search(last[i]) or not last[i] for i in texts):
        return None
    head = enumerate(lines[:HEAD_LINES])
    alike = (i for i, line in head if [is_number(cell.strip()) for cell in line.split(delimiter)] == kinds)
    start = next(alike, None)
    if start is None:
        return None
    body = lines[start:]
    # In a column of text, NumPy would not stumble over quotes and comments.
    joined = "\n".join(["", *body]) if texts and any(mark in text for mark in '"#%') else ""
    if any(mark in joined for mark in ('"', "\n#", "\n%")):
        return None
    with suppress(ValueError):
        skipped: Any = dict.fromkeys(texts, len)  # Any quick function of text will do.
        parsed = np.loadtxt(body, delimiter=delimiter, comments=None, converters=skipped or None, ndmin=2)
        if len(parsed) == len(body):
            parsed[:, texts] = np.nan
            rows = PlainRows(range(start + 1, len(lines) + 1), body, separator, parsed, texts)
            return _split("\n".join(lines[:start]), separator), rows
    return None


def trimmed(row: list[str]) -> list[str]:
    """Cells without their padding, up to the last that is not blank."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, cells) for row in reader if (cells := trimmed(row))]


def _fit(lines: list[Line], separator: str) -> float:
    """How well a separator explains some lines: the rows of one width that hold numbers, and their share of numbers."""
    counts = [(cells, count) for _, cells in lines if (count := sum(map(is_number, cells)))]
    if not counts:
        return 0.0
    data = [cells for cells, _ in counts]
    width, rows = Counter(map(len, data)).most_common(1)[0]
    if width == 1:
        return 0.5
    # One name over rows such as "1,5" is one column with decimal commas.
    lone = separator == "," and width == 2 and len(lines[0][1]) == 1 and not is_number(lines[0][1][0])
    whole = all(cell.lstrip("+-").isdigit() for cells in data for cell in cells)
    headed = any(len(cells) == 2 and not any(map(is_number, cells)) for _, cells in lines)
    return 0.0 if lone and whole and not headed else rows + sum(count for _, count in counts) / sum(map(len, data))
