"""Captures from real clusters, where they lie beside the checkout."""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[2] / "shared/samples"


def sample_file(name):
    if not SAMPLES.is_dir():
        pytest.skip("the captures from real clusters are not ours to ship, and are not beside this checkout")
    return SAMPLES / f"{name}.txt"


def sample(name):
    return sample_file(name).read_text()
