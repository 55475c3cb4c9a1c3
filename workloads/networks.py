"""The small models. Each is a row of layers: one for the input, ``depth`` hidden ones, and one that gives scores."""

from __future__ import annotations

import argparse
import math
from typing import cast

import torch
from examples import CONTEXT, Examples, square_side
from runtime import refuse
from torch import Tensor, nn

HEAD_WIDTH = 8
WIDTHS = {"mlp": 96, "cnn": 12, "gpt": 32}


class Embedding(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(classes, width)
        self.places = nn.Parameter(0.1 * torch.randn(CONTEXT, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.places + self.tokens.forward(tokens.long())


class Block(nn.Module):
    """A transformer block. It does not know how many heads it has, so it works unchanged with a share of them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.ask = nn.Linear(width, 3 * width)
        self.gather = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.ask(self.norm(x)).unflatten(-1, (-1, 3, HEAD_WIDTH)).permute(3, 0, 2, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.gather(seen.transpose(1, 2).flatten(2))
        return cast("Tensor", x + self.think(x))


def build(options: argparse.Namespace, data: Examples, stages: int = 1, shards: int = 1) -> nn.Sequential:
    """A size that was not given is raised until the model divides into that many stages, or shards of a layer."""
    unit = shards * (HEAD_WIDTH if options.model == "gpt" else 1)
    width = options.width or math.ceil(WIDTHS[options.model] / unit) * unit
    depth = options.depth or max(2, stages - 2)
    if width % unit:
        refuse(f"a width of {width} does not divide here; it must be a multiple of {unit}")
    if depth + 2 < stages:
        refuse(f"a depth of {depth} leaves a rank with no layer; the least here is {stages - 2}")
    torch.manual_seed(options.seed)
    if options.model == "gpt":
        last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, data.classes))
        return nn.Sequential(Embedding(data.classes, width), *(Block(width) for _ in range(depth)), last)
    layers = (_mlp if options.model == "mlp" else _cnn)(data.inputs.shape[1], width, depth, data.classes)
    for weight in (each for each in layers.parameters() if each.dim() > 1):
        nn.init.kaiming_uniform_(weight, nonlinearity="relu")
    return layers


def _mlp(features: int, width: int, depth: int, classes: int) -> nn.Sequential:
    layers = [nn.Sequential(nn.Linear(size, width), nn.ReLU()) for size in [features] + [width] * depth]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def _cnn(features: int, width: int, depth: int, classes: int) -> nn.Sequential:
    side = square_side(features)
    pooled = width * (side // 2) ** 2
    return nn.Sequential(
        nn.Sequential(nn.Unflatten(1, (1, side, side)), nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()) for _ in range(depth)),
        nn.Sequential(nn.Flatten(), nn.Linear(pooled, 8 * width), nn.ReLU(), nn.Linear(8 * width, classes)),
    )


def share(layers: int, stage: int, stages: int) -> slice:
    return slice(layers * stage // stages, layers * (stage + 1) // stages)


def loss(scores: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten().long())
