"""What limits a surrogate's error, and what would lower it."""

import math
from dataclasses import dataclass

from lightning_dlrom.assessment.errors import ROUND_OFF_ERROR
from lightning_dlrom.assessment.learning import ErrorBySolves

# A model generalises if its error on training snapshots is at least this share of that on new ones.
GENERALISES = 0.7
# An autoencoder that leaves less than this share on training snapshots has learnt those by heart.
BY_HEART = 0.5
# The teacher is the limit if the error on true solves is this many times that on held-out labels.
TEACHERS_FAULT = 2.0
# A teacher's error is measured on few solves, but one below this share of the surrogate's is not its cause.
TEACHERS_SHARE = 0.2
# Errors within this factor of each other may have one cause.
ALIKE = 1.5
# No network has been seen to get far below this `centered` error, so longer training would not help there.
NETWORKS_FLOOR = 3e-4
# Below this `centered` error, round-off too can keep a kernel from passing through its snapshots.
NOTICEABLE = 0.01


@dataclass(frozen=True)
class Limit:
    """The outcome.

    Attributes:
        cause: One of "precision", "noise", "latent_dim", "training", "teacher", "labels" and "solves".
        evidence: Why, in a sentence or two.
        remedy: What to do.
    """

    cause: str
    evidence: str
    remedy: str

    @property
    def needs_solves(self) -> bool:
        """Whether more true solves are the remedy."""
        return self.cause in ("solves", "teacher")


@dataclass(frozen=True)
class Symptoms:
    """What is known of a fit. Errors are `normalized` ones, unless their name says otherwise.

    Attributes:
        error: The surrogate's, on new true solves.
        centered: The same in that measure.
        on_training: The surrogate's on training snapshots.
        autoencoder: The autoencoder's on new solves and on training snapshots; zeros if there is none.
        on_labels: The surrogate's on held-out labels, if it had a teacher.
        is_n_given: Whether n was fixed before training.
        has_network: Whether a trained network has a part in the answers.
        is_cut_short: Whether the Trainer's limits kept the networks from their trials or from most of their steps.
        is_from_files: Whether the snapshots may hold noise that we know nothing of.
        looks_like_noise: Whether the errors are unrelated from one node to the next, though the solutions are smooth.
        had_time_for_labels: Whether the teacher made as many labels as were allowed.
        solves: Over all splits.
        curve: How a cheap fit's error falls with the solves.
        of_teacher: The teacher's own `centered` error on true solves, where that is known.
    """

    error: float
    centered: float
    on_training: float
    autoencoder: tuple[float, float]
    on_labels: float | None
    is_n_given: bool
    has_network: bool
    is_cut_short: bool
    is_from_files: bool
    looks_like_noise: bool
    had_time_for_labels: bool
    solves: int
    curve: ErrorBySolves
    of_teacher: float = math.inf

    @property
    def generalises(self) -> bool:
        """Whether φ adds about as much to the autoencoder's error on training snapshots as on new ones."""
        on_new, on_training = (
            math.sqrt(max(whole**2 - part**2, 0.0))
            for whole, part in zip((self.error, self.on_training), self.autoencoder, strict=True)
        )
        return on_training > GENERALISES * on_new


def diagnose(seen: Symptoms) -> Limit:
    """The first cause that the symptoms show. Noise looks like too small an n, so in files it is ruled out first."""
    checks = [
        _precision,
        *[_white_noise, _noise] * seen.is_from_files,
        _latent_dim,
        _teacher,
        _training,
        _labels,
        _noise,
    ]
    return next(filter(None, (check(seen) for check in checks)), None) or _solves(seen)


def _percent(error: float) -> str:
    return f"{100 * error:.2g}%" if error < 0.995 else f"{error:.0%}"


def _precision(seen: Symptoms) -> Limit | None:
    if seen.centered > ROUND_OFF_ERROR:
        return None
    evidence = "The error is about as small as single precision allows."
    return Limit("precision", evidence, "If you need less, try --trainer.precision 64-true.")


def _white_noise(seen: Symptoms) -> Limit | None:
    if not seen.looks_like_noise:
        return None
    evidence = (
        "The errors are unrelated from one node to the next, so they look like noise in the outputs, which nothing can "
        "predict. The surrogate may be closer to the truth than these figures say."
    )
    return Limit("noise", evidence, "Test it against cleaner data. More snapshots would not lower these figures.")


def _noise(seen: Symptoms) -> Limit | None:
    if seen.on_labels is not None:
        return None
    if seen.curve.is_flat and 1 / ALIKE < seen.error / (seen.curve.errors[-1] or math.inf) < ALIKE:
        evidence = "The error has stopped falling with more solves"
    elif seen.is_from_files and not seen.has_network and seen.generalises and seen.centered > NOTICEABLE:
        # Cross-validation has found that passing through the snapshots would do harm.
        evidence = "The kernel misses its training snapshots nearly as much as new ones"
    else:
        return None
    evidence += ", so the inputs do not seem to explain what is left."
    if seen.is_from_files:
        remedy = (
            "Look for noise in the outputs, for an input that the files leave out, and for rows that are mispaired."
        )
    else:
        remedy = "Look for a solver that stops early or finds one of several solutions. If it is sound, narrow the law."
    return Limit("noise", evidence, f"{remedy} A few times as many solves would hardly help.")


def _latent_dim(seen: Symptoms) -> Limit | None:
    on_new, on_training = seen.autoencoder
    if not seen.is_n_given or seen.error**2 > 2 * on_new**2 or on_training < BY_HEART * on_new:
        return None
    evidence = (
        f"The error is {_percent(seen.error)}, and the autoencoder alone leaves {_percent(on_new)}: n is too small."
    )
    return Limit("latent_dim", evidence, "Raise --model.latent_dim, or set it to auto. More solves would hardly help.")


def _teacher(seen: Symptoms) -> Limit | None:
    # One hard test case can also part those two errors, so the teacher's own must be of the size to explain it.
    could_explain = seen.of_teacher > TEACHERS_SHARE * seen.centered
    if seen.on_labels is None or seen.error < TEACHERS_FAULT * seen.on_labels or not could_explain:
        return None
    evidence = (
        f"The surrogate follows its teacher to {_percent(seen.on_labels)}, but the solver only to "
        f"{_percent(seen.error)}: the error of the teacher is the limit."
    )
    how = "Add true snapshots" if seen.is_from_files else "Try another --data.teacher, or raise --data.n_snapshots"
    return Limit("teacher", evidence, f"{how}, which improves the teacher. More labels or training would hardly help.")


def _training(seen: Symptoms) -> Limit | None:
    if seen.centered < NETWORKS_FLOOR:
        return None
    if seen.is_cut_short:
        evidence = "The limits on training left the networks little time, so it is not known how well they could do."
        return Limit("training", evidence, "Lift the limit on steps, epochs or time before you pay for more solves.")
    if not (seen.has_network and seen.generalises):
        return None
    evidence = (
        f"The error on training snapshots, {_percent(seen.on_training)}, is close to that on new ones, "
        f"{_percent(seen.error)}: the networks have not learnt all that these snapshots hold."
    )
    caveat = " If that gains nothing, the outputs may be noisy." if seen.is_from_files else ""
    return Limit("training", evidence, f"Train longer, with --model.steps. More solves would hardly help yet.{caveat}")


def _labels(seen: Symptoms) -> Limit | None:
    if seen.on_labels is None:
        return None
    evidence = (
        f"The surrogate misses its teacher's held-out labels by {_percent(seen.on_labels)} and the solver by "
        f"{_percent(seen.error)}: it has too few labels to follow the teacher."
    )
    if seen.had_time_for_labels:
        return Limit(
            "labels",
            evidence,
            "Raise --data.n_labels before you add solves. If that gains little, try another teacher.",
        )
    if seen.is_from_files:
        return Limit("labels", evidence, "Add low-fidelity snapshots. More true ones would hardly help.")
    remedy = "Time or memory, not --data.n_labels, limited the labels. Try a quicker --data.teacher, or more solves."
    return Limit("labels", evidence, remedy)


def _solves(seen: Symptoms) -> Limit:
    evidence = (
        f"The error is {_percent(seen.error)} on new solves, and neither n nor the training limits it: "
        "the snapshots are too few."
    )
    needed = seen.curve.solves_for_half(seen.solves)
    size = f": about {needed} in place of {seen.solves} would halve the error of cheap fits" if needed else ""
    how = "Add snapshots" if seen.is_from_files else "Repeat the command with its --run_dir and more --data.n_snapshots"
    return Limit("solves", evidence, f"{how}{size}.")
