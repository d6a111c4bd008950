"""The workloads in Fluid's API, which Headrace shares. `fluid` is either library."""

from workloads import DEEP_LAYERS, SLOTS


def model(fluid, workload):
    """The loss and the optimizer."""
    layers = fluid.layers
    x = getattr(_Features(layers, workload), f"of_{workload.model}")()
    for _ in range(workload.depth):
        x = layers.fc(x, workload.hidden, act="relu")
    logits, label = layers.fc(x, workload.classes), layers.data("label", [1], dtype="int64")
    optimizer = {
        "adam": fluid.optimizer.Adam,
        "adagrad": fluid.optimizer.Adagrad,
        "momentum": lambda rate: fluid.optimizer.Momentum(rate, 0.9),
    }[workload.optimizer](workload.rate)
    return layers.mean(layers.softmax_with_cross_entropy(logits, label)), optimizer


def feed(workload, create_lod_tensor, place, batch):
    fed = {name: x.reshape(-1, 1) if x.dtype.kind == "i" else x for name, x in batch.items()}
    if workload.length:
        fed["ids"] = create_lod_tensor(fed["ids"], [fed.pop("lengths").ravel().tolist()], place)
    if workload.model == "tables":
        del fed["ids"]
        fed.update((f"ids{k}", batch["ids"][:, [k]]) for k in range(SLOTS))
    return fed


class _Features:
    """What each model makes of a sample, before its last dense layers."""

    def __init__(self, layers, workload):
        self.layers, self.workload, self.size = layers, workload, workload.hidden

    def of_mlp(self):
        return self.layers.data("dense", list(self.workload.shape))

    def of_bow(self):
        return self.layers.sequence_pool(self._embedded(), "sqrt")

    def of_ctr(self):
        slots = self.layers.reshape(self._embedded(), [-1, SLOTS * self.workload.width])
        return self.layers.concat([slots, self.of_mlp()], 1)

    def of_tables(self):
        slots = [self._embedded(f"ids{k}") for k in range(SLOTS)]
        return self.layers.concat([*slots, self.of_mlp()], 1)

    def of_lstm(self):
        words, rnn = self._embedded(), self.layers.DynamicRNN()
        with rnn.block():
            word = rnn.step_input(words)
            hidden, cell = rnn.memory(shape=[self.size]), rnn.memory(shape=[self.size])
            new_hidden, new_cell = self._cell(word, hidden, cell)
            rnn.update_memory(cell, new_cell)
            rnn.update_memory(hidden, new_hidden)
            rnn.output(new_hidden)
        return self.layers.sequence_last_step(rnn())

    def of_fused_lstm(self):
        return self.layers.sequence_last_step(self._dynamic_lstm(self._embedded()))

    def of_stacked(self):
        lower = self._dynamic_lstm(self._embedded())
        return self.layers.sequence_first_step(self._dynamic_lstm(lower, is_reverse=True))

    def of_gru(self):
        projected = self.layers.fc(self._embedded(), 3 * self.size)
        return self.layers.sequence_last_step(self.layers.dynamic_gru(projected, self.size))

    def of_while(self):
        """`of_lstm` from the ops that Fluid builds its DynamicRNN of."""
        layers, words = self.layers, self._embedded()
        table = layers.lod_rank_table(words)
        steps, count = layers.lod_tensor_to_array(words, table), layers.max_sequence_len(table)
        step, first = layers.zeros([1], "int64"), layers.sequence_first_step(words)
        zeros = layers.fill_constant_batch_size_like(first, [-1, self.size], "float32", 0)
        memories = [layers.array_write(zeros, step) for _ in range(2)]
        outputs, running = layers.create_array("float32"), layers.less_than(step, count)
        with layers.While(running).block():
            old = [layers.shrink_memory(layers.array_read(m, step), step, table) for m in memories]
            hidden, cell = self._cell(layers.array_read(steps, step), *old)
            layers.array_write(hidden, step, outputs)
            layers.increment(step)
            layers.array_write(hidden, step, memories[0])
            layers.array_write(cell, step, memories[1])
            layers.less_than(step, count, cond=running)
        return layers.sequence_last_step(layers.array_to_lod_tensor(outputs, table))

    def of_attention(self):
        """At each word, a GRU attends to its whole sequence."""
        layers, words = self.layers, self._embedded()
        keys, rnn = layers.fc(words, self.size), layers.DynamicRNN()
        with rnn.block():
            word = rnn.step_input(words)
            values, own_keys = rnn.static_input(words), rnn.static_input(keys)
            state = rnn.memory(shape=[self.size])
            query = layers.sequence_expand(layers.fc(state, self.size), own_keys)
            scores = layers.fc(layers.tanh(own_keys + query), 1, bias_attr=False)
            context = layers.sequence_pool(values * layers.sequence_softmax(scores), "sum")
            projected = layers.fc([word, context], 3 * self.size)
            new_state = layers.gru_unit(projected, state, 3 * self.size)[0]
            rnn.update_memory(state, new_state)
            rnn.output(new_state)
        return layers.sequence_last_step(rnn())

    def of_text_cnn(self):
        windows = self.layers.sequence_conv(self._embedded(), self.size, 3, act="tanh")
        return self.layers.sequence_pool(windows, "max")

    def of_conv(self):
        x = self.of_mlp()
        for filters in (self.size, 2 * self.size):
            x = self.layers.conv2d(x, filters, 3, padding=1, act="relu")
            x = self.layers.pool2d(x, 2, "max", 2)
        return x

    def of_deep(self):
        x = self.layers.fc(self.of_mlp(), self.size)
        for _ in range(DEEP_LAYERS):
            x = self.layers.fc(x, self.size, act="tanh")
        return x

    def _embedded(self, name="ids"):
        workload = self.workload
        ids = self.layers.data(name, [1], dtype="int64", lod_level=int(workload.length > 0))
        return self.layers.embedding(ids, [workload.rows, workload.width], is_sparse=True)

    def _cell(self, word, hidden, cell):
        layers, activations = self.layers, ("sigmoid", "sigmoid", "sigmoid", "tanh")
        forget, admit, emit, new = (
            layers.fc([word, hidden], self.size, act=a) for a in activations
        )
        cell = forget * cell + admit * new
        return emit * layers.tanh(cell), cell

    def _dynamic_lstm(self, x, is_reverse=False):
        projected, options = self.layers.fc(x, 4 * self.size), {"use_peepholes": False}
        return self.layers.dynamic_lstm(projected, 4 * self.size, is_reverse=is_reverse, **options)[
            0
        ]
