"""From discovery to training, in a process that takes itself for a Mac, as do its children."""

import os
import sys
from pathlib import Path

import pytest
from support import run_python

_AT_START = """
import platform
platform.mac_ver = lambda: ("26.1", ("", "", ""), "arm64")
"""
_FRAMEWORK = """
import sys, fake_metal
sys.modules.update(fake_metal.modules(fake_metal.Chip()))
"""
_TRAINING = """
    import copy, torch, anygpu
    from anygpu.runtime import choice, discovery

    # Linux tells that it has no GPU, so no other API would be asked.
    choice.is_sufficient = lambda _: False

    def losses(model, inputs, labels):
        optimiser = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimiser.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(inputs), labels)).backward()
            optimiser.step()
            yield loss.item()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Tanh(), torch.nn.Linear(40, 5))
    inputs, labels = torch.randn(33, 24), torch.randint(5, (33,))
    found = [*losses(copy.deepcopy(model).to("anygpu"), inputs.to("anygpu"), labels.to("anygpu"))]
    torch.testing.assert_close(found, [*losses(model, inputs, labels)], rtol=1e-5, atol=0)
    device = discovery.open_device(0)
    print(device.description.title, sorted(device.capabilities.turned_off))
"""


@pytest.mark.exhaustive
def test_metal_is_chosen_passes_its_proofs_and_follows_the_cpu(chip, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_AT_START)
    (tmp_path / "Metal.py").write_text(_FRAMEWORK)
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parent), *filter(None, sys.path)])
    # Its own folders keep the imitation out of the user's verdicts.
    folders = {name: str(tmp_path / name) for name in ("ANYGPU_CACHE_DIR", "XDG_STATE_HOME")}
    done = run_python(_TRAINING, PYTHONPATH=path, ANYGPU_STRICT="1", **folders)
    assert done.stdout == "Apple M2 Pro (Metal) []\n", done.stderr
