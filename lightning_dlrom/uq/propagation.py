"""Statistics of a solution, with a surrogate as the control variate of a few true solves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Array, Space
from lightning_dlrom.uq import estimators
from lightning_dlrom.uq.digits import round_quantile
from lightning_dlrom.uq.estimators import Estimate
from lightning_dlrom.uq.reduced import ReducedMap

Quantity = Callable[[Array], float]
Moments = tuple[Array, Array, Array, Array]
"""A centre; then by replicate the mean field, the second moment about the centre, and the quantities' values."""

REPLICATES = 16
MIN_SOLVES = 4
PILOT_SOLVES = 24
MAX_SOLVES = 20_000
QUANTITY_SAMPLES = 2**11  # in each replicate; all are kept, for quantiles
PROBABILITIES = [0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99]
THRESHOLD_QUANTILES = [0.9, 0.99]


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
        derived: The same for each derived output. One that is a single number is among the `quantities` too.
    """

    mean: Estimate
    variance: Array
    relative_stderr: float
    quantities: dict[str, QuantityStatistics]
    n_solves: int
    n_samples: int
    derived: dict[str, "Statistics"] = field(default_factory=dict)


@dataclass(frozen=True)
class Derived:
    """Outputs besides the solution that have surrogates of their own.

    Attributes:
        derive: Their true flat values by name, from flat rows of inputs and of true solutions.
        surrogates: Any approximation of each, with the law of the solution's surrogate.
        spaces: The space of each.
    """

    derive: Callable[[Array, Array], Mapping[str, Array]]
    surrogates: Mapping[str, ReducedMap]
    spaces: Mapping[str, Space]

    @property
    def numbers(self) -> list[str]:
        """The names of those that are a single number."""
        return [name for name, space in self.spaces.items() if space.size == 1]


def values_of(quantities: Mapping[str, Quantity], solutions: Array, shape: tuple[int, ...]) -> Array:
    """One row for each flat solution, and one column for each quantity."""
    columns = []
    for name, quantity in quantities.items():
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
    n_samples: int = 2**17,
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
        n_samples: Surrogate evaluations, rounded up to a power of two; with a tolerance, to start with.
        level: Of the confidence intervals.
        seed: The inputs come from a stream of this seed that snapshots never use.
        progress: Show a bar.
        derived: Further outputs, whose statistics come from the same solves.
    """
    quantities, thresholds = dict(quantities or {}), dict(thresholds or {})
    if (n_solves is None and tolerance is None) or (n_solves is not None and n_solves < MIN_SOLVES):
        raise InputError(
            f"Give a tolerance, or a budget of at least {MIN_SOLVES} solves besides those that check the surrogate."
        )
    if not (0 < level < 1 and (tolerance is None or tolerance > 0) and n_samples >= 1):
        raise InputError("level must be between 0 and 1, and the tolerance and n_samples positive.")
    derived = derived or Derived(lambda mu, u: {}, {}, {})
    if twice := sorted(set(quantities) & set(derived.spaces)):
        raise InputError(f"{twice[0]!r} is both a quantity and a derived output. Remove or rename one of them.")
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

    each = 2 ** max(4, int(np.ceil(np.log2(n_samples / REPLICATES))))
    narrow = surrogate.narrowed()
    while True:
        moments = _surrogate_moments(narrow, space, quantities, each, rng, progress)
        means = moments[1]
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

    def statistics(
        true: Array, cheap: ReducedMap, moments: Moments, space: Space, of: Mapping[str, Quantity]
    ) -> Statistics:
        found = _corrected(true, cheap.expand(cheap.reduced(xi)), moments, space, of, thresholds, level)
        return Statistics(*found, pilot + count, each * REPLICATES)

    whole, others = statistics(true, surrogate, moments, space, quantities), {}
    values = derived.derive(surrogate.inputs(xi), true) if derived.surrogates else {}
    for name, cheap in derived.surrogates.items():
        itself: dict[str, Quantity] = {name: np.ndarray.item} if name in derived.numbers else {}
        moments = _surrogate_moments(cheap.narrowed(), derived.spaces[name], itself, each, rng, progress)
        others[name] = statistics(values[name], cheap, moments, derived.spaces[name], itself)
    numbers = {name: others[name].quantities[name] for name in derived.numbers}
    return replace(whole, quantities={**whole.quantities, **numbers}, derived=others)


def _relative(space: Space, stderr: Array, value: Array) -> float:
    above, below = space.norm(np.abs([stderr, value])).tolist()
    return above / (below or 1.0)


def _corrected(
    true: Array,
    paired: Array,
    moments: Moments,
    space: Space,
    quantities: Mapping[str, Quantity],
    thresholds: Mapping[str, list[float]],
    level: float,
) -> tuple[Estimate, Array, float, dict[str, QuantityStatistics]]:
    """The leading entries of `Statistics`, from true rows, the surrogate's at the same inputs, and its moments."""
    centre, means, squares, values = moments
    mean = estimators.mean(true, paired, means, level)
    # Moments about a nearby centre, so that nothing large cancels.
    second = estimators.mean((true - centre) ** 2, (paired - centre) ** 2, squares).value
    variance = (second - (mean.value - centre) ** 2 + mean.stderr**2).clip(0)
    columns = zip(
        quantities,
        *(values_of(quantities, u, space.shape).T for u in (true, paired)),
        np.moveaxis(values, 2, 0),
        strict=True,
    )
    found = {name: _quantity(a, b, many, thresholds.get(name), level) for name, a, b, many in columns}
    shaped = Estimate(*(x.reshape(space.shape) for x in vars(mean).values()))
    return shaped, variance.reshape(space.shape), _relative(space, mean.stderr, mean.value), found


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
    return surrogate.expand(middle), np.array(means), np.array(squares), np.array(values)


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
