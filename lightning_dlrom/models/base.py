"""What every trainable model shares: building from data, the schedule, the best weights, checkpoints."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.callbacks import Timer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dlrom.assessment.errors import Approximation, on_arrays
from lightning_dlrom.errors import InputError
from lightning_dlrom.metrics import FieldErrors
from lightning_dlrom.models.divergence import LossWatch, diverged
from lightning_dlrom.models.plan import SCHEDULES, CPUSettings, Plan
from lightning_dlrom.models.sharding import Sharded, gathered, like
from lightning_dlrom.namespace import PytorchLightningOnly
from lightning_dlrom.nn.frozen import freeze, thaw
from lightning_dlrom.nn.soap import SOAP
from lightning_dlrom.snapshots import Snapshots, Split, same_sketches
from lightning_dlrom.spaces import Array
from lightning_dlrom.storage import Format, map_leaves
from lightning_dlrom.surrogate import Surrogate

CHECKPOINT = Format("checkpoint", 2)

Batch = dict[str, Tensor]
OptimizerCallable = Callable[[Iterable[Any]], Optimizer]


class SurrogateModule(PytorchLightningOnly, LightningModule, ABC):
    """A model that is built from a DataModule's snapshots, and ends as a `Surrogate`.

    Args:
        lr: The peak learning rate; by default the architecture's choice, or the given optimiser's.
        optimizer: Makes the optimiser from the parameters; by default SOAP, or AdamW in full space.
        schedule: How the learning rate falls to zero over the Trainer's steps, epochs or time.
        steps: How long `fit` trains if the Trainer is given no limit; by default the architecture's choice.

    Attributes:
        codec: Fixed maps between physical units and the networks.
        networks: All that is trained.
        finish: What `finishing` gave for the present weights; None while they train.
    """

    codec: Any
    networks: Any
    plan: Plan

    def __init__(
        self,
        lr: float | None = None,
        optimizer: OptimizerCallable | None = None,
        schedule: Literal["linear", "cosine", "constant"] = "linear",
        steps: int | None = None,
    ) -> None:
        super().__init__()
        if (lr is not None and not lr > 0) or (steps is not None and steps < 1):
            raise InputError(f"lr and steps must be positive, not {lr} and {steps}.")
        self.lr, self.make_optimizer, self.schedule, self.steps = lr, optimizer, schedule, steps
        self.batches_seen, self.progress = 0, 0.0
        self.snapshots: Snapshots | None = None
        self.finish: Any = None
        self._identity: dict[str, Any] | None = None
        self._best: dict[str, Any] = {}
        self._last: Batch | None = None
        self._watch = LossWatch()
        self._metrics: dict[str, FieldErrors] = {}

    @property
    def latent_dim(self) -> int:
        """n, once the model is built."""
        return int(self.networks.latent_dim)

    @abstractmethod
    def _build(self, data: Any, dtype: torch.dtype) -> tuple[nn.Module, nn.Module, Plan]:
        """The codec, the networks and the plan for a DataModule's snapshots."""

    @abstractmethod
    def encode(self, snapshots: Snapshots, split: Split) -> Batch:
        """The tensors of a split, with one row for each sample; "norm" and "deviation" are among them."""

    @abstractmethod
    def loss_of(self, batch: Batch) -> Tensor:
        """The loss of a batch."""

    @abstractmethod
    def error_norms(self, batch: Batch) -> Batch:
        """‖e‖ of each sample, by approximation. The first one chooses the best weights."""

    @abstractmethod
    def approximations(self) -> dict[str, Approximation]:
        """The maps whose errors are reported, by name; "rom" is the surrogate itself."""

    @abstractmethod
    def surrogate(self) -> Surrogate:
        """The trained model on the CPU, calibrated and ready to save."""

    def finishing(self, networks: Any) -> nn.Module | None:
        """What a closed-form step adds to the best networks, of which this gets a copy on the CPU."""
        return None

    def build(self, data: Any, precision: object = "32-true") -> None:
        """Fit the bases and make the networks, unless that is done. The Trainer calls this."""
        self._attach(data)
        if self._identity is None:
            dtype = torch.float64 if str(precision).startswith("64") or self.dtype == torch.float64 else torch.float32
            self.codec, self.networks, plan = self._build(data, dtype)
            self.plan = replace(plan, steps=self.steps or plan.steps)
            freeze(self.networks)  # Refuses now, not after training, what a file cannot hold.
            self._identity = data.load().identity

    def _attach(self, data: Any) -> None:
        if not hasattr(data, "load"):
            raise InputError("This model needs one of the library's DataModules: call trainer.fit(model, datamodule).")
        self.snapshots = data.load()
        self._check_data()

    def _check_data(self) -> None:
        if self._identity is None or self.snapshots is None:
            return
        ours, theirs = self._identity, self.snapshots.identity
        if ours["spaces"] != theirs["spaces"]:
            other = "another mesh"
        elif ours["train"] != theirs["train"] or not all(map(same_sketches, ours["sketches"], theirs["sketches"])):
            other = "other snapshots"
        else:
            return
        raise InputError(
            f"The model or checkpoint was trained on {other}. Give it the data options of its own run "
            "(its config.yaml has them), or start a new fit."
        )

    def _trained_snapshots(self) -> Snapshots:
        if self.snapshots is None or self._identity is None:
            raise InputError(
                "The model has no snapshots yet. Fit it, or call model.build(datamodule) after loading it."
            )
        return self.snapshots

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage != "fit":
            self._attach(data)
            return
        self.build(data, self.trainer.precision)
        if self.trainer.world_size > 1:
            # The bases are large and fixed: share them once, where DDP would send them at every step.
            self.codec = thaw(self.trainer.strategy.broadcast(freeze(self.codec)))
            self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.codec.named_buffers("codec")]

    def configure_callbacks(self) -> Callback:
        return CPUSettings()

    def configure_optimizers(self) -> Optimizer:
        parameters = [p for p in self.networks.parameters() if p.requires_grad]
        if self.make_optimizer is None:
            # SOAP needs whole matrices.
            whole = not isinstance(self.trainer.strategy, Sharded)
            kind = SOAP if self.plan.preconditioned and whole else torch.optim.AdamW
            betas: dict[str, Any] = {"betas": self.plan.betas} if self.plan.betas else {}
            optimizer: Optimizer = kind(parameters, self.plan.lr, weight_decay=self.plan.weight_decay, **betas)
        else:
            optimizer = self.make_optimizer(parameters)
        self._peaks = [self.lr or group["lr"] for group in optimizer.param_groups]
        self._optimizer = optimizer
        return optimizer

    def on_train_start(self) -> None:
        self.finish = None
        if self._last is not None:
            self._set_weights(self._last)
            self._last = None
        steps = self.trainer.estimated_stepping_batches
        self._total_steps = steps if steps > 0 else math.inf
        self._timer = next((c for c in self.trainer.callbacks if isinstance(c, Timer)), None)  # type: ignore[attr-defined]
        if not self._best:
            self._validate()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        progress = self.global_step / self._total_steps
        if self._timer is not None and (remaining := self._timer.time_remaining()) is not None:
            elapsed = self._timer.time_elapsed()
            # Clocks differ, and every rank must take the same step.
            progress = self.trainer.strategy.broadcast(max(progress, elapsed / max(elapsed + remaining, 1e-9)))
        progress = min(progress, 1.0)
        decay = SCHEDULES[self.schedule](progress)
        warm_up = min(1.0, (self.global_step + 1) / 20) if self.make_optimizer is None else 1.0
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * decay * warm_up
        vars(self).update(progress=progress, batches_seen=self.batches_seen + 1)  # Module.__setattr__ is slow.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss_of(batch)
        self._watch.recent.append(loss.detach())
        if self.trainer.world_size > 1 and isinstance(self._optimizer, torch.optim.LBFGS):
            # Its line search branches on the loss, so ranks hang unless they see the same one.
            loss = loss + (self.trainer.strategy.reduce(loss.detach().clone()) - loss.detach())
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.batches_seen % (self.trainer.log_every_n_steps or 50) == 0:  # type: ignore[attr-defined]
            self.log("train/loss", self._watch.mean(self.global_step, self.trainer.strategy.reduce), batch_size=1)

    def check_weights(self) -> None:
        """Raise if training has diverged, so that no checkpoint is replaced by a useless one."""
        if not all(tensor.isfinite().all() for tensor in self._weights().values()):
            raise diverged(self.global_step, "the weights are not finite")

    def _weights(self) -> Batch:
        return {name: tensor.detach().clone() for name, tensor in gathered(dict(self.networks.state_dict())).items()}

    def _set_weights(self, weights: Batch) -> None:
        present = self.networks.state_dict()
        self.networks.load_state_dict({name: like(present[name], tensor) for name, tensor in weights.items()})

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        # A rank may hold no sample; it must still take part when the metrics are summed.
        empty = not len(batch["norm"])
        padded = {name: tensor.new_zeros(1, *tensor.shape[1:]) for name, tensor in batch.items()} if empty else batch
        with torch.autocast(self.device.type, enabled=False):
            errors = self.error_norms(padded)
        for name, error in errors.items():
            self._metric(name).update(error[: len(batch["norm"])], batch["norm"], batch["deviation"])

    def _metric(self, name: str) -> FieldErrors:
        if name not in self._metrics:
            self._metrics[name] = FieldErrors().to(self.device)
        return self._metrics[name]

    def _summaries(self, prefix: str) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return {f"{prefix}/{name}/{key}": float(x) for name, m in metrics.items() for key, x in m.compute().items()}

    def on_validation_epoch_end(self) -> None:
        summaries = self._summaries("val")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._keep_if_best(summaries)
        # `mean` is left out: here it is in the networks' units.
        self._log_once({key: value for key, value in summaries.items() if not key.endswith("/mean")})

    def _log_once(self, values: dict[str, float]) -> None:
        # The values are the same on all ranks already.
        self.log_dict(values, batch_size=1, sync_dist=self.trainer.world_size > 1, reduce_fx="max")

    def _validate(self) -> float:
        """Weigh the present weights against the best, whenever the Trainer last validated."""
        if not hasattr(self, "_val_batches"):
            self._val_batches = list(self.trainer.datamodule.val_dataloader())  # type: ignore[attr-defined]
        self.networks.eval()
        with torch.no_grad():
            for batch in self._val_batches:
                self.trainer.strategy.validation_step(batch, 0)
        self.networks.train()
        return self._keep_if_best(self._summaries("val"))

    def _keep_if_best(self, summaries: dict[str, float]) -> float:
        error = next(iter(summaries.values()))
        if error < self._best.get("error", math.inf):
            self._best = {"error": error, "step": self.global_step, "weights": self._weights()}
        return error

    def on_train_end(self) -> None:
        if self._watch.recent:
            self._watch.mean(self.global_step, self.trainer.strategy.reduce)
        error = self._validate()
        del self._val_batches
        self._watch.check_end(self.global_step, error, self._best.get("error", math.inf))
        self._finish_best()
        self._last = self._weights()
        if isinstance(self.trainer.strategy, Sharded):
            self.networks = thaw(self._frozen_networks(), self._own_classes())
        self._set_weights(self._best["weights"])
        self._take_finish()

    def _finish_best(self) -> None:
        # It is kept with the best weights, so better ones discard it.
        if self._best and "finish" not in self._best:
            networks = self._copied(self._frozen_networks())
            networks.load_state_dict(self._best["weights"])
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                finish = self.finishing(networks)
            self._best["finish"] = None if finish is None else freeze(finish)

    def _take_finish(self) -> None:
        # Not a submodule: checkpoints from before the end of training have none.
        frozen = self._best.get("finish")
        vars(self)["finish"] = frozen and thaw(frozen)

    def _frozen_networks(self) -> dict[str, Any]:
        return gathered(freeze(self.networks))

    def test_step(self, batch: list[Array], batch_idx: int) -> None:
        (mu, u), outputs = batch, self._trained_snapshots().outputs
        for name, approximate in self.approximations().items():
            rows = (u - approximate(mu, u), u, u - outputs.mean) if len(u) else ()
            found = [torch.from_numpy(outputs.space.norm(v)) for v in rows] or [torch.zeros(0)] * 3
            self._metric(name).update(*found)

    def on_test_epoch_end(self) -> None:
        self._log_once(self._summaries("test"))

    def predict_step(self, batch: list[Array], batch_idx: int) -> Array:
        return on_arrays(self, self.device)(batch[0]).reshape(-1, *self._trained_snapshots().outputs.space.shape)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(CHECKPOINT.stamp)
        # Lightning calls callbacks first, so their last checkpoint comes before the last validation.
        if self.trainer.fit_loop.done and hasattr(self, "_val_batches"):
            self._validate()
            self._finish_best()
        checkpoint["state_dict"] = gathered(dict(checkpoint["state_dict"]))
        checkpoint["dlrom"] = {
            "codec": freeze(self.codec),
            "networks": self._frozen_networks(),
            "plan": asdict(self.plan),
            "identity": self._identity,
            "best": self._best,
            "last": self._last,
            "history": self._watch.history,
            "batches_seen": self.batches_seen,
            "rng": torch.get_rng_state(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        CHECKPOINT.check(checkpoint, "The checkpoint")
        state = checkpoint["dlrom"]
        self._identity = state["identity"]
        self._check_data()
        self.codec, self.networks = thaw(state["codec"]), thaw(state["networks"], self._own_classes())
        self.plan, self.batches_seen = Plan(**state["plan"]), state["batches_seen"]
        self._best, self._watch = state["best"], LossWatch(state["history"])
        self._take_finish()
        # Everything but further training uses the best weights; `on_train_start` puts the last ones back.
        self._last = map_leaves(state["last"] or self.networks.state_dict(), Tensor, Tensor.clone)
        best = self._best.get("weights", {})
        checkpoint["state_dict"].update({f"networks.{name}": tensor for name, tensor in best.items()})
        if self._trainer is not None and self.trainer.state.fn == "fit":
            torch.set_rng_state(state["rng"].cpu())

    def _own_classes(self) -> list[type[nn.Module]]:
        """The user's network classes, which a checkpoint names but cannot hold."""
        return [type(module) for module in self.modules()]

    def copy_of(self, *layers: nn.Module) -> nn.Sequential:
        """The layers in sequence, copied to the CPU, with nested sequences flattened for speed."""
        flat = [part for layer in layers for part in (layer if type(layer) is nn.Sequential else [layer])]
        return self._copied(freeze(nn.Sequential(*flat)))

    def _copied(self, frozen: dict[str, Any]) -> Any:
        frozen = map_leaves(frozen, Tensor, lambda tensor: tensor.detach().cpu().clone())
        return thaw(frozen, self._own_classes()).eval()
