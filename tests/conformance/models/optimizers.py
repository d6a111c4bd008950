"""Optimizers, clips, regularizers and schedules."""

from conformance.models import classify, ids, model, review, sparse_embedding


def bag_of_words(fl, optimizer, **hidden_options):
    words, label = ids(fl, "words", 1), ids(fl, "label")
    pooled = fl.layers.sequence_pool(sparse_embedding(fl, words), "sum")
    hidden = fl.layers.fc(pooled, 3, act="tanh", param_attr=fl.ParamAttr(**hidden_options))
    return [words, label], classify(fl, hidden, label), optimizer, review


@model
def mlp_nesterov_l2_piecewise(fl):
    layers = fl.layers
    x, label = layers.data("x", [6]), ids(fl, "label")
    logits = layers.fc(layers.fc(layers.fc(x, 9, act="relu"), 7, act="tanh"), 3)
    loss = layers.mean(layers.softmax_with_cross_entropy(logits, label))
    rate, penalty = layers.piecewise_decay([2, 4], [0.3, 0.1, 0.02]), fl.regularizer.L2Decay(0.05)
    optimizer = fl.optimizer.Momentum(rate, 0.9, use_nesterov=True, regularization=penalty)
    return [x, label], loss, optimizer, lambda rng: (rng.randn(6), [rng.randint(3)])


@model
def word2vec_shared_table(fl):
    layers, inputs = fl.layers, [ids(fl, "word" + str(n)) for n in range(4)]
    context = [layers.embedding(w, [23, 4], is_sparse=True, param_attr="table") for w in inputs[:3]]
    hidden = layers.fc(layers.concat(context, axis=1), 8, act="sigmoid")
    loss = layers.mean(layers.softmax_with_cross_entropy(layers.fc(hidden, 23), inputs[3]))
    optimizer = fl.optimizer.RMSProp(0.01, momentum=0.5)
    return inputs, loss, optimizer, lambda rng: tuple(rng.randint(0, 23, (4, 1)).tolist())


@model
def adam_global_clip_warmup_noam(fl):
    rate = fl.layers.linear_lr_warmup(fl.layers.noam_decay(16, 4), 3, 0.0, 0.1)
    clip = fl.clip.GradientClipByGlobalNorm(0.2)
    return bag_of_words(fl, fl.optimizer.Adam(rate, grad_clip=clip), learning_rate=0.5)


@model
def centered_rmsprop_value_clip_cosine(fl):
    rate, clip = fl.layers.cosine_decay(0.02, 2, 3), fl.clip.GradientClipByValue(0.05, -0.02)
    return bag_of_words(fl, fl.optimizer.RMSProp(rate, centered=True, grad_clip=clip))


@model
def adagrad_norm_clip_own_regularizer(fl):
    clip, penalty = fl.clip.GradientClipByNorm(0.1), fl.regularizer.L2Decay(0.1)
    optimizer = fl.optimizer.Adagrad(0.1, 1e-3, regularization=penalty, grad_clip=clip)
    return bag_of_words(fl, optimizer, regularizer=fl.regularizer.L1Decay(0.02), learning_rate=3)


@model
def ftrl_inverse_time(fl):
    """Its two penalties are equal, since Fluid takes l1 for both."""
    rate = fl.layers.inverse_time_decay(0.3, 2, 0.5, staircase=True)
    return bag_of_words(fl, fl.optimizer.Ftrl(rate, l1=0.01, l2=0.01))


@model
def adamax_polynomial_cycle(fl):
    return bag_of_words(fl, fl.optimizer.Adamax(fl.layers.polynomial_decay(0.05, 2, 0.01, 2, True)))


@model
def decayed_adagrad_natural_exp(fl):
    rate = fl.layers.natural_exp_decay(0.02, 3, 0.7)
    return bag_of_words(fl, fl.optimizer.DecayedAdagrad(rate, 0.9, 1e-4))


@model
def sgd_set_gradient_clip_exponential(fl):
    built = bag_of_words(fl, fl.optimizer.SGD(fl.layers.exponential_decay(1.0, 2, 0.5)))
    fl.clip.set_gradient_clip(fl.clip.GradientClipByGlobalNorm(0.1))
    return built
