"""Named boundaries around kernels, at which an exporter can put an operator of its own format.

Outside `exporting` a boundary is an ordinary call, and leaves no trace in a jaxpr.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from fusedops.kernels.interception import hidden

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Exporter = Callable[..., Any]
"""Called as `exporter(kernel, *args, **kwargs)`. It returns the kernel's result, or `NotImplemented` to let it run."""

_exporter = jax.make_user_context(default_value=None)  # unlike a plain global, it is part of `jit`'s cache key


def exporting(exporter: Exporter) -> contextlib.AbstractContextManager:
    """Inside, `exporter` is offered each call of a boundary, and every kernel takes its plainest form."""
    return _exporter(exporter)


def is_exporting() -> bool:
    return _exporter.value is not None


def offer(kernel: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
    """What the exporter makes of this call, or `NotImplemented`."""
    return _exporter.value(kernel, *args, **kwargs) if is_exporting() else NotImplemented


def boundary(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets an exporter replace the calls of `kernel`. Qwix does not see the products in it."""

    @functools.wraps(kernel)
    @hidden()
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = offer(call, *args, **kwargs)
        return kernel(*args, **kwargs) if result is NotImplemented else result

    return call
