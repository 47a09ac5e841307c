"""PyTorch's own operator suite, `op_db`, on the device beside the CPU. See `python -m tests.operators --help`.

Importing `op_db` freezes PyTorch's global flags and replaces Hypothesis's profile, so pytest runs it in a child.
"""
