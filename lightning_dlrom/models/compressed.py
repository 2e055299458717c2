"""The default architecture: small networks between two POD bases."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.models.architectures import Architecture, Built
from lightning_dlrom.models.base import Plan
from lightning_dlrom.nn.bases import Analysis, SquaredNorm, Synthesis
from lightning_dlrom.nn.dense import Chart, InverseChart, SkipMLP, half_whitening
from lightning_dlrom.nn.networks import Codec, Networks
from lightning_dlrom.snapshots import Frame, Side, Snapshots
from lightning_dlrom.spaces import Array
from lightning_dlrom.spectra import Spectrum


class Compressed(Architecture):
    def __init__(self, width=96, depth=3, input_rank=None, output_rank=None, ewidth=None, edepth=None, ddepth=None) -> None:
        self.width, self.depth, self.input_rank, self.output_rank = width, depth, input_rank, output_rank
        self.ewidth, self.edepth, self.ddepth = ewidth or width, depth if edepth is None else edepth, depth if ddepth is None else ddepth

    def build(self, snapshots: Snapshots, latent_dim: int, dtype: torch.dtype) -> Built:
        inputs, outputs, n = snapshots.inputs, snapshots.outputs, latent_dim
        gain = has_amplitude(outputs)
        frame = replace(outputs.frame, offset=np.zeros(outputs.space.size)) if gain else outputs.frame
        spectrum = outputs.pod(frame, self.output_rank or 256, 0 if self.output_rank else 2e-5, augmented=True)
        modes = spectrum.modes
        if gain:
            modes[:, 0] *= np.sign(modes[:, 0] @ (frame.gram @ outputs.mean))
        packer = Analysis(frame.gram @ modes, frame.offset, frame.unit, torch.float64)
        writer = Synthesis(modes, frame.offset, frame.unit, dtype)
        si = inputs.pod(inputs.frame, self.input_rank or 256, 0 if self.input_rank else 2e-5, augmented=True)
        dev = torch.from_numpy(np.sqrt(si.values))
        reader = Analysis(inputs.frame.gram @ si.modes / half_whitening(dev).numpy(), inputs.frame.offset, inputs.frame.unit, dtype)
        x = torch.cat([reader(torch.from_numpy(b)) for b in inputs.blocks("train")])
        y = torch.cat([packer(torch.from_numpy(b)) for b in outputs.blocks("train")]).to(dtype)
        chart, rank = Chart(y, gain), y.shape[1]
        print("ranks", x.shape[1], rank, gain)
        encoder = SkipMLP(rank, n, self.ewidth, self.edepth)
        decoder = SkipMLP(n, rank, self.width, self.ddepth)
        phi = SkipMLP(x.shape[1], n, self.width, self.depth)
        encoder.start_as(torch.eye(n, rank), torch.zeros(n))
        decoder.start_as(torch.eye(rank, n), torch.zeros(rank))
        z = chart(y)[:, :n].double()
        A = torch.linalg.lstsq(x.double(), z).solution.T
        phi.start_as(A, torch.zeros(n))
        networks = Networks(nn.Sequential(chart, encoder), nn.Sequential(decoder, InverseChart(chart)), phi, SquaredNorm(), n)
        return Codec(reader, packer, writer, frame.weights, frame.offset), networks.to(dtype), Plan(10000, 256, 5e-3)


def has_amplitude(outputs: Side) -> bool:
    """Whether all solutions lean the same way, and differ mostly in size."""
    norms, size = outputs.norms, outputs.space.norm(outputs.mean[None])[0]
    if norms.min() <= 0 or size == 0 or norms.max() < 4 * norms.min():
        return False
    direction = outputs.space.gram @ outputs.mean / size
    along = np.concatenate([block @ direction for block in outputs.blocks("train")])
    return bool((along > 0.5 * norms).all())
