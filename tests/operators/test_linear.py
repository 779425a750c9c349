"""The product that leaves out rows, and the output layer that is joined to its loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parity import assert_close, normal, to_numpy

from fusedops import linear_cross_entropy
from fusedops.kernels.backends import preferring
from fusedops.kernels.linear import project
from fusedops.kernels.native import library

natively = pytest.mark.skipif(not library.instruction_sets(), reason="the native kernels are not built")


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
def test_rows_without_a_gradient(back_end, rng, is_transposed, share):
    x, kernel, onto, d_y = (normal(rng, *shape) for shape in ((3, 7, 19), (19, 35), (3, 7, 35), (3, 7, 35)))
    needed = rng.random((3, 7)) < 0.7
    d_y *= rng.random((3, 7, 1)) < share
    d_y[2, 3, :-1] = 0  # the last element alone must count

    def product(x, kernel, onto):
        stored = kernel.T if is_transposed else kernel
        return project(x, stored, None, is_transposed=is_transposed, needed=needed, onto=onto)

    with preferring(back_end):
        y, pull_back = jax.vjp(product, np.where(needed[..., None], x, np.float32("nan")), kernel, onto)
    real, d_real = x * needed[..., None], d_y * needed[..., None]
    assert_close(y, onto + real @ kernel)
    assert_close(pull_back(d_y), (d_real @ kernel.T, np.einsum("bti,bto->io", real, d_real), d_y))


@natively
def test_a_row_without_a_gradient_is_not_read(rng):
    x, kernel, d_y = normal(rng, 12, 9), normal(rng, 9, 10), normal(rng, 12, 10)
    expected = x[1:].T @ d_y[1:]
    x[0], d_y[0] = np.nan, 0
    assert_close(jax.vjp(lambda kernel: project(x, kernel, None), kernel)[1](d_y), expected)


def test_second_derivatives_where_the_gradient_is_zero(rng):
    x, kernel, direction = normal(rng, 9, 10), normal(rng, 10, 11), normal(rng, 10, 11)
    x[4] = np.eye(10)[0]  # so that its result is exactly the target
    target = np.where(np.arange(9)[:, None] == 4, kernel[0], 0)
    gradient = jax.grad(lambda kernel: ((project(x, kernel, None) - target) ** 2).sum() / 2)
    expected = x.T @ x @ direction
    assert_close(jax.jit(lambda: jax.jvp(gradient, [kernel], [direction])[1])(), expected)
    assert_close(jax.jit(jax.grad(lambda kernel: (gradient(kernel) * direction).sum()))(kernel), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1, 37, 21), (19, 9, 70), (300, 41, 275)], ids=str)
def test_bfloat16(back_end, rng, sizes, is_transposed):
    rows, inputs, outputs = sizes
    shapes = (rows, inputs), (inputs, outputs), (rows, outputs)
    x, kernel, d_y = (rng.integers(-1, 2, shape).astype(jnp.bfloat16) for shape in shapes)  # so nothing is rounded

    def step(x, kernel):
        y, pull_back = jax.vjp(lambda x, kernel: project(x, kernel, None, is_transposed=is_transposed), x, kernel)
        return y, *pull_back(jnp.asarray(d_y))

    with preferring(back_end):
        y, d_x, d_kernel = jax.jit(step)(x, kernel.T if is_transposed else kernel)
    assert y.dtype == d_x.dtype == d_kernel.dtype == jnp.bfloat16
    x, kernel, d_y = (array.astype(np.float32) for array in (x, kernel, d_y))
    assert_close((y, d_x, d_kernel.T if is_transposed else d_kernel), (x @ kernel, d_y @ kernel.T, x.T @ d_y), 0)


def draw(rng, shape=(5, 31), features=12, classes=43, share=0.6):
    labels = np.where(rng.random(shape) < share, rng.integers(classes, size=shape), -100)
    return [normal(rng, *shape, features), normal(rng, features, classes) / 2, normal(rng, classes)], labels


def in_torch(torch, x, kernel, bias, labels, soft_cap=None, **options):
    logits = x @ kernel + bias
    logits = soft_cap * torch.tanh(logits / soft_cap) if soft_cap else logits
    return torch.nn.functional.cross_entropy(logits.movedim(-1, 1), torch.tensor(labels), **options)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.6),
        ({}, 1.0),
        ({"reduction": "sum", "soft_cap": 2.0, "transposed": True}, 0.1),
        ({"reduction": "sum"}, 0.0),
        ({"reduction": "none", "label_smoothing": 0.2}, 0.6),
        ({"label_smoothing": 0.1, "ignore_index": 3}, 1.0),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(5, 31), (3, 7)], ids=["chunks", "few rows"])
def test_linear_cross_entropy(torch, rng, options, share, shape):
    floats, labels = draw(rng, shape, share=share)
    options = dict(options)
    transposed = options.pop("transposed", False)
    tensors = [torch.tensor(x, requires_grad=True) for x in floats]
    expected = in_torch(torch, *tensors, labels, **options)
    cotangent = np.asarray(normal(rng, *expected.shape))
    expected.backward(torch.tensor(cotangent))

    def loss(x, kernel, bias):
        stored = kernel.T if transposed else kernel
        return linear_cross_entropy(x, stored, labels, bias, transposed=transposed, **options)

    def step(*floats):
        result, pull_back = jax.vjp(loss, *floats)
        return result, loss(*floats), pull_back(cotangent)

    floats[0][labels == -100] = np.nan if share else 0  # such rows are never read
    assert_close(jax.jit(step)(*floats), [to_numpy(x) for x in (expected, expected, *(x.grad for x in tensors))])


def test_linear_cross_entropy_under_transformations(torch, rng):
    (x, kernel, bias), labels = draw(rng, (2, 70))
    direction = normal(rng, *kernel.shape)
    tensor = torch.tensor(kernel, requires_grad=True)
    each = [in_torch(torch, torch.tensor(x[[i]]), tensor, torch.tensor(bias), labels[[i]]) for i in range(2)]
    gradients = [torch.autograd.grad(loss, tensor, create_graph=True)[0] for loss in each]
    slope = (gradients[0] * torch.tensor(direction)).sum()
    curvature = to_numpy(torch.autograd.grad(slope, tensor)[0])

    def loss(kernel, x=x[0], labels=labels[0]):
        return linear_cross_entropy(x, kernel, labels, bias)

    @jax.jit
    def derivatives(kernel):
        return (
            jax.vmap(jax.grad(loss), (None, 0, 0))(kernel, x, labels),
            jax.jvp(loss, [kernel], [direction])[1],
            jax.jvp(jax.grad(loss), [kernel], [direction])[1],
            jax.grad(lambda kernel: (jax.grad(loss)(kernel) * direction).sum())(kernel),
        )

    assert_close(derivatives(kernel), (to_numpy(torch.stack(gradients)), to_numpy(slope), curvature, curvature))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_are_never_held(rng, reduction):
    (x, kernel, _), labels = draw(rng, (8, 2048), 8, 1000)
    step = jax.grad(lambda x, kernel: linear_cross_entropy(x, kernel, labels, reduction=reduction).sum(), (0, 1))
    logits_bytes = labels.size * 1000 * 4
    assert jax.jit(step).lower(x, kernel).compile().memory_analysis().temp_size_in_bytes < logits_bytes / 3


def test_a_sharded_batch(rng):
    (x, kernel, bias), labels = draw(rng, (4, 31))
    step = jax.jit(jax.value_and_grad(lambda kernel, x, labels: linear_cross_entropy(x, kernel, labels, bias)))
    expected = step(kernel, x, labels)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
            assert_close(step(kernel, *jax.device_put((x, labels), jax.P("data"))), expected)
    by_device = jax.shard_map(
        lambda kernel, x, labels: linear_cross_entropy(x, kernel, labels, bias, reduction="sum")[None],
        mesh=jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)),
        in_specs=(jax.P(), jax.P("data"), jax.P("data")),
        out_specs=jax.P("data"),
    )
    mean = jax.value_and_grad(lambda kernel: by_device(kernel, x, labels).sum() / (labels != -100).sum())
    assert_close(jax.jit(mean)(kernel), expected)


@pytest.mark.parametrize("label", [43, -1])
def test_a_label_that_is_no_class_gives_nan(rng, label):
    (x, kernel, _), labels = draw(rng)
    labels[1, 2] = label
    assert np.isnan(linear_cross_entropy(x, kernel, labels))


def test_linear_cross_entropy_names_bad_input(rng):
    (x, kernel, bias), labels = draw(rng)
    for arguments, options, message in [
        ((x, kernel.T, labels), {}, "`kernel` must have"),
        ((x, kernel, labels[:, 1:]), {}, "one class for each row"),
        ((x, kernel, labels * 1.0), {}, "must be integers"),
        ((x, kernel, labels, bias[1:]), {}, "`bias` must have"),
        ((x, kernel, labels), {"reduction": "max"}, "reduction"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_cross_entropy(*arguments, **options)
