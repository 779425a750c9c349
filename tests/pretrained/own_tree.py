"""Checks that a converted model has its source's tree: the same paths, weights, arguments and results."""

import copy

import numpy as np
import torch
from flax import nnx
from parity import assert_close, to_numpy

from converters.common.trees import nested_items, nested_map
from converters.model.interface import graphs_of

_CHANNELS_LAST = (torch.nn.modules.conv._ConvNd, torch.nn.modules.batchnorm._BatchNorm, torch.nn.GroupNorm)


def assert_same_weights(source, model):
    """Each stands once, in the module that `named_parameters()` names."""
    expected = sorted((name.rpartition(".")[0], weight.numel()) for name, weight in source.named_parameters())
    state = nnx.to_flat_state(nnx.state(model, nnx.Param))
    assert sorted((".".join(map(str, path[:-1])), weight.size) for path, weight in state) == expected


def _as_numpy(value):
    return nested_map(lambda x: to_numpy(x).copy() if isinstance(x, torch.Tensor) else x, _plain(value))


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def _calls_of(source, inputs):
    """The first call of each submodule."""
    calls, hooks = {}, []
    for name, module in source.named_modules():

        def enter(_, args, kwargs, name=name):
            calls.setdefault(name, [_as_numpy(args), _as_numpy(kwargs)])

        def leave(_, args, result, name=name):
            calls[name].append(_as_numpy(result))

        hooks += [module.register_forward_pre_hook(enter, with_kwargs=True), module.register_forward_hook(leave)]
    source(**{name: torch.tensor(x) for name, x in inputs.items()})
    for hook in hooks:
        hook.remove()
    return {name: call[:3] for name, call in calls.items() if name}


def _as_captured(source, model, inputs):
    """The capture has no cache, and has every mask. transformers leaves out a mask that hides nothing."""
    source = copy.deepcopy(source)
    for module in source.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    like = {"decoder_attention_mask": inputs.get("labels"), "attention_mask": inputs.get("input_values")}
    for name in graphs_of(model)["forward"].inputs:
        if name not in inputs and like.get(name) is not None:
            shape = like[name].shape
            inputs = inputs | {name: np.broadcast_to(np.arange(shape[1]) < 0.7 * shape[1], shape).astype(np.int64)}
    if getattr(source.config, "type_vocab_size", None) == 0:
        inputs = {"token_type_ids": np.zeros_like(inputs["input_ids"])} | inputs
    return source, inputs


def assert_same_calls(source, model, inputs):
    _replay(_calls_of(*_as_captured(source, model, inputs)), source, model)


def assert_same_calls_without_padding(source, model, inputs):
    """transformers then passes None as the mask. The embeddings are left out, since they fill in other inputs."""
    calls = _calls_of(source, inputs)
    _replay({name: call for name, call in calls.items() if "embeddings" not in name}, source, model)


def _replay(calls, source, model):
    for name, (args, kwargs, expected) in calls.items():
        module, theirs = model, source.get_submodule(name)
        for part in name.split("."):
            module = module[part]
        if isinstance(theirs, _CHANNELS_LAST) and not isinstance(module, type(model)):
            args, expected = (np.moveaxis(args[0], 1, -1),), np.moveaxis(expected, 1, -1)
        if name.endswith("rotary_emb") and "position_ids" in kwargs:  # the capture has a row of positions for each text
            rows = np.arange(len(args[0])) % len(kwargs["position_ids"])
            kwargs["position_ids"], expected = kwargs["position_ids"][rows], tuple(y[rows] for y in expected)
        returned = dict(nested_items(module(*args, **kwargs)))
        expected = dict(nested_items(expected))
        assert returned.keys() == expected.keys(), name
        for place, y in expected.items():
            if isinstance(y, np.ndarray):
                assert_close(returned[place], y, 1e-4)
            else:
                assert returned[place] == y, name
