"""The numbers in the names of files and groups, which count the cases or give their parameters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np

from lightning_dlrom.spaces import Array

# Where a point would upset other tools, people write 0p125.
_NUMBER = re.compile(r"(\d+(?:[.,p]\d+)?(?:e[-+]?\d{1,3}(?!\d))?)")
_WHOLE_NUMBER = re.compile(r"(\d+)")
_SIGNS = {"": 1, "+": 1, "p": 1, "-": -1, "m": -1, "neg": -1}


@dataclass(frozen=True)
class Number:
    """A number that stands at the same place in some names, and differs between them.

    Attributes:
        lead: The text before it, back to the last such number.
        texts: Its digits in each name.
        values: Its value in each name, with its sign.
    """

    lead: str
    texts: list[str]
    values: Array

    @cached_property
    def levels(self) -> Array:
        """Its distinct values, rising."""
        return np.unique(self.values)

    @property
    def is_unique(self) -> bool:
        """Whether it tells all names apart."""
        return len(self.levels) == len(self.values)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it is written in digits alone, with no sign."""
        return all(map(str.isdigit, self.texts)) and bool(self.levels[0] >= 0)

    @property
    def counts(self) -> bool:
        """Whether it counts by ones. Up to half of the numbers may be missing, as those of failed jobs are."""
        return self.is_whole and 1 in np.diff(self.levels) and bool(np.ptp(self.levels) < 2 * len(self.levels))

    @property
    def strides(self) -> bool:
        """Whether it counts by any fixed stride, as the numbers of saved time steps do."""
        return self.counts or (self.is_whole and len(np.unique(np.diff(self.levels))) == 1)

    @cached_property
    def rounding(self) -> Array:
        """The most that printing can have moved each level: half a unit of its last digit.

        Names drop trailing zeros, so the longest shows how many decimals, or significant digits, were printed.
        """
        printed = [Decimal(text).as_tuple() for text in set(self.texts)]
        by_decimals = 10.0 ** min(int(number.exponent) for number in printed)
        leading = np.floor(np.log10(np.abs(self.levels).clip(by_decimals)))
        by_digits = 10.0 ** (leading + 1 - max(len(number.digits) for number in printed))
        return np.maximum(by_decimals, by_digits) / 2


def common_start(texts: Sequence[str]) -> str:
    """The letters with which all texts begin."""
    first, last = min(texts), max(texts)
    return next((first[:i] for i, letter in enumerate(first) if letter != last[i]), first)


def distinctive(names: list[str]) -> list[str]:
    """Names without the beginning and the end that they share.

    >>> distinctive(["run_a/u", "run_b/u"])
    ['a', 'b']
    """
    start, end = len(common_start(names)), len(common_start([name[::-1] for name in names]))
    return [name[start : len(name) - end] for name in names]


def numbers_in(names: list[str]) -> list[Number]:
    """The numbers that differ between names, from the left and as far as the names are alike in all else.

    >>> [number.values.tolist() for number in numbers_in(["a-0.5_run-1.vtu", "a0.25_run-2.vtu"])]
    [[-0.5, 0.25], [1.0, 2.0]]
    """
    columns = _pieces(names, _NUMBER)
    # No one format prints both 1.1 and 1.10, so there the point only separates two counts.
    decimals = [{text for text in texts if not text.isdigit() and "e" not in text} for texts in columns[1::2]]
    if any(f"{text}0" in texts for texts in decimals for text in texts):
        columns = _pieces(names, _WHOLE_NUMBER)
    numbers: list[Number] = []
    lead = ""
    for gaps, digits in zip(columns[::2], columns[1::2], strict=False):
        common = common_start(gaps)
        if any(gap[len(common) :] not in _SIGNS for gap in set(gaps)):
            break
        # A hyphen in every name only separates, unless something else has done so.
        all_negative = len(set(gaps)) == 1 and re.search(r"[\W_]-$", common)
        signs = [-1 if all_negative else _SIGNS[gap[len(common) :]] for gap in gaps]
        texts = [text.replace("p", ".").replace(",", ".") for text in digits]
        values = np.array(signs) * np.array(list(map(float, texts)))
        if not np.isfinite(values).all():  # A hash that only looks like a number.
            break
        lead += common
        if np.ptp(values) == 0:
            lead += digits[0]
            continue
        if not any(np.array_equal(values, number.values) for number in numbers):
            numbers.append(Number(lead, texts, values))
        lead = ""
    return numbers


def _pieces(names: list[str], number: re.Pattern[str]) -> list[tuple[str, ...]]:
    """In turn, the text before a number in each name, and that number in each."""
    return list(zip(*(number.split(name.casefold()) for name in names), strict=False))


def ordering(numbers: list[Number]) -> list[Number]:
    """The numbers that put names in order: one that counts them, or else the first few that tell them apart."""
    if counter := next((number for number in numbers if number.is_unique and number.counts), None):
        return [counter]
    for count in range(1, len(numbers)):
        if len(set(zip(*(number.values for number in numbers[:count]), strict=True))) == len(numbers[0].values):
            return numbers[:count]
    return numbers


def in_order(names: list[str]) -> list[str]:
    """Names by the rising values of their numbers.

    >>> in_order(["nu_0.2", "nu_-1", "nu_0.125", "nu_1e-3"])
    ['nu_-1', 'nu_1e-3', 'nu_0.125', 'nu_0.2']
    """
    numbers = ordering(numbers_in(names))
    if len(numbers) == 1 and numbers[0].is_unique:
        return [names[i] for i in np.argsort(numbers[0].values)]

    def key(i: int) -> tuple[object, ...]:
        pieces = _WHOLE_NUMBER.split(names[i])
        return *(number.values[i] for number in numbers), [int(p) if k % 2 else p for k, p in enumerate(pieces)]

    return [names[i] for i in sorted(range(len(names)), key=key)]
