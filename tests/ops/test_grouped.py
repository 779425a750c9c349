"""The grouped product of a mixture of experts, for any split of the rows, and the work that it does."""

import math

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from parity import assert_close, normal, to_numpy

from converters.ops.grouped import grouped_mm
from fusedops.kernels import experts as kernels
from fusedops.kernels.backends import preferring


@jax.jit
def product_and_gradients(x, matrices, ends, cotangent):
    y, backward = jax.vjp(lambda x, matrices: grouped_mm(x, matrices, ends), x, matrices)
    return y, backward(cotangent)


@pytest.mark.parametrize(("rows", "experts"), [(2, 7), (53, 4)])
def test_any_split_of_the_rows(torch, rng, rows, experts):
    x, matrices, cotangent = normal(rng, rows, 5), normal(rng, experts, 5, 3), normal(rng, rows, 3)
    for _ in range(30):
        # Some experts get no row, and the rows of the last group belong to no expert.
        counts = rng.multinomial(rows, rng.dirichlet(np.full(experts + 1, 0.3)))
        tensors = [torch.tensor(array, requires_grad=True) for array in (x, matrices)]
        *groups, rest = tensors[0].split(counts.tolist())
        y = torch.cat([*map(torch.matmul, groups, tensors[1]), torch.zeros(len(rest), 3)])
        expected = [y, *torch.autograd.grad(y, tensors, torch.tensor(cotangent))]
        assert_close(product_and_gradients(x, matrices, counts[:-1].cumsum(), cotangent), list(map(to_numpy, expected)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_accelerators_use_ragged_dot(platform, dtype):
    x, matrices, cotangent = (jax.numpy.ones(shape, dtype) for shape in [(9, 5), (4, 5, 3), (9, 3)])
    traced = product_and_gradients.trace(x, matrices, np.arange(4), cotangent)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("ragged_dot") >= 3
    assert "stablehlo.while" not in text


def test_ragged_dot_agrees_with_the_tiles_and_allows_vmap(rng, monkeypatch):
    monkeypatch.setattr(kernels._RaggedDot, "platforms", ("cpu", "cuda", "other"))
    x, matrices, cotangent = normal(rng, 2, 9, 5), normal(rng, 4, 5, 3), normal(rng, 9, 3)
    x[:, 7:], ends = np.nan, jax.numpy.array([2, 2, 6, 7])

    def results(multiply, x):
        y, pull_back = jax.vjp(lambda x, matrices: multiply(x, matrices, ends), x, matrices)
        return y, pull_back(cotangent)

    def alone_and_mapped(multiply):
        return jax.jit(lambda: (results(multiply, x[0]), jax.vmap(lambda x: results(multiply, x))(x)))()

    assert_close(alone_and_mapped(kernels._in_xla), alone_and_mapped(kernels._in_tiles))


def test_bfloat16_agrees_with_float32(rng):
    x, matrices, cotangent = (normal(rng, *shape).astype("bfloat16") for shape in [(53, 21), (4, 21, 70), (53, 70)])
    ends = np.array([9, 9, 40, 51])
    narrow = product_and_gradients(x, matrices, ends, cotangent)
    wide = product_and_gradients(x.astype("float32"), matrices.astype("float32"), ends, cotangent.astype("float32"))
    assert {array.dtype for array in jax.tree.leaves(narrow)} == {x.dtype}
    assert_close(narrow, wide, 1e-2)


def multiplications(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += depth * equation.outvars[0].aval.size
        total += equation.params.get("length", 1) * sum(map(multiplications, jaxprs_in_params(equation.params)))
    return total


@pytest.mark.parametrize("experts", [2, 16, 128])
def test_an_expert_computes_only_its_own_rows(experts):
    rows, inputs, outputs = 512, 5, 3
    arrays = [np.ones(shape, np.float32) for shape in [(rows, inputs), (experts, inputs, outputs), (rows, outputs)]]
    with preferring("xla"):
        traced = jax.make_jaxpr(product_and_gradients)(*arrays[:2], np.zeros(experts, np.int32), arrays[2])
    needed = 3 * rows * inputs * outputs  # the product, and its two gradients
    assert needed <= multiplications(traced.jaxpr) <= 1.5 * needed
