"""What PyTorch's two exporters write, read back and held to the net that it came from."""

import copy
import warnings

import numpy as np
import pytest

import puzzle
from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.optimizers import SGD
from tests.helpers import assertClose

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")
nn, F = torch.nn, torch.nn.functional


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8), nn.SiLU())
        self.tail = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 6, 3, 2), nn.PReLU(6), nn.Hardswish())
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.adaptive_avg_pool2d(self.tail(F.relu6(x + self.block(x))), 1).flatten(1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)
        self.line, self.last = nn.Conv1d(4, 4, 3, padding=1), nn.Conv2d(11, 8, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        low = F.leaky_relu(self.down(x))
        low = self.line(low.flatten(2)).reshape(low.shape)
        smooth = F.interpolate(F.avg_pool2d(low, 3, 1, 1), x.shape[2:], mode="bilinear")
        joined = torch.cat([x, smooth, self.up(low) + F.interpolate(low, scale_factor=2.0)], 1)
        return F.pixel_shuffle(self.last(joined), 2)


class Recurrent(nn.Module):
    def __init__(self, cell, size=6):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 5), nn.Linear(2 * size, 1)
        self.rnn = cell(5, size, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.rnn(self.words(ids))[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(20, 8), nn.Embedding(64, 8), nn.Linear(8, 3)
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.GELU("tanh"))

    def forward(self, ids):
        n, t = ids.shape
        x = self.words(ids) + self.places(torch.arange(t))
        q, k, v = (y.reshape(n, t, 2, 4).transpose(1, 2) for y in self.qkv(self.norm(x)).split(8, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, (ids != 19)[:, None, None])
        mixed = mixed + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(n, t, 8))
        return self.head((x + self.mlp(x)).mean(1)).log_softmax(-1)


def images(rng, n, size):
    return rng.normal(size=(n, 3, size, size + 4)).astype(np.float32)


def tokens(rng, n, size):
    return rng.integers(0, 20, (n, size))


NETS = {
    "conv": (ConvNet, images, ("n", 3, "h", "w")),
    "unet": (UNet, images, ("n", 3, "h", "w")),
    "lstm": (lambda: Recurrent(nn.LSTM, 50), tokens, ("n", "t")),
    "gru": (lambda: Recurrent(nn.GRU), tokens, ("n", "t")),
    "encoder": (Encoder, tokens, ("n", "t")),
}
EXPORTERS = [pytest.param(False, id="script"), pytest.param(True, id="dynamo", marks=pytest.mark.slow)]


def exported(model, inputs, free, path, dynamo, **options):
    """`free` has, for each input, the names of its free axes by their places."""
    names = [f"x{n}" for n in range(len(inputs))]
    if dynamo:
        pytest.importorskip("onnxscript")
        options["dynamic_shapes"] = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free]
    else:
        options["dynamic_axes"] = dict(zip(names, free, strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = tuple(map(torch.from_numpy, inputs))
        torch.onnx.export(model.eval(), given, path, input_names=names, dynamo=dynamo, verbose=False, **options)
    return path


@pytest.fixture(scope="module", params=EXPORTERS)
def dynamo(request):
    return request.param


@pytest.fixture(scope="module", params=NETS)
def case(request, dynamo, tmp_path_factory):
    torch.manual_seed(0)
    build, draw, shape = NETS[request.param]
    model, free = build(), {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
    with torch.no_grad():
        for array in (*model.parameters(), *(x for x in model.buffers() if x.is_floating_point())):
            array += 0.1 * torch.rand_like(array)
    path = tmp_path_factory.mktemp("onnx") / "net.onnx"
    return model, draw, shape, exported(model, [draw(np.random.default_rng(0), 2, 12)], [free], path, dynamo)


def test_results_are_pytorchs_at_other_sizes(case, rng):
    model, draw, _, path = case
    net = puzzle.onnx.load(path)

    for x in (draw(rng, 3, 16), draw(rng, 1, 10)):
        expected = model(torch.from_numpy(x)).detach().numpy()
        assertClose(net(x).get(), expected, 1e-4)
        assertClose(net.predict(x), expected, 1e-4)


def test_the_same_weights_learn_and_training_follows_pytorch(case, rng):
    model, draw, _, path = case
    model, net, x = copy.deepcopy(model).train(), puzzle.onnx.load(path), draw(rng, 4, 12)
    target = rng.normal(size=net.predict(x).shape).astype(np.float32)
    ours, theirs = SGD(learnRate=0.05), torch.optim.SGD(model.parameters(), 0.05)
    ours.setupOn(net)
    trainer = Trainer(net, MSE(), ours, batchsize=4)
    for _ in range(4):  # The later steps are replayed.
        trainer.train(x, target)
        theirs.zero_grad()
        (F.mse_loss(model(torch.from_numpy(x)), torch.from_numpy(target)) / 2).backward()
        theirs.step()

    assert net.numOfParams() == sum(array.numel() for array in model.parameters())
    assertClose(net.predict(x), model.eval()(torch.from_numpy(x)).detach().numpy(), 1e-3)


def test_gradients_pass_the_check(case, rng):
    _, draw, _, path = case
    net, x = puzzle.onnx.load(path), draw(rng, 2, 10)

    report = puzzle.gradientCheck(net, x, rng.normal(size=net.predict(x).shape), MSE())

    assert report, report


def test_a_checkpoint_gives_the_same_net(case, rng):
    _, draw, _, path = case
    net, x = puzzle.onnx.load(path), draw(rng, 2, 10)

    np.testing.assert_array_equal(puzzle.load(net.save()).predict(x), net.predict(x))


@pytest.mark.slow
def test_it_is_exported_again_with_its_free_axes(case, rng, tmp_path):
    _, draw, shape, path = case
    net, x = puzzle.onnx.load(path), draw(rng, 3, 14)

    puzzle.onnx.export(net, shape, tmp_path / "again.onnx")

    (y,) = onnxruntime.InferenceSession(tmp_path / "again.onnx").run(None, {"input": x})
    assertClose(y, net.predict(x), 1e-4)
    assertClose(puzzle.onnx.load(tmp_path / "again.onnx").predict(x), y, 1e-4)


@pytest.mark.slow
def test_the_attention_operator_of_opset_23_is_read(rng, tmp_path):
    model, x = Encoder(), tokens(rng, 3, 9)
    path = exported(model, [tokens(rng, 2, 7)], [{0: "n", 1: "t"}], tmp_path / "net.onnx", True, opset_version=23)
    net, expected = puzzle.onnx.load(path), model(torch.from_numpy(x)).detach().numpy()

    assertClose(net.predict(x), expected, 1e-4)
    assert (report := puzzle.gradientCheck(net, x, expected + 1, MSE())), report
    puzzle.onnx.export(net, ("n", "t"), path)
    assertClose(onnxruntime.InferenceSession(path).run(None, {"input": x})[0], expected, 1e-4)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24, "vocab_size": 30}
FAMILIES = {
    "Bert": SMALL,
    "GPT2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 30, "use_cache": False},
    "Llama": SMALL | {"num_key_value_heads": 2, "use_cache": False},
}


class HiddenStates(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, mask):
        return self.inner(input_ids=ids, attention_mask=mask).last_hidden_state


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models_match_and_have_their_own_weights(family, dynamo, rng, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = HiddenStates(
        getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**FAMILIES[family]))
    )
    with torch.no_grad():
        for array in model.parameters():
            array += 0.1 * torch.randn_like(array)

    def batch(n, t):
        return [tokens(rng, n, t), (np.arange(t) < np.arange(t, t - n, -1)[:, None]).astype(np.int64)]

    net = puzzle.onnx.load(exported(model, batch(2, 7), [{0: "n", 1: "t"}] * 2, tmp_path / "net.onnx", dynamo))
    inputs = batch(3, 9)
    expected = model(*map(torch.from_numpy, inputs)).detach().numpy()

    assertClose(net.predict(inputs), expected, 1e-4)
    assert net.numOfParams() == sum(x.numel() for name, x in model.named_parameters() if "pooler" not in name)
    assert (report := puzzle.gradientCheck(net, inputs, expected + 1, MSE())), report
