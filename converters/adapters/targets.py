"""Chooses the weights that get an adapter."""

import collections
import re
from collections.abc import Collection, Iterator, Sequence

from flax import nnx

from converters.adapters.layers import ADAPTABLE
from converters.adapters.merging import adapters_in
from converters.adapters.output_layers import output_weights
from converters.adapters.uses import is_embedding, is_idle, is_linear_layer, other_readers, products_in
from converters.common.errors import ConversionError, closest_names, printable
from converters.common.ties import members_of
from converters.common.trees import walk
from converters.layers import TiedLinear
from converters.layers.wrappers import Wrapper
from converters.model.entries import names_by_variable
from converters.model.interface import GraphModule, graphs_of
from converters.model.sites import Site

_LAYERS = nnx.Linear | nnx.Conv | nnx.ConvTranspose | nnx.Embed | TiedLinear
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def find_targets(model: nnx.Module, targets: str | Sequence[str] | None) -> list[list[Site]]:
    """The sites of each chosen weight. Only a tied embedding has several."""
    weights = _Weights(model)
    if targets is None or targets == "all-linear":
        excluded = output_weights(model) | weights.tied
        chosen = {key for key in weights.linear if key not in excluded}
        if not chosen:
            raise ConversionError(
                "The model has no linear layers other than its output layer and tied ones. Name the layers to adapt "
                "with `targets=`."
            )
    else:
        targets = [targets] if isinstance(targets, str) else list(targets)
        if not targets:
            raise ValueError("`targets` is empty. Leave it out to adapt all linear layers.")
        chosen = {key for target in targets for key in weights.named(target)}

    in_order = [key for key in weights.sites if key in chosen]
    for key in in_order:
        weights.check(key)
    return [weights.sites[key] for key in in_order]


def sites_of_tensors(model: nnx.Module, names: Collection[str]) -> dict[str, list[Site]]:
    """Where these tensors of the source lie. Those that the model does not use are left out."""
    weights = _Weights(model)
    found: dict[str, list[Site]] = {}
    for key, sites in weights.sites.items():
        if name := next((name for name in weights.tensors[key] if name in names), None):
            weights.check(key)
            found.setdefault(name, []).extend(sites)
    for name in (tensors[0] for key, tensors in weights.tensors.items() if tensors and key in weights.tied):
        if name in names and name not in found:
            message = f"{name!r} cannot get an adapter: the model's code uses it outside a linear layer."
            raise ConversionError(printable(f"{message} Call PEFT's `merge_and_unload`, and convert the result."))
    return found


class _Weights:
    """The weights that could be named, by the id of their Variable, with their names in Flax and in the source."""

    def __init__(self, model: nnx.Module) -> None:
        self.sites: dict[int, list[Site]] = {}
        self.tensors = names_by_variable(model)
        self.names = collections.defaultdict[int, list[str]](list)
        for path, site in _sites(model):
            if site not in (known := self.sites.setdefault(id(site.weight), [])):
                known.append(site)
            self.names[id(site.weight)] += _names(path, site, self.tensors[id(site.weight)])
        for keys, node in nnx.iter_modules(model):  # unlike the source's names, these have a `Sequential`'s "layers"
            if isinstance(node, _LAYERS):
                self.names[id(Site.of_layer(node).weight)].append(".".join(map(str, keys)))
        mixtures = _mixtures(model, self.sites)
        self.linear = [key for key, (site, *_) in self.sites.items() if _is_linear(site) or id(site.owner) in mixtures]
        self.tied = _tied(model, self.sites) | other_readers(model, self.sites)
        self._adapted = {id(adapter.site.weight) for adapter in adapters_in(model).values()}

    def named(self, target: str) -> list[int]:
        """As in PEFT, a target is the end of a name, or a regular expression for all of it."""
        if found := [key for key, names in self.names.items() if any(_matches(target, name) for name in names)]:
            return found
        # Otherwise it may name a block, and then stands for the linear layers inside.
        if found := [key for key in self.linear if any(f".{target}." in f".{name}" for name in self.names[key])]:
            return found
        paths = [names[0] for names in self.names.values()]
        close = closest_names(target, {*paths, *(path.rpartition(".")[2] for path in paths)})
        message = f"`targets` has {target!r}, which names no linear, convolution or embedding layer."
        raise ConversionError(printable(f"{message} The model has {close}."))

    def check(self, key: int) -> None:
        for obstacle in filter(None, (self._obstacle(key, site.owner) for site in self.sites[key])):
            name = [*self.tensors[key], *self.names[key]][0]
            raise ConversionError(printable(f"{name!r} cannot get an adapter: {obstacle}."))

    def _obstacle(self, key: int, layer: nnx.Module) -> str | None:
        if key in self._adapted:
            return "it has one already. Call `merge_lora` first, or name other layers with `targets=`"
        if isinstance(layer, Wrapper):  # int8's is the only other one that a user's model has
            return "it is quantised. Add the adapters to the float model, train them, and then call `quantize`"
        if key in self.tied:
            return "its weight is tied to another layer's, which merging would change too"
        if isinstance(layer, GraphModule):
            return None
        if type(layer) not in ADAPTABLE:
            return f"{type(layer).__name__} layers are not supported"
        if Site.of_layer(layer).weight.ndim != 2 + len(getattr(layer, "kernel_size", ())):
            return "it is a stack of layers. Call `add_lora` on one layer, inside the function that `nnx.vmap` maps"
        if getattr(layer, "feature_group_count", 1) != 1 or getattr(layer, "mask", None) is not None:
            return "grouped and masked convolutions are not supported"
        return None


def _sites(model: nnx.Module) -> Iterator[tuple[str, Site]]:
    """Each with the path of its owner."""
    in_products = collections.defaultdict[int, list[Site]](list)
    for site in products_in(model):
        in_products[id(site.owner)].append(site)
    for prefix, node in walk(model):
        for site in [Site.of_layer(node)] if isinstance(node, _LAYERS) else in_products[id(node)]:
            yield prefix.removesuffix("."), site


def _is_linear(site: Site) -> bool:
    """PyTorch's attention holds its input projections itself. They stay there if it does not become a fused layer."""
    return is_linear_layer(site.owner) or site.name in _PROJECTIONS


def _names(path: str, site: Site, in_source: list[str]) -> list[str]:
    tensors = [f"{path}.{site.name}".lstrip("."), *in_source]
    if isinstance(site.owner, GraphModule) and not (is_linear_layer(site.owner) or is_embedding(site.owner)):
        return tensors  # the module's name stands for the layers in it
    return [path, *tensors, *(name.removesuffix(".weight") for name in tensors)]


def _matches(target: str, name: str) -> bool:
    if name == target or name.endswith(f".{target}"):
        return True
    try:
        return re.fullmatch(target, name) is not None
    except re.error:
        return False


def _mixtures(model: nnx.Module, sites: dict[int, list[Site]]) -> set[int]:
    """The ids of the modules that have stacked experts, and of those beside them, such as their router."""
    experts = {id(site.owner) for site, *_ in sites.values() if site.is_stack and _is_grouped(site.owner)}
    found: set[int] = set()
    for _, module in nnx.iter_modules(model) if experts else ():
        children = {id(child) for child in vars(module).values() if isinstance(child, GraphModule)}
        found |= children if children & experts else set()
    return found | experts


def _is_grouped(module: GraphModule) -> bool:
    return any("grouped_mm" in node.op for graph in graphs_of(module).values() for node in graph.walk())


def _tied(model: nnx.Module, sites: dict[int, list[Site]]) -> set[int]:
    """The Variables that several modules hold or use. One adapter can serve all only if each takes it as a table."""
    modules = (module for _, module in nnx.iter_modules(model) if not is_idle(module))
    holders = collections.Counter(id(value) for module in modules for value in members_of(module).values())
    shared = {key for key, its_sites in sites.items() if max(holders[key], len(its_sites)) > 1}
    return {key for key in shared if sum(site.is_table for site in sites[key]) < max(holders[key], len(sites[key]))}
