"""The networks that the benchmarks time and the tests import, in PyTorch, and their export to ONNX."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResNetBlock(nn.Module):
    """Convolutions, each with a batch norm, beside a shortcut. The names are those of timm's weights."""

    def __init__(self, channels: Sequence[int], filters: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        self.depth = len(filters)
        for index, (size, pair) in enumerate(zip(filters, itertools.pairwise(channels), strict=True)):
            step = stride if index == filters.index(3) else 1
            self.add_module(f"conv{index + 1}", nn.Conv2d(*pair, size, step, size // 2, bias=False))
            self.add_module(f"bn{index + 1}", nn.BatchNorm2d(pair[1]))
        self.downsample = nn.Sequential()
        if stride > 1 or channels[0] != channels[-1]:
            self.downsample.append(nn.Conv2d(channels[0], channels[-1], 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(channels[-1]))

    def forward(self, x: Tensor) -> Tensor:
        hidden = x
        for index in range(1, self.depth + 1):
            hidden = getattr(self, f"bn{index}")(getattr(self, f"conv{index}")(hidden))
            hidden = F.relu(hidden if index < self.depth else hidden + self.downsample(x))
        return hidden


class ResNet(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        channels = 64
        for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[layers]):
            width, blocks = 64 << stage, nn.Sequential()
            widths, filters = (
                ((width, width), (3, 3)) if layers == 18 else ((width, width, 4 * width), (1, 3, 1))
            )
            for index in range(count):
                blocks.append(ResNetBlock((channels, *widths), filters, 2 if stage and not index else 1))
                channels = widths[-1]
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        for stage in range(1, 5):
            x = getattr(self, f"layer{stage}")(x)
        logits: Tensor = self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


def tower(blocks: int, channels: int) -> nn.Module:
    """The trunk of a board game's network."""
    return nn.Sequential(*(ResNetBlock([channels] * 3, (3, 3)) for _ in range(blocks)))


def vgg16_features() -> nn.Module:
    layers, channels = nn.Sequential(), 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            conv = nn.Conv2d(channels, width, 3, padding=1)
            nn.init.kaiming_normal_(conv.weight)  # by default the input would fade behind the biases
            layers.append(conv).append(nn.ReLU())
            channels = width
        layers.append(nn.MaxPool2d(2))
    return layers


class DiffusionBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for channels in (inputs, outputs):
            self.body.append(nn.GroupNorm(32, channels, eps=1e-6)).append(nn.SiLU())
            self.body.append(nn.Conv2d(channels, outputs, 3, padding=1))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shortcut(x) + self.body(x)
        return y


def vae_decoder(widths: Sequence[int]) -> nn.Module:
    """From 4 latent channels to an image, doubling the size between widths. It has no attention."""
    layers = nn.Sequential(nn.Conv2d(4, widths[0], 3, padding=1), DiffusionBlock(widths[0], widths[0]))
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Upsample(scale_factor=2)).append(nn.Conv2d(inputs, inputs, 3, padding=1))
        layers.append(DiffusionBlock(inputs, outputs))
    return layers.extend(
        nn.Sequential(nn.GroupNorm(32, widths[-1]), nn.SiLU(), nn.Conv2d(widths[-1], 3, 3, padding=1))
    )


class UNet3d(nn.Module):
    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._pair(*pair) for pair in itertools.pairwise((1, *widths)))
        rising = list(itertools.pairwise(widths[::-1]))
        self.widen = nn.ModuleList(nn.ConvTranspose3d(*pair, 2, 2) for pair in rising)
        self.up = nn.ModuleList(self._pair(2 * outputs, outputs) for _, outputs in rising)
        self.head = nn.Conv3d(widths[0], 3, 1)

    @staticmethod
    def _pair(inputs: int, outputs: int) -> nn.Module:
        layers = nn.Sequential()
        for channels in (inputs, outputs):
            layers.append(nn.Conv3d(channels, outputs, 3, padding=1))
            layers.append(nn.InstanceNorm3d(outputs, affine=True)).append(nn.LeakyReLU())
        return layers

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            skips.append(stage(F.max_pool3d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([widen(x), skips.pop()], dim=1))
        y: Tensor = self.head(x)
        return y


def with_random_norms(model: nn.Module) -> nn.Module:
    """For inference. Fresh norms hold only ones and zeros, which would hide a parameter that was dropped."""
    for module in model.modules():
        if "Norm" in type(module).__name__:
            for name, tensor in module.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.3, 0.3)))
    return model.eval()


def export(model: nn.Module, example: Tensor, path: Path, *, dynamo: bool, opset: int | None = None) -> Path:
    """By the torch.export-based exporter or the TorchScript one, with an input x whose batch is symbolic."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, (example,), path, input_names=["x"], opset_version=opset, dynamo=dynamo, verbose=False,
            dynamic_shapes=({0: "batch"},) if dynamo else None,
            dynamic_axes=None if dynamo else {"x": {0: "batch"}},
        )  # fmt: skip
    return path


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]  # the input's shape without the batch
    gpu_batch: int
    cpu_batch: int

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return with_random_norms(self.build()).requires_grad_(False)


NETWORKS = {
    "block_640x64": Network(lambda: DiffusionBlock(640, 640), (640, 64, 64), 2, 1),
    "block_512x128": Network(lambda: DiffusionBlock(512, 512), (512, 128, 128), 1, 1),
    "block_256x512": Network(lambda: DiffusionBlock(256, 256), (256, 512, 512), 1, 1),
    "tower": Network(lambda: tower(20, 512), (512, 8, 8), 512, 8),
    "vgg16": Network(vgg16_features, (3, 224, 224), 32, 8),
    "resnet18": Network(lambda: ResNet(18), (3, 224, 224), 32, 8),
    "resnet50": Network(lambda: ResNet(50), (3, 224, 224), 32, 8),
    "unet3d": Network(UNet3d, (1, 64, 64, 64), 2, 1),
    "vae_decoder": Network(lambda: vae_decoder((512, 512, 256, 128)), (4, 32, 32), 4, 1),
}
