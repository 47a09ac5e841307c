"""How each operator becomes part of a loop graph. Importing a module adds its operators to the one table."""

from anygpu.backend.lowerings import (  # noqa: F401
    attention,
    convolution,
    creation,
    decompositions,
    foreach,
    indexing,
    optimizers,
    pointwise,
    pooling,
    products,
    random,
    recurrent,
    reductions,
)
