"""Find the assistant's turns in the text of a chat. A turn is one or more assistant messages in a row.

The chat is rendered twice, whatever its length: as it is, and with a marker at each edge of another speaker's text
that faces an assistant turn. The markers show exactly where those texts lie, so control tokens quoted in a message
cannot mislead. Each turn is then found in the gap between two markers, from the template's `Boundaries`.

The assistant's own messages get no markers, because templates take them apart to find the reasoning. In the same
rendering, each message that faces no assistant turn gets a numbered marker, which shows that it was written.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachepipe.core.images import Image
from cachepipe.data.rendering.boundaries import AssistantPrefix, Boundaries, common_prefix
from cachepipe.data.rendering.stops import PROBE_CHATS, StopTokens
from cachepipe.data.rendering.template import ChatTemplate, UnusableChatError
from cachepipe.data.rows import Chat, Message, as_context

_MARKER = "Q7c1e94b0a65d3f8Z"  # letters and digits survive trimming and JSON escaping
_NUMBERED_MARKER = "Q7c1e94b0a65d3f8N{}N"
_ANY_NUMBERED_MARKER = re.compile(_NUMBERED_MARKER.format("([0-9]+)"))
# Templates recognise a tool's result in a user turn by these tags at its very edges, so markers go inside them.
_LEADING = re.compile(r"\s*(<tool_response>)?")
_RESULT_END = "</tool_response>"

Span = tuple[int, int]  # the start and end of a range of characters


@dataclass(frozen=True)
class MaskedChat:
    """A rendered chat, with the character spans to learn."""

    text: str
    spans: list[Span]  # the characters to learn, in order
    altered: set[str]  # what the template left out, as keys of `Rendered.altered`
    not_learned: list[Span]  # the assistant's turns that are not to be learned
    images: tuple[Image, ...] = ()  # the text has the template's marker for each

    def learn_everything(self) -> "MaskedChat":
        """Return the same chat with all of its text to be learned, except the turns in `not_learned`."""
        starts = [0, *(end for _, end in self.not_learned)]
        ends = [*(start for start, _ in self.not_learned), len(self.text)]
        return replace(self, spans=[(start, end) for start, end in zip(starts, ends, strict=True) if start < end])

    def loss_mask(self, encoding: Any) -> NDArray[np.bool_]:
        """Return a mask [T] that is true for the tokens of `encoding` that overlap one of `spans`.

        Bisecting costs far less than fetching every token's offsets.
        """
        tokens = range(len(encoding))
        loss_mask = np.zeros(len(tokens), dtype=np.bool_)
        last = 1  # nothing predicts the first token
        for start, end in self.spans:
            first = bisect_right(tokens, start, last, key=lambda token: encoding.token_to_chars(token)[1])
            last = bisect_left(tokens, end, first, key=lambda token: encoding.token_to_chars(token)[0])
            loss_mask[first:last] = True
        return loss_mask


class TurnFinder:
    """Finds the assistant's turns in chats, under one template.

    The constructor raises UnusableChatError if that fails even for a plain chat.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._boundaries = Boundaries(template)
        self.end_of_turn = self._boundaries.end_of_turn
        self.stop_tokens = StopTokens()  # empty while the probe chats are masked
        roles = ("user", "assistant") * 3
        probe = self.mask(Chat(tuple(Message(role, f"Probe{role}{index}") for index, role in enumerate(roles))))
        if probe.altered:
            raise UnusableChatError("template_drops_reply", "the template leaves out assistant turns")
        self.stop_tokens = self._find_stop_tokens()

    def mask(self, chat: Chat) -> MaskedChat:
        """Render a chat, and find the spans to learn. Raises UnusableChatError if they cannot be found reliably."""
        messages = chat.messages
        altered = {"template_drops_tools"} if self._template.drops_tools(chat) else set()
        if not self._template.writes_tool_calls and any(message.tool_calls for message in messages):
            raise UnusableChatError(
                "template_drops_tool_calls",
                "the template does not write tool calls; give one that does with --chat-template",
            )
        turns = assistant_turns(messages)
        text = self._template.render(messages, chat.tools)
        if not turns:
            render_checked(self._template, chat, range(len(messages)))
            return MaskedChat(text, [], altered, [])
        gaps = self._gaps(chat, turns, text)
        spans = [self._turn_spans(chat, turn, text, gap) for turn, gap in zip(turns, gaps, strict=True)]
        if chat.images:
            text, spans = _moved_to(self._template.render(messages, chat.tools, with_images=True), text, spans)
        if turns[-1].stop == len(messages) and (closed := self._boundaries.closed(text, messages[-1])) != text:
            text, spans[-1][-1] = closed, (spans[-1][-1][0], len(closed))

        turn_texts = ["".join(text[start:end] for start, end in turn_spans) for turn_spans in spans]
        kept: list[Span] = []
        not_learned: list[Span] = []
        for index, turn in enumerate(turns):
            replies = messages[turn.start : turn.stop]
            learn_flags = [reply.learn for reply in replies]
            if all(reply.blank for reply in replies):
                altered |= {"blank_turn_not_learned"} if any(learn_flags) else set()
                not_learned += spans[index]
                continue
            next_turn_text = turn_texts[index + 1] if index + 1 < len(turns) else ""
            left_out = _check_replies_written(replies, turn_texts[index], next_turn_text)
            # An unlearned turn also loses its reasoning at inference time, so that is not counted.
            altered |= left_out if any(learn_flags) else left_out - {"template_drops_reasoning"}
            if len(set(learn_flags)) > 1 and len(spans[index]) != len(replies):
                raise _unmaskable("the template joins assistant messages of which only some are to be learned")
            for span, learn in zip(spans[index], learn_flags, strict=False):
                if learn:
                    kept.append(self._generated(text, span, replies))
                else:
                    not_learned.append(span)
        return MaskedChat(text, kept, altered, not_learned, tuple(chat.images))

    def _find_stop_tokens(self) -> StopTokens:
        """Mask each probe chat that the template can render, and classify the tokens in its turns."""
        chats = []
        for chat in PROBE_CHATS:
            with suppress(UnusableChatError):
                chats.append(self.mask(chat))
        turns = [chat.text[start:end] for chat in chats for start, end in chat.spans]
        found = StopTokens.of(self._template, turns, [chat.text for chat in chats])
        return replace(found, speakers=frozenset({self._boundaries.speakers_tag} - {""}))

    def _generated(self, text: str, span: Span, replies: Sequence[Message]) -> Span:
        """Narrow a span to what a model generates. Raises UnusableChatError if the model would stop within it."""
        start, end = span
        empty = self._boundaries.empty_reasoning
        # Learning a block that the template adds would teach the model never to reason. A row's own block is learned.
        if (block := empty.match(text, start, end)) and not any(empty.match(reply.content) for reply in replies):
            start = block.end()
        for token in self.stop_tokens.inner.intersection(self.stop_tokens.stops):
            quoted = sum((reply.content + reply.reasoning).count(token) for reply in replies)
            if text.count(token, start, end - 1) > quoted:
                raise _unmaskable(f"the template writes {token} inside this reply, and a model stops there")
        # Here the template replaced the model's stop token with another. Learning that would teach it not to stop.
        false_stop = next((token for token in self.stop_tokens.never_stops if text.endswith(token, start, end)), "")
        return start, end - len(false_stop)

    def _gaps(self, chat: Chat, turns: Sequence[range], text: str) -> list[Span]:
        """For each assistant turn, return the span between the texts of the messages before and after it."""
        marked = list(chat.messages)
        for turn in turns:
            if not _opens_chat(chat.messages, turn):
                marked[turn.start - 1] = _mark_end(marked[turn.start - 1])
            if turn.stop < len(marked):
                marked[turn.stop] = _mark_start(marked[turn.stop])
        unmarked = [index for index, message in enumerate(chat.messages) if marked[index] is message]
        segments = render_checked(self._template, replace(chat, messages=tuple(marked)), unmarked).split(_MARKER)
        if "".join(segments) != text:
            # A numbered marker can disturb a switch in a system turn, such as "/no_think". So try without those.
            segments = self._template.render(marked, chat.tools).split(_MARKER)
        if "".join(segments) != text:
            raise _unmaskable("the template treats a message differently according to its text")

        edges = [0] if _opens_chat(chat.messages, turns[0]) else []
        edges += accumulate(len(segment) for segment in segments[:-1])  # where each marker was
        if turns[-1].stop == len(marked):
            edges.append(len(text))
        if len(edges) != 2 * len(turns):
            raise UnusableChatError("template_drops_message", "the template leaves out or repeats a message")
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _turn_spans(self, chat: Chat, turn: range, text: str, gap: Span) -> list[Span]:
        """Return the spans of one turn: one for each of its messages, or fewer if the template joins them."""
        start = self._turn_start(chat, turn, text, gap)
        end = self._turn_end(chat, turn, text, (start, gap[1]))
        spans = []
        for _ in turn[1:]:  # several assistant messages in a row: the headers between them are not learned
            prefix = self._boundaries.assistant_prefix("assistant")
            end_of_turn = self._boundaries.end_of_turn.lstrip()
            header_at = text.find(prefix.header, start, end)
            if prefix.header and header_at >= 0:
                spans.append((start, header_at + (len(end_of_turn) if prefix.header.startswith(end_of_turn) else 0)))
                start = _after_prompt(text, header_at, prefix)
        return [*spans, (start, start + len(text[start:end].rstrip()))]

    def _turn_start(self, chat: Chat, turn: range, text: str, gap: Span) -> int:
        """Return where the assistant's first character lies within the gap."""
        if _opens_chat(chat.messages, turn):
            return self._opening_turn_start(chat, turn, text)
        prefix = self._boundaries.assistant_prefix(chat.messages[turn.start - 1].role)
        header_at = text.find(prefix.header, *gap)
        if header_at < 0:
            raise _unmaskable("an assistant turn does not start as the template's others do")
        return _after_prompt(text, header_at, prefix)

    def _turn_end(self, chat: Chat, turn: range, text: str, gap: Span) -> int:
        """Return where the turn ends within the gap, its end-of-turn token included."""
        if turn.stop == len(chat.messages):
            return len(text.removesuffix(self._boundaries.trailer))
        message_prefix = self._boundaries.message_prefix(chat.messages[turn.stop].role)
        end = text.rfind(message_prefix, *gap)
        if end < 0:
            raise _unmaskable("an assistant turn does not end as the template's others do")
        is_result = chat.messages[turn.stop].role == "tool"
        if is_result and (stop := self._boundaries.stop_after_call(text, end)) > end:
            return stop
        if chat.messages[turn.stop - 1].tool_calls and (message_prefix or is_result):
            return end  # a call may have an end-of-turn token of its own
        # A template may put settings of its own before a message.
        end_of_turn_at = text.rfind(self._boundaries.end_of_turn, gap[0], end)
        return end if end_of_turn_at < 0 else end_of_turn_at + len(self._boundaries.end_of_turn)

    def _opening_turn_start(self, chat: Chat, turn: range, text: str) -> int:
        """Return the start of an assistant turn that comes before any user message.

        Templates put tools and preambles before such a turn, so this renders the chat with a marker as the reply.
        """
        stand_in = [*chat.messages[: turn.start], Message("assistant", _MARKER)]
        before, found, _ = self._template.render(stand_in, chat.tools).partition(_MARKER)
        shared = before if text.startswith(before) else common_prefix(before, text)
        if not found or not self._boundaries.before_last_reply.endswith(before[len(shared) :]):
            raise _unmaskable("the template gives no sign of where the first assistant turn starts")
        return len(shared)


def render_checked(
    template: ChatTemplate, chat: Chat, indexes: Sequence[int], *, generation_prompt: bool = False
) -> str:
    """Render a chat, and raise UnusableChatError if the template leaves out one of the messages at `indexes`.

    Each gets a numbered marker, which is removed from the result. Blank messages and the assistant's are not
    checked.
    """
    messages = list(chat.messages)
    wanted = [index for index in indexes if messages[index].role != "assistant" and messages[index].content.strip()]
    for index in wanted:
        messages[index] = _mark_end(messages[index], _NUMBERED_MARKER.format(index))
    parts = _ANY_NUMBERED_MARKER.split(template.render(messages, chat.tools, generation_prompt=generation_prompt))
    written = set(parts[1::2])  # the split alternates between text and the numbers of markers
    for index in wanted:
        if str(index) not in written:
            raise UnusableChatError(
                "template_drops_message", f"the template leaves out message {index + 1} ({messages[index].role})"
            )
    return "".join(parts[::2])


def assistant_turns(messages: Sequence[Message]) -> list[range]:
    """Return the indexes of the messages in each assistant turn."""
    turns = []
    for is_reply, group in groupby(range(len(messages)), key=lambda index: messages[index].role == "assistant"):
        if is_reply:
            indexes = list(group)
            turns.append(range(indexes[0], indexes[-1] + 1))
    return turns


def ending_with_turn(chat: Chat, turn: range) -> Chat:
    """Return the chat as it was when this turn was written, with only that turn to be learned."""
    return replace(chat, messages=(*as_context(chat.messages[: turn.start]), *chat.messages[turn.start : turn.stop]))


def _moved_to(text: str, plain: str, spans: list[list[Span]]) -> tuple[str, list[list[Span]]]:
    """Find the spans of a chat's `plain` text in the `text` that has its images. Returns `text` with its spans.

    Templates treat the edges of a message differently when an image stands there, so turns are found in the plain
    text. The two texts differ only around the images, so a reply is the same occurrence of the same words in both.
    """

    def moved(start: int, end: int) -> Span:
        pattern = re.compile(f"(?={re.escape(plain[start:end])})")
        before, after = ([match.start() for match in pattern.finditer(each)] for each in (plain, text))
        if start == end:
            return 0, 0
        if len(before) != len(after):
            raise _unmaskable("the template writes a reply differently after an image")
        return (at := after[before.index(start)]), at + end - start

    return text, [[moved(*span) for span in turn] for turn in spans]


def _opens_chat(messages: Sequence[Message], turn: range) -> bool:
    """Whether only system and developer messages come before this turn."""
    return all(messages[index].role in ("system", "developer") for index in range(turn.start))


def _mark_start(message: Message) -> Message:
    """Put a marker at the start of a message's text, after any white space and `<tool_response>` tag."""
    leading = _LEADING.match(message.content)
    return _insert_marker(message, leading.end() if leading else 0)


def _mark_end(message: Message, marker: str = _MARKER) -> Message:
    """Put a marker at the end of a message's text, before any `</tool_response>` tag and white space."""
    return _insert_marker(message, len(message.content.rstrip().removesuffix(_RESULT_END)), marker)


def _insert_marker(message: Message, position: int, marker: str = _MARKER) -> Message:
    return replace(message, content=message.content[:position] + marker + message.content[position:])


def _after_prompt(text: str, header_at: int, prefix: AssistantPrefix) -> int:
    """Return where the generation prompt at `header_at` ends. The model is given that text, so it is not learned."""
    if text.startswith(prefix.generation_prompt, header_at):
        return header_at + len(prefix.generation_prompt)
    given = common_prefix(prefix.generation_prompt, text[header_at : header_at + len(prefix.generation_prompt)])
    return header_at + max(len(given), len(prefix.header))


def _check_replies_written(replies: Sequence[Message], turn_text: str, next_turn_text: str) -> set[str]:
    """Check that a turn's text holds its messages, and return `altered` keys for what was left out.

    Raises UnusableChatError if a reply's text or a tool call is missing. Some templates write the text that accompanies
    a call after the tool's result, so the next turn's text is searched too.
    """
    altered = set()
    names = Counter(call.name for reply in replies for call in reply.tool_calls)
    written = []
    for reply in replies:
        inline_reasoning, _, answer = reply.content.rpartition("</think>")
        inline_reasoning = inline_reasoning.rpartition("<think>")[2]
        for part in (reply.reasoning.strip(), inline_reasoning.strip()):
            if part in turn_text:
                written.append(part)
            else:
                altered.add("template_drops_reasoning")
        if (answer := answer.strip()) in turn_text:
            written.append(answer)
        elif not reply.tool_calls:
            raise UnusableChatError("template_drops_reply", "the template leaves out or rewrites an assistant's text")
        elif answer not in next_turn_text:
            altered.add("template_drops_text_beside_tool_calls")
    for name, calls in names.items():  # a tool's name must appear once for each call, beside its mentions in the text
        if turn_text.count(name) < calls + sum(part.count(name) for part in written):
            raise UnusableChatError("template_drops_tool_calls", f"the template leaves out a call to {name!r}")
    return altered


def _unmaskable(detail: str) -> UnusableChatError:
    return UnusableChatError("template_cannot_be_masked", detail)
