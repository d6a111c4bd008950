"""The executor: compiles a program once, then runs it on any feed."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import call
from typing import Any
from weakref import WeakKeyDictionary

from headrace.core import feeding
from headrace.core.backends import CPUPlace, Place, backend_for, choose_place
from headrace.core.backends.base import Backend, Fetch, HostArray
from headrace.core.compiler.codegen import generate
from headrace.core.compiler.lowering import lower
from headrace.core.compiler.pipeline import run_passes
from headrace.core.errors import Origin, ProgramError, RuleError, Site
from headrace.core.graph.nodes import Graph
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable, VarType
from headrace.core.primitives.remote import Link
from headrace.core.scope import DeviceTensor, Scope, global_scope
from headrace.core.tables.stored import Column, Local
from headrace.core.tensors import LoDTensor, SelectedRows

Feed = Mapping[str, Any]
_Builder = Callable[[HostArray], LoDTensor | SelectedRows]
_KEPT_PROGRAMS = 64


class Pending:
    """A run whose fetches may still be on their way. Later runs do not change them."""

    def __init__(self, fetch: Fetch, builders: Sequence[_Builder]) -> None:
        self._fetch, self._builders = fetch, builders

    def ready(self) -> bool:
        """Whether `result` would return at once."""
        return self._fetch.ready()

    def result(self) -> list[LoDTensor | SelectedRows]:
        return list(map(call, self._builders, self._fetch.result()))


class Compiled:
    """A program and its fetches as one function. Batches of any size run without recompiling."""

    def __init__(
        self, program: Program, fetches: Sequence[str], backend: Backend, optimise: bool = True
    ) -> None:
        self._backend, self._seed = backend, program.random_seed
        self._data = [variable.name for variable in program.list_vars() if variable.is_data]
        lowered = lower(program, [program.global_block().var(name) for name in fetches])
        on_device = {state for state in lowered.states.values() if not state.is_hashed}
        graph = run_passes(lowered.graph, optimise, backend.passes(on_device, optimise))

        used = {*Graph([], graph.nodes, graph.results).captured()}
        self._feeds = [v for v, leaves in lowered.feeds.items() if not used.isdisjoint(leaves)]
        self._states = [v for v, value in lowered.states.items() if value in used]
        self._uninitialised = lowered.uninitialised
        spans = pairwise(accumulate((count for _, count in lowered.fetches), initial=0))
        self._fetches = [(v, *span) for (v, _), span in zip(lowered.fetches, spans, strict=True)]
        args = [*graph.args[:3], *(leaf for v in self._feeds for leaf in lowered.feeds[v])]
        args += [lowered.states[variable] for variable in self._states]
        self._function = generate(Graph(args, graph.nodes, graph.results), backend)
        self._needs_link = graph.args[2] in used
        self._running = threading.Lock()  # Its buffers serve one run at a time.

    @property
    def source(self) -> str:
        return self._function.source

    def run(
        self, feed: Feed, scope: Scope, step: int = 0, link: Link | None = None
    ) -> list[LoDTensor | SelectedRows]:
        return self.start(feed, scope, step, link).result()

    def start(self, feed: Feed, scope: Scope, step: int = 0, link: Link | None = None) -> Pending:
        """Like `run`, but a GPU may still be at work when it returns.

        Bad input raises here, and the feed's arrays may be changed as soon as it has returned.
        """
        if self._needs_link and link is None:
            raise ProgramError("this program runs against parameter servers, but there are none")
        arguments = [self._seed, step, link, *self._fed(feed)]
        states = [self._state(variable, scope) for variable in self._states]
        with self._running, self._backend.running():
            results = self._function(*arguments, *[state.array for state in states])
            fetch = self._backend.fetch([results[first] for _, first, _ in self._fetches])
            builders = [_builder(v, results[first + 1 : end]) for v, first, end in self._fetches]
        if self._uninitialised:
            scope.tensors.update({state.name: state for state in states})
        return Pending(fetch, builders)

    def _fed(self, feed: Feed) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise TypeError(
                f"a feed maps names to values, but this is a {type(feed).__name__}; see DataFeeder"
            )
        if unknown := feed.keys() - self._data:
            site = Site("feed", tuple(map(str, unknown)), Origin.of_caller())
            raise site.error(f"there is no such data layer, only {', '.join(self._data) or 'none'}")
        arguments = []
        for variable in self._feeds:
            try:
                if variable.name not in feed:
                    raise RuleError(f"it is needed, but the feed has only {list(feed)}")
                arguments += feeding.leaves(variable, feed[variable.name])
            except RuleError as problem:
                raise feeding.feed_site(variable).error(problem) from None
        return arguments

    def _state(self, variable: Variable, scope: Scope) -> DeviceTensor | Local:
        held = scope.tensors.get(variable.name)
        fits = held is not None and held.dims == variable.shape and held.dtype == variable.dtype
        if fits and isinstance(held, DeviceTensor) and held.backend is self._backend:
            return held
        if fits and isinstance(held, Local):
            return held
        if variable in self._uninitialised and variable.is_hashed:
            return Column(variable.name, (variable.shape or ())[1], variable.dtype)
        if variable in self._uninitialised:
            try:
                return DeviceTensor(
                    variable.name, variable.shape or (), variable.dtype, self._backend
                )
            except MemoryError as shortage:
                raise MemoryError(*_state_site(variable).error(shortage).args) from None
        if held is None:
            problem = "it has no value in this scope; run the startup program first"
        elif fits:
            problem = "its value is kept on another device, or on the servers"
        else:
            problem = f"it is {variable.describe()}, but the scope holds {held.dtype}{held.shape()}"
        raise _state_site(variable).error(problem)


def _state_site(variable: Variable) -> Site:
    return Site("state", (variable.name,), variable.origin)


def _builder(variable: Variable, layout: Sequence[Any]) -> _Builder:
    """Makes a fetch of its flat data. `layout` is its sizes and offsets, or its rows."""
    shape = variable.shape or ()
    if variable.type is VarType.SELECTED_ROWS:
        rows = layout[0].copy()
        return lambda data: SelectedRows(rows, data.reshape(-1, *shape[1:]), shape[0])
    sizes, levels = layout[: len(shape)], layout[len(shape) :]
    lod = [level.copy() for level in levels[len(levels) // 2 :]]
    return lambda data: LoDTensor(data.reshape(sizes), lod)


class Executor:
    """Runs programs on a place. With `optimise=False` no pass fuses or moves anything."""

    def __init__(self, place: Place | None = None, *, optimise: bool = True) -> None:
        self.place, self._optimise = choose_place(place or CPUPlace()), optimise
        self._compile = lru_cache(_KEPT_PROGRAMS)(self._compile_version)
        # Random ops draw new numbers on each run of a program in a scope.
        self._runs: WeakKeyDictionary[Scope, WeakKeyDictionary[Program, int]] = WeakKeyDictionary()

    def run(
        self,
        program: Program | None = None,
        feed: Feed | None = None,
        fetch_list: Iterable[Variable | str] | Variable | str | None = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = True,
    ) -> list[Any]:
        """Run once, and return a copy of each fetch. As NumPy, a sequence is just its rows."""
        program, scope = program or default_main_program(), scope or global_scope()
        runs = self._runs.setdefault(scope, WeakKeyDictionary())
        step = runs.get(program, 0)
        fetched = self._run(program, {} if feed is None else feed, fetch_list, scope, step)
        runs[program] = step + 1
        return [x.data if return_numpy and isinstance(x, LoDTensor) else x for x in fetched]

    def compile(
        self, program: Program, fetch_list: Iterable[Variable | str] | Variable | str | None = None
    ) -> Compiled:
        """The function that `run` calls. Its `source` shows what the compiler made."""
        listed = [fetch_list] if isinstance(fetch_list, Variable | str) else fetch_list or ()
        fetches = tuple(x if isinstance(x, str) else x.name for x in listed)
        return self._compile(program, (program.version, program.random_seed), fetches)

    @property
    def backend(self) -> Backend:
        return backend_for(self.place)

    def close(self) -> None:
        """Release compiled programs and their buffers."""
        self._compile.cache_clear()

    def _compile_version(
        self, program: Program, version: object, fetches: tuple[str, ...]
    ) -> Compiled:
        return Compiled(program, fetches, backend_for(self.place), self._optimise)

    def _run(
        self, program: Program, feed: Feed, fetch_list: Any, scope: Scope, step: int
    ) -> list[LoDTensor | SelectedRows]:
        return self.compile(program, fetch_list).run(feed, scope, step)
