"""Adapters in models from files. `tests/pretrained/test_lora.py` compares them with PEFT's."""

import copy
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored
from capturing import assert_same, convert
from flax import nnx
from parity import assert_close, normal, randomize

from converters import (
    ConversionError,
    add_lora,
    export_paddle,
    export_weights,
    load_model,
    merge_lora,
    quantize,
    save_model,
)
from converters.model.backends import set_implementation
from fusedops import StaticBatchNorm


def train_factors(model, rng):
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda p: jnp.asarray(rng.uniform(-0.3, 0.3, p.shape), p.dtype), state))


def run(model, *inputs):
    return nnx.jit(lambda model: model(*inputs))(model)


def adapted_paths(model):
    return {".".join(map(str, path[:-1])) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))}


@pytest.fixture(scope="module")
def encoder():
    nn = pytest.importorskip("torch").nn
    layer = nn.TransformerEncoderLayer(12, 2, 20, batch_first=True)
    source = nn.Sequential(layer, nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 5), nn.LogSoftmax(-1))
    rng = np.random.default_rng(0)
    x = normal(rng, 2, 9, 12)
    return randomize(source, rng).eval(), convert(source, [x], "traced"), x


def assert_exports_what_it_computes(torch, source, model, x):
    source = copy.deepcopy(source)
    source.load_state_dict({name: torch.tensor(array) for name, array in export_weights(model, "torch").items()})
    assert_same(source, model, x)


def test_fused_attention_gets_one_adapter_for_each_source_tensor(torch, encoder, rng):
    source, model, x = encoder[0], nnx.clone(encoder[1]), encoder[2]
    paths = set(nnx.to_flat_state(nnx.state(model)).paths)
    add_lora(model, rank=3, alpha=4, rngs=nnx.Rngs(0))
    attention = model[0].self_attn
    assert attention.q_proj.lora_a is attention.k_proj.lora_a is attention.v_proj.lora_a
    projections = {f"0.self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
    assert adapted_paths(model) == {*projections, "0.linear1", "0.linear2", "1"}
    assert_same(source, model, x)

    train_factors(model, rng)
    assert_exports_what_it_computes(torch, source, model, x)
    before = run(pickle.loads(pickle.dumps(model)), x)
    merge_lora(model)
    assert set(nnx.to_flat_state(nnx.state(model)).paths) == paths
    assert_close(run(model, x), before)


@pytest.mark.slow
def test_hand_placed_adapters_are_saved_and_merged(torch, encoder, rng, tmp_path):
    source, model, x = encoder[0], nnx.clone(encoder[1]), encoder[2]
    attention, rngs = model[0].self_attn, nnx.Rngs(0)
    attention.k_proj = nnx.LoRA(12, 2, 12, base_module=attention.k_proj, rngs=rngs)
    model[1] = nnx.LoRA(12, 3, 7, base_module=model[1], rngs=rngs)
    model[3] = nnx.LoRALinear(7, 5, lora_rank=2, rngs=rngs)
    train_factors(model, rng)
    assert_exports_what_it_computes(torch, source, model, x)
    save_model(model, tmp_path / "saved")
    assert_close(load_model(tmp_path / "saved")(x), model(x))
    merge_lora(model)
    assert not adapted_paths(model)
    assert_exports_what_it_computes(torch, source, model, x)

    model[0] = nnx.LoRA(12, 2, 12, base_module=model[0], rngs=rngs)
    with pytest.raises(ConversionError, match=r"LoRA at '0' wraps a Model"):
        export_weights(model, "torch")


@pytest.mark.slow
def test_attention_that_is_not_fused_is_adapted_too(torch, encoder, rng):
    source, _, x = encoder
    model = load_model(source, torch.tensor(x), fuse=False)
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    assert {"0.self_attn.in_proj_weight_lora", "0.self_attn.out_proj"} < adapted_paths(model)
    train_factors(model, rng)
    assert_exports_what_it_computes(torch, source, model, x)


def test_an_embedding_of_flax_is_adapted_for_both_its_uses(rng):
    model = nnx.Sequential(nnx.Embed(7, 5, rngs=nnx.Rngs(0)))
    add_lora(model, rank=2, alpha=3, targets="layers.0", rngs=nnx.Rngs(0))
    train_factors(model, rng)
    (layer,) = model.layers
    table = layer.embedding[...] + 1.5 * layer.lora_a[...] @ layer.lora_b[...]
    ids, query = np.array([3, 0, 6]), normal(rng, 4, 5)
    assert_close(model(ids), table[ids])
    assert_close(layer.attend(query), query @ table.T)


def test_a_stack_of_layers_is_refused_with_a_way_out(rng):
    def build(key, adapt):
        layer = nnx.Linear(4, 6, rngs=nnx.Rngs(key))
        if adapt:
            add_lora(layer, rank=3, rngs=nnx.Rngs(key))
        return layer

    keys = jax.random.split(jax.random.key(0), 3)
    with pytest.raises(ConversionError, match="a stack of layers"):
        add_lora(nnx.vmap(lambda key: build(key, adapt=False))(keys), rank=3, rngs=nnx.Rngs(0))
    stack, x = nnx.vmap(lambda key: build(key, adapt=True))(keys), normal(rng, 2, 4)
    train_factors(stack, rng)
    before = nnx.vmap(lambda layer: layer(x))(stack)
    merge_lora(stack)
    assert_close(nnx.vmap(lambda layer: layer(x))(stack), before)


def test_a_narrow_param_dtype_leaves_saved_factors_as_they_are(encoder, tmp_path):
    model = nnx.clone(encoder[1])
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    save_model(model, tmp_path / "saved")
    layer = load_model(tmp_path / "saved", param_dtype=jnp.bfloat16)[1]
    assert (layer.kernel.dtype, layer.lora_a.dtype) == (jnp.bfloat16, jnp.float32)


def test_code_that_reads_a_weight_sees_its_adapter(torch, rng):
    class Reads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 6)

        def forward(self, x):
            return self.linear(x) @ self.linear.weight

    source, x = Reads().eval(), normal(rng, 3, 4)
    model = convert(source, [x], "traced")
    with pytest.raises(ConversionError, match="tied"):
        add_lora(model, rank=2, targets="linear", rngs=nnx.Rngs(0))
    model.linear = nnx.LoRA(4, 2, 6, base_module=model.linear, rngs=nnx.Rngs(0))
    train_factors(model, rng)
    assert_exports_what_it_computes(torch, source, model, x)


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_a_step_computes_nothing_as_large_as_a_weight(encoder, implementation):
    model, x = nnx.clone(encoder[1]), encoder[2]
    set_implementation(model, implementation)
    add_lora(model, rank=3, rngs=nnx.Rngs(0))

    def products(which):
        graph, trained, rest = nnx.split(model, which, ...)
        gradient = jax.grad(lambda trained, rest: nnx.merge(graph, trained, rest, copy=True)(x).sum())
        lines = jax.jit(gradient).lower(trained, rest).compile().as_text().splitlines()
        results = [re.split(r" (?:dot|custom-call)\(", line) for line in lines]
        return [parts[0] for parts in results if len(parts) > 1 and re.search(r"\[(12,20|20,12|12,12)\]", parts[0])]

    assert products(nnx.Param)
    assert not products(nnx.LoRAParam)


def test_a_paddle_model_merges_before_it_is_exported_or_quantised(rng):
    path, inputs = stored.read("PIR")
    model = load_model(path)
    weights, output = export_weights(model, "paddle"), run(model, *inputs)
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    train_factors(model, rng)
    merged = nnx.clone(model)
    merge_lora(merged)
    assert not np.allclose(run(merged, *inputs), output, atol=1e-3)
    assert_close(run(model, *inputs), run(merged, *inputs))
    assert export_weights(model, "paddle").keys() == weights.keys()
    np.testing.assert_equal(export_weights(model, "paddle"), export_weights(merged, "paddle"))
    rounded = quantize(model, [inputs])
    assert_close(nnx.state(rounded, nnx.Param), nnx.state(merged, nnx.Param))
    with pytest.raises(ConversionError, match="it is quantised"):
        add_lora(rounded, rank=2, rngs=nnx.Rngs(0))


def test_the_projections_of_paddles_attention_are_adapted(paddle, rng, tmp_path):
    source, x = paddle.nn.TransformerEncoderLayer(12, 2, 20), normal(rng, 3, 5, 12)
    source.eval()
    paddle.jit.save(source, str(tmp_path / "model"), [paddle.static.InputSpec([None, None, 12])])
    model = load_model(tmp_path / "model.json")
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    assert adapted_paths(model) > {f"attention.{name}_proj" for name in ("q", "k", "v", "out")}
    train_factors(model, rng)
    export_paddle(model, tmp_path / "tuned" / "model")
    tuned = paddle.jit.load(str(tmp_path / "tuned" / "model"))
    assert_close(run(model, x), tuned(paddle.to_tensor(x)).numpy())


def test_a_bad_request_leaves_the_model_as_it_was(encoder):
    model = nnx.clone(encoder[1])
    with pytest.raises(ConversionError, match=r"'linaer1', which names no .*'linear1'"):
        add_lora(model, rank=2, targets=["linear2", "linaer1"], rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="rank"):
        add_lora(model, rank=0, rngs=nnx.Rngs(0))
    assert not adapted_paths(model)
    add_lora(model, rank=2, targets="in_proj_weight", rngs=nnx.Rngs(0))
    with pytest.raises(ConversionError, match="has one already"):
        add_lora(model, rank=2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="merge_lora"):
        StaticBatchNorm(12).fold_into(model[0].self_attn.q_proj)
    assert adapted_paths(model) == {f"0.self_attn.{name}_proj" for name in "qkv"}
