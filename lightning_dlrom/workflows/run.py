"""A run: its folder, its W&B run, and the Trainers that work in it."""

import copy
import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities import rank_zero_only

from lightning_dlrom.callbacks.checkpoints import AtomicCheckpointIO, LastCheckpoint
from lightning_dlrom.callbacks.progress import Progress
from lightning_dlrom.callbacks.tracking import Identity, Mode, tracked
from lightning_dlrom.choices import Choice
from lightning_dlrom.console import any_encoding
from lightning_dlrom.models.base import SurrogateModule
from lightning_dlrom.models.sharding import Sharded
from lightning_dlrom.storage import Protection, write_text
from lightning_dlrom.training.devices import check_precision, usable_devices
from lightning_dlrom.workflows.folder import claimed
from lightning_dlrom.workflows.slurm import at_time_limit, requeue

log = logging.getLogger(__name__)

TRAINER_DEFAULTS = {
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "check_val_every_n_epoch": None,
    "log_every_n_steps": 100,
}
# Steps between validations: at least so many, and so few in a planned training that they take little of its time.
VALIDATE_EVERY, FEWEST_VALIDATIONS, MOST_VALIDATIONS = 100, 3, 30
# The subcommands that go on where they stopped: from the cache of solves alone, or also from checkpoints.
SOLVING, TRAINING = ("generate", "advise"), ("fit", "compare", "study")


class Run:
    """Where a workflow writes, and how it trains.

    Args:
        folder: By default a new one under `runs/`.
        trainer: Arguments of Lightning's Trainer.
        wandb: "auto" is offline, unless `WANDB_MODE` or a sweep agent says otherwise.
        options: All options as plain values, for `config.yaml`. An unfinished run with the same is resumed.
        name: What the report, and the default folder, are called.
        protection: What the run reads, and whether it may replace files that it did not write.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        trainer: dict[str, Any] | None = None,
        wandb: Mode = "auto",
        options: dict[str, Any] | None = None,
        name: str = "dlrom",
        protection: Protection | None = None,
    ) -> None:
        self.folder = Path(
            folder or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        ).expanduser()
        self.trainer_options = {**TRAINER_DEFAULTS, **(trainer or {})}
        self.wandb, self.options, self.name = wandb, options or {}, name
        self.protection = protection or Protection()
        self._exits, self._identity, self._folder_was_given = ExitStack(), Identity(), bool(folder)
        check_precision(self.trainer_options.get("precision"))

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files."""
        return rank_zero_only.rank == 0 and int(os.environ.get("NODE_RANK", 0)) == 0  # type: ignore[attr-defined]

    @contextmanager
    def open(self, command: str) -> Iterator[None]:
        """Claim the folder for the length of a workflow."""
        with any_encoding(), at_time_limit(lambda: self._requeue(command)), self._exits:
            if self.is_main:
                logs = self.wandb != "disabled"
                claim = claimed(self.folder, command, self.options, self.protection, logs)
                self._identity = self._exits.enter_context(claim)
                if self.options and not (self.folder / "config.yaml").exists():
                    write_text(self.folder / "config.yaml", yaml.safe_dump(self.options, sort_keys=False))
            yield

    def _requeue(self, command: str) -> None:
        """Requeue the SLURM job, unless it would start from nothing and so meet its time limit for ever."""
        if not self.is_main:
            return
        saves = self.trainer_options.get("enable_checkpointing") is not False
        if command in SOLVING or (command in TRAINING and saves and self._folder_was_given and self.options):
            requeue()
        else:
            need = "needs --run_dir and checkpoints to resume" if command in TRAINING else "cannot resume"
            log.warning("The time limit is near, but the job is not requeued: `%s` %s.", command, need)

    @cached_property
    def loggers(self) -> list[Logger]:
        """The loggers that the user gave, or else W&B, started on first use."""
        given = self.trainer_options.get("logger")
        if given not in (None, True):
            return _listed(given)
        tracking = tracked(self.folder, self.wandb, self.options, self._identity)
        return _listed(self.is_main and self._exits.enter_context(tracking))

    def trainer(
        self,
        model: SurrogateModule | None = None,
        checkpoint: Path | None = None,
        more_callbacks: Sequence[Callback] = (),
        **changes: Any,
    ) -> Trainer:
        """A Trainer. Given a built model, it trains for the model's planned steps unless a limit was set."""
        options = {**self.trainer_options, "logger": self.loggers or False, **changes}
        if model is not None and options.get("max_steps", -1) == -1 and options.get("max_epochs") is None:
            steps = model.steps or model.plan.steps
            options.update({"max_epochs": -1} if options.get("max_time") else {"max_steps": steps})
            if not (model.steps or options.get("max_time")):
                model.choices["steps"] = Choice(steps, model.plan.reason, "--model.steps")
        if options.get("check_val_every_n_epoch") is None:
            interval = options["val_check_interval"] = options.get("val_check_interval") or _validation_interval(model)
            options["check_val_every_n_epoch"] = 1 if isinstance(interval, float) else None
        options.update(usable_devices(options))
        if options.get("strategy") == "fsdp":
            options["strategy"] = Sharded()

        callbacks = [*_listed(options.get("callbacks")), *more_callbacks]
        if options.get("enable_progress_bar") is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(Progress())
        if checkpoint is not None and options.get("enable_checkpointing") is not False:
            callbacks.append(LastCheckpoint(checkpoint, self.options))
        elif not any(isinstance(callback, Checkpoint) for callback in callbacks):
            options["enable_checkpointing"] = False
        plugins = _listed(options.get("plugins")) or [AtomicCheckpointIO()]
        single = options["devices"] in (1, "1") and options.get("num_nodes", 1) == 1
        launched = TorchElasticEnvironment.detect() or ("SLURM_NTASKS" in os.environ and not single)
        if not launched and not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            # Left to look for a cluster, Lightning starts MPI, and takes MPI solver workers for trainers.
            plugins.append(LightningEnvironment())
        root = options.get("default_root_dir") or self.folder
        return Trainer(**{**options, "callbacks": callbacks, "plugins": plugins, "default_root_dir": root})

    def fresh_callbacks(self) -> list[Any]:
        """Copies of the user's callbacks, for one of several models. What one has seen must not stop the next."""
        return copy.deepcopy(_listed(self.trainer_options.get("callbacks")))

    def announce(self, *names: str) -> None:
        """Print the paths of results."""
        print("\n".join(str(self.folder / name) for name in names))


def _validation_interval(model: SurrogateModule | None) -> int:
    if model is None or model.steps or not ("trials" in model.choices or model.plan.narrows):
        return VALIDATE_EVERY
    affordable = model.plan.affordable_answers // model.encoded.snapshots.count("val")
    validations = min(MOST_VALIDATIONS, max(FEWEST_VALIDATIONS, affordable))
    return VALIDATE_EVERY * max(1, model.plan.steps // (VALIDATE_EVERY * validations))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []
