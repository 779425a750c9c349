"""The tree of modules in a TorchScript file, and which of their attributes the code changes."""

import ast
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from converters.common.errors import ConversionError
from converters.common.trees import nested_map
from converters.formats import pickles, torch_objects, torch_packed
from converters.formats.torchscript import Class, Script, attribute_name
from converters.frontends.torch.shared import Tensors
from converters.graph.units import State, Tensor, Unit
from converters.ops.python import MUTATORS
from converters.ops.rounding import WeightRounding, as_bytes

MAX_MODULES = 100_000


@dataclasses.dataclass(eq=False)
class Module:
    unit: Unit
    cls: Class
    attributes: dict[str, Any]
    """Modules, `Tensor`s, `State`s and Python values."""


def changed_attributes(functions: Iterable[ast.FunctionDef]) -> Iterator[tuple[str, bool]]:
    """Each attribute that is assigned, or whose list or dict may be changed, and whether it is one of `self`."""
    for function in functions:
        this, sources = [argument.arg for argument in function.args.args[:1]], {}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                sources[node.targets[0].id] = node.value
        for node in ast.walk(function):
            match node:
                case ast.Assign([ast.Attribute() as changed]) | ast.Delete([ast.Subscript(changed)]):
                    pass
                case ast.Call(ast.Attribute(ast.Name("torch"), op), [changed, *_]) if op in MUTATORS:
                    pass
                case _:
                    continue
            source = sources.get(changed.id) if isinstance(changed, ast.Name) else changed
            if isinstance(source, ast.Attribute):
                name = attribute_name(source.attr)
                yield name if isinstance(node, ast.Assign) else f"{name}[]", ast.unparse(source.value) in this


class Modules:
    def __init__(self, script: Script) -> None:
        self.script, self.tensors = script, Tensors()
        changes = {cls: set(changed_attributes(cls.methods.values())) for cls in script.classes.values()}
        from_outside = {name for found in changes.values() for name, is_own in found if not is_own}
        self._changed = {cls: from_outside | {name for name, _ in found} for cls, found in changes.items()}
        self.all: dict[int, Module] = {}
        self._visits = 0
        self.root = self._module(script.root, ())

    def _module(self, stored: Any, path: tuple[str, ...]) -> Module:
        self._visits += 1
        if len(path) > pickles.MAX_DEPTH or self._visits > MAX_MODULES:
            raise ConversionError(
                f"it nests deeper than {pickles.MAX_DEPTH} levels or has over {MAX_MODULES:,} modules"
            )
        cls = self.script.module_class(stored)
        if cls is None or ("__setstate__" in cls.methods and not torch_packed.is_holder(stored)):
            raise ConversionError(
                f"`{'.'.join(path) or 'the model'}` stores its state in a form of its own, as statically quantised "
                "layers do; convert the float model instead, or the one that was prepared with fake quantisation"
            )
        if cls.name.startswith("torch.nn.utils.parametrize.Parametrized") and any(
            name.endswith("_getter") for name in cls.methods
        ):
            raise ConversionError(
                f"`{'.'.join(path) or 'the model'}` has a parametrization, which PyTorch cannot run in a script "
                "either; convert the live module or a trace of it instead"
            )
        # A shared module is visited under each of its paths, so that its tensors learn all their names.
        unpacked = {
            name: self.tensor(".".join((*path, name)), weight, "parameter")
            for name, weight in torch_packed.float_weights(stored).items()
        }
        attributes = torch_packed.attributes_of(stored)
        values = {name: self._attribute(cls, value, (*path, name)) for name, value in attributes.items()}
        members = {name: value.unit if isinstance(value, Module) else value for name, value in values.items()}
        if unpacked:  # a quantised layer gets the members that the float layer had
            members = {name: member for name, member in members.items() if name not in torch_packed.HOLDERS} | unpacked
        unit = Unit(cls.name, {name: m for name, m in members.items() if isinstance(m, Unit | Tensor | State)})
        unit.settings = {name: value for name, value in values.items() if isinstance(value, int | float | str)}
        unit.knows_modes = cls.is_scripted
        module = Module(unit, cls, values)
        return module if torch_packed.is_holder(stored) else self.all.setdefault(id(stored), module)

    def tensor(self, name: str, stored: torch_objects.Tensor, kind: str) -> Tensor:
        tensor = self.tensors(name, stored.data, kind)
        if isinstance(stored, torch_packed.QuantizedTensor):
            limits, steps, zero_points = stored.limits, as_bytes(stored.steps), as_bytes(stored.zero_points)
            tensor.rounding = WeightRounding(int(limits.min), int(limits.max), stored.axis, steps, zero_points)
        return tensor

    def unpack(self, name: str, packed: torch_packed.PackedLinear | torch_packed.PackedCell) -> tuple:
        """Packed parameters as the operators in `ops/quantized.py` take them."""
        if isinstance(packed, torch_packed.PackedCell):
            by_input, by_state = self.unpack(f"{name}_ih", packed.by_input), self.unpack(f"{name}_hh", packed.by_state)
            return by_input, by_state, packed.reduce_range
        parts = {"weight": packed.weight, "bias": packed.bias}
        weight, bias = (part and self.tensor(f"{name}_{role}", part, "constant") for role, part in parts.items())
        return weight, bias, isinstance(packed.weight, torch_packed.QuantizedTensor)

    def _attribute(self, cls: Class, value: Any, path: tuple[str, ...]) -> Any:
        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, torch_objects.Tensor):
                return leaf
            tensor = self.tensor(".".join(path), leaf, cls.tensors.get(path[-1], "constant"))
            tensor.is_frozen = tensor.kind == "parameter" and not leaf.requires_grad
            return tensor

        if self.script.module_class(value):
            return self._module(value, path)
        if isinstance(value, torch_packed.PackedLinear | torch_packed.PackedCell):
            return self.unpack(".".join(path), value)
        changed = self._changed[cls]
        is_state = path[-1] in changed or (f"{path[-1]}[]" in changed and isinstance(value, list | dict))
        value = nested_map(convert, value)
        return State(value) if is_state and path[-1] != "training" else value
