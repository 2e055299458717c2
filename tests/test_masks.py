"""Points that hold no value in any sample."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_dlrom import DLROM, ArrayDataModule, load
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.errors import InputError
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.surrogate.export import export
from tests.helpers import bumps, cli, trained

MU, U = bumps()
X, Y = np.meshgrid(*[np.linspace(0, 1, 12)] * 2, indexing="ij")
ISLAND = (X - 0.5) ** 2 + (Y - 0.4) ** 2 < 0.05
WAVES = np.sin(3 * MU[:, :1, None] * X + MU[:, 1:2, None] * Y + MU[:, 2:, None])


def with_value(samples, where, value):
    samples = samples.copy()
    samples[:, where] = value
    return samples


def outputs(u, **options):
    return ArrayDataModule(MU, u, **options).load().outputs


@pytest.mark.parametrize("fill", [np.nan, np.inf, -99, -999.9, -9999, 9999, -32768, -1e5, 1e10, 1e20, 9.96921e36])
def test_a_masked_grid_stays_a_grid_and_its_pod_is_that_of_the_other_points(fill):
    side = outputs(with_value(300 + WAVES, ISLAND, fill).astype(np.float32))
    assert (side.space.field().grid, side.space.masked.tolist()) == ((12, 12), np.flatnonzero(ISLAND).tolist())
    water = (300 + WAVES).astype(np.float32)[side.splits["train"]][:, ~ISLAND].astype(float)
    assert side.norms == pytest.approx(np.linalg.norm(water, axis=1) / 12, rel=1e-12)
    singular = np.linalg.svd(water / 12 / len(water) ** 0.5, compute_uv=False)
    assert side.spectrum(4).values == pytest.approx(singular[:4] ** 2, rel=1e-6)


def test_a_mask_adds_no_modes():
    u = with_value(MU @ np.random.default_rng(0).normal(size=(3, 50)), slice(10, 25), np.nan)
    assert outputs(u).spectrum(50).rank == 3


@pytest.mark.parametrize(
    "u",
    [
        with_value(300 + WAVES, ISLAND, 0.0),
        with_value(300 + WAVES, ISLAND, 1000.0),
        with_value(WAVES, (X % 1 == 0) | (Y % 1 == 0), 500.0),
        np.stack([WAVES, 101325 + 0 * WAVES], axis=-1),
        np.stack([WAVES, np.broadcast_to(-110 + 11 * X, WAVES.shape)], axis=1),
        np.hstack([U, np.full_like(U, 999.0)]),
        np.where(ISLAND | (0.3 * MU[:, :1, None] > X), 1.0, 1e-3 * WAVES),
    ],
    ids=["zero", "hot", "walls", "constant channel", "longitude", "constant variable", "front"],
)
def test_true_constants_are_not_masked(u):
    assert outputs(u).space.masked is None


def test_a_fill_value_can_be_stated_or_denied():
    u = with_value(U, slice(5, 9), 0.0)
    u[3, 20] = 0.0
    assert outputs(u, fill_value=0).space.masked.tolist() == [5, 6, 7, 8]
    assert outputs(with_value(U, slice(5, 9), -9999), fill_value=np.nan).space.masked is None


@pytest.mark.parametrize("layout", ["first", "last", "interleaved"])
def test_each_variable_keeps_its_own_mask_and_unit(layout):
    pressure, speed = with_value(1e5 * (2 + WAVES), ISLAND, np.nan), 1e-2 * np.cos(WAVES)
    u = np.stack([pressure, speed], axis=1 if layout == "first" else -1)
    if layout == "interleaved":
        u = with_value(u, ISLAND, np.nan).reshape(len(u), -1)
    side = outputs(u)
    first, second = (side.take(np.arange(5))[:, field.dofs] for field in side.space.fields.values())
    assert (first.min() >= 1e5, second.max() <= 1e-2) == (True, True)


def test_the_norm_on_a_mesh_has_the_mass_matrix_of_the_other_nodes():
    space = Space.p1(*unit_square(5))
    values = np.sin(MU @ np.c_[space.coordinates, np.ones(36)].T)
    kept = np.setdiff1d(np.arange(36), [7, 8, 14])
    side = outputs(with_value(values, [7, 8, 14], np.nan), mass=space.gram)
    first = values[side.splits["train"][0], kept]
    assert side.norms[0] ** 2 == pytest.approx(first @ space.gram[kept][:, kept] @ first, rel=1e-12)


@pytest.mark.parametrize("fill", [np.nan, -9999])
def test_failed_solves_are_told_from_the_mask_and_a_moving_mask_is_refused(fill):
    u = with_value(WAVES, ISLAND, fill)
    u[4], u[9, 0, 0], u[11, ~ISLAND] = fill, fill, np.random.default_rng(1).normal(size=(~ISLAND).sum())
    with pytest.raises(InputError, match="sample 4, 9 "):
        outputs(u)
    snapshots = ArrayDataModule(MU, u, skip_failed=True).load()
    assert (snapshots.origin["n_failed"], len(snapshots.outputs.space.masked)) == (3, ISLAND.sum())
    moving = np.where(np.abs(X - MU[:, :1, None]) < 0.1, fill, WAVES)
    with pytest.raises(InputError, match="Only a mask that all samples share"):
        outputs(moving)


def test_a_saved_surrogate_ignores_masked_inputs_and_masks_its_solutions():
    given, u = with_value(2 + WAVES, ISLAND, -9999), with_value(WAVES**2, X > 0.8, np.nan)
    data = ArrayDataModule(given, np.ma.masked_invalid(u))
    model = trained(DLROM(3), data, 3)
    model.surrogate().save("rom.pt")
    rom, test = load("rom.pt"), data.load().inputs.splits["test"]

    value, bound, flagged = rom.predict(given[test])
    assert np.array_equal(np.isnan(value), np.isnan(u[test]))
    assert (np.isfinite(bound).mean() > 0.8, flagged.mean() < 0.2) == (True, True)
    errors, sizes = (np.linalg.norm(v[:, X <= 0.8], axis=1) for v in (value - u[test], u[test]))
    assert measure(data.load(), "test", model.approximations())["rom"]["relative"] == pytest.approx(
        np.mean(errors / sizes), rel=1e-3
    )

    blank = with_value(given[test], ISLAND, np.nan)
    export(rom, Path("rom.pt2"))
    np.save("mu.npy", blank)
    cli("predict --surrogate rom.pt --inputs mu.npy --out u.npy")
    tensor = torch.tensor(blank, requires_grad=True)
    rom(tensor, check=False).nansum().backward()
    assert tensor.grad.isfinite().all()
    for other in (
        np.load("u.npy"),
        rom(tensor, check=False).detach(),
        torch.export.load("rom.pt2").module()(tensor.detach().float()),
    ):
        np.testing.assert_allclose(other, value, atol=1e-4)
    finer = rom.on(outputs=Space.grid(34, 34))(blank[0], check=False)
    assert np.isnan(finer).all(axis=1).tolist() == (np.linspace(0, 1, 34) > 8.5 / 11).tolist()
