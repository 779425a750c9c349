"""A submodule of a live module takes its source's arguments and returns its results."""

import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, load_model, save_model

torch = pytest.importorskip("torch")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)

    def forward(self, hidden, gate, angles, unread=None, twin=None, factor=2.0, bias=None):
        opening = gate.sigmoid()
        return opening * self.fc(hidden) * angles[0] + angles[1] * factor + twin


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        hidden = x.tanh() * 3 if self.training else x.tanh()
        return self.block(hidden, x.exp(), angles=(x.cos(), x.sin()), unread=x.abs(), twin=hidden)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    source = randomize(Stack(), np.random.default_rng(0)).eval()
    save_model(load_model(source, torch.randn(2, 4)), folder := tmp_path_factory.mktemp("saved"))
    return source.block, load_model(folder).block


@pytest.fixture
def call(rng):
    hidden, gate, cos, sin = normal(rng, 4, 3, 4)
    return {"hidden": hidden, "gate": gate, "angles": (cos, sin), "twin": hidden}


def test_arguments_by_name_and_by_position(blocks, call):
    source, block = blocks
    hidden, gate, angles = call["hidden"], call["gate"], call["angles"]
    expected = to_numpy(source(*map(torch.tensor, (hidden, gate, np.stack(angles))), twin=torch.tensor(hidden)))

    assert_close(block(**call), expected)
    assert_close(block(hidden, gate, angles=angles, twin=hidden, unread=gate, factor=2.0, bias=None), expected)
    assert_close(nnx.jit(lambda block, x: block(x, gate, angles, twin=x))(block, hidden), expected)
    assert_close(nnx.view(block, deterministic=False)(**call), expected)

    # The source's own call passes one tensor for both of these.
    other = to_numpy(source(*map(torch.tensor, (hidden, gate, np.stack(angles))), twin=torch.tensor(gate)))
    assert_close(block(hidden, gate, angles, twin=gate), other)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"factor": 3.0}, ConversionError, "captured with `factor=2.0`, but got 3.0"),
        ({"bias": np.ones(4)}, ConversionError, "captured with `bias=None`, but got an array"),
        ({"gate": None}, TypeError, r"also needs \['gate'\]"),
        ({"gait": 1}, TypeError, "takes the inputs.*but got.*'gait'"),
    ],
)
def test_what_the_graph_does_not_hold_for_is_refused(blocks, call, change, error, message):
    with pytest.raises(error, match=message):
        blocks[1](**call | change)
