import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, assert_trains_alike, build, normal, outputs_and_gradients, randomize, randomize_flax

from fusedops import MultiHeadAttention

BATCH, HEADS, WIDTH = 3, 2, 8
SHORT, LONG = (5, 7), (601, 113)  # queries and keys; the long ones go blockwise, in blocks that need padding
BOTH_PATHS = pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["dense", "blockwise"])


def random_mask(rng, dtype, *shape):
    """Hides about a third of the keys, but never the first."""
    hidden = rng.random(shape) < 0.3
    hidden[..., 0] = False
    return hidden if dtype is bool else np.where(hidden, -np.inf, normal(rng, *shape))


def torch_case(torch, rng, lengths, options, attn=None, padding=None, causal=False, weights=None, batched=True):
    """Checks one combination of options. `attn` is a mask's dtype and rank, and `padding` a dtype."""
    queries, keys = lengths
    options = {"batch_first": True} | options
    source = randomize(torch.nn.MultiheadAttention(WIDTH, HEADS, **options), rng)
    options["use_bias"] = options.pop("bias", True)
    layer = build(lambda rngs: MultiHeadAttention(WIDTH, HEADS, **options, rngs=rngs), source)
    batch = (BATCH,) * batched
    inputs = [
        normal(rng, *batch, length, width) if layer.batch_first else normal(rng, length, *batch, width)
        for length, width in [(queries, WIDTH), (keys, layer.kdim), (keys, layer.vdim)]
    ]
    masks = {}
    if attn:
        masks["attn_mask"] = random_mask(rng, attn[0], *[HEADS * BATCH**batched] * (attn[1] == 3), queries, keys)
    if padding:
        masks["key_padding_mask"] = random_mask(rng, padding, *batch, keys)
    additive = {name: np.where(m, np.float32("-inf"), 0) if m.dtype == bool else m for name, m in masks.items()}
    if causal:  # PyTorch wants the causal mask spelled out
        additive["attn_mask"] = additive.get("attn_mask", 0) + np.triu(np.full(lengths, -np.inf, np.float32), 1)
    theirs = {name: torch.tensor(mask) for name, mask in (additive if causal or len(masks) > 1 else masks).items()}
    average = weights == "average"
    assert_trains_alike(
        source,
        layer,
        lambda m, *x: m(*x, **theirs, need_weights=bool(weights), average_attn_weights=average),
        lambda m, *x: m(*x, **masks, is_causal=causal, return_weights=bool(weights), average_weights=average),
        inputs,
    )


@pytest.mark.parametrize(
    ("lengths", "options", "call"),
    [
        (SHORT, {}, {}),
        (SHORT, {"kdim": 4, "vdim": 6, "batch_first": False}, {"weights": "average", "padding": bool}),
        (SHORT, {"bias": False}, {"attn": (bool, 2), "weights": "heads"}),
        (SHORT, {"batch_first": False}, {"attn": (float, 3), "padding": float}),
        (SHORT, {"add_bias_kv": True}, {"attn": (bool, 3), "padding": float, "weights": "average"}),
        (SHORT, {"add_zero_attn": True}, {"attn": (float, 2), "padding": bool, "causal": True}),
        (SHORT, {"add_bias_kv": True, "add_zero_attn": True}, {"causal": True, "weights": "heads"}),
        (SHORT, {"vdim": 6}, {"batched": False, "attn": (bool, 3), "padding": bool, "weights": "heads"}),
        (SHORT, {"batch_first": False}, {"batched": False, "causal": True, "weights": "average"}),
        (LONG, {}, {}),
        (LONG, {"add_bias_kv": True, "add_zero_attn": True}, {"attn": (float, 3), "padding": bool, "causal": True}),
        (LONG, {"kdim": 4, "batch_first": False}, {"batched": False, "attn": (bool, 2), "padding": float}),
    ],
)
def test_trains_as_pytorch_does(torch, rng, lengths, options, call):
    torch_case(torch, rng, lengths, options, **call)


@pytest.mark.parametrize("seed", range(2))
def test_random_options_train_as_in_pytorch(torch, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    options = {name: pick(True, False) for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    torch_case(
        torch,
        rng,
        rng.choice(np.arange(1, 12), 2, replace=False).tolist(),
        options | {"kdim": pick(None, 5), "vdim": pick(None, 9)},
        attn=pick(None, (bool, 2), (bool, 3), (float, 2), (float, 3)),
        padding=pick(None, bool, float),
        causal=pick(True, False),
        weights=pick(None, "average", "heads"),
        batched=pick(True, False),
    )


@pytest.mark.parametrize(
    ("dtype", "shape"), [(bool, (BATCH, 1, 1, 7)), (int, (HEADS, 5, 7)), (float, (BATCH, HEADS, 1, 7))]
)
def test_trains_as_paddle_does(paddle, rng, dtype, shape):
    source = randomize(paddle.nn.MultiHeadAttention(WIDTH, HEADS, kdim=4, vdim=6, need_weights=True), rng)
    layer = build(lambda rngs: MultiHeadAttention(WIDTH, HEADS, kdim=4, vdim=6, rngs=rngs), source)
    mask = normal(rng, *shape) if dtype is float else (~random_mask(rng, bool, *shape)).astype(dtype)
    ours = {"attn_mask" if dtype is float else "mask": mask}
    assert_trains_alike(
        source,
        layer,
        lambda m, *x: m(*x, attn_mask=paddle.to_tensor(mask)),
        lambda m, *x: m(*x, **ours, return_weights=True, average_weights=False),
        [normal(rng, BATCH, 5, WIDTH), normal(rng, BATCH, 7, 4), normal(rng, BATCH, 7, 6)],
    )


@BOTH_PATHS
def test_a_float_mask_gets_pytorchs_gradient(torch, rng, lengths):
    """In float64: a weight's gradient sums 1,803 rows and reaches 10, which float32 can round by 2e-5."""
    source = randomize(torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True), rng).double()
    shapes = [*((BATCH, n, WIDTH) for n in lengths), lengths, (BATCH, lengths[1])]
    with jax.enable_x64():
        assert_trains_alike(
            source,
            build(lambda rngs: MultiHeadAttention(WIDTH, HEADS, param_dtype=jnp.float64, rngs=rngs), source),
            lambda m, q, kv, a, p: m(q, kv, kv, attn_mask=a, key_padding_mask=p)[0],
            lambda m, q, kv, a, p: m(q, kv, attn_mask=a, key_padding_mask=p),
            [rng.standard_normal(shape) for shape in shapes],
        )


@pytest.mark.slow
@BOTH_PATHS
def test_a_query_that_sees_no_key_gets_zero_weights_and_finite_gradients(rng, lengths):
    layer = randomize_flax(MultiHeadAttention(WIDTH, HEADS, rngs=nnx.Rngs(0)), rng)
    added, padding = np.zeros(lengths, np.float32), np.zeros((BATCH, lengths[1]), bool)
    added[2], added[3] = -np.inf, -1e9  # a finite mask hides nothing, however large
    padding[1] = True
    padding[2, 0] = True  # with the causal mask, this leaves the first query nothing
    inputs = [normal(rng, BATCH, n, WIDTH) / 4 for n in lengths]

    def call(layer, *x, **options):
        return layer(*x, attn_mask=added, key_padding_mask=padding, is_causal=True, **options)

    tuned = outputs_and_gradients(layer, call, inputs)
    output, weights = tuned[0], call(layer, *inputs, return_weights=True)[1]
    for blind in [np.s_[:, 2], np.s_[1], np.s_[2, 0]]:
        assert not weights[blind].any()
        assert (output[blind] == np.asarray(layer.out_proj.bias[...])[(None,) * (output[blind].ndim - 1)]).all()
    layer.implementation = "reference"
    layer.out_proj.dtype = np.float64  # its gradient sums over every query, and float32 would round that by 1e-5
    with jax.enable_x64():
        assert_close(tuned, outputs_and_gradients(layer, call, inputs))


def test_dropout_scales_the_weights_that_it_keeps(rng):
    layer, x = MultiHeadAttention(WIDTH, HEADS, dropout_rate=0.25, rngs=nnx.Rngs(0)), normal(rng, BATCH, 40, WIDTH)
    dropped, whole = (layer(x, return_weights=True, average_weights=False, deterministic=d)[1] for d in (False, True))
    assert_close(dropped, np.where(dropped == 0, 0, whole / 0.75))
    assert abs((dropped == 0).mean() - 0.25) < 0.02
    assert not np.array_equal(dropped[0, 0] == 0, dropped[0, 1] == 0)


@pytest.mark.slow
def test_blockwise_dropout_differs_between_blocks_and_is_the_same_in_the_backward_pass(rng):
    with jax.enable_x64():
        layer = MultiHeadAttention(WIDTH, HEADS, dropout_rate=0.4, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
        query, memory = np.ones((2, 1024, WIDTH)), rng.normal(size=(1, 80, WIDTH)).repeat(2, 0)
        run = jax.jit(lambda query, memory: layer(query, memory, rngs=nnx.Rngs(1)))
        assert len(np.unique(run(query, memory)[..., 0])) == 2 * 1024

        cotangent, steps = rng.normal(size=query.shape), [rng.normal(size=x.shape) * 1e-6 for x in (query, memory)]
        gradients = jax.vjp(run, query, memory)[1](cotangent)
        change = run(query + steps[0], memory + steps[1]) - run(query - steps[0], memory - steps[1])
        predicted = sum((g * step).sum() for g, step in zip(gradients, steps, strict=True))
        np.testing.assert_allclose(predicted, (change * cotangent).sum() / 2, rtol=1e-6)


def test_long_attention_needs_memory_linear_in_the_length():
    layer = MultiHeadAttention(256, 4, dropout_rate=0.1, rngs=nnx.Rngs(0))

    def loss(layer, x, padding):
        return layer(x, key_padding_mask=padding, is_causal=True, rngs=nnx.Rngs(0)).sum()

    def temporary_bytes(tokens):
        inputs = jax.ShapeDtypeStruct((1, tokens, 256), jnp.float32), jax.ShapeDtypeStruct((1, tokens), bool)
        with jax.default_device(jax.devices("cpu")[0]):
            lowered = nnx.jit(nnx.grad(loss, argnums=(0, 1))).lower(layer, *inputs)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert (usual := temporary_bytes(2**14)) < 1e9
    assert temporary_bytes(2**18) < 1.01 * 2**4 * usual  # even a boolean mask would multiply it


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": np.zeros((3, 5, 9))}, r"`query` must have shape \[batch, queries, embed_dim=8\].*\(3, 5, 9\)"),
        ({"key": np.zeros((2, 7, 8))}, r"`key` must have shape \[batch=3, keys, kdim=8\].*\(2, 7, 8\)"),
        ({"value": np.zeros((3, 6, 8))}, r"`value` must have shape \[batch=3, keys=7, vdim=8\].*\(3, 6, 8\)"),
        ({"mask": np.zeros((5, 7))}, "`mask` must be boolean.*`attn_mask`"),
        ({"mask": np.ones((3, 5, 7), bool)}, r"`mask` must broadcast to \[batch=3, heads=2, queries=5, keys=7\]"),
        ({"attn_mask": np.zeros((3, 5, 7))}, r"`attn_mask`.*\[batch\*heads=6, queries=5, keys=7\].*\(3, 5, 7\)"),
        ({"attn_mask": np.zeros((5, 7), int)}, "`attn_mask` must be boolean"),
        ({"key_padding_mask": np.zeros((7, 3))}, r"`key_padding_mask` must have shape \[batch=3, keys=7\].*\(7, 3\)"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    layer = MultiHeadAttention(WIDTH, HEADS, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=message):
        layer(**{"query": np.zeros((3, 5, 8)), "key": np.zeros((3, 7, 8))} | arguments)


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="`embed_dim` must be a multiple of num_heads=3, but is 8"):
        MultiHeadAttention(8, 3, rngs=nnx.Rngs(0))
