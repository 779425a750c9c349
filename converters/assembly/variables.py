"""Makes the Variables for the source's tensors, and decides which of them train."""

import numpy as np
from flax import nnx

from converters.common.trees import nested_map
from converters.graph.dataflow import argument, operator_of
from converters.graph.nodes import Argument, leaves
from converters.graph.units import WHOLE, Part, State, Tensor, Unit
from converters.graph.variables import Buffer, Origin, to_state
from converters.layouts.slots import PAIRS, SAME, Layout
from converters.ops.dtypes import narrow


def _checked(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Refuses integers that JAX cannot hold. Floats stay views of the source, for `placing.py` to copy."""
    return narrow(array, f"The tensor {tensor.name!r}") if array.dtype.kind in "iu" else array


class Variables:
    """There is one Variable for each form of a tensor, so tied weights stay tied."""

    def __init__(self, root: Unit) -> None:
        assert root.source is not None
        self._framework = root.source.framework
        self._is_frozen = root.is_frozen
        self._made: dict[tuple[Tensor, Part, Layout], nnx.Variable] = {}

        self._statistics: set[Argument] = set()
        self._beside_weights: set[Argument] = set()
        for node in (node for unit in root.units() for graph in unit.methods.values() for node in graph.walk()):
            if operator := operator_of(node):
                self._statistics.update(argument(node, name) for name in operator.statistics)
                if operator.weights:
                    # Its inputs count too: a learned query or a learned initial state is passed as one.
                    self._beside_weights.update(leaves(node.args))

    def trains(self, tensor: Tensor) -> bool:
        """Whether a tensor that a layer takes for a weight is one."""
        return tensor.kind == "parameter" or (tensor.kind == "constant" and self._is_frozen)

    def in_form(self, tensor: Tensor, part: Part, layout: Layout, array: np.ndarray, kind: type) -> nnx.Variable:
        """`array` is that part of the tensor, in that layout."""
        if (tensor, part, layout) not in self._made:
            origin = self._origin(tensor, layout, part)
            self._made[tensor, part, layout] = kind(_checked(tensor, array), origin=origin)
        return self._made[tensor, part, layout]

    def as_in_source(self, tensor: Tensor) -> nnx.Variable:
        layout = self.layout_of(tensor)
        array = tensor.array if layout == SAME else layout.to_flax(tensor.array, (*tensor.array.shape, 2))
        return self.in_form(tensor, WHOLE, layout, array, self._kind_of(tensor))

    def layout_of(self, tensor: Tensor) -> Layout:
        """That of a tensor which no layer holds.

        JAX's gradient for a complex number is the conjugate of PyTorch's, so a step against it would climb the loss.
        For a pair of reals the two agree, and PyTorch's optimizers treat a complex weight as such a pair too.
        """
        return PAIRS if np.iscomplexobj(tensor.array) and self._kind_of(tensor) is nnx.Param else SAME

    def exists_as_in_source(self, tensor: Tensor) -> bool:
        return (tensor, WHOLE, SAME) in self._made

    def for_state(self, state: State) -> Buffer:
        arrays = nested_map(lambda x: _checked(x, x.array) if isinstance(x, Tensor) else x, state.initial)
        origin = self._origin(state.initial) if isinstance(state.initial, Tensor) else None
        return Buffer(to_state(arrays), origin=origin)

    def _kind_of(self, tensor: Tensor) -> type[nnx.Variable]:
        if tensor in self._statistics:
            return nnx.BatchStat
        is_integer = tensor.array.dtype.kind in "biu"
        # Of a frozen model's constants, only those that reach an operator with weights were weights once.
        is_weight = tensor.kind == "parameter" or (self.trains(tensor) and tensor in self._beside_weights)
        return nnx.Param if is_weight and not is_integer else Buffer

    def _origin(self, tensor: Tensor, layout: Layout = SAME, part: Part = WHOLE) -> Origin:
        return Origin(
            framework=self._framework,
            name=tensor.name,
            dtype=tensor.array.dtype.name,
            layout=layout,
            part=part,
            aliases=tensor.aliases,
            is_constant=tensor.kind == "constant",
            is_frozen=tensor.is_frozen,
            rounding=tensor.rounding,
        )
