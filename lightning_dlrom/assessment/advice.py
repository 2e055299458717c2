"""The latent dimension for a tolerance, without training (Franco et al., Theorems 3 to 5)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lightning_dlrom.assessment.errors import field_norms
from lightning_dlrom.assessment.jacobian import jacobian_tails
from lightning_dlrom.errors import InputError
from lightning_dlrom.metrics import ROUND_OFF
from lightning_dlrom.reduction import Basis, has_amplitude, is_best_centred
from lightning_dlrom.snapshots import USUAL_RANK, Side, Snapshots
from lightning_dlrom.spaces import Array, Indices
from lightning_dlrom.spectra import Spectrum, slope

Measure = Literal["normalized", "centered"]

MAX_LATENT = 512  # a larger POD takes minutes on a large mesh
SLOPE_RANGE = 6  # as in the paper's Figures 2 and 3
BOUND_SAMPLES = 64  # solves for each n, which give the measured bound to about a tenth
# Conventions: more modes no longer help within 5% of the least error, and a fifth fewer latent numbers is a gain.
NEAR_LEAST, WORTH_NONLINEAR = 1.05, 0.8
# Training does not find the best autoencoder, so a bound on that one must clear T by this factor.
MARGIN = 1.5


@dataclass(frozen=True)
class Tails:
    """√Σ_{i>n} λᵢ for n = 1, 2, …, and the slopes over n = 1..6.

    They are of the uncentred inputs, of the uncentred outputs and, if there are tangents, of the solver's Jacobian.
    """

    input: Array
    output: Array
    input_slope: float | None
    output_slope: float | None
    jacobian: Array | None = None
    jacobian_slope: float | None = None

    @classmethod
    def of(cls, snapshots: Snapshots, rank: int = USUAL_RANK, by_field: Array | None = None) -> "Tails":
        """From the training split, and from any `jacobian_tails`."""
        tails = [side.spectrum(rank).tails[1:] for side in (snapshots.inputs, snapshots.outputs)]
        found = cls(tails[0], tails[1], slope(tails[0][:SLOPE_RANGE]), slope(tails[1][:SLOPE_RANGE]))
        if by_field is None:
            return found
        jacobian = np.linalg.norm(by_field, axis=0)
        return replace(found, jacobian=jacobian, jacobian_slope=slope(jacobian[:SLOPE_RANGE]))


@dataclass(frozen=True)
class Advice:
    """How large the latent space must be.

    Attributes:
        latent_dim: The advised n.
        tolerance: T.
        measure: The error figure that T is for.
        supported: Whether any bound reaches T with these snapshots.
        bound: Which bound gives `latent_dim`.
        guaranteed: Whether that bound holds for the trained autoencoder, not only the best possible.
        candidates: The smallest sufficient n by each bound; None where a bound does not reach T.
        held_out_errors: The error of projecting held-out outputs on n = 1, 2, … modes, in their worst field.
        measured_bound: E‖G(μ) − G(μₙ)‖ by n, in the same measure, where there is a solver.
        jacobian_bound: The Jacobian's tail for n = 1, 2, …, in the same measure, where there are tangents.
        tails: The eigenvalue tails.
        input_sup_tail: ‖Σ_{i>n} λᵢφᵢ²‖_∞^½ for n = 1, 2, …
        input_sup_norms: ‖φᵢ‖_∞ for i = 1, 2, …
        notes: The same in plain words.
    """

    latent_dim: int
    tolerance: float
    measure: Measure
    supported: bool
    bound: str
    guaranteed: bool
    candidates: dict[str, int | None]
    held_out_errors: Array
    measured_bound: dict[int, float]
    jacobian_bound: Array | None
    tails: Tails
    input_sup_tail: Array
    input_sup_norms: Array
    notes: list[str]


def check_tolerance(tolerance: float) -> None:
    """Refuse one that is no fraction."""
    if not 0 < tolerance < 1:
        raise InputError(f"The tolerance is a fraction between 0 and 1, such as 0.01 for 1%, not {tolerance}.")


def advise(
    snapshots: Snapshots,
    tolerance: float,
    measure: Measure = "normalized",
    solve: Callable[[Array], Array] | None = None,
    tangents: Sequence[Array] = (),
) -> Advice:
    """The smallest n at which a bound on the autoencoder's error meets the tolerance.

    Bases come from the training split and errors from the validation split. The test split is not read.

    Args:
        snapshots: The set.
        tolerance: T, as a fraction.
        measure: The error figure that T is for.
        solve: The solver, on flat rows, if there is one.
        tangents: For some training solves, the solution's change along each axis of the law.
    """
    check_tolerance(tolerance)
    for rank in (USUAL_RANK, MAX_LATENT):
        errors, margins = _held_out_errors(snapshots.outputs, rank, measure)
        enough = np.flatnonzero(errors + margins <= tolerance)
        if len(enough):
            break
    linear = int(enough[0]) + 1 if len(enough) else None
    candidates = {"output tail": linear}
    measured: dict[int, float] = {}
    # With a solver at hand, the measured bound says more than the number of terms in a field's series.
    parameters = snapshots.parameter_count if solve is None else snapshots.n_parameters
    if parameters is not None:
        candidates["parameter count"] = parameters
    elif solve is not None:
        measured = _measured_bound(snapshots, solve, tolerance / MARGIN, measure, linear or len(errors))
        candidates["measured input bound"] = min(
            (n for n, e in measured.items() if e <= tolerance / MARGIN), default=None
        )
    by_field = jacobian_tails(snapshots.outputs, tangents)
    jacobian = None if by_field is None else _in_worst_field(snapshots.outputs, by_field, measure)
    if jacobian is not None:
        candidates["Jacobian's tail"] = next((n for n, e in enumerate(jacobian, 1) if e <= tolerance / MARGIN), None)

    reached = {name: n for name, n in candidates.items() if n is not None}
    bound = min(reached, key=reached.__getitem__, default="output tail")
    # Failing T, go as far as more modes still help.
    latent_dim = reached.get(bound, int(np.argmax(errors <= NEAR_LEAST * errors[-1])) + 1)
    spectrum = snapshots.inputs.spectrum(USUAL_RANK)
    return Advice(
        latent_dim=latent_dim,
        tolerance=tolerance,
        measure=measure,
        supported=bool(reached),
        bound=bound,
        guaranteed=bound == "output tail" and bool(reached),
        candidates=candidates,
        held_out_errors=errors,
        measured_bound=measured,
        jacobian_bound=jacobian,
        tails=Tails.of(snapshots, by_field=by_field),
        input_sup_tail=_sup_tail(snapshots.inputs, spectrum),
        input_sup_norms=np.abs(spectrum.modes).max(axis=0),
        notes=_notes(snapshots, candidates, bound, latent_dim, errors),
    )


def _held_out_errors(outputs: Side, rank: int, measure: Measure) -> tuple[Array, Array]:
    """Errors of projecting validation solutions on n = 1, 2, … modes, and their standard errors.

    The basis is the one that the default autoencoder starts from. For several fields, each error is the worst one's.
    """
    basis = Basis.fit(outputs, rank, centred=is_best_centred(outputs, has_amplitude(outputs)))
    fields = [field.dofs.ravel() for field in outputs.space.fields.values()]
    lost = np.concatenate([_lost(basis, block, fields) for block in outputs.blocks("val")], axis=1)
    sizes = np.concatenate([_sizes(outputs, block, measure) for block in outputs.blocks("val")]).T[..., None]
    sizes *= outputs.frame.weights[[dofs[0] for dofs in fields], None, None]  # The same norm as `lost`.
    mean_size = np.where(sizes.any(axis=1), sizes.mean(axis=1), np.inf)
    errors = lost.mean(axis=1) / mean_size
    margins = (lost - errors[:, None] * sizes).std(axis=1) / (mean_size * np.sqrt(lost.shape[1]))
    worst = (errors + margins).argmax(axis=0), np.arange(basis.rank)
    return errors[worst], margins[worst]


def _lost(basis: Basis, rows: Array, fields: list[Indices]) -> Array:
    """‖u − Pₙu‖ in the frame's norm, by field, sample and n = 1, 2, …

    With u − Pₙu = r + Σ_{i>n} yᵢφᵢ, its square is ‖r‖² + Σ_{i>n} yᵢ (2⟨r, φᵢ⟩ + yᵢ‖φᵢ‖² + 2 Σ_{j>i} yⱼ⟨φᵢ, φⱼ⟩).
    The modes are orthonormal only over all fields together, so no term vanishes within one.
    """
    frame, modes = basis.frame, basis.spectrum.modes
    scaled = (rows - frame.offset) / frame.unit
    y = basis.spectrum.coefficients(scaled)
    rest = scaled - y @ modes.T
    weighted_rest, found = (frame.gram @ rest.T).T, []
    for dofs in fields:
        terms = y**2
        if len(fields) > 1:
            overlaps = modes[dofs].T @ (frame.gram[dofs] @ modes)
            terms = y * (
                2 * weighted_rest[:, dofs] @ modes[dofs]
                + y @ (overlaps * (2 * np.tri(len(overlaps)) - np.eye(len(overlaps))))
            )
        beyond_all = (rest[:, dofs] * weighted_rest[:, dofs]).sum(axis=1)
        # Summed from the small end, so that little cancels.
        found.append(np.cumsum(np.column_stack([terms[:, 1:], beyond_all])[:, ::-1], axis=1)[:, ::-1])
    return np.sqrt(np.clip(found, 0, None))


def _sizes(outputs: Side, rows: Array, measure: Measure) -> Array:
    """What a measure divides by, for each sample and field: ‖u‖ or ‖u − ū‖. Round-off in a constant counts as 0."""
    norms = field_norms(outputs.space, rows)
    if measure == "normalized":
        return norms
    deviations = field_norms(outputs.space, rows - outputs.mean)
    return np.where(deviations > ROUND_OFF * norms, deviations, 0.0)


def _in_worst_field(outputs: Side, by_field: Array, measure: Measure) -> Array:
    """Errors with a row for each field, as shares of what a measure divides by, in the field where that is largest."""
    sizes = np.concatenate([_sizes(outputs, block, measure) for block in outputs.blocks("train")]).mean(axis=0)
    return (by_field / np.where(sizes > 0, sizes, np.inf)[:, None]).max(axis=0)


def _measured_bound(
    snapshots: Snapshots, solve: Callable[[Array], Array], tolerance: float, measure: Measure, largest: int
) -> dict[int, float]:
    """E‖G(μ) − G(μₙ)‖ for the n-term KL truncation μₙ, at the n that a bisection visits."""
    inputs, outputs = snapshots.inputs.unskewed, snapshots.outputs
    held_out = inputs.splits["val"][:BOUND_SAMPLES]
    mu, u, frame = inputs.warp(inputs.take(held_out)), outputs.take(held_out), inputs.frame
    spectrum = inputs.spectrum(max(largest, USUAL_RANK), scaled=True)
    sizes = _sizes(outputs, u, measure).mean(axis=0)
    found: dict[int, float] = {}
    low, high = 0, largest + 1
    while high - low > 1:
        n = (low + high) // 2 if found else largest
        truncated = frame.offset + frame.unit * spectrum.truncated(n).project((mu - frame.offset) / frame.unit)
        # A truncation can leave the law's range, so keep it within what the solver has been shown to take.
        solved = solve(inputs.warp(truncated.clip(mu.min(), mu.max()), inverse=True))
        error = (field_norms(outputs.space, u - solved).mean(axis=0) / np.where(sizes > 0, sizes, np.inf)).max()
        if not np.isfinite(error):
            break
        found[n] = float(error)
        low, high = (low, n) if error <= tolerance else (n, high)
    return dict(sorted(found.items()))


def _sup_tail(inputs: Side, spectrum: Spectrum) -> Array:
    moments = sum((block**2).sum(axis=0) for block in inputs.blocks("train")) / len(inputs.splits["train"])
    remaining = np.asarray(moments)[:, None] - np.cumsum(spectrum.values * spectrum.modes**2, axis=1)
    return np.sqrt(remaining.max(axis=0).clip(0))


def _notes(snapshots: Snapshots, candidates: dict[str, int | None], bound: str, n: int, errors: Array) -> list[str]:
    linear, notes = candidates["output tail"], []
    if linear is None:
        remedy = (
            f"{MAX_LATENT} modes are the limit, so ask for a looser tolerance"
            if len(errors) >= MAX_LATENT
            else "More snapshots would help, or a looser tolerance"
        )
        notes.append(
            f"These snapshots cannot show that a linear basis reaches the tolerance: all {len(errors)} modes of "
            f"{snapshots.count('train')} training snapshots leave {errors[-1]:.3g} on held-out ones. {remedy}."
        )
    else:
        notes.append(
            f"Guaranteed, up to sampling error on {snapshots.count('val')} held-out snapshots: n = {linear} by the "
            "output tail, because the default autoencoder is never worse on them than that POD projection."
        )
    if bound != "output tail":
        notes.append(
            f"Not guaranteed: n = {n} by the {bound}. It bounds the best possible autoencoder, which "
            "training may not find."
        )
    if bound != "output tail" and (linear is None or n <= WORTH_NONLINEAR * linear):
        needs = "more than these snapshots give" if linear is None else linear
        notes.append(f"A nonlinear decoder is worth it: it needs n = {n} where a linear one needs {needs}.")
    elif linear is not None:
        notes.append(
            "No bound here promises a gain from a nonlinear decoder: a linear basis is about as compact. "
            "`compare` tries POD-NN and POD-GPR as well."
        )
    notes.append("All these bounds are for the autoencoder. The reduced map adds its own error, which a fit measures.")
    return notes
