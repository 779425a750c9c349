"""All our patches of Paddle, which has no public hook for any of them. Each raises if it does not take hold."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import paddle

from converters.frontends.patching import PatchFailed, patched


@contextlib.contextmanager
def safe_export() -> Iterator[None]:
    """Keeps `paddle.jit.save` from reading freed memory, which gives errors or crashes at random (as of 3.3.1)."""
    with _fresh_tables(), _copied_loop_arguments():
        yield


@contextlib.contextmanager
def _fresh_tables() -> Iterator[None]:
    """The exporter files a program's values under the program's `id`, and leaves them there if it fails.

    A later program that gets the same `id` would find the values of one that no longer exists.
    """
    recorder = "jit.dy2static.parameter_recorder"
    with (
        patched(paddle, f"{recorder}._global_parameter_recorder.params_dict", {}),
        patched(paddle, f"{recorder}._global_parameter_recorder.tensor2value", {}),
        patched(paddle, f"{recorder}._global_inplace_map.params_dict", {}),
    ):
        yield


@contextlib.contextmanager
def _copied_loop_arguments() -> Iterator[None]:
    """`Block.args` returns views of a C++ vector, which is freed when a loop gains a variable.

    If the loop's results then land at the same address, pybind11 returns the old views for them instead of copies,
    and the code after the loop reads freed memory.
    """
    views_of_arguments = getattr(paddle.pir.Block, "args", None)

    def copies_of_arguments(block: Any) -> list[Any]:
        return [view._clone() for view in views_of_arguments(block)]  # type: ignore[misc]

    with patched(paddle, "pir.Block.args", copies_of_arguments):
        yield


@contextlib.contextmanager
def keeping_modes() -> Iterator[None]:
    """Keeps `paddle.jit.save` from switching every operator of the program to eval mode."""
    skipped = mock.Mock()
    with patched(paddle, "static.pir_io._inference_optimize", skipped):
        yield
    if not skipped.called:
        raise PatchFailed(paddle, "capture a layer in training mode")


@contextlib.contextmanager
def replacing_operators(stand_ins: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replaces operators of `_C_ops`, in which all of Paddle's Python functions end."""
    probe = mock.Mock(side_effect=lambda x, *options: x)
    with patched(paddle, "_C_ops.dropout", probe):
        paddle.nn.functional.dropout(paddle.ones([1]), training=False)
    if not probe.called:
        raise PatchFailed(paddle, "follow a layer's random numbers")

    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patched(paddle, f"_C_ops.{name}", stand_in))
        yield
