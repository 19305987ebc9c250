"""Finds the parts of a chat that a template leaves out.

Templates trim, escape and rearrange what they keep, and a lost word may stand elsewhere in the chat too. So a copy of
the chat gets a number of its own inside each text, and the numbers are looked for in what the template makes of that.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from maxdata.data.chat.contexts import Context
from maxdata.data.chat.rendering import Messages, Renderer
from maxdata.data.formats.chat_fields import REASONING

_TAG = "7390154826{:07d}"  # Digits survive every filter.
_TAGS = re.compile(_TAG.replace("{:07d}", r"(\d{7})"))
_OUTSIDE_MARKUP = re.compile(r"<[^<>\s]{1,200}>|(\S)")
_NEAR_THE_END = 256
_REASONING = "the reasoning"
_NAMES = {"system": "the system message", "user": "a user's message", "tool": "a tool's result"}


@dataclasses.dataclass(frozen=True)
class _Part:
    name: str
    message: int | None = None


class TaggedChat:
    def __init__(self, messages: Messages, tools: list[Any] | None, trained: Collection[int]) -> None:
        """The reasoning of an answer that is not `trained` may go, as it would at inference."""
        self._parts: list[_Part] = []
        self._messages = [self._message(n, message, n in trained) for n, message in enumerate(messages)]
        self._tools = tools and list(map(self._tool, tools))
        for message in self._messages:  # Some templates take them from there.
            if message.get("tools"):
                message["tools"] = json.dumps(self._tools) if isinstance(message["tools"], str) else self._tools

    def lost(self, renderer: Renderer, contexts: Iterable[Context]) -> list[str]:
        """The names of the parts that none of these holds."""
        missing = set(range(len(self._parts)))
        for context in contexts:
            messages = self._messages[: context.messages]
            found = _tags_in(renderer.render(messages, self._tools))
            if context.is_spliced:
                found = {tag for tag in found & missing if self._parts[tag].message == len(messages) - 1}
                found |= _tags_in(renderer.render(messages[:-1], self._tools, prompts=True))
            if context.adds_reasoning:
                found |= {tag for tag in missing if self._parts[tag] == _Part(_REASONING, len(messages) - 1)}
            missing -= found
        return list(dict.fromkeys(self._parts[tag].name for tag in sorted(missing)))

    def _message(self, number: int, message: dict[str, Any], is_trained: bool) -> dict[str, Any]:
        role, content, tagged = message["role"], message.get("content", ""), dict(message)
        thought, end, words = content.rpartition("</think>") if role == "assistant" else ("", "", content)
        reasoning = _Part(_REASONING, number)
        tagged["content"] = (self._text(thought, reasoning) if is_trained else thought) + end
        tagged["content"] += self._text(words, _Part(_NAMES.get(role, "an answer"), number))
        if is_trained and message.get(REASONING[0]):
            tagged |= dict.fromkeys(REASONING, self._value(message[REASONING[0]], reasoning))
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call, _Part("a tool call", number)) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: Any, part: _Part) -> Any:
        if not isinstance(call, dict):
            return self._value(call, part)
        if "function" in call:
            return call | {"function": self._call(call["function"], part)}
        return call | {key: self._value(call[key], part) for key in ("name", "arguments") if key in call}

    def _tool(self, tool: Any) -> Any:
        """Types stay as they are, since templates go by them."""
        part = _Part("the tool definitions")
        if not isinstance(tool, dict):
            return self._value(tool, part)
        if "function" in tool:
            return tool | {"function": self._tool(tool["function"])}
        tool = tool | {key: self._value(tool[key], part) for key in ("name", "description") if key in tool}
        if isinstance(schema := tool.get("parameters"), dict) and isinstance(schema.get("properties"), dict):
            properties = {self._text(name, part): kind for name, kind in schema["properties"].items()}
            tool["parameters"] = schema | {"properties": properties}
        return tool

    def _value(self, value: Any, part: _Part) -> Any:
        if isinstance(value, dict):
            return {self._text(key, part): self._value(item, part) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, part) for item in value]
        return self._text(value, part) if isinstance(value, str) else value

    def _text(self, text: str, part: _Part) -> str:
        """With a tag at each end, since a template may keep only one of them."""
        first = next((match.end() for match in _OUTSIDE_MARKUP.finditer(text) if match[1]), None)
        if first is None:
            return text
        last = len(text.rstrip())
        if text.endswith(">", 0, last):
            ending = _OUTSIDE_MARKUP.finditer(text, max(first, last - _NEAR_THE_END))
            last = max((match.end() for match in ending if match[1]), default=first)
        *pieces, rest = (text[start:stop] for start, stop in itertools.pairwise([0, first, last, None]))
        self._parts += [part, part]
        return "".join(piece + _TAG.format(tag) for tag, piece in enumerate(pieces, len(self._parts) - 2)) + rest


def _tags_in(text: str) -> set[int]:
    return set(map(int, _TAGS.findall(text)))
