"""Fully sharded data parallel (FSDP) training, on GPUs and on CPUs."""

from typing import Any

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from lightning_dlrom.storage import map_leaves


def gathered(tree: Any) -> Any:
    """Nested tensors, with each sharded one put together. All ranks must call this."""
    return map_leaves(tree, Tensor, lambda tensor: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)


class Sharded(DDPStrategy):
    """Shards the networks' weights, gradients and optimiser state over the ranks with torch's `fully_shard`.

    Lightning's own FSDP strategy refuses CPUs, and flattens the weights that a surrogate is made from.
    `--trainer.strategy fsdp` means this one.
    """

    def configure_ddp(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        networks: Any = self.lightning_module and self.lightning_module.networks
        for tensor in networks.state_dict().values():
            torch.distributed.broadcast(tensor, 0)
        fully_shard(
            networks, mesh=init_device_mesh(self.root_device.type, (self.world_size,)), reshard_after_forward=True
        )

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        return gathered(optimizer.state_dict())

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)
            for parameter, moments in optimizer.state.items():
                moments.update(
                    {key: like(parameter, x) for key, x in moments.items() if isinstance(x, Tensor) and x.ndim}
                )


def like(template: Any, whole: Tensor) -> Tensor:
    """A whole tensor, sharded as the template is, if it is."""
    if not hasattr(template, "placements"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(template.device), template.device_mesh, template.placements)
