"""Runs the loop with a cache, and again without one if that turns out wrong for the model as it is now."""

import functools
import warnings

import jax
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool

from converters.common.caveats import listed
from converters.common.errors import ConversionError, ConversionWarning, printable
from converters.generation.cached_model import cached_graphs, unknown_modules
from converters.generation.choosing import Sampling
from converters.generation.loop import Plan, Result, decode
from converters.generation.predicting import CacheFailure
from converters.generation.processors import Processor
from converters.generation.prompts import Prompt, check_one_set_of_frequencies
from converters.generation.settings import Settings
from converters.graph.provenance import DecodingStep
from converters.model.module import Model


def continue_prompt(
    model: Model, step: DecodingStep, prompt: Prompt, settings: Settings, sampling: Sampling | None,
    processors: tuple[Processor, ...],
) -> Result:  # fmt: skip
    can_cache = "forward" in cached_graphs(model)
    unknown = unknown_modules(model, step) if can_cache else []
    suspects = listed([f"`{path}`" if path else "an edit" for path in unknown]) if unknown else ""
    graphdef, state = nnx.split(model)

    def run(has_cache: bool) -> Result:
        # The conversion has not asked a model with images to be causal, since with a cache it need not be.
        is_checked = bool(unknown) or (step.takes_media and not has_cache)
        plan = Plan(graphdef, step, prompt.name, settings, has_cache, is_checked)
        return decode(plan, state, prompt.ids, prompt.mask, prompt.other_inputs, sampling, processors)

    def without_cache(reason: str) -> Result:
        _check_can_grow(prompt, f"the model runs without a cache: {reason}")
        with jax.ensure_compile_time_eval():
            check_one_set_of_frequencies(prompt, settings, step)
        result = run(has_cache=False)
        report = functools.partial(_report, reason, suspects or "its own code")
        if isinstance(result.matches_forward, jax.core.Tracer):
            jax.debug.callback(report, result.matches_forward | result.saw_nan)
        else:
            report(result.matches_forward | result.saw_nan)
        return result

    if step.rescales_long_text and step.rereads_long_text:  # the source runs without a cache
        with jax.ensure_compile_time_eval():
            check_one_set_of_frequencies(prompt, settings, step)
    if not can_cache:
        return without_cache(step.failure or "its graphs have been changed since it was converted")
    if unknown:
        _check_can_grow(prompt, f"it must check its cache, because of {suspects}")
    try:
        result = run(has_cache=True)
    except CacheFailure as failure:
        return without_cache(str(failure))
    if not unknown:
        return result
    again = functools.partial(without_cache, f"with one it gives other logits, because of {suspects}")
    is_final = result.matches_forward | result.saw_nan
    if isinstance(is_final, jax.core.Tracer):
        return lax.cond(is_final, lambda: result, again)
    return result if is_final else again()


def _check_can_grow(prompt: Prompt, cause: str) -> None:
    """For `forward` to run on the whole text, each of its inputs must cover the new tokens too."""
    given = sorted(prompt.other_inputs.keys() & {"inputs_embeds", "position_ids"})
    if given and prompt.name == "input_ids":
        raise ConversionError(
            printable(f"`generate` cannot take `{given[0]}` here, since {cause}. ")
            + "Call the model in a loop of your own."
        )


def _report(reason: str, suspects: str, is_causal: Bool[Array, ""]) -> None:
    """Without a cache, each step runs on all places of the text, with those that are yet to be filled."""
    if not is_causal:
        raise ConversionError(
            printable(f"`generate` cannot run this model, because {suspects} lets tokens see later ones. ")
            + "Make it causal, or call the model in a loop of your own."
        )
    message = f"The model generates without a cache, which is slow for long texts: {reason}."
    warnings.warn(printable(message), ConversionWarning, stacklevel=7)
