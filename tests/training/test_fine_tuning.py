"""Twenty steps of AdamW under `nnx.jit` follow PyTorch's, for models as users bring them."""

import numpy as np
import optax
import pytest
from capturing import strictly
from flax import nnx
from parity import assert_close

from converters import load_model, trainable

torch = pytest.importorskip("torch")


def assert_losses_follow(source, batches, loss_of, rate, tolerance):
    with strictly():
        model = load_model(source, example_kwargs=batches[0])
    model.train()
    ours = nnx.Optimizer(model, optax.adamw(rate, weight_decay=0.01), wrt=trainable)
    theirs = torch.optim.AdamW(source.train().parameters(), rate)

    @nnx.jit
    def step(model, optimizer, batch):
        differentiate = nnx.value_and_grad(lambda model: loss_of(model(**batch)), argnums=nnx.DiffState(0, trainable))
        loss, gradients = differentiate(model)
        optimizer.update(model, gradients)
        return loss

    losses, expected = [], []
    for batch in batches:
        theirs.zero_grad()
        loss = loss_of(source(**{name: torch.tensor(x) for name, x in batch.items()}))
        loss.backward()
        theirs.step()
        expected.append(loss.item())
        losses.append(step(model, ours, batch))
    assert expected[-1] < 0.9 * expected[0]
    assert_close(losses, expected, tolerance)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(30, 12, padding_idx=0)
        self.lstm = torch.nn.LSTM(12, 9, 2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(18, 4)

    def forward(self, ids, lengths, tags):
        rnn = torch.nn.utils.rnn
        packed = rnn.pack_padded_sequence(self.embedding(ids), lengths.cpu(), batch_first=True, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=ids.size(1))
        return torch.nn.functional.cross_entropy(self.head(states).flatten(0, 1), tags.flatten())


@pytest.mark.slow
def test_a_packed_tagger(torch, rng):
    def batch():
        lengths = rng.integers(1, 12, 6)
        ids = rng.integers(1, 30, (6, 11)) * (np.arange(11) < lengths[:, None])
        return {"ids": ids, "lengths": lengths, "tags": np.where(ids, ids % 4, -100)}

    assert_losses_follow(Tagger(), [batch() for _ in range(20)], lambda loss: loss, 1e-2, 1e-5)


@pytest.mark.download
def test_distilbert_with_its_tokenizers_output(torch):
    import transformers

    name, without_dropout = (
        "distilbert/distilbert-base-uncased",
        ["dropout", "attention_dropout", "seq_classif_dropout"],
    )
    source = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, **dict.fromkeys(without_dropout, 0.0)
    )
    texts = ["A warm, funny film.", "Dull from start to finish, and far too long.", "I loved it.", "A waste of time."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np")
    batches = [{**batch, "labels": np.array([1, 0, 1, 0])}] * 20
    assert_losses_follow(source, batches, lambda outputs: outputs.loss, 2e-5, 1e-4)
