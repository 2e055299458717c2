"""Layers in files: their names, and the check that a saved network still answers the same."""

import pkgutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lightning_dlrom.nn
from lightning_dlrom import DLROM, load
from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.storage.layer_names import LAYERS, class_named, name_of
from tests.helpers import bump_data, bumps, trained

MU = bumps(9, seed=3)[0]


def surrogate_with(decoder=None, reduced_map=None):
    networks = {"decoder": decoder or nn.Linear(3, 40), "reduced_map": reduced_map or nn.Linear(3, 3)}
    return trained(DLROM(encoder=nn.Linear(40, 3), **networks), bump_data(), 2).surrogate()


def block(module, activation):
    """A class called Block, as if from a file of that name."""
    forward = {"forward": lambda self, x: activation(nn.Linear.forward(self, x)), "__module__": module}
    return type("Block", (nn.Linear,), forward)


def test_every_layer_has_a_stable_name():
    modules = [
        import_module(f"lightning_dlrom.nn.{found.name}") for found in pkgutil.iter_modules(lightning_dlrom.nn.__path__)
    ]
    classes = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    layers = {kind for kind in classes if issubclass(kind, nn.Module) and kind.__module__.startswith("lightning_dlrom")}
    for kind in layers:
        if not (kind.__subclasses__() and kind.__name__.startswith(("_", "Float64"))):  # Mere bases are never stored.
            assert name_of(kind).removeprefix("lightning_dlrom.") in LAYERS
            assert class_named(name_of(kind), ()) is kind


def test_a_file_names_no_module_of_the_library(fitted):
    for name in ("surrogate.pt", "checkpoints/last.ckpt"):
        content = (fitted[0] / name).read_bytes()
        assert b"lightning_dlrom.SkipMLP" in content
        assert b"lightning_dlrom.nn." not in content


def test_classes_of_one_name_are_told_apart():
    first, second = block("waves", torch.sin), block("steps", torch.tanh)
    rom = surrogate_with(first(3, 40), second(3, 3))
    rom.save("rom.pt")
    for classes in ([first, second], [second, first]):
        assert np.array_equal(load("rom.pt", classes)(MU, check=False), rom(MU, check=False))
    with pytest.raises(InputError, match="does not answer as it did"):
        load("rom.pt", [first])


def test_classes_that_cannot_be_told_apart_are_not_saved():
    rom = surrogate_with(block("mine", torch.sin)(3, 40), block("mine", torch.tanh)(3, 3))
    with pytest.raises(TrainingError, match="Rename one"):
        rom.save("rom.pt")
    assert not list(Path().iterdir())


def test_a_class_may_move_to_another_file():
    rom = surrogate_with(block("before", torch.sin)(3, 40))
    rom.save("rom.pt")
    assert np.array_equal(load("rom.pt", [block("after", torch.sin)])(MU, check=False), rom(MU, check=False))


def test_state_that_a_file_would_lose_is_noticed():
    class Remembering(nn.Linear):
        __slots__ = ("gain",)

        def forward(self, x):
            return getattr(self, "gain", 1.0) * super().forward(x)

    rom = surrogate_with(Remembering(3, 40))
    rom.network[2].gain = 2.0
    with pytest.raises(TrainingError, match="other values"):
        rom.save("rom.pt")


def test_stock_layers_load():
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    layers = nn.Linear(3, 8), nn.Unflatten(1, (2, 4)), attention, nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 3)
    rom = surrogate_with(reduced_map=nn.Sequential(*layers))
    rom.save("rom.pt")
    assert np.array_equal(load("rom.pt")(MU, check=False), rom(MU, check=False))
