"""What a module remembers of its source. The way back and the int8 table need it; running the model does not."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from converters.common.caveats import Caveat
from converters.common.frameworks import Framework, Library

if TYPE_CHECKING:
    from converters.graph.variables import Origin

Plain = bool | int | float | str | tuple["Plain", ...] | None


class TensorSpec(NamedTuple):
    """A source tensor without its values."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "TensorSpec":
        return cls(name, array.dtype.name, array.shape)


class UnusedTensor(NamedTuple):
    """A source tensor that no Variable holds. As bytes it can be a static attribute, which costs `jit` nothing."""

    spec: TensorSpec
    data: bytes
    is_local: bool = False
    """Whether its name starts at the module that holds it, and not at the whole model."""

    @classmethod
    def of(cls, name: str, array: np.ndarray, is_local: bool = False) -> "UnusedTensor":
        return cls(TensorSpec.of(name, array), array.tobytes(), is_local)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.spec.dtype).reshape(self.spec.shape).copy()


class RangeStep(NamedTuple):
    """An operator of the source that says something about the ranges of its tensors."""

    kind: str
    """As in `RangeRule`, whose factor and offset these are too."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    factor: float = 1.0
    offset: float = 0.0


class StoredRange(NamedTuple):
    """The range to which one of PyTorch's `fake_quantize` operators rounds a tensor."""

    tensors: tuple[str, ...]
    """Its input and its result, as `RangeStep` names them, or the name of a weight."""
    step: str | tuple[float, ...]
    """The name of a stored tensor, which training may change, or the numbers themselves."""
    zero_point: str | tuple[float, ...]
    low: int
    high: int


class SourceLayer(NamedTuple):
    """A module of a Paddle model as it was converted. `export_paddle` compares the model with these."""

    path: str
    family: str
    settings: tuple[tuple[str, str], ...]
    origins: tuple[tuple[str, "Origin"], ...]
    """The `Origin` of each of its own Variables, by the attribute's name."""
    window: str = ""
    """A convolution's strides and padding."""
    kernel_size: tuple[int, ...] = ()


class AttentionCall(NamedTuple):
    layer: str
    fusion: str
    """It is "layer" for a `MultiHeadAttention`, "kernel" if only its products and its softmax are fused, or "none"."""
    reason: str = ""
    """Why it is not fused further."""


class Attributes(NamedTuple):
    """Those of a live module that are neither tensors nor submodules. Its graphs hold only for what they were."""

    values: tuple[tuple[str, Plain], ...] = ()
    """The numbers, the strings and the tuples of them."""
    others: tuple[str, ...] = ()
    """The names of the rest."""
    code: str = ""
    """In a model from transformers, a digest of its graphs as they were converted."""
    origins: str = "{}"
    """For a model of transformers that lies inside another: as `Pretrained.origins`."""


class DecodingStep(NamedTuple):
    """How a model from transformers generates. Its code for that is in the modules' `_cached_forward` graphs."""

    context: tuple[str, ...] = ()
    """Which of `attention_mask`, `decoder_attention_mask`, `position_ids` and `encoded` the root's graph takes."""
    known_modules: tuple[tuple[str, bool], ...] = ()
    """The kinds of modules that the conversion saw work with a cache, each with whether it has a graph for that."""
    failure: str = ""
    """Why it has no cache."""
    refusal: str = ""
    """Why `generate` cannot give the source's tokens, with a cache or without one."""
    needs_prompt: bool = False
    """Whether the source makes its decoder's prompt by rules of its own, so that the caller has to pass one."""
    adds_start_token: bool = True
    """Whether the source puts the start token before a decoder's prompt that lacks it."""
    takes_positions: bool = True
    """Whether the source's `forward` takes `position_ids`, which its `generate` then counts from each row's start."""
    masks_encoder_padding: bool = False
    """Whether the source hides the padding token from its encoder when a call has no mask."""
    penalises_padding: bool = False
    """Whether the source's repetition penalty counts the padding of a prompt."""
    short_length: int | None = None
    """The longest text for which the source uses its short-range rotary frequencies, if it has others too."""
    rereads_long_text: bool = False
    """Whether the source fills its cache anew when the text outgrows `short_length`."""
    rescales_long_text: bool = False
    """Whether each token beyond `short_length` gets other frequencies, as with dynamic scaling."""
    aligns_right: bool = False
    """Whether the step needs the newest keys last, as in a cache that grows. The empty slots then count as padding."""
    takes_media: bool = False
    """Whether a decoder's prompt comes with images or the like, so that only `forward` can read it."""
    text_model: str = ""
    """The path of the module whose `position_ids` the new tokens continue, after `forward` has read the prompt."""


class Pretrained(NamedTuple):
    """What a model from transformers, timm or diffusers needs to go back there."""

    config: str
    """The text of its `config.json`."""
    generation_config: str = ""
    """Likewise, if it generates."""
    library: Library = "transformers"
    sentence_files: tuple[tuple[str, bytes], ...] = ()
    """For a model of sentence-transformers, its other files by their names, apart from those with weights."""
    tied: tuple[tuple[str, str], ...] = ()
    """Each weight that transformers ties to another when it loads them, with that other."""
    shapes: str = "{}"
    """The shape of each weight at conversion, as JSON. `jit` hashes a string once, and a tuple at each call."""
    name: str = ""
    """The repository that it came from, or the absolute path of the folder. `save_model` leaves a path out."""
    new: tuple[str, ...] = ()
    """The weights that were not in the checkpoint, such as those of a new head."""
    checksums: str = ""
    """Of its weights when it was converted, as JSON."""
    decoding_step: DecodingStep | None = None
    """If it generates."""
    config_shapes: str = ""
    """The shapes that the config gives, if layers of a live module had been replaced so that these differ."""
    fingerprint: str = ""
    """Of the weights in the folder that it came from."""
    layout: str = ""
    """How a checkpoint names and arranges its weights, as JSON, if that differs from how they are in memory."""
    left_out: tuple[str, ...] = ()
    """The weights that transformers does not save, because it can compute them again."""
    resizable: str = "{}"
    """For each size that may change, such as the number of labels, the weights and their axes that have it, as JSON."""
    roles: str = "{}"
    """What ran at each path when the model was converted, as JSON. `export/structure.py` explains it."""
    altered: tuple[str, ...] = ()
    """The paths at which a live module already ran other code than its config builds."""
    origins: str = "{}"
    """Where its hidden states and attention weights come from, as JSON. `layers/recording.py` explains it."""
    defaults: str = "{}"
    """The settings that `config.json` leaves out, as JSON."""
    aliases: tuple[tuple[str, str], ...] = ()
    """The usual names of settings, such as `hidden_size`, each with the name that this config has for it."""


class SourceAdapter(NamedTuple):
    """The factors as Flax lays them out: `a` is `[*window, inputs, rank]`, and `b` is `[rank, outputs]`."""

    a: np.ndarray
    b: np.ndarray
    alpha: float
    dropout: float
    magnitude: np.ndarray | None = None
    """DoRA's norm for each output."""
    transposed: bool | None = None
    """For a weight outside a layer, whether PEFT takes its last axis for the inputs. It may guess wrong."""


class SourceAdapters(NamedTuple):
    by_weight: dict[str, SourceAdapter]
    frozen: frozenset[str] = frozenset()
    """The names of the weights that PEFT does not train."""
    originals: tuple[tuple[str, np.ndarray], ...] = ()
    """The base model's tensors in the modules of which PEFT trains a copy."""
    biases: tuple[str, ...] = ()
    """The names of those that PEFT trains in place."""


class CallSignature(NamedTuple):
    """What the source takes and returns."""

    parameters: tuple[str, ...] = ()
    """The positional parameters of a live module's `forward`, with those that the example inputs left out."""
    inputs: tuple[TensorSpec, ...] = ()
    """As the file declares them, if it does. A size that may vary is -1."""
    outputs: tuple[str, ...] = ()
    """Their names, if the source has any apart from the keys of what it returns."""


class Notes(NamedTuple):
    """What the conversion has to tell the user. A printed model shows it."""

    caveats: tuple[Caveat, ...] = ()
    attention: tuple[AttentionCall, ...] = ()
    blind_spots: str = ""
    """One line on what a file of its kind cannot know about training."""


class PaddleProgram(NamedTuple):
    """What a model needs to go back to Paddle. It is empty for one from PyTorch."""

    data: bytes = b""
    """The program's file, compressed."""
    records: tuple[TensorSpec, ...] = ()
    """What a `.pdiparams` for it holds, in order."""
    structured_names: tuple[tuple[str, str], ...] = ()
    """For each of those, its name in the state dict of the layer that the program was exported from."""
    layers: tuple[SourceLayer, ...] = ()
    is_encoded: bool = False
    """Whether it reads weights as Paddle-Lite's int16."""


class Ranges(NamedTuple):
    """The source's computed tensors and what is known of their ranges, for the table of int8 scales."""

    steps: tuple[RangeStep, ...] = ()
    names: tuple[tuple[str, str], ...] = ()
    """Each name of a computed tensor, with the one that `steps` use for it."""
    listed: frozenset[str] = frozenset()
    """The names that the table shows."""
    thresholds: tuple[tuple[str, float], ...] = ()
    """The largest magnitudes that the file records."""
    stored: tuple[StoredRange, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Source:
    """What a whole converted model remembers of its source. Each feature has a record of its own."""

    framework: Framework
    signature: CallSignature = dataclasses.field(default_factory=CallSignature)
    notes: Notes = dataclasses.field(default_factory=Notes)
    program: PaddleProgram = dataclasses.field(default_factory=PaddleProgram)
    ranges: Ranges = dataclasses.field(default_factory=Ranges)
    pretrained: Pretrained | None = None
    file: str = dataclasses.field(default="", compare=False)
    """For errors. It is not saved."""

    def with_signature(self, **changes: Any) -> "Source":
        return dataclasses.replace(self, signature=self.signature._replace(**changes))

    def with_notes(self, **changes: Any) -> "Source":
        return dataclasses.replace(self, notes=self.notes._replace(**changes))

    def with_program(self, **changes: Any) -> "Source":
        return dataclasses.replace(self, program=self.program._replace(**changes))

    @functools.cached_property
    def _hash(self) -> int:  # `jit` asks at every call
        return hash((self.program.records, self.ranges))

    def __hash__(self) -> int:
        return self._hash


@dataclasses.dataclass(frozen=True, repr=False)
class LoadRecord:
    """What a module that `load_weights` has filled remembers of the checkpoint."""

    framework: Framework
    slots: tuple[tuple[str, str, tuple[TensorSpec, ...]], ...]
    """A slot's name, the spelling in which the source had it, and those tensors."""
    unused: tuple[UnusedTensor, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.slots)

    def __hash__(self) -> int:
        return self._hash
