"""The law of inputs that a surrogate keeps."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from lightning_dlrom import DLROM, load
from lightning_dlrom.errors import InputError
from lightning_dlrom.fields import Exponential, GaussianField, LogNormal, Uniform
from lightning_dlrom.fields.pointwise import Pointwise
from lightning_dlrom.fields.vecchia import conditional_sampler
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import InputLaw
from lightning_dlrom.surrogate.law import stored_law
from lightning_dlrom.surrogate.samples import Samples
from tests.helpers import bump_data, command, trained
from tests.pretend_gpu import GPU, pretend_gpu
from tests.test_derived_data import Rod, X, data_of

pytestmark = pytest.mark.usefixtures("one_fold")


class Varying(Rod):
    def law(self):
        return {"k": LogNormal(GaussianField()), "f": Uniform(1.0, 3.0)}


class Cube(nn.Module):
    def forward(self, x):
        return x**3


class Cubed(Pointwise):
    def layer(self):
        return Cube()


class OwnLaw(Rod):
    def law(self):
        return {"k": Cubed(Uniform(1.0, 2.0)), "f": Uniform(1.0, 3.0)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, isolated):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("law"))
        patch.setattr("lightning_dlrom.models.kernel_fit.FOLDS", 1)
        model = trained(DLROM(3), data := data_of(Varying()), 1)
        model.surrogate().save("rom.pt")
        model.trainer.save_checkpoint("last.ckpt")
        PODGPR().fit(data.load())[0].save("gpr.pt")
        np.save("inputs.npy", data.load().inputs.take(np.arange(40)))
        return Path.cwd()


def test_draws_follow_the_problems_law_and_are_new(folder):
    law = load(folder / "rom.pt").law
    drawn = law.sample(20_000, seed=0, named=True)
    assert stats.kstest(drawn["f"], stats.uniform(1, 2).cdf).pvalue > 0.01
    assert np.cov(np.log(drawn["k"]).T) == pytest.approx(np.exp(-((X[:, None] - X) ** 2)), abs=0.04)
    assert np.array_equal(law.sample(5, seed=0), np.column_stack([drawn["k"], drawn["f"]])[:5])
    assert not np.isin(drawn["f"], np.load(folder / "inputs.npy")).any()
    assert (law.sample().shape, law.sample(0).shape, law.labels[:2]) == ((22,), (0, 22), ["k, mode 1", "f"])


def test_every_surrogate_of_the_set_has_the_law(folder):
    rom = load(folder / "rom.pt")
    expected = rom.law.sample(3, seed=1)
    from_checkpoint = DLROM.load_from_checkpoint(folder / "last.ckpt").surrogate()
    for other in (load(folder / "gpr.pt"), from_checkpoint, rom.on(outputs=Space.grid(9)), copy.deepcopy(rom).float()):
        assert np.array_equal(other.law.sample(3, seed=1), expected)
    assert rom(rom.law.sample(3, seed=1, named=True), False) == pytest.approx(rom(expected, False))
    script = f"import sys, lightning_dlrom as d; d.load('{folder}/rom.pt').law.sample(2); print(*sys.modules)"
    assert not {"pytorch_lightning", "scipy", "tests"} & set(command(f'-c "{script}"').stdout.split())


def test_the_map_of_normals_is_differentiable(folder):
    rom = load(folder / "rom.pt")
    xi = torch.linspace(-1, 1, 2 * rom.law.dimension).reshape(2, -1)
    slopes = torch.func.vmap(torch.func.jacrev(lambda x: rom.law.from_normal(x, named=True)["f"]))(xi)
    assert slopes[:, 1].numpy() == pytest.approx(2 * stats.norm.pdf(xi[:, 1]))
    assert torch.autograd.gradcheck(rom.law.from_normal, xi.double().requires_grad_())
    assert rom.law.from_normal(xi.detach().numpy()) == pytest.approx(rom.law.from_normal(xi).detach().numpy())
    with pytest.raises(InputError, match=f"takes {rom.law.dimension} of them"):
        rom.law.from_normal(xi.T)
    with pytest.raises(InputError, match="whole number"):
        rom.law.sample(1e3)


def test_draws_and_latent_numbers_stay_on_a_gpu(folder):
    rom = load(folder / "rom.pt")
    xi = torch.zeros(2, rom.law.dimension)
    expected = rom({**rom.law.from_normal(xi.numpy(), named=True), "f": 1.5})
    with pretend_gpu():
        k = rom.to(GPU).law.from_normal(xi.to(GPU), named=True)["k"]
        for f in (1.5, torch.full((2,), 1.5)):
            u = rom.decode(rom.latent({"k": k, "f": f}))
            assert u.device == rom.encode(u).device == GPU
            assert u.numpy(force=True) == pytest.approx(expected, abs=1e-5)
        assert rom.latent(rom.law.sample(2, seed=0), check=False).shape == (2, 3)


@pytest.mark.parametrize(("method", "share", "error"), [("series", 0.25, 1e-3), ("neighbours", 0.6, 1e-5)])
def test_a_rough_law_is_stored_in_fewer_bits(method, share, error, monkeypatch):
    monkeypatch.setattr("lightning_dlrom.surrogate.law.LARGE", 1000)
    space = Space.grid(900)
    if method == "series":
        sampler = GaussianField(Exponential(), mean=300.0).sampler(space)
    else:
        sampler = conditional_sampler(Exponential(), space.coordinates, np.full(space.size, 300.0))
    torch.save(stored_law(sampler), "law.pt")
    assert Path("law.pt").stat().st_size < share * sum(buffer.nbytes for buffer in sampler.buffers())
    law = InputLaw(torch.load("law.pt", weights_only=True), Samples(space.state(), "input"))
    xi = torch.randn(5, law.dimension, dtype=torch.float64)
    torch.func.jacrev(lambda x: law.from_normal(x).sum())(xi)  # It is unpacked within a transform, and must outlive it.
    assert np.abs(law.from_normal(xi.numpy()) - sampler(xi).numpy()).max() < error


def test_a_surrogate_without_a_law_says_why(folder):
    rom = load(folder / "rom.pt")
    lawless = {
        "files or arrays": trained(DLROM(3), bump_data(), 1).surrogate(),
        "layers of your own": trained(DLROM(2), data_of(OwnLaw()), 1).surrogate(),
        "training mesh": rom.on(Space.product({"k": Space.grid(9), "f": Space.parameters(["f"])})),
    }
    for reason, one in lawless.items():
        one.save("rom.pt")
        with pytest.raises(InputError, match=reason):
            load("rom.pt").law.sample()
