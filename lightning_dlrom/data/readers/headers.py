"""What stands above the data of a table: titles, the names of the columns, and their units."""

import re
from collections import Counter
from dataclasses import dataclass

from lightning_dlrom.data.readers.cells import Line, is_comment, is_missing, is_number
from lightning_dlrom.surrogate.names import split_unit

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
    # Later rows win ties, since titles hold numbers too.
    counted = Counter(pattern for pattern in reversed(patterns.values()) if pattern)
    if not counted:
        return None
    numeric = max(counted, key=lambda pattern: counted[pattern] * len(pattern))
    sound = next(i for i, pattern in patterns.items() if pattern >= numeric)

    above = {i: _as_names(rows[i], separator) for i in range(sound)}
    # Between spaces, the words of a title would pass for names.
    named = [i for i in above if _names(above[i], numeric) and (separator != " " or len(above[i]) == len(rows[sound]))]
    named = [i for i in named if not (i - 1 in named and _are_units(above[i]))]
    # Names differ from one another, which the cells of a row such as "failed,failed" do not.
    place = max(named, key=lambda i: (len(set(above[i]) - {""}) == sum(map(bool, above[i])), i), default=None)
    has_units = place is not None and place + 1 < sound and _are_units(above[place + 1])

    # A damaged first row must be refused as data, not skipped as a title.
    if place is None:
        damaged = [i for i in range(sound) if i in patterns and _is_like(rows[i], len(rows[sound]))]
    else:
        below = range(place + 1 + has_units, sound)
        damaged = [i for i in below if i in patterns and (len(rows[i]) > 1 or len(numeric) == 1 or _holds(rows[i]))]
    start = min([*damaged, sound])
    used = () if place is None else range(place, place + 1 + has_units)
    titles = [lines[i][0] for i in range(start) if i in patterns and i not in used]
    if place is None:
        return Head(None, None, start, titles)
    return Head(_with_units(above[place], above[place + 1] if has_units else []), rows[place], start, titles)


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


def _with_units(names: list[str], units: list[str]) -> list[str]:
    joined = list(names)
    for i, (name, cell) in enumerate(zip(names, units, strict=False)):
        unit = (cell[1:-1] if cell.startswith(("(", "[")) else cell).strip(" -–")
        if name and unit and not split_unit(name)[1]:
            joined[i] = f"{name} ({unit})"
    return joined
