"""Residual networks, as K. He, X. Zhang, S. Ren and J. Sun describe them (CVPR 2016), each as a row of layers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from examples import Picture
from torch import Tensor, nn

BLOCKS = {"resnet-18": (2, 2, 2, 2), "resnet-34": (3, 4, 6, 3), "resnet-50": (3, 4, 6, 3)}
_WIDTH, _EXPANSION = 64, 4
_LEAST_LARGE_SIDE = 64  # A smaller image is not shrunk before the first block.


class Pixels(nn.Module):
    """Turns rows of numbers into normalised images in colour."""

    def __init__(
        self, picture: Picture, side: int, mean: Sequence[float] = (0.5,), deviation: Sequence[float] = (0.5,)
    ) -> None:
        super().__init__()
        self._picture = picture
        self._side = side
        self._mean, self._deviation = (torch.tensor(each).view(-1, 1, 1) for each in (mean, deviation))

    def forward(self, rows: Tensor) -> Tensor:
        picture = self._picture
        x = (rows / picture.brightest).reshape(-1, picture.channels, picture.side, picture.side)
        if picture.side != self._side:
            x = nn.functional.interpolate(x, self._side, mode="bilinear")
        return (x.expand(-1, 3, -1, -1) - self._mean.to(x.device)) / self._deviation.to(x.device)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        self.outputs = width * _EXPANSION if is_bottleneck else width
        if is_bottleneck:
            narrow = [_convolution(inputs, width, 1), nn.ReLU(), _convolution(width, width, 3, stride)]
            self.residual = nn.Sequential(*narrow, nn.ReLU(), _convolution(width, self.outputs, 1))
        else:
            self.residual = nn.Sequential(
                _convolution(inputs, width, 3, stride), nn.ReLU(), _convolution(width, width, 3)
            )
        is_alike = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if is_alike else _convolution(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.shortcut(x) + self.residual(x))


class Head(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mean(dim=(2, 3)))  # On a GPU, the gradient of adaptive pooling does not repeat.


def build(name: str, picture: Picture, side: int, classes: int, width: int | None) -> nn.Sequential:
    channels = width = width or _WIDTH
    if side < _LEAST_LARGE_SIDE:
        stem = [_convolution(3, width, 3), nn.ReLU()]
    else:
        stem = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers: list[nn.Module] = [nn.Sequential(Pixels(picture, side), *stem)]
    for group, count in enumerate(BLOCKS[name]):
        for place in range(count):
            block = Block(channels, width << group, 2 if group and not place else 1, name == "resnet-50")
            layers.append(block)
            channels = block.outputs
    return nn.Sequential(*layers, Head(channels, classes))
