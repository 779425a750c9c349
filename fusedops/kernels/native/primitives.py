"""Makes a native kernel work under every JAX transformation.

A foreign call has no rules of its own, so three primitives stand for a `Kernel`:

- `forward_p` computes its outputs.
- `tangent_p` is its linear approximation. Reverse mode never runs this, and only transposes it into
- `backward_p`, which computes its gradients.

The first and the last become C++ only when they are lowered, because only then is it known where the program will run.
For another device, for `jax.export`, for forward mode and for higher derivatives, `Kernel.fallback` is used.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from fusedops.kernels.devices import vary_together
from fusedops.kernels.native.kernel import Arrays, Kernel

Wanted = tuple[bool, ...]
"""For each operand, whether it is being differentiated."""


@functools.partial(jax.jit, static_argnums=0)  # so that layers of one shape are traced once
def run(kernel: Kernel, *operands: Array) -> Arrays:
    """The kernel's outputs."""

    def bind(*operands: Array) -> Arrays:
        return forward_p.bind(*vary_together(operands), kernel=kernel)

    if jax.sharding.get_abstract_mesh().explicit_axes:
        # C++ knows nothing of shards. XLA gathers the operands for it, and cuts the outputs up again.
        shardings = [output.sharding for output in jax.eval_shape(kernel.fallback, *operands)]
        return jax.sharding.auto_axes(bind, out_sharding=shardings)(*operands)
    return bind(*operands)


def _result_types(kernel: Kernel, operands: Sequence[Any]) -> tuple[list, list]:
    """Of the outputs, and of what is saved."""
    return _trace_forward(kernel, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))


@functools.lru_cache(maxsize=4096)
def _trace_forward(kernel: Kernel, operands: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[list, list]:
    outputs, saved = jax.eval_shape(kernel.forward, *operands)
    return list(outputs), list(saved) if kernel.saves else []


def _split(args: Sequence[Any], kernel: Kernel, wanted: Wanted) -> list[Sequence[Any]]:
    """The arguments of the two derivatives: operands, outputs, what is saved, and then tangents or cotangents."""
    outputs, saved = _result_types(kernel, args[: len(wanted)])
    ends = list(itertools.accumulate(map(len, (wanted, outputs, saved)), initial=0))
    return [args[start:end] for start, end in itertools.pairwise([*ends, len(args)])]


def _of_some(function: Callable[..., Arrays], operands: Arrays, wanted: Wanted) -> Callable[..., list[Array]]:
    """`function` of only the operands that `wanted` marks. The others keep their values."""

    def call(*varying: Array) -> list[Array]:
        given = iter(varying)
        return list(function(*(next(given) if is_wanted else x for x, is_wanted in zip(operands, wanted, strict=True))))

    return call


def _push_forward(function: Callable[..., Arrays], operands: Arrays, wanted: Wanted, tangents: Arrays) -> tuple:
    def without_custom_vjp(*varying: Array) -> list[Array]:
        """`jvp` refuses a `custom_vjp`, but not the forward rule that `vjp` puts in its place."""
        return jax.vjp(_of_some(function, operands, wanted), *varying)[0]

    return jax.jvp(without_custom_vjp, list(itertools.compress(operands, wanted)), list(tangents))


def _nonzero(tangents: Sequence[Any]) -> tuple[Wanted, Arrays]:
    wanted = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    return wanted, list(itertools.compress(tangents, wanted))


# What each primitive computes, in C++ and in XLA.


def _native_forward(*operands: Array, kernel: Kernel) -> Arrays:
    outputs, saved = kernel.forward(*operands)
    return [*outputs, *saved] if kernel.saves else outputs


def _fallback_forward(*operands: Array, kernel: Kernel) -> Arrays:
    # Where C++ cannot run, XLA computes the gradient too, and that needs nothing saved.
    _, saved = _result_types(kernel, operands)
    return [*kernel.fallback(*operands), *(jnp.zeros(x.shape, x.dtype) for x in saved)]


def _partitioned_forward(*operands: Array, kernel: Kernel) -> Arrays:
    # The pullback may run in C++, in another program that is not partitioned. Otherwise XLA drops the second call.
    outputs = kernel.fallback(*operands)
    return [*outputs, *_native_forward(*operands, kernel=kernel)[len(outputs) :]]


def _fallback_tangent(*args: Array, kernel: Kernel, wanted: Wanted) -> Arrays:
    operands, _, _, tangents = _split(args, kernel, wanted)
    return _push_forward(kernel.fallback, operands, wanted, tangents)[1]


def _native_backward(*args: Array, kernel: Kernel, wanted: Wanted) -> Sequence[Array | None]:
    operands, outputs, saved, d_outputs = _split(args, kernel, wanted)
    return list(itertools.compress(kernel.backward(operands, outputs, saved, d_outputs, wanted), wanted))


def _fallback_backward(*args: Array, kernel: Kernel, wanted: Wanted) -> Arrays:
    operands, _, _, d_outputs = _split(args, kernel, wanted)
    _, pull_back = jax.vjp(_of_some(kernel.fallback, operands, wanted), *itertools.compress(operands, wanted))
    return pull_back(list(d_outputs))


# Their types.


def _forward_type(*operands: Any, kernel: Kernel) -> list[Any]:
    outputs, saved = _result_types(kernel, operands)
    like = operands[0]  # under `shard_map`, it says along which axes the results vary
    whole = like.sharding.update(spec=jax.P())
    return [like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=whole) for x in (*outputs, *saved)]


def _tangent_type(*args: Any, kernel: Kernel, wanted: Wanted) -> Sequence[Any]:
    return _split(args, kernel, wanted)[1]


def _backward_type(*args: Any, kernel: Kernel, wanted: Wanted) -> list[Any]:
    return [operand.update(weak_type=False) for operand in itertools.compress(args, wanted)]


# Their derivatives.


def _forward_jvp(operands: Arrays, tangents: Sequence[Any], *, kernel: Kernel) -> tuple[Arrays, list]:
    saving = dataclasses.replace(kernel, saves=True)
    results = forward_p.bind(*operands, kernel=saving)
    wanted, nonzero = _nonzero(tangents)
    d_outputs = tangent_p.bind(*operands, *results, *nonzero, kernel=saving, wanted=wanted)
    if not kernel.saves:
        return results[: len(d_outputs)], d_outputs
    d_saved = [ad.Zero(jax.typeof(saved).to_tangent_aval()) for saved in results[len(d_outputs) :]]
    return results, [*d_outputs, *d_saved]


def _forward_transpose(d_results: Sequence[Any], *operands: Any, kernel: Kernel) -> list[Array | None]:
    """For `jax.linear_transpose` of a product or a convolution."""
    is_linear = tuple(map(ad.is_undefined_primal, operands))
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in itertools.compress(operands, is_linear)]
    transposed = jax.linear_transpose(_of_some(kernel.fallback, operands, is_linear), *types)
    d_outputs = d_results[:1]  # these have one output
    gradients = iter(transposed(list(map(ad.instantiate_zeros, d_outputs))))
    return [next(gradients) if linear else None for linear in is_linear]


def _tangent_transpose(d_outputs: Sequence[Any], *args: Any, kernel: Kernel, wanted: Wanted) -> list[Array | None]:
    known, tangents = args[: -sum(wanted)], args[-sum(wanted) :]
    gradients = backward_p.bind(*known, *map(ad.instantiate_zeros, d_outputs), kernel=kernel, wanted=wanted)
    pairs = zip(tangents, gradients, strict=True)
    d_tangents = [gradient if ad.is_undefined_primal(tangent) else None for tangent, gradient in pairs]
    return [*[None] * len(known), *d_tangents]


def _fallback_jvp(fallback: Callable[..., Arrays], args: Arrays, tangents: Sequence[Any], **params: Any) -> tuple:
    return _push_forward(functools.partial(fallback, **params), args, *_nonzero(tangents))


# The rules that all three share.


def _batch(primitive: Primitive, fallback: Callable, args: Arrays, axes: Sequence[int | None], **params: Any) -> tuple:
    def one_by_one() -> Arrays:
        is_mapped = tuple(axis is not None for axis in axes)
        one_example = _of_some(functools.partial(primitive.bind, **params), args, is_mapped)
        mapped = [jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True) if axis is not None]
        return lax.map(lambda example: one_example(*example), mapped)

    kernel = params["kernel"]
    if kernel.is_required and primitive is not tangent_p:
        results = one_by_one()
    elif primitive is forward_p:
        results = jax.vmap(kernel.fallback, tuple(axes))(*args)
        if kernel.saves:
            # A pullback may leave the `vmap` and then run in C++. Unless it does, this is dropped as unread.
            results = [*results, *one_by_one()[len(results) :]]
    else:
        results = jax.vmap(functools.partial(fallback, **params), tuple(axes))(*args)
    return results, [0] * len(results)


def _is_partitioned(context: Any) -> bool:
    """Whether XLA will spread the program over devices. Inside a `shard_map`, that has been done already."""
    if isinstance(context, mlir.SPMDAxisContext):
        return any(size > 1 for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1) > 1


def _lower(native: Callable | None, fallback: Callable, platform: str, context: Any, *args: Any, **params: Any) -> Any:
    module, kernel = context.module_context, params["kernel"]
    can_run = platform in kernel.platforms and not (kernel.is_foreign and module.lowering_parameters.for_export)
    if kernel.is_required and not can_run:
        raise NotImplementedError(
            'implementation="native" runs only on a CPU, and `jax.export` cannot store it. Use implementation=None to '
            "choose what fits."
        )
    if native is None or not can_run:
        chosen = fallback
    elif kernel.is_required or not kernel.is_foreign or not _is_partitioned(module.axis_context):
        chosen = native
    else:
        chosen = _partitioned_forward if native is _native_forward and platform == "cpu" else fallback
    calls_cudnn = chosen is native and platform == "cuda" and kernel.is_foreign
    if calls_cudnn and getattr(module.axis_context, "device_assignment", ()) is None:
        # JAX's wrapper for cuDNN asks for the program's devices, only to see that there is just one.
        on_one_device = dataclasses.replace(module.axis_context, device_assignment=tuple(jax.local_devices()[:1]))
        context = context.replace(module_context=module.replace(axis_context=on_one_device))
    return mlir.lower_fun(chosen, multiple_results=True)(context, *args, **params)


def _define(name: str, result_type: Callable, native: Callable | None, fallback: Callable) -> Primitive:
    primitive = Primitive(f"fusedops_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_type)

    @functools.lru_cache(maxsize=4096)
    def compiled(**params: Any) -> Callable[..., Arrays]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*args: Array, **params: Any) -> Arrays:
        with jax.disable_jit(False):
            return compiled(**params)(*args)

    primitive.def_impl(run_eagerly)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive, fallback)
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, native, fallback, platform), platform=platform)
    mlir.register_lowering(primitive, functools.partial(_lower, native, fallback, "other"))
    return primitive


forward_p = _define("forward", _forward_type, _native_forward, _fallback_forward)
tangent_p = _define("tangent", _tangent_type, None, _fallback_tangent)
backward_p = _define("backward", _backward_type, _native_backward, _fallback_backward)

ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_fallback_jvp, _fallback_tangent)
ad.primitive_jvps[backward_p] = functools.partial(_fallback_jvp, _fallback_backward)
ad.primitive_transposes[forward_p] = _forward_transpose
ad.primitive_transposes[tangent_p] = _tangent_transpose
