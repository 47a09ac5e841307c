"""The structures and constants that anygpu declares, against Khronos' headers and registry in `VULKAN_SDK`."""

import ctypes
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from anygpu.runtime.slang import vulkan

SDK = Path(os.environ.get("VULKAN_SDK", "/usr"))
REGISTRY = SDK / "share/vulkan/registry/vk.xml"


def equalities():
    """Each is an expression in C, and what anygpu takes it to be."""
    types = ElementTree.parse(REGISTRY).iterfind("types/type[@category='struct']/member[@values]/..")
    structure_types = {each.get("name"): each.find("member").get("values") for each in types}
    for name, declared in vars(vulkan).items():
        if name.startswith("_"):
            continue
        if isinstance(declared, int):
            yield f"VK_{name}", declared
        elif isinstance(declared, type) and issubclass(declared, ctypes.Structure):
            yield f"sizeof(Vk{name})", ctypes.sizeof(declared)
            if declared.structure_type is not None:
                yield structure_types[f"Vk{name}"], declared.structure_type
            for member in (member for member, _ in declared._fields_ if not member.startswith("_")):
                yield f"offsetof(Vk{name}, {member})", getattr(declared, member).offset
                yield f"sizeof(((Vk{name} *)0)->{member})", getattr(declared, member).size


@pytest.mark.skipif(not REGISTRY.exists(), reason="needs Vulkan's headers")
def test_every_size_offset_and_constant_is_the_headers():
    assertions = [f'_Static_assert({c} == {ours}, "{c} is not {ours}");' for c, ours in equalities()]
    source = "\n".join(["#include <stddef.h>", "#include <vulkan/vulkan.h>", *assertions])
    command = ["gcc", "-fsyntax-only", f"-I{SDK / 'include'}", "-xc", "-"]
    checked = subprocess.run(command, input=source, text=True, capture_output=True)
    assert len(assertions) > 300
    assert checked.returncode == 0, checked.stderr
