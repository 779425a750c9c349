"""Turns a live PyTorch module into each kind of source that `load_model` takes, and compares the result with it."""

import collections
import copy
import io
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, to_numpy

from converters import ConversionWarning, load_model

FORMS = ["traced", "frozen", "scripted", "exported", "live"]
RATE = 0.05
FROM_THE_DEVICE = (jax.errors.JaxRuntimeError, ValueError)
"""What a failed check in a compiled program raises: in its first run, and in later ones."""


def skip_with_an_old_exporter():
    """That of torch 2.8 follows few sizes that depend on values."""
    if pytest.importorskip("torch").__version__ < "2.9":
        pytest.skip("this torch cannot export it")


def strictly():
    return warnings.catch_warnings(action="error", category=ConversionWarning)


def tensors(inputs):
    import torch

    return jax.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tuple(inputs))


def write(source, inputs, form):
    """The bytes of a file. `fast` is a trace without gradients, in which PyTorch takes its fused paths."""
    import torch

    file, inputs = io.BytesIO(), tensors(inputs)
    with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(form != "fast"):
        if form in ("exported", "fixed", "decomposed"):
            free = torch.export.ShapesCollection()
            for x in inputs:
                free[x] = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
            program = torch.export.export(source, inputs, dynamic_shapes=None if form == "fixed" else free)
            torch.export.save(program.run_decompositions() if form == "decomposed" else program, file)
        elif form == "scripted":
            torch.jit.save(torch.jit.script(source), file)
        else:
            traced = torch.jit.trace(copy.deepcopy(source), inputs, check_trace=False, strict=False)
            torch.jit.save(torch.jit.freeze(traced, optimize_numerics=False) if form == "frozen" else traced, file)
    return file.getvalue()


def convert(source, inputs, form, **options):
    if form == "live":
        return load_model(source, *tensors(inputs), **options)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.pt")).write_bytes(write(source, inputs, form))
        return load_model(path, **options)


def census(model):
    """How many modules of each class it holds."""
    return collections.Counter(type(module).__name__ for _, module in nnx.iter_modules(model))


def expected(source, *inputs):
    return [to_numpy(y) for y in jax.tree.leaves(source(*tensors(inputs)))]


def assert_same(source, model, *inputs, tolerance=1e-5):
    assert_close(nnx.jit(lambda model, *inputs: model(*inputs))(model, *inputs), expected(source, *inputs), tolerance)


def assert_learns_alike(source, model, *inputs, steps=2, tolerance=1e-5):
    """Compares outputs and the inputs' gradients over SGD steps. From the second on, that tests the weights' too."""
    import torch

    source, model, rng = copy.deepcopy(source), nnx.clone(model), np.random.default_rng(1)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True), *source.parameters()], lr=RATE)
    floats = [index for index, x in enumerate(inputs) if x.dtype.kind == "f" and np.isfinite(x).all()]

    @nnx.jit
    def step(model, inputs, cotangents):
        def loss(model, varied):
            outputs = jax.tree.leaves(model(*(varied.get(index, x) for index, x in enumerate(inputs))))
            return sum((y * c).sum() for y, c in zip(outputs, cotangents, strict=True)), outputs

        (gradients, by_input), outputs = nnx.grad(loss, argnums=(0, 1), has_aux=True)(
            model, {i: inputs[i] for i in floats}
        )
        nnx.update(model, jax.tree.map(lambda p, g: p - RATE * g, nnx.state(model, nnx.Param), gradients))
        return outputs, by_input

    for _ in range(steps):
        given = [x.requires_grad_(index in floats) for index, x in enumerate(tensors(inputs))]
        outputs = [y.clone() for y in jax.tree.leaves(source(*(x.clone() for x in given)))]  # one may be a weight
        cotangents = [normal(rng, *y.shape) / y.numel() ** 0.5 for y in outputs]
        optimizer.zero_grad()
        sum((y * torch.tensor(c)).sum() for y, c in zip(outputs, cotangents, strict=True)).backward()
        optimizer.step()
        by_input = [np.zeros_like(inputs[i]) if given[i].grad is None else to_numpy(given[i].grad) for i in floats]
        assert_close(step(model, inputs, cotangents), ([to_numpy(y) for y in outputs], by_input), tolerance)
    return source, model
