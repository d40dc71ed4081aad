"""Find the keys of a chat's messages that have no effect under its template."""

from dataclasses import replace

from cachepipe.data.rendering.template import ChatTemplate, UnusableChatError
from cachepipe.data.rows import MESSAGE_KEY, Chat, Message, is_filled, learn_flag


def unread_keys(chat: Chat, template: ChatTemplate, *, learns_everything: bool) -> set[str]:
    """Name the filled keys of messages that neither decide what is learned nor change the template's text."""
    unread, for_template = set(), set()
    for message in chat.messages:
        is_reply = message.role == "assistant"
        if not is_reply:
            unread.update(["weight"] if learns_everything and not message.learn else [])
            unread.update(["reasoning"] if message.reasoning.strip() else [])
        for key, value in message.extras.items():
            is_obeyed = learn_flag(key, value) == (message.learn if is_reply else learns_everything)
            if is_filled(value) and not is_obeyed and not _links_to_call(chat, message, key):
                for_template.add(key)
    unread.update(key for key in for_template if not _changes_text(chat, template, key))
    return {MESSAGE_KEY + key for key in unread}


def _links_to_call(chat: Chat, message: Message, key: str) -> bool:
    """Whether the key only repeats the name or the id of a call in the chat, for the message that answers it."""
    if message.role != "tool" or key not in ("name", "tool_call_id"):
        return False
    return any(message.extras[key] in (call.name, call.id) for each in chat.messages for call in each.tool_calls)


def _changes_text(chat: Chat, template: ChatTemplate, key: str) -> bool:
    """Whether the template writes the chat differently without this key. Most mention `name`, for tools only."""
    if key not in template.words:
        return False
    without = [
        replace(message, extras={name: value for name, value in message.extras.items() if name != key})
        for message in chat.messages
    ]
    try:
        return template.render(without, chat.tools) != template.render(chat.messages, chat.tools)
    except UnusableChatError:
        return True
