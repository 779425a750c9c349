"""One stored model of each kind, with inputs for it."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from parity import DATA

from converters.model.runtime.executor import CONTROL
from converters.ops.python import PYTHON
from converters.ops.registry import OPERATORS
from converters.saving import storable
from converters.saving.constructors import CONSTRUCTORS
from fusedops import Ragged

MODELS = {
    "traced": "files/torch_torchscript",
    "exported": "files/torch_export_pt2",
    "ProgramDesc": "files/paddle2_jit_crnn",
    "PIR": "files/paddle3_jit_transformer",
    "packed": "files/paddle1_fluid_bigru",
    "MMDNN": "mmdnn/model",
}
SAVED = ["exported", "packed", "MMDNN", "pnnx/encoder", "PIR"]
"""Each version's folder in `data/saved` has these, and the last of them quantised."""


def vocabulary():
    """The names that a saved model may hold, each with its arguments or fields."""
    names = {name: list(op.signature.parameters) if "." in name else [] for name, op in OPERATORS.items()}
    names |= {name: [] for table in (PYTHON, CONTROL, storable.VARIABLES, storable.FUNCTIONS) for name in table}
    for name, cls in storable.RECORDS.items():
        names[name] = [storable.STORED_FIELDS.get((name, field), field) for field in inspect.signature(cls).parameters]
    names |= {name: constructor.names for name, constructor in CONSTRUCTORS.items()}
    return {name: " ".join(parts) for name, parts in sorted(names.items())}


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


def contents(model):
    """All that a save must keep, in a form that can be compared."""
    graph, state = nnx.split(model)
    leaves = (
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in jax.tree.leaves(state)
    )
    return graph, jax.tree.structure(state), [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in leaves]
