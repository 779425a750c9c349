"""Points a decoding step at the layers and the Variables of the finished model.

The step is one flat graph that the passes never see, so it has no say in the paths of a model's weights. It calls the
model's plain layers, which may therefore be replaced. For every other module it holds a copy of the code.
"""

import collections
import dataclasses
import functools
import itertools
from typing import Any

from flax import nnx

from converters.assembly.linking import attribute_name
from converters.errors import ConversionError
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import Argument, Callee, Items, Node, Ref, leaves, stem, substitute
from converters.graph.units import WHOLE, Part
from converters.interface import GraphModule, kind_of, set_source, source_of
from converters.layouts.slots import SAME, TRANSPOSED, Layout
from converters.provenance import DecodingStep, SourceTensor
from converters.runtime.variables import Member, Origin, Weight, origin_of
from converters.trees import Path, follow, walk
from converters.watching import own_class


def link_decoding_step(model: GraphModule) -> None:
    """For a model that has just been assembled. One that returns other outputs than its logits cannot generate."""
    source = source_of(model)
    if not (source and source.pretrained and (step := source.pretrained.decoding_step)):
        return
    if source.signature.outputs:
        step = None
    elif step.graph:
        try:
            step = _Linker(model).link(step)
        except ConversionError as error:
            step = step._replace(graph=None, modules=(), failure=str(error))
    set_source(model, dataclasses.replace(source, pretrained=source.pretrained._replace(decoding_step=step)))


def replaced_module(model: GraphModule, step: DecodingStep) -> str | None:
    """The path of a module that the step would ignore, because it has the code of the one that was there before."""
    changed = (path for path, description in step.modules if _describe(_at(model, _split(path))) != description)
    return next(changed, None)


def _describe(module: Any) -> str:
    if module is None:
        return ""
    kind = kind_of(module) if isinstance(module, GraphModule) else own_class(module).__name__
    weights = [name for name, member in getattr(module, "__dict__", {}).items() if isinstance(member, nnx.Param)]
    return " ".join([kind, *sorted(weights)])


def _split(path: str) -> Path:
    return tuple(filter(None, path.split(".")))


def _shared_depth(first: Path, second: Path) -> int:
    return sum(first[: depth + 1] == second[: depth + 1] for depth in range(min(len(first), len(second))))


def _at(model: GraphModule, path: Path) -> Any:
    try:
        return follow(model, path)
    except AttributeError:
        return None


class _Linker:
    def __init__(self, model: GraphModule) -> None:
        self._model = model
        self._places = collections.defaultdict[str, list[tuple[Path, Origin]]](list)
        """Where each of the source's tensors lies now, or a part of it."""
        for path, node in walk(model):
            if isinstance(node, nnx.Variable) and (origin := origin_of(node)):
                for name in (origin.name, *origin.aliases):
                    self._places[name].append((_split(path), origin))

    def link(self, step: DecodingStep) -> DecodingStep:
        assert step.graph is not None
        # Values are numbered afresh, so that converting a model twice gives equal graphs and `jit` compiles once.
        serials = itertools.count()
        rename = functools.cache(lambda name: f"{stem(name)}%{next(serials)}" if "%" in name else name)

        def link_leaf(leaf: Argument) -> Argument:
            if isinstance(leaf, SourceTensor):
                return self._read(leaf)
            return Ref(rename(leaf.name)) if isinstance(leaf, Ref) else leaf

        graph = substitute(rewrite(step.graph, self._call_layer), link_leaf, rename)

        # What is left of the modules that ran are those whose code is in the graph.
        called = {leaf.module for leaf in leaves(graph) if isinstance(leaf, Callee)}
        ran = [tuple(map(attribute_name, _split(path))) for path, _ in step.modules]
        called_modules = {id(follow(self._model, path)) for path in called}
        modules = {path: _at(self._model, path) for path in (*ran, *sorted(path[:-1] for path in called)) if path}
        descriptions = tuple(
            (".".join(path), _describe(module))
            for path, module in modules.items()
            if module is not None and id(module) not in called_modules
        )
        return step._replace(graph=graph, modules=descriptions)

    def _find(self, tensor: SourceTensor) -> tuple[list[Path], Origin]:
        """The path of each part, in order. Of the paths of a tied weight, it takes the one nearest to its reader."""
        if tensor.name not in self._places:
            raise ConversionError(f"with a cache it reads `{tensor.name}`, which it does not read without one")
        reader = tuple(map(attribute_name, _split(tensor.reader)))
        nearest_first = sorted(self._places[tensor.name], key=lambda at: -_shared_depth(at[0], reader))
        origin = nearest_first[0][1]
        paths: dict[Part, Path] = {}
        for path, other in nearest_first:
            if (other.layout, other.part.pieces) == (origin.layout, origin.part.pieces):
                paths.setdefault(other.part, path)
        return [paths[part] for part in sorted(paths)], origin

    def _read(self, tensor: SourceTensor) -> Member | Weight:
        paths, origin = self._find(tensor)
        if origin.part == WHOLE and origin.layout == SAME:
            return Member(paths[0])
        return Weight(tuple(paths), origin.layout, origin.part.axis)

    def _call_layer(self, b: Builder, node: Node) -> Argument:
        match node.op, node.args:
            case "linear", [x, weight, *rest]:
                layers = self._layers(nnx.Linear, TRANSPOSED, weight, *rest)
            case "addmm", [bias, x, weight] if not node.kwargs:
                layers = self._layers(nnx.Linear, SAME, weight, bias)
            case "embedding", [weight, x, *_]:
                layers = self._layers(nnx.Embed, SAME, weight)
            case "layer_norm", [x, _, weight, *rest]:
                layers = self._layers(nnx.LayerNorm, SAME, weight, *rest[:1])
            case "rms_norm", [x, _, weight, *_]:
                layers = self._layers(nnx.RMSNorm, SAME, weight)
            case _:
                layers = []
        if not layers and node.op == "addmm" and not node.kwargs:  # in the form to which the executor adds an adapter
            bias, x, weight = node.args
            return b.emit("fusedops.affine", x, weight, bias)
        if not layers:
            return b.add_node(node.replace(op="fusedops.linear_of_few_rows")) if node.op == "linear" else KEEP
        # One projection to queries, keys and values has become three layers.
        results = [b.call(Callee(path), x) for path in layers]
        return results[0] if len(results) == 1 else b.cat(Items(results), -1)

    def _layers(self, cls: type, layout: Layout, weight: Argument, bias: Argument = None) -> list[Path]:
        """The layers of this class that hold just these tensors, if there are any."""
        if not isinstance(weight, SourceTensor) or not isinstance(bias, SourceTensor | None):
            return []
        paths, origin = self._find(weight)
        layers = [path[:-1] for path in paths]
        modules = [follow(self._model, path) for path in layers]
        if origin.layout != layout or not all(isinstance(module, cls) for module in modules):
            return []
        with_bias = [
            path for path, module in zip(layers, modules, strict=True) if getattr(module, "bias", None) is not None
        ]
        holding_the_bias = [path[:-1] for path in self._find(bias)[0]] if bias else []
        return layers if with_bias == holding_the_bias else []
