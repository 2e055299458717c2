"""Reduced maps are exact for any network, and skip the mesh where its layers allow."""

import numpy as np
import pytest
import torch
from torch import nn

from lightning_dlrom import load
from lightning_dlrom.nn.bases import Analysis, Logarithm, Synthesis
from lightning_dlrom.nn.samplers import Exp, JointSampler, MappedSampler, SeriesSampler, UniformSampler
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import Surrogate
from lightning_dlrom.uq import ReducedMap
from tests.helpers import ROOT

SIZE, RANK = 400, 3


def series(size=SIZE, dimension=60):
    return SeriesSampler(np.full(size, 0.5), 0.05 * np.random.default_rng(0).normal(size=(dimension, size)))


def ends(synthesis=Synthesis):
    matrix, offset, unit = np.random.default_rng(1).normal(size=(SIZE, RANK)) / 20, np.zeros(SIZE), np.ones(SIZE)
    return Analysis(matrix, offset, unit), synthesis(matrix, offset + 300, unit)


def checked(network, sampler):
    rom = Surrogate(network, nn.Identity(), {"spaces": [Space.vectors(SIZE).state()] * 2})
    reduced, xi = ReducedMap.of(rom, sampler), np.random.default_rng(2).normal(size=(6, sampler.dimension))
    expected = network(sampler(torch.from_numpy(xi))).numpy()
    assert reduced.expand(reduced.reduced(xi)) == pytest.approx(expected, abs=1e-5)
    return reduced


class OwnNetwork(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.first, self.last = layers

    def forward(self, x):
        return self.last(self.first(x).tanh())


class WithSkip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Clipped(Synthesis):
    def forward(self, coefficients):
        return super().forward(coefficients).clamp_min(300)


class OwnBasis(nn.Linear):
    def as_affine_map(self):
        return self.weight.T.double().numpy(), self.bias.double().numpy()


@pytest.mark.parametrize(
    "network",
    [lambda: OwnNetwork(*ends()), lambda: WithSkip(*ends()), lambda: nn.Sequential(*ends(Clipped))],
    ids=["no sequence", "a sequence with its own forward", "a layer that is no longer affine"],
)
def test_networks_without_shortcuts_are_used_whole(network):
    assert checked(network(), series()).basis is None


def test_nested_sequences_and_layers_of_ones_own_skip_the_mesh():
    reader = nn.Sequential(Logarithm(range(SIZE), SIZE), ends()[0])
    network = nn.Sequential(reader, nn.Sequential(nn.Tanh(), OwnBasis(RANK, SIZE)))
    reduced = checked(network, MappedSampler(series(), Exp()))
    assert reduced.width < SIZE
    assert reduced.narrowed().sampler.dimension == 16 + RANK


def test_several_inputs_skip_the_mesh_only_if_all_are_affine():
    gaussian = JointSampler({"a": series(SIZE - 1), "b": series(1, 1)})
    mixed = JointSampler({"a": series(SIZE - 1), "b": UniformSampler([0], [1])})
    assert checked(nn.Sequential(*ends()), gaussian).width < SIZE
    assert checked(nn.Sequential(*ends()), mixed).width == SIZE


@pytest.mark.parametrize("name", ["v1/dense", "v1/gpr", "v1/local", "v1/paper", "v2/corrected", "v2/spectral"])
def test_surrogates_of_earlier_releases_are_reduced_exactly(name):
    rom = load(ROOT / f"tests/fixtures/{name}.pt")
    reduced = ReducedMap.of(rom, series(rom.input_space.size, 5))
    xi = np.random.default_rng(0).normal(size=(4, 5))
    expected = rom(reduced.inputs(xi).reshape(4, *rom.input_space.shape), check=False).reshape(4, -1)
    assert reduced.expand(reduced.reduced(xi)) == pytest.approx(expected, abs=1e-5)
    assert reduced.basis is not None or name == "v1/paper"
