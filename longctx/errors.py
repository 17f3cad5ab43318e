"""Errors that the user can put right, and telling them from longctx's own bugs."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence

_OWN_PACKAGES = ("longctx", "longctx_kernels")
_MESSAGE_LENGTH = 400


class UserError(ValueError):
    """Something that the user can put right. The command line prints it as one line."""


class RecipeError(UserError):
    """All that is wrong with a recipe. The command line prints a line for each problem."""

    def __init__(self, problems: Sequence[str], notes: Sequence[str] = ()) -> None:
        super().__init__(problems, notes)
        self.problems, self.notes = [" ".join(problem.split()) for problem in problems], list(notes)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"the recipe has {len(self.problems)} problems:", *(f"  {problem}" for problem in self.problems)]
        return "\n".join([*lines, *self.notes])


@contextlib.contextmanager
def as_user_error(what: str) -> Iterator[None]:
    """Turn another library's rejection of the user's input into a `UserError` that starts with `what`.

    transformers, PEFT, DeepSpeed and the Hub reject bad input with exceptions of every type, often pages long. An
    exception of longctx's own code is a bug and keeps its traceback, unless it is a refusal or about a file.
    """
    try:
        yield
    except Exception as error:
        if _is_bug(error):
            raise
        raise UserError(f"{what}: {' '.join(str(error).split())[:_MESSAGE_LENGTH]}") from error


def _is_bug(error: Exception) -> bool:
    """Return whether longctx's own code raised this by accident."""
    if isinstance(error, UserError | OSError | UnicodeError | NotImplementedError):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raised_here = frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES
    # A library that is written in Rust or C has no frame of its own, but it does have its own exceptions.
    return raised_here and type(error).__module__ == "builtins" and type(error) is not Exception
