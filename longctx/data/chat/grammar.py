"""How a template opens and closes the assistant's turns, found by rendering small conversations."""

import re
from collections.abc import Collection, Iterable

from longctx.data.chat.reasoning import WELL_KNOWN, ThinkTags
from longctx.data.chat.template import ANSWER, ARGUMENT, CALL, QUESTION, RESULT, Setting, Template
from longctx.data.rows.types import Message
from longctx.errors import UserError

# What looks like a token counts as one when text is cut, since a template may be used with another model's tokenizer.
_LIKE_A_TOKEN = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"
_LONGEST_TOKEN = 64
_CALL_TAGS = ("<tool_call>", "</tool_call>")  # which a system prompt may teach where the template knows no tools


class Grammar:
    """`declared_stops` are the tokens at which the model's own settings end a generation."""

    def __init__(self, template: Template, declared_stops: Collection[str]) -> None:
        self._template, self._declared = template, any_of(declared_stops)
        self.tokens = {token.content for token in template.tokenizer.added_tokens_decoder.values()}
        # Some tokenizers add runs of white space, or single characters, which are no markup.
        markup = [token for token in self.tokens if len(token.strip()) > 1 and token in template.source]
        self._real = any_of([*markup, *declared_stops, *template.tokenizer.all_special_tokens])
        self._atoms = re.compile(f"{self._real.pattern}|{_LIKE_A_TOKEN}")
        self.think = ThinkTags.of(template)
        self.knows_reasoning = bool(self.think or template.reasoning_keys)

        turns = [QUESTION, ANSWER, Message("user", "zqLaterQuestion"), Message("assistant", "zqLaterAnswer")]
        gaps = re.split("|".join(turn.content for turn in turns), template.render(turns, template.plain))
        if len(gaps) != 5:
            raise UserError("the chat template does not show each message of a conversation once")
        _, before_answer, after_answer, _, at_the_end = gaps
        bare, prompt = (self._after_question(template.plain, prompt) for prompt in (False, True))
        always_prompts = prompt == bare and bool(bare.strip()) and at_the_end.endswith(bare)

        self.leaves_last_turn_open = not at_the_end.strip()
        self.end_of_turn, self.end_of_last_turn = self._find_ends(after_answer, at_the_end, always_prompts)
        if self.leaves_last_turn_open and self.end_of_turn in declared_stops:  # as GLM, which stops at <|user|>
            self.end_of_last_turn = self.end_of_turn
        self.end_of_call = self._find_end_of_call()
        self.handover = None if self._separates_calls(self.end_of_call) else self.end_of_call
        self.stops = [stop for stop in (self.end_of_last_turn, self.end_of_turn, self.handover) if stop]
        self.stop_pattern = any_of([*self.stops, *declared_stops])
        self.header = self._find_header(before_answer, bare, prompt)
        self.turn_tokens, self.written_tokens = self._find_tokens(gaps, declared_stops)

    def shared_start(self, one: str, other: str) -> str:
        """Return the longest start that two texts share, without cutting a token in two."""
        length = next(
            (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
        )
        for text in (one, other):
            nearby = self._atoms.finditer(text, max(length - _LONGEST_TOKEN, 0), length + _LONGEST_TOKEN)
            length = next((atom.start() for atom in nearby if atom.start() < length < atom.end()), length)
        return one[:length]

    def prefill(self, setting: Setting) -> str:
        """Return what the generation prompt holds after the assistant's header, such as `<think>`."""
        return self._after_question(setting, prompt=True).partition(self.header)[2] if self.header else ""

    def missing_stop(self, after_call: bool) -> str:
        """Return what to end a conversation with whose last turn the template has left open."""
        own = self.end_of_last_turn if self.leaves_last_turn_open else None
        return (self.handover if after_call else None) or own or self._template.tokenizer.eos_token or ""

    def ends_generation(self, stop: str) -> bool:
        """Return whether generation may stop at this. GPT-OSS ends earlier turns as it ends its reasoning."""
        thinking = Message("assistant", ANSWER.content, "zqReasoning")
        return stop not in _between(self._template.probe(QUESTION, thinking), "zqReasoning", ANSWER.content)

    def _after_question(self, setting: Setting, prompt: bool) -> str:
        return self._template.probe(QUESTION, setting=setting, prompt=prompt).partition(QUESTION.content)[2]

    def _find_ends(self, after_answer: str, at_the_end: str, always_prompts: bool) -> tuple[str | None, str | None]:
        """Return what ends an earlier turn and what ends the last one."""
        shared = self.shared_start(after_answer, at_the_end).strip()
        if not shared:  # the two differ, or the next message's header is all that ends a turn
            atoms = self._real if self.leaves_last_turn_open else self._atoms
            return _first(atoms, after_answer), _first(self._declared, at_the_end) or _first(atoms, at_the_end)
        found = self._atoms.findall(shared)
        if always_prompts and found:
            end = _first(self._declared, shared) or found[0]
        else:
            end = _first(self._declared, shared) or (found[-1] if found and shared.endswith(found[-1]) else shared)
        return end, end

    def _find_end_of_call(self) -> str | None:
        """Return the token that follows the model's tool calls, if that is not its usual end of turn."""
        before_result = _between(self._template.probe_with_tools(QUESTION, CALL, RESULT), ARGUMENT, RESULT.content)
        at_the_end = self._template.probe_with_tools(QUESTION, CALL).partition(ARGUMENT)[2]
        ends = [end for end in (self.end_of_turn, self.end_of_last_turn) if end]
        if stop := _first(re.compile(f"{any_of(ends).pattern}|{self._declared.pattern}"), before_result or at_the_end):
            return None if stop in ends else stop
        shared = self.shared_start(before_result or at_the_end, at_the_end)
        if self.leaves_last_turn_open:
            return _first(self._real, before_result[len(shared) :])
        return next(reversed(self._atoms.findall(shared)), None)

    def _separates_calls(self, token: str | None) -> bool:
        """Return whether the model goes on to its next call after this token, which then hands nothing over."""
        second = CALL.calls[0]._replace(arguments={"x": "zqOtherArgument"}, id="jklmnopqr")
        text = self._template.probe_with_tools(QUESTION, Message("assistant", calls=(*CALL.calls, second)))
        return token is not None and token in _between(text, ARGUMENT, "zqOtherArgument")

    def _find_header(self, before_answer: str, bare: str, prompt: str) -> str:
        opening = before_answer.rstrip(" ") if prompt == bare else self.shared_start(prompt, before_answer)
        header = opening[len(self.shared_start(opening, bare)) :]  # without the end of the user's turn
        if not header.strip():
            header = self.stop_pattern.split(opening)[-1]
        if self.think:
            header = re.split(self.think.either, header)[0]
        return header if header.strip() else ""

    def _find_tokens(self, gaps: list[str], declared_stops: Collection[str]) -> tuple[set[str], set[str]]:
        """Return the tokens that frame messages, and the other tokens that the model writes within its turns."""
        template = self._template
        system = template.probe(Message("system", "zqSystem"), QUESTION, setting=Setting())
        chain = template.probe_with_tools(QUESTION, CALL, RESULT, ANSWER).partition(QUESTION.content)[2]
        stop = self.stop_pattern.search(chain, max(chain.find(ARGUMENT), 0))
        call, after_call = (chain[: stop.start()], chain[stop.start() :]) if stop else ("", "")
        frames = set(self._real.findall("\n".join([system or gaps[0], *gaps[1:], after_call])))
        pairs = [*WELL_KNOWN, *filter(None, [self.think])]
        thinking = {token for token in self.tokens if any(tags.includes(token) for tags in pairs)}
        named = {getattr(template.tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk")} - {None}
        turn_tokens = (frames - thinking) | named | {*self.stops, *declared_stops}
        return turn_tokens, {*self._real.findall(call), *thinking, *_CALL_TAGS} - turn_tokens


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the strings, and the longest where several start at one place."""
    longest_first = sorted(set(filter(None, strings)), key=lambda string: (-len(string), string))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _first(pattern: re.Pattern[str], text: str) -> str | None:
    return match[0] if (match := pattern.search(text)) else None


def _between(text: str, before: str, after: str) -> str:
    gap, found, _ = text.partition(before)[2].partition(after)
    return gap if found else ""
