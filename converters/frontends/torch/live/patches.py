"""All our patches of PyTorch. Whatever a public hook can do is done in `observer.py` instead.

A patch whose target is gone raises `PatchFailed`. So does one that PyTorch no longer reaches, which a probe finds out,
unless the export fails by itself without it, or the patch only saves time.
"""

import contextlib
import importlib
import inspect
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
import torch._dynamo.config
import torch._export.serde.serialize
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from converters.frontends.patching import PatchFailed, patched
from converters.frontends.torch.live.checks import only_chooses_a_layout
from converters.frontends.torch.live.formulas import simplified
from converters.frontends.torch.live.frames import is_models_code, is_models_file
from converters.ops.recurrent import CELLS

_ATEN = torch.library.Library("aten", "IMPL")


def _rounded_and_mask(x: Any, *options: Any) -> tuple[Any, Any]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


# PyTorch does not say which shapes these return, and without that it exports them only at fixed sizes.
for _name in ("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"):
    if not getattr(torch.ops.aten, _name).default.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        _ATEN.impl(_name, _rounded_and_mask, "Meta")


@contextlib.contextmanager
def without_looking_at_values() -> Iterator[None]:
    """Turns off the branches on values in PyTorch's own code, which the exporter cannot follow."""

    def as_given(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        return bool(is_causal)

    with (
        # A transformer looks whether its mask is the causal one, only to save time.
        patched(torch, "nn.modules.transformer._detect_is_causal_mask", as_given),
        # This default has a public setter, but no getter with which to put it back.
        patched(torch, "distributions.Distribution._validate_args", False),
    ):
        yield


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, FakeTensor) and value.ndim else len(value)


@contextlib.contextmanager
def with_free_lengths(module: Any) -> Iterator[None]:
    """Python's `len` returns only an `int`, which would fix the batch. The model's files get one that does not."""
    classes = {type(inner) for inner in module.modules() if not isinstance(inner, torch.jit.ScriptModule)}
    methods = [inspect.unwrap(cls.forward) for cls in classes]
    with contextlib.ExitStack() as afterwards:
        for names in (getattr(method, "__globals__", None) for method in methods):
            if names and is_models_file(names) and "len" not in names:
                names["len"] = _length
                afterwards.callback(names.pop, "len")
        yield


@contextlib.contextmanager
def without_idle_work() -> Iterator[None]:
    """Spares an export and its saving some work whose results nobody reads. Not every version has all of it."""
    replacements: list[tuple[Any, str, Any]] = [
        (getattr(torch.fx, "config", None), "do_not_emit_stack_traces", True),
        (torch.fx.GraphModule, "print_readable", lambda *args, **kwargs: ""),  # for a log that is off
        (torch._export.serde.serialize, "canonicalize", lambda program, *args: program),  # it only tests itself
        (torch.fx.experimental.proxy_tensor, "_extract_tensor_metadata", lambda *args, **kwargs: None),
        (torch._dynamo.config, "fake_tensor_cache_enabled", False),  # with free sizes, it costs more than it saves
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, replacement in replacements:
            if hasattr(owner, name):
                patches.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
        yield


@contextlib.contextmanager
def with_few_conditions() -> Iterator[None]:
    """Keeps the formulas for sizes short, and the test whether a tensor is contiguous from restricting them."""
    initialize = torch.fx.experimental.sym_node.SymNode.__init__

    def simplifying(node: Any, expr: Any, *args: Any, **kwargs: Any) -> None:
        initialize(node, simplified(expr), *args, **kwargs)

    with (
        patched(torch, "fx.experimental.sym_node.SymNode.__init__", simplifying),
        patched(torch, "_prims_common.is_contiguous", for_all_sizes()(torch._prims_common.is_contiguous)),
    ):
        yield


@contextlib.contextmanager
def for_all_sizes() -> Iterator[None]:
    """Where either answer is safe, the exporter then relies only on what holds for all sizes, not on the example's."""
    config = torch.fx.experimental._config
    before, config.backed_size_oblivious = config.backed_size_oblivious, True
    try:
        yield
    finally:
        config.backed_size_oblivious = before


def planning_for_the_example() -> contextlib.AbstractContextManager:
    """opt_einsum makes an `int` of each size to choose the order of an `einsum`, and would so fix them all.

    Any order is right for any sizes. PyTorch uses that library, and so does TensorLy.
    """

    def as_in_the_example(size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        return int(size.node.hint) if size.node.has_hint() else 64  # a selection has no length yet

    return mock.patch.object(importlib.import_module("opt_einsum.contract"), "int", as_in_the_example, create=True)


def _recurrent_shapes(x: Any, state: Any, *options: Any) -> tuple[Any, ...]:
    states, is_bidirectional = state if isinstance(state, list | tuple) else [state], options[-2]
    return x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + is_bidirectional)), *map(torch.empty_like, states)


@contextlib.contextmanager
def any_length() -> Iterator[Callable[[Any], None]]:
    """To learn the shapes of a recurrent layer's results, the exporter would unroll it and so fix its length.

    Yields a function that checks the exported program.
    """
    ops = [getattr(torch.ops.aten, name).input for name in CELLS]
    was_reached = False

    def shapes(*args: Any) -> tuple[Any, ...]:
        nonlocal was_reached
        was_reached = True
        return _recurrent_shapes(*args)

    def check(program: Any) -> None:
        if not was_reached and any(node.target in ops for node in program.graph.nodes):
            raise PatchFailed(torch, "capture a recurrent layer")

    with contextlib.ExitStack() as patches:
        try:
            patches.enter_context(mock.patch.dict(torch._decomp.decomposition_table, dict.fromkeys(ops, shapes)))
            for op in ops:
                kernel = {torch._C.DispatchKey.CompositeImplicitAutograd: shapes}
                patches.enter_context(mock.patch.dict(op.py_kernels, kernel))
                patches.callback(op._dispatch_cache.clear)
                op._dispatch_cache.clear()
            patches.callback(torch._subclasses.FakeTensorMode.cache_clear)
        except AttributeError as error:
            raise PatchFailed(torch, "capture a recurrent layer") from error
        yield check


@contextlib.contextmanager
def unwinding_calls() -> Iterator[None]:
    """The exporter takes a module for still running if an exception has left it, and fails when its caller returns."""
    mode = get_proxy_mode()
    stack = getattr(mode.tracer, "module_stack", {}) if mode else {}
    depth = len(stack)
    yield
    while len(stack) > depth:
        stack.popitem()


@contextlib.contextmanager
def registered_for_saving(named_tuple: type) -> Iterator[None]:
    """PyTorch writes only the named tuples that were registered with it."""
    pytree = torch.utils._pytree
    try:
        register, deregister = pytree._register_namedtuple, pytree._deregister_pytree_node
    except AttributeError as error:
        raise PatchFailed(torch, "capture a named tuple") from error
    register(named_tuple, serialized_type_name=f"{named_tuple.__module__}.{named_tuple.__qualname__}")
    try:
        yield
    finally:
        deregister(named_tuple)


def saving_all_arithmetic() -> contextlib.AbstractContextManager:
    """PyTorch records these functions of sizes, but has left them out of its list of those that it can write."""
    known: set[Any] = getattr(torch._export.serde.serialize, "_SYM_OPS", set())
    missing = {math.ceil, math.floor, round, operator.abs, torch.sym_sum}
    return patched(torch, "_export.serde.serialize._SYM_OPS", known | missing)


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(context: Any) -> None:
        pass


_APPLY_PROBE = _Probe.apply


@contextlib.contextmanager
def diverting_functions(run: Callable[..., Any]) -> Iterator[None]:
    """Has each `autograd.Function` call `run(cls, *args, **kwargs)` in place of its `forward`.

    Replacing `apply` would miss a model that bound it to a name of its own long ago. But each call of it makes a
    context object before it looks up `forward`, so that is when `forward` is replaced, for this one call.
    """
    thread, has_probed = threading.get_ident(), False

    def divert(context: Any) -> None:
        if threading.get_ident() != thread:
            return
        cls, with_gradients = context._forward_cls, torch.is_grad_enabled()

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_probed
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            patch.stop()
            if cls is _Probe:
                has_probed = True
                return None
            with _unrecorded_grad_mode(with_gradients):
                returned = run(cls, *args, **kwargs)
            return returned if with_gradients and any(context.needs_input_grad) else _as_new_leaves(returned)

        original, patch = cls.forward, mock.patch.object(cls, "forward", staticmethod(forward))
        patch.start()

    with patched(torch, "autograd.function.BackwardCFunction.__init__", divert):
        _APPLY_PROBE()
        if not has_probed:
            raise PatchFailed(torch, "record the backward pass of an `autograd.Function`")
        yield


@contextlib.contextmanager
def _unrecorded_grad_mode(is_enabled: bool) -> Iterator[None]:
    """`apply` turns gradients off behind the exporter's back, so a `no_grad` inside it would never seem to end."""
    with torch._C.DisableTorchFunction():
        switch = torch.set_grad_enabled(is_enabled)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch.set_grad_enabled(switch.prev)


def _as_new_leaves(returned: Any) -> Any:
    """If no input needs a gradient, `apply` detaches the results that do, and the exporter would record that."""
    results = returned if isinstance(returned, tuple) else (returned,)
    copies = tuple(y.clone() if isinstance(y, torch.Tensor) and y.requires_grad else y for y in results)
    return copies if isinstance(returned, tuple) else copies[0]


def _outcome_for_the_example(outcome: Any) -> Any:
    """Unlike `bool(outcome)`, this puts no condition on the sizes."""
    return bool(outcome.node.hint) if isinstance(outcome, torch.SymBool) and outcome.node.has_hint() else outcome


@contextlib.contextmanager
def noting_comparisons(note: Callable[..., None], inputs: list[torch.Tensor]) -> Iterator[None]:
    """Calls `note(code, "__eq__", size, 1)` and the like, when some `code` of the model compares a free size.

    The exporter leaves no trace of a comparison whose outcome is the same for all sizes from 2 up.
    """
    was_reached = False

    def noting(name: str, compare: Callable[..., Any]) -> Callable[..., Any]:
        def method(number: Any, *other: Any) -> Any:
            nonlocal was_reached
            was_reached = True
            if is_models_code(frame := sys._getframe(1)):
                if only_chooses_a_layout(frame):
                    return _outcome_for_the_example(compare(number, *other))
                note(frame.f_code, name if other else "__ne__", number, other[0] if other else 0)
            return compare(number, *other)

        return method

    with contextlib.ExitStack() as patches:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__bool__"):
                patches.enter_context(patched(torch, f"{kind.__name__}.{name}", noting(name, getattr(kind, name))))
        free = [size for x in inputs for size in x.shape if type(size) is not int]
        if free and free[0] != "probe" and not was_reached:  # a comparison with text records nothing
            raise PatchFailed(torch, "notice a branch on a size")
        yield


@contextlib.contextmanager
def noting_uses_of_modes(note: Callable[[Any, CodeType], None], give_up: Callable[[], None]) -> Iterator[None]:
    """Calls `note(module, code)` when some code reads or sets `module.training`.

    Dynamo, which traces the branches of `torch.cond`, must not meet this patch. So its first use calls `give_up`.
    """
    compile_function, watching = torch.compile, contextlib.ExitStack()

    def read(module: Any) -> bool:
        note(module, sys._getframe(1).f_code)
        return vars(module)["training"] if "training" in vars(module) else module.__getattr__("training")

    def write(module: Any, mode: bool) -> None:
        note(module, sys._getframe(1).f_code)
        vars(module)["training"] = mode

    def delete(module: Any) -> None:
        del vars(module)["training"]

    def compiling(*args: Any, **kwargs: Any) -> Any:
        watching.close()
        give_up()
        return compile_function(*args, **kwargs)

    with watching:
        watching.enter_context(patched(torch, "compile", compiling))
        mode = property(read, write, delete)
        watching.enter_context(mock.patch.object(torch.nn.Module, "training", mode, create=True))
        yield


@contextlib.contextmanager
def noting_branches_on_values(note: Callable[[Exception], None]) -> Iterator[None]:
    """Calls `note` with each error that the exporter raises for a branch on a value, since the model may catch it."""
    initialize = GuardOnDataDependentSymNode.__init__

    def noted(error: Exception, *args: Any, **kwargs: Any) -> None:
        initialize(error, *args, **kwargs)
        note(error)

    with patched(torch, "fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode.__init__", noted):
        yield
