"""Compares a Flax module with a live PyTorch or Paddle one: outputs, gradients, and weights after SGD steps."""

import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
from flax import nnx

from converters import load_weights
from converters.common.frameworks import framework_of

DATA = Path(__file__).parent / "data"
RATE = 0.05


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """The leaves are compared in order, so the two may be nested differently."""
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(actual)}
    assert leaves
    trees = leaves, dict(zip(leaves, jax.tree.leaves(expected), strict=True))
    actual, expected = ({path: np.asarray(leaf, np.float64) for path, leaf in tree.items()} for tree in trees)
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert not any(np.isnan(leaf).any() for leaf in actual.values())  # chex takes two NaNs for equal


def is_torch(source):
    return framework_of(source) == "torch"


def to_numpy(tensor):
    return tensor.detach().numpy().copy()


def randomize(source, rng):
    """Fresh biases and statistics are zeros and ones, which would hide mistakes."""
    for name, tensor in source.state_dict().items():
        if "float" in str(tensor.dtype):
            shape = tuple(tensor.shape)
            value = rng.uniform(0.5, 1.5, shape) if "var" in name else rng.uniform(-0.5, 0.5, shape)
            if is_torch(source):
                tensor.copy_(sys.modules["torch"].from_numpy(value))
            else:
                tensor.set_value(value.astype(np.float32))
    return source


def randomize_flax(module, rng):
    params = nnx.state(module, nnx.Param)
    nnx.update(module, jax.tree.map(lambda p: jax.numpy.asarray(rng.uniform(-0.5, 0.5, p.shape), p.dtype), params))
    return module


def build(make, source, **options):
    """The module that `make(rngs)` returns, built without allocating and filled from `source`."""
    module = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    load_weights(module, source.state_dict() if hasattr(source, "state_dict") else source, **options)
    return module


def outputs_and_gradients(module, call, inputs, seed=0):
    """The outputs, and the gradients for the weights and the inputs under a seeded random cotangent."""

    def loss(module, inputs):
        outputs = call(module, *inputs)
        rng = np.random.default_rng(seed)
        return sum((y * normal(rng, *y.shape)).sum() for y in jax.tree.leaves(outputs)), outputs

    gradients, outputs = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(module, tuple(inputs))
    return outputs, gradients


def assert_trains_alike(source, module, run_source, run_module, inputs, steps=2):
    """`run_*` take the model and then `inputs`, and return arrays in the same order."""
    framework = framework_of(source)
    library = sys.modules[framework]
    if is_torch(source):
        optimizer, to_tensor = library.optim.SGD(source.parameters(), lr=RATE), library.tensor
        differentiable = {"requires_grad": True}
    else:
        optimizer, to_tensor = library.optimizer.SGD(RATE, parameters=source.parameters()), library.to_tensor
        differentiable = {"stop_gradient": False}

    def in_flax_layout(tensors, kinds):
        twin = nnx.clone(module)
        load_weights(twin, tensors, framework=framework)
        return nnx.state(twin, kinds)

    @nnx.jit
    def step(module, inputs, cotangents):
        def loss(module, inputs):
            outputs = jax.tree.leaves(run_module(module, *inputs))
            return sum((y * c).sum() for y, c in zip(outputs, cotangents, strict=True)), outputs

        (gradients, by_input), outputs = nnx.grad(loss, argnums=(0, 1), has_aux=True)(module, inputs)
        params = nnx.state(module, nnx.Param)
        nnx.update(module, optax.apply_updates(params, jax.tree.map(lambda g: -RATE * g, gradients)))
        return outputs, gradients, by_input

    rng = np.random.default_rng(1)
    for _ in range(steps):
        tensors = [to_tensor(x, **differentiable) for x in inputs]
        expected = jax.tree.leaves(run_source(source, *tensors))
        cotangents = [normal(rng, *y.shape) / 4 for y in expected]
        sum((y * to_tensor(c)).sum() for y, c in zip(expected, cotangents, strict=True)).backward()
        named = source.state_dict(keep_vars=True) if is_torch(source) else source.state_dict()
        expected_gradients = {name: to_numpy(t if t.grad is None else t.grad) for name, t in named.items()}

        outputs, gradients, by_input = step(module, tuple(inputs), cotangents)
        assert_close(outputs, [to_numpy(y) for y in expected])
        assert_close(by_input, [to_numpy(x.grad) for x in tensors])
        assert_close(gradients, in_flax_layout(expected_gradients, nnx.Param))
        optimizer.step()
        optimizer.zero_grad() if is_torch(source) else optimizer.clear_grad()
    kinds = (nnx.Param, nnx.BatchStat)
    assert_close(nnx.state(module, kinds), in_flax_layout(source.state_dict(), kinds))
