"""What a native kernel declares, and when one is used."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jaxtyping import Array

from fusedops.checks import check_requirements
from fusedops.kernels import devices
from fusedops.kernels.native import library

Arrays = Sequence[Array]

_HALF = (jnp.bfloat16, jnp.float16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One operation in C++ and in XLA. A subclass's fields are its static options, and `primitives.run` calls it."""

    platforms: ClassVar[tuple[str, ...]] = ("cpu",)
    """Where `forward` and `backward` can run: "cpu", "cuda" or "other". Accelerators' kernels borrow this machinery."""
    is_foreign: ClassVar[bool] = True
    """Whether those two call code that XLA can neither export nor spread over devices."""
    is_required: bool
    """Whether the user named this back end. If not, `fallback` steps in wherever C++ cannot serve."""
    in_xla: Callable[..., Any]
    """The same operation in XLA. It is passed in because the module that has it imports this kernel."""
    saves: bool = False
    """Whether a backward pass will follow. If not, what `forward` saves is dropped, and may be incomplete."""
    instruction_set: str | None = dataclasses.field(default_factory=library.instruction_set)

    def fallback(self, *operands: Array) -> Arrays:
        """The outputs, through `in_xla`, which JAX can transform and lower for any device."""
        raise NotImplementedError

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        """The same outputs, and what `backward` needs besides, as arrays of integers."""
        raise NotImplementedError

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        """A gradient for each operand. Those that are not wanted may be anything, and may be left off the end."""
        raise NotImplementedError

    def call(
        self,
        name: str,
        inputs: Arrays,
        outputs: Sequence[jax.ShapeDtypeStruct],
        aliases: Mapping[int, int] | None = None,
        **options: float | Sequence[int],
    ) -> Arrays:
        """Calls the C++ function of that name. `aliases` maps an input to the output that takes over its memory."""
        attributes = {
            option: np.float32(value) if isinstance(value, float) else np.asarray(value, np.int64)[()]
            for option, value in options.items()
        }
        target = library.register(name, self.instruction_set)
        return jax.ffi.ffi_call(target, outputs, input_output_aliases=dict(aliases or {}))(*inputs, **attributes)

    def call_widened(
        self, name: str, inputs: Arrays, outputs: Sequence[jax.ShapeDtypeStruct], **options: Any
    ) -> Arrays:
        """`call` in float32. Inputs in half precision are widened, and such outputs are rounded afterwards."""
        types = [jax.ShapeDtypeStruct(y.shape, _widened(y.dtype)) for y in outputs]
        results = self.call(name, [x.astype(_widened(x.dtype)) for x in inputs], types, **options)
        return [result.astype(y.dtype) for result, y in zip(results, outputs, strict=True)]


def _widened(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.dtype(jnp.float32) if dtype in _HALF else dtype


def machine_requirements() -> dict[str, bool]:
    built = "the native kernels, which are compiled only if fusedops is installed where there is a C++ compiler"
    return {"a CPU as the default device": devices.on_cpu(), built: library.instruction_set() is not None}


def resolve_precision(precision: PrecisionLike) -> PrecisionLike:
    """`fallback` may be traced long after the call, outside the `default_matmul_precision` that was in force."""
    return jax.config.values["jax_default_matmul_precision"] if precision is None else precision


def applies(
    implementation: str | None, *floats: Array, pays: Callable[[], bool] = lambda: True, widens: bool = False
) -> bool:
    """Whether to run a native kernel on these arrays. If it was named and cannot run, this raises.

    Args:
      implementation: the back end that was asked for, or None.
      *floats: the operands that decide the dtype.
      pays: whether the kernel is faster than XLA at this size. It is asked only if the sizes are plain numbers.
      widens: whether the kernel also takes half precision, through `Kernel.call_widened`.
    """
    if implementation not in (None, "native") or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in floats):
        return False
    requirements = machine_requirements()
    requirements |= {
        f"float32, not {x.dtype}": (_widened(x.dtype) if widens else x.dtype) == jnp.float32 for x in floats
    }
    is_symbolic = any(jax.export.is_symbolic_dim(size) for x in floats for size in x.shape)
    requirements["sizes that are not symbolic"] = not is_symbolic
    if implementation == "native":
        check_requirements(implementation, requirements)
    elif not (all(requirements.values()) and pays() and all(map(devices.on_one_cpu, floats))):
        return False
    return all(x.size for x in floats)  # otherwise there is nothing to compute
