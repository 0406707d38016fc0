"""A ResNet in PyTorch with timm's names, as an oracle."""

import json

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, inmaps, width, outmaps, stride, groups):
        super().__init__()
        if width is None:
            shapes = [(inmaps, outmaps, 3, stride, 1), (outmaps, outmaps, 3, 1, 1)]
        else:
            shapes = [(inmaps, width, 1), (width, width, 3, stride, 1, 1, groups), (width, outmaps, 1)]
        for number, shape in enumerate(shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(*shape, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(shape[1]))
        self.downsample = nn.Identity()
        if inmaps != outmaps or stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inmaps, outmaps, 1, stride, bias=False), nn.BatchNorm2d(outmaps))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return ((self.bn3(self.conv3(y.relu())) if hasattr(self, "bn3") else y) + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, depths, bottleneck, base=64, groups=1, classes=1000):
        super().__init__()
        self.conv1, self.bn1, inmaps = nn.Conv2d(3, base, 7, 2, 3, bias=False), nn.BatchNorm2d(base), base
        for stage, depth in enumerate(depths):
            blocks, maps = nn.Sequential(), base << stage
            width, outmaps = (maps, 4 * maps) if bottleneck else (None, maps)
            for index in range(depth):
                blocks.append(Block(inmaps, width, outmaps, 2 if stage and not index else 1, groups))
                inmaps = outmaps
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(inmaps, classes)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

    def logitsOf(self, x):
        with torch.no_grad():
            return self.eval()(torch.tensor(x)).numpy()


def publish(folder, architecture="resnet18", bottleneck=False, groups=1, dtype=torch.float32):
    """Write a small one with random weights and statistics, and return it."""
    torch.manual_seed(0)
    net = ResNet((2, 1, 1, 2), bottleneck, 4, groups, classes=5)
    for key, values in net.state_dict().items():
        if values.ndim == 1:
            values.uniform_(*((0.5, 1.5) if key.endswith(("weight", "var")) else (-0.3, 0.3)))
    pytest.importorskip("safetensors.torch").save_file(net.to(dtype).state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": [0.5] * 3, "input_size": [3, 64, 64]}}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return net.float()
