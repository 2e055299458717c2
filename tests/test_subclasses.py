"""The many ways in which people write subclasses and scripts: each must give what it asks for."""

import copy
import pickle

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import (
    BaseFinetuning,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from lightning_dlrom import DLROM, ArrayDataModule, load
from lightning_dlrom.models.compressed import Compressed
from lightning_dlrom.models.local import LocalMap
from tests.helpers import QUIET, bumps, cli

MU = bumps(30, 16, seed=7)[0]
PAIRS = list(zip(*bumps(120, 16), strict=True))


def data():
    return ArrayDataModule(*bumps(120, 16), batch_size=32)


def fitted(model, epochs=3, start=None, **options):
    torch.manual_seed(0)
    Trainer(max_epochs=epochs, **{**QUIET, **options}).fit(model, data(), ckpt_path=start)
    return model


def answers(model):
    return model.surrogate()(MU, check=False)


def rates_of(model, epochs):
    """The rates of the groups at each optimiser step."""
    rates = []
    note = LambdaCallback(on_before_optimizer_step=lambda t, m, o: rates.append([g["lr"] for g in o.param_groups]))
    fitted(model, epochs, callbacks=[note])
    return np.array(rates)


def pin(model, batch):
    return 30 * model(batch.mu)[:, 0].square().mean()


class InStep(DLROM):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + pin(self, batch)


class InLoss(DLROM):
    def loss_of(self, batch):
        return super().loss_of(batch) + pin(self, batch)


class Manual(DLROM):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss_of(batch))
        self.optimizers().step()


class InManualStep(Manual, InLoss):
    pass


@pytest.mark.parametrize("kind", [InStep, InLoss, InManualStep])
def test_a_term_outside_extra_loss_is_not_undone(kind):
    model = fitted(kind(3), 25, check_val_every_n_epoch=5)
    assert np.abs(answers(model)[:, 0]).mean() < 0.4 * np.abs(bumps(30, 16, seed=7)[1][:, 0]).mean()
    assert (model.choices["weights"].value, model.choices["kernel"].value) == ("last", False)


def test_a_kernel_can_be_insisted_on():
    assert fitted(InStep(3, Compressed(kernel="always"))).choices["kernel"].value


def test_a_step_that_adds_nothing_keeps_the_last_stage():
    class Logging(DLROM):
        def training_step(self, batch, batch_idx):
            self.log("mine", loss := super().training_step(batch, batch_idx))
            return {"loss": loss}

    mine, plain = (fitted(kind(3), accumulate_grad_batches=2) for kind in (Logging, DLROM))
    assert mine.choices["kernel"].value
    assert np.array_equal(answers(mine), answers(plain))


def test_extra_loss_may_log_and_ask_the_trainer():
    class Ramped(DLROM):
        def extra_loss(self, batch):
            self.log("weight", weight := self.current_epoch / self.trainer.max_epochs)
            return weight * (-self(batch.mu)).relu().mean()

    assert fitted(Ramped(3), 4).trainer.callback_metrics["weight"] == 0.75


def test_manual_optimisation_follows_the_default_schedule():
    assert rates_of(Manual(3), 4) == pytest.approx(rates_of(DLROM(3), 4))


def test_an_own_optimiser_can_read_the_planned_rate():
    class Mine(DLROM):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    assert rates_of(model := Mine(3), 1)[0] == [model.plan.lr]


def test_lr_leaves_a_group_its_own_rate():
    def grouped(parameters):
        return torch.optim.Adam([{"params": parameters[:2], "lr": 1e-5}, {"params": parameters[2:]}])

    assert rates_of(DLROM(3, lr=0.02, optimizer=grouped), 1)[0] == pytest.approx([1e-5, 0.02])


def test_fine_tuning_freezes_a_network_and_adds_it_later():
    class LateDecoder(BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.networks.decoder)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.networks.decoder, optimizer, lr=1e-4)

    model = fitted(DLROM(3, schedule="constant"), 12, callbacks=[LateDecoder()])
    assert [group["lr"] for group in model.trainer.optimizers[0].param_groups] == [model.plan.lr, 1e-4]


@pytest.mark.parametrize("make", [lambda: StochasticWeightAveraging(0.05, 2, 1, device=None), WeightAveraging])
@pytest.mark.parametrize("from_model", [False, True])
def test_averaged_weights_are_the_result(make, from_model):
    class Mine(DLROM):
        def configure_callbacks(self):
            return [averaging] if from_model else []

    averaging = make()
    model = fitted(Mine(3), 6, callbacks=[] if from_model else [averaging])
    averaged = list(averaging._average_model.parameters())
    assert all(torch.equal(*pair) for pair in zip(averaged, model.parameters(), strict=True))
    model.trainer.save_checkpoint("last.ckpt")
    assert np.array_equal(answers(DLROM.load_from_checkpoint("last.ckpt")), answers(model))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_monitor_s_checkpoint_holds_the_weights_that_it_picked_and_is_finished(weights_only):
    seen = {}

    class Mine(DLROM):
        def on_validation_epoch_end(self):
            self.log("distance", abs(self.current_epoch - 2.0))
            seen[self.current_epoch] = self.weights()

        def validation_score(self):
            return -super().validation_score()  # So the model's own best weights are other ones.

    picker = ModelCheckpoint("picked", monitor="distance", save_weights_only=weights_only)
    model = fitted(Mine(3), 5, callbacks=[picker], enable_checkpointing=True)
    picked = DLROM.load_from_checkpoint(picker.best_model_path)
    assert all(torch.equal(x, seen[2][name]) for name, x in picked.weights().items())
    assert picked.choices["kernel"].value
    assert np.isfinite(picked.surrogate().predict(MU).bound).any()
    if not weights_only:
        options = {"callbacks": [ModelCheckpoint("more", monitor="distance")], "enable_checkpointing": True}
        last = seen[4]
        resumed = fitted(Mine(3), 5, picker.best_model_path, **options)
        assert all(torch.equal(x, seen[4][name]) for name, x in last.items())
        assert np.array_equal(answers(resumed), answers(model))


def test_a_fitted_model_can_be_copied_and_pickled():
    model, fresh = fitted(DLROM(3)), DLROM(3)
    torch.save(model.state_dict(), "state.pt")
    fresh.load_state_dict(torch.load("state.pt", weights_only=True))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh):
        assert np.array_equal(answers(other), answers(model))


def test_arguments_that_pass_through_star_args_are_restored():
    class Mine(DLROM):
        def __init__(self, *args, weight=1.0, **kwargs):
            super().__init__(*args, lr=0.002, **kwargs)
            self.save_hyperparameters("weight")

    fitted(Mine(2, Compressed(width=9), weight=3.0), 1).trainer.save_checkpoint("last.ckpt")
    again = Mine.load_from_checkpoint("last.ckpt")
    assert (again.requested_dim, again.architecture.width, again.hparams.weight, again.lr) == (2, 9, 3.0, 0.002)


def test_a_forward_is_saved_without_the_model_s_metrics():
    class Mine(DLROM):
        def configure_model(self):
            self.head, self.mse = nn.Linear(16, 16), MeanSquaredError()

        def forward(self, mu):
            return self.head(super().forward(mu))

        def validation_step(self, batch, batch_idx):
            self.log("mse", self.mse(self(batch.mu), batch.u))

    model = fitted(Mine(3))
    model.surrogate().save("rom.pt")
    assert np.array_equal(load("rom.pt", [Mine])(MU, check=False), answers(model))


def test_a_model_s_own_loaders_may_rest_on_its_setup():
    class Mine(DLROM):
        setups = 0

        def setup(self, stage):
            self.pairs, self.setups = PAIRS, self.setups + 1

        def train_dataloader(self):
            return DataLoader(self.pairs[:100], 16, shuffle=True)

        def val_dataloader(self):
            return [DataLoader(self.pairs[100:110], 16), DataLoader(self.pairs[110:], 16)]

    Trainer(max_epochs=1, **QUIET).fit(model := Mine(3))
    assert (model.setups, model.snapshots.count("val"), model.steps_taken > 0) == (1, 20, True)


def test_the_loaders_of_a_datamodule_train_as_it_does():
    torch.manual_seed(0)
    model, given = DLROM(3), data()
    Trainer(max_epochs=3, **QUIET).fit(model, given.train_dataloader(), given.val_dataloader())
    assert np.array_equal(answers(model), answers(fitted(DLROM(3))))


def test_a_loader_of_scalar_inputs_is_predicted():
    model, loader = DLROM(1), DataLoader([(t, np.sin(t * np.arange(9))) for t in np.linspace(0.1, 1, 64)], 16)
    Trainer(max_epochs=1, **QUIET).fit(model, loader)
    assert Trainer(**QUIET).predict(model, loader)[0].shape == (16, 9)


def test_validate_before_fit():
    model, given, trainer = DLROM(3), data(), Trainer(max_epochs=3, **QUIET)
    before = trainer.validate(model, given, verbose=False)[0]["val/rom/relative"]
    assert model.networks.training
    trainer.fit(model, given)
    assert trainer.validate(model, given, verbose=False)[0]["val/rom/relative"] < 0.5 * before


def test_a_local_map_s_fields_are_options():
    u = bumps(80, 16)[1]
    np.savez("set.npz", u, u**2)
    files = "--data.inputs set.npz:arr_0 --data.outputs set.npz:arr_1"
    cli(f"fit --run_dir run {files} --model.latent_dim 3 --model.steps 1 --model.architecture.local.width 8")
    assert DLROM.load_from_checkpoint("run/checkpoints/last.ckpt").architecture.local == LocalMap(width=8)
