"""Finds the config for a model whose stack of blocks has been shortened, extended or reordered.

It knows no setting by name. It changes those that could count the blocks or list something for each, has transformers
build the result without weights, and keeps the first config that gives the wanted blocks.
"""

import copy
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers

from converters.common.errors import ConversionError
from converters.frontends.libraries.recipes import is_about_dropout
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.torch.live.exporting import quietly
from converters.frontends.torch.live.inputs import tensors_of
from converters.frontends.torch.live.tree import attributes_by_path
from converters.frontends.transformers.describing import describe, without_weights
from converters.frontends.transformers.examples import example_inputs
from converters.frontends.transformers.running import try_to_run
from converters.graph.provenance import Pretrained

Settings = dict[str, Any]

_MOST_LISTS = 4
"""Each combination of up to this many lists is tried."""


def restacked(pretrained: Pretrained, orders: Mapping[str, Sequence[int]]) -> Pretrained:
    """Describes the model in which each of these stacks has the original blocks at these positions.

    Raises:
      ConversionError: with the reason, if no config builds that model.
    """
    settings = json.loads(pretrained.config)
    (name,) = settings["architectures"]
    if (cls := getattr(transformers, name, None)) is None:
        raise ConversionError(f"transformers has no class {name} with which to try a config")
    with CAPTURE_LOCK, quietly():
        original = module = without_weights(cls, cls.config_class.from_dict(settings))
        for path, order in orders.items():
            module = _with_order(module, original, path, order)
        new = describe(module)
        _check_by_running(module, original, orders)

    # An argument of the constructor, such as `add_pooling_layer`, may have left out some weights.
    absent = original.state_dict().keys() - json.loads(pretrained.config_shapes or pretrained.shapes).keys()
    expected = {name: shape for name, shape in json.loads(new.shapes).items() if name not in absent}
    return pretrained._replace(
        config=new.config,
        tied=new.tied,
        shapes=new.shapes,
        config_shapes=json.dumps(expected),
        layout=new.layout,
        resizable=new.resizable,
    )


def _with_order(module: Any, original: Any, path: str, order: Sequence[int]) -> Any:
    blocks = _describe_blocks(original, path)
    if max(order, default=0) >= len(blocks):
        raise ConversionError(f"`{path}` was already longer than the config says when the model was converted")
    wanted, depths = [blocks[index] for index in order], (len(blocks), len(order))
    for settings in _candidates(module.config.to_dict(), len(blocks), order):
        try:
            built = without_weights(type(module), module.config_class.from_dict(settings))
            found = _describe_blocks(built, path)
        except Exception:  # most candidates make no sense
            continue
        if len(found) == len(wanted) and all(map(_are_alike, wanted, found, itertools.repeat(depths))):
            return built
    raise ConversionError(f"no config gives `{path}` these blocks in this order")


def _candidates(settings: Settings, depth: int, order: Sequence[int]) -> Iterator[Settings]:
    """Those with the fewest changes come first, so that a list which has that length by chance stays as it is."""
    yield copy.deepcopy(settings)  # one setting may serve two stacks
    for count in range(_MOST_LISTS + 1):
        for keys, part in _parts(settings):
            lists = [key for key, value in part.items() if isinstance(value, list | tuple) and len(value) == depth]
            counters = [{}] if len(order) == depth else [*_recounted(part, depth, len(order)), {}]
            for chosen, counter in itertools.product(itertools.combinations(lists, count), counters):
                changed = copy.deepcopy(settings)
                target = functools.reduce(dict.__getitem__, keys, changed)
                target.update({key: [part[key][index] for index in order] for key in chosen} | counter)
                yield changed


def _parts(settings: Settings, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Settings]]:
    """The config and those of its parts, such as `text_config`."""
    yield keys, settings
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _parts(value, (*keys, key))


def _recounted(part: Settings, old: int, new: int) -> Iterator[Settings]:
    """Each way to change one number from `old` to `new`. It may be in a list, as the depth of one stage is."""
    for key, value in part.items():
        if type(value) is int and value == old:
            yield {key: new}
        for index, item in enumerate(value) if isinstance(value, list | tuple) else ():
            if type(item) is int and item == old:
                yield {key: [*value[:index], new, *value[index + 1 :]]}


def _describe_blocks(module: Any, path: str) -> list[Settings]:
    """For each block of a stack, the classes, the plain attributes and the shapes in it."""
    stack = module.get_submodule(path)
    attributes = attributes_by_path(dict(stack.named_modules()))
    described = []
    for position, block in stack.named_children():
        facts: Settings = {name: tuple(tensor.shape) for name, tensor in block.state_dict().items()}
        for name, inner in block.named_modules(prefix=position):
            own = {"__class__": type(inner).__name__, **dict(attributes[name].values)}
            where = name.removeprefix(position)
            facts |= {f"{where}:{key}": x for key, x in own.items() if not is_about_dropout(inner, key)}
        described.append(facts)
    return described


def _are_alike(old: Settings, new: Settings, depths: tuple[int, int]) -> bool:
    """A block may note the depth of its stack. If its result depends on that, `_check_by_running` finds out."""
    return all(old[key] == new[key] or (old[key], new[key]) == depths for key in old.keys() & new.keys())


def _check_by_running(module: Any, original: Any, orders: Mapping[str, Sequence[int]]) -> None:
    """A block's `forward` may read its position or the config. So the original blocks must give the same result."""
    _fill_with_noise(module, original)
    inputs = example_inputs(module, (), {})
    expected = try_to_run(module, inputs)
    for path, order in orders.items():
        stack = module.get_submodule(path)
        for position, index in enumerate(order):
            stack[position] = original.get_submodule(path)[index]
    actual = try_to_run(module, inputs)
    if expected is None or actual is None:
        raise ConversionError("the model that transformers builds for that depth does not run")
    if not all(map(torch.equal, tensors_of(expected), tensors_of(actual))):
        raise ConversionError("the result of a block depends on its position, or on the number of blocks")


def _fill_with_noise(*modules: Any) -> None:
    """Tensors of one shape share their values. Equal blocks then have equal weights, and take the memory of one."""
    generator = torch.Generator().manual_seed(0)

    @functools.cache
    def noise(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        if not dtype.is_floating_point:
            return torch.full(shape, dtype == torch.bool, dtype=dtype)
        values = torch.rand(shape, dtype=dtype, generator=generator)
        # A vector may be a variance, so it is positive.
        return values.add_(0.5) if len(shape) < 2 else values.sub_(0.5).mul_(3 * max(shape[1:].numel(), 1) ** -0.5)

    for inner in (inner for module in modules for inner in module.modules()):
        for table in (inner._parameters, inner._buffers):
            table.update({name: noise(x.shape, x.dtype) for name, x in table.items() if x is not None})
