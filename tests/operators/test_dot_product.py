"""The attention function against JAX's own, and the layer's further options against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, randomize_flax

from fusedops import MultiHeadAttention, dot_product_attention

OPTIONS = [
    {"is_causal": True, "scale": 0.3},
    {"local_window_size": (2, 1), "return_residual": True},
    {"local_window_size": 3, "is_causal": True, "mask": np.arange(9)[None] != 4},
    {"query_seq_lengths": np.array([9, 4], np.int32), "key_value_seq_lengths": np.array([2, 8], np.int32)},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ", ".join(options))
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_agrees_with_jax(rng, options, implementation):
    inputs = normal(rng, 2, 9, 6, 5), normal(rng, 2, 9, 3, 5), normal(rng, 2, 9, 3, 5), normal(rng, 1, 6, 9, 9)

    def with_gradients(attend, **more):
        outputs, pull_back = jax.vjp(lambda *inputs: attend(*inputs, **options, **more), *inputs)
        return outputs, pull_back(jax.tree.map(jnp.cos, outputs))

    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(lambda: with_gradients(jax.nn.dot_product_attention))()
    assert_close(jax.jit(lambda: with_gradients(dot_product_attention, implementation=implementation))(), expected)


def test_a_cap_a_finite_mask_and_narrow_values_agree_with_pytorch(torch, rng):
    arrays, keep = (normal(rng, 4, 2, 6), normal(rng, 7, 2, 6), normal(rng, 7, 2, 3)), np.tri(4, 7, -1, bool)
    query, key, value = (torch.tensor(x).transpose(0, 1) for x in arrays)
    scores = (2 * torch.tanh(query @ key.mT / 2)).masked_fill(torch.tensor(~keep), -3.0)
    ours = dot_product_attention(*arrays, mask=keep, scale=1.0, soft_cap=2.0, mask_value=-3.0)
    assert_close(ours, (scores.softmax(-1) @ value).transpose(0, 1))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_packed_documents_agree_with_pytorch_on_each_alone(torch, rng, implementation):
    ids = np.array([[7] * 4 + [2] * 5, [0] * 8 + [-1]])
    arrays = normal(rng, 2, 9, 6, 5), normal(rng, 2, 9, 3, 5), normal(rng, 2, 9, 3, 4)

    def alone(*tensors):
        output = torch.zeros(2, 9, 6, 4)
        for row, document in ((0, slice(4)), (0, slice(4, 9)), (1, slice(8)), (1, slice(8, 9))):
            heads = (x[row, document].transpose(0, 1) for x in tensors)
            attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
            output[row, document] = attended.transpose(0, 1)
        return output

    def packed(*heads, ids=ids):
        return dot_product_attention(*heads, segment_ids=ids, is_causal=True, implementation=implementation)

    tensors, cotangent = tuple(map(torch.tensor, arrays)), normal(rng, 2, 9, 6, 4)
    output, gradients = torch.autograd.functional.vjp(alone, tensors, torch.tensor(cotangent))
    ours, pull_back = jax.vjp(jax.jit(packed), *arrays)
    assert_close((ours, pull_back(cotangent)), (output, gradients))
    assert_close(jax.jit(jax.vmap(packed))(*arrays, ids=ids), output)


def test_long_packed_sequences_have_forward_mode_vmap_and_linear_memory(rng):
    x, ids = normal(rng, 2, 1030, 1, 4), np.arange(1030) // np.array([[200], [700]])

    def attend(implementation, x, ids):
        return dot_product_attention(x, x, x, segment_ids=ids, implementation=implementation)

    def slopes(implementation):
        return jax.jit(jax.vmap(lambda x, ids: jax.jvp(lambda x: attend(implementation, x, ids), (x,), (x,))))(x, ids)

    assert_close(slopes("xla"), slopes("reference"))
    long = jax.ShapeDtypeStruct((16384, 1, 64), np.float32), jax.ShapeDtypeStruct((16384,), np.int32)
    saved = jax.eval_shape(lambda x, ids: jax.vjp(lambda x: attend("xla", x, ids), x)[1], *long)
    assert sum(array.size for array in jax.tree.leaves(saved)) < 8 * 16384 * 64


@pytest.mark.slow
@pytest.mark.parametrize("style", ["explicit", "shard_map"])
def test_long_packed_sequences_on_two_devices(rng, style):
    x, ids = normal(rng, 2, 1030, 1, 4), np.arange(1030) // np.array([[200], [300]])

    def gradient(x, ids, implementation="xla"):
        options = {"segment_ids": ids, "mask": ids[:, None, None] > 0, "implementation": implementation}
        return jax.grad(lambda x: (dot_product_attention(x, x, x, is_causal=True, **options) ** 2).sum())(x)

    expected = jax.jit(gradient, static_argnums=2)(x, ids, "reference")
    run = jax.shard_map(gradient, out_specs=jax.P("data")) if style == "shard_map" else gradient
    with jax.set_mesh(
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    ):
        assert_close(jax.jit(run)(*jax.device_put((x, ids), jax.P("data"))), expected, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": np.ones((2, 5, 3, 8)), "value": np.ones((2, 5, 3, 8))}, "3 heads of `key` must divide"),
        ({"mask": np.ones((5, 5))}, "`mask` must be boolean"),
        ({"dropout_rate": 0.1}, "needs a `dropout_rng`"),
        ({"segment_ids": np.ones((2, 5))}, "`segment_ids` must be integers"),
        ({"segment_ids": np.ones((2, 4), int)}, "`segment_ids` must have"),
        ({"segment_ids": np.ones((2, 3), int), "query": np.ones((2, 3, 4, 8))}, "as many keys as queries"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**dict.fromkeys(("query", "key", "value"), np.ones((2, 5, 4, 8))) | options)


def rotate(query, key, positions):
    return tuple(x * jnp.cos(positions)[None, :, None, None] for x in (query, key))


@pytest.fixture
def grouped(rng):
    return randomize_flax(MultiHeadAttention(10, 4, num_kv_heads=2, head_dim=3, scale=0.7, rngs=nnx.Rngs(0)), rng)


def test_grouped_heads_with_a_hook_agree_with_pytorch(torch, rng, grouped):
    def project(x, linear):
        return x @ torch.tensor(np.array(linear.kernel[...])) + torch.tensor(np.array(linear.bias[...]))

    x = torch.tensor(normal(rng, 2, 6, 10))
    q, k, v = (
        project(x, p).view(2, 6, -1, 3).transpose(1, 2) for p in (grouped.q_proj, grouped.k_proj, grouped.v_proj)
    )
    turn = torch.arange(6.0).cos()[:, None]
    heads = torch.nn.functional.scaled_dot_product_attention(q * turn, k * turn, v, scale=0.7, enable_gqa=True)
    assert_close(grouped(x.numpy(), process_heads=rotate), project(heads.transpose(1, 2).flatten(2), grouped.out_proj))


def test_decoding_from_a_cache_gives_the_results_of_one_causal_call(rng, grouped):
    x = normal(rng, 2, 6, 10)
    step = nnx.jit(lambda layer, x: layer(x, is_causal=True, process_heads=rotate, decode=True))
    grouped.init_cache(batch_size=2, max_length=7)
    pieces = [step(grouped, piece) for piece in np.split(x, [4, 5], axis=1)]
    assert_close(np.concatenate(pieces, 1), grouped(x, is_causal=True, process_heads=rotate))
    with pytest.raises(ValueError, match="no room for 4 more"):
        grouped(x[:, :4], decode=True)
    assert np.isnan(step(grouped, x[:, :4])).all()
