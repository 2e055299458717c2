"""COMSOL's export in its Spreadsheet format: a row for each node, with coordinates and then a column for each case.

% Dimension:    2
% Nodes:        81
% X    Y    T (K) @ k=1    T (K) @ k=2
"""

import re

import numpy as np

from lightning_dlrom.data.readers.points import on_points
from lightning_dlrom.data.readers.source import Source
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.surrogate.names import locate, quoted

_HEAD = re.compile(r"(%.*\n)+")
_FACT = re.compile(r"^% *(Dimension|Nodes|Expressions)\W+(\d+)", re.MULTILINE)
# Long names leave a single space between columns, so the line is taken apart by the form of a name: "d(T,x) (K/m)".
_BRACKETS = r"\((?:[^()]|\([^()]*\))*\)"
_EXPRESSION = rf'(?:[^\s,;"()@]|{_BRACKETS})+(?: {_BRACKETS})?'
_SETTING = re.compile(r'([^\s,;"=]+) ?= ?([^\s,;"\[]+)')


def is_export(text: str) -> bool:
    """Whether a text starts as COMSOL's export of values at nodes does."""
    return {"Dimension", "Nodes"} <= _facts(text).keys()


def without_head(text: str) -> str:
    """The rows of an export."""
    return text[len(_head(text)) :]


def _head(text: str) -> str:
    return found[0] if (found := _HEAD.match(text)) else ""


def _facts(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in _FACT.findall(_head(text))}


def read_export(text: str, values: Array, key: str | None, name: str) -> Source:
    """The cases of an export.

    Args:
        text: The file's text.
        values: Its rows.
        key: The expressions to take, by default all; or else swept parameters, which gives a table of the cases.
        name: What messages call it.

    Returns:
        A sample for each case, with its expressions end to end and its parameters as labels.
    """
    facts = _facts(text)
    dimension = facts["Dimension"]
    columns = _columns(_head(text).splitlines()[-1][1:], dimension)
    if not columns or values.shape != (facts["Nodes"], dimension + len(columns)):
        raise InputError(
            f"{name} announces {facts['Nodes']} nodes and names {dimension} coordinates and {len(columns)} values, "
            f"but its rows have shape {values.shape}. Export it again, with the data format Spreadsheet."
        )
    expressions = list(dict.fromkeys(expression for expression, _ in columns))
    places = {wanted: [i for i, (found, _) in enumerate(columns) if found == wanted] for wanted in expressions}
    cases = [columns[i][1] for i in places[expressions[0]]]
    if any([columns[i][1] for i in own] != cases for own in places.values()):
        raise InputError(f"The expressions of {name} are not given for the same cases. Export them from one dataset.")
    swept = {parameter: [case.get(parameter, "") for case in cases] for parameter in cases[0]}

    if key is not None:
        wanted = [part.strip() for part in key.split(",")]
        if parameters := _all_of(wanted, list(swept)):
            table = np.array([swept[parameter] for parameter in parameters], float).T
            return Source(table, name, 0, columns=parameters, table=True)
        if not (picked := _all_of(wanted, expressions)):
            raise InputError(f"{name} has no {key!r}. Name some of {quoted(expressions)}, or of {quoted(list(swept))}.")
        expressions = picked
    samples = np.vstack([values[:, dimension:][:, places[expression]] for expression in expressions])
    space = on_points(values[:, :dimension])
    parts = {expression.partition(" (")[0]: space for expression in expressions}
    note = f"a COMSOL export, whose first {dimension} columns place the nodes"
    # A sweep keeps its cases in columns, as the user sees them. The steps of one run come first, as in mesh files.
    array, axis = (samples, 1) if swept.keys() - {"t"} else (samples.T, 0)
    return Source(array, name, axis, Space.product(parts), labels=swept, notes=(note,))


def _columns(header: str, dimension: int) -> list[tuple[str, dict[str, str]]]:
    """The expression and the parameters' values of each column after the coordinates."""
    _, *pieces = re.split(rf"({_EXPRESSION}) @ ", header)
    if not pieces:
        return [(expression, {}) for expression in re.findall(_EXPRESSION, header)[dimension:]]
    return [(found, dict(_SETTING.findall(case))) for found, case in zip(pieces[::2], pieces[1::2], strict=True)]


def _all_of(wanted: list[str], names: list[str]) -> list[str]:
    """The names that are wanted, or none unless all are there."""
    places = [place for place in locate(wanted, names) if place is not None]
    return [names[place] for place in places] if len(places) == len(wanted) else []
