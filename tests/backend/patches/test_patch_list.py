"""The list of patches is true and complete, and the docs show it. Run this file to write the docs' tables again."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import torch
from support import run_python

import anygpu.backend.libraries.cuda  # noqa: F401
from anygpu.backend.patches import registry
from anygpu.backend.patches.registry import ALIAS, FIRST_USE, IMPORT, PATCHES

PAGE = Path(__file__).parents[3] / "docs" / "reference" / "patches.md"
MARK = "<!-- tests/backend/patches/test_patch_list.py writes the rest of this page. -->\n"
HEADINGS = {
    (IMPORT, False): "At `import anygpu`",
    (IMPORT, True): "When another module is imported",
    (FIRST_USE, False): "At the device's first use",
    (ALIAS, False): "Under the CUDA alias",
    (ALIAS, True): "Under the CUDA alias, when another module is imported",
}
#: What PyTorch itself changes when any outside device is registered, and tables that it fills when they are needed.
PYTORCHS_OWN = {
    *(f"{kind}.{name}" for kind in ("DeviceType", "ProfilerActivity") for name in ("__repr__", "__str__", "name")),
    "torch.jit._builtins._builtin_table",
    "torch.utils.backend_registration._privateuse1_backend_name",
}


def tables():
    rows = {heading: {} for heading in HEADINGS.values()}
    for patch in sorted(PATCHES, key=lambda patch: patch.path.lower()):
        owners = rows[HEADINGS[patch.when, bool(patch.after)]].setdefault(
            (patch.after, " ".join(patch.why.split())), {}
        )
        owners.setdefault(patch.owner, []).append(f"`{patch.name}`")
    lines = []
    for (_, waits), heading in HEADINGS.items():
        lines += ["", f"## {heading}", "", "| Module " * waits + "| Replaced | What the patch does, and why |"]
        lines.append("|---" * (2 + waits) + "|")
        for (after, why), owners in rows[heading].items():
            names = "<br>".join(f"`{owner}`: {', '.join(names)}" for owner, names in owners.items())
            lines.append(f"| `{after}` " * waits + f"| {names} | {why} |")
    return "\n".join(lines) + "\n"


def test_the_docs_show_every_patch_with_its_reason():
    assert all(patch.why for patch in PATCHES)
    assert PAGE.read_text().partition(MARK)[2] == tables(), f"run `python {__file__}`"


@pytest.fixture(scope="module")
def report():
    process = run_python(Path(__file__).with_name("watched_process.py").read_text())
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_importing_and_using_anygpu_imports_no_optional_library(report):
    extras = tomllib.loads((PAGE.parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = {re.match(r"\w+", each)[0] for extra in ("examples", "libraries") for each in extras[extra]}
    patched = {patch.after.partition(".")[0] for patch in PATCHES if patch.after}
    optional = (named | patched | {"sentence_transformers", "sklearn", "torchvision"}) - {"anygpu", "torch"}
    assert {"keras", "transformers", "triton"} <= optional and "anygpu" in report["packages"]
    # PyTorch's meta kernels load its compiler, which imports Triton by itself.
    assert optional.intersection(report["packages"]) <= {"triton"} and "triton" not in report["imported"]


def test_a_process_changes_as_the_list_says_and_not_for_the_cpu(report):
    for moment in registry.Moment:
        due = [patch for patch in PATCHES if patch.when is moment and not patch.after]
        required, changed = {patch.path for patch in due if not patch.is_optional}, report[moment.name]
        assert required <= set(changed["patched"]) <= {patch.path for patch in due}
        assert set(changed["undeclared"]) <= PYTORCHS_OWN
    assert report["CPU"] == {"undeclared": [], "patched": []}
    assert report["mode sees zeros"] and report["empty is PyTorch's"]
    # Until the first use, Ctrl-C is not kept from the guard.
    assert not report["guard was asked"]
    assert report["imported"] == []


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize(("owner", "name"), [("torch.Tensor", "_renamed"), ("torch._Renamed", "member")])
def test_a_name_that_pytorch_lacks_is_told_in_a_sentence(owner, name, optional):
    patch = registry.Patch(owner, name, IMPORT, None, optional, "", lambda *_: None)
    if optional:
        registry._apply(patch)
    else:
        with pytest.raises(ImportError, match=f"anygpu needs {owner}.{name}, which PyTorch 2.* does not have"):
            registry._apply(patch)
    assert patch not in registry.applied and not hasattr(torch.Tensor, name)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "anygpu"])
def test_the_first_use_may_lie_inside_a_compiled_function(backend):
    source = f"""
        import torch, anygpu

        def doubled(x):
            return (x.to("anygpu") + torch.ones(2, device="anygpu")) * 2

        compiled = torch.compile(doubled, backend="{backend}", fullgraph=True)
        print([compiled(torch.ones(2)).tolist() for _ in range(2)], "anygpu" in torch.compiler.list_backends())
    """
    process = run_python(source)
    assert process.stdout == "[[4.0, 4.0], [4.0, 4.0]] True\n", process.stderr


@pytest.mark.slow
def test_the_entry_point_serves_a_program_that_never_imports_anygpu(tmp_path):
    groups = tomllib.loads((PAGE.parents[2] / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "entries-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: entries\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(
        f"[torch_dynamo_backends]\nanygpu = {groups['torch_dynamo_backends']['anygpu']}"
    )
    source = f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        compiled = torch.compile(lambda x: x + x, backend="anygpu")
        print(compiled(torch.ones(2).to("anygpu")).tolist())
    """
    process = run_python(source)
    assert process.stdout == "[2.0, 2.0]\n", process.stderr


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
