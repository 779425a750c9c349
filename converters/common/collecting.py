"""Keeps Python's garbage collector from taking a third of the time that a deep model needs to convert."""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLDS = (50_000, 1_000, 100)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Imports make many lasting objects, and a conversion makes some for every layer.

    By default they set off full collections, each of which goes through all that PyTorch and JAX have loaded.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _THRESHOLDS[0]:  # the user, or a conversion in another thread, has seen to it
        yield
        return
    gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
