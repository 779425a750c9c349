"""The Flax module that a converted model is made of."""

import functools
import html
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from flax import nnx

from converters.layers.qwix_weights import is_under_qwix
from converters.model import editing
from converters.model.config import config_of
from converters.model.display.tree import tree
from converters.model.interface import GraphModule, attributes_of, kind_of, source_of, stack_of, stored_graphs
from converters.model.runtime.executor import run_method
from converters.model.views import switch_weights


class Model(GraphModule):
    """A converted model, or one of its submodules. `load_model` creates these; you do not build one yourself.

    It is an `nnx.Module`. Call it with the same inputs as the source, in the same layout. Its submodules are attributes
    with the source's names, and you can index numbered ones, as in `model.layer1[0]`. Assign a module or a function to
    a submodule to replace it. A `Sequential` or a list of layers also supports slices, `del`, `append`, `insert` and
    `extend`. An edit that could not take effect raises an error.

    The other methods of a scripted model are available too, and so are those in `load_model`'s `methods`. A whole model
    from transformers has its settings as `config`.

    Examples:
      >>> import torch
      >>> source = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 100))
      >>> model = converters.load_model(torch.jit.script(source))
      >>> model[2] = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
      >>> model(np.ones((3, 4), np.float32)).shape
      (3, 8)
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(kwargs.pop("_method", "forward"), *args, **kwargs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return run_method(self, method, args, kwargs)

    def set_view(
        self,
        deterministic: bool | None = None,
        use_running_average: bool | None = None,
        use_adapters: bool | None = None,
    ) -> None:
        """Called by `nnx.view`.

        Args:
          deterministic: if True, turns dropout off, and scripted code sees `self.training` as False.
          use_running_average: if True, batch norms use their running statistics and leave them as they are.
          use_adapters: if False, the model computes what it would without its LoRA adapters.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average
        if use_adapters is not None:
            switch_weights(self, use_adapters)

    def __getattr__(self, name: str) -> Any:
        if name in stored_graphs(self):
            # Qwix sees only what goes through `__call__`.
            return functools.partial(self, _method=name) if is_under_qwix(self) else functools.partial(self._run, name)
        if name == "config" and (source := source_of(self)) and source.pretrained:
            return config_of(source.pretrained)
        if name in (values := self._source_values()):
            return values[name]
        if name in ("append", "insert", "extend"):
            # These are no methods of the class, because a source may have submodules with such names.
            return getattr(self, f"_{name}")
        if name == vars(self).get("_borrows"):
            return super().__getattr__(name)
        raise AttributeError(f"{kind_of(self)!r} has no submodule, tensor, attribute or method {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        editing.assign(self, name, value)

    def __delattr__(self, name: str) -> None:
        if stack_of(self) is not None and name in (names := editing.children_of(self)):
            del self[names.index(name)]
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *stored_graphs(self), *self._source_values()]

    def _source_values(self) -> dict[str, Any]:
        attributes = attributes_of(self)
        return dict(attributes.values) if attributes else {}

    def _name_of(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        children = editing.children_of(self)
        if stack_of(self) is not None or not (numbers := [int(name) for name in children if name.isdecimal()]):
            return children[operator.index(key)]
        # By number and not by position: a file may leave out a layer that does nothing, or has no weights.
        if (name := str(range(max(numbers) + 1)[operator.index(key)])) not in children:
            raise IndexError(f"The source does not record layer {key}. It has {numbers}.")
        return name

    def __getitem__(self, key: int | str | slice) -> Any:
        """A submodule by its name, or by its number or position as in a `Sequential`."""
        return editing.sliced(self, key) if isinstance(key, slice) else getattr(self, self._name_of(key))

    def __setitem__(self, key: int | str | slice, value: Any) -> None:
        if not isinstance(key, slice):
            setattr(self, self._name_of(key), value)
            return
        layers = editing.layers_of(self)
        layers[key] = [editing.placed(layer, self) for layer in value]
        editing.refill(self, layers)

    def __delitem__(self, key: int | str | slice) -> None:
        layers = editing.layers_of(self)
        del layers[editing.children_of(self).index(key) if isinstance(key, str) else key]
        editing.refill(self, layers)

    def _insert(self, index: int, layer: Any) -> None:
        self[index:index] = [layer]

    def _append(self, layer: Any) -> None:
        self._extend([layer])

    def _extend(self, new: Iterable[Any]) -> None:
        layers = [*editing.layers_of(self), *(editing.placed(layer, self) for layer in new)]
        # The layers that it has keep their names, unless a number is then taken twice.
        names = [*editing.children_of(self), *map(str, range(len(self), len(layers)))]
        editing.refill(self, layers, names if len(set(names)) == len(names) else ())

    def __iter__(self) -> Iterator[nnx.Module]:
        return (self[name] for name in editing.children_of(self))

    def __len__(self) -> int:
        return len(editing.children_of(self))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return tree(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(tree(self))}</pre>"
