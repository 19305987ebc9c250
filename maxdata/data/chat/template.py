"""Turns a chat into the ids that Transformers gives it, and tells which of them the assistant wrote."""

import hashlib
import itertools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from maxdata.config import DataConfig
from maxdata.data.chat.rendering import ChatError, Messages, Renderer, shared_length
from maxdata.data.tokenizers.base import ByteTokenizer, Tokenizer
from maxdata.data.tokenizers.descriptions import GUARD
from maxdata.data.tokenizers.settings import TOOL_TEMPLATE_FILE, Settings
from maxdata.errors import ConfigError
from maxdata.log import logger
from maxdata.storage import locate

__all__ = ["ChatError", "ChatTemplate", "find_template", "load_chat_template"]

# The prompt stops before the space, which most tokenizers join to the next word.
_DEFAULT = """\
{{- bos_token if bos_token and bos_token != eos_token else '' }}
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ': ' + message.content | default('') }}
    {%- if message.tool_calls %}{{ ('\\n' if message.content else '') + message.tool_calls | tojson }}{% endif %}
    {{- eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""
_VERSION = 1  # Of the rules for ids and masks.
_CONTEXT_CHARACTERS = 32


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, text: str, tool_text: str | None = None, is_default: bool = False) -> None:
        """`tool_text` takes the place of `text` for chats with tools."""
        self.text, self.tool_text, self.is_default, self._tokenizer = text, tool_text, is_default, tokenizer
        self._pipeline = pipeline = tokenizer.pipeline
        self._renderer = Renderer(text, pipeline.names, pipeline.special)
        self.digest = hashlib.sha256(json.dumps([_VERSION, text, tool_text, pipeline.digest]).encode()).hexdigest()
        self.end_of_turn = self._renderer.end_of_turn
        ends = (self.end_of_turn, pipeline.names.get("eos_token"))
        self.end_of_turn_ids = frozenset(pipeline.ids[name] for name in ends if name)
        self._tool_renderer = Renderer(tool_text, pipeline.names, pipeline.special, []) if tool_text else self._renderer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tokenizer, self.text, self.tool_text, self.is_default)

    def encode(self, messages: Messages, tools: list[Any] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each whether it is part of an assistant turn's text or its end-of-turn token."""
        renderer, messages, tools = self._prepare(messages, tools)
        text = renderer.render(messages, tools)
        places = [place for span in renderer.find_answers(messages, tools, text) for place in span]
        ids, counts = self._encode_and_count(text, places)
        mask = np.zeros(len(ids), bool)
        for start, stop in zip(counts[::2], counts[1::2], strict=True):
            mask[start:stop] = True
        return ids, mask

    def encode_prompt(self, messages: Messages, tools: list[Any] | None = None) -> np.ndarray:
        """The ids, with the header of the answer to come."""
        renderer, messages, tools = self._prepare(messages, tools)
        return self._encode_and_count(renderer.render(messages, tools, prompts=True), [])[0]

    def drops_system_message(self) -> bool:
        return self._renderer.drops_system_message()

    def _prepare(self, messages: Messages, tools: list[Any] | None) -> tuple[Renderer, Messages, list[Any] | None]:
        messages = [_as_transformers_passes_it(message) for message in messages]
        if not self._tokenizer.special_tokens_in_text:
            messages, tools = _map_texts(self._pipeline.guard, [messages, tools])
        return self._renderer if tools is None else self._tool_renderer, messages, tools

    def _encode_and_count(self, text: str, places: list[int]) -> tuple[np.ndarray, list[int]]:
        """The ids, and how many of them lie before each place. `tokenizers` 1.0 gives no offsets.

        The tokens from one place to the next are counted in a window round them, which keeps the time linear.
        """
        is_guarded, windows = GUARD in text, []
        for previous, place in itertools.pairwise([0, *places]):
            first = max(previous - _CONTEXT_CHARACTERS, 0)
            windows += [text[first:previous], text[first:place], text[first : place + _CONTEXT_CHARACTERS]]
        ids, *parts = (part.tolist() for part in self._pipeline.encode([text, *windows], is_guarded))
        counts = [0]
        for number, place in enumerate(places):
            to_previous, to_place, window = parts[3 * number : 3 * number + 3]
            between = window[self._count_within(to_previous, window) : self._count_within(to_place, window)]
            if between == ids[counts[-1] : counts[-1] + len(between)]:
                counts.append(counts[-1] + len(between))
            else:  # The window began or ended within a long word.
                counts.append(self._count_within(self._pipeline.encode([text[:place]], is_guarded)[0].tolist(), ids))
        return np.array(ids, np.int32), counts[1:]

    def _count_within(self, start: list[int], whole: list[int]) -> int:
        """How many ids of `whole` lie wholly within the text of `start`, which may end in other tokens."""
        if start == whole[: len(start)]:
            return len(start)
        count = shared_length(start, whole)
        decode, first = self._pipeline.decode, max(count - 4, 0)
        ending = decode(start[first:])
        while count < len(whole) and ending.startswith(decode(whole[first : count + 1])):
            count += 1
        return count


def load_chat_template(config: DataConfig, tokenizer: Tokenizer) -> ChatTemplate:
    origin, found = find_template(config, tokenizer.settings)
    if not found:
        if "eos_token" not in tokenizer.pipeline.names:
            raise ConfigError(f"{config.tokenizer_path} has no chat template, and no EOS for ours. Set chat_template.")
        text = _DEFAULT.replace("'Assistant:'", "'Assistant: '") if isinstance(tokenizer, ByteTokenizer) else _DEFAULT
        return ChatTemplate(tokenizer, text, is_default=True)
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    named = found if isinstance(found, dict) else {"default": found}
    if not isinstance(named.get("default"), str) or not isinstance(named.get("tool_use", ""), str):
        raise ConfigError(f"{origin} is neither a text nor a list with a template named default. Set chat_template.")
    try:
        template = ChatTemplate(tokenizer, named["default"], named.get("tool_use"))
    except SyntaxError as error:
        raise ConfigError(f"{origin} is not valid Jinja. Repair {error.msg}") from None
    except ChatError as error:
        raise ConfigError(
            f"{origin} fails on a chat of one question and one answer: {error}.\n"
            "Give a Jinja template that writes out `messages`, in chat_template or in a file at chat_template_path."
        ) from None
    if not template.end_of_turn:
        logger.warning(f"{origin} ends an answer with no special token of this tokenizer, so generating will not stop.")
    if config.use_sft and template.drops_system_message():
        logger.warning(f"{origin} leaves the system message out of a finished chat. To keep it, set chat_template.")
    return template


def find_template(config: DataConfig, settings: Settings) -> tuple[str, Any]:
    """Where the template comes from, and its text or its list of named texts."""
    if config.chat_template:
        return "chat_template", config.chat_template
    if path := config.chat_template_path:
        return f"chat_template_path={path}", _read_file(path)
    origin, files = f"The chat template of {config.tokenizer_path}", settings.files
    if "chat_template.jinja" in files:
        named = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}
        return origin, {name: files[file].decode(errors="replace") for name, file in named.items() if file in files}
    return origin, settings.values.get("chat_template") or settings.read("chat_template.json").get("chat_template")


def _read_file(path: str) -> Any:
    try:
        text = locate(path).read_bytes().decode("utf-8-sig")
        is_json = path.endswith(".json") or text.lstrip().removeprefix("{").lstrip().startswith('"')
        found = json.loads(text) if is_json else {"chat_template": text}
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read chat_template_path={path}: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(found, dict) or not found.get("chat_template"):
        raise ConfigError(f"chat_template_path={path} holds no template. Give Jinja, or JSON with a chat_template.")
    return found["chat_template"]


def _as_transformers_passes_it(message: dict[str, Any]) -> dict[str, Any]:
    """Without empty fields, which tables add, and with its reasoning under the names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_map_texts(change, key): _map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
