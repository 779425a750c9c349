"""Finds which modules give a model's hidden states and attention weights, by following them through one run."""

import collections
import contextlib
import functools
import json
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

from converters.frontends.transformers.running import Inputs, parameters_of, try_to_run
from converters.graph.units import Unit
from converters.layers.recording import FLAGS, INPUT, Origin, Origins, flag_for


class _Tracker(TorchFunctionMode):
    """Notes what the modules take and return. It keeps no tensor alive."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = collections.defaultdict[Origin, list[weakref.ref]](list)
        self._has_attended = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self._has_attended |= func is torch.nn.functional.scaled_dot_product_attention
        return func(*args, **kwargs or {})

    def run(self, pattern: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of a module's `forward`. Some versions of transformers would read its result before a hook does."""
        result = forward(*args, **kwargs)
        if self._has_attended and type(result) is tuple and any(x is None for x in result):
            # The weights that the fused operator has not computed. Only their place matters.
            last = max(index for index, x in enumerate(result) if x is None)
            result = (*result[:last], torch.zeros(1, 1, 1, 1), *result[last + 1 :])
        self._has_attended = False

        results = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result]
        first_input = next(iter([*args, *kwargs.values()]), None)
        places: list[tuple[int | str, Any]] = [(INPUT, first_input), *enumerate(results)]
        for place, x in places:
            if isinstance(x, torch.Tensor):
                self.seen[pattern, place].append(weakref.ref(x))
        return result


def find_origins(module: Any, inputs: Inputs) -> Origins:
    """For the fields that each flag adds to the model's outputs, provided that all their tensors can be followed."""
    flags = dict.fromkeys(FLAGS, True)
    origins = _find(module, inputs | flags)
    # One flag may fail where the other works.
    return origins or {name: found for flag in flags for name, found in _find(module, inputs | {flag: True}).items()}


def open_inner_models(root: Unit, module: Any, inputs: Inputs) -> None:
    """Lets users call a model inside this one, such as the base under a head, with the flags too."""
    if any(isinstance(x, torch.Tensor) and x.ndim > 2 for x in inputs.values()):
        return  # more runs on images or audio would slow the conversion
    calls: dict[str, Inputs] = {}

    def note(path: str, inner: Any, args: tuple, kwargs: Inputs) -> None:
        calls.setdefault(path, dict(zip(parameters_of(inner), args, strict=False)) | kwargs)

    units = {".".join(path): unit for path, unit in root.walk() if path and "forward" in unit.methods}
    with contextlib.ExitStack() as hooks:
        for path, inner in module.named_modules():
            if path in units and isinstance(inner, transformers.PreTrainedModel):
                hooks.enter_context(inner.register_forward_pre_hook(functools.partial(note, path), with_kwargs=True))
        try_to_run(module, inputs)

    for path, given in calls.items():
        unit, graph = units[path], units[path].methods["forward"]
        unit.attributes = unit.attributes._replace(origins=json.dumps(find_origins(module.get_submodule(path), given)))
        if graph.fixed.get("return_dict"):  # the parent has read it from the config, as the model itself would
            unit.methods["forward"] = graph.replace(defaults={**graph.defaults, "return_dict": True})


def _find(module: Any, inputs: Inputs) -> Origins:
    with contextlib.ExitStack() as patches, _Tracker() as tracker:
        for path, inner in module.named_modules():
            if inner._modules:  # any other may become a layer that has its channels last
                pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
                tracked = functools.wraps(inner.forward)(functools.partial(tracker.run, pattern, inner.forward))
                patches.enter_context(mock.patch.dict(vars(inner), forward=tracked))
        outputs = try_to_run(module, inputs)
    if not isinstance(outputs, Mapping):
        return {}
    seen = {origin: [ref() for ref in refs] for origin, refs in tracker.seen.items()}
    fields = {name: x for name, x in outputs.items() if flag_for(name) and isinstance(x, tuple | list)}
    origins = {name: _explain(name, list(tensors), seen) for name, tensors in fields.items()}
    failed = {flag_for(name) for name, found in origins.items() if found is None}
    return {name: found or () for name, found in origins.items() if flag_for(name) not in failed}


def _explain(field: str, tensors: list[Any], seen: Mapping[Origin, list[Any]]) -> tuple[Origin, ...] | None:
    """The origins whose tensors make up the list, one after another. None if there are none."""
    if not tensors:
        return ()
    are_weights = flag_for(field) == "output_attentions"
    if not all(isinstance(x, torch.Tensor) and (not are_weights or (x.ndim == 4 and x.min() >= 0)) for x in tensors):
        return None

    def fits(origin: Origin) -> bool:
        is_place_of_weights, own = origin[1] not in (INPUT, 0), seen[origin]
        return is_place_of_weights == are_weights and list(map(id, own)) == list(map(id, tensors[: len(own)]))

    def merit(origin: Origin) -> tuple:
        """What holds after an edit: the inputs of all blocks, and then a result of the module around them."""
        pattern, place = origin
        # The module that computes the weights is the innermost that returns them.
        return len(seen[origin]), place == INPUT and "*" in pattern, len(pattern) * (1 if are_weights else -1)

    for origin in sorted(filter(fits, seen), key=merit, reverse=True):
        # With one block in a stack, its input and its result would seem to be all that the stack gives.
        stack, star, _ = origin[0].partition("*")
        others = {other: found for other, found in seen.items() if not (star and other[0].startswith(stack + star))}
        if (rest := _explain(field, tensors[len(seen[origin]) :], others)) is not None:
            return origin, *rest
    return None
