"""Weights & Biases runs that stay on this machine unless the user asks, and never prompt."""

import io
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytorch_lightning.loggers import Logger, WandbLogger

log = logging.getLogger(__name__)

Mode = Literal["auto", "offline", "online", "disabled"]

CONNECT_SECONDS = 10
FINISH_SECONDS = 60


class Identity(NamedTuple):
    """Which W&B run to log to, and whether an earlier process began it."""

    id: str | None = None
    is_resumed: bool = False


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested options under dotted keys, as sweeps name them.

    >>> flattened({"model": {"loss": {"rom": 1}}, "seed": None})
    {'model.loss.rom': 1, 'seed': None}
    """
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat.update(flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


@contextmanager
def tracked(folder: Path, mode: Mode, config: Mapping[str, Any], identity: Identity) -> Iterator[WandbLogger | None]:
    """A logger whose run lies in `folder`. If W&B cannot be reached, the run goes on offline."""
    asked = (
        mode
        if mode != "auto"
        else os.environ.get("WANDB_MODE") or ("online" if "WANDB_SWEEP_ID" in os.environ else "offline")
    )
    if asked == "disabled":
        yield None
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    def start(mode: Literal["online", "offline"], name: str | None) -> Any:
        settings = wandb.Settings(
            console="off",
            init_timeout=CONNECT_SECONDS if mode == "online" else 90,
            finish_timeout=FINISH_SECONDS,
            # Offline, these would only cost time; the GPU monitor is also a process with a socket.
            x_disable_stats=mode == "offline",
            x_disable_meta=mode == "offline",
            x_save_requirements=False,
            disable_git=True,
        )
        project = None if {"WANDB_PROJECT", "WANDB_SWEEP_ID"} & set(os.environ) else "lightning_dlrom"
        return wandb.init(
            dir=folder.resolve(),  # W&B's service may have been started in another directory.
            mode=mode,
            project=project,
            id=name,
            resume="allow" if identity.is_resumed else None,
            name=folder.name,
            config=flattened(config),
            settings=settings,
            reinit="create_new",
        )

    run, name = None, os.environ.get("WANDB_RUN_ID") or identity.id  # A sweep agent names its runs.
    if asked not in ("offline", "dryrun"):
        try:
            if not wandb.login(prompt=False, verify=False):
                raise wandb.errors.UsageError("there is no API key; run `wandb login`")
            run = start("online", name)
        except wandb.errors.Error as error:
            # W&B's service holds on to the id of a run that timed out.
            if name and isinstance(error, wandb.errors.CommError):
                name = f"{name}-offline"
            reason = str(error).partition("\n")[0]
            log.warning(
                "W&B is offline (%s). Upload later with: wandb sync %s", reason, folder / "wandb" / "offline-run-*"
            )
    run = run or start("offline", name)
    run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
    failed = True
    try:
        yield WandbLogger(experiment=run, save_dir=folder)
        failed = False
    finally:
        run.finish(exit_code=int(failed))


def log_results(
    loggers: Sequence[Logger],
    step: int,
    scalars: Mapping[str, float | None],
    tables: Mapping[str, tuple[list[str], list[list[Any]]]] | None = None,
    pictures: Mapping[str, bytes] | None = None,
) -> None:
    """Scalars go to every logger. W&B also gets the pictures, and each table with a chart over its first column."""
    for logger in loggers:
        logger.log_metrics({key: value for key, value in scalars.items() if value is not None}, step)
        logger.save()
        if isinstance(logger, WandbLogger):
            import wandb
            from PIL import Image

            media: dict[str, Any] = {
                key: wandb.Image(Image.open(io.BytesIO(png))) for key, png in (pictures or {}).items()
            }
            for key, (header, rows) in (tables or {}).items():
                xs, *ys = map(list, zip(*rows, strict=True)) if rows else [[]]
                media[f"{key}/table"] = wandb.Table(columns=list(header), data=rows)
                if ys:
                    media[f"{key}/chart"] = wandb.plot.line_series(xs, ys, keys=header[1:], title=key, xname=header[0])
            logger.experiment.log({**media, "trainer/global_step": step})
