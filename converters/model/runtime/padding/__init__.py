"""Refuses a call under `jit` whose results would depend on the padding that `pad_packed_sequence` keeps.

PyTorch trims that function's result to the longest sequence. Under `jit` a shape cannot depend on the lengths, so ours
keeps the padded length of the input. That is right only if the model's own code ignores the extra steps.

To find out, the call is traced again as if the longest sequence had fewer steps (`trials.py`). Two such traces differ
only in their time axes, and `comparing.py` proves that the longer one computes the same at each step of the shorter.
Nothing here adds to the compiled program.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import ClosedJaxpr

from converters.common.errors import ConversionError, printable
from converters.common.trees import nested_map
from converters.layers.watching import unwatch
from converters.model.runtime.padding import trials
from converters.model.runtime.padding.comparing import OTHER_CODE, find_difference
from converters.model.runtime.padding.stand_ins import stand_in
from converters.ops.arguments import is_symbolic
from converters.ops.draws import Rehearsal
from fusedops.kernels.boundaries import exporting, is_exporting

Call = Callable[[Any, Any], Any]
"""Runs a module on its inputs."""

_FEW_STEPS = 2
"""With no more, an axis may have size 1, for which JAX traces other code."""

_ANY_SIZE = 12
"""Takes the place of a symbolic one."""


def call_and_check_padding(call: Call, module: nnx.Module, inputs: Any) -> Any:
    """Returns `call(module, inputs)`, unless padding would change it."""
    if trials.is_running():  # the outer call's check covers this one
        return call(module, inputs)
    with trials.running(trials.Trial()) as first:
        outputs = call(module, inputs)
    if not first.keeps_padding:
        return outputs
    sizes = [size for x in jax.tree.leaves(inputs) for size in getattr(x, "shape", ())]
    if not (is_exporting() and is_symbolic(*sizes)):  # an export has traced its example before
        _Check(call, module, inputs).run()
    return outputs


class _Check:
    def __init__(self, call: Call, module: nnx.Module, inputs: Any) -> None:
        self.call, self.module, self.inputs = call, module, inputs
        whole = trials.Trial(longest={})
        self.untrimmed = self._trace(whole)
        self.padded_steps = whole.padded_steps

    def run(self) -> None:
        # Batches of one padded length are trimmed together, since the model may add them up.
        for steps in dict.fromkeys(self.padded_steps):
            batches = [index for index, own in enumerate(self.padded_steps) if own == steps]
            if not self._check_trimmed(batches, steps) and len(batches) > 1:
                for batch in batches:
                    self._check_trimmed([batch], steps)

    def _check_trimmed(self, batches: Collection[int], steps: int) -> bool:
        """Returns False if the source needs a sequence of full length, as when it adds its input to the result."""
        shorter = [count for count in (steps - 1, steps - 2, steps // 2, _FEW_STEPS) if 0 < count < steps]
        traces = self._traces(batches, shorter)
        if not traces:
            return False
        # The untrimmed trace is the last resort, since JAX leaves out a slice that keeps all steps.
        if sum(count > _FEW_STEPS for count in traces) < 2:
            traces |= self._traces(batches, [steps + 2, steps + 1])
        if len(traces) == 1:
            traces[steps] = self.untrimmed

        most, *others = sorted(traces, reverse=True)
        for count in others:
            cause = find_difference(traces[most], traces[count])
            is_artefact = cause == OTHER_CODE and count <= _FEW_STEPS and count != others[0]
            if cause and not is_artefact:
                raise _refusal(cause)
        return True

    def _traces(self, batches: Collection[int], counts: list[int]) -> dict[int, ClosedJaxpr]:
        """The trace for each length of the longest sequence that the model accepts."""
        traces = {}
        for count in dict.fromkeys(counts):
            trial = trials.Trial(longest=dict.fromkeys(batches, count), expected_steps=self.padded_steps)
            with contextlib.suppress(TypeError, ValueError, IndexError, ConversionError):
                traces[count] = self._trace(trial)
        return traces

    def _trace(self, trial: trials.Trial) -> ClosedJaxpr:
        graphdef, state = nnx.split(self.module)

        def results() -> list[jax.Array]:
            twin = nnx.merge(graphdef, state, copy=True)
            _silence(twin)
            outputs = self.call(twin, nested_map(_with_fixed_sizes, self.inputs))
            leaves = jax.tree.leaves((outputs, nnx.state(twin)))
            return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

        # As in an export, kernels take their plainest form, which is the same for all sizes.
        with trials.running(trial), exporting(stand_in), warnings.catch_warnings(action="ignore"):
            return jax.make_jaxpr(results)()


def _with_fixed_sizes(x: Any) -> Any:
    if not isinstance(x, jax.Array) or not is_symbolic(*x.shape):
        return x
    return jnp.zeros([_ANY_SIZE if is_symbolic(size) else size for size in x.shape], x.dtype)


def _silence(model: nnx.Module) -> None:
    """Keeps whatever observes the model, as `verify` does, from seeing a trial."""
    for _, module in list(nnx.iter_modules(model)):
        unwatch(module)
        if isinstance(vars(module).get("rngs"), Rehearsal):
            vars(module)["rngs"] = Rehearsal(lambda kind, rate: None)


def _refusal(cause: str) -> ConversionError:
    return ConversionError(
        printable(
            "Under `jit`, `pad_packed_sequence` cannot trim its result to the longest sequence, and the extra steps "
            f"would change this model's result: {cause}. In the source, pass `total_length=` to `pad_packed_sequence`, "
            "so that it keeps them too. That changes nothing for a batch that is padded to its longest sequence. Or "
            "mask the padding by the lengths, or call the model without `jit`."
        )
    )
