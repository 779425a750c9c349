"""The models of timm."""

import inspect
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models._hub import save_config_for_hf

from converters.formats.hub import CONFIG, HUB_OPTIONS, Repository
from converters.frontends.libraries.recipes import NEW_WEIGHTS, Recipe


def read(repository: Repository, auto_class: None, options: Mapping[str, Any]) -> Any:
    settings = {name: value for name, value in options.items() if name not in (*HUB_OPTIONS, "trust_remote_code")}
    if "num_labels" in settings:
        settings["num_classes"] = settings.pop("num_labels")
    if config := repository.find(CONFIG):
        repository.find("model.safetensors", "pytorch_model.bin")  # this downloads it to the config's folder
        module = timm.create_model(f"local-dir:{config.parent}", pretrained=True, **settings)
    else:  # a name in timm's own registry
        module = timm.create_model(repository.name, pretrained=True, cache_dir=options.get("cache_dir"), **settings)

    heads = module.pretrained_cfg.get("classifier") or ()
    if getattr(module, "num_classes", None) != module.pretrained_cfg.get("num_classes"):
        heads = [heads] if isinstance(heads, str) else heads
        setattr(module, NEW_WEIGHTS, tuple(name for name in module.state_dict() if name.rpartition(".")[0] in heads))
    return module


def examples(module: Any) -> Iterator[dict[str, Any]]:
    name = next(iter(inspect.signature(module.forward).parameters))
    # The second, in earlier releases, knows only the size that the checkpoint was trained at.
    input_config = getattr(timm.models, "get_model_input_config", timm.data.resolve_model_data_config)
    yield {name: torch.randn(2, *input_config(module)["input_size"])}


def recipe(module: Any) -> Recipe:
    # timm writes and reads its configs only as files.
    with tempfile.TemporaryDirectory() as folder:
        save_config_for_hf(module, Path(folder, CONFIG))
        text = Path(folder, CONFIG).read_text()

    def build(**changes: int) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG).write_text(text)
            return timm.create_model(f"local-dir:{folder}", **changes)

    return Recipe(json.loads(text), build, {"num_classes": module.num_classes})
