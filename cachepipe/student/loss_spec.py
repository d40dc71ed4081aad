"""Work out what a run learns from each of its caches, and check that their targets support it."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle

from cachepipe.cache.format.records import Identity
from cachepipe.cache.ledger import Ledger
from cachepipe.config.recipe import Recipe
from cachepipe.config.training import LossSettings
from cachepipe.core.divergences import DIVERGENCES, OWN_SAMPLE
from cachepipe.core.targets import Targets
from cachepipe.errors import InputError
from cachepipe.losses.chunked import Term
from cachepipe.losses.sampled import OwnTokens
from cachepipe.training.data.caches import Schedule
from cachepipe.training.job import with_defaults

log = logging.getLogger(__name__)
LARGE_TOP_K = 224
_SEVERAL_PASSES = 2.5
_REPEATED_TAIL_WEIGHT = 1.5  # it helps over five epochs, and makes no difference over one
_GAIN_IN_FIVE_PASSES = {"sample": "about 90%", "bare sample": "about 83%"}  # from docs/benchmarks.md
_OWN_REPLIES_CURE = (
    "Use --exact, or train only on the student's own replies, sampled at temperature 1 without top-p or a constraint"
)
_OTHERS_REPLIES_CURE = (
    "Without --exact, it needs `cachepipe train` or `rounds`, and is refused if any reply was not sampled by this "
    "student or by a model with the same start of training"
)


@dataclass(frozen=True)
class LayerPair:
    """A stored layer of the teacher, and the student's layer that learns to match it."""

    teacher: str
    student: str
    teacher_width: int

    def name(self, cache: int) -> str:
        return f"{cache}_{self.teacher}_{self.student}"


@dataclass(frozen=True)
class LossSpec:
    """The loss on the documents of one cache."""

    weight: float  # among the teachers of one document; 0 for a cache without targets
    temperature: float
    ce_weight: float
    layer_pairs: tuple[LayerPair, ...] = ()
    exact_width: int | None = None  # of the teacher's states, if its targets are exact
    target_kind: str = "none"


def distillation_term(
    targets: Targets, loss: LossSettings, divergence: str, weight: float = 1.0, own: OwnTokens | None = None
) -> Term:
    beta = loss.teacher_share(divergence)
    return Term(targets, weight, divergence, beta, loss.control_variate, loss.tail_weight, own)


def resolve_loss(
    identities: Sequence[Identity],
    names: Sequence[str],
    loss: LossSettings,
    join_weights: Sequence[float] | None = None,
    own: Collection[str] = (),
) -> list[LossSpec]:
    """Work out the loss for each cache, and refuse settings that its targets do not allow.

    `join_weights` is None where each document has one teacher. `own` names the caches that the student sampled.
    """
    pairs = [(pair.partition(":")[0].strip(), pair.rpartition(":")[2].strip()) for pair in loss.hidden]
    for layer, _ in pairs:
        if not any(layer in identity.hidden for identity in identities):
            stored = ", ".join(dict.fromkeys(layer for identity in identities for layer in identity.hidden)) or "none"
            raise InputError(
                f"loss.hidden: layer {layer} is not stored (there are: {stored}). Cache with --hidden {layer}."
            )
    specs = []
    for number, (identity, name) in enumerate(zip(identities, names, strict=True)):
        targets = identity.targets
        layer_pairs = tuple(
            LayerPair(teacher, student, identity.hidden[teacher].width)
            for teacher, student in pairs
            if teacher in identity.hidden
        )
        if lacking := [teacher for teacher, _ in pairs if teacher not in identity.hidden]:
            log.warning("%s does not store layer %s, so it adds nothing to that pair of loss.hidden.", name, lacking[0])
        if targets.kind == "none":
            _check_tokens_only(name, loss, joined=join_weights is not None, alone=len(identities) == 1)
            specs.append(LossSpec(weight=0.0, temperature=1.0, ce_weight=1.0))
            continue
        if targets.sparse and loss.temperature not in (None, targets.temperature):
            raise InputError(
                f"{name} was captured at temperature {targets.temperature:g}, and sparse targets hold only there. "
                f"Leave --temperature out, or cache again with --temperature {loss.temperature:g} or --exact."
            )
        if bound := _bound(name, identity, loss.divergence, is_own=name in own):
            log.warning("%s", bound)
        weight = join_weights[number] / sum(join_weights) if join_weights else 1.0
        temperature = loss.temperature or targets.temperature
        ce_weight = loss.ce_weight or 0.0
        kind = OWN_SAMPLE if name in own and identity.target_kind == "sample" else identity.target_kind
        specs.append(LossSpec(weight, temperature, ce_weight, layer_pairs, targets.width, kind))
    return specs


def with_tail_defaults(recipe: Recipe, ledgers: Sequence[Ledger], epochs: int | None) -> Recipe:
    """Turn the control variate off by default for constrained replies, or raise `loss.tail_weight` for several epochs.

    The control variate spreads weight over the student's whole tail, and no draw takes it back from a token that a
    constraint ruled out. That cancels most of the gradient against those tokens. A cache does not say which they are.
    """
    loss = recipe.loss
    sampled = [ledger for ledger in ledgers if ledger.plan.identity.targets.content == "sample"]
    if not (sampled and loss.control_variate and loss.divergence == "forward_kl" and loss.ce_weight != 1):
        return recipe
    if is_control_variate_unset(loss) and any(ledger.has_constrained() for ledger in sampled):
        log.info("loss.control_variate is off, since it is biased on replies that were sampled under a constraint.")
        return with_defaults(recipe, {"loss": {"control_variate": False}})
    if (epochs or 1) < _SEVERAL_PASSES:
        return recipe
    raised = with_defaults(recipe, {"loss": {"tail_weight": _REPEATED_TAIL_WEIGHT}})
    if raised.loss.tail_weight != loss.tail_weight:
        log.info("For several epochs, loss.tail_weight is %g. Set it to 1 for plain forward KL.", _REPEATED_TAIL_WEIGHT)
    return raised


def is_control_variate_unset(loss: LossSettings) -> bool:
    """Return whether the user left out both `control_variate` and `tail_weight`, which needs it."""
    return loss.model_fields_set.isdisjoint({"control_variate", "tail_weight"})


def warn_of_repeated_samples(ledgers: Sequence[Ledger], loss: LossSettings, schedule: Schedule) -> None:
    """Warn if a run makes several passes over a cache's single sample of the teacher's tail."""
    if loss.ce_weight == 1 or not schedule.epoch_tokens:  # with --follow the passes are not known
        return
    for ledger, passes in zip(ledgers, cycle(schedule.passes()), strict=False):
        targets = ledger.plan.identity.targets
        is_large = targets.content == "sample" and (targets.top_k or 0) >= LARGE_TOP_K
        if targets.kind == "sample" and passes >= _SEVERAL_PASSES and not is_large:
            gain = _GAIN_IN_FIVE_PASSES[targets.content if loss.control_variate else "bare sample"]
            log.warning(
                "The run makes %.3g passes over %s, which holds one sample of the teacher's tail, and the student "
                "will learn some of its noise. In our benchmark, five passes over a default cache give %s of a "
                "live teacher's gain. For less noise, make a new cache with --top-k %d or --exact.",
                *(passes, ledger.store.location, gain, LARGE_TOP_K),
            )


def warn_of_no_control_variate(identities: Sequence[Identity], loss: LossSettings) -> None:
    """Warn if the control variate's settings were given, but no cache's targets support it."""
    contents = {identity.targets.content for identity in identities}
    if "sample" not in contents:
        for name in sorted({"control_variate", "tail_weight"} & set(loss.changed())):
            log.warning("loss.%s has no effect without sampled targets in sparse/2.", name)
    if "bare sample" in contents and loss.control_variate and loss.divergence == "forward_kl" and loss.ce_weight != 1:
        log.info("Targets in sparse/1 train without the control variate, which needs sparse/2.")


def refuse_loose_bounds(
    identities: Sequence[Identity], names: Sequence[str], loss: LossSettings, own: Collection[str] = ()
) -> None:
    """Refuse to begin training on a divergence that sampled targets greatly underestimate. See `resolve_loss`."""
    for identity, name in zip(identities, names, strict=True):
        if identity.targets.kind == "sample" and (bound := _bound(name, identity, loss.divergence, is_own=name in own)):
            raise InputError(bound)


def _bound(name: str, identity: Identity, divergence: str, *, is_own: bool) -> str | None:
    """Return a message if these targets give only a lower bound of the divergence. Forward KL never gets one."""
    targets, unbiased_on = identity.targets, DIVERGENCES[divergence].unbiased_on
    content = OWN_SAMPLE if is_own and targets.content == "sample" else targets.content
    if content in unbiased_on or divergence == "forward_kl":
        return None
    cure = "A new cache with the default targets gives it without bias"
    if "sample" not in unbiased_on and not is_own:
        cure = _OTHERS_REPLIES_CURE if identity.has_policies else _OWN_REPLIES_CURE
    cure = "Train on retokenized targets with forward KL" if identity.is_projected else cure
    if targets.kind == "bucket":
        return f"{name} has bucket targets, so {divergence} is a lower bound. {cure}."
    return (
        f"On the sampled targets of {name}, in {targets.codec}, {divergence} sees only each target's few top tokens. "
        f"It is a lower bound, and greatly underestimated. {cure}."
    )


def trained_metric(ce_weights: Collection[float], loss: LossSettings) -> str:
    """Name the held-out metric that training lowers, given the shares of cross-entropy that its documents have."""
    if set(ce_weights) == {0}:
        return loss.divergence
    return "cross_entropy" if set(ce_weights) == {1} else "loss"


def _check_tokens_only(name: str, loss: LossSettings, *, joined: bool, alone: bool) -> None:
    if joined:
        raise InputError(f"{name} holds tokens only, so it adds nothing to a join. Use --ce-weight in its place.")
    if alone and (
        loss.ce_weight not in (None, 1) or {"divergence", "temperature", "beta", "skew"} & set(loss.changed())
    ):
        raise InputError(f"{name} holds tokens only, so it allows cross-entropy alone. Leave the loss's settings out.")


def resolve_cached_loss(
    ledgers: Sequence[Ledger],
    loss: LossSettings,
    join_weights: Sequence[float] | None = None,
    own: Collection[str] = (),
) -> list[LossSpec]:
    """Call `resolve_loss` for open caches."""
    identities, names = [ledger.plan.identity for ledger in ledgers], [ledger.store.location for ledger in ledgers]
    return resolve_loss(identities, names, loss, join_weights, own)
