"""The names by which files know classes of layers."""

import sys
from importlib import import_module

from torch import nn

from lightning_dlrom.errors import InputError, StorageError

OURS = "lightning_dlrom."
TORCH = "torch.nn."

# A file calls each of our layers OURS + its name here, and that never changes. To move or rename a class, change
# only the right-hand side, which is "module:Class" within `lightning_dlrom.nn`.
LAYERS = {
    "Analysis": "bases:Analysis",
    "Synthesis": "bases:Synthesis",
    "Logarithm": "bases:Logarithm",
    "Reshape": "bases:Reshape",
    "SquaredNorm": "bases:SquaredNorm",
    "Channels": "bases:Channels",
    "Contractions": "contractions:Contractions",
    "SkipMLP": "dense:SkipMLP",
    "Leading": "dense:Leading",
    "Trailing": "dense:Trailing",
    "Closure": "dense:Closure",
    "SoftClamp": "dense:SoftClamp",
    "Chart": "dense:Chart",
    "InverseChart": "dense:InverseChart",
    "Affine": "guard:Affine",
    "Guard": "guard:Guard",
    "Extremes": "guard:Extremes",
    "Balls": "guard:Balls",
    "Likely": "guard:Likely",
    "AnyOf": "guard:AnyOf",
    "Block": "invertible:Block",
    "OnBasis": "invertible:OnBasis",
    "ResidualLayers": "invertible:ResidualLayers",
    "Householder": "invertible:Householder",
    "PositiveLinear": "invertible:PositiveLinear",
    "MonotoneActivation": "invertible:MonotoneActivation",
    "Composition": "invertible:Composition",
    "Warp": "kernels:Warp",
    "KernelSum": "kernels:KernelSum",
    "BilinearKernelSum": "kernels:BilinearKernelSum",
    "Corrected": "kernels:Corrected",
    "GridMap": "local:GridMap",
    "SpectralMap": "local:SpectralMap",
    "Product": "local:_Product",
    "Smoothing": "local:_Smoothing",
    "Beside": "local:Beside",
    "DenseAndLocal": "local:DenseAndLocal",
    "Cast": "networks:Cast",
    "Codec": "networks:Codec",
    "Networks": "networks:Networks",
    "NetworksThroughEncoder": "networks:NetworksThroughEncoder",
    "NetworksWithoutAutoencoder": "networks:NetworksWithoutAutoencoder",
    "NetworksAtSomeDofs": "networks:NetworksAtSomeDofs",
    "PhysicalNetworks": "networks:PhysicalNetworks",
    "Narrowed": "networks:Narrowed",
    "Finish": "networks:Finish",
    "Filter": "operators:Filter",
    "GatedBlock": "operators:GatedBlock",
    "PatchOperator": "operators:PatchOperator",
    "PointNetwork": "operators:PointNetwork",
    "InPieces": "operators:InPieces",
    "IteratedKernelSum": "kernels:IteratedKernelSum",
    "Rollout": "stepping:Rollout",
    "NetworksInSteps": "stepping:NetworksInSteps",
    "Standardise": "patches:Standardise",
    "Gather": "patches:Gather",
    "Placed": "patches:Placed",
    "Sampler": "samplers:Sampler",
    "SeriesSampler": "samplers:SeriesSampler",
    "ConditionalSampler": "samplers:ConditionalSampler",
    "UniformSampler": "samplers:UniformSampler",
    "MappedSampler": "samplers:MappedSampler",
    "JointSampler": "samplers:JointSampler",
    "Exp": "samplers:Exp",
    "Step": "samplers:Step",
    "ClueReader": "scales:ClueReader",
    "ErrorScale": "scales:ErrorScale",
    "SizeScale": "scales:SizeScale",
    "SparseMap": "sparse:SparseMap",
    "MeshInformed": "sparse:MeshInformed",
}
_NAMES = {place: name for name, place in LAYERS.items()}


def name_of(kind: type[nn.Module]) -> str:
    """A stable name for one of our layers or torch's, and "module:Class" for any other."""
    home, short = kind.__module__, kind.__qualname__
    if ours := _NAMES.get(f"{home.removeprefix(OURS + 'nn.')}:{short}") if home.startswith(OURS) else None:
        return OURS + ours
    if getattr(nn, short, None) is kind:
        return TORCH + short
    return f"{home}.{short}" if home.startswith(TORCH + "modules.") else f"{home}:{short}"


def class_named(name: str, classes: tuple[type[nn.Module], ...]) -> type[nn.Module]:
    """The class that `name_of` gave a name. Any but ours and torch's must be among `classes`."""
    if ":" in name or not name.startswith((OURS, TORCH)):
        return _own_class(name, classes)
    home, _, short = name.rpartition(".")
    if name.startswith(TORCH):
        kind = getattr(sys.modules.get(home), short, None)
    else:
        module, _, short = LAYERS.get(short, "").partition(":")
        kind = getattr(import_module(f"{OURS}nn.{module}"), short) if module else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise StorageError(f"The file names an unknown layer, {name}. Upgrade lightning_dlrom and torch.")
    return kind


def _own_class(name: str, classes: tuple[type[nn.Module], ...]) -> type[nn.Module]:
    """The given class of that module and name, or else of that name alone: code may have moved since."""
    short = name.rpartition(":")[2].rpartition(".")[2]
    found = {kind for kind in classes if name_of(kind) == name} or {kind for kind in classes if kind.__name__ == short}
    if len(found) > 1:
        raise InputError(
            f"Several of your network classes go by {name}, and a file cannot tell them apart. Rename one."
        )
    if not found:
        raise InputError(
            f"The file holds a network of your own class {short}, and loading runs no code from a file. "
            f"Pass the class, as in load(path, classes=[{short}]), or use `export`, whose result needs none."
        )
    return found.pop()
