"""The report of a fit. It opens with whether the surrogate can be trusted, and what to do next."""

from collections.abc import Sequence

import numpy as np

from lightning_dlrom import figures
from lightning_dlrom.assessment.errors import headline
from lightning_dlrom.assessment.summary import Summary
from lightning_dlrom.assessment.trust import bound_sentence
from lightning_dlrom.choices import Choices, in_words
from lightning_dlrom.figures import Curve
from lightning_dlrom.report.findings import Findings
from lightning_dlrom.report.page import Section, Table
from lightning_dlrom.report.sections import error_section, percent
from lightning_dlrom.spaces import POINTS
from lightning_dlrom.surrogate import Surrogate

# As many fields as one plot can tell apart. Fewer test samples than the second figure give only rough errors.
MAX_CURVES, FEW_TESTS = 6, 10
# A `centered` error from this on is not far below that of answering with the mean solution.
USELESS = 0.5

_FIGURES = (
    "With e the error of a test solution u: mean is the mean of ‖e‖; relative that of ‖e‖/‖u‖; normalized is mean ‖e‖ "
    "over mean ‖u‖; and centered is mean ‖e‖ over mean ‖u − ū‖, so that always answering with the mean solution ū "
    "gives 100%. POD and the autoencoder are given the true solution, and show what n numbers can hold of it."
)


def trust_sentences(found: Findings) -> list[str]:
    """What the bound promises, and what holds between the saved times."""
    return [bound_sentence(found.surrogate), *_on_times(found.surrogate)]


def fit_sections(found: Findings, verdicts: Sequence[str], more: Sequence[Section]) -> list[Section]:
    """The whole report.

    Args:
        found: Of the fit.
        verdicts: Further sentences on whether it can be trusted.
        more: Further sections, which follow the test errors.
    """
    summary, errors = found.summary, error_section(found.summary)
    return [
        Section("Can I trust it?", [*_on_errors(summary), *verdicts, *trust_sentences(found)]),
        Section("What next?", [found.limit.evidence, found.limit.remedy]),
        *_sample_sections(summary),
        Section(errors.title, [*errors.parts, _FIGURES]),
        *more,
        _spread_section(found),
        *_time_sections(summary),
        _solves_section(found),
        _training_section(found),
        _tails_section(summary),
        _choices_section(found.choices),
    ]


def _on_errors(summary: Summary) -> list[str]:
    errors, rom = summary.spread.of_worst_field, summary.errors["rom"]
    key, field = headline(summary.snapshots.solved.outputs), " of the worst field" * bool(summary.field_errors)
    said = [
        f"On {len(errors)} test {'solves' if len(errors) > 1 else 'solve'} that it has not learnt from, the mean {key} "
        f"error{field} is {percent(rom[key]) or 'undefined'}, and the largest is {percent(float(errors.max()))}. That "
        "holds for inputs like those of the training, and against the solver, whose own error comes on top."
    ]
    if (rom["centered"] or 0.0) >= USELESS:
        said.append(
            f"Do not rely on it yet: its error is {percent(rom['centered'])} of that of always answering with the mean."
        )
    if poor := [name for name, each in summary.derived_errors.items() if (each["centered"] or 0.0) >= USELESS]:
        said.append(f"Do not rely on {', '.join(poor)}: always answering with the mean would do nearly as well.")
    if len(errors) < FEW_TESTS:
        said.append("So few test solves give these figures only roughly, and may well have missed the hard inputs.")
    return said


def _on_times(surrogate: Surrogate) -> list[str]:
    if not (spline := surrogate.info.get("between_times")):
        return []
    return [
        f"Between the saved times, `rom.at(mu, t)` follows a spline of degree {spline['degree']}. It restores a saved "
        f"state from the others to {percent(spline['left_out_error'])}; save more times to lower that."
    ]


def _sample_sections(summary: Summary) -> list[Section]:
    about = "True and predicted share a colour scale. In the difference, red is too high and blue too low."
    if summary.snapshots.outputs.space.field().nodes.shape[1] == 3:
        about += " A volume is shown by its three middle slices."
    if POINTS in summary.derived:
        about += " A prediction is drawn on the predicted shape, and the truth and the difference on the true one."
    return [
        Section("Samples", [about, summary.samples_picture]),
        *(Section(f"Samples of {name}", [picture]) for name, picture in summary.derived_pictures.items()),
    ]


def _by_field(summary: Summary, x: np.ndarray, columns: np.ndarray, style: str) -> list[Curve]:
    """A curve in per cent for each of the worst fields, given a column for every field."""
    names = list(summary.snapshots.outputs.space.fields)
    shown = summary.worst_fields[:MAX_CURVES] or names
    return [Curve(name, x, 100 * columns[:, names.index(name)], style) for name in shown]


def _spread_section(found: Findings) -> Section:
    summary, coverage = found.summary, found.coverage
    errors, key = np.sort(summary.spread.by_sample, axis=0), headline(summary.snapshots.solved.outputs)
    shares = 100 * np.arange(1, len(errors) + 1) / len(errors)
    lines = _by_field(summary, shares, errors, ".-" if len(errors) < 100 else "-")
    parts: list[str | bytes] = [
        figures.curves(lines, "% of the test solves with at most that error", f"{key} error, %", "y")
    ]
    if coverage is not None and (is_shown := np.isfinite(coverage.bounds) & (coverage.bounds > 0)).any():
        how = (
            "Your test set did not calibrate the bound, so this checks whether it follows the law of the training."
            if coverage.is_independent
            else "The test solves also calibrate the bound, so each is compared with the bound that the other cases "
            "give. That count is near the level by construction, and proves nothing of inputs from another law. The "
            "picture shows how tight the bound is, and whether it follows the error."
        )
        bounds = coverage.bounds[is_shown]
        ends = [bounds.min() / 1.2, bounds.max() * 1.2]
        lines = [Curve("test solves", bounds, coverage.errors[is_shown], "."), Curve("error = bound", ends, ends, "k:")]
        parts += [
            f"The {coverage.level:.0%} bound holds for {coverage.covered} of {len(coverage.errors)} test solves. {how}",
            figures.curves(lines, "bound", "error ‖e‖"),
        ]
    return Section("Spread of the errors, and the bound", parts)


def _time_sections(summary: Summary) -> list[Section]:
    times, errors = summary.snapshots.outputs.space.times, summary.spread.by_time
    if times is None or errors is None:
        return []
    about = "The mean error of each state, as a share of the mean norm of whole trajectories."
    picture = figures.curves(_by_field(summary, times, errors, ".-"), "time", "error, %", log="")
    return [Section("Errors over time", [about, picture])]


def _solves_section(found: Findings) -> Section:
    curve, summary, title = found.curve, found.summary, "Error against solves"
    if curve.rate is None:
        return Section(title, ["These solves are too few to tell how the error falls with more."])
    key = headline(summary.snapshots.solved.outputs)
    lines = [
        Curve(curve.source, curve.solves, 100 * np.array(curve.errors), "o-"),
        Curve("this surrogate, on the test split", [found.solves], [100 * (summary.errors["rom"][key] or 0.0)], "k*"),
    ]
    said = f"The held-out error of {curve.source} hardly falls with more of them."
    if needed := curve.solves_for_half(found.solves):
        said = (
            f"The held-out error of {curve.source} falls as solves to the power −{curve.rate:.2f}. At that rate, half "
            f"the error takes about {needed} solves."
        )
        said += "" if found.limit.needs_solves else " But something else limits this surrogate first; see above."
    return Section(title, [said, figures.curves(lines, "solves, over all splits", f"{key} error, %")])


def _training_section(found: Findings) -> Section:
    parts: list[str | bytes] = []
    if not found.has_network:
        parts.append("The answers come from a kernel regression, which is solved in closed form and needs no training.")
    if len(found.course.points) > 1:
        steps, losses, errors = np.array(found.course.points).T
        lines = [Curve("training loss", steps, losses, ".-"), Curve("centered validation error", steps, errors, ".-")]
        parts += [
            "These are the networks alone, before any closed-form correction. The weights that were best on validation "
            "are kept.",
            figures.curves(lines, "step", "", log="y"),
        ]
    return Section("Training", parts or ["There were too few validations to draw a curve."])


def _tails_section(summary: Summary) -> Section:
    about = (
        "A tail is the root of the sum of the eigenvalues beyond n, from the uncentred training snapshots. Up to a "
        "constant, the smallest tail bounds the best autoencoder's error. Slopes are fitted over n = 1 to 6."
    )
    return Section("Eigenvalue tails", [about, summary.tails_picture])


def _choices_section(choices: Choices) -> Section:
    rows = [[name.replace("_", " "), in_words(each.value), each.reason, each.option] for name, each in choices.items()]
    return Section("Choices made", [Table(["choice", "value", "why", "set it with"], rows, is_text=True)])
