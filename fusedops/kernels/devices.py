"""Where a kernel runs: the default device, and the axes of an enclosing `shard_map`."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fusedops.kernels.boundaries import is_exporting

Tree = TypeVar("Tree")


def default_device() -> Any:
    chosen = jax.config.values["jax_default_device"]  # a device, a platform's name or None
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def on_cpu() -> bool:
    """Whether to use what is tuned for XLA's CPU compiler. An exported graph runs on something else."""
    return default_device().platform == "cpu" and not is_exporting()


def cuda_generation() -> int:
    """The major compute capability of the default device, or 0 if that is no NVIDIA GPU."""
    device = default_device()
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return int(float(device.compute_capability)) if is_cuda else 0


def on_one_device(x: jax.Array) -> bool:
    """Whether `x` lies whole on one device, so that merging or looping over its batch moves no data between them."""
    mesh = jax.typeof(x).sharding.mesh
    return not (mesh.auto_axes or mesh.explicit_axes)


def on_one_cpu(x: jax.Array) -> bool:
    return on_cpu() and on_one_device(x)


def computed_once(x: jax.Array) -> jax.Array:
    """Keeps XLA's CPU compiler from computing `x` again inside each loop that reads it.

    In jax 0.10 a barrier does not do that, but a division does. The divisor is 1, in a form that is not simplified.
    """
    if not (on_cpu() and jnp.issubdtype(x.dtype, jnp.floating)):
        return x
    return x / jnp.where(jnp.isnan(x), 2, jnp.ones_like(x))


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype for sums and state: half precision is for storage and products only."""
    return jnp.promote_types(dtype, jnp.float32)


def vary_together(tree: Tree) -> Tree:
    """Under `shard_map`, marks every leaf as varying along each mesh axis that any leaf varies along.

    A loop's carry and a custom gradient must keep their types. The cast's own gradient sums over the devices.
    """

    def varying(leaf: jax.Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(axes - varying(leaf)), to="varying"), tree)
