"""A release of PyTorch that lacks one of the private names that anygpu calls."""

import ast
import re
from pathlib import Path

import pytest
import torch
from support import run_python

from anygpu.backend.private import names

LISTS = names.AT_IMPORT, names.FOR_COMPILING, names.FOR_FLEX_ATTENTION, names.FOR_GROUPS, names.FOR_GLOO


def used(source):
    """The dotted names from `torch` on that have a private part."""
    for node in ast.walk(ast.parse(source)):
        paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (path for path in paths if re.fullmatch(r"torch(\.\w+)*\._[^\W_][\w.]*", path))


def test_every_private_name_in_use_is_listed():
    pairs = [pair for each in LISTS for pair in each.items()]
    listed = [f"{owner.replace(':', '.')}.{member}." for owner, members in pairs for member in members.split()]
    paths = {path for file in Path(names.__file__).parent.glob("*.py") for path in used(file.read_bytes())}
    assert "torch._C._set_conj" in paths
    missing = {path for path in paths if not any(each.startswith(f"{path}.") for each in listed)}
    assert missing == {"torch._decomp.decomposition_table.get"}, "a dictionary's method needs no entry"


@pytest.mark.parametrize("owner", ["torch._C", "torch._renamed", "torch:_Renamed"])
def test_a_missing_name_or_module_is_told_in_a_sentence(owner):
    with pytest.raises(ImportError) as raised:
        names.require({"torch._C": "_set_conj"} | {owner: "_gone"})
    path = f"{owner.replace(':', '.')}._gone"
    assert str(raised.value) == f"anygpu needs {path}, which PyTorch {torch.__version__} does not have"


@pytest.mark.slow
def test_the_import_tells_of_a_name_that_only_a_later_call_would_miss():
    process = run_python("import torch; del torch._C._set_conj; import anygpu")
    assert process.stderr.splitlines()[-1].startswith("ImportError: anygpu needs torch._C._set_conj, which PyTorch")
