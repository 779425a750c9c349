"""An ONNX file is right or raises an error at every size, and is right at extreme values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import convert, expected
from flax import nnx
from jax import lax
from parity import assert_close, normal

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")

from onnx_files import Exported, Function  # noqa: E402

slow = pytest.mark.slow

BRANCHES = {
    "larger": lambda x: x * 2 if x.shape[1] > 8 else x + 1,
    "one": lambda x: x if x.shape[0] == 1 else x - x.mean(),
    "equal to the example": lambda x: x if x.shape[0] == 2 else -x,
    "among": lambda x: x if x.shape[1] in (3, 9) else -x,
    "whole shape": lambda x: x if x.shape == (3, 9) else -x,
    "square": lambda x: x if x.shape[0] != x.shape[1] else -x,
    "even": lambda x: x if x.shape[1] % 2 else -x,
    "odd": lambda x: x if (x.shape[1] + 1) % 2 else -x,
    "empty": lambda x: x.sum() if x.shape[0] > 0 else x.sum() - 1,
}


def sizes_that_run(file, function, rng):
    """Checks the file at each of them."""
    accepted, refusals = [], []
    for shape in itertools.product(range(4), (1, 2, 3, 4, 6, 8, 9, 12)):
        x = normal(rng, *shape)
        try:
            results = file(x)
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
            refusals.append(str(error))
            continue
        assert_close(results, function(x), 1e-5)
        accepted.append(shape)
    assert all("This file needs sizes with" in text or "invalid dimensions" in text for text in refusals)
    return accepted


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_of_a_flax_module(rng, name):
    file = Exported(Function(BRANCHES[name]), normal(rng, 2, 4), strict=False)
    accepted = sizes_that_run(file, lambda x: [BRANCHES[name](x)], rng)
    assert {(2, 4), (2, 8)} <= set(accepted)


@pytest.mark.parametrize("form", ["scripted", pytest.param("live", marks=slow)])
def test_the_branches_of_a_converted_model(torch, rng, form):
    class Branches(torch.nn.Module):
        def forward(self, x):
            if x.size(1) > 8:
                x = x * 2
            if x.size(1) % 2:
                x = x + 1
            if x.size(0) in [3, 5]:
                x = -x
            return x.tanh()

    x = normal(rng, 2, 4)
    file = Exported(convert(Branches(), [x], form), x, strict=False)
    assert {(1, 4), (2, 4)} <= set(sizes_that_run(file, lambda x: expected(Branches(), x), rng))


def test_sizes_that_must_be_equal_are_checked(rng):
    file = Exported(Function(lambda x, y: (jnp.stack([x, y]), x)[1]), normal(rng, 2, 4), normal(rng, 2, 4))
    with pytest.raises(Exception, match=r"needs sizes with input_1.shape\[0\] == x_dim0"):
        file(normal(rng, 3, 4), normal(rng, 2, 4))


def assert_same_digits(ours, theirs, name):
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-36, err_msg=name)
    is_zero = (theirs == 0) & (ours == 0)
    np.testing.assert_array_equal(np.signbit(ours[is_zero]), np.signbit(theirs[is_zero]), name)


def test_functions_in_their_tails_and_at_special_values():
    names = "exp exp2 expm1 log log1p logistic erf erfc tanh sinh cosh asinh acosh atanh cbrt rsqrt round"
    functions = {name: getattr(lax, name) for name in names.split()}
    functions |= {name: getattr(jax.nn, name) for name in ("silu", "softplus", "mish", "elu")}
    functions["max"] = lambda x: jnp.stack([jnp.ones_like(x), x], 1).max(1)
    functions["argmin"] = lambda x: jnp.stack([jnp.ones_like(x), x], 1).argmin(1)
    special = [0, 0.49999997, 0.5, 1, 8388609, np.inf, np.nan]
    magnitudes = np.concatenate([10.0 ** np.arange(-30, 30), np.linspace(0.01, 80, 500), special])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)

    def apply_all(x):
        return [function(x) for function in functions.values()]

    results = Exported(Function(apply_all), x, dynamic=False)(x), jax.device_get(jax.jit(apply_all)(x))
    for name, ours, theirs in zip(functions, *results, strict=True):
        assert_same_digits(ours, theirs, name)


def test_atan2_in_every_quadrant():
    magnitudes = np.float32([0, 1e-15, 0.3, 1, 1e15, np.inf, np.nan])
    y, x = np.meshgrid(*[np.concatenate([magnitudes, -magnitudes])] * 2)
    assert_same_digits(Exported(Function(jnp.arctan2), y, x, dynamic=False)(y, x)[0], np.arctan2(y, x), "atan2")


def test_bfloat16_goes_in_and_out_as_float32(rng):
    layer = nnx.Linear(3, 5, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(layer, lax.erfc), jnp.asarray(normal(rng, 2, 3), jnp.bfloat16)
    file = Exported(model, x, check=True)
    assert {port.type for port in (*file.inputs.values(), *file.outputs.values())} == {"tensor(float)"}
    assert_close(file(x), [model(x).astype(np.float32)], 2e-2)
