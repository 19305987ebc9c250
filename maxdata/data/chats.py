"""Recognises chats and instructions by their fields, and brings them all to one form."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping, Sized
from typing import Any

from maxdata.data.extraction import Chat, Extractor, Unusable, as_text, excerpt, unusable
from maxdata.data.formats import IdsInPlace
from maxdata.data.formats.chat_fields import CONTEXT, SETTING, SHAPES, TEXT, chat_columns, shapes_among
from maxdata.data.formats.records import MAX_RECORD_BYTES, TOO_LARGE

Message = dict[str, Any]
Field = tuple[str, Any]  # Name and value.

_NAMES_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"),
    "tool": ("tool", "function", "function_response", "observation", "ipython"),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLES.items() for name in names}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class ChatExtractor(Extractor):
    """For use_sft. What is no chat is plain text, as it would be without."""

    use_sft = True

    def _content(self, record: Mapping[str, Any] | str | IdsInPlace) -> str | Chat:
        if not isinstance(record, Mapping):
            return self._text(record)
        names = chat_columns(self.columns, record)
        present = {name: record[name] for name in names if record.get(name) is not None}
        if self.columns != TEXT:
            fields = [(str(name), value) for name, value in self._values(record)]
            if len(fields) == 1 and self.columns not in SHAPES and not holds_messages(*fields[0]):
                return self._text(record)
        elif not (fields := _recognise(present)):
            if names != TEXT and "text" not in present:
                raise unusable(None, f"has null in {', '.join(n for n in names if n not in present)}", "wrong_type")
            return self._text(record)
        used = dict(fields)
        setting = {name: present[name] for name in SETTING if name not in used and _is_filled(present.get(name))}
        return _chat(fields, setting)


def _is_filled(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def _recognise(record: Mapping[str, Any]) -> list[Field]:
    """Tables have empty cells for what a row lacks, so the shape that is filled best counts."""

    def filled(shape: tuple[str, ...]) -> float:
        return sum(_is_filled(record[name]) for name in shape) / len(shape)

    shape = max(shapes_among(record), key=filled, default=())
    if not shape or (not filled(shape) and "text" in record):
        return []
    fields = [(name, record[name]) for name in shape]
    return [("instruction", instruction_of(record)), fields[1]] if shape[0] == "instruction" else fields


def instruction_of(record: Mapping[str, Any]) -> str:
    parts = [as_text(name, record[name]) for name in ("instruction", *CONTEXT) if _is_filled(record.get(name))]
    return "\n\n".join(filter(str.strip, parts))


def _chat(fields: list[Field], setting: Mapping[str, Any]) -> Chat:
    prompt: list[Message] = []
    if len(fields) == 1:
        completion = as_messages(*fields[0])
    else:
        # The answer to a plain prompt is text, even if it reads like messages.
        is_listed = holds_messages(*fields[0])
        has_turns = isinstance(fields[1][1], list) or (is_listed and holds_messages(*fields[1]))
        prompt = as_messages(*fields[0]) if is_listed else [{"role": "user", "content": as_text(*fields[0])}]
        completion = as_messages(*fields[1]) if has_turns else [{"role": "assistant", "content": as_text(*fields[1])}]
    answers = [message for message in completion if message["role"] == "assistant"]
    if not answers:
        raise unusable(fields[-1][0], "has no assistant turn, so there is nothing to learn from it", "no_answer")
    if not any(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
        raise unusable(fields[-1][0], "has only empty answers, so there is nothing to learn from it", "empty_answer")
    if "system" in setting and (prompt or completion)[0]["role"] != "system":
        prompt.insert(0, {"role": "system", "content": as_text("system", setting["system"])})
    tools = as_list("tools", setting["tools"]) if "tools" in setting else []
    try:
        text = json.dumps([prompt + completion, tools, len(answers)], ensure_ascii=False, default=str)
    except (RecursionError, TypeError, ValueError) as error:
        raise unusable(None, f"has fields that JSON cannot hold ({error})", "wrong_type") from None
    if len(text) > MAX_RECORD_BYTES:
        raise Unusable(TOO_LARGE)
    return Chat(text)


def holds_messages(column: str, value: Any) -> bool:
    if isinstance(value, str | bytes):
        return bool(_MESSAGES_AS_TEXT.match(as_text(column, value)))
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value[:1])


def as_list(column: str, value: Any) -> list[Any]:
    """Formats without lists hold them as JSON text."""
    if isinstance(value, str | bytes):
        try:
            value = json.loads(as_text(column, value) or "[]", strict=False)
        except (ValueError, RecursionError) as error:
            reason = f"holds {excerpt(value)}, which is not JSON ({error}); write it with json.dumps"
            raise unusable(column, reason, "wrong_type") from None
    if not isinstance(value, list):
        raise unusable(column, f"holds {excerpt(value)}, not a list", "wrong_type")
    return value


def as_messages(column: str, value: Any) -> list[Message]:
    return [_message(f"{column}.{number}", turn) for number, turn in enumerate(as_list(column, value))]


def _message(place: str, turn: Any) -> Message:
    fields = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, Mapping) else {}
    role_key, content_key = ("role", "content") if "role" in fields else ("from", "value")
    if role_key not in fields:
        raise unusable(place, f"holds {excerpt(turn)}, not a message with role and content", "wrong_type")
    name = fields.pop(role_key)
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if not role:
        reason = f"has the unknown role {excerpt(name)}; use system, user, assistant or tool"
        raise unusable(place, reason, "unknown_role")
    if not _is_filled(fields.get("tool_calls")):  # Templates ask whether the field is there.
        fields.pop("tool_calls", None)
    content = fields.pop(content_key, "" if "tool_calls" in fields else None)
    if isinstance(content, list):
        with contextlib.suppress(KeyError, TypeError):  # Such as an image. The list is then refused as a whole.
            content = "".join(part if isinstance(part, str) else part["text"] for part in content)
    fields.pop("content", None)
    return {"role": role, "content": as_text(f"{place}.{content_key}", content), **fields}
