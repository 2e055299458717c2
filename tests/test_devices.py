"""Every kind of model under the rules of a GPU, and a plain Trainer on Apple silicon."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import MPSAccelerator

from lightning_dlrom import DLROM, ArrayDataModule, InvertibleOperator
from lightning_dlrom.models.compressed import PODNN, Compressed
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.paper import PaperNetworks
from lightning_dlrom.models.search import FAMILIES
from lightning_dlrom.spaces import Space
from tests.helpers import QUIET, bumps
from tests.pretend_gpu import GPU, pretend_gpu, strategy

U = bumps(80, 16)[1]


def data():
    return ArrayDataModule(U, U + 0.1 * U**2)


def trajectories():
    times = np.array([0.1, 0.2, 0.3])
    u = np.stack([U + time * U**2 for time in times], axis=1)
    return ArrayDataModule(U, u, spaces=[Space.grid(16), Space.grid(16).over(times)])


class Extended(DLROM):
    def forward(self, mu):
        return super().forward(mu).clamp_min(0)

    def extra_loss(self, batch):
        return (self(batch.mu) - batch.u).abs().mean()


MODELS = {
    **{
        f"{kind.name}, n {n}": lambda kind=kind, n=n: DLROM(n, Compressed(family=kind(), kernel=n == 4))
        for kind in FAMILIES
        for n in (4, "auto")
    },
    "default": DLROM,
    "local": lambda: DLROM(4, Compressed(local=LocalMap(dilations=(1, 2)))),
    "spectral": lambda: DLROM(4, Compressed(local=LocalMap(3, 1, 8, spectral=2, pooling=2))),
    "kernel": lambda: DLROM(8, Compressed(kernel="always")),
    "pod-nn": lambda: DLROM(4, PODNN()),
    "paper": lambda: DLROM(4, PaperNetworks((8,), (8,), (4,), (0.4,))),
    "invertible": lambda: InvertibleOperator(4, check=False),
    "subclass": lambda: Extended(4),
}


def test_the_stand_in_keeps_torch_s_rules():
    with pretend_gpu():
        there = torch.ones(2).to(GPU)
        assert ((2 * there).device, there.cpu().device.type) == (GPU, "cpu")
        with pytest.raises(RuntimeError, match="both the CPU and the GPU"):
            there + torch.ones(2)
        with pytest.raises(TypeError):
            there.numpy()


@pytest.mark.parametrize("kind", MODELS)
def test_each_model_trains_resumes_tests_and_answers_on_a_gpu(kind, one_fold):
    def results(**options):
        torch.manual_seed(0)
        snapshots, limits = trajectories() if "stepper" in kind else data(), {**QUIET, "num_sanity_val_steps": 0}
        first = Trainer(max_steps=2, **limits, **{key: make() for key, make in options.items()})
        first.fit(MODELS[kind](), snapshots)
        first.save_checkpoint("last.ckpt")
        model, trainer = (
            MODELS[kind](),
            Trainer(max_steps=3, **limits, **{key: make() for key, make in options.items()}),
        )
        trainer.fit(model, snapshots, ckpt_path="last.ckpt")
        error, device = trainer.test(model, snapshots, verbose=False)[0]["test/rom/mean"], trainer.strategy.root_device
        value, bound, _ = model.surrogate().to(device).predict(torch.from_numpy(U[:4]).to(device))
        assert value.device == bound.device == device
        return error, value.cpu().numpy()

    error, value = results(accelerator=lambda: "cpu")
    with pretend_gpu() as rules:
        found = results(strategy=strategy)
    assert rules.operations > 500
    assert found == (pytest.approx(error, rel=0.02), pytest.approx(value, abs=0.02 * abs(value).max()))


def test_a_plain_trainer_on_apple_silicon_runs_on_the_cpu(monkeypatch, caplog):
    for package in ("lightning_fabric", "pytorch_lightning"):
        monkeypatch.setattr(f"{package}.accelerators.MPSAccelerator.is_available", staticmethod(lambda: True))
    monkeypatch.setattr(MPSAccelerator, "parse_devices", staticmethod(lambda devices: [0]))
    trainer, model = Trainer(max_steps=3, **QUIET), DLROM(4)
    assert trainer.strategy.root_device.type == "mps"
    trainer.fit(model, data())
    assert (trainer.strategy.root_device.type, model.steps_taken) == ("cpu", 3)
