"""Shows Qwix each of a model's weights, before the first call that it makes.

Qwix changes a module when it sees a product with one of its weights. In the call itself that would miss the weights
that no layer holds, such as stacked experts, and the changes to the copies that run inside a trace or on a mesh.
"""

import collections
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from converters.common.caveats import listed
from converters.common.checksums import checksum
from converters.common.errors import ConversionWarning, InputError, printable
from converters.common.ties import members_of
from converters.common.trees import walk
from converters.layers import PaddedConv
from converters.layers.qwix_weights import is_being_set_up, is_boxed, is_changed, is_under_qwix, rule_of
from converters.layers.wrappers import stand_in
from converters.model.interface import GraphModule, graphs_of, source_of
from converters.model.runtime.meshes import call_on_auto_axes
from converters.model.sites import Site, product_of
from fusedops import Conv, Linear
from fusedops.kernels.interception import can_convolve, shown

_LAYERS = (nnx.Linear, Linear, nnx.Conv, Conv, PaddedConv)


def prepare_for_qwix(module: GraphModule, is_running: bool) -> None:
    """Call it before each call of a module that Qwix has marked. `is_running` tells whether Qwix sees this call."""
    layers = (node for _, node in walk(module) if is_under_qwix(node))
    if not is_running and any(is_changed(layer, name) for layer in layers for name in vars(layer)):
        raise InputError(
            "Qwix's weights and adapters work only within a call of the whole model that Qwix returned. Call that, or "
            "use `merge_lora` to get a plain model."
        )
    if not (is_running and is_being_set_up(module)):
        return
    source, left_out = source_of(module), []
    for site in _sites(module):
        rule = rule_of(site.owner) if is_under_qwix(site.owner) else None
        if rule is None or rule.act_static_scale:  # such a scale comes from the inputs of the call itself
            continue
        if isinstance(site.owner, nnx.Conv) and not can_convolve(rule, site.owner.feature_group_count):
            left_out.append(_name(site))
        else:
            _offer(site, keeps_checksum=bool(source and source.pretrained))
    if left_out:
        message = (
            f"Qwix leaves {listed(left_out)} unchanged. It quantises a convolution only if `act_qtype` equals "
            '`weight_qtype`, and cannot adapt a grouped one. With `op_names=["dot_general"]`, a rule leaves them out.'
        )
        warnings.warn(printable(message), ConversionWarning, stacklevel=1)


def _sites(model: GraphModule) -> list[Site]:
    modules = [module for _, module in nnx.iter_modules(model)]
    holders = collections.Counter(id(member) for module in modules for member in members_of(module).values())
    sites = []
    for module in modules:
        is_plain = getattr(type(module), "inner_class", type(module)) in _LAYERS and "input_range" not in vars(module)
        if is_plain and (site := Site.of_layer(module)).weight.ndim == 2 + len(getattr(module, "kernel_size", ())):
            sites.append(site)
        products = (product_of(module, node, graph) for graph in graphs_of(module).values() for node in graph.walk())
        loose = (product.site for product in products if product and not product.site.is_table)
        sites += [site for site in loose if holders[id(site.weight)] == 1]
    return list({(id(site.owner), site.name): site for site in sites}.values())


def _offer(site: Site, keeps_checksum: bool) -> None:
    def multiply_on_copy(owner: nnx.Module, weight: Any) -> dict[str, Any]:
        copy = stand_in(owner, {})
        _multiply(copy, site, weight)
        return {name: x for name, x in vars(copy).items() if name in names and x is not vars(owner).get(name)}

    names = site.name, f"{site.name}_lora_a", f"{site.name}_lora_b"
    weight = site.weight[...] if is_boxed(site.weight) else site.weight.get_value()
    if site.transposed:
        site.owner.qwix_transposed = frozenset({*vars(site.owner).get("qwix_transposed", ()), site.name})
    with shown():
        new = call_on_auto_axes(multiply_on_copy, site.owner, weight)  # Qwix cannot reshape on Explicit axes
    if site.name in new and not isinstance(site.owner, GraphModule):
        _check_rank(site, [new[name].shape for name in names if name in new])
    for name, member in new.items():
        setattr(site.owner, name, member)
    if keeps_checksum and site.name in new and not isinstance(weight, jax.core.Tracer):
        with jax.ensure_compile_time_eval():  # by this an export of adapters can still tell whether it was trained
            site.weight.array.qvalue.set_metadata(checksum=checksum(weight))


def _check_rank(site: Site, shapes: list[tuple[int, ...]]) -> None:
    """Qwix knows a quantised weight only by its shape, and skips the adapter if one of its factors has that too."""
    if shapes[0] in shapes[1:]:
        message = f"Qwix will not use the adapter of {_name(site)}, whose rank is one of the layer's sizes."
        warnings.warn(printable(f"{message} Choose another rank."), ConversionWarning, stacklevel=1)


def _name(site: Site) -> str:
    return f"`{'.'.join(map(str, site.owner.qwix_path))}`"


def _multiply(self: Any, site: Site, weight: Any) -> None:
    """One product of zeros and the weight. Qwix takes the nearest variable named `self` for the module."""
    if not (isinstance(self, GraphModule) or is_boxed(weight)):
        weight = weight.astype(self.dtype or weight.dtype)  # as the layer passes it
    *leading, inputs, _ = site.ordered(weight.shape)
    if isinstance(self, nnx.Conv):
        groups, window = self.feature_group_count, "DHW"[-len(leading) :]
        layout = f"N{window}C", f"{window}IO", f"N{window}C"
        x = jnp.zeros((1, *leading, inputs * groups), weight.dtype)
        lax.conv_general_dilated(x, weight, (1,) * len(leading), "VALID", None, None, layout, groups)
    else:
        x, experts = jnp.zeros((*leading, 1, inputs), weight.dtype), tuple(range(len(leading)))
        summed = (x.ndim - 1,), (weight.ndim - (1 if site.transposed else 2),)
        lax.dot_general(x, weight, (summed, (experts, experts)))
