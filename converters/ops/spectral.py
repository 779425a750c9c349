"""Fourier transforms and complex numbers."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from converters.errors import ConversionError
from converters.ops.arguments import Ints, as_tuple
from converters.ops.arithmetic import atan2
from converters.ops.promotion import align, promote, widened
from converters.ops.registry import operator


@operator(elementwise=True)
def real(x: Array) -> Array:
    return jnp.real(x)


@operator(elementwise=True)
def imag(x: Array) -> Array:
    return jnp.imag(x)


@operator("conj", "_conj", "conj_physical", elementwise=True)
def conj(x: Array) -> Array:
    return jnp.conj(x)


@operator(elementwise=True)
def angle(x: Array) -> Array:
    return atan2(jnp.imag(x), jnp.real(x))


@operator("complex", elementwise=True)
def from_parts(real: Array, imag: Array) -> Array:
    return lax.complex(*align(*promote(real, imag)))


@operator(elementwise=True)
def polar(abs: Array, angle: Array) -> Array:
    abs, angle = align(*promote(abs, angle))
    return lax.complex(abs * jnp.cos(angle), abs * jnp.sin(angle))


@operator()
def view_as_real(x: Array) -> Array:
    return jnp.stack([jnp.real(x), jnp.imag(x)], -1)


@operator()
def view_as_complex(x: Array) -> Array:
    return from_parts(x[..., 0], x[..., 1])


def _on_one_axis(
    transform: Callable[..., Array], x: Array, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Array:
    return transform(widened(x), n, dim, norm)


def _on_axes(
    transform: Callable[..., Array], x: Array, s: Sequence[int] | None = None, dim: Ints | None = None,
    norm: str | None = None,
) -> Array:  # fmt: skip
    axes = range(-len(s or x.shape), 0) if dim is None else as_tuple(dim)
    defaults = [x.shape[axis] for axis in axes]
    if transform is jnp.fft.irfftn:
        defaults[-1] = 2 * (defaults[-1] - 1)
    sizes = s and [default if size == -1 else size for size, default in zip(s, defaults, strict=True)]
    return transform(widened(x), sizes, tuple(axes), norm)


def _on_two_axes(
    transform: Callable[..., Array], x: Array, s: Sequence[int] | None = None, dim: Ints = (-2, -1),
    norm: str | None = None,
) -> Array:  # fmt: skip
    return _on_axes(transform, x, s, dim, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    operator(f"fft_{_name}")(functools.partial(_on_one_axis, getattr(jnp.fft, _name)))
    operator(f"fft_{_name}2")(functools.partial(_on_two_axes, getattr(jnp.fft, f"{_name}n")))
    operator(f"fft_{_name}n")(functools.partial(_on_axes, getattr(jnp.fft, f"{_name}n")))


@operator()
def stft(
    x: Array, n_fft: int, hop_length: int | None = None, win_length: int | None = None, window: Array | None = None,
    normalized: bool = False, onesided: bool | None = None, return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Array:  # fmt: skip
    """Without centring: `torch.stft` pads the signal before it calls this."""
    if align_to_window or isinstance(onesided, str):
        raise ConversionError(f"stft with {'align_to_window' if align_to_window else 'pad_mode'} is not supported")
    x, window = promote(widened(x), jnp.ones(win_length or n_fft, bool) if window is None else window)
    spare = n_fft - len(window)
    starts = np.arange(0, x.shape[-1] - n_fft + 1, hop_length or n_fft // 4)
    frames, window = align(
        x[..., starts[:, None] + np.arange(n_fft)], jnp.pad(window, (spare // 2, spare - spare // 2))
    )
    is_complex = jnp.iscomplexobj(x)
    transform = jnp.fft.rfft if (not is_complex if onesided is None else onesided) else jnp.fft.fft
    spectrum = transform(frames * window, norm="ortho" if normalized else None).swapaxes(-1, -2)
    return spectrum if (is_complex if return_complex is None else return_complex) else view_as_real(spectrum)
