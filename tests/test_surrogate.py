import copy
import warnings

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.nn import functional

from lightning_dlrom import DLROM, ArrayDataModule, InvertibleOperator, load
from lightning_dlrom.errors import InputError, StorageError, TrainingError
from lightning_dlrom.fields import Exponential, GaussianField, draw
from lightning_dlrom.models.compressed import PODNN, Compressed
from lightning_dlrom.models.gpr import PODGPR
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.models.paper import PaperNetworks
from lightning_dlrom.nn.kernels import BilinearKernelSum
from lightning_dlrom.spaces import Space
from lightning_dlrom.spaces.meshes import unit_square
from lightning_dlrom.surrogate import TrustWarning
from lightning_dlrom.surrogate.export import export, export_dtype
from lightning_dlrom.surrogate.replay import Replay
from recipes.darcy import Darcy
from tests.helpers import QUIET, ROOT, bump_data, bumps, command, read_json, trained


@pytest.fixture(scope="module")
def rom(fitted):
    return load(fitted[0] / "surrogate.pt")


def new_inputs(rom, count, kernel=None):
    return draw(GaussianField(kernel).sampler(rom.input_space), 5, range(count))


def test_a_new_process_reproduces_the_reported_error_without_lightning(fitted, darcy):
    (mu, u), space = next(darcy.load().blocks("test")), darcy.load().outputs.space
    np.save("mu.npy", mu)
    script = (
        f"import sys, numpy, torch, lightning_dlrom; path = '{fitted[0]}/surrogate.pt'; "
        "torch.load(path, weights_only=True); "
        "rom, mu = lightning_dlrom.load(path), numpy.load('mu.npy'); numpy.save('u.npy', rom(mu)); rom.predict(mu); "
        "assert not {'pytorch_lightning', 'wandb', 'firedrake', 'scipy'} & set(sys.modules)"
    )
    command(f'-c "{script}"')
    errors, mass = np.load("u.npy") - u, space.gram.toarray()
    relative = np.sqrt(np.einsum("ij,jk,ik->i", errors, mass, errors) / np.einsum("ij,jk,ik->i", u, mass, u)).mean()
    assert relative == pytest.approx(read_json(fitted[0] / "metrics.json")["errors"]["rom"]["relative"], rel=1e-4)


def test_one_sample_or_a_batch_as_numpy_or_tensors(rom):
    mu = new_inputs(rom, 4)
    batch, tensor = rom(mu), torch.tensor(mu, requires_grad=True)
    assert isinstance(batch, np.ndarray)
    for found in (
        rom(mu[2]),
        rom(mu[2].tolist()),
        rom(np.asfortranarray(mu)[::-1])[1],
        rom(tensor)[2].detach().numpy(),
    ):
        assert found == pytest.approx(batch[2], abs=1e-5)
    # Adding c to μ divides u by e^c.
    slope = torch.autograd.grad(rom(tensor).sum(), tensor)[0].sum()
    assert slope == pytest.approx(-batch.sum(), rel=0.02)


def test_blocks_and_single_samples_give_the_same_answers_and_flags(fitted, monkeypatch):
    monkeypatch.setattr("lightning_dlrom.surrogate.queries.BLOCK_VALUES", 1)
    rom = load(fitted[0] / "surrogate.pt")
    mu = new_inputs(rom, 300)
    expected = rom(torch.from_numpy(mu), check=False).numpy()
    with warnings.catch_warnings(action="ignore"):
        for found in (rom(mu), [rom(row) for row in mu], copy.deepcopy(rom).double()(mu)):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    with pytest.warns(TrustWarning, match="1 of 1"):
        rom(mu[0] + 10)
    with pytest.warns(TrustWarning, match="300 of 300"):
        rom(mu + 10)


def test_numpy_queries_follow_weights_that_are_changed_in_place(fitted):
    rom = load(fitted[0] / "surrogate.pt")
    before = rom(mu := new_inputs(rom, 2), check=False)
    for parameter in rom.parameters():
        parameter *= 0.9
    assert rom(mu, check=False) == pytest.approx(rom(torch.from_numpy(mu), check=False).numpy(), abs=1e-5)
    assert rom(mu, check=False) != pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize("bad", [np.zeros(80), np.zeros((81, 3)), np.zeros(81, complex), np.array(["a"] * 81)])
def test_wrong_inputs_are_refused(rom, bad):
    with pytest.raises(InputError, match=r"shape \(81,\)|real numbers"):
        rom(bad)


def test_inputs_unlike_the_training_law_are_flagged(rom):
    own = new_inputs(rom, 500)
    assert rom.predict(own, 0.9).flagged.mean() <= 0.02
    for other in (new_inputs(rom, 200, Exponential()), own + 10, own * np.nan):
        prediction = rom.predict(other, 0.9)
        assert prediction.flagged.all()
        assert np.isinf(prediction.bound).all()
    with pytest.warns(TrustWarning, match="1 of 2 inputs"):
        rom(np.stack([own[0], own[1] + 10]))
    with warnings.catch_warnings(action="error"):
        rom(own[0])


def test_too_few_calibration_snapshots_are_said_to_be(rom):
    with pytest.warns(TrustWarning, match="needs 99 held-out cases, and this surrogate has 60.*level=0.98"):
        assert np.isinf(rom.predict(new_inputs(rom, 1)[0], 0.99).bound)


def test_other_meshes_of_the_same_domain(rom):
    fine = Space.p1(*unit_square(16))
    mu = np.sin(fine.coordinates @ [1.0, 0.5]) - 0.5
    truth = Darcy(16).solver("embedded")(mu)
    assert fine.norm((rom.on(fine, fine)(mu, check=False) - truth)[None]) < 0.06 * fine.norm(truth[None])


def test_named_inputs():
    data = bump_data(spaces=[Space.parameters(["a", "b", "c"]), Space.grid(40)])
    rom = trained(DLROM(3), data, 2).surrogate()
    assert rom({"c": 0.3, "a": [0.1, 0.5], "b": 0.2}) == pytest.approx(rom([[0.1, 0.2, 0.3], [0.5, 0.2, 0.3]]))


class Mine(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer, self.activation, self.gains = nn.Linear(inputs, outputs), functional.gelu, [2.0]

    def forward(self, x):
        return self.gains[0] * self.activation(self.layer(x))


def own_model():
    return DLROM(encoder=nn.Linear(40, 3), decoder=nn.Linear(3, 40), reduced_map=Mine(3, 3))


def test_own_classes_are_passed_to_load():
    rom, mu = trained(own_model(), bump_data(), 2).surrogate(), bumps()[0]
    rom.save("mine.pt")
    with pytest.raises(InputError, match=r"classes=\[Mine\]"):
        load("mine.pt")
    assert np.array_equal(load("mine.pt", [Mine])(mu), rom(mu))


def test_what_a_file_cannot_hold_is_refused_before_training():
    model = own_model()
    model.architecture.reduced_map.activation = lambda x: x
    with pytest.raises(InputError, match=r"Mine\.activation"):
        model.build(bump_data())


def test_damaged_foreign_and_newer_files_are_refused(fitted, tmp_path):
    original = (fitted[0] / "surrogate.pt").read_bytes()
    content = torch.load(fitted[0] / "surrogate.pt", weights_only=True)
    torch.save({**content, "version": content["version"] + 1}, "newer.pt")
    torch.save(nn.Linear(1, 1), "pickled.pt")
    (tmp_path / "short.pt").write_bytes(original[:-500])
    weight = content["network"]["children"]["0"]["buffers"]["weight"].numpy().tobytes()
    (tmp_path / "flipped.pt").write_bytes(original.replace(weight, weight[::-1]))
    expected = {
        "newer": "Upgrade",
        "pickled": "damaged",
        "short": "damaged",
        "flipped": "checksum",
        "none": "does not exist",
    }
    for name, message in expected.items():
        with pytest.raises(StorageError, match=message):
            load(f"{name}.pt")
    with pytest.raises(StorageError, match="not a lightning_dlrom surrogate"):
        load(fitted[0] / "checkpoints/last.ckpt")


def test_non_finite_weights_are_never_saved(fitted, tmp_path):
    rom = load(fitted[0] / "surrogate.pt")
    next(rom.network.parameters())[0] = torch.nan
    with pytest.raises(TrainingError):
        rom.save("nan.pt")
    assert not list(tmp_path.iterdir())


def make(kind, darcy):
    """A surrogate of each kind, and inputs for it."""
    mu, u = bumps()
    if kind == "corrected":
        model = trained(DLROM(40), darcy, 10)
        assert isinstance(model.finish.kernel, BilinearKernelSum)
        return model.surrogate(), darcy.load().inputs.rows
    if kind in ("dense", "local", "spectral", "paper", "moved"):
        mu = darcy.load().inputs.rows
        architecture = {
            "local": Compressed(local=LocalMap(4, 2, 8, 2, (1, 2))),
            "spectral": Compressed(local=LocalMap(3, 1, 8, spectral=2, pooling=2)),
            "paper": PaperNetworks((8,), (8,), (4,), (0.4,)),
        }
        rom = trained(DLROM(4, architecture.get(kind)), darcy, 10).surrogate()
        return (rom.on(outputs=Space.p1(*unit_square(5))) if kind == "moved" else rom), mu
    if kind == "gpr":
        return PODGPR().fit(bump_data().load())[0], mu
    if kind == "invertible":
        return trained(
            InvertibleOperator(4, reflection=True, check=False), ArrayDataModule(u, u + 0.1 * u**2), 5
        ).surrogate(), u
    if kind == "offset":
        mu, u = np.exp(4 * mu) * 1e-20, 1e6 + u.reshape(-1, 5, 8)
    model = {"own": own_model(), "pod-nn": DLROM(5, PODNN())}.get(kind) or DLROM(3)
    return trained(model, ArrayDataModule(mu, u), 10).surrogate(), mu


REPLAYED = ["dense", "corrected", "pod-nn", "offset"]
KINDS = [*REPLAYED, "local", "spectral", "paper", "moved", "gpr", "invertible", "own"]


@pytest.mark.parametrize("kind", KINDS)
def test_numpy_queries_agree_with_torch(kind, darcy):
    rom, mu = make(kind, darcy)
    mu = mu[:70].copy()
    mu[5], mu[6, 0] = 50 * mu[5] + 1, np.nan
    for rows in (mu, mu.astype(np.float32), mu[:1], mu[:0]):
        given = rows.copy()
        with warnings.catch_warnings(record=True, action="always") as seen:
            found, expected = rom(rows), rom(torch.from_numpy(rows)).numpy()
        assert found.dtype == expected.dtype
        assert np.array_equal(rows, given, equal_nan=True)
        usual = np.arange(len(rows)) != 5
        np.testing.assert_allclose(found[usual], expected[usual], rtol=0, atol=2e-5 * np.ptp(rom(mu[:5], check=False)))
        assert [str(warning.message) for warning in seen[:1]] == [str(warning.message) for warning in seen[1:]]
    assert isinstance(rom._queries[True, 8, "network"].run, Replay) == (kind in REPLAYED)


@pytest.mark.parametrize("kind", KINDS)
def test_exported_models_agree_with_load(kind, darcy, tmp_path):
    import onnxruntime

    rom, mu = make(kind, darcy)
    rom.save("rom.pt")
    rom = load("rom.pt", [Mine])
    for name in ("rom.onnx", "rom.pt2"):
        export(rom, tmp_path / name)
    session, program = onnxruntime.InferenceSession("rom.onnx"), torch.export.load("rom.pt2").module()
    for count in (1, 7):
        batch, expected = torch.tensor(mu[:count], dtype=export_dtype(rom)), rom(mu[:count], check=False)
        for found in (session.run(None, {"mu": batch.numpy()})[0], program(batch).detach().numpy()):
            assert found.shape == expected.shape
            assert np.abs(found - expected).max() < 1e-5 * np.ptp(expected)


def test_stored_fixtures_of_each_format_still_open():
    folder = ROOT / "tests/fixtures/v1"
    expected, data = np.load(folder / "expected.npz"), ArrayDataModule(snapshots=folder / "snapshots")
    assert np.array_equal(data.load().outputs.rows, expected["outputs"])
    mu = data.load().inputs.rows
    for name in ("dense", "local", "paper", "gpr", "invertible"):
        assert load(folder / f"{name}.pt")(mu, check=False) == pytest.approx(expected[name], rel=1e-4, abs=1e-5)
    model = DLROM.load_from_checkpoint(folder / "last.ckpt")
    assert model(torch.from_numpy(mu)).detach().numpy() == pytest.approx(expected["dense"], rel=1e-4, abs=1e-5)
    model.build(data)


def test_stored_fixtures_with_a_kernel_and_a_spectral_map_still_open():
    folder = ROOT / "tests/fixtures/v2"
    stored = np.load(folder / "expected.npz")
    for name in ("corrected", "spectral"):
        for model in (load(folder / f"{name}.pt").network, DLROM.load_from_checkpoint(folder / f"{name}.ckpt")):
            found = model(torch.from_numpy(stored["inputs"])).detach().numpy()
            assert found == pytest.approx(stored[name], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "name", ["v1/dense", "v1/local", "v1/paper", "v1/gpr", "v1/invertible", "v2/corrected", "v2/spectral"]
)
def test_version_1_files_keep_their_bounds_and_flags_also_when_saved_again(name):
    # As the release that wrote these files gave them, at the highest level that each supports.
    stored, (folder, kind) = np.load(ROOT / "tests/fixtures/v1/bounds.npz"), name.split("/")
    old = load(ROOT / f"tests/fixtures/{name}.pt")
    old.save("again.pt")
    for rom in (old, load("again.pt")):
        prediction = rom.predict(stored["inputs"], 0.75 if folder == "v2" else 0.5)
        assert prediction.bound == pytest.approx(stored[kind], rel=1e-4)
        assert np.array_equal(prediction.flagged, np.isinf(stored[kind]))
        assert np.array_equal(prediction.field_bounds["u"], prediction.bound)


def test_training_goes_on_from_a_version_1_checkpoint():
    folder, model = ROOT / "tests/fixtures/v1", DLROM()
    trainer = Trainer(max_steps=25, **QUIET)
    trainer.fit(model, ArrayDataModule(snapshots=folder / "snapshots"), ckpt_path=folder / "last.ckpt")
    assert (model.steps_taken, model.latent_dim) == (25, 2)
