"""One of the two processes of `test_sharding.py`. Its arguments: the coordinator's address, its index, and a folder."""

import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import stored
from flax import nnx
from jax.sharding import AxisType

from converters import (
    ConversionError,
    export_onnx,
    export_paddle,
    export_weights,
    load_model,
    save_model,
    save_pretrained,
)
from converters.model.interface import source_of

KIND = "files/paddle3_jit_gru_lengths"


def batch():
    ids, lengths = stored.read(KIND)[1]
    return np.tile(ids, (2, 1)).astype(np.int32), np.tile(lengths, 2).astype(np.int32)


def train(model, inputs):
    """Two steps of SGD. Returns their losses."""

    @nnx.jit
    def step(model, optimizer, inputs):
        loss, gradients = nnx.value_and_grad(lambda model: jax.numpy.sin(jax.tree.leaves(model(*inputs))[0]).mean())(
            model
        )
        optimizer.update(model, gradients)
        return loss

    model.train()
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    return [float(step(model, optimizer, inputs)) for _ in range(2)]


def check_peaks(model, folder):
    """Writes the model in each way that gathers one tensor at a time."""
    writers = [lambda: save_model(model, folder / "saved")]
    writers += [lambda: export_weights(model, "torch", folder / "weights.safetensors")]
    writers += [lambda: save_pretrained(model, folder / "home")] if source_of(model).pretrained else []
    size = sum(weight.nbytes for weight in jax.tree.leaves(nnx.state(model, nnx.Param)))
    folder.mkdir(parents=True, exist_ok=True)
    for write in writers:
        tracemalloc.start()  # it sees NumPy's arrays, also those that JAX keeps
        write()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < size / 4, f"{peak:,} bytes for a model of {size:,}"


def run(mesh, folder):
    model = load_model(stored.read(KIND)[0], sharding=mesh)
    assert not all(weight.is_fully_replicated for weight in jax.tree.leaves(nnx.state(model, nnx.Param)))
    by_batch = jax.NamedSharding(mesh, jax.P("data"))
    own_rows = (np.split(x, 2)[jax.process_index()] for x in batch())
    losses = train(model, [jax.make_array_from_process_local_data(by_batch, x) for x in own_rows])

    save_model(model, folder / "saved")
    again = load_model(folder / "saved", sharding=mesh)  # no process returns from a save before it is whole
    weights = export_weights(again, "paddle", folder / "weights.safetensors")
    np.savez(folder / f"process{jax.process_index()}.npz", losses=losses, **weights)
    export_paddle(again, folder / "paddle" / "model")
    if mesh.explicit_axes:  # once is enough, as it takes long
        export_onnx(again, folder / "model.onnx", *batch(), dynamic=False, check=True)
    with pytest.raises(ConversionError, match="could not write" if jax.process_index() else "Choose a new or empty"):
        save_model(model, folder)


if __name__ == "__main__":
    address, index, root = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := jax.make_mesh((2,), ("data",), (axis_type,))):
            run(mesh, Path(root, axis_type.name))
    check_peaks(load_model(Path(root, "large"), sharding=mesh), Path(root, "written"))
