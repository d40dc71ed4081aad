"""From data sources to token ids and loss masks. Other packages import only the names exported here.

The two halves share the types in `rows.py`, and do not import each other:

    reading/      sources to rows: `open_corpus(settings).read(start, stop)` returns `Row`s
    rendering/    rows to tokens:  `Renderer(tokenizer, settings).render(rows)` returns tokenised documents
    routing.py    matches rows' sources against patterns, and sends each row to its teacher
    splitting.py  uses both, to choose a corpus's train/eval split
    teacher_context.py  uses both, to read the system prompt and the examples that only the teacher sees
"""

from cachepipe.data.reading.corpus import Corpus, open_corpus, source_paths
from cachepipe.data.reading.files import public_name
from cachepipe.data.reading.logs import ending_of
from cachepipe.data.reading.messages import chat_fields, read_reply_message
from cachepipe.data.reading.passages import Passage, read_passages
from cachepipe.data.reading.sampled_lines import OWN_FIELDS
from cachepipe.data.reading.token_ids import CARRIED, CONSTRAINT, POLICY, TEACHER_SYSTEM, image_fields, policy_field
from cachepipe.data.reading.working_copy import keeping_datasets, source_of_dataset
from cachepipe.data.rendering.context import TeacherContext, make_renderer
from cachepipe.data.rendering.image_spans import fitted
from cachepipe.data.rendering.renderer import Renderer
from cachepipe.data.rendering.split import FEWEST_COMMON_ROWS, SAMPLE_ROWS, SMALL_DATA_ROWS, Splitter, normalised
from cachepipe.data.rendering.stops import StopTokens
from cachepipe.data.rendering.template_set import markup_pattern, template_fingerprint
from cachepipe.data.routing import Router, matching_patterns
from cachepipe.data.rows import (
    BROKEN_REPLY,
    Chat,
    Content,
    Message,
    Row,
    Skipped,
    Text,
    Tokens,
    as_context,
    count_unread,
    images_of,
)
from cachepipe.data.splitting import choose_split, fixed_fraction
from cachepipe.data.teacher_context import read_teacher_context, read_text_setting, teacher_renderer

__all__ = [
    "BROKEN_REPLY",
    "CARRIED",
    "CONSTRAINT",
    "FEWEST_COMMON_ROWS",
    "OWN_FIELDS",
    "POLICY",
    "SAMPLE_ROWS",
    "SMALL_DATA_ROWS",
    "TEACHER_SYSTEM",
    "Chat",
    "Content",
    "Corpus",
    "Message",
    "Passage",
    "Renderer",
    "Router",
    "Row",
    "Skipped",
    "Splitter",
    "StopTokens",
    "TeacherContext",
    "Text",
    "Tokens",
    "as_context",
    "chat_fields",
    "choose_split",
    "count_unread",
    "ending_of",
    "fitted",
    "fixed_fraction",
    "image_fields",
    "images_of",
    "keeping_datasets",
    "make_renderer",
    "markup_pattern",
    "matching_patterns",
    "normalised",
    "open_corpus",
    "policy_field",
    "public_name",
    "read_passages",
    "read_reply_message",
    "read_teacher_context",
    "read_text_setting",
    "source_of_dataset",
    "source_paths",
    "teacher_renderer",
    "template_fingerprint",
]
