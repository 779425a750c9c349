"""With `outputs=`, ends a capture before code that it cannot follow and does not need, such as a detector's NMS."""

import collections
import contextlib
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from converters.common.errors import ConversionError
from converters.frontends.observing import CAPTURE_LOCK, preserved
from converters.frontends.torch.live import patches
from converters.frontends.torch.live.exporting import modules_of
from converters.frontends.torch.live.inputs import tensors_of
from converters.graph.units import Unit


class _BranchesLater(ConversionError):
    """The code branches on a value, after each wanted module has run as often as `calls` says."""

    def __init__(self, calls: Mapping[str, int]) -> None:
        super().__init__("it branches on a tensor's value")
        self.calls = calls


class _Finished(BaseException):
    """The model's own code must not be able to catch this."""


def capture_until(outputs: str | Sequence[str] | None, module: Any, capture: Callable[[], Unit]) -> Unit:
    """`capture()`. If the module branches after the submodules at `outputs` have run, it is captured only that far."""
    paths = {outputs} if isinstance(outputs, str) else set(outputs or ())
    is_live = isinstance(module, torch.nn.Module) and not isinstance(module, torch.jit.ScriptModule)
    if not (paths and is_live and paths <= modules_of(module).keys() - {""}):
        return capture()
    last_calls: dict[str, int] = {}

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls, results = collections.Counter[str](), {}

        def note(path: str, result: Any) -> None:
            calls[path] += 1
            results[path] = result
            if calls == last_calls:
                raise _Finished

        # These hooks come after those of the observer, which must see each call end.
        with contextlib.ExitStack() as hooks, patches.unwinding_calls(), contextlib.suppress(_Finished):
            for path in paths:
                hook = self.get_submodule(path).register_forward_hook(lambda _, __, y, path=path: note(path, y))
                hooks.enter_context(hook)
            try:
                whole = self._whole_forward(*args, **kwargs)
            except GuardOnDataDependentSymNode as error:
                if last_calls or calls.keys() != paths:
                    raise
                raise _BranchesLater(calls) from error
            if not last_calls:
                return whole
        return tensors_of(list(results.values()))

    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    parameters = inspect.signature(module.forward).parameters.values()
    forward.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
    with CAPTURE_LOCK, preserved({"": module}):
        # Both lie in the module, so that a copy of it runs its own.
        vars(module).update(_whole_forward=module.forward, forward=types.MethodType(forward, module))
        try:
            return capture()
        except _BranchesLater as error:
            last_calls |= error.calls
        return capture()
