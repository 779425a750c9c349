"""Notes what `save_pretrained` will need to know about a model, so that it can work without transformers."""

import copy
import functools
import inspect
import json
import os
from pathlib import Path
from typing import Any

import torch

from converters.formats.fingerprints import fingerprint
from converters.frontends.libraries.recipes import Shapes, altered, grown_axes, shapes_of
from converters.frontends.transformers.checkpoint_layout import record_layout
from converters.frontends.transformers.reading import weights_not_in_checkpoint
from converters.graph.provenance import Pretrained


def describe(module: Any) -> Pretrained:
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    generation_config = getattr(module, "generation_config", None) if module.can_generate() else None
    name = str(module.name_or_path)
    is_local = os.path.isdir(name)
    rebuilt = _rebuilt(module)
    shapes, config_shapes = shapes_of(module), _shapes_from_config(module, rebuilt)
    vocabulary = "text_config.vocab_size" if "text_config" in config.sub_configs else "vocab_size"
    resizable = {setting: _axes_set_by(setting, module, config_shapes) for setting in ("num_labels", vocabulary)}
    settings = json.loads(config.to_json_string(), object_hook=_without_path)
    every_setting = json.loads(config.to_json_string(use_diff=False), object_hook=_without_path)
    return Pretrained(
        config=json.dumps(settings),
        generation_config=generation_config.to_json_string() if generation_config else "",
        tied=tuple(getattr(module, "all_tied_weights_keys", {}).items()),
        shapes=json.dumps(shapes),
        config_shapes=json.dumps(config_shapes) if config_shapes != shapes else "",
        name=os.path.abspath(name) if is_local else name,
        new=weights_not_in_checkpoint(module),
        fingerprint=fingerprint(Path(name)) if is_local else "",
        layout=record_layout(module),
        left_out=tuple(sorted(module._keys_to_ignore_on_save or ())),
        resizable=json.dumps(resizable),
        altered=altered(module, rebuilt),
        defaults=json.dumps({name: value for name, value in every_setting.items() if name not in settings}),
        aliases=tuple(config.attribute_map.items()),
    )


def _without_path(settings: dict[str, Any]) -> dict[str, Any]:
    """The config of a part, such as an encoder, remembers the folder that it was read from."""
    return {key: value for key, value in settings.items() if key != "_name_or_path"}


def without_weights(cls: type, config: Any) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return cls(config)


def _rebuilt(module: Any, **changes: int) -> Any:
    """The model that its config builds. If that fails, the module itself stands for it."""
    config = copy.deepcopy(module.config)
    try:
        for setting, value in changes.items():
            *parts, name = setting.split(".")
            setattr(functools.reduce(getattr, parts, config), name, value)
        return without_weights(type(module), config)
    except Exception:
        return module


def _shapes_from_config(module: Any, rebuilt: Any) -> Shapes:
    own, built = shapes_of(module), shapes_of(rebuilt)
    # Further arguments of the constructor, such as `add_pooling_layer`, add or remove weights without the config.
    parameters = inspect.signature(type(module)).parameters.values()
    if any(parameter.default is not parameter.empty for parameter in parameters):
        return {name: built.get(name, shape) for name, shape in own.items()}
    return built


def _axes_set_by(setting: str, module: Any, shapes: Shapes) -> list[tuple[str, int]]:
    """The weights and their axes that grow by one when that setting of the config does."""
    size = functools.reduce(lambda config, name: getattr(config, name, None), setting.split("."), module.config)
    if not isinstance(size, int):
        return []
    grown = _shapes_from_config(module, _rebuilt(module, **{setting: size + 1}))
    return grown_axes(shapes, grown, size)
