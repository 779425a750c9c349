"""transformers builds a mask of the model's own design with `torch.vmap`, in a way that cannot be exported.

It builds its usual masks by broadcasting their indices, and that suits nearly all the others too.
"""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from transformers import masking_utils


def with_broadcast_masks() -> contextlib.AbstractContextManager:
    """An export broadcasts too, if that has given the same mask in each real run of the model so far."""
    vmapped = getattr(masking_utils, "_vmap_expansion_sdpa", None)
    if vmapped is None:
        return contextlib.nullcontext()
    agreements: list[bool] = []

    def expanded(is_seen: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def broadcast(*indices: torch.Tensor) -> torch.Tensor:
            with torch.overrides._pop_mode_temporarily():  # the one with which transformers lets `vmap` index
                mask = is_seen(*masking_utils._non_vmap_expansion_sdpa(*indices))
            return mask.expand(*(index.shape[0] for index in indices))

        def build(*indices: torch.Tensor) -> Any:
            if torch.compiler.is_exporting():
                return (broadcast if agreements and all(agreements) else vmapped(is_seen))(*indices)
            mask = vmapped(is_seen)(*indices)
            if isinstance(mask, torch._subclasses.FakeTensor):
                return mask
            try:
                agreements.append(mask.equal(broadcast(*indices)))
            except Exception:
                agreements.append(False)
            return mask

        return build

    return mock.patch.object(masking_utils, "_vmap_expansion_sdpa", expanded)
