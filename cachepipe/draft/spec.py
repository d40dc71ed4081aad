"""Check the caches of a draft, and work out and build the draft that suits them and the settings."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from cachepipe.cache.assets import Padding, cached_tokenizer, read_embeddings, read_lm_head, read_padding
from cachepipe.cache.format.records import FOR_DRAFT_KEY, TeacherRecord
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.sharing import local_teacher
from cachepipe.config.models import DEFAULT_VOCAB_SIZE, DraftSettings, ModelSettings
from cachepipe.config.training import TrainSettings
from cachepipe.core.lineage import Lineage, short_name
from cachepipe.draft.architecture import Architecture
from cachepipe.draft.files import EMBEDDINGS, LM_HEAD, SavedDraft
from cachepipe.draft.methods import METHODS
from cachepipe.draft.model import DraftModel
from cachepipe.draft.objective import DraftObjective
from cachepipe.engines.drafting import may_scale_embeddings, teacher_build, unshared
from cachepipe.errors import InputError, first_line
from cachepipe.models.cards import named_lineage, stated_lineage
from cachepipe.models.head import read_head
from cachepipe.models.lazy import Weights, lazy_parameters, read
from cachepipe.models.loading import ModelSource
from cachepipe.training.run_folder.folder import RUN, read_run

log = logging.getLogger(__name__)
_BY_METHOD = ("blocks", "anchors", "markov_rank")  # the settings that only some methods have
_COMPARED_ROWS = 1024
_EQUAL_WIDTHS = "A draft needs a teacher whose embeddings and lm_head are as wide as its blocks."


@dataclass(frozen=True)
class DraftSpec:
    """Everything that a rank needs to build the draft."""

    architecture: Architecture
    settings: DraftSettings  # with the method and its defaults filled in
    ledgers: Sequence[Ledger]
    init: SavedDraft | None
    lineage: Lineage
    keeps_embeddings: bool = True  # those of `init`. A stored run may have begun with the teacher's in their place


def draft_spec(settings: DraftSettings, ledgers: Sequence[Ledger], others: Sequence[Ledger] = ()) -> DraftSpec:
    """Work out the draft for these caches. The `others`, such as one to evaluate on, must suit it too."""
    caches = [*ledgers, *others]
    _check_targets(caches)
    layers = sorted(settings.layers) or _stored_blocks(caches[0])
    width, vocab_size = caches[0].plan.identity.hidden[str(_stored_blocks(caches[0])[0])].width, _vocab_size(caches[0])
    if settings.init:
        init = _checked_init(settings, _opened_init(settings, settings.init, caches[0], layers), width, vocab_size)
        architecture = init.architecture
    else:
        init, architecture = None, _new_architecture(settings, caches[0], layers, width)
    _check_layers(architecture, caches, is_fixed=bool(init and init.names_layers))
    if unused := [key for key in _BY_METHOD if getattr(settings, key) and key not in architecture.defaults]:
        raise InputError(f"draft.{unused[0]} has no effect with --method {architecture.method}. Leave it out.")
    sizes = {key: getattr(architecture, field) for key, field in architecture.sized_by.items() if key in _BY_METHOD}
    defaults = {**architecture.defaults, **sizes, "method": architecture.method, "depth": architecture.depth}
    settings = settings.model_copy(update={key: getattr(settings, key) or value for key, value in defaults.items()})
    return DraftSpec(architecture, settings, ledgers, init, _lineage(ledgers, settings.init))


def build_objective(
    spec: DraftSpec,
    train: TrainSettings,
    device: torch.device,
    weights: Weights,
    token_ids: Tensor | None = None,
    *,
    as_stored: bool = False,
) -> DraftObjective:
    """Build the draft with lazy weights, or with none. A new lm_head starts as the teacher's rows of `token_ids`.

    With `as_stored`, it must compute what vLLM would from the files of `spec.init`.
    """
    architecture, ledger, kind = spec.architecture, spec.ledgers[0], METHODS[spec.architecture.method]
    if weights == "none":
        dtype = torch.float32 if _teacher(ledger).dtype == "fp32" else torch.bfloat16
        with torch.device("meta"):
            embeddings = torch.empty(architecture.vocab_size, architecture.hidden_size, dtype=dtype)
            model = kind(architecture, embeddings, torch.empty(0))
    elif spec.init:
        model = _started_model(spec, spec.init, warns=weights == "checked")
    else:
        assert token_ids is not None
        torch.manual_seed(train.seed)
        with lazy_parameters():
            model = kind(architecture, read_embeddings(ledger), token_ids)
        model.set_lm_head(_teachers_rows(ledger, model))
    if model.embeddings.shape[1] != architecture.hidden_size:
        raise InputError(_EQUAL_WIDTHS)
    if weights != "none" and may_scale_embeddings(_teacher(ledger).build, architecture.method):
        teachers = read_embeddings(ledger)
        if model.embeddings[: len(teachers)].equal(teachers):
            if as_stored:
                raise InputError(
                    f"vLLM would give {spec.settings.init} the embedding layer of {_teacher(ledger).name}, which may "
                    "scale its output, so its guesses cannot be predicted.",
                    "`cachepipe draft --init` writes a copy with embeddings of its own. Or measure it with `bench`.",
                )
            model.embeddings = unshared(model.embeddings)
    return DraftObjective(
        model,
        spec.settings,
        device,
        caches=len(spec.ledgers),
        exact_width=max(each.plan.identity.targets.width or 0 for each in spec.ledgers),
        seed=train.seed,
        lineage=spec.lineage,
        compiled=train.compile,
    )


def _teachers_rows(ledger: Ledger, model: DraftModel) -> Tensor:
    """Return the rows of the teacher's lm_head for the draft's vocabulary, with zeros for the ids that only pad it."""
    head = read_lm_head(ledger)
    if head.weight.shape[1] != model.architecture.hidden_size:
        raise InputError(_EQUAL_WIDTHS)
    is_real = model.token_ids < len(head.weight)
    return head.weight[model.token_ids * is_real].float() * (head.scale * is_real[:, None])


def _started_model(spec: DraftSpec, draft: SavedDraft, *, warns: bool) -> DraftModel:
    """Build a saved draft as vLLM does: with its own embeddings and lm_head, or else with the teacher's."""
    ledger, weights, size = spec.ledgers[0], draft.weights(), draft.architecture.vocab_size
    embeddings, padding = read_embeddings(ledger), read_padding(ledger)
    if EMBEDDINGS in weights and spec.keeps_embeddings:
        if warns and not _starts_alike(weights[EMBEDDINGS], embeddings):
            log.warning(
                "%s was made for another teacher, or has trained its embeddings. It keeps its own.", spec.settings.init
            )
        embeddings = read(weights[EMBEDDINGS]).to(embeddings.dtype)
    elif (mask := getattr(draft.architecture, "mask_token_id", 0)) >= len(embeddings):
        padding = padding or _teachers_padding(spec, embeddings)
        if mask >= len(embeddings) + len(padding.embeddings):
            raise InputError(f"The teacher has no embedding for {mask}, the mask token of {spec.settings.init}.")
        embeddings = _extended(embeddings, padding.embeddings, size)
    model = draft.model(embeddings)
    if LM_HEAD not in weights:
        lm_head = read_lm_head(ledger).weight  # vLLM shares only the matrix, without the teacher's scale
        if lm_head.shape[1] != model.architecture.hidden_size:
            raise InputError(_EQUAL_WIDTHS)
        model.set_lm_head(_extended(lm_head, padding.lm_head if padding else lm_head[:0], size))
    return model


def _extended(weight: Tensor, padding: Tensor, size: int) -> Tensor:
    """Append the rows of `padding`, and then zeros, up to `size` rows."""
    if padding.shape[1] != weight.shape[1]:
        raise InputError(_EQUAL_WIDTHS)
    whole = torch.cat([weight, padding.to(weight.dtype)])[:size]
    return pad(whole, (0, 0, 0, size - len(whole)))


def _teachers_padding(spec: DraftSpec, embeddings: Tensor) -> Padding:
    """Read the padding that an older cache lacks from the teacher's weights, if those have its `embeddings`."""
    teacher = _teacher(spec.ledgers[0])
    log.info("Reading the embedding of the draft's mask token from the weights of %s.", teacher.name)
    try:
        source = ModelSource(teacher.name, "teacher", ModelSettings(revision=teacher.revision))
        head = read_head(source, len(embeddings), with_embeddings=True)
        assert head.embeddings is not None and head.padding
        if not head.embeddings.to(embeddings.dtype).equal(embeddings):
            raise InputError(f"The embeddings of {teacher.name} are not the cache's.")
    except InputError as error:
        raise InputError(
            f"The cache lacks the embedding of the mask token of {spec.settings.init}, which only pads the "
            f"vocabulary, and the teacher's weights did not give it: {first_line(error)}",
            f"Make the cache's teacher available as {teacher.name}, or add its embeddings to the draft's weights as "
            f"{EMBEDDINGS}. The cache need not be made again.",
        ) from error
    return Padding(*head.padding)


def warn_if_trained_on(draft: str, ledger: Ledger) -> None:
    """Warn if a draft is measured on the training documents of the run that holds it."""
    if not ((run := Path(draft).expanduser().absolute().parent) / RUN).is_file():
        return
    if ledger.plan.id in read_run(run).identity.get("caches", ()):
        log.warning(
            "%s was trained on %s, so these figures overstate how it does on new text.", draft, ledger.store.location
        )


def served_teacher(ledger: Ledger) -> TeacherRecord:
    """Return the cache's teacher. If the cache does not record its architecture, read that from its config."""
    teacher = _teacher(ledger)
    if teacher.build is None:
        with suppress(InputError):
            source = ModelSource(teacher.name, "teacher", ModelSettings(revision=teacher.revision))
            return teacher.model_copy(update={"build": teacher_build(source)})
    return teacher


def _lineage(ledgers: Sequence[Ledger], init: str | None) -> Lineage:
    """Return the lineage of a draft that learns from these caches, and may start from another draft."""
    teacher, origins = _teacher(ledgers[0]), [each for ledger in ledgers for each in ledger.plan.identity.sources]
    sources = [short_name(each.name, each.fingerprint) for each in origins]
    start = stated_lineage(init).as_role("draft") if init else Lineage()
    return start.after("trained", [teacher.lineage or named_lineage(teacher.name, teacher.revision)], sources)


def _starts_alike(own: Tensor, embeddings: Tensor) -> bool:
    """Return whether a draft's stored embeddings equal the teacher's up to rounding."""
    teachers = embeddings[:_COMPARED_ROWS].float()
    own = read(own, slice(0, len(teachers))).float()
    return own.shape == teachers.shape and bool((own - teachers).norm() <= teachers.norm() / 100)


def _teacher(ledger: Ledger) -> TeacherRecord:
    teacher = local_teacher(ledger.plan)
    assert teacher  # `_stored_blocks` has refused a cache without one
    return teacher


def _check_targets(caches: Sequence[Ledger]) -> None:
    """Check that all caches hold the states and the unscaled targets of one teacher."""
    first = caches[0]
    for ledger in caches:
        _stored_blocks(ledger)
        location, identity = ledger.store.location, ledger.plan.identity
        if (_teacher(ledger).fingerprint, identity.tokenizer.fingerprint) != (
            _teacher(first).fingerprint,
            first.plan.identity.tokenizer.fingerprint,
        ):
            raise InputError(
                f"A draft serves one teacher, but {location} and {first.store.location} have different ones."
            )
        if identity.targets.sparse and identity.targets.temperature != 1:
            raise InputError(
                f"{location} was made at temperature {identity.targets.temperature:g}, and a draft learns the "
                "teacher's own distribution. Make a cache with `cachepipe cache --for-draft`."
            )
        if identity.targets.content in ("bucket", "bare sample"):
            log.warning(
                "%s lacks the probabilities of the teacher's tail, so the sampled acceptance counts only the top "
                "tokens, in the metrics and in the hybrid loss. Greedy acceptance is not affected.",
                location,
            )


def _stored_blocks(ledger: Ledger) -> list[int]:
    """List the teacher's blocks whose outputs a cache holds. Refuses a cache that has none."""
    blocks = sorted(int(layer) for layer in ledger.plan.identity.hidden if layer.isdecimal())
    if not blocks or ledger.plan.identity.teacher is None:
        raise InputError(
            f"{ledger.store.location} holds no outputs of the teacher's blocks, which a draft reads.",
            "Make a cache with `cachepipe cache --for-draft --teacher MODEL`. To use the same documents, add --like "
            "with this cache.",
        )
    return blocks


def _vocab_size(ledger: Ledger) -> int:
    return ledger.plan.identity.targets.vocab_size


def _new_architecture(settings: DraftSettings, ledger: Ledger, layers: list[int], width: int) -> Architecture:
    """Size a new draft, of the method that the settings or else the cache ask for."""
    named = {str(method): model for method, model in METHODS.items()}
    model = named.get(settings.method or ledger.plan.provenance.get(FOR_DRAFT_KEY, ""), METHODS["eagle3"])
    kind, vocab_size = model.architecture_type, _vocab_size(ledger)
    if (settings.vocab_size or 0) > vocab_size:
        raise InputError(f"--vocab-size is {settings.vocab_size}, and the teacher has {vocab_size} tokens. Lower it.")
    given = {
        "vocab_size": min(DEFAULT_VOCAB_SIZE, vocab_size),
        **kind.defaults,
        **settings.model_dump(exclude_none=True),
    }
    own = {field: given[key] for key, field in {**kind.sized_by, "depth": "depth"}.items() if key in given}
    if "mask_token_id" in kind.model_fields:
        counts = ledger.manifest and ledger.manifest.counts
        if counts and counts.loss_tokens <= counts.documents:
            raise InputError(f"No reply in {ledger.store.location} has two tokens, so there is nothing to draft.")
        own["mask_token_id"] = 0  # any token with a trained embedding will do, and the end token is sure to have one
        with suppress(InputError):  # a tokenizer that needs code of its own is not loaded
            own["mask_token_id"] = cached_tokenizer(ledger).eos_token_id or 0
    return kind.for_teacher(ledger.assets().teacher_shape, layers, width=width, vocab_size=vocab_size, **own)


def _check_layers(architecture: Architecture, caches: Sequence[Ledger], *, is_fixed: bool) -> None:
    """Check that every cache has the layers that the draft reads."""
    for ledger in caches:
        hidden = ledger.plan.identity.hidden
        for layer in map(str, architecture.layers):
            if layer not in hidden:
                raise InputError(
                    f"The draft reads block {layer}, and {ledger.store.location} has only {', '.join(hidden)}. Make a "
                    f"cache with --for-draft --hidden {','.join(map(str, architecture.layers))}"
                    + ("." if is_fixed else ", or set draft.layers.")
                )
            if hidden[layer].width != architecture.hidden_size:
                raise InputError("A draft needs a teacher whose blocks are all equally wide.")


def _opened_init(settings: DraftSettings, name: str, ledger: Ledger, layers: list[int]) -> SavedDraft:
    """Open a draft. One that names no blocks reads those of the settings, or vLLM's defaults, or else the cache's."""
    build = _teacher(ledger).build
    is_served = not settings.layers and build and build.blocks >= 7  # with fewer blocks, vLLM's three are not distinct
    draft = SavedDraft.open(name, [1, build.blocks // 2 - 1, build.blocks - 4] if build and is_served else layers)
    if not (draft.names_layers or settings.layers or is_served):
        log.warning("%s does not say which blocks it reads. It is taken to read the cache's: %s.", name, layers)
    if caution := draft.architecture.caution(draft.config):
        log.warning("%s: %s", name, caution)
    return draft


def _checked_init(settings: DraftSettings, init: SavedDraft, width: int, vocab_size: int) -> SavedDraft:
    """Check a draft against the teacher and the settings, and give it their depth."""
    own = init.architecture
    if own.hidden_size != width or own.vocab_size < vocab_size:
        raise InputError(
            f"{settings.init} is a draft for a teacher of width {own.hidden_size} with {own.vocab_size} tokens, and "
            f"the cache's has width {width} and {vocab_size} tokens."
        )
    kept = {key: getattr(own, field) for key, field in own.sized_by.items()}
    given = settings.model_dump() | {"layers": sorted(settings.layers)}
    for key, value in {"method": own.method, **kept, "layers": list(own.layers)}.items():
        if given[key] and given[key] != value:
            raise InputError(f"draft.{key} is {given[key]}, but {settings.init} uses {value}. Remove draft.{key}.")
    return replace(init, architecture=own.model_copy(update={"depth": settings.depth or own.depth}))
