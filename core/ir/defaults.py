"""The programs that layers add to."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.core.ir import unique_name
from headrace.core.ir.program import Program

_main = Program()


def default_main_program() -> Program:
    """The program that layers are added to."""
    return _main


def default_startup_program() -> Program:
    """The program that gives the parameters their first values."""
    return _main.startup


def new_program() -> None:
    """Build from here on in empty default programs, with automatic names that count from zero.

    A notebook's cell that begins with it builds the same model however often it is run.
    """
    global _main
    _main = Program()
    unique_name.start_again()


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Build into `main_program`. Without a startup program, it keeps or inherits the one in use."""
    global _main
    for program in (main_program, startup_program or main_program):
        if not isinstance(program, Program):
            raise TypeError(f"program_guard takes Programs, not {type(program).__name__}")
    if startup_program is not None or not main_program.startup.global_block().vars:
        main_program.startup = startup_program or _main.startup
    saved, _main = _main, main_program
    try:
        yield
    finally:
        _main = saved


@contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """In Fluid it labels ops in a drawing, and renames nothing. Here an op has its line instead."""
    yield
