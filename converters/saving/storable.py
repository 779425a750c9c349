"""What a saved model may hold, under the names that the file has for it. A name, once released, stays."""

from typing import Any

import jax
from flax import nnx

from converters.common.caveats import Caveat
from converters.common.ties import Tie
from converters.graph import nodes, provenance, variables
from converters.graph.stacks import Item
from converters.graph.units import Part
from converters.int8.layers import InputRange, IntegerRange
from converters.layouts.namings import Naming
from converters.layouts.slots import Layout
from converters.ops.rounding import WeightRounding
from converters.saving.constructors import CONSTRUCTORS
from fusedops.kernels.backends import Pinned
from fusedops.kernels.convolution import convolve
from fusedops.kernels.linear import linear_dot_general


def _named(*things: Any) -> dict[str, Any]:
    return {thing.__name__: thing for thing in things}


MODULES = {name: constructor.cls for name, constructor in CONSTRUCTORS.items()}

VARIABLES = _named(
    nnx.LoRAParam,
    nnx.Param,
    nnx.BatchStat,
    nnx.Cache,
    nnx.RngKey,
    nnx.RngCount,
    nnx.Variable,
    variables.Buffer,
    InputRange,
    IntegerRange,
)

METADATA = ("origin", "tag")
"""The rest of a Variable's metadata says where it lies on this machine."""

RECORDS = _named(
    *(nodes.Graph, nodes.Node, nodes.Ref, nodes.Literal, nodes.Training, nodes.Callee, nodes.Rate, Item, Tie),
    *(variables.Member, variables.Weight, variables.Origin, variables.Static, Layout, Part, Pinned),
    *(provenance.Source, provenance.AttentionCall, provenance.Pretrained, provenance.Attributes, Caveat),
    provenance.DecodingStep,
    Naming,
    *(provenance.CallSignature, provenance.Notes, provenance.PaddleProgram, provenance.Ranges),
    *(provenance.StoredRange, provenance.SourceLayer, WeightRounding),
) | {
    "Step": provenance.RangeStep,
    "Loaded": provenance.LoadRecord,
    "Outline": provenance.TensorSpec,
    "Spare": provenance.UnusedTensor,
}
"""Dataclasses and named tuples."""

STORED_FIELDS = {("Spare", "spec"): "outline", ("Loaded", "unused"): "spare"}
"""The fields of records that have another name in the file."""

SEQUENCES: dict[str, Any] = {"list": list, "set": frozenset, "Items": nodes.Items, "nnx.List": nnx.List}

_ACTIVATIONS = "relu relu6 gelu silu elu celu selu leaky_relu mish sigmoid tanh softplus softmax log_softmax"

FUNCTIONS = {
    **_named(linear_dot_general, convolve),
    "lax.dot_general": jax.lax.dot_general,
    "lax.conv_general_dilated": jax.lax.conv_general_dilated,
    **{name: getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{f"Precision.{precision.name}": precision for precision in jax.lax.Precision},
}
