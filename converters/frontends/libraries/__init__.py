"""Captures the models of timm and diffusers, with what they need to go back there.

Each of the two has a file with the same three functions, which rely on its conventions and on no architecture:

| Function | Job |
|---|---|
| `read(repository, auto_class, options)` | Has the library read the model |
| `examples(module)` | Yields the example inputs that its config suggests |
| `recipe(module)` | Gives its config, and the way to build a model from that |

`recipes.py` makes the record for `save_pretrained` of a recipe. `sentence_transformers.py` is for the modules that this
library puts after a model of transformers.
"""

import contextlib
import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import torch

from converters.common.errors import ConversionError, printable
from converters.common.frameworks import Library
from converters.common.trees import nested_map
from converters.formats.hub import Repository
from converters.frontends.libraries.recipes import describe
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.signatures import Inputs, Methods
from converters.frontends.torch import live
from converters.frontends.torch.live.exporting import cause_of, quietly
from converters.frontends.torch.live.methods import try_out
from converters.graph.units import Unit


def _front_end(library: Library) -> Any:
    return importlib.import_module(f"{__name__}.{library}")


def read_module(library: Library, repository: Repository, auto_class: Any, options: Mapping[str, Any]) -> Any:
    with repository.read_by(library):
        return _front_end(library).read(repository, auto_class, options)


def capture(
    library: Library, module: Any, args: tuple, kwargs: dict[str, Any], dynamic_shapes: Any, methods: Methods
) -> Unit:
    with CAPTURE_LOCK:
        if not (args or kwargs):
            can_do_without = methods and None not in methods.values()  # then it need not have a `forward`
            with contextlib.suppress(ConversionError) if can_do_without else contextlib.nullcontext():
                kwargs = example_inputs(library, module)
        root = live.capture(module, args, kwargs, dynamic_shapes, methods)
        with quietly(), torch.random.fork_rng(devices=[]):
            pretrained = describe(library, module, _front_end(library).recipe)
    assert root.source is not None
    root.source = dataclasses.replace(root.source, pretrained=pretrained)
    return root


def example_inputs(library: Library, module: Any) -> dict[str, Any]:
    """The config only suggests shapes. The model decides, by running on them or not."""
    weight = next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))
    causes = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in _front_end(library).examples(module):
            inputs = nested_map(lambda x: x.to(weight if x.is_floating_point() else weight.device), example)
            try:
                try_out(module, "forward", Inputs((), inputs))
                return inputs
            except Exception as error:
                causes.append(f"for {nested_map(lambda x: list(x.shape), inputs)} {cause_of(error)}")
    cause = causes[0] if causes else "its config does not tell their shapes"
    message = f"Cannot make example inputs for this {type(module).__name__}: {cause}. Pass some in `example_kwargs`."
    raise ConversionError(printable(message))
