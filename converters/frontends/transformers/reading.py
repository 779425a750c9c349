"""Has transformers read a model from the Hugging Face hub or from a folder."""

import contextlib
import copy
import importlib.util
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from converters.common.errors import ConversionError, InputError, closest_names, printable
from converters.formats.hub import Repository, for_hub
from converters.frontends.libraries.recipes import NEW_WEIGHTS, not_loaded

_READ_WITH = "_hub_options"
"""The attribute in which a module that was read here has the options that find its checkpoint."""

_CLASS_OF_PEFT_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def read_module(name: str, auto_class: str | type | None, options: Mapping[str, Any]) -> Any:
    """From a folder of PEFT's, it returns the base model with PEFT's layers in it."""
    options = {"trust_remote_code": False, **options}  # left unset, transformers would ask at the terminal
    repository = Repository(name, options)
    with repository.read_by("transformers"):
        if (adapter_config := repository.read_json("adapter_config.json")) is None:
            return _read_checkpoint(name, auto_class, options)
        return _read_adapted(name, adapter_config, auto_class, options)


def _read_checkpoint(name: str, auto_class: str | type | None, options: Mapping[str, Any]) -> Any:
    cls = _class_from_config(name, options) if auto_class is None else _named_class(auto_class)
    module, report = cls.from_pretrained(name, **{**options, "output_loading_info": True})
    setattr(module, NEW_WEIGHTS, not_loaded(report))
    setattr(module, _READ_WITH, {key: options[key] for key in ("cache_dir", "revision", "subfolder") if key in options})
    if module.can_generate() and options.get("generation_config") is None:
        _reread_generation_config(module, name, options)
    return module


def _reread_generation_config(module: Any, name: str, options: Mapping[str, Any]) -> None:
    """transformers takes a file that it cannot parse for a missing one, and goes on with the defaults."""
    repository = Repository(name, options)
    settings = repository.read_json(transformers.utils.GENERATION_CONFIG_NAME)
    file = repository.find(transformers.utils.GENERATION_CONFIG_NAME)
    if file is not None and json.detect_encoding(file.read_bytes()) != "utf-8":
        config_class = type(module.generation_config)
        overrides = {key: value for key, value in options.items() if hasattr(module.generation_config, key)}
        module.generation_config = config_class.from_dict(settings | overrides)


def _read_adapted(name: str, settings: Any, auto_class: str | type | None, options: Mapping[str, Any]) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise ConversionError(printable(f"{name!r} holds adapters, and reading those needs peft: pip install peft"))
    import peft

    from converters.frontends.transformers import peft_layers

    if os.path.isfile(os.path.join(name, options.get("subfolder") or "", transformers.CONFIG_NAME)):
        module = adapted = _read_checkpoint(name, auto_class, options)  # the base lies there too, and it loads both
    else:
        stored = peft.load_peft_weights(name, device="cpu", **for_hub(options))
        module = _read_base(name, settings, auto_class, options)
        if labels := _other_number_of_labels(module, stored):
            options = {**options, "num_labels": labels, "ignore_mismatched_sizes": True}
            module = _read_base(name, settings, auto_class, options)
        adapted = _load_adapters(module, name, stored, options)
    delattr(module, NEW_WEIGHTS)
    peft_layers.refuse_other_kinds(adapted, repr(name))
    return module


def _read_base(name: str, settings: Any, auto_class: str | type | None, options: Mapping[str, Any]) -> Any:
    if not (base := settings.get("base_model_name_or_path")):
        raise ConversionError(
            printable(
                f"{name!r} holds adapters, but does not say which model they belong to. Set `base_model_name_or_path` "
                "in its adapter_config.json."
            )
        )
    # PEFT names the class only if it was given no task. The base's own config may name one with another head.
    named = (settings.get("auto_mapping") or {}).get("base_model_class") or ""
    named = named if hasattr(transformers, named) else _CLASS_OF_PEFT_TASK.get(settings.get("task_type"))
    # The revision and the subfolder that were given are those of the adapters.
    options = {**options, "revision": settings.get("revision") or "main", "subfolder": ""}
    return _read_checkpoint(base, auto_class or named, options)


def _other_number_of_labels(module: Any, stored: Mapping[str, Any]) -> int | None:
    """PEFT does not store how many labels its head has, so only the head's weights tell."""
    for key, weight in module.named_parameters():
        head = stored.get(f"base_model.model.{key}", weight)
        if head.shape != weight.shape and len(weight) == module.config.num_labels:
            return len(head)
    return None


def _load_adapters(module: Any, name: str, stored: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """Has PEFT put its layers into `module`, and returns the `PeftModel` around it."""
    import peft

    # If tokens were added before training, the adapters come with a larger embedding than the base has.
    with contextlib.suppress(NotImplementedError):  # a model without tokens
        embedding = module.get_input_embeddings()
        paths = [path for path, layer in module.named_modules(remove_duplicate=False) if layer is embedding]
        keys = [f"base_model.model.{path}.{ending}" for path in paths for ending in ("weight", "base_layer.weight")]
        sizes = [len(stored[key]) for key in keys if key in stored]
        if sizes and sizes[0] != len(embedding.weight):
            with _silently(), torch.random.fork_rng(devices=[]):
                module.resize_token_embeddings(sizes[0])  # without the adapters, a new token is the mean of the old

    config = peft.PeftConfig.from_pretrained(name, **for_hub(options))
    trains = not config.is_prompt_learning  # PEFT refuses to load those for training
    return peft.PeftModel.from_pretrained(module, name, is_trainable=trains, **for_hub(options)).eval()


def weights_not_in_checkpoint(module: Any) -> tuple[str, ...]:
    """The weights that differ from those of the checkpoint that the module names, such as those of a new head.

    A live module may have been trained or resized since it was loaded, so its checkpoint is read again and compared.
    """
    if hasattr(module, NEW_WEIGHTS):
        return getattr(module, NEW_WEIGHTS)
    if not module.name_or_path:  # it was built from a config, so the user must keep it as it is now
        return ()
    weights = module.state_dict()
    options = {"revision": getattr(module.config, "_commit_hash", None) or "main", **getattr(module, _READ_WITH, {})}
    try:
        with _silently(), torch.random.fork_rng(devices=[]):
            original, report = type(module).from_pretrained(
                module.name_or_path,
                config=copy.deepcopy(module.config),
                dtype=module.dtype,
                ignore_mismatched_sizes=True,
                local_files_only=True,
                output_loading_info=True,
                trust_remote_code=False,
                **options,
            )
    except Exception:  # it has moved, so nothing is known to be in it. Only `adapter=True` needs to know.
        return tuple(weights)

    # If adapters lie beside the checkpoint, transformers has wrapped its layers.
    stored = {re.sub(r"\.(base_layer|original_module)\.", ".", key): x for key, x in original.state_dict().items()}
    loaded = stored.keys() - not_loaded(report)
    return tuple(name for name, x in weights.items() if name not in loaded or not torch.equal(stored[name].to(x), x))


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
        transformers.logging.set_verbosity(logging.ERROR)
        transformers.logging.disable_progress_bar()
        yield


def _named_class(auto_class: str | type) -> Any:
    cls = getattr(transformers, auto_class, None) if isinstance(auto_class, str) else auto_class
    is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    if not (is_model or getattr(cls, "__name__", "").startswith("AutoModel")):
        close = closest_names(str(auto_class), [name for name in dir(transformers) if name.startswith("AutoModel")])
        raise InputError(f"`auto_class` must be a model class of transformers, such as {close}, but is {auto_class!r}.")
    return cls


def _class_from_config(name: str, options: Mapping[str, Any]) -> Any:
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        trusts = options["trust_remote_code"]
        config = transformers.AutoConfig.from_pretrained(config or name, trust_remote_code=trusts, **for_hub(options))
    for architecture in config.architectures or ():
        if options["trust_remote_code"]:
            for auto_class, place in getattr(config, "auto_map", {}).items():
                if str(place).endswith(f".{architecture}"):
                    return _named_class(auto_class)
        if hasattr(transformers, architecture):
            return _named_class(architecture)
    return transformers.AutoModel


def image_size(name: str, options: Mapping[str, Any]) -> tuple[int, int] | None:
    """What the repository's image processor gives, which may be smaller than the size in the model's config."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # many repositories do not say
        file = transformers.utils.cached_file(name, transformers.utils.IMAGE_PROCESSOR_NAME, **for_hub(options))
        settings = json.loads(Path(str(file)).read_text())
        size = settings["crop_size" if settings.get("do_center_crop") else "size"]
        return (size, size) if isinstance(size, int) else (size["height"], size["width"])
    return None
