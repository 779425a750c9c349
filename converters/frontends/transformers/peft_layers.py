"""Takes the layers of Hugging Face's PEFT out of a model of transformers."""

import collections
import copy
from typing import Any

import numpy as np
import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from converters.graph.provenance import SourceAdapter, SourceAdapters

_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def can_split(module: Any) -> bool:
    return isinstance(_unwrapped(module), PreTrainedModel) and hasattr(module, "peft_config") and not obstacle(module)


def obstacle(module: Any) -> str:
    """Names what the model's adapters have that ours cannot express. It is empty if there is nothing."""
    for config in module.peft_config.values():
        if config.peft_type != peft.PeftType.LORA:
            return f"adapters of the type {peft.PeftType(config.peft_type).value}"
        for option in ("use_dora", "lora_bias", "layer_replication", "target_parameters", "trainable_token_indices"):
            if getattr(config, option, None):
                return f"LoRA with `{option}`"
    for name, layer in _unwrapped(module).named_modules():
        if isinstance(layer, LoraLayer):
            if variants := list(getattr(layer, "lora_variant", {}).values()):
                return f"LoRA of the kind {type(variants[0]).__name__}"
            if len(_active(layer)) > 1:
                return "several active adapters"
            if not _can_be_adapted(layer.get_base_layer()):
                return f"LoRA on {name!r}, a {type(layer.get_base_layer()).__name__}"
        elif isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper) and type(layer) is not ModulesToSaveWrapper:
            return f"a {type(layer).__name__} at {name!r}"
    return ""


def split(module: Any) -> tuple[Any, SourceAdapters]:
    """Returns a copy without PEFT's layers, which shares the weights' memory, and the adapters that it had."""
    module = _unwrapped(module)
    # In the copy every weight trains. Otherwise the conversion would warn that nothing is left to train.
    shared = {id(x): torch.nn.Parameter(x.data, x.is_floating_point()) for x in module.parameters()}
    frozen = {id(shared[id(x)]) for x in module.parameters() if not x.requires_grad}
    plain = copy.deepcopy(module, shared | {id(buffer): buffer for buffer in module.buffers()})
    del plain.peft_config
    plain._hf_peft_config_loaded = False

    for name, layer in list(plain.named_modules()):
        if isinstance(layer, ModulesToSaveWrapper):
            kept = layer.original_module
            if active := [key for key in _active(layer) if key in layer.modules_to_save]:
                kept = layer.modules_to_save[active[0]]
                frozen -= set(map(id, kept.parameters()))
            plain.set_submodule(name, kept)

    adapters = {}
    for name, layer in list(plain.named_modules()):
        if isinstance(layer, LoraLayer):
            plain.set_submodule(name, layer.get_base_layer())
            if not layer.merged and (active := [key for key in _active(layer) if key in layer.r]):
                adapters[f"{name}.weight"] = _adapter(layer, active[0])

    weights = dict(plain.named_parameters(remove_duplicate=False))
    _untie(plain, weights, adapters)
    return plain, SourceAdapters(adapters, frozenset(name for name, x in weights.items() if id(x) in frozen))


def _unwrapped(module: Any) -> Any:
    return module.get_base_model() if isinstance(module, peft.PeftModel) else module


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else layer.active_adapters


def _can_be_adapted(layer: Any) -> bool:
    if type(layer) in _CONVOLUTIONS:
        return layer.groups == 1 and layer.padding_mode == "zeros"
    return isinstance(layer, torch.nn.Linear | Conv1D) or type(layer) is torch.nn.Embedding


def _adapter(layer: Any, key: str) -> SourceAdapter:
    if key in layer.lora_embedding_A:
        factors, dropout = (layer.lora_embedding_A[key], layer.lora_embedding_B[key]), 0.0
    else:
        factors = (layer.lora_A[key].weight, layer.lora_B[key].weight)
        dropout = getattr(layer.lora_dropout[key], "p", 0.0)
    a, b = (factor.detach().float().cpu().numpy().copy() for factor in factors)
    # rsLoRA differs only in its scale, so it becomes another `alpha`.
    alpha = float(layer.scaling[key] * len(a))
    return SourceAdapter(np.moveaxis(a, (0, 1), (-1, -2)), b.reshape(len(b), -1).T, alpha, dropout)


def _untie(module: Any, weights: dict[str, Any], adapters: dict[str, SourceAdapter]) -> None:
    """Gives each adapted layer a weight of its own. PEFT's adapter does not reach the layers that are tied to it."""
    holders = collections.Counter(map(id, weights.values()))
    for name in adapters:
        if holders[id(weights[name])] > 1:
            module.get_submodule(name.removesuffix(".weight")).weight = copy.deepcopy(weights[name])
