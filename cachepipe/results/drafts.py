"""What `draft` and `eval` say about a draft, beside its metrics."""

from cachepipe.results.base import Result


class Speculation(Result):
    """The estimate for one number of speculative `tokens`. A speed-up is relative to decoding without a draft."""

    tokens: int
    tokens_per_pass: float  # the accepted length, without the teacher's token after the end of a reply
    teacher_bytes: int  # of the weights that are read to verify the tokens
    draft_bytes: int  # and to draft them
    speedup: float  # for one request, whose time goes into reading weights
    busy_speedup: float  # for a server whose time goes into multiplying


class Payoff(Result):
    """Whether a draft pays, estimated from the models' sizes. `speedup` is that of `best_tokens`, for one request."""

    pays: bool
    best_tokens: int
    speedup: float
    teacher_bytes: int  # that are read for a token without a draft
    teacher_size_recorded: bool  # if not, it is that of a dense Llama with the sizes that the cache records
    drafts_in_one_pass: bool  # then the figures for fewer tokens than the most are approximate
    by_tokens: list[Speculation]


class DraftFacts(Result):
    """A draft that `eval` measured, for up to `depth` speculative tokens."""

    method: str
    depth: int
    layers: list[int]  # the teacher's blocks that it reads
    rounded_states: bool  # whether the cache holds any of those in 8 bits or fewer
