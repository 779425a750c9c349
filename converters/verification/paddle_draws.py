"""Notes where a Paddle layer draws random numbers, and gives each draw the value that `ops/draws.py` gives it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from converters.frontends.paddle.patches import replacing_operators
from converters.ops.draws import FIXED_DRAW, Kind


@contextlib.contextmanager
def rehearsing(note: Callable[[Kind, float | None], None]) -> Iterator[None]:
    """Paddle's Python functions all end in `_C_ops`, whose arguments are those of PIR's operators."""
    real = {name: getattr(paddle._C_ops, name) for name in ("dropout", "rnn")}

    def dropout(x: Any, seed: Any, rate: float, is_test: bool, *rest: Any) -> Any:
        if rate and not is_test:
            note("dropout", float(rate))
        return real["dropout"](x, seed, rate, True, *rest)  # which gives the mean in either of its modes

    def rnn(*args: Any) -> Any:
        *tensors, rate, is_bidirectional, inputs, hidden, layers, mode, seed, is_test = args
        for _ in range(layers - 1 if rate and not is_test else 0):
            note("dropout", rate)
        return real["rnn"](*tensors, 0.0, is_bidirectional, inputs, hidden, layers, mode, seed, False)

    def rrelu(x: Any, lower: float, upper: float, is_test: bool) -> Any:
        if not is_test:
            note("uniform", None)
        return paddle.nn.functional.leaky_relu(x, lower + (upper - lower) * FIXED_DRAW)

    def fixed(kind: Kind, shape: Any, value: float, dtype: Any) -> Any:
        note(kind, None)
        return paddle.full(shape, value, dtype)

    def bernoulli(x: Any, **_: Any) -> Any:
        note("dropout", None)
        return x.detach()

    stand_ins: dict[str, Any] = {
        "dropout": dropout,
        "rnn": rnn,
        "rrelu": rrelu,
        "bernoulli": bernoulli,
        "uniform": lambda shape, dtype, low, high, *_, **__: fixed(
            "uniform", shape, low + (high - low) * FIXED_DRAW, dtype
        ),
        "gaussian": lambda shape, mean, std, seed, dtype, *_, **__: fixed(
            "normal", shape, mean + std * FIXED_DRAW, dtype
        ),
        "randint": lambda low, high, shape, dtype, *_, **__: fixed("integers", shape, low, dtype),
    }
    with replacing_operators(stand_ins):
        yield
