"""Exports a live module in eval mode, with as many of its inputs' sizes left free as its code allows."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, is_concrete_int
from torch.utils import _pytree as pytree

from converters.common.caveats import Caveat, listed
from converters.common.errors import ConversionError, printable
from converters.frontends.patching import patched
from converters.frontends.torch.live.assumptions import checked_export
from converters.frontends.torch.live.caches import find_caches
from converters.frontends.torch.live.derivatives import NeedsGradients, has_derivatives, requiring_gradients
from converters.frontends.torch.live.exporting import (
    Export,
    cause_of,
    copy_of,
    forgetting,
    left_as_it_was,
    modules_of,
    without_drawing,
)
from converters.frontends.torch.live.inputs import Example, tensors_of
from converters.frontends.torch.live.observer import Observer, Progress, TooIntricate
from converters.frontends.torch.live.repeats import Interpreter
from converters.frontends.torch.live.small_sizes import free_axes, traced_inputs
from converters.frontends.torch.live.trials import trial
from converters.frontends.torch.live.values import has_values_to_fix

_LARGEST_TRIED = 2048
"""Trying the source beyond a higher limit could take long, and few calls would reach it."""


class _Attempt(NamedTuple):
    example: Example
    frees_all: bool
    is_doubled: bool


def export_for_eval(module: Any, example: Example, progress: Progress) -> Export:
    """Each attempt asks less of the model's code. The last ones do without the observer, in case it is in the way."""
    modules, is_too_intricate = modules_of(module), False
    with left_as_it_was(module):
        module.eval()
        caches = find_caches(module, example)
    for is_observed in (True, False):
        for attempt in _attempts(example):
            if attempt.frees_all and is_too_intricate:
                continue
            observer = Observer(modules, progress, bounds_sizes=attempt.frees_all) if is_observed else None
            try:
                with left_as_it_was(module):
                    module.eval()
                    exported = checked_export(module, attempt.example, observer, caches)
                # Code that asks for that flag may detach an input without it, and JAX can differentiate by any input.
                asks_for_flags = observer and observer.reads_requires_grad and has_derivatives(exported.program)
                if asks_for_flags and requiring_gradients(example):
                    raise NeedsGradients
                if attempt.is_doubled:
                    _check_holds_for(example, exported, module)
                return exported
            except ConversionError:
                raise
            except TooIntricate:
                is_too_intricate = True
            except Exception as error:
                if isinstance(error, GuardOnDataDependentSymNode) and has_values_to_fix(module, example):
                    return export_for_eval(module, example._replace(fixes_values=True), progress)
                if isinstance(error, NeedsGradients) and (flagged := requiring_gradients(example)):
                    return export_for_eval(module, flagged, progress)
                if observer:
                    failure, path, finished = error, observer.running[-1], observer.finished
    place = f" in `{path}`" if path else ""
    advice = _ways_out(module, finished if isinstance(failure, GuardOnDataDependentSymNode) else [])
    if example.dynamic_shapes is not None:
        advice = f"If `dynamic_shapes` is the cause, make fewer axes dynamic. Otherwise: {advice}"
    cause = printable(f"`torch.export` cannot capture this {type(module).__name__}:{place} {cause_of(failure)}.")
    raise ConversionError(f"{cause}\n{advice}") from failure


def _ways_out(module: Any, finished: list[str]) -> str:
    """Only those that can work. `finished` has the submodules that ran before the code that branches."""
    ways = []
    if layer := next(
        (path for path in reversed(finished) if any(True for _ in module.get_submodule(path).parameters())), None
    ):
        ways.append(
            printable(f"To convert the part before that code, name a submodule there, as in `outputs={layer!r}`.")
        )
    with contextlib.suppress(Exception), left_as_it_was(module):
        torch.jit.script(module)
        ways.append("To keep its branches, convert the result of `torch.jit.script`.")
    return " ".join([*ways, f"You can {'also ' * bool(ways)}write the model in Flax and fill it with `load_weights`."])


def _attempts(example: Example) -> Iterator[_Attempt]:
    """The exporter fixes every size of one, so an example with a batch of one is tried as a batch of two first."""
    tensors = tensors_of(example.by_name)
    lone = next((axis for axis in (0, 1) if {x.shape[axis] for x in tensors if x.ndim > axis} == {1}), None)
    examples = [example]
    if lone is not None and not example.fixes_values:
        examples.insert(0, example.map(lambda x: torch.cat([x, x], lone) if x.ndim > lone else x))

    def freeing(each: Example, axes: Any, with_matrices: bool = False) -> Example:
        shapes = torch.export.ShapesCollection()
        for tensor in tensors_of(each.by_name):
            frees_all = axes is None or (with_matrices and tensor.ndim == 2)
            shapes[tensor] = {axis: Dim.AUTO for axis in range(tensor.ndim) if frees_all or axis in axes}
        return each._replace(dynamic_shapes=shapes)

    if example.dynamic_shapes is not None:
        shapes = {name: _as_torch_wants(example.dynamic_shapes.get(name), x) for name, x in example.by_name.items()}
        yield from (_Attempt(each._replace(dynamic_shapes=shapes), False, each is not example) for each in examples)
        return
    yield from (_Attempt(freeing(each, None), True, each is not example) for each in examples)
    if {2, 4} <= {x.ndim for x in tensors}:  # an image that must keep its size need not fix that of the text beside it
        yield _Attempt(freeing(examples[0], [lone or 0], with_matrices=True), False, len(examples) > 1)
    if len(examples) > 1:
        yield _Attempt(freeing(examples[0], [lone]), False, True)
    if lone != 0:  # an axis 1 of size one may be the channels, and not the batch
        yield _Attempt(freeing(example, [0]), False, False)
    yield _Attempt(example, False, False)


def _as_torch_wants(shapes: Any, value: Any) -> Any:
    """An input that is left out has fixed sizes, and any string stands for a size that varies."""
    if shapes is None:
        return pytree.tree_map(lambda _: None, value)
    return pytree.tree_map(lambda size: Dim.DYNAMIC if isinstance(size, str) else size, shapes)


def _check_holds_for(example: Example, exported: Export, module: Any) -> None:
    """The model's code may treat a batch of one apart."""
    tensors = dict(zip(traced_inputs(exported.program), tensors_of(example.by_name), strict=True))
    for sizes in exported.wrong_sizes:
        if all(tensors[axis.name].shape[axis.axis] == size for axis, size in sizes.items()):
            raise ValueError("it has code of its own for the example's sizes")
    # Copies, as running may write to weights, buffers and inputs.
    results, program, in_eval = [], copy.deepcopy(exported.program.module()), copy_of(module)
    in_eval.eval()
    # The program's own hooks still refuse the sizes that it does not hold for.
    interpreter = Interpreter(program, copy.deepcopy(exported.hidden_weights))
    program.forward = lambda *args, **kwargs: interpreter.run(*pytree.tree_leaves((args, kwargs)))
    for twin in (program, in_eval):
        inputs = example.map(torch.clone)
        with without_drawing(twin), torch.set_grad_enabled(has_derivatives(exported.program)):
            results.append(tensors_of(twin(*inputs.args, **inputs.kwargs)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, equal_nan=True)


class _Axis(NamedTuple):
    tensor: int
    """Its position among the inputs' tensors."""
    axis: int
    size: int


def _fixed_axes(exported: Export) -> list[_Axis]:
    inputs = traced_inputs(exported.program).values()
    sizes = ((index, axis, size) for index, x in enumerate(inputs) for axis, size in enumerate(x.shape))
    axes = (_Axis(index, axis, int(size)) for index, axis, size in sizes if is_concrete_int(size))
    # Apart from the batch, a size of one is meant to broadcast.
    return [axis for axis in axes if axis.size > 1 or axis.axis == 0] + _bounded_images(exported)


def _bounded_images(exported: Export) -> list[_Axis]:
    """The height and the width of each image that may not be twice as large, since the code branches on its size."""
    bounded = []
    axes = free_axes(exported.program, exported.example)
    usual = {symbol: sympy.Integer(axis.size) for symbol, axis in axes.items()}
    for index, x in enumerate(traced_inputs(exported.program).values()):
        is_image = x.ndim >= 4 or (x.ndim == 3 and str(x.shape[0]) == "3")  # a detector takes them without a batch
        sides = {axis: x.shape[axis] for axis in range(x.ndim)[-2:] if is_image}
        symbols = {axis: size.node.expr for axis, size in sides.items() if not is_concrete_int(size)}
        if not symbols or not usual.keys() >= set(symbols.values()):
            continue
        shape_env, doubled = x.fake_mode.shape_env, {symbol: 2 * usual[symbol] for symbol in symbols.values()}
        # Code that resizes each image may hold for all sizes, but for only one ratio of the sides.
        larger = [usual | doubled, *(usual | {symbol: size} for symbol, size in doubled.items())]
        guards = [shape_env.replace(guard.expr) for guard in shape_env.guards]
        if any(guard.xreplace(sizes) == sympy.false for guard in guards for sizes in larger):
            bounded += [_Axis(index, axis, axes[symbol].size) for axis, symbol in symbols.items()]
    return bounded


def fixed_sizes(module: Any, evaluated: Export, trained: Export | None) -> list[Caveat]:
    """The sizes that the converted model insists on and the source does not. The weights fix others in both."""
    in_eval = _fixed_axes(evaluated)
    fixed = list(dict.fromkeys([*in_eval, *(_fixed_axes(trained) if trained else [])]))
    # Inputs may have to agree on a size, so axes of equal size are also tried together.
    groups: dict[tuple[_Axis, ...], None] = {(axis,): None for axis in fixed}
    groups |= {tuple(other for other in fixed if other[1:] == axis[1:]): None for axis in fixed}
    groups |= {tuple(other for other in fixed if other.size == axis.size): None for axis in fixed}
    # A size that stayed free may have to follow a fixed one too, as the length of the labels does.
    groups |= {_axes_like(axis, evaluated.example): None for axis in fixed}

    only_in_training = set(fixed) - set(in_eval)
    free = (g for g in groups if _takes_larger(module, evaluated.example, g, train=not only_in_training.isdisjoint(g)))
    with torch.set_grad_enabled(has_derivatives(evaluated.program)):
        lost = sorted({axis for group in free for axis in group if axis in fixed})
    if not lost:
        return []
    names = _tensor_names(evaluated.example)
    sizes = [f"`{names[a.tensor]}.shape[{a.axis}]` at {a.size}{'' if a in in_eval else ' in training'}" for a in lost]
    text = (
        f"the conversion had to fix {listed(sizes)}, so other sizes will raise an error. Pad your inputs to these "
        "sizes, name the axes that vary in `dynamic_shapes=`, or convert the result of `torch.jit.script`."
    )
    return [Caveat(("",), text)]


def limited_sizes(module: Any, evaluated: Export) -> list[Caveat]:
    """The free sizes that have a limit only in the converted model, as when the code loops over chunks of a text."""
    inputs, images = list(traced_inputs(evaluated.program)), _bounded_images(evaluated)
    limits = []
    for symbol, free in free_axes(evaluated.program, evaluated.example).items():
        axis = _Axis(inputs.index(free.name), free.axis, free.size)
        most = evaluated.program.range_constraints[symbol].upper
        if most > _LARGEST_TRIED or axis in images:
            continue
        alike, factor = _axes_like(axis, evaluated.example), int(most) // axis.size + 1
        with torch.set_grad_enabled(has_derivatives(evaluated.program)):
            if _takes_larger(module, evaluated.example, alike, train=False, factor=factor):
                limits.append(f"`{_tensor_names(evaluated.example)[axis.tensor]}.shape[{axis.axis}]` to {most}")
    text = (
        f"its code loops or branches on a size, so the conversion had to limit {listed(limits)}. For more, convert it "
        "with example inputs of the size that you need."
    )
    return [Caveat(("",), text)] if limits else []


def _axes_like(axis: _Axis, example: Example) -> tuple[_Axis, ...]:
    """Those that have its size, at its place in their own tensors."""
    inputs = enumerate(tensors_of(example.by_name))
    return tuple(axis._replace(tensor=at) for at, x in inputs if x.shape[axis.axis : axis.axis + 1] == (axis.size,))


def _tensor_names(example: Example) -> list[str]:
    leaves = pytree.tree_flatten_with_path(example.by_name)[0]
    return [path[0].key + pytree.keystr(path[1:]) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)


@contextlib.contextmanager
def _faking() -> Iterator[FakeTensorMode]:
    """The fake form of a transformer's fast path checks no shape, and that of `_grouped_mm` takes only bfloat16."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            patched(torch, "_grouped_mm", lambda x, matrices, *_, **__: x @ matrices[0]),
            FakeTensorMode(allow_non_fake_inputs=True) as mode,
        ):
            yield mode
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _takes_larger(module: Any, example: Example, axes: tuple[_Axis, ...], train: bool, factor: int = 2) -> bool:
    """Whether the source runs with these axes `factor` times as long. Fake tensors are quick, and change no weight."""
    shapes = [list(x.shape) for x in tensors_of(example.by_name)]
    for tensor, axis, _ in axes:
        shapes[tensor][axis] *= factor
    remaining = iter(shapes)
    with without_drawing(module), forgetting(module), _faking() as mode:
        for inner in module.modules():  # a write to a real tensor would really happen
            for table in (inner._parameters, inner._buffers, vars(inner)):
                table.update({name: mode.from_tensor(x) for name, x in table.items() if _is_real(x)})
        larger = example.map(lambda x: torch.empty(next(remaining), dtype=x.dtype, device=x.device))
        try:
            module.train(train)
            module(*larger.args, **larger.kwargs)
            return True
        except (DataDependentOutputException, DynamicOutputShapeException):
            pass
        except Exception:
            return False

    # Its code reads values, so it must really run, on the example several times over.
    remaining = iter(shapes)
    larger = example.map(
        lambda x: x.repeat([new // max(old, 1) for new, old in zip(next(remaining), x.shape, strict=True)])
    )
    with trial(module), contextlib.suppress(Exception):
        module.train(train)
        module(*larger.args, **larger.kwargs)
        return True
    return False
