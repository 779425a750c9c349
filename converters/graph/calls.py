"""One recorded run of a model, as a tree of its modules' calls. `outlining.py` makes a graph for each unit of it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from converters.graph.nodes import Argument, Graph, Node, names, reads


@dataclasses.dataclass(frozen=True)
class Interface:
    """What a module was called with and what it returned, nested as in the source."""

    parameters: tuple[str, ...]
    """The names of all that it takes, with those that can be given by position first."""
    defaults: Mapping[str, Argument]
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument]
    result: Argument = None

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.args, *self.kwargs.values()

    def with_arguments(self, values: Sequence[Argument]) -> "Interface":
        """`values` take the place of `arguments`."""
        count = len(self.args)
        kwargs = dict(zip(self.kwargs, values[count:], strict=True))
        return dataclasses.replace(self, args=tuple(values[:count]), kwargs=kwargs)

    def with_result(self, result: Argument) -> "Interface":
        return dataclasses.replace(self, result=result)


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a module. Names are unique across the whole tree, so any step may read any earlier value."""

    path: str
    kind: str
    steps: list["Step"] = dataclasses.field(default_factory=list)
    interface: Interface | None = None
    """Only the capture of a live module records this."""


@dataclasses.dataclass(eq=False)
class Fork:
    """Steps that differ between the modes.

    It becomes the node `by_mode(in_eval, in_training)`, which runs one block as the module's `deterministic` says.
    """

    in_eval: list["Step"] = dataclasses.field(default_factory=list)
    in_training: list["Step"] = dataclasses.field(default_factory=list)
    choices: dict[str, tuple[Argument, Argument]] = dataclasses.field(default_factory=dict)
    """The names by which later steps read its results, each with its value in eval mode and in training."""


Step = Node | Call | Fork


def nodes_in(steps: Sequence[Step], with_training: bool = True) -> Iterator[Node]:
    """In order. Each choice of a fork comes as a node that reads its values."""
    for step in steps:
        if isinstance(step, Node):
            yield step
        elif isinstance(step, Call):
            yield from nodes_in(step.steps, with_training)
        else:
            yield from nodes_in(step.in_eval + step.in_training * with_training, with_training)
            for name, values in step.choices.items():
                yield Node("identity", values if with_training else values[:1], {}, name)


def calls_in(steps: Sequence[Step], with_training: bool = True) -> Iterator[Call]:
    for step in steps:
        if isinstance(step, Call):
            yield step
            yield from calls_in(step.steps, with_training)
        elif isinstance(step, Fork):
            yield from calls_in(step.in_eval + step.in_training * with_training, with_training)


def defined_names(nodes: Sequence[Node]) -> list[str]:
    """In order, with those inside blocks."""
    found = []
    for node in Graph((), tuple(nodes), None).walk():
        found += [*names(node.target), *(name for block in node.blocks for name in block.inputs)]
    return found


def free_names(nodes: Sequence[Node], output: Argument = ()) -> list[str]:
    """The names that are read and not made, in the order of first use."""
    made = set(defined_names(nodes))
    return [name for name in dict.fromkeys(reads((*nodes, output))) if name not in made]
