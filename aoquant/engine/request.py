"""A request: one sequence's tokens, its settings, and how far the engine has got with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "not_finite", "out_of_memory"]
Bitmask: TypeAlias = bytes | memoryview  # a bit for each token, set if it is allowed, with token 0 in bit 0
NOT_FINITE = -1  # what the sampler gives in place of a token whose logits were NaN or infinite


class Matcher(Protocol):
    """One sequence's place in a grammar."""

    @staticmethod
    def advance_all(matchers: Sequence[Any], tokens: Sequence[list[int]]) -> Sequence[Bitmask | ValueError]:
        """Advance each matcher by its new tokens, and return the tokens that it then allows.

        It takes all of a step's matchers, to run them in parallel. One that has failed returns its error from then on.
        """


class Grammar(Protocol):
    """What a request's new tokens must spell. It ends them by allowing only the request's end tokens."""

    def start(self) -> Matcher: ...


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place with theirs."""

    own: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen, and all else that reads or changes the logits.

    The adjustments come first, and then transformers' order: repetition penalty, temperature, top-k, top-p, min-p.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None  # None takes one from torch's global generator when the request is added

    # The adjustments. These penalties count only new tokens.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # distinct ids within the vocabulary, and what each gains
    grammar: Grammar | None = None

    logprobs: int | None = None  # fill `Request.logprobs`, with so many of the likeliest tokens for each
    scores_prompt: bool = False  # for the prompt's tokens too

    @cached_property
    def has_offsets(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.logit_bias)

    @cached_property
    def uses_raw_ranking(self) -> bool:
        """Whether it has no bias, penalty or log-probabilities, so that only the best allowed logits matter."""
        return replace(self, temperature=0, top_k=0, top_p=1, min_p=0, seed=None, grammar=None) == Sampling()

    @cached_property
    def is_plain(self) -> bool:
        """Whether the sampler alone does all that it asks. Only such a request gets drafts."""
        return not (self.has_offsets or self.grammar or self.logprobs is not None or self.scores_prompt)


@dataclass(frozen=True, eq=False)
class Media:
    """What a prompt's images, or its sounds, change in the way that it is read."""

    places: list[int]  # the positions, in order, whose embeddings are replaced
    embeds: Tensor  # [len(places), hidden_size] on the model's device, in place of what the embedding module gives
    digests: dict[int, bytes]  # of each run of places, by its first position, for the prefix cache
    stand_in: int = 0  # the id that tables read at those places, whose own ids may be outside the vocabulary
    positions: Tensor | None = None  # [axes, prompt length] on the CPU, if RoPE does not just count the tokens
    offset: int = 0  # what RoPE adds to the position of each token after the prompt, on every axis
    spans: tuple[range, ...] = ()  # each of whose tokens sees all the others, as far back as its window allows
    spans_in_full_layers: bool = True  # or only in those with a window


@dataclass(eq=False)
class Request:
    """One sequence. `tokens` starts as the prompt, and the engine appends to it.

    With `sampling=None` the engine samples nothing: see `Engine.next_logits`.
    """

    tokens: list[int]
    max_new_tokens: int
    sampling: Sampling | None = Sampling()
    eos_token_ids: frozenset[int] = frozenset()
    min_new_tokens: int = 0  # until there are this many, no end token is sampled
    row: int = 0  # its place in a call, which tells equal prompts apart
    media: Media | None = None

    prompt_length: int = field(init=False)
    finish_reason: FinishReason | None = field(default=None, init=False)
    cached_tokens: int | None = field(default=None, init=False)  # of the prompt, found in the prefix cache
    drafted: int = field(default=0, init=False)  # drafts that were verified
    accepted: int = field(default=0, init=False)  # of those
    logprobs: dict[int, Logprobs] = field(default_factory=dict, init=False)  # by position; the caller may take them out
    scored: int = field(default=1, init=False)  # the prompt's first position that has none yet
    grammar_error: str | None = field(default=None, init=False)  # why its grammar failed, which then ended it

    computed: int = field(default=0, init=False)  # tokens that are in the KV cache once the queued steps have run
    pending: int = field(default=0, init=False)  # tokens that queued steps sample, which are not in `tokens` yet
    pages: list[int] = field(default_factory=list, init=False)
    window_pages: list[int] = field(default_factory=list, init=False)  # of windowed layers; -1 once no window sees it
    long_rope: bool = field(default=False, init=False)  # all its tokens turn at the frequencies for long sequences
    digests: list[bytes] = field(default_factory=list, init=False)  # of each whole page of `tokens`, with all before it
    published: int = field(default=0, init=False)  # pages that the prefix cache has been told of
    slot: int | None = field(default=None, init=False)  # of its recurrent state after `computed` tokens
    checkpoints: list[int] = field(default_factory=list, init=False)  # where a later request may well part from it
    latest_state: bytes = field(default=b"", init=False)  # the name of the one that it last saved elsewhere

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        """The number of tokens, pending ones included."""
        return len(self.tokens) + self.pending

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def has_unscored_prompt(self) -> bool:
        return self.scored < self.prompt_length and self.sampling is not None and self.sampling.scores_prompt

    def cut_before(self, position: int) -> int:
        """The last position up to this one at which a chunk may end, which is not within a span of the media."""
        spans = self.media.spans if self.media else ()
        return next((span.start for span in spans if span.start < position < span.stop), position)

    def forget_progress(self) -> None:
        self.computed = self.published = 0
        self.pages, self.window_pages, self.slot = [], [], None
