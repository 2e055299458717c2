"""Chooses the teacher whose student should be the most accurate, from measured cost and held-out error."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Literal

import numpy as np

from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.teachers.base import Draws, Evidence, Teacher
from lightning_dlrom.teachers.corrected import CheapSolver, Corrected
from lightning_dlrom.teachers.galerkin import Galerkin
from lightning_dlrom.teachers.regression import Regression

Kind = Literal["auto", "projection", "regression", "none", "coarse"]

# The most validation solves that judge a teacher, and the fewest labels for each worker, or for two, that time it.
JUDGES, TIMED = 16, 4
# Ranks are tried in steps of this factor, for as long as the expected error falls to this share.
RANK_STEP, WORTH_A_STEP = 1.4, 0.97
# The first rank is that whose best approximation has this share of the error that a student can reach.
FIRST_RANK_SHARE = 0.1


@dataclass(frozen=True)
class Trial:
    """A teacher that has been judged.

    Attributes:
        error: Its score on true solves that it has not seen.
        seconds: The CPU time of a label.
        count: How many labels there is time for.
        expected: The score that its student should reach.
    """

    teacher: Teacher
    error: float
    seconds: float
    count: int
    expected: float


class Judge:
    """Tries teachers.

    Args:
        evidence: The true solves.
        spare: Inputs with no solution, which only help to time a teacher.
        unaided: The score of a kernel on the true solves alone.
        most: The most labels.
        seconds: The CPU time that they may take.
    """

    def __init__(self, evidence: Evidence, spare: Draws, unaided: float, most: int, seconds: float) -> None:
        self.evidence, self._unaided, self._most, self._seconds = evidence, unaided, most, seconds
        self.rows = evidence.rows("val")[:JUDGES]
        count = max(len(self.rows), len(spare.inputs))
        self._draws = Draws(*(np.vstack(pair)[:count] for pair in zip(evidence.draws(self.rows), spare, strict=True)))

    def students_error(self, count: int | None = None) -> float:
        """What so many exact labels would give, if the error falls as one over the number of examples."""
        solves = len(self.evidence.rows("train"))
        return self._unaided * solves / (solves + (self._most if count is None else count))

    def __call__(self, teacher: Teacher) -> Trial:
        solutions, seconds = teacher.label(self._draws)
        is_given = np.isfinite(solutions.sum(axis=1))
        judged = np.flatnonzero(is_given[: len(self.rows)])
        # A teacher that often declines would leave a part of the law untaught.
        is_willing = (len(judged) or teacher.answered) and np.mean([*is_given, *teacher.answered]) >= 3 / 4
        held_out = self.evidence.error(solutions[judged], self.rows[judged]) if len(judged) else 0.0
        error = max(held_out, teacher.own_error) if is_willing else np.inf
        count = min(self._most, ceil(self._seconds / seconds)) if seconds else self._most
        return Trial(teacher, error, seconds, count, float(np.hypot(error, self.students_error(count))))


def trials(judge: Judge, pool: SolverPool, kind: Kind, cheap: CheapSolver | None = None) -> Iterator[Trial]:
    """Each teacher that applies and that the user allows, at its best."""
    if cheap is not None:
        yield judge(Corrected(cheap, judge.evidence.snapshots.inputs, judge.evidence.snapshots.outputs))
    if not judge.evidence.tangents:
        return
    regression = Regression(judge.evidence)
    if kind in ("auto", "regression"):
        yield judge(regression)
    if kind in ("auto", "projection"):
        yield _best_projection(judge, lambda rank, kind: judge(Galerkin(judge.evidence, pool, rank, kind, regression)))


def _best_projection(judge: Judge, tried: Callable[[int, bool], Trial]) -> Trial:
    """The better kind of test functions at a likely rank, and then fewer or more modes for as long as that pays."""
    basis = judge.evidence.basis_of_states
    states = judge.evidence.snapshots.outputs.take(judge.rows).reshape(-1, len(basis.modes))
    states = states / np.sqrt(len(states))
    squares = (basis.coefficients(states) ** 2).sum(axis=0)
    tails = np.sqrt(np.cumsum(squares[::-1])[::-1])
    rank = max(1, int((tails > FIRST_RANK_SHARE * judge.students_error()).sum()))

    both = {is_galerkin: tried(rank, is_galerkin) for is_galerkin in (True, False)}
    is_galerkin = min(both, key=lambda key: both[key].expected)
    best = both[is_galerkin]
    # More modes can only help if the teacher, and not the number of its labels, limits the student.
    factors = (RANK_STEP, 1 / RANK_STEP) if best.error > judge.students_error(best.count) else (1 / RANK_STEP,)
    for factor in factors:
        while (other := min(round(rank * factor), basis.rank)) != rank and other > 0:
            trial = tried(other, is_galerkin)
            if not trial.expected < WORTH_A_STEP * best.expected:
                break
            best, rank = trial, other
    return best
