"""Recurrent cells, attention, and the ops that rearrange sequences."""

import numpy as np

from conformance.models import VOCABULARY, classify, ids, model, review, sparse_embedding


def sentence(rng):
    return review(rng)[0]


def words_and_label(fl):
    words, label = ids(fl, "words", 1), ids(fl, "label")
    return words, label, sparse_embedding(fl, words)


@model
def stacked_lstm(fl):
    layers, (words, label, x) = fl.layers, words_and_label(fl)
    lower = layers.fc(x, 12)
    forward, _ = layers.dynamic_lstm(lower, 12)
    backward, _ = layers.dynamic_lstm(layers.fc([lower, forward], 12), 12, is_reverse=True)
    loss = classify(fl, layers.sequence_pool(backward, "max"), label)
    return [words, label], loss, fl.optimizer.Momentum(0.2, 0.9), review


@model
def lstm_with_initial_state_and_other_activations(fl):
    layers, (words, label, x) = fl.layers, words_and_label(fl)
    h_0, c_0 = (layers.fc(layers.sequence_pool(x, kind), 3) for kind in ("sum", "last"))
    options = {"cell_activation": "identity", "candidate_activation": "relu"}
    states = layers.dynamic_lstm(
        layers.fc(x, 12), 12, h_0, c_0, use_peepholes=False, is_reverse=True, **options
    )
    states[1].stop_gradient = True  # Fluid drops the gradient of the cell's output in any case.
    loss = classify(fl, [layers.sequence_first_step(state) for state in states], label)
    return [words, label], loss, fl.optimizer.SGD(0.5), review


@model
def bidirectional_gru(fl):
    layers, (words, label, x) = fl.layers, words_and_label(fl)
    forward = layers.dynamic_gru(layers.fc(x, 15), 5)
    last = layers.sequence_last_step(forward)
    backward = layers.dynamic_gru(layers.fc(x, 15), 5, is_reverse=True, h_0=last, origin_mode=True)
    loss = classify(fl, layers.sequence_pool(layers.concat([forward, backward], 1), "sqrt"), label)
    return [words, label], loss, fl.optimizer.Adam(0.02), review


@model
def translation_with_attention(fl):
    layers = fl.layers
    source, target, following = (ids(fl, name, 1) for name in ("source", "target", "following"))
    encoded = layers.dynamic_gru(layers.fc(sparse_embedding(fl, source), 9), 3)
    keys, start = layers.fc(encoded, 5), layers.fc(layers.sequence_last_step(encoded), 4)
    embedded, rnn = sparse_embedding(fl, target), layers.DynamicRNN()
    with rnn.block():
        word = rnn.step_input(embedded)
        values, own_keys = rnn.static_input(encoded), rnn.static_input(keys)
        state = rnn.memory(init=start, need_reorder=True)
        query = layers.sequence_expand(layers.fc(state, 5), own_keys)
        scores = layers.fc(layers.tanh(own_keys + query), 1, bias_attr=False)
        weights = layers.reshape(layers.sequence_softmax(scores), [-1])
        context = layers.sequence_pool(layers.elementwise_mul(values, weights, axis=0), "sum")
        new_state = layers.gru_unit(layers.fc([word, context], 12), state, 12)[0]
        rnn.update_memory(state, new_state)
        rnn.output(new_state)
    loss = layers.mean(layers.softmax_with_cross_entropy(layers.fc(rnn(), VOCABULARY), following))

    def sample(rng):
        translated = sentence(rng)
        return sentence(rng), [0, *translated[:-1]], translated

    return [source, target, following], loss, fl.optimizer.SGD(1.0), sample


@model
def rearranged_sequences(fl):
    layers, (words, label, x) = fl.layers, words_and_label(fl)
    title = ids(fl, "title", 1)
    joined = layers.sequence_concat([layers.sequence_reverse(x), sparse_embedding(fl, title)])
    halves = layers.sequence_reshape(joined, 2)
    halves = halves * layers.sequence_expand_as(layers.sequence_pool(halves, "sum"), halves)
    ahead = layers.row_conv(layers.sequence_conv(halves, 3, 2, padding_start=1, act="tanh"), 2)
    loss = classify(fl, layers.sequence_pool(ahead, "average"), label)
    inputs = [words, label, title]
    return inputs, loss, fl.optimizer.SGD(0.5), lambda rng: (*review(rng), sentence(rng))


@model
def padded_and_masked(fl):
    layers, (words, label, x) = fl.layers, words_and_label(fl)
    padded, lengths = layers.sequence_pad(x, layers.assign(np.array([0.5], "float32")), maxlen=6)
    hidden = layers.fc(padded, 3, num_flatten_dims=2, act="tanh")
    masked = layers.elementwise_mul(hidden, layers.sequence_mask(lengths, 6, "float32"), axis=0)
    restored = layers.lod_reset(layers.sequence_unpad(hidden, lengths), x)
    features = [padded, layers.reduce_sum(masked, 1), layers.sequence_last_step(restored)]
    return [words, label], classify(fl, features, label), fl.optimizer.SGD(0.5), review


@model
def lstm_unit_in_a_static_rnn(fl):
    layers = fl.layers
    x, label = layers.data("x", [5, 4]), ids(fl, "label")
    steps, start = layers.transpose(layers.fc(x, 4, 2), [1, 0, 2]), layers.fc(x, 3)
    rnn = layers.StaticRNN()
    with rnn.step():
        hidden = rnn.memory(init=start)
        row = rnn.step_input(steps)
        cell = rnn.memory(shape=[-1, 3], batch_ref=row, init_value=0.25)
        new_hidden, new_cell = layers.lstm_unit(row, hidden, cell, forget_bias=1.0)
        rnn.update_memory(hidden, new_hidden)
        rnn.update_memory(cell, new_cell)
        rnn.step_output(new_hidden)
    loss = classify(fl, layers.transpose(rnn(), [1, 0, 2]), label)
    return [x, label], loss, fl.optimizer.SGD(0.5), lambda rng: (rng.randn(5, 4), [rng.randint(2)])


@model
def self_attention_and_glu(fl):
    x, label = fl.layers.data("x", [5, 12]), ids(fl, "label")
    gated = fl.nets.glu(x)
    heads = fl.nets.scaled_dot_product_attention(gated, gated, x, num_heads=3)
    single = fl.nets.scaled_dot_product_attention(heads, x, gated)
    loss = classify(fl, single, label)
    return [x, label], loss, fl.optimizer.SGD(0.1), lambda rng: (rng.randn(5, 12), [rng.randint(2)])


@model
def text_cnn_global_clip(fl):
    words, label, x = words_and_label(fl)
    towers = [fl.nets.sequence_conv_pool(x, 3, n, act="tanh", pool_type="sqrt") for n in (3, 4)]
    rate = fl.layers.exponential_decay(1.0, 2, 0.5)
    optimizer = fl.optimizer.SGD(rate, grad_clip=fl.clip.GradientClipByGlobalNorm(0.1))
    return [words, label], classify(fl, towers, label), optimizer, review


@model
def nested_rnn_on_documents(fl):
    layers, document, label = fl.layers, ids(fl, "document", 2), ids(fl, "label")
    x, outer = layers.embedding(document, [VOCABULARY, 4]), layers.DynamicRNN()
    with outer.block():
        words, summary, inner = outer.step_input(x), outer.memory(shape=[3]), layers.DynamicRNN()
        with inner.block():
            word, state = inner.step_input(words), inner.memory(init=summary, need_reorder=True)
            new_state = layers.fc([word, state], 3, act="tanh")
            inner.update_memory(state, new_state)
            inner.output(new_state)
        new_summary = layers.fc([layers.sequence_last_step(inner()), summary], 3, act="tanh")
        outer.update_memory(summary, new_summary)
        outer.output(new_summary)
    loss = classify(fl, layers.sequence_last_step(outer()), label)

    def sample(rng):
        return [sentence(rng) for _ in range(rng.randint(1, 4))], [rng.randint(2)]

    return [document, label], loss, fl.optimizer.SGD(0.5), sample


@model
def crf_tagger(fl):
    """The share of right tags is added to the loss, so that the record holds the decoder too."""
    layers, words, tags = fl.layers, ids(fl, "words", 1), ids(fl, "tags", 1)
    scores = layers.fc(sparse_embedding(fl, words), 4)
    cost = layers.linear_chain_crf(scores, tags, fl.ParamAttr("moves", learning_rate=0.5))
    right = layers.cast(layers.crf_decoding(scores, fl.ParamAttr("moves"), tags), "float32")
    right.stop_gradient = True

    def sample(rng):
        words = sentence(rng)
        return words, [word % 4 for word in words]

    return [words, tags], layers.mean(cost) + layers.mean(right), fl.optimizer.SGD(0.5), sample
