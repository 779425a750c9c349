"""A converted model is its source's own: each edit does what the same edit does in PyTorch, or raises."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import assert_learns_alike, assert_same, convert
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, load_model

torch = pytest.importorskip("torch")
operators = pytest.importorskip("converters.frontends.torch.live.operators")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, index, scale=0.5):
        super().__init__()
        self.fc, self.act, self.skip = nn.Linear(4, 4), nn.Tanh(), nn.Identity()
        self.index, self.scale, self.squash = index, scale, torch.sin

    def forward(self, x, bias, memory=None):
        y = self.act(self.fc(x.to(torch.float32))) * self.scale + self.squash(bias)
        return self.skip(x) + y, y if memory is None else memory + y


class Stack(nn.Module):
    """It carries two values, reads a third in every turn, and does some work between its layers."""

    def __init__(self, blocks):
        super().__init__()
        self.layers, self.num_features = nn.ModuleList(blocks), 4

    def forward(self, x):
        bias, memory = x.mean(0), x * 2
        for layer in self.layers:
            x, memory = layer(x, bias, memory=memory)
            x = x.tanh() + 0.1
        return x * memory


class Picking(Stack):
    def forward(self, x):
        return super().forward(x) + self.layers[0].fc(x)


def pair(source, rng, *shape):
    source = randomize(source, rng).eval()
    return source, load_model(source, normal(rng, *shape or (2, 4)))


@pytest.fixture(scope="module")
def original():
    return pair(Stack(Block(index) for index in range(4)), np.random.default_rng(0))


@pytest.fixture
def stack(original):
    return copy.deepcopy(original[0]), nnx.clone(original[1])


def edit(owner, clone, kind, first, second):
    layers = owner.layers
    if kind == "swap":
        layers[first], layers[second] = layers[second], layers[first]
    elif kind == "delete":
        del layers[first]
    elif kind == "insert":
        layers.insert(first, clone(layers[second]))
    elif kind == "extend":
        layers.extend([clone(layers[first]), layers[second]])
    else:
        owner.layers = layers[min(first, second) :]


@pytest.mark.parametrize("seed", range(4))
def test_edits_of_a_list_do_what_they_do_in_pytorch(stack, seed):
    (source, model), rng = stack, np.random.default_rng(seed)
    for kind in rng.permutation(["swap", "delete", "insert", "extend", "slice"]):
        if len(source.layers) > 1:
            positions = rng.integers(len(source.layers), size=2).tolist()
            edit(source, copy.deepcopy, kind, *positions)
            edit(model, nnx.clone, kind, *positions)
    assert len(model.layers) == len(source.layers)
    assert_learns_alike(source, model, normal(rng, 3, 4))


def test_a_python_list_or_an_empty_one_takes_the_place_of_a_list(stack, rng):
    source, model = stack
    source.layers, model.layers = source.layers[::-2], [model.layers[3], model.layers[1]]
    assert_same(source, model, normal(rng, 3, 4))
    del source.layers[:], model.layers[:]
    assert_same(source, model, normal(rng, 3, 4))


@pytest.mark.parametrize("form", ["live", "traced", "exported"])
def test_a_sequential_moves_the_channels_for_the_layers_that_it_has_now(rng, form):
    layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(5, 5, 1), nn.Flatten()
    source, x = randomize(nn.Sequential(*layers), rng).eval(), normal(rng, 2, 3, 8, 10)
    model = convert(source, [x], form)
    assert_same(source[:4], model[:4], x)
    for each in (source, model):
        each[1], each[3] = each[3], each[1]
        del each[-1]
    source.insert(1, nn.GroupNorm(1, 5))
    model.insert(1, nnx.GroupNorm(5, num_groups=1, epsilon=1e-5, rngs=nnx.Rngs(0)))
    source.append(nn.SiLU())
    model.append(jax.nn.silu)
    assert_same(source, model, x)


def test_a_list_that_is_also_read_by_number_keeps_its_length(rng):
    source, model = pair(Picking(Block(index) for index in range(3)), rng)
    for change in (lambda: model.layers.append(model.layers[0]), lambda: setattr(model, "layers", model.layers[:2])):
        with pytest.raises(ConversionError, match=r"length of .* cannot be changed"):
            change()
    source.layers, model.layers = source.layers[::-1], model.layers[::-1]
    assert_same(source, model, normal(rng, 3, 4))


def test_functions_and_wrappers_replace_modules(stack, rng):
    class Doubled(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x, bias, *, memory):
            return self.inner(x, bias * 2, memory=memory)

    source, model = stack
    source.layers[0].act, model.layers[0].act = nn.ReLU(), jax.nn.relu
    source.layers[1].skip, model.layers[1].skip = nn.Sigmoid(), jax.nn.sigmoid
    source.layers[2].register_forward_pre_hook(lambda _, args: (args[0], args[1] * 2))
    model.layers[2] = Doubled(model.layers[2])
    assert_learns_alike(source, model, normal(rng, 3, 4))

    model.layers[3] = lambda x, bias, memory: x
    with pytest.raises(ConversionError, match=r"layers\.3.*one tensor, where.*a sequence of 2"):
        model(normal(rng, 2, 4))


def test_attributes_can_be_read_and_an_edit_without_effect_raises(stack):
    _, model = stack
    block = model.layers[1]
    assert (model.num_features, block.scale, hasattr(block, "index")) == (4, 0.5, False)
    for name, value in {"scale": 0.25, "squash": jnp.cos, "index": 3, "training": True}.items():
        with pytest.raises(ConversionError, match=f"`{name}`"):
            setattr(block, name, value)
    block.scale, block.note = 0.5, "mine"
    assert nnx.clone(block).note == "mine"


def test_a_module_that_is_never_used_cannot_be_replaced(rng):
    source = Stack([Block(0)])
    source.spare = nn.Linear(2, 3)
    with pytest.raises(ConversionError, match="never uses `spare`"):
        pair(source, rng)[1].spare = nnx.Linear(2, 3, rngs=nnx.Rngs(0))


def test_capture_records_what_each_module_returns(stack, rng):
    (source, model), x, seen = stack, normal(rng, 3, 4), {}
    for name, module in source.named_modules():
        module.register_forward_hook(lambda _, args, y, name=name: seen.update({name: jax.tree.map(to_numpy, y)}))
    source(torch.tensor(x))
    _, state = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(x)
    recorded = {".".join(map(str, path[:-1])): y.get_value()[0] for path, y in nnx.to_flat_state(state)}
    assert recorded.keys() == seen.keys()
    assert_close(recorded, seen)


def test_equal_blocks_run_under_scan(stack, rng):
    source, model = stack
    x, bias = normal(rng, 3, 4), normal(rng, 4)
    stacked = jax.tree.map(lambda *weights: jnp.stack(weights), *model.layers)
    step = nnx.scan(lambda x, block: block(x, bias, x)[0], in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    expected = torch.tensor(x)
    for block in source.layers:
        expected = block(expected, torch.tensor(bias), expected)[0]
    assert_close(step(x, stacked), to_numpy(expected))


class Private(Block):
    def __init__(self, index):
        super().__init__(index)
        self._factor = 1.0 + index

    def forward(self, x, bias, memory):
        return super().forward(x * self._factor, bias, memory)


class Keeping(Block):
    def forward(self, x, bias, memory):
        Keeping.kept.append(x.exp())
        return super().forward(x, bias, memory)


class Summing(Stack):
    def forward(self, x):
        Keeping.kept = []
        return super().forward(x) + sum(Keeping.kept)


class Numbered(Block):
    def forward(self, x, bias, memory):
        return super().forward(x.roll(self.index, 1), bias, memory)


@pytest.mark.parametrize(
    ("owner", "block", "repeats"),
    [
        (Stack, Block, 2),
        (Stack, lambda index: Block(index, scale=1.0 + index % 2), 1),
        (Stack, Numbered, 0),
        (Stack, Private, 0),
        (Summing, Keeping, 0),
    ],
    ids=["equal", "by a scale", "by their numbers", "by a private value", "keeping a tensor"],
)
def test_only_blocks_that_are_proved_equal_are_traced_once(rng, monkeypatch, owner, block, repeats):
    programs, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: programs.append(export(*a, **k)) or programs[-1])
    source = owner(block(index) for index in range(4))  # the first differs, as its input needs no gradient
    source, model = pair(source, rng, 1, 4)
    assert [sum(node.target is operators.repeats for node in p.graph.nodes) for p in programs] == [repeats]
    assert_same(source, model, normal(rng, 3, 4))
    assert_same(source, model, normal(rng, 1, 4))


def test_attention_follows_the_rate_of_its_dropout_layer(rng):
    class Attention(nn.Module):
        def __init__(self, rate, own_rate):
            super().__init__()
            self.weights_dropout, self.rate = nn.Dropout(rate), own_rate

        def forward(self, x):
            rate = (self.rate or self.weights_dropout.p) if self.training else 0.0
            return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=rate)

    source, model = pair(nn.Sequential(Attention(0.5, 0), Attention(0.0, 0), Attention(0.0, 0.3)), rng, 2, 3, 5, 4)
    x = normal(rng, 3, 2, 6, 4)
    model.train()
    model.set_attributes(nnx.Dropout, rate=0.0)
    assert_same(source, model, x)
    model[1].weights_dropout.rate = 0.5
    assert (model(x) != model(x)).any()
