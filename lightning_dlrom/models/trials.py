"""Short trainings that tell which candidate will be best after a long one (successive halving)."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.assessment.scores import score
from lightning_dlrom.models.held_out import CLEAR_GAIN, folds, network_errors
from lightning_dlrom.models.kernel_fit import KernelFit
from lightning_dlrom.models.loss import Loss, Scales
from lightning_dlrom.models.plan import Plan, planned_seconds
from lightning_dlrom.models.preparation import Encoded, EncodedSet, Prepared
from lightning_dlrom.nn.networks import Networks, PhysicalNetworks
from lightning_dlrom.snapshots import Snapshots
from lightning_dlrom.spaces import Array
from lightning_dlrom.training.limits import Limits
from lightning_dlrom.training.schedule import WARM_UP
from lightning_dlrom.training.threads import cpu_settings

log = logging.getLogger(__name__)

# Each round's length, as a share of the main training's, and how many candidates it leaves.
ROUNDS = ((0.02, 4), (0.04, 2), (0.08, 2))
# The length of a further round, which the last two play unless one is clearly ahead.
PLAY_OFF = 0.12
# No error has been seen to fall faster than this power of the steps. A round that leaves this share gained little.
FASTEST_POWER, STALLED = 1.25, 0.8
# Networks are compared on so many held-out cases, in at most so many folds.
CASES, FOLDS = 10, 3
# The most training snapshots that a trial reads. It has time for few passes over even these.
MOST_SNAPSHOTS = 2048
# Trials stop once they have taken this share of the Trainer's `max_time`, however slow the machine.
MOST_OF_TIME = 0.4


def train_briefly(networks: Networks, data: Encoded, plan: Plan, loss: Loss, scales: Scales, steps: int) -> None:
    """Train networks on the CPU without a Trainer, at a rate that falls from the plan's to zero."""
    optimizer = plan.optimizer([parameter for parameter in networks.parameters() if parameter.requires_grad])
    networks.train()
    with torch.enable_grad(), cpu_settings(1 if plan.single_thread else None):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = plan.lr * min(1.0, (step + 1) / WARM_UP) * (1 - step / steps)
            rows = torch.randperm(len(data.x))[: plan.batch_size]
            batch = Encoded(*(column.index_select(0, rows) for column in data))
            rom, autoencoder, mismatch = networks(batch.x, batch.y)
            optimizer.zero_grad()
            loss.total(networks, batch, (rom + batch.outside, autoencoder + batch.outside, mismatch), scales).backward()
            optimizer.step()
    optimizer.zero_grad()


@dataclass
class Partner:
    """The kernel that will correct the winner. A network that is worse alone may still know what the kernel cannot.

    Attributes:
        kernel: As tuned.
        score: Its own held-out error.
    """

    kernel: KernelFit
    score: float
    _shares: dict[int, Tensor] = field(default_factory=dict)

    def errors(self, networks: Networks, data: EncodedSet, fold: int) -> tuple[Array, Array]:
        """‖e‖ and ‖u‖ on a fold's validation split, once the kernel has regressed what the networks miss."""
        if fold not in self._shares:
            self._shares[fold] = self.kernel.shares(data.snapshots)
        train, val = data.split("train"), data.split("val")
        with torch.no_grad():
            known, missed = ((networks.decoder(networks.phi(each.x)) - each.y).double() for each in (train, val))
        left = (missed - self._shares[fold] @ known).square().sum(dim=1) + val.outside
        return left.sqrt().numpy(), val.sizes[:, 0].double().numpy()


@dataclass
class Trial:
    """A candidate in training.

    Attributes:
        name: What runs call it.
        folds: The snapshots of each fold, and the candidate as prepared from them. The first is the set itself.
        length: The steps that it would get if it won.
        steps: Those that it has had by the end of each round.
        scores: Its held-out error after each round; together with the kernel, if only that beats the kernel.
    """

    name: str
    folds: list[tuple[Snapshots, Prepared]]
    length: float
    steps: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    _data: list[EncodedSet] = field(default_factory=list)

    @property
    def prepared(self) -> Prepared:
        """The candidate for the set itself, with the weights that the trial has reached."""
        return self.folds[0][1]

    def run(self, steps: int, loss: Loss, partner: Partner | None = None) -> None:
        """One round in each fold."""
        self._data = self._data or [_encoded(snapshots, prepared) for snapshots, prepared in self.folds]
        measured, trained = [], []
        for (snapshots, prepared), data in zip(self.folds, self._data, strict=True):
            networks = prepared.networks
            assert isinstance(networks, Networks)
            train_briefly(networks, data.split("train"), prepared.plan, loss, data.scales(loss), steps)
            network = PhysicalNetworks.of(networks.eval(), prepared.codec).chain()
            measured.append(network_errors(network, snapshots, self.folds[0][0].outputs))
            trained.append((networks, data))
        errors, norms = np.hstack(measured)
        error = score(errors, norms, loss.floor)

        is_affordable = len(self._data[0].split("train").x) <= self.prepared.plan.affordable_answers
        if partner is not None and error > CLEAR_GAIN * partner.score and is_affordable:
            errors, norms = np.hstack([partner.errors(*each, fold) for fold, each in enumerate(trained)])
            together = score(errors, norms, loss.floor)
            error = together if together < CLEAR_GAIN * partner.score else error
        for networks, _ in trained:
            networks.train()
        self.steps.append(steps + sum(self.steps[-1:]))
        self.scores.append(error)

    @property
    def gain(self) -> float:
        """The share of its error that the last round left; 1 if there is none to compare with."""
        return (
            min(1.0, self.scores[-1] / self.scores[-2])
            if len(self.scores) > 1 and 0 < self.scores[-2] < math.inf
            else 1.0
        )

    @property
    def forecast(self) -> float:
        """The error if the last round's gain comes once more. Trials rank by it, so a slow starter has its chance."""
        return self.scores[-1] * self.gain

    @property
    def hope(self) -> float:
        """The error after the main training, if it keeps falling as the same power of the steps; 0 until known."""
        if len(self.scores) < 2:
            return 0.0
        power = -math.log(max(self.gain, 1e-300)) / math.log(self.steps[-1] / self.steps[-2])
        return self.scores[-1] * min(1.0, self.steps[-1] / self.length) ** min(power, FASTEST_POWER)

    def is_clearly_ahead_of(self, other: "Trial") -> bool:
        """Whether its forecast is clearly better, and it is no worse now or by its trend to the end of training."""
        leads = self.scores[-1] <= other.scores[-1] and self.hope <= other.hope
        return leads and self.forecast <= CLEAR_GAIN * other.forecast

    def adds_nothing_to(self, partner: Partner | None) -> bool:
        """Whether it has stopped gaining, and is no better than the kernel, alone or with it."""
        has_stalled = len(self.scores) > 1 and self.gain > STALLED
        return partner is not None and has_stalled and self.scores[-1] > CLEAR_GAIN * partner.score


def _encoded(snapshots: Snapshots, prepared: Prepared) -> EncodedSet:
    train = snapshots.inputs.splits["train"]
    if snapshots.inputs.n_augmented > MOST_SNAPSHOTS:
        snapshots = snapshots.with_splits(symmetries=False, train=train[some_rows(len(train), MOST_SNAPSHOTS)])
    return EncodedSet(snapshots, prepared.codec, next(prepared.networks.parameters()).dtype)


def fold_sets(snapshots: Snapshots) -> list[Snapshots]:
    """The set itself, and if its validation split is small, the same with other folds held out."""
    splits = snapshots.inputs.splits
    both = np.union1d(splits["train"], splits["val"])
    others = folds(snapshots, CASES, FOLDS)[1:]
    return [snapshots, *(snapshots.with_splits(train=np.setdiff1d(both, held), val=held) for held in others)]


def has_time(snapshots: Snapshots, limits: Limits) -> bool:
    """Whether the limits leave room for even the longest round of a typical network."""
    return _round_steps(ROUNDS[-1][0], Plan(batch_size=1), snapshots, limits, 1) >= WARM_UP


def _round_steps(share: float, plan: Plan, snapshots: Snapshots, limits: Limits, folds: int) -> int:
    """All candidates get the same seconds, or the same steps if those are what the user has limited."""
    seconds = min(planned_seconds(snapshots), limits.seconds)
    most = min(seconds / plan.step_seconds, limits.most_steps(snapshots.inputs.n_augmented, plan.batch_size))
    return min(int(share * most / folds), plan.steps)


def _is_undecided(running: list[Trial]) -> bool:
    """Whether two are left, of which the first may not be the better."""
    return len(running) == 2 and bool(running[0].scores) and not running[0].is_clearly_ahead_of(running[1])


def race(
    candidates: Mapping[str, Callable[[Snapshots], Prepared]],
    sets: list[Snapshots],
    loss: Loss,
    limits: Limits,
    to_beat: float,
    partner: Partner | None = None,
) -> tuple[Trial | None, list[Trial]]:
    """Train the candidates in rounds of growing length, and drop the worse ones after each.

    Lengths are steps that are reckoned from each network's size, not measured seconds, so a seed fixes the result.

    Args:
        candidates: By name, what prepares each from a set.
        sets: From `fold_sets`.
        loss: What they train on.
        limits: The Trainer's.
        to_beat: A candidate that cannot reach this score is dropped.
        partner: The kernel that will correct the winner, if any.

    Returns:
        The winner, unless all were dropped or none ran; and the trials that ran, with the best first.
    """
    snapshots, start, trials = sets[0], time.perf_counter(), []
    for name, prepare in candidates.items():
        prepared = [(each, prepare(each)) for each in sets]
        plan = prepared[0][1].plan
        length = min(
            limits.most_steps(snapshots.inputs.n_augmented, plan.batch_size), limits.seconds / plan.step_seconds
        )
        trials.append(Trial(name, prepared, max(1, length if length < math.inf else plan.steps)))

    running, dropped = trials, list[Trial]()
    entrants = [len(trials), *(min(len(trials), left) for _, left in ROUNDS[:-1])]
    total = sum(share * count for (share, _), count in zip(ROUNDS, entrants, strict=True))
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(desc="Trials", total=total, bar_format=layout, disable=not log.isEnabledFor(logging.INFO)) as bar:
        for share, left in (*ROUNDS, (PLAY_OFF, 1)):
            if share == PLAY_OFF and not _is_undecided(running):
                break
            steps = [_round_steps(share, each.prepared.plan, snapshots, limits, len(sets)) for each in running]
            if time.perf_counter() - start > MOST_OF_TIME * limits.seconds or not running:
                break
            if max(steps) < WARM_UP or min(steps) < 1:
                continue
            for trial, count in zip(running, steps, strict=True):
                bar.set_postfix_str(trial.name)
                trial.run(count, loss, partner)
                bar.update(min(share, total - bar.n))
            running = sorted(running, key=lambda trial: trial.forecast)
            least = min(to_beat, *(trial.scores[-1] for trial in running))
            kept = [trial for trial in running if trial.hope <= least and not trial.adds_nothing_to(partner)][:left]
            running, dropped = kept, [trial for trial in running if not any(trial is k for k in kept)] + dropped
        bar.update(total - bar.n)
    winner = running[0] if running and running[0].scores else None
    return winner, [trial for trial in (*running, *dropped) if trial.scores]
