"""The wrapper through which `verify`, int8's calibration and the ONNX export stand between a module and its callers."""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from converters.common.trees import walk
from converters.layers.wrappers import Wrapper, add_wrapper, remove_wrapper

Watcher = Callable[..., Any]
"""Called as `watcher(call, *args, **kwargs)` in a module's place. `call(*args, **kwargs)` runs the module itself."""


class _Watched(Wrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return through_watcher(self, super().__call__)(*args, **kwargs)


def watch(module: nnx.Module, watcher: Watcher) -> None:
    """From now on `watcher` takes the module's calls, so do this to a copy. A second one stands outside the first."""
    if not isinstance(module, _Watched):
        add_wrapper(module, _Watched)
    vars(module)["_watcher"] = (*vars(module).get("_watcher", ()), watcher)


def unwatch(module: nnx.Module) -> None:
    if isinstance(module, _Watched):
        del vars(module)["_watcher"]
        remove_wrapper(module)


def own_class(module: Any) -> type:
    """Its class before anything watched it."""
    return module.inner_class if isinstance(module, _Watched) else type(module)


def is_watched(module: nnx.Module) -> bool:
    """Whether it, or any module below it, has a watcher."""
    return any(isinstance(node, _Watched) for _, node in walk(module))


def through_watcher(module: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """For a caller that runs `module` by another way than its `__call__`, as the executor does."""
    for watcher in vars(module)["_watcher"] if isinstance(module, _Watched) else ():
        call = functools.partial(watcher, call)
    return call
