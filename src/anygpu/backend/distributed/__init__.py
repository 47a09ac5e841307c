"""The process group "anygpu": `torch.distributed`'s operators for the device, staged through the host and gloo."""

from __future__ import annotations

import torch.distributed as dist

from anygpu.backend.distributed import collectives, links, messages
from anygpu.backend.library import KEY, NAME, library
from anygpu.backend.private import c10d, dtensor, works


def register() -> None:
    dist.Backend.register_backend(NAME, links.create_group, devices=["cpu", NAME])
    for name, function in (collectives.KERNELS | messages.KERNELS).items():
        c10d.serve(library("c10d"), name, function, KEY)
    works.answer_questions()
    c10d.count_used_parameters_on_the_host()
    dtensor.seed_shards()
