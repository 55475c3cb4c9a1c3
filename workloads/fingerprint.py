"""Describes a model's weights, so that two runs can be compared without keeping either's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch

_SKETCH_LENGTH = 16


def describe(weights: Iterable[torch.Tensor]) -> dict[str, object]:
    """A hash, and 16 fixed random projections, from which the distance between two models can be estimated.

    Each projection takes every 16th number, so one pass makes them all.
    """
    digest, sketch = hashlib.sha256(), torch.zeros(_SKETCH_LENGTH, dtype=torch.float64)
    directions = torch.Generator().manual_seed(0)
    for weight in weights:
        flat = weight.detach().flatten().to("cpu", torch.float32)
        digest.update(flat.numpy().tobytes())
        products = flat * torch.randn(len(flat), generator=directions, device="cpu")
        sketch += torch.nn.functional.pad(products, (0, -len(flat) % _SKETCH_LENGTH)).view(-1, _SKETCH_LENGTH).sum(0)
    return {"weights_sha256": digest.hexdigest(), "weights_sketch": sketch.tolist()}
