"""A recipe on its way from what the user wrote to longctx's keys."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from longctx.errors import UserError
from longctx.recipe_files.values import Text


@dataclass
class Draft:
    """The keys so far, as text, with all that was found wrong or is worth saying. A flag overrides the file."""

    path: Path | None = None
    values: dict[str, Text] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)  # of the keys that the file gave, and no flag
    failed: set[str] = field(default_factory=set)  # keys whose value is unknown, because of a problem
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _problems: list[tuple[int, str]] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """Those of the file in the order of its lines, and then the others."""
        return [message for _, message in sorted(self._problems, key=lambda problem: (not problem[0], problem[0]))]

    def has(self, name: str) -> bool:
        return self.values.get(name) not in (None, "null", [])

    def overrides(self, name: str, other: str) -> bool:
        """Return whether a flag gave `name`, and the file gave `other`."""
        return name not in self.lines and other in self.lines

    def refuse(self, name: str, message: str) -> None:
        """Note a problem with a key, and remove the key."""
        line = self.lines.get(name, 0)
        self._problems.append((line, f"{self.path}, line {line}: {message}" if line else message))
        self.values.pop(name, None)
        self.failed.add(name)

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Note a `UserError` within as a problem with that key, and go on."""
        try:
            yield
        except UserError as error:
            self.refuse(name, str(error))

    def ignore(self, *names: str) -> None:
        """Remove keys that change nothing, and remember to tell the user."""
        for name in names:
            if name in self.values:
                del self.values[name]
                self.ignored.append(name)

    def derive(self, name: str, value: Text, source: str) -> None:
        """Set one of longctx's keys to what another trainer's key, `source`, asks for."""
        if name in self.values and self.overrides(name, source):  # also as null, to unset it
            return
        if self.has(name) and not self.overrides(source, name) and self.values[name] != value:
            self.refuse(source, f"{source} and {name} disagree; remove one")
            return
        self.values[name] = value
        self.lines.pop(name, None)
        if source in self.lines:
            self.lines[name] = self.lines[source]
