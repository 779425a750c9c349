"""Lets a call be traced as if the longest sequence of a packed batch had a given number of steps."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.extend.core import Primitive
from jaxtyping import Array, Int, Shaped

PACK = Primitive("pack_sequences")
"""Stands for packing a batch, after which its padding makes no difference."""
PACK.def_abstract_eval(lambda x, lengths, *, steps, longest: x.update(shape=(steps, *x.shape[1:])))

PAD = Primitive("pad_sequences")
"""Stands for padding a packed batch with `value`, up to `steps`."""
PAD.def_abstract_eval(lambda x, *, steps, value: x.update(shape=(steps, *x.shape[1:])))


@dataclasses.dataclass
class Trial:
    """One call of a model. Its batches are numbered in the order in which it packs them."""

    longest: Mapping[int, int] | None = None
    """For each batch to trim, the steps of its longest sequence. None in the real call, which is only observed."""
    expected_steps: Sequence[int] = ()
    """The `padded_steps` of a trial that trims nothing."""
    padded_steps: list[int] = dataclasses.field(default_factory=list)
    """Of each batch so far whose lengths are traced."""
    keeps_padding: bool = False
    """Whether such a batch has been padded again."""


_CURRENT = contextvars.ContextVar[Trial | None]("trial", default=None)


@contextlib.contextmanager
def running(trial: Trial) -> Iterator[Trial]:
    token = _CURRENT.set(trial)
    try:
        yield trial
    finally:
        _CURRENT.reset(token)


def is_running() -> bool:
    return _CURRENT.get() is not None


def pack(x: Shaped[Array, "steps batch *features"], lengths: Int[Array, " batch"]) -> tuple[Array, int]:
    """Returns the batch to go on with, and the steps of its longest sequence."""
    trial = _CURRENT.get() or Trial()
    index = len(trial.padded_steps)
    trial.padded_steps.append(x.shape[0])
    if trial.longest is None:
        return x, x.shape[0]
    # `x` may have been trimmed itself. The recurrent layers after it get the same shape in all trials.
    steps = trial.expected_steps[index] if trial.expected_steps else x.shape[0]
    longest = trial.longest.get(index, x.shape[0])
    return PACK.bind(x, lengths, steps=steps, longest=longest), longest


def pad(x: Shaped[Array, "_ batch *features"], steps: int, value: float) -> jax.Array | None:
    """Returns what stands for the padded batch in a trial, and None in the real call."""
    trial = _CURRENT.get() or Trial()
    trial.keeps_padding = True
    return None if trial.longest is None else PAD.bind(x, steps=steps, value=value)
