"""`generate`: continues token ids with a converted model of transformers.

| File | Job |
|---|---|
| `settings.py` | Reads the generation config |
| `prompts.py` | Checks the inputs, and finds the tokens to continue |
| `attempts.py` | Runs the loop with a cache, and without one if that is wrong for the model |
| `loop.py` | The compiled loop |
| `predicting.py` | Gets the next logits from the model |
| `choosing.py`, `processors.py` | Turn them into scores |
| `searching.py` | Adds a token to each text, or to the beams of a search |
| `hoisting.py` | Moves out of the loop what does not change in it |
| `cached_model.py` | Makes the model's modules run the graphs that `frontends/transformers/decoding.py` gave them |
| `comparing.py` | Checks the steps of an edited model against its `forward` |
"""

import json
import numbers
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import ArrayLike, Int, PRNGKeyArray

from converters.adapters.from_qwix import has_qwix, without_qwix_dropout
from converters.adapters.merging import adapters_in, with_merged_adapters
from converters.common.errors import ConversionError, InputError, printable
from converters.common.processes import gather
from converters.generation.attempts import continue_prompt
from converters.generation.choosing import Sampling
from converters.generation.loop import Result
from converters.generation.processors import Processor, as_pytrees
from converters.generation.prompts import count_new_tokens, find_prompt
from converters.generation.settings import SETTING_NAMES, checked_count, read_settings
from converters.graph.provenance import Pretrained
from converters.model.interface import source_of
from converters.model.module import Model
from converters.model.runtime.meshes import call_on_auto_axes

_TOP_K_OF_TRANSFORMERS = 50
"""What `do_sample=True` implies, if the config has no `top_k`."""


def generate(
    model: Model,
    input_ids: Int[ArrayLike, "batch length"] | None = None,
    *,
    attention_mask: ArrayLike | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    rngs: nnx.Rngs | PRNGKeyArray | int | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    early_stopping: bool | Literal["never"] | None = None,
    num_return_sequences: int | None = None,
    logits_processor: Processor | Sequence[Processor] | None = None,
    return_log_probs: bool = False,
    **options: Any,
) -> Any:
    """Generates tokens with a model from `from_pretrained`. It needs neither PyTorch nor transformers.

    It uses the model's current weights in eval mode, and does not change the model. The first call for each shape of
    the inputs includes compilation. The model's generation config decides each setting that you leave out.

    Args:
      model: a causal language model or an encoder-decoder.
      input_ids: the prompts. For an encoder-decoder, the input of its text encoder.
      attention_mask: 1 for tokens and 0 for padding, which may be on either side.
      max_new_tokens: the most tokens to generate. Generation stops earlier if every row has reached an end token.
      temperature: with 0, the most likely token is chosen. Above 0, a token is sampled from the logits divided by this.
      top_k: only this many of the most likely tokens are sampled from, or all with 0.
      top_p: only the most likely tokens whose probabilities add up to this are sampled from.
      min_p: only tokens that have at least this share of the highest probability are sampled from.
      rngs: an `nnx.Rngs`, a key or a seed for sampling. By default each call uses a new seed.
      num_beams: how many texts a beam search keeps for each prompt. With 1 there is no search.
      length_penalty: a finished beam's score is its log probability, divided by its number of new tokens to this power.
      early_stopping: with True a search ends once `num_beams` texts have finished, with False once a better one is
        unlikely, and with "never" once that is impossible.
      num_return_sequences: how many samples, or how many of the best beams, to return for each prompt.
      logits_processor: a JAX function `(ids, scores)` that returns new scores for the next token, or a list of them.
        `ids` is padded on the left, so `ids[:, -1]` is the newest token. A function `(ids, scores, length)` gets the
        `length` tokens so far at the start of `ids` instead.
      return_log_probs: whether to return the log probability of each token too.
      **options: the model's other inputs, such as `pixel_values`, `inputs_embeds` and `decoder_input_ids`, and settings
        that override its generation config, such as `eos_token_id`, `min_new_tokens` or `repetition_penalty`.

    Returns:
      A NumPy array in which each row has its prompt followed by the new tokens. For an encoder-decoder, the prompt is
      the decoder's. Rows that end early are padded to the longest row, or under `jit` to `max_new_tokens`. The rows for
      one prompt are neighbours, with the best beam first. With `return_log_probs`, a pair of that array and one of the
      same shape. It has the model's own log probabilities, before the temperature and any setting or processor, and 0
      for the prompt and the padding.

    Raises:
      ConversionError: if transformers would choose the tokens in a way that is not supported, such as by a `generate`
        of the model's own. Also if a module that you added lets tokens see later ones.

    Warns:
      ConversionWarning: if the model has to run without a cache.

    Examples:
      >>> import transformers
      >>> config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
      >>> model = converters.load_model(transformers.GPT2LMHeadModel(config))
      >>> converters.generate(model, np.array([[5, 8, 13]]), max_new_tokens=4).shape
      (1, 7)
      >>> beams = {"num_beams": 3, "num_return_sequences": 2}
      >>> ids, log_probs = converters.generate(model, [[5, 8, 13]], max_new_tokens=4, return_log_probs=True, **beams)
      >>> ids.shape, log_probs.shape
      ((2, 7), (2, 7))
    """
    pretrained = _pretrained(model)
    recorded = pretrained.decoding_step
    assert recorded is not None
    model = _merged_if_exact(model)

    if options.get("use_cache"):  # it does so wherever it can
        del options["use_cache"]
    config = json.loads(pretrained.generation_config or "{}")
    sampling = _sampling(config, options.pop("do_sample", None), temperature, top_k, top_p, min_p, rngs)
    named = {
        "max_new_tokens": max_new_tokens,
        "num_beams": num_beams,
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
        "num_return_sequences": num_return_sequences,
        "return_log_probs": return_log_probs,
    }
    overrides = {name: value for name, value in named.items() if value is not None}
    overrides |= {name: options.pop(name) for name in SETTING_NAMES & options.keys()}
    settings = read_settings(config, overrides, samples=sampling is not None)
    given = {"input_ids": input_ids, "attention_mask": attention_mask, **options}
    with jax.ensure_compile_time_eval():  # so that a prompt can be read under `jit`, unless it is traced
        prompt = find_prompt(model, given, settings, recorded)
    settings = settings._replace(max_new_tokens=count_new_tokens(model, prompt, settings))
    processors = as_pytrees(logits_processor)

    def run(model: Model, inputs: tuple) -> Result:
        ids, mask, other_inputs, sampling = inputs
        placed = prompt._replace(ids=ids, mask=mask, other_inputs=other_inputs)
        return continue_prompt(model, recorded, placed, settings, sampling, processors)

    with without_qwix_dropout(model):
        result = call_on_auto_axes(run, model, (prompt.ids, prompt.mask, prompt.other_inputs, sampling))
    texts = result.texts
    if not isinstance(texts.ids, jax.core.Tracer):
        if result.saw_nan:
            raise InputError(
                "The model gave NaN. Check that its vocabulary has all the ids, and that its weights are finite."
            )
        texts = jax.tree.map(lambda x: np.array(gather(x))[:, : int(result.length)], texts)
    if prompt.name == "input_ids" and "inputs_embeds" in prompt.other_inputs:  # the prompt has no ids to return
        texts = jax.tree.map(lambda x: x[:, prompt.ids.shape[1] :], texts)
    return tuple(texts) if return_log_probs else texts.ids


def _pretrained(model: Any) -> Pretrained:
    source = source_of(model)
    if source is None or source.pretrained is None:
        raise InputError(
            f"`generate` takes a whole model from `from_pretrained`, which this {type(model).__name__} is not."
        )
    if source.pretrained.decoding_step is None:
        raise ConversionError(
            "This model does not generate. Convert it with a head for that, such as "
            '`auto_class="AutoModelForCausalLM"` or `"AutoModelForSeq2SeqLM"`, and without `outputs`. '
            "Example inputs, if you give any, must include the tokens to continue."
        )
    if refusal := source.pretrained.decoding_step.refusal:
        raise ConversionError(
            printable(f"`generate` cannot give the tokens that transformers gives, because {refusal}. ")
            + "Write the model with `save_pretrained` and generate there, or call the model in a loop of your own."
        )
    return source.pretrained


def _merged_if_exact(model: Model) -> Model:
    """Merged adapters cost no time. In half precision they would be rounded away, so there they run as in `forward`."""
    if has_qwix(model):  # its weights would become floats
        return model
    dtypes = [adapter.site.weight.dtype for adapter in adapters_in(model).values()]
    is_exact = all(jnp.dtype(dtype).itemsize >= 4 for dtype in (model.dtype or jnp.float32, *dtypes))
    return with_merged_adapters(model) if dtypes and is_exact else model


def _sampling(
    config: Mapping[str, Any], do_sample: bool | None, temperature: float | None, top_k: int | None,
    top_p: float | None, min_p: float | None, rngs: Any,
) -> Sampling | None:  # fmt: skip
    """None to take the most likely token. What the caller leaves open is as in transformers."""
    asks_for_sampling = config.get("do_sample", False) if do_sample is None else do_sample
    if temperature is None:
        temperature = config.get("temperature", 1.0) if asks_for_sampling else 0.0
    elif do_sample is not None and do_sample != (temperature > 0):
        raise InputError(f"`do_sample={do_sample}` contradicts `temperature={temperature}`. Pass only one of them.")
    if temperature > 0 and top_k is None:
        top_k = config.get("top_k", _TOP_K_OF_TRANSFORMERS if asks_for_sampling else None)
    if temperature > 0 and top_p is None:
        top_p = config.get("top_p")
    if temperature > 0 and min_p is None:
        min_p = config.get("min_p")

    if not 0 <= temperature < float("inf"):
        raise InputError(f"`temperature` must be 0 or a positive number, but is {temperature}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"`top_p` must be above 0 and at most 1, but is {top_p}.")
    if min_p is not None and not 0 <= min_p <= 1:
        raise InputError(f"`min_p` must be between 0 and 1, but is {min_p}.")
    top_k = checked_count("top_k", top_k) if top_k else None  # as in transformers, 0 keeps all tokens
    top_p = None if top_p in (None, 1) else float(top_p)
    min_p = float(min_p) if min_p else None
    if temperature == 0:
        if top_k or top_p or min_p:
            warnings.warn("`top_k`, `top_p` and `min_p` have no effect unless `temperature` is above 0.", stacklevel=3)
        return None
    return Sampling(key=_key(rngs), temperature=float(temperature), top_p=top_p, top_k=top_k, min_p=min_p)


def _key(rngs: Any) -> PRNGKeyArray:
    if rngs is None:
        return jax.random.key(secrets.randbits(31))
    if isinstance(rngs, numbers.Integral):
        return jax.random.key(int(rngs))
    return rngs() if isinstance(rngs, nnx.Rngs | nnx.RngStream) else rngs
