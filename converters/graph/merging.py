"""Merges a run in eval mode and a run in training into one, which follows `train()` and `eval()`.

Each call's steps are compared as `diff` compares lines. What both runs have is kept once, so the passes see it as they
would in eval mode alone. The rest goes into a `Fork` in the module where the runs part, so each module follows its own
mode. Any pairing of steps gives the right results; a good one only gives fewer forks.
"""

import collections
import difflib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from converters.graph.builder import fresh
from converters.graph.calls import Call, Fork, Interface, Step, defined_names
from converters.graph.dataflow import with_argument
from converters.graph.flags import follow_alone, follow_together, is_dropout, without_mode
from converters.graph.nests import same_nesting
from converters.graph.nodes import Argument, Node, Ref, Training, leaves, substitute

EVAL, TRAINING = range(2)

_PRODUCTS = ("matmul", "bmm", "einsum", "scaled_dot_product_attention")
_SOFTMAXES = ("softmax", "_softmax", "scaled_dot_product_attention")


class _Definition(NamedTuple):
    serial: int
    calls: tuple[Call, ...]
    """Those that were under way, from the root down."""
    fork: Fork | None
    """Set if only one mode computes it."""


def skeleton(node: Node) -> str:
    """All of a node but the names of its values."""
    return repr(substitute(node, lambda leaf: Ref("") if isinstance(leaf, Ref) else leaf, lambda name: ""))


class Merger:
    """Call `merge` once, and then `output` for each of the model's outputs.

    Args:
      inputs: pairs of the two runs' names for each input.
      assumed: the paths of modules that stayed in eval mode for the second run. Their flags are taken to follow it.
    """

    def __init__(self, inputs: Sequence[tuple[str, str]], assumed: Collection[str] = ()) -> None:
        self._assumed = assumed
        self._open: list[Call] = []
        self._serials = itertools.count(1)
        self._definitions: dict[str, _Definition] = {}
        self._chosen: dict[tuple[Argument, Argument], Ref] = {}
        self._passed: dict[tuple[int, Argument], Argument] = {}
        """For a mode and a value in it, the argument or the result of a call that holds that value in that mode."""
        self._running: Fork | None = None
        """The fork that is being filled, if it comes after all steps so far."""
        # The runs use the same names for different values, so a value of training gets its twin's name or a new one.
        self._names = collections.defaultdict(fresh, {trained: evaluated for evaluated, trained in inputs})

    def merge(self, evaluated: Call, trained: Call) -> Call:
        merged, outer = Call(evaluated.path, evaluated.kind), dict(self._passed)
        interface = evaluated.interface
        if interface and trained.interface:
            interface = interface.with_arguments(self._arguments(interface, trained.interface))
        self._open.append(merged)
        for eval_steps, training_steps, is_shared in _align(evaluated.steps, trained.steps):
            if not is_shared:
                self._differ(eval_steps, training_steps)
                continue
            for first, second in zip(eval_steps, training_steps, strict=True):
                if isinstance(first, Call) and isinstance(second, Call):
                    child = self.merge(first, second)  # this may add forks to `merged`, which must come before it
                    merged.steps.append(child)
                elif isinstance(first, Node) and isinstance(second, Node):
                    self._share(first, second)

        self._passed = outer
        if interface and trained.interface:
            # Choosing its results here, and not where they are read, lets the module's own `eval()` decide.
            merged.interface = interface.with_result(self._choose_all(interface.result, trained.interface.result))
        if len(self._open) > 1:  # the root stays open for `output`
            self._open.pop()
        return merged

    def output(self, evaluated: Argument, candidates: Sequence[Argument]) -> Argument:
        """Pairs an output with the one in training that is the same value, or else with the first."""
        renamed = [self._renamed(candidate) for candidate in candidates]
        return evaluated if evaluated in renamed else self._choose(evaluated, renamed[0])

    def _arguments(self, evaluated: Interface, trained: Interface) -> tuple[Argument, ...]:
        if len(evaluated.args) != len(trained.args):
            return tuple(map(self._in_eval, evaluated.arguments))
        twins = [*trained.args, *map(trained.kwargs.get, evaluated.kwargs)]
        return tuple(self._choose_all(*pair) for pair in zip(evaluated.arguments, twins, strict=True))

    def _choose_all(self, evaluated: Argument, trained: Argument) -> Argument:
        """As `_choose`, for each leaf of a nest. If training nests otherwise, its values go around the interface."""
        if not same_nesting(evaluated, trained):
            return self._in_eval(evaluated)
        twins = leaves(self._renamed(trained))

        def choose(leaf: Argument) -> Argument:
            twin = next(twins)
            chosen = self._choose(leaf, twin)
            if chosen != leaf or chosen != twin:
                self._passed |= {(mode, x): chosen for mode, x in enumerate((leaf, twin)) if isinstance(x, Ref)}
            return chosen

        return substitute(evaluated, choose)

    def _in_eval(self, nest: Argument) -> Argument:
        return substitute(nest, functools.partial(self._visible, mode=EVAL, reader=None))

    def _renamed(self, part: Argument) -> Argument:
        def rename(leaf: Argument) -> Argument:
            return Ref(self._names[leaf.name]) if isinstance(leaf, Ref) else leaf

        return substitute(part, rename, self._names.__getitem__)

    def _define(self, names: Sequence[str], fork: Fork | None = None, calls: Sequence[Call] = ()) -> None:
        definition = _Definition(next(self._serials), tuple(calls or self._open), fork)
        self._definitions |= dict.fromkeys(names, definition)

    def _definition(self, value: Argument) -> _Definition:
        """An input or a constant is there from the start."""
        from_the_start = _Definition(0, tuple(self._open[:1]), None)
        return self._definitions.get(value.name, from_the_start) if isinstance(value, Ref) else from_the_start

    def _share(self, evaluated: Node, trained: Node) -> None:
        call = self._open[-1]
        joined = follow_together(evaluated, trained, is_assumed=call.path in self._assumed)
        # `_align` has compared all but the arguments that follow the mode.
        has_mode = joined is not None and joined.evaluated is not evaluated
        if joined is None or (has_mode and skeleton(joined.evaluated) != skeleton(joined.trained)):
            self._fork([evaluated], [trained])
            return
        made = defined_names([evaluated])
        self._names |= zip(defined_names([trained]), made, strict=True)
        in_training: list[Argument] = []
        substitute(self._renamed(joined.trained), in_training.append)  # in the order in which `choose` is called
        twins = iter(in_training)

        def choose(leaf: Argument) -> Argument:
            twin = next(twins)
            return self._choose(leaf, twin) if isinstance(leaf, Ref) else leaf

        node = substitute(joined.evaluated, choose)
        call.steps.append(node)
        self._define(made)

    def _differ(self, evaluated: Sequence[Step], trained: Sequence[Step]) -> None:
        """A fork would hide attention from its pass, so steps that can run in both modes do."""
        if not _can_run_in_both(evaluated, trained):
            self._fork(evaluated, trained)
            return
        for step in evaluated:
            self._pass_through(step, EVAL)
        for step in trained:
            self._pass_through(step, TRAINING)

    def _pass_through(self, step: Step, mode: int) -> None:
        assert isinstance(step, Node)
        node = step if mode == EVAL else self._renamed(step)
        x, result = node.args[0], Ref(str(node.target))
        if not isinstance(x, Ref) or self._definition(x).fork is not None:
            self._fork([step], []) if mode == EVAL else self._fork([], [step])
        elif mode == TRAINING and not is_dropout(node):
            self._names[str(step.target)] = x.name
        else:
            if mode == TRAINING:
                node = with_argument(node, "train", Training())
            self._open[-1].steps.append(node)
            self._define([result.name])
            self._chosen[(result, x) if mode == EVAL else (x, result)] = result

    def _fork(self, evaluated: Sequence[Step], trained: Sequence[Step]) -> None:
        fork = self._running = Fork()
        fork.in_eval = [self._alone(step, EVAL, fork, self._open[-1].path) for step in evaluated]
        fork.in_training = [self._alone(step, TRAINING, fork, self._open[-1].path) for step in trained]
        self._open[-1].steps.append(fork)
        self._running = None

    def _alone(self, step: Step, mode: int, fork: Fork, path: str) -> Step:
        """A step that only one mode has."""

        def local(part: Argument) -> Argument:
            part = self._renamed(part) if mode == TRAINING else part
            return substitute(part, functools.partial(self._visible, mode=mode, reader=fork))

        if isinstance(step, Call):
            interface = step.interface and step.interface.with_arguments(local(step.interface.arguments))
            steps = [self._alone(inner, mode, fork, step.path) for inner in step.steps]
            return Call(step.path, step.kind, steps, interface and interface.with_result(local(interface.result)))
        assert isinstance(step, Node)
        node = local(follow_alone(step, in_training=mode == TRAINING, is_assumed=path in self._assumed))
        self._define(defined_names([node]), fork)
        return node

    def _visible(self, value: Argument, mode: int, reader: Fork | None) -> Argument:
        """The name by which `reader` gets a value, which may have been made inside another fork."""
        fork = self._definition(value).fork
        if fork is not None and fork is reader:
            return value
        # A fork that is getting another choice has run already, and so cannot read what was passed since.
        is_running = reader is None or reader is self._running
        if is_running and isinstance(value, Ref) and (mode, value) in self._passed:
            return self._passed[mode, value]
        if fork is None:
            return value
        name = next((name for name, values in fork.choices.items() if values[mode] == value), None)
        if name is not None:
            return Ref(name)
        return self._add_choice(fork, (value, None) if mode == EVAL else (None, value), self._definition(value))

    def _add_choice(self, fork: Fork, values: tuple[Argument, Argument], place: _Definition) -> Ref:
        fork.choices[name := fresh()] = values
        self._definitions[name] = place._replace(fork=None)
        return Ref(name)

    def _choose(self, evaluated: Argument, trained: Argument) -> Argument:
        """A value that is the first in eval mode and the second in training."""
        if evaluated == trained:
            return evaluated
        if (evaluated, trained) in self._chosen:
            return self._chosen[evaluated, trained]
        earlier, place = sorted(map(self._definition, (evaluated, trained)), key=lambda definition: definition.serial)
        fork = place.fork
        if fork is None or not (place.calls[-1] in self._open or earlier.fork is fork):
            # No fork can see both, so a new one goes into the innermost call that can.
            calls = [call for call in place.calls if call in self._open]
            calls[-1].steps.append(fork := Fork())
            self._running = fork
            place = _Definition(next(self._serials), tuple(calls), fork)
        values = self._visible(evaluated, EVAL, fork), self._visible(trained, TRAINING, fork)
        self._running = None
        self._chosen[evaluated, trained] = self._add_choice(fork, values, place)
        return self._chosen[evaluated, trained]


def _key(step: Step) -> str:
    assert not isinstance(step, Fork)
    return f"call {step.path}" if isinstance(step, Call) else skeleton(without_mode(step))


def _can_run_in_both(evaluated: Sequence[Step], trained: Sequence[Step]) -> bool:
    """Dropout can follow the mode, and so can the steps that are recorded or not because of it.

    `contiguous` is recorded only where the strides need it. `alias` is recorded where a module returns its argument,
    as dropout does in eval mode from torch 2.14 on.
    """

    def keeps_values(step: Step) -> bool:
        return isinstance(step, Node) and step.op in ("contiguous", "alias")

    others = [step for step in trained if not keeps_values(step)]
    return all(map(keeps_values, evaluated)) and all(isinstance(step, Node) and is_dropout(step) for step in others)


def _align(evaluated: list[Step], trained: list[Step]) -> Iterator[tuple[list[Step], list[Step], bool]]:
    """Runs of steps from each side, and whether they are the same."""
    keys = [_key(step) for step in evaluated], [_key(step) for step in trained]
    if keys[0] == keys[1]:
        yield evaluated, trained, True
        return
    runs = difflib.SequenceMatcher(None, *keys, autojunk=False).get_opcodes()
    attention = _attention_span(evaluated)
    for tag, start, end, training_start, training_end in runs:
        is_fork = tag != "equal" and not _can_run_in_both(evaluated[start:end], trained[training_start:training_end])
        if is_fork and attention and end > attention.start and start < attention.stop:
            # A fork in its midst would keep attention from being fused.
            yield evaluated, trained, False
            return
    for tag, start, end, training_start, training_end in runs:
        yield evaluated[start:end], trained[training_start:training_end], tag == "equal"


def _attention_span(steps: Sequence[Step]) -> range:
    """From what may be the first product of attention to the second. Empty unless the steps may hold attention."""
    ops = [step.op if isinstance(step, Node) else "call" for step in steps]
    products = [index for index, op in enumerate(ops) if op in _PRODUCTS]
    has_softmax = any(op in _SOFTMAXES for op in ops)
    return range(products[0], products[-1] + 1) if products and has_softmax else range(0)
