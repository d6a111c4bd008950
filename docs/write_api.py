"""Writes api.md from the signatures and docstrings of the public names."""

import enum
import inspect
import re
import sys
from collections import defaultdict
from itertools import takewhile
from pathlib import Path

import headrace
from headrace.trainer.data.fields import Field

HEAD = """\
# API reference

Every public name, with its arguments and docstring. `python docs/write_api.py` writes this page.
Layers have the names, arguments and formulas of Fluid 1.x, with [some differences](fluid.md).
The package has type annotations, so an editor shows the types that are left out here.
"""
GUIDES = {
    "callbacks": "training.md#callbacks",
    "clip": "optimizers.md#clipping",
    "custom": "custom-ops.md",
    "data": "data.md",
    "initializer": "optimizers.md#initializers",
    "io": "saving.md",
    "metrics": "training.md#metrics",
    "optimizer": "optimizers.md",
    "regularizer": "optimizers.md#regularizers",
}
TITLES = {"crf": "CRF", "metric_op": "Metrics of a batch", "nn": "Network basics"}


def public(module):
    names = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
    return {name: x for name, x in names.items() if not inspect.ismodule(x)}


def signature(x):
    if not callable(x) or (inspect.isclass(x) and issubclass(x, BaseException | enum.Enum)):
        return ""
    arguments = [
        argument.replace(annotation=argument.empty)
        for argument in inspect.signature(x).parameters.values()
        if argument.name != "self"
    ]
    return re.sub(r"=<[^<>]*>", "=...", str(inspect.Signature(arguments)))


def described(x):
    text = " ".join((x.__doc__ or "").split())
    if inspect.isclass(x) and text.startswith(f"{x.__name__}("):  # A dataclass's stand-in.
        return ""
    if isinstance(x, enum.EnumType):
        text += " One of " + ", ".join(f"`{member.name}`" for member in x) + "."
    return text


def members(kind, documented):
    """Methods and properties, with those of bases that have no entry of their own."""
    found = {}
    for base in takewhile(lambda base: base is kind or base not in documented, kind.__mro__):
        found = (dict(vars(base)) if base.__module__.startswith("headrace") else {}) | found
    bare = []
    for name, x in found.items():
        x = getattr(x, "__func__", x)
        if not name.startswith("_") and (inspect.isfunction(x) or isinstance(x, property)):
            if x.__doc__:
                yield f"  - `{name}{signature(x)}`: {described(x)}"
            elif not any(hasattr(base, name) for base in kind.__mro__[1:]):
                bare.append(f"`{name}{signature(x)}`")
    if bare:
        yield f"  - {', '.join(bare)}"


def entries(names):
    """Aliases share an entry, as do undescribed functions that take the same arguments."""
    groups = defaultdict(list)
    for name in sorted(names, key=lambda name: (name.lower(), name)):
        x = names[name]
        groups[id(x) if described(x) or inspect.isclass(x) else signature(x)].append(name)
    for group in groups.values():
        x = names[group[0]]
        listed = "".join(f"**`{name}`**, " for name in group).removesuffix(", ")
        arguments = signature(x) and f" `{signature(x)}`"
        yield f"- {listed}{arguments}{described(x) and ': '}{described(x)}"
        if inspect.isclass(x) and not issubclass(x, Exception | Field):
            yield from members(x, list(filter(inspect.isclass, names.values())))


def layers(names):
    """By the file that defines them, whose docstring names the family."""
    families = defaultdict(dict)
    for name, x in names.items():
        families[x.__module__][name] = x
    for home, family in sorted(families.items()):
        file = home.rpartition(".")[2]
        title = TITLES.get(file, file.replace("_", " ").capitalize().replace("rnn", "RNN"))
        yield from (f"### {title}", "", inspect.getdoc(sys.modules[home]), "", *entries(family), "")


def sections():
    """Each public module's names, and first those of the package itself."""
    top = {name: getattr(headrace, name) for name in headrace.__all__}
    found = {"headrace": {name: x for name, x in top.items() if not inspect.ismodule(x)}}
    for module in filter(inspect.ismodule, top.values()):
        names = getattr(module, "__all__", None) or public(module)
        found[module.__name__] = {name: getattr(module, name) for name in names}
    return found


def page():
    lines = [HEAD, " · ".join(f"[{x}](#{x.replace('.', '')})" for x in sections()), ""]
    for title, names in sections().items():
        lines += [f"## {title}", ""]
        if guide := GUIDES.get(title.rpartition(".")[2]):
            lines += [f"See [the guide]({guide}).", ""]
        lines += layers(names) if title == "headrace.layers" else [*entries(names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
