"""Which chat template a run uses: the tokenizer's or the user's file, and the arguments that it is given."""

import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from jinja2 import TemplateSyntaxError

from cachepipe.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def install_template(tokenizer: "PreTrainedTokenizerBase", path: str) -> None:
    """Put the file's template on the tokenizer, so that the copies saved with a cache and a student carry it."""
    try:
        source = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the chat template {path:.200}: {error.strerror}. Give a Jinja file.") from None
    except UnicodeDecodeError:
        raise InputError(f"The chat template {path} is not UTF-8 text. Save it as UTF-8.") from None
    if not re.search(r"\bmessages\b", source):
        raise InputError(f"The chat template {path} never reads `messages`. Give a Jinja file that writes them.")
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], chat_template=source, tokenize=False)
    except TemplateSyntaxError as error:
        cause = str(error.message).rstrip(".")
        raise InputError(f"{path}:{error.lineno}: not valid Jinja ({cause}). Correct the template.") from None
    except Exception:  # it compiled, and a template may refuse any one chat
        pass
    tokenizer.chat_template = source


def named_templates(tokenizer: "PreTrainedTokenizerBase") -> dict[str, str]:
    """Some tokenizers have a `tool_use` template beside the `default` one."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        return templates
    return {"default": templates} if templates else {}


def check_arguments(tokenizer: "PreTrainedTokenizerBase", arguments: Mapping[str, object]) -> None:
    """Jinja ignores a variable that nothing reads, so a misspelt one would pass without a word."""
    ours = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    words = set(re.findall(r"\w+", " ".join(named_templates(tokenizer).values())))
    for name in arguments:
        if name in ours:
            raise InputError(f"data.template_kwargs.{name} cannot be set: rendering decides it. Leave it out.")
        if name not in words:
            raise InputError(f"data.template_kwargs.{name}: the chat template never reads it. Correct or remove it.")


def template_fingerprint(tokenizer: "PreTrainedTokenizerBase") -> str | None:
    if not tokenizer.chat_template:
        return None
    identity = json.dumps([tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(identity.encode())
