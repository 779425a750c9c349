"""Follows a module's code while it is exported. It notes what will be lost, and helps where the exporter would fail."""

import collections
import contextlib
import functools
import inspect
import itertools
import linecache
import sys
import time
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.rnn import pad_packed_sequence
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError, printable
from converters.frontends.observing import (
    GRADIENT_HOOKS,
    Modules,
    is_computed_weight,
    noting_host_draws,
    noting_python_state,
)
from converters.frontends.torch.live import operators, patches
from converters.frontends.torch.live.arguments import record_arguments, record_result, renamed, told_apart
from converters.frontends.torch.live.checks import catching_frame, check_at
from converters.frontends.torch.live.derivatives import record_autograd
from converters.frontends.torch.live.frames import is_models_code
from converters.frontends.torch.live.inputs import tensors_of
from converters.frontends.torch.live.repeats import Repeats
from converters.ops.recurrent import CELLS

_REPORT_EVERY = 10.0
"""Seconds."""

MOST_TERMS = 60
"""In the formula for one size. If `formulas.py` cannot keep it short, the exporter would take minutes."""

_COMPARISONS = {"lt": True, "le": True, "gt": False, "ge": False}
"""Each with whether it holds for a draw below the threshold."""


_READING_VALUES = frozenset({"numpy", "__array__", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__"})
"""These fail in an export, whose tensors have no values."""

_RAISING_FOR_VALUES: dict[str, type[Exception]] = {
    "_assert": AssertionError,
    "_assert_async": RuntimeError,
    **dict.fromkeys(("cholesky", "inverse", "linalg_cholesky", "linalg_inv", "linalg_solve"), torch.linalg.LinAlgError),
}
"""These raise for some values in PyTorch, and compiled code cannot."""

_LOOKUPS = {"embedding": slice(0, 1), "__getitem__": slice(1, 2), "index_select": slice(2, 3)}
"""These raise an `IndexError` for some values. Each has the place of the indices among its arguments."""

_ASKING_FOR_LAYOUT = frozenset({
    "view", "reshape", "flatten", "unflatten", "permute", "transpose", "roll", "pad", "linear", "conv2d", "conv3d",
    "layer_norm", "group_norm", "batch_norm", "softmax", "dropout",
})  # fmt: skip
"""These compare sizes only to work out strides, which must not become conditions on the inputs."""


class TooIntricate(Exception):
    """The formulas for the sizes have grown past `MOST_TERMS`."""


class Progress:
    """Tells a user who waits that the capture goes on."""

    def __init__(self, model: str) -> None:
        self._model, self._stream = model, sys.stderr  # the exporter's own output is sent elsewhere
        self._started = self._reported = time.monotonic()

    def report(self, mode: str, path: str) -> None:
        if (now := time.monotonic()) - self._reported >= _REPORT_EVERY:
            self._reported = now
            place = f", at `{path}`" if path else ""
            print(f"Capturing {self._model} in {mode} mode{place} ({now - self._started:.0f} s)", file=self._stream)


def certain_outcome(comparison: str, threshold: Any) -> bool | None:
    """For a uniform draw that is compared with a number outside its range, as LayerDrop at a rate of zero does."""
    name = comparison.strip("_").partition(".")[0]
    if name not in _COMPARISONS or not isinstance(threshold, int | float) or 0 < threshold < 1:
        return None
    return _COMPARISONS[name] == (threshold >= 1)


def is_batch_norm(module: Any) -> bool:
    """Whether it runs the code of PyTorch's own."""
    return getattr(type(module), "forward", None) is _BatchNorm.forward


def has_known_training(module: Any) -> bool:
    """Whether its code is one operator, to which it passes its mode. An export in eval mode then stands for both."""
    return is_batch_norm(module) or getattr(type(module), "forward", None) is torch.nn.Dropout.forward


def _is_bookkeeping(module: Any, name: str) -> bool:
    """What PyTorch itself changes: its tables of tensors, and weights that a hook computes anew for each call."""
    return is_computed_weight(module, name) or name in MODULE_TABLES or name.startswith("_flat_weight")


MODULE_TABLES = frozenset(vars(torch.nn.Module()))


class Observer(TorchFunctionMode):
    """For one export.

    Args:
      modules: the model's.
      progress: is told of each call of a module.
      bounds_sizes: whether to raise `TooIntricate`.
    """

    def __init__(self, modules: Modules, progress: Progress, bounds_sizes: bool) -> None:
        super().__init__()
        # A shared module goes by its first path.
        first_paths = {id(module): path for path, module in reversed(list(modules.items()))}
        self._modules = {path: module for path, module in modules.items() if first_paths[id(module)] == path}
        self._tables = {id(vars(module)) for module in modules.values()}  # the exporter's proxies share these
        self._progress, self._bounds_sizes = progress, bounds_sizes
        self._start()

    def _start(self) -> None:
        self.repeats = Repeats()
        self.running = [""]
        """The paths of the calls that are under way. After an error, the last is where it arose."""
        self._arguments: dict[int, list[torch.Tensor]] = {}
        """The tensors that each of those calls got, by its depth."""
        self.finished: list[str] = []
        """The paths of the calls that have ended, in that order."""
        self.has_returned = False
        self.drew: dict[str, None] = {}
        """The modules that drew from NumPy or `random`."""
        self.reads_requires_grad = False
        self.uses_modes = False
        """Whether any code may have read or set a module's `training`, apart from that of `has_known_training`."""
        self.caveats: list[Caveat] = []
        modules = self._modules.values()
        tables = [module._parameters for module in modules if not isinstance(module, torch.jit.ScriptModule)]
        self._homes = {x: (table, name) for table in tables for name, x in table.items() if x is not None}
        """For each weight, where the exporter puts the tensor that stands for it."""
        self._outer_frames: set[FrameType] = set()
        self._errors: list[Exception] = []
        """Those that arose because a tensor has no values."""
        self._fallback: str | None = None
        """A line of the model's code, around which it catches an exception that depends on values."""
        self.attention_rates: dict[str, str | None] = {}
        """For each module with attention, the dropout module that all its rates came from, if there is one."""
        self._uniform_draws: dict[int, Any] = {}
        self._batches: dict[int, tuple[Any, Any]] = {}
        """For the `batch_sizes` of each packed sequence: itself, and the number of sequences."""

    def attach(self, skips_repeats: bool, hides_weights: bool = False) -> None:
        """Starts afresh. It changes the modules, so use it inside `preserved`."""
        self._start()
        if skips_repeats:
            self.repeats.attach(self._modules, hides_weights)
            for weight in self.repeats.hidden:
                del self._homes[weight]
        for path, module in self._modules.items():
            module._backward_hooks.clear()
            module._backward_pre_hooks.clear()
            if type(module) is torch.nn.Dropout:
                module.p = float.fromhex(float(module.p).hex())  # a new object, by which to tell where it goes
            if isinstance(module, torch.nn.RNNBase):
                module.check_forward_args = functools.partial(_check_unless_packed, module.check_forward_args)
            if path and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(functools.partial(self._enter, path), prepend=True, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._leave, path))

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """For the time that the model's own code runs."""
        self._outer_frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        with (
            self.repeats.showing_weights(),
            noting_host_draws(self._modules, lambda: self.drew.setdefault(self.running[-1])),
            noting_python_state(self._modules, _is_bookkeeping, self.caveats),
            patches.noting_branches_on_values(self._errors.append),
            patches.noting_uses_of_modes(self._note_mode, give_up=lambda: setattr(self, "uses_modes", True)),
            self,
        ):
            yield
        self._refuse_fallbacks()
        self.has_returned = True

    def _note_mode(self, module: Any, code: CodeType) -> None:
        running = self._modules[self.running[-1]]
        is_own = (
            has_known_training(running) and code is type(running).forward.__code__ and vars(running) is vars(module)
        )
        self.uses_modes |= id(vars(module)) in self._tables and not is_own

    def _note_if_caught(self, raised: type[Exception], unless: type[Exception] | None = None) -> None:
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inner = itertools.takewhile(lambda frame: frame not in self._outer_frames, stack)
        frames = list(filter(is_models_code, inner))
        frame = catching_frame(frames, raised)
        if frame and not (unless and catching_frame(frames, unless) is frame):
            self._fallback = _describe(frame, frame.f_lineno)

    def _refuse_fallbacks(self) -> None:
        """A `try` around a check on values is a branch on them, of which the export has only one side."""
        # A traceback starts at the frame that caught its error.
        for caught in filter(None, (error.__traceback__ for error in self._errors)):
            if is_models_code(caught.tb_frame):
                self._fallback = _describe(caught.tb_frame, caught.tb_lineno)
        if self._fallback:
            raise ConversionError(
                f"The model branches on a tensor's value, by catching an exception that depends on it: {self._fallback}"
                ". Write that choice with `torch.where` or `torch.cond`, or take out the `try`."
            )

    def _enter(self, path: str, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which traces the branches of `torch.cond`
            return None
        self.running.append(path)
        self.repeats.note_entry(path)
        self._progress.report("training" if vars(self._modules[""]).get("training") else "eval", path)
        if isinstance(module, torch.nn.RNNBase):  # it becomes a layer, which takes no packed sequence
            return None
        args, kwargs = told_apart(module, args, kwargs)
        self._arguments[len(self.running)] = record_arguments(module, len(self.running), args, kwargs)
        return args, kwargs

    def _leave(self, path: str, module: Any, args: tuple, returned: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        while self.running[-1] != path:  # it has caught an exception from a submodule
            self.running.pop()
        depth = len(self.running)
        self.finished.append(self.running.pop())
        if isinstance(module, torch.nn.RNNBase):
            return None
        # If it returns an argument, its caller must still read the two apart: the user may replace this module.
        arguments = self._arguments.pop(depth)
        returned = renamed(returned, list(arguments))
        record_result(depth, returned, arguments)
        return returned

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        tensors = tensors_of((args, kwargs))
        if any(x in self._homes for x in tensors):
            args, kwargs = pytree.tree_map_only(torch.nn.Parameter, self._as_traced, (args, kwargs))
        if name == "scaled_dot_product_attention":
            self._note_rate(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        call = self.repeats.describe(func, args, kwargs)
        if self.repeats.is_replaying:
            return self.repeats.answer(call)
        self.repeats.check_traced(tensors)
        if kwargs.get("out") is not None and torch.is_grad_enabled():
            # PyTorch allows this only without gradients, and the exporter of 2.8 leaves them on inside `no_grad`.
            args = tuple(x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in args)
        result = self._replace(func, name, args, kwargs)
        if result is NotImplemented:
            result = self._replace_packed(name, args)
        if result is NotImplemented:
            try:
                with patches.for_all_sizes() if name in _ASKING_FOR_LAYOUT else contextlib.nullcontext():
                    result = func(*args, **kwargs)
            except Exception as error:
                if name in _READING_VALUES:
                    self._errors.append(error)
                raise
        if name == "rand" or (name == "uniform_" and args[1:] in ((), (0, 1)) and not kwargs):
            self._uniform_draws[id(result)] = result
        elif name.endswith("_") and isinstance(result, torch.Tensor):  # a write may have changed its range
            self._uniform_draws.pop(id(result), None)
        if self._bounds_sizes and isinstance(result, torch.Tensor) and _most_terms(result) > MOST_TERMS:
            raise TooIntricate
        self.repeats.note(call, result)
        return result

    def _as_traced(self, weight: torch.nn.Parameter) -> torch.Tensor:
        """A weight that the code finds in a plain list or a closure would become a constant."""
        if weight not in self._homes:
            return weight
        table, name = self._homes[weight]
        return table[name]

    def _note_rate(self, rate: Any) -> None:
        path = self.running[-1]
        children = self._modules[path].named_children()
        names = (name for name, child in children if type(child) is torch.nn.Dropout and child.p is rate)
        holder = next((f"{path}.{name}".lstrip(".") for name in names), None)
        self.attention_rates[path] = holder if self.attention_rates.get(path, holder) == holder else None

    def _replace(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.reads_requires_grad |= func == torch.Tensor.requires_grad.__get__
        self.uses_modes |= func is torch.autograd.grad  # a dropout's mode decides whether its output is its input
        if (result := record_autograd(func, args, kwargs)) is not NotImplemented:
            return result
        if func == torch.Tensor.data.__get__:  # the exporter would take the result for a new constant
            return args[0].detach()
        if func == torch.Tensor.data.__set__:
            if args[0].shape != args[1].shape or args[0].dtype != args[1].dtype:
                raise RuntimeError("it assigns a tensor of another shape or dtype to `.data`")
            args[0].detach().copy_(args[1].detach())
            return None
        if name == "__bool__" and isinstance(args[0], FakeTensor) and args[0].constant is None:
            if (check := check_at(sys._getframe(2))) is None:
                return NotImplemented
            self._note_if_caught(check.raises)
            return check.passing_outcome
        if name in _LOOKUPS and any(isinstance(index, FakeTensor) for index in tensors_of(args[_LOOKUPS[name]])):
            # A handler for all errors is not there for a bad index, which gives NaN as it does elsewhere.
            self._note_if_caught(IndexError, unless=Exception)
        if name in _RAISING_FOR_VALUES and isinstance(args[0] if args else None, FakeTensor):
            self._note_if_caught(_RAISING_FOR_VALUES[name])
        if func is torch.Tensor.register_hook:
            self.caveats.append(Caveat((self.running[-1],), GRADIENT_HOOKS))
            return torch.utils.hooks.RemovableHandle(collections.OrderedDict())
        if name == "contiguous" and isinstance(args[0], FakeTensor) and not kwargs:
            return _contiguous(args[0])
        if name in ("to", "as_tensor") and _only_names_own_device(args, kwargs):
            return args[0]  # the exporter would add a cast to the example's dtype, and so round a fractional timestep
        if func is torch.nn.functional.ctc_loss:
            return _ctc_loss(*args, **kwargs)
        if func is torch.linspace and len(args) == 3 and isinstance(args[2], torch.SymInt):
            return _linspace(*args, **kwargs)
        if name == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
            return _grouped_mm(*args, **kwargs)
        if len(args) == 2 and id(args[0]) in self._uniform_draws:
            outcome = certain_outcome(name, args[1])
            if (
                outcome is not None
                and all(isinstance(size, int) and size == 1 for size in args[0].shape)
                and args[0].ndim < 2
            ):
                return torch.tensor([outcome] if args[0].ndim else outcome)
        return NotImplemented

    def _replace_packed(self, name: str, args: tuple) -> Any:
        """The exporter cannot follow sizes that depend on the lengths, so these operators keep them from it."""
        if name == "_pack_padded_sequence":
            x, _, batch_first = args
            data, batch_sizes = operators.pack(*args)
            self._batches[id(batch_sizes)] = batch_sizes, x.shape[0 if batch_first else 1]
            return data, batch_sizes
        if args and id(args[0]) in self._batches:
            if name == "__getitem__" and isinstance(args[1], int) and args[1] == 0:
                return self._batches[id(args[0])][1]
            # That function compares the longest length with `total_length`. Zero stands for "as long as needed".
            if name == "size" and sys._getframe(2).f_code is pad_packed_sequence.__code__:
                return 0
        if len(args) > 1 and id(args[1]) in self._batches:
            if name == "_pad_packed_sequence":
                return operators.pad(*args, self._batches[id(args[1])][1])
            if name in CELLS:
                data, batch_sizes, state, *options = args
                states = list(state) if name == "lstm" else [state]
                batch_first = getattr(self._modules[self.running[-1]], "batch_first", False)
                return tuple(operators.recurrence(name, data, batch_sizes, states, *options, batch_first))
        return NotImplemented


def _describe(frame: FrameType, line: int) -> str:
    code = linecache.getline(frame.f_code.co_filename, line).strip()
    return printable(f"at `{code}` in `{frame.f_code.co_qualname}`")


def _check_unless_packed(check: Any, x: Any, state: Any, batch_sizes: Any) -> None:
    """For a packed sequence it would fix the batch size."""
    if batch_sizes is None:
        check(x, state, batch_sizes)


def _contiguous(x: FakeTensor) -> torch.Tensor:
    """A tensor may be contiguous only at the example's sizes, as the crop of an image that needed no padding is."""
    with x.fake_mode.shape_env.suppress_guards():
        result = x.contiguous()
    if result is x and not torch._prims_common.is_contiguous(x, false_if_dde=True):
        return x.clone(memory_format=torch.contiguous_format)
    return result


def _only_names_own_device(args: tuple, kwargs: dict[str, Any]) -> bool:
    x, *options = (*args, *kwargs.values())
    devices = [torch.device(option) for option in options if isinstance(option, torch.device | str)]
    return isinstance(x, FakeTensor) and len(devices) == len(options) and all(each == x.device for each in devices)


def _ctc_loss(*args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(torch.nn.functional.ctc_loss).bind(*args, **kwargs)
    given.apply_defaults()
    log_probs, targets, *lengths, blank, reduction, zero_infinity = given.args
    if not all(isinstance(each, torch.Tensor) for each in lengths):
        return NotImplemented
    return operators.ctc_loss(
        log_probs, targets, *lengths, blank, ["none", "mean", "sum"].index(reduction), zero_infinity
    )


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, device: Any = None, **others: Any) -> Any:
    if others or not all(isinstance(bound, int | float) for bound in (start, end)):
        return NotImplemented
    return operators.linspace(start, end, steps, dtype=dtype).to(device or torch.get_default_device())


def _grouped_mm(x: Any, matrices: Any, offs: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    if bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    return operators.grouped_mm(x, matrices, offs)


def _most_terms(tensor: Any) -> int:
    formulas = (size.node.expr for size in tensor.shape if isinstance(size, torch.SymInt))
    return max(map(_count_terms, formulas), default=0)


@functools.lru_cache(maxsize=4096)
def _count_terms(formula: Any) -> int:
    return 1 + sum(map(_count_terms, formula.args))
