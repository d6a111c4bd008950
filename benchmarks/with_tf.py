"""The workloads as TensorFlow graphs: alone, or asynchronous workers on its C++ servers.

Each worker drives its own session, so no coordinator competes for the cores.
"""

from contextlib import contextmanager

import tensorflow.compat.v1 as tf
from member import SERVER_ADDRESSES, THREADS, TRAINER_ADDRESSES
from workloads import SLOTS, padded

_OPTIMIZERS = {
    "adam": tf.train.AdamOptimizer,
    "adagrad": tf.train.AdagradOptimizer,
    "momentum": lambda rate: tf.train.MomentumOptimizer(rate, 0.9),
}


@contextmanager
def training(workload, device, member):
    tf.disable_eager_execution()
    config = tf.ConfigProto(intra_op_parallelism_threads=THREADS, inter_op_parallelism_threads=2)
    target, placement = ("", None) if member.mode == "local" else _join(member, config)
    with tf.device(placement):
        graph = _Graph(workload)
        update = _OPTIMIZERS[workload.optimizer](workload.rate).minimize(graph.loss)
    session = tf.Session(target, config=config)
    session.run(tf.global_variables_initializer())
    run = session.make_callable([graph.loss, update], list(graph.inputs.values()))

    def feed(batch):
        return [padded(batch) if name == "padded" else batch[name] for name in graph.inputs]

    yield feed, lambda feed: run(*feed)[0]


def _join(member, config):
    cluster = tf.train.ClusterSpec({"ps": SERVER_ADDRESSES, "worker": TRAINER_ADDRESSES})
    job, worker = "ps" if member.serving else "worker", f"/job:worker/task:{member.rank}"
    server = tf.distribute.Server(cluster, job, member.rank, config=config)
    if member.serving:
        server.join()
    config.device_filters.extend(["/job:ps", worker])
    return server.target, tf.train.replica_device_setter(worker_device=worker, cluster=cluster)


class _Graph:
    def __init__(self, workload):
        self.workload, self.inputs = workload, {}
        x = getattr(self, f"_{workload.model}")()
        for _ in range(workload.depth):
            x = tf.nn.relu(_dense(x, workload.hidden))
        labels, logits = self._input("label", tf.int64, None), _dense(x, workload.classes)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        self.loss = tf.reduce_mean(losses)

    def _lstm(self):
        batch, size = self.workload.batch, self.workload.hidden
        x = self._embedded(tf.transpose(self._input("padded", tf.int64, None, None)))
        zeros, no_peepholes = tf.zeros([batch, size]), tf.zeros([size])
        states = tf.raw_ops.BlockLSTMV2(
            seq_len_max=tf.cast(tf.shape(x)[0], tf.int64),
            x=x,
            w=_weight(self.workload.width + size, 4 * size),
            b=_weight(4 * size),
            **dict.fromkeys(["cs_prev", "h_prev"], zeros),
            **dict.fromkeys(["wci", "wcf", "wco"], no_peepholes),
        ).h
        ends = tf.stack([self._input("lengths", tf.int32, None) - 1, tf.range(batch)], 1)
        return tf.ensure_shape(tf.gather_nd(states, ends), [None, size])

    def _bow(self):
        rows, places = self._distinct_rows(self._input("ids", tf.int64, None))
        segments = tf.repeat(tf.range(self.workload.batch), self._input("lengths", tf.int32, None))
        return tf.sparse.segment_sqrt_n(rows, places, segments)

    def _ctr(self):
        slots = self._embedded(self._input("ids", tf.int64, None, SLOTS))
        return tf.concat([tf.reshape(slots, [-1, SLOTS * self.workload.width]), self._mlp()], 1)

    def _mlp(self):
        return self._input("dense", tf.float32, None, *self.workload.shape)

    def _input(self, name, dtype, *shape):
        self.inputs[name] = tf.placeholder(dtype, shape)
        return self.inputs[name]

    def _embedded(self, ids):
        rows, places = self._distinct_rows(ids)
        return tf.gather(rows + 0, places)  # The sum keeps this second lookup on the worker.

    def _distinct_rows(self, ids):
        """Each of them crosses the network once."""
        distinct, places = tf.unique(tf.reshape(ids, [-1]))
        table = _weight(self.workload.rows, self.workload.width)
        return tf.identity(tf.gather(table, distinct)), tf.reshape(places, tf.shape(ids))


def _weight(*shape):
    return tf.Variable(tf.random.uniform(shape, -0.05, 0.05))


def _dense(x, size):
    return tf.nn.bias_add(tf.matmul(x, _weight(x.shape[-1], size)), _weight(size))
