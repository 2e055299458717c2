"""Statistics of a solution, with a surrogate as the control variate of a few true solves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.uq import estimators
from lightning_dlrom.uq.digits import round_quantile
from lightning_dlrom.uq.estimators import Estimate
from lightning_dlrom.uq.reduced import ReducedMap

Quantity = Callable[[Array], float]

REPLICATES = 16
MIN_SOLVES = 4
PILOT_SOLVES = 24
MAX_SOLVES = 20_000
QUANTITY_SAMPLES = 2**11  # in each replicate; all are kept, for quantiles
PROBABILITIES = [0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99]
THRESHOLD_QUANTILES = [0.9, 0.99]


class Moments(NamedTuple):
    """What many samples of a surrogate give.

    Attributes:
        centre: A field near the mean.
        means: The mean field of each replicate.
        squares: Its second moment about the centre.
        values: By replicate, sample and quantity.
        n_samples: The samples of all replicates.
    """

    centre: Array
    means: Array
    squares: Array
    values: Array
    n_samples: int


@dataclass(frozen=True)
class QuantityStatistics:
    """Of one quantity of interest.

    Attributes:
        mean: Its mean.
        quantiles: By probability.
        exceedance: The probability of exceeding each threshold.
        samples: The surrogate's values, uncorrected.
    """

    mean: Estimate
    quantiles: dict[float, float]
    exceedance: dict[float, Estimate]
    samples: Array


@dataclass(frozen=True)
class Statistics:
    """What `propagate` finds. Fields have the shape of a solution.

    Attributes:
        mean: The mean field.
        variance: The variance field.
        relative_stderr: The norm of the mean's standard error, over that of the mean.
        quantities: By name.
        n_solves: True solves spent.
        n_samples: Surrogate evaluations behind the fields.
        derived: The same for each derived output. One that is a single number is among the `quantities` instead.
    """

    mean: Estimate
    variance: Array
    relative_stderr: float
    quantities: dict[str, QuantityStatistics]
    n_solves: int
    n_samples: int
    derived: dict[str, "Statistics"] = field(default_factory=dict)


@dataclass(frozen=True)
class OnRows:
    """A quantity whose function maps many flat solutions at once, each to one number."""

    function: Callable[[Array], Array]

    def __call__(self, u: Array) -> float:
        return self.function(u.reshape(1, -1)).item()


@dataclass(frozen=True)
class Derived:
    """Outputs besides the solution that have approximations of their own.

    Attributes:
        derive: Their true flat values by name, from flat rows of inputs and of true solutions.
        maps: The approximation and the space of each that is predicted from the input, with the solution's law.
        readings: The approximation of each single number that is read off the predicted solution. They share its
            samples, which saves evaluating it again for each.
    """

    derive: Callable[[Array, Array], Mapping[str, Array]]
    maps: Mapping[str, tuple[ReducedMap, Space]] = field(default_factory=dict)
    readings: Mapping[str, OnRows] = field(default_factory=dict)

    @property
    def numbers(self) -> list[str]:
        """The names of the `maps` that give a single number."""
        return [name for name, (_, space) in self.maps.items() if space.size == 1]


def values_of(quantities: Mapping[str, Quantity], solutions: Array, shape: tuple[int, ...]) -> Array:
    """One row for each flat solution, and one column for each quantity."""
    columns = []
    for name, quantity in quantities.items():
        if isinstance(quantity, OnRows):
            column = quantity.function(solutions)
        else:
            column = np.array([quantity(u.reshape(shape)) for u in solutions], np.float64)
        if column.size != len(solutions) or not np.isfinite(column).all():
            raise InputError(f"The quantity {name!r} must give one finite number for a solution of shape {shape}.")
        columns.append(column.ravel())
    return np.array(columns).reshape(len(quantities), len(solutions)).T


def propagate(
    solve: Callable[[Array], Array],
    surrogate: ReducedMap,
    space: Space,
    n_solves: int | None = None,
    tolerance: float | None = None,
    quantities: Mapping[str, Quantity] | None = None,
    thresholds: Mapping[str, list[float]] | None = None,
    n_samples: int | None = 2**17,
    level: float = 0.95,
    seed: int = 0,
    progress: bool = False,
    derived: Derived | None = None,
) -> Statistics:
    """Mean and variance fields, and statistics of quantities. Means and probabilities are unbiased.

    Args:
        solve: The true solver, on flat rows of inputs.
        surrogate: Any approximation of it, with the law.
        space: Of the solutions.
        n_solves: The most true solves to spend.
        tolerance: Spend only what brings `relative_stderr` to this. A pilot run decides, and is then left out.
        quantities: Functions of one solution, by name.
        thresholds: For exceedance probabilities, by name; by default the surrogate's 90% and 99% quantiles.
        n_samples: Surrogate evaluations, rounded up to a power of two; with a tolerance, to start with. None takes
            fewer of a dear surrogate.
        level: Of the confidence intervals.
        seed: The inputs come from a stream of this seed that snapshots never use.
        progress: Show a bar.
        derived: Further outputs, whose statistics come from the same solves.

    Returns:
        Fields in the shape of a solution, and the statistics of each quantity by name.
    """
    quantities, thresholds = dict(quantities or {}), dict(thresholds or {})
    if (n_solves is None and tolerance is None) or (n_solves is not None and n_solves < MIN_SOLVES):
        raise InputError(
            f"Give a tolerance, or a budget of at least {MIN_SOLVES} solves besides those that check the surrogate."
        )
    if not (0 < level < 1 and (tolerance is None or tolerance > 0) and (n_samples is None or n_samples >= 1)):
        raise InputError("level must be between 0 and 1, and the tolerance and n_samples positive.")
    derived = derived or Derived(lambda mu, u: {})
    if twice := sorted(set(quantities) & {*derived.maps, *derived.readings}):
        raise InputError(f"{twice[0]!r} is both a quantity and a derived output. Remove or rename one of them.")
    own, quantities = set(quantities), {**quantities, **derived.readings}
    names = [*quantities, *derived.numbers]
    if unknown := sorted(set(thresholds) - set(names)):
        raise InputError(
            f"There is no quantity {unknown[0]!r} to set thresholds for. There are: {', '.join(names) or 'none'}."
        )
    rng, relative = np.random.default_rng([seed, 1]), partial(_relative, space)

    def solved(count: int) -> tuple[Array, Array]:
        """New ξ, and their true solutions."""
        xi = rng.standard_normal((count, surrogate.sampler.dimension))
        return xi, np.asarray(solve(surrogate.inputs(xi))).reshape(count, -1)

    narrow = surrogate.narrowed()
    each = _each(n_samples, narrow)
    while True:
        moments = _surrogate_moments(narrow, space, quantities, each, rng, progress)
        means = moments.means
        noise = relative(means.std(axis=0, ddof=1) / REPLICATES**0.5, means.mean(axis=0))
        if tolerance is None or noise <= 0.7 * tolerance or each >= 2**22:
            break
        each *= 2 ** int(np.clip(np.ceil(np.log2(noise / (0.6 * tolerance))), 1, 4))

    count, pilot = n_solves or MAX_SOLVES, 0
    if tolerance is not None and count >= 3 * PILOT_SOLVES:
        pilot, (xi, true) = PILOT_SOLVES, solved(PILOT_SOLVES)
        trial = estimators.mean(true, surrogate.expand(surrogate.reduced(xi)), np.stack([means.mean(axis=0)] * 2))
        # A small pilot tends to miss the rare large errors, so ask for three times what it suggests.
        needed = (
            3 * pilot * relative(trial.stderr, trial.value) ** 2 / max(tolerance**2 - noise**2, 0.25 * tolerance**2)
        )
        count = int(np.clip(needed, 2 * pilot, count - pilot))
    xi, true = solved(count)

    exact = derived.derive(surrogate.inputs(xi), true) if derived.maps or derived.readings else {}

    def corrected(
        true: Array, cheap: ReducedMap, moments: Moments, space: Space, of: Mapping[str, Quantity]
    ) -> Statistics:
        """From true rows, their approximation, and that approximation's moments."""
        paired, found = cheap.expand(cheap.reduced(xi)), {}
        for (name, quantity), many in zip(of.items(), np.moveaxis(moments.values, 2, 0), strict=True):
            values = partial(values_of, {name: quantity}, shape=space.shape)
            truth = values(true) if name in own else exact[name]
            found[name] = _quantity(truth[:, 0], values(paired)[:, 0], many, thresholds.get(name), level)
        return Statistics(*_fields(true, paired, moments, space, level), found, pilot + count, moments.n_samples)

    whole, fields, numbers = corrected(true, surrogate, moments, space, quantities), {}, {}
    for name, (cheap, its_space) in derived.maps.items():
        itself = {name: OnRows(np.ravel)} if name in derived.numbers else {}
        narrow = cheap.narrowed()
        moments = _surrogate_moments(narrow, its_space, itself, _each(n_samples, narrow), rng, progress)
        found = corrected(exact[name], cheap, moments, its_space, itself)
        numbers.update(found.quantities)
        fields.update({} if itself else {name: found})
    return replace(whole, quantities={**whole.quantities, **numbers}, derived=fields)


def _each(n_samples: int | None, surrogate: ReducedMap) -> int:
    """The samples in a replicate."""
    return int(2 ** max(4, int(np.ceil(np.log2((n_samples or surrogate.affordable_samples()) / REPLICATES)))))


def _relative(space: Space, stderr: Array, value: Array) -> float:
    above, below = space.norm(np.abs([stderr, value])).tolist()
    return above / (below or 1.0)


def _fields(true: Array, paired: Array, moments: Moments, space: Space, level: float) -> tuple[Estimate, Array, float]:
    """The mean field, the variance field and the relative standard error."""
    mean, centre = estimators.mean(true, paired, moments.means, level), moments.centre
    # Moments about a nearby centre, so that nothing large cancels.
    second = estimators.mean((true - centre) ** 2, (paired - centre) ** 2, moments.squares).value
    variance = (second - (mean.value - centre) ** 2 + mean.stderr**2).clip(0)
    shaped = Estimate(*(x.reshape(space.shape) for x in vars(mean).values()))
    return shaped, variance.reshape(space.shape), _relative(space, mean.stderr, mean.value)


def _surrogate_moments(
    surrogate: ReducedMap,
    space: Space,
    quantities: Mapping[str, Quantity],
    each: int,
    rng: np.random.Generator,
    progress: bool,
) -> Moments:
    middle, basis = surrogate.reduced(next(surrogate.points(64, rng))).mean(axis=0), surrogate.basis
    means, squares, values = [], [], []
    for _ in tqdm(range(REPLICATES), "Sampling the surrogate", disable=not progress):
        kept: list[Array] = [np.empty((0, len(quantities)))]
        total, product, seen = 0.0, 0.0, 0
        for xi in surrogate.points(each, rng):
            coefficients = surrogate.reduced(xi)
            shifted = coefficients - middle
            total += shifted.sum(axis=0)
            product += (shifted**2).sum(axis=0) if basis is None else shifted.T @ shifted
            if quantities and seen < QUANTITY_SAMPLES:
                wanted = coefficients[: QUANTITY_SAMPLES - seen]
                for block in np.array_split(wanted, -(-len(wanted) * space.size // 2**20)):
                    kept.append(values_of(quantities, surrogate.expand(block), space.shape))
            seen += len(xi)
        means.append(surrogate.expand(middle + total / each))
        squares.append((product if basis is None else ((product @ basis) * basis).sum(axis=0)) / each)
        values.append(np.concatenate(kept))
    return Moments(surrogate.expand(middle), np.array(means), np.array(squares), np.array(values), each * REPLICATES)


def _quantity(
    true: Array, paired: Array, many: Array, thresholds: list[float] | None, level: float
) -> QuantityStatistics:
    flat = many.ravel()
    thresholds = [round_quantile(flat, p) for p in THRESHOLD_QUANTILES] if thresholds is None else thresholds
    return QuantityStatistics(
        estimators.mean(true, paired, many.mean(axis=1), level),
        dict(zip(PROBABILITIES, estimators.quantiles(true, paired, flat, PROBABILITIES), strict=True)),
        {t: estimators.exceedance(true, paired, flat, t, level) for t in thresholds},
        flat,
    )
