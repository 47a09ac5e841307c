"""The kernels of detectors, printed as Slang."""

import pytest

from anygpu.families.vision.record import VISION


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["suppression of boxes", "pooling over boxes", "deformable convolution"])
def test_known_answers(vulkan, name):
    assert VISION.known_answers(vulkan.capabilities)[name].check(vulkan) < 1e-4
