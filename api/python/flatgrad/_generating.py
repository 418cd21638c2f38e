"""Text from a language model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

Prompt = str | Iterable[Mapping[str, str]]
TextCallback = Callable[[str], object]


@dataclass(frozen=True)
class Generation:
    """What a model added to a prompt. str() gives the text."""

    text: str
    tokens: list[int] = field(repr=False)  # Without the stop token.
    end: str  # "stop_token", "max_tokens", "model_length", or "stopped" by the callback.
    prompt_tokens: int
    seed: int  # As the option, it draws the same tokens again.
    planning_seconds: float  # The time to the first token is the sum of these two.
    prompt_seconds: float
    tokens_per_second: float  # After the first.

    def __str__(self) -> str:
        return self.text


def _turn(index: int, message: object) -> list[str]:
    if isinstance(message, Mapping):
        role, content = message.get("role"), message.get("content")
        if isinstance(role, str) and isinstance(content, str):
            return [role, content]
    raise TypeError(
        f'message {index} must be a dict with a str for "role" and for "content". '
        "A prompt is one str, or the messages of one chat."
    )


def as_prompt(prompt: Prompt) -> str | list[str]:
    """A chat becomes its roles and contents, in turn."""
    if isinstance(prompt, str):
        return prompt
    return [text for index, message in enumerate(prompt) for text in _turn(index, message)]
