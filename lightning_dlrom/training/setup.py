"""Runs the first stage of a fit when a Trainer starts, if the user has not run it before."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden

from lightning_dlrom.choices import Choice, announce
from lightning_dlrom.data.batches import TrainingBatches
from lightning_dlrom.data.loaders import BatchesDataModule, LoaderDataModule
from lightning_dlrom.data.module import SnapshotDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.storage.frozen import freeze, thaw
from lightning_dlrom.training.devices import check_precision, leave_unusable_gpu
from lightning_dlrom.training.limits import LIGHTNINGS_EPOCHS, NO_TRIALS, Limits, timer_of


class Preparation(Callback):
    """Hands the Trainer's snapshots to the model, and the model's batch size to the DataModule."""

    _built_to_validate = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        check_precision(trainer.precision)
        leave_unusable_gpu(trainer)
        data = trainer.datamodule  # type: ignore[attr-defined]
        if stage != "fit":
            if isinstance(data, SnapshotDataModule):
                pl_module.attach(data)
        elif _sources(trainer)[0].instance is pl_module:
            # The model's own loaders may need its `setup`, which Lightning calls after this one.
            _after_setup(pl_module, lambda: self._prepare(trainer, pl_module))
        else:
            self._prepare(trainer, pl_module)

    def _prepare(self, trainer: Trainer, pl_module: Any) -> None:
        sources, data = _sources(trainer), trainer.datamodule  # type: ignore[attr-defined]
        own_loaders = not isinstance(sources[0].instance, SnapshotDataModule)
        data = _read(trainer, *(_loader(each.instance, each.name) for each in sources)) if own_loaders else data
        is_resuming = _is_resuming()
        is_first = trainer.is_global_zero and not is_resuming
        pl_module.build(data, trainer.precision, Limits.of(trainer) if is_first else NO_TRIALS)
        self._data = data
        if not is_resuming:
            _follow_plan(trainer, pl_module)
        if trainer.world_size > 1:
            _follow_first_rank(trainer, pl_module)
            # The bases are large and fixed: share them once, where DDP would send them at every step.
            pl_module.codec = thaw(trainer.strategy.broadcast(freeze(pl_module.codec)), pl_module.own_classes())
        self._suit(trainer, pl_module)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # The checkpoint's networks and plan have replaced those of `setup`, and may be of another family.
        if trainer.state.fn == "fit":
            _follow_plan(trainer, pl_module)
            self._suit(trainer, pl_module)

    def _suit(self, trainer: Trainer, pl_module: Any) -> None:
        """Suit DDP and the loaders to the networks, before `configure_optimizers` asks for the length of an epoch."""
        data, sources = self._data, _sources(trainer)
        if trainer.world_size > 1:
            pl_module._ddp_params_and_buffers_to_ignore = [name for name, _ in pl_module.codec.named_buffers("codec")]
        data.default_batch_size = pl_module.plan.batch_size
        if sources[0].instance is not data:
            sources[0].instance, sources[1].instance = data.train_dataloader(), data.val_dataloader()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        # `validate` before `fit`. Only now is it known that no checkpoint brings the networks.
        if pl_module.identity is None and isinstance(data := trainer.datamodule, SnapshotDataModule):  # type: ignore[attr-defined]
            with torch.inference_mode(False), torch.enable_grad():
                pl_module.build(data, trainer.precision, NO_TRIALS)
                pl_module.to(trainer.strategy.root_device).eval()
            self._built_to_validate = True

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._built_to_validate:  # Lightning restores only the modes of modules that it saw before.
            pl_module.train()
            self._built_to_validate = False

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._data.batch_size is None:
            plan = pl_module.plan
            pl_module.choices["batch_size"] = Choice(plan.batch_size, plan.reason, "--data.batch_size")
        if pl_module.threads is None:
            small = pl_module.plan.single_thread
            why = (
                "the networks are too small to gain from more"
                if small
                else "the networks are large enough to gain from them"
            )
            pl_module.choices["threads"] = Choice(1 if small else "all", why, "--model.threads")
        if trainer.is_global_zero:
            announce(pl_module.choices)


def _is_resuming() -> bool:
    """Whether the fit was given a checkpoint. Lightning sets `Trainer.ckpt_path` only after `setup`."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code is Trainer._run.__code__ and frame.f_locals["ckpt_path"] for frame in frames)


def _follow_plan(trainer: Trainer, model: Any) -> None:
    """Count the trials in `max_time`, and end early where further steps would not help or were not asked for."""
    if (timer := timer_of(trainer)) is not None and model.trial_seconds:
        timer.load_state_dict({"time_elapsed": {"train": model.trial_seconds}})
    model.trial_seconds, limits = 0.0, Limits.of(trainer)
    # Lightning's own 1000 epochs would take half an hour in the small batches that trials may choose.
    is_unlimited = trainer.max_epochs == LIGHTNINGS_EPOCHS and limits == Limits()
    is_searched = "trials" in model.choices or model.plan.narrows
    if (is_unlimited and is_searched) or not (limits.counts_steps or model.plan.trains):
        trainer.fit_loop.epoch_loop.max_steps = model.steps or model.plan.steps
        if not model.steps:
            model.choices["steps"] = Choice(model.plan.steps, model.plan.reason, "--model.steps")


def _follow_first_rank(trainer: Trainer, model: Any) -> None:
    """Only the first rank runs trials. The others take its networks, its plan and its length."""
    share = trainer.strategy.broadcast
    trainer.fit_loop.epoch_loop.max_steps = share(trainer.max_steps)
    trainer.val_check_interval = share(trainer.val_check_interval)
    model.plan, model.choices = share((model.plan, model.choices))
    if "trials" in model.choices and not model.steps_taken:
        model.networks = thaw(share(freeze(model.networks)), model.own_classes())


def put_first(trainer: Any, callbacks: list[Callback]) -> None:
    """Make these a Trainer's first callbacks, in place of any of their classes. Without a Trainer, do nothing."""
    if trainer is not None:
        kinds = {type(callback) for callback in callbacks}
        trainer.callbacks = [*callbacks, *(other for other in trainer.callbacks if type(other) not in kinds)]


def _sources(trainer: Trainer) -> list[Any]:
    """Where a fit's training and validation loaders come from. Lightning has no public way to see or change that."""
    return [trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source]


def _after_setup(model: Any, then: Callable[[], None]) -> None:
    """Have the next call of a model's `setup` end with a function."""

    def setup(stage: str) -> None:
        del model.setup
        model.setup(stage)
        then()

    model.setup = setup


def _read(trainer: Trainer, train: Any, val: Any) -> SnapshotDataModule:
    """The user's loaders of pairs (μ, u) as a set.

    Bases need all snapshots before the first step, and bounds need some that training never sees.
    """
    if train is None:
        raise InputError("There is nothing to train on. Call trainer.fit(model, data) with a DataModule or a loader.")
    data = BatchesDataModule(train) if isinstance(train, TrainingBatches) else LoaderDataModule(train, val)
    data.trainer = trainer
    return data


def _loader(owner: Any, hook: str) -> Any:
    """A loader that was given as such, or by a hook of a DataModule or of the model; None if there is none."""
    if not hasattr(owner, hook):
        return owner
    parent = LightningDataModule if isinstance(owner, LightningDataModule) else None
    return getattr(owner, hook)() if is_overridden(hook, owner, parent) else None
