"""What stands above the data of a table: titles, the names of the columns, and their units."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_dlrom.data.readers.cells import Line, is_comment, is_missing, is_number
from lightning_dlrom.surrogate.names import split_unit

# A row under the names holds units if each cell is in brackets, a dash, or made of these symbols.
_SYMBOL = (
    r"[kMGcmµμun]?(m|g|s|A|K|mol|N|Pa|J|W|V|Hz|T|S|F|L|l|bar|rad|ohm|Ω|eV)|min|h|deg|°[CF]?|C|psi|ft|in|lbf?|rpm|%"
)
_UNIT = re.compile(rf"[\[(].*[\])]|[-–]|1/\w+|({_SYMBOL})(({_SYMBOL})|[-\d^²³/*·() ]){{0,12}}")
_NAME_WITH_UNIT = re.compile(r"[^\s(\[]\S*(?: [(\[][^)\]]*[)\]])?|\S+")


@dataclass(frozen=True)
class Head:
    """The top of a table.

    Attributes:
        names: The name of each column, with its unit if a row gives one; None if there is no header.
        header: The cells of the header as they stand, which a file joined from several repeats.
        start: The position of the first row of data among the lines.
        titles: The numbers of the lines above it that are neither names, units nor comments.
    """

    names: list[str] | None
    header: list[str] | None
    start: int
    titles: list[int]


def find_head(lines: list[Line], separator: str) -> Head | None:
    """Where the data starts among the first lines of a table, and what names it. None if no line holds numbers."""
    rows = [cells for _, cells in lines]
    patterns = {i: _numeric_columns(cells) for i, cells in enumerate(rows) if not is_comment(cells)}
    # The data's pattern holds the most numbers. Later rows win ties, since titles hold numbers too.
    counted = Counter(pattern for pattern in reversed(patterns.values()) if pattern)
    if not counted:
        return None
    numeric = max(counted, key=lambda pattern: counted[pattern] * len(pattern))
    first_sound = next(i for i, pattern in patterns.items() if pattern >= numeric)
    width = len(rows[first_sound])

    above = [_as_names(cells, separator) for cells in rows[:first_sound]]
    # Between spaces, the words of a title would pass for names.
    used = _header_rows(above, numeric, width if separator == " " else None)
    others = [i for i in range(first_sound) if i in patterns and i not in used]
    # A damaged first row must be refused as data, not skipped as a title.
    if used:
        damaged = [i for i in others if i > used[0] and (len(rows[i]) > 1 or width == 1 or _holds(rows[i]))]
    else:
        damaged = [i for i in others if _is_like(rows[i], width)]
    start = min(damaged, default=first_sound)
    titles = [lines[i][0] for i in others if i < start]
    if not used:
        return Head(None, None, start, titles)
    return Head(_with_units(*(above[i] for i in used)), rows[used[0]], start, titles)


def _header_rows(above: list[list[str]], numeric: frozenset[int], width: int | None) -> list[int]:
    """Among the rows above the data, that of the names and then that of the units, as far as there are any."""
    named = [i for i, cells in enumerate(above) if _names(cells, numeric) and width in (None, len(cells))]
    named = [i for i in named if not (i - 1 in named and _are_units(above[i]))]
    if not named:
        return []
    # Names differ from one another, which the cells of a row such as "failed,failed" do not.
    distinct = [i for i in named if len(set(above[i]) - {""}) == sum(map(bool, above[i]))]
    place = (distinct or named)[-1]
    return [place, place + 1] if place + 1 < len(above) and _are_units(above[place + 1]) else [place]


def _numeric_columns(cells: list[str]) -> frozenset[int]:
    return frozenset(i for i, cell in enumerate(cells) if is_number(cell))


def _is_like(cells: list[str], width: int) -> bool:
    """Whether a row is as wide as the data and has a value, or is a good part of such a row."""
    return _holds(cells) if len(cells) == width else len(cells) > width // 2 and all(map(is_number, cells))


def _holds(cells: list[str]) -> bool:
    """Whether a row has a value, or the mark of a missing one."""
    return any(is_number(cell) or is_missing(cell) for cell in cells)


def _as_names(cells: list[str], separator: str) -> list[str]:
    """The cells of a line without the # or % before a header. Between spaces, a unit joins the name before it."""
    if separator == " ":
        return _NAME_WITH_UNIT.findall(" ".join(cells).lstrip("#% ")) or cells
    return [cells[0].lstrip("#% ") or cells[0], *cells[1:]]


def _names(cells: list[str], numeric: frozenset[int]) -> bool:
    """Whether a row has text above every numeric column, except that pandas leaves its index, the first, unnamed."""
    above = [cells[i] if i < len(cells) else "" for i in sorted(numeric)]
    above = above[1:] if len(above) > 1 and not above[0] else above
    return all(above) and not any(map(is_number, above)) and not all(map(is_missing, above))


def _are_units(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and all(_UNIT.fullmatch(cell) and not is_missing(cell) for cell in filled)


def _with_units(names: list[str], units: Sequence[str] = ()) -> list[str]:
    joined = list(names)
    for i, (name, cell) in enumerate(zip(names, units, strict=False)):
        unit = (cell[1:-1] if cell.startswith(("(", "[")) else cell).strip(" -–")
        if name and unit and not split_unit(name)[1]:
            joined[i] = f"{name} ({unit})"
    return joined
