"""Operators that have nothing but a CPU kernel, and so always fall back."""

import torch

_library = torch.library.Library("cpu_only", "DEF")
for _schema, _kernel in {
    "sine(Tensor x) -> Tensor": torch.sin,
    "sine.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)": torch.sin,
    "sine_(Tensor(a!) x) -> Tensor(a!)": torch.sin_,
    "cosine(Tensor x) -> Tensor": torch.cos,
}.items():
    _library.define(_schema)
    _library.impl(_schema.partition("(")[0], _kernel, "CPU")
_library.impl("sine", torch.empty_like, "Meta")

sine, sine_, cosine = torch.ops.cpu_only.sine, torch.ops.cpu_only.sine_, torch.ops.cpu_only.cosine
