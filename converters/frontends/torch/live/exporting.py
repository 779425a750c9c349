"""One call of `torch.export` on a live module, which leaves that module as it was."""

import contextlib
import copy
import functools
import inspect
import io
import linecache
import logging
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.formats.arrays import to_numpy
from converters.formats.pt2 import Exported
from converters.frontends.observing import Modules, noting_host_draws, preserved
from converters.frontends.torch import archives
from converters.frontends.torch.live import patches
from converters.frontends.torch.live.derivatives import recording_transforms
from converters.frontends.torch.live.frames import is_models_code
from converters.frontends.torch.live.functions import record_function
from converters.frontends.torch.live.inputs import Example, tensors_of
from converters.frontends.torch.live.observer import Observer
from converters.frontends.torch.live.repeats import NeedsWeights, Unequal, is_plain
from converters.frontends.torch.live.values import fix_under_jit, fixing_values, stored_numbers
from converters.frontends.torch.markers import HIDDEN_WEIGHTS

Around = Callable[[], contextlib.AbstractContextManager]


class Comparison(NamedTuple):
    """Of two numbers, or formulas of sizes."""

    method: str
    """Such as `__eq__`."""
    first: Any
    second: Any
    code: CodeType | None = None
    """The function that made it."""


class Export(NamedTuple):
    program: Any
    example: Example
    """With the `dynamic_shapes` that worked."""
    caveats: list[Caveat]
    drew: list[str]
    """The modules that drew from NumPy or `random`."""
    is_observed: bool
    attention_rates: dict[str, str | None]
    """As the observer has them."""
    comparisons: set[Comparison]
    """Those that the module's code made."""
    uses_modes: bool
    """As the observer has it."""
    hidden_weights: dict[str, torch.Tensor]
    """By name, those that the program lacks, because only its `repeats` markers need them."""
    wrong_sizes: Sequence[dict[Any, int]] = ()
    """As `small_sizes.wrong_sizes` gives them."""


def modules_of(module: Any) -> Modules:
    return dict(module.named_modules(remove_duplicate=False))


@contextlib.contextmanager
def left_as_it_was(module: Any) -> Iterator[Modules]:
    """A model's own `train()` may freeze weights. It gives the `modules_of` this one, which are slow to list."""
    modules = modules_of(module)
    flags = [(weight, weight.requires_grad) for weight in _weights_of(modules)]
    try:
        with preserved(modules):
            yield modules
    finally:
        for weight, requires_grad in flags:
            weight.requires_grad_(requires_grad)


def _weights_of(modules: Modules) -> list[torch.Tensor]:
    return [weight for module in modules.values() for weight in module._parameters.values() if weight is not None]


@contextlib.contextmanager
def without_drawing(module: Any, note: Callable[[], None] = lambda: None) -> Iterator[None]:
    """For running the module, or a copy of it, without a trace on it or on any random state.

    `note` is called for each draw from NumPy or `random`.
    """
    with left_as_it_was(module) as modules:
        devices = {x.device.index for x in _weights_of(modules) if x.is_cuda}
        with torch.random.fork_rng(devices), noting_host_draws(modules, note):
            yield


def copy_of(module: Any) -> Any:
    """`deepcopy` alone fails on a weight that a hook has computed, and loses the hooks of a stored one."""
    attributes = (value for inner in module.modules() for value in vars(inner).values())
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf}
    twin = copy.deepcopy(module, computed)
    for weight, copied in zip(module.parameters(), twin.parameters(), strict=True):
        for hook in (weight._backward_hooks or {}).values():
            copied.register_hook(hook)
    return twin


def export(module: Any, example: Example, observer: Observer | None, around: Around = contextlib.nullcontext) -> Export:
    """In the modes that the modules are in. Use it inside `left_as_it_was`. Its code runs inside `around()`."""
    if observer is None:
        return _export(module, example, None, around)
    if example.fixes_values:  # two blocks that make the same calls may then read different values
        observer.attach(skips_repeats=False)
        return _export(module, example, observer, around)
    with contextlib.suppress(Unequal):
        with contextlib.suppress(NeedsWeights), left_as_it_was(module):
            observer.attach(skips_repeats=True, hides_weights=True)
            return _export(module, example, observer, around)
        with left_as_it_was(module):
            observer.attach(skips_repeats=True)
            return _export(module, example, observer, around)
    observer.attach(skips_repeats=False)
    return _export(module, example, observer, around)


def _export(module: Any, example: Example, observer: Observer | None, around: Around) -> Export:
    forward, compared = module.forward, list[Comparison]()
    numbers = stored_numbers(module) if example.fixes_values else {}

    def note(code: CodeType, method: str, first: Any, second: Any) -> None:
        if isinstance(second, int | float | torch.SymInt | torch.SymFloat):
            compared.append(Comparison(method, first, second, code))

    def observed(*args: Any, **kwargs: Any) -> Any:
        with (
            fixing_values(example, tensors_of((args, kwargs)), {module.get_buffer(k): x for k, x in numbers.items()}),
            recording_transforms(),
            patches.diverting_functions(record_function),
            patches.noting_comparisons(note, tensors_of((args, kwargs))),
            observer.observing() if observer else contextlib.nullcontext(),
            around(),
        ):
            result = forward(*args, **kwargs)
        if observer:
            observer.repeats.check_traced(tensors_of(result))
        return result

    # The exporter cannot match `dynamic_shapes` with inputs that land in `**kwargs`, so each gets a parameter.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in example.by_name]
    observed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = observed
    with (
        patches.without_looking_at_values(),
        patches.without_idle_work(),
        patches.with_few_conditions(),
        patches.with_free_lengths(module),
        patches.planning_for_the_example(),
        patches.any_length() as check,
        forgetting(module),
        torch.enable_grad(),
    ):
        program = torch.export.export(module, example.args, example.kwargs, dynamic_shapes=example.dynamic_shapes)
        check(program)
    fix_under_jit(program, example)

    return Export(
        program,
        example,
        caveats=observer.caveats if observer else [],
        drew=list(observer.drew) if observer else [],
        is_observed=observer is not None,
        attention_rates=observer.attention_rates if observer else {},
        comparisons={each._replace(first=_formula(each.first), second=_formula(each.second)) for each in compared},
        uses_modes=observer is None or observer.uses_modes,
        hidden_weights={name: weight for weight, name in observer.repeats.hidden.items()} if observer else {},
    )


def _formula(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else number


@contextlib.contextmanager
def forgetting(module: Any) -> Iterator[None]:
    """Empties the methods with a `functools.cache`, whose results may come from weights, or from an earlier export."""
    owners = {owner for inner in module.modules() for owner in (inner, *type(inner).__mro__)}
    members = (_function_in(member) for owner in owners for member in vars(owner).values())
    with contextlib.ExitStack() as afterwards:
        for method in (inner for member in members for inner in (member, *enclosed_by(member))):
            if isinstance(method, functools._lru_cache_wrapper):
                method.cache_clear()
                afterwards.callback(method.cache_clear)
        yield


def _function_in(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def enclosed_by(function: Any) -> Iterator[Any]:
    """The values in its closure, such as the function that a decorator wraps."""
    for cell in function.__closure__ or () if inspect.isfunction(function) else ():
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            yield cell.cell_contents


def cause_of(error: Exception) -> str:
    """One sentence without its full stop, with the line of the user's code."""
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "it branches on a tensor's value, or takes a size from one"
    else:
        cause = f"it raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    lines = [
        linecache.getline(frame.f_code.co_filename, number).strip()
        for frame, number in traceback.walk_tb(error.__traceback__)
        if is_models_code(frame)
    ]
    own = list(filter(None, lines))
    return f"{cause}, at `{own[-1]}`" if own else cause


def serialize(program: Any, hidden_weights: Mapping[str, torch.Tensor] = MappingProxyType({})) -> archives.Program:
    file = io.BytesIO()
    specs = [program.call_spec.in_spec, program.call_spec.out_spec]
    weights = _views_of_weights({**program.state_dict, **hidden_weights})
    with contextlib.ExitStack() as cleanup:
        # Writing the weights and reading them back would make two more copies of them.
        stand_ins = {name: torch.nn.Parameter(torch.empty(0)) for name in weights if name not in hidden_weights}
        cleanup.callback(program.state_dict.update, dict(program.state_dict))
        program.state_dict.update(stand_ins)
        for spec in specs:
            specs += spec.children() if hasattr(spec, "children") else spec.children_specs  # before 2.10
            if pytree.is_namedtuple_class(spec.context) and spec.context not in pytree.SUPPORTED_SERIALIZED_TYPES:
                cleanup.enter_context(patches.registered_for_saving(spec.context))
        try:
            with patches.without_idle_work(), patches.saving_all_arithmetic():
                torch.export.save(program, file)
        except Exception as error:
            raise ConversionError(
                f"`torch.export` cannot write this model: {error}\nWrite it in Flax and use `load_weights`."
            ) from error
    archive = archives.read(zipfile.ZipFile(file))
    assert archive is not None
    assert isinstance(archive.contents, Exported)
    archive.contents.weights |= weights
    archive.contents.program[HIDDEN_WEIGHTS] = list(hidden_weights)
    return archive._replace(stored_bytes=archive.stored_bytes + sum(array.nbytes for array in weights.values()))


def _views_of_weights(state: dict[str, Any]) -> dict[str, np.ndarray]:
    """The ordinary parameters, and whatever is tied to them. A capture may still change other buffers."""
    ordinary = {name: x for name, x in state.items() if is_plain(x)}
    addresses = {x.data_ptr() for x in ordinary.values() if isinstance(x, torch.nn.Parameter) and x.numel()}
    # Through DLPack, because a tensor that has given NumPy its memory can never be resized again.
    return {name: to_numpy(torch.from_dlpack(x.detach())) for name, x in ordinary.items() if x.data_ptr() in addresses}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the graph of each attempt that fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
