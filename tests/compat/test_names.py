"""The import paths, and `Config`."""

import importlib
import logging
import sys
from types import ModuleType

import numpy as np
import pytest

import puzzle
from puzzle import compat
from puzzle.core import settings
from tests.helpers import chain, runPython, tensor

CLASSES = {
    "Modules": """Module Linear Conv1D Conv2D Conv3D Deconv1D Deconv2D Deconv3D GroupLinear Embedder PRelu BatchNorm
        BatchNorm1D BatchNorm2D BatchNorm3D InstanceNorm2D CrossMapLRN MapLRN LCN SubtractMean RNN Activation Gelu
        SoftMax Dropout Dropout2D NoiseInjector Penalty MulAddConst Cast MaxPool1D MaxPool2D MaxPool3D AvgPool1D
        AvgPool2D AvgPool3D MaxUnpool2D KMaxPool Upsample2D Upsample3D Pad1D Pad2D SpatialTf Identity Flatten Reshape
        Transpose SwapAxes MoveAxis Slice Concat Split DepthConcat Add Mul Replicate Tile Sum ToList Glue""",
    "Containers": "Container Sequential Parallel Graph",
    "Cost": "MSE Abs SmoothL1 BCE CrossEntropy KLDivergence Hinge SVM L1Hinge CTC Multi",
    "Optimizers": "SGD MomentumSGD NesterovSGD AdaGrad AdaDelta RMSProp RMSPropGraves Adam SMORMS3",
    "Handlers": "Trainer Validator Calculator",
    "Datasets": "MnistLoader SmallNorbLoader",
}
OTHERS = {
    "Config": """backend Backend deviceIdx globalEvalMode disableDtypeShapeChecks disableModuleCompatChecks verifyData
        showWarnings systemLog allowMultiContext libname getLogger isCPUBased ConfigError""",
    "Backend.gpuarray": """to_gpu empty zeros GPUArray copy concatenate split tile minimum maximum dtypesSupported
        globalRng fillUniform fillNormal memoryPool getDeviceName SharedArray streamManager timeKernel""",
    "Backend.Dnn": "acquireRnnParams deviceSupportsBatchHint",
    "Variable": "Variable",
    "Modules": """ModuleError InitScheme MemoryUnit ActivationType sigmoid tanh relu leakyRelu elu softPlus clip
        DataType GroupMode InjectMode NoiseType PadMode PenaltyMode RNNMode DirectionMode WeightModifier
        UpsampleMode""",
    "Modules.Activation": "relu ActivationType",
    "Modules.Module": "ModuleError InitScheme",
    "Containers.Container": "ContainerError",
    "Containers.Node": "NodeError",
    "Cost.Cost": "CostError",
    "Optimizers.Hooks": "Hook WeightDecay",
    "Blueprint": "load BlueprintFactory BlueprintError",
    "Passes.ConvertToGraph": "toGraph ConverterError",
    "TestLib.GradientCheck": "gradientCheck buildNet",
    "Models.Nets": """loadLeNet loadVGG loadResNet loadNiNImageNet loadInceptionBN loadInceptionV3 loadUNet loadMiniYolo
        loadW2L loadCOCO loadMPI""",
    "Models.Nets.LeNet": "loadLeNet",
    "Models.Nets.VGG": "loadVGG",
    "Models.Nets.ResNet": "loadResNet",
}
BASES = {
    "Modules.ConvND": "Conv1D",
    "Modules.DeconvND": "Deconv3D",
    "Modules.BatchNormND": "BatchNorm2D",
    "Modules.Pool1D": "MaxPool1D",
    "Modules.Pool2D": "AvgPool2D",
    "Modules.Pool3D": "MaxPool3D",
    "Modules.LRN": "LCN",
    "Cost.Cost": "CrossEntropy",
    "Optimizers.Optimizer": "Adam",
    "Handlers.Handler": "Trainer",
    "Datasets.DataLoader": "MnistLoader",
    "Datasets.InputLoader": "ZipLoader",
}


def imported(path, names="*"):
    namespace = {}
    exec(f"from PuzzleLib.{path} import {names}", namespace)
    return namespace


@pytest.mark.parametrize("package", CLASSES)
def test_a_class_is_in_its_submodule_and_shadows_it_on_the_package(package):
    for name in CLASSES[package].split():
        cls = imported(f"{package}.{name}", name)[name]

        assert imported(package, name)[name] is cls
        assert issubclass(cls, getattr(getattr(puzzle, package.lower()), name))


@pytest.mark.parametrize("path", OTHERS)
def test_names_are_imported_singly_and_by_a_star(path):
    names = OTHERS[path].split()

    assert set(names) <= imported(path, ", ".join(names)).keys() & imported(path).keys()


@pytest.mark.parametrize(("path", "child"), BASES.items())
def test_a_base_is_reached_through_its_submodule(path, child):
    package, name = path.split(".")
    found = imported(package, f"{name}, {child}")

    assert getattr(found[name], name) is imported(path, name)[name]
    assert issubclass(found[child], getattr(found[name], name))


def test_nodes_are_reached_through_their_submodule():
    import PuzzleLib.Containers.Node

    assert isinstance(PuzzleLib.Modules.Identity().node(), PuzzleLib.Containers.Node.Node)


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("import PuzzleLib.Converter.TensorRT", "Converter.TensorRT"),
        ("from PuzzleLib import Cuda", "Cuda"),
        ("from PuzzleLib.Models.Nets.Inception import convBN", "Models.Nets.Inception.convBN"),
        ("from PuzzleLib.Backend.Kernels.Pool import maxpool2d", "Backend.Kernels.Pool"),
        ("from PuzzleLib.Backend.Dnn import convNd", "Backend.Dnn.convNd"),
    ],
)
def test_a_missing_part_is_named_with_the_page_to_read(statement, missing):
    with pytest.raises(ImportError, match=f"PuzzleLib.{missing} is not provided .*; docs/puzzlelib.md lists"):
        exec(statement)


def test_a_missing_attribute_is_named_too():
    from PuzzleLib.Models import Nets

    with pytest.raises(AttributeError, match=r"PuzzleLib\.Models\.Nets\.loadAlexNet is not provided"):
        Nets.loadAlexNet(None)


def test_other_missing_modules_fail_as_usual():
    with pytest.raises(ModuleNotFoundError, match="No module named 'PuzzleLibrary'"):
        importlib.import_module("PuzzleLibrary")


def test_installing_twice_changes_nothing():
    package, finders = sys.modules["PuzzleLib"], list(sys.meta_path)
    compat.install()

    assert (sys.modules["PuzzleLib"], sys.meta_path) == (package, finders)


def test_it_refuses_to_mix_with_puzzlelib_itself(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "meta_path", sys.meta_path[1:])
        patch.setitem(sys.modules, "PuzzleLib", ModuleType("PuzzleLib"))
        with pytest.raises(ImportError, match="imported already"):
            compat.install()


def test_nothing_changes_before_the_install_or_after_a_test():
    code = """
        import sys, puzzle.compat
        def state(): return "PuzzleLib" in sys.modules, list(sys.meta_path), puzzle.Variable([0.0]).wc
        before = state()
        import tests.compat.support
        assert state() == before and before[::2] == (False, 1)
    """
    runPython(code)


@pytest.mark.cpuOnly
def test_a_backend_that_is_not_there_is_an_error(monkeypatch):
    from PuzzleLib import Config
    from PuzzleLib.Backend import Dnn

    monkeypatch.setattr(puzzle.core.devices, "visibleGpus", lambda: (0, "CUDA finds no GPU"))
    assert Config.backend is Config.Backend.cpu
    Config.backend, Config.deviceIdx = Config.Backend.intel, 0
    for backend, message in ((Config.Backend.cuda, "finds no GPU"), (Config.Backend.hip, "hip"), ("cpu", "got 'cpu'")):
        with pytest.raises(Config.ConfigError, match=message):
            Config.backend = backend
    assert Config.isCPUBased(Config.backend)
    assert Dnn.deviceSupportsBatchHint() is True


def test_the_fan_of_a_scheme_may_be_an_enum():
    from PuzzleLib.Modules.Module import FactorType, Module

    weights = Module.createTensorWithScheme(("xavier", FactorType.out), (4, 10_000), 1.0)

    assert weights.std() == pytest.approx(0.01, rel=0.05)


def test_global_eval_mode_makes_modules_without_gradients():
    from PuzzleLib import Config, Modules

    Config.globalEvalMode = True
    layer = Modules.Linear(2, 3)

    assert (Config.globalEvalMode, settings.globalEvalMode) == (True, True)
    assert (layer.train, layer.vars["W"].grad) == (False, None)
    assert layer(tensor([[1, 2]])).shape == (1, 3)


def test_the_in_place_check_and_its_warning_can_be_turned_off(caplog):
    from PuzzleLib import Config, Modules
    from PuzzleLib.Containers.Container import ContainerError

    with pytest.raises(ContainerError):
        chain(Modules.SoftMax(), Modules.MulAddConst(inplace=True))
    Config.disableModuleCompatChecks, Config.showWarnings = True, False
    chain(Modules.SoftMax(), Modules.MulAddConst(inplace=True))

    assert len(caplog.records) == 1


def test_shapes_and_labels_are_checked_whatever_config_says():
    from PuzzleLib import Config, Cost, Modules

    Config.disableDtypeShapeChecks, Config.verifyData = True, False
    with pytest.raises(Modules.ModuleError):
        Modules.Linear(2, 3)(tensor([[1, 2, 3]]))
    for labels in ([2], [0, 1]):
        with pytest.raises(Cost.Cost.CostError):
            Cost.CrossEntropy()(tensor([[1, 2]]), tensor(labels, np.int32))


def test_the_logger_prints_each_message_once(capsys, monkeypatch):
    from PuzzleLib import Config

    monkeypatch.setattr(logging.getLogger(Config.libname), "handlers", [])
    Config.getLogger().debug("hidden")
    Config.getLogger().info("shown")

    assert capsys.readouterr() == ("shown\n", "")


def test_only_the_main_process_should_init_unless_others_are_allowed(monkeypatch):
    from PuzzleLib import Config

    assert Config.shouldInit()
    monkeypatch.setattr("multiprocessing.parent_process", object)
    assert not Config.shouldInit()
    Config.allowMultiContext = True
    assert Config.shouldInit()
