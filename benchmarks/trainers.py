"""A job's training step in each library, written as that library's users write it.

Each function imports its own library, so that a process holds, and waits for, only what its users would.
"""

from collections.abc import Callable
from typing import Any

from jobs import LEARNING_RATE, LORA_RANK, Job, packed

Step = Callable[[], float]
"""Trains on the job's batch once, and returns the loss."""


def flax_training(job: Job, checkpoint: str) -> tuple[Any, Any, Any]:
    """The step of the manual, and the model and the optimizer to pass to it."""
    import optax
    from flax import nnx

    import converters

    model = converters.from_pretrained(checkpoint, auto_class=job.auto_class, **job.options)
    if job.has_lora:
        converters.add_lora(model, rank=LORA_RANK, rngs=nnx.Rngs(0))
    model.train()
    trained = nnx.LoRAParam if job.has_lora else converters.trainable
    optimizer = nnx.Optimizer(model, optax.adamw(LEARNING_RATE), wrt=trained)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict) -> Any:
        weights = nnx.DiffState(0, trained)
        loss, gradients = nnx.value_and_grad(lambda model: model(**batch).loss, argnums=weights)(model)
        optimizer.update(model, gradients)
        return loss

    return train_step, model, optimizer


def flax_step(job: Job, checkpoint: str) -> Step:
    train_step, model, optimizer = flax_training(job, checkpoint)
    return lambda: float(train_step(model, optimizer, job.batch))


def torch_model(job: Job, checkpoint: str) -> Any:
    import torch
    import transformers

    model = getattr(transformers, job.auto_class).from_pretrained(checkpoint, dtype=torch.float32)
    model.config.use_cache = False
    if job.has_lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    return model.train()


def torch_step(
    job: Job, checkpoint: str, *, compiles: bool = False, packs: bool = False, autocasts: bool = False
) -> Step:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX's default precision does
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch_model(job, checkpoint).to(device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, fused=True)  # the fastest of its three forms
    forward = torch.compile(model) if compiles else model
    batch = packed(job.batch) if packs else job.batch

    def step() -> float:
        inputs = {name: torch.as_tensor(array, device=device) for name, array in batch.items()}
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            loss = forward(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
