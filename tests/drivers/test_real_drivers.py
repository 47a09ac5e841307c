"""What CI asks of Mesa's drivers, as the first device. On the usual one, other tests cover all this."""

import pytest
import torch
from support import NATIVE, assert_matches_cpu
from torch import nn
from torch.nn import functional

from anygpu.doctor import cases, checks
from anygpu.runtime import discovery

pytestmark = pytest.mark.exhaustive


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(23, 32), nn.Linear(32, 23)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True)
        self.register_buffer("tokens", torch.randint(23, (2, 64)))

    def forward(self):
        scores = self.head(self.layer(self.embedding(self.tokens)))
        return functional.cross_entropy(scores.flatten(0, 1), self.tokens.flatten())


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        self.layers = nn.Sequential(*first, nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 5))
        self.register_buffer("images", torch.randn(6, 3, 12, 12))
        self.register_buffer("labels", torch.randint(5, (6,)))

    def forward(self):
        return functional.cross_entropy(self.layers(self.images), self.labels)


def losses(kind, device, *, compiled=False, autocast=None):
    torch.manual_seed(0)
    model, found = kind().to(device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    run = torch.compile(model, backend="anygpu") if compiled else model
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, autocast, enabled=bool(autocast)):
            loss = run()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", [Transformer, Cnn])
def test_training_follows_the_cpu_with_nothing_turned_off(kind, compiled):
    expected = losses(kind, "cpu")
    assert expected[-1] < 0.8 * expected[0]
    assert losses(kind, NATIVE, compiled=compiled) == pytest.approx(expected, rel=1e-3)
    assert not discovery.open_device(0).capabilities.turned_off


@pytest.mark.parametrize(
    ("kind", "compiled", "dtype"),
    [
        pytest.param(Cnn, False, torch.float16, id="Cnn-eager-f16"),
        pytest.param(Cnn, True, torch.bfloat16, id="Cnn-compiled-bf16"),
        pytest.param(Transformer, False, torch.bfloat16, id="Transformer-eager-bf16"),
        pytest.param(Transformer, True, torch.bfloat16, id="Transformer-compiled-bf16"),
    ],
)
def test_autocast_follows_the_cpus_float32(kind, compiled, dtype):
    found = losses(kind, NATIVE, compiled=compiled, autocast=dtype)
    assert found == pytest.approx(losses(kind, "cpu"), rel=2e-2)
    assert not discovery.open_device(0).capabilities.turned_off


def test_what_selects_wide_integers_is_right():
    x = torch.randint(-(2**40), 2**40, (7, 301))
    assert_matches_cpu(lambda x: (*x.sort(1), x.cumsum(1), *x.max(0), torch.where(x > 0, x, -x)), x)
    for case in (cases.indexing, cases.losses):
        assert checks._against_cpu(case, None) < 1e-5
