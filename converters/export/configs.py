"""Makes the config of a model from Hugging Face describe the model as it is now, or says why it cannot."""

import collections
import functools
import importlib.util
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.caveats import listed
from converters.common.errors import ConversionError, ConversionWarning, printable
from converters.common.frameworks import Library
from converters.common.lazy import LazyArray
from converters.export.rounding import fits_in
from converters.export.structure import changes_in
from converters.graph.provenance import Pretrained

Config = dict[str, Any]

_MAY_CHANGE = {
    "peft": "the values of the weights",
    "transformers": "the number of labels, that of the tokens in all layers, and the number and order of the blocks",
    "timm": "the number of classes, which a model without a head gets from `num_classes=` in `from_pretrained`,",
    "diffusers": "the number of channels of the input and of the output",
}
_WAY_OUT = "Keep this model with `save_model`, or load `export_weights` into a PyTorch model with the same changes."


def for_todays_code(model: nnx.Module, pretrained: Pretrained, may_restack: bool = True) -> Pretrained:
    """Follows a stack of blocks whose length or order has changed. It refuses any other change to the model's code."""
    changes = changes_in(model, json.loads(pretrained.roles))
    if changes.replaced:
        raise _misfit(changes.replaced, pretrained.library)
    if changes.ported:
        paths = listed([f"`{path}`" for path in changes.ported])
        loss = f"{pretrained.library} runs its own code there, without your changes"
        message = f"Only the weights of {paths} are saved. {loss}."
        warnings.warn(printable(message), ConversionWarning, stacklevel=3)
    if not changes.orders:
        return pretrained
    if not may_restack:
        reason = "PEFT puts adapters on the original blocks. Save the merged model instead, without `adapter=True`"
    elif pretrained.library != "transformers":
        reason = "only a config of transformers can"
    elif not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        reason = "finding the new config needs transformers and PyTorch"
    else:
        from converters.frontends.transformers.restacking import restacked

        try:
            return restacked(pretrained, changes.orders)
        except ConversionError as error:
            reason = str(error).removesuffix(".")
    stacks = listed([f"`{path}`" for path in changes.orders])
    message = f"The layers in {stacks} have changed in number or order, and the config cannot follow: {reason}."
    raise ConversionError(printable(f"{message} {_WAY_OUT}"))


def config_for(shapes: Mapping[str, tuple[int, ...]], pretrained: Pretrained) -> Config:
    """Follows a new number of labels, tokens or channels. It refuses any other change to the shapes of the weights."""
    config = json.loads(pretrained.config)
    expected = json.loads(pretrained.config_shapes or pretrained.shapes)
    if any(".base_layer." in name for name in shapes):
        raise ConversionError(
            f"This model was converted with PEFT's own layers in it, which {pretrained.library} cannot load. Call "
            f"PEFT's `merge_and_unload` before you convert it. {_WAY_OUT}"
        )

    for setting, all_axes in json.loads(pretrained.resizable).items():
        axes = [(name, axis) for name, axis in all_axes if name in expected]
        sizes = {shapes[name][axis] for name, axis in axes if len(shapes.get(name, ())) > axis}
        if len(sizes) != 1 or sizes == {expected[name][axis] for name, axis in axes}:
            continue
        (size,) = sizes
        part, _, key = setting.rpartition(".")
        (config[part] if part else config).update(_labels(size) if key == "num_labels" else {key: size})
        for name, axis in axes:
            expected[name][axis] = size
        if pretrained.library == "timm":
            _set_classes(config, size)

    actual = {name: list(shape) for name, shape in shapes.items()}
    misfits = [name for name in actual | expected if actual.get(name) != expected.get(name)]
    # A new batch norm has no count of batches, and transformers needs none.
    misfits = [name for name in misfits if not name.endswith(".num_batches_tracked")]
    if changed := misfits or pretrained.altered:
        raise _misfit(changed, pretrained.library)
    return config


def _misfit(paths: Sequence[str], library: Library) -> ConversionError:
    names = listed([f"`{path}`" if path else "the model's own code" for path in paths])
    return ConversionError(
        printable(
            f"An edit has changed {names}, so the weights no longer fit the config, and {library} would build "
            f"another model. Only {_MAY_CHANGE[library]} may change. {_WAY_OUT}"
        )
    )


def _set_classes(config: Config, count: int) -> None:
    """timm has their number in three places, and their names in two."""
    set_everywhere(config, "num_classes", count)
    for part in (config, config.get("pretrained_cfg", {})):
        part.pop("label_names", None)
        part.pop("label_descriptions", None)


def _labels(count: int) -> Config:
    """transformers counts the labels by their names."""
    names = {index: f"LABEL_{index}" for index in range(count)}
    return {"id2label": names, "label2id": {name: index for index, name in names.items()}}


def set_everywhere(config: Config, key: str, value: Any) -> None:
    """Sets it in the config, and in each config of a part that has it, such as `text_config`."""
    config[key] = value
    for part in config.values():
        if isinstance(part, dict) and key in part:
            set_everywhere(part, key, value)


def reader_dtype(tensors: Mapping[str, LazyArray]) -> str:
    """transformers casts all weights to the config's dtype. This is the commonest one, unless that would round some."""
    floats = [tensor for tensor in tensors.values() if jnp.issubdtype(tensor.dtype, jnp.floating)]
    sizes = collections.Counter[np.dtype]()
    for tensor in floats:
        sizes[tensor.dtype] += tensor.size
    commonest = max(sizes, key=sizes.__getitem__)
    if all(fits_in(tensor, commonest) for tensor in floats):
        return commonest.name
    return functools.reduce(jnp.promote_types, sizes).name
