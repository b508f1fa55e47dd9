"""Real training tools, which have environments of their own, and a real agent to run them."""

import os
from pathlib import Path

import pytest

from tests.e2e.conftest import join
from tests.support.services import unavailable

__all__ = ["join"]

_PEERS = Path(__file__).parents[2] / ".peers"


def _bin_folder(variable, name, program):
    folder = Path(os.environ.get(variable) or _PEERS / name / "bin").absolute()
    if not (folder / program).exists():
        unavailable(f"{folder} has no {program}; run .ci/install, or set {variable}")
    return folder


@pytest.fixture(scope="session")
def trainers():
    """The bin folder of a venv with PyTorch, Lightning, Transformers, Accelerate, Hydra and uv."""
    return _bin_folder("GPUDECK_TEST_TRAINERS", "trainers", "torchrun")


@pytest.fixture(scope="session")
def conda():
    """The bin folder of a conda environment that has conda itself."""
    return _bin_folder("GPUDECK_TEST_CONDA", "conda", "conda")
