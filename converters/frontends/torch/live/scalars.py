"""Lets one number stand for an input with a number for each sample, such as a timestep, where the source does."""

from typing import Any

import torch

from converters.frontends.torch.live.inputs import Example, tensors_of
from converters.frontends.torch.live.trials import is_close, trial
from converters.graph.builder import Builder
from converters.graph.nodes import Argument, Graph, Items, Ref, substitute


def accepting_scalars(graph: Graph, module: Any, example: Example) -> Graph:
    """`graph`, which starts by repeating such an input for the whole batch."""
    labels, _, shapes, _ = next(node.args for node in graph.nodes if node.op == "check_sizes")
    inputs = {name: shape for name, shape in zip(labels, shapes, strict=True) if name in example.by_name}
    b, repeated = Builder(), dict[Argument, Argument]()
    for name, shape in inputs.items():
        batches = [other for other, sizes in inputs.items() if len(sizes) > 1 and sizes[:1] == shape]
        if batches and _takes_scalar(module, example, name):
            b.check_rank(batches[0], Ref(batches[0]), len(inputs[batches[0]]))
            repeated[Ref(name)] = b.expand(b.as_tensor(Ref(name)), Items([b.size(Ref(batches[0]), 0)]))
    if not repeated:
        return graph
    body = substitute(graph, lambda leaf: repeated.get(leaf, leaf) if isinstance(leaf, Ref) else leaf)
    return body.replace(nodes=(*b.nodes, *body.nodes))


def _takes_scalar(module: Any, example: Example, name: str) -> bool:
    """Whether one number, alone or in a vector, gives the source's results for that number in each sample."""
    vector = example.by_name[name]

    def results(value: torch.Tensor) -> list[torch.Tensor]:
        inputs = example.map(lambda x: (value if x is vector else x).clone())
        with trial(module), torch.no_grad():
            module.eval()
            return tensors_of(module(*inputs.args, **inputs.kwargs))

    try:
        lone = [results(vector[-1]), results(vector[-1:])]
        expected = results(vector[-1].expand_as(vector))
    except Exception:
        return False
    return all(len(each) == len(expected) and all(map(is_close, each, expected)) for each in lone)
