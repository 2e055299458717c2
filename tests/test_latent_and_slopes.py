"""The latent numbers and the derivatives of each kind of saved surrogate."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import jacrev, vmap

from lightning_dlrom import DLROM, InvertibleOperator, load
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.compressed import PODNN, Compressed
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.paper import PaperNetworks
from lightning_dlrom.nn.kernels import Corrected
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate import TrustWarning
from tests.fields_on_domains import SETS, on_grid, triangles
from tests.helpers import ROOT, bump_data, bumps, trained
from tests.test_derived_data import RodWithFlux, data_of
from tests.test_families import fitted


class Squares(nn.Module):
    """An encoder of the user's own, whose codes are not flat."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 4)

    def forward(self, u):
        return self.layer(u).reshape(-1, 2, 2)


class Clamped(DLROM):
    def forward(self, mu):
        return super().forward(mu).clamp_min(0)


def own_networks():
    reduced_map = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Unflatten(1, (2, 2)))
    return DLROM(encoder=Squares(), decoder=nn.Sequential(nn.Flatten(), nn.Linear(4, 40)), reduced_map=reduced_map)


def named_bumps():
    return bump_data(spaces=[Space.parameters(["a", "b", "c"]), Space.grid(40)])


def blend(data, patch):
    patch.setattr("lightning_dlrom.models.narrowing._best_blend", lambda errors: list(errors)[1])
    patch.setattr("lightning_dlrom.models.narrowing.CAPPED", np.inf)
    rom = trained(DLROM(), data, 10).surrogate()
    assert isinstance(rom.network[0], Corrected)
    return rom


def whole_field(data, patch, family="operator"):
    patch.setattr("lightning_dlrom.models.narrowing.CAPPED", 0.0)
    return fitted(family, data).surrogate()


def of(make_model):
    return lambda data, patch: trained(make_model(), data, 10).surrogate()


def of_family(family, n="auto"):
    return lambda data, patch: fitted(family, data, n).surrogate()


# The set of each kind, and what makes its surrogate.
KINDS = {
    "kernel": (named_bumps, of(DLROM)),
    "blend": (lambda: SETS["ring"](40), blend),
    "dense": (bump_data, of(lambda: DLROM(3, Compressed(kernel="always")))),
    "wide dense": (bump_data, lambda data, patch: whole_field(data, patch, "dense")),
    "pod-nn": (bump_data, of(lambda: DLROM(5, PODNN()))),
    "gpr": (bump_data, lambda data, patch: PODGPR(8).fit(data.load())[0]),
    "own": (bump_data, of(own_networks)),
    "operator": (lambda: SETS["two fields"](40), of_family("operator")),
    "masked": (lambda: SETS["hole"](40), of_family("operator", 6)),
    "whole field": (lambda: SETS["mesh"](40), whole_field),
    "pointwise": (lambda: SETS["front"](40), of_family("pointwise")),
    "stepper": (lambda: SETS["driven"](40), of_family("stepper")),
    "local": (
        lambda: on_grid(40, 16),
        of(lambda: DLROM(4, Compressed(local=LocalMap(3, 1, 8, spectral=2, pooling=2)))),
    ),
    "paper": (lambda: on_grid(40, 16), of(lambda: DLROM(4, PaperNetworks((8,), (8,), (4,), (0.4,))))),
    "invertible": (lambda: on_grid(40, 16), of(lambda: InvertibleOperator(4, reflection=True, check=False))),
}
WITH_BOTTLENECK = [kind for kind in KINDS if kind != "invertible"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a kind's surrogate from its file, with three training inputs and their solutions."""
    folder, made = tmp_path_factory.mktemp("kinds"), {}

    def get(kind):
        if kind not in made:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("lightning_dlrom.models.kernel_fit.FOLDS", 1)
                KINDS[kind][1](data := KINDS[kind][0](), patch).save(folder / kind)
            sides = data.load().inputs, data.load().outputs
            made[kind] = [side.take(side.splits["train"][:3]).reshape(3, *side.space.shape) for side in sides]
        return load(folder / kind, [Squares]), *made[kind]

    return get


def assert_close(found, expected, share=1e-4):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.nanmax(np.abs(np.asarray(expected))))


@pytest.mark.parametrize("kind", WITH_BOTTLENECK)
def test_decoding_the_latent_numbers_gives_the_prediction(saved, kind):
    rom, mu, u = saved(kind)
    z, tensor = rom.latent(mu), torch.from_numpy(mu)
    assert (type(z), z.shape, rom.encode(u).shape) == (np.ndarray, (3, rom.latent_dim), (3, rom.latent_dim))
    assert_close(rom.decode(z), rom(mu))
    assert_close(rom.decode(rom.latent(mu[1])), rom(mu)[1])
    np.testing.assert_array_equal(rom.decode(rom.latent(tensor)), rom(tensor))
    assert_close(rom.encode(torch.from_numpy(u[0])), rom.encode(u)[0])
    assert (rom.latent_dim >= rom.output_space.size) == (kind == "whole field")


@pytest.mark.parametrize("kind", ["kernel", "wide dense", "gpr", "whole field"])
def test_an_autoencoder_that_loses_little_gives_back_a_solution(saved, kind):
    rom, _, u = saved(kind)
    assert_close(rom.decode(rom.encode(u)), u, 0.02)


def test_the_encoder_is_the_models_own():
    model, u = trained(DLROM(3), bump_data(), 10), torch.from_numpy(bumps()[1])
    assert_close(model.surrogate().encode(u), model.encode(u).detach())


def test_another_mesh_keeps_the_latent_numbers(saved):
    (rom, mu, u), field = saved("whole field"), triangles().field()
    centres = rom.on(outputs=Space.piecewise_constant(field.nodes, field.cells))
    assert_close(centres.decode(rom.latent(mu)), rom(mu)[:, field.cells].mean(axis=2))
    rom, mu, u = saved("kernel")
    rom.on(outputs=Space.grid(79)).save("fine.pt")
    fine, x = load("fine.pt"), np.linspace(0, 1, 79)
    assert_close(fine.decode(fine.latent(mu)), fine(mu))
    assert_close(fine.encode(np.interp(x, x[::2], u[0])), rom.encode(u[0]))


def test_inputs_by_name_and_unusual_inputs(saved):
    rom = saved("kernel")[0]
    assert_close(rom.latent({"c": 0.3, "a": [0.1, 0.5], "b": 0.2}), rom.latent([[0.1, 0.2, 0.3], [0.5, 0.2, 0.3]]))
    assert rom({"a": np.full((4, 5), 0.5), "b": torch.full((5,), 0.5), "c": 0.5}).shape == (4, 5, 40)
    with pytest.raises(InputError, match=r"a \(2,\), b \(3,\)"):
        rom({"a": [0.1, 0.2], "b": [0.1, 0.2, 0.3], "c": 0.5})
    with pytest.raises(InputError, match=f"takes {rom.latent_dim} of them"):
        rom.decode(np.zeros(rom.latent_dim + 1))
    with pytest.raises(InputError, match=r"The solution has shape \(3,\)"):
        rom.encode(np.zeros(3))
    for method in (rom.latent, rom.jacobian):
        with pytest.warns(TrustWarning) as notes:
            method([9.0, 0.5, 0.5])
        assert notes[0].filename == __file__


def test_derived_outputs_have_latent_numbers_and_slopes(one_fold):
    trained(DLROM(), data_of(RodWithFlux()), 1).surrogate().save("rod.pt")
    rom, mu = load("rod.pt"), np.array([1.5, 2.0])
    for one in rom.derived.values():
        assert_close(one.decode(one.latent(mu)), one(mu))
    # The peak is f / 8k.
    assert rom.derived["peak"].jacobian(mu) == pytest.approx([-2 / 8 / 1.5**2, 1 / 8 / 1.5], rel=0.01)


def test_what_has_no_bottleneck_says_why(saved):
    trained(Clamped(3), bump_data(), 2).surrogate().save("own.pt")
    with pytest.raises(InputError, match="Clamped has its own `forward`"):
        load("own.pt", Clamped).latent(np.full(3, 0.5))
    rom, _, u = saved("invertible")
    with pytest.raises(InputError, match="no bottleneck"):
        rom.encode(u)


def test_only_encode_needs_the_class_of_the_encoder(saved):
    rom, mu, u = saved("own")
    rom.save("own.pt")
    assert_close(load("own.pt").decode(rom.latent(mu)), rom(mu))
    with pytest.raises(InputError, match=r"classes=\[Squares\]"):
        load("own.pt").encode(u)


@pytest.mark.parametrize("name", ["v1/dense", "v1/local", "v1/paper", "v1/gpr", "v1/invertible", "v2/corrected"])
def test_earlier_files_have_slopes_and_say_why_they_lack_the_rest(name):
    load(ROOT / f"tests/fixtures/{name}.pt").save("again.pt")
    rom, mu = load("again.pt"), np.load(ROOT / "tests/fixtures/v1/bounds.npz")["inputs"][:2]
    for call in (
        lambda: rom.latent(mu),
        lambda: rom.decode([0.0]),
        lambda: rom.encode(rom(mu, False)),
        lambda: rom.law,
    ):
        with pytest.raises(InputError, match=r"an earlier release saved it.*Fit again"):
            call()
    assert_slopes_match_differences(rom, mu)


def assert_slopes_match_differences(rom, mu, step=1e-5):
    directions = np.random.default_rng(0).normal(size=(2, *mu.shape[1:]))
    wide, found = copy.deepcopy(rom).double(), rom.jacobian(mu, directions, check=False)
    differences = [(wide(mu + step * v, False) - wide(mu - step * v, False)) / (2 * step) for v in directions]
    assert np.nanmax(np.abs(found)) > 0
    assert_close(found, np.stack(differences, axis=-1), 2e-3)
    axes = tuple(range(1 - mu.ndim, 0))
    assert_close(np.tensordot(rom.jacobian(mu[0], check=False), directions, (axes, axes)), found[0], 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_jacobian_matches_finite_differences(saved, kind):
    # A kernel's round-off needs a long step, and the kinks of a ReLU a short one.
    assert_slopes_match_differences(*saved(kind)[:2], 1e-5 if kind in ("paper", "invertible") else 1e-3)


def test_few_outputs_of_many_inputs_are_differentiated_in_reverse(saved, monkeypatch):
    rom, mu, _ = saved("paper")
    few = rom.on(outputs=Space.grid(3))
    assert_slopes_match_differences(few, mu)
    whole = few.jacobian(mu)
    monkeypatch.setattr("lightning_dlrom.surrogate.jacobian.BLOCK_VALUES", 40)
    assert_close(few.jacobian(torch.from_numpy(mu)), whole)
    monkeypatch.setattr("lightning_dlrom.surrogate.jacobian.MOST_ENTRIES", 100)
    with pytest.raises(InputError, match="Pass `directions`"):
        few.jacobian(mu)
    assert_close(few.jacobian(mu[0], np.eye(16)[5]), whole[0, :, 5])


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_and_jacrev_work_with_the_checks_on(saved, kind):
    rom, mu, _ = saved(kind)
    mu = torch.from_numpy(mu)
    with warnings.catch_warnings(action="error", category=TrustWarning):
        assert_close(vmap(rom)(mu), rom(mu))
        slopes = rom.jacobian(mu)
        assert_close(vmap(jacrev(rom))(mu), slopes.nan_to_num(), 1e-3)
    mu[1] += 100
    for transformed in (vmap(rom), vmap(jacrev(lambda x: rom(x).flatten()[0]))):
        with pytest.warns(TrustWarning, match="1 of 3"):
            transformed(mu)
    bounds = vmap(lambda x: rom.predict(x, 0.5).bound)(mu)
    assert bounds.tolist() == pytest.approx(rom.predict(mu, 0.5).bound.tolist(), rel=0.02)
