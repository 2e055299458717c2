"""Statistics of a problem's solution, from a surrogate and a few true solves."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dlrom import figures
from lightning_dlrom.assessment.errors import on_arrays
from lightning_dlrom.data.cache import in_words
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.problems import FiredrakeProblem, Problem
from lightning_dlrom.problems.derived import derive, describe_derived
from lightning_dlrom.problems.pool import SolverPool
from lightning_dlrom.report import Section, Table, write_report
from lightning_dlrom.report.sections import percent
from lightning_dlrom.spaces import POINTS, Array, Space
from lightning_dlrom.storage import atomic, write_json
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.surrogate.derived import after
from lightning_dlrom.uq import Derived, Estimate, OnRows, ReducedMap, Statistics, propagate, sobol_indices
from lightning_dlrom.uq.digits import written
from lightning_dlrom.workflows.options import opened, resolved
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

DEFAULT_SOLVES = 200
# A derived output has been edited if a stored value has moved by this share of the largest. A projection may iterate.
DERIVED_TOLERANCE = 1e-6

_FIT_AGAIN = "Fit again, which costs no solves."
_IN_UFL = """A quantity gets a NumPy array of dofs, not a Firedrake Function. State it in UFL in the problem's \
`derived`, without fd.assemble, and fit again, which costs no solves. For example:

    def derived(self, u):  # It may name inputs too, as `residual` does.
        normal = fd.FacetNormal(u.function_space().mesh())
        return {{{name!r}: fd.split(u)[1] * normal[0] * fd.ds(4)}}"""


def uq(
    data: ProblemDataModule,
    run: Run,
    surrogate: Path,
    n_solves: int | None = None,
    tolerance: float | None = None,
    quantity: str | list[str] | None = None,
    thresholds: dict[str, list[float]] | None = None,
    n_samples: int | None = None,
    level: float = 0.95,
    classes: str | list[str] | None = None,
) -> Statistics:
    """Estimate statistics, with a surrogate as the control variate of a few true solves.

    Args:
        data: The problem.
        run: Where the results go.
        surrogate: A surrogate of this very problem.
        n_solves: The most true solves, counting those that check the surrogate; 200 if there is no tolerance.
        tolerance: The standard error to aim at for the mean field, relative to its norm.
        quantity: Quantities besides the problem's own, as module:function of one solution.
        thresholds: For exceedance probabilities, by quantity; by default its 90% and 99% quantiles.
        n_samples: Evaluations of the surrogate; by default 131072, or fewer of a dear one.
        level: Of the confidence intervals.
        classes: Your own network classes that the surrogate holds, each as module:Class.

    Returns:
        The statistics, which `uq.npz` and `uq.json` in the run folder hold too.
    """
    rom, names = opened(surrogate, classes), [quantity] if isinstance(quantity, str) else quantity or []
    given = {name.rpartition(":")[2]: f for name, f in zip(names, resolved(names, "--quantity"), strict=True)}
    space = rom.output_space
    quantities = {name: _of_one_solution(f, space) for name, f in {**data.problem.quantities(), **given}.items()}
    quantities = {name: partial(_explained, f, name, data.problem) for name, f in quantities.items()}
    budget = DEFAULT_SOLVES if n_solves is None and tolerance is None else n_solves
    with run.open("uq"), data.solver() as pool:
        checks = data.check(rom, solves=1 if budget is not None and budget < 40 else 4)
        reduced = ReducedMap.of(rom, data.problem.joint_law().sampler(pool.input_space))
        derived = _approximations(rom, _still_derived(rom, pool), reduced, pool)
        left = None if budget is None else budget - checks
        solve = partial(pool, label="Solving")
        found = propagate(
            solve, reduced, space, left, tolerance, quantities, thresholds, n_samples, level, data.seed, True, derived
        )
        indices = sobol_indices(reduced, space, {**quantities, **derived.readings}, seed=data.seed)
        for name in derived.numbers:
            indices[name] = sobol_indices(*derived.maps[name], seed=data.seed)["solution"]
        labels = reduced.sampler.labels()[: len(indices["solution"]["first"])]

        with atomic(run.folder / "uq.npz") as partial_file:
            np.savez(partial_file, **_arrays(found))
        summary = {
            "n_solves": found.n_solves + checks,
            "n_samples": found.n_samples,
            "level": level,
            "relative_stderr": found.relative_stderr,
            "tolerance_met": None if tolerance is None else found.relative_stderr <= tolerance,
            "quantities": {
                name: {k: v for k, v in asdict(q).items() if k != "samples"} for name, q in found.quantities.items()
            },
            "sobol": {"modes": labels, **indices},
        }
        write_json(run.folder / "uq.json", summary)
        headline = (
            f"The mean field has a standard error of {percent(found.relative_stderr)}, from "
            f"{summary['n_solves']} solves."
        )
        if summary["tolerance_met"] is False:
            headline += " That misses the tolerance: allow more solves, or train a better surrogate."
        sections = _sections(found, space, headline, level, labels, indices)
        shown = {name: one for name, one in found.derived.items() if name != POINTS}
        sections[2:2] = [Section(name, [_pictures(one, derived.maps[name][1])]) for name, one in shown.items()]
        write_report(run.folder / "report.html", f"{run.name}: statistics", sections)
        print(
            "", headline, *(part for part in sections[1].parts if isinstance(part, Table) and part.rows), "", sep="\n"
        )
        run.announce("uq.npz", "uq.json", "report.html")
        return found


def _of_one_solution(function: Callable[..., float], space: Space) -> Callable[[Any], float]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return function
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return (lambda u: function(u, space)) if len(required) > 1 else function


def _explained(quantity: Callable[[Array], float], name: str, problem: Problem, u: Array) -> float:
    """A quantity's value. If it fails, the error says what a quantity is given."""
    try:
        return quantity(u)
    except Exception as error:  # Users' functions may raise anything.
        remedy = _IN_UFL.format(name=name) if isinstance(problem, FiredrakeProblem) else "Mend it."
        raise InputError(
            f"The quantity {name!r} raised {type(error).__name__} ({str(error).rstrip('.')}) for a solution of shape "
            f"{u.shape}. {remedy}"
        ) from error


def _still_derived(rom: Surrogate, pool: SolverPool) -> dict[str, Surrogate]:
    """The learnt outputs that the problem still derives. Raises if one has been edited since the fit."""
    mu, u = (rom.info["origin"]["witness"][key][:1] for key in ("inputs", "outputs"))
    [(spaces, signature)] = pool.apply(describe_derived, mu, u)
    if new := [name for name in spaces if name not in rom.derived]:
        log.warning(
            "The surrogate has not learnt the derived %s, so there are no statistics. %s", in_words(new), _FIT_AGAIN
        )
    learnt = {name: one for name, one in rom.derived.items() if name in spaces}
    for name, one in learnt.items():
        then = one.info["witness"]["values"]
        now = derive(pool, one.info["probes"], one.info["witness"]["solutions"])[name]
        if now.shape != then.shape or np.abs(now - then).max() > DERIVED_TOLERANCE * np.abs(then).max():
            raise InputError(f"The derived output {name!r} has been edited since the surrogate learnt it. {_FIT_AGAIN}")
    if any(one.info["origin"].get("derived_signature") != signature for one in learnt.values()):
        log.info("`derived` has changed since the fit, but gives the same values on the surrogate's stored samples.")
    return learnt


def _approximations(rom: Surrogate, learnt: dict[str, Surrogate], reduced: ReducedMap, pool: SolverPool) -> Derived:
    """The learnt outputs as `propagate` takes them."""
    maps, readings = {}, {}
    for name, one in learnt.items():
        if one.output_space.size == 1 and (head := after(rom.network, one.network)) is not None:
            readings[name] = OnRows(on_arrays(head))
        else:
            maps[name] = ReducedMap.of(one, reduced.sampler), one.output_space
    return Derived(partial(derive, pool), maps, readings)


def _arrays(found: Statistics, suffix: str = "") -> dict[str, Any]:
    """What `uq.npz` holds. The name of a derived output ends the keys of its arrays."""
    own = {"mean": found.mean.value, "variance": found.variance, "mean_stderr": found.mean.stderr}
    arrays = {key + suffix: value for key, value in own.items()}
    for name, derived in found.derived.items():
        arrays.update(_arrays(derived, f"_{name}"))
    return arrays


def _pictures(found: Statistics, space: Space) -> Any:
    fields = {
        "mean": found.mean.value,
        "standard deviation": np.sqrt(found.variance),
        "standard error of the mean": found.mean.stderr,
    }
    return figures.fields(space, {title: field.reshape(1, -1) for title, field in fields.items()})


def _cells(estimate: Estimate) -> list[str]:
    """The value and its interval, with enough figures to tell them apart."""
    width = float(estimate.high - estimate.low)
    return [written(float(x), width) for x in (estimate.value, estimate.low, estimate.high)]


def _sections(
    found: Statistics, space: Space, headline: str, level: float, labels: list[str], indices: dict[str, Any]
) -> list[Section]:
    estimates = []
    for name, quantity in found.quantities.items():
        estimates.append([f"mean of {name}", *_cells(quantity.mean)])
        for threshold, estimate in quantity.exceedance.items():
            # The unbiased value can fall just outside [0, 1], and the nearest probability is then closer to the truth.
            probability = replace(estimate, value=min(max(estimate.value, 0.0), 1.0))
            estimates.append([f"P({name} > {written(threshold)})", *_cells(probability)])
    parts: list[Any] = [Table(["", "estimate", f"{100 * level:g}% from", "to"], estimates)]
    for name, quantity in found.quantities.items():
        ranks = np.unique(np.geomspace(1, len(quantity.samples), 300).astype(int))
        tail = figures.Curve("surrogate alone", np.sort(quantity.samples)[-ranks], ranks / len(quantity.samples))
        marks = figures.Curve(
            "corrected quantiles", list(quantity.quantiles.values()), [1 - p for p in quantity.quantiles], "o"
        )
        parts.append(figures.curves([tail, marks], name, "probability of exceeding", log="y"))
    header = ["", *(f"{name}: {kind}" for name in indices for kind in ("first", "total"))]
    table = Table(
        header,
        [
            [label, *(f"{x[i]:.3f}" for pair in indices.values() for x in pair.values())]
            for i, label in enumerate(labels)
        ],
    )
    about = (
        "The share of the variance that each mode of the law explains alone (first) and in all (total), "
        "by the surrogate."
    )
    return [
        Section("Fields", [headline, _pictures(found, space)]),
        Section(
            "Quantities", parts if estimates else ["None were declared. Add them to the problem, or pass --quantity."]
        ),
        Section("Sobol indices", [about, table]),
    ]
