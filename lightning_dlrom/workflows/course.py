"""What a model tells of its training, and its saved surrogate cannot."""

import numpy as np

from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.search import NO_TRIALS_RAN
from lightning_dlrom.report.findings import Course
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.workflows.rounds import Rounds

# A training with less than this share of its planned steps was cut short.
CUT_SHORT = 0.5


def course_of(
    model: SurrogateModule, data: SnapshotDataModule, points: list[list[float]], rounds: Rounds | None
) -> Course:
    """That of a finished model, given the points of its training curve."""
    forecasts = None if rounds is None else rounds.curve()
    on_labels = _error_on_labels(model, data.load())
    return Course(points, _is_cut_short(model), on_labels, forecasts, data.teaching.get("error", np.inf))


def _error_on_labels(model: SurrogateModule, snapshots: Snapshots) -> float | None:
    """The `normalized` error on the labels of the validation split, from before it learnt from those."""
    labels = np.setdiff1d(snapshots.inputs.splits["val"], snapshots.solved.inputs.splits["val"])
    if not len(labels):
        return None
    rom = {"rom": model.validated().approximations()["rom"]}
    return measure(snapshots.with_splits(val=labels), "val", rom)["rom"]["normalized"]


def _is_cut_short(model: SurrogateModule) -> bool:
    """Whether the user's limits kept networks from showing what they can do."""
    reduced_map, answered_by = model.choices.get("reduced_map"), model.choices.get("answered_by")
    had_trials = reduced_map is not None and reduced_map.reason != NO_TRIALS_RAN
    has_lost = had_trials and ("trials" not in model.choices or (answered_by and answered_by.value == "kernel"))
    return model.plan.trains and model.steps_taken < CUT_SHORT * model.plan.steps and not has_lost
