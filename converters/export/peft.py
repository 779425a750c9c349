"""A model's adapters as the config and the tensors that Hugging Face's PEFT loads."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from flax.typing import Dtype

from converters.adapters.layers import Site
from converters.adapters.merging import Adapter, adapters_in, with_merged_adapters
from converters.adapters.uses import is_linear_layer
from converters.common.errors import ConversionError, printable
from converters.common.processes import gather
from converters.export.baseline import unchanged_weights
from converters.export.configs import config_for, for_todays_code
from converters.export.rounding import for_export
from converters.export.weights import tensors_of_entry
from converters.graph.provenance import Pretrained
from converters.graph.variables import origin_of
from converters.layouts.slots import SAME
from converters.model.entries import Entry, entries, names_by_variable, unused_tensors
from converters.model.interface import GraphModule

_PREFIX = "base_model.model."
_WAY_OUT = "Save the merged model instead, without `adapter=True`."


class Factors(NamedTuple):
    """One adapter of one source tensor, as Flax lays them out."""

    a: np.ndarray
    b: np.ndarray
    alpha: float
    dropout: float
    site: Site


def peft_adapter(model: nnx.Module, pretrained: Pretrained, dtype: Dtype | None) -> tuple[dict, dict[str, np.ndarray]]:
    """PEFT starts from the original checkpoint. So a layer whose own weights differ from that is stored whole."""
    adapters = {id(adapter.site.weight): adapter for adapter in adapters_in(model).values()}
    if not adapters:
        raise ConversionError("The model has no adapters. Call `add_lora` first, or save it without `adapter=True`.")
    merged_model = with_merged_adapters(model)
    merged = {name: entry for name, entry in entries(merged_model, "torch").items() if not entry.is_constant}
    unused = dict(unused_tensors(model, "torch"))
    shapes = {name: tensor.spec.shape for name, tensor in unused.items()}
    shapes |= {name: entry.shape for name, entry in merged.items()}
    # PEFT cannot change the model's structure either. It gets its base from the user, who can build that as before.
    for_todays_code(merged_model, pretrained, may_restack=False)
    config_for(shapes, pretrained._replace(config_shapes="", altered=()))
    if pretrained.checksums == "{}":
        raise ConversionError(
            "The model comes from a folder that an earlier release saved, which does not tell whether its weights had "
            f"been trained. Convert the source again before you add adapters. {_WAY_OUT}"
        )
    whole = _modules_to_save(model, merged, shapes, pretrained)

    def is_stored_whole(name: str) -> bool:
        return any(name.startswith(f"{module}.") for module in whole)

    by_tensor = _by_source_tensor(adapters.values(), names_by_variable(model))
    factors = {name: found for name, found in by_tensor.items() if not is_stored_whole(name)}
    if not factors:
        raise ConversionError(
            "The adapted layers' own weights have been trained too, or differ from the checkpoint for another reason, "
            "or that checkpoint could not be read when the model was converted. To train only the adapters, use "
            f"`wrt=nnx.LoRAParam`. {_WAY_OUT}"
        )

    tensors: dict[str, np.ndarray] = {}
    for name, found in factors.items():
        if isinstance(found.site.owner, GraphModule) and not is_linear_layer(found.site.owner):
            raise ConversionError(printable(f"{name!r} is in no layer that PEFT can adapt. {_WAY_OUT}"))
        tensors |= _as_peft_stores(_peft_module(name, factors, merged), found, dtype)
    # PEFT wants the whole state dict of each such layer, with what we never use, such as a batch norm's counter.
    for name in filter(is_stored_whole, unused):
        tensors[name] = for_export(name, unused[name].array, unused[name].spec.dtype, dtype)
    for name in filter(is_stored_whole, merged):
        tensors |= tensors_of_entry(name, merged[name], dtype)
    return _config(factors, merged, whole, pretrained), {_PREFIX + name: tensor for name, tensor in tensors.items()}


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _modules_to_save(
    model: nnx.Module, merged: dict[str, Entry], all_names: Collection[str], pretrained: Pretrained
) -> list[str]:
    """The outermost layers with a weight that the checkpoint cannot supply."""
    supplied = unchanged_weights(model, pretrained)
    changed = [name for name in merged if name not in supplied]
    if outermost := [name for name in changed if not _module_of(name)]:
        raise ConversionError(printable(f"{outermost[0]!r} has changed, and PEFT cannot store it. {_WAY_OUT}"))
    # PEFT takes each name as the end of a path, and wants the weights of all the layers that match.
    endings = tuple(set(map(_module_of, changed)))
    paths = {name[:end] for name in all_names for end, letter in enumerate(name) if letter == "."}
    modules = {path for path in paths if path.endswith(endings)}
    return sorted(module for module in modules if not any(module.startswith(f"{other}.") for other in modules))


def _by_source_tensor(adapters: Collection[Adapter], names: Mapping[int, list[str]]) -> dict[str, Factors]:
    """Joins the adapters of layers that were cut from one tensor. A part without an adapter gets zeros."""
    found: dict[str, Factors] = {}
    for adapter in adapters:
        if (origin := origin_of(adapter.site.weight)) is None:
            continue  # a new layer, which is stored whole
        a, b = gather(adapter.a[...]), gather(adapter.b[...])
        zeros = np.zeros((adapter.rank, b.shape[1] * origin.part.pieces), b.dtype)
        for name in names[id(adapter.site.weight)]:  # several, if its block stands twice
            joined = found.setdefault(name, Factors(a, zeros, adapter.alpha, adapter.dropout, adapter.site))
            if not np.array_equal(joined.a, a) or joined.alpha != adapter.alpha:
                message = f"The parts of {name!r} have separate adapters, and PEFT has only one for it. {_WAY_OUT}"
                raise ConversionError(printable(message))
            np.split(joined.b, origin.part.pieces, axis=1)[origin.part.piece][...] = b
    return found


def _peft_module(name: str, factors: Collection[str], tensors: Collection[str]) -> str:
    """Where PEFT keeps a tensor's adapter. It adapts both projections of `nn.MultiheadAttention`, or neither."""
    attention = _module_of(name).removesuffix(".out_proj")
    projections = {
        f"{attention}.in_proj_weight": attention,
        f"{attention}.out_proj.weight": f"{attention}.base_layer.out_proj",
    }
    if all(projection in factors for projection in projections):
        return projections[name]
    if not name.endswith(".weight") or f"{attention}.in_proj_weight" in tensors:
        raise ConversionError(printable(f"PEFT cannot adapt {name!r} on its own. {_WAY_OUT}"))
    return _module_of(name)


def _as_peft_stores(module: str, factors: Factors, dtype: Dtype | None) -> dict[str, np.ndarray]:
    """Each factor is the weight of a PyTorch layer: outputs first, then inputs, then a convolution's window."""
    window = factors.a.ndim - 2
    a = np.moveaxis(factors.a, (-1, -2), (0, 1))
    b = factors.b.T.reshape(*factors.b.T.shape, *[1] * window)
    is_embedding = isinstance(factors.site.owner, nnx.Embed)
    names = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
    return {f"{module}.{name}": np.ascontiguousarray(x, dtype) for name, x in zip(names, (a, b), strict=True)}


def _config(
    factors: dict[str, Factors], merged: dict[str, Entry], whole: list[str], pretrained: Pretrained
) -> dict[str, Any]:
    modules = {_module_of(name): found for name, found in factors.items()}
    packed = [_module_of(name) for name in factors if name.endswith(".in_proj_weight")]
    modules = {
        name: found for name, found in modules.items() if name.removesuffix(".out_proj") not in packed or name in packed
    }
    first = next(iter(modules.values()))
    rank = len(first.b)
    linear = {name: found.site for name, found in factors.items() if is_linear_layer(found.site.owner)}
    has_conv1d = any(merged[name].pieces[0].layout == SAME and not site.transposed for name, site in linear.items())
    (architecture,) = json.loads(pretrained.config)["architectures"]
    return {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": pretrained.name or None,
        "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"},
        "inference_mode": True,
        "r": rank,
        "lora_alpha": first.alpha,
        "lora_dropout": max(found.dropout for found in modules.values()),
        "rank_pattern": {name: len(found.b) for name, found in modules.items() if len(found.b) != rank},
        "alpha_pattern": {name: found.alpha for name, found in modules.items() if found.alpha != first.alpha},
        "target_modules": sorted(modules),
        "modules_to_save": whole or None,
        "fan_in_fan_out": has_conv1d,  # GPT-2's linear layer, which has its inputs on the first axis
    }
