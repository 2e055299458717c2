"""Fully sharded data parallel (FSDP) training, on GPUs and on CPUs."""

import copy
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.storage import map_leaves


class Sharded(DDPStrategy):
    """Shards the networks' weights, gradients and optimiser state over the ranks with torch's `fully_shard`.

    Lightning's own FSDP strategy refuses CPUs, and flattens the weights that a surrogate is made from.
    `--trainer.strategy fsdp` means this one.

    For the length of a fit, the model's networks are a sharded copy whose `state_dict` has whole tensors, so that
    no other code need know. All ranks must ask for that together.
    """

    def configure_ddp(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model: Any = self.lightning_module
        beside = [name for name, p in model.named_parameters() if p.requires_grad and not name.startswith("networks.")]
        if beside or model.is_extended:
            raise InputError(
                "FSDP trains only the three networks on the three-term loss. For a subclass with more, use DDP."
            )
        whole = model.networks
        for tensor in whole.state_dict().values():
            torch.distributed.broadcast(tensor, 0)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        sharded: Any = fully_shard(copy.deepcopy(whole), mesh=mesh, reshard_after_forward=True)
        sharded.register_state_dict_post_hook(_gather_state)
        sharded.register_load_state_dict_pre_hook(_shard_state)
        vars(sharded)["stands_for"] = whole.cpu()
        model.networks, model.plan = sharded, replace(model.plan, preconditioned=False)  # SOAP needs whole matrices.

    def on_train_end(self) -> None:
        model: Any = self.lightning_module
        whole = model.networks.stands_for
        whole.load_state_dict(model.networks.state_dict())
        model.networks = whole.to(self.root_device)

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        return map_leaves(optimizer.state_dict(), Tensor, _gathered)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)
            for parameter, moments in optimizer.state.items():
                moments.update(
                    {key: _sharded_like(parameter, x) for key, x in moments.items() if isinstance(x, Tensor) and x.ndim}
                )


def _gather_state(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update({key: _gathered(tensor) for key, tensor in state.items() if key.startswith(prefix)})


def _shard_state(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = _sharded_like(parameter, state[prefix + name])


def _gathered(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _sharded_like(template: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(template.device), template.device_mesh, template.placements)
