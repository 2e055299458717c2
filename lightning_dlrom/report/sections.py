"""The sections that describe a fit and its advice."""

from collections.abc import Mapping

import numpy as np

from lightning_dlrom import figures
from lightning_dlrom.assessment.advice import Advice
from lightning_dlrom.assessment.errors import Figures
from lightning_dlrom.assessment.summary import LABELS, Summary, tail_curves
from lightning_dlrom.figures import Curve
from lightning_dlrom.report.page import Section, Table
from lightning_dlrom.spaces import POINTS
from lightning_dlrom.spaces.moving import moving_space
from lightning_dlrom.surrogate.invertible import Certificate

# As many fields as leave the rest of a fit's output on one screen.
MAX_FIELD_ROWS = 16


def percent(fraction: float | None) -> str | None:
    """A fraction in per cent, to three figures."""
    return None if fraction is None else f"{100 * fraction:.3g}%"


def error_table(errors: dict[str, Figures], labels: Mapping[str, str] = LABELS) -> Table:
    """The four figures of each approximation, under its label if it has one."""
    ratios = ("relative", "normalized", "centered")
    rows = [[labels.get(name, name), e["mean"], *(percent(e[key]) for key in ratios)] for name, e in errors.items()]
    return Table(["", "mean", *ratios], rows)


def error_section(summary: Summary) -> Section:
    """The four figures of the solution, its fields and its derived outputs, and what they hide."""
    snapshots, origin = summary.snapshots.solved, summary.snapshots.origin
    labels = f", and {summary.n_labels} labels of a teacher" if summary.n_labels else ""
    parts: list[str | Table] = [
        f"Latent dimension {summary.latent_dim}; {snapshots.count('train')} training and "
        f"{snapshots.count('test')} test "
        f"snapshots{labels}; source: {origin.get('backend', 'arrays')}.",
        error_table(summary.errors),
    ]
    if summary.field_errors:
        parts += _field_parts(summary)
    if summary.derived_errors:
        parts += ["The surrogate's derived outputs:", error_table(summary.derived_errors, {})]
    if names := summary.derived_through_zero:
        parts.append(
            f"A relative error means nothing near zero, so none is given for {', '.join(names)}. Read the centered one."
        )
    if POINTS in snapshots.derived:
        parts.append(_shape_sentence(summary))
    if small := summary.small_values:
        error = "more than" if small.error > 1 else f"{percent(small.error)} of"
        parts.append(
            f"These figures hardly see {small.share:.0%} of the values, which are small and typically off by "
            f"{error} their own size. If they are a variable of their own, and not the tail of a "
            "field, say so with --data.output_fields."
        )
    if failed := origin.get("n_failed"):
        share = failed / (failed + sum(map(len, snapshots.inputs.splits.values())))
        parts.append(
            f"{failed} solves ({share:.1%}) failed and were left out. The surrogate knows nothing of such inputs."
        )
    return Section("Test errors", parts)


def _shape_sentence(summary: Summary) -> str:
    """In which norm the errors of a varying shape are."""
    snapshots = summary.snapshots
    spaces = [snapshots.outputs.space, *(snapshots.derived[name].space for name in summary.derived)]
    fixed = [name for space in spaces for name in moving_space(space, snapshots.derived[POINTS].space).fixed_norms]
    exception = f", but those of {', '.join(fixed)} in the reference mesh's norm" if fixed else ""
    return f"Errors are measured on each sample's own shape{exception}. Error bounds are in the reference mesh's norm."


def _field_parts(summary: Summary) -> list[str | Table]:
    """The errors of each field, or of the worst if there are many."""
    errors = summary.field_errors
    heading = f"The percentages are those of the worst of {len(errors)} fields. The surrogate, field by field"
    if len(errors) <= MAX_FIELD_ROWS:
        return [f"{heading}:", error_table(errors)]
    worst = {name: errors[name] for name in summary.worst_fields[:MAX_FIELD_ROWS]}
    return [f"{heading} (the worst {MAX_FIELD_ROWS}; metrics.json has all):", error_table(worst)]


def inverse_section(certificate: Certificate, errors: Figures) -> Section:
    """The inverse's errors, and what holds by construction."""
    layers = Table(["layer", "monotonicity", "lower", "upper"], [[i, *b] for i, b in enumerate(certificate.layers, 1)])
    whole = (
        f"For all inputs, on any mesh, differences are stretched by {certificate.lower:.3g} to {certificate.upper:.3g}."
    )
    return Section("Inverse and certificate", [error_table({"inverse": errors}), whole, layers])


def advice_table(advice: Advice) -> Table:
    """The smallest sufficient n by each bound."""
    rows = [
        [name, n or "not reached", "yes" if name == "output tail" else "no"] for name, n in advice.candidates.items()
    ]
    return Table(["bound", "n", "guaranteed"], rows)


def advice_sections(advice: Advice) -> list[Section]:
    """The advice, the bounds behind it, and the sup norms of Theorem 5."""

    def over_n(label: str, values: np.ndarray, style: str = "-") -> Curve:
        return Curve(label, np.arange(len(values)) + 1, values, style)

    count = len(advice.held_out_errors)
    bounds = [
        over_n("POD on held-out snapshots", advice.held_out_errors),
        Curve("tolerance", [1, count], [advice.tolerance] * 2, "k:"),
    ]
    if advice.jacobian_bound is not None:
        bounds.append(over_n("Jacobian's tail", advice.jacobian_bound[:count], "-."))
    if advice.measured_bound:
        bounds.append(
            Curve("measured input bound", list(advice.measured_bound), list(advice.measured_bound.values()), "o-")
        )
    sup = [over_n("input tail, L2", advice.tails.input), over_n("input tail, sup norm", advice.input_sup_tail, "--")]
    headline = f"n = {advice.latent_dim} for a {advice.measure} error of {percent(advice.tolerance)}."
    about = "Where the eigenfunctions stay bounded, the two input tails fall at the same rate."
    return [
        Section(
            "Latent dimension",
            [headline, advice_table(advice), *advice.notes, figures.curves(bounds, "n", f"{advice.measure} error")],
        ),
        Section("Tails", [figures.curves(tail_curves(advice.tails), "n", "tail")]),
        Section(
            "Sup norms",
            [
                about,
                figures.curves([*sup, over_n("sup norm of eigenfunction n", advice.input_sup_norms, ".")], "n", ""),
            ],
        ),
    ]
