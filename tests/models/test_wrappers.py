"""Adapters, int8 and the fast stock layers, as Flax's own tools see them."""

import copy
import pickle

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, randomize

from converters import (
    add_lora,
    export_weights,
    int8_scales,
    load_model,
    merge_lora,
    quantize,
    save_model,
)
from converters.layers import RMSNorm
from converters.layers.watching import watch

torch = pytest.importorskip("torch")
nn = torch.nn
IDS = np.array([[3, 0, 6], [1, 5, 2]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.drop = nn.LayerNorm(4), nn.Linear(4, 5), nn.Dropout(0.25)
        self.loose = nn.Parameter(torch.ones(4, 5))

    def forward(self, x):
        return x + nn.functional.linear(self.drop(self.fc(self.norm(x))), self.loose)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.echo = nn.Embedding(7, 4), nn.Embedding(7, 4)
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(4, 7, bias=False)
        self.echo.weight = self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids) + self.echo(ids.flip(1))))


@pytest.fixture(scope="module")
def converted():
    source = randomize(Net(), np.random.default_rng(0)).eval()
    return source, load_model(source, IDS)


@pytest.fixture
def model(converted):
    return nnx.clone(converted[1])


def adapt(model, rng):
    add_lora(model, rank=2, alpha=3, targets=["fc", "loose"], rngs=nnx.Rngs(0))
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda factor: factor + normal(rng, *factor.shape) / 4, state))


def captured(model):
    return nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(IDS)[1]


@pytest.mark.parametrize("change", ["none", "adapters", "int8"])
def test_capture_has_the_result_of_each_layer_once(model, rng, change):
    if change == "adapters":
        adapt(model, rng)
    if change == "int8":
        model = quantize(model, [IDS])
    model.blocks[1].fc = nnx.Linear(4, 5, rngs=nnx.Rngs(0))  # so that Flax's class is captured too
    model.train()
    seen = captured(model)["blocks"]["0"]
    (normed,), (mixed,), (dropped,) = (seen[name]["__call__"].get_value() for name in ("norm", "fc", "drop"))
    assert_close(mixed, model.blocks[0].fc(normed))
    assert_close(dropped, np.where(dropped == 0, 0, mixed / 0.75))


def test_our_layers_are_flax_s_and_can_be_swapped_for_them(model, rng):
    block, expected = model.blocks[0], model(IDS)
    assert isinstance(block.norm, nnx.LayerNorm)
    assert isinstance(block.drop, nnx.Dropout)
    stock = nnx.LayerNorm(4, epsilon=1e-5, rngs=nnx.Rngs(0))
    nnx.update(stock, nnx.state(block.norm))
    x, mask = normal(rng, 3, 4), np.array([True, True, False, True])
    assert_close(block.norm(x, mask=mask), stock(x, mask=mask))
    assert_close(block.drop(x, deterministic=False, rngs=nnx.Rngs(1)), nnx.Dropout(0.25)(x, rngs=nnx.Rngs(1)))
    block.norm, block.drop = stock, nnx.Dropout(0.25, deterministic=True, rngs=nnx.Rngs(0))
    assert_close(model(IDS), expected)


def test_adapted_blocks_stay_equal_and_their_list_can_be_changed(converted, model, rng, tmp_path):
    before = nnx.graphdef(model.blocks[0])
    adapt(model, rng)
    assert nnx.graphdef(model.blocks[0]) == nnx.graphdef(model.blocks[2]) != before
    assert pickle.loads(pickle.dumps(nnx.graphdef(model.blocks[0].fc))) == nnx.graphdef(model.blocks[0].fc)

    source = copy.deepcopy(converted[0])
    for ours, theirs in zip(model.blocks, source.blocks, strict=True):
        for adapter, weight in ((ours.fc, theirs.fc.weight), (ours.loose_lora, theirs.loose)):
            weight.data += torch.tensor(np.array(1.5 * adapter.lora_a[...] @ adapter.lora_b[...]).T)
    del model.blocks[1], source.blocks[1]
    expected = source(torch.tensor(IDS)).detach()
    save_model(model, tmp_path)
    assert_close([model(IDS), load_model(tmp_path)(IDS)], [expected] * 2)
    merge_lora(model)
    assert_close(model(IDS), expected)
    assert nnx.graphdef(model.blocks[0]) == before


@pytest.mark.parametrize("target", ["words", "echo", "head"])
def test_a_tied_weight_gets_one_adapter_under_each_of_its_names(converted, model, target, rng):
    add_lora(model, rank=2, targets=target, rngs=nnx.Rngs(0))
    state = nnx.state(model, nnx.LoRAParam)
    first, second = (normal(rng, *factor.shape) / 4 for factor in jax.tree.leaves(state))
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(state), [first, second]))

    source = copy.deepcopy(converted[0])
    source.words.weight.data += torch.tensor(first @ second)
    assert_close(model(IDS), source(torch.tensor(IDS)).detach())


def test_int8_leaves_a_tied_table_in_float_and_gives_its_scales(converted, model):
    table = converted[0].words.weight.detach()
    rounded = quantize(model, [IDS])
    assert_close(export_weights(rounded, "torch")["head.weight"], table, 0)
    assert_close(rounded(IDS), model(IDS), 0.05)
    assert_close(int8_scales(rounded)["head.weight"].values, 1 / table.abs().amax(1))


def test_wrappers_compose_in_the_order_in_which_they_were_added(rng):
    layer, x = nnx.Linear(4, 5, rngs=nnx.Rngs(0)), normal(rng, 3, 4)
    add_lora(layer, rank=2, rngs=nnx.Rngs(0))
    layer.lora_b[...] = normal(rng, 2, 5)
    expected = (x + 1) @ (layer.kernel[...] + layer.lora_a[...] @ layer.lora_b[...]) + layer.bias[...][None]
    watch(layer, lambda call, x: 2 * call(x + 1))
    watch(layer, lambda call, x: call(x) + 3)
    assert_close(layer(x), 2 * expected + 3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_our_rms_norm_computes_what_flax_s_does(rng, dtype):
    ours, stock = (cls(5, epsilon=0.1, dtype=dtype, rngs=nnx.Rngs(0)) for cls in (RMSNorm, nnx.RMSNorm))
    ours.scale[...] = stock.scale[...] = normal(rng, 5)
    x = normal(rng, 2, 3, 5)
    assert ours(x).dtype == stock(x).dtype
    assert_close(ours(x).astype("float32"), stock(x).astype("float32"))
