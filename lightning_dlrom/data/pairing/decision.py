"""Pairs inputs with outputs by the best evidence that their files hold, and refuses where that is in doubt.

In turn: what the samples are called on both sides; the parameters in the outputs' names; and their order, if nothing
speaks against it.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from lightning_dlrom.assessment.coordinates import MAX_PARAMETERS
from lightning_dlrom.data.pairing.labels import MISSING, Label, by_numbers, by_text, join, labels_of, words
from lightning_dlrom.data.pairing.values import Match, find_matches
from lightning_dlrom.data.readers.case_names import Number, ordering
from lightning_dlrom.data.readers.source import Samples, Source, some
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.surrogate.names import locate

OPTION = "--data.pair_by"
POSITION = "position"
_IF_IN_ORDER = f"pass {OPTION} {POSITION} if the rows are in the order of"


@dataclass(frozen=True)
class Pairing:
    """Which output belongs to each input.

    Attributes:
        order: For each input the number of its output, or −1 if it has none. None if they pair by position.
        by: What they were paired by, in a word or two.
        reason: The same as a phrase.
    """

    order: Indices | None
    by: str
    reason: str


@dataclass(frozen=True)
class _Link:
    """A label of the inputs and one of the outputs, and for each input the output that is called alike."""

    rows: Label
    names: Label
    order: Indices
    is_literal: bool

    @property
    def lone_rows(self) -> list[str]:
        return _lone(self.rows.cells, self.order)

    @property
    def lone_names(self) -> list[str]:
        return [self.names.cells[i] for i in np.setdiff1d(np.arange(len(self.names.cells)), self.order)]

    @property
    def column(self) -> Label:
        return self.names if self.rows.header is None else self.rows

    @property
    def is_claimed(self) -> bool:
        """Whether the two labels must agree: both claim to identify the samples, or most cells are the same."""
        matched = (self.order != MISSING).mean() > 0.5 and self.rows.header != self.names.header
        is_text = not all(cell.isdigit() for cell in self.column.cells)
        return (self.rows.identifies and self.names.identifies) or (self.is_literal and matched and is_text)

    @property
    def holds(self) -> bool:
        """Whether it pairs the samples. If both sides had samples left over, the labels might be shifted."""
        left_over = [bool(self.lone_rows), bool(self.lone_names)]
        return not any(left_over) or (self.is_claimed and not all(left_over))

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        is_unique = len(set(self.rows.cells)) == len(self.rows.cells)
        return is_unique, self.is_claimed, self.is_literal


def _lone(cells: list[str], order: Indices) -> list[str]:
    """What the inputs without an output are called."""
    taken = {cells[i] for i in np.flatnonzero(order != MISSING)}
    return [f"the second {cells[i]}" if cells[i] in taken else cells[i] for i in np.flatnonzero(order == MISSING)]


def pair(inputs: Samples, outputs: Samples, pair_by: str | None, skip_failed: bool) -> Pairing:
    """Which output belongs to each input.

    Args:
        inputs: The samples of one source.
        outputs: The same for the outputs.
        pair_by: What the user said to pair by: "position", or columns with commas between them.
        skip_failed: Whether an input may lack its output.

    Returns:
        The pairing. If it is by position, the caller must still check that the counts agree.
    """
    if pair_by is not None and pair_by.casefold() == POSITION:
        return Pairing(None, POSITION, "as you stated")
    ours, theirs = labels_of(inputs.parts[0][0]), labels_of(outputs.parts[0][0])
    if not ours and not theirs and pair_by is None:
        _check_shared_columns(inputs.parts[0][0], outputs.parts[0][0])
        return Pairing(None, POSITION, "row i of the inputs goes with sample i of the outputs; neither has names")
    table, columns = _parameters(inputs)
    stated = _stated(pair_by, [*columns, *(label.name for label in ours + theirs if label.header is not None)])
    numbers = _numbers_in_names(theirs, columns)
    is_label_stated = bool(stated) and stated[0] not in columns
    matches = [] if is_label_stated else find_matches(numbers, table, columns, stated)
    links = _links(ours, theirs, stated)

    if pairing := _by_labels(links, matches, bool(stated)) or _by_values(matches, outputs.name):
        _check_complete(pairing, inputs.parts[0][0], skip_failed)
        return pairing
    if broken := [link for link in links if link.is_claimed or stated]:
        raise _disagreement(max(broken, key=lambda link: (link.order != MISSING).sum()))
    if stated and len(inputs) == len(outputs):
        return _by_rank(stated[0], ours, theirs)
    if len(inputs) == len(outputs):
        _check_shared_columns(inputs.parts[0][0], outputs.parts[0][0])
        _check_position(ours, theirs, matches, table)
    return Pairing(None, POSITION, _order_of(ours + theirs))


def _parameters(inputs: Samples) -> tuple[Array, list[str]]:
    """The inputs as a table with names for its columns, which has none if they are fields."""
    size = math.prod(inputs.shape)
    if size > MAX_PARAMETERS:
        return np.empty((len(inputs), 0)), []
    return inputs[np.arange(len(inputs))], inputs.parts[0][0].columns or [f"p{i}" for i in range(size)]


def _stated(pair_by: str | None, columns: list[str]) -> list[str]:
    """The columns that the user named, as their tables spell them."""
    spelled = {tuple(words(column)): column for column in columns}
    wanted = [] if pair_by is None else [tuple(words(name)) for name in pair_by.split(",")]
    if not all(name in spelled for name in wanted):
        raise InputError(f"{OPTION} cannot be {pair_by!r}. Give {POSITION}, or a column: {some(columns)}.")
    return [spelled[name] for name in wanted]


def _numbers_in_names(labels: list[Label], columns: list[str]) -> list[Number]:
    """The numbers in the outputs' file names, and those of their labels that are named as a parameter is."""
    numbers = []
    for label in labels:
        if label.header is None:
            numbers += label.numbers
        elif words(label.header) in map(words, columns) and len(label.numbers) == 1:
            numbers.append(
                Number(
                    " ".join(words(label.header)) + label.numbers[0].lead,
                    label.numbers[0].texts,
                    label.numbers[0].values,
                )
            )
    return numbers


def _links(ours: list[Label], theirs: list[Label], stated: list[str]) -> list[_Link]:
    links = []
    for rows, names in product(ours, theirs):
        if stated and not any(label.header is not None and label.name in stated for label in (rows, names)):
            continue
        # Labels that repeat, such as a status or the case of a time step, can be compared only with their like.
        are_alike = words(rows.header or "") == words(names.header or "") and None not in (rows.header, names.header)
        if not are_alike and not (rows.is_mostly_distinct and names.is_mostly_distinct):
            continue
        if not stated and rows.cells != names.cells and (rows.only_numbers_rows or names.only_numbers_rows):
            continue
        literal, numbered = by_text(rows, names), by_numbers(rows, names)
        is_literal = (literal != MISSING).sum() >= (numbered != MISSING).sum()
        link = _Link(rows, names, literal if is_literal else numbered, bool(is_literal))
        if stated or link.is_claimed or link.rank[0]:
            links.append(link)
    return links


def _by_labels(links: list[_Link], matches: list[Match], is_stated: bool) -> Pairing | None:
    sound = [link for link in links if link.holds]
    if not sound:
        return None
    best = max(sound, key=lambda link: link.rank)
    # A label that only happens to fit does not outweigh one that names most files and misses some.
    if any(link.is_claimed and link.rank > best.rank and (link.order != MISSING).mean() > 0.5 for link in links):
        return None
    rivals = [
        link.column.name for link in sound if link.rank == best.rank and not np.array_equal(link.order, best.order)
    ]
    paired = best.order != MISSING
    rivals += [
        match.column
        for match in matches
        if match.is_sure and match.is_nested and (match.of_rows != match.of_names[best.order])[paired].any()
    ]
    if best.column.is_index and best.rows.header != best.names.header and (np.diff(best.order) < 0).any():
        rivals.append(POSITION)
    if rivals and not is_stated:
        choices = [rivals[0]] if best.column.header is None else [best.column.name, rivals[0]]
        raise InputError(
            f"Pairing {best.rows} with {best.names} gives other pairs than going by {rivals[0]}. Mend the table, or "
            f"settle it with {' or '.join(f'{OPTION} {choice}' for choice in choices)}."
        )
    by = "names" if best.column.header is None else best.column.name
    return Pairing(best.order, by, f"{best.rows} matched with {best.names}")


def _by_values(matches: list[Match], outputs: str) -> Pairing | None:
    sure = [match for match in matches if match.is_sure and match.is_nested]
    of_names = list(zip(*(match.of_names for match in sure), strict=True))
    if not sure or len(set(of_names)) < len(of_names):
        return None
    order = join(zip(*(match.of_rows for match in sure), strict=True), of_names)
    if MISSING in order and (order != MISSING).sum() < len(of_names):
        return None
    by = ",".join(match.column for match in sure)
    return Pairing(order, by, f"the names in {outputs} give the values of {by}")


def _by_rank(column: str, ours: list[Label], theirs: list[Label]) -> Pairing:
    """The side without names is in the rising order of the other's column."""
    label = next((label for label in ours + theirs if label.header is not None and label.name == column), None)
    if label is None or not label.numbers:
        raise InputError(
            f"The outputs have no names that give {column}, so they cannot be paired by it. Add a column `file` or "
            f"`case` that names them, or {_IF_IN_ORDER} the outputs."
        )
    rising = np.lexsort([number.values for number in ordering(label.numbers)][::-1])
    order = np.argsort(rising) if label in ours else rising
    return Pairing(order, column, f"as you stated, the other file is in the rising order of {label}")


def _disagreement(link: _Link) -> InputError:
    sides = ((link.lone_rows, "no output"), (link.lone_names, "no input"))
    left_over = " and ".join(f"there is {lack} for {some(cells)}" for cells, lack in sides if cells)
    return InputError(
        f"Cannot match {link.rows} with {link.names}: {left_over}. Make them agree, or {_IF_IN_ORDER} the outputs."
    )


def _check_complete(pairing: Pairing, inputs: Source, skip_failed: bool) -> None:
    assert pairing.order is not None
    if len(lone := np.flatnonzero(pairing.order == MISSING)) and not skip_failed:
        cells = inputs.labels.get(pairing.by) or inputs.cases
        named = some(_lone(cells, pairing.order)) if cells else f"sample {some(lone.tolist())} (counting from 0)"
        raise InputError(
            f"There is no output for {named} of {inputs.name}, going by {pairing.by}. Add those, or pass "
            "--data.skip_failed true to train without them."
        )


def _check_position(ours: list[Label], theirs: list[Label], matches: list[Match], table: Array) -> None:
    """Refuse to pair by position if the names speak against it, or give no order."""
    for match in matches:
        if not np.array_equal(match.of_rows, match.of_names):
            row = int(np.argmax(match.of_rows != match.of_names))
            raise InputError(
                f"The names in {theirs[0].owner} seem to give {match.column}, but do not agree with the inputs: "
                f"{theirs[0].cells[row]} would go with row {row} (counting from 0). Add a column `file`, or pass "
                f"{OPTION} {match.column} if they do give it, or {_IF_IN_ORDER} the names."
            )
    for label in ours + theirs:
        if label.header is None and not _is_counted(label, matches, table):
            raise InputError(
                f"Cannot tell which row goes with each of {label} ({some(label.cells)}): they neither count the cases "
                f"nor give a parameter's values. Add a column `file` that names them, or {_IF_IN_ORDER} this list."
            )
        is_id = label.identifies or all(cell.isdigit() for cell in label.cells)
        # An id that is there twice does not put the others in order.
        counter = next((number for number in label.numbers if number.counts and label.is_mostly_distinct), None)
        if label.header is not None and is_id and counter and (np.diff(counter.values) < 0).any():
            raise InputError(
                f"The numbers in {label} are out of order ({some(label.cells)}), and the other file has none to match. "
                f"Pass {OPTION} {label.name} if its samples rise with those numbers, or {OPTION} {POSITION} if they "
                "follow the rows."
            )


def _check_shared_columns(inputs: Source, outputs: Source) -> None:
    """Refuse two tables that have the same column, such as the case of each time step, in different orders."""
    if not (inputs.columns and outputs.columns and inputs.table and outputs.table):
        return
    for column, place in enumerate(locate(inputs.columns, outputs.columns)):
        if place is None:
            continue
        ours, theirs = inputs.array[:, column], outputs.array[:, place]
        if np.array_equal(np.sort(ours), np.sort(theirs)) and not np.array_equal(ours, theirs):
            raise InputError(
                f"{inputs.name} and {outputs.name} have the same values of {inputs.columns[column]!r} in different "
                f"orders. Sort both alike, or {_IF_IN_ORDER} the outputs."
            )


def _is_counted(names: Label, matches: list[Match], table: Array) -> bool:
    """Whether the order of some names is that of a count, or has been checked against the parameters."""
    numbers = ordering(names.numbers)
    if len(set(zip(*(number.values for number in numbers), strict=True))) < len(names.cells):
        return False
    unchecked = [number for number in numbers if not any(match.number is number for match in matches)]
    if all(number.counts for number in unchecked):
        return True
    # Evenly spaced numbers may count steps, but may also be the one parameter of a sweep in another unit.
    varying = table[:, np.ptp(table, axis=0) > 0]
    is_sweep_out_of_order = varying.shape[1] == 1 and (np.diff(varying[:, 0]) < 0).any()
    return all(number.strides for number in unchecked) and not is_sweep_out_of_order


def _order_of(labels: list[Label]) -> str:
    names = next((label for label in labels if label.header is None), None)
    if names is None:
        return "row i of the inputs goes with sample i of the outputs"
    return f"the rows follow the rising numbers in {names}"
