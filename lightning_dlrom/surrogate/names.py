"""Matching the names of columns as people type them: in any order, case and spacing, with or without a unit."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from lightning_dlrom.errors import InputError

# As many names as fit in a line of a message.
MAX_LISTED = 8

_WITH_UNIT = re.compile(r"(?P<name>.+?)\s*[(\[](?P<unit>(?:[^()\[\]]|\([^()]*\))*)[)\]]", re.DOTALL)
# What the library calls inputs that came without names.
_MADE_UP = re.compile(r"(p|value |channel )?\d+")
_SPACING = re.compile(r"[\s_]+|-(?=[^\W\d])")


def plain(name: str) -> str:
    """A name without its case and spacing.

    >>> plain(" Inlet_Speed") == plain("inlet speed") == plain("inlet-speed")
    True
    """
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())


def split_unit(name: str) -> tuple[str, str]:
    """A name and the unit in brackets after it, which is empty if there is none.

    >>> split_unit("load [kN]"), split_unit("ratio (-)")
    (('load', 'kN'), ('ratio', ''))
    """
    found = _WITH_UNIT.fullmatch(unicodedata.normalize("NFKC", name).strip())
    return (found["name"], found["unit"].strip(" -")) if found else (name, "")


def same_unit(first: str, second: str) -> bool:
    """Whether two units agree, as far as both are stated. Their case counts only where it tells milli from mega."""
    if not first or not second:
        return True
    if first[1:] == second[1:] and {first[0], second[0]} == {"m", "M"} and len(first) > 1:
        return False
    return plain(first) == plain(second)


def locate(wanted: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """Where each wanted name stands among the given ones; None if nowhere, or if several could be meant.

    The same spelling comes first, so that `E` and `e` can both be names.

    >>> locate(["width", "E", "e", "depth (m)"], ["e", "Width (m)", "E", "depth (mm)"])
    [1, 2, 0, None]
    """
    places: list[int | None] = [None] * len(wanted)
    spellings: list[Callable[[str], str]] = [str, _bare, plain, lambda name: plain(_bare(name))]
    for spelling in spellings:
        taken = set(places)
        sought = {i: spelling(name) for i, name in enumerate(wanted) if places[i] is None}
        free = {j: spelling(name) for j, name in enumerate(given) if j not in taken}
        times_sought, times_free = Counter(sought.values()), Counter(free.values())
        place_of = {name: j for j, name in free.items()}
        for i, name in sought.items():
            unique = times_sought[name] == times_free[name] == 1
            if unique and same_unit(split_unit(wanted[i])[1], split_unit(given[place_of[name]])[1]):
                places[i] = place_of[name]
    return places


def order_of(wanted: Sequence[str], given: Sequence[str], what: str, remedy: str = "") -> list[int]:
    """Where each wanted name stands among the given ones, which must be the same names.

    Args:
        wanted: The names in training.
        given: Those of a query or a test set.
        what: What the message of a refusal calls that.
        remedy: What it advises besides renaming.

    Returns:
        The indices that put the given columns in the wanted order.
    """
    if list(wanted) == list(given):  # The usual case, and queries must be quick.
        return list(range(len(given)))
    places = locate(wanted, given)
    found = [place for place in places if place is not None]
    missing = [name for name, place in zip(wanted, places, strict=True) if place is None]
    spare = [given[j] for j in sorted(set(range(len(given))) - set(found))]
    if missing or spare:
        faults = [f"{verb} {quoted(names)}" for verb, names in (("lacks", missing), ("has", spare)) if names]
        advice = f"Give it the names and units of training: {quoted(wanted)}. {remedy}".strip()
        raise InputError(f"{what} {' and '.join(faults)}. {advice}")
    return found


def training_names(info: dict[str, Any]) -> list[str] | None:
    """The name of each number in a surrogate's input, from its `info`; None unless its user or problem named them."""
    if columns := info.get("origin", {}).get("input_columns"):
        return list(columns) if are_names(columns) else None
    space = info["spaces"][0]
    scalars = {int(field["dofs"].item()): name for name, field in space["fields"].items() if field["dofs"].size == 1}
    names = [scalars[dof] for dof in sorted(scalars)]
    return names if len(names) == len(space["fields"]) and not all(map(_MADE_UP.fullmatch, names)) else None


def are_names(columns: Sequence[str] | None) -> bool:
    """Whether a header says more than pandas' default, 0, 1, 2, …"""
    return columns is not None and list(columns) != [str(i) for i in range(len(columns))]


def quoted(names: Sequence[str]) -> str:
    """The first names of a list, for a message."""
    rest = len(names) - MAX_LISTED
    return ", ".join(map(repr, names[:MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def _bare(name: str) -> str:
    return split_unit(name)[0].strip()
