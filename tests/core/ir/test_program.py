import numpy as np
import pytest

import headrace as hr
from headrace import layers as L
from headrace.core.ir.slicing import pruned


@pytest.fixture
def block():
    return hr.default_main_program().global_block()


def test_blocks_are_numbered_by_creation_and_know_their_parents():
    program = hr.Program()
    first = program.create_block()
    inner, second = program.create_block(first), program.create_block()
    assert [(b.idx, b.parent_idx) for b in program.blocks] == [(0, -1), (1, 0), (2, 1), (3, 0)]
    assert (inner.parent, second.parent) == (first, program.global_block())
    assert program.global_block().parent is None


def test_a_block_sees_its_ancestors_variables_but_not_its_childrens_or_siblings(block):
    child, sibling = block.program.create_block(), block.program.create_block()
    outer, inner = block.create_var("outer", [1]), child.create_var("inner", [1])
    assert block.program.create_block(child).var("outer") is outer
    assert child.var("inner") is inner
    for other in (block, sibling):
        with pytest.raises(KeyError, match="no variable 'inner'"):
            other.var("inner")


def test_a_blocks_own_variable_hides_its_parents(block):
    child = block.program.create_block()
    outer, inner = block.create_var("x", [1]), child.create_var("x", [2])
    assert (block.var("x"), child.var("x")) == (outer, inner)


def test_a_prepended_op_comes_first_and_runs_first(block, interpreted):
    x = block.create_var("x", [1])
    doubled = block.append_op("scale", {"X": x}, {"Out": x}, {"scale": 2})
    raised = block.append_op("increment", {"X": "x"}, {"Out": "x"})
    attrs = {"shape": [1], "dtype": "float32", "value": 3}
    filled = block.prepend_op("fill_constant", {}, {"Out": x}, attrs)
    assert block.ops == [filled, doubled, raised]
    assert hr.Executor().run(fetch_list=x) == [7]


def test_slots_hold_lists_of_names(block):
    a, b = L.data("a", [2]), L.data("b", [2])
    op = block.append_op("concat", {"X": [a, "b"]}, {"Out": block.create_var("c")}, {"axis": 1})
    assert (op.input_names, op.input("X")) == (["X"], ["a", "b"])
    assert (op.output_names, op.output("Out")) == (["Out"], ["c"])
    assert op.input_variables("X") == [a, b]
    with pytest.raises(KeyError, match="concat has no input 'Y'"):
        op.input("Y")


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (True, "BOOL"),
        (-(2**63), "INT"),
        (np.int32(3), "INT"),
        (0.1, "FLOAT"),
        (float("inf"), "FLOAT"),
        ("naïve\n\0", "STRING"),
        ([True, False], "BOOLS"),
        ([1, 2], "INTS"),
        ([], "INTS"),
        ([1, 0.1], "FLOATS"),
        (["a", ""], "STRINGS"),
    ],
)
def test_an_attribute_keeps_its_type_and_value_through_protobuf(block, value, kind):
    L.relu(L.data("x", [1]))
    block.ops[0].set_attr("extra", value)
    copy = hr.Program.parse_from_string(block.program.serialize_to_string())
    for op in (block.ops[0], copy.global_block().ops[0]):
        assert (op.attr("extra"), op.attr_type("extra")) == (value, hr.AttrType[kind])


@pytest.mark.parametrize("value", [{"a": 1}, [1, "a"], [[1]], None, 2**63, [-(2**70)]])
def test_an_attribute_that_protobuf_cannot_hold_is_refused(block, value):
    L.relu(L.data("x", [1]))
    with pytest.raises(ValueError, match="attribute 'extra'"):
        block.ops[0].set_attr("extra", value)


def test_an_op_keeps_its_own_copy_of_a_list(block):
    shape = [2, 3]
    L.fill_constant(shape, "float32", 0)
    shape.append(4)
    block.ops[0].attr("shape").append(5)
    assert block.ops[0].attr("shape") == [2, 3]


def test_shapes_and_dtypes_are_known_as_the_model_is_built():
    words = L.data("words", [1], dtype="int64", lod_level=2)
    embedded = L.embedding(words, [10, 6], dtype="float64")
    pooled = L.sequence_pool(embedded, "max")
    assert [x.describe() for x in (embedded, pooled, L.fc(pooled, 2) < 0, L.mean(pooled))] == [
        "float64[-1, 6] lod_level=2",
        "float64[-1, 6] lod_level=1",
        "bool[-1, 2] lod_level=1",
        "float64[1]",
    ]


def test_a_refused_op_is_not_added(block):
    with pytest.raises(hr.ProgramError):
        L.data("x", [2]) + L.data("y", [3])
    assert block.ops == []


def model_with_everything():
    words = L.data("words", [1], dtype="int64", lod_level=1)
    x = L.embedding(words, [5, 2], is_sparse=True, param_attr=hr.ParamAttr(learning_rate=0.1))
    rnn = hr.layers.DynamicRNN()
    with rnn.block():
        h, t = L.assign(rnn.step_input(x)), L.zeros([1], "int64")
        running = t < 2
        with L.While(running).block():
            L.assign(L.fc(h, 2, bias_attr=hr.ParamAttr(trainable=False)), h)
            L.assign(L.increment(t) < 2, running)
        rnn.output(h + L.assign(np.array([0.1, 0.2], "float32")) * L.uniform_random([2]))
    loss = L.mean(rnn())
    hr.optimizer.Adam().minimize(loss)
    hr.default_main_program().random_seed = 11
    return loss, {"words": hr.create_lod_tensor([[1, 4], [2]], [[2, 1]])}


def fields(item):
    return {k: v for k, v in vars(item).items() if k not in ("block", "_attrs")}


def test_a_round_trip_through_protobuf_loses_nothing(interpreted):
    loss, feed = model_with_everything()
    originals = hr.default_startup_program(), hr.default_main_program()
    copies = [hr.Program.parse_from_string(p.serialize_to_string()) for p in originals]
    for original, copy in zip(originals, copies, strict=True):
        assert str(copy) == str(original)
        for a, b in zip(original.blocks, copy.blocks, strict=True):
            for x, y in zip([*a.vars.values(), *a.ops], [*b.vars.values(), *b.ops], strict=True):
                assert (type(x), fields(x)) == (type(y), fields(y))

    def losses(startup, main):
        executor, scope = hr.Executor(), hr.Scope()
        executor.run(startup, scope=scope)
        return [executor.run(main, feed, loss.name, scope=scope) for _ in range(3)]

    assert losses(*copies) == losses(*originals)


def test_bytes_that_are_no_whole_program_are_refused():
    model_with_everything()
    data = hr.default_main_program().serialize_to_string()
    for broken in (b"", b"text", data[:100], data.replace(b"words", b"wordz", 1)):
        with pytest.raises(hr.ProgramError, match="not a Headrace program"):
            hr.Program.parse_from_string(broken)


def test_the_printed_form_shows_blocks_variables_and_ops():
    h = L.fc(L.data("x", [3]), 2, param_attr="w", bias_attr=False)
    running = L.mean(h) < L.mean(h)
    with L.While(running).block():
        L.logical_not(running, out=running)
    assert str(hr.default_main_program()).splitlines() == [
        "block 0:",
        "    data x: float32[-1, 3]",
        "    param w: float32[3, 2]",
        "    var fc_0.tmp_0: float32[-1, 2]",
        "    var mean.tmp_0: float32[1]",
        "    var mean.tmp_1: float32[1]",
        "    var less_than.tmp_0: bool[1]",
        "    fc_0.tmp_0 = mul(X=x, Y=w, x_num_col_dims=1)",
        "    mean.tmp_0 = mean(X=fc_0.tmp_0)",
        "    mean.tmp_1 = mean(X=fc_0.tmp_0)",
        "    less_than.tmp_0 = less_than(X=mean.tmp_0, Y=mean.tmp_1)",
        "    less_than.tmp_0 = while(X=less_than.tmp_0, Condition=less_than.tmp_0, "
        "sub_block=block 1)",
        "block 1 (in block 0):",
        "    less_than.tmp_0 = logical_not(X=less_than.tmp_0)",
    ]


def test_a_clone_and_its_original_change_independently(block):
    L.scale(L.data("x", [1]), 2)
    before, clone = str(block.program), block.program.clone()
    clone.global_block().ops[0].set_attr("scale", 3)
    with hr.program_guard(clone):
        L.fc(clone.global_block().var("x"), 1)
    assert str(block.program) == before != str(clone)


def test_a_clone_for_test_gives_the_same_loss_and_trains_nothing(interpreted):
    loss, feed = model_with_everything()
    test, executor = hr.default_main_program().clone(for_test=True), hr.Executor()
    executor.run(hr.default_startup_program())
    before = dict(hr.Parameters())
    tested = executor.run(test, feed, loss)
    np.testing.assert_equal(dict(hr.Parameters()), before)
    assert executor.run(feed=feed, fetch_list=loss) == tested


def test_a_clone_for_test_sets_is_test_in_every_block(block):
    model_with_everything()
    block.program.block(2).ops[0].set_attr("is_test", False)
    assert block.program.clone(for_test=True).block(2).ops[0].attr("is_test") is True
    assert block.program.clone().block(2).ops[0].attr("is_test") is False


def test_a_program_pruned_of_its_loop_can_still_be_cloned():
    model_with_everything()
    kept = L.fc(L.data("x", [1]), 1, param_attr="w", bias_attr=False)
    clone = pruned(hr.default_main_program(), [kept.name]).clone()
    assert [op.type for block in clone.blocks for op in block.ops] == ["mul"]
    assert list(hr.Parameters(clone)) == ["w"]


def test_layers_added_under_restarted_names_overwrite_no_variable(interpreted):
    """As when a parsed program is extended in another process."""
    x, outputs = L.data("x", [1]), []
    for factor in (2, 3):
        with hr.unique_name.guard():
            outputs.append(x * factor)
    assert hr.Executor().run(feed={"x": [[1]]}, fetch_list=outputs) == [2, 3]
