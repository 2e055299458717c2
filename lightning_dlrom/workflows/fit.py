"""From snapshots to a tested surrogate."""

import copy
import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning_dlrom.assessment.advice import advise, check_tolerance
from lightning_dlrom.assessment.errors import Approximation, Figures, measure, on_arrays
from lightning_dlrom.assessment.summary import Summary
from lightning_dlrom.assessment.trust import bound_figures
from lightning_dlrom.callbacks.curve import TrainingCurve
from lightning_dlrom.callbacks.tails import log_summary
from lightning_dlrom.callbacks.tracking import log_results
from lightning_dlrom.choices import Choices
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.checkpoints import CHECKPOINT
from lightning_dlrom.models.dlrom import DLROM, USUAL_TOLERANCE
from lightning_dlrom.report import Section, write_report
from lightning_dlrom.report.findings import Course, Findings
from lightning_dlrom.report.fit import fit_sections, trust_sentences
from lightning_dlrom.report.sections import (
    advice_sections,
    error_section,
    error_table,
    inverse_section,
)
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.storage import write_json
from lightning_dlrom.surrogate import InvertibleSurrogate, Surrogate
from lightning_dlrom.surrogate.files import load_tensors
from lightning_dlrom.training.limits import NO_TRIALS, Limits
from lightning_dlrom.workflows.course import course_of
from lightning_dlrom.workflows.growth import keep_results, keep_training, renew_config, size_of
from lightning_dlrom.workflows.rounds import Rounds
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

CHECKPOINT_FILE = "checkpoints/last.ckpt"
_DELETE_IT = "Delete it to train from the start."


def fit(
    model: SurrogateModule,
    data: SnapshotDataModule,
    run: Run,
    ckpt_path: Path | None = None,
    tolerance: float | None = None,
) -> Surrogate | None:
    """Generate or read the snapshots, train, test and report. Ranks but the first return None.

    Args:
        model: What to train.
        data: The snapshots.
        run: Where and how.
        ckpt_path: A checkpoint to go on from.
        tolerance: Solve only until the held-out relative error is this low, as a fraction, or n_snapshots are spent.
    """
    if tolerance is not None:
        _check_rounds(data, run, ckpt_path, tolerance)
    with run.open("fit"):
        curve = TrainingCurve()
        if run.is_main:
            keep_results(run.folder)
        if tolerance is not None and isinstance(data, ProblemDataModule):
            rounds = Rounds(data, run, tolerance, size_of(_last_checkpoint(run).get("options", {})))
            seconds, steps = _train_in_rounds(model, data, run, rounds, curve)
        else:
            rounds, (seconds, steps) = None, train(model, data, run, run.folder / CHECKPOINT_FILE, ckpt_path, curve)
        if not run.is_main:
            return None
        sections = _advise(model, data, run)
        surrogate = model.surrogate()
        more = {}
        if isinstance(surrogate, InvertibleSurrogate):
            more = _inverse_results(surrogate, data.load(), run, steps)
            sections.append(inverse_section(surrogate.certificate, more["inverse_errors"]))
        approximations, validation = model.approximations(), validation_errors(model, data.load())
        course, choices = course_of(model, data, curve.points, rounds), model.choices
        conclude(
            surrogate, approximations, data, run, seconds, steps, sections, choices, validation, course, rounds, **more
        )
        renew_config(run)
        return surrogate


def _check_rounds(data: SnapshotDataModule, run: Run, ckpt_path: Path | None, tolerance: float) -> None:
    check_tolerance(tolerance)
    if not isinstance(data, ProblemDataModule) or data.snapshots is not None:
        raise InputError(
            "--tolerance asks for more solves as it needs them, and stored snapshots give none. Leave it out."
        )
    if ckpt_path is not None:
        raise InputError("--tolerance cannot go on from --ckpt_path. Give the --run_dir of that fit instead.")
    if not _has_one_process(run):
        raise InputError("--tolerance trains on one device. Leave it out, or give --trainer.devices 1.")


def _has_one_process(run: Run) -> bool:
    devices, nodes = run.trainer_options["devices"], run.trainer_options.get("num_nodes", 1)
    return nodes == 1 and (len(devices) == 1 if isinstance(devices, list) else devices in (1, "1"))


def _last_checkpoint(run: Run) -> dict[str, Any]:
    path = run.folder / CHECKPOINT_FILE
    return load_tensors(path, CHECKPOINT, _DELETE_IT) if path.exists() else {}


def _train_in_rounds(
    model: SurrogateModule, data: ProblemDataModule, run: Run, rounds: Rounds, curve: TrainingCurve
) -> tuple[float, int]:
    """Train a copy of the model in each round that is worth it. The model ends as the last of them."""
    seconds = 0.0
    with data.solver():
        for _ in rounds.worth_a_fit():
            twin, curve.points = copy.deepcopy(model), []
            with rounds.as_plain_fit():
                seconds += train(
                    twin, data, run, run.folder / CHECKPOINT_FILE, None, curve, callbacks=run.fresh_callbacks()
                )[0]
            rounds.judge(twin)
            if rounds.is_met:
                break
    model.load_state_dict(twin.state_dict(), strict=False)
    model.attach(data)
    data.seconds = rounds.solving_seconds
    return seconds, model.steps_taken


def _advise(model: SurrogateModule, data: SnapshotDataModule, run: Run) -> list[Section]:
    """Write `advice.json` if n was "auto". The report shows the advice only if n follows it."""
    if not isinstance(model, DLROM) or "latent_dim" not in model.choices:
        return []
    advice = model.advice or advise(
        data.load().solved, model.latent_tolerance or USUAL_TOLERANCE, "centered", tangents=data.tangents()
    )
    write_json(run.folder / "advice.json", asdict(advice))
    return advice_sections(advice)[:1] if model.advice else []


def validation_errors(model: SurrogateModule, snapshots: Snapshots) -> Figures:
    """A model's errors on the true solves of the validation split, from before it learnt from those."""
    return measure(snapshots.solved, "val", {"rom": model.validated().approximations()["rom"]})["rom"]


def _inverse_results(operator: InvertibleSurrogate, snapshots: Snapshots, run: Run, steps: int) -> dict[str, Any]:
    """The inverse's test errors, in the same norm as the forward ones, and the certificate."""
    reversed_set = Snapshots(snapshots.outputs, replace(snapshots.inputs, space=snapshots.outputs.space))
    errors = measure(reversed_set, "test", {"inverse": lambda u, x: on_arrays(operator.network.inverse)(u)})["inverse"]
    certificate = operator.certificate
    scalars = {"certificate/lower": certificate.lower, "certificate/upper": certificate.upper}
    log_results(run.loggers, steps, {**scalars, **{f"test/inverse/{key}": value for key, value in errors.items()}})
    return {
        "inverse_errors": errors,
        "certificate": {**certificate._asdict(), "layers": [b._asdict() for b in certificate.layers]},
    }


def train(
    model: SurrogateModule,
    data: SnapshotDataModule,
    run: Run,
    checkpoint: Path | None,
    start: Path | None = None,
    curve: TrainingCurve | None = None,
    **trainer_options: Any,
) -> tuple[float, int]:
    """Prepare, train and finish a model.

    Args:
        model: What to train.
        data: The snapshots.
        run: Gives the Trainer.
        checkpoint: Where to keep one. If it exists, the training resumes from it, or keeps what it can of one that
            was made on another number of snapshots.
        start: Another checkpoint to go on from.
        curve: Notes how the training goes.
        **trainer_options: In place of the run's.

    Returns:
        The seconds taken, without those for the snapshots and their labels, and the steps.
    """
    earlier = load_tensors(checkpoint, CHECKPOINT, _DELETE_IT) if checkpoint is not None and checkpoint.exists() else {}
    has_grown = size_of(earlier.get("options", {})) not in (None, size_of(run.options))
    if earlier and not has_grown:
        log.info("Resuming from %s", checkpoint)
        start = checkpoint
    if start is not None:
        restore(model, start, _DELETE_IT)
    with data.working():
        model.attach(data)
        began, taught_before = time.perf_counter(), data.teaching_seconds
        limits = Limits.of_options({**run.trainer_options, **trainer_options}) if run.is_main else NO_TRIALS
        model.build(data, run.trainer_options.get("precision"), limits)
        if has_grown and isinstance(model, DLROM) and isinstance(data, ProblemDataModule) and _has_one_process(run):
            keep_training(model, data, earlier)
    seconds = time.perf_counter() - began - (data.teaching_seconds - taught_before)
    trainer = run.trainer(model, checkpoint, [curve] if curve else [], **trainer_options)
    began = time.perf_counter()
    trainer.fit(model, datamodule=data, ckpt_path=start, weights_only=True)
    return seconds + time.perf_counter() - began, model.steps_taken


def restore(model: SurrogateModule, path: Path, remedy: str) -> None:
    """Give a model the networks and the best weights of a checkpoint."""
    checkpoint = load_tensors(path, CHECKPOINT, remedy)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"], strict=False)  # A subclass may add parameters in `setup`.


def counts(snapshots: Snapshots) -> dict[str, Any]:
    """What `metrics.json` says of a set."""
    failed = snapshots.origin.get("n_failed", 0)
    sizes = {f"n_{split}": snapshots.solved.count(split) for split in ("train", "val", "calibration", "test")}
    return {
        **sizes,
        "n_labels": len(snapshots.inputs.rows) - len(snapshots.solved.inputs.rows),
        "n_failed": failed,
        "failed_share": failed / (failed + sum(sizes.values())),
        "n_symmetries": len(snapshots.inputs.symmetries),
        "backend": snapshots.origin.get("backend"),
    }


def _approximation(surrogate: Surrogate) -> Approximation:
    return lambda mu, u: on_arrays(surrogate.network)(mu)


def conclude(
    surrogate: Surrogate,
    approximations: dict[str, Approximation],
    data: SnapshotDataModule,
    run: Run,
    seconds: float,
    steps: int,
    sections: list[Section],
    choices: Choices,
    validation: Figures,
    course: Course | None = None,
    rounds: Rounds | None = None,
    **more: Any,
) -> None:
    """Test a surrogate, and write it with its metrics, logs and report."""
    snapshots, rom = data.load(), {"rom": _approximation(surrogate)}
    derived = {name: _approximation(one) for name, one in surrogate.derived.items()}
    summary = Summary(snapshots, "test", surrogate.latent_dim, {**approximations, **rom}, derived, data.tangents())
    if summary.errors["rom"]["mean"] is None:
        raise TrainingError("The surrogate's predictions on the test set are not finite, so it was not saved.")
    surrogate.save(run.folder / "surrogate.pt")

    log_results(run.loggers, steps, {f"val/rom/{key}": value for key, value in validation.items()})
    log_summary(run.loggers, steps, summary)
    choices, method = {**snapshots.choices, **choices}, surrogate.info["method"]
    found = Findings(surrogate, summary, choices, course or Course(), data.n_labels)
    verdicts = [] if rounds is None else [rounds.sentence(summary.errors["rom"])]
    write_report(run.folder / "report.html", f"{run.name}: {method}", fit_sections(found, verdicts, sections))
    metrics = {
        "method": method,
        "latent_dim": surrogate.latent_dim,
        **counts(snapshots),
        "seconds": {"generate": data.seconds, **data.teaching.get("seconds", {}), "train": seconds},
        "n_tangents": data.teaching.get("n_tangents", 0),
        "n_coarse_solves": data.teaching.get("n_coarse_solves", 0),
        "n_solves": getattr(data, "n_solves", 0),
        "steps": steps,
        "errors": summary.errors,
        "field_errors": summary.field_errors,
        "derived_errors": summary.derived_errors,
        "between_times": surrogate.info.get("between_times"),
        "small_values": summary.small_values and asdict(summary.small_values),
        "validation": validation,
        "bounds": bound_figures(surrogate),
        "derived_bounds": {name: bound_figures(one) for name, one in surrogate.derived.items()},
        "tolerance": rounds and rounds.figures(),
        "error_by_solves": found.curve.figures(found.solves),
        "limit": asdict(found.limit),
        "bottleneck": summary.bottleneck,
        "slopes": {name: getattr(summary.tails, f"{name}_slope") for name in ("input", "output", "jacobian")},
        "choices": {name: asdict(choice) for name, choice in choices.items()},
        **more,
    }
    write_json(run.folder / "metrics.json", metrics)
    print(
        "",
        *error_section(summary).parts,
        *([error_table({"inverse": more["inverse_errors"]})] if "inverse_errors" in more else []),
        *trust_sentences(found),
        *verdicts,
        f"{found.limit.evidence} {found.limit.remedy}",
        "",
        sep="\n",
    )
    run.announce("surrogate.pt", "metrics.json", "report.html")
