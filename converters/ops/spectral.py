"""Fourier transforms and complex numbers."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from converters.common.errors import ConversionError
from converters.ops.arguments import Ints, as_tuple, axes_of
from converters.ops.arithmetic import atan2
from converters.ops.dtypes import DtypeCode, to_dtype
from converters.ops.facts import Lookup
from converters.ops.promotion import FLOAT, align, cast, promote, widened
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


@operator("view_as_real", "view_as_real_copy")
def view_as_real(x: Array) -> Array:
    return jnp.stack([jnp.real(x), jnp.imag(x)], -1)


@operator("view_as_complex", "view_as_complex_copy")
def view_as_complex(x: Array) -> Array:
    return from_parts(x[..., 0], x[..., 1])


_OPPOSITE_NORM = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _hfftn(x: Array, sizes: Sequence[int] | None, axes: Sequence[int], norm: str | None) -> Array:
    """The transform of a Hermitian signal is the inverse real transform of its conjugate, scaled the other way."""
    return jnp.fft.irfftn(jnp.conj(x), sizes, axes, _OPPOSITE_NORM[norm])


def _ihfftn(x: Array, sizes: Sequence[int] | None, axes: Sequence[int], norm: str | None) -> Array:
    return jnp.conj(jnp.fft.rfftn(x, sizes, axes, _OPPOSITE_NORM[norm]))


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
    if transform in (jnp.fft.irfftn, _hfftn):
        defaults[-1] = 2 * (defaults[-1] - 1)
    sizes = s and [default if size == -1 else size for size, default in zip(s, defaults, strict=True)]
    return transform(widened(x), sizes, tuple(axes), norm)


def _on_two_axes(
    transform: Callable[..., Array], x: Array, s: Sequence[int] | None = None, dim: Ints = (-2, -1),
    norm: str | None = None,
) -> Array:  # fmt: skip
    return _on_axes(transform, x, s, dim, norm)


_TRANSFORMS = {name: getattr(jnp.fft, f"{name}n") for name in ("fft", "ifft", "rfft", "irfft")}

for _name, _transform in (_TRANSFORMS | {"hfft": _hfftn, "ihfft": _ihfftn}).items():
    operator(f"fft_{_name}")(functools.partial(_on_one_axis, getattr(jnp.fft, _name)))
    operator(f"fft_{_name}2")(functools.partial(_on_two_axes, _transform))
    operator(f"fft_{_name}n")(functools.partial(_on_axes, _transform))


def _norm_for(normalization: int, is_forward: bool) -> str:
    """A decomposed export says by what to divide: nothing, the root of the size, or the size."""
    return ("backward", "ortho", "forward")[normalization if is_forward else 2 - normalization]


@operator()
def _fft_r2c(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(widened(x), None, dim, _norm_for(normalization, True))


@operator()
def _fft_c2r(x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    sizes = [*(x.shape[axis] for axis in dim[:-1]), last_dim_size]
    return jnp.fft.irfftn(x, sizes, dim, _norm_for(normalization, False))


@operator()
def _fft_c2c(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    return (jnp.fft.fftn if forward else jnp.fft.ifftn)(x, None, dim, _norm_for(normalization, forward))


def _padded_window(window: Array, n_fft: int) -> Array:
    """A window that is shorter than a frame lies in its middle."""
    spare = n_fft - len(window)
    return jnp.pad(window, (spare // 2, spare - spare // 2))


def _rare_stft_options(argument: Lookup) -> str | None:
    if isinstance(argument("onesided"), str):  # the overload that `torch.stft` never calls
        return "with pad_mode"
    return "with align_to_window" if argument("align_to_window") is True else None


@operator(refuses=_rare_stft_options)
def stft(
    x: Array, n_fft: int, hop_length: int | None = None, win_length: int | None = None, window: Array | None = None,
    normalized: bool = False, onesided: bool | None = None, return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Array:  # fmt: skip
    """Without centring: `torch.stft` pads the signal before it calls this."""
    if align_to_window or isinstance(onesided, str):
        raise ConversionError(f"stft with {'align_to_window' if align_to_window else 'pad_mode'} is not supported")
    x, window = promote(widened(x), jnp.ones(win_length or n_fft, bool) if window is None else window)
    starts = np.arange(0, x.shape[-1] - n_fft + 1, hop_length or n_fft // 4)
    frames, window = align(x[..., starts[:, None] + np.arange(n_fft)], _padded_window(window, n_fft))
    is_complex = jnp.iscomplexobj(x)
    transform = jnp.fft.rfft if (not is_complex if onesided is None else onesided) else jnp.fft.fft
    spectrum = transform(frames * window, norm="ortho" if normalized else None).swapaxes(-1, -2)
    return spectrum if (is_complex if return_complex is None else return_complex) else view_as_real(spectrum)


@operator()
def istft(
    x: Array, n_fft: int, hop_length: int | None = None, win_length: int | None = None, window: Array | None = None,
    center: bool = True, normalized: bool = False, onesided: bool | None = None, length: int | None = None,
    return_complex: bool = False,
) -> Array:  # fmt: skip
    """Adds up the frames where they overlap, and divides by the squared window added up likewise."""
    spectrum, norm = x.swapaxes(-1, -2), "ortho" if normalized else None
    if return_complex:
        frames = jnp.fft.ifft(spectrum, n_fft, norm=norm)
    else:
        frames = jnp.fft.irfft(spectrum[..., : n_fft // 2 + 1], n_fft, norm=norm)
    window = jnp.ones(win_length or n_fft, frames.real.dtype) if window is None else window
    frames, window = align(frames, _padded_window(window, n_fft))

    places = (hop_length or n_fft // 4) * np.arange(frames.shape[-2])[:, None] + np.arange(n_fft)
    total = int(places[-1, -1]) + 1

    def overlap(pieces: Array) -> Array:
        return jnp.zeros((*pieces.shape[:-2], total), pieces.dtype).at[..., places].add(pieces)

    start = n_fft // 2 if center else 0
    kept = slice(start, total - start if length is None else start + length)
    envelope = overlap(jnp.broadcast_to(window**2, (*window.shape[:-2], *places.shape)))
    signal = overlap(frames * window)[..., kept] / envelope[..., kept]
    return jnp.pad(signal, [(0, 0)] * (signal.ndim - 1) + [(0, (length or signal.shape[-1]) - signal.shape[-1])])


@operator()
def fft_fftshift(x: Array, dim: Ints | None = None) -> Array:
    return jnp.fft.fftshift(x, axes_of(x, dim)) if x.ndim else x


@operator()
def fft_ifftshift(x: Array, dim: Ints | None = None) -> Array:
    return jnp.fft.ifftshift(x, axes_of(x, dim)) if x.ndim else x


@operator()
def fft_fftfreq(n: int, d: float = 1, *, dtype: DtypeCode | None = None) -> Array:
    return cast(np.fft.fftfreq(n, d), to_dtype(dtype, FLOAT))


@operator()
def fft_rfftfreq(n: int, d: float = 1, *, dtype: DtypeCode | None = None) -> Array:
    return cast(np.fft.rfftfreq(n, d), to_dtype(dtype, FLOAT))
