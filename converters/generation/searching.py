"""The two ways to go on from the scores of the next token: each text by itself, or as the beams of a search.

Each is a record of arrays that the loop carries. `advance` adds a token, `goes_on` says whether another could change
the result, and `best` gives that result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from converters.generation.choosing import Logits, Sampling, Tokens, highest, narrowed, sample
from converters.generation.settings import Settings

_HOPELESS = -1e9
"""transformers' score for a beam that is empty or has ended. It still beats a forbidden token."""


class Texts(NamedTuple):
    """The rows that continue one prompt are neighbours."""

    ids: Tokens
    """The prompt and the tokens so far, and then padding."""
    log_probs: Float[Array, "rows length"] | None
    """The model's own for the new tokens, and 0 elsewhere. None unless they are asked for."""

    def take(self, rows: Int[Array, " count"]) -> "Texts":
        return jax.tree.map(lambda x: x[rows], self)

    def with_tokens(self, index: Array, tokens: Int[Array, " rows"], log_probs: Float[Array, " rows"]) -> "Texts":
        ids = self.ids.at[:, index].set(tokens.astype(self.ids.dtype))
        return Texts(ids, None if self.log_probs is None else self.log_probs.at[:, index].set(log_probs))


class Turn(NamedTuple):
    """What the next token is chosen from."""

    scores: Logits
    """The logits, or for beams the log probabilities, after the settings and the user's processors."""
    log_probs: Logits
    """The model's own."""
    place: Int[Array, ""]
    """Where the token goes."""
    prompt_length: int
    settings: Settings
    sampling: Sampling | None

    def is_end(self, tokens: Array) -> Array:
        return jnp.isin(tokens, jnp.array(self.settings.eos_token_id, tokens.dtype))


class Independent(NamedTuple):
    """Each text takes its likeliest token, or draws one."""

    texts: Texts
    has_ended: Bool[Array, " rows"]

    @classmethod
    def start(cls, texts: Texts, prompt_length: int, settings: Settings) -> "Independent":
        return cls(texts, jnp.zeros(len(texts.ids), bool))

    def advance(self, turn: Turn) -> tuple["Independent", None]:
        if turn.sampling is None:
            tokens = jnp.argmax(turn.scores, axis=-1)
        else:
            tokens = sample(turn.scores, turn.sampling, turn.place)
        log_probs = jnp.where(self.has_ended, 0, turn.log_probs[jnp.arange(len(tokens)), tokens])
        tokens = jnp.where(self.has_ended, turn.settings.filler, tokens)
        texts = self.texts.with_tokens(turn.place, tokens, log_probs)
        return Independent(texts, self.has_ended | turn.is_end(tokens)), None

    def goes_on(self) -> Bool[Array, ""]:
        return ~self.has_ended.all()

    def best(self, length: Array, settings: Settings) -> tuple[Texts, Int[Array, ""]]:
        """With the length of the longest."""
        return self.texts, length


class Beams(NamedTuple):
    """transformers' beam search. For each prompt it keeps the best open texts, and as many that have finished."""

    texts: Texts
    scores: Float[Array, "prompts beams"]
    """The sums over the tokens of `texts`, with the highest first."""
    finished: Texts
    finished_scores: Float[Array, "prompts beams"]
    """After the length penalty, with the highest first."""
    finished_lengths: Int[Array, "prompts beams"]
    """A place that no text has taken yet holds the prompt alone."""
    is_open: Bool[Array, " prompts"]
    """Whether the search still takes texts that finish."""

    @classmethod
    def start(cls, texts: Texts, prompt_length: int, settings: Settings) -> "Beams":
        hopeless = jnp.full((len(texts.ids) // settings.num_beams, settings.num_beams), _HOPELESS, jnp.float32)
        return cls(
            texts=texts,
            scores=hopeless.at[:, 0].set(0),  # all beams hold the same text, so only one may count
            finished=texts,
            finished_scores=hopeless,
            finished_lengths=jnp.full(hopeless.shape, prompt_length),
            is_open=jnp.ones(len(hopeless), bool),
        )

    @property
    def has_ended(self) -> Bool[Array, " rows"]:
        return jnp.repeat(~self.is_open, self.scores.shape[1])

    def advance(self, turn: Turn) -> tuple["Beams", Int[Array, " rows"]]:
        """Also returns the row that each of the new `texts` continues."""
        (prompts, beams), vocabulary = self.scores.shape, turn.scores.shape[1]
        scores, places = self._candidates(turn)
        rows = (places // vocabulary + beams * jnp.arange(prompts)[:, None]).ravel()
        tokens = (places % vocabulary).ravel()
        candidates = self.texts.take(rows).with_tokens(turn.place, tokens, turn.log_probs[rows, tokens])
        ends = turn.is_end(tokens).reshape(scores.shape) | (turn.place + 1 == self.texts.ids.shape[1])

        open_scores, kept = _best_of_each_row(scores + ends * _HOPELESS, beams)
        search = self._replace(texts=candidates.take(kept), scores=open_scores)
        search = search._with_finished(candidates, scores, ends, turn)
        return search._replace(is_open=self.is_open & search._may_improve(turn)), rows[kept]

    def _candidates(self, turn: Turn) -> tuple[Float[Array, "prompts count"], Int[Array, "prompts count"]]:
        """The best ways to go on, in order, with their places among all tokens of a prompt's beams."""
        prompts, beams = self.scores.shape
        for_each_beam = max(2, 1 + len(turn.settings.eos_token_id))  # so that enough remain, however many end
        scores = turn.scores if turn.sampling is None else narrowed(turn.scores, turn.sampling, for_each_beam)
        if turn.settings.renormalize_logits:
            scores = jax.nn.log_softmax(scores)
        totals = (scores + self.scores.reshape(-1, 1)).reshape(prompts, -1)
        count = min(for_each_beam * beams, totals.shape[1])
        if turn.sampling is None:
            return highest(totals, count)
        # The highest after adding Gumbel noise are a draw without replacement.
        _, drawn = highest(totals + jax.random.gumbel(turn.sampling.key_at(turn.place), totals.shape), count)
        totals, order = lax.top_k(jnp.take_along_axis(totals, drawn, axis=1), count)
        return totals, jnp.take_along_axis(drawn, order, axis=1)

    def _with_finished(self, candidates: Texts, scores: Array, ends: Array, turn: Turn) -> "Beams":
        (prompts, beams), length = self.scores.shape, turn.place + 1
        # A candidate that would not have been among the beams does not finish either.
        finishes = ends & self.is_open[:, None] & (jnp.arange(scores.shape[1]) < beams)[None]
        scores = jnp.where(finishes, _penalised(scores, length, turn), -jnp.inf)

        def joined(old: Array, new: Array) -> Array:
            parts = [x.reshape(prompts, -1, x.shape[1]) for x in (old, new)]
            return jnp.concatenate(parts, axis=1).reshape(-1, old.shape[1])

        best_scores, kept = _best_of_each_row(jnp.hstack([self.finished_scores, scores]), beams)
        lengths = jnp.hstack([self.finished_lengths, jnp.full(scores.shape, length)])
        return self._replace(
            finished=jax.tree.map(joined, self.finished, candidates).take(kept),
            finished_scores=best_scores,
            finished_lengths=lengths.ravel()[kept].reshape(prompts, beams),
        )

    def _may_improve(self, turn: Turn) -> Bool[Array, " prompts"]:
        """Whether to wait for the best open text to beat the worst finished one."""
        settings = turn.settings
        counts_on_growth = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self.texts.ids.shape[1] if counts_on_growth else turn.place + 1
        may_win = _penalised(self.scores[:, 0], length, turn) > self.finished_scores[:, -1]
        has_room = self.finished_lengths[:, -1] == turn.prompt_length
        return may_win & has_room if settings.early_stopping is True else may_win

    def goes_on(self) -> Bool[Array, ""]:
        return self.is_open.any()

    def best(self, length: Array, settings: Settings) -> tuple[Texts, Int[Array, ""]]:
        """With the length of the longest."""
        _, rows = _best_of_each_row(self.finished_scores, settings.num_return_sequences)
        return self.finished.take(rows), self.finished_lengths.ravel()[rows].max()


Search = Independent | Beams


def _penalised(scores: Array, length: Array | int, turn: Turn) -> Array:
    return scores / jnp.float32(length - turn.prompt_length) ** turn.settings.length_penalty


def _best_of_each_row(scores: Float[Array, "rows columns"], count: int) -> tuple[Array, Int[Array, " rows*count"]]:
    """The highest scores, with their places in the flattened array."""
    best, columns = lax.top_k(scores, count)
    return best, (columns + scores.shape[1] * jnp.arange(len(scores))[:, None]).ravel()
