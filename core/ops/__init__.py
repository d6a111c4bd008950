"""The public ops. Each is one function from graph values to graph values.

That function is the op's shape rule, since running it on placeholders gives the outputs' types;
and its kernel and gradient, since the primitives that it calls have theirs.
"""

from headrace.core.ops import (  # noqa: F401  (importing registers them)
    activations,
    auc,
    branching,
    control_flow,
    creation,
    gradients,
    images,
    indexing,
    losses,
    math,
    normalization,
    products,
    reductions,
    sampling,
    sequence,
    sequence_shaping,
    shaping,
    sized,
    tables,
    training,
    updates,
)
