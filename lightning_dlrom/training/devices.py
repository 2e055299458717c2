"""Which devices and precisions a training can use."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CPUAccelerator, CUDAAccelerator

from lightning_dlrom.errors import InputError

log = logging.getLogger(__name__)

_LOW_PRECISIONS = ("16-true", "bf16-true", "transformer-engine", "transformer-engine-float16")


def check_precision(precision: object) -> None:
    """Refuse a precision in which the weights themselves would be rounded."""
    if precision in _LOW_PRECISIONS:
        raise InputError(
            f"The precision {precision} keeps two or three digits of the weights and bases, too few for a surrogate. "
            "Set --trainer.precision, or Trainer(precision=...), to bf16-mixed, 32-true or 64-true."
        )


def runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Whether code that was compiled for a CUDA architecture runs on a GPU of some compute capability.

    Machine code (sm) serves later GPUs of its own major version; PTX (compute) serves all later ones.

    >>> runs_on("sm_86", (8, 9)), runs_on("sm_86", (9, 0)), runs_on("compute_86", (9, 0)), runs_on("sm_75", (7, 0))
    (True, False, True, False)
    """
    major, minor = divmod(int(re.findall(r"\d+", architecture)[0]), 10)
    return capability >= (major, minor) and (architecture.startswith("compute") or capability[0] == major)


def missing_kernels(gpus: Iterable[int]) -> str | None:
    """Why the installed torch cannot compute on one of these GPUs, with the remedy; None if it can on all."""
    built = [name for name in torch.cuda.get_arch_list() if name.startswith(("sm_", "compute_"))]  # AMD's are gfx*.
    for gpu in gpus if built else ():
        capability = torch.cuda.get_device_capability(gpu)
        if not any(runs_on(architecture, capability) for architecture in built):
            return (
                f"torch {torch.__version__} has no kernels for GPU {gpu}, of compute capability {capability[0]}."
                f"{capability[1]}; it has {', '.join(built)}. To use that GPU, install a build of torch that has "
                "them: see pytorch.org/get-started."
            )
    return None


def usable_devices(options: Mapping[str, Any]) -> dict[str, Any]:
    """What to change in a Trainer's arguments, so that the accelerator "auto" is the CPU unless CUDA will work."""
    accelerator, devices = options.get("accelerator", "auto"), options.get("devices", "auto")
    if not torch.cuda.is_available():
        return {"accelerator": "cpu"} if accelerator == "auto" else {}  # Not Apple's MPS, which has no float64.
    # Asking for a GPU's kind starts CUDA, and after that no process can be forked.
    forks = str(options.get("strategy")).startswith(("ddp_notebook", "ddp_fork"))
    if accelerator not in ("auto", "gpu", "cuda") or forks:
        return {}
    gpus = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or []
    if (fault := missing_kernels(gpus)) is None:
        return {}
    if accelerator != "auto":
        raise InputError(f"{fault} Or else pass --trainer.accelerator cpu.")
    log.warning("This runs on the CPU, since %s", fault)
    return {"accelerator": "cpu", "devices": devices if devices == "auto" else len(gpus)}


def leave_unusable_gpu(trainer: Trainer) -> None:
    """Move a user's own Trainer, whose "auto" takes any GPU, to the CPU if that GPU cannot do the work."""
    strategy: Any = trainer.strategy
    device, fault = strategy.root_device, None
    if device.type == "mps":
        fault = "Apple's GPU has no float64, which the bases and the errors need."
    elif device.type == "cuda" and torch.cuda.is_available():
        fault = missing_kernels([device.index])
    if fault is None:
        return
    if trainer.world_size > 1:
        raise InputError(f"{fault} Or else use Trainer(accelerator='cpu').")
    log.warning("This runs on the CPU, as with Trainer(accelerator='cpu'), since %s", fault)
    strategy.accelerator, strategy._root_device = CPUAccelerator(), torch.device("cpu")


def on_cpu(tree: Any) -> Any:
    """Nested containers with their tensors on the CPU, so that a file of them opens on a machine with no GPU."""
    return apply_to_collection(tree, torch.Tensor, lambda tensor: tensor.cpu(), allow_frozen=True)
