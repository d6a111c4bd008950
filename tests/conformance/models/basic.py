"""A line, pooling and loops."""

from conformance.models import VOCABULARY, classify, ids, model, review, sparse_embedding


@model
def line(fl):
    x, y = fl.layers.data("x", [5]), fl.layers.data("y", [1])
    loss = fl.layers.mean(fl.layers.square_error_cost(fl.layers.fc(x, 1), y))
    return [x, y], loss, fl.optimizer.SGD(0.1), lambda rng: (rng.randn(5), rng.randn(1))


@model
def six_pools_with_empty_sequences(fl):
    words, label = ids(fl, "words", 1), ids(fl, "label")
    x = sparse_embedding(fl, words)
    kinds = "average", "sum", "sqrt", "max", "last", "first"
    pools = fl.layers.concat([fl.layers.sequence_pool(x, kind) for kind in kinds], axis=1)
    loss = classify(fl, pools, label)
    return [words, label], loss, fl.optimizer.Adagrad(0.1), lambda rng: review(rng, shortest=0)


@model
def dynamic_rnn_lstm(fl):
    words, label = ids(fl, "words", 1), ids(fl, "label")
    x = sparse_embedding(fl, words)
    rnn = fl.layers.DynamicRNN()
    with rnn.block():
        word = rnn.step_input(x)
        h, c = rnn.memory(shape=[5]), rnn.memory(shape=[5])
        f, i, o, g = (fl.layers.fc([word, h], 5, act=act) for act in ["sigmoid"] * 3 + ["tanh"])
        new_c = f * c + i * g
        new_h = o * fl.layers.tanh(new_c)
        rnn.update_memory(c, new_c)
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    loss = classify(fl, fl.layers.sequence_last_step(rnn()), label)
    return [words, label], loss, fl.optimizer.Adam(0.02), review


@model
def hand_built_while(fl):
    layers = fl.layers
    flow = getattr(layers, "control_flow", layers)  # Fluid keeps the rank-table ops there.
    words, label = ids(fl, "words", 1), layers.data("label", [1])
    x = layers.embedding(words, [VOCABULARY, 4])
    table = flow.lod_rank_table(x)
    steps, longest = flow.lod_tensor_to_array(x, table), flow.max_sequence_len(table)
    t = layers.fill_constant([1], "int64", 0)
    first = layers.fill_constant_batch_size_like(layers.array_read(steps, t), [-1, 5], "float32", 0)
    first.stop_gradient = False
    memories, outputs = layers.array_write(first, t), layers.create_array("float32")
    running = layers.less_than(t, longest)
    with layers.While(running).block():
        memory = flow.shrink_memory(layers.array_read(memories, t), t, table)
        hidden = layers.fc([memory, layers.array_read(steps, t)], 5, act="tanh")
        layers.array_write(hidden, t, outputs)
        layers.increment(t, in_place=True)
        layers.array_write(hidden, t, memories)
        layers.less_than(t, longest, cond=running)
    last = layers.sequence_pool(flow.array_to_lod_tensor(outputs, table), "last")
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(layers.fc(last, 1), label))
    return [words, label], loss, fl.optimizer.SGD(0.5), review
