"""Lets Qwix see the products of layers, and nothing else.

While a model from Qwix runs, Qwix replaces `lax.dot_general` and its like, and looks on the stack for the module that
has called them. Our kernels do not call those for a layer's product, and do call them for much else. Qwix is no
dependency: unless it has been imported, nothing here has any effect.
"""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

_suspended = contextvars.ContextVar[tuple[int, ...]]("suspended", default=())


def _manager() -> Any:
    return getattr(sys.modules.get("qwix._src.interception"), "interception_manager", None)


@contextlib.contextmanager
def hidden() -> Iterator[bool]:
    """Inside, JAX's functions are JAX's own. It gives whether a model from Qwix is running."""
    manager = _manager()
    interceptors = manager.disable_interception() if manager else []
    token = _suspended.set((*_suspended.get(), *interceptors))
    try:
        yield bool(_suspended.get())
    finally:
        _suspended.reset(token)
        if interceptors:
            manager.enable_interception(interceptors)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Undoes `hidden`, for the call of a layer."""
    if not (interceptors := _suspended.get()):
        yield
        return
    _manager().enable_interception(list(interceptors))
    token = _suspended.set(())
    try:
        yield
    finally:
        _suspended.reset(token)
        _manager().disable_interception()


def current_rule(operator: str) -> Any:
    """Qwix's rule for this operator in the module that is running, if it changes anything there."""
    config = sys.modules.get("qwix._src.qconfig")
    rule = config and config.get_current_rule(operator)
    return rule if rule and (rule.weight_qtype or rule.act_qtype or is_lora(rule)) else None


def is_lora(rule: Any) -> bool:
    return hasattr(rule, "rank")


def can_convolve(rule: Any, groups: int) -> bool:
    """Qwix quantises a convolution only together with its input, and its adapter would mix the groups."""
    return rule.act_qtype == rule.weight_qtype and not (is_lora(rule) and groups > 1)
