"""Prints the training step of a model's Flax source beside that of the converted model.

Run it as `python benchmarks/flax_source.py`. The models have random weights and few layers, since the ratio does not
depend on either.
"""

import runpy
import statistics
import tempfile
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import optax
import transformers
import typer
from flax import nnx
from jobs import IGNORED, Job, chats, clips, images, sentences, text
from timing import print_table, race, ratio

import converters

_SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_hidden_layers": 3}
_DECODER = _SIZES | {"num_key_value_heads": 2}
_LANGUAGE = "AutoModelForCausalLM"


def _llama(transformers: Any) -> Any:
    return transformers.LlamaConfig(**_DECODER)


def _mixtral(transformers: Any) -> Any:
    return transformers.MixtralConfig(num_local_experts=4, **_DECODER)


def _bert(transformers: Any) -> Any:
    return transformers.BertConfig(**_SIZES)


def _t5(transformers: Any) -> Any:
    return transformers.T5Config(d_model=384, d_ff=1024, num_heads=6, num_layers=2, decoder_start_token_id=0)


def _whisper(transformers: Any) -> Any:
    return transformers.WhisperConfig(encoder_layers=2, decoder_layers=2)


def _resnet_18(transformers: Any) -> Any:
    return transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])


def _masked(rows: int, length: int) -> dict[str, np.ndarray]:
    batch = sentences(rows, length)
    has_label = (np.arange(length) % 7 == 0) & batch["attention_mask"].astype(bool)
    return batch | {"labels": np.where(has_label, batch["input_ids"], IGNORED)}


JOBS = (
    Job("Llama, 1 x 1024", _LANGUAGE, _llama, text(1, 1024)),
    Job(
        "Llama, 6 x 128, half padding, `skip_padding`", _LANGUAGE, _llama, chats(6, 128), options={"skip_padding": True}
    ),
    Job("Mixtral, 6 x 128, half padding", _LANGUAGE, _mixtral, chats(6, 128)),
    Job("BERT classifier, 16 x 64, half padding", "AutoModelForSequenceClassification", _bert, sentences(16, 64)),
    Job("BERT with masked tokens, 16 x 64, half padding", "AutoModelForMaskedLM", _bert, _masked(16, 64)),
    Job("T5, 6 x 128, half padding", "AutoModelForSeq2SeqLM", _t5, chats(6, 128)),
    Job("Whisper, 1 clip", "AutoModelForSpeechSeq2Seq", _whisper, clips(1, 32)),
    Job("ResNet-18, 8 x 128 x 128", "AutoModelForImageClassification", _resnet_18, images(8, 128)),
)


def _step(model: nnx.Module, batch: dict[str, np.ndarray]) -> Callable[[], Any]:
    model.train()
    optimizer = nnx.Optimizer(model, optax.sgd(1e-5), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict) -> Any:
        loss, gradients = nnx.value_and_grad(lambda model: model(**batch).loss)(model)
        optimizer.update(model, gradients)
        return loss

    return lambda: train_step(model, optimizer, batch)


def steps_of(job: Job) -> dict[str, Callable[[], Any]]:
    assert callable(job.checkpoint)
    source = getattr(transformers, job.auto_class).from_config(job.checkpoint(transformers))
    model = converters.load_model(source, **job.options)
    with tempfile.TemporaryDirectory() as folder:
        converters.export_flax(model, folder)
        written = runpy.run_path(f"{folder}/model.py")["load"]()
    return {"Converted": _step(model, job.batch), "Written": _step(written, job.batch)}


def main(
    only: Annotated[str, typer.Option(help="Runs the jobs whose name contains this.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    rows = []
    for job in (job for job in JOBS if only in job.name):
        times = race(steps_of(job), rounds)
        medians = {f"{name}, ms": f"{statistics.median(each):.0f}" for name, each in times.items()}
        rows.append({"Job": job.name, **medians, "Ratio": f"{ratio(times['Written'], times['Converted']):.2f}"})
    if not rows:
        raise SystemExit(f"No job has {only!r} in its name.")
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
