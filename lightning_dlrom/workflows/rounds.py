"""`fit --tolerance`: solves in rounds until the held-out error meets a tolerance.

Only training and validation solves steer the rounds, and none of them ever tests or calibrates. So when to stop says
nothing of the errors that are reported, nor of the bound.
"""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lightning_dlrom.assessment.errors import headline, measure
from lightning_dlrom.assessment.learning import ErrorBySolves
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.data.lessons import BEYOND_NETWORKS
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.learning import as_relative, luck, tuned_kernel
from lightning_dlrom.models.loss import Loss
from lightning_dlrom.models.trials import has_time
from lightning_dlrom.models.unaided import unaided_error
from lightning_dlrom.report.sections import percent
from lightning_dlrom.spaces import Indices
from lightning_dlrom.storage import Format, reading, write_json
from lightning_dlrom.training.limits import Limits
from lightning_dlrom.workflows.growth import judges_any, learnt_from
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

ROUNDS = Format("rounds", 1)

# The first round has at least so many solves, and each has this many times those of the one before.
FIRST, GROWTH = 12, 1.5
# A round trains if its forecast is within this factor of the tolerance. A student, or a network after its
# whole training, has been seen to end that far below its forecast.
WITHIN_REACH = {"kernel": 2.0, "network": 20.0, "teacher": 20.0}
# The same, once a round's fit has shown how far such forecasts are off. Few solves show that only roughly.
WITHIN_KNOWN_REACH = 3.0
# What a fit has shown, and trials that no network has ever won, hold until the set is this many times as large.
OUTDATED = 3.0


@dataclass
class Round:
    """What was learnt from the first so many solves. Errors are relative ones, on held-out solves.

    Attributes:
        solves: Over all splits.
        forecast: The error that a fit is expected to reach.
        by: What is expected to reach it: "kernel", "teacher" or "network".
        had_trials: Whether networks were tried.
        luck: By what factor the validation split flatters a kernel.
        error: That of the fit, if the round had one.
    """

    solves: int
    forecast: float
    by: str
    had_trials: bool
    luck: float
    error: float | None = None


def sizes(budget: int, done: int = 0) -> list[int]:
    """The sizes of the rounds that follow so many solves. They are reckoned down from the budget, so none is tiny.

    >>> sizes(100), sizes(100, done=40), sizes(100, done=90), sizes(100, done=100)
    ([13, 20, 30, 44, 67, 100], [67, 100], [100], [])
    """
    found, size = [budget] * (budget > done), budget / GROWTH
    while size >= max(FIRST, done * GROWTH - 1):
        found.insert(0, round(size))
        size /= GROWTH
    return found


class Rounds:
    """Grows a set, and says when a fit is worth its time and when it is good enough. `rounds.json` keeps the record.

    Args:
        data: Its `n_snapshots` is the budget.
        run: Where and how.
        tolerance: The error to reach, as a fraction.
        fitted: The size of the set on which the folder's checkpoint was trained, if there is one.

    Attributes:
        solving_seconds: What generating the snapshots has taken, over all rounds.
    """

    def __init__(self, data: ProblemDataModule, run: Run, tolerance: float, fitted: int | None) -> None:
        self._data, self._run, self._path = data, run, run.folder / "rounds.json"
        self.tolerance, self.budget, self.solving_seconds = tolerance, data.n_snapshots, 0.0
        self._rounds = [each for each in self._stored() if each.solves <= self.budget]
        self._start = max([each.solves for each in self._rounds] + [min(fitted or 0, self.budget)])

    def _stored(self) -> list[Round]:
        if not self._path.exists():
            return []
        with reading(self._path, "Delete it, and the rounds go on from the checkpoint."):
            content = json.loads(self._path.read_text(encoding="utf-8"))
            ROUNDS.check(content, self._path)
            return [Round(**each) for each in content["rounds"]]

    def _store(self) -> None:
        write_json(self._path, {**ROUNDS.stamp, "rounds": [asdict(each) for each in self._rounds]})

    def worth_a_fit(self) -> Iterator[None]:
        """Grow the set, and pause at each size at which a fit may meet the tolerance, and at the last."""
        recorded, steering = [each.solves for each in self._rounds], np.empty(0, int)
        for size in sorted({*recorded, self._start, *sizes(self.budget, self._start)} - {0}):
            self._grow(size, steering)
            steering = np.union1d(steering, learnt_from(self._data.load()))
            if size not in recorded:
                self._rounds.append(self._forecast())
                self._store()
            if size >= self._start and (size == self.budget or self._may_meet()):
                yield

    def _grow(self, size: int, steering: Indices) -> None:
        data = self._data
        data.resize(size)
        leaks = judges_any(data.load(), steering)
        self.solving_seconds += data.seconds
        if leaks:  # Too few solves are new for the calibration split to borrow from them alone.
            log.warning("Too few solves are new in this round to calibrate a 95% bound. Its level will be lower.")
            data.calibration_fraction = 0.05
            data.resize(size)

    def _forecast(self) -> Round:
        """The best of the kernel, a teacher's student and the networks, with no label and no full training."""
        snapshots, size = self._data.load(), self._data.n_snapshots
        kernel = tuned_kernel(snapshots)
        # Cross-validation leaves out the symmetric images, which a fit learns from as from further solves.
        alone = as_relative(kernel.score(Loss.floor), kernel) / (1 + len(snapshots.inputs.symmetries))
        # A teacher is scored on the validation split alone, whose solutions may be far from the mean size.
        size_on_validation = float(kernel.errors[0][1].mean()) or 1.0
        errors = {"kernel": alone, "teacher": self._data.forecast(alone * size_on_validation) / size_on_validation}
        is_open = min(errors.values()) > self.tolerance and size < self.budget
        may_win = alone < BEYOND_NETWORKS * errors["teacher"] and self._is_time_for_trials(size)
        if had_trials := is_open and may_win and has_time(snapshots, Limits.of_options(self._run.trainer_options)):
            # This is the kernel's error, if no network beats that.
            errors["network"] = as_relative(unaided_error(snapshots, with_networks=True), kernel)
        by = min(errors, key=errors.__getitem__)
        found = Round(size, errors[by], by, had_trials, luck(kernel))
        log.info("Round of %d solves: the %s should reach an error of %s.", size, by, percent(found.forecast))
        return found

    def _is_time_for_trials(self, size: int) -> bool:
        tried = [each for each in self._rounds if each.had_trials]
        return not tried or any(each.by == "network" for each in tried) or size >= OUTDATED * tried[-1].solves

    def _may_meet(self) -> bool:
        present = self._rounds[-1]
        if present.error is not None:
            return self.is_met
        for fitted in reversed(self._rounds):
            if fitted.error is not None and fitted.by == present.by and present.solves < OUTDATED * fitted.solves:
                return present.forecast * fitted.error <= WITHIN_KNOWN_REACH * self.tolerance * fitted.forecast
        return present.forecast <= WITHIN_REACH[present.by] * self.tolerance

    @contextmanager
    def as_plain_fit(self) -> Iterator[None]:
        """Give the run the options of a fit on the present set, so that its checkpoint finds that set again."""
        run, options = self._run, self._run.options
        _ = run.loggers  # W&B gets the options as they were given.
        present = {"n_snapshots": self._data.n_snapshots, "calibration_fraction": self._data.calibration_fraction}
        run.options = {"problem": {}, **options, "data": {**options.get("data", {}), **present}}
        try:
            yield
        finally:
            run.options = options

    def judge(self, model: SurrogateModule) -> None:
        """Record the held-out error of the present round's fit."""
        snapshots, present = self._data.load(), self._rounds[-1]
        rom, key = {"rom": model.validated().approximations()["rom"]}, headline(snapshots.solved.outputs)
        on_solves, with_labels = (
            measure(each, "val", rom)["rom"][key] or 0.0 for each in (snapshots.solved, snapshots)
        )
        answered_by = model.choices.get("answered_by")
        if snapshots is snapshots.solved and answered_by is not None and answered_by.value == "kernel":
            present.error = on_solves * present.luck
        else:  # What is hard for the kernel need not be so for this model.
            present.error = max(on_solves * max(1.0, present.luck), with_labels)
        self._store()
        log.info("Round of %d solves: the fit's held-out error is %s.", present.solves, percent(present.error))
        if not self.is_met and answered_by is None and (autoencoder := model.approximations().get("autoencoder")):
            kept = measure(snapshots.solved, "train", {"kept": autoencoder})["kept"][key] or 0.0
            if kept > self.tolerance:
                log.warning(
                    "No number of solves will meet the tolerance at this n. Stop, and raise --model.latent_dim."
                )

    @property
    def is_met(self) -> bool:
        """Whether the present round's fit meets the tolerance."""
        error = self._rounds[-1].error
        return (math.inf if error is None else error) <= self.tolerance

    def curve(self) -> ErrorBySolves:
        """The forecast of each round."""
        solves, errors = ([getattr(each, key) for each in self._rounds] for key in ("solves", "forecast"))
        return ErrorBySolves("each round's forecast", solves, errors)

    def figures(self) -> dict[str, Any]:
        """For `metrics.json`."""
        return {
            "tolerance": self.tolerance,
            "measure": headline(self._data.load().solved.outputs),
            "met": self.is_met,
            "stopped_by": "tolerance" if self.is_met else "n_snapshots",
            "held_out_error": self._rounds[-1].error,
            "rounds": [asdict(each) for each in self._rounds],
        }

    def sentence(self, test_errors: dict[str, float | None]) -> str:
        """Why the rounds ended, and whether the test agrees."""
        last, key, aim = self._rounds[-1], headline(self._data.load().solved.outputs), percent(self.tolerance)
        held_out = f"the held-out {key} error is {percent(last.error)}"
        if not self.is_met:
            return f"The tolerance of {aim} was not met: all {self.budget} solves are spent, and {held_out}."
        said = f"The tolerance of {aim} was met with {last.solves} of at most {self.budget} solves: {held_out}."
        if (tested := test_errors[key] or 0.0) > self.tolerance:
            said += f" The test, which had no say, gives {percent(tested)}. To go on, ask for a lower --tolerance."
        return said
