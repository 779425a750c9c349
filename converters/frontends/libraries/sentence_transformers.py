"""Adds the modules that sentence-transformers puts after a model of transformers: pooling, dense layers and norms.

They are built from their configs, so that library need not be installed. They become the submodule `sentence_head`, and
its result becomes the output `sentence_embedding`.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.formats import read_checkpoint
from converters.formats.hub import CONFIG, Repository
from converters.formats.sentence_modules import (
    EMBEDDING,
    HEAD,
    MODULES,
    OLDER_TOKENIZER_FILES,
    TOKENIZER_FILES,
    member_in,
)
from converters.frontends.torch import live
from converters.frontends.torch.live.inputs import to_torch
from converters.graph.builder import Builder
from converters.graph.dataflow import Dataflow
from converters.graph.nodes import Callee, Graph, Items, Ref
from converters.graph.units import Unit

REPOSITORY = "_sentence_repository"
"""The attribute in which `from_pretrained` notes where a module's sentence modules lie."""

_SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
_MODES_OF_FLAGS = {
    "cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken",
}  # fmt: skip
"""Earlier releases write a flag for each."""

_POOLS_PROMPT = (
    "the source leaves the tokens of a prompt out of its pooling, and this cannot tell where a prompt ends. With a "
    "prompt, call `model.sentence_head(last_hidden_state, mask)` with a mask that hides it."
)


class Pooling(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        flagged = [mode for flag, mode in _MODES_OF_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if unknown := set(self.modes).difference(_MODES_OF_FLAGS.values()):
            raise ValueError(f"the pooling {sorted(unknown)} is not supported")

    def forward(self, token_embeddings: Tensor, attention_mask: Tensor) -> Tensor:
        is_token = (attention_mask != 0)[..., None]
        tokens = token_embeddings.float()  # sums in half precision could overflow
        return torch.cat([_pool(mode, tokens, is_token) for mode in self.modes], -1).type_as(token_embeddings)


def _pool(mode: str, tokens: Tensor, is_token: Tensor) -> Tensor:
    """The padding may be on either side. Each way hides it for itself, which is what `skip_padding` can follow."""
    if mode == "max":
        return torch.where(is_token, tokens, -torch.inf).max(1).values
    count = is_token.sum(1, keepdim=True)
    if mode in ("mean", "mean_sqrt_len_tokens"):
        divisor = count[:, 0].float().clamp(min=1e-9)
        return torch.where(is_token, tokens, 0).sum(1) / (divisor if mode == "mean" else divisor.sqrt())
    if mode == "weightedmean":  # by the place, counted from the first token
        weights = (is_token.cumsum(1) > 0).cumsum(1).float() * is_token
        return torch.where(is_token, tokens * weights, 0).sum(1) / weights.sum(1).clamp(min=1e-9)
    is_chosen = is_token & (is_token.cumsum(1) == (1 if mode == "cls" else count))
    return torch.where(is_chosen, tokens, 0).sum(1)


class Dense(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
        activation = getattr(nn, name, None) if package.startswith("torch.nn") else None
        if not (isinstance(activation, type) and issubclass(activation, nn.Module)):
            raise ValueError(f"the activation {name!r} is not one of PyTorch's modules")
        self.activation_function = activation()
        self.use_residual = bool(config.get("use_residual"))
        self.residual = nn.Linear(*sizes, bias=False) if self.use_residual and sizes[0] != sizes[1] else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation_function(self.linear(x))
        if self.use_residual:
            return y + (x if self.residual is None else self.residual(x))
        return y


class LayerNorm(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class SentenceHead(nn.Module):
    def forward(self, token_embeddings: Tensor, attention_mask: Tensor) -> Tensor:
        pooling, *steps = self.children()
        x = pooling(token_embeddings, attention_mask)
        for step in steps:
            x = step(x)
        return x


_AFTER_POOLING = {
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": lambda config: Normalize(),
    "Dropout": lambda config: nn.Dropout(config.get("dropout", 0.2)),
}


def has_head(repository: Repository) -> bool:
    modules = repository.read_json(MODULES)
    return isinstance(modules, list) and len(modules) > 1


def add_head(root: Unit, module: Any, repository: Repository) -> None:
    """`root` is the captured `module`. If the head cannot be converted, the model is still of use without it."""
    assert root.source is not None
    assert root.source.pretrained is not None
    try:
        with torch.random.fork_rng(devices=[]):
            head, files, pools_prompt = _read(repository)
        tokens = torch.ones(2, 3, module.config.get_text_config().hidden_size, dtype=module.dtype)
        unit = live.capture(head.to(module.dtype), (tokens, torch.ones(2, 3, dtype=torch.int64)), {}, None)
        root.methods["forward"] = _with_embedding(root.methods["forward"], unit)
    except (ConversionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0].removesuffix(".")
        text = (
            f"the modules of sentence-transformers after its encoder are left out ({cause}), so it has no "
            f"`{EMBEDDING}`, and `save_pretrained` writes only the encoder. Compute the embedding from its outputs."
        )
        root.caveats.append(Caveat(("",), text))
        return

    root.members[HEAD], unit.source = unit, None
    for tensor in unit.tensors:
        tensor.name = f"{HEAD}.{tensor.name}"
    if not pools_prompt:
        root.caveats.append(Caveat((HEAD,), _POOLS_PROMPT))
    pretrained = root.source.pretrained._replace(sentence_files=tuple(files.items()))
    root.source = dataclasses.replace(root.source, pretrained=pretrained)


def _read(repository: Repository) -> tuple[SentenceHead, dict[str, bytes], bool]:
    """The head, the files that sentence-transformers needs beside the weights, and whether it pools a prompt too."""
    head, files = SentenceHead(), dict[str, bytes]()
    encoder, *steps = repository.read_json(MODULES)
    configs = []
    for position, step in enumerate(steps, 1):
        kind, path = step["type"].rpartition(".")[2], step["path"]
        build: Any = (_AFTER_POOLING if position > 1 else {"Pooling": Pooling}).get(kind)
        if not (build and step["type"].startswith("sentence_transformers.") and re.fullmatch(r"[\w-]+", path)):
            raise ValueError(f"{step['type']} in {path!r} is not supported in that place")
        configs.append(config := repository.read_json(f"{path}/{CONFIG}") or {})
        if {config.get("module_input_name"), config.get("module_output_name")} - {None, EMBEDDING}:
            raise ValueError(f"{path!r} works on something other than the sentence's embedding")
        if position == 1 and not config:
            raise ValueError(f"{path!r} has no config")

        step["path"] = folder = f"{position}_{kind}"
        head.add_module(member_in(folder), layer := build(config))
        if layer.state_dict():
            if (weights := repository.find(f"{path}/model.safetensors", f"{path}/pytorch_model.bin")) is None:
                raise ValueError(f"{path!r} has no weights")
            layer.load_state_dict({name: to_torch(x.astype("float32")) for name, x in read_checkpoint(weights).items()})
        files[f"{folder}/{CONFIG}"] = json.dumps(config, indent=2).encode()
    files[MODULES] = json.dumps([encoder, *steps], indent=2).encode()

    names = [*_SETTINGS_FILES, *TOKENIZER_FILES, *(() if repository.find("tokenizer.json") else OLDER_TOKENIZER_FILES)]
    files |= {name: file.read_bytes() for name in names if (file := repository.find(name))}
    return head.eval(), files, configs[0].get("include_prompt", True)


def _with_embedding(graph: Graph, head: Unit) -> Graph:
    if (result := Dataflow(graph).producer(graph.output, "fields")) is None:
        raise ValueError("its outputs have no names")
    pairs, *declared = result.args
    tokens = dict(pairs)["last_hidden_state"]

    b, ones = Builder(), Builder()
    b.nodes += [node for node in graph.nodes if node is not result]
    unpadded = ones.graph((), ones.full(Items(ones.size(tokens, axis) for axis in (0, 1)), 1, dtype="int64"))
    given = Ref("attention_mask") if "attention_mask" in graph.inputs else None
    mask = b.emit("if", b.emit("__is__", given, None), unpadded, Graph((), (), given))
    output = b.fields((*pairs, (EMBEDDING, b.call(Callee(head), tokens, mask))), *declared)
    return graph.replace(nodes=tuple(b.nodes), output=output)
