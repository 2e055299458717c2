"""What a model stores of itself: its parts, its record and its arguments."""

import copy
import sys
from dataclasses import asdict
from typing import Any, Self

import torch
from lightning_fabric.utilities.cloud_io import _load
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.models.checkpoints import CHECKPOINT, migrate
from lightning_dlrom.models.hyperparameters import constructor_arguments, described, is_describable, revived
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.state import DESCRIPTION, outline, packed, same_structure, unpacked, unsharded
from lightning_dlrom.nn.networks import Codec
from lightning_dlrom.storage import map_leaves
from lightning_dlrom.storage.frozen import thaw

PARTS = ("codec", "networks", "finish")


class StoredModule(LightningModule):
    """A LightningModule whose layers are made from data, and can be made again from its `state_dict` alone.

    Attributes:
        codec: Fixed maps between physical units and the networks.
        networks: The trained networks.
        finish: What the closed-form steps after training changed, if anything. It is None during training.
        plan: How the networks train.
        choices: Every automatic choice, with its reason.
        identity: What tells the model's snapshots from others; None until it is built.
        steps_taken: Optimiser steps of the last finished fit.
        calibration: All that a surrogate needs besides the networks, once a fit has finished.
    """

    codec: Codec
    networks: Any
    finish: Any
    plan: Plan
    identity: dict[str, Any] | None = None

    def __init__(self) -> None:
        super().__init__()
        for name in PARTS:
            self.register_module(name, None)
        self.choices: Choices = {}
        self.steps_taken = 0
        self.calibration: dict[str, Any] | None = None
        arguments, accepted = constructor_arguments(self)
        self.hparams.update({name: value for name, value in arguments.items() if is_describable(value)})
        self._given_optimizer = {
            name: value for name, value in arguments.items() if name == "optimizer" and name in accepted
        }
        self._passed_on = {name: value for name, value in self.hparams.items() if name not in accepted}

    def own_classes(self) -> list[type[nn.Module]]:
        """The user's network classes, which a checkpoint names but cannot hold.

        They are those of the model's modules, and any that stand in one file with its class or its arguments'.
        """
        classes = [type(module) for module in self.modules()]
        for holder in self._holders():
            if isinstance(holder, nn.Module):
                classes += [type(module) for module in holder.modules()]
            home = type(holder).__module__
            if home in sys.modules and home.partition(".")[0] not in ("lightning_dlrom", "torch", "builtins"):
                names = vars(sys.modules[home]).values()
                classes += [kind for kind in names if isinstance(kind, type) and issubclass(kind, nn.Module)]
        return classes

    def _holders(self) -> list[Any]:
        """The objects that may bring network classes of the user's."""
        return [self]

    def weights(self) -> dict[str, Tensor]:
        """A copy of all that training changes: the networks, and whatever a subclass has added."""
        fixed = ("codec", "finish", DESCRIPTION)
        return {key: x.detach().clone() for key, x in self.state_dict().items() if key.partition(".")[0] not in fixed}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take what `weights` gave."""
        self.load_state_dict(weights, strict=False)

    def copy_on_cpu(self) -> Self:
        """A copy in evaluation mode with its own tensors. It shares all other attributes, and has no Trainer."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _trainer=None, choices=dict(self.choices))
        vars(twin).pop("forward", None)  # DDP leaves the original's bound method there.
        modules = {name: None if module is None else unsharded(module) for name, module in self._modules.items()}
        vars(twin).update(
            copy.deepcopy({"_modules": modules, "_parameters": self._parameters, "_buffers": self._buffers})
        )
        return twin.cpu().eval()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.identity is None:
            return
        description = {
            "parts": {name: outline(getattr(self, name), name) for name in PARTS},
            "plan": asdict(self.plan),
            "choices": {name: asdict(choice) for name, choice in sorted(self.choices.items())},
            "identity": self.identity,
            "steps_taken": self.steps_taken,
            "calibration": self.calibration,
        }
        destination.update({prefix + key: tensor for key, tensor in packed(description).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + DESCRIPTION in state_dict:
            own = {key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)}
            self._take(unpacked(own))
            for key in own:
                if key.partition(".")[0] == DESCRIPTION:
                    del state_dict[prefix + key]
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _take(self, description: dict[str, Any]) -> None:
        """Become what a `state_dict` describes. Parts that fit it are kept, since an optimiser may hold them."""
        for name, frozen in description["parts"].items():
            if not same_structure(getattr(self, name), frozen, name):
                part = frozen and thaw(map_leaves(frozen, Tensor, Tensor.clone), self.own_classes())
                setattr(self, name, None if part is None else part.to(self.device).train(self.training))
        self.plan, self.identity = Plan(**description["plan"]), description["identity"]
        self.choices = {name: Choice(**choice) for name, choice in description["choices"].items()}
        self.steps_taken = description["steps_taken"]
        self.calibration = map_leaves(description["calibration"], Tensor, Tensor.cpu)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # What a subclass itself passes to its parent would be given twice on loading, unless it has been changed.
        missing = object()
        arguments = {name: x for name, x in self.hparams.items() if x is not self._passed_on.get(name, missing)}
        checkpoint.update(CHECKPOINT.stamp, hyper_parameters=described({**arguments, **self._given_optimizer}))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint, self.own_classes())

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """The model of a checkpoint, with its best weights and its arguments. It needs none of its snapshots.

        Arguments that are code, such as your own networks, are not stored: give them again by name.
        """
        saved = _load(checkpoint_path, torch.device("cpu"), weights_only=True).get("hyper_parameters", {})
        if hasattr(checkpoint_path, "seek"):
            checkpoint_path.seek(0)
        arguments = {name: revived(value) for name, value in saved.items() if name not in kwargs}
        inherited: Any = super().load_from_checkpoint
        return inherited(checkpoint_path, *args, **arguments, **kwargs)
