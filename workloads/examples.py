"""The labelled data: tables and images for the classifiers, and passages for the language models.

The default table is "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak; CC BY 4.0).
"""

from __future__ import annotations

import functools
import gzip
import io
import math
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import images
import numpy as np
import textfiles
import torch
from numpy.typing import NDArray
from runtime import refuse
from torch import Tensor

CONTEXT = 32  # Bytes of text.
_MOST_HELD_OUT = 128  # Passages.
_IMAGE_SIDE = 32
_LABEL_HEADINGS = ("label", "labels", "target", "class")
_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")


@dataclass(frozen=True)
class Picture:
    """How to read a row of numbers as an image."""

    channels: int
    side: int
    brightest: float


@dataclass(frozen=True)
class Examples:
    """Labelled inputs, split into those to learn and those held out. The split is the same for every seed."""

    inputs: Tensor
    labels: Tensor
    held_out_inputs: Tensor
    held_out_labels: Tensor
    classes: int
    names: Sequence[str] = ()  # A classifier's labels, in the order of their numbers.
    picture: Picture | None = None

    def draw(self, count: int, order: torch.Generator) -> tuple[Tensor, Tensor]:
        chosen = torch.randint(len(self.labels), (count,), generator=order)
        return self.inputs[chosen], self.labels[chosen]

    def with_few_held_out(self, most: int) -> Examples:
        return replace(self, held_out_inputs=self.held_out_inputs[:most], held_out_labels=self.held_out_labels[:most])


def of_bytes(path: Path | None) -> Examples:
    data = torch.frombuffer(bytearray(textfiles.text(path).encode() + b"\n"), dtype=torch.uint8)
    if len(data) < (least := 20 * CONTEXT):
        refuse(f"{path} has too little text; the least is {least} bytes")
    return passages(data, CONTEXT, 256, _MOST_HELD_OUT)


def passages(tokens: Tensor, length: int, vocabulary: int, about_held_out: int) -> Examples:
    """Passages of a text, with each token labelled by the next. The last tenth is held out."""
    learnt, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    every = learnt.unfold(0, length + 1, 1)
    tests = held_out.unfold(0, length + 1, max(length, len(held_out) // about_held_out))
    return Examples(every[:, :-1], every[:, 1:], tests[:, :-1], tests[:, 1:], vocabulary)


def _has_images(path: Path) -> bool:
    """A table may lie beside the classes' folders."""
    return not textfiles.has_tables(path) or images.has_classes(path)


def of_numbers(path: Path | None, image_side: int | None) -> Examples:
    """The rows of a table, or the pixels of images in grey, scaled to at most 1."""
    if path and _has_images(path):
        pixels, names, held_out = images.read(path, image_side or _IMAGE_SIDE, "L")
        return split(torch.from_numpy(pixels) / 255, names, path, held_out)
    features, names = _rows(path) if path else digits()
    inputs = torch.from_numpy(features / np.maximum(np.abs(features).max(axis=0), 1e-30)).float()
    return split(inputs, names, path)


def of_images(path: Path | None, side: int | None) -> Examples:
    """Images in colour, or a table whose rows are square images in grey."""
    if path and _has_images(path):
        side = side or _IMAGE_SIDE
        pixels, names, held_out = images.read(path, side, "RGB")
        return replace(split(torch.from_numpy(pixels), names, path, held_out), picture=Picture(3, side, 255))
    table = of_numbers(path, None)
    return replace(table, picture=Picture(1, square_side(table.inputs.shape[1]), 1))


def square_side(features: int) -> int:
    if (side := math.isqrt(features)) ** 2 != features or side < 2:
        refuse(f"this model takes each row as a square image, and {features} numbers do not make one")
    return side


def split(inputs: Tensor, names: Sequence[str], source: Path | None, held_out: Sequence[bool] = ()) -> Examples:
    """A fifth of each class is held out, unless the user has said which are."""
    classes, labels, counts = np.unique(names, return_inverse=True, return_counts=True)
    if len(classes) < 2 or (counts.min() < 5 and not held_out):
        rarest = f"{str(classes[counts.argmin()])[:60]!r} has {counts.min()}"
        refuse(f"{source} needs two labels or more, with five examples or more of each; {rarest}")
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_held_out = np.array(held_out)[shuffled] if held_out else np.isin(shuffled, by_class[::5])
    learnt, tests, targets = shuffled[~is_held_out], shuffled[is_held_out], torch.from_numpy(labels)
    return Examples(inputs[learnt], targets[learnt], inputs[tests], targets[tests], len(classes), classes.tolist())


@functools.cache
def digits() -> tuple[NDArray[np.float64], list[str]]:
    """The shipped digits and their labels. pkgutil reads the file from a folder or from the nodes' zip archive."""
    packed = pkgutil.get_data(__name__, "digits.csv.gz")
    assert packed
    table = np.loadtxt(io.BytesIO(gzip.decompress(packed)), delimiter=",")
    return table[:, :-1], [f"{label:g}" for label in table[:, -1]]


def _rows(folder: Path) -> tuple[NDArray[np.float64], list[str]]:
    """The features and labels in a folder's tables. The label is in the column that is named so, or the last."""
    features: list[list[float]] = []
    labels = []
    headings, columns = set(), 0
    for file, content in textfiles.read(folder, textfiles.TABLES).items():
        rows = textfiles.cells_of(file, content)
        heading = [cell.lower() for cell in rows[0][1]] if rows else []
        has_heading = "label" in heading or (len(heading) > 1 and all(math.isnan(_number(c)) for c in heading[:-1]))
        named = (heading.index(name) for name in _LABEL_HEADINGS if has_heading and name in heading)
        column = next(named, len(heading) - 1)
        # Rows are often sorted by their labels, which a column that counts them would give away.
        unused = {column, *(place for place, name in enumerate(heading) if has_heading and name in _ROW_NUMBERS)}
        headings |= {tuple(heading)} if has_heading else set()
        if len(headings) > 1:
            refuse(f"{file} has other columns than the files before it, or has them in another order")
        for line, cells in rows[has_heading:]:
            if len(cells) < 2:
                refuse(f"{file}, line {line}: a row needs numbers and a label, with commas between them")
            if len(cells) != (columns := columns or len(heading)):
                refuse(f"{file}, line {line}: {len(cells)} columns, where the rows before it have {columns}")
            labels.append(textfiles.checked_label(cells[column], file, line))
            cells = [cell for place, cell in enumerate(cells) if place not in unused]
            if bad := [cell for cell in cells if not math.isfinite(_number(cell))]:
                hint = "; write decimals with a point, and no other separator" * ("," in bad[0])
                hint = hint or "; text needs a Hugging Face model" * (" " in bad[0])
                refuse(f"{file}, line {line}: {bad[0][:60]!r} is not a number{hint}")
            features.append(list(map(float, cells)))
    if not features or not features[0]:
        refuse(f"the tables of {folder} have no rows with numbers")
    if len(set(labels)) > len(labels) / 2:
        taken = f"the column {heading[column]!r}" if has_heading else "the last column"
        refuse(f"{file} has no label: the values of {taken} hardly repeat. Name the labels' column `label`")
    return np.array(features), labels


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
