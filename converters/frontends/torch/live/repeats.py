"""Has the exporter trace only the first of several equal blocks, since tracing is most of a capture's time.

Equality is proved by running each block's own code. While the first is traced, each of its calls of PyTorch is logged.
A later block then runs against that log: each call must be the same as the logged one, and gets a stand-in for the
logged result without being computed. If all calls were the same, the export gets one `repeats` marker for the block,
and `exported_repeats.py` copies the first block's nodes to that place. If not, the export starts again without this.

The exporter also spends time on each weight. So it is not shown those of the blocks that are expected to repeat, and
their markers only name them.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from converters.common.trees import nested_items, nested_map
from converters.frontends.observing import Modules
from converters.frontends.torch.live import operators
from converters.frontends.torch.live.derivatives import run_marker
from converters.frontends.torch.live.tree import attributes_by_path

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_SEQUENCES = tuple | list
_CONSTANTS = bool | int | float | complex | str | None | torch.dtype | torch.device
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_SHOWN = 2
"""So many of a list's similar blocks show their weights. The first often gets its input in another layout."""


class Unequal(BaseException):
    """A block has not done what an earlier one did. The model's own code must not be able to catch this."""


class NeedsWeights(Unequal):
    """Code that is being traced has used a weight that is hidden from the exporter."""


@dataclasses.dataclass(frozen=True)
class _Numbered:
    """A tensor, by its place among those that a block got or made."""

    number: int


@dataclasses.dataclass
class _Log:
    key: int
    calls: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    """Each call with its result."""
    count: int = 0
    """Of the tensors that the block made."""
    made_results: list[torch.Tensor] = dataclasses.field(default_factory=list)
    result: Any = None
    can_repeat: bool = True


class _Run:
    """One call of a block. It numbers the block's tensors, so that the calls of two blocks can be compared."""

    def __init__(self, path: str, log: _Log, given: list[torch.Tensor]) -> None:
        self.path, self.log = path, log
        self.tensors = list(given)
        self.numbers = {id(x): number for number, x in reversed(list(enumerate(given)))}

    def add(self, tensor: torch.Tensor) -> None:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)

    def describe(self, value: Any) -> Any:
        """What must be the same for two blocks. Any other object, such as a tensor from elsewhere, must be itself."""
        if isinstance(value, _SEQUENCES):
            return type(value), *map(self.describe, value)
        if type(value) is int or isinstance(value, _SYMBOLIC):
            return _Size(value)
        if id(value) in self.numbers:
            return _Numbered(self.numbers[id(value)])
        if isinstance(value, dict):
            return type(value), *((key, self.describe(item)) for key, item in value.items())
        if isinstance(value, slice):
            return slice, self.describe((value.start, value.stop, value.step))
        if isinstance(value, _CONSTANTS):
            return repr(value)
        return _Itself(value)


class _Itself:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Size:
    """It is compared by its present formula, since the exporter joins two symbols once it finds them equal."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def formula(self) -> Any:
        return self.value if type(self.value) is int else self.value.node.expr

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Size) and other.formula == self.formula

    def __hash__(self) -> int:
        return 0


class _Recording(_Run):
    def note(self, call: Any, result: Any) -> None:
        def numbered(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor | _SYMBOLIC) and free_unbacked_symbols(leaf):
                self.log.can_repeat = False  # each block would need symbols of its own for such sizes
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if id(leaf) not in self.numbers:
                self.add(leaf)
                self.log.count += 1
            return _Numbered(self.numbers[id(leaf)])

        self.log.calls.append((call, _mapped(numbered, result)))


class _Replay(_Run):
    def __init__(self, path: str, log: _Log, given: list[torch.Tensor]) -> None:
        super().__init__(path, log, given)
        self.remaining = iter(log.calls)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for _ in range(log.count):
                self.add(torch.empty(0))

    def answer(self, call: Any) -> Any:
        logged, result = next(self.remaining, (None, None))
        if logged != call:
            raise Unequal
        return _mapped(lambda leaf: self.tensors[leaf.number] if isinstance(leaf, _Numbered) else leaf, result)


class Repeats:
    """For one export. `Observer` shows it each call of PyTorch."""

    def __init__(self) -> None:
        self._logs: dict[Hashable, _Log] = {}
        self._run: _Run | None = None
        self.hidden: dict[torch.Tensor, str] = {}
        """The weights that the exporter does not see, with their names."""
        self._places: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        """Each of those with the table that has it, and its key there."""

    def attach(self, modules: Modules, hides_weights: bool) -> None:
        """Changes the modules, so use it inside `preserved`."""
        kinds = _likely_repeated(modules)
        for path, kind in kinds.items():
            block = modules[path]
            block.forward = functools.wraps(block.forward)(
                functools.partial(self._call, path, kind, block, block.forward)
            )
        for path in _hideable(modules, kinds) if hides_weights else ():
            self.hidden |= {weight: name for name, weight in modules[path].named_parameters(path)}
        tables = [module._parameters for module in modules.values()] if self.hidden else []
        self._places = [(table, key, x) for table in tables for key, x in table.items() if x in self.hidden]
        self._hide()

    def _hide(self) -> None:
        for table, key, _ in self._places:
            table[key] = None

    @contextlib.contextmanager
    def showing_weights(self) -> Iterator[None]:
        """For the time that the model's own code runs."""
        for table, key, weight in self._places:
            table[key] = weight
        try:
            yield
        finally:
            self._hide()

    def check_traced(self, tensors: Iterable[torch.Tensor]) -> None:
        if any(x in self.hidden for x in tensors):
            raise NeedsWeights

    @property
    def is_replaying(self) -> bool:
        return isinstance(self._run, _Replay)

    def describe(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad and self._logs:  # it follows tensors by names that a copied block does not have
            raise Unequal
        return self._run and (func, self._run.describe((args, kwargs)))

    def answer(self, call: Any) -> Any:
        assert isinstance(self._run, _Replay)
        return self._run.answer(call)

    def note(self, call: Any, result: Any) -> None:
        if isinstance(self._run, _Recording):
            self._run.note(call, result)

    def note_entry(self, path: str) -> None:
        """Two submodules without weights may make the same calls, and a user may replace either."""
        if self._run:
            call = path.removeprefix(self._run.path)
            self.answer(call) if self.is_replaying else self.note(call, None)

    def _call(self, path: str, kind: int, block: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Without gradients, the exporter would put the block's nodes into a graph of their own.
        if self._run or not torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        passed = [x for _, x in nested_items((args, kwargs)) if isinstance(x, FakeTensor) and x.constant is None]
        given = [*passed, *block.buffers(), *block.parameters()]
        run = _Run(path, _Log(len(self._logs)), given)
        with torch._C.DisableTorchFunction():
            types = tuple((x.dtype, x.requires_grad, run.describe((tuple(x.shape), x.stride()))) for x in given)
        key = kind, types, run.describe((given, args, kwargs))

        call = functools.partial(forward, *args, **kwargs)
        if key not in self._logs:
            self._logs[key] = run.log
            return self._record(_Recording(path, run.log, given), call)
        if not self._logs[key].can_repeat:
            return call()
        return self._repeat(path, self._logs[key], given, call)

    def _running(self, run: _Run, call: Callable[[], Any]) -> Any:
        self._run = run
        try:
            return call()
        finally:
            self._run = None

    def _record(self, run: _Recording, call: Callable[[], Any]) -> Any:
        log, given = run.log, list(run.tensors)
        operators.block_start(given, log.key)
        try:
            result = self._running(run, call)
        except Exception:
            log.can_repeat = False  # the model may catch this, and go on
            raise
        log.result, log.made_results = run.describe(result), _made_in(run, result, len(given))
        operators.block_end(log.made_results, log.key)
        return result

    def _repeat(self, path: str, log: _Log, given: list[torch.Tensor], call: Callable[[], Any]) -> Any:
        run = _Replay(path, log, given)
        try:
            result = self._running(run, call)
        except Exception as error:  # a stand-in was not good enough for its code
            raise Unequal from error
        if next(run.remaining, None) or run.describe(result) != log.result:
            raise Unequal
        shown = [x for x in given if x not in self.hidden]
        names = [self.hidden[x] for x in given[len(shown) :]]
        real = operators.repeats(shown, log.made_results, log.key, json.dumps(names))
        replacements = dict(zip(map(id, _made_in(run, result, len(given))), real, strict=True))
        result = _mapped(lambda leaf: replacements.get(id(leaf), leaf), result)

        stand_ins = [weakref.ref(x) for x in run.tensors[len(given) :]]
        run.tensors.clear()
        if any(stand_in() is not None for stand_in in stand_ins):
            raise Unequal  # the block has kept a tensor, for other code to read
        return result


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return value if isinstance(value, torch.Size) else nested_map(change, value)


def _made_in(run: _Run, result: Any, given: int) -> list[torch.Tensor]:
    tensors = {id(x): x for _, x in nested_items(result) if isinstance(x, torch.Tensor)}
    return [x for key, x in tensors.items() if run.numbers.get(key, -1) >= given]


def _likely_repeated(modules: Modules) -> dict[str, int]:
    """The outermost blocks that look like another, each with a number for its kind. This only saves vain attempts."""
    attributes = attributes_by_path(modules)
    paths = {id(module): path for path, module in modules.items()}

    def looks(block: Any) -> Iterator[tuple]:
        for name, inner in block.named_modules():
            plain_tensors = tuple(id(x) for x in vars(inner).values() if isinstance(x, torch.Tensor))
            shapes = tuple(x.shape for x in inner.parameters(recurse=False))
            yield name, type(inner), inner.training, attributes[paths[id(inner)]], shapes, plain_tensors

    kinds = collections.defaultdict[Hashable, list[str]](list)
    for path, module in modules.items():
        if path.rpartition(".")[2].isdecimal() and module._modules and not isinstance(module, torch.jit.ScriptModule):
            kinds[tuple(looks(module))].append(path)
    alike = {path: kind for kind, group in enumerate(kinds.values()) if len(group) > 1 for path in group}
    return {path: kind for path, kind in alike.items() if not any(path.startswith(f"{other}.") for other in alike)}


def _hideable(modules: Modules, kinds: Mapping[str, int]) -> Iterator[str]:
    """The blocks that are nearly sure to repeat another, and whose weights are plain and are theirs alone."""
    owners = collections.Counter(x for _, x in modules[""].named_parameters(remove_duplicate=False))
    counts = collections.Counter[tuple[str, int]]()
    for path, kind in kinds.items():
        group = path.rpartition(".")[0], kind
        counts[group] += 1
        if counts[group] <= _SHOWN:
            continue
        # These two keep their weights in a second place.
        is_special = any(isinstance(x, torch.nn.RNNBase | torch.jit.ScriptModule) for x in modules[path].modules())
        if not is_special and all(owners[x] == 1 and x.numel() and is_plain(x) for x in modules[path].parameters()):
            yield path


def is_plain(tensor: Any) -> bool:
    """Whether it is a float tensor whose memory NumPy can view."""
    is_ordinary = type(tensor) in (torch.nn.Parameter, torch.Tensor)
    return is_ordinary and tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype in _FLOATS


class Interpreter(torch.fx.Interpreter):
    """Runs an exported graph that may have `repeats` markers. `weights` has those that they name."""

    def __init__(self, module: torch.fx.GraphModule, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._weights = weights
        self.extra_traceback = False

    def run(self, *operands: Any) -> Any:
        return super().run(*operands, enable_io_processing=False)

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.target in (operators.takes, operators.returns):
            return None
        if (result := run_marker(self, node)) is not NotImplemented:
            return result
        if node.target is not operators.repeats:
            return super().run_node(node)
        shown, _, key, names = self.fetch_args_kwargs_from_env(node)[0]
        given = [*shown, *(self._weights[name] for name in json.loads(names))]
        start = next(n for n in self.graph.nodes if n.target is operators.block_start and n.args[1] == key)
        outer: dict[torch.fx.Node, Any] = self.env  # type: ignore[has-type]
        self.env = outer | dict(zip(start.args[0], given, strict=True))
        step = start.next
        while step.target is not operators.block_end:
            self.env[step] = self.run_node(step)
            step = step.next
        results, _ = self.fetch_args_kwargs_from_env(step)[0]
        self.env = outer
        return results
