"""A trained map from inputs to solutions, with an error bound and a check of its inputs."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dlrom.errors import InputError
from lightning_dlrom.storage import Format
from lightning_dlrom.storage.frozen import freeze, thaw
from lightning_dlrom.surrogate import jacobian
from lightning_dlrom.surrogate.bottleneck import Bottleneck, frozen_bottleneck, thawed_bottleneck
from lightning_dlrom.surrogate.bounds import DEFAULT_LEVEL, Calibration, Prediction, cases_needed
from lightning_dlrom.surrogate.derived import DerivedByName, frozen_derived
from lightning_dlrom.surrogate.law import InputLaw
from lightning_dlrom.surrogate.names import training_names
from lightning_dlrom.surrogate.queries import Queries, Scales
from lightning_dlrom.surrogate.samples import Samples, vectors
from lightning_dlrom.surrogate.saving import save_checked
from lightning_dlrom.surrogate.times import Interpolation

if TYPE_CHECKING:
    from lightning_dlrom.spaces import Space

FORMAT = Format("surrogate", 3)
Part = Literal["network", "phi", "decoder", "encoder"]

# Why a surrogate may lack a bottleneck or a law.
NOT_GIVEN = "it was put together without that."
EARLIER = "an earlier release saved it, and did not store that. Fit again, which solves no cached snapshot again."


class TrustWarning(UserWarning):
    """A prediction that the surrogate cannot vouch for."""


class Surrogate(nn.Module):
    """Call it on one sample or a batch, in physical units and in the shape of the training arrays.

    NumPy in gives NumPy out, and a tensor gives a differentiable tensor. Several named inputs may be
    given as a dict or a data frame. Points that were masked in training are ignored in an input, and NaN in a
    solution. `to`, `double` and `cuda` move all of it. Below, "batch" stands for any leading axes, or none.

    Args:
        network: Maps a batch of flat inputs to flat outputs.
        guard: Maps a batch of flat inputs to whether each is flagged.
        info: Plain values and arrays: "method", "latent_dim", "spaces", "origin" and "calibration".
        error_scale: Maps flat inputs and their predictions to what each bound is a multiple of; None if there is none.
        derived: The surrogates of derived outputs, by name.
        bottleneck: What `latent`, `decode` and `encode` need; or a text that says why there is none.
        law: The stored law of the inputs; or such a text.
    """

    kind: ClassVar[str] = "forward"

    def __init__(
        self,
        network: nn.Module,
        guard: nn.Module,
        info: dict[str, Any],
        error_scale: nn.Module | None = None,
        derived: Mapping[str, "Surrogate"] | None = None,
        bottleneck: Bottleneck | str = NOT_GIVEN,
        law: dict[str, Any] | str = NOT_GIVEN,
    ) -> None:
        super().__init__()
        self.network, self.guard, self.info, self.error_scale = network, guard, info, error_scale
        self.bottleneck, self.stored_law = bottleneck, law
        self._inputs = Samples(info["spaces"][0], "input", training_names(info))
        self._outputs = Samples(info["spaces"][1], "solution")
        self._queries: dict[Hashable, Callable[..., Any]] = {}
        # A ModuleDict would refuse names such as "values" or "u.x".
        self._derived_names, self._derived = list(derived or {}), nn.ModuleList((derived or {}).values())
        self.requires_grad_(False).eval()

    @property
    def derived(self) -> Mapping[str, "Surrogate"]:
        """The `Surrogate` of each derived output by name, with a bound of its own."""
        return DerivedByName(zip(self._derived_names, self._derived, strict=True))

    @property
    def latent_dim(self) -> int:
        """n: all that the decoder learns of an input passes through this many numbers."""
        return int(self.info["latent_dim"])

    @property
    def calibration(self) -> Calibration:
        """The held-out scores behind the bounds."""
        return Calibration(**self.info["calibration"])

    @property
    def input_space(self) -> "Space":
        """The space of inputs. Its `shape` is that of one input."""
        return self._inputs.space

    @property
    def output_space(self) -> "Space":
        """The space of solutions. Its `shape` is that of one solution."""
        return self._outputs.space

    @cached_property
    def law(self) -> InputLaw:
        """The law of the training inputs, to draw new ones from. If it is not known, the error says why."""
        if isinstance(self.stored_law, str):
            raise InputError(f"This surrogate has no law of its inputs: {self.stored_law}")
        return InputLaw(self.stored_law, self._inputs)

    def forward(self, mu: Any, check: bool = True) -> Any:
        """The predicted solution, which `rom(mu)` gives.

        Args:
            mu: Inputs of shape (*batch, *input shape), or a dict of them by name.
            check: Warn if an input is unlike the training inputs.

        Returns:
            Solutions of shape (*batch, *output shape).
        """
        rows, leading = self._inputs.flat(mu)
        value, *flags = self._answers(rows, check)
        _warn_of(flags, stacklevel=5)
        return self._outputs.shaped(value, leading)

    def latent(self, mu: Any, check: bool = True) -> Any:
        """φ(μ): the n numbers from which the solution is made. `rom.decode(rom.latent(mu))` is `rom(mu)`.

        Args:
            mu: As for a plain call.
            check: Likewise.

        Returns:
            Latent numbers of shape (*batch, n).
        """
        rows, leading = self._inputs.flat(mu)
        code, *flags = self._answers(rows, check, "phi")
        _warn_of(flags)
        return code.reshape(*leading, code.shape[1])

    def decode(self, z: Any) -> Any:
        """Ψ(z): the solution that some latent numbers stand for.

        Args:
            z: Of shape (*batch, n).

        Returns:
            Solutions of shape (*batch, *output shape).
        """
        rows, leading = vectors(z, self._cut().size, "latent numbers")
        return self._outputs.shaped(self._answers(rows, False, "decoder")[0], leading)

    def encode(self, u: Any) -> Any:
        """Ψ′(u): the latent numbers of a solution. `rom.decode(rom.encode(u))` shows what n numbers keep of it.

        Args:
            u: Solutions of shape (*batch, *output shape), or a dict of their fields by name.

        Returns:
            Latent numbers of shape (*batch, n).
        """
        rows, leading = self._outputs.flat(u)
        [code] = self._answers(rows, False, "encoder")
        return code.reshape(*leading, code.shape[1])

    def jacobian(self, mu: Any, directions: Any = None, check: bool = True) -> Any:
        """∂u/∂μ of the prediction, by automatic differentiation. The error bound does not cover it.

        Args:
            mu: As for a plain call.
            directions: Changes v of the input, of shape (*K, *input shape). The result is then (∂u/∂μ) v for each,
                which costs a few predictions each, however large the fields are.
            check: As for a plain call.

        Returns:
            Derivatives of shape (*batch, *output shape, *input shape); with directions, (*batch, *output shape, *K).
        """
        (rows, leading), size = self._inputs.flat(mu), self._outputs.size
        x = torch.as_tensor(rows).to(next(self.buffers()).device)
        _warn_of([self.guard(x.detach())] if check else [])

        def predicted(x: Tensor) -> Tensor:
            return self._answers(self._inputs.filled(x), False)[0]

        if directions is None:
            slopes, axes = jacobian.whole(predicted, x, size), self._inputs.shape
        else:
            changes, axes = self._inputs.flat(directions)
            slopes = jacobian.along(predicted, x, torch.as_tensor(changes), size)
        if self._outputs.masked is not None:
            slopes[:, self._outputs.masked] = math.nan
        slopes = slopes.reshape(leading + self._outputs.shape + axes)
        return slopes if isinstance(rows, Tensor) or isinstance(directions, Tensor) else slopes.numpy(force=True)[()]

    def at(self, mu: Any, t: Any, check: bool = True) -> Any:
        """The predicted state at any time within the range of the saved ones, by a spline through the saved states.

        Args:
            mu: One sample or a batch.
            t: A time, or an array of times. If it or `mu` is a tensor, the result is one, differentiable in both.
            check: As for a plain call.

        Returns:
            States with the axes of the batch, then those of `t`, then those of one state.
        """
        interpolation, (rows, leading) = self._interpolation, self._inputs.flat(mu)
        value, *flags = self._answers(rows, check)
        _warn_of(flags)
        t = t if isinstance(t, Tensor) else np.array(t, np.float64)
        if isinstance(value, Tensor) or isinstance(t, Tensor):
            device = value.device if isinstance(value, Tensor) else t.device
            value, t = torch.as_tensor(value, device=device), torch.as_tensor(t, device=device).double()
        return interpolation(value, t.reshape(-1)).reshape(leading + tuple(t.shape) + interpolation.shape)[()]

    @cached_property
    def _interpolation(self) -> Interpolation:
        return Interpolation(self.info["spaces"][1], (self.info.get("between_times") or {}).get("degree"))

    def _cut(self) -> Bottleneck:
        if isinstance(self.bottleneck, str):
            raise InputError(f"This surrogate gives no latent numbers: {self.bottleneck}")
        return self.bottleneck

    def _part(self, name: Part) -> nn.Module:
        if name == "network":
            return self.network
        if name == "encoder":
            return self._cut().flat_encoder()
        return self._cut().phi(self.network) if name == "phi" else self._cut().decoder(self.network)

    def _answers(self, rows: Any, check: bool, part: Part = "network") -> tuple[Any, ...]:
        """What a part gives for flat rows, of their kind; if checked, also whether each row is flagged."""
        if isinstance(rows, Tensor):
            value = self._part(part)(rows)
            flags = [self.guard(rows.detach())] if check else []
            return value.to(torch.promote_types(value.dtype, rows.dtype)), *flags
        if (key := (check, rows.itemsize, part)) not in self._queries:
            self._queries[key] = Queries(self._part(part), self.guard if check else None, rows, self._outputs.size)
        return self._queries[key](rows)

    # Replays point at the weights' memory, so whatever moves or copies the weights drops them.
    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self._queries.clear()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_queries": {}}
        state.pop("law", None)  # It is made again from its smaller stored form.
        return state

    def predict(self, mu: Any, level: float = DEFAULT_LEVEL) -> Prediction:
        """The prediction, conformal bounds on its error, and a flag.

        Args:
            mu: As for a plain call.
            level: The probability with which each bound holds, for inputs from the training law.

        Returns:
            `value, bound, flagged`, of shapes (*batch, *output shape), batch and batch; and a bound for each field
            in its attribute `field_bounds`.
        """
        rows, leading = self._inputs.flat(mu)
        quantiles = self._quantiles(level)
        value, flagged = self._answers(rows, True)
        bounds = self._bounds(rows, value, quantiles)
        where: Any = torch.where if isinstance(bounds, Tensor) else np.where
        bounds = where(flagged[:, None], math.inf, bounds)
        whole, *parts = (bound.reshape(leading)[()] for bound in bounds.T)
        prediction = Prediction(self._outputs.shaped(value, leading), whole, flagged.reshape(leading)[()])
        # With no bounds of their own, fields take that of the whole output, whose error is no smaller than theirs.
        names = self.info["spaces"][1]["fields"]
        prediction.field_bounds = dict(zip(names, parts or [whole] * len(names), strict=True))
        return prediction

    def _bounds(self, rows: Any, value: Any, quantiles: Any) -> Any:
        """Quantile × error scale, of the rows' kind and with a column for each bound. NaN becomes infinite."""
        if self.error_scale is None:
            none = np.full((len(rows), 1), math.inf)
            return torch.from_numpy(none).to(value.device) if isinstance(rows, Tensor) else none
        if (key := (Scales, rows.dtype)) not in self._queries:
            self._queries[key] = Scales(self.error_scale, next(self.buffers()).device, rows, value)
        scales = self._queries[key](rows, value)
        if isinstance(scales, Tensor):
            return (scales * torch.from_numpy(quantiles).to(scales.device)).nan_to_num(math.inf, math.inf)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.fmin(scales * quantiles, math.inf)

    def _quantiles(self, level: float) -> Any:
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95, not {level}.")
        calibration = self.calibration
        if not calibration.supports(level):
            remedy = (
                f"Ask for level={calibration.highest_level} or less, or fit again with more snapshots or a larger "
                "--data.calibration_fraction."
                if calibration.n_cases
                else "Fit again with more snapshots; or, if it comes from `on`, take the bound on the training mesh."
            )
            warnings.warn(
                f"A bound at level {level} needs {cases_needed(level)} held-out cases, and this surrogate has "
                f"{calibration.n_cases}, so the bound is infinite. {remedy}",
                TrustWarning,
                stacklevel=3,
            )
        return calibration.quantiles(level)

    def on(self, inputs: "Space | None" = None, outputs: "Space | None" = None) -> "Surrogate":
        """This surrogate, taking inputs from and giving outputs on other meshes of the same domain.

        The bound does not cover interpolation, so the result has none. Derived outputs stay on their own meshes.

        Args:
            inputs: The space of the new inputs; None keeps that of training.
            outputs: Likewise, of the solutions.

        Returns:
            A surrogate that shares this one's weights.
        """
        from lightning_dlrom.surrogate.meshes import on_other_meshes  # It needs SciPy.

        return Surrogate(**on_other_meshes(self, inputs, outputs))

    def with_parts(self, **parts: Any) -> Self:
        """This surrogate with other values for some arguments of its constructor. It shares the rest."""
        own = {
            name: getattr(self, name) for name in ("network", "guard", "info", "error_scale", "derived", "bottleneck")
        }
        return type(self)(**{**own, "law": self.stored_law, **parts})

    def save(self, path: str | Path) -> None:
        """Write one file that `lightning_dlrom.load` reads, unless it would not load and answer as this does.

        Args:
            path: The file, which is replaced if it exists.
        """
        content = {**FORMAT.stamp, "kind": self.kind, **self.trust(), "bottleneck": frozen_bottleneck(self.bottleneck)}
        save_checked(Path(path), self.network, content, self._inputs.size)

    def trust(self) -> dict[str, Any]:
        """All of this surrogate but its network and its bottleneck, as plain values, arrays and tensors."""
        scale = None if self.error_scale is None else freeze(self.error_scale)
        derived, guard = frozen_derived(self.derived, self.network), freeze(self.guard)
        return {"guard": guard, "error_scale": scale, "info": self.info, "derived": derived, "law": self.stored_law}

    @classmethod
    def around(
        cls,
        network: nn.Module,
        trust: dict[str, Any],
        bottleneck: Bottleneck | str,
        classes: Iterable[type[nn.Module]] = (),
    ) -> Self:
        """The surrogate of a network, from what `trust` gave for that very network, and any of the user's classes."""
        guard, law, derived = thaw(trust["guard"]), trust.get("law", EARLIER), {}
        for name, frozen in trust.get("derived", {}).items():
            own, cut = thaw(frozen["network"], classes), thawed_bottleneck(frozen.get("bottleneck", EARLIER), classes)
            own = nn.Sequential(network, own) if frozen["reads_solution"] else own
            info = {**frozen["info"], "spaces": [trust["info"]["spaces"][0], frozen["space"]]}
            derived[name] = Surrogate(own, guard, info, _error_scale(frozen), None, cut, law)
        return cls(network, guard, dict(trust["info"]), _error_scale(trust), derived, bottleneck, law)


def _warn_of(flags: list[Any], stacklevel: int = 3) -> None:
    """Warn if any input is flagged, given a list that holds the flags or is empty."""
    for flagged in flags:
        if isinstance(flagged, Tensor):
            # Under `vmap` a tensor has no values to read. Those of all its samples lie beneath, and only warn.
            flagged = torch.func.debug_unwrap(flagged).flatten()
        if count := int(flagged.sum()) if isinstance(flagged, Tensor) else flagged.tolist().count(True):
            warnings.warn(
                f"{count} of {len(flagged)} inputs are unlike the training inputs, so their predictions may be far "
                "off. `predict(mu).flagged` says which; train on such inputs to cover them.",
                TrustWarning,
                stacklevel=stacklevel,
            )


def _error_scale(trust: dict[str, Any]) -> nn.Module | None:
    return trust["error_scale"] and thaw(trust["error_scale"])
