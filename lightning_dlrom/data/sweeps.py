"""Finds the inputs, such as time or frequency, that are swept within each case of a set.

Rows belong to one case if they agree in all other inputs. A sweep is told from a parameter by its name, or else by its
values: those of a sweep are stepped through alike in every case, while those of a case were often drawn at random.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from lightning_dlrom.spaces import Array, Indices

_SWEEP_NAME = re.compile(r"(t|(?i:time|times|timestep|step|freq|frequency|omega))([^A-Za-z0-9].*)?")

# An input with fewer values than this is a parameter with a few levels, unless more speaks for a sweep.
MANY_LEVELS = 8
# Time and frequency. Inputs that are tied to one of them, such as sin t, do not count.
MAX_SWEEPS = 2
# The fewest cases that fill the training, validation and test splits.
MIN_CASES = 3
# Chance joins a few rows of rounded values. A sweep joins at least this share.
MIN_JOINED = 0.1
# The share of the cases that must start alike, or advance evenly, for a sweep to count as stepped.
MOST = 0.8
# A design is cut into few cases only where solutions of other cases lie this many times farther than the nearest.
LEAK = 3.0
# Single precision, with some room: values that agree to this share are one level.
SAME_VALUE = 2e-7
# Steps that agree to this share are equal, also when times were written with three digits.
SAME_STEP = 0.02
# How many rows and cases are examined to judge all.
EXAMINED = 200


def levels(column: Array) -> Indices:
    """The values of a column as integers in the same order, equal where they agree up to single precision.

    >>> levels(np.array([0.3, 0.1, 0.1 + 0.2, 0.7]))
    array([1, 0, 1, 2])
    """
    values, inverse = np.unique(column, return_inverse=True)
    # Beside a large offset, single precision would blur distinct values.
    tolerance = np.minimum(SAME_VALUE * np.abs(values[1:]), 10 * SAME_VALUE * np.ptp(values))
    return np.concatenate([[0], np.cumsum(np.diff(values) > tolerance)])[inverse]


def combined(labels: list[Indices], count: int) -> Indices:
    """Numbers from 0 for `count` rows, equal where all the labels are."""
    result = np.zeros(count, np.int64)
    for column in labels:
        if result.max() >= 2**62 // (int(column.max()) + 1):
            result = np.unique(result, return_inverse=True)[1]
        result = result * (int(column.max()) + 1) + column
    return np.unique(result, return_inverse=True)[1]


def _is_regular(values: Array) -> bool:
    """Whether increasing values fill a lattice or have smoothly changing steps, as no random ones do."""
    steps = np.diff(values)
    if len(steps) < 2:
        return False
    changes = np.diff(np.log(steps), 2 if len(steps) > 2 else 1)
    fills_lattice = len(values) >= MANY_LEVELS and np.median(steps) < 1.01 * steps.min()
    # Between random values, successive steps typically differ by a factor of three.
    return bool(fills_lattice or np.quantile(np.abs(changes), 0.6) < 0.1)


@dataclass(eq=False)
class _Factor:
    """Columns that change together.

    Attributes:
        columns: Their numbers.
        labels: The level of each row, in the order of the first column's values.
        values: The columns themselves.
        named: Whether one is called time or frequency.
    """

    columns: list[int]
    labels: Indices
    values: Array
    named: bool

    @cached_property
    def count(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def width(self) -> int:
        """The number of its columns, without those that repeat the first, as the pieces of a time channel do."""
        return 1 + int((~np.isclose(self.values, self.values[:, :1], rtol=1e-9, atol=0)).any(axis=0).sum())

    @cached_property
    def increasing(self) -> Array:
        """The first column's value at each level."""
        values = np.empty(self.count)
        values[self.labels] = self.values[:, 0]
        return values

    @cached_property
    def likeness_to_time(self) -> int:
        """2 if its values are 0, Δ, 2Δ, …; 1 if they are Δ, 2Δ, 3Δ, …, as a parameter's may well be too; else 0."""
        first, steps = self.increasing[0], np.diff(self.increasing)
        if self.count < 3 or not np.allclose(steps, first or steps[0], rtol=SAME_STEP, atol=0):
            return 0
        return 1 if first else 2

    @cached_property
    def drawn(self) -> bool:
        """Whether its values look random: uneven, not from zero, and either many or not round."""
        values = self.increasing
        if self.named or (self.width == 1 and values[0] == 0) or _is_regular(values):
            return False
        if self.count >= MANY_LEVELS:
            return True
        return not np.allclose(values, [float(f"{value:.3g}") for value in values], rtol=SAME_VALUE, atol=0)

    def is_stepped(self, cases: Indices) -> bool:
        """Whether most cases with several values start from the same one, or advance regularly."""
        pairs, rows = np.unique(cases * self.count + self.labels, return_index=True)
        runs = np.split(rows, np.flatnonzero(np.diff(pairs // self.count))[:EXAMINED] + 1)[:EXAMINED]
        runs = [run for run in runs if len(run) > 1]
        if len(runs) < 2:
            return False
        starts = np.unique([self.labels[run[0]] for run in runs], return_counts=True)[1]
        regular = sum(_is_regular(self.values[run, 0]) for run in runs)
        return max(starts.max(), regular) >= MOST * len(runs)


@dataclass(eq=False)
class _Reading:
    """One way to read a set: some factors are swept, and the others tell the cases apart."""

    swept: list[_Factor]
    kept: list[_Factor]

    @cached_property
    def cases(self) -> Indices:
        return combined([factor.labels for factor in self.kept], len(self.swept[0].labels))

    @cached_property
    def count(self) -> int:
        return int(self.cases.max()) + 1

    @cached_property
    def is_certain(self) -> bool:
        """Whether more than the layout of a design speaks for it: names, or random values that repeat."""
        return all(factor.named for factor in self.swept) or any(factor.drawn for factor in self.kept)

    @cached_property
    def looks_like_time(self) -> bool:
        """Whether what is swept is more like a time than some other input, and less so than none."""
        swept = min(factor.likeness_to_time for factor in self.swept)
        kept = [factor.likeness_to_time for factor in self.kept]
        return swept > min(kept) and swept >= max(kept)

    @cached_property
    def is_likely(self) -> bool:
        """Whether the inputs alone are reason enough for it. A design with equally many levels on each axis is not."""
        counts = {factor.count for factor in [*self.swept, *self.kept]}
        has_long_axis = len(counts) > 1 and max(counts) >= MANY_LEVELS
        return self.is_certain or (self.count >= MANY_LEVELS and has_long_axis) or self.looks_like_time

    def is_plausible(self) -> bool:
        joined = 1 - self.count / len(self.cases)
        if joined < MIN_JOINED:
            return False
        if not self.is_certain:
            is_product = len(self.cases) >= MOST * self.count * math.prod(factor.count for factor in self.swept)
            stepped = (f.named or (f.count >= MANY_LEVELS and f.is_stepped(self.cases)) for f in self.swept)
            return self.count >= MIN_CASES and (is_product or all(stepped))
        unstepped = [factor for factor in self.swept if not (factor.named or factor.is_stepped(self.cases))]
        if not unstepped:
            return True
        # Irregular steps, unless this is one parameter with a few levels among several random ones.
        swept, kept = (sum(factor.width for factor in part) for part in (unstepped, self.kept))
        enough = self.count >= MANY_LEVELS or (self.count >= MIN_CASES and kept > swept + 1)
        most_are_swept = np.median(np.bincount(self.cases)) > 1
        return bool(most_are_swept) and enough and swept <= max(MAX_SWEEPS, kept - 1)

    @property
    def doubts(self) -> tuple[int, ...]:
        """What speaks against it, most weighty first."""
        return (
            sum(factor.named for factor in self.kept),
            not self.is_certain,
            max(factor.width for factor in self.swept),
            sum(factor.drawn for factor in self.swept),
        )


def swept_columns(inputs: Array, names: list[str], outputs: Callable[[], Array]) -> list[int]:
    """The columns that are swept within each case; none if the rows are independent.

    Args:
        inputs: Distinct rows of a few numbers each.
        names: The names of the columns.
        outputs: Gives a few numbers for each row's solution. It is called only if the inputs leave a choice.
    """
    factors = _factors(inputs, names)
    # A factor that hardly repeats cannot tell cases apart.
    forced = [factor for factor in factors if factor.count > (1 - MIN_JOINED) * len(inputs)]
    free = [factor for factor in factors if factor not in forced]
    choices = [[*forced, *some] for size in range(MAX_SWEEPS + 1) for some in combinations(free, size)]
    readings = [_Reading(swept, [f for f in free if f not in swept]) for swept in choices if swept]
    plausible: list[_Reading] = []
    for reading in readings:
        # Sweeping a further factor must join further rows.
        simpler = [other for other in plausible if set(other.swept) < set(reading.swept)]
        if reading.kept and all(reading.count < other.count for other in simpler) and reading.is_plausible():
            plausible.append(reading)
        else:
            reading.__dict__.pop("cases", None)
    if not plausible:
        return []
    least = min(reading.doubts for reading in plausible)
    chosen = _choose([reading for reading in plausible if reading.doubts == least], outputs)
    return [] if chosen is None else sorted(column for factor in chosen.swept for column in factor.columns)


def _factors(inputs: Array, names: list[str]) -> list[_Factor]:
    """The columns that vary, with those together that divide the rows alike."""
    found: dict[bytes, list[tuple[int, Indices]]] = {}
    for number, column in enumerate(inputs.T):
        labels = levels(column)
        first_alike = np.unique(labels, return_index=True)[1][labels]
        if labels.any():
            found.setdefault(first_alike.tobytes(), []).append((number, labels))
    factors = []
    for members in found.values():
        columns = [number for number, _ in members]
        named = any(_SWEEP_NAME.fullmatch(names[number]) for number in columns)
        factors.append(_Factor(columns, members[0][1], inputs[:, columns], named))
    return factors


def _choose(readings: list[_Reading], outputs: Callable[[], Array]) -> _Reading | None:
    """Of equally likely readings, the one under which a new case is hardest, so that errors are not understated."""
    if len(readings) == 1 and readings[0].is_certain:
        return readings[0]
    if any(reading.looks_like_time and reading.count >= MANY_LEVELS for reading in readings):
        # Holding out one of a few times would cost training much, and say nothing of new cases.
        readings = [reading for reading in readings if reading.looks_like_time or reading.count >= MANY_LEVELS]
    solutions = outputs()
    chosen, distance = None, _distance_to_others(solutions, np.arange(len(solutions)))
    for size in sorted({len(reading.swept) for reading in readings}):
        allowed = {}
        for reading in [reading for reading in readings if len(reading.swept) == size]:
            apart = _distance_to_others(solutions, reading.cases)
            leaks = apart > LEAK * distance and reading.count > MIN_CASES
            if chosen is None:
                worthwhile = reading.is_likely
            else:
                # The same random values at each level of a further factor: that is a sweep too.
                worthwhile = any(factor.drawn for factor in reading.kept) and reading.count >= MIN_CASES
            if leaks or worthwhile:
                allowed[reading] = apart
        if allowed:
            # What looks like time is taken as such, unless that would leak.
            chosen = max(allowed, key=lambda reading: allowed[reading] * (LEAK if reading.looks_like_time else 1))
            distance = allowed[chosen]
    return chosen


def _distance_to_others(solutions: Array, cases: Indices) -> float:
    """The mean distance from a solution to the nearest of another case."""
    rows = np.random.default_rng(0).permutation(len(solutions))[:EXAMINED]
    squares = (solutions**2).sum(axis=1)
    nearest = [(squares - 2 * solutions @ solutions[row])[cases != cases[row]].min() + squares[row] for row in rows]
    return float(np.sqrt(np.clip(nearest, 0, None)).mean())
