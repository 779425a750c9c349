"""Attention through cuDNN. Without a GPU, a stand-in computes what cuDNN defines, and gives NaN for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, outputs_and_gradients, randomize_flax

from fusedops import MultiHeadAttention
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
    "float-causal": {"key_padding_mask": ADDED - np.arange(KEYS)[None, ::-1] // 2 * 999, "is_causal": True},
}


def stand_in(query, key, value, *, implementation, scale=None, is_causal=False, **lengths):
    assert implementation == "cudnn"
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="float32")
    scores *= scale or query.shape[-1] ** -0.5
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[2:], dtype=bool)[None, None], scores, -jnp.inf)
    if lengths:
        for name, index in zip(("query", "key_value"), np.indices((1, 1, *scores.shape[2:]))[2:], strict=True):
            scores = jnp.where(index < lengths[f"{name}_seq_lengths"].reshape(-1, 1, 1, 1), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(value.dtype), value)


@pytest.fixture
def gpu(monkeypatch):
    """Lets JAX's own wrapper check the call and lower it, though not run it."""
    if not ON_GPU:
        monkeypatch.setattr(devices, "cuda_generation", lambda: 9)
        monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)


@pytest.fixture
def kernel(gpu, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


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


def test_a_huge_finite_mask_hides_nothing_from_a_query_that_sees_nothing_else(kernel, rng):
    inputs, call = example(rng), nnx.jit(lambda m, *x: m(*x, key_padding_mask=HIDDEN * -1e9, is_causal=True))
    assert_close(call(make("cudnn"), *inputs), call(make("reference", dtype=jnp.float32), *inputs), 1e-2)


@pytest.mark.parametrize("name", ["causal", "padding", "padding-causal"])
def test_is_chosen_and_lowers_for_cuda_under_vmap(gpu, rng, name):
    layer, (query, memory) = make(None, dtype=jnp.bfloat16), example(rng)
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
        ({"width": 256}, CALLS["padding-causal"], "multiple of 8 up to 120, not 128"),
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

    assert "dot_product_attention" not in str(trace(None))
    with pytest.raises(NotImplementedError, match=need):
        trace("cudnn")
