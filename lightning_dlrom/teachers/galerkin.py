"""A teacher that solves the user's own equations within the span of the solutions and their tangents."""

from functools import partial

import numpy as np

from lightning_dlrom.assessment.scores import sizes
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.problems.projection import Projection, project
from lightning_dlrom.teachers.base import Draws, Evidence, Labels, Teacher
from lightning_dlrom.teachers.modes import copies
from lightning_dlrom.teachers.regression import Regression

# A label is dropped if it leaves this many times the median's share of its residual, unless that is still small.
# Sound labels differ tenfold, and with few parameters far more: least near the true solves, most at the law's ends.
SUSPECT, SMALL = 30.0, 0.05


class Galerkin(Teacher):
    """A reduced basis method; `problems.projection` has the equations.

    Args:
        evidence: Gives the modes.
        pool: The workers, which hold the equations.
        rank: How many modes to take.
        is_galerkin: Whether the test functions are the modes too.
        guide: Gives the start of Newton's method, if the problem is steady.
    """

    def __init__(self, evidence: Evidence, pool: SolverPool, rank: int, is_galerkin: bool, guide: Regression) -> None:
        rank += -rank % copies(pool.output_space)
        self._pool, self._rank, self._guide = pool, rank, guide
        self.name = f"{'Galerkin' if is_galerkin else 'Petrov-Galerkin'} projection on {rank} modes"
        inputs, outputs, train = evidence.snapshots.inputs, evidence.snapshots.outputs, evidence.rows("train")
        central = train[[sizes(outputs, outputs.take(train) - outputs.mean).argmin()]]
        typical = inputs.take(central)[0], outputs.take(central)[0]
        basis = evidence.basis_of_states
        self._projection = Projection(basis.modes[:, :rank].copy(), basis.gram, is_galerkin, typical)

    def label(self, draws: Draws) -> Labels:
        is_steady = self._pool.output_space.times is None
        guesses = self._guide.coefficients(draws)[:, : self._rank] if is_steady else draws.inputs[:, :0]
        blocks = self._pool.apply(partial(project, self._projection), draws.inputs, guesses)
        solutions, residuals, seconds = map(np.concatenate, zip(*blocks, strict=True))
        solutions[residuals > max(SUSPECT * np.median(residuals), SMALL)] = np.nan
        return Labels(solutions, float(np.median(seconds)))
