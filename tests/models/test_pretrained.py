import json

import numpy as np
import pytest

import puzzle
from puzzle.checkpoint import CheckpointError
from puzzle.datasets.image_folder import ImageFolder
from puzzle.handlers import Calculator
from puzzle.models import pretrained
from tests.helpers import assertClose, normal, runPython
from tests.models.torch_resnet import ResNet, publish, torch

files = pytest.importorskip("safetensors.numpy")

MILITARY_UNIFORM, BOW_TIE = 652, 457


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"architecture": "resnet50", "bottleneck": True, "dtype": torch.float16},
        {"architecture": "resnext50_32x4d", "bottleneck": True, "groups": 2, "dtype": torch.bfloat16},
    ],
)
def test_a_folder_gives_the_logits_of_pytorch(kind, tmp_path, rng):
    twin, x = publish(tmp_path, **kind), normal(rng, 2, 3, 45, 38)
    net = pretrained(tmp_path)

    assertClose(net(x), twin.logitsOf(x))
    assertClose(Calculator(puzzle.load(net.save())).calc(x), twin.logitsOf(x))
    assert (list(net.getAttr("mean")), list(net.getAttr("inputShape"))) == ([0.5] * 3, [3, 64, 64])


def test_the_head_can_be_replaced_or_left_off(tmp_path, rng):
    publish(tmp_path)
    x, whole, tuned = normal(rng, 2, 3, 32, 32), pretrained(tmp_path), pretrained(str(tmp_path), classes=7)
    features = pretrained(tmp_path, classes=0)(x).get()

    assertClose(whole(x), features @ whole["fc"].W.get() + whole["fc"].b.get())
    assertClose(tuned(x), features @ tuned["fc"].W.get())
    assert (tuned["fc"].W.shape, tuned["fc"].W.get().std() > 0.05) == ((32, 7), True)
    assert tuned["bn1"].numOfProps > 10  # Or the first batch would replace the trained statistics.


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_again(encoding, tmp_path):
    publish(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")

    assert pretrained(tmp_path).name == "resnet18"


def editWeights(edit):
    def apply(folder):
        tensors = files.load_file(folder / "model.safetensors")
        files.save_file({k: v for k, v in (tensors | edit).items() if v is not None}, folder / "model.safetensors")

    return apply


def editConfig(**config):
    return lambda folder: (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), r"config\.json: No such file"),
        (lambda folder: (folder / "config.json").write_text("{"), r"config\.json: Expecting"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1"), "not a safetensors file"),
        (editConfig(architecture="resnet18", mean=[0.5, None, 0.5]), r"mean in config\.json must be numbers"),
        (editConfig(architectures=["ResNetModel"]), "not of one of timm's models"),
        (editConfig(architecture="resnet50d"), "is a resnet50d, but only"),
        (editConfig(architecture="resnet18", model_args={"act_layer": "silu"}), "as timm builds them by default"),
        (editWeights({"layer2.0.bn1.bias": None}), r"'layer2\.0\.bn1\.bias' with 1 axes, but it lacks"),
        (editWeights({"layer2.0.se.weight": np.ones(1)}), r"no place for 'layer2\.0\.se\.weight'"),
        (editWeights({"fc.bias": np.ones(6)}), r"in fc: 'b' is float64 \(6,\), but must be float32 \(5,\)"),
        (editWeights({"layer1.0.conv1.weight": np.ones((4, 9, 3, 3))}), "do not fit together"),
    ],
)
def test_a_faulty_folder_is_named(damage, message, tmp_path):
    publish(tmp_path)
    damage(tmp_path)

    with pytest.raises(CheckpointError, match=message):
        pretrained(tmp_path)


def test_what_is_neither_a_folder_nor_a_name_is_refused(tmp_path):
    for source in ("resnet18", "./no/such", tmp_path / "none"):
        with pytest.raises(CheckpointError, match="neither a folder nor a name such as"):
            pretrained(source)


def test_offline_the_error_says_what_to_do(tmp_path):
    pytest.importorskip("huggingface_hub")
    code = """
        import puzzle
        try:
            puzzle.models.pretrained("timm/resnet18.a1_in1k")
        except puzzle.errors.CheckpointError as error:
            print(error)
    """
    message = runPython(code, HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path).stdout

    assert "copy config.json and model.safetensors from the model's page into a folder" in message


@pytest.mark.slow
@pytest.mark.parametrize(("name", "depths"), [("resnet18", (2, 2, 2, 2)), ("resnet50", (3, 4, 6, 3))])
def test_the_published_weights_match_pytorch_and_know_a_photograph(name, depths, tmp_path):
    from huggingface_hub import hf_hub_download
    from matplotlib.cbook import get_sample_data
    from safetensors.torch import load_file

    (tmp_path / "a").mkdir()
    (tmp_path / "a/hopper.jpg").symlink_to(get_sample_data("grace_hopper.jpg", asfileobj=False))
    x, twin = ImageFolder(tmp_path)[:], ResNet(depths, name == "resnet50")
    twin.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    net = pretrained(f"timm/{name}.a1_in1k")

    for logits in (net(x).get(), Calculator(net).calcFromHost(x)):
        np.testing.assert_allclose(logits, twin.logitsOf(x), rtol=0, atol=1e-3)
        ranking = list(np.argsort(-logits[0]))
        assert (ranking[0] in (MILITARY_UNIFORM, BOW_TIE), MILITARY_UNIFORM in ranking[:3]) == (True, True)


def test_the_side_to_resize_to_follows_from_the_share_that_is_cropped(tmp_path):
    publish(tmp_path)
    editConfig(architecture="resnet18", input_size=[3, 224, 224], crop_pct=0.95)(tmp_path)

    assert puzzle.load(pretrained(tmp_path).save()).getAttr("resize") == 235


def test_no_setting_of_a_config_is_dropped_in_silence(tmp_path, caplog):
    publish(tmp_path)
    editConfig(architecture="resnet18", mean=[0.25] * 3, crop_pct=0.95, model_args={"drop_rate": 0.0})(tmp_path)
    net = pretrained(tmp_path)
    assert (list(net.getAttr("mean")), net.getAttr("cropShare"), caplog.text) == ([0.25] * 3, 0.95, "")

    editConfig(architecture="resnet18", model_args={"drop_rate": 0.2})(tmp_path)
    pretrained(tmp_path)
    assert "without the drop_rate" in caplog.text
