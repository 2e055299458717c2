"""The latent dimension for a tolerance, without training (Franco et al., Theorems 3 to 5)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_dlrom.errors import InputError
from lightning_dlrom.snapshots import Side, Snapshots
from lightning_dlrom.spaces import Array
from lightning_dlrom.spectra import Spectrum, slope

Measure = Literal["normalized", "centered"]

MAX_LATENT = 512
SLOPE_RANGE = 6
BOUND_SAMPLES = 64
# Training does not find the best autoencoder, so the measured bound on that one must clear T by this factor.
MARGIN = 1.5


@dataclass(frozen=True)
class Tails:
    """√Σ_{i>n} λᵢ of the uncentred inputs and outputs for n = 1, 2, …, and their slopes over n = 1..6."""

    input: Array
    output: Array
    input_slope: float | None
    output_slope: float | None

    @classmethod
    def of(cls, snapshots: Snapshots, rank: int = 64) -> "Tails":
        """From the training split."""
        tails = [side.spectrum(rank).tails[1:] for side in (snapshots.inputs, snapshots.outputs)]
        return cls(tails[0], tails[1], slope(tails[0][:SLOPE_RANGE]), slope(tails[1][:SLOPE_RANGE]))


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
        held_out_errors: The error of projecting held-out outputs on n = 1, 2, … POD modes.
        measured_bound: E‖G(μ) − G(μₙ)‖ by n, in the same measure, where there is a solver.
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
    tails: Tails
    input_sup_tail: Array
    input_sup_norms: Array
    notes: list[str]


def advise(
    snapshots: Snapshots,
    tolerance: float,
    measure: Measure = "normalized",
    solve: Callable[[Array], Array] | None = None,
) -> Advice:
    """The smallest n at which a bound on the autoencoder's error meets the tolerance.

    Bases come from the training split and errors from the validation split. The test split is not read.

    Args:
        snapshots: The set.
        tolerance: T, as a fraction.
        measure: The error figure that T is for.
        solve: The solver, on flat rows, if there is one.
    """
    if not 0 < tolerance < 1:
        raise InputError(f"The tolerance is a fraction between 0 and 1, such as 0.01 for 1%, not {tolerance}.")
    for rank in (64, MAX_LATENT):
        errors, margins = _held_out_errors(snapshots.outputs, rank, measure)
        enough = np.flatnonzero(errors + margins <= tolerance)
        if len(enough):
            break
    linear = int(enough[0]) + 1 if len(enough) else None
    candidates = {"output tail": linear}
    measured: dict[int, float] = {}
    if snapshots.n_parameters is not None:
        candidates["parameter count"] = snapshots.n_parameters
    elif solve is not None:
        measured = _measured_bound(snapshots, solve, tolerance / MARGIN, measure, linear or len(errors))
        candidates["measured input bound"] = min(
            (n for n, e in measured.items() if e <= tolerance / MARGIN), default=None
        )

    reached = {name: n for name, n in candidates.items() if n is not None}
    bound = min(reached, key=reached.__getitem__, default="output tail")
    # Failing T, go as far as more modes still help.
    latent_dim = reached.get(bound, int(np.argmax(errors <= 1.05 * errors[-1])) + 1)
    spectrum = snapshots.inputs.spectrum(64)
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
        tails=Tails.of(snapshots),
        input_sup_tail=_sup_tail(snapshots.inputs, spectrum),
        input_sup_norms=np.abs(spectrum.modes).max(axis=0),
        notes=_notes(snapshots, candidates, bound, latent_dim, errors),
    )


def _held_out_errors(outputs: Side, rank: int, measure: Measure) -> tuple[Array, Array]:
    """Projection errors of validation outputs for n = 1, 2, …, and their standard errors."""
    centered = measure == "centered"
    spectrum, frame = outputs.spectrum(rank, scaled=centered), outputs.frame
    squares = []
    for block in outputs.blocks("val"):
        rows = (block - frame.offset) / frame.unit if centered else block
        coefficients = spectrum.coefficients(rows)
        rest = rows - coefficients @ spectrum.modes.T
        squares.append(np.column_stack([coefficients**2, np.einsum("ij,ji->i", rest, spectrum.gram @ rest.T)]))
    # Summed from the small end, so that nothing cancels.
    norms = np.sqrt(np.cumsum(np.concatenate(squares).clip(0)[:, ::-1], axis=1)[:, ::-1])
    size = norms[:, :1].mean() or 1.0
    tails = norms[:, 1:] if spectrum.rank else norms
    errors = tails.mean(axis=0) / size
    return errors, (tails - errors * norms[:, :1]).std(axis=0) / (size * np.sqrt(len(norms)))


def _measured_bound(
    snapshots: Snapshots, solve: Callable[[Array], Array], tolerance: float, measure: Measure, largest: int
) -> dict[int, float]:
    """E‖G(μ) − G(μₙ)‖ for the n-term KL truncation μₙ, at the n that a bisection visits."""
    inputs, outputs = snapshots.inputs.unskewed, snapshots.outputs
    held_out = inputs.splits["val"][:BOUND_SAMPLES]
    mu, u, frame = inputs.warp(inputs.take(held_out)), outputs.take(held_out), inputs.frame
    spectrum = inputs.spectrum(max(largest, 64), scaled=True)
    norm = (
        (lambda rows: outputs.space.norm(rows * outputs.frame.weights)) if measure == "centered" else outputs.space.norm
    )
    size = norm(u - outputs.mean if measure == "centered" else u).mean() or 1.0
    found: dict[int, float] = {}
    low, high = 0, largest + 1
    while high - low > 1:
        n = (low + high) // 2 if found else largest
        truncated = frame.offset + frame.unit * spectrum.truncated(n).project((mu - frame.offset) / frame.unit)
        # A truncation can leave the law's range, so keep it within what the solver has been shown to take.
        error = norm(u - solve(inputs.warp(truncated.clip(mu.min(), mu.max()), inverse=True))).mean() / size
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
            "output tail, because the autoencoder starts as that POD projection."
        )
    if bound != "output tail":
        notes.append(
            f"Not guaranteed: n = {n} by the {bound}. It bounds the best possible autoencoder, which "
            "training may not find."
        )
    if bound != "output tail" and (linear is None or n <= 0.8 * linear):
        needs = "more than these snapshots give" if linear is None else linear
        notes.append(f"A nonlinear decoder is worth it: it needs n = {n} where a linear one needs {needs}.")
    elif linear is not None:
        notes.append(
            "No bound here promises a gain from a nonlinear decoder: a linear basis is about as compact. "
            "`compare` tries POD-NN and POD-GPR as well."
        )
    notes.append("All these bounds are for the autoencoder. The reduced map adds its own error, which a fit measures.")
    return notes
