"""One stored model of each kind, with inputs for it."""

import json

import jax
import numpy as np
from flax import nnx
from parity import DATA

from fusedops import Ragged

MODELS = {
    "traced": "files/torch_torchscript",
    "exported": "files/torch_export_pt2",
    "ProgramDesc": "files/paddle2_jit_crnn",
    "PIR": "files/paddle3_jit_transformer",
    "packed": "files/paddle1_fluid_bigru",
    "MMDNN": "mmdnn/model",
}


def read(kind):
    """The file to open, and its inputs."""
    folder = DATA / MODELS.get(kind, kind)
    case, io = json.loads((folder / "case.json").read_text()), np.load(folder / "io.npz")

    def feed(name):
        offsets = io.get(f"in.{name}.lod", io.get(f"lod.{name}", case.get("lod", {}).get(name)))
        return io[f"in.{name}"] if offsets is None else Ragged.from_lod(io[f"in.{name}"], offsets)

    names = case.get("feeds") or [name[3:] for name in io if name.startswith("in.")]
    return folder / case.get("entry", "model.pdmodel"), tuple(map(feed, names))


def perturb(module, rng):
    """Moves every weight and statistic, as training would."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param | nnx.BatchStat):
            old = np.asarray(node[...])
            node.set_value(jax.device_put((old * rng.uniform(0.8, 1.2, old.shape)).astype(old.dtype)))
    return module
