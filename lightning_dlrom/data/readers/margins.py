"""The rows and columns of a table that hold no data: totals below it, and ids, file names and remarks beside it."""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal

import numpy as np

from lightning_dlrom.data.readers.cells import AmbiguousMarkError, Rows, as_numbers, is_missing, is_number
from lightning_dlrom.spaces import Array
from lightning_dlrom.surrogate.names import plain

_THING = "case|run|job|sim|simulation|sample|snapshot|design|designpoint|row|experiment|file|folder"
_PLACE = "sensor|probe|station|well"
_ID = re.compile(rf"({_THING}|{_PLACE})(id|no\.?|nr\.?|num|number|index|idx|name|#)?|id|idx|index|#|unnamed:0")
# These may as well be quantities, so their numbers must also count.
_COUNTER = re.compile(r"no\.?|nr\.?|n°|num|number")
_REMARK = re.compile(r"(name|label|note|comment|remark|description|path|filepath|dir|directory|date|author|tag)s?")
_TOTAL = re.compile(r"((grand|sub)?totals?|totale|sums?|summe|somme|suma|gesamt|σ|∑|合计|合計|итого):?")
_STATISTIC = re.compile(r"(average|avg|mean|median|min|minimum|max|maximum|sd|std|std\.?dev|count)\.?:?")
# "0.3 m", "5%" and "(12)" are damaged numbers rather than labels; dates and the names of files are not.
_QUANTITY = re.compile(r"(?!\d+([-/.])\d+\1\d+|.*\.[a-z]\w*$)\W{0,2}\d.*", re.IGNORECASE | re.DOTALL)

# Among fewer rows, the last is too often the sum of the others by chance, as in 1, 2, 3.
MIN_SUMMED = 3
# Round numbers that were typed add up by chance too: in fewer rows than this, a sum must show more digits than that.
FEW_ROWS, FEW_DIGITS = 10, 4
# In a sweep that doubles, the last value is nearly the sum of the others too, but only twice the one before.
DOUBLING = 2.1


def names_rows(name: str) -> bool:
    """Whether a column's name says that it holds ids or remarks."""
    return any(pattern.fullmatch(plain(name)) for pattern in (_ID, _COUNTER, _REMARK))


def is_label(name: str | None, rows: Rows, column: int, is_first: bool) -> bool:
    """Whether a column only tells rows apart or remarks on them.

    Text in a few kinds, such as a material, may matter to the solution, and is no label.

    Args:
        name: Its header; None if the table has none.
        rows: The table's data.
        column: Its position.
        is_first: Whether no column before it holds anything.
    """
    spelt = plain(name or "")
    is_id = bool(_ID.fullmatch(spelt)) or (name == "" and is_first)
    # NO is nitric oxide.
    is_counter = bool(_COUNTER.fullmatch(spelt)) and name != "NO"
    is_remark = bool(_REMARK.fullmatch(spelt))
    if spelt == "date":  # Spreadsheets may write it as a number.
        return True
    if not (is_id or is_counter or is_remark):
        return rows.parsed_column(column) is None and _is_free_text([cell for cell in rows.column(column) if cell])
    if (numbers := _column(rows, column)) is None:
        cells = ("".join(rows.cells(row)[column : column + 1]) for row in range(len(rows)))
        return is_remark or any(cell and not is_number(cell) and not is_missing(cell) for cell in cells)
    if not _are_whole(numbers):
        return False
    # A few ids may repeat by mistake. Those that repeat throughout may be a load case, which is an input.
    if len(np.unique(numbers)) <= len(numbers) / 2:
        return is_id and _is_implied(numbers, rows, column)
    # Up to half of the rows may have been removed from a numbered table.
    return is_id or (is_counter and numbers.max() <= 2 * len(numbers))


def _is_implied(ids: Array, rows: Rows, column: int) -> bool:
    """Whether the other columns tell the cases apart by themselves, as the parameters of each time step's case do."""
    _, first_rows, cases = np.unique(ids, return_index=True, return_inverse=True)
    others = (_column(rows, i) for i in range(len(rows.cells(0))) if i != column)
    steady = [v[first_rows] for v in others if v is not None and np.array_equal(v, v[first_rows][cases])]
    return bool(steady) and len(np.unique(np.column_stack(steady), axis=0)) == len(first_rows)


def _is_free_text(cells: list[str]) -> bool:
    """Whether texts are all different, as names are, or all the same."""
    are_values = (is_number(cell) or _QUANTITY.fullmatch(cell) or is_missing(cell) for cell in cells)
    return bool(cells) and not any(are_values) and len(set(cells)) in (1, len(cells))


def _are_whole(numbers: Array) -> bool:
    return bool((np.isfinite(numbers) & (numbers == numbers.round()) & (numbers >= 0)).all())


def is_total(cell: str) -> bool:
    """Whether a cell is the word for a sum."""
    return bool(_TOTAL.fullmatch(plain(cell)))


def count_totals(rows: Rows) -> int:
    """How many of the last rows sum up the others, with or without a word that says so."""
    words: list[tuple[int, str]] = []
    while len(words) < len(rows) - 1 and (word := _summary_word(rows.cells(-1 - len(words)))):
        words.append(word)
    if not words:
        return int(_is_unnamed_sum(rows))
    # Cases may be named "min" and "max" too. They are not if the others have no names, or if one row is the mean.
    end, first = len(rows) - len(words), rows.cells(0)
    unnamed = any(column >= len(first) or not first[column] or is_number(first[column]) for column, _ in words)
    if unnamed or any(is_total(word) for _, word in words):
        return len(words)
    return len(words) * any(_sums_up(rows, end, row, np.mean) for row in range(end, len(rows)))


def _summary_word(cells: list[str]) -> tuple[int, str] | None:
    """The column and text of the first cell that is not a number, if that is a word such as "Total" or "Mean"."""
    column, cell = next(((i, cell) for i, cell in enumerate(cells) if cell and not is_number(cell)), (0, ""))
    return (column, cell) if is_total(cell) or _STATISTIC.fullmatch(plain(cell)) else None


def _is_unnamed_sum(rows: Rows) -> bool:
    last = len(rows) - 1
    if not _sums_up(rows, last, last, np.sum):
        return False
    digits = sum(len(re.sub(r"[eEdD].*|\D", "", cell).strip("0")) for cell in rows.cells(last))
    if len(rows) < FEW_ROWS and digits <= FEW_DIGITS:
        return False
    # The centre of a symmetric design is the sum of the other points too.
    columns = [_column(rows, i) for i, cell in enumerate(rows.cells(last)) if is_number(cell)]
    ratios = [abs(values[last]) / (np.abs(values[:last]).max() or 1.0) for values in columns if values is not None]
    return max(ratios) > DOUBLING or (len(ratios) > 1 and max(ratios) > 1 and np.ptp(ratios) > DOUBLING - 2)


def _sums_up(rows: Rows, end: int, row: int, statistic: Callable[[Array], float]) -> bool:
    """Whether each number in a row is a statistic of the first `end` rows, up to the rounding of what is written."""
    cells = rows.cells(row)
    for column, cell in enumerate(cells if end >= MIN_SUMMED else []):
        if is_number(cell):
            values = _column(rows, column)
            if values is None or not np.isfinite(values).all():
                return False
            # Each of the terms and the result is off by up to half a unit in the last place that any of them shows.
            shown = min(int(Decimal(repr(float(x))).normalize().as_tuple().exponent) for x in values[[0, 1, 2, row]])
            rounding = 10.0**shown * (1 + end**0.5) / 2 if shown < 0 else 0.0
            # The second term allows for sums in single precision.
            if abs(statistic(values[:end]) - values[row]) > rounding + 1e-6 * abs(values[row]):
                return False
    return end >= MIN_SUMMED and any(map(is_number, cells))


def _column(rows: Rows, column: int) -> Array | None:
    """The values in a column; None unless it holds only numbers."""
    if (parsed := rows.parsed_column(column)) is not None:
        return parsed
    if is_number("".join(rows.cells(0)[column : column + 1])) and all(map(is_number, cells := rows.column(column))):
        with suppress(AmbiguousMarkError):
            return np.array(as_numbers(cells, rows.separator))
    return None
