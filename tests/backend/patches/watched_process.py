"""Imports anygpu, works on the CPU, uses the device and turns the alias on. Prints what each step replaced, as JSON."""

import _signal
import inspect
import json
import pkgutil
import sys
import threading

import torch
import torch.utils._device
import torch.utils.backend_registration


def attributes():
    """Of PyTorch's modules and their classes, by the owner's identity and the name; and those classes."""
    modules = [_signal, *(each for name, each in sys.modules.items() if name.partition(".")[0] == "torch")]
    modules = [each for each in modules if inspect.ismodule(each)]
    found = {(id(each), name): (each, value) for each in modules for name, value in vars(each).items()}
    classes = {id(value): value for _, value in found.values() if issubclass(type(value), type)}
    for kind in classes.values():
        found |= {(id(kind), name): (kind, value) for name, value in vars(kind).items()}
    return found, classes


def replaced(before):
    found, classes = before
    for (_, name), (owner, value) in found.items():
        if vars(owner).get(name) is not value:
            yield owner, name
    for kind in classes.values():
        for name in vars(kind):
            if (id(kind), name) not in found and any(name in vars(base) for base in kind.__mro__[1:]):
                yield kind, name


def watch(step):
    """The changes that no patch declares, and the patches that changed something."""
    before = attributes()
    step()
    from anygpu.backend.patches.registry import applied

    changes = {(id(owner), name): f"{owner.__name__}.{name}" for owner, name in replaced(before)}
    declared = {(id(pkgutil.resolve_name(patch.owner)), patch.name): patch.path for patch in applied}
    return {
        "undeclared": sorted(changes[key] for key in changes.keys() - declared.keys()),
        "patched": sorted(declared[key] for key in changes.keys() & declared.keys()),
    }


def work_on_the_cpu():
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            report["mode sees zeros"] = function is torch.zeros
            return function(*args, **kwargs or {})

    with Watching():
        torch.zeros(1)
    report["empty is PyTorch's"] = torch.empty is torch._C._VariableFunctions.empty
    with torch.autocast("cpu"):
        torch.nn.Linear(2, 2)(torch.ones(2).pin_memory()).sum().backward()
    # As an optimizer's step and the profiler do.
    guard._taken.clear()
    torch.accelerator.current_stream()
    torch.accelerator.synchronize()
    report["guard was asked"] = threading.get_ident() in guard._taken.values()


if __name__ == "__main__":
    report = {"IMPORT": watch(lambda: __import__("anygpu"))}
    import anygpu
    from anygpu.backend.private import guard

    report["CPU"] = watch(work_on_the_cpu)
    report["FIRST_USE"] = watch(lambda: torch.ones(1).to("anygpu").cpu())
    report["imported"] = sorted(sys.modules.keys() & {"torch._dynamo", "clang", "triton"})
    report["ALIAS"] = watch(anygpu.alias_cuda)
    (-torch.ones(1).cuda()).cpu()
    report["packages"] = sorted({name.partition(".")[0] for name in sys.modules})
    print(json.dumps(report))
