"""Reading the source that the compiler generates."""

import re

import headrace as hr


def calls(fetches=(), optimise=True):
    """The kernels and matmuls that the run's function calls, and those of each compiled loop."""
    source = hr.Executor(optimise=optimise).compile(hr.default_main_program(), fetches).source
    functions = re.findall(r"^def (?:run|loop)\(.*\n((?: .*\n)*)", source, re.MULTILINE)
    return [re.findall(r"^ +([a-z_]+[a-z])\d+\(", body, re.MULTILINE) for body in functions]
