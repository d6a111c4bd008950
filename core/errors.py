"""The errors that users see, and the way back from an op to the line that made it."""

import sys
from dataclasses import dataclass
from types import FrameType


class ProgramError(ValueError):
    """A model, or the data fed to it, breaks a rule of one of its ops."""

    def as_text(self) -> str:
        """For another rank or a later run, where the same `except` clauses must catch it."""
        return f"{type(self).__name__} {self}"

    @staticmethod
    def from_text(text: str) -> "ProgramError":
        name, _, message = text.partition(" ")
        kinds = {kind.__name__: kind for kind in ProgramError.__subclasses__()}
        return kinds.get(name, ProgramError)(message)


class JobError(RuntimeError):
    """A job cannot go on. The message names the process that is the cause."""


class PeerLost(JobError):
    """Another process has died, frozen or been cut off. Starting again mends that."""


class CheckpointError(JobError):
    """A checkpoint cannot be written or read, or belongs to other training than this."""


@dataclass(frozen=True)
class Origin:
    """The user's call that made an op or a variable."""

    function: str = ""
    file: str = ""
    line: int = 0

    @staticmethod
    def of_caller() -> "Origin":
        frame: FrameType | None = sys._getframe(1)
        function = ""
        while frame is not None:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package == "headrace":
                function = frame.f_code.co_qualname
                function = "" if "<locals>" in function else function  # A factory's means nothing.
            elif package != "contextlib":
                return Origin(function, frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return Origin()


@dataclass(frozen=True)
class Site:
    """What an error is blamed on: an op with its inputs' names, and where it came from."""

    op: str
    inputs: tuple[str, ...] = ()
    origin: Origin = Origin()

    def error(self, problem: object) -> ProgramError:
        message = f"{self.op}({', '.join(self.inputs)}): {problem}"
        if self.origin.file:
            by = self.origin.function and f" by {self.origin.function}"
            message += f"\n  made{by} at {self.origin.file}:{self.origin.line}"
        return ProgramError(message)


class RuleError(ValueError):
    """A broken rule, raised where the op is not known. Whoever catches it adds the `Site`."""
