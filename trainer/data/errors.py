"""What can be wrong with a user's data."""

from headrace.core.errors import ProgramError


class DataError(ProgramError):
    """A table cannot be read. The message names the file, and the line if a row is the cause."""


class BadRows(Exception):
    """Raised where only places in a batch are known. Whoever catches it knows the lines."""

    def __init__(self, problems: dict[int, str]) -> None:
        super().__init__(problems)
        self.problems = problems
