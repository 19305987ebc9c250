"""Renders a chat template, and finds the answers in the text.

A second copy of the template marks what each pass of a loop writes for an assistant's message. The messages stay as
they are, so it does not matter what the template does to them, or what they say.
"""

import re
from collections.abc import Sequence
from typing import Any

Messages = list[dict[str, Any]]
Span = tuple[int, int]

_MARK = "\ufdd1{}{}\ufdee"
_MARKS = re.compile(_MARK.format(r"(\d+)", "([<>])"))
_SAMPLE = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Quite so"}]


class ChatError(ValueError):
    """The template refuses this chat, or its answers cannot be found."""


class _Answer(dict[str, Any]):
    _number: int  # The sandbox hides names like this from the template.


class Renderer:
    def __init__(
        self, source: str, names: dict[str, str], special: re.Pattern[str], tools: list[Any] | None = None
    ) -> None:
        """`names` holds bos_token and its like, `special` matches any special token, and `tools` is for a trial."""
        from maxdata.data.chat.sandbox import compile_template

        self._plain, self._marking, self._names = (
            compile_template(source),
            compile_template(source, _mark_answer),
            names,
        )
        self._header = self._footer = self.end_of_turn = ""
        self._study_sample(special, tools)

    def render(self, messages: Messages, tools: list[Any] | None, prompts: bool = False, marks: bool = False) -> str:
        try:
            return (self._marking if marks else self._plain).render(
                self._names, messages=messages, tools=tools, documents=None, add_generation_prompt=prompts
            )
        except Exception as error:  # A template can fail in any way that Python can.
            raise ChatError(f"the chat template refuses it: {' '.join(str(error).split())[:300].rstrip('.')}") from None

    def find_answers(self, messages: Messages, tools: list[Any] | None, text: str) -> list[Span]:
        """In the rendered `text`: each from the end of its header to the end of its end-of-turn token."""
        spans = []
        for start, stop in self._find_turns(messages, tools, text):
            turn = text[start:stop]
            before = turn.find(self._header)  # A first turn may follow BOS or a default system prompt.
            first = before + len(self._header) if before >= 0 else shared_length(turn, self._header)
            last = start + max(len(turn.removesuffix(self._footer).rstrip()), first)
            if self.end_of_turn and (end := text.rfind(self.end_of_turn, start + first, last)) >= 0:
                last = end + len(self.end_of_turn)
            elif self.end_of_turn and (after := re.compile(rf"\s*{re.escape(self.end_of_turn)}").match(text, last)):
                last = after.end()
            spans.append((start + first, last))
        return spans

    def drops_system_message(self) -> bool:
        """Some write it only into a chat's last turn, and then only if that is the user's."""
        try:
            return "Be brief." not in self.render([{"role": "system", "content": "Be brief."}, *_SAMPLE], None)
        except ChatError:
            return False

    def _find_turns(self, messages: Messages, tools: list[Any] | None, text: str) -> list[Span]:
        answers = [number for number, message in enumerate(messages) if message.get("role") == "assistant"]
        for in_loop in (True, False):  # Some templates pick their messages by index.
            marked = list(messages)
            for number in answers:
                marked[number] = (_for_loop if in_loop else _with_marked_content)(messages[number], number)
            parts = _MARKS.split(self.render(marked, tools, marks=in_loop))
            starts, turns, position = {}, {}, 0
            for before, number_text, side in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
                position += len(before)
                if side == "<":
                    starts[number_text] = position
                elif number_text in starts and (not in_loop or text[starts[number_text] : position].strip()):
                    turns[number_text] = starts[number_text], position
            if len(turns) == len(answers) and "".join(parts[::3]) == text:
                return sorted(turns.values())
        raise ChatError("an assistant turn cannot be found in what the chat template makes of it")

    def _study_sample(self, special: re.Pattern[str], tools: list[Any] | None) -> None:
        """Learns what the template writes before and after an answer."""
        try:
            messages, text = _SAMPLE, self.render(_SAMPLE, tools)
        except ChatError:
            messages = [{"role": "system", "content": "Be brief."}, *_SAMPLE]
            text = self.render(messages, tools)
        [(start, stop)] = self._find_turns(messages, tools, text)
        header, answer, footer = text[start:stop].partition(_SAMPLE[-1]["content"])
        if not answer:
            raise ChatError("the chat template leaves out the assistant's words")
        try:
            bare, prompt = (self.render(messages[:-1], tools, prompts) for prompts in (False, True))
        except ChatError:
            bare = prompt = ""
        # What the generation prompt leaves to the model belongs to the answer.
        is_prompted = prompt != bare and prompt.startswith(text[:start])
        self._header = header[: shared_length(header, prompt[start:])] if is_prompted else header.rstrip(" ")
        if end := special.search(text, stop - len(footer)):
            self.end_of_turn, self._footer = end[0], text[end.end() : stop]


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the start that they have in common."""
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _for_loop(message: dict[str, Any], number: int) -> _Answer:
    answer = _Answer(message)
    answer._number = number
    return answer


def _with_marked_content(message: dict[str, Any], number: int) -> dict[str, Any]:
    content = message.get("content", "")
    words = content.strip()  # The template may trim it.
    return message | {
        "content": content.replace(words, _MARK.format(number, "<") + words + _MARK.format(number, ">"), 1)
    }


def _mark_answer(item: Any, side: str) -> str:
    return _MARK.format(item._number, side) if isinstance(item, _Answer) else ""
