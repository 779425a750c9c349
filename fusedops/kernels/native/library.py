"""Loads the compiled kernels for this processor, and offers them to XLA's foreign function interface."""

import ctypes
import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fusedops.checks import check_choice
from fusedops.kernels.native import build


def _path(instruction_set: str) -> Path:
    folder = os.environ.get("FUSEDOPS_LIBRARIES", build.HERE)  # CI points this at the sanitized build
    return Path(folder, build.library_name(instruction_set))


@functools.cache
def _open(instruction_set: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path(instruction_set)))


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this processor can run, from the fastest down."""
    built = [name for name in build.INSTRUCTION_SETS if _path(name).exists()]
    try:
        portable = _open("portable")
    except OSError:  # not built, or built for another system
        return ()
    supports = ctypes.CFUNCTYPE(ctypes.c_bool)
    return tuple(name for name in built if supports((f"fusedops_supports_{name}", portable))())


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the processor has an instruction for that."""
    return ctypes.CFUNCTYPE(ctypes.c_bool)(("fusedops_multiplies_bfloat16", _open("portable")))()


def instruction_set() -> str | None:
    """The one in use: the fastest, unless `FUSEDOPS_INSTRUCTION_SET` names another. None if nothing was built."""
    available = instruction_sets()
    if not available:
        return None
    chosen = os.environ.get("FUSEDOPS_INSTRUCTION_SET") or available[0]
    check_choice("FUSEDOPS_INSTRUCTION_SET", chosen, available)
    return chosen


@functools.cache
def register(kernel: str, instruction_set: str) -> str:
    """Returns the name under which XLA knows the kernel."""
    target = f"fusedops_{kernel}_{instruction_set}"
    handler = getattr(_open(instruction_set), f"fusedops_{kernel}")
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target


def as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def opaque(*shape: int) -> jax.ShapeDtypeStruct:
    """Floats that only a kernel reads. As integers they have no tangent, and `jax_debug_nans` skips unwritten ones."""
    return jax.ShapeDtypeStruct(shape, jnp.uint32)


def gradient_of(x: Array, is_wanted: bool = True) -> jax.ShapeDtypeStruct:
    """An empty result tells the kernel to skip that gradient."""
    return jax.ShapeDtypeStruct(x.shape if is_wanted else (0,), x.dtype)
