"""Warn about source rows that were dropped, truncated or empty, and about fields that were not read."""

import logging
from collections.abc import Mapping

from cachepipe.cache.format.records import Counts

log = logging.getLogger(__name__)
_MANY_DROPPED, _MANY_CUT = 0.25, 0.05  # shares of the rows
OTHER_TEACHER = "other_teacher"  # the reason for the rows that another of [[teachers]] scores

_TEMPLATE = "Pass a template that writes them, with --chat-template FILE."
_LEFT_OUT = {
    "template_drops_reasoning": "reasoning",
    "template_drops_tools": "`tools`",
    "template_drops_text_beside_tool_calls": "text beside tool calls",
}
_CURES = {
    "bad_row": "Leave out --skip-bad-rows to see what is wrong with them.",
    "blank_content": "Check that the right fields are read, and name them with --reply-field or --text-field.",
    "breaks_constraint": "Check that the server enforces the constraint, and that the lines were not edited.",
    "ids_are_other_text": "Use a model with the tokenizer that `sample` used. To use the lines' `messages` or `text` "
    "instead, remove their `input_ids` and `loss_mask`.",
    "unparsed_reply": "Those replies do not follow the teacher's chat template, or were cut off within a tool call. "
    "Cache them with the template that `sample` used.",
    "image_token_in_text": "Give those rows their images, with data.image_field if need be, or remove the token.",
    "image_rejected": "Crop or pad those images.",
    "no_assistant_turn": "Name the replies' field with --reply-field, or have a model write them with "
    "`cachepipe sample`.",
    "no_prompt": "Name the prompts' field with --prompt-field.",
    "no_turn_to_learn": "Check the flags, such as `weight` or `loss`, that keep their replies from being learned.",
    "prompt_too_long": "Raise --max-length. Images count too, and teacher.processor_kwargs can shrink them.",
    "too_long": 'Raise --max-length, or set data.when_too_long = "cut".',
    "rejected_label": "Their `label` or `kto_tag` is false. If it means something else, put it in data.ignore_fields.",
    "failed_response": "Send those requests again, or have a model answer them with `cachepipe sample`.",
    "unfinished_response": "Send those requests again with more tokens, or answer them with `cachepipe sample`.",
    "too_few_characters": "Lower data.min_characters.",
    "too_few_loss_tokens": "Lower data.min_loss_tokens, or check the rows' masks.",
    "other_source": "Check the patterns in --source.",
    OTHER_TEACHER: "Check this teacher's `source` in [[teachers]].",
    "over_budget": "Raise --max-tokens.",
    "overlap": "Check the files in --without.",
    "teacher_context_too_long": "Shorten the teacher's context.",
    "teacher_context_changes_reply": _TEMPLATE,
}


def cure_of(dropped: Mapping[str, int]) -> str:
    """Return the advice for the most common reason why rows were dropped."""
    reason = max(dropped, key=dropped.__getitem__, default="")
    return _TEMPLATE if reason.startswith("template_") else _CURES.get(reason, "Check the data's fields.")


def unread_text(unread: Mapping[str, int]) -> str:
    """List the fields that were not read, each with its number of rows."""
    return ", ".join(f"{name!r} ({rows:,} row{'s' * (rows != 1)})" for name, rows in unread.items())


def warn_of_rows(counts: Counts, *, is_sample: bool = False) -> None:
    """Log a warning for each way in which data was lost. The counts cover all rows, or a sample if `is_sample`."""
    if others := counts.dropped.get(OTHER_TEACHER):  # those rows are not lost
        lost = {reason: count for reason, count in counts.dropped.items() if reason != OTHER_TEACHER}
        counts = counts.model_copy(update={"rows": counts.rows - others, "dropped": lost})
    among = f"{counts.rows:,} {'sampled ' * is_sample}row{'s' * (counts.rows != 1)}"
    if counts.unread:
        log.warning(
            "Filled fields that are not read, in %s: %s. To read one, name it with --prompt-field (which takes "
            "several, with commas), --reply-field, --text-field or data.image_field. To hide this warning, set "
            "data.ignore_fields and use a new --out.",
            among,
            unread_text(counts.unread),
        )
    # A row can lose some of its documents and keep others, so the share of rows and of documents must be large.
    dropped = sum(counts.dropped.values())
    if dropped and dropped >= _MANY_DROPPED * max(counts.rows, dropped + counts.documents):
        reason = max(counts.dropped, key=counts.dropped.__getitem__)
        log.warning(
            "%s of %s were dropped, %s as %s. %s",
            f"{min(dropped, counts.rows):,}",
            among,
            "all" if len(counts.dropped) == 1 else "most often",
            reason,
            cure_of(counts.dropped),
        )
    if (cut := counts.altered.get("cut", 0)) and cut >= _MANY_CUT * (counts.rows - dropped):
        log.warning(
            "%s %s were cut, and lost their answer or its end. The student does not learn to finish them. Raise "
            '--max-length, or set data.when_too_long = "drop".',
            "All" if cut == counts.rows else f"{cut:,} of",
            among,
        )
    if (unfinished := counts.altered.get("unfinished_reply", 0)) and unfinished >= _MANY_CUT * (counts.rows - dropped):
        log.warning(
            "%s of %s are replies that `sample` cut off. The student does not learn to finish them. Sample again "
            "with a higher --max-length and no --max-new-tokens.",
            f"{unfinished:,}",
            among,
        )
    if left_out := [f"{what} in {rows:,}" for key, what in _LEFT_OUT.items() if (rows := counts.altered.get(key))]:
        hint = ", or use --learn each for earlier turns' reasoning" * ("template_drops_reasoning" in counts.altered)
        log.warning("The chat template leaves out %s of %s. %s%s.", " and ".join(left_out), among, _TEMPLATE[:-1], hint)
    if empty := counts.altered.get("empty_prompt"):
        log.warning(
            "%s of %s have an empty prompt, so their replies have no question. Check --prompt-field.",
            f"{empty:,}",
            among,
        )
