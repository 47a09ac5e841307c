"""Every test sees the best device five times: as it is, and under four profiles (see `support`)."""

import os

os.environ["ANYGPU_DEVICES"] = "0,0@minimal,0@ampere,0@avx2,0@hopper"
os.environ["ANYGPU_STRICT"] = "1"

import pytest
import torch
from hypothesis import settings

import anygpu  # noqa: F401

settings.register_profile("anygpu", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("anygpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
