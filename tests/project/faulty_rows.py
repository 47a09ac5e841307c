"""A benchmark group in which anygpu misbehaves in every way but one."""

import os

import torch

from benchmarks.row import Case, Row

_BEHAVIOURS = {
    "wrong": lambda x: x * 1.001,
    "nan": lambda x: x * torch.nan,
    "misshapen": lambda x: x[:1],
    "raising": lambda x: x.view(7),
    "crashing": lambda x: os._exit(1),
    "right": lambda x: x,
}


def rows(large):
    for name, behaviour in _BEHAVIOURS.items():

        def prepare(device, behaviour=behaviour):
            x = torch.ones(4).to(device)
            return Case(lambda: behaviour(x) if device.type == "anygpu" else x)

        yield Row(name, prepare, "us")
