"""Records a small torch network's operations once, and replays them in NumPy, where each costs a quarter as much."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Replay:
    """A network as a flat list of NumPy calls, for batches of any size. It shares the weights' memory.

    Args:
        network: Maps batches to a tensor or a tuple of them on the CPU. It must not branch on its input's values.
        *examples: A batch for each argument, of the dtype that will be given.

    Attributes:
        width: The most numbers that one sample takes on the way.

    Raises:
        NotImplementedError: If the network uses an operation that `RULES` lacks.
    """

    def __init__(self, network: nn.Module, *examples: Tensor) -> None:
        with torch.no_grad(), _Tape(examples) as tape:
            results = network(*examples)
        results = results if isinstance(results, tuple) else (results,)
        self.slots, self.steps, self.width = tape.slots[len(examples) :], tape.steps, tape.width
        self.results = operator.itemgetter(0, *(tape.known[id(result)][0].slot for result in results))

    # As in torch, what is not finite just passes through; the guard flags it.
    @np.errstate(all="ignore")
    def __call__(self, *batches: Any) -> tuple[Any, ...]:
        slots = [*batches, *self.slots]
        for function, first, second, result in self.steps:
            slots[result] = function(slots[first], slots[second])
        return self.results(slots)[1:]


class _Value:
    """An array that depends on the input. Calling it records a function of it and one other argument."""

    def __init__(self, tape: "_Tape", slot: int) -> None:
        self.tape, self.slot = tape, slot
        self.casts: dict[Any, _Value] = {}

    def __call__(self, function: Callable[[Any, Any], Any], other: Any = None) -> "_Value":
        slots = self.tape.slots
        if not isinstance(other, _Value):
            # NumPy is twice as quick where it need not broadcast, as for one sample beside a row.
            slots.append(other[None] if isinstance(other, np.ndarray) and other.ndim == 1 else other)
        second = other.slot if isinstance(other, _Value) else len(slots) - 1
        self.tape.steps.append((function, self.slot, second, len(slots)))
        slots.append(None)
        return _Value(self.tape, len(slots) - 1)


class _Tape(TorchFunctionMode):
    def __init__(self, examples: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.slots: list[Any] = [None] * len(examples)
        self.steps: list[tuple[Callable[[Any, Any], Any], int, int, int]] = []
        # By id. The tensors are kept, so that no id is used twice.
        self.known = {id(example): (_Value(self, slot), example) for slot, example in enumerate(examples)}
        self.width = max(example.shape[1] for example in examples)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.known[id(value)][0] if id(value) in self.known else value.numpy(force=True)
        return type(value)(map(self._operand, value)) if type(value) in (list, tuple) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, Tensor)]
        name = func.__name__.strip("_")
        if not tensors or (name in ("to", "double") and result is args[0]):
            return result
        # NumPy's quick `dot` is torch's product only for matrices.
        if name not in RULES or (name == "matmul" and tensors[0].ndim > 2):
            raise NotImplementedError(name)
        options = {key: self._operand(value) for key, value in (kwargs or {}).items()}
        try:
            values = RULES[name](tensors[0].numpy(), *map(self._operand, args), **options)
        except (TypeError, AttributeError) as error:  # Other options, or a constant where the rule expects a value.
            raise NotImplementedError(name) from error
        for value, tensor in zip(values if isinstance(values, list) else [values], tensors, strict=True):
            self.known[id(tensor)], self.width = (value, tensor), max(self.width, tensor[0].numel())
        return result


def _affine(x: _Value, matrix: Any, bias: Any) -> _Value:
    product = x(np.ndarray.dot, matrix)
    return product if bias is None else product(operator.iadd, bias)


def _cast(like: Any, x: _Value, dtype: Any = None) -> _Value:
    # The network and its guard both cast the input, which is the largest array there is.
    if like.dtype not in x.casts:
        x.casts[like.dtype] = x(np.ndarray.astype, like.dtype)
    return x.casts[like.dtype]


def _silu(like: Any, x: _Value, inplace: bool = False) -> _Value:
    half = x(np.multiply, np.full_like(like[0], 0.5))
    return half(np.tanh)(operator.imul, half)(operator.iadd, half)


def _split(like: Any, x: _Value, sizes: list[int], dim: int) -> list[_Value]:
    ends = np.cumsum(sizes).tolist()
    return [x(operator.getitem, (*[slice(None)] * dim, slice(e - n, e))) for n, e in zip(sizes, ends, strict=True)]


def _pad(like: Any, x: _Value, sides: tuple[int, int], mode: str, value: float | None) -> _Value:
    if mode != "constant" or len(sides) != 2 or like.ndim != 2:
        raise NotImplementedError(mode)

    def padded(rows: Any, inside: slice) -> Any:
        result = np.empty((len(rows), like.shape[1]), like.dtype)
        result.fill(value or 0.0)
        result[:, inside] = rows
        return result

    return x(padded, slice(sides[0], like.shape[1] - sides[1]))


def _plain(function: Callable[..., Any]) -> Callable[..., _Value]:
    return lambda like, x, other=None: x(function, other)


def _along(operation: np.ufunc) -> Callable[..., _Value]:
    return lambda like, x, dim, keepdim=False: x(lambda a, axis: operation.reduce(a, axis, keepdims=keepdim), dim)


# By torch's name: from an example of the result and torch's arguments, the steps that give that result.
RULES: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(np, name)) for name in ("exp", "log", "sqrt", "square", "tanh", "invert")},
    **{name: _plain(getattr(np, name)) for name in ("maximum", "minimum")},
    "sub": _plain(np.subtract),
    "rsub": _plain(lambda a, b: b - a),
    "neg": _plain(np.negative),
    "pow": _plain(np.power),
    "eq": _plain(np.equal),
    "clamp_max": _plain(np.minimum),
    "mul": _plain(np.multiply),
    "div": _plain(np.divide),
    "le": _plain(np.less_equal),
    "lt": _plain(np.less),
    "gt": _plain(np.greater),
    "or": _plain(np.logical_or),
    "clamp_min": _plain(np.maximum),
    "matmul": _plain(np.ndarray.dot),
    "getitem": _plain(operator.getitem),
    "to": _cast,
    "double": _cast,
    "add": lambda like, x, y, alpha=1: x(np.add, y if alpha == 1 else y(np.multiply, alpha)),
    "addcmul": lambda like, base, x, y: x(np.multiply, y)(operator.iadd, base),
    "addmm": lambda like, bias, x, matrix: _affine(x, matrix, bias),
    "linear": lambda like, x, weight, bias=None: _affine(x, weight.T, bias),
    "rsqrt": lambda like, x: x(np.sqrt)(np.reciprocal),
    "where": lambda like, mask, x, y: x(lambda a, b: np.where(mask, a, b), y),
    "all": lambda like, x, dim: x(np.logical_and.reduce, dim),
    "amin": _along(np.minimum),
    "amax": _along(np.maximum),
    "sum": _along(np.add),
    "cat": lambda like, parts, dim: reduce(lambda x, y: x(lambda a, b: np.concatenate([a, b], dim), y), parts),
    "silu": _silu,
    "split": _split,
    "pad": _pad,
}
