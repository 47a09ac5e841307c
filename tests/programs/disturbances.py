"""Puts into a program what changes none of its values, but what the queue of deferred operators must allow for."""

import random
from dataclasses import replace

from .program import Statement

#: Each is about the tensor `{0}`.
_DISTURBANCES = {
    "read": "{0}.detach().to('cpu', copy=True)",
    "hook": "if {0}.requires_grad:\n    {0}.register_hook(lambda g: [g is None or g.cpu(), None][1])",
    "exception": "try:\n    torch.cat([{0}.detach()[None], {0}.detach()[None, None]])\nexcept RuntimeError:\n    pass",
    "thread": (
        "import threading\nthread = threading.Thread(target=lambda x={0}.detach(): x.clone())\n"
        "thread.start()\nthread.join()"
    ),
    "statistics": "torch.anygpu.memory_allocated()",
}


def disturbed(program):
    """Most values are also deleted after their last use, as in a program whose functions return."""
    chance, statements = random.Random(program.source()), []
    for position, statement in enumerate(program.statements):
        statements.append(statement)
        for name in statement.defines:
            if chance.random() < 0.2:
                kind = chance.choice(list(_DISTURBANCES))
                statements.append(Statement(kind, _DISTURBANCES[kind].format(name)))
        needed = {
            *program.results,
            *program.draws,
            *(n for each in program.statements[position + 1 :] for n in each.uses),
        }
        for name in (*statement.uses, *statement.defines):
            if name not in needed and chance.random() < 0.9:
                statements.append(Statement("deletion", f"del {name}"))
    return replace(program, statements=tuple(statements))
