"""The tags around a model's reasoning, and that reasoning as the model would write it."""

import re
from typing import NamedTuple

from longctx.data.chat.template import Template
from longctx.data.rows.types import Message, Span

_SPLIT_AT = re.compile(r"""(?:split|partition)\(\s*['"]([<\[][^'"\s]+[>\]])['"]""")


class ThinkTags(NamedTuple):
    opening: str
    closing: str
    spaces: tuple[str, str, str] = ("\n", "\n", "\n\n")  # after the opening, and before and after the closing

    @staticmethod
    def of(template: Template) -> "ThinkTags | None":
        """Return the tags that a template knows: a well-known pair, or the tag at which it cuts messages."""
        for tags in WELL_KNOWN:
            if tags.opening in template.source or tags.closing in template.source:
                return tags
        closing = next((tag for tag in _SPLIT_AT.findall(template.source) if "/" in tag or "end" in tag), None)
        return ThinkTags(re.sub("/|end_?(of_)?", "", closing), closing) if closing else None

    @property
    def either(self) -> str:
        return f"{re.escape(self.opening)}|{re.escape(self.closing)}"

    def includes(self, token: str) -> bool:
        return token in (self.opening, self.opening.removesuffix("thought"), self.closing)

    def split(self, content: str) -> tuple[Span, int] | None:
        """Return where the reasoning in a message's content lies, and where the answer starts."""
        end = content.find(self.closing)
        if end < 0:
            return None
        opened = content.lstrip().startswith(self.opening)  # a logged completion lacks what the prompt had
        return (content.index(self.opening) + len(self.opening) if opened else 0, end), end + len(self.closing)

    def apart(self, message: Message) -> tuple[str, int]:
        """Return the reasoning in a message's content, and where the answer's first word is."""
        if (found := self.split(message.content)) is None:
            return "", 0
        (start, end), answer = found
        return message.content[start:end], len(message.content) - len(message.content[answer:].lstrip())

    def empty_reasoning_at(self, text: str, place: int) -> Span:
        """Return the span of the tags that a template has written, with nothing between, on either side of a place."""
        opening, closing = re.escape(self.opening), re.escape(self.closing)
        before = re.compile(rf"({opening}\s*)?({closing}\s*)?\Z").search(text, max(place - 64, 0), place)
        after = re.compile(rf"\s*({opening}\s*)?{closing}\s*").match(text, place)
        return before.start() if before else place, after.end() if after else place

    def as_generated(self, message: Message, prefill: str) -> tuple[str, str]:
        """Return the start of a turn up to its answer: what the generation prompt holds, and what the model writes."""
        prefill = prefill if prefill.strip() == self.opening else ""
        if message.reasoning:
            after_opening, before_closing, after_closing = ("", "", "") if prefill == "<think>" else self.spaces
            thought = f"{after_opening}{message.reasoning.strip()}{before_closing}{self.closing}{after_closing}"
        else:
            (start, _), _ = self.split(message.content) or ((0, 0), 0)
            thought = message.content[start : self.apart(message)[1]]
        if not prefill:
            return "", self.opening + thought
        return prefill, thought.lstrip("\n") if prefill.endswith("\n") else thought


WELL_KNOWN = (
    ThinkTags("<think>", "</think>"),
    ThinkTags("<|channel>thought", "<channel|>", ("\n", "\n", "")),
    ThinkTags("[THINK]", "[/THINK]", ("", "", "")),
)
