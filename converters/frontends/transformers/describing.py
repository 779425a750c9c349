"""Notes what `save_pretrained` will need to know about a model, so that it can work without transformers."""

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

import torch

from converters.export.fingerprints import fingerprint
from converters.frontends.transformers.checkpoint_layout import record_layout
from converters.frontends.transformers.reading import weights_not_in_checkpoint
from converters.provenance import Pretrained


def describe(module: Any) -> Pretrained:
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    generation_config = getattr(module, "generation_config", None) if module.can_generate() else None
    name = str(module.name_or_path)
    is_local = os.path.isdir(name)
    return Pretrained(
        config=json.dumps(json.loads(config.to_json_string(), object_hook=_without_path)),
        generation_config=generation_config.to_json_string() if generation_config else "",
        tied=tuple(getattr(module, "all_tied_weights_keys", {}).items()),
        shapes=json.dumps(_shapes(module)),
        name=os.path.abspath(name) if is_local else name,
        new=weights_not_in_checkpoint(module),
        fingerprint=fingerprint(Path(name)) if is_local else "",
        layout=record_layout(module),
        left_out=tuple(sorted(module._keys_to_ignore_on_save or ())),
        resizable=json.dumps({setting: _axes_set_by(setting, module) for setting in ("num_labels", "vocab_size")}),
    )


def _without_path(settings: dict[str, Any]) -> dict[str, Any]:
    """The config of a part, such as an encoder, remembers the folder that it was read from."""
    return {key: value for key, value in settings.items() if key != "_name_or_path"}


def _shapes(module: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def _axes_set_by(setting: str, module: Any) -> list[tuple[str, int]]:
    """The weights and their axes whose size is that setting. It builds the model with another value, without memory."""
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
        config = copy.deepcopy(module.config)
        size = getattr(config, setting)
        setattr(config, setting, size + 1)
        before, after = _shapes(module), _shapes(type(module)(config))
        return [
            (name, axis)
            for name in before
            for axis, sizes in enumerate(zip(before[name], after[name], strict=True))
            if sizes == (size, size + 1)
        ]
    return []  # the config has no such setting, or the model does not let it change
