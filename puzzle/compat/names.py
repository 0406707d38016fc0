"""What each module under `PuzzleLib` holds. A package comes before its parts."""

from types import ModuleType
from typing import Any

from puzzle import containers, cost, datasets, errors, gpuarray, handlers, kernels, models, modules, optimizers
from puzzle.compat import (
    backend,
    caffe,
    config,
    habits,
    loaders,
    mxnet,
    nets,
    onnx_exporter,
    samples,
    senti_presets,
    visual,
)
from puzzle.kernels.vector import affine, multiply, weightedAdd
from puzzle.models.rbm import sampleUnits
from puzzle.modules import batch_norm, conv, norm, pool
from puzzle.ops.activation import RULES
from puzzle.variable import Variable
from puzzle.visual import whiten

Members = dict[str, Any]

# No package exports these, so programs say Handler.Handler.
SUBMODULES = ("Cost", "DataLoader", "Handler", "InputLoader", "Node", "Optimizer")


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
    typeless = {"absKer": backend.absolute, "l1penaltyKer": backend.l1Penalty, "l1gradKer": backend.l1Gradient}
    typeless |= {"rbmKer": sampleUnits, "castFP16toFP32": backend.same, "castFP32toFP16": backend.same}
    return (
        {name: backend.factoryOf(kernel) for name, kernel in formulas.items()}
        | {name: backend.factoryOf(kernel)(None) for name, kernel in typeless.items()}
        | updates
        | _from(backend, "weightDecayKer")
    )


BASES = _from(conv, "ConvND DeconvND") | _from(batch_norm, "BatchNormND") | _from(norm, "LRN")
BASES |= _from(pool, "Pool1D Pool2D Pool3D")
LAYERS = _from(modules) | _from(habits, "FactorType")
ARRAYS = "copy minimum maximum dtypesSupported fillUniform fillNormal getDeviceName timeKernel SharedArray"
BLAS = "mulMatrixOnMatrix sumOnMatrix toVectorAddVector addVectorToVector dot vectorL1Norm"
HOOKS = _from(optimizers, "Hook") | _from(habits, "WeightDecay")
LOADERS = "DataLoader InputLoader Cifar10Loader IMDBLoader MnistLoader SmallNorbLoader PathLoader TarLoader ZipLoader"
UTILS = "getDim checkShape merge merge2D split2D resizeDataToSize"
PICTURES = "loadImage loadImageFromBytes imageToArray showImage showImageBatch showFilters showImageBasedFilters"
PICTURES += " showImageBatchInFolder normalizeImageInplace imageToInt"
PROVIDERS = "Generator Merger Provider Serial Transformer"
NETS = {
    "LeNet": _from(models, "loadLeNet"),
    "VGG": _from(nets, "loadVGG"),
    "ResNet": _from(nets, "loadResNet residBlock residMiniBlock"),
    "NiN": _from(nets, "loadNiNImageNet"),
    "Inception": _from(nets, "loadInceptionBN loadInceptionV3"),
    "UNet": _from(nets, "loadUNet"),
    "MiniYolo": _from(nets, "loadMiniYolo"),
    "WaveToLetter": _from(models, "loadW2L"),
    "OpenPoseCOCO": _from(models, "loadCOCO"),
    "OpenPoseMPI": _from(models, "loadMPI"),
    "SentiNet": {"buildNet": models.buildSentiNet},
}
NET_LOADERS = {name: member for net in NETS.values() for name, member in net.items() if name.startswith("load")}
CAFFE_PARSERS = "parseNewCaffeFormat parseOldCaffeFormat"
SAMPLES = "loadSample loadVGGSample loadResNetSample loadV3Labels loadLabels showLabelResults"

NAMES: dict[str, Members] = {
    "Backend": {},
    "Backend.gpuarray": _from(gpuarray) | _from(backend, ARRAYS) | {"streamManager": backend.StreamManager()},
    "Backend.Blas": _from(backend, BLAS),
    "Backend.Dnn": _from(modules, "acquireRnnParams RNNMode DirectionMode") | _from(backend, "deviceSupportsBatchHint"),
    "Backend.Memory": _from(backend, "transpose moveaxis swapaxes"),
    "Backend.Kernels": {},
    "Backend.Kernels.ElementWise": _elementWise(),
    "Backend.Kernels.MatVec": _from(backend, "addVecToMat argmax"),
    "Variable": {"Variable": Variable},
    **_package("Modules", LAYERS, **{name: {name: base} for name, base in BASES.items()}),
    **_package("Containers", _from(containers)),
    **_package("Cost", _from(cost) | _from(habits, "CrossEntropy SVM CTC")),
    **_package("Optimizers", _from(optimizers) | HOOKS, Hooks={}),
    **_package("Handlers", _from(handlers) | _from(habits, "Handler Trainer Validator Calculator")),
    **_package("Datasets", _from(loaders, LOADERS)),
    "Datasets.Utils": _from(datasets, "splitData permutateData replicateData")
    | _from(habits, "validate")
    | _from(loaders, UTILS),
    "Transformers": {},
    **{f"Transformers.{name}": _from(datasets, name) for name in PROVIDERS.split()},
    "Statistics": _from(visual, "confusion precision recall accuracy fullstats"),
    "Visual": _from(visual, PICTURES) | {"whiten": whiten, "VisualError": errors.PuzzleError},
    "Board": _from(visual, "drawBoard"),
    "Grid": _from(config, "runGrid"),
    "Models": {},
    **_package("Models.Nets", NET_LOADERS, **NETS),
    "Models.Nets.Presets": {},
    "Models.Nets.Presets.SentiNet": _from(senti_presets, "train buildTrainValidate"),
    "Models.Misc": {},
    "Models.Misc.RBM": _from(models, "RBM"),
    **{f"Converter{package}": {} for package in ("", ".Caffe", ".MXNet", ".ONNX", ".Examples")},
    "Converter.Caffe.ConvertModel": _from(caffe, f"js2hdf pb2json {CAFFE_PARSERS}"),
    "Converter.Caffe.Parsers": _from(caffe, CAFFE_PARSERS),
    "Converter.Caffe.ConvertBlob": _from(caffe, "saveAttr"),
    "Converter.MXNet.ConvertModel": _from(mxnet, "TypeFlag readHeader readData readKeys loadSymbols buildHdf"),
    "Converter.ONNX.Exporter": _from(onnx_exporter, "ONNXExporter"),
    "Converter.Examples.Common": _from(samples, SAMPLES),
    "Blueprint": _from(habits, "BlueprintFactory load") | _from(errors, "BlueprintError"),
    "Passes": _from(containers, "toGraph"),
    "Passes.ConvertToGraph": _from(containers, "toGraph") | {"ConverterError": errors.ContainerError},
    "TestLib": {},
    "TestLib.GradientCheck": _from(habits, "buildNet gradientCheck"),
}
