"""The last stage of a DL-ROM's fit: closed-form steps, each taken only if validation gains."""

import torch
from torch import Tensor, nn

from lightning_dlrom.assessment.errors import Approximation, is_worse, on_arrays
from lightning_dlrom.choices import Choice, Choices
from lightning_dlrom.models.kernel_tuning import by_gradients
from lightning_dlrom.models.loss import TINY, Scales
from lightning_dlrom.models.plan import Plan
from lightning_dlrom.models.preparation import Encoded, EncodedSet
from lightning_dlrom.nn.kernels import KernelSum
from lightning_dlrom.nn.networks import Codec, Finish, Networks

# Few centres are quick to fit and to query, and will do if they come within NEAR of the autoencoder's own
# error. The larger number takes seconds.
CENTRES, NEAR = (400, 4096), 1.05
# The shares of φ that are tried beside the kernel, from none of it to all.
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
# How many numbers stand for a solution when the kernel is tuned. Set on Darcy's validation split.
STATES = 48
# Rows that φ maps at a time, which keeps a local map's memory small.
BLOCK = 64
# The step of a finite difference in a latent number, as a share of its spread: small, yet far above round-off.
DIFFERENCE_STEP = 0.1


def finish(
    networks: Networks, codec: Codec, data: EncodedSet, scales: Scales, plan: Plan
) -> tuple[Finish | None, Choices]:
    """Go back to POD if training has made the autoencoder worse, and then correct φ with a kernel.

    Args:
        networks: Trained, on the CPU.
        codec: Their fixed maps, on the CPU.
        data: The snapshots.
        scales: Of the loss.
        plan: Says what a kernel may see, and what it must gain.

    Returns:
        What changes, if anything does, and the choices made.
    """
    choices: Choices = {}
    steps = Finish()
    if codec.projection is not None:
        linear = Finish(projected=True).applied_to(networks, codec)
        if is_worse(data.snapshots, *(_reconstruction(each, codec, data.dtype) for each in (networks, linear))):
            steps.projected = True
            why = "the trained one is worse on validation"
            choices["saved_autoencoder"] = Choice("POD", why, "--model.architecture.fall_back")
    if plan.kernel_features:
        train, val = data.split("train"), data.split("val")
        kernel, share, why = kernel_correction(steps.applied_to(networks, codec), train, val, scales, plan)
        steps = Finish(steps.projected, kernel, share)
        choices["kernel"] = Choice(kernel is not None, why, "--model.architecture.kernel")
    return steps if steps.projected or steps.kernel is not None else None, choices


def _reconstruction(networks: Networks, codec: Codec, dtype: torch.dtype) -> Approximation:
    """u ↦ Ψ(Ψ′(u)) in physical units."""
    apply = on_arrays(lambda u: codec.to_solution(networks.decoder(networks.encoder(codec.from_solution(u).to(dtype)))))
    return lambda mu, u: apply(u)


def kernel_correction(
    networks: Networks, train: Encoded, val: Encoded, scales: Scales, plan: Plan
) -> tuple[KernelSum | None, float, str]:
    """The share s and the kernel regression k of Ψ′(u) − sφ(μ) for which sφ + k is best on validation.

    Args:
        networks: Trained, on the CPU.
        train: The snapshots that k is fitted to.
        val: Those that choose s and the number of centres.
        scales: Of the loss.
        plan: Says what k may see, and what it must gain.

    Returns:
        k, or None if φ alone is nearly as good; s; and the reason.
    """

    def error(codes: Tensor) -> float:
        squared = networks.squared_norm(networks.decoder(codes.to(val.y)) - val.y) + val.outside
        return float(scales.term(squared, val.sizes[:, 0], relative=True).nan_to_num(torch.inf))

    n, mapped = networks.latent_dim, _mapped(networks, val.x)
    alone, limit = error(mapped), error(networks.encoder(val.y))
    wanted = plan.kernel_worthwhile * alone
    if limit >= wanted:
        return None, 1.0, "the autoencoder limits the error"

    shuffled = torch.randperm(len(train.y), generator=torch.Generator().manual_seed(0))
    for count in sorted({min(len(shuffled), size) for size in CENTRES}):
        trials = []
        for fit in _regressions(networks, train.x[shuffled[:count]], train.y[shuffled[:count]], plan):
            # Regression is linear in its targets, so the fits of Ψ′(u) and of φ(μ) give k for every s.
            of_codes, of_phi = fit(val.x.double()).split(n, dim=1)[:2]
            trials += [(error(of_codes + share * (mapped - of_phi)), share, fit) for share in SHARES]
        lowest, share, fit = min(trials, key=lambda trial: trial[0])
        if lowest < min(NEAR * limit, wanted):
            break
    if not lowest < wanted:
        return None, 1.0, f"it would not lower the validation error by {1 - plan.kernel_worthwhile:.0%}"
    fit.weights, fit.linear = (m[:, :n] - share * m[:, n : 2 * n] for m in (fit.weights, fit.linear))
    return fit, share, f"on {count} snapshots it lowers the validation error by {1 - lowest / alone:.0%}"


def _mapped(networks: Networks, x: Tensor) -> Tensor:
    return torch.cat([networks.phi(block) for block in x.split(BLOCK)]).double()


def _regressions(networks: Networks, x: Tensor, y: Tensor, plan: Plan) -> list[KernelSum]:
    """Kernel regressions on the leading features. The first n values of each fit Ψ′(u), and the next n fit φ(μ)."""
    codes = networks.encoder(y)
    features, states = x[:, : plan.kernel_features].double(), _states(networks.decoder, codes)
    kernel, targets = by_gradients(features, states), torch.cat([codes.double(), _mapped(networks, x)], dim=1)
    plain = kernel.fit(features, torch.cat([targets, states], dim=1))
    if not plan.kernel_bilinear:
        return [plain]
    weights, linear = (matrix[:, targets.shape[1] :] for matrix in (plain.weights, plain.linear))
    of_states = KernelSum(plain.metric, features, weights, linear)
    return [plain, kernel.fit_bilinear(of_states, features, states, targets)]


def _states(decoder: nn.Module, codes: Tensor) -> Tensor:
    """A few numbers for each code, whose distances are about those between the solutions."""
    # How far the solution moves along each latent number, by finite differences.
    centre, steps = codes.mean(dim=0, keepdim=True), DIFFERENCE_STEP * codes.std(dim=0, correction=0) + TINY**0.5
    moves = (decoder(centre + torch.diag(steps)) - decoder(centre)).norm(dim=1) / steps
    states = ((codes - centre) * moves).double()
    return states @ torch.linalg.eigh(states.T @ states).eigenvectors[:, -STATES:]
