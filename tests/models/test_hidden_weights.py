"""The weights of repeated blocks are hidden from the exporter, unless the code that it traces needs them."""

import pytest
from capturing import assert_learns_alike, assert_same, convert
from parity import assert_close, normal, to_numpy

from converters import export_weights

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.spare = nn.Linear(4, 4), nn.Parameter(torch.randn(3))
        self.register_buffer("scale", torch.rand(4))

    def forward(self, x):
        return self.linear(x).tanh() * self.scale * (2 if self.training else 1)


class Stack(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.blocks, self.run = nn.Linear(5, 4), nn.Sequential(*(Block() for _ in range(4))), run

    def forward(self, x):
        return self.run(self.blocks, self.first(x))


def tied(source):
    source.blocks[3].linear.weight = source.blocks[0].linear.weight


@pytest.mark.parametrize(
    ("run", "change", "shown"),
    [
        (lambda blocks, x: blocks(x), None, 2),
        (lambda blocks, x: blocks[2](blocks[1](blocks[0](x))), None, 2),
        (lambda blocks, x: blocks(x), tied, 3),
        (lambda blocks, x: blocks(x) + blocks[3].linear.bias, None, 4),
        (lambda blocks, x: (blocks(x), blocks[2].spare), None, 4),
        (lambda blocks, x: blocks[3](blocks[2](blocks[1](blocks[0](x)))[:, None]), None, 4),
    ],
    ids=["in a row", "one unused", "tied", "read outside", "returned", "another rank"],
)
def test_every_weight_arrives_and_trains(rng, monkeypatch, run, change, shown):
    programs, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: programs.append(export(*a, **k)) or programs[-1])
    torch.manual_seed(0)
    source = Stack(run).eval()
    if change:
        change(source)
    model = convert(source, [normal(rng, 1, 5)], "live")  # a batch of one has the program itself run
    assert [sum(name.endswith("spare") for name in program.state_dict) for program in programs] == [shown] * 2
    assert_close(export_weights(model, "torch"), {name: to_numpy(x) for name, x in source.state_dict().items()}, 0)
    assert_same(source, model, normal(rng, 3, 5))
    model.train()
    assert_learns_alike(source.train(), model, normal(rng, 3, 5))
