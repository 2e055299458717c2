"""How long a solve may run before it counts as a hang."""

from dataclasses import dataclass
from math import inf

# A solve may take this many times as long as the slowest so far. Newton's method at its cap of 100 steps takes
# about 20 times as long as an easy solve.
SLOWDOWN = 20
# The first solves of workers may also compile kernels, so a smaller multiple of their time is enough.
FIRST_SLOWDOWN = 5
# Even a fast solver may pause this long, to compile a branch or to wait for a busy disk.
LONGEST_PAUSE = 30.0
# The allowance for a pause shrinks to this once a solver is known to hang, so that many hangs cost little.
SHORTEST_PAUSE = 5.0
# While no solve has finished, a hang looks like a slow solve. After so many seconds a solve is put off and another
# sample tried.
TRIAL_SECONDS = (30.0, 60.0, 120.0)
# Once so many samples have all been slow, so is the solver. One worker loses 3.5 minutes to that; four lose none.
TRIAL_SAMPLES = 4


@dataclass
class Patience:
    """The time limit of a solve, which follows the times of the finished ones.

    >>> patience = Patience()
    >>> patience.learn(60.0, is_first=False)
    >>> patience.limit
    1200.0

    Attributes:
        fixed: The user's own limit in seconds, in place of all that.
        slowest: The longest time of a finished solve that was not its worker's first.
        slowest_first: The same for those that were.
        hangs: How many solves have run past the limit.
    """

    fixed: float | None = None
    slowest: float = 0.0
    slowest_first: float = 0.0
    hangs: int = 0

    def learn(self, seconds: float, is_first: bool) -> None:
        """Take note of a solve that gave a solution."""
        if is_first:
            self.slowest_first = max(self.slowest_first, seconds)
        else:
            self.slowest = max(self.slowest, seconds)

    @property
    def limit(self) -> float:
        """The limit in seconds; infinite if nothing is known yet."""
        if self.fixed is not None:
            return self.fixed
        usual = self.slowest or self.slowest_first
        if not usual:
            return inf
        pause = max(SHORTEST_PAUSE, LONGEST_PAUSE / (1 + self.hangs))
        return max(pause, SLOWDOWN * usual, FIRST_SLOWDOWN * self.slowest_first)

    def trial(self, put_off: int, workers: int) -> float:
        """The seconds after which a solve is put off, if each of the workers has put off so many before."""
        is_blind = self.limit == inf and self.fixed is None and (put_off + 1) * workers < TRIAL_SAMPLES
        return TRIAL_SECONDS[put_off] if is_blind else inf
