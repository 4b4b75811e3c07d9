"""A teacher on a vLLM server, which returns the log-probabilities of a prompt's tokens at temperature 1."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from yarl import URL

from envs.errors import InputError
from rollout.types import Logprobs
from trainer.data.samples import TrainingSample
from trainer.teacher.base import (
    MIN_LOGPROB,
    TeacherIdentity,
    check_context_length,
    create_identity_error,
    create_vocabulary_error,
)
from trainer.teacher.client import TeacherClient

STARTUP_OUTAGE_SECONDS, OUTAGE_SECONDS = 3, 1800
_VOCABULARY_CHUNK_TOKENS = 2048
_PROBE_TEXT = (
    "In 1874 the harbor's third lighthouse keeper, Ingrid Halloran, traded 37 barrels of smoked eel for a brass "
    "sextant.\ndef total(rows): return sum(row.price * 1.19 for row in rows if row.is_taxed)\nWarum ist 391 nicht prim?"
)
_MAX_PROBE_DIFF = 0.25
"""The largest mean difference between two measurements of the probe's log-probabilities that is taken for rounding."""

log = logging.getLogger(__name__)


class EndpointTeacher:
    runs_on_learner = False

    def __init__(self, url: str, tokenizer: Any, max_context: int, stored: TeacherIdentity | None) -> None:
        """Validate the server at `url`. With the `stored` identity of a resumed run, defer that until first use."""
        self._tokenizer, self._max_context, self._requested_model = tokenizer, max_context, URL(url).fragment
        self._client = TeacherClient(URL(url).with_fragment(None), STARTUP_OUTAGE_SECONDS)
        self._model, self.vocab_size = "", len(tokenizer)
        if stored and "probe_logprobs" not in stored:
            raise create_identity_error("it was a local model, and is now an endpoint")
        if not stored:
            self._validate_server()
        self.identity = stored or {"model": self._model, "probe_logprobs": self._score_probe().tolist()}
        self._client.outage_seconds = OUTAGE_SECONDS

    def compute_logprobs(self, samples: Sequence[TrainingSample], learner: object) -> list[Logprobs]:
        if not self._model:
            self._validate_server()
        keys = [sample.tokens[: sample.positions[-1] + 1].tobytes() for sample in samples]
        sequences = {key: np.frombuffer(key, np.int32).tolist() for key in keys}
        results = dict(zip(sequences, self._score_sequences(list(sequences.values())), strict=True))
        self._check_identity()  # Last, since the server may have restarted with another model during a retry.
        return [results[key][sample.positions - 1] for key, sample in zip(keys, samples, strict=True)]

    def _validate_server(self) -> None:
        """Select the served model, and check its vocabulary and its context length."""
        [lengths] = self._client.send_requests("models", [None], _parse_context_lengths)
        model = self._requested_model or next(iter(lengths))
        if model not in lengths:
            raise InputError(f"trainer.teacher: the server has no model {model}, only {', '.join(lengths):.300}.")
        token_ids = sorted(self._tokenizer.get_vocab().values())
        chunks = [
            token_ids[start : start + _VOCABULARY_CHUNK_TOKENS]
            for start in range(0, len(token_ids), _VOCABULARY_CHUNK_TOKENS)
        ]
        bodies = [{"model": model, "tokens": chunk} for chunk in chunks]
        texts = self._client.send_requests("../detokenize", bodies, lambda _, response: response["prompt"])
        for chunk, text in zip(chunks, texts, strict=True):
            if text != self._tokenizer.decode(chunk):
                raise create_vocabulary_error(f"{model} decodes the token ids {chunk[0]} to {chunk[-1]} differently")
        # An adapter has no length of its own. The server reserves one position for the token that it must sample.
        length = lengths[model] or next(iter(lengths.values()))
        check_context_length(length and length - 1, self._max_context)
        self._model = model
        log.info("The teacher is %s", model)

    def _check_identity(self) -> None:
        logprobs, expected = self._score_probe(), np.float32(self.identity["probe_logprobs"])
        if (diff := abs(logprobs - expected).mean()) > _MAX_PROBE_DIFF:
            raise create_identity_error(
                f"the log-probabilities of {self._model} on a fixed text differ by {diff:.2f} per token from those "
                f"that {self.identity['model']} had at the start of the run"
            )

    def _score_probe(self) -> Logprobs:
        tokens = self._tokenizer.encode(_PROBE_TEXT)[: self._max_context]
        return self._score_sequences([tokens])[0]

    def _score_sequences(self, sequences: Sequence[list[int]]) -> list[Logprobs]:
        """Return the log-probabilities of all tokens but the first of each of `sequences`."""
        fields = {"model": self._model, "max_tokens": 1, "temperature": 1, "prompt_logprobs": 0}
        bodies = [fields | {"prompt": tokens} for tokens in sequences]
        return self._client.send_requests("completions", bodies, _parse_prompt_logprobs)


def _parse_context_lengths(_: None, response: Any) -> dict[str, int | None]:
    if not response["data"]:
        raise ValueError("no model is listed")
    return {str(card["id"]): card["max_model_len"] for card in response["data"]}


def _parse_prompt_logprobs(body: dict[str, Any], response: Any) -> Logprobs:
    pairs = zip(body["prompt"][1:], response["choices"][0]["prompt_logprobs"][1:], strict=True)
    logprobs = np.array([entry[str(token)]["logprob"] for token, entry in pairs], np.float32)
    if not (logprobs <= 1e-3).all():
        raise ValueError("a log-probability is positive or null; the server's --logprobs-mode must not be logits")
    return logprobs.clip(MIN_LOGPROB)
