"""Logs a model's errors beside the eigenvalue tails that bound them."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger, WandbLogger

from lightning_dlrom.assessment.advice import Advice, Tails
from lightning_dlrom.assessment.summary import Summary, tail_rows
from lightning_dlrom.callbacks.tracking import log_results
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.snapshots import Split


def _of_tails(tails: Tails, n: int) -> tuple[dict[str, float | None], list[str], list[list[Any]]]:
    """The slopes and the values at n, and the header and rows of a table over n."""
    rows, names = tail_rows(tails), ["input", "output", *["jacobian"] * (tails.jacobian is not None)]
    at_n = rows[n - 1][1:] if n <= len(rows) else [0.0, 0.0]
    scalars = {
        "latent_dim": n,
        **{f"tails/{name}": x for name, x in zip(names, at_n, strict=False)},
        **{f"tails/{name}_slope": getattr(tails, f"{name}_slope") for name in names},
    }
    return scalars, ["n", *(f"{name} tail" for name in names)], rows


def log_advice(loggers: Sequence[Logger], advice: Advice) -> None:
    """The advised n, the tails there and their slopes, and for W&B a chart and a table."""
    scalars, header, rows = _of_tails(advice.tails, advice.latent_dim)
    log_results(loggers, 0, scalars, {"tails": (header, rows)})


def log_summary(loggers: Sequence[Logger], step: int, summary: Summary) -> None:
    """The tails, their slopes and their values at n, the errors, and for W&B a chart, a table and pictures."""
    n = summary.latent_dim
    scalars, header, rows = _of_tails(summary.tails, n)
    errors = {**summary.errors, **{f"derived/{name}": e for name, e in summary.derived_errors.items()}}
    scalars |= {f"{summary.split}/{name}/{key}": x for name, e in errors.items() for key, x in e.items()}
    pictures = {}
    if any(isinstance(logger, WandbLogger) for logger in loggers):
        pictures = {"tails/picture": summary.tails_picture, "samples": summary.samples_picture}
        pictures |= {f"samples of {name}": picture for name, picture in summary.derived_pictures.items()}
    header += [f"{name} error" for name in summary.errors]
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
