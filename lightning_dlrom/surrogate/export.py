"""Surrogates as ONNX and torch.export models, which need neither this library nor users' classes."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.nn.kernels import KernelSum
from lightning_dlrom.storage import atomic
from lightning_dlrom.surrogate.forward import Surrogate


class _Shaped(nn.Module):
    def __init__(self, surrogate: Surrogate) -> None:
        super().__init__()
        self.network, self.shape = surrogate.network, surrogate.output_space.shape
        inputs, outputs = surrogate.input_space, surrogate.output_space
        self.sources, self.blanks = None, None
        if inputs.masked is not None:
            self.sources = torch.arange(inputs.size)
            self.sources[inputs.masked] = torch.tensor(inputs.stand_ins)
        if outputs.masked is not None:
            self.blanks = torch.from_numpy(outputs.with_masked_as(np.nan, np.zeros(outputs.size, np.float32)))

    def forward(self, mu: Tensor) -> Tensor:
        rows = mu.reshape(mu.shape[0], -1)
        u = self.network(rows if self.sources is None else rows[:, self.sources])
        u = u if self.blanks is None else u + self.blanks
        return u.reshape(mu.shape[0], *self.shape).to(mu.dtype)


def export_dtype(surrogate: Surrogate) -> torch.dtype:
    """float32, unless the surrogate works in float64 for its units, its offset or its method."""
    # A kernel correction widens and narrows its own numbers.
    layers = [layer for layer in surrogate.network.modules() if not isinstance(layer, KernelSum)]
    wide = any(x.dtype == torch.float64 for layer in layers for x in (*layer.parameters(False), *layer.buffers(False)))
    return torch.float64 if wide else torch.float32


def export(surrogate: Surrogate, path: Path) -> None:
    """Write .onnx or .pt2: batches of any size, in physical units, from "mu" to "u". It has no input guard."""
    if path.suffix not in (".onnx", ".pt2"):
        raise InputError(f"Cannot export to {path}: its name must end in .onnx or .pt2.")
    if path.suffix == ".onnx" and not find_spec("onnxscript"):
        raise InputError('ONNX export needs more packages. In a clone of lightning_dlrom, run: pip install ".[onnx]"')
    example = torch.ones(3, *surrogate.input_space.shape, dtype=export_dtype(surrogate))
    batch = ({0: torch.export.Dim.DYNAMIC},)
    with warnings.catch_warnings(action="ignore", category=FutureWarning), atomic(path) as partial:
        program = torch.export.export(_Shaped(surrogate).eval(), (example,), dynamic_shapes=batch)
        if path.suffix == ".pt2":
            torch.export.save(program, partial)
            return
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        # The optimiser drops constants near 0 or 1 that matter here.
        model = torch.onnx.export(program, input_names=["mu"], output_names=["u"], verbose=False, optimize=False)
        assert model is not None
        model.save(partial, external_data=False)
