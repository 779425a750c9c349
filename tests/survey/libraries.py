"""The models of each library, and how to build one small."""

import contextlib
import functools
import importlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from guessing import EXAMPLE_BATCH, OTHER_BATCH, guess_inputs, run_source
from shrinking import RECIPES, at_most_weights, remove_repeats, shrunk


class Case(NamedTuple):
    source: torch.nn.Module
    make_inputs: Callable[[int], dict]
    """For a batch size, by name."""
    needs_example: bool = True


class NotBuilt(Exception):
    pass


def _first_that_runs(builders, case_for, most_weights=30_000_000):
    """Tries each way to build the model."""
    problems = []
    for build in builders:
        try:
            with at_most_weights(most_weights):
                source = build()
            case = case_for(source.eval())
            with torch.no_grad():
                for batch in (EXAMPLE_BATCH, OTHER_BATCH):
                    run_source(source, case.make_inputs(batch))
            _randomize(source)
            _scale_statistics(source, case.make_inputs(EXAMPLE_BATCH))
            return case
        except Exception as error:
            problems.append(f"{type(error).__name__}: {error}")
    raise NotBuilt(problems[0])


def _smaller(settings, unset):
    """What each recipe makes of the settings, as they are and with values for those that are None."""
    forms = (shrunk(each, recipe) for recipe in RECIPES for each in (settings, _filled(settings, unset)))
    return {repr(small): small for small in forms}.values()


def _filled(settings, values):
    return {
        name: _filled(x, values) if isinstance(x, dict) else values.get(name) if x is None else x
        for name, x in settings.items()
    }


def _randomize(source):
    """Fresh weights would hide faults: many are zeros or ones, and small matrices make all attention uniform."""
    with torch.no_grad():
        for weight in source.parameters():
            if not weight.is_floating_point():
                continue
            if weight.squeeze().ndim > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.2)
        for name, buffer in source.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.add_(torch.rand_like(buffer), alpha=0.3)


def _scale_statistics(source, inputs):
    """Batch norms that do not fit their inputs let the values grow, until a softmax magnifies all rounding."""

    def fit(norm, args):
        norm.running_var.mul_(args[0].square().mean().clamp(min=1))

    norms = [x for x in source.modules() if getattr(x, "running_var", None) is not None]
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(fit))
        if norms:
            run_source(source, inputs)


class Transformers:
    """Every model type that an `AutoModel` class can build."""

    _TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
    _TASKS += ("IMAGE_CLASSIFICATION", "CTC")
    _UNSET = dict.fromkeys(("n_routed_experts", "num_experts", "prediction_length", "context_length"), 4)
    _UNSET |= {"n_shared_experts": 1, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 16}

    def __init__(self):
        tables = vars(importlib.import_module("transformers.models.auto.modeling_auto"))
        preferred = [*(f"MODEL_FOR_{task}_MAPPING_NAMES" for task in self._TASKS), "MODEL_MAPPING_NAMES"]
        others = [name for name in tables if re.fullmatch(r"MODEL_\w+_NAMES", name)]
        self._classes = {}
        for table in (*preferred, *others):
            for kind, name in tables[table].items():
                self._classes.setdefault(kind, name if isinstance(name, str) else name[0])

    def names(self):
        return sorted(self._classes)

    def build(self, kind):
        import transformers

        try:
            cls, config_class = getattr(transformers, self._classes[kind]), transformers.CONFIG_MAPPING[kind]
            defaults = config_class().to_dict()
        except Exception as error:
            raise NotBuilt(f"{type(error).__name__}: {error}") from None

        def build(settings):
            settings = _filled(settings, {"pad_token_id": 0, "decoder_start_token_id": 0})
            return cls(config_class(**settings))

        builders = (functools.partial(build, settings) for settings in _smaller(defaults, self._UNSET))
        return _first_that_runs(builders, self._case)

    @staticmethod
    def _case(source):
        from converters import ConversionError
        from converters.frontends.transformers.examples import example_inputs
        from converters.frontends.transformers.running import setting_of

        with contextlib.suppress(ConversionError):
            example = example_inputs(source, (), {}, image_size=setting_of(source, "image_size") or 64)
            return Case(source, functools.partial(_like, example), needs_example="pixel_values" in example)
        return Case(source, guess_inputs(source, source.config.to_dict()))


def _like(example, batch):
    """Other values of the same kinds, with padding at the end of the texts."""
    inputs = {name: x[torch.arange(batch) % len(x)] for name, x in example.items()}
    for name, x in inputs.items():
        if x.is_floating_point():
            x.normal_()
        elif name.endswith("input_ids"):  # the last token ends the text
            x[..., :-1] = x[..., :-1].flatten()[torch.randperm(x[..., :-1].numel())].view_as(x[..., :-1])
        elif name == "attention_mask":
            x[1, ..., -2:] = 0
        elif name.endswith("labels") and x.ndim == 2:
            x.random_(1, 3)
    return inputs


class Timm:
    """One model of each file in `timm.models`."""

    _SMALL = "test_ atto femto pico nano xxs xs tiny _ti _t mini b0 s0 small _s base 18"
    """The first of these words that a name has tells how small its model is."""

    def __init__(self):
        import timm

        def rank(name):
            words = self._SMALL.split()
            return next((place for place, word in enumerate(words) if word in name), len(words))

        families = {family: timm.list_models(module=family) for family in timm.list_modules()}
        self._families = {min(names, key=rank): family for family, names in families.items() if names}

    def names(self):
        return sorted(self._families)

    def build(self, name):
        import timm

        file = sys.modules[timm.model_entrypoint(name).__module__]
        original = file.build_model_with_cfg

        def build(recipe, options):
            def build_smaller(*args, **settings):
                return original(*args, **shrunk(settings, recipe))

            with mock.patch.object(file, "build_model_with_cfg", build_smaller if recipe else original):
                return timm.create_model(name, num_classes=5, **options)

        ways = itertools.product((RECIPES[1], RECIPES[3], RECIPES[-1], None), ({"img_size": 64}, {}))
        return _first_that_runs((functools.partial(build, *way) for way in ways), self._case, most_weights=150_000_000)

    @staticmethod
    def _case(source):
        main = next(iter(inspect.signature(source.forward).parameters))
        for side in (64, 96, source.pretrained_cfg["input_size"][-1]):
            case = Case(source, lambda batch, side=side: {main: torch.randn(batch, 3, side, side)})
            with contextlib.suppress(Exception), torch.no_grad():
                source(**case.make_inputs(1))
                break
        remove_repeats(source, case.make_inputs(1))
        return case


class Diffusers:
    """Every model class."""

    _UNSET = {"in_channels": 4, "out_channels": 4, "patch_size": 2}  # noqa: RUF012

    def __init__(self):
        import diffusers

        members = {name: getattr(diffusers.models, name) for name in diffusers.models.__all__}
        self._classes = {
            name: x for name, x in members.items() if inspect.isclass(x) and diffusers.ModelMixin in x.__mro__[1:]
        }

    def names(self):
        return sorted(self._classes)

    def build(self, name):
        cls = self._classes[name]
        parameters = inspect.signature(cls.__init__).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        candidates = _smaller(defaults | {"num_layers": 1} if "num_layers" in defaults else defaults, self._UNSET)
        builders = (functools.partial(cls, **settings) for settings in candidates)
        return _first_that_runs(builders, lambda source: Case(source, guess_inputs(source, source.config)), 10_000_000)


LIBRARIES = {"transformers": Transformers, "timm": Timm, "diffusers": Diffusers}
