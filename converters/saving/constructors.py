"""The modules that a saved model may hold, and the arguments with which each is built again.

The names here are the file's own, and stay once released. Today each equals a keyword of the constructor and an
attribute of the module. If a library renames either, saving or loading fails, and `keywords` is the place to mend that.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

import fusedops
from converters import layers
from converters.adapters.layers import Adapted, adapt
from converters.adapters.loose import LooseAdapter
from converters.layers.wrappers import wrapped_class
from converters.model import interface
from converters.model.module import Model
from converters.model.sites import Site
from fusedops import mmdnn
from fusedops.recurrent import CellParams

Arguments = dict[str, Any]
Lookup = Callable[[str], Any]
"""Gives an attribute of a module, by the file's name for it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Constructor:
    cls: type
    attributes: str = ""
    """The arguments that the module keeps as attributes, with spaces between them."""
    derived: Mapping[str, Callable[[Lookup], Any]] = dataclasses.field(default_factory=dict)
    """The arguments that it does not keep, and how to work them out."""
    build: Callable[..., Any] | None = None
    """Calls the constructor, where that takes more than these arguments and `rngs`."""
    keywords: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The library's present name for an argument, where that is no longer the file's."""

    @property
    def names(self) -> list[str]:
        return [*self.attributes.split(), *self.derived]

    def arguments_of(self, module: Any) -> Arguments:
        def lookup(name: str) -> Any:
            if name in _MODEL_ATTRIBUTES and self.cls is Model:
                return _MODEL_ATTRIBUTES[name](module)
            return getattr(module, self.keywords.get(name, name))

        kept = {name: lookup(name) for name in self.attributes.split()}
        return kept | {name: derive(lookup) for name, derive in self.derived.items()}

    def abstract(self, arguments: Arguments) -> Any:
        """A new module whose Variables have only shapes."""
        if self.cls is Model:
            return _model(**arguments)
        return nnx.clone(_abstract(_Call(self, repr(arguments), arguments)))


@dataclasses.dataclass(frozen=True)
class _Call:
    """A key for the cache. Arguments may be lists, and 1 must differ from 1.0, so their text stands for them."""

    constructor: Constructor
    text: str
    arguments: Arguments = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=1024)
def _abstract(call: _Call) -> Any:
    constructor = call.constructor
    keywords = {constructor.keywords.get(name, name): value for name, value in call.arguments.items()}
    return nnx.eval_shape(lambda: (constructor.build or constructor.cls)(**keywords, rngs=nnx.Rngs(0)))


_MODEL_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "kind": interface.kind_of,
    "order": lambda model: tuple(name for name in interface.member_names(model) if name in vars(model)),
    "methods": lambda model: tuple(interface.stored_graphs(model).items()),
    "used": interface.used_names,
    "implementation": interface.back_end_of,
}


def _model(
    kind: str, order: tuple[str, ...], methods: tuple, used: frozenset[str], dtype: Any, precision: Any,
    implementation: str | None = None,
) -> Model:  # fmt: skip
    placeholders = dict.fromkeys(order, layers.Identity())
    model = Model(kind, placeholders, dict(methods), used=used, rngs=None)
    model.dtype, model.precision = dtype, precision
    interface.set_back_end(model, implementation)
    return model


def _cell_params(
    input_size: int, width: int, hidden_size: int, proj_size: int | None, use_bias: bool, rngs: Any
) -> Any:
    return CellParams(input_size, hidden_size, width // hidden_size, proj_size, use_bias, "float32", rngs)


def _encoder(cls: type, padding_id: int | None, rngs: nnx.Rngs, **options: Any) -> Any:
    table = nnx.Embed((padding_id or 0) + 1, 1, rngs=rngs)
    return cls(table, padding_id=padding_id, rngs=rngs, **options)


_DTYPES = "dtype param_dtype"
_PRODUCT = f"in_features out_features use_bias {_DTYPES} precision preferred_element_type"
_WINDOW = f"{_PRODUCT} kernel_size strides padding kernel_dilation mask"
_CONV = f"{_WINDOW} input_dilation feature_group_count conv_general_dilated"
_EMBED = f"num_embeddings features {_DTYPES}"
_NORM = f"epsilon {_DTYPES} use_scale axis_name axis_index_groups use_fast_variance"
_LAYER_NORM = f"num_features {_NORM} use_bias reduction_axes feature_axes"
_RMS_NORM = f"num_features {_NORM} reduction_axes feature_axes"
_DROPOUT = "rate broadcast_dims rng_collection"
_OUR_NORM = "num_features axis epsilon dtype"
_AFFINE = {"use_scale": lambda get: get("scale") is not None, "use_bias": lambda get: get("bias") is not None}
_OPTIONS = f"implementation {_DTYPES} precision"
_RECURRENT = f"input_size hidden_size num_layers bidirectional use_bias dropout_rate batch_first {_OPTIONS}"
_FLUID = "input_size hidden_size activations reverse dtype precision"
_ENCODER = f"padding_id hidden_size reverse_first align_ends {_OPTIONS}"

# A child is stored with arguments of its own, and replaces the one that its parent's constructor makes. So an argument
# that only sizes a child is not stored, and the smallest size stands in for it.
CONSTRUCTORS = {
    "Model": Constructor(Model, "kind order methods used dtype precision implementation"),
    "Identity": Constructor(layers.Identity, build=lambda rngs: layers.Identity()),
    "Embed": Constructor(layers.Embed, f"{_EMBED} padding_idx"),
    "TiedLinear": Constructor(layers.TiedLinear, f"in_features out_features use_bias {_DTYPES} precision"),
    "PaddedConv": Constructor(layers.PaddedConv, f"{_CONV} margins mode"),
    "ConvTranspose": Constructor(layers.ConvTranspose, f"{_WINDOW} transpose_kernel"),
    "FluidGRU": Constructor(layers.FluidGRU, f"{_FLUID} origin_mode"),
    "FluidLSTM": Constructor(layers.FluidLSTM, f"{_FLUID} peepholes"),
    "Dropout": Constructor(layers.Dropout, _DROPOUT),
    "LayerNorm": Constructor(layers.LayerNorm, _LAYER_NORM),
    "RMSNorm": Constructor(layers.RMSNorm, _RMS_NORM),
    "nnx.RngStream": Constructor(nnx.RngStream, "tag", build=lambda tag, rngs: nnx.RngStream(0, tag=tag)),
    "nnx.Sequential": Constructor(nnx.Sequential, build=lambda rngs: nnx.Sequential()),
    "nnx.Dropout": Constructor(nnx.Dropout, _DROPOUT),
    "nnx.Linear": Constructor(nnx.Linear, f"{_PRODUCT} dot_general"),
    "nnx.Conv": Constructor(nnx.Conv, _CONV),
    "nnx.ConvTranspose": Constructor(nnx.ConvTranspose, f"{_WINDOW} transpose_kernel"),
    "nnx.Embed": Constructor(nnx.Embed, _EMBED),
    "nnx.BatchNorm": Constructor(nnx.BatchNorm, f"num_features {_NORM} use_bias axis momentum"),
    "nnx.LayerNorm": Constructor(nnx.LayerNorm, _LAYER_NORM),
    "nnx.RMSNorm": Constructor(nnx.RMSNorm, _RMS_NORM),
    "nnx.InstanceNorm": Constructor(nnx.InstanceNorm, f"num_features {_NORM} use_bias feature_axes"),
    "nnx.GroupNorm": Constructor(
        nnx.GroupNorm,
        f"num_groups {_NORM} use_bias reduction_axes",
        {"num_features": lambda get: get("num_groups") * get("group_size")},
    ),
    "StaticBatchNorm": Constructor(fusedops.StaticBatchNorm, _OUR_NORM, _AFFINE),
    "BatchNorm": Constructor(fusedops.BatchNorm, f"{_OUR_NORM} momentum unbiased axis_name", _AFFINE),
    "MultiHeadAttention": Constructor(
        fusedops.MultiHeadAttention,
        "embed_dim num_heads num_kv_heads head_dim scale kdim vdim add_zero_attn dropout_rate batch_first "
        "implementation precision",
        {"add_bias_kv": lambda get: get("bias_k") is not None},
    ),
    "LSTM": Constructor(fusedops.LSTM, f"{_RECURRENT} proj_size"),
    "GRU": Constructor(fusedops.GRU, f"{_RECURRENT} reset_after"),
    "SimpleRNN": Constructor(fusedops.SimpleRNN, f"{_RECURRENT} activation"),
    "CellParams": Constructor(
        CellParams,
        derived={
            "input_size": lambda get: get("kernel_ih").shape[0],
            "width": lambda get: get("kernel_ih").shape[1],
            "hidden_size": lambda get: get("kernel_hh" if get("kernel_hr") is None else "kernel_hr").shape[0],
            "proj_size": lambda get: None if get("kernel_hr") is None else get("kernel_hr").shape[1],
            "use_bias": lambda get: get("bias_ih") is not None,
        },
        build=_cell_params,
    ),
    "GRNN": Constructor(mmdnn.GRNN, f"input_size hidden_size reverse {_OPTIONS}"),
    "SearchAttention": Constructor(mmdnn.SearchAttention, f"features scale output_scale {_OPTIONS}"),
    "MatchConvTopk": Constructor(
        mmdnn.MatchConvTopk,
        f"features topks {_OPTIONS}",
        {
            "kernel_size": lambda get: get("conv_kernel").shape[:2],
            "dim_t": lambda get: get("conv_kernel").shape[2],
            "output_channel": lambda get: get("conv_kernel").shape[3],
        },
    ),
    "MergeAll": Constructor(mmdnn.MergeAll, f"fc1_inputs {_OPTIONS}", build=functools.partial(mmdnn.MergeAll, 1, 1)),
    "BidEmbAtt": Constructor(
        mmdnn.BidEmbAtt, f"padding_id {_OPTIONS}", build=functools.partial(_encoder, mmdnn.BidEmbAtt)
    ),
    "BidEmbGrnnAtt": Constructor(mmdnn.BidEmbGrnnAtt, _ENCODER, build=functools.partial(_encoder, mmdnn.BidEmbGrnnAtt)),
    "BidEmbGrnnAtt2": Constructor(
        mmdnn.BidEmbGrnnAtt2, _ENCODER, build=functools.partial(_encoder, mmdnn.BidEmbGrnnAtt2)
    ),
    "MMDNN": Constructor(mmdnn.MMDNN, _OPTIONS, build=functools.partial(mmdnn.MMDNN, 2)),
}


def _adapted(cls: type, lora_rank: int, lora_alpha: float, **options: Any) -> Any:
    layer = cls(**options)
    *inputs, outputs = Site.of_layer(layer).weight.shape
    a, b = jnp.zeros((*inputs, lora_rank)), jnp.zeros((lora_rank, outputs))
    adapt(layer, nnx.LoRAParam(a), nnx.LoRAParam(b), lora_alpha)
    return layer


def _low_rank(inputs: int, lora_rank: int, outputs: int, lora_alpha: float, transposed: bool, rngs: Any) -> Any:
    a, b = jnp.zeros((inputs, lora_rank)), jnp.zeros((lora_rank, outputs))
    return LooseAdapter(nnx.LoRAParam(a), nnx.LoRAParam(b), lora_alpha, transposed)


_RANK = {"lora_rank": lambda get: get("lora_b").shape[-2]}
_SIDES = {"inputs": lambda get: get("lora_a").shape[-2], "outputs": lambda get: get("lora_b").shape[-1]}

CONSTRUCTORS["nnx.LoRA"] = Constructor(nnx.LoRA, f"in_features out_features {_DTYPES}", _RANK)
CONSTRUCTORS["nnx.LoRALinear"] = Constructor(
    nnx.LoRALinear, CONSTRUCTORS["nnx.Linear"].attributes, build=functools.partial(nnx.LoRALinear, lora_rank=1)
)
CONSTRUCTORS["LowRank"] = Constructor(LooseAdapter, "lora_alpha transposed", _RANK | _SIDES, build=_low_rank)
_ADAPTED = {
    "AdaptedLinear": CONSTRUCTORS["nnx.Linear"],
    "AdaptedConv": CONSTRUCTORS["nnx.Conv"],
    "AdaptedPaddedConv": CONSTRUCTORS["PaddedConv"],
    "AdaptedFlaxEmbed": CONSTRUCTORS["nnx.Embed"],
    "AdaptedEmbed": CONSTRUCTORS["Embed"],
    "AdaptedTiedLinear": CONSTRUCTORS["TiedLinear"],
}
CONSTRUCTORS |= {
    name: Constructor(
        wrapped_class(Adapted, plain.cls),
        f"{plain.attributes} lora_alpha",
        _RANK,
        build=functools.partial(_adapted, plain.cls),
    )
    for name, plain in _ADAPTED.items()
}
