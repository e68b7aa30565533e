"""Networks that are a plain `Sequential`."""

from collections.abc import Sequence
from itertools import pairwise

from distnn import nn


def mlp(sizes: Sequence[int]) -> nn.Sequential:
    """Returns dense layers from `sizes[0]` inputs to `sizes[-1]` outputs, with ReLUs between. It flattens each row."""
    if len(sizes) < 2:
        raise ValueError(f"sizes must give at least the numbers of inputs and outputs, as [784, 10] does, not {sizes}.")
    return nn.Sequential(*_head(sizes))


def lenet5(num_classes: int = 10) -> nn.Sequential:
    """Returns LeNet-5 (LeCun et al., 1998) with ReLU and max pooling, for (N, 1, 28, 28)."""
    first = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, *_head([400, 120, 84, num_classes]))


def cifar_vgg(num_classes: int = 10) -> nn.Sequential:
    """Returns VGG-16's convolutions (Simonyan and Zisserman, 2015) with batch norm, for (N, 3, 32, 32)."""
    layers: list[nn.Module] = []
    channels = 3
    for depth, width in (2, 64), (2, 128), (3, 256), (3, 512), (3, 512):
        for _ in range(depth):
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, *_head([512, 512, num_classes]))


def _head(sizes: Sequence[int]) -> list[nn.Module]:
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return [nn.Flatten(), *layers[:-1]]
