"""Runs a Paddle source: a live layer with hooks, and a program that also fetches its inner variables."""

import collections
import contextlib
import copy
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.common.trees import nested_map
from converters.formats import paddle_desc, paddle_model, paddle_pir, paddle_tensors
from converters.formats.arrays import to_numpy
from converters.formats.paddle_program import Program
from converters.frontends.observing import CAPTURE_LOCK, noting_host_draws
from converters.frontends.paddle.live import layers_of, running_layer
from converters.graph.nodes import names, stem
from converters.loading.examples import in_dtype_of
from converters.model.interface import graphs_of
from converters.model.module import Model
from converters.verification.paddle_draws import rehearsing
from converters.verification.results import Draw, Results, as_call, cotangent, tensors_in, varied
from fusedops.ragged import Ragged


def _to_paddle(value: Any) -> Any:
    return paddle.to_tensor(to_numpy(value)) if hasattr(value, "shape") else value


def run_layer(source: Any, inputs: tuple, keywords: tuple[str, ...], train: bool) -> Results:
    def record(path: str, layer: Any, args: Any, returned: Any) -> None:
        results.add_call(path, returned)

    layer, results = copy.deepcopy(source), Results("paddle")
    given = nested_map(lambda x: _to_paddle(in_dtype_of(layer, x)), list(inputs))
    layer.train() if train else layer.eval()
    for path, inner in layer.named_sublayers():
        inner.register_forward_post_hook(functools.partial(record, path))
        if isinstance(inner, paddle.nn.layer.rnn.RNNBase) and not train:  # it has no gradient in eval mode
            inner.training, inner.dropout = True, 0.0
    leaves = {f"input {index}": given[index] for index in varied(inputs)}
    for leaf in leaves.values():
        leaf.stop_gradient = False
    leaves |= {name: weight for name, weight in layer.state_dict().items() if not weight.stop_gradient}
    args, kwargs = as_call(given, keywords)
    layers = layers_of(layer)

    def note(kind: str, rate: float | None) -> None:
        results.draws.append(Draw(running_layer(layers), kind, rate))

    host_draws = noting_host_draws(layers, results.note_host_draw if train else lambda: None)
    with CAPTURE_LOCK, host_draws, rehearsing(note) if train else contextlib.nullcontext():
        outputs = tensors_in(layer(*args, **kwargs))
    if train:
        results.state = {name: to_numpy(tensor) for name, tensor in layer.state_dict().items() if tensor.stop_gradient}
    results.outputs = list(map(to_numpy, outputs))
    reals = (paddle.as_real(y) if y.is_complex() else y for y in outputs)
    terms = [
        (y * _to_paddle(cotangent(i, y.shape)).astype(y.dtype)).sum()
        for i, y in enumerate(reals)
        if not y.stop_gradient
    ]
    if terms:
        paddle.add_n(terms).backward()
        # A weight that no gradient reaches must get none here either.
        results.gradients = {name: to_numpy(0 * x if x.grad is None else x.grad) for name, x in leaves.items()}
    return results


def _layer_variables(program: Program, model: nnx.Module) -> list[tuple[str, str]]:
    """Each layer's path, and the variable that it computes. One that is written twice cannot be fetched in between."""
    writes = collections.Counter(name for op in program.operations for slot in op.outputs.values() for name in slot)
    writes.update(op.inputs[0][0] for op in program.operations if op.type.endswith("_") and "norm" not in op.type)
    nodes = graphs_of(model)["forward"].nodes if isinstance(model, Model) else ()
    calls = ((".".join(node.args[0].module), stem(names(node.target)[0])) for node in nodes if node.op == "call")
    return [(path, name) for path, name in calls if writes[name] == 1]


def run_program(source: paddle_model.Files, inputs: tuple, keywords: tuple[str, ...], model: nnx.Module) -> Results:
    program = paddle_model.read_program(source)
    args, kwargs = as_call(inputs, keywords)
    if kwargs.keys() != set(program.inputs[len(args) :]):
        came = f"{len(args)} by position and {list(kwargs)} by name"
        raise ConversionError(printable(f"The program takes the inputs {list(program.inputs)}, but got {came}."))
    inputs = (*args, *(kwargs[name] for name in program.inputs[len(args) :]))
    if program.is_encoded or program.format not in ("paddle-pir", "paddle-programdesc"):
        raise ConversionError("Only Paddle-Lite runs this program. Compare with outputs that were `recorded` from it.")
    layers, is_pir = _layer_variables(program, model), program.format == "paddle-pir"
    extra = list(dict.fromkeys(name for _, name in layers if name not in program.outputs))
    with tempfile.TemporaryDirectory() as folder, contextlib.nullcontext() if is_pir else paddle.pir_utils.OldIrGuard():
        files = Path(folder, "model.json" if is_pir else "model.pdmodel"), Path(folder, "model.pdiparams")
        files[0].write_bytes((paddle_pir if is_pir else paddle_desc).with_fetches(source.program.read_bytes(), extra))
        paddle_tensors.write_records((program.weights[name] for name in program.stored), files[1])
        values = dict(zip([*program.outputs, *extra], _predict(files, program, inputs), strict=True))
    results = Results("paddle", [values[name] for name in program.outputs])
    for layer, name in layers:
        results.add_call(layer, values[name])
    return results


def _predict(files: tuple[Path, Path], program: Program, inputs: tuple) -> list[np.ndarray]:
    config = paddle.inference.Config(*map(str, files))
    config.disable_glog_info()
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    config.enable_new_ir(program.format == "paddle-pir")
    config.enable_new_executor(program.format == "paddle-pir")
    predictor = paddle.inference.create_predictor(config)
    for name, value in zip(program.inputs, inputs, strict=True):
        rows, offsets = value.to_lod() if isinstance(value, Ragged) else (value, None)
        feed = predictor.get_input_handle(name)
        feed.copy_from_cpu(np.ascontiguousarray(to_numpy(rows), program.variables[name].dtype))
        if offsets is not None:
            feed.set_lod([offsets.tolist()])
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
