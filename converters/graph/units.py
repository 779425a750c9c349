"""A model while it is being converted: a tree of units, whose graphs refer to tensors and units directly."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from converters.common.caveats import Caveat
from converters.graph import nodes
from converters.graph.nodes import Graph
from converters.graph.provenance import Attributes, Source, UnusedTensor
from converters.graph.stacks import Item
from converters.ops.rounding import WeightRounding


@dataclasses.dataclass(eq=False, repr=False)
class Tensor:
    """A stored tensor, in the source's layout. A tied one is one object in several units."""

    name: str
    array: np.ndarray
    kind: Literal["parameter", "buffer", "constant"]
    aliases: tuple[str, ...] = ()
    """Its other names in the source's state dict."""
    is_counter: bool = False
    """It only counts a layer's calls, so that layer can be recovered without it."""
    is_frozen: bool = False
    """It is a parameter that the source does not train."""
    is_loose: bool = False
    """The file does not say which module holds it, so its path is one that the front end has made up."""
    rounding: WeightRounding | None = None
    """How a quantised source rounds it before every use."""

    @property
    def has_path(self) -> bool:
        """Whether it has a place among the source's modules. No pass moves it from there."""
        return self.kind != "constant" and not self.is_loose


def constant(name: str, array: np.ndarray) -> Tensor | nodes.Literal:
    """A scalar or a short list of sizes goes into the graph itself. Anything larger may be a weight."""
    is_sizes = array.ndim == 1 and array.size <= 16 and array.dtype.kind in "iu"
    return nodes.Literal.of(array) if array.ndim == 0 or is_sizes else Tensor(name, array, "constant")


@dataclasses.dataclass(eq=False, repr=False)
class State:
    """An attribute that scripted code assigns to. `get_state` and `set_state` nodes reach it."""

    initial: Any


class Part(NamedTuple):
    """One of `count` equal pieces along `axis`."""

    axis: int = 0
    piece: int = 0
    pieces: int = 1


WHOLE = Part()


class Binding(NamedTuple):
    """Puts a tensor, or a part of one, into a layer or into its child `owner`.

    `slot` is a name in the layout table. Graphs speak ATen, so the names and the layouts are ATen's for any source.
    """

    slot: str
    tensor: Tensor
    owner: str = ""
    part: Part = WHOLE
    inputs_first: bool = False
    """For a linear layer's weight that is `[inputs, outputs]`, where ATen's is `[outputs, inputs]`."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """A Flax layer that is yet to be built. A bias or a scale that no binding fills is left out."""

    cls: type
    arguments: tuple[tuple[str, Any], ...]
    bindings: tuple[Binding, ...]

    @classmethod
    def of(cls, kind: type, /, *bindings: Binding, **arguments: Any) -> "Layer":
        return cls(kind, tuple(arguments.items()), tuple(b for b in bindings if b.tensor is not None))

    @property
    def tensors(self) -> set[Tensor]:
        return {binding.tensor for binding in self.bindings}


Shape = tuple[int | str | None, ...]
"""Each size is a number, a symbol that stands for the same size wherever it occurs, or unknown."""


@dataclasses.dataclass
class AttentionNotes:
    """What the front end and the passes know of the attention in a unit's graphs."""

    dropout_rate: float = 0.0
    """If the graphs were recorded without their dropout."""
    rate_holder: "Unit | None" = None
    """The dropout module from which the source's code takes that rate."""
    why_no_layer: dict[nodes.Target, str] = dataclasses.field(default_factory=dict)
    """By the result of each softmax that did not become part of a `MultiHeadAttention`."""
    calls: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """Those that are no layer: how far each is fused, and why not further."""


@dataclasses.dataclass
class ProgramNotes:
    """What the translation of a Paddle program leaves for the passes."""

    left_out: str = ""
    """The error for what could not be converted. It is raised only if `outputs` needs that part."""
    lengths: Mapping[str, nodes.Ref] = dataclasses.field(default_factory=dict)
    """For each value that holds the rows of padded sequences, their lengths."""


@dataclasses.dataclass(eq=False, repr=False)
class Unit:
    """A module of the source. It has graphs, or a pass has made it a `layer`."""

    kind: str = ""
    """The qualified name of its class."""
    members: dict[str, "Unit | Tensor | State"] = dataclasses.field(default_factory=dict)
    methods: dict[str, Graph] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The source module's plain attributes, where the file has them. Only its front end reads these."""
    is_standard: bool = False
    """The front end vouches that this is one of the framework's own layers. Its code then does what the layer is known
    to do at every size, and whatever surrounds its main operator, such as padding or a transpose, is part of the layer.
    """
    is_list: bool = False
    """It is one of the framework's lists of layers."""
    stack: tuple[Item, ...] | None = None
    """Its layers, if the graphs reach them only through a loop."""
    attributes: Attributes = dataclasses.field(default_factory=Attributes)
    attention: AttentionNotes = dataclasses.field(default_factory=AttentionNotes)
    knows_modes: bool = False
    """Its graphs already follow `train()` and `eval()` just where the source does."""
    shapes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    """The shapes of the values in its graphs, where the file has them."""
    program: ProgramNotes = dataclasses.field(default_factory=ProgramNotes)
    layer: Layer | None = None
    source: Source | None = None
    """Set on the root."""
    caveats: list[Caveat] = dataclasses.field(default_factory=list)
    """Collected on the root."""
    unused: tuple[UnusedTensor, ...] = ()
    """Tensors of the source that no graph reads."""
    _serials: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def class_name(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def tensors(self) -> set[Tensor]:
        """Its own, and those of all units below it."""
        return {member for _, unit in self.walk() for member in unit.members.values() if isinstance(member, Tensor)}

    @property
    def is_frozen(self) -> bool:
        """Freezing a script turns its weights into constants. Elsewhere, a constant is meant to stay one."""
        return not any(tensor.kind == "parameter" for tensor in self.tensors)

    @property
    def children(self) -> dict[str, "Unit"]:
        return {name: member for name, member in self.members.items() if isinstance(member, Unit)}

    def walk(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Unit"]]:
        """This unit and all below it, children first."""
        for name, child in self.children.items():
            yield from child.walk((*path, name))
        yield path, self

    def units(self) -> list["Unit"]:
        """As `walk`, but a unit that is shared comes once."""
        return list(dict.fromkeys(unit for _, unit in self.walk()))

    def adopt(self, name: str, member: "Unit | Tensor | State") -> str:
        """Adds `member` under `name`, numbered if that is taken, and returns the name."""
        self._serials[name] += 1
        unique = name if self._serials[name] == 1 else f"{name}_{self._serials[name] - 1}"
        if unique in self.members or unique in self.methods:
            return self.adopt(name, member)
        self.members[unique] = member
        return unique

    def descend(self, path: list[str]) -> "Unit":
        """The unit at `path`, made if it is not there."""
        unit = self
        for name in path:
            child = unit.members.setdefault(name, Unit(shapes=self.shapes))
            if not isinstance(child, Unit):
                raise ValueError(f"{name!r} names both a tensor and a module")
            unit = child
        return unit

    def calls(self) -> Iterator[nodes.Callee]:
        return (node.args[0] for graph in self.methods.values() for node in graph.walk() if node.op == "call")
