"""The recurrence and the attention that the blocks are made of."""

from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from fusedops.checks import check_positive
from fusedops.kernels.search import grnn, search_attention
from fusedops.mmdnn.layer import Layer, Options, check_ragged
from fusedops.ragged import Ragged

XPU_SCALE = 128**-0.5
"""The XPU kernels scale the attention scores by this, whatever the width."""


class GRNN(Layer):
    """Paddle-Lite's `search_grnn`: a GRU without biases, whose gates are in the order candidate, reset, update.

    >>> grnn = GRNN(3, 5, rngs=nnx.Rngs(0))
    >>> grnn(Ragged(jnp.ones((2, 7, 3)), [7, 4])).values.shape
    (2, 7, 5)

    Args:
      input_size: the width of an input.
      hidden_size: the width of the state.
      reverse: reads each sequence from its last step to its first. The states stay in the order of the input.
      rngs: draws the weights.
      **options: `dtype`, `param_dtype`, `precision` and `implementation`, as for `fusedops.LSTM`. Every module in
        `fusedops.mmdnn` takes these.
    """

    def __init__(
        self, input_size: int, hidden_size: int, *, reverse: bool = False, rngs: nnx.Rngs, **options: Unpack[Options]
    ) -> None:
        check_positive(input_size=input_size, hidden_size=hidden_size)
        super().__init__(**options)
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.reverse = reverse
        self.kernel_ih = self._draw(rngs, input_size, 3 * hidden_size, fan_in=input_size)
        self.kernel_hh = self._draw(rngs, hidden_size, 3 * hidden_size, fan_in=hidden_size)

    def __call__(self, x: Ragged) -> Ragged:
        """`[batch, steps, input_size]` to the state at every step, `[batch, steps, hidden_size]`."""
        check_ragged("x", x, {"input_size": self.input_size})
        with jax.named_scope(type(self).__name__):
            operands = self._promote(x, self.kernel_ih, self.kernel_hh)
            return grnn(*operands, reverse=self.reverse, precision=self.precision, implementation=self.implementation)


class SearchAttention(Layer):
    """Paddle-Lite's `search_attention`: `output_scale * softmax(scale * x @ (x @ kernel + bias).T) @ x`.

    `bias` moves all scores of a row alike, which the softmax undoes. It is kept for the files' sake, and never read.

    Args:
      features: the width of the input and of the output.
      scale: multiplies the scores; the operator's `alpha0`.
      output_scale: multiplies the result; the operator's `alpha1`.
    """

    def __init__(
        self,
        features: int,
        *,
        scale: float = XPU_SCALE,
        output_scale: float = 1.0,
        rngs: nnx.Rngs,
        **options: Unpack[Options],
    ) -> None:
        check_positive(features=features)
        super().__init__(**options)
        self.features = features
        self.scale = float(scale)
        self.output_scale = float(output_scale)
        self.kernel = self._draw(rngs, features, features, fan_in=features)
        self.bias = nnx.Param(jnp.zeros(features, self.param_dtype))

    def __call__(self, x: Ragged) -> Ragged:
        """Attends within each sequence of `x`, which is `[batch, steps, features]` as the result is."""
        check_ragged("x", x, {"features": self.features})
        with jax.named_scope(type(self).__name__):
            x, kernel = self._promote(x, self.kernel)
            return search_attention(
                x, kernel, self.scale, self.output_scale, precision=self.precision, implementation=self.implementation
            )
