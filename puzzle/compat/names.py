"""What each module under `PuzzleLib` holds. A package comes before its parts."""

from types import ModuleType
from typing import Any

from puzzle import containers, cost, datasets, errors, gpuarray, handlers, kernels, models, modules, optimizers
from puzzle.compat import backend, config, habits, visual
from puzzle.kernels.vector import affine, multiply, weightedAdd
from puzzle.modules import batch_norm, conv, norm, pool
from puzzle.ops.activation import RULES
from puzzle.variable import Variable
from puzzle.visual import whiten

Members = dict[str, Any]

SUBMODULES = ("Cost", "Handler", "Node", "Optimizer")  # No package exports these, so programs say Handler.Handler.


def _from(source: ModuleType, names: str | None = None) -> Members:
    return {name: getattr(source, name) for name in (source.__all__ if names is None else names.split())}


def _package(path: str, members: Members, **parts: Members) -> dict[str, Members]:
    """Each class also has a submodule of its name. Each of those has the package's other names, which is harmless."""
    classes: dict[str, Members] = {name: {} for name, member in members.items() if isinstance(member, type)}
    exported = {name: member for name, member in members.items() if name not in SUBMODULES}
    return {path: exported} | {f"{path}.{name}": members | extra for name, extra in (classes | parts).items()}


def _elementWise() -> Members:
    formulas = {"linearKer": affine, "addKer": weightedAdd, "mulKer": multiply}
    for name in (*modules.ActivationType, "gelu"):
        formulas |= {f"{name}Ker": RULES[name].forward, f"{name}DerKer": RULES[name].backward}
    updates = {name: member for name, member in _from(kernels).items() if name.endswith("Ker")}
    return {name: backend.factoryOf(kernel) for name, kernel in formulas.items()} | updates


BASES = _from(conv, "ConvND DeconvND") | _from(batch_norm, "BatchNormND") | _from(norm, "LRN")
BASES |= _from(pool, "Pool1D Pool2D Pool3D")
LAYERS = _from(modules) | _from(habits, "FactorType")
ARRAYS = "copy minimum maximum dtypesSupported fillUniform fillNormal getDeviceName timeKernel SharedArray"
BLAS = "mulMatrixOnMatrix sumOnMatrix toVectorAddVector addVectorToVector dot vectorL1Norm"
HOOKS = _from(optimizers, "Hook") | _from(habits, "WeightDecay")
LOADERS = _from(datasets, "IMDBLoader PathLoader TarLoader ZipLoader") | _from(habits, "Cifar10Loader MnistLoader")
PICTURES = "loadImage loadImageFromBytes imageToArray showImage showImageBatch showFilters showImageBasedFilters"
PROVIDERS = "Generator Merger Provider Serial Transformer"
NETS = {"LeNet": _from(models, "loadLeNet"), "VGG": _from(habits, "loadVGG"), "ResNet": _from(habits, "loadResNet")}

NAMES: dict[str, Members] = {
    "Backend": {},
    "Backend.gpuarray": _from(gpuarray) | _from(backend, ARRAYS) | {"streamManager": backend.StreamManager()},
    "Backend.Blas": _from(backend, BLAS),
    "Backend.Dnn": _from(modules, "acquireRnnParams RNNMode DirectionMode") | _from(backend, "deviceSupportsBatchHint"),
    "Backend.Kernels": {},
    "Backend.Kernels.ElementWise": _elementWise(),
    "Backend.Kernels.MatVec": _from(backend, "addVecToMat argmax"),
    "Variable": {"Variable": Variable},
    **_package("Modules", LAYERS, **{name: {name: base} for name, base in BASES.items()}),
    **_package("Containers", _from(containers)),
    **_package("Cost", _from(cost) | _from(habits, "CrossEntropy SVM CTC")),
    **_package("Optimizers", _from(optimizers) | HOOKS, Hooks={}),
    **_package("Handlers", _from(handlers) | _from(habits, "Trainer Validator Calculator")),
    **_package("Datasets", LOADERS),
    "Datasets.Utils": _from(datasets, "splitData permutateData replicateData") | _from(habits, "validate"),
    "Transformers": {},
    **{f"Transformers.{name}": _from(datasets, name) for name in PROVIDERS.split()},
    "Statistics": _from(visual, "confusion precision recall accuracy fullstats"),
    "Visual": _from(visual, PICTURES) | {"whiten": whiten, "VisualError": errors.PuzzleError},
    "Board": _from(visual, "drawBoard"),
    "Grid": _from(config, "runGrid"),
    "Models": {},
    **_package("Models.Nets", {name: loader for net in NETS.values() for name, loader in net.items()}, **NETS),
    "Blueprint": _from(habits, "BlueprintFactory load") | _from(errors, "BlueprintError"),
    "Passes": _from(containers, "toGraph"),
    "Passes.ConvertToGraph": _from(containers, "toGraph"),
    "TestLib": {},
    "TestLib.GradientCheck": _from(habits, "buildNet gradientCheck"),
}
