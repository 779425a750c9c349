"""Captures a model of Hugging Face's transformers. It relies on that library's conventions, and on no architecture.

| File | Job |
|---|---|
| `reading.py` | Has transformers read the model |
| `peft_layers.py` | Takes PEFT's adapters out of it |
| `describing.py`, `checkpoint_layout.py` | Note what `save_pretrained` will need |
| `restacking.py` | Finds the config for a changed stack of blocks |
| `examples.py` | Makes example inputs |
| `stand_ins.py` | Finds the value that is as good as leaving out a mask or the token types |
| `defaults.py` | Writes the graphs that fill in the inputs that a call leaves out |
| `optional_masks.py` | Lets a block take None for its mask |
| `positions.py` | Finds how the model numbers its tokens, and the most that it takes |
| `more_inputs.py` | Adds `inputs_embeds`, `logits_to_keep` and `num_items_in_batch` |
| `inner_outputs.py` | Finds the modules that give the hidden states and the attention weights |
| `signature.py` | Gives the captured `forward` the source's optional inputs |
| `rules.py` | Finds what its `generate` does beyond continuing a prompt |
| `decoding.py` | Captures a step of generation, as more methods of the same modules |
| `losses.py` | Finds a form of the loss that can be captured |
| `images.py` | Frees the batch and the text of a vision-language model |
| `patches.py` | Holds all that a capture changes in transformers |
| `vmapped_masks.py` | Builds the masks that use `torch.vmap` in a way that can be exported |
| `running.py` | Runs the model for the others |
"""

import dataclasses
import json
import re
from typing import Any

from transformers.utils import find_labels

from converters.common.caveats import Caveat, listed
from converters.common.errors import ConversionError
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.signatures import Methods
from converters.frontends.torch import live
from converters.frontends.torch.live.exporting import quietly
from converters.frontends.torch.live.inputs import Example, example_for
from converters.frontends.torch.live.methods import calling, inputs_for
from converters.frontends.transformers.decoding import capture_step
from converters.frontends.transformers.defaults import decoder_inputs_for
from converters.frontends.transformers.describing import describe
from converters.frontends.transformers.examples import example_inputs
from converters.frontends.transformers.images import with_any_number_of_images, with_positions_for_any_text
from converters.frontends.transformers.inner_outputs import find_origins, open_inner_models
from converters.frontends.transformers.losses import problem_type_of, with_padded_ctc_targets
from converters.frontends.transformers.optional_masks import allow_any_dtype, make_masks_optional
from converters.frontends.transformers.patches import with_any_mask, with_stateless_rope, without_cache
from converters.frontends.transformers.positions import Numbering, numbering_of, packs_documents, positions_by
from converters.frontends.transformers.running import Inputs, encoding_once, try_to_run
from converters.frontends.transformers.signature import call_as_the_source
from converters.frontends.transformers.vmapped_masks import with_broadcast_masks
from converters.graph.nodes import Callee
from converters.graph.units import Unit

_OWN_BOOKKEEPING = re.compile(r"attribute (`(_output_capturing_hooks_installed|rope_deltas)`, )+but")
"""From the caveat for what transformers notes for its hooks, and for its own cache. No result depends on that."""


def capture(
    module: Any, args: tuple, kwargs: dict[str, Any], dynamic_shapes: Any, methods: Methods, may_generate: bool
) -> Unit:
    """Captures the model with all its example inputs, and then makes those optional that the source can do without."""
    with CAPTURE_LOCK, with_stateless_rope(module), with_broadcast_masks():
        if not (args or kwargs):
            kwargs = example_inputs(module, (), {})
        if dynamic_shapes is None:
            with quietly():
                kwargs = kwargs | decoder_inputs_for(module, example_for(module, args, kwargs, None).by_name)
        example = example_for(module, args, kwargs, dynamic_shapes)

        with encoding_once(module):
            numbering = numbering_of(module, example.by_name) if dynamic_shapes is None else None
            if numbering is None and "input_ids" in example.by_name:
                try_to_run(module, example.by_name)  # `with_broadcast_masks` needs a run that has not failed
        own_inputs = {name: inputs_for(module, name, own, example) for name, own in methods.items()}
        try:
            root, packs = _capture_with_positions(module, example, numbering, own_inputs)
        except ConversionError:
            if numbering is None or "position_ids" in example.by_name:
                raise
            numbering = None  # its code may branch on the values of positions that it is given
            root, packs = _capture_with_positions(module, example, numbering, own_inputs)

        inputs = {name: x for name, x in example.by_name.items() if name in root.methods["forward"].inputs}
        with quietly(), encoding_once(module):
            step = capture_step(module, inputs, root) if may_generate else None
            call_as_the_source(Callee(root), module, inputs, numbering, packs)
            for name, own in own_inputs.items():
                with calling(module, name):
                    given = example_for(module, *own, None).by_name
                    call_as_the_source(Callee(root, name), module, given, None, packs_documents(module, given))
        make_masks_optional(root, module, inputs)
        allow_any_dtype(root)
        origins = json.dumps(find_origins(module, inputs) if may_generate else {})
        open_inner_models(root, module, inputs)
    root.caveats = [caveat for caveat in root.caveats if not _OWN_BOOKKEEPING.search(caveat.text)]
    assert root.source is not None
    pretrained = describe(module)._replace(decoding_step=step, origins=origins)
    root.source = dataclasses.replace(root.source, pretrained=pretrained)
    return root


def _capture_with_positions(
    module: Any, example: Example, numbering: Numbering | None, methods: Methods
) -> tuple[Unit, bool | None]:
    """With the model's own positions as one more input, if those are known. Also returns `packs_documents`."""
    added = {}
    if numbering is not None and "position_ids" not in example.by_name:
        added["position_ids"] = positions_by(numbering, example.by_name)
    packs = packs_documents(module, example.by_name | added)
    with with_any_mask(module, packs=bool(packs)):
        return _capture_most(module, example.args, example.kwargs | added, example.dynamic_shapes, methods), packs


def _capture_most(module: Any, args: tuple, kwargs: Inputs, dynamic_shapes: Any, methods: Methods) -> Unit:
    """If the code for the loss cannot be captured, the model is still of use without it."""
    labels = [name for name in find_labels(type(module)) if name in kwargs]
    try:
        with (
            with_padded_ctc_targets(module, kwargs),
            with_positions_for_any_text(module, kwargs),
            with_any_number_of_images(module),
            without_cache(module),
        ):
            return live.capture(module, args, kwargs, dynamic_shapes, methods)
    except ConversionError as error:
        if not labels:
            raise
        cause = str(error).partition("\n")[0]

    # A classifier that is not told its kind of problem may look at the labels' values to choose a loss.
    if not args and (problem_type := problem_type_of(module, kwargs)):
        with without_cache(module):
            module.config.problem_type = problem_type
            return _capture_most(module, args, kwargs, dynamic_shapes, methods)

    kwargs = {name: x for name, x in kwargs.items() if name not in labels}
    root = _capture_most(module, args, kwargs, dynamic_shapes, methods)
    text = f"it takes no {listed([f'`{name}`' for name in labels])}, so compute the loss from its outputs. {cause}"
    root.caveats.append(Caveat(("",), text))
    return root
