"""Runs a PyTorch source: an eager module with hooks, and a graph with its inner values as outputs."""

import contextlib
import copy
import inspect
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from converters.common.errors import ConversionError, printable
from converters.formats import read_checkpoint
from converters.formats.arrays import to_numpy
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.torch.live.exporting import copy_of, without_drawing
from converters.frontends.torch.live.inputs import device_of, to_torch
from converters.loading.examples import in_dtype_of
from converters.verification.parameters import sizes_in
from converters.verification.results import (
    Results,
    Step,
    as_call,
    cotangent,
    is_float,
    layer_results,
    tensors_in,
    varied,
)
from converters.verification.torch_draws import Rehearsal


def run(source: Any, inputs: tuple, keywords: tuple[str, ...], train: bool) -> Results:
    with CAPTURE_LOCK, warnings.catch_warnings(action="ignore"), torch.enable_grad(), _in_full_precision():
        source = _load(source) if isinstance(source, Path) else source
        with contextlib.suppress(RuntimeError):  # some code needs inputs that have no gradient
            return _run_copy(source, inputs, keywords, train, varied(inputs))
        return _run_copy(source, inputs, keywords, train, [])


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """On a GPU, PyTorch's convolutions round to TF32 by default."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _run_copy(source: Any, inputs: tuple, keywords: tuple[str, ...], train: bool, varying: list[int]) -> Results:
    if isinstance(source, torch.export.ExportedProgram):
        module, runner = copy.deepcopy(source.module()), _run_exported  # it has only the mode that it records
    else:
        module = copy_of(source)
        module.train(train)
        runner = _run_script if isinstance(source, torch.jit.ScriptModule) else _run_eager
    given = pytree.tree_map(lambda x: to_torch(in_dtype_of(module, x), device_of(module)), list(inputs))
    if train:  # a GPU draws inside its fused kernels, where that cannot be seen
        module, given = module.cpu(), pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, given)
    leaves = {f"input {index}": given[index] for index in varying}
    leaves |= {name: weight for name, weight in module.named_parameters() if is_float(weight)}
    for leaf in leaves.values():
        leaf.requires_grad_()
    args, kwargs = as_call(pytree.tree_map_only(torch.Tensor, torch.clone, given), keywords)

    results = Results("torch", parameters=sizes_in(module))
    rehearsal = Rehearsal(lambda: results.running[-1]) if train else None
    before = {name: to_numpy(w).copy() for name, w in module.named_parameters(remove_duplicate=False) if train}
    with (
        without_drawing(module, results.note_host_draw if train else lambda: None),
        rehearsal or contextlib.nullcontext(),
    ):
        outputs = tensors_in(runner(module, args, kwargs, results))
        if rehearsal:
            results.draws += rehearsal.draws
            after = {name: to_numpy(tensor).copy() for name, tensor in module.state_dict().items()}
            results.state = {name: x for name, x in after.items() if name not in before or (before[name] != x).any()}
        # A checkpoint runs its layers again in the backward pass, and they must draw the same.
        results.gradients = _gradients(outputs, leaves)
    results.outputs = list(map(to_numpy, outputs))
    return results


def _gradients(outputs: list[Any], leaves: dict[str, Any]) -> dict[str, np.ndarray]:
    differentiable = ((index, y) for index, y in enumerate(outputs) if y.requires_grad)
    reals = ((index, torch.view_as_real(y.resolve_conj()) if y.is_complex() else y) for index, y in differentiable)
    terms = [(y * torch.tensor(cotangent(index, y.shape), device=y.device)).sum() for index, y in reals]
    if not terms:
        return {}
    if not all(leaf.is_leaf for leaf in leaves.values()):  # the copy of a script would pass them on to the original
        gradients = torch.autograd.grad(terms, list(leaves.values()), materialize_grads=True)
        return dict(zip(leaves, map(to_numpy, gradients), strict=True))
    for leaf in leaves.values():
        leaf.grad = None
    torch.autograd.backward(terms)  # `autograd.grad` would refuse a checkpoint, and skip some hooks
    return {
        name: to_numpy(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense())
        for name, leaf in leaves.items()
    }


def _load(path: Path) -> Any:
    match read_checkpoint(path).format:
        case "torchscript":
            return torch.jit.load(path, "cpu")
        case "torch-pt2":
            with path.open("rb") as stream:
                return torch.export.load(stream)
    raise ConversionError(
        printable(f"{path} has no code to run. Pass the live module as `source`, or `recorded` outputs.")
    )


def _run_eager(module: Any, args: tuple, kwargs: dict[str, Any], results: Results) -> Any:
    def record(layer: Any, args: Any, returned: Any) -> None:
        is_in_a_transform = torch._C._are_functorch_transforms_active()  # its tensors cannot be read there
        results.add_call(results.running.pop(), None if is_in_a_transform else returned)

    for path, layer in module.named_modules():
        if path and not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_pre_hook(lambda layer, args, path=path: results.running.append(path))
            layer.register_forward_hook(record)
    with _Comparable():
        return module(*args, **kwargs)


class _Comparable(TorchFunctionMode):
    """Makes sorts stable, and keeps the graph after a derivative in `forward`, which our own gradient needs too.

    PyTorch may put equal values in any order. Ours keep theirs, so an expert would see its tokens in another.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if args and func in (torch.sort, torch.argsort, torch.Tensor.sort, torch.Tensor.argsort):
            x, *options = args
            by_name = dict(zip(("dim", "descending"), options, strict=False))
            return func(x, **by_name | kwargs | {"stable": True})
        if func is torch.autograd.grad:
            kwargs |= {"retain_graph": True}
        return func(*args, **kwargs)


def _run_exported(module: Any, args: tuple, kwargs: dict[str, Any], results: Results) -> Any:
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    steps = (Step(node, [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]) for node in nodes)
    calls = list(layer_results(steps, lambda node: ((node, user) for user in node.users)))
    wanted, values = {node for _, made in calls for node in made}, {}

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            value = super().run_node(node)
            if node in wanted:
                values[node] = pytree.tree_map_only(torch.Tensor, torch.clone, value)  # a later node may write to it
            return value

    in_order = inspect.signature(module.forward).bind(*args, **kwargs).arguments.values()
    returned = Recorder(module).run(*in_order)
    for path, made in calls:
        results.add_call(path, [values[node] for node in made])
    return returned


def _scopes(node: Any) -> list[str]:
    """From a hierarchy such as `layer1(Sequential).0(Block)`."""
    names = [
        name for name in re.findall(r"([^.()]+)\([^)]*\)", node.getModuleHierarchy()) if not name.startswith("UNKNOWN")
    ]
    return list(itertools.accumulate(names, lambda path, name: f"{path}.{name}"))


def _with_inner(node: Any) -> Iterator[Any]:
    yield node
    for block in node.blocks():
        for inner in (*block.nodes(), block.returnNode()):
            yield from _with_inner(inner)


def _run_script(module: Any, args: tuple, kwargs: dict[str, Any], results: Results) -> Any:
    """A script takes no hooks, so its inlined graph returns copies of the inner values."""
    graph = module.inlined_graph.copy()
    nodes = [
        node
        for node in graph.nodes()
        if node.outputsSize() and node.kind() not in ("prim::Constant", "prim::GetAttr", "prim::Uninitialized")
    ]
    outermost = {inner: node for node in [*nodes, graph.return_node()] for inner in _with_inner(node)}

    def users(node: Any) -> Iterator[tuple[Any, Any]]:
        tensors = (value for value in node.outputs() if "Tensor" in str(value.type()))
        return ((value, outermost[use.user]) for value in tensors for use in value.uses() if use.user in outermost)

    def copied(value: Any) -> Any:
        if value.type().kind() != "TensorType":
            return value
        with graph.insert_point_guard(value.node()):
            clone = graph.insert("aten::clone", [value])
        clone.node().moveAfter(value.node())
        return clone

    calls = list(layer_results((Step(node, _scopes(node)) for node in nodes), users))
    for value in (value for _, made in calls for value in made):
        graph.registerOutput(copied(value))
    graph.makeMultiOutputIntoTuple()
    further = module.forward.schema.arguments[1 + len(args) :]  # the first is `self`
    inputs = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in further)]
    with torch.jit.optimized_execution(False):
        returned, *values = torch._C._create_function_from_graph("forward", graph)(module._c, *inputs)
    remaining = iter(values)
    for path, made in calls:
        results.add_call(path, [next(remaining) for _ in made])
    return returned
