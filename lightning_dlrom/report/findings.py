"""All that is found out about a finished fit, for its report and its metrics."""

from dataclasses import dataclass, field
from functools import cached_property

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.assessment.diagnosis import Limit, Symptoms, diagnose
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.assessment.learning import ErrorBySolves
from lightning_dlrom.assessment.noise import looks_like_noise
from lightning_dlrom.assessment.spread import Coverage
from lightning_dlrom.assessment.summary import Summary
from lightning_dlrom.choices import Choices
from lightning_dlrom.models.learning import error_by_subsets
from lightning_dlrom.surrogate import Surrogate

# So many training snapshots show the error on them. With fewer rounds, subsets say more of how the error falls.
TRAINING_ROWS, FEWEST_ROUNDS = 64, 3


@dataclass(frozen=True)
class Course:
    """How a model's training went.

    Attributes:
        points: The step, the loss and the `centered` validation error at each validation.
        is_cut_short: Whether the Trainer's limits kept the networks from their trials or from most of their steps.
        on_labels: The `normalized` error on held-out labels, if there was a teacher.
        rounds: The forecast of each round, if the solves came in rounds.
        of_teacher: The teacher's own `centered` error on true solves, where that is known.
    """

    points: list[list[float]] = field(default_factory=list)
    is_cut_short: bool = False
    on_labels: float | None = None
    rounds: ErrorBySolves | None = None
    of_teacher: float = float("inf")


@dataclass(eq=False)
class Findings:
    """Each part is computed on first use.

    Attributes:
        surrogate: As saved.
        summary: Its test errors.
        choices: Those of the data and of the model.
        course: Of the training.
        most_labels: As many as the user allowed.
    """

    surrogate: Surrogate
    summary: Summary
    choices: Choices
    course: Course
    most_labels: int

    @property
    def solves(self) -> int:
        """The true solves in all splits."""
        return sum(map(len, self.summary.snapshots.solved.inputs.splits.values()))

    @cached_property
    def curve(self) -> ErrorBySolves:
        """The error against the solves."""
        rounds = self.course.rounds
        if rounds is not None and len(rounds.solves) >= FEWEST_ROUNDS:
            return rounds
        return error_by_subsets(self.summary.snapshots.solved, self.choices, self.solves)

    @cached_property
    def coverage(self) -> Coverage | None:
        """How the bound covers the test errors."""
        return Coverage.of(self.surrogate, self.summary.snapshots)

    @property
    def has_network(self) -> bool:
        """Whether a trained network has a part in the answers."""
        answered_by = self.choices.get("answered_by")
        return self.surrogate.info["method"] != "POD-GPR" and (answered_by is None or answered_by.value != "kernel")

    @cached_property
    def limit(self) -> Limit:
        """What limits the error."""
        summary, snapshots = self.summary, self.summary.snapshots
        train = snapshots.inputs.splits["train"]
        maps = {name: f for name, f in summary.approximations.items() if name in ("rom", "autoencoder")}
        seen = measure(snapshots.with_splits(train=train[some_rows(len(train), TRAINING_ROWS)]), "train", maps)

        def on_new_and_on_training(name: str) -> tuple[float, float]:
            new, old = (errors.get(name, {}).get("normalized") or 0.0 for errors in (summary.errors, seen))
            return new, old

        error, on_training = on_new_and_on_training("rom")
        symptoms = Symptoms(
            error=error,
            centered=summary.errors["rom"]["centered"] or 0.0,
            on_training=on_training,
            autoencoder=on_new_and_on_training("autoencoder"),
            on_labels=self.course.on_labels,
            is_n_given="answered_by" not in self.choices,
            has_network=self.has_network,
            is_cut_short=self.course.is_cut_short,
            is_from_files=snapshots.origin.get("backend", "files") == "files",
            looks_like_noise=self._looks_like_noise(),
            had_time_for_labels=summary.n_labels >= 0.9 * self.most_labels,  # A teacher declines a few.
            solves=self.solves,
            curve=self.curve,
            of_teacher=self.course.of_teacher,
        )
        return diagnose(symptoms)

    def _looks_like_noise(self) -> bool:
        summary, outputs = self.summary, self.summary.snapshots.outputs
        mu, u = (rows[:TRAINING_ROWS] for rows in next(summary.snapshots.blocks(summary.split)))
        worst = outputs.space.field(next(iter(summary.worst_fields), None))
        return looks_like_noise(worst, outputs.space.filled(summary.approximations["rom"](mu, u) - u), u - outputs.mean)
