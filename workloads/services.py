"""What ``infer`` serves, and a request for it. All that crosses the network is float32."""

from __future__ import annotations

import argparse
import time
import zlib
from typing import Protocol

import models
import networks
import torch
import torch.distributed as dist
from runtime import report
from torch import Tensor

_TRAINING_STEPS, _RESNET_TRAINING_STEPS, _BATCH_SIZE = 400, 150, 32


class Service(Protocol):
    prompts: Tensor
    labels: Tensor  # For a prompt's first output.
    outputs: int  # For each request. Each but the last is the input for the next.

    def train(self, is_shared: bool) -> None:
        """Learn what it does not know yet. If the ranks share the model, rank 0 learns it for them all."""

    def keep(self, stage: int, stages: int) -> None:
        """Drop the other stages' layers."""

    def forward(self, request: int, x: Tensor, is_final: bool) -> Tensor:
        """Pass an input through the layers that this stage has."""

    def label(self, output: Tensor) -> int: ...


class Classifier:
    """A built-in model, which is trained before it serves."""

    outputs = 1

    def __init__(self, options: argparse.Namespace, device: torch.device, stages: int) -> None:
        self._options = options
        self._data = data = models.examples_for(options)
        self._device = device
        self._layers = torch.nn.Sequential(*models.layers_of(models.build(options, data, stages))).to(device).eval()
        self._is_last, self._is_text = True, options.model == "gpt"
        self.prompts = data.held_out_inputs.float()
        self.labels = data.held_out_labels[:, -1] if self._is_text else data.held_out_labels

    def train(self, is_shared: bool) -> None:
        name = self._options.model
        steps = _TRAINING_STEPS if models.is_small(name) else _RESNET_TRAINING_STEPS
        optimizer = models.optimizer(name, self._layers.train(), None)
        slowing = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        order = torch.Generator().manual_seed(self._options.seed)
        for _ in range(0 if is_shared and dist.get_rank() else steps):
            inputs, labels = (each.to(self._device) for each in self._data.draw(_BATCH_SIZE, order))
            optimizer.zero_grad()
            torch.autograd.backward(networks.loss(self._layers(inputs), labels))
            optimizer.step()
            slowing.step()
        self._layers.eval().requires_grad_(False)
        for weight in self._layers.state_dict().values() if is_shared else ():
            dist.broadcast(weight, 0)

    def keep(self, stage: int, stages: int) -> None:
        self._layers = torch.nn.Sequential(*list(self._layers)[networks.share(len(self._layers), stage, stages)])
        self._is_last = stage == stages - 1

    def forward(self, request: int, x: Tensor, is_final: bool) -> Tensor:
        if isinstance(self._layers[0], networks.Embedding):
            x = as_tokens(x, 256)
        output: Tensor = self._layers(x.to(self._device)[None])[0]
        return output[-1] if self._is_text and self._is_last else output

    def label(self, output: Tensor) -> int:
        return int(output.argmax())


def answer(service: Service, request: Request) -> None:
    """Have a whole model answer a request in this process."""
    request.begin_try()
    x = request.prompt
    for left in reversed(range(service.outputs)):
        request.take(x := service.forward(0, x, is_final=not left))


def as_tokens(x: Tensor, vocabulary: int) -> Tensor:
    """The tokens that a tensor holds. A token that was corrupted in transit becomes some other token."""
    return x.nan_to_num().clamp(0, vocabulary - 1).long()


class Request:
    """One request. Its times count from when it was due, however long it then waited to be sent."""

    def __init__(self, service: Service, number: int, due: float) -> None:
        self.number = number  # From 1. Those of the warm-up are 0, and are not reported.
        self.due = due
        self.prompt = service.prompts[number % len(service.prompts)]
        self.tries = 0
        self.labels: list[int] = []
        self._service = service
        self._times: list[float] = []
        self._checksum = 0

    @property
    def is_answered(self) -> bool:
        return len(self.labels) == self._service.outputs

    @property
    def is_right(self) -> bool:
        return self.labels[0] == int(self._service.labels[self.number % len(self._service.labels)])

    @property
    def latency_s(self) -> float:
        return self._times[-1]

    def begin_try(self) -> None:
        self.tries += 1
        self.labels, self._times, self._checksum = [], [], 0

    def take(self, output: Tensor) -> None:
        self._times.append(time.monotonic() - self.due)
        self.labels.append(self._service.label(output))
        self._checksum = zlib.crc32(output.cpu().numpy().tobytes(), self._checksum)

    def end(self, **more: object) -> None:
        told: dict[str, object] = {}
        if self.is_answered:
            told = {
                "latency_s": self.latency_s,
                "answer": self.labels,
                "right": self.is_right,
                "checksum": self._checksum,
            }
            told |= {"first_token_s": self._times[0]} if len(self._times) > 1 else {}
        if self.number:
            report(request=self.number, tries=self.tries, **told | more)
