"""A stand-in for a GPU: the arithmetic runs on the CPU, but tensors keep to torch's rules on devices.

A tensor is "on the GPU" if its storage is marked. Operations refuse to mix marked and unmarked tensors, and NumPy
refuses marked ones. That catches what usually breaks on a real one, though nothing of its speed or round-off.
"""

from contextlib import contextmanager

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
MAY_MIX = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and vars(tensor.untyped_storage()).get("on_gpu", False)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Rules(TorchDispatchMode):
    """Results lie where the arguments do, or on `target` during a transfer."""

    target = None
    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given, name = tensors_in((args, kwargs)), operation.overloadpacket.__name__
        on_gpu = any(map(is_on_gpu, given)) if self.target is None else self.target
        if on_gpu and self.target is None and name not in MAY_MIX:
            self.operations += 1
            # Scalars may stay on the CPU, and so may indices into a tensor on the GPU.
            indexed = name in INDEXING and is_on_gpu(given[0])
            strays = [x for x in given if x.ndim and not is_on_gpu(x) and (x.is_floating_point() or not indexed)]
            if strays or (kwargs or {}).get("generator") is not None:
                raise RuntimeError(f"{operation} got tensors on both the CPU and the GPU")
        result = operation(*args, **(kwargs or {}))
        if on_gpu and name != "copy_":
            with torch._C.DisableTorchFunction():
                for tensor in tensors_in(result):
                    tensor.untyped_storage().on_gpu = True
        return result


class Transfers(TorchFunctionMode):
    """All that names a device."""

    def __init__(self, rules):
        super().__init__()
        self.rules = rules

    def moved(self, tensor, to_gpu, dtype=None):
        if is_on_gpu(tensor) == to_gpu:
            return tensor.to(dtype or tensor.dtype)
        self.rules.target = to_gpu
        try:
            return tensor.to(dtype or tensor.dtype, copy=True)
        finally:
            self.rules.target = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == Tensor.device.__get__ and is_on_gpu(args[0]):
            return GPU
        if function is Tensor.cpu:
            return self.moved(args[0], False)
        if function is Tensor.to:
            if isinstance(like := args[-1], Tensor) and len(args) > 1:
                return self.moved(args[0], is_on_gpu(like), like.dtype)
            kwargs.pop("copy", None)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            return self.moved(args[0], is_on_gpu(args[0]) if device is None else device.type == "cuda", dtype)
        if function in (Tensor.numpy, Tensor.__array__) and is_on_gpu(args[0]):
            if not kwargs.get("force"):
                raise TypeError("a tensor on the GPU cannot become an array")
            return self.moved(args[0].detach(), False).numpy()
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone()
        if function is not torch._C._nn._parse_to and kwargs.get("device") is not None:
            to_gpu = torch.device(kwargs["device"]).type == "cuda"
            return self.moved(function(*args, **{**kwargs, "device": "cpu"}), to_gpu)
        return function(*args, **kwargs)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def strategy():
    """For a Trainer that runs within `pretend_gpu`."""
    return SingleDeviceStrategy(GPU, Accelerator())


@contextmanager
def pretend_gpu():
    rules = Rules()
    with Transfers(rules), rules:
        yield rules
