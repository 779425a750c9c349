"""The native kernels under JAX's transformations, and what happens where they cannot run.

`test_back_ends.py` checks each kernel's numbers. Here one network chains them, and "reference" gives what is expected.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from parity import assert_close, normal

import fusedops
from fusedops.kernels import cells, native
from fusedops.kernels.attention import attention
from fusedops.kernels.backends import preferring
from fusedops.kernels.convolution import convolve
from fusedops.kernels.linear import project
from fusedops.kernels.native import library
from fusedops.kernels.normalization import layer_norm, static_batch_norm
from fusedops.kernels.pooling import max_pool
from fusedops.kernels.scan import Weights, scan
from fusedops.kernels.scores import Masks, Scoring
from fusedops.kernels.windows import Geometry

pytestmark = pytest.mark.skipif(not library.instruction_sets(), reason="the native kernels were not built")
EITHER = pytest.mark.parametrize("implementation", [None, "native"])


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def draw():
    rng = np.random.default_rng(0)
    shapes = (3, 3, 17), (17,), (17, 10), (10, 24), (8, 24)
    return [normal(rng, *shape) / 2 for shape in shapes], normal(rng, 4, 10, 3)


def network(weights, x, implementation):
    conv, norm, dense, kernel_ih, kernel_hh = weights
    with preferring(implementation):
        x = max_pool(convolve(x, conv, (1,), "SAME"), Geometry((2,), (2,), ((0, 0),), (1,)))
        x = layer_norm(static_batch_norm(x, norm, norm, norm, norm**2, 0.5, 2), norm, norm, 0.1)
        heads = project(x, dense, None).reshape(*x.shape[:2], 2, 5)
        x = attention(heads, heads, heads, Masks(), Scoring(last_offset=0))[0].reshape(*x.shape[:2], 10).swapaxes(0, 1)
        x, _ = scan(cells.GRUCell(), Weights(kernel_ih, kernel_hh, None, None), x, (jnp.zeros((1, 8)),))
    return jnp.sin(x).sum()


def step(implementation):
    return jax.value_and_grad(functools.partial(network, implementation=implementation), (0, 1))


@functools.cache
def expected():
    return jax.jit(step("reference"))(*draw())


def test_they_are_the_automatic_choice():
    lowered = jax.jit(step(None)).lower(*draw())
    for kernel in ("convolution", "batch_norm", "layer_norm", "linear", "attention", "recurrence"):
        assert f"@fusedops_{kernel}_gradient" in lowered.as_text()
    assert_close(lowered.compile()(*draw()), expected())


@EITHER
def test_vmap(implementation):
    weights, x = draw()
    losses, (d_weights, d_x) = jax.jit(jax.vmap(step(implementation), (None, 0)))(weights, x.reshape(2, 2, 10, 3))
    assert_close((losses.sum(), [d.sum(0) for d in d_weights], d_x.reshape(x.shape)), expected())


def test_a_pullback_can_leave_a_vmap():
    def gradients(weights, x):
        _, pull_backs = jax.vmap(lambda x: jax.vjp(lambda x: network(weights, x, None), x))(x.reshape(2, 2, 10, 3))
        return jax.lax.map(lambda pull_back: pull_back(1.0)[0], pull_backs).reshape(x.shape)

    assert_close(jax.jit(gradients)(*draw()), expected()[1][1])


def test_vmap_does_not_also_run_the_native_kernels():
    weights, x = draw()
    compiled = jax.jit(jax.vmap(step(None), (None, 0))).lower(weights, x[None]).compile()
    assert 'custom_call_target="fusedops_' not in compiled.as_text()


def test_linear_transpose(rng):
    x, kernel, cotangent = normal(rng, 9, 10), normal(rng, 10, 11), normal(rng, 9, 11)
    assert_close(jax.linear_transpose(lambda x: project(x, kernel, None), x)(cotangent), cotangent @ kernel.T)


def test_recurrent_inference_keeps_the_gates_of_only_a_few_steps(rng):
    x, lengths = normal(rng, 37, 300, 3), rng.integers(0, 301, 37)
    forward = jax.jit(lambda layer, x: layer(x, lengths=lengths))
    ours, reference = (
        fusedops.LSTM(3, 19, bidirectional=True, implementation=name, rngs=nnx.Rngs(0)) for name in (None, "reference")
    )
    compiled = forward.lower(ours, x).compile()
    assert_close(compiled(ours, x), forward(reference, x))
    gates_of_one_direction = 37 * 300 * 4 * 19 * x.itemsize
    assert compiled.memory_analysis().temp_size_in_bytes < gates_of_one_direction


def test_options_may_be_arrays(rng):
    x = normal(rng, 2, 9, 2, 8)
    attend = jax.jit(lambda scale: attention(x, x, x, Masks(), scale=scale)[0])
    assert_close(attend(0.3), jax.nn.dot_product_attention(x, x, x, scale=0.3))
    assert_close(layer_norm(x, None, None, np.array(0.1)), jax.nn.standardize(x, epsilon=0.1))


def test_attention_computes_only_the_needed_queries(rng):
    heads, needed = list(normal(rng, 3, 2, 130, 3, 8)), rng.random((2, 130)) < 0.5
    options = {"modifiers": jax.tree.structure((Masks(), None)), "scale": 0.3, "scoring": Scoring(), "precision": None}
    kernel = native.Attention(is_required=True, in_xla=None, has_needed=True, **options)
    ours, pull_back = jax.vjp(lambda *heads: native.run(kernel, *heads, needed)[0], *heads)
    exact, pull_back_exactly = jax.vjp(
        lambda *heads: jax.nn.dot_product_attention(*heads, scale=0.3) * needed[..., None, None], *heads
    )
    assert_close((ours[needed], pull_back(heads[0])), (exact[needed], pull_back_exactly(heads[0])))
    assert (ours[~needed] == ours[needed][:1]).all()


def test_attention_has_a_second_derivative_where_its_gradient_is_zero(rng):
    x = normal(rng, 2, 9, 2, 8)

    def slope(implementation):
        _, pull_back = jax.vjp(lambda x: attention(x, x, x, Masks(), implementation=implementation)[0], x)
        return jax.jvp(pull_back, (np.zeros_like(x),), (x,))[1]

    assert_close(slope("native"), slope("reference"))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_widened(rng, dtype):
    def layers(x):
        pooled = max_pool(x, Geometry((2, 1), (2, 1), ((0, 0),) * 2, (1, 1)))
        y = convolve(pooled, x[:, :3, :8] / 8, (1, 1), [(1, 1), (1, 1)], (2, 1))
        y = convolve(y, x[:, :2, :8] / 8, (1, 1), "SAME")
        return attention(y, y, y, Masks())[0]

    def run(x):
        y, pull_back = jax.vjp(layers, x)
        return y, pull_back(y)

    x = (normal(rng, 2, 15, 9, 8) / 2).astype(dtype)
    lowered = jax.jit(run).lower(x)
    for kernel in ("max_pool", "transposed_convolution", "convolution_gradients", "attention_gradients"):
        assert f"@fusedops_{kernel}" in lowered.as_text()
    results = lowered.compile()(x)
    assert {result.dtype for result in jax.tree.leaves(results)} == {x.dtype}
    assert_close(results, jax.jit(run)(x.astype(np.float32)), 2e-2)


def test_checkpoint():
    recomputed = jax.checkpoint(functools.partial(network, implementation="native"))
    assert_close(jax.jit(jax.value_and_grad(recomputed, (0, 1)))(*draw()), expected())


def test_forward_mode():
    (weights, x), (_, (_, d_x)) = draw(), expected()
    _, slope = jax.jit(lambda x: jax.jvp(lambda x: network(weights, x, "native"), (x,), (x,)))(x)
    assert_close(slope, (d_x * x).sum(), 1e-4)


@pytest.mark.parametrize("outer", ["forward", "reverse"])
def test_second_derivatives(outer):
    def curvature(implementation, weights, x):
        gradient = jax.grad(lambda x: network(weights, x, implementation))
        return jax.jvp(gradient, (x,), (x,))[1] if outer == "forward" else jax.vjp(gradient, x)[1](x)[0]

    jitted = jax.jit(curvature, static_argnums=0)
    assert_close(jitted(None, *draw()), jitted("reference", *draw()), 1e-4)


@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
def test_named_kernels_on_several_devices(style):
    weights, x = draw()
    run = step("native")
    if style == "shard_map":
        total = jax.shard_map(
            lambda weights, x: jax.lax.psum(network(weights, x, "native"), "data"),
            in_specs=(jax.P(), jax.P("data")),
            out_specs=jax.P(),
        )
        run = jax.value_and_grad(total, (0, 1))
    axis_type = AxisType.Auto if style == "auto" else AxisType.Explicit
    results = expected()
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])):
        operands = jax.device_put(weights, jax.P()), jax.device_put(x, jax.P("data"))
        lowered = jax.jit(run).lower(*operands)
        assert_close(lowered.compile()(*operands), results)
    assert "@fusedops_recurrence" in lowered.as_text()


@pytest.mark.parametrize("batch", ["4", "batch"])
def test_an_exported_step_needs_no_native_code(batch):
    weights, x = draw()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 10, 3"), x.dtype)
    exported = jax.export.export(jax.jit(step(None)))(weights, shape)
    assert "@fusedops_" not in exported.mlir_module()
    assert_close(jax.export.deserialize(exported.serialize()).call(weights, x), expected())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_an_accelerator(platform):
    assert "custom_call" not in jax.jit(step(None)).trace(*draw()).lower(lowering_platforms=(platform,)).as_text()
    with pytest.raises(NotImplementedError, match="runs only on a CPU"):
        jax.jit(step("native")).trace(*draw()).lower(lowering_platforms=(platform,))


def test_named_kernels_refuse_other_dtypes():
    layer = fusedops.LSTM(3, 4, dtype=jnp.bfloat16, implementation="native", rngs=nnx.Rngs(0))
    with pytest.raises(NotImplementedError, match="float32, not bfloat16"):
        layer(draw()[1])


def test_without_a_library_xla_runs(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: ())
    lowered = jax.jit(step(None)).lower(*draw())
    assert "custom_call" not in lowered.as_text()
    assert_close(lowered.compile()(*draw()), expected())
    with pytest.raises(NotImplementedError, match=r"C\+\+ compiler"):
        jax.jit(step("native")).lower(*draw())


def test_lengths_out_of_range_are_clamped(rng):
    """Under `jit` nothing can check them. The sanitizers would see a read outside a buffer."""
    x, layer = normal(rng, 4, 5, 3), fusedops.LSTM(3, 6, rngs=nnx.Rngs(0), implementation="native")
    forward = jax.jit(lambda lengths: layer(x, lengths=lengths))
    assert_close(forward(np.array([-1, 6, 2**31 - 1, -(2**31)], np.int32)), forward(np.array([0, 5, 5, 0], np.int32)))


def test_the_ends_of_groups_are_clamped(rng):
    x, weights = normal(rng, 5, 3), normal(rng, 4, 2, 3)
    product = native.GroupedProduct(is_required=True, in_xla=None)
    (y,) = native.run(product, x, weights, np.array([-1, 2, 1, 2**31 - 1], np.int32))
    assert_close(y, np.concatenate([x[:2] @ weights[1].T, x[2:] @ weights[3].T]))


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        (functools.partial(native.Linear, precision=None), [(2, 5, 3), (4, 2), (2, 5)]),
        (native.GroupedProduct, [(5, 3), (4, 2, 3), (3,)]),
        (functools.partial(native.LayerNorm, epsilon=0.1), [(2, 5), (4,), (5,)]),
        (
            functools.partial(native.Recurrence, cell=2, reverse=False, precision=None),
            [(2, 5, 3), (4, 12), (3, 16), (2,), (16,), (16,), (2, 2, 4)],
        ),
    ],
)
def test_the_kernels_check_shapes_themselves(kernel, shapes):
    with pytest.raises(Exception, match="A native kernel of fusedops failed"):
        jax.block_until_ready(native.run(kernel(is_required=True, in_xla=None), *map(jnp.ones, shapes)))
