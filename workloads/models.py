"""Turns a model's name into its data, its network and its optimizer. It is small, a ResNet, or Hugging Face's."""

from __future__ import annotations

import argparse
from pathlib import Path

import examples
import networks
import pretrained
import resnet
import torch
from examples import Examples
from runtime import refuse
from torch import nn

_MOST_SCORED = 1000  # A large model is scored on so many of the held-out examples.
_SMALL_LEARNING_RATES = {"mlp": 0.05, "cnn": 0.02, "gpt": 0.005}
_RESNET_LEARNING_RATE, _PRETRAINED_LEARNING_RATE = 0.02, 5e-5


def add_options(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*networks.WIDTHS, *resnet.BLOCKS])
    parser.add_argument("--model", default="mlp", help=f"{names}, or a Hugging Face model's name or folder")
    parser.add_argument("--width", type=int, help="of a layer: its units, or its channels")
    parser.add_argument("--depth", type=int, help="the hidden layers")
    parser.add_argument("--data", type=Path, help="a folder of images for each class, or .csv or .txt files")
    parser.add_argument("--image-size", type=int, metavar="PIXELS")
    parser.add_argument("--sequence-length", type=int, metavar="TOKENS")
    parser.add_argument("--check", type=int, metavar="RANKS", help="only see, in one process, that it would load")


def is_small(name: str) -> bool:
    return name in networks.WIDTHS


def is_built_in(name: str) -> bool:
    return is_small(name) or name in resnet.BLOCKS


def examples_for(options: argparse.Namespace) -> Examples:
    if options.model == "gpt":
        return examples.of_bytes(options.data)
    if is_small(options.model):
        return examples.of_numbers(options.data, options.image_size)
    if is_built_in(options.model):
        return examples.of_images(options.data, options.image_size).with_few_held_out(_MOST_SCORED)
    return pretrained.examples_for(options).with_few_held_out(_MOST_SCORED)


def build(options: argparse.Namespace, data: Examples, stages: int = 1, shards: int = 1) -> nn.Module:
    """A built-in model is a row of layers, of which each of so many stages can have some."""
    if is_small(options.model):
        return networks.build(options, data, stages, shards)
    if shards > 1 or (stages > 1 and not is_built_in(options.model)):
        refuse(f"{options.model} cannot be spread in that way")
    if not is_built_in(options.model):
        return pretrained.Pretrained(options, data)
    assert data.picture
    torch.manual_seed(options.seed)
    side = options.image_size or data.picture.side
    layers = resnet.build(options.model, data.picture, side, data.classes, options.width)
    if len(layers) < stages:
        refuse(f"{options.model} has {len(layers)} blocks, too few for {stages} ranks")
    return layers


def batch_size(name: str) -> int:
    if is_built_in(name):
        return 4 if name == "gpt" else 32
    return 2 if pretrained.task_of(name) == "language" else 8


def optimizer(name: str, part: nn.Module, learning_rate: float | None) -> torch.optim.Optimizer:
    """The model's optimizer. It steps one tensor at a time, since some may be sharded and some not."""
    if not is_built_in(name):
        return torch.optim.AdamW(part.parameters(), lr=learning_rate or _PRETRAINED_LEARNING_RATE, foreach=False)
    rate = learning_rate or _SMALL_LEARNING_RATES.get(name, _RESNET_LEARNING_RATE)
    if name == "gpt":
        return torch.optim.AdamW(part.parameters(), lr=rate, eps=1e-6, foreach=False)
    return torch.optim.SGD(part.parameters(), lr=rate, momentum=0.9, foreach=False)


def layers_of(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, nn.Sequential) else list(pretrained.layers_of(model.inner))
