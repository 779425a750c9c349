"""The tuned forms of `convolve` in XLA, against its own convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from parity import assert_close, normal

from converters.layers import ConvTranspose
from fusedops.kernels import convolution
from fusedops.kernels.backends import Pinned

convolve = Pinned(convolution.convolve, "xla")


def both(rank, *options, **named):
    axes = "DHW"[-rank:]
    named["dimension_numbers"] = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return [lambda x, kernel, f=f: f(x, kernel, *options, **named) for f in (convolve, lax.conv_general_dilated)]


def with_gradients(function, x, kernel):
    y, pull = jax.vjp(function, x, kernel)
    return y, pull(normal(np.random.default_rng(1), *y.shape) / 4)


def assert_same(transform, functions, *inputs, is_dense=False):
    ours, theirs = (jax.jit(functools.partial(transform, function)).trace(*inputs) for function in functions)
    assert "name=dense" in str(ours.jaxpr) if is_dense else "conv_general_dilated" not in str(ours.jaxpr)
    assert_close(*(traced.lower().compile()(*inputs) for traced in (ours, theirs)))


@pytest.mark.parametrize("seed", range(6))
def test_depthwise(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    window, strides, dilation = rng.integers(1, 4, (3, rank)).tolist()
    padding = "SAME" if seed == 4 else rng.integers(-1, 5, (rank, 2)).tolist()
    size = rng.integers(9, (70, 20, 12)[rank - 1], rank)
    functions = both(rank, strides, padding, rhs_dilation=dilation, feature_group_count=3)
    assert_same(with_gradients, functions, normal(rng, 2, *size, 3), normal(rng, *window, 1, 3 * (1 + seed % 2)))


@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
def test_pointwise(rng, strides):
    assert_same(with_gradients, both(2, strides, "VALID"), normal(rng, 2, 5, 7, 3), normal(rng, 1, 1, 3, 4))


@pytest.mark.parametrize(("size", "strides"), [((2, 1), (1, 1)), ((4, 5), (2, 3))])
def test_an_image_smaller_than_the_window(rng, size, strides):
    functions = both(2, strides, [(1, 1), (3, 2)], rhs_dilation=(1, 2))
    assert_same(with_gradients, functions, normal(rng, 2, *size, 5), normal(rng, 3, 3, 5, 4))


def second_derivatives(function, x, kernel):
    return jax.hessian(lambda x, kernel: jnp.sin(function(x, kernel)).sum(), (0, 1))(x, kernel)


def for_each_example(function, x, kernel):
    return jax.vmap(lambda example: with_gradients(function, example[None], kernel))(x)


def on_two_devices(function, x, kernel):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(function, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    return with_gradients(sharded, x, kernel)


def forward_mode(function, x, kernel):
    return jax.jvp(function, (x, kernel), (x[::-1], kernel[::-1]))


@pytest.mark.parametrize("transform", [forward_mode, second_derivatives, for_each_example, on_two_devices])
def test_depthwise_under_transforms(rng, transform):
    assert_same(transform, both(1, (2,), "SAME", feature_group_count=3), normal(rng, 2, 5, 3), normal(rng, 2, 1, 3))


@pytest.mark.parametrize(
    "transform", [with_gradients, forward_mode, second_derivatives, for_each_example, on_two_devices]
)
def test_dense(rng, monkeypatch, transform):
    monkeypatch.setattr(convolution, "LARGE_IMAGE", 0)
    x, kernel = normal(rng, 2, 4, 6, 5) / 2, normal(rng, 2, 3, 5, 7) / 4
    assert_same(transform, both(2, (1, 1), [(1, 0), (3, 2)]), x, kernel, is_dense=True)


def test_half_precision_sums_in_single(rng):
    ours, theirs = both(1, (1,), "SAME", feature_group_count=3)
    x, kernel = (rng.integers(-99, 99, shape).astype(np.float32) for shape in ((2, 30, 3), (9, 1, 3)))
    actual = ours(x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16))
    np.testing.assert_array_equal(actual, theirs(x, kernel).astype(jnp.bfloat16), strict=True)


@pytest.mark.parametrize("transform", [with_gradients, forward_mode, for_each_example])
def test_the_transposed_layer_agrees_with_flax(rng, transform):
    options = {"strides": 2, "padding": [(2, 1), (0, 3)], "kernel_dilation": (1, 2), "transpose_kernel": True}

    def apply(cls, x, kernel):
        layer = cls(5, 4, (3, 2), **options, bias_init=lambda *_: jnp.arange(4.0), rngs=nnx.Rngs(0))
        layer.kernel.set_value(kernel)
        return layer(x)

    x, kernel = normal(rng, 2, 6, 7, 5), normal(rng, 3, 2, 4, 5)
    run = jax.jit(lambda cls, *arrays: transform(functools.partial(apply, cls), *arrays), static_argnums=0)
    assert_close(run(ConvTranspose, x, kernel), run(nnx.ConvTranspose, x, kernel))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 2, 3)])
def test_an_empty_result(rng, shape):
    x, kernel = normal(rng, *shape), normal(rng, 3, 1, 3)
    assert_close(*(with_gradients(f, x, kernel) for f in both(1, (1,), "VALID", feature_group_count=3)))
