"""What each module under `PuzzleLib` holds. A package comes before its parts."""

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
from puzzle.compat.part import membersOf
from puzzle.kernels.vector import affine, multiply, weightedAdd
from puzzle.models.rbm import sampleUnits
from puzzle.modules import batch_norm, conv, norm, pool
from puzzle.ops.activation import RULES
from puzzle.variable import Variable
from puzzle.visual import whiten

Members = dict[str, Any]

# No package exports these, so programs say Handler.Handler.
SUBMODULES = ("Cost", "DataLoader", "Handler", "InputLoader", "Node", "Optimizer")


def _package(path: str, members: Members, **parts: Members) -> dict[str, Members]:
    """Each class also has a submodule of its name. Each of those has the package's other names, which is harmless."""
    classes: dict[str, Members] = {name: {} for name, member in members.items() if isinstance(member, type)}
    exported = {name: member for name, member in members.items() if name not in SUBMODULES}
    return {path: exported} | {f"{path}.{name}": members | extra for name, extra in (classes | parts).items()}


def _elementWise() -> Members:
    formulas = {"linearKer": affine, "addKer": weightedAdd, "mulKer": multiply}
    for name in (*modules.ActivationType, "gelu"):
        formulas |= {f"{name}Ker": RULES[name].forward, f"{name}DerKer": RULES[name].backward}
    updates = {name: member for name, member in membersOf(kernels).items() if name.endswith("Ker")}
    typeless = {"absKer": backend.absolute, "l1penaltyKer": backend.l1Penalty, "l1gradKer": backend.l1Gradient}
    typeless |= {"rbmKer": sampleUnits, "castFP16toFP32": backend.same, "castFP32toFP16": backend.same}
    return (
        {name: backend.factoryOf(kernel) for name, kernel in formulas.items()}
        | {name: backend.factoryOf(kernel)(None) for name, kernel in typeless.items()}
        | updates
        | membersOf(backend, "weightDecayKer")
    )


BASES = membersOf(conv, "ConvND DeconvND") | membersOf(batch_norm, "BatchNormND") | membersOf(norm, "LRN")
BASES |= membersOf(pool, "Pool1D Pool2D Pool3D")
LAYERS = membersOf(modules) | membersOf(habits, "FactorType")
ARRAYS = "copy minimum maximum dtypesSupported fillUniform fillNormal getDeviceName timeKernel SharedArray"
BLAS = "mulMatrixOnMatrix sumOnMatrix toVectorAddVector addVectorToVector dot vectorL1Norm"
HOOKS = membersOf(optimizers, "Hook") | membersOf(habits, "WeightDecay")
LOADERS = "DataLoader InputLoader Cifar10Loader IMDBLoader MnistLoader SmallNorbLoader PathLoader TarLoader ZipLoader"
UTILS = "getDim checkShape merge merge2D split2D resizeDataToSize"
PICTURES = "loadImage loadImageFromBytes imageToArray showImage showImageBatch showFilters showImageBasedFilters"
PICTURES += " showImageBatchInFolder normalizeImageInplace imageToInt"
PROVIDERS = "Generator Merger Provider Serial Transformer"
NETS = {
    "LeNet": membersOf(models, "loadLeNet"),
    "VGG": membersOf(nets, "loadVGG"),
    "ResNet": membersOf(nets, "loadResNet residBlock residMiniBlock"),
    "NiN": membersOf(nets, "loadNiNImageNet"),
    "Inception": membersOf(nets, "loadInceptionBN loadInceptionV3"),
    "UNet": membersOf(nets, "loadUNet"),
    "MiniYolo": membersOf(nets, "loadMiniYolo"),
    "WaveToLetter": membersOf(models, "loadW2L"),
    "OpenPoseCOCO": membersOf(models, "loadCOCO"),
    "OpenPoseMPI": membersOf(models, "loadMPI"),
    "SentiNet": {"buildNet": models.buildSentiNet},
}
NET_LOADERS = {name: member for net in NETS.values() for name, member in net.items() if name.startswith("load")}
CAFFE_PARSERS = "parseNewCaffeFormat parseOldCaffeFormat"
SAMPLES = "loadSample loadVGGSample loadResNetSample loadV3Labels loadLabels showLabelResults"

NAMES: dict[str, Members] = {
    "Backend": {},
    "Backend.gpuarray": membersOf(gpuarray) | membersOf(backend, ARRAYS) | {"streamManager": backend.StreamManager()},
    "Backend.Blas": membersOf(backend, BLAS),
    "Backend.Dnn": membersOf(modules, "acquireRnnParams RNNMode DirectionMode")
    | membersOf(backend, "deviceSupportsBatchHint"),
    "Backend.Memory": membersOf(backend, "transpose moveaxis swapaxes"),
    "Backend.Kernels": {},
    "Backend.Kernels.ElementWise": _elementWise(),
    "Backend.Kernels.MatVec": membersOf(backend, "addVecToMat argmax"),
    "Variable": {"Variable": Variable},
    **_package("Modules", LAYERS, **{name: {name: base} for name, base in BASES.items()}),
    **_package("Containers", membersOf(containers)),
    **_package("Cost", membersOf(cost) | membersOf(habits, "CrossEntropy SVM CTC")),
    **_package("Optimizers", membersOf(optimizers) | HOOKS, Hooks={}),
    **_package("Handlers", membersOf(handlers) | membersOf(habits, "Handler Trainer Validator Calculator")),
    **_package("Datasets", membersOf(loaders, LOADERS)),
    "Datasets.Utils": membersOf(datasets, "splitData permutateData replicateData")
    | membersOf(habits, "validate")
    | membersOf(loaders, UTILS),
    "Transformers": {},
    **{f"Transformers.{name}": membersOf(datasets, name) for name in PROVIDERS.split()},
    "Statistics": membersOf(visual, "confusion precision recall accuracy fullstats"),
    "Visual": membersOf(visual, PICTURES) | {"whiten": whiten, "VisualError": errors.PuzzleError},
    "Board": membersOf(visual, "drawBoard"),
    "Grid": membersOf(config, "runGrid"),
    "Models": {},
    **_package("Models.Nets", NET_LOADERS, **NETS),
    "Models.Nets.Presets": {},
    "Models.Nets.Presets.SentiNet": membersOf(senti_presets, "train buildTrainValidate"),
    "Models.Misc": {},
    "Models.Misc.RBM": membersOf(models, "RBM"),
    **{f"Converter{package}": {} for package in ("", ".Caffe", ".MXNet", ".ONNX", ".Examples")},
    "Converter.Caffe.ConvertModel": membersOf(caffe, f"js2hdf pb2json {CAFFE_PARSERS}"),
    "Converter.Caffe.Parsers": membersOf(caffe, CAFFE_PARSERS),
    "Converter.Caffe.ConvertBlob": membersOf(caffe, "saveAttr"),
    "Converter.MXNet.ConvertModel": membersOf(mxnet, "TypeFlag readHeader readData readKeys loadSymbols buildHdf"),
    "Converter.ONNX.Exporter": membersOf(onnx_exporter, "ONNXExporter"),
    "Converter.Examples.Common": membersOf(samples, SAMPLES),
    "Blueprint": membersOf(habits, "BlueprintFactory load") | membersOf(errors, "BlueprintError"),
    "Passes": membersOf(containers, "toGraph"),
    "Passes.ConvertToGraph": membersOf(containers, "toGraph") | {"ConverterError": errors.ContainerError},
    "TestLib": {},
    "TestLib.GradientCheck": membersOf(habits, "buildNet gradientCheck"),
}
