"""torchvision's detectors, with tiny backbones and random weights, against the CPU."""

import copy

import pytest
import torch
from support import NATIVE
from torch import nn

pytestmark = pytest.mark.exhaustive


def detector(has_masks):
    torchvision = pytest.importorskip("torchvision")
    detection, pooler = torchvision.models.detection, torchvision.ops.MultiScaleRoIAlign
    backbone = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU())
    backbone.out_channels = 16
    # The samplers take every candidate, since the device's random numbers differ from the CPU's.
    options = {
        "min_size": 64,
        "max_size": 64,
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        "rpn_post_nms_top_n_test": 20,
        "box_roi_pool": pooler(["0"], 3, 2),
        "box_head": detection.faster_rcnn.TwoMLPHead(16 * 9, 32),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(32, 3),
        "box_detections_per_img": 5,
    }
    if not has_masks:
        return detection.FasterRCNN(backbone, **options)
    head, predictor = detection.mask_rcnn.MaskRCNNHeads(16, [16], 1), detection.mask_rcnn.MaskRCNNPredictor(16, 16, 3)
    return detection.MaskRCNN(
        backbone, mask_roi_pool=pooler(["0"], 4, 2), mask_head=head, mask_predictor=predictor, **options
    )


def losses(model, images, targets, device):
    images, targets = images.to(device), [{name: value.to(device) for name, value in each.items()} for each in targets]
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        with torch.autocast("anygpu", torch.bfloat16):
            parts = torch.stack([each.float() for each in model(list(images), targets).values()])
        optimizer.zero_grad()
        parts.sum().backward()
        optimizer.step()
        history.append(parts.detach().cpu())
    return torch.stack(history)


@pytest.mark.parametrize("has_masks", [True, False], ids=["Mask R-CNN", "Faster R-CNN"])
def test_inference_and_training_under_autocast(has_masks):
    on_cpu, images = detector(has_masks).eval(), torch.rand(2, 3, 64, 64)
    model = copy.deepcopy(on_cpu).to(NATIVE)
    with torch.no_grad():
        found, expected = model(list(images.to(NATIVE))), on_cpu(list(images))
    assert len(expected[0]["boxes"]) == 5
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-3, atol=1e-3)

    boxes = torch.tensor([[[4.0, 6, 36, 40], [30, 20, 50, 38]], [[20, 24, 56, 58], [2, 3, 19, 21]]])
    masks = (torch.rand(2, 64, 64) < 0.8).byte()
    targets = [{"boxes": each, "labels": torch.tensor([1, 2]), "masks": masks} for each in boxes]
    actual, exact = losses(model.train(), images, targets, NATIVE), losses(on_cpu.train(), images, targets, "cpu")
    # In bfloat16, a few proposals near a threshold go the other way.
    torch.testing.assert_close(actual, exact, rtol=0.05, atol=0.02)
    assert actual[-1].sum() < 0.9 * actual[0].sum()
