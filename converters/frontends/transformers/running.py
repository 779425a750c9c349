"""Runs a model of transformers on example inputs, to learn what it takes and what it does without them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from converters.frontends.torch.live.exporting import quietly, without_drawing
from converters.frontends.torch.live.inputs import tensors_of
from converters.frontends.transformers.patches import without_cache

Inputs = dict[str, Any]


def parameters_of(module: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


def setting_of(module: Any, *names: str) -> Any:
    """The first that the config has, or that one of its parts has, such as `vision_config`."""
    configs = [module.config, *(getattr(module.config, part, None) for part in module.config.sub_configs)]
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), None)


def tokens_name(module: Any) -> str:
    """The input that generation continues."""
    return "decoder_input_ids" if module.config.is_encoder_decoder else "input_ids"


def cache_name(module: Any) -> str:
    return "cache" if "cache" in parameters_of(module) else "past_key_values"  # in earlier versions


def run(module: Any, inputs: Inputs) -> Any:
    """In eval mode, and without a trace on the module or on the inputs."""
    copies = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    with quietly(), without_cache(module), without_drawing(module), torch.no_grad():
        module.eval()
        return module(**copies)


def try_to_run(module: Any, inputs: Inputs) -> Any:
    """None if the model refuses these inputs."""
    try:
        return run(module, inputs)
    except Exception:
        return None


@contextlib.contextmanager
def encoding_once(module: Any) -> Iterator[None]:
    """Has an encoder of audio or images remember its results, since most runs differ only in the decoder's inputs.

    Such an encoder may insist on a long input, and then takes nearly all the time.
    """
    if not module.config.is_encoder_decoder or module.main_input_name == "input_ids":
        yield
        return
    encoder = module.get_encoder()
    forward, calls = encoder.forward, list[tuple[Any, Any]]()

    @functools.wraps(forward)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        for given, result in calls:
            if _is_same(given, (args, kwargs)):
                return _copied(result)
        calls.append((_copied((args, kwargs)), forward(*args, **kwargs)))
        return _copied(calls[-1][1])

    with contextlib.nullcontext() if encoder is module else mock.patch.object(encoder, "forward", remembering):
        yield


def _copied(nest: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, nest)


def _is_same(first: Any, second: Any) -> bool:
    def is_same_leaf(x: Any, y: Any) -> bool:
        return x is y or (type(x) is type(y) is torch.Tensor and x.dtype == y.dtype and x.equal(y))

    (xs, nesting), (ys, other_nesting) = pytree.tree_flatten(first), pytree.tree_flatten(second)
    return nesting == other_nesting and all(map(is_same_leaf, xs, ys))


def are_equal(first: Any, second: Any) -> bool:
    """Up to rounding, since a mask may send attention to another kernel."""
    xs, ys = tensors_of(first), tensors_of(second)
    if [x.shape for x in xs] != [y.shape for y in ys]:
        return False
    for x, y in zip(xs, ys, strict=True):
        tolerance = 2e-2 if x.dtype in (torch.bfloat16, torch.float16) else 1e-4
        x, y = x.float().nan_to_num(0, 0, 0), y.float().nan_to_num(0, 0, 0)
        if (x - y).norm() > tolerance * x.norm():
            return False
    return True
