"""Writing a graph out as a Python function that calls kernels.

Every name in the source is generated and every attribute is bound as an object, so no text from
a program can become code.
"""

import itertools
import linecache
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any

from headrace.core import tracing
from headrace.core.backends.base import Backend, Routine, Signature
from headrace.core.compiler.buffers import BufferPlan
from headrace.core.compiler.sequences import BySequence, InParts
from headrace.core.errors import RuleError, Site
from headrace.core.graph.nodes import Graph, Node
from headrace.core.graph.values import Dim, Kind, Value
from headrace.core.kernels.dialect import Kernel
from headrace.core.primitives.arrays import ArrayNode
from headrace.core.primitives.basic import (
    Allocate,
    Arithmetic,
    Host,
    Launch,
    Require,
    View,
    mismatch,
)
from headrace.core.primitives.loop import Loop, LoopParts
from headrace.core.primitives.matmul import MatMul

_serial = itertools.count()


@dataclass(frozen=True)
class Function:
    source: str  # With that of its compiled loops and generated kernels, for reading.
    _run: Callable[..., Sequence[Any]]
    _sites: Sequence[Site | None]  # One for each line.

    def __call__(self, *args: Any) -> Sequence[Any]:
        try:
            return self._run(*args)
        except (RuleError, MemoryError) as problem:
            trace: TracebackType | None = problem.__traceback__
            while trace and trace.tb_frame.f_code is not self._run.__code__:
                trace = trace.tb_next
            if trace and (site := self._sites[trace.tb_lineno - 1]):
                error = site.error(problem)
                raise (
                    error if isinstance(problem, RuleError) else MemoryError(*error.args)
                ) from None
            raise


def generate(graph: Graph, backend: Backend) -> Function:
    writer = _ProgramWriter(graph, backend)
    with writer.block(f"def run({writer.names(graph.args)}):"):
        for node in graph.nodes:
            writer.write(node)
            writer.buffers.finish(node)
        writer.line(f"return [{writer.names(graph.results)}]")

    filename = f"<headrace program {next(_serial)}>"
    linecache.cache[filename] = 0, None, writer.source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {
        name: backend.routine(routine) for routine, name in writer.routines.items()
    }
    namespace = tracing.instrumented(namespace | writer.bound, writer.sites)
    exec(compile(writer.source, filename, "exec"), namespace)
    return Function("\n".join([writer.source, *writer.listing()]), namespace["run"], writer.sites)


class _Writer:
    """The statements that a back end can compile as well as run: arithmetic and calls."""

    def __init__(self) -> None:
        self.routines: dict[Routine, str] = {}
        self.sites: list[Site | None] = []
        self._site: Site | None = None
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._counter = itertools.count()
        self._depth = 0

    @property
    def source(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)
        self.sites.append(self._site)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def name(self, value: Dim) -> str:
        if isinstance(value, int):
            return str(value)
        if value.constant is not None:
            return (
                repr(value.constant)
                if math.isfinite(value.constant)
                else _NON_FINITE[str(value.constant)]
            )
        if value not in self._names:
            self._names[value] = f"{'n' if value.kind is Kind.NUMBER else 'v'}{next(self._counter)}"
        return self._names[value]

    def names(self, values: Iterable[Dim]) -> str:
        return ", ".join(map(self.name, values))

    def size(self, dims: Iterable[Dim]) -> str:
        known = math.prod(dim for dim in dims if isinstance(dim, int))
        factors = [self.name(dim) for dim in dims if isinstance(dim, Value)]
        return " * ".join([*factors, str(known)] if known != 1 or not factors else factors)

    def write(self, node: Node) -> None:
        self._site = node.site
        match node:
            case Arithmetic(inputs=[a, b]):
                self.line(f"{self.name(node.output)} = {self.name(a)} {node.symbol} {self.name(b)}")
            case View(inputs=[x]):
                self._names[node.output] = self.name(x)
            case Launch(inputs=[count, *inputs]):
                arguments = [*inputs, *node.outputs]
                self._call(Routine(node.kernel, _signature(arguments)), [count, *arguments])
            case MatMul():
                flags = int(node.transpose_a), int(node.transpose_b)
                arguments = [*node.inputs, node.output]
                sizes = *node.output.dims, node.depth
                routine = Routine(None, (node.output.dtype,), node.is_thin)
                self._call(routine, [*flags, *sizes, *arguments])
            case _:
                assert isinstance(node, Allocate | BySequence | InParts), node

    def _call(self, routine: Routine, arguments: Sequence[Dim]) -> None:
        stem = routine.kernel.name if routine.kernel else "gemm"
        name = self.routines.setdefault(routine, f"{stem}{len(self.routines)}")
        self.line(f"{name}({self.names(arguments)})")

    def scan(self, loop: LoopParts, in_parts: bool = False) -> None:
        """`in_parts` is for the sequences from `low` up to `high` alone."""
        assert loop.schedule is not None
        starts, step, rows = map(self.name, (loop.schedule.starts, loop.step, loop.rows))
        with self.block(f"for {step} in {self._steps(loop)}:"):
            self.line(f"first, last = int({starts}[{step}]), int({starts}[{step} + 1])")
            if in_parts:
                self.line(
                    "first, last = first + low, first + high if first + high < last else last"
                )
                self.line("if first >= last: continue")
            self.line(f"{rows} = last - first")
            for whole, part in loop.slices:
                width = self.size(part.dims[1:])
                self.line(f"{self.name(part)} = {self.name(whole)}[first * {width}:last * {width}]")
            for carry in loop.carries:
                if carry.arg.kind is Kind.TENSOR:
                    low, width = "low" if in_parts else "0", self.size(carry.arg.dims[1:])
                    span = f"{low} * {width}:({low} + {rows}) * {width}"
                    self.line(f"{self.name(carry.arg)} = {self.name(carry.initial)}[{span}]")
            for node in loop.nodes:
                self.write(node)
            objects = [carry for carry in loop.carries if carry.arg.kind is not Kind.TENSOR]
            self.assign([carry.arg for carry in objects], [carry.result for carry in objects])

    def parts_of_scan(self, loop: LoopParts, cuts: Value, scratch: Sequence[Value]) -> None:
        """Each part has its own piece of each scratch tensor."""
        assert loop.schedule is not None
        wholes = list(map(self.name, scratch))
        self._names.update({x: f"own_{self.name(x)}" for x in scratch})
        with self.block("for part in range(parts):"):
            self.line(f"low, high = int({self.name(cuts)}[part]), int({self.name(cuts)}[part + 1])")
            self._sizes_for(loop, loop.schedule.batch)
            for x, whole in zip(scratch, wholes, strict=True):
                size = self.size(x.dims)
                self.line(f"{self.name(x)} = {whole}[part * {size}:(part + 1) * {size}]")
            self.scan(loop, in_parts=True)

    def one_sequence(self, loop: LoopParts, starts: Value, scratch: Sequence[Value]) -> None:
        """The scan of sequence `i` alone, which has a part of each scratch tensor to itself."""
        table, step = self.name(starts), self.name(loop.step)
        self._sizes_for(loop, 1)
        for part, whole in [
            *((x, x) for x in scratch),
            *((c.arg, c.initial) for c in loop.carries),
        ]:
            self.line(f"{self.name(part)} = {self.name(whole)}[i * {self.size(part.dims)}:]")
        with self.block(f"for {step} in {self._steps(loop)}:"):
            self.line(f"row = {table}[{step}] + i")
            with self.block(f"if row < {table}[{step} + 1]:"):
                for whole, part in loop.slices:
                    width = self.size(part.dims)
                    self.line(f"{self.name(part)} = {self.name(whole)}[row * {width}:]")
                for node in loop.nodes:
                    if not isinstance(node, Arithmetic):
                        self.write(node)

    def _sizes_for(self, loop: LoopParts, rows: Dim) -> None:
        self.line(f"{self.name(loop.rows)} = {self.name(rows)}")
        for node in loop.nodes:
            if isinstance(node, Arithmetic):
                self.write(node)

    def _steps(self, loop: LoopParts) -> str:
        assert loop.schedule is not None
        steps = self.name(loop.schedule.starts.dims[0])
        return f"range({steps} - 1, -1, -1)" if loop.reverse else f"range({steps})"

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        if targets:
            self.line(f"{self.names(targets)} = {self.names(values)}")

    def listing(self) -> list[str]:
        parts = (part for entry in self.kernels() for part in (entry, *entry[1].callees))
        return [f"# {name}\n{kernel.source}" for name, kernel in parts]

    def kernels(self) -> tuple[tuple[str, Kernel], ...]:
        return tuple((name, r.kernel) for r, name in self.routines.items() if r.kernel)


class _ProgramWriter(_Writer):
    """Adds what only Python can do: allocation, host calls, and loops of any kind."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        super().__init__()
        self.backend, self.buffers = backend, BufferPlan(graph, backend)
        self.bound: dict[str, Any] = {"empty": backend.empty, "mismatch": mismatch}
        self._compiled_loops: list[str] = []

    def write(self, node: Node) -> None:
        self._site = node.site
        if isinstance(node, Loop):
            self._loop(node)
        elif isinstance(node, Host):
            options = (*node.options, self.backend) if isinstance(node, ArrayNode) else node.options
            function = self._bind(
                node.function.__name__.strip("_"), partial(node.function, *options)
            )
            call = f"{function}({self.names(node.inputs)})"
            self.line(f"{self.names(node.outputs)} = {call}" if node.outputs else call)
        else:
            if isinstance(node, Require):
                found, needed = (f"[{self.names(x.dims)}]" for x in (*node.inputs, node.output))
                self.line(f"if {found} != {needed}: raise mismatch({found}, {needed})")
            for value in _allocated(node):
                self._allocate(value)
            super().write(node)

    def listing(self) -> list[str]:
        return [*self._compiled_loops, *super().listing()]

    def _bind(self, stem: str, value: object) -> str:
        name = f"{stem}_{len(self.bound)}"
        self.bound[name] = value
        return name

    def _allocate(self, value: Value, copies: Dim = 1) -> None:
        """Inside a loop each step gets new memory, since later steps may still hold the old."""
        size = self.size((copies, *value.dims))
        if self._depth > 1:
            memory = f"empty({size}, {value.dtype!r})"
        else:
            memory = f"{self._bind('buffer', self.buffers.acquire(value).take)}({size})"
        self.line(f"{self.name(value)} = {memory}")

    def _loop(self, node: Loop) -> None:
        loop = node.parts()
        carries = [c for c in loop.carries if not (node.scan and c.arg.kind is Kind.TENSOR)]
        args = [carry.arg for carry in carries]
        self.assign(args, [carry.initial for carry in carries])
        step = self.name(loop.step)
        if loop.schedule is None:
            self.line(f"{step} = 0")
            with self.block(f"while {self.name(args[0])}:"):
                for inner in loop.nodes:
                    self.write(inner)
                self.assign(args, [carry.result for carry in carries])
                self.line(f"{step} += 1")
            self.line(f"{self.name(loop.count)} = {step}")
        else:
            if carries or any(isinstance(inner, Host | Loop | Require) for inner in loop.nodes):
                self.scan(loop)
            elif loop.nodes and isinstance(marker := loop.nodes[0], BySequence):
                self._scan_by_sequence(node, loop, *marker.inputs)
            else:
                self._compiled_scan(node, loop)
            self.line(f"{self.name(loop.count)} = len({self.name(loop.schedule.starts)}) - 1")
        self.assign([carry.final for carry in carries], args)

    def _compiled_scan(self, node: Loop, loop: LoopParts) -> None:
        """Allocate for the step with the most rows, and let the back end run all the steps."""
        assert loop.schedule is not None
        cuts = next((inner.inputs[0] for inner in loop.nodes if isinstance(inner, InParts)), None)
        parts = cuts.shape[0] - 1 if cuts else 1
        scratch = self._scratch(loop, rows=loop.schedule.batch, copies=parts)
        parameters, writer = [*node.reads(), *scratch], _Writer()
        with writer.block(f"def loop(parts, {writer.names(parameters)}):"):
            if cuts:
                writer.parts_of_scan(loop, cuts, scratch)
            else:
                writer.scan(loop)
        signature = ("int64", *_signature(parameters))
        routines = {name: routine for routine, name in writer.routines.items()}
        name = self._bind("loop", self.backend.loop(writer.source, signature, routines))
        self._compiled_loops += [f"# {name}\n{writer.source}", *writer.listing()]
        self.line(f"{name}({parts}, {self.names(parameters)})")

    def _scan_by_sequence(self, node: Loop, loop: LoopParts, starts: Value) -> None:
        """One launch, of a kernel that runs all the steps of a sequence."""
        assert loop.schedule is not None
        scratch = self._scratch(loop, rows=1, copies=loop.schedule.batch)
        parameters = [x for x in (*node.reads(), *scratch) if x is not loop.schedule.starts]
        writer = _Writer()
        names = tuple(map(writer.name, parameters))
        writer.one_sequence(loop, starts, scratch)
        kernel = Kernel("scan", names, writer.source.rstrip(), writer.kernels())
        self._call(Routine(kernel, _signature(parameters)), [loop.schedule.batch, *parameters])

    def _scratch(self, loop: LoopParts, rows: Dim, copies: Dim) -> list[Value]:
        """Allocate all that a step of so many rows writes."""
        self._sizes_for(loop, rows)
        scratch = [value for inner in loop.nodes for value in _allocated(inner)]
        for value in scratch:
            self._site = value.producer.site if value.producer else None
            self._allocate(value, copies)
        return scratch


_NON_FINITE = {"inf": "1e999", "-inf": "-1e999", "nan": "(1e999 - 1e999)"}


def _allocated(node: Node) -> list[Value]:
    return node.outputs if isinstance(node, Launch | MatMul | Allocate) else []


def _signature(values: Iterable[Value]) -> Signature:
    return tuple(x.dtype if x.kind is Kind.NUMBER else f"{x.dtype}[]" for x in values)
