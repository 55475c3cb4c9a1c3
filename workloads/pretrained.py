"""Hugging Face's models: image classifiers, text classifiers and causal language models, by name or from a folder.

A model's own code is never run.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import examples
import networks
import textfiles
import torch
from examples import Examples
from resnet import Pixels
from runtime import in_one_line, refuse
from torch import Tensor, nn

PADDING = -1  # It follows the tokens of a text that is shorter than its row.
_SEQUENCE_LENGTH, _IMAGE_SIDE = 64, 224
_HELD_OUT_PASSAGES = 32
_CLASSES = {
    "images": "AutoModelForImageClassification",
    "texts": "AutoModelForSequenceClassification",
    "language": "AutoModelForCausalLM",
}


def _library() -> Any:
    try:
        import transformers
    except ImportError as error:
        refuse(f"a Hugging Face model needs transformers in the job's Python: {error}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def _load(loader: str, name: str, **options: object) -> Any:
    library = _library()
    try:
        return getattr(library, loader).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The errors of the library, of the hub and of the files' formats have no common base.
        refuse(f"cannot load {name}: {in_one_line(error)}")


@functools.cache
def _config(name: str) -> Any:
    return _load("AutoConfig", name)


@functools.cache
def tokenizer(name: str) -> Any:
    loaded = _load("AutoTokenizer", name)
    if len(loaded) <= len(loaded.all_special_tokens):  # With no files, the library makes an empty one.
        refuse(f"{name} has no tokenizer; save it in the same folder as the model")
    return loaded


def task_of(name: str) -> str:
    """What the model is given: `images` or `texts` to classify, or `language` to continue."""
    config, library = _config(name), _library()
    if type(config) in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return "images"
    if any(each.endswith(("ForCausalLM", "LMHeadModel")) for each in config.architectures or ()):
        return "language"
    if type(config) not in library.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        refuse(
            f"{name} is a {config.model_type}: not an image classifier, a text classifier or a causal language model"
        )
    return "texts"


def _image_side(options: argparse.Namespace) -> int:
    side = getattr(_config(options.model), "image_size", None)
    return int(side if isinstance(side, int) else options.image_size or _IMAGE_SIDE)


def examples_for(options: argparse.Namespace) -> Examples:
    name, task = options.model, task_of(options.model)
    if task == "images":
        return examples.of_images(options.data, options.image_size or _image_side(options))
    length = options.sequence_length or _SEQUENCE_LENGTH
    if length > (longest := getattr(_config(name), "max_position_embeddings", length)):
        refuse(f"{name} takes at most {longest} tokens, and sequence_length is {length}")
    if task == "language":
        tokens = tokens_of(name, textfiles.text(options.data))
        if len(tokens) < (least := 10 * (length + 1)):
            refuse(f"{options.data} has too little text; for this sequence_length the least is {least} tokens")
        return examples.passages(tokens, length, len(tokenizer(name)), _HELD_OUT_PASSAGES)
    if not options.data:
        refuse(f"{name} classifies text, so it needs `data`: a .csv file with the columns text and label")
    texts, labels = textfiles.labelled_texts(options.data)
    rows = tokenizer(name)(texts, truncation=True, max_length=length).input_ids
    inputs = torch.tensor([row + [PADDING] * (length - len(row)) for row in rows], dtype=torch.int32)
    return examples.split(inputs, labels, options.data)


def tokens_of(name: str, text: str) -> Tensor:
    return torch.tensor(tokenizer(name)(text, add_special_tokens=False, verbose=False).input_ids)


def language_model(name: str) -> Any:
    return _load(_CLASSES["language"], name).float()


class Pretrained(nn.Module):
    """A model that takes the rows of its examples, and gives a score for each of their classes."""

    def __init__(self, options: argparse.Namespace, data: Examples) -> None:
        super().__init__()
        name = options.model
        self.task = task_of(name)
        self._own_classes = None if self.task == "language" else _own_classes(_config(name), data.names)
        self.has_new_head = self.task != "language" and self._own_classes is None
        head = {"num_labels": data.classes, "ignore_mismatched_sizes": True} if self.has_new_head else {}
        torch.manual_seed(options.seed)
        self.inner = _load(_CLASSES[self.task], name, **head).float().train()
        if data.picture:
            self._pixels = Pixels(data.picture, _image_side(options), *_normalisation(name))
        elif self.inner.config.pad_token_id is None:
            self.inner.config.pad_token_id = tokenizer(name).pad_token_id or tokenizer(name).eos_token_id or 0

    def forward(self, rows: Tensor) -> Tensor:
        if self.task == "images":
            scores = self.inner(pixel_values=self._pixels(rows)).logits
        elif self.task == "language":
            scores = self.inner(input_ids=rows, use_cache=False).logits
        else:
            rows = rows[:, : max(1, int((rows != PADDING).sum(dim=1).max()))].long()
            is_token = rows != PADDING
            tokens = rows.where(is_token, self.inner.config.pad_token_id)
            scores = self.inner(input_ids=tokens, attention_mask=is_token.long()).logits
        if self._own_classes:
            scores = scores[:, self._own_classes]
        return cast("Tensor", scores)


def _own_classes(config: Any, names: Sequence[str]) -> list[int] | None:
    """The model's own number for each of the data's labels, if it is a classifier that knows them all."""
    if not any(each.endswith("Classification") for each in config.architectures or ()):
        return None
    known = {word.strip().lower(): int(n) for n, label in config.id2label.items() for word in label.split(",")}
    if len(names) == len(config.id2label):
        known = {str(number): int(number) for number in config.id2label} | known
    found = [known.get(name.lower().replace("_", " "), known.get(name.lower())) for name in names]
    return [number for number in found if number is not None] if None not in found else None


def _normalisation(name: str) -> list[Sequence[float]]:
    """The mean and the deviation of the pixels that the model learnt from, if its files say."""
    try:
        settings = json.loads(Path(_library().utils.cached_file(name, "preprocessor_config.json")).read_bytes())
    except OSError:
        return []
    return [settings[key] for key in ("image_mean", "image_std") if settings.get(key)]


def layers_of(model: Any) -> nn.ModuleList:
    """The row of like layers, or of a convolutional network's stages, that makes up the body of a model."""
    counts = getattr(model.config, "num_hidden_layers", None), len(getattr(model.config, "depths", ()))
    rows = (each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) in counts)
    if not (layers := next(rows, None)):
        refuse(
            f"the layers of a {model.config.model_type} cannot be told apart, so each rank must have the whole of it"
        )
    return layers


def keep_stage(
    model: Any, stage: int, stages: int, put_in: Callable[[], Tensor], take_out: Callable[[Tensor], None]
) -> None:
    """Drop the other stages' layers. The model's own code still runs. Hooks put activations in, and take them out."""
    config, layers = model.config, layers_of(model)
    if len(layers) < stages:
        refuse(f"the model has {len(layers)} layers, too few for {stages} ranks")
    own = networks.share(len(layers), stage, stages)
    del layers[own.stop :], layers[: own.start]
    config.num_hidden_layers = len(layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[own]
    for place, layer in enumerate(layers):
        for module in (each for each in layer.modules() if hasattr(each, "layer_idx")):
            module.__setattr__("layer_idx", place)  # type: ignore[arg-type]
    if stage:
        layers[0].register_forward_pre_hook(lambda _, arguments: (put_in(), *arguments[1:]))
    if stage < stages - 1:
        layers[-1].register_forward_hook(lambda _, __, made: take_out(made[0] if isinstance(made, tuple) else made))
