"""Under `jit`, equal blocks are traced once, and compute what they would one by one."""

import weakref

import jax
import numpy as np
import pytest
from capturing import convert, expected
from flax import nnx
from parity import assert_close, normal

from converters import load_model
from converters.model.runtime import executor

torch = pytest.importorskip("torch")
nn = torch.nn


class Block(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.linear, self.norm, self.dropout, self.act = nn.Linear(4, 4), nn.BatchNorm1d(70), nn.Dropout(0.3), nn.Tanh()
        self.scale = scale

    def forward(self, x, mask):
        heads = self.norm(self.linear(x))[:, None]
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)[:, 0]
        return x + self.dropout(self.act(mixed)) * self.scale, mask


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block(), Block(0.5), Block()])

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        mask = positions[None] <= positions[:, None]
        for block in self.blocks:
            x, mask = block(x, mask)
        return x


@pytest.fixture(scope="module")
def pair():
    source = Stack().eval()
    return source, convert(source, [normal(np.random.default_rng(0), 2, 70, 4)], "live")


@pytest.fixture
def traced_paths(monkeypatch):
    paths, call = [], executor.Frame.call

    def noting(frame, *args, **kwargs):
        paths.append(".".join(frame.path))
        return call(frame, *args, **kwargs)

    monkeypatch.setattr(executor.Frame, "call", noting)
    return paths


@pytest.mark.slow
def test_only_blocks_that_differ_are_traced(rng, pair, traced_paths):
    (source, model), x = pair, normal(rng, 3, 70, 4)
    with jax.checking_leaks():
        assert_close(nnx.jit(lambda model, x: model(x))(model, x), expected(source, x))
    assert [path for path in traced_paths if path.count(".") == 1] == ["blocks.0", "blocks.2"]


@pytest.mark.slow
def test_so_are_those_of_a_model_that_can_generate(traced_paths):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 20}
    model = load_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes)).eval())
    traced_paths.clear()
    nnx.jit(lambda model, ids: model(ids))(model, np.ones((2, 5), np.int32))
    assert [path for path in traced_paths if path.endswith(".mlp")] == ["model.layers.0.mlp"]


@pytest.mark.slow
def test_each_block_has_its_own_gradients_statistics_and_draws(rng, pair):
    def step(model, x):
        return nnx.value_and_grad(lambda model: (model(x) * x).sum())(model), nnx.state(
            model, nnx.BatchStat, nnx.RngCount
        )

    x, results = normal(rng, 3, 70, 4), []
    for run in (step, nnx.jit(step)):
        model = nnx.clone(pair[1])
        model.train()
        results.append(jax.tree.leaves(run(model, x)))
    assert_close(*results, 1e-4)


def test_a_users_function_sees_every_block(rng, pair):
    model, seen = nnx.clone(pair[1]), []

    def keep(x):
        seen.append(x)
        return x

    for block in model.blocks:
        block.act = keep
    assert len(nnx.jit(lambda model, x: (model(x), seen))(model, normal(rng, 3, 70, 4))[1]) == 4


def test_a_value_is_freed_after_its_last_use(rng):
    source = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model, x, made, alive = convert(source, [normal(rng, 2, 4)], "traced"), normal(rng, 2, 4), [], []

    def layer(x):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(y := x + 1))
        return y

    for index in range(4):
        model[index] = layer
    model(x)
    assert alive == [0, 1, 1, 1]
