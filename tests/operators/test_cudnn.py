"""Attention through cuDNN. Without a GPU, JAX's wrapper runs on a stand-in for its custom call."""

import functools

import cudnn_standin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, outputs_and_gradients, randomize_flax

from fusedops import MultiHeadAttention, dot_product_attention
from fusedops.kernels import devices

BATCH, HEADS, WIDTH, QUERIES, KEYS = 4, 2, 16, 7, 5
ON_GPU = devices.cuda_generation() >= 8
# Padding at the end, padding at the start, holes, and nothing to see.
HIDDEN = np.array([[0, 0, 0, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0], [1, 1, 1, 1, 1]], bool)
ADDED = np.where(HIDDEN, -np.inf, np.random.default_rng(0).normal(size=HIDDEN.shape)).astype(np.float32)
CALLS = {
    "causal": {"is_causal": True},
    "padding": {"key_padding_mask": HIDDEN},
    "padding-causal": {"key_padding_mask": HIDDEN, "is_causal": True},
    "per-head": {"mask": HIDDEN[1:3, None], "key_padding_mask": HIDDEN},
    "float": {"key_padding_mask": ADDED - 1e5},
    "float-far-apart": {"key_padding_mask": np.tile([-9e4, -5e4, -2e4, -2e4 + 1, 0], (BATCH, 1)), "is_causal": True},
    "float-causal": {"key_padding_mask": ADDED - np.arange(KEYS)[None, ::-1] // 2 * 999, "is_causal": True},
}


@pytest.fixture
def gpu(monkeypatch):
    """Lets JAX's own wrapper check the call and lower it, though not run it."""
    if not ON_GPU:
        monkeypatch.setattr(devices, "cuda_generation", lambda: 9)
        monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)


@pytest.fixture
def kernel(gpu):
    if not ON_GPU:
        cudnn_standin.install()


def make(implementation, width=WIDTH, dtype=jnp.float16, **options):
    options |= {"dtype": dtype, "implementation": implementation}
    layer = nnx.eval_shape(lambda: MultiHeadAttention(width, HEADS, **options, rngs=nnx.Rngs(0)))
    return randomize_flax(layer, np.random.default_rng(0))


def example(rng, width=WIDTH):
    return [normal(rng, BATCH, n, width) / 2 for n in (QUERIES, KEYS)]


@pytest.mark.parametrize("name", CALLS)
def test_gives_the_references_results(kernel, rng, name):
    inputs, options = example(rng), dict(CALLS[name])
    if "float" in name:  # so that it gets a gradient
        inputs.append(options.pop("key_padding_mask").astype(np.float32))

    def call(layer, query, memory, *added):
        return layer(query, memory, **options, **dict(zip(["key_padding_mask"], added, strict=False)))

    expected = outputs_and_gradients(make("reference", dtype=jnp.float32), call, inputs)
    assert_close(outputs_and_gradients(make("cudnn"), call, inputs), expected, 2e-2)


@pytest.mark.parametrize(("depth", "length", "window"), [(8, 11, None), (8, 12, 2), (128, 9, 0)])
def test_a_decoder_with_padding_and_grouped_heads_gives_the_references_results(kernel, rng, depth, length, window):
    @functools.partial(jax.jit, static_argnums=0)
    def results(implementation, heads, keep, cotangent):
        options = {"is_causal": True, "local_window_size": window, "implementation": implementation}
        output, pull_back = jax.vjp(lambda *x: dot_product_attention(*x, mask=keep[:, None, None], **options), *heads)
        return output, pull_back(cotangent.astype(output.dtype))

    places = np.arange(length)
    ends = (places >= np.array([[0], [3], [2], [0], [0]])) & (places < np.array([[4], [99], [6], [99], [0]]))
    for keep in (ends, ends & (rng.random(ends.shape) < 0.5)):
        query, key, value, cotangent = (normal(rng, 5, length, count, depth) for count in (6, 2, 2, 6))
        key[~keep] = value[~keep] = np.nan
        halves = [x.astype(np.float16) for x in (query, key, value)]
        expected = results("reference", (query, key, value), keep, cotangent)
        assert_close(results("cudnn", halves, keep, cotangent), expected, 2e-2)


@pytest.mark.parametrize(("is_causal", "window"), [(False, None), (True, None), (True, 50)])
def test_padding_reaches_cudnn_without_a_dense_array(gpu, is_causal, window):
    def loss(query, key, keep):
        options = {"mask": keep, "is_causal": is_causal, "local_window_size": window}
        return dot_product_attention(query, key, key, **options).sum()

    query, key = (jnp.ones((3, 202, count, 64), jnp.bfloat16) for count in (6, 2))
    traced = jax.jit(jax.grad(loss, (0, 1))).trace(query, key, np.ones((3, 1, 1, 202), bool))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmaxBackward" in text
    assert "202x202" not in text


def test_a_huge_finite_mask_hides_nothing_from_a_query_that_sees_nothing_else(kernel, rng):
    inputs, call = example(rng), nnx.jit(lambda m, *x: m(*x, key_padding_mask=HIDDEN * -1e9, is_causal=True))
    assert_close(call(make("cudnn"), *inputs), call(make("reference", dtype=jnp.float32), *inputs), 1e-2)


@pytest.mark.parametrize("name", ["causal", "padding", "padding-causal"])
def test_lowers_for_cuda_under_vmap(gpu, rng, name):
    layer, (query, memory) = make("cudnn", dtype=jnp.bfloat16), example(rng)
    gradient = jax.grad(lambda query: layer(query, memory, **CALLS[name]).sum())
    traced = jax.jit(jax.vmap(gradient, in_axes=1)).trace(np.stack([query] * 3, axis=1))
    text = str(traced.jaxpr)
    assert "dot_product_attention_fwd" in text
    assert "dot_product_attention_bwd" in text
    traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    ("options", "call", "need"),
    [
        ({"dtype": jnp.float32}, {}, "float16 or bfloat16, not float32"),
        ({"width": 8}, {}, "multiple of 8 up to 128, not 4"),
        ({"width": 256}, CALLS["per-head"], "multiple of 8 up to 120, not 128"),
        ({"add_zero_attn": True}, CALLS["causal"], "no appended keys"),
        ({"dropout_rate": 0.1}, {}, "no dropout"),
        ({}, {"return_weights": True}, "return_weights=False"),
        ({}, {"mask": np.ones((QUERIES, KEYS), bool)}, "the same for every query"),
    ],
)
def test_only_the_automatic_choice_falls_back(gpu, rng, options, call, need):
    def trace(implementation):
        layer = make(implementation, **options)
        return jax.make_jaxpr(lambda *x: layer(*x, **call, rngs=nnx.Rngs(0)))(*example(rng, layer.embed_dim))

    assert "PlainCall" not in str(trace(None))
    with pytest.raises(NotImplementedError, match=need):
        trace("cudnn")


def test_the_automatic_choice_takes_only_a_plain_call_for_one_gpu(gpu, rng):
    layer, x = make(None), normal(rng, BATCH, 6, WIDTH)

    def uses_cudnn(function, platform):
        return "__cudnn" in jax.jit(function).trace(x).lower(lowering_platforms=(platform,)).as_text()

    step = jax.grad(lambda x: layer(x, is_causal=True).sum().astype(float))
    assert uses_cudnn(step, "cuda")
    assert not uses_cudnn(step, "cpu")
    assert uses_cudnn(lambda x: layer(x, key_padding_mask=x[..., 0] > 0), "cuda")
    assert not uses_cudnn(lambda x: layer(x, key_padding_mask=x[..., 0]), "cuda")
    assert "__cudnn" not in jax.export.export(jax.jit(step), platforms=["cuda"])(x).mlir_module()


def test_the_automatic_choice_has_forward_mode_and_second_derivatives(kernel, rng):
    x = normal(rng, BATCH, 6, WIDTH) / 2

    def derivatives(layer):
        first = jax.grad(lambda x: (layer(x).astype(float) ** 2).sum())
        return jax.jit(lambda x: (jax.jvp(layer, (x,), (x,)), jax.jvp(first, (x,), (x,))))(x)

    assert_close(derivatives(make(None)), derivatives(make("xla")), 1e-2)


SHARDED_CALLS = {
    "a mask that is closed over": (
        jax.P("data"),
        lambda layer, x: layer(x, key_padding_mask=HIDDEN[:, [*range(5), 0]]),
    ),
    "learned queries": (jax.P("data"), lambda layer, x: layer(jnp.ones((BATCH, 2, WIDTH)), x)),
    "a sharded sequence": (jax.P(None, "data"), lambda layer, x: layer(x, is_causal=True)),
}


@pytest.mark.parametrize(
    ("implementation", "name"), [("cudnn", "a mask that is closed over")] + [(None, name) for name in SHARDED_CALLS]
)
def test_sharded_inputs_give_the_results_of_one_device(kernel, rng, implementation, name):
    (spec, call), x = SHARDED_CALLS[name], normal(rng, BATCH, 6, WIDTH)
    expected = jax.jit(call)(make("xla"), x)
    with jax.set_mesh(jax.make_mesh((min(2, jax.device_count()),), ("data",), (jax.sharding.AxisType.Auto,))):
        sharded = jax.jit(call)(jax.device_put(make(implementation), jax.P()), jax.device_put(x, spec))
    assert_close(sharded, expected, 1e-2)
