"""Every family of reduced maps on every kind of domain."""

import numpy as np
import pytest
import torch

from lightning_dlrom import DLROM, ArrayDataModule, load
from lightning_dlrom.assessment.errors import measure
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.dense import Dense
from lightning_dlrom.models.operator import Operator
from lightning_dlrom.models.pointwise import Pointwise
from lightning_dlrom.models.stepper import Stepper
from lightning_dlrom.spaces import Space
from lightning_dlrom.surrogate.export import export, export_dtype
from tests.fields_on_domains import SETS, triangles
from tests.helpers import trained

pytestmark = pytest.mark.usefixtures("one_fold")

FAMILIES = {
    "dense": Dense(),
    "operator": Operator(16, 2, 16),
    "pointwise": Pointwise(16, 2),
    "stepper": Stepper(16, 2, 16),
}
PAIRS = [
    (family, name) for family in FAMILIES for name in SETS if family != "stepper" or name in ("trajectories", "driven")
]


def fitted(family, data, n="auto", steps=10):
    """Without a kernel, so that the network gives the answers."""
    return trained(DLROM(n, Compressed(family=FAMILIES[family], kernel=False)), data, steps)


def some_inputs(data):
    inputs = data.load().inputs
    return inputs.take(np.arange(5)).reshape(5, *inputs.space.shape)


def assert_alike(found, expected, space):
    """Field by field, since their units differ. Masked points must be NaN in both."""
    assert found.shape == expected.shape
    for field in space.fields.values():
        ours, theirs = (x.reshape(len(x), -1)[:, field.dofs] for x in (found, expected))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.nanstd(theirs))


@pytest.mark.parametrize(("family", "name"), PAIRS)
def test_it_trains_and_every_file_gives_its_answers(family, name):
    data = SETS[name](40)
    model, mu, space = fitted(family, data), some_inputs(data), data.load().outputs.space
    expected = model.surrogate()(mu, check=False)
    assert np.array_equal(np.isnan(expected[0]).ravel(), np.isin(np.arange(space.size), space.masked))
    assert model.steps_taken == 10
    assert not np.allclose(expected[0], expected[1], rtol=0, atol=1e-9, equal_nan=True)
    model.surrogate().save("rom.pt")
    model.trainer.save_checkpoint("last.ckpt")
    for rom in (load("rom.pt"), DLROM.load_from_checkpoint("last.ckpt").surrogate()):
        assert_alike(rom(mu, check=False), expected, space)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("operator", name) for name in ("box", "vectors", "two fields", "trajectories", "hole")),
        ("pointwise", "front"),
        ("stepper", "trajectories"),
    ],
)
def test_it_learns_a_map_that_suits_it(family, name):
    data = SETS[name](40)
    # The mean solution has a `centered` error of 1.
    assert measure(data.load(), "test", fitted(family, data, steps=150).approximations())["rom"]["centered"] < 0.5


@pytest.mark.parametrize(
    ("family", "name", "n"),
    [
        ("dense", "ring", "auto"),
        ("operator", "box", "auto"),
        ("operator", "hole", 6),
        ("operator", "two fields", "auto"),
        ("pointwise", "front", "auto"),
        ("stepper", "trajectories", 6),
        ("stepper", "driven", "auto"),
    ],
)
def test_its_exports_give_its_answers(family, name, n, tmp_path):
    import onnxruntime

    data = SETS[name](40)
    rom, mu = fitted(family, data, n).surrogate(), some_inputs(data)
    for file in ("rom.onnx", "rom.pt2"):
        export(rom, tmp_path / file)
    session, program = onnxruntime.InferenceSession("rom.onnx"), torch.export.load("rom.pt2").module()
    for count in (1, 5):
        batch = torch.tensor(mu[:count], dtype=export_dtype(rom))
        for found in (session.run(None, {"mu": batch.numpy()})[0], program(batch).detach().numpy()):
            assert_alike(found, rom(mu[:count], check=False), rom.output_space)


@pytest.mark.parametrize("family", ["operator", "pointwise"])
def test_a_given_n_is_the_bottleneck(family):
    data = SETS["front"](40)
    model, mu = fitted(family, data, 3), torch.from_numpy(some_inputs(data))
    assert (model.latent_dim, model.latent(mu).shape) == (3, (5, 3))
    assert torch.equal(model.decode(model.latent(mu)), model(mu))


def test_an_operator_answers_on_another_mesh():
    data = SETS["mesh"](40)
    rom, mu, space = fitted("operator", data).surrogate(), some_inputs(data), triangles()
    centres = Space.piecewise_constant(space.field().nodes, space.field().cells)
    expected = rom(mu, check=False)[:, space.field().cells].mean(axis=2)
    assert rom.on(outputs=centres)(mu, check=False) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["operator", "pointwise"])
def test_solutions_without_positions_are_refused_with_a_remedy(family):
    mu = np.random.default_rng(0).normal(size=(40, 3))
    with pytest.raises(InputError, match="another family"):
        fitted(family, ArrayDataModule(mu, np.sin(mu @ np.ones((3, 5)))))


def test_a_stepper_refuses_solutions_without_times():
    with pytest.raises(InputError, match="needs trajectories"):
        fitted("stepper", SETS["mesh"](40))


@pytest.mark.parametrize("make", [lambda: Operator(depth=0), lambda: Operator(patches=3), lambda: Pointwise(0)])
def test_impossible_sizes_are_refused(make):
    with pytest.raises(InputError, match="at least"):
        make()
