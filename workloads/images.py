"""Reads images that are kept in a folder for each class."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from runtime import in_one_line, refuse

MOST_BYTES = 2**30  # Of pixels, once the images are resized.
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_TRAINING, _HELD_OUT = ("train", "training"), ("val", "valid", "validation", "test", "testing")


def read(folder: Path, side: int, mode: str) -> tuple[NDArray[np.uint8], list[str], list[bool]]:
    """Each image as a row of pixels, its label, and whether it is held out, if the folder says so of any."""
    parts = {each.name.lower(): each for each in _folders(folder)}
    training = next((parts[name] for name in _TRAINING if name in parts), None)
    labelled = (parts[name] for name in _HELD_OUT if name in parts and _folders(parts[name]))  # A contest's has none.
    held_out = next(labelled, None) if training else None
    learnt, tests = _labelled(training or folder), _labelled(held_out) if held_out else []
    if strangers := {label for _, label in tests} - {label for _, label in learnt}:
        refuse(f"{held_out} has the class {min(strangers)!r}, which {training} lacks")
    files = [*learnt, *tests]
    if len(files) * side * side * len(mode) > MOST_BYTES:
        limit = f"{MOST_BYTES >> 30} GiB of pixels"
        refuse(f"the {len(files):,} images in {folder} come to over {limit}; use fewer, or a smaller image_size")
    pixels = np.empty((len(files), len(mode) * side * side), np.uint8)
    for row, (file, _) in zip(pixels, files):
        row[:] = _pixels(file, side, mode)
    return pixels, [label for _, label in files], [False] * len(learnt) + [True] * len(tests) if tests else []


def has_classes(folder: Path) -> bool:
    """Whether it has a folder of images for training, or several for classes."""
    with_images = [each.name.lower() for each in _folders(folder) if _images_within(each)]
    return len(with_images) > 1 or any(name in _TRAINING for name in with_images)


def _is_shown(path: Path) -> bool:
    """Archives made on a Mac leave folders such as __MACOSX, and hidden files."""
    return not path.name.startswith((".", "__"))


def _folders(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.glob("*")) if each.is_dir() and _is_shown(each)]


def _images(folder: Path) -> list[Path]:
    return [each for each in sorted(folder.glob("*")) if each.suffix.lower() in _SUFFIXES and _is_shown(each)]


def _images_within(folder: Path) -> list[Path]:
    return [*_images(folder), *(image for inner in _folders(folder) for image in _images_within(inner))]


def _labelled(folder: Path) -> list[tuple[Path, str]]:
    found = [(image, each.name) for each in _folders(folder) for image in _images_within(each)]
    if loose := _images(folder):
        refuse(f"{loose[0]} has no label; put each image in a folder that is named for its class")
    if not found:
        refuse(f"{folder} has no .csv files, and no folder of images for each class")
    return found


def _pixels(file: Path, side: int, mode: str) -> NDArray[np.uint8]:
    """The image's middle square, upright, a channel at a time."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        refuse("images need pillow in the job's Python")
    try:
        with Image.open(file) as image:
            image.draft(mode, (side, side))
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            square = ImageOps.fit(upright.convert(mode), (side, side))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        refuse(f"cannot read the image {file}: {in_one_line(error)}")
    return np.atleast_3d(np.asarray(square)).transpose(2, 0, 1).flatten()
