"""Residual networks (He et al., 2016), with torchvision's parameter names."""

import math
from collections.abc import Callable, Sequence

from distnn import nn
from distnn.autodiff.field import DifferentiableField, GradientPort
from distnn.autodiff.ops.pooling import avg_pool2d, global_avg_pool
from distnn.autodiff.tracing import traced
from distnn.kernels.layout import CHANNELS_LAST, zero_padded
from distnn.kernels.memory import Array
from distnn.nn.random import generator


class PaddedShortcut(nn.Module):
    """The paper's shortcut A, which takes every `stride`-th pixel and adds channels of zeros on both sides."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.margin = (out_channels - in_channels) // 2
        self.stride = stride

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        return pad_channels(avg_pool2d(x, 1, self.stride), self.margin)


@traced
def pad_channels(x: DifferentiableField, margin: int) -> DifferentiableField:
    count, channels, *size = x.shape

    def pad(values: Array) -> Array:
        return zero_padded(values, (count, channels + 2 * margin, *size), CHANNELS_LAST, (0, margin))

    return DifferentiableField(
        pad(x.forward), input=GradientPort(x, pad, lambda gradient: gradient[:, margin : margin + channels])
    )


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, in_channels: int, width: int, stride: int, downsample: nn.Module | None) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_and_norm(in_channels, width, 3, stride)
        self.conv2, self.bn2 = _conv_and_norm(width, width, 3)
        self.downsample = downsample

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        y = self.bn1(self.conv1(x)).relu()
        shortcut = x if self.downsample is None else self.downsample(x)
        return (self.bn2(self.conv2(y)) + shortcut).relu()


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, in_channels: int, width: int, stride: int, downsample: nn.Module | None) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_and_norm(in_channels, width, 1)
        self.conv2, self.bn2 = _conv_and_norm(width, width, 3, stride)
        self.conv3, self.bn3 = _conv_and_norm(width, width * self.expansion, 1)
        self.downsample = downsample

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        shortcut = x if self.downsample is None else self.downsample(x)
        return (self.bn3(self.conv3(y)) + shortcut).relu()


class ResNet(nn.Module):
    """A stem, stages `layer1`, `layer2`... that each halve the image and double the width, and the classifier `fc`."""

    def __init__(
        self,
        stem: tuple[nn.Conv2d, nn.BatchNorm2d, nn.Module | None],
        block: type[BasicBlock | Bottleneck],
        depths: Sequence[int],
        shortcut: Callable[[int, int, int], nn.Module],
        num_classes: int,
    ) -> None:
        super().__init__()
        self.conv1, self.bn1, self.maxpool = stem
        self.stages = len(depths)
        channels = self.conv1.out_channels
        for stage, depth in enumerate(depths):
            blocks, width = nn.Sequential(), self.conv1.out_channels * 2**stage
            for index in range(depth):
                stride, outputs = 2 if stage and not index else 1, width * block.expansion
                downsample = shortcut(channels, outputs, stride) if channels != outputs else None
                blocks.append(block(channels, width, stride, downsample))
                channels = outputs
            setattr(self, f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x: DifferentiableField) -> DifferentiableField:
        x = self.bn1(self.conv1(x)).relu()
        if self.maxpool is not None:
            x = self.maxpool(x)
        for stage in range(self.stages):
            x = getattr(self, f"layer{stage + 1}")(x)
        return self.fc(global_avg_pool(x).flatten(1))


def cifar_resnet(depth: int = 20, num_classes: int = 10) -> ResNet:
    """Returns the paper's network for CIFAR images, (N, 3, 32, 32). `depth` is 6n + 2."""
    if depth < 8 or depth % 6 != 2:
        raise ValueError(f"depth must be 6n + 2, such as 20, 32, 44 or 56, not {depth}.")
    return ResNet((*_conv_and_norm(3, 16, 3), None), BasicBlock, [depth // 6] * 3, PaddedShortcut, num_classes)


def resnet18(num_classes: int = 1000) -> ResNet:
    return _for_imagenet(BasicBlock, [2, 2, 2, 2], num_classes)


def resnet50(num_classes: int = 1000) -> ResNet:
    return _for_imagenet(Bottleneck, [3, 4, 6, 3], num_classes)


def _for_imagenet(block: type[BasicBlock | Bottleneck], depths: Sequence[int], num_classes: int) -> ResNet:
    def projection(in_channels: int, out_channels: int, stride: int) -> nn.Module:
        return nn.Sequential(*_conv_and_norm(in_channels, out_channels, 1, stride))

    model = ResNet((*_conv_and_norm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)), block, depths, projection, num_classes)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):  # He's initialisation by fan-out, as in torchvision.
            deviation = math.sqrt(2 / (layer.out_channels * math.prod(layer.kernel_size)))
            layer.weight.forward[...] = generator().normal(0, deviation, layer.weight.shape)
    return model


def _conv_and_norm(inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, bias=False), nn.BatchNorm2d(outputs)
