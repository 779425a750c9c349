"""Converts one model, and compares its outputs and gradients with its source's."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Mapping

import jax
import numpy as np
import torch
from flax import nnx
from guessing import EXAMPLE_BATCH, OTHER_BATCH, run_source
from libraries import NotBuilt

import converters
from converters.common.errors import InputError

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
"""For the norm of the difference in each tensor, relative to the norm of that tensor."""

_FURTHER_DRAWS = 4
"""Rounding can tip a ReLU or a choice of experts the other way. A fault shows for all inputs, and that does not."""

_MOST_ROUNDING = 10
"""Where the source's own rounding error is large, it may explain a difference of so many times that."""


class Wrong(Exception):
    pass


class Unclear(Exception):
    """It misses the tolerance, so it does not pass. But rounding may be the cause."""


def check(case):
    """Raises `Wrong`, `Unclear` or whatever the conversion raises. Returns False if the model refuses longer inputs."""
    source = case.source
    _check_is_comparable(source, case.make_inputs(OTHER_BATCH))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        example = case.make_inputs(EXAMPLE_BATCH) if case.needs_example else None
        model = converters.load_model(source, example_kwargs=example)
    has_loss = not any("so compute the loss from its outputs" in str(warning.message) for warning in caught)

    def make_inputs(batch=OTHER_BATCH):
        return {name: x for name, x in case.make_inputs(batch).items() if has_loss or not name.endswith("labels")}

    has_longer = _runs(source, _longer(make_inputs()))
    if has_longer:
        with contextlib.suppress(InputError):
            _compare(source, model, lambda: _longer(make_inputs()))
            return True
    try:
        _compare(source, model, make_inputs)
    except InputError:  # it must still be right where it does not refuse
        _compare(source, model, lambda: make_inputs(batch=EXAMPLE_BATCH))
        raise
    return not has_longer


def _check_is_comparable(source, inputs):
    try:
        outputs, _ = _run_source(source, inputs)
    except Exception as error:
        raise NotBuilt(f"PyTorch cannot compute its gradients: {error}") from error
    if not outputs or not all(np.isfinite(y).any() for y in outputs.values() if y.size):
        raise NotBuilt("its outputs are not numbers")
    with torch.no_grad():
        if _difference(_run_source(source, inputs)[0], outputs, {}, OUTPUT_TOLERANCE):
            raise NotBuilt("its outputs are random")


def _longer(inputs):
    """With texts, sounds and images that are twice as long."""
    length = next(iter(inputs.values())).shape[-1]

    def doubled(x):
        if not (torch.is_tensor(x) and x.ndim > 1 and x.shape[-1] == length):
            return x
        # A text keeps one end token, and all its padding at the end.
        start = x.flip(0) if x.is_floating_point() else x[..., :1].expand_as(x)
        return torch.cat([start, x], -1)

    return {name: doubled(x) for name, x in inputs.items()}


def _runs(source, inputs):
    with contextlib.suppress(Exception), torch.no_grad():
        run_source(source, inputs)
        return True
    return False


def _compare(source, model, make_inputs):
    run_model = _compiled(model)
    inputs = make_inputs()
    actual, expected = run_model(inputs), _run_source(source, inputs)
    if not (problem := _problem(actual, expected)):
        return
    others = (make_inputs() for _ in range(_FURTHER_DRAWS))
    if any(not _problem(run_model(other), _run_source(source, other)) for other in others):
        raise Unclear(f"{problem}, but other inputs match")
    # Some random models magnify rounding. The source shows how much, if it can run in float64.
    with contextlib.suppress(RuntimeError):
        wide = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
        if not _problem(actual, expected, exact=_run_source(copy.deepcopy(source).double(), wide)):
            raise Unclear(f"{problem}, but PyTorch's own rounding is about as large")
    raise Wrong(problem)


def _problem(actual, expected, exact=({}, {})):
    """Each argument has the outputs and the gradients."""
    outputs, gradients = zip(actual, expected, exact, strict=True)
    return _difference(*outputs, OUTPUT_TOLERANCE) or _difference(*gradients, GRADIENT_TOLERANCE, floor=1e-2)


def _arrays(value, name="output"):
    """The arrays in a model's result, by name. A cache is no part of a converted model's result."""
    if hasattr(value, "shape"):
        return {name: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    items = value.items() if isinstance(value, Mapping) else ()
    return {path: x for key, item in items for path, x in _arrays(item, f"{name}.{key}").items()}


def _cotangent(name, shape):
    return np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)


def _run_source(source, inputs):
    """The outputs and the gradients, by name."""
    source.train()  # which empties what it has cached from its weights, and so cut off from their gradients
    source.eval()
    outputs = _arrays(run_source(source, inputs))
    loss = sum((y * torch.tensor(_cotangent(name, y.shape))).sum() for name, y in outputs.items() if y.requires_grad)
    weights = {name: weight for name, weight in source.named_parameters() if weight.requires_grad}
    gradients = {}
    if torch.is_tensor(loss):
        found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        gradients = {name: gradient.numpy() for name, gradient in zip(weights, found, strict=True)}
    return {name: y.detach().numpy() for name, y in outputs.items()}, gradients


def _compiled(model):
    """A function from the source's inputs to the outputs and the gradients, under the source's names."""
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    constants = {}

    @jax.jit
    def run(params, rest, arrays):
        def forward(params):
            outputs = _arrays(nnx.merge(graphdef, params, rest, copy=True)(**arrays, **constants))
            return {name: y for name, y in outputs.items() if y.dtype == np.float32}, outputs

        floats, backward, outputs = jax.vjp(forward, params, has_aux=True)
        return outputs, backward({name: _cotangent(name, y.shape) for name, y in floats.items()})[0]

    def run_model(inputs):
        constants.update({name: x for name, x in inputs.items() if not torch.is_tensor(x)})
        outputs, gradients = run(params, rest, {name: x.numpy() for name, x in inputs.items() if torch.is_tensor(x)})
        return outputs, converters.export_weights(nnx.merge(graphdef, gradients, rest), "torch")

    return run_model


def _difference(actual, expected, exact, tolerance, floor=0.0):
    """Describes the first tensor that differs.

    Some gradients are zero but for rounding, so each counts as at least `floor` times as large as the largest.
    """
    finite = {name: np.where(np.abs(x) < 1e30, x, 0).astype(np.float32) for name, x in expected.items()}
    largest = max((np.linalg.norm(x) / max(x.size, 1) ** 0.5 for x in finite.values()), default=0)
    for name, x in expected.items():
        if name not in actual or actual[name].shape != x.shape:
            return f"`{name}` is missing, or has another shape"
        y = np.asarray(actual[name], np.float32)
        is_ordinary = np.abs(x) < 1e30
        if (np.abs(y[~is_ordinary & ~np.isnan(x)]) < 1e30).any():
            return f"`{name}` is finite where the source's is not"
        error = np.linalg.norm(np.where(is_ordinary, y, 0) - finite[name])
        scale = max(np.linalg.norm(finite[name]), floor * largest * x.size**0.5)
        rounding = np.linalg.norm(np.where(is_ordinary, exact.get(name, x), 0) - finite[name])
        if not error <= max(tolerance * scale, _MOST_ROUNDING * rounding):
            return f"`{name}` differs by {error / scale:.1e}"
    return None
