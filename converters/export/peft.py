"""A model's adapters as the config and the tensors that Hugging Face's PEFT loads."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from flax import nnx
from flax.typing import Dtype

from converters.adapters.from_qwix import has_qwix, unbox_weights
from converters.adapters.layers import Adapter
from converters.adapters.merging import adapters_in, with_merged_adapters
from converters.adapters.uses import is_embedding, is_linear_layer
from converters.common.errors import ConversionError, printable
from converters.common.processes import gather
from converters.common.trees import follow_or_none
from converters.export.baseline import unchanged_weights
from converters.export.configs import config_for, for_todays_code
from converters.export.rounding import for_export
from converters.export.weights import tensors_of_entry
from converters.graph.provenance import Pretrained
from converters.graph.variables import origin_of
from converters.layers import TiedLinear
from converters.layouts.slots import SAME
from converters.model.entries import Entry, entries, names_by_variable, unused_tensors
from converters.model.filters import trainable
from converters.model.interface import GraphModule, attributes_of
from converters.model.sites import Site

_PREFIX = "base_model.model."
_WAY_OUT = "Save the merged model instead, without `adapter=True`."


class Factors(NamedTuple):
    """One adapter of one source tensor, as Flax lays them out."""

    a: np.ndarray
    b: np.ndarray
    alpha: float
    dropout: float
    magnitude: np.ndarray | None
    site: Site
    kind: Literal["layer", "embedding", "parameter"]
    """PEFT adapts a linear layer or a convolution, an embedding, or a parameter of any other module."""

    @property
    def rank(self) -> int:
        return self.b.shape[-2]

    def transposed(self) -> "Factors":
        return self._replace(a=self.b.mT, b=self.a.mT)


def peft_adapter(model: nnx.Module, pretrained: Pretrained, dtype: Dtype | None) -> tuple[dict, dict[str, np.ndarray]]:
    """PEFT starts from the original checkpoint. So a layer whose own weights differ from that is stored whole."""
    model = nnx.clone(model) if has_qwix(model) else model
    unrounded = unbox_weights(model)
    if not (adapters := [adapter for adapter in adapters_in(model).values() if adapter.is_used]):
        raise ConversionError("The model has no adapters. Call `add_lora` first, or save it without `adapter=True`.")
    merged_model = with_merged_adapters(model, lazily=True)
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
    factors, own = _by_source_tensor(model, adapters), entries(model, "torch")
    supplied = unchanged_weights(model, pretrained, unrounded)
    changed = [name for name in merged if name not in supplied]
    tied = [name for name, other in pretrained.tied if {name, other} <= own.keys() and _is_same(own[name], own[other])]
    # A resize in transformers makes tied embeddings one module, which PEFT adapts under only one of its names.
    embeddings = [own[name] for name in tied if not _is_tied_head(model, name)]
    to_merge = [name for name in factors if any(_is_same(own[name], entry) for entry in embeddings)]
    vocabulary = [name for name in _fixed_vocabulary(changed, own, factors, pretrained) if name not in to_merge]
    biases = [name for name in changed if name.endswith("bias") and name not in vocabulary]
    whole = _modules_to_save([name for name in changed if name not in (*vocabulary, *biases)], shapes)

    def is_stored_whole(name: str) -> bool:
        return any(name.startswith(f"{module}.") for module in whole)

    factors = {name: found for name, found in factors.items() if not is_stored_whole(name)}
    biases = [name for name in biases if not is_stored_whole(name)]
    if not factors:
        raise ConversionError(
            "The adapted layers' own weights have been trained too, or differ from the checkpoint for another reason, "
            "or that checkpoint could not be read when the model was converted. To train only the adapters, use "
            f"`wrt=nnx.LoRAParam`. {_WAY_OUT}"
        )

    tensors: dict[str, np.ndarray] = {}
    for name, found in factors.items():
        tensors |= _as_peft_stores(_peft_module(name, factors, list(json.loads(pretrained.shapes))), found, dtype)
    for name in (name for name in (*vocabulary, *biases) if not is_stored_whole(name)):
        tensors |= tensors_of_entry(_in_base_layer(name, factors), own[name], dtype)
    # PEFT wants the whole state dict of each such layer, with what we never use, such as a batch norm's counter.
    for name in filter(is_stored_whole, unused):
        tensors[name] = for_export(name, unused[name].array, unused[name].spec.dtype, dtype)
    for name in filter(is_stored_whole, merged):
        tensors |= tensors_of_entry(name, merged[name], dtype)

    config = _config(factors, merged, pretrained) | {"modules_to_save": whole or None}
    if biases:
        config["bias"] = "lora_only" if all(_in_base_layer(name, factors) != name for name in biases) else "all"
    # PEFT can tie only an output layer without a bias.
    can_tie = not embeddings and not any(f"{_module_of(name)}.bias" in own for name in tied)
    if can_tie and any(name in factors or is_stored_whole(name) for name in tied):
        config["ensure_weight_tying"] = True
    return config, {_PREFIX + name: tensor for name, tensor in tensors.items()}


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_same(first: Entry, second: Entry) -> bool:
    return first.pieces[0].variable is second.pieces[0].variable


def _is_tied_head(model: nnx.Module, tensor_name: str) -> bool:
    return isinstance(follow_or_none(model, tuple(tensor_name.split(".")[:-1])), TiedLinear)


def _fixed_vocabulary(
    changed: list[str], own: dict[str, Entry], adapted: Collection[str], pretrained: Pretrained
) -> list[str]:
    """The tensors with a row for each token that have changed, but are not to be trained. PEFT loads those in place."""
    sizes = json.loads(pretrained.resizable)
    names = {name for setting, axes in sizes.items() if setting != "num_labels" for name, _ in axes if name in changed}
    names = {name for name in names if name in adapted or not trainable((), own[name].pieces[0].variable)}
    for pair in pretrained.tied:  # in PEFT's base, each of the two would overwrite the other
        if names.intersection(pair) and own.keys() >= set(pair):
            first, second = (tensors_of_entry(name, own[name], None)[name] for name in pair)
            names -= set() if np.array_equal(first, second) else set(pair)
    return sorted(names)


def _modules_to_save(changed: list[str], all_names: Collection[str]) -> list[str]:
    """The outermost layers with one of these weights."""
    if outermost := [name for name in changed if not _module_of(name)]:
        raise ConversionError(printable(f"{outermost[0]!r} has changed, and PEFT cannot store it. {_WAY_OUT}"))
    # PEFT takes each name as the end of a path, and wants the weights of all the layers that match.
    endings = tuple(set(map(_module_of, changed)))
    paths = {name[:end] for name in all_names for end, letter in enumerate(name) if letter == "."}
    modules = {path for path in paths if path.endswith(endings)}
    return sorted(module for module in modules if not any(module.startswith(f"{other}.") for other in modules))


def _by_source_tensor(model: nnx.Module, adapters: Collection[Adapter]) -> dict[str, Factors]:
    """Joins the adapters of layers that were cut from one tensor. A part without an adapter gets zeros."""
    found: dict[str, Factors] = {}
    names = names_by_variable(model)
    for adapter in adapters:
        if (origin := origin_of(adapter.site.weight)) is None:
            continue  # a new layer, which is stored whole
        a, b = gather(adapter.a[...]), gather(adapter.b[...])
        for name in names[id(adapter.site.weight)]:  # several, if it is tied or its block stands twice
            joined = found.setdefault(name, _blank(adapter, a, b, origin.part.pieces))
            if not np.array_equal(joined.a, a) or joined.alpha != adapter.alpha:
                message = f"The parts of {name!r} have separate adapters, and PEFT has only one for it. {_WAY_OUT}"
                raise ConversionError(printable(message))
            np.split(joined.b, origin.part.pieces, axis=-1)[origin.part.piece][...] = b
            if adapter.magnitude is not None and joined.magnitude is not None:
                np.split(joined.magnitude, origin.part.pieces)[origin.part.piece][...] = gather(adapter.magnitude[...])
            found[name] = joined._replace(dropout=max(joined.dropout, adapter.dropout))

    for name, factors in found.items():
        if _is_tied_head(model, name):
            found[name] = factors.transposed()._replace(kind="layer")
    return found


def _blank(adapter: Adapter, a: np.ndarray, b: np.ndarray, pieces: int) -> Factors:
    """With zeros for the outputs of all the pieces."""
    site, outputs = adapter.site, b.shape[-1] * pieces
    magnitude = None if adapter.magnitude is None else np.zeros(outputs, b.dtype)
    factors = Factors(a, np.zeros((*b.shape[:-1], outputs), b.dtype), adapter.alpha, 0.0, magnitude, site, "layer")
    if site.is_table or is_embedding(site.owner):
        return factors._replace(kind="embedding")
    if isinstance(site.owner, GraphModule) and not is_linear_layer(site.owner) and site.name != "in_proj_weight":
        return factors._replace(kind="parameter")
    return factors


def _in_base_layer(name: str, factors: Collection[str]) -> str:
    """The name that PEFT has for a tensor, once its layer is in place."""
    adapted, parts = set(map(_module_of, factors)), name.split(".")
    steps = (f"{part}.base_layer" if ".".join(parts[:end]) in adapted else part for end, part in enumerate(parts, 1))
    return ".".join(steps)


def _peft_module(name: str, factors: Mapping[str, Factors], tensors: list[str]) -> str:
    """Where PEFT keeps a tensor's adapter. `tensors` has the names of all, in the source's order."""
    module = _module_of(name)
    if factors[name].kind == "parameter":
        # Each parameter's wrapper goes around those of the module's earlier ones.
        inside = [other for other in tensors if other in factors and other.startswith(f"{module}.")]
        if module and name in inside and all(_module_of(other) == module for other in inside):
            return module + ".base_layer" * len(inside[inside.index(name) + 1 :])
    else:
        # It adapts both projections of `nn.MultiheadAttention`, or neither.
        attention = module.removesuffix(".out_proj")
        projections = {
            f"{attention}.in_proj_weight": attention,
            f"{attention}.out_proj.weight": f"{attention}.base_layer.out_proj",
        }
        if all(projection in factors for projection in projections):
            return projections[name]
        if name.endswith(".weight") and f"{attention}.in_proj_weight" not in tensors:
            return module
    raise ConversionError(printable(f"PEFT cannot adapt {name!r} on its own. {_WAY_OUT}"))


def _as_peft_stores(module: str, factors: Factors, dtype: Dtype | None) -> dict[str, np.ndarray]:
    """Each factor is the weight of a PyTorch layer: outputs first, then inputs, then a convolution's window."""
    if factors.kind == "parameter":
        # PEFT takes the last axis for the inputs, unless the module of a stack says otherwise.
        attributes = attributes_of(factors.site.owner)
        has_inputs_first = factors.a.ndim == 3 and attributes and dict(attributes.values).get("is_transposed")
        factors = factors.transposed() if factors.site.transposed == bool(has_inputs_first) else factors
        a, b = factors.a.mT.reshape(-1, factors.a.shape[-2]), factors.b.T.reshape(factors.b.shape[-1], -1)
    else:
        a = np.moveaxis(factors.a, (-1, -2), (0, 1))
        b = factors.b.T.reshape(*factors.b.T.shape, *[1] * (a.ndim - 2))
    is_table = factors.kind == "embedding"
    names = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
    tensors: dict[str, np.ndarray] = dict(zip(names, (a, b), strict=True))
    if factors.magnitude is not None:
        tensors["lora_magnitude_vector"] = factors.magnitude.reshape((1, -1, *b.shape[2:]) if b.ndim > 2 else -1)
    return {f"{module}.{name}": np.ascontiguousarray(x, dtype) for name, x in tensors.items()}


def _config(factors: dict[str, Factors], merged: dict[str, Entry], pretrained: Pretrained) -> dict[str, Any]:
    parameters = {name: found for name, found in factors.items() if found.kind == "parameter"}
    modules = {_module_of(name): found for name, found in factors.items() if name not in parameters}
    for packed in (_module_of(name) for name in factors if name.endswith(".in_proj_weight")):
        del modules[f"{packed}.out_proj"]
    targets = modules | parameters
    first = next(iter(targets.values()))
    if len({found.magnitude is None for found in factors.values()}) > 1:
        raise ConversionError(f"PEFT cannot store DoRA for some layers and plain LoRA for others. {_WAY_OUT}")
    linear = {name: found.site for name, found in factors.items() if is_linear_layer(found.site.owner)}
    has_conv1d = any(merged[name].pieces[0].layout == SAME and not site.transposed for name, site in linear.items())
    architectures = json.loads(pretrained.config).get("architectures")  # only transformers has them
    config = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # without it, PEFT doubles the adapter of attention's `out_proj`
        "task_type": None,
        "base_model_name_or_path": pretrained.name or None,
        "auto_mapping": architectures and {"base_model_class": architectures[0], "parent_library": "transformers"},
        "inference_mode": True,
        "r": first.rank,
        "lora_alpha": first.alpha,
        "lora_dropout": max(found.dropout for found in targets.values()),
        "use_dora": first.magnitude is not None,
        "rank_pattern": {name: found.rank for name, found in targets.items() if found.rank != first.rank},
        "alpha_pattern": {name: found.alpha for name, found in targets.items() if found.alpha != first.alpha},
        "target_modules": sorted(modules),
        "fan_in_fan_out": has_conv1d,  # GPT-2's linear layer, which has its inputs on the first axis
    }
    # PEFT refuses dropout for a parameter. It matters only if the training goes on there.
    return config | {"target_parameters": sorted(parameters), "lora_dropout": 0.0} if parameters else config
