"""Puts each answer behind the prompt that the model will see at inference.

Most templates write a chat so that each answer already follows its prompt, and then one text serves them all. Others
write a turn differently once the chat has gone on, or end it with no token. Such an answer gets a text of its own.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from maxdata.data.chat.rendering import ChatError, Messages, Renderer, Span

_TRIED_AT_EACH_END = 8  # If these answers of a long chat fit its one text, the others are taken to. It saves time.


@dataclasses.dataclass
class Context:
    text: str
    answers: dict[int, Span]  # By message: those that this text trains.
    messages: int  # How many of them it holds.
    is_spliced: bool = False  # The prompt for its last message, and then that message from another rendering.
    adds_reasoning: bool = False  # The prompt opens it, and the template writes none.


class Contexts:
    def __init__(self, renderer: Renderer, messages: Messages, tools: list[Any] | None) -> None:
        self._renderer, self._messages, self._tools = renderer, messages, tools
        self._text = renderer.render(messages, tools)
        replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        self.spans = dict(zip(replies, renderer.find_answers(messages, tools, self._text), strict=True))

    def find(self, answers: Sequence[int], unwanted: Collection[int], tries_all: bool = False) -> list[Context]:
        """The whole chat's comes first, even if it trains no answer. An unwanted answer gets none of its own."""
        whole = Context(self._text, {}, len(self._messages))
        tried = answers if tries_all else [*answers[:_TRIED_AT_EACH_END], *answers[-_TRIED_AT_EACH_END:]]
        own = {number: self._own(number) for number in set(tried)}
        if all(self._text.startswith(context.text) for context in own.values()):
            spans = {number: own[number].answers[number] if number in own else self.spans[number] for number in answers}
            return [dataclasses.replace(whole, answers=spans)]
        found = [whole]
        for number in reversed(answers):
            context = own.get(number) or self._own(number)
            if longer := next((other for other in (whole, found[-1]) if other.text.startswith(context.text)), None):
                longer.answers |= context.answers
            elif number not in unwanted:
                found.append(context)
        return found

    def _own(self, number: int) -> Context:
        """It ends with the answer."""
        renderer, so_far = self._renderer, self._messages[: number + 1]
        text, (start, stop) = self._text, self.spans[number]
        if len(so_far) < len(self._messages):
            with contextlib.suppress(ChatError):  # The template may take only whole chats.
                ending_here = renderer.render(so_far, self._tools)
                if not (ending_here.startswith(text[:stop]) and text.endswith(renderer.ends, start, stop)):
                    text, (start, stop) = ending_here, renderer.find_answers(so_far, self._tools, ending_here)[-1]
        before, answer, prompt = text[:start], text[start:stop], ""
        if not answer.endswith(renderer.ends):
            answer += renderer.ends[0]
        with contextlib.suppress(ChatError):
            prompt = renderer.render(so_far[:-1], self._tools, prompts=True) if number else ""
        if is_spliced := not (before + answer).startswith(prompt.rstrip(" ")):
            before = renderer.before_answer(prompt, answer)
        if adds_reasoning := is_spliced and before.rstrip().endswith("<think>") and "</think>" not in answer:
            answer = f"{_reasoning(so_far[-1])}\n</think>\n\n{answer.lstrip()}"
        spans = {number: (len(before), len(before + answer))}
        return Context(before + answer, spans, len(so_far), is_spliced, adds_reasoning)


def _reasoning(message: dict[str, Any]) -> str:
    in_content = message.get("content", "").rpartition("</think>")[0].strip().removeprefix("<think>")
    return "\n".join(filter(None, [str(message.get("reasoning_content", "")).strip(), in_content.strip()]))
