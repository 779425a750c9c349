"""Translates a `torch.export` program, which is one flat graph."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.formats.pt2 import DTYPE_NAMES, Exported
from converters.frontends.torch.exported_derivatives import with_variables
from converters.frontends.torch.exported_loops import LOOPS
from converters.frontends.torch.exported_modules import Level, Stack, as_calls
from converters.frontends.torch.exported_repeats import write_out_repeats
from converters.frontends.torch.exported_signature import admit_inputs, leaf_places, nest_outputs
from converters.frontends.torch.markers import (
    BACKWARD_END,
    FIXED,
    HIDDEN_WEIGHTS,
    NAMESPACE,
    RETURNS,
    TAKES,
    check_fixed,
    cut_out_backward,
    depth_of,
)
from converters.frontends.torch.packed import emit_packed
from converters.frontends.torch.shared import PLACEMENT_OPTIONS, Tensors
from converters.graph.builder import Builder, fresh
from converters.graph.calls import Call
from converters.graph.nodes import Argument, Graph, Items, Node, Ref, Target, names, reads
from converters.graph.outlining import outline
from converters.graph.provenance import CallSignature, Source, TensorSpec
from converters.graph.units import Shape, Tensor, Unit, constant
from converters.model.runtime.derivatives import TRANSFORMS, VARIABLE
from converters.ops.dtypes import CODES
from converters.ops.given_masks import CHOSEN, PADDING
from converters.ops.registry import canonical_name

Json = dict[str, Any]

_DTYPE_CODES = {name: code for code, name in CODES.items()}
_CONTIGUOUS_FORMAT = 1
_RENAMED = {
    "sym_size": "size", "sym_numel": "numel", "sym_not": "__not__", "sym_int": "int", "sym_float": "float",
    "sym_max": "max", "sym_min": "min", "sym_sqrt": "sqrt", "sym_sum": "sum", "_sym_sqrt": "sqrt",
    "truediv": "div", "mod": "remainder", "and_": "__and__", "or_": "__or__", "pos": "identity",
    "_assert_scalar": "_assert", f"{NAMESPACE}.pack": "_pack_padded_sequence", f"{NAMESPACE}.ctc_loss": "ctc_loss",
    f"{NAMESPACE}.function_input": "fusedops.function_input", f"{NAMESPACE}.grouped_mm": "_grouped_mm",
    f"{NAMESPACE}.as_list": "unbind", **{f"{NAMESPACE}.{name}": name for name in ("linspace", VARIABLE, *TRANSFORMS)},
}  # fmt: skip
_HINTS = re.compile(r"_assert_(tensor_metadata|async)|sym_constrain_range.*|promote_types|result_type|can_cast")
"""These do nothing for us. The last three compute a dtype, which the program has also written wherever it is used."""
_ASSUMED_BOUND = re.compile(r"expression u\d+ >= ([2-9]|\d\d+) on")
"""The exporter takes each free size to be 2 or more, and asserts what follows from that for a selection's length."""
_OTHER_OVERLOADS = re.compile(r"view\.dtype|(lstm|gru|rnn_tanh|rnn_relu)\.data")
"""These take other arguments than our operators of the same name."""
_WITH_SAVED_RESULTS = {
    "_native_batch_norm_legit_no_training", "native_layer_norm", "native_group_norm", "native_dropout",
}  # fmt: skip
"""These become the plain layers, unless the graph reads what they save for the backward pass."""

_LOST_BACKWARD = (
    "the backward pass of its `autograd.Function` cannot be converted, so a gradient through it raises an error. "
    "Replace the layer with one that uses `jax.custom_vjp`."
)


class Recording(NamedTuple):
    """One exported run of a model."""

    entry: Graph
    """Unpacks and checks the inputs."""
    inputs: list[str]
    run: Call
    outputs: dict[tuple, Argument]
    """By their places in the nest that the model returns."""
    shapes: dict[str, Shape]
    caveats: list[Caveat]


class ExportedModel:
    """A program on its way to a tree of units. Before `finish`, a run in training may be merged into `recording`."""

    def __init__(self, exported: Exported) -> None:
        self._module = exported.program["graph_module"]
        self._tensors = Tensors()
        self.root = Unit()
        self.stored: dict[str, Argument] = {}
        self.recording = record(exported, functools.partial(self._add_tensor, exported))

    def _add_tensor(self, exported: Exported, name: str, kind: str, requires_grad: bool) -> Argument:
        array = exported.weights[name] if name in exported.weights else exported.constants[name]
        tensor = constant(name, array) if kind == "tensor_constant" else self._tensors(name, array, kind)
        if isinstance(tensor, Tensor):
            tensor.is_frozen = kind == "parameter" and not requires_grad
            *path, attribute = name.split(".")
            self.root.descend(path).members[attribute] = tensor
        self.stored[name] = tensor
        return tensor

    def nested_output(self) -> Argument:
        """Ends the run with the steps that nest its outputs as the source does."""
        b = Builder()
        output = nest_outputs(b, _output_spec(self._module), list(self.recording.outputs.values()), self._module)
        self.recording.run.steps += b.nodes
        return output

    def finish(self) -> Unit:
        root, (entry, _, run, _, shapes, caveats) = self.root, self.recording
        for unit in root.units():
            unit.shapes = shapes
        body = outline(root, run, self.nested_output())
        root.methods["forward"] = entry.replace(nodes=entry.nodes + body.nodes, output=body.output)
        root.kind = run.kind
        inputs = _declared_inputs(entry.inputs, self._module["graph"]["tensor_values"])
        root.source = Source("torch", CallSignature(inputs=inputs))
        root.caveats += caveats
        _restore_order(root, [call["fqn"] for call in self._module["module_call_graph"]])
        return root


def _declared_inputs(names: Sequence[str], tensors: Json) -> tuple[TensorSpec, ...]:
    """Those of the inputs that are plain tensors."""
    specs = []
    for name in names:
        if (tensor := tensors.get(name)) and tensor["dtype"] in DTYPE_NAMES:
            shape = tuple(size.get("as_int", -1) for size in tensor["sizes"])
            specs.append(TensorSpec(name, DTYPE_NAMES[tensor["dtype"]], shape))
    return tuple(specs)


def _output_spec(module: Json) -> Json:
    return json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]


def record(exported: Exported, find_tensor: Callable[[str, str, bool], Argument]) -> Recording:
    """`find_tensor` gives a stored tensor from its name, its kind, and whether it requires a gradient."""
    module = exported.program["graph_module"]
    graph, signature = module["graph"], module["signature"]
    reader = _Reader({entry["fqn"] for entry in module["module_call_graph"]})

    scope, given = _Scope(reader, graph, {}, is_top=True), []
    stored: dict[str, Argument] = {}
    for kind, spec in (_variant(spec) for spec in signature["input_specs"]):
        if kind == "user_input":
            given.append(scope.argument(spec["arg"]))
        elif kind == "token":  # it only keeps operators with side effects in order
            scope.values[spec["arg"]["name"]] = None
        elif kind == "constant_input":
            given.append(scope.argument(spec["value"]))
        elif kind in ("parameter", "buffer", "tensor_constant"):
            name, value = spec[f"{kind}_name"], spec["arg"]["name"]
            requires_grad = graph["tensor_values"][value]["requires_grad"]
            tensor = find_tensor(name, kind if spec.get("persistent", True) else "constant", requires_grad)
            scope.values[value] = stored[name] = tensor
        else:
            raise ConversionError(f"it has an input of the kind {kind!r}, which is not supported")
    stored |= {name: find_tensor(name, "parameter", True) for name in exported.program.get(HIDDEN_WEIGHTS, ())}

    results, returned = scope.run(), []
    for (kind, spec), result in zip(map(_variant, signature["output_specs"]), results, strict=True):
        if kind == "user_output":
            returned.append(result)
        elif kind in ("buffer_mutation", "parameter_mutation"):
            if result is not (written := stored[spec[kind.replace("mutation", "name")]]):
                reader.b.copy_(written, result)
        elif kind == "user_input_mutation":
            reader.b.copy_(Ref(spec["user_input_name"]), result)
        elif kind != "token":
            raise ConversionError(f"it has an output of the kind {kind!r}; export the forward pass alone")

    nodes = write_out_repeats(reader.b.nodes, stored, reader.stacks, reader.shapes, reader.sizes)
    nodes = with_variables(nodes, reader.stacks, reader.shapes)
    run = as_calls(Graph((), tuple(nodes), tuple(returned)), reader.stacks, reader.shapes, reader.sizes)
    run.kind = reader.root_kind
    return Recording(
        entry=admit_inputs(module["module_call_graph"][0]["signature"], given, reader.shapes, exported.program),
        inputs=reads(tuple(given)),
        run=run,
        outputs=dict(zip(leaf_places(_output_spec(module), module), returned, strict=True)),
        shapes=reader.shapes,
        caveats=reader.caveats,
    )


def _restore_order(root: Unit, paths: Sequence[str]) -> None:
    """Units were made as their weights came. A `Sequential` also gets back the layers that left no node."""
    units = {".".join(path): unit for path, unit in root.walk()}
    for owner, _, name in (path.rpartition(".") for path in paths if path and "@" not in path):
        if (unit := units.get(owner)) and (name in unit.members or unit.class_name == "Sequential"):
            unit.members[name] = unit.members.pop(name, Unit())


def _variant(union: Json) -> tuple[str, Any]:
    """The file writes a union as an object with one key."""
    ((kind, value),) = union.items()
    return kind, value


def _tensor_names(value: Any) -> Iterator[str]:
    """Every name in a part of the file."""
    if isinstance(value, dict) and "name" in value:
        yield value["name"]
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensor_names(part)


def _is_made_contiguous(node: Json) -> bool:
    return any(given["arg"].get("as_memory_format") == _CONTIGUOUS_FORMAT for given in node["inputs"])


def _size(size: Json) -> int | str:
    return size["as_int"] if "as_int" in size else size["as_expr"]["expr_str"]


class _Reader:
    """What the graph and its subgraphs have in common."""

    def __init__(self, paths: set[str]) -> None:
        self.b, self.paths, self.root_kind = Builder(), paths, ""
        self.stacks: dict[Node, Stack] = {}
        self.shapes: dict[str, Shape] = {}
        self.sizes: dict[str, int | str | None] = {}
        """For each Python number that the graph computes, its formula."""
        self.caveats: list[Caveat] = []
        self.arguments: dict[int, Items] = {}
        """The tensors that each call which is under way has got, by its depth."""

    def add_caveat(self, node: Json, text: str) -> None:
        stack = self.stack(node)
        self.caveats.append(Caveat((stack[-1].path if stack else "",), text))

    def stack(self, node: Json) -> Stack | None:
        """The calls of submodules that were under way when `node` was recorded, if the file tells."""
        entries = [entry.split(",") for entry in node["metadata"].get("nn_module_stack", "").split(";")]
        levels = [Level(*entry) for entry in entries if len(entry) == 3 and entry[1] in self.paths]
        if not levels:
            return None
        self.root_kind = self.root_kind or next((level.kind for level in levels if not level.path), "")
        return tuple(level for level in levels if level.path)


class _Scope:
    """One graph of the file. Only the top one keeps its names, as a subgraph may use them again."""

    def __init__(self, reader: _Reader, graph: Json, values: dict[str, Argument], is_top: bool = False) -> None:
        self.reader, self.graph, self.values, self.is_top = reader, graph, values, is_top

    def _name(self, name: str) -> str:
        unique = name if self.is_top else fresh(name)
        self.values[name] = Ref(unique)
        if name in self.graph["tensor_values"]:
            self.reader.shapes[unique] = tuple(map(_size, self.graph["tensor_values"][name]["sizes"]))
        elif name in self.graph["sym_int_values"]:
            self.reader.sizes[unique] = _size(self.graph["sym_int_values"][name])
        else:
            self.reader.sizes[unique] = None
        return unique

    def _value(self, name: str) -> Argument:
        return self.values[name] if name in self.values else Ref(self._name(name))

    def argument(self, union: Json) -> Argument:
        kind, value = _variant(union)
        match kind.removeprefix("as_"):
            case "none" | "layout" | "memory_format":
                return None
            case "tensor":
                return self._value(value["name"])
            case "name":
                return self._value(value)
            case "int" | "bool" | "string":
                return value
            case "float":
                return float(value)  # infinities are written as text
            case "complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "device":
                return "cpu"
            case "scalar_type" if value in DTYPE_NAMES:
                return _DTYPE_CODES.get(DTYPE_NAMES[value], DTYPE_NAMES[value])
            case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
                return self.argument(value)
            case "int_lists" | "float_lists":
                return Items(self.argument({kind.replace("_lists", "s"): item}) for item in value)
            case plural if isinstance(value, list) and plural.endswith("s"):
                return Items(self.argument({kind[:-1]: item}) for item in value)
        return self.reader.b.unsupported(f"an argument {kind}")

    def _target(self, union: Json) -> Target:
        kind, value = _variant(union)
        if isinstance(value, list):
            return tuple(self._target({kind[:-1]: item}) for item in value)
        name = value.get("name", value.get("as_name")) if isinstance(value, dict) else None
        return fresh() if name is None else self._name(name)

    def run(self) -> list[Argument]:
        """Emits the nodes, and returns the graph's outputs."""
        for node in self.graph["nodes"]:
            start = len(self.reader.b.nodes)
            self._node(node)
            if (stack := self.reader.stack(node)) is not None:
                # A backward pass has just been cut out of the nodes if there are fewer now.
                for emitted in self.reader.b.nodes[min(start, len(self.reader.b.nodes) - 1) :]:
                    self.reader.stacks.setdefault(emitted, stack)
        return [self.argument(output) for output in self.graph["outputs"]]

    def _node(self, node: Json) -> None:
        qualified = canonical_name(node["target"])
        if qualified == "higher_order.with_effects":
            # It wraps one operator, and passes a token along before that one's arguments and results.
            (_, wrapped, *inputs), (token, *outputs) = node["inputs"], node["outputs"]
            self.values.update(dict.fromkeys(_tensor_names(token)))
            self._node(node | {"target": wrapped["arg"]["as_operator"], "inputs": inputs, "outputs": outputs})
            return
        if qualified.startswith("higher_order."):
            self._control(qualified.removeprefix("higher_order."), node)
            return
        if not node["target"].startswith("torch.ops."):  # a Python function of sizes
            op = qualified.rpartition(".")[2]
        else:
            op = qualified if _OTHER_OVERLOADS.fullmatch(qualified) else qualified.rpartition(".")[0]
        if _HINTS.fullmatch(op) or (op == "_assert_scalar" and _ASSUMED_BOUND.search(str(node["inputs"][1]))):
            return
        args = [self.argument(given["arg"]) for given in node["inputs"] if given.get("kind") != 2]
        keywords = (given for given in node["inputs"] if given.get("kind") == 2)
        kwargs = {k["name"]: self.argument(k["arg"]) for k in keywords if k["name"] not in PLACEMENT_OPTIONS}
        targets = tuple(map(self._target, node["outputs"]))
        target = targets[0] if len(targets) == 1 else targets
        if op in (TAKES, RETURNS):
            self._mark(node, Node(op, tuple(args)))
            return
        if op == FIXED:
            if text := check_fixed(self.reader.b, Node(op, tuple(args), kwargs, target)):
                self.reader.caveats.append(Caveat(("",), text))
            return
        if op == BACKWARD_END:
            self._end_backward(node, Node(op, tuple(args), kwargs, target))
            return
        if op == "_native_batch_norm_legit_functional" and self._update_in_place(node, args, targets):
            return
        if op == "clone" and self._has_strided_views and _is_made_contiguous(node):
            self.reader.b.contiguous(self.reader.b.clone(*args), into=target)
            return
        if op in _WITH_SAVED_RESULTS and self._reads_any(node["outputs"][1:]):
            self.reader.b.emit(op, *args, into=target, **kwargs)
            return
        _emit(self.reader, _RENAMED.get(op, op), args, kwargs, target)

    @functools.cached_property
    def _has_strided_views(self) -> bool:
        """Only then does it matter in what order a tensor lies in memory."""
        return any("as_strided" in node["target"] for node in self.graph["nodes"])

    @functools.cached_property
    def _read_names(self) -> set[str]:
        """The names in this graph's outputs and in the arguments of its nodes."""
        arguments = [given["arg"] for node in self.graph["nodes"] for given in node["inputs"]]
        return set(_tensor_names([*arguments, *self.graph["outputs"]]))

    def _reads_any(self, results: list[Json]) -> bool:
        return not self._read_names.isdisjoint(_tensor_names(results))

    def _update_in_place(self, node: Json, args: list[Argument], targets: tuple[Target, ...]) -> bool:
        """Makes a decomposed batch norm write its statistics itself again, so that it can follow the mode."""
        statistics, saved, updated = args[3:5], node["outputs"][1:3], node["outputs"][3:]
        if self._reads_any(saved) or not all(isinstance(statistic, Tensor) for statistic in statistics):
            return False
        self.reader.b.batch_norm(*args, into=targets[0])
        self.values.update(zip(_tensor_names(updated), statistics, strict=True))
        return True

    def _mark(self, node: Json, marker: Node) -> None:
        self.reader.b.nodes.append(marker.replace(args=marker.args[:3]))
        if marker.op == TAKES:
            self.reader.arguments[depth_of(marker)] = marker.args[0]
            return
        # An operator that returns its own input, as `relu_` does, gives that tensor a new name in the export. The
        # caller must go on reading it by the old one.
        new_names = _tensor_names(node["inputs"][3]["arg"])
        self.values.update(zip(new_names, self.reader.arguments[depth_of(marker)], strict=True))

    def _end_backward(self, node: Json, end: Node) -> None:
        b = self.reader.b
        custom, can_run = cut_out_backward(b.nodes, end, self.reader.sizes)
        b.nodes.append(custom)
        if not can_run:
            self.reader.add_caveat(node, _LOST_BACKWARD)

    def _subgraph(self, union: Json, operands: Sequence[Argument]) -> list[Argument]:
        graph = union["as_graph"]["graph"]
        inputs = [value.get("name", value.get("as_name")) for _, value in map(_variant, graph["inputs"])]
        return _Scope(self.reader, graph, dict(zip(inputs, operands, strict=True))).run()

    def _block(self, union: Json, operands: Sequence[Argument]) -> Graph:
        outer, self.reader.b = self.reader.b, Builder()
        outputs = self._subgraph(union, operands)
        block, self.reader.b = self.reader.b.graph((), tuple(outputs)), outer
        return block

    def _loop_argument(self, union: Json) -> Any:
        return functools.partial(self._block, union) if "as_graph" in union else self.argument(union)

    def _control(self, op: str, node: Json) -> None:
        b, args = self.reader.b, [given["arg"] for given in node["inputs"]]
        if op == "wrap_with_set_grad_enabled":
            before = b.is_grad_enabled()
            b.set_grad_enabled(self.argument(args[0]))
            results = self._subgraph(args[1], [self.argument(arg) for arg in args[2:]])
            b.set_grad_enabled(before)
        elif op == "wrap_with_autocast" and not self.argument(args[2]):
            results = self._subgraph(args[4], [self.argument(arg) for arg in args[5:]])
        elif op in LOOPS:
            results = list(LOOPS[op](b, *map(self._loop_argument, args)))
        else:
            targets = tuple(names(tuple(map(self._target, node["outputs"]))))
            if op == "cond":
                blocks = [self._block(arg, self.argument(args[3])) for arg in args[1:3]]
                b.cond(self.argument(args[0]), *blocks, into=targets)
            else:
                b.unsupported(op, into=targets)
            return
        for (_, output), result in zip(map(_variant, node["outputs"]), results, strict=False):
            if isinstance(output, dict):
                self.values[output.get("name") or output.get("as_name", "")] = result


def _emit(reader: _Reader, op: str, args: list[Argument], kwargs: dict[str, Argument], target: Target) -> None:
    """`run_decompositions` renames some layers, and gives them results that only a backward pass would read."""
    b, first = reader.b, names(target)[:1]
    match op, args:
        case "_native_batch_norm_legit_no_training", [*tensors, momentum, eps]:
            b.batch_norm(*tensors, False, momentum, eps, into=first[0])
        case "native_layer_norm", _:
            b.layer_norm(*args, into=first[0])
        case "native_group_norm", [x, weight, bias, *_, groups, eps]:
            b.group_norm(x, groups, weight, bias, eps, into=first[0])
        case "native_dropout", [x, rate, train]:
            b.dropout(x, rate, train is not False, into=first[0])
        case "fusedops_capture.pad", [*operands, _batch]:
            b.emit("_pad_packed_sequence", *operands, into=target)
            return
        case "fusedops_capture.recurrence", [kind, data, batch_sizes, state, *rest, batch_first]:
            hx = state if kind == "lstm" else state[0]
            b.identity(emit_packed(b, kind, data, batch_sizes, hx, *rest, batch_first=batch_first), into=target)
            return
        case "fusedops_capture.cached", [new, _length]:
            b.emit("fusedops.cached", new, into=target)
        case "fusedops_capture.padding_mask", [mask, _like, *size]:
            b.emit(PADDING, mask, *size, into=target)
        case "fusedops_capture.chosen_mask", _:
            b.emit(CHOSEN, *args, into=target)
        case "permute", [x, [1, 0]]:
            b.t(x, into=target)
        case "sym_ite", [condition, 1, 0]:
            b.int(condition, into=target)
        case "sym_ite", [condition, then, otherwise]:
            b.getitem((otherwise, then), condition, into=target)
        case "pow", _ if isinstance(target, str) and reader.sizes.get(target) is not None:
            b.int(b.pow(*args), into=target)
        case _:
            b.emit(op, *args, into=target, **kwargs)
            return
    if len(rest := names(target)[1:]):
        b.identity((None,) * len(rest), into=tuple(rest))
