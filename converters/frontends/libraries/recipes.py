"""Compares a live module with the one that its config builds, so that `save_pretrained` can do without its library."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from converters.common.frameworks import Library
from converters.graph.provenance import Pretrained

Shapes = dict[str, tuple[int, ...]]

NEW_WEIGHTS = "_weights_not_in_checkpoint"
"""The attribute in which a module that `from_pretrained` has read has their names."""


class Recipe(NamedTuple):
    config: dict[str, Any]
    build: Callable[..., Any]
    """Builds the model from that config. Keywords change its settings."""
    resizable: Mapping[str, int]
    """The settings that are the size of a head or of a first layer, with their values."""


def describe(library: Library, module: Any, recipe_of: Callable[[Any], Recipe]) -> Pretrained | None:
    """None if no config builds the module, as when its constructor was passed a class."""
    try:
        config, build, resizable = recipe_of(module)
        rebuilt = _without_weights(build)
    except Exception:
        return None
    shapes, config_shapes = shapes_of(module), shapes_of(rebuilt)
    axes = {}
    for setting, size in resizable.items():
        with contextlib.suppress(Exception):  # then it cannot change on its own
            axes[setting] = grown_axes(config_shapes, shapes_of(_without_weights(build, **{setting: size + 1})), size)
    return Pretrained(
        library=library,
        config=json.dumps(config),
        shapes=json.dumps(shapes),
        config_shapes=json.dumps(config_shapes) if config_shapes != shapes else "",
        new=vars(module).get(NEW_WEIGHTS, ()),
        resizable=json.dumps(axes),
        altered=altered(module, rebuilt),
    )


def _without_weights(build: Callable[..., Any], **changes: int) -> Any:
    try:
        with torch.device("meta"):
            return build(**changes)
    except (RuntimeError, TypeError):  # its constructor reads the values of a tensor
        return build(**changes)


def not_loaded(report: Mapping[str, Any]) -> tuple[str, ...]:
    """The new weights, from the loading info of transformers or diffusers."""
    resized = [key for key, *_ in report["mismatched_keys"]]
    return tuple(sorted([*report["missing_keys"], *resized]))


def shapes_of(module: Any) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def grown_axes(shapes: Shapes, grown: Shapes, size: int) -> list[tuple[str, int]]:
    """The weights and their axes that have this size, and are longer by one in `grown`."""
    return [
        (name, axis)
        for name, shape in shapes.items()
        for axis, sizes in enumerate(zip(shape, grown.get(name, ()), strict=False))
        if sizes == (size, size + 1)
    ]


def is_about_dropout(module: Any, attribute: str) -> bool:
    """A config need not reproduce these, as they have no effect in eval mode. Stochastic depth at rate 0 is absent."""
    return "drop" in f"{type(module).__name__} {attribute}".lower()


def altered(module: Any, rebuilt: Any) -> tuple[str, ...]:
    """Where the user has put a module of another class, or changed a number such as an epsilon, before converting."""
    expected = dict(rebuilt.named_modules())

    def differs(own: Any, built: Any) -> bool:
        if type(own).__name__ != type(built).__name__:
            return not all(is_about_dropout(x, "") or isinstance(x, torch.nn.Identity) for x in (own, built))
        numbers = {name: x for name, x in vars(built).items() if type(x) is float and not is_about_dropout(own, name)}
        return any(repr(vars(own).get(name)) != repr(number) for name, number in numbers.items())

    return tuple(path for path, own in module.named_modules() if path in expected and differs(own, expected[path]))
