"""The one loop of all front ends: `loop(count, going, carried, body)`.

The body takes the index and the carried values, and returns whether to go on and their next values. Turns run in Python
until the rest can be compiled. So a first turn that changes a shape does no harm, and a loop that JAX cannot express is
simply unrolled.
"""

import logging
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from converters.graph.nodes import Node
from converters.layers.watching import is_watched
from converters.model.runtime.control.compiled import CompiledLoop
from converters.model.runtime.control.numbers import NeedsValue, Scheduled, TracedNumber, is_traced
from converters.model.runtime.handles import unwrap
from converters.model.runtime.meshes import is_under_jit
from converters.ops.arguments import is_symbolic

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

_LOG = logging.getLogger(__name__)

_ATTEMPTS_UNDER_JIT = (0, 1, 2)
"""Before which turns to try compiling. The first ones often replace a None or a broadcast state."""
_ATTEMPTS_OUTSIDE_JIT = (1_000,)
"""Compiling takes about as long as this many turns."""


def run_loop(frame: "Frame", node: Node) -> Any:
    count, going, carried = frame.evaluate(node.args[:3])
    body, run = node.args[3], frame.run
    attempts = _ATTEMPTS_UNDER_JIT if is_under_jit() else _ATTEMPTS_OUTSIDE_JIT
    if is_symbolic(count):
        count = TracedNumber(jnp.asarray(count))
    index = 0
    while True:
        if isinstance(count, Scheduled) or isinstance(going, Scheduled):
            raise NeedsValue("the length of a loop depends on the iteration of another")
        if not is_traced(count) and count is not None and index >= count:
            return carried
        if not is_traced(going) and not unwrap(going):
            return carried
        if is_traced(count) or is_traced(going):
            return CompiledLoop(frame, node, index, carried).run_until(count, going)

        run.count_turn(count)
        # A watcher expects to see each call, so a watched loop is unrolled.
        if index in attempts and node not in run.unrolled and not is_watched(frame.module):
            run.optional_loops += 1
            try:
                return CompiledLoop(frame, node, index, carried).run_counted(count)
            except Exception:  # an error in the model itself comes again below, with its true sizes and turn
                _LOG.debug("Iteration %d of a loop in %s is unrolled", index, frame.place(), exc_info=True)
                if index == attempts[-1]:
                    run.unrolled.add(node)
            finally:
                run.optional_loops -= 1
        frame.bind(body.inputs, (index, *carried))
        going, *carried = frame.block(body)
        index += 1
