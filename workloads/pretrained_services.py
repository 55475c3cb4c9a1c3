"""Serves Hugging Face's models: a language model that continues a passage, and a classifier."""

from __future__ import annotations

import argparse
from typing import Any

import models
import pretrained
import textfiles
import torch
import torch.distributed as dist
from runtime import refuse
from services import as_tokens
from torch import Tensor, nn

_PROMPT_TOKENS, _MOST_LETTERS = 16, 50_000
_MOST_FITTED, _RIDGE = 256, 0.1


class LanguageModel:
    """It continues a passage greedily, and is right if its first token is."""

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self._model = pretrained.language_model(options.model).to(device).eval().requires_grad_(False)
        self._device = device
        length = options.sequence_length or _PROMPT_TOKENS
        if length + options.tokens > (longest := getattr(self._model.config, "max_position_embeddings", 1 << 30)):
            refuse(f"{options.model} takes at most {longest} tokens, for a prompt and its answer together")
        tokens = pretrained.tokens_of(options.model, textfiles.text(options.data)[:_MOST_LETTERS])
        if len(tokens) <= length:
            refuse(f"{options.data} has too little text; the least is {length + 1} tokens")
        passages = tokens.unfold(0, length + 1, length)
        self.prompts, self.labels = passages[:, :-1].float(), passages[:, -1]
        self.outputs: int = options.tokens
        self._is_first = self._is_last = True
        self._caches: dict[int, Any] = {}
        self._hidden = torch.empty(0)

    def train(self, is_shared: bool) -> None:
        """It is served as it is."""

    def keep(self, stage: int, stages: int) -> None:
        pretrained.keep_stage(self._model, stage, stages, lambda: self._hidden, self._take_out)
        self._is_first, self._is_last = stage == 0, stage == stages - 1

    def _take_out(self, hidden: Tensor) -> None:
        self._hidden = hidden

    def forward(self, request: int, x: Tensor, is_final: bool) -> Tensor:
        self._hidden = x.to(self._device)[None]
        vocabulary = self._model.config.vocab_size
        tokens = as_tokens(self._hidden if self._is_first else torch.zeros_like(self._hidden[..., 0]), vocabulary)
        result = self._model.base_model(tokens, past_key_values=self._caches.pop(request, None), use_cache=True)
        if not is_final:
            self._caches[request] = result.past_key_values
        if not self._is_last:
            return self._hidden[0]
        scores: Tensor = self._model.get_output_embeddings()(result.last_hidden_state[0, -1:])
        return scores.argmax(dim=-1).float()

    def label(self, output: Tensor) -> int:
        return int(as_tokens(output, self._model.config.vocab_size))


class _StageEndError(Exception):
    """It stops a model at the end of a stage, whose activations the model's head could not take."""


class PretrainedClassifier:
    outputs = 1

    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self._data = models.examples_for(options)
        self._model = pretrained.Pretrained(options, self._data).to(device).eval().requires_grad_(False)
        self._device = device
        self._is_first = True
        self._hidden = torch.empty(0)
        self.prompts, self.labels = self._data.held_out_inputs.float(), self._data.held_out_labels

    def train(self, is_shared: bool) -> None:
        """A model that does not know the data's labels gets a new last layer, and the rest stays as it is."""
        if not self._model.has_new_head:
            return
        head = [module for module in self._model.modules() if isinstance(module, nn.Linear)][-1]
        if not (is_shared and dist.get_rank()):
            self._fit(head)
        for weight in head.parameters() if is_shared else ():
            dist.broadcast(weight, 0)

    def _fit(self, head: nn.Linear) -> None:
        """Ridge regression from the layer's inputs to the labels."""
        seen: list[Tensor] = []
        hook = head.register_forward_pre_hook(lambda _, given: seen.append(given[0].reshape(-1, head.in_features)[-1]))
        for row in self._data.inputs[:_MOST_FITTED]:
            self._model(row.to(self._device)[None])
        hook.remove()
        features = torch.stack(seen).double()
        wanted = nn.functional.one_hot(self._data.labels[:_MOST_FITTED], self._data.classes).to(features)
        centred = features - features.mean(0)
        likeness = centred @ centred.T
        ridge = (_RIDGE * likeness.diagonal().mean() + 1e-12) * torch.eye(len(likeness), device=self._device)
        weights = centred.T @ torch.linalg.solve(likeness + ridge, wanted - wanted.mean(0))
        head.weight.copy_(weights.T)
        if head.bias is not None:
            head.bias.copy_(wanted.mean(0) - features.mean(0) @ weights)

    def keep(self, stage: int, stages: int) -> None:
        pretrained.keep_stage(self._model.inner, stage, stages, lambda: self._hidden, self._take_out)
        self._is_first = stage == 0

    def _take_out(self, hidden: Tensor) -> None:
        self._hidden = hidden
        raise _StageEndError

    def forward(self, request: int, x: Tensor, is_final: bool) -> Tensor:
        is_text = self._model.task == "texts"
        self._hidden = x = x.to(self._device)[None]
        if not self._is_first:  # The layers before this stage's get a blank input of the right size.
            x = torch.zeros((1, x.shape[1] if is_text else self.prompts.shape[1]), device=self._device)
        elif is_text:
            x = x.nan_to_num().clamp(pretrained.PADDING, self._model.inner.config.vocab_size - 1).long()
        try:
            scores: Tensor = self._model(x)
        except _StageEndError:
            return self._hidden[0]
        return scores[0]

    def label(self, output: Tensor) -> int:
        return int(output.argmax())
