"""The models of diffusers."""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
import torch

from converters.common.errors import InputError, printable
from converters.formats.hub import CONFIG, PIPELINE_INDEX, Repository
from converters.frontends.libraries.recipes import NEW_WEIGHTS, Recipe, not_loaded

# All differ, so that no two axes are taken for one.
_BATCH, _FRAMES, _TEXT_LENGTH, _TOKENS = 2, 5, 7, 16
_USUAL_SIZE = 32
_LARGEST_IMAGE = 128
"""For an autoencoder, which takes any size. Its config has that of whole pictures, on which it is slow."""

_TEXT_WIDTHS = "encoder_hid_dim caption_channels joint_attention_dim text_embed_dim text_dim cross_attention_dim"
_TIME_IDS = 6
"""How many sizes and offsets SDXL's kind of UNet is told."""


def read(repository: Repository, auto_class: str | type | None, options: Mapping[str, Any]) -> Any:
    if (config := repository.read_json(CONFIG)) is None:
        index = repository.read_json(PIPELINE_INDEX)
        parts = [name for name in index if repository.find(f"{name}/{CONFIG}")]
        raise InputError(printable(f"{repository.name!r} is a pipeline. Pass one of {parts} as `subfolder=`."))
    wanted = auto_class or config["_class_name"]
    cls: Any = getattr(diffusers, wanted, None) if isinstance(wanted, str) else wanted
    options = dict(options)
    if options.pop("trust_remote_code", False) and "auto_map" in config:
        return diffusers.AutoModel.from_pretrained(repository.name, trust_remote_code=True, **options)
    if diffusers.ModelMixin not in getattr(cls, "__mro__", ()):
        raise InputError(printable(f"{wanted!r} is no model class of diffusers. Pass the class as `auto_class=`."))
    module, report = cls.from_pretrained(repository.name, **options, output_loading_info=True)
    setattr(module, NEW_WEIGHTS, not_loaded(report))
    return module


def examples(module: Any) -> Iterator[dict[str, Any]]:
    """The main input in each layout that is in use, with the conditions that the config asks for."""
    config, parameters = getattr(module, "config", {}), inspect.signature(module.forward).parameters
    if (channels := _setting(config, "in_channels", "input_channels", "audio_channels")) is None:
        return
    size = config.get("sample_size") or [config.get(f"sample_{side}", _USUAL_SIZE) for side in ("height", "width")]
    height, width = (size, size) if isinstance(size, int) else (size[0], size[-1])
    if hasattr(module, "encode"):
        height, width = min(height, _LARGEST_IMAGE), min(width, _LARGEST_IMAGE)

    conditions = {name: x for name, x in _conditions(config, height, width) if name in parameters}
    images = [(channels, height, width), (channels, _FRAMES, height, width), (_FRAMES, channels, height, width)]
    for shape in [(_TOKENS, channels)] if "img_ids" in conditions else [*images, (channels, width)]:
        yield {next(iter(parameters)): torch.randn(_BATCH, *shape), **conditions}


def _setting(config: Mapping[str, Any], *names: str) -> int | None:
    """The first that is set. Some have a value for each block."""
    value = next(filter(None, map(config.get, names)), None)
    return value[0] if isinstance(value, list | tuple) else value


def _conditions(config: Mapping[str, Any], height: int, width: int) -> Iterator[tuple[str, Any]]:
    """By the names that diffusers gives its parameters."""
    yield "timestep", torch.arange(1, _BATCH + 1)
    if text_width := _setting(config, *_TEXT_WIDTHS.split()):
        yield "encoder_hidden_states", torch.randn(_BATCH, _TEXT_LENGTH, text_width)
    for name, setting in (("pooled_projections", "pooled_projection_dim"), ("timestep_cond", "time_cond_proj_dim")):
        if config.get(setting):
            yield name, torch.randn(_BATCH, config[setting])
    if config.get("guidance_embeds"):
        yield "guidance", torch.rand(_BATCH)
    if axes := config.get("axes_dims_rope"):
        yield "img_ids", torch.rand(_TOKENS, len(axes))
        yield "txt_ids", torch.rand(_TEXT_LENGTH, len(axes))
    if stages := config.get("conditioning_embedding_out_channels"):
        factor = 2 ** (len(stages) - 1)
        yield "controlnet_cond", torch.rand(_BATCH, config["conditioning_channels"], factor * height, factor * width)

    projected = config.get("projection_class_embeddings_input_dim")
    if config.get("addition_embed_type") == "text_time":
        text = torch.randn(_BATCH, projected - _TIME_IDS * config["addition_time_embed_dim"])
        yield "added_cond_kwargs", {"text_embeds": text, "time_ids": torch.rand(_BATCH, _TIME_IDS)}
    if str(config.get("class_embed_type")).endswith("projection"):
        yield "class_labels", torch.randn(_BATCH, projected)
    elif config.get("num_class_embeds") or config.get("class_embed_type") or config.get("norm_type") == "ada_norm_zero":
        yield "class_labels", torch.zeros(_BATCH, dtype=torch.int64)


def recipe(module: Any) -> Recipe:
    config = json.loads(module.to_json_string())
    config.pop("_name_or_path", None)
    resizable = {name: config[name] for name in ("in_channels", "out_channels") if isinstance(config.get(name), int)}
    return Recipe(config, lambda **changes: type(module).from_config(config | changes), resizable)
