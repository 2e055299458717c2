"""Logs a model's errors beside the eigenvalue tails that bound them."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger, WandbLogger

from lightning_dlrom.assessment.summary import Summary, tail_rows
from lightning_dlrom.callbacks.tracking import log_results
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.snapshots import Split


def log_summary(loggers: Sequence[Logger], step: int, summary: Summary) -> None:
    """The tails, their slopes and their values at n, the errors, and for W&B a chart, a table and pictures."""
    rows, n = tail_rows(summary.tails), summary.latent_dim
    at_n = rows[n - 1] if n <= len(rows) else [n, 0.0, 0.0]
    errors = {**summary.errors, **{f"derived/{name}": e for name, e in summary.derived_errors.items()}}
    scalars = {
        "latent_dim": n,
        "tails/input": at_n[1],
        "tails/output": at_n[2],
        "tails/input_slope": summary.tails.input_slope,
        "tails/output_slope": summary.tails.output_slope,
        **{f"{summary.split}/{name}/{key}": x for name, e in errors.items() for key, x in e.items()},
    }
    pictures = {}
    if any(isinstance(logger, WandbLogger) for logger in loggers):
        pictures = {"tails/picture": summary.tails_picture, "samples": summary.samples_picture}
        pictures |= {f"samples of {name}": picture for name, picture in summary.derived_pictures.items()}
    header = ["n", "input tail", "output tail", *(f"{name} error" for name in summary.errors)]
    rows = [[*row, *(e["mean"] if row[0] == n else None for e in summary.errors.values())] for row in rows]
    log_results(loggers, step, scalars, {"tails": (header, rows)}, pictures)


class EigenvalueTails(PytorchLightningOnly, Callback):
    """After a fit, logs both tails over n with their slopes, beside the POD, autoencoder and DL-ROM errors.

    Every logger gets the numbers; a `WandbLogger` also gets a chart, a table and pictures.

    Args:
        split: Where the errors are measured.

    Attributes:
        summary: What was logged, also when there is no logger.
    """

    def __init__(self, split: Split = "val") -> None:
        self.split = split
        self.summary: Summary | None = None

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            model = pl_module.validated() if self.split == "val" else pl_module
            self.summary = Summary(model.snapshots, self.split, model.latent_dim, model.approximations())
            log_summary(trainer.loggers, trainer.global_step, self.summary)
