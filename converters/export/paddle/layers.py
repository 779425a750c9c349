"""Matches a model's layers with its program's operations, and writes what has changed in them."""

import collections
import dataclasses
from typing import Any

import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.common.trees import walk
from converters.export.paddle.editing import AddBias, Shape
from converters.export.paddle.index import RESHAPES, operand_of, result_of
from converters.export.paddle.records import family_of, fixed_settings, own_variables
from converters.export.paddle.shapes import squeezed
from converters.export.paddle.windows import for_operator, window_of
from converters.export.paddle.writer import Writer
from converters.formats.paddle_program import Operation
from converters.frontends.paddle.quantization import is_quantizing
from converters.graph.provenance import SourceLayer
from converters.graph.variables import Origin, origin_of
from converters.layers import Identity
from converters.layouts import module_slots
from converters.model.entries import Entry, entry_by_origin
from converters.model.interface import GraphModule
from fusedops.recurrent import CellParams, Recurrent

_PRODUCTS = ("Linear", "Conv", "ConvTranspose")
_NORMS = ("BatchNorm", "LayerNorm", "GroupNorm", "InstanceNorm")
_RESIZABLE = (*_PRODUCTS, *_NORMS, "Embed", CellParams.__name__)
_LARGEST_EPSILON = 0.001
_OWN_PACKAGES = ("flax.", "fusedops.", "converters.")


def _is_weight(variable: nnx.Variable) -> bool:
    return isinstance(variable, nnx.Param | nnx.BatchStat)


class Layers:
    """Puts the tensors of `model` into a writer, with the changes that its replaced layers need."""

    def __init__(self, model: GraphModule, records: tuple[SourceLayer, ...], writer: Writer) -> None:
        self.writer, self.index = writer, writer.index
        found = [(prefix, node) for prefix, node in walk(model) if isinstance(node, nnx.Module)]
        self.modules = {prefix.removesuffix("."): node for prefix, node in reversed(found)}
        self.products: dict[int, list[Operation]] = {}
        """For each linear layer and convolution, by its id: the operations that multiply by its weight."""
        self.last_operations: dict[int, list[Operation]] = {}
        """Likewise, those that give its results."""
        self._held = collections.defaultdict[str, list[tuple[nnx.Variable, Origin]]](list)

        for record in records:
            try:
                self._match(record)
            except ConversionError as error:
                raise ConversionError(printable(f"Cannot export `{record.path}`: {str(error).rstrip('.')}.")) from None
        self.entries: dict[str, Entry] = {name: entry_by_origin(name, held) for name, held in self._held.items()}

    def _match(self, record: SourceLayer) -> None:
        layer: Any = self.modules.get(record.path)
        names = {role: self.writer.program_name(origin.name) for role, origin in record.origins}
        if not names and (layer is None or (isinstance(layer, Identity) and record.family == "Dropout")):
            return
        if isinstance(layer, Identity) and names:  # such as a batch norm that `quantize` has folded
            return self._take_out(record, names)
        self._check_kind(record, layer)

        variables = dict(own_variables(layer))
        for role, origin in record.origins:
            variable = variables.pop(role, None)
            if names[role] in self.index.program.stored:  # a live layer also has weights that only training reads
                self._hold(record, layer, role, variable, dataclasses.replace(origin, name=names[role], aliases=()))
        new_bias = variables.pop("bias", None) if record.family in _PRODUCTS else None
        if extra := [role for role, variable in variables.items() if _is_weight(variable)]:
            raise ConversionError(f"the program has no place for its `{extra[0]}`")

        if record.family in _PRODUCTS:
            self._write_product(record, layer, names, new_bias)
        elif record.family in _NORMS and "scale" in names:
            self._write_norm(layer, names["scale"])
        elif record.family == "Embed":
            for op in self.index.users(names["embedding"]):
                self.writer.features[result_of(op)] = -1, layer.embedding.shape[1]
        elif isinstance(layer, Recurrent):
            self._write_recurrent(record, layer)

    def _check_kind(self, record: SourceLayer, layer: Any) -> None:
        runs_own_code = callable(layer) and not type(layer).__call__.__module__.startswith(_OWN_PACKAGES)
        if layer is None or family_of(layer) != record.family or runs_own_code:
            found = "gone" if layer is None else f"a {type(layer).__name__}"
            raise ConversionError(
                f"the program has a {record.family} there, and now it is {found}. A layer can only be replaced by one "
                "of its kind. `export_onnx` takes any module"
            )
        settings = dict(fixed_settings(layer))
        for name, value in record.settings:
            if settings.get(name, value) != value:
                raise ConversionError(f"its `{name}` is {settings[name]}, and the program needs {value}")

    def _hold(self, record: SourceLayer, layer: Any, role: str, variable: nnx.Variable | None, origin: Origin) -> None:
        old_shape = self.index.program.variables[origin.name].shape
        if variable is None and role in ("bias", "scale"):  # the new layer does without, so it must change nothing
            size = layer.out_features if record.family in _PRODUCTS else _norm_features(layer)
            variable = nnx.Param(np.full(size, role == "scale", np.float32))
        if variable is None:
            raise ConversionError(f"the program needs its `{role}`")

        layout = origin.layout
        if role == "kernel" and record.family == "ConvTranspose":  # Flax has two layouts for it
            layout = next(slot.layout for slot in module_slots(layer, "paddle") if slot.name == "weight")
        elif layout.shape and variable.ndim == 1:  # such as a bias of [1, features]
            layout = dataclasses.replace(layout, shape=(*layout.shape[:-1], variable.size))
        shape = list(layout.source_shape(variable.shape))
        if origin.part.pieces > 1:
            shape[origin.part.axis] *= origin.part.pieces

        is_resized = None not in old_shape and squeezed(shape) != squeezed(old_shape)
        is_resizable = record.family in _RESIZABLE and origin.part.pieces == 1 and len(shape) == len(old_shape)
        if is_resized and not is_resizable:
            raise ConversionError(f"its `{role}` has the shape {tuple(shape)}, and the program needs {old_shape}")
        if origin.rounding and not getattr(origin_of(variable), "rounding", None):
            self._stop_rounding(origin.name)
        self._held[origin.name].append((variable, dataclasses.replace(origin, layout=layout)))

    def _stop_rounding(self, weight: str) -> None:
        """A new layer in a quantised program has float weights."""
        if not (rounding := list(filter(is_quantizing, self.index.preparing(weight)))):
            raise ConversionError("the program multiplies by its weight in integers, so it cannot be replaced")
        for op in rounding:
            self.writer.bypass(op)

    def _take_out(self, record: SourceLayer, names: dict[str, str]) -> None:
        if record.family not in _NORMS:
            raise ConversionError(f"only a norm can be taken out of the program, and this was a {record.family}")
        for op in self.index.users(next(iter(names.values()))):
            self.writer.bypass(op)

    def _write_product(self, record: SourceLayer, layer: Any, names: dict[str, str], bias: nnx.Variable | None) -> None:
        # A tied weight also has readers that are not this layer.
        products = [
            op for op in self.index.users(names["kernel"]) if "lookup" not in op.type and "embed" not in op.type
        ]
        self.products[id(layer)] = self.last_operations[id(layer)] = products
        if "bias" in names:
            self.last_operations[id(layer)] = self.index.users(names["bias"])
            self._fit_bias_shape(names["bias"], layer.out_features)

        new_bias = None if bias is None else self.writer.new_name(f"{names['kernel'].removesuffix('.w_0')}.b_0")
        if bias is not None and new_bias:
            self._held[new_bias].append((bias, Origin("paddle", new_bias, "float32")))
            if weight := self.writer.structured_names.get(names["kernel"]):
                self.writer.structured_names[new_bias] = f"{weight.removesuffix('weight')}bias"
        for op in products:
            rank = len(self.index.program.variables[result_of(op)].shape)
            is_last = record.family == "Linear" or op.attributes.get("data_format", "").endswith("C")
            self.writer.features[result_of(op)] = -1 if is_last else 1, layer.out_features
            if record.family != "Linear":
                self._write_window(record, layer, op)
            if new_bias:
                self.writer.after(op, AddBias(new_bias, rank - 1 if is_last else 1))

    def _fit_bias_shape(self, bias: str, size: int) -> None:
        """A convolution's bias is reshaped for its sum, perhaps to a fixed number of channels."""
        variables, editor = self.index.program.variables, self.writer.editor
        if squeezed(variables[bias].shape) == squeezed([size]):
            return
        for op in (op for op in self.index.preparing(bias) if op.kind in RESHAPES):
            old: Shape = variables[result_of(op)].shape
            axis = next((axis for axis, each in enumerate(old) if each != 1), self._channel_axis(bias, len(old)))
            self.writer.shapes[result_of(op)] = tuple(size if each == axis else 1 for each in range(len(old)))
            sizes = [-1 if each == axis else 1 for each in range(len(old))]
            if "shape" in op.attributes:
                editor.set_attributes(op, shape=sizes)
            elif op.kind == "reshape":
                editor.set_attributes(self.index.writer(op.inputs[1][0]), value=sizes)

    def _channel_axis(self, bias: str, rank: int) -> int:
        """For a bias of one element, whose shape does not show it."""
        (product,) = self.index.writers[operand_of(self.index.users(bias)[0])]
        return 1 if product.attributes.get("data_format", "C").startswith("NC") else rank - 1

    def _write_window(self, record: SourceLayer, layer: Any, op: Operation) -> None:
        editor, window = self.writer.editor, window_of(layer)
        if repr(window) != record.window:
            editor.set_attributes(op, **for_operator(window, op))
        if repr(window) != record.window or layer.kernel.shape[:-2] != record.kernel_size:
            self.writer.shapes[result_of(op)] = (None,) * len(self.index.program.variables[result_of(op)].shape)
        groups = getattr(layer, "feature_group_count", 1)
        if groups != op.attributes.get("groups", 1):
            editor.set_attributes(op, groups=groups)
        if op.kind == "depthwise_conv2d" and groups != layer.in_features:
            editor.set_kind(op, "conv2d")

    def _write_norm(self, layer: Any, scale: str) -> None:
        attributes = {"epsilon": float(layer.epsilon)}
        if isinstance(layer, nnx.GroupNorm):
            attributes["groups"] = layer.num_groups
        for op in self.index.users(scale):
            if layer.epsilon > max(_LARGEST_EPSILON, op.attributes.get("epsilon", 0)):
                raise ConversionError(f"its `epsilon` is {layer.epsilon}, and Paddle takes at most {_LARGEST_EPSILON}")
            self.writer.editor.set_attributes(op, **attributes)

    def _write_recurrent(self, record: SourceLayer, layer: Recurrent) -> None:
        for op in self.index.users(self.writer.name_at(f"{record.path}.cells.0", "kernel_ih")):
            self.writer.editor.set_attributes(op, input_size=layer.input_size, hidden_size=layer.hidden_size)


def _norm_features(layer: Any) -> int:
    return layer.num_groups * layer.group_size if isinstance(layer, nnx.GroupNorm) else layer.num_features
