"""What a block can change outside itself: tensors, lists, buffers, and the statistics and random streams of layers.

JAX's control flow takes only pure functions. So a block is traced once on trial, to see what it changes, and that is
then passed in and out with its other values. Every trace leaves the surroundings as it found them.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from converters.common.trees import follow, walk
from converters.graph.nodes import Node, leaves, reads
from converters.graph.variables import Member
from converters.model.interface import GraphModule, graphs_of
from converters.model.runtime.control.forms import form_of, is_same, leaves_of
from converters.model.runtime.control.lists import GrowingList, Row
from converters.model.runtime.control.numbers import NeedsValue
from converters.model.runtime.handles import Handle
from converters.model.runtime.masks import is_mask

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

Container = list | dict


class Surroundings:
    def __init__(self, frame: "Frame", node: Node, more: Any = ()) -> None:
        """`more` holds values that the node's blocks can reach by other ways than by name."""
        self.frame, run = frame, frame.run
        self._tensors: dict[int, Handle] = {}
        self._containers: dict[int, tuple[Container, Container]] = {}
        """Each list or dict, and a copy of what it holds."""

        buffers = _open_buffers(frame)
        self._find(tuple(frame.values.get(name) for name in reads(tuple(node.blocks))))
        self._find((more, run.opened, run.taps))
        self._states = {key: dict(vars(handle)) for key, handle in self._tensors.items()}

        # Flax lets a Variable change only in the trace that made it, so each trace gets copies of the layers' own.
        def is_layer_state(path: Any, variable: Any) -> bool:
            return isinstance(variable, nnx.Variable) and not (
                isinstance(variable, nnx.Param) or id(variable) in buffers
            )

        parts: Any = nnx.split(frame.module, is_layer_state, ...)
        self._graphdef, self._layer_state, self._shared = parts
        self._variables = _variables(self._layer_state)
        self._copies = self._variables

        self.written: dict[int, Handle] = {}
        """The tensors that were written to in place."""
        self.assigned: list[tuple[Container, Any]] = []
        """The places in lists and dicts that got another item."""
        self.updated: list[int] = []
        """Which of the layers' Variables changed."""

    def _find(self, value: Any) -> None:
        if isinstance(value, GrowingList):
            value = value.items
        if isinstance(value, Handle):
            if not (isinstance(value.deferred, Row) or is_mask(value)):
                value.stored()  # if a block were the first to compute it, it would not outlive that trace
            self._tensors |= {id(handle): handle for handle in value.lineage()}
        elif isinstance(value, tuple | list | dict) and id(value) not in self._containers:
            if not isinstance(value, tuple):
                self._containers[id(value)] = value, copy.copy(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._find(item)

    def owns(self, value: Any) -> bool:
        """Whether `value` is a tensor from outside the block, or a view of one."""
        return isinstance(value, Handle) and id(value.lineage()[-1]) in self._tensors

    def has(self, handle: Handle) -> bool:
        """Whether this very tensor is from outside the block."""
        return id(handle) in self._tensors

    def items(self) -> list[Any]:
        """What the places in `assigned` hold."""
        return [container[key] for container, key in self.assigned]

    def arrays(self) -> tuple[list[Any], list[Any]]:
        """What the tensors in `written` and the Variables in `updated` hold."""
        tensors = [jnp.asarray(handle.read(), form_of(handle).dtype) for handle in self.written.values()]  # type: ignore[union-attr]
        return tensors, [self._copies[index].get_value() for index in self.updated]

    def put(self, items: list[Any], arrays: tuple[list[Any], list[Any]]) -> None:
        for (container, key), item in zip(self.assigned, items, strict=True):
            container[key] = item
        for handle, array in zip(self.written.values(), arrays[0], strict=True):
            handle.write(Handle(array))
        for index, value in zip(self.updated, arrays[1], strict=True):
            self._copies[index].set_value(value)

    @contextlib.contextmanager
    def traced(self) -> Iterator["Frame"]:
        """A frame in which to trace a block. Whatever the block does is undone afterwards."""
        run = self.frame.run
        with_gradients = run.with_gradients
        layer_state = jax.tree.map(lambda leaf: leaf, self._layer_state)
        module = nnx.merge(self._graphdef, layer_state, self._shared)
        self._copies = _variables(layer_state)
        try:
            yield self.frame.fork(module)
        finally:
            run.with_gradients = with_gradients
            self._copies = self._variables
            for key, handle in self._tensors.items():
                vars(handle).update(self._states[key])
            for container, before in self._containers.values():
                _refill(container, before)

    def note_changes(self) -> bool:
        """Called at the end of a block. Returns whether it changed anything that had not been noted."""
        known = len(self.written), len(self.assigned), len(self.updated)
        for key, handle in self._tensors.items():
            if handle.has_changed_from(self._states[key]):
                self.written[key] = handle
        noted = {(id(container), key) for container, key in self.assigned}
        for container, before in self._containers.values():
            keys = self._keys(container, before)
            changed = [key for key in keys if not is_same(container[key], before[key])]
            self.assigned += [(container, key) for key in changed if (id(container), key) not in noted]
        for index, (variable, its_copy) in enumerate(zip(self._variables, self._copies, strict=True)):
            old, new = jax.tree.leaves(variable), jax.tree.leaves(its_copy)
            if index not in self.updated and list(map(id, old)) != list(map(id, new)):
                self.updated.append(index)
        return known != (len(self.written), len(self.assigned), len(self.updated))

    def _keys(self, container: Container, before: Container) -> list[Any]:
        keys = list(before) if isinstance(before, dict) else list(range(len(before)))
        if container is self.frame.run.opened:  # the weights that the block read have joined the buffers
            return keys
        if container is self.frame.run.taps and len(container) != len(before):
            raise NeedsValue("whether one of the `outputs` is computed depends on a tensor's value")
        if len(container) != len(before) or (isinstance(container, dict) and list(container) != keys):
            raise NeedsValue("the length of a list depends on a tensor's value")
        return keys

    def holds_written(self, nest: Any) -> bool:
        """Whether a tensor in `nest` shares its memory with one from outside that the block writes to."""
        tensors = [leaf for leaf in leaves_of(nest) if isinstance(leaf, Handle)]
        return any(id(tensor.lineage()[-1]) in self.written for tensor in tensors)


def _refill(container: Container, contents: Container) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)


def _variables(state: Any) -> list[nnx.Variable]:
    return jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _open_buffers(frame: "Frame") -> set[int]:
    """Opens the buffers that graphs below `frame` name, so that a block's writes to them are writes to tensors."""
    opened = set()
    for _, module in walk(frame.module):
        if not isinstance(module, GraphModule):
            continue
        paths = {leaf.path for leaf in leaves(tuple(graphs_of(module).values())) if isinstance(leaf, Member)}
        for path in sorted(paths):
            with contextlib.suppress(AttributeError):  # the user has removed it; the block says so if it needs it
                variable = follow(module, path)
                if not isinstance(variable, nnx.Param):
                    frame.run.open(variable, None)
                    opened.add(id(variable))
    return opened
