"""A one-stage detector in the manner of the small YOLO models, with its loss. It has many shapes and many operators."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional

from anygpu.bench import Job

_CLASSES, _OBJECTS, _BINS, _ANCHORS_AN_OBJECT = 80, 4, 16, 10
_STRIDES, _WIDTHS = (8, 16, 32), (64, 128, 256)


def _layer(given: int, made: int, side: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(given, made, side, stride, side // 2, bias=False), nn.BatchNorm2d(made), nn.SiLU())


class _Stage(nn.Module):
    """Half the channels pass through residual blocks, and every block's result is kept."""

    def __init__(self, given: int, made: int, depth: int = 1) -> None:
        super().__init__()
        half = made // 2
        self.first, self.last = _layer(given, made), _layer((2 + depth) * half, made)
        self.blocks = nn.ModuleList(nn.Sequential(_layer(half, half, 3), _layer(half, half, 3)) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_layer(3, 16, 3, 2), _layer(16, 32, 3, 2), _Stage(32, 32))
        self.levels = nn.ModuleList(nn.Sequential(_layer(w // 2, w, 3, 2), _Stage(w, w, 2)) for w in _WIDTHS)
        self.narrow, self.pooled = _layer(256, 128), _layer(512, 256)
        self.upward = nn.ModuleList(_Stage(3 * w, w) for w in _WIDTHS[:2])
        self.shrink = nn.ModuleList(_layer(w, w, 3, 2) for w in _WIDTHS[:2])
        self.downward = nn.ModuleList(_Stage(3 * w, 2 * w) for w in _WIDTHS[:2])
        self.heads = nn.ModuleList(
            nn.Sequential(_layer(w, 80, 3), _layer(80, 80, 3), nn.Conv2d(80, 4 * _BINS + _CLASSES, 1)) for w in _WIDTHS
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """For each anchor, the distributions of the distances to a box's four sides, and the classes' scores."""
        x = self.stem(images)
        maps = [x := level(x) for level in self.levels]
        pools = [self.narrow(x)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        maps[2] = self.pooled(torch.cat(pools, 1))
        for at in (1, 0):
            maps[at] = self.upward[at](torch.cat([functional.interpolate(maps[at + 1], scale_factor=2), maps[at]], 1))
        for at in (0, 1):
            maps[at + 1] = self.downward[at](torch.cat([self.shrink[at](maps[at]), maps[at + 1]], 1))
        return torch.cat([head(each).flatten(2) for head, each in zip(self.heads, maps, strict=True)], 2).mT


def _overlap(boxes: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """The intersection over the union."""
    low, high = boxes[..., :2].maximum(others[..., :2]), boxes[..., 2:].minimum(others[..., 2:])
    sides = (high - low).clamp(min=0), boxes[..., 2:] - boxes[..., :2], others[..., 2:] - others[..., :2]
    shared, own, other = (each[..., 0] * each[..., 1] for each in sides)
    return shared / (own + other - shared + 1e-7)


def detector(batch: int, side: int) -> Job:
    model, lines = _Detector(), [torch.arange(stride / 2, side, stride) for stride in _STRIDES]
    centres = torch.cat([torch.cartesian_prod(line, line).flip(1) for line in lines])
    strides = torch.cat([torch.full((len(line) ** 2, 1), line[0].item() * 2) for line in lines])
    corners = torch.rand(batch, _OBJECTS, 2) * side / 2
    objects, labels = torch.cat([corners, corners + side / 3], 2), torch.randint(_CLASSES, (batch, _OBJECTS))

    def loss(*given: torch.Tensor) -> torch.Tensor:
        images, objects, labels, centres, strides = given
        bins, scores = model(images).split([4 * _BINS, _CLASSES], 2)
        reach = bins.unflatten(2, (4, _BINS)).softmax(3) @ torch.arange(float(_BINS), device=bins.device) * strides
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], 2)
        with torch.no_grad():
            # Each object takes the anchors that fit it best, and each anchor the best of those that took it.
            fits = _overlap(boxes[:, None], objects[:, :, None])
            best = fits.topk(_ANCHORS_AN_OBJECT)
            weights, owners = torch.zeros_like(fits).scatter_(2, best.indices, best.values).max(1)
            wanted = torch.zeros_like(scores).scatter_(2, labels.gather(1, owners)[..., None], weights[..., None])
            targets = objects.gather(1, owners[..., None].expand(-1, -1, 4))
        misses = ((1 - _overlap(boxes, targets)) * weights).sum()
        return (misses + functional.binary_cross_entropy_with_logits(scores, wanted, reduction="sum")) / weights.sum()

    return Job(model, (torch.randn(batch, 3, side, side), objects, labels, centres, strides), loss)
