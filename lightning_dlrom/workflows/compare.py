"""DL-ROM against the linear methods, on one split."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from lightning_dlrom.assessment.errors import Approximation, Figures, measure, on_arrays, projection
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.compressed import PODNN
from lightning_dlrom.models.dlrom import DLROM
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.report import Section, Table
from lightning_dlrom.report.sections import percent
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.workflows.fit import conclude, train, validation_errors
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

# A narrow and a wide network, so that POD-NN is not judged by one size.
POD_NN_WIDTHS = (48, 160)


@dataclass(frozen=True)
class _Entry:
    surrogate: Surrogate
    approximations: dict[str, Approximation]
    validation: Figures
    seconds: float
    choices: Choices


def _error(entry: _Entry) -> float:
    # `normalized` ranks as `mean` does, but for several fields it is the worst one's.
    figures = entry.validation
    return next((x for x in (figures["normalized"], figures["mean"]) if x is not None), float("inf"))


def compare(model: DLROM, data: SnapshotDataModule, run: Run) -> Surrogate | None:
    """Rank DL-ROM, POD-NN and POD-GPR on validation, and keep the best.

    All three use the model's latent dimension; with "auto", each takes its own.

    Args:
        model: The DL-ROM. POD-NN takes its loss.
        data: The snapshots.
        run: Where and how. The Trainer's limits apply to each network.
    """
    if not isinstance(model, DLROM):
        raise InputError("`compare` ranks DL-ROMs against linear methods. Leave out --model_class.")
    with run.open("compare"):
        rom = _trained(model, data, run, "last")
        linear = []
        for width in POD_NN_WIDTHS:
            shared: dict[str, Any] = {"latent_tolerance": model.latent_tolerance, "steps": model.steps}
            rival = DLROM(model.requested_dim, PODNN(width, local=None), model.loss, **shared)
            linear.append(_trained(rival, data, run, f"pod-nn-{width}"))
        if not run.is_main:
            return None
        snapshots, start = data.load(), time.perf_counter()
        log.info("Fitting POD-GPR")
        surrogate, validation = PODGPR(None if model.requested_dim == "auto" else model.latent_dim).fit(snapshots)
        pod = projection(snapshots.outputs, surrogate.latent_dim)
        gpr = _Entry(surrogate, {"pod": pod, "autoencoder": pod}, validation, time.perf_counter() - start, {})
        ranked = sorted([rom, min(linear, key=_error), gpr], key=_error)

        ranking = [_row(entry, data) for entry in ranked]
        rows = [
            [
                row["method"],
                row["latent_dim"],
                *(percent(row[s]["normalized"]) for s in ("validation", "test")),
                round(row["seconds"], 1),
            ]
            for row in ranking
        ]
        table = Table(["method", "n", "validation", "test", "seconds"], rows)
        section = Section("Ranking", ["Normalized errors. The order and the choice are by validation alone.", table])
        print("", table, sep="\n")
        for entry in ranked:
            entry.surrogate.save(run.folder / "methods" / f"{entry.surrogate.info['method'].lower()}.pt")
        best, seconds = ranked[0], sum(entry.seconds for entry in (rom, *linear, gpr))
        choices = {"method": Choice(ranking[0]["method"], "best on validation", "methods/ has each"), **best.choices}
        conclude(
            best.surrogate,
            best.approximations,
            data,
            run,
            seconds,
            0,
            [section],
            choices,
            best.validation,
            ranking=ranking,
        )
        return best.surrogate


def _trained(model: DLROM, data: SnapshotDataModule, run: Run, name: str) -> _Entry:
    log.info("Training %s", model.architecture.method)
    seconds, _ = train(model, data, run, run.folder / "checkpoints" / f"{name}.ckpt", callbacks=run.fresh_callbacks())
    validation = validation_errors(model, data.load())
    return _Entry(model.surrogate(), model.approximations(), validation, seconds, model.choices)


def _row(entry: _Entry, data: SnapshotDataModule) -> dict[str, Any]:
    apply = on_arrays(entry.surrogate.network)
    return {
        "method": entry.surrogate.info["method"],
        "latent_dim": entry.surrogate.latent_dim,
        "validation": entry.validation,
        "test": measure(data.load(), "test", {"rom": lambda mu, u: apply(mu)})["rom"],
        "seconds": entry.seconds,
    }
