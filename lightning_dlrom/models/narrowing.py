"""The last stage of a fit whose n is "auto": blends network and kernel, and keeps as few modes as lose nothing."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.coordinates import some_rows
from lightning_dlrom.assessment.scores import score, sizes, terms
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.models.features import stacked
from lightning_dlrom.models.finishing import CENTRES, SHARES
from lightning_dlrom.models.held_out import is_within_chance, network_errors
from lightning_dlrom.models.kernel_fit import KernelFit
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.spanning import Span, wide_enough
from lightning_dlrom.nn.dense import Chart, InverseChart
from lightning_dlrom.nn.kernels import Corrected, KernelSum
from lightning_dlrom.nn.networks import Narrowed, PhysicalNetworks, in_turn
from lightning_dlrom.reduction import Basis, is_best_centred
from lightning_dlrom.snapshots import Snapshots, Split
from lightning_dlrom.spaces import Array, Indices

# n is the smallest at which the validation error is within this factor of that with all modes. An independent error
# of the share UNNOTICED adds half as much.
NEAR_LEAST, UNNOTICED = 1.02, 0.14
# Network and kernel together cost more in a query than either, so they must leave at most this share of its error.
BLEND_WORTHWHILE = 0.95
# Where neither is far behind, a blend may leave as little as this share of the better one's error.
BLEND_GAIN = 0.1
# A blend needs the network's answer to each snapshot. If those are dear, it is not tried for a network that leaves
# less than this share of the kernel's error.
FAR_BEHIND = 0.25
# If even the widest basis leaves this factor more error than the network's own answers, those pass whole.
CAPPED = 1.15
# A validation split below this share of the training split would add nothing that could be measured.
WORTH_JOINING = 0.04

Pairs = Iterable[tuple[Array, Array]]


@dataclass(frozen=True)
class _Blend:
    """φ = share · (the network's code) + kernel(what that misses), if there is a kernel."""

    share: float
    with_kernel: bool

    @property
    def name(self) -> str:
        return "network and kernel" if self.share and self.with_kernel else "kernel" if self.with_kernel else "network"


class _Regression:
    """The codes of the true solutions and of a network's answers in one basis, with the kernel regressions of both.

    Args:
        pairs: Blocks of the snapshots that are the kernel's centres.
        count: How many those are.
        basis: Of the solutions.
        kernel: None for no regression.
        amplitude: Whether the first code is a log-amplitude.
        network: Maps flat inputs to flat solutions; None for none.
    """

    def __init__(
        self,
        pairs: Pairs,
        count: int,
        basis: Basis,
        kernel: KernelFit | None,
        amplitude: bool,
        network: nn.Module | None,
    ) -> None:
        self.basis, self.kernel, self.network, self.analysis = basis, kernel, network, basis.analysis(torch.float64)
        y, *others = stacked((self._columns(mu, u, for_kernel=True) for mu, u in pairs), count)
        self.chart = Chart(y, amplitude)
        self.regression: KernelSum | None = None
        if kernel is not None:
            # Regression is linear in its targets, so these two fits give the kernel for every share of the network.
            self.regression = kernel.regression(
                others[0], y, torch.cat([self.chart(c) for c in (y, *others[1:])], dim=1)
            )

    def _columns(self, mu: Array, u: Array, for_kernel: bool = False) -> list[Tensor]:
        """The solutions' coefficients; then any features of the kernel, and any coefficients of the network."""
        inputs, columns = torch.from_numpy(mu), [self.analysis(torch.from_numpy(u))]
        if self.kernel is not None:
            columns.append(self.kernel.to_features(inputs).double())
        if self.network is not None and (self.kernel is not None or not for_kernel):
            columns.append(self.analysis(self.network(inputs)))
        return columns

    def errors(self, snapshots: Snapshots, blends: list[_Blend], floor: float) -> dict[_Blend, Array]:
        """The terms of each blend's validation score, with a row for n = 1, 2, … and a column for each sample."""
        outputs, rank = snapshots.outputs, self.basis.rank
        y, *others = stacked((self._columns(*pair) for pair in snapshots.blocks("val")), snapshots.count("val"))
        norms, missed = np.hstack(
            [(sizes(outputs, u), sizes(outputs, u - self.basis.project(u))) for u in outputs.blocks("val")]
        )
        of_network = 0.0 if self.network is None else self.chart(others[-1])
        fitted = None if self.regression is None else self.regression(others[0])
        beyond = y.square().sum(dim=1, keepdim=True) - y.square().cumsum(dim=1)
        found = {}
        for blend in blends:
            codes = blend.share * of_network
            if blend.with_kernel and fitted is not None:
                codes = codes + fitted[:, :rank] - blend.share * fitted[:, -rank:]
            squares = (InverseChart(self.chart)(codes) - y).square().cumsum(dim=1) + beyond.clamp_min(0)
            found[blend] = np.nan_to_num(
                terms(np.hypot(squares.sqrt().T.numpy(), missed), norms, floor), nan=np.inf, posinf=np.inf
            )
        return found

    def networks(self, blend: _Blend, n: int, dtype: torch.dtype) -> PhysicalNetworks:
        """Ψ′, Ψ and φ of a blend, on the first n modes."""
        basis, chart = self.basis.truncated(n), copy.deepcopy(self.chart)
        chart.centre, chart.scale = chart.centre[:n].to(dtype), chart.scale[:n].to(dtype)
        encoder = nn.Sequential(basis.analysis(dtype), chart)
        phi: nn.Module = nn.Identity() if self.network is None else in_turn(self.network, encoder)
        if blend.with_kernel and self.kernel is not None and self.regression is not None:
            kernel, rank = copy.copy(self.regression), self.basis.rank
            kernel._buffers = dict(kernel._buffers)
            for name in ("weights", "linear", "bias"):
                if (both := getattr(kernel, name)) is not None:
                    setattr(kernel, name, both[..., :n] - blend.share * both[..., -rank:][..., :n])
            correction = in_turn(self.kernel.to_features, kernel)
            phi = Corrected(phi, blend.share, correction) if blend.share else correction
        return PhysicalNetworks(phi, encoder, nn.Sequential(InverseChart(chart), basis.synthesis(dtype)), n)


def narrowed(
    snapshots: Snapshots,
    trained: PhysicalNetworks,
    kernel: KernelFit | None,
    refined: Callable[[], PhysicalNetworks],
    floor: float,
    dtype: torch.dtype,
    plan: Plan,
) -> tuple[Narrowed, Choices]:
    """Choose the blend and n on validation, and then let the validation split join the training split.

    Args:
        snapshots: The set. Only its training and validation splits are read.
        trained: The networks after training, on the CPU. Their autoencoder is wide, or the identity.
        kernel: The tuned kernel; None if the user wants none.
        refined: Gives the networks after a further training on both splits.
        floor: Of the loss.
        dtype: Of the networks.
        plan: Says whether they were trained, and what their answers cost.

    Returns:
        The networks before and after the validation split has joined, and the choices made.
    """
    alone = score(*network_errors(trained.chain(), snapshots, snapshots.outputs), floor)
    of_kernel = np.inf if kernel is None else kernel.score(floor, 1)
    network = trained.chain() if plan.trains or kernel is None else None
    is_far_ahead, answers = alone < FAR_BEHIND * of_kernel, plan.affordable_answers
    if is_far_ahead and snapshots.count("train") > answers:
        kernel = None
    amplitude = kernel is not None and kernel.amplitude
    within_reach = min(alone, of_kernel) * (1.0 if is_far_ahead or network is None else BLEND_GAIN)
    centred = is_best_centred(snapshots.outputs, amplitude)
    span = wide_enough(snapshots, centred, UNNOTICED * within_reach, network, answers)
    regression = _Regression(*_centres(snapshots, "train"), span.basis, kernel, amplitude, network)

    blends = [_Blend(share, True) for share in (SHARES if network else SHARES[:1])] if kernel else []
    by_sample = regression.errors(snapshots, blends + ([_Blend(1.0, False)] if network else []), floor)
    scores, blend = {blend: errors.mean(axis=1) for blend, errors in by_sample.items()}, _best_blend(by_sample)
    least = scores[blend].min()
    joins = snapshots.count("val") >= WORTH_JOINING * snapshots.inputs.n_augmented
    if network is not None and least > CAPPED * alone:
        result = Narrowed(trained, refined() if joins else None)
        blend, why = _Blend(1.0, False), f"even {span.basis.rank} POD modes would limit the error"
    else:
        n = int(np.argmax(scores[blend] <= NEAR_LEAST * least)) + 1
        result = Narrowed(regression.networks(blend, n, dtype))
        why = f"more would lower the validation error by under {NEAR_LEAST - 1:.0%}"
        if joins and (blend.share or snapshots.inputs.n_augmented + snapshots.count("val") <= CENTRES[-1]):
            further = refined().chain() if blend.share else None
            result.final = _joined(snapshots, span, n, blend, kernel, further, dtype)
    errors = ", ".join(f"{name} {value:.3g}" for name, value in _least_by_name(scores).items())
    return result, {
        "latent_dim": Choice((result.final or result.validated).latent_dim, why, "--model.latent_dim"),
        "answered_by": Choice(
            blend.name, f"validation errors as shares of the spread: {errors}", "--model.architecture.kernel"
        ),
    }


def _best_blend(by_sample: dict[_Blend, Array]) -> _Blend:
    """The blend with the least error at its best n; but the kernel alone, unless that gain is beyond chance.

    The network's weights and its share were both picked on the validation split, which flatters them if it is small.
    """
    errors = {blend: rows[rows.mean(axis=1).argmin()] for blend, rows in by_sample.items()}
    best = min(errors, key=lambda b: errors[b].mean() / (BLEND_WORTHWHILE if b.share and b.with_kernel else 1.0))
    alone = _Blend(0.0, True)
    return alone if alone in errors and is_within_chance(errors[alone] - errors[best]) else best


def _least_by_name(scores: dict[_Blend, Array]) -> dict[str, float]:
    ordered = sorted(scores, key=lambda blend: -scores[blend].min())
    return {blend.name: float(scores[blend].min()) for blend in ordered}


def _joined(
    snapshots: Snapshots,
    span: Span,
    n: int,
    blend: _Blend,
    kernel: KernelFit | None,
    network: nn.Module | None,
    dtype: torch.dtype,
) -> PhysicalNetworks:
    """The same blend from the training and validation splits together, with the modes that keep the same tail."""
    outputs = snapshots.outputs
    basis = span.including(outputs.take(outputs.splits["val"]), n + snapshots.count("val"))
    n = min(basis.rank, max(n, int((basis.spectrum.tails > NEAR_LEAST * span.basis.spectrum.tails[n]).sum())))
    amplitude = kernel is not None and kernel.amplitude
    pairs, count = _centres(snapshots, "val", "train")
    regression = _Regression(
        pairs, count, basis.truncated(n), kernel if blend.with_kernel else None, amplitude, network
    )
    return regression.networks(blend, n, dtype)


def _centres(snapshots: Snapshots, *splits: Split) -> tuple[Pairs, int]:
    """As many snapshots of some splits as a kernel can take, in blocks, and their count. Symmetric images come last."""
    inputs, outputs = snapshots.inputs, snapshots.outputs
    rows = np.sort(np.concatenate([inputs.splits[split] for split in splits]))
    rows = rows[some_rows(len(rows), CENTRES[-1])]
    count = min(CENTRES[-1], len(rows) * (1 + len(inputs.symmetries)))

    def blocks(some: Indices) -> Iterator[tuple[Array, Array]]:
        for block in np.array_split(some, 1 + len(some) // snapshots.block_size) if len(some) else []:
            yield inputs.take(block), outputs.take(block)

    def images() -> Iterator[tuple[Array, Array]]:
        for number, (of_input, of_output) in enumerate(zip(inputs.symmetries, outputs.symmetries, strict=True), 1):
            yield from ((of_input(mu), of_output(u)) for mu, u in blocks(rows[: max(0, count - number * len(rows))]))

    return chain(blocks(rows), images()), count
