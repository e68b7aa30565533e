"""Stock networks. Each returns logits."""

from distnn.models.plain import cifar_vgg, lenet5, mlp
from distnn.models.resnet import cifar_resnet, resnet18, resnet50

__all__ = ["cifar_resnet", "cifar_vgg", "lenet5", "mlp", "resnet18", "resnet50"]
