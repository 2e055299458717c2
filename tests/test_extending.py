"""Subclasses, and Lightning's own tools, on a plain Trainer."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, LearningRateFinder, LearningRateMonitor
from pytorch_lightning.core.hooks import CheckpointHooks, ModelHooks
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dlrom import DLROM, ArrayDataModule, Loss, Run, load
from lightning_dlrom.errors import InputError, TrainingError
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.family import Family, ReducedMap
from lightning_dlrom.models.local import LocalMap
from lightning_dlrom.training.limits import NO_TRIALS
from lightning_dlrom.workflows.compare import compare
from lightning_dlrom.workflows.study import study
from tests.helpers import QUIET, bump_data, bumps, cli, read_json, trained

MU, U = bumps(300, seed=7)


def error(model):
    return np.linalg.norm(model.surrogate()(MU, check=False) - U) / np.linalg.norm(U)


def seeded(kind, *args, steps=40, **options):
    torch.manual_seed(0)
    return trained(kind(*args), bump_data(), steps, **options)


def rates_of(model, steps):
    """The learning rate that each optimiser step really takes."""
    rates = []
    note = LambdaCallback(
        on_before_optimizer_step=lambda t, m, optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    trained(model, bump_data(), steps, callbacks=[note])
    return rates


def test_an_own_optimiser_and_scheduler_set_the_rate():
    class Stepped(DLROM):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.004)
            halving = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": halving, "interval": "step"}}

    class Bare(DLROM):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.004)

    assert rates_of(Stepped(3), 5) == pytest.approx([0.004, 0.004, 0.002, 0.002, 0.001])
    assert rates_of(Bare(3), 3) == pytest.approx([0.004] * 3)


def test_the_default_rate_warms_up_and_falls_to_zero():
    steps = np.arange(40)
    assert rates_of(DLROM(3, lr=0.01), 40) == pytest.approx(0.01 * (1 - steps / 40) * np.minimum(1, (steps + 1) / 20))


def test_a_training_step_without_super():
    class Logging(DLROM):
        def training_step(self, batch, batch_idx):
            self.log("mine", loss := self.loss_of(batch))
            return loss

    class Physical(DLROM):
        def training_step(self, batch, batch_idx):
            mu, u = batch
            return nn.functional.mse_loss(self(mu), u)

    assert error(seeded(Logging, 3)) == error(seeded(DLROM, 3))
    plain = Compressed(kernel=False)
    assert error(seeded(Physical, 3, plain, steps=150)) < 0.5 * error(seeded(DLROM, 3, plain, steps=1))


def test_no_hook_needs_super():
    hooks = [name for base in (ModelHooks, CheckpointHooks) for name in vars(base) if name.startswith("on_")]
    hooks += ["setup", "teardown", "prepare_data", "configure_model", "configure_callbacks", "validation_step"]
    hooks = [name for name in hooks if "model_" not in name]  # Those switch modes and clear gradients for Lightning.
    deaf = type("Deaf", (DLROM,), {name: lambda self, *args, **kwargs: None for name in hooks})
    model, plain = seeded(deaf, 3), seeded(DLROM, 3)
    assert len(hooks) > 30
    assert error(model) == error(plain)
    model.trainer.save_checkpoint("deaf.ckpt")
    assert error(deaf.load_from_checkpoint("deaf.ckpt")) == error(plain)


@pytest.mark.parametrize("with_super", [False, True])
def test_a_subclass_adds_callbacks_and_checkpoint_entries(with_super):
    class Counter(Callback):
        batches = 0

        def on_train_batch_end(self, *_):
            self.batches += 1

    counter = Counter()

    class Mine(DLROM):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), counter] if with_super else counter

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = 1
            return with_super and super().on_save_checkpoint(checkpoint)

    model = seeded(Mine, 3, steps=7)
    model.trainer.save_checkpoint("mine.ckpt")
    saved = torch.load("mine.ckpt", weights_only=True)
    assert (counter.batches, saved["mine"], saved["format"]) == (7, 1, "lightning_dlrom.checkpoint")
    assert error(model) == error(seeded(DLROM, 3, steps=7))


class Shifted(DLROM):
    """Starts off by a constant, which its own parameter must take back."""

    def __init__(self, start=0.5, **kwargs):
        super().__init__(latent_dim=3, **kwargs)
        self.shift = nn.Parameter(torch.tensor(0.0))

    def forward(self, mu):
        return super().forward(mu).clamp_min(0.05) + self.hparams.start + self.shift


def test_a_subclass_s_parameter_is_trained_and_its_forward_is_saved():
    model = trained(Shifted(0.3, lr=0.02), bump_data(), 150)
    expected = model(torch.from_numpy(MU)).detach().numpy()
    assert model.shift < -0.1
    assert error(model) < 0.1
    model.surrogate().save("rom.pt")
    model.trainer.save_checkpoint("last.ckpt")
    for rom in (model.surrogate(), load("rom.pt", [Shifted]), Shifted.load_from_checkpoint("last.ckpt").surrogate()):
        assert rom(MU, check=False) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match=r"classes=\[Shifted\]"):
        load("rom.pt")


def test_a_forward_that_a_file_cannot_hold_is_refused():
    class Squashed(DLROM):
        def forward(self, mu):
            return self.squash(super().forward(mu))

    model = Squashed(3)
    model.squash = lambda u: 5 * (u / 5).tanh()
    rom = trained(model, bump_data(), 2).surrogate()
    assert rom(MU, check=False) == pytest.approx(model(torch.from_numpy(MU)).detach().numpy())
    with pytest.raises(TrainingError, match="squash"):
        rom.save("rom.pt")
    assert not list(Path().iterdir())


def test_a_hook_on_the_model_is_not_silently_dropped():
    model = trained(DLROM(3), bump_data(), 2)
    model.register_forward_hook(lambda module, inputs, u: 2 * u)
    with pytest.raises(TrainingError, match="forward hooks"):
        model.surrogate()


def test_an_extra_term_acts_on_physical_fields_and_survives_the_last_stage():
    class Pinned(DLROM):
        def extra_loss(self, batch):
            assert (batch.mu.shape[1:], batch.u.shape[1:]) == ((3,), (40,))
            assert np.isin(batch.u.numpy(), bumps()[1].astype(np.float32)).all()
            return 30 * self(batch.mu)[:, 0].square().mean()

    pinned, plain = (np.abs(seeded(kind, 3, steps=150).surrogate()(MU, check=False)[:, 0]) for kind in (Pinned, DLROM))
    assert pinned.mean() < 0.2 * plain.mean()


def test_batches_give_the_fields_behind_their_encoding(darcy, monkeypatch):
    monkeypatch.setattr(type(darcy.load()), "block_size", 100)  # Symmetric images follow each block.
    model = DLROM(4)
    model.build(darcy, limits=NO_TRIALS)
    batch = next(iter(darcy.train_dataloader()))
    assert batch.rows.max() >= darcy.load().count("train")
    assert model.loss_of(batch).item() == pytest.approx(model.loss_of((batch.mu, batch.u)).item(), rel=1e-4)


def test_encode_latent_and_decode_are_the_three_networks():
    model, mu, u = seeded(DLROM, 3, steps=150), torch.from_numpy(MU), torch.from_numpy(U)
    assert model.encode(u).shape == (300, 3)
    assert torch.equal(model.decode(model.latent(mu)), model(mu))
    assert (model.decode(model.encode(u)) - u).norm() < 0.03 * u.norm()
    assert (model.encode(u) - model.latent(mu)).norm() < 0.1 * model.encode(u).norm()


def loader(rows, **options):
    return DataLoader(TensorDataset(*(torch.tensor(x[rows], dtype=torch.float32) for x in bumps(260))), 32, **options)


class Pairs(LightningDataModule):
    def setup(self, stage):
        self.train = loader(slice(200), shuffle=True, drop_last=True)

    def train_dataloader(self):
        return self.train


@pytest.mark.parametrize("given", ["loader", "two loaders", "datamodule"])
def test_own_loaders_of_pairs(given):
    model, trainer, sizes = DLROM(3), Trainer(max_epochs=30, **QUIET), set()
    trainer.callbacks.append(LambdaCallback(on_train_batch_start=lambda t, m, batch, i: sizes.add(len(batch[0]))))
    loaders = [loader(slice(200), shuffle=True), loader(slice(200, 230))]
    trainer.fit(model, *{"loader": loaders[:1], "two loaders": loaders, "datamodule": [Pairs()]}[given])
    assert (sizes, len(model.snapshots.inputs.rows)) == ({32}, 230 if given == "two loaders" else 200)
    assert given != "two loaders" or model.snapshots.count("val") == 30
    value, bound, _ = model.surrogate().predict(MU)
    assert error(model) < 0.05
    assert np.isfinite(bound).mean() > 0.9
    assert np.mean(model.snapshots.outputs.space.norm(value - U) <= bound) > 0.8

    trainer.save_checkpoint("last.ckpt")
    mu, u = (x[230:] for x in bumps(260))
    for tested in (model, DLROM.load_from_checkpoint("last.ckpt")):
        predicted = np.concatenate(Trainer(**QUIET).predict(tested, loader(slice(230, 260))))
        logged = Trainer(**QUIET).test(tested, loader(slice(230, 260)), verbose=False)[0]["test/rom/relative"]
        assert predicted == pytest.approx(model.surrogate()(mu, check=False), abs=1e-4)
        assert logged == pytest.approx(np.mean(np.linalg.norm(predicted - u, axis=1) / np.linalg.norm(u, axis=1)), 1e-3)


def test_a_loader_of_something_else_is_refused():
    with pytest.raises(InputError, match="pairs"):
        Trainer(max_steps=1, **QUIET).fit(DLROM(3), DataLoader(TensorDataset(torch.ones(9, 3))))


def test_the_learning_rate_finder_tries_and_sets_the_real_rate():
    model, data, tried = DLROM(3), bump_data(), []
    model.on_before_optimizer_step = lambda optimizer: tried.append(optimizer.param_groups[0]["lr"])
    trainer = Trainer(max_steps=100, **QUIET)
    found = Tuner(trainer).lr_find(model, datamodule=data, min_lr=1e-5, max_lr=0.1, num_training=40)
    assert tried == pytest.approx(found.results["lr"], rel=0.3)
    assert model.lr == found.suggestion()
    tried.clear()
    trainer.fit(model, data)
    assert max(tried) == pytest.approx(0.81 * model.lr)
    assert error(model) < 2 * error(seeded(DLROM, 3, steps=100))
    trainer.save_checkpoint("last.ckpt")
    assert DLROM.load_from_checkpoint("last.ckpt").lr == model.lr


def test_the_finder_and_the_monitor_as_callbacks():
    from pytorch_lightning.loggers import CSVLogger

    monitor, taken = LearningRateMonitor("step"), []
    note = LambdaCallback(
        on_before_optimizer_step=lambda t, m, optimizer: taken.append(optimizer.param_groups[0]["lr"])
    )
    callbacks = [LearningRateFinder(1e-5, 0.1, 40), monitor, note]
    model = seeded(DLROM, 3, steps=100, callbacks=callbacks, logger=CSVLogger("logs"), log_every_n_steps=1)
    assert monitor.lrs["lr-SOAP"] == taken
    assert (len(taken), taken[50]) == (100, pytest.approx(model.lr / 2))
    assert error(model) < 2 * error(seeded(DLROM, 3, steps=100))


def test_a_checkpoint_restores_all_arguments_and_predicts_without_its_files():
    arguments = {
        "latent_dim": 4,
        "architecture": Compressed(width=9, local=LocalMap(4, 2, 8, 2, (1, 2))),
        "loss": Loss(rom=0.5, floor=0.2),
        "lr": 0.003,
        "schedule": "cosine",
        "steps": 77,
    }
    u = bumps()[1]
    model = DLROM(**arguments, optimizer=partial(torch.optim.AdamW, betas=(0.8, 0.9)))
    trained(model, ArrayDataModule(u, u**2), 50, enable_checkpointing=True)
    (path,) = Path().rglob("*.ckpt")
    again = DLROM.load_from_checkpoint(path)
    found = [again.requested_dim, again.architecture, again.loss, again.lr, again.schedule, again.steps]
    assert found == list(arguments.values())
    assert again.make_optimizer([nn.Parameter(torch.zeros(1))]).defaults["betas"] == (0.8, 0.9)
    assert DLROM.load_from_checkpoint(path, loss=Loss()).loss == Loss()
    for ours, theirs in zip(again.surrogate().predict(u), model.surrogate().predict(u), strict=True):
        assert np.array_equal(ours, theirs)


def test_predict_takes_a_checkpoint_whose_snapshots_are_gone():
    np.savez("set.npz", *bumps())
    np.save("new.npy", MU)
    cli("fit --run_dir run --data.inputs set.npz:arr_0 --data.outputs set.npz:arr_1 --trainer.max_steps 5")
    Path("set.npz").unlink()
    cli("predict --ckpt_path run/checkpoints/last.ckpt --inputs new.npy --out found.npz")
    expected = load("run/surrogate.pt").predict(MU)
    assert all(np.array_equal(np.load("found.npz")[key], getattr(expected, key)) for key in ("value", "bound"))


def test_changed_weights_are_calibrated_anew():
    model = seeded(DLROM, 3)
    model.trainer.save_checkpoint("last.ckpt")
    before, loaded = np.median(model.surrogate().predict(MU).bound), DLROM.load_from_checkpoint("last.ckpt")
    for each in (model, loaded):
        each.codec.to_solution.bias += 1
    assert np.median(model.surrogate().predict(MU).bound) > 5 * before
    with pytest.raises(InputError, match="changed since the fit"):
        loaded.surrogate()


@pytest.mark.parametrize("workflow", [compare, partial(study, latent_dims=[1, 2, 3])], ids=["compare", "study"])
def test_each_model_of_a_workflow_gets_fresh_callbacks(workflow):
    # No change is ever large enough, so a fresh callback stops at the third validation.
    stopping = EarlyStopping("val/autoencoder/normalized", min_delta=9, patience=2)
    options = {"max_steps": 40, "val_check_interval": 2, "callbacks": [stopping], "enable_progress_bar": False}
    workflow(DLROM(3), bump_data(), Run("run", options, "disabled"))
    steps = [torch.load(path, weights_only=True)["global_step"] for path in Path("run/checkpoints").iterdir()]
    assert steps == [6, 6, 6]


def test_study_reads_no_test_snapshot():
    results = []
    for scale in (1, 50):
        torch.manual_seed(0)
        data, run = ArrayDataModule(*bumps(), MU, scale * U), Run(f"{scale}", {"max_steps": 3}, "disabled")
        results.append(study(DLROM(), data, run, [1, 2]))
    assert all(results[0][key] == results[1][key] for key in ("pod", "autoencoders"))


class Sine(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


@dataclass
class Waves(Family):
    width: int = 16

    def build(self, task):
        transform, features = task.features()
        return ReducedMap(
            transform, nn.Sequential(Sine(features.size, self.width), nn.Linear(self.width, task.latent_dim))
        )


def test_a_family_from_outside_the_library_fits_resumes_and_loads():
    np.savez("set.npz", *bumps())
    family = "--model.architecture.family tests.test_extending.Waves --model.architecture.family.width 24"
    cli(f"fit --run_dir run --data.inputs set.npz:arr_0 --data.outputs set.npz:arr_1 --model.steps 300 {family}")
    cli("fit --run_dir more --ckpt_path run/checkpoints/last.ckpt --model.steps 310")
    model = DLROM.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert (model.architecture.family, read_json("more/metrics.json")["steps"]) == (Waves(24), 310)
    assert error(model) < 0.05
    assert np.array_equal(load("run/surrogate.pt", [Sine])(MU, check=False), model.surrogate()(MU, check=False))


def test_every_choice_is_printed_and_saved_and_its_option_sets_it(capsys):
    u = bumps()[1]
    np.savez("set.npz", u, u**2)
    fit = "fit --data.inputs set.npz:arr_0 --data.outputs set.npz:arr_1 --model.steps 2 --run_dir"
    cli(f"{fit} auto")
    cli(f"{fit} given --model.latent_dim 8")
    choices = read_json("auto/metrics.json")["choices"] | read_json("given/metrics.json")["choices"]
    printed = capsys.readouterr().err
    assert {"latent_dim", "reduced_map", "input_rank", "output_rank", "width", "lr", "kernel"} < set(choices)
    assert all(f"; {choice['reason']} ({choice['option']})" in printed for choice in choices.values())

    others = {
        "latent_dim": 5, "reduced_map": "Dense", "log_amplitude": False, "centred_basis": False, "output_rank": 7,
        "autoencoder": "closure", "input_logarithm": True, "input_rank": 6, "input_whitening": True, "width": 9,
        "lr": 0.001, "weight_decay": 0.3, "batch_size": 5, "threads": 1, "kernel": False,
    }  # fmt: skip
    cli(
        f"{fit} set "
        + " ".join(f"{choices[name]['option']} {value}" for name, value in others.items())
        + " --model.architecture.fall_back false"
    )
    left = read_json("set/metrics.json")["choices"]
    assert [name for name, choice in left.items() if choice["option"].startswith("--model")] == ["optimizer"]
    model = DLROM.load_from_checkpoint("set/checkpoints/last.ckpt")
    assert model.codec.from_input(torch.from_numpy(u)).shape == (120, 6)
    assert model.codec.from_solution(torch.from_numpy(u)).shape == (120, 7)
    assert not model.codec.offset.any()


def test_preparing_needs_no_trainer_and_no_model():
    prepared = Compressed().prepare(bump_data().load(), 3, torch.float32)
    assert prepared.networks.phi(prepared.codec.from_input(torch.from_numpy(MU))).shape == (300, 3)
    assert prepared.choices["reduced_map"].value == "dense"
