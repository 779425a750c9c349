"""What the source from `flax_source` imports: every operator as a plain function of arrays, and a few helpers.

An operator has its name in PyTorch's ATen, and takes the same arguments: `from converters.functional import histc`.
Leading underscores and `fusedops.` are left out, and any other dot becomes an underscore, as in `ragged_pool`. A dtype
is one of JAX's. Running statistics are passed as Variables, and are updated in place.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.trees import nested_map
from converters.graph.variables import from_state, to_state
from converters.int8.layers import InputRange as InputRange
from converters.int8.layers import IntegerRange as IntegerRange
from converters.int8.layers import make_rounded
from converters.model.runtime.applying import apply_to_arrays
from converters.model.runtime.handles import Handle, unwrap, wrap
from converters.model.runtime.packing import PACKING
from converters.model.runtime.padding import call_and_check_padding
from converters.model.runtime.skipping import call_and_skip
from converters.ops.custom_gradient import with_custom_vjp as with_custom_vjp
from converters.ops.deferred import Deferred
from converters.ops.dtypes import narrow as _narrow  # `narrow` is an operator too
from converters.ops.python import PYTHON, Fields
from converters.ops.registry import OPERATORS
from converters.ops.rounding import WeightRounding as WeightRounding
from converters.ops.rounding import straight_through as straight_through

Method = Callable[..., Any]


class ModelOutput(Fields):
    """The results of a model of transformers. Read them by name or by position. Those that are None have no key."""

    def __new__(cls, **fields: Any) -> Any:
        return Fields({name: value for name, value in fields.items() if value is not None}, tuple(fields))


def _around(method: Method, run: Callable[..., Any], **options: Any) -> Method:
    @functools.wraps(method)
    def call(self: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(lambda model, inputs: method(model, *inputs[0], **inputs[1]), self, (args, kwargs), **options)

    return call


def skip_unused_rows(method: Method) -> Method:
    """Makes a model's `__call__` leave out, under `jit`, the rows on which no result depends. It changes no result.

    The call is traced by itself, so a value can leave it only as a result, in a Variable or through `nnx.capture`.
    """
    return _around(method, call_and_skip, skips_padding=False, is_written=True)


def skip_padding(method: Method) -> Method:
    """As `skip_unused_rows`, but the results at padded positions are arbitrary too, as with `skip_padding=True`."""
    return _around(method, call_and_skip, skips_padding=True, is_written=True)


def check_padding(method: Method) -> Method:
    """Makes a model's `__call__` raise if it reads the steps that `pad_packed_sequence` cannot trim under `jit`."""
    return _around(method, lambda *call: unwrap(call_and_check_padding(*call)))


def rounded(layer: nnx.Module, input_range: type[InputRange] | None = None) -> nnx.Module:
    """Makes a layer round its weights to int8. With a class for the range, it rounds its input to that too."""
    make_rounded(layer, input_range and input_range(jnp.array([-1.0, 1.0])))
    return layer


def mask_or_bias(mask: Any) -> dict[str, Any]:
    """The argument of `dot_product_attention` for a mask that may be None, boolean, or added to the scores."""
    return {"mask": mask} if mask is None or mask.dtype == bool else {"bias": mask}


def is_known_true(condition: Any) -> bool:
    """For a check of values, which compiled code cannot make. Under `jit` it is False."""
    return not isinstance(condition, jax.core.Tracer) and bool(condition)


def detached(value: Any) -> Any:
    """Stops the gradient of each array in it. A Python number stays one."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf, value)


def get_state(variable: nnx.Variable) -> Any:
    """An attribute that scripted code assigns to. A Python number in it stays known under `jit`."""
    return from_state(variable.get_value())


def as_state(value: Any) -> Any:
    """What a Variable must hold for `get_state` to give `value`."""
    return to_state(value)


def while_loop(step: Callable[..., Any], module: nnx.Module, going: Any, carry: tuple, limit: Any = None) -> tuple:
    """Repeats `going, carry = step(module, index, *carry)` while `going` is True, and at most `limit` times.

    As long as the condition is known, this is Python's loop. The rest is an `nnx.scan` if `limit` is a number, and
    otherwise an `nnx.while_loop`, which has no gradient in reverse mode.
    """
    index, carry = 0, jax.tree.map(jnp.asarray, carry)
    while not any(isinstance(x, jax.core.Tracer) for x in (going, limit)):
        if not going or (limit is not None and index >= limit):
            return carry
        going, carry = step(module, index, *carry)
        index += 1

    def turn(state: tuple) -> tuple:
        module, index, _, carry = state
        going, carry = step(module, index, *carry)
        return module, index + 1, jnp.reshape(going, ()).astype(bool), carry

    def goes_on(state: tuple) -> Any:
        return state[2] if limit is None else state[2] & (state[1] < limit)

    def turn_if_going(state: tuple) -> tuple:
        return nnx.cond(state[2], turn, lambda state: state, state)

    state = module, jnp.asarray(index), jnp.reshape(going, ()).astype(bool), carry
    if isinstance(limit, int):
        return nnx.scan(turn_if_going, in_axes=nnx.Carry, out_axes=nnx.Carry, length=max(limit - index, 0))(state)[3]
    return nnx.while_loop(goes_on, turn, state)[3]


def public_name(op: str) -> str:
    """The name of an operator in this module."""
    name = op.removeprefix("fusedops.").strip("_").replace(".", "_")
    is_taken = name != op and (name in OPERATORS or name in PYTHON or name in ("and", "or", "not", "is", "assert"))
    return op.replace(".", "_") if is_taken else name


def _operators() -> dict[str, str]:
    return {public_name(op): op for op in (*OPERATORS, *PYTHON, *PACKING)}


def _operand(value: Any) -> Any:
    value = value.read() if isinstance(value, Handle) else value
    if isinstance(value, nnx.Variable):
        return value.get_value()
    if isinstance(value, np.ndarray | np.generic):
        return _narrow(np.asarray(value), "An operand")
    return jnp.dtype(value).name if isinstance(value, np.dtype | type) else value


def _apply(op: str, /, *args: Any, **kwargs: Any) -> Any:
    if op in PACKING:  # a packed sequence stays in its subclass of `Handle`, which has the padded batch
        return unwrap(PACKING[op](*wrap(args)), lambda result: result.read() if type(result) is Handle else result)
    has_array = any(isinstance(arg, jax.Array | np.ndarray | np.generic | Handle) for arg in args)
    if op in PYTHON and not (op in OPERATORS and has_array):
        return PYTHON[op](*args, **kwargs)
    given = dict(zip(OPERATORS[op].positions, args, strict=False)) | kwargs
    arrays, options = nested_map(_operand, (args, kwargs))
    result = apply_to_arrays(op, arrays, options, lambda name, array: given[name].__setitem__(..., array))
    return nested_map(lambda leaf: leaf.compute() if isinstance(leaf, Deferred) else leaf, result)


@functools.cache  # a function in a module's attribute must be the same each time, or `jit` would compile again
def _function(name: str, op: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return _apply(op, *args, **kwargs)

    function.__name__ = function.__qualname__ = name
    if op in OPERATORS:
        function.__doc__ = OPERATORS[op].function.__doc__
        function.__signature__ = OPERATORS[op].signature  # type: ignore[attr-defined]
    return function


def __getattr__(name: str) -> Callable[..., Any]:
    if (op := _operators().get(name)) is None:
        raise AttributeError(f"There is no operator {name!r}. One from `register_operator` must be registered first.")
    return _function(name, op)


def __dir__() -> list[str]:
    return [*(name for name in globals() if not name.startswith("_")), *_operators()]
