"""Serves a Hugging Face language model. It continues a passage greedily, and is right if its first token is."""

from __future__ import annotations

import argparse
from typing import Any

import examples
import networks
import torch
from job import Job, refuse
from services import as_tokens
from torch import Tensor, nn

_PROMPT_TOKENS, _MOST_LETTERS = 16, 50_000


class LanguageModel:
    def __init__(self, options: argparse.Namespace, job: Job) -> None:
        try:
            import transformers

            transformers.logging.disable_progress_bar()
            tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
            model = transformers.AutoModelForCausalLM.from_pretrained(options.model, trust_remote_code=False)
        except ImportError as error:
            refuse(f"a Hugging Face model needs transformers in the job's Python: {error}")
        except (OSError, ValueError) as error:
            refuse(f"cannot load the language model {options.model}: {' '.join(str(error).split())[:300]}")
        self._model = model.to(job.device, torch.float32).eval().requires_grad_(False)
        self._device = job.device
        text = examples.text(options.data)[:_MOST_LETTERS]
        tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        if len(tokens) <= _PROMPT_TOKENS:
            refuse(f"{options.data} has too little text; the least is {_PROMPT_TOKENS + 1} tokens")
        passages = tokens.unfold(0, _PROMPT_TOKENS + 1, _PROMPT_TOKENS)
        self.prompts, self.labels = passages[:, :-1].float(), passages[:, -1]
        self.outputs: int = options.tokens
        self._is_first = self._is_last = True
        self._caches: dict[int, Any] = {}
        self._hidden = torch.empty(0)

    def keep(self, stage: int, stages: int) -> None:
        """The model's own code still runs, on fewer layers. Hooks put the activations in, and take them out."""
        config = self._model.config
        count = config.num_hidden_layers
        layers = next(m for m in self._model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
        if count < stages:
            refuse(f"the model has {count} layers, too few for {stages} nodes")
        own = networks.share(count, stage, stages)
        del layers[own.stop :], layers[: own.start]
        config.num_hidden_layers = len(layers)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[own]
        for place, layer in enumerate(layers):
            for module in (each for each in layer.modules() if hasattr(each, "layer_idx")):
                module.__setattr__("layer_idx", place)  # type: ignore[arg-type]
        self._is_first, self._is_last = stage == 0, stage == stages - 1
        if not self._is_first:
            layers[0].register_forward_pre_hook(lambda _, arguments: (self._hidden, *arguments[1:]))
        layers[-1].register_forward_hook(self._take_out)

    def _take_out(self, _layer: nn.Module, _input: object, output: Any) -> None:
        self._hidden = output[0] if isinstance(output, tuple) else output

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
