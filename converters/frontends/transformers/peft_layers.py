"""Takes the layers of Hugging Face's PEFT out of a module."""

import collections
import copy
from typing import Any

import numpy as np
import peft
import torch
from packaging.version import Version
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch.utils import _pytree as pytree
from transformers.pytorch_utils import Conv1D

from converters.common.errors import ConversionError, printable
from converters.graph.provenance import SourceAdapter, SourceAdapters

_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def can_split(module: Any) -> bool:
    """It raises for a `PeftModel` of another kind. A module that merely has such layers converts as any other."""
    if isinstance(module, peft.PeftModel):
        refuse_other_kinds(module, "This PeftModel")
        return True
    return isinstance(module, torch.nn.Module) and "peft_config" in vars(module) and not _obstacle(module)


def refuse_other_kinds(module: Any, subject: str) -> None:
    if obstacle := _obstacle(module):
        raise ConversionError(
            printable(
                f"{subject} has {obstacle}, and fusedops has only LoRA, rsLoRA and DoRA. Pass the result of PEFT's "
                "`merge_and_unload()` to `load_model`. To convert PEFT's own layers as they are, call the `PeftModel` "
                "from a `torch.nn.Module` of your own, and pass that with example inputs."
            )
        )


def _obstacle(module: Any) -> str:
    """Names what the model's adapters have that ours cannot express. It is empty if there is nothing."""
    for config in module.peft_config.values():
        if config.peft_type != peft.PeftType.LORA:
            return f"adapters of the type {peft.PeftType(config.peft_type).value}"
        for option in ("lora_bias", "layer_replication", "trainable_token_indices"):
            if getattr(config, option, None):
                return f"LoRA with `{option}`"
    for name, layer in _unwrapped(module).named_modules():
        if isinstance(layer, LoraLayer):
            kinds = [type(variant).__name__ for variant in getattr(layer, "lora_variant", {}).values()]
            if others := [kind for kind in kinds if not kind.startswith("Dora")]:
                return f"LoRA of the kind {others[0]}"
            if len(_active(layer)) > 1:
                return "several active adapters"
            if not (isinstance(layer, ParamWrapper) or _can_be_adapted(layer.get_base_layer())):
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
    # Beside the buffers, a tied adapter keeps views of its factors, which `deepcopy` refuses.
    held = pytree.tree_leaves([vars(layer) for layer in module.modules()])
    plain = copy.deepcopy(module, {id(x): x for x in held if isinstance(x, torch.Tensor)} | shared)
    del plain.peft_config
    if hasattr(plain, "_hf_peft_config_loaded"):
        plain._hf_peft_config_loaded = False

    originals = []
    for name, layer in list(plain.named_modules()):
        if isinstance(layer, ModulesToSaveWrapper):
            kept = layer.original_module
            if active := [key for key in _active(layer) if key in layer.modules_to_save]:
                originals += [(f"{name}.{key}", _copy_of(x)) for key, x in kept.state_dict().items()]
                kept = layer.modules_to_save[active[0]]
                frozen -= set(map(id, kept.parameters()))
            plain.set_submodule(name, kept)

    layers = _take_out_layers(plain)
    weights = dict(plain.named_parameters(remove_duplicate=False))
    adapters = _join_or_untie(plain, weights, layers)
    frozen_names = frozenset(name for name, x in weights.items() if id(x) in frozen)
    biases = [name for name in weights if frozen_names and name.endswith("bias") and name not in frozen_names]
    return plain, SourceAdapters(adapters, frozen_names, tuple(originals), tuple(biases))


def _unwrapped(module: Any) -> Any:
    return module.get_base_model() if isinstance(module, peft.PeftModel) else module


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else layer.active_adapters


def _can_be_adapted(layer: Any) -> bool:
    if type(layer) in _CONVOLUTIONS:
        return layer.groups == 1 and layer.padding_mode == "zeros"
    if isinstance(layer, torch.nn.Embedding):  # PEFT knows of no other change to the rows than this scale
        return type(layer) is torch.nn.Embedding or hasattr(layer, "embed_scale")
    if isinstance(layer, torch.nn.MultiheadAttention):  # earlier versions add the adapter of its `out_proj` twice
        return Version(peft.__version__) >= Version("0.22")
    return isinstance(layer, torch.nn.Linear | Conv1D)


def _take_out_layers(module: Any) -> dict[str, tuple[Any, str]]:
    """Returns those of PEFT's layers that have an effect, each with its adapter's name, by the name of the weight."""
    found = {}
    for path, layer in list(module.named_modules()):
        if not isinstance(layer, LoraLayer):
            continue
        # PEFT's layers may lie in one another, and the outer ones have gone by now.
        path, base = path.replace(".base_layer", ""), layer.get_base_layer()
        module.set_submodule(path, base)
        weight = "in_proj_weight" if isinstance(base, torch.nn.MultiheadAttention) else "weight"
        if not layer.merged and (active := [key for key in _active(layer) if key in layer.r]):
            found[f"{path}.{getattr(layer, 'parameter_name', weight)}"] = layer, active[0]
    return found


def _copy_of(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy().copy()


def _factors(layer: Any, key: str) -> tuple[torch.Tensor, torch.Tensor]:
    if key in layer.lora_embedding_A:
        return layer.lora_embedding_A[key], layer.lora_embedding_B[key]
    return layer.lora_A[key].weight, layer.lora_B[key].weight


def _adapter(layer: Any, key: str) -> SourceAdapter:
    a, b = map(_copy_of, _factors(layer, key))
    alpha = float(layer.scaling[key] * layer.r[key])  # rsLoRA differs only in its scale, so it becomes another `alpha`
    if not isinstance(layer, ParamWrapper):
        magnitude = _copy_of(layer.lora_magnitude_vector[key].weight).ravel() if layer.use_dora.get(key) else None
        dropout = getattr(layer.lora_dropout[key], "p", 0.0)
        a, b = np.moveaxis(a, (0, 1), (-1, -2)), b.reshape(len(b), -1).T
        return SourceAdapter(a, b, alpha, dropout, magnitude)
    if layer.get_param().ndim == 2:
        return SourceAdapter(a.T, b.T, alpha, 0.0, transposed=True)
    # The experts' factors lie side by side: `a` is `[experts * rank, inputs]`, and `b` is `[outputs, rank * experts]`.
    a, b = a.reshape(layer.num_experts, -1, a.shape[1]).mT, b.reshape(len(b), -1, layer.num_experts).T
    return SourceAdapter(a, b, alpha, 0.0, transposed=getattr(layer, "_did_swap_in_out_features", False))


def _join_or_untie(
    module: Any, weights: dict[str, Any], layers: dict[str, tuple[Any, str]]
) -> dict[str, SourceAdapter]:
    """PEFT's adapter reaches the layers that are tied to its own only with `ensure_weight_tying`.

    Then they have one adapter here too. Otherwise each adapted layer gets a weight of its own.
    """
    holders = collections.defaultdict[int, list[str]](list)
    for name, weight in weights.items():
        holders[id(weight)].append(name)
    adapters = {}
    for name, (layer, key) in layers.items():
        tied = holders[id(weights[name])]
        memory = [{x.data_ptr() for x in _factors(*layers[other])} if other in layers else None for other in tied]
        if len(tied) > 1 and all(each == memory[0] for each in memory) and not layer.use_dora.get(key):
            if key in layer.lora_embedding_A:
                adapters[name] = _adapter(layer, key)
            continue
        adapters[name] = _adapter(layer, key)
        if len(tied) > 1:
            path = name.rpartition(".")[0]  # the layer itself may stand at several paths
            others = {id(x): x for x in module.parameters() if x is not weights[name]}
            module.set_submodule(path, copy.deepcopy(module.get_submodule(path), others))
    return adapters
