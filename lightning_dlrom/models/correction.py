"""The closed-form last step of a fit: kernel regression on what the reduced map gets wrong."""

import logging

import torch
from torch import Tensor, nn

from lightning_dlrom.models.regression import tuned
from lightning_dlrom.nn.kernels import Corrected, KernelSum
from lightning_dlrom.nn.networks import Networks

log = logging.getLogger(__name__)

CENTRES = (400, 4096)
STATES = 48
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
# What a kernel must bring the validation error down to. It makes a dense map's queries several times dearer.
WORTHWHILE, WORTHWHILE_IF_LOCAL = 0.85, 0.95


def correction(networks: Networks, features: int, train: dict[str, Tensor], val: dict[str, Tensor]) -> Corrected | None:
    """The kernel and the share of φ beside it that are best on validation; None if φ alone is nearly as good.

    Args:
        networks: Trained, on the CPU.
        features: How many of φ's leading inputs the kernel sees.
        train: The encoded training split, on any device.
        val: The encoded validation split, on the CPU.
    """

    def error(codes: Tensor) -> float:
        squared = networks.squared_norm(networks.decoder(codes.to(val["y"])) - val["y"]) + val["outside"]
        return float((squared.sqrt() * val["factors"][:, 0]).mean().nan_to_num(torch.inf))

    held = _mapped(networks, val["mu"])
    plain, limit = error(held), error(networks.encoder(val["y"]))
    wanted = plain * (WORTHWHILE_IF_LOCAL if networks.through_encoder else WORTHWHILE)
    if limit >= wanted:
        return None  # The autoencoder is the limit.

    rows = torch.randperm(len(train["y"]), generator=torch.Generator().manual_seed(0))
    # Few centres are quicker to fit and to query, and will do if they come near the autoencoder's own error.
    for count in sorted({min(len(rows), size) for size in CENTRES}):
        found = []
        for fit in _fits(networks, features, train["mu"][rows[:count]].cpu(), train["y"][rows[:count]].cpu()):
            direct, through = fit(val["mu"].double()).split(held.shape[1], dim=1)[:2]
            found += [(error(direct + share * (held - through)), share, fit) for share in SHARES]
        lowest, share, fit = min(found, key=lambda entry: entry[0])
        if lowest < min(1.05 * limit, wanted):
            break
    if not lowest < wanted:
        return None
    log.info("A kernel on %d snapshots lowers the validation error by %.0f%%.", count, 100 - 100 * lowest / plain)
    n = held.shape[1]
    fit.weights, fit.linear = (m[:, :n] - share * m[:, n : 2 * n] for m in (fit.weights, fit.linear))
    return Corrected(nn.Identity(), share, fit)


def _mapped(networks: Networks, mu: Tensor) -> Tensor:
    return torch.cat([networks.phi(block) for block in mu.split(64)]).double()


def _fits(networks: Networks, features: int, mu: Tensor, y: Tensor) -> list[KernelSum]:
    """Regressions whose values start with the true codes and then φ's. Being linear, they serve every share of φ."""
    codes = networks.encoder(y)
    x, states = mu[:, :features].double(), _states(networks.decoder, codes)
    kernel, targets = tuned(x, states), torch.cat([codes.double(), _mapped(networks, mu)], dim=1)
    plain = kernel.fit(x, torch.cat([targets, states], dim=1))
    if networks.through_encoder:  # A local map has the products of input and solution already.
        return [plain]
    guess = KernelSum(plain.metric, x, *(m[:, targets.shape[1] :] for m in (plain.weights, plain.linear)))
    return [plain, kernel.refit(guess, x, states, targets)]


def _states(decoder: nn.Module, codes: Tensor) -> Tensor:
    """A few numbers for each code, whose distances are about those between the solutions."""
    centre, steps = codes.mean(dim=0, keepdim=True), 0.1 * codes.std(dim=0, correction=0) + 1e-12
    moves = (decoder(centre + torch.diag(steps)) - decoder(centre)).norm(dim=1) / steps
    states = ((codes - centre) * moves).double()
    return states @ torch.linalg.eigh(states.T @ states).eigenvectors[:, -STATES:]
