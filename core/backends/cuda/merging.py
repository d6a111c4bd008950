"""Making one launch of neighbours that each have too little work to be worth their own."""

import math

from headrace.core.backends.cuda.kernels import fills_a_block
from headrace.core.graph.nodes import Graph, Node, building, record
from headrace.core.graph.values import Value, as_value
from headrace.core.kernels.dialect import Kernel
from headrace.core.primitives.basic import Allocate, Arithmetic, Launch, View, storage

_MOST_ELEMENTS = 2048
_MOST_ARGUMENTS = 256  # Half of what the oldest drivers allow.


def merge_launches(graph: Graph) -> Graph:
    run: list[Launch] = []
    views: list[Node] = []  # Those of what the run writes, which must follow it.

    def finish() -> None:
        for node in [*([_merged(run)] if len(run) > 1 else run), *views]:
            record(node)
        run.clear()
        views.clear()

    with building() as nodes:
        for node in graph.nodes:
            if isinstance(node, Launch) and _is_small(node):
                if sum(len(x.inputs) + len(x.outputs) for x in (*run, node)) > _MOST_ARGUMENTS:
                    finish()
                run.append(node)
            elif type(node) is View and storage(node.output).producer in run:
                views.append(node)
            else:
                if not (isinstance(node, Allocate | Arithmetic) or type(node) is View):
                    finish()
                record(node)
        finish()
    return Graph(graph.args, nodes, graph.results)


def _is_small(node: Launch) -> bool:
    shapes = (x.shape for x in (*node.inputs, *node.outputs))
    small = all(-1 not in shape and math.prod(shape) <= _MOST_ELEMENTS for shape in shapes)
    return node.inputs[0].constant == 1 and (small or fills_a_block(node.kernel))


def _merged(run: list[Launch]) -> Launch:
    outputs = [y for node in run for y in node.outputs]

    def passed(x: Value) -> Value:
        return storage(x) if storage(x) in outputs else x

    calls = [[*map(passed, node.inputs[1:]), *node.outputs] for node in run]
    inputs = list(dict.fromkeys(x for call in calls for x in call if x not in outputs))
    names = {x: f"a{k}" for k, x in enumerate([*inputs, *outputs])}
    callees = tuple((f"{node.kernel.name}{k}", node.kernel) for k, node in enumerate(run))
    lines = (
        f"{name}(1, {', '.join(names[x] for x in call)})"
        for (name, _), call in zip(callees, calls, strict=True)
    )
    kernel = Kernel("merged", tuple(names.values()), "\n".join(lines), callees)
    return Launch([as_value(1), *inputs], outputs, kernel, site=run[0].site)
