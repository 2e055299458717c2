"""Every kind of model under the rules of a GPU, and devices and precisions that cannot be used."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CUDAAccelerator, MPSAccelerator
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from lightning_dlrom import DLROM, ArrayDataModule, InvertibleOperator, Run
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.compressed import PODNN, Compressed
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.paper import PaperNetworks
from lightning_dlrom.models.search import FAMILIES
from lightning_dlrom.spaces import Space
from tests.helpers import QUIET, bumps
from tests.pretend_gpu import GPU, is_on_gpu, pretend_gpu, strategy, tensors_in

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


class Recorded(TorchCheckpointIO):
    """Notes for each checkpoint how many of its tensors are on the GPU."""

    def __init__(self):
        self.on_gpu = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert checkpoint["optimizer_states"][0]["state"]
        self.on_gpu.append(sum(map(is_on_gpu, tensors_in(checkpoint))))
        super().save_checkpoint(checkpoint, path)


def test_checkpoints_from_a_gpu_hold_cpu_tensors_and_its_random_state(monkeypatch):
    state, restored = torch.arange(16, dtype=torch.uint8), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", restored.append)
    limits = {**QUIET, "num_sanity_val_steps": 0}
    with pretend_gpu():
        way = strategy()
        way.checkpoint_io = files = Recorded()
        each_step = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = Trainer(max_steps=2, strategy=way, callbacks=each_step, **{**limits, "enable_checkpointing": True})
        trainer.fit(DLROM(4, PODNN()), data())
        trainer.save_checkpoint("after.ckpt")
        assert (files.on_gpu, restored) == ([0, 0, 0], [])
        Trainer(max_steps=2, strategy=strategy(), **limits).fit(DLROM(4, PODNN()), data(), ckpt_path="step=1.ckpt")
    Trainer(max_steps=2, accelerator="cpu", **limits).fit(DLROM(4, PODNN()), data(), ckpt_path="step=1.ckpt")
    assert [each.tolist() for each in restored] == [state.tolist()]


V100, A10, LATER = (7, 0), (8, 6), (13, 0)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def with_gpus(monkeypatch, gpus, built=CUDA_13):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)


@pytest.mark.parametrize(
    ("gpus", "built", "devices", "taken"),
    [
        ([V100], CUDA_13, 1, "cpu"),
        ([V100], ["sm_70", "sm_90a"], 1, "cuda"),
        ([A10, V100], CUDA_13, 1, "cuda"),
        ([A10, V100], CUDA_13, [1], "cpu"),
        ([A10, V100], CUDA_13, 2, "cpu"),
        ([A10, V100], CUDA_13, "auto", "cpu"),
        ([LATER], CUDA_13, 1, "cuda"),
        ([LATER], CUDA_13[:-1], 1, "cpu"),
        ([(9, 0)], ["gfx90a"], 1, "cuda"),
    ],
)
def test_auto_takes_only_gpus_for_which_torch_has_kernels(gpus, built, devices, taken, monkeypatch, told):
    with_gpus(monkeypatch, gpus, built)
    trainer = Run("run", {"devices": devices}, "disabled").trainer()
    assert trainer.strategy.root_device.type == taken
    assert ("has no kernels for GPU" in told.text) == (taken == "cpu")


def test_asking_for_a_gpu_without_kernels_is_an_error(monkeypatch):
    with_gpus(monkeypatch, [V100])
    with pytest.raises(InputError, match=r"compute capability 7\.0.*install a build"):
        Run("run", {"accelerator": "gpu"}, "disabled").trainer()


def test_a_plain_trainer_leaves_a_gpu_without_kernels(monkeypatch, told):
    with monkeypatch.context() as patch:
        with_gpus(patch, [V100])
        patch.setattr(CUDAAccelerator, "setup_device", lambda self, device: None)
        trainer, model = Trainer(max_steps=3, num_sanity_val_steps=0, **QUIET), DLROM(4, PODNN())
        assert trainer.strategy.root_device.type == "cuda"
        model.setup = lambda stage: patch.undo()  # The rest of torch must not believe in the GPU.
        trainer.fit(model, data())
    assert (trainer.strategy.root_device.type, model.steps_taken) == ("cpu", 3)
    assert "has no kernels for GPU 0" in told.text


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_a_precision_that_rounds_the_weights_is_refused(precision):
    with pytest.raises(InputError, match=f"{precision}.*bf16-mixed"):
        Run("run", {"precision": precision})
    with pytest.raises(InputError, match=f"{precision}.*bf16-mixed"):
        Trainer(precision=precision, accelerator="cpu", **QUIET).fit(DLROM(4), data())
