"""Nested autoencoders over n, against both tails (Franco et al., Figures 2 and 3)."""

import logging
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lightning_dlrom import figures
from lightning_dlrom.assessment.advice import Tails
from lightning_dlrom.assessment.errors import measure, projection
from lightning_dlrom.assessment.summary import labelled, tail_curves, tail_rows
from lightning_dlrom.callbacks.tracking import log_results
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.figures import Curve
from lightning_dlrom.models.compressed import FIELD_MODES, MODES_PER_LATENT, Compressed
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.dlrom import DLROM
from lightning_dlrom.report import Section, Table, write_report
from lightning_dlrom.spectra import slope
from lightning_dlrom.storage import write_json
from lightning_dlrom.workflows.fit import train
from lightning_dlrom.workflows.run import Run

log = logging.getLogger(__name__)

# Enough for the autoencoders of the shipped recipes to level off at n ≤ 6.
STEPS, WIDTH = 1500, 96
# Modes that all the autoencoders end in, where the input is a few parameters.
PARAMETRIC_MODES = 256


def study(
    model: DLROM,
    data: SnapshotDataModule,
    run: Run,
    latent_dims: list[int] | None = None,
    widths: list[int] | None = None,
) -> dict[str, Any] | None:
    """Train autoencoders that differ only in n, and draw their validation errors against both tails.

    The test split is not read, since n is chosen from these errors.

    Args:
        model: Gives the architecture, loss and optimiser.
        data: The snapshots.
        run: Where and how. The Trainer's limits apply to each autoencoder.
        latent_dims: The n to train; 1 to 6 by default.
        widths: Repeat for each of these hidden widths.
    """
    if not isinstance(model, DLROM) or (widths and not isinstance(model.architecture, Compressed)):
        raise InputError("`study` needs a DL-ROM, and --widths needs its default architecture.")
    with run.open("study"):
        snapshots = data.load()
        most = min(snapshots.count("train"), snapshots.outputs.space.size)
        dims = sorted(set(latent_dims or range(1, min(6, most) + 1)))
        if not 1 <= dims[0] <= dims[-1] <= most:
            raise InputError(f"These snapshots support latent dimensions from 1 to {most}, not {dims}.")
        pod = [measure(snapshots, "val", {"pod": projection(snapshots.outputs, n)})["pod"] for n in dims]
        series = []
        for width in widths or [0]:
            errors = [_autoencoder_errors(model, data, run, n, width, dims[-1]) for n in dims]
            series.append({"width": width or None, "errors": errors, "slope": _slope(errors, dims)})
        if not run.is_main:
            return None
        tails = Tails.of(snapshots, max(64, dims[-1]))
        result = {
            "split": "val",
            "latent_dims": dims,
            "pod": {"errors": pod, "slope": _slope(pod, dims)},
            "autoencoders": series,
            "tails": asdict(tails),
        }
        write_json(run.folder / "study.json", result)
        _show(result, tails, run)
        return result


def _autoencoder_errors(model: DLROM, data: SnapshotDataModule, run: Run, n: int, width: int, largest: int) -> Any:
    log.info("Autoencoder with n = %d%s", n, f", width {width}" if width else "")
    architecture = model.architecture
    if isinstance(architecture, Compressed):
        # One width and one basis for all n, so that the networks are nested.
        modes = PARAMETRIC_MODES if data.load().n_parameters else FIELD_MODES
        rank = architecture.output_rank or max(modes, int(MODES_PER_LATENT * largest))
        architecture = replace(
            architecture, width=width or architecture.width or WIDTH, output_rank=rank, input_rank=1, family=Dense()
        )
    loss = replace(model.loss, rom=0.0, autoencoder=1.0, latent=0.0, two_stage=0.0)
    nested = DLROM(
        n,
        architecture,
        loss,
        lr=model.requested_lr,
        optimizer=model.make_optimizer,
        schedule=model.schedule,
        steps=model.steps or STEPS,
        weight_decay=model.weight_decay,
        threads=model.threads,
    )
    train(nested, data, run, run.folder / "checkpoints" / f"n{n}-width{width}.ckpt", callbacks=run.fresh_callbacks())
    return measure(data.load(), "val", {"autoencoder": nested.approximations()["autoencoder"]})["autoencoder"]


def _slope(errors: list[Any], dims: list[int]) -> float | None:
    return slope(np.array([e["mean"] for e in errors], float), np.array(dims, float))


def _show(result: dict[str, Any], tails: Tails, run: Run) -> None:
    dims = result["latent_dims"]
    named = {
        "POD": result["pod"],
        **{"autoencoder" + (f", width {s['width']}" if s["width"] else ""): s for s in result["autoencoders"]},
    }
    means = {name: [e["mean"] for e in series["errors"]] for name, series in named.items()}
    curves = [Curve(labelled(name, named[name]["slope"]), dims, values, "o-") for name, values in means.items()]
    shown = [replace(curve, x=curve.x[: dims[-1]], y=curve.y[: dims[-1]]) for curve in tail_curves(tails)]
    pictures = {
        "study/linear_against_nonlinear": figures.curves(curves, "latent dimension n", "mean validation error"),
        "study/against_tails": figures.curves(
            [*shown, *curves[1:]], "latent dimension n", "mean validation error, and tail"
        ),
    }
    by_n = {row[0]: row[1:] for row in tail_rows(tails)}
    header = ["n", "input tail", "output tail", *means]
    rows = [[n, *by_n.get(n, [0.0, 0.0]), *errors] for n, *errors in zip(dims, *means.values(), strict=True)]
    slopes = {
        "input tail": tails.input_slope,
        "output tail": tails.output_slope,
        **{name: s["slope"] for name, s in named.items()},
    }
    log_results(
        run.loggers, 0, {f"study/slope/{name}": x for name, x in slopes.items()}, {"study": (header, rows)}, pictures
    )

    table = Table(header, [*rows, ["slope", *slopes.values()]])
    first, second = pictures.values()
    note = "The tails' slopes are over n = 1 to 6, and the errors' over the n that were trained."
    sections = [
        Section("Errors", [table, note]),
        Section("POD and autoencoders", [first]),
        Section("Autoencoders and tails", [second]),
    ]
    write_report(run.folder / "report.html", f"{run.name}: error against latent dimension", sections)
    print("", table, "", sep="\n")
    run.announce("study.json", "report.html")
