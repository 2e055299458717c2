"""The SOAP optimiser (Vyas et al. 2024, arXiv:2409.11321), arranged for small networks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

# For so many steps the eigenbases are computed exactly and at every step, since their factors still change quickly.
EXACT_STEPS = 10
# Adam's ε. It is below the usual 1e-8, which would damp the small gradients of a fit that is nearly exact.
EPSILON = 1e-12
# Added to a factor of trace 1, it keeps the basis well defined, and out of denormals, where gradients vanish.
SHIFT = 1e-9


class SOAP(Optimizer):
    """Adam in the eigenbases of GGᵀ and GᵀG, where G is the gradient of a weight matrix.

    On small networks a step costs what it takes to call its operations, so this version makes few
    calls: momentum stays in the rotated basis, and element-wise work is fused over all parameters.

    Args:
        params: What to optimise. Vectors get plain Adam.
        lr: The learning rate.
        betas: Decay of the momentum, and of the second moments and factors.
        weight_decay: Decoupled, as in AdamW, and of matrices only.
        refresh: Steps between updates of the eigenbases.
        max_side: A side of a matrix that is longer than this is not rotated.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 5e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        weight_decay: float = 0.0,
        refresh: int = 20,
        max_side: int = 256,
    ) -> None:
        options = {"betas": tuple(betas), "weight_decay": weight_decay, "refresh": refresh, "max_side": max_side}
        super().__init__(params, {"lr": lr, "step": 0, **options})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                parameters = [p for p in group["params"] if p.grad is not None]
                if parameters:
                    self._step(group, parameters)
        return loss

    def _step(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        group["step"] += 1
        step, (beta1, beta2) = group["step"], group["betas"]
        refresh = step % group["refresh"] == 0 or step < EXACT_STEPS
        states, gradients = [self.state[p] for p in parameters], []
        for parameter, state in zip(parameters, states, strict=True):
            gradient: Any = parameter.grad
            gradient = gradient.flatten(1) if gradient.ndim > 1 else gradient
            if not state:
                _start(state, gradient, group["max_side"])
            # The factors change slowly, so every other gradient is enough for them.
            if refresh or step % 2:
                _accumulate(state, gradient, beta2**2)
            if refresh:
                _refresh(state, exact=step < EXACT_STEPS)
            gradients.append(_rotate(state, gradient))

        means, squares = [s["mean"] for s in states], [s["square"] for s in states]
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, EPSILON)
        directions = torch._foreach_div(means, roots)
        updates = [_rotate_back(s, d).view_as(p) for s, d, p in zip(states, directions, parameters, strict=True)]
        if group["weight_decay"]:
            torch._foreach_mul_([p for p in parameters if p.ndim > 1], 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, updates, alpha=-group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step))


def _start(state: dict[str, Tensor], gradient: Tensor, max_side: int) -> None:
    state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
    if gradient.ndim == 2:
        for side, length in zip(("left", "right"), gradient.shape, strict=True):
            if 1 < length <= max_side:
                state[f"{side}_factor"] = gradient.new_zeros(length, length)
                state[side] = torch.eye(length, dtype=gradient.dtype, device=gradient.device)


def _accumulate(state: dict[str, Tensor], gradient: Tensor, decay: float) -> None:
    if "left" in state:
        state["left_factor"].addmm_(gradient, gradient.T, beta=decay)
    if "right" in state:
        state["right_factor"].addmm_(gradient.T, gradient, beta=decay)


def _rotate(state: dict[str, Tensor], matrix: Tensor) -> Tensor:
    matrix = state["left"].T @ matrix if "left" in state else matrix
    return matrix @ state["right"] if "right" in state else matrix


def _rotate_back(state: dict[str, Tensor], matrix: Tensor) -> Tensor:
    matrix = state["left"] @ matrix if "left" in state else matrix
    return matrix @ state["right"].T if "right" in state else matrix


def _refresh(state: dict[str, Tensor], exact: bool) -> None:
    """Move each basis towards its factor's eigenvectors, and carry the moments along."""
    mean = _rotate_back(state, state["mean"])
    for axis, side in enumerate(("left", "right")):
        if side not in state:
            continue
        old, factor = state[side], state[f"{side}_factor"].nan_to_num(0.0, 0.0, 0.0)
        factor = factor / factor.trace().clamp_min(1e-30) + SHIFT * torch.eye(len(old)).to(old)
        if exact:
            new = torch.linalg.eigh(factor.double()).eigenvectors.flip(1).to(old.dtype)
        else:
            power = factor @ old
            new = torch.linalg.qr(power[:, (old * power).sum(0).argsort(descending=True)]).Q
        overlap = (old.T @ new).square()
        state["square"] = overlap.T @ state["square"] if axis == 0 else state["square"] @ overlap
        state[side] = new.contiguous()
    state["mean"] = _rotate(state, mean)
