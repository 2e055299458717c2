"""Matching samples by the parameters that their names give, as nu_0.125.vtu does."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_dlrom.data.pairing.labels import MISSING, words
from lightning_dlrom.data.readers.case_names import Number
from lightning_dlrom.spaces import Array, Indices

# A parameter that was stored in single precision differs from its name by this much.
RELATIVE_ROUND_OFF = 1e-6
# Even steps that were printed with three or four digits differ by less than this share.
EVEN = 0.05


@dataclass(frozen=True)
class Match:
    """A number in the outputs' names, and the column of the inputs that it gives.

    Attributes:
        number: The number.
        column: What messages call the column.
        of_rows: For each input, the level of the number that it has, or `MISSING`.
        is_sure: Whether the number can mean nothing else.
    """

    number: Number
    column: str
    of_rows: Indices
    is_sure: bool

    @property
    def of_names(self) -> Indices:
        """For each name, the level of the number that it has."""
        return np.searchsorted(self.number.levels, self.number.values)

    @property
    def levels_met(self) -> int:
        """How many levels of the number some input has."""
        return len(set(self.of_rows.tolist()) - {MISSING})

    @property
    def is_whole(self) -> bool:
        """Whether inputs and names have just the same values."""
        return MISSING not in self.of_rows and self.levels_met == len(self.number.levels)

    @property
    def is_nested(self) -> bool:
        """Whether the names have all the inputs' values, or the inputs all the names'."""
        return MISSING not in self.of_rows or self.levels_met == len(self.number.levels)


def _is_row_number(number: Number) -> bool:
    return number.counts and number.levels[0] <= 1


def _is_shuffled_sweep(values: Array) -> bool:
    """Whether values are evenly spaced but not rising, so that a count in the names may be them in another unit."""
    steps = np.diff(np.unique(values))
    return len(steps) > 1 and bool(np.ptp(steps) < EVEN * steps.mean() and (np.diff(values) < 0).any())


def _levels_of(values: Array, number: Number, may_be_rounded: bool) -> Indices:
    """The level of a number that each value would be printed as, or `MISSING`."""
    levels = number.levels
    nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
    tolerance = RELATIVE_ROUND_OFF * np.abs(levels) + (number.rounding if may_be_rounded else 0)
    return np.where(np.abs(values - levels[nearest]) <= tolerance[nearest], nearest, MISSING)


def _match(number: Number, column: str, values: Array, is_named: bool) -> Match:
    # The hyphen of T-5 and T-10 is a sign if all values are negative.
    if number.lead.endswith("-") and number.levels[0] >= 0 and (values <= 0).all():
        values = -values
    may_be_rounded = not number.is_whole or (is_named and not _is_row_number(number))
    return Match(number, column, _levels_of(values, number, may_be_rounded), is_named)


def find_matches(numbers: list[Number], table: Array, columns: list[str], stated: list[str]) -> list[Match]:
    """The columns that some numbers give.

    Args:
        numbers: The numbers in the outputs' names.
        table: The inputs, with a column for each parameter.
        columns: The names of the columns.
        stated: Those that the user said to pair by, if any. Others are then passed over.

    Returns:
        A match for each number that has a column's values, or that follows a column's name whatever its values.
    """
    free = [i for i, column in enumerate(columns) if column in stated or not stated]
    matches = []
    for number in numbers:
        lead = words(number.lead)
        named = [i for i in free if (name := words(columns[i])) and lead[-len(name) :] == name]
        named.sort(key=lambda i: -len(columns[i]))
        found = {i: _match(number, columns[i], table[:, i], i in named or bool(stated)) for i in free}
        fitting = [i for i in named if found[i].is_nested] or [i for i in free if found[i].is_whole]
        # In T_3.vtu, 3 may count the files of a field T, beside a parameter T.
        if not fitting and named and (not _is_row_number(number) or _is_shuffled_sweep(table[:, named[0]])):
            fitting = named
        if fitting:
            match = found[fitting[0]]
            alone = all(np.array_equal(found[i].of_rows, match.of_rows) for i in fitting)
            matches.append(replace(match, is_sure=match.is_sure or (alone and not _is_row_number(number))))
            free.remove(fitting[0])
    return matches
