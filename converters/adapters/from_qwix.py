"""The way back from a model that Qwix has returned: its adapters as ours, and its weights as floats."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.adapters.layers import Adapter, Factors
from converters.adapters.loose import loose_adapters_of
from converters.common.errors import ConversionError, ConversionWarning, printable
from converters.common.lazy import LazyArray
from converters.common.trees import walk
from converters.layers.qwix_weights import factors_of, is_boxed, is_transposed, is_under_qwix, operator_of, value_of
from converters.layers.wrappers import change_class
from converters.model.interface import GraphModule
from converters.model.runtime.meshes import call_on_auto_axes
from converters.model.sites import Site
from fusedops.kernels.interception import is_lora

_OF_ACTIVATIONS = r"(dot_general|einsum|conv_general_dilated|ragged_dot)\d+_\w+"
_ADDED = re.compile(rf"qwix_\w+|disable_quant_stats_update|\w+_lora_(a|b|einsum_str)|{_OF_ACTIVATIONS}")


def has_qwix(model: nnx.Module) -> bool:
    return any(is_under_qwix(node) for _, node in walk(model))


@contextlib.contextmanager
def without_qwix_dropout(model: nnx.Module) -> Iterator[None]:
    """Qwix's adapters know no eval mode, so their rules change for this block."""
    providers = filter(None, (getattr(type(node), "_qwix_provider", None) for _, node in walk(model)))
    with contextlib.ExitStack() as patches:
        for provider in providers:
            patches.callback(setattr, provider, "_rules", rules := provider._rules)
            provider._rules = [dataclasses.replace(rule, dropout=0.0) if is_lora(rule) else rule for rule in rules]
        yield


def qwix_adapters(model: nnx.Module) -> Iterator[tuple[str, Adapter]]:
    """Each with the path of its weight."""
    providers: dict[str, Any] = {}
    for prefix, node in walk(model):
        if not is_under_qwix(node):
            continue
        if hasattr(type(node), "_qwix_provider"):
            providers[prefix] = type(node)._qwix_provider
        provider = next((each for root, each in providers.items() if prefix.startswith(root)), None)
        for name in vars(node):
            if factors := factors_of(node, name):
                site = Site(node, name, is_transposed(node, name))
                rule = _rule(site, prefix + name, provider)
                yield prefix + name, Adapter(site, *factors, float(rule.alpha), rule.dropout)


def _rule(site: Site, path: str, provider: Any) -> Any:
    self = site.owner  # Qwix takes the nearest variable of this name for the module
    if provider is None:
        cause = "only the whole model that Qwix returned knows its scale. Pass that"
    elif isinstance(self, Factors) or site.name in loose_adapters_of(self):
        cause = "that weight has an adapter from `add_lora` too. Call `merge_lora` before Qwix adds its own"
    elif not isinstance(self, nnx.Linear | nnx.Conv | GraphModule):
        cause = "it is in neither an `nnx.Linear` nor an `nnx.Conv`. Leave that layer out of the rule"
    elif is_lora(rule := provider._get_current_rule_and_op_id(operator_of(self), only_rule=True)[0]):
        return rule
    else:
        cause = "the model's present provider has no `LoraRule` for it. Call `merge_lora` before you change providers"
    raise ConversionError(printable(f"Qwix's adapter for {path!r} cannot be exported or merged: {cause}."))


def unbox_weights(model: nnx.Module) -> list[tuple[nnx.Param, int | None]]:
    """In place, each quantised weight becomes a lazy one in float32.

    Returns those, each with the checksum that it had before it was quantised, if that is known.
    """
    unboxed = []
    for _, module in list(nnx.iter_modules(model)):
        for name, box in list(vars(module).items()):
            if is_boxed(box) and not _ADDED.fullmatch(name):
                metadata = box.array.qvalue.get_metadata()
                value = LazyArray(box.shape, jnp.dtype(jnp.float32), functools.partial(_as_floats, box))
                weight = nnx.Param(value, **{key: metadata[key] for key in metadata.keys() & {"origin"}})
                nnx.Pytree.__setattr__(module, name, weight)
                unboxed.append((weight, metadata.get("checksum")))
    return unboxed


def _as_floats(box: Any) -> Array:
    return call_on_auto_axes(lambda _, box: value_of(box, jnp.float32), nnx.List(), box)


def remove_qwix(module: Any) -> None:
    """Of one module, once its weights are floats and its adapters have been merged."""
    if not is_under_qwix(module):
        return
    if provider := getattr(type(module), "_qwix_provider", None):
        if any(rule.act_qtype for rule in provider._rules):
            message = "Only the weights keep Qwix's rounding. The activations are no longer quantised."
            warnings.warn(message, ConversionWarning, stacklevel=1)
        change_class(module, type(module)._unquantized_type)
    for name in list(filter(_ADDED.fullmatch, vars(module))):
        delattr(module, name)
