"""`resize_token_embeddings`."""

import dataclasses
import json
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from converters.common.errors import ConversionError, InputError, printable
from converters.common.ties import members_of
from converters.common.trees import walk
from converters.graph.provenance import Pretrained
from converters.layers.wrappers import Wrapper
from converters.model.entries import entries, replace_unused_tensors, unused_tensors
from converters.model.interface import set_source, source_of


def resize_token_embeddings(model: nnx.Module, size: int) -> None:
    """Changes the number of tokens of a model from transformers, in place.

    The embeddings, the output layer and its bias all follow, and tied weights stay tied. So do the loss, `generate`,
    `model.config` and `save_pretrained`. A new token starts as the mean of the old ones, which changes the
    probabilities of those very little. Resize before you add adapters or create an optimizer.

    Args:
      model: a model from `from_pretrained`.
      size: the new number of tokens, such as `len(tokenizer)`. If it is smaller, the last tokens are dropped.

    Raises:
      ConversionError: if the model has no vocabulary, or if one of those layers is adapted or quantised.

    Examples:
      >>> import transformers
      >>> config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
      >>> model = converters.load_model(transformers.GPT2LMHeadModel(config))
      >>> converters.resize_token_embeddings(model, 53)
      >>> model(np.array([[5, 8, 52]])).logits.shape
      (1, 3, 53)
    """
    size, source = operator.index(size), source_of(model)
    resizable = json.loads(source.pretrained.resizable) if source and source.pretrained else {}
    setting = next((name for name, axes in resizable.items() if name.endswith("vocab_size") and axes), None)
    if source is None or source.pretrained is None or setting is None:
        raise ConversionError(
            "`resize_token_embeddings` needs a whole model from transformers that has a vocabulary. A folder that an "
            "earlier release has saved does not record that, so pass it through `save_pretrained` and convert it again."
        )
    config = _config_with(source.pretrained, setting, size)

    # Every new value is made before any is stored, so that an error leaves the model as it was.
    axes, held = dict(resizable[setting]), entries(model, "torch")
    values = {}
    for name in axes.keys() & held.keys():
        (variable, layout, _), *_ = held[name].pieces
        axis = layout.axes[axes[name]] if layout.axes else axes[name]
        values[id(variable)] = variable, axis
    layers = [node for _, node in walk(model) if isinstance(node, nnx.Module) and _holds_any(node, values)]
    _check_plain(model, layers)
    resized = [(variable, _resized_variable(variable, axis, size)) for variable, axis in values.values()]

    for variable, value in resized:
        variable.set_value(value)
    for layer in layers:
        vars(layer).update({name: size for name in ("num_embeddings", "out_features") if name in vars(layer)})
    unused = {name: tensor.array for name, tensor in unused_tensors(model, "torch") if name in axes}
    arrays = {name: np.asarray(_resized(array, axes[name], size, is_trained=True)) for name, array in unused.items()}
    replace_unused_tensors(model, arrays)

    shapes = json.loads(source.pretrained.config_shapes or source.pretrained.shapes)
    shapes |= {name: entry.shape for name, entry in held.items() if id(entry.pieces[0].variable) in values}
    shapes |= {name: array.shape for name, array in arrays.items()}
    pretrained = source.pretrained._replace(config=json.dumps(config), config_shapes=json.dumps(shapes))
    set_source(model, dataclasses.replace(source, pretrained=pretrained))


def _config_with(pretrained: Pretrained, setting: str, size: int) -> dict[str, Any]:
    config = json.loads(pretrained.config)
    part = config["text_config"] if "." in setting else config
    padding = part.get("pad_token_id")
    if size < 1 or (isinstance(padding, int) and size <= padding < part["vocab_size"]):
        raise InputError(f"A vocabulary of {size} tokens is too small. It needs at least {(padding or 0) + 1}.")
    if part.get("share_encoder_decoder_embeddings"):
        part["decoder_vocab_size"] = size
    part["vocab_size"] = size
    return config


def _holds_any(layer: nnx.Module, variables: dict[int, Any]) -> bool:
    return any(id(member) in variables for member in members_of(layer).values())


def _check_plain(model: nnx.Module, layers: list[nnx.Module]) -> None:
    """An adapter and the scales of a quantised layer have a row or a column for each token too."""
    for path, node in walk(model):
        if not any(node is layer for layer in layers):
            continue
        children = [child for child in members_of(node).values() if isinstance(child, nnx.Module)]
        parts = (part for holder in (node, *children) for part in members_of(holder).values())
        if isinstance(node, Wrapper) or any(isinstance(part, nnx.LoRAParam) for part in parts if node is not model):
            raise ConversionError(
                printable(f"`{path.removesuffix('.')}` is adapted or quantised, so it cannot be resized. ")
                + "Call `resize_token_embeddings` first, or `merge_lora` before it."
            )


def _resized_variable(variable: nnx.Variable, axis: int, size: int) -> Array:
    old = variable.get_value()
    if not isinstance(old, jax.Array):
        raise ConversionError("A quantised embedding cannot be resized. Call `resize_token_embeddings` first.")
    new = _resized(old, axis, size, is_trained=isinstance(variable, nnx.Param))
    return jax.device_put(new, old.sharding) if old.committed else new


def _resized(array: Array | np.ndarray, axis: int, size: int, is_trained: bool) -> Array:
    added = size - array.shape[axis]
    if added <= 0:
        return jax.lax.slice_in_dim(array, 0, size, axis=axis)
    mean = jnp.mean(array, axis, jnp.promote_types(array.dtype, jnp.float32), keepdims=True).astype(array.dtype)
    return jnp.concatenate([array, jnp.repeat(mean if is_trained else jnp.zeros_like(mean), added, axis)], axis)
