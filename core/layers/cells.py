"""LSTM and GRU. They are cells in a `DynamicRNN`, and are compiled as a user's own would be."""

from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from headrace.core.errors import Site
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.arithmetic import mul
from headrace.core.layers.dynamic_rnn import DynamicRNN
from headrace.core.layers.helper import activated, parameter, variable
from headrace.core.layers.nn import fc
from headrace.core.layers.sequence import row_width, sequence_reverse
from headrace.core.layers.shaping import concat, reshape, split
from headrace.core.layers.tensor import fill_constant
from headrace.core.param_attr import ParamAttrLike

__all__ = ["dynamic_gru", "dynamic_lstm", "gru_unit", "lstm_unit"]


def dynamic_lstm(
    input: Variable,
    size: int,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: DTypeLike = "float32",
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """The hidden state and the cell at each step. `size` is 4H, the width of `input`.

    The input has been projected already, by an `fc` of that size. Its blocks of columns, and those
    of the weight [H, 4H] and the bias [1, 4H], are: candidate, input, forget and output gate. With
    peepholes the bias goes on with the cell's weights in the three gates, to [1, 7H].
    """
    width = _hidden_width("dynamic_lstm", input, size, 4, h_0=h_0, c_0=c_0)
    stem = name or unique_name.generate("lstm")
    weight = parameter(param_attr, stem, [width, size], dtype)
    sections = [size, width, width, width] if use_peepholes else [size]
    bias, *peepholes = split(_bias(bias_attr, stem, sum(sections), dtype), sections)

    def gate(total: Variable, k: int, cell: Variable) -> Variable:
        return _activated(total + peepholes[k] * cell if peepholes else total, gate_activation)

    def step(x: Variable, hidden: Variable, cell: Variable) -> Sequence[Variable]:
        candidate, admit, forget, emit = split(x + mul(hidden, weight) + bias, 4)
        candidate = _activated(candidate, candidate_activation)
        cell = gate(admit, 0, cell) * candidate + gate(forget, 1, cell) * cell
        return gate(emit, 2, cell) * _activated(cell, cell_activation), cell

    hidden, cell = _scan(stem, step, input, [h_0, c_0], width, is_reverse)
    return hidden, cell


def dynamic_gru(
    input: Variable,
    size: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Variable | None = None,
    origin_mode: bool = False,
) -> Variable:
    """The hidden state at each step. `size` is H, and `input` has been projected to 3H columns:
    update gate u, reset gate, candidate c.

    The new state is (1 - u) h + u c, or u h + (1 - u) c in `origin_mode`. The weight is declared
    as [H, 3H], but holds the gates' [H, 2H] and then, in flat order, the candidate's [H, H].
    """
    _hidden_width("dynamic_gru", input, 3 * size, 3, h_0=h_0)
    stem = unique_name.generate("gru")
    activations = gate_activation, candidate_activation
    cell = _gru(stem, size, input.dtype, param_attr, bias_attr, *activations, origin_mode)
    return _scan(stem, lambda x, hidden: cell(x, hidden)[:1], input, [h_0], size, is_reverse)[0]


def gru_unit(
    input: Variable,
    hidden: Variable,
    size: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """One step of `dynamic_gru`, but `size` is 3H. Returns the new state, the old one times the
    reset gate, and the two gates and the candidate side by side."""
    width = _hidden_width("gru_unit", input, size, 3, sequences=False, hidden=hidden)
    stem, activations = unique_name.generate("gru_unit"), (gate_activation, activation)
    cell = _gru(stem, width, input.dtype, param_attr, bias_attr, *activations, origin_mode)
    new_hidden, kept, *gates = cell(input, hidden)
    return new_hidden, kept, concat(gates, 1)


def lstm_unit(
    x_t: Variable,
    hidden_t_prev: Variable,
    cell_t_prev: Variable,
    forget_bias: float = 0.0,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """One LSTM step without peepholes: (hidden, cell). One `fc` of the input and the hidden state
    side by side gives the input, forget and output gate, and the candidate, in that order."""
    site, width = row_width("lstm_unit", cell_t_prev, sequences=False)
    row_width("lstm_unit", x_t, sequences=False)
    _check_states(site, width, hidden_t_prev=hidden_t_prev)
    totals = fc(concat([x_t, hidden_t_prev], 1), 4 * width, 1, param_attr, bias_attr, name=name)
    admit, forget, emit, candidate = split(totals, 4)
    kept = activated(forget + forget_bias, "sigmoid") * cell_t_prev
    cell = kept + activated(admit, "sigmoid") * activated(candidate, "tanh")
    return activated(emit, "sigmoid") * activated(cell, "tanh"), cell


def _gru(
    stem: str,
    width: int,
    dtype: DTypeLike,
    param_attr: ParamAttrLike,
    bias_attr: ParamAttrLike,
    gate_activation: str,
    candidate_activation: str,
    origin_mode: bool,
) -> Callable[[Variable, Variable], Sequence[Variable]]:
    """Create the parameters, and return the function that appends a step."""
    weight = parameter(param_attr, stem, [width, 3 * width], dtype)
    of_gates, of_candidate = split(reshape(weight, [3 * width, width]), [2 * width, width], 0)
    of_gates = reshape(of_gates, [width, 2 * width])
    bias = _bias(bias_attr, stem, 3 * width, dtype)

    def step(x: Variable, hidden: Variable) -> Sequence[Variable]:
        (u, r, c), (from_u, from_r) = split(x + bias, 3), split(mul(hidden, of_gates), 2)
        update, reset = (_activated(total, gate_activation) for total in (u + from_u, r + from_r))
        kept = reset * hidden
        candidate = _activated(c + mul(kept, of_candidate), candidate_activation)
        start, end = (candidate, hidden) if origin_mode else (hidden, candidate)
        return start + update * (end - start), kept, update, reset, candidate

    return step


def _scan(
    stem: str,
    step: Callable[..., Sequence[Variable]],
    x: Variable,
    initials: Sequence[Variable | None],
    width: int,
    reverse: bool,
) -> list[Variable]:
    """The states after each `step(row, *states)`. Reversing only changes how rows are packed."""
    rnn, ordered = DynamicRNN(stem), sequence_reverse(x) if reverse else x
    with rnn.block():
        row = rnn.step_input(ordered, level=x.lod_level - 1)
        states = [rnn.memory(initial, [width], dtype=x.dtype) for initial in initials]
        for state, new in zip(states, step(row, *states), strict=True):
            rnn.update_memory(state, new)
            rnn.output(new)
    return [sequence_reverse(y) if reverse else y for y in rnn.results()]


def _bias(attr: ParamAttrLike, stem: str, columns: int, dtype: DTypeLike) -> Variable:
    if attr is False:
        return fill_constant([1, columns], dtype, 0)
    return parameter(attr, stem, [1, columns], dtype, is_bias=True)


def _activated(x: Variable, act: str) -> Variable:
    return activated(x, None if act == "identity" else act)


def _hidden_width(
    layer: str,
    x: Variable,
    size: int,
    blocks: int,
    sequences: bool = True,
    **states: Variable | None,
) -> int:
    site, columns = row_width(layer, x, sequences)
    if size % blocks:
        raise site.error(f"size is {blocks} times the hidden width, so it cannot be {size}")
    if columns != size:
        raise site.error(
            f"a hidden width of {size // blocks} needs an input of {size} columns, not {columns}; "
            f"project it first with fc(input, {size})"
        )
    _check_states(site, size // blocks, **states)
    return size // blocks


def _check_states(site: Site, width: int, **states: Variable | None) -> None:
    for name, state in states.items():
        if state is not None and (variable(state, name).shape or ())[1:] != (width,):
            raise site.error(f"{name} must be [batch, {width}], not {state.describe()}")
