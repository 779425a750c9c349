"""Tokens per second, greedy and with beams, beside transformers' own in float32. It downloads the models.

python benchmarks/generation.py [model ...]
"""

import statistics
import sys
import time

import numpy as np
import torch
import transformers
from timing import print_table, race, ratio

import converters

REPOSITORIES = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5-small": "google-t5/t5-small",
    "flan-t5-small": "google/flan-t5-small",
    "whisper-tiny": "openai/whisper-tiny",
}
TEXTS = [
    "summarize: The lighthouse stands on a rock two miles from the shore, and its keeper rows out every evening to",
    "translate English to German: The house is wonderful, and the garden is large.",
    "Three things to know about the Moon:",
]
NEW_TOKENS, ROUNDS = 64, 3
BEAMS = {"flan-t5-small": 4}
"""The others take the likeliest token."""


def load_source(name: str) -> transformers.PreTrainedModel:
    architecture = transformers.AutoConfig.from_pretrained(REPOSITORIES[name]).architectures[0]
    return getattr(transformers, architecture).from_pretrained(REPOSITORIES[name], dtype=torch.float32)


def prompts_for(name: str, batch: int) -> dict[str, np.ndarray]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORIES[name])
    if not name.startswith("whisper"):
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = [TEXTS[row % len(TEXTS)] for row in range(batch)]
        return dict(tokenizer(texts, padding=True, padding_side="left", return_tensors="np"))

    seconds = np.arange(48_000) / 16_000
    sweeps = [np.sin(600 * (row + 1) * seconds**2) for row in range(batch)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(REPOSITORIES[name])
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    return {
        "input_features": extractor(sweeps, sampling_rate=16_000, return_tensors="np").input_features,
        "decoder_input_ids": np.array([prompt] * batch),
    }


def compare(
    name: str, source: transformers.PreTrainedModel, model: converters.Model, narrow: converters.Model, batch: int
) -> dict[str, str]:
    inputs = prompts_for(name, batch)
    tensors = {key: torch.tensor(x) for key, x in inputs.items()}
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "num_beams": BEAMS.get(name, 1)}

    def ours(model: converters.Model = model) -> np.ndarray:
        return converters.generate(model, **inputs, **options)

    def theirs() -> np.ndarray:
        # Whisper's own `generate` wraps this one.
        return transformers.GenerationMixin.generate(source, **tensors, **options, do_sample=False).numpy()

    start = time.perf_counter()
    tokens = ours()
    first_call = time.perf_counter() - start
    times = race({"ours": ours, "narrow": lambda: ours(narrow), "theirs": theirs}, ROUNDS)
    rates = {key: 1e3 * batch * NEW_TOKENS / statistics.median(each) for key, each in times.items()}
    return {
        "Model": name,
        "Beams": str(options["num_beams"]),
        "Batch": str(batch),
        "transformers": f"{rates['theirs']:.0f}",
        "fusedops": f"{rates['ours']:.0f}",
        "Speed-up": f"{ratio(times['theirs'], times['ours']):.2f}",
        "With bfloat16 weights": f"{rates['narrow']:.0f}",
        "First call (s)": f"{first_call:.0f}",
        "Same tokens": "yes" if np.array_equal(tokens, theirs()) else "no",
    }


def main() -> None:
    transformers.logging.set_verbosity_error()
    rows = []
    for name in sys.argv[1:] or REPOSITORIES:
        source = load_source(name)
        models = [converters.from_pretrained(REPOSITORIES[name], param_dtype=x) for x in ("float32", "bfloat16")]
        rows += [compare(name, source, *models, batch) for batch in (1, 8)]
    print_table(rows)


if __name__ == "__main__":
    main()
