"""What the source from `flax_source` imports: every operator as a plain function of arrays, and a few helpers.

An operator has its name in PyTorch's ATen, and takes the same arguments: `from converters.functional import histc`.
Leading underscores and `fusedops.` are left out, and any other dot becomes an underscore, as in `ragged_pool`. A dtype
is one of JAX's. Running statistics are passed as Variables, and are updated in place.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Shaped

from converters.common.errors import InputError
from converters.common.trees import nested_map
from converters.graph.variables import from_state, to_state
from converters.int8.layers import InputRange as InputRange
from converters.int8.layers import IntegerRange as IntegerRange
from converters.int8.layers import make_rounded
from converters.layers.recording import FLAGS, Origin, call_and_record, flag_for
from converters.model.runtime.applying import apply_to_arrays
from converters.model.runtime.handles import Handle, unwrap, wrap
from converters.model.runtime.known_masks import as_array, mask_behind
from converters.model.runtime.packing import PACKING
from converters.model.runtime.padding import call_and_check_padding
from converters.model.runtime.skipping import call_and_skip
from converters.ops.custom_gradient import with_custom_vjp as with_custom_vjp
from converters.ops.deferred import Deferred
from converters.ops.dtypes import narrow as _narrow  # `narrow` is an operator too
from converters.ops.given_masks import CHOSEN, PADDING
from converters.ops.masks import Mask, Region, constant_of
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
    return _around(method, call_and_skip, is_written=True)


def skip_padding(method: Method) -> Method:
    """As `skip_unused_rows`, but the results at padded positions are arbitrary too, as with `skip_padding=True`."""
    return _around(method, call_and_skip, skips_padding=True, is_written=True)


def check_padding(method: Method) -> Method:
    """Makes a model's `__call__` raise if it reads the steps that `pad_packed_sequence` cannot trim under `jit`."""
    return _around(method, lambda *call: unwrap(call_and_check_padding(*call)))


def rounded(layer: nnx.Module, input_range: type[InputRange] | None = None) -> nnx.Module:
    """Makes a layer round its weights to int8. With a class for the range, it rounds its input to that too."""
    make_rounded(layer, None if input_range is None else input_range(jnp.array([-1.0, 1.0])))
    return layer


def optional_outputs(**origins: Sequence[Origin]) -> Callable[[Method], Method]:
    """Lets the `__call__` of a model from transformers take `output_hidden_states` and `output_attentions`.

    It then also takes `return_dict`, and ignores `use_cache` and any other keyword that is None.

    Args:
      **origins: for each field of the outputs, the modules from which its arrays come. Each is a path, with `*` for any
        number, and either "input" for the module's first argument or the position of one of its results.
    """

    def decorate(method: Method) -> Method:
        parameters = inspect.signature(method).parameters

        @functools.wraps(method)
        def call(self: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
            flags = {name: kwargs.pop(name, None) for name in (*FLAGS, "return_dict") if name not in parameters}
            idle = {name for name, value in kwargs.items() if value is None or name == "use_cache"} - parameters.keys()
            given = {name: value for name, value in kwargs.items() if name not in idle}
            outputs = call_and_record(lambda model: method(model, *args, **given), self, origins, flags)
            for flag in FLAGS:
                if flags.get(flag) and flag not in map(flag_for, outputs):
                    raise InputError(f"This model was written without `{flag}`. Record them with `nnx.capture`.")
            outputs = Fields(outputs, (*outputs._declared, *origins))
            return outputs.to_tuple() if flags.get("return_dict") is False else outputs

        return call

    return decorate


def expand_mask(
    attention_mask: Any, batch: int, queries: int, keys: int | None = None, *, is_causal: bool = False,
    first_offset: int | None = None, last_offset: int | None = None, position_ids: Any = None, dtype: Any = None,
) -> Shaped[Array, "batch #heads #queries keys"]:  # fmt: skip
    """Turns the `attention_mask` of transformers into a mask for the scores.

    Args:
      attention_mask: None, or 1 for tokens and 0 for padding. One that has four axes already is returned as it is.
      batch: the number of rows.
      queries: the number of tokens in a row.
      keys: that of the tokens to which they attend, if those are others.
      is_causal: whether to hide the later keys.
      first_offset: hides the keys before `query + first_offset`, as for a sliding window.
      last_offset: hides the keys after `query + last_offset`.
      position_ids: without an `attention_mask`, each restart of these begins a document that sees only itself.
      dtype: `bool` for a mask in which True keeps a key, or that of scores to which it is added. By default it is
        boolean, but a mask of four axes may be either.
    """
    shape = batch, 1, queries, queries if keys is None else keys
    padding = _apply(PADDING, attention_mask, batch, shape[-1])[:, None, None]
    visible = Mask.of(shape, padding, Region(first_offset, 0 if is_causal else last_offset))
    if dtype not in (None, bool):
        zero = np.zeros((), dtype)
        visible = Mask.of(shape, zero, visible.region_of(True), float(jnp.finfo(dtype).min))
    return _apply(CHOSEN, visible, attention_mask, position_ids, any_dtype=dtype is None)


def mask_options(mask: Any, bias: Any = None) -> dict[str, Any]:
    """The arguments of `dot_product_attention` for a mask that is None, boolean, or added to the scores.

    For an unchanged result of `expand_mask` these are its window and its padding, which is faster than the array.
    """
    known = mask_behind(mask)
    if known is None or constant_of(known.inside) is not True or known.outside or len(known.shape) != 4:
        mask = mask if known is None else known.compact()
        is_added = mask is not None and mask.dtype != bool
        return {"bias": mask if bias is None else mask + bias} if is_added else {"mask": mask, "bias": bias}
    region = known.region
    before = None if region.first_offset is None else -region.first_offset
    options = {"mask": region.keep, "bias": bias, "local_window_size": (before, region.last_offset)}
    if region.documents is not None:
        options["segment_ids"] = jnp.broadcast_to(region.documents[:, 0, 0], (known.shape[0], known.shape[-1]))
    return options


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


def while_loop(
    step: Callable[..., Any], going: Any, carry: tuple, limit: Any = None, module: nnx.Module | None = None
) -> tuple:
    """Repeats `going, carry = step(index, *carry)` while `going` is True, and at most `limit` times.

    A step that changes the Variables of a module needs that as `module`, and gets it as its first argument.

    As long as the condition is known, this is Python's loop. The rest is an `nnx.scan` if `limit` is a number, and
    otherwise an `nnx.while_loop`, which has no gradient in reverse mode.
    """
    index, modules, carry = 0, () if module is None else (module,), jax.tree.map(jnp.asarray, carry)
    while not any(isinstance(x, jax.core.Tracer) for x in (going, limit)):
        if not going or (limit is not None and index >= limit):
            return carry
        going, carry = step(*modules, index, *carry)
        index += 1

    def turn(state: tuple) -> tuple:
        modules, index, _, carry = state
        going, carry = step(*modules, index, *carry)
        return modules, index + 1, jnp.reshape(going, ()).astype(bool), carry

    def goes_on(state: tuple) -> Any:
        return state[2] if limit is None else state[2] & (state[1] < limit)

    def turn_if_going(state: tuple) -> tuple:
        return nnx.cond(state[2], turn, lambda state: state, state)

    state = modules, jnp.asarray(index), jnp.reshape(going, ()).astype(bool), carry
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
    if OPERATORS[op].takes_masks:
        arrays = tuple(mask_behind(x) or x for x in arrays)
    result = apply_to_arrays(op, arrays, options, lambda name, array: given[name].__setitem__(..., array))
    return nested_map(lambda leaf: _computed(leaf) if isinstance(leaf, Deferred) else leaf, result)


def _computed(result: Deferred) -> Any:
    return as_array(result.structure) if isinstance(result.structure, Mask) else result.compute()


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
