import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, assert_trains_alike, build, normal, randomize, randomize_flax

from fusedops import BatchNorm, StaticBatchNorm

CHANNELS = 3
SHAPES = {2: (7, 3), 3: (4, 3, 5), 4: (2, 3, 5, 4), 5: (2, 3, 4, 6, 5)}


def on_axis(layer, x):
    """Calls `layer` on a channels-first `x`, with the channels moved to where it wants them."""
    return jnp.moveaxis(layer(jnp.moveaxis(x, 1, layer.axis)), layer.axis, 1)


@pytest.mark.parametrize(
    ("mode", "rank", "axis", "scale", "bias"),
    [
        ("train", 2, -1, True, True),
        ("train", 3, 1, True, False),
        ("train", 4, -1, False, True),
        ("train", 5, -3, True, True),
        ("eval", 4, 1, True, True),
        ("static", 2, -1, False, True),
        ("static", 5, -3, True, False),
    ],
)
def test_trains_as_pytorch_does(torch, rng, mode, rank, axis, scale, bias):
    source = randomize(getattr(torch.nn, f"BatchNorm{max(rank - 2, 1)}d")(CHANNELS, eps=1e-2, momentum=0.3), rng)
    source.weight, source.bias = source.weight if scale else None, source.bias if bias else None
    options = {"axis": axis, "epsilon": 1e-2, "use_scale": scale, "use_bias": bias}
    kind = StaticBatchNorm if mode == "static" else lambda *a, **k: BatchNorm(*a, **k, momentum=0.7)
    layer = build(lambda rngs: kind(CHANNELS, **options, rngs=rngs), source)
    layer.eval() if mode == "eval" else layer.train()
    source.train(mode == "train")
    assert_trains_alike(source, layer, lambda m, x: m(x), on_axis, [2 * normal(rng, *SHAPES[rank]) + 1])


@pytest.mark.parametrize(("rank", "static"), [(2, False), (3, True), (4, False), (5, False)])
def test_trains_as_paddle_does(paddle, rng, rank, static):
    kind = getattr(paddle.nn, f"BatchNorm{max(rank - 2, 1)}D")
    source = randomize(kind(CHANNELS, momentum=0.7, use_global_stats=static or None), rng)
    make = StaticBatchNorm if static else lambda *a, **k: BatchNorm(*a, **k, momentum=0.7, unbiased=False)
    layer = build(lambda rngs: make(CHANNELS, axis=1, rngs=rngs), source)
    assert_trains_alike(source, layer, lambda m, x: m(x), on_axis, [2 * normal(rng, *SHAPES[rank]) + 1])


def test_a_large_mean_costs_no_accuracy(rng):
    x = 1e4 + normal(rng, 64, 50, CHANNELS)
    exact = x.astype(np.float64)
    mean, var = exact.mean((0, 1)), exact.var((0, 1))
    layer = BatchNorm(CHANNELS, momentum=0.0, unbiased=False)
    assert_close(nnx.jit(lambda layer: layer(x))(layer), (exact - mean) / np.sqrt(var + 1e-5))
    assert_close((layer.mean[...], layer.var[...]), (mean, var))
    stored = np.asarray(layer.mean[...], np.float64)
    assert_close(nnx.jit(lambda layer: layer(x, True))(layer), (exact - stored) / np.sqrt(var + 1e-5))


def test_axis_name_pools_the_statistics(rng):
    x, whole, split = normal(rng, 4, 1, CHANNELS), BatchNorm(CHANNELS), BatchNorm(CHANNELS, axis_name="batch")
    y = nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0), axis_name="batch")(split, x)
    assert_close((y, nnx.state(split)), (whole(x), nnx.state(whole)))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda rngs: nnx.Linear(5, CHANNELS, rngs=rngs), (2, 5)),
        (lambda rngs: nnx.Conv(6, CHANNELS, (2, 4), use_bias=False, feature_group_count=3, rngs=rngs), (2, 5, 7, 6)),
        (lambda rngs: nnx.ConvTranspose(5, CHANNELS, 2, 2, rngs=rngs), (2, 4, 5)),
        (lambda rngs: nnx.ConvTranspose(5, CHANNELS, 2, transpose_kernel=True, rngs=rngs), (2, 4, 5)),
    ],
)
@pytest.mark.parametrize("affine", [True, False])
def test_folding_keeps_the_result_and_the_original(rng, make, shape, affine):
    layer, x = randomize_flax(make(nnx.Rngs(0)), rng), normal(rng, *shape)
    norm = randomize_flax(StaticBatchNorm(CHANNELS, epsilon=0.1, use_scale=affine, use_bias=affine), rng)
    norm.mean[...], norm.var[...] = normal(rng, CHANNELS), rng.uniform(0.5, 2, CHANNELS)
    expected = norm(layer(x))
    assert_close(norm.fold_into(layer)(x), expected)
    assert_close(norm(layer(x)), expected, 0)


def test_folding_refuses_other_channels():
    with pytest.raises(ValueError, match="num_features=3 on axis -1, but puts 4"):
        StaticBatchNorm(3).fold_into(nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="on axis 1"):
        StaticBatchNorm(3, axis=1).fold_into(nnx.Conv(3, 3, (2, 2), rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 3, 4), r"num_features=3 on axis -1.*\(2, 3, 4\)"), ((1, 3), "at least 2 values")]
)
def test_wrong_shapes_are_named(shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: BatchNorm(CHANNELS)(jnp.zeros(shape)))
