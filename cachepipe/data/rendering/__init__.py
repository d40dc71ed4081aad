"""Rows to tokens. `Renderer` turns rows into documents: token ids, a loss mask and a split.

For every row:

    renderer.py      filters, tokenises and truncates rows, and counts what was dropped or altered
    context.py       adds context that only the teacher sees
    split.py         assigns each row to train or eval

For chats:

    template_set.py  loads and checks a tokenizer's templates, and chooses one for each chat
    template.py      renders a chat as text with one template, in the message format that the template expects
    boundaries.py    probes a template to find what it writes before and after an assistant turn
    turns.py         uses the boundaries to find the assistant's turns in a chat's text, and builds the loss mask
    image_spans.py   expands the marker of each image into the tokens of a model's processor
    stops.py         finds the tokens that end a reply, and strips duplicates of them from the data
    replies.py       parses a generated reply back into reasoning, text and tool calls
"""
