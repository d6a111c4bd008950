"""Images, normalisation, attention, losses and branches."""

from conformance.models import VOCABULARY, classify, ids, model


def picture(*shape):
    return lambda rng: (rng.randn(*shape), [rng.randint(2)])


@model
def lenet(fl):
    L = fl.layers
    image, label = L.data("image", [2, 10, 10]), ids(fl, "label")
    x = L.pool2d(L.conv2d(image, 3, 3, padding=1, act="relu"), 2, "max", 2)
    x = L.pool2d(L.conv2d(x, 4, 3, stride=2, act="tanh"), 2, "avg", 2)
    return [image, label], classify(fl, x, label), fl.optimizer.SGD(0.2), picture(2, 10, 10)


@model
def window_geometries(fl):
    L = fl.layers
    image, label = fl.data("image", [None, 7, 6, 2]), ids(fl, "label")
    x = L.conv2d(image, 4, [2, 3], 2, "SAME", groups=2, act="tanh", data_format="NHWC")
    x = L.conv2d_transpose(L.transpose(x, [0, 3, 1, 2]), 2, None, 3, 1, 2, act="tanh")
    x = L.prelu(L.conv2d(x, 4, 2, padding=[1, 0, 2, 1], dilation=2), "channel")
    x = L.group_norm(x, 2, param_attr="scale")
    pools = [
        L.pool2d(x, 3, "avg", 2, 1, ceil_mode=True, exclusive=False),
        L.pool2d(x, 3, "max", 2, ceil_mode=True),
        L.pool2d(x, 3, "avg", 2, "SAME"),
        L.pool2d(x, pool_type="avg", global_pooling=True),
        L.adaptive_pool2d(x, [4, 2]),
        fl.nets.simple_img_conv_pool(x, 2, 3, 2, 2, act="tanh"),
    ]
    return [image, label], classify(fl, pools, label), fl.optimizer.SGD(0.02), picture(7, 6, 2)


@model
def batch_norm_block(fl):
    L = fl.layers
    image, label = L.data("image", [2, 4, 4]), ids(fl, "label")
    x = fl.nets.img_conv_group(
        image, [3, 2], 2, conv_act="relu", conv_with_batchnorm=True, pool_stride=2
    )
    x = L.batch_norm(L.fc(x, 4), "tanh", momentum=0.5)
    return [image, label], classify(fl, x, label), fl.optimizer.SGD(0.1), picture(2, 4, 4)


@model
def transformer_block(fl):
    L = fl.layers
    words, label = fl.data("words", [None, 5], "int64"), ids(fl, "label")
    x = fl.embedding(words, [VOCABULARY, 6], padding_idx=0)
    q, k, v = (
        L.transpose(L.reshape(part, [0, 0, 2, 3]), [0, 2, 1, 3])
        for part in L.split(L.fc(x, 18, 2), 3)
    )
    attended = L.matmul(L.softmax(L.matmul(q, k, transpose_y=True, alpha=0.5)), v)
    x = L.layer_norm(x + L.reshape(L.transpose(attended, [0, 2, 1, 3]), [0, 0, 6]), True, True, 2)
    x = L.fc(x, 4, 2, act="gelu")
    pooled = [x[:, -1], L.reduce_max(x[:, 1:], 1), L.reduce_sum(x * L.softmax(x, axis=1), 1)]
    target = L.label_smooth(L.one_hot(label, 3))
    loss = L.mean(L.softmax_with_cross_entropy(L.fc(pooled, 3), target, soft_label=True))

    def sample(rng):
        return rng.randint(0, 9, 5).tolist(), [rng.randint(3)]

    return [words, label], loss, fl.optimizer.SGD(0.1), sample


@model
def activations_and_shapes(fl):
    L = fl.layers
    x, label = L.data("x", [3]), ids(fl, "label")
    h = L.fc(x, 4) * 2
    names = (
        "elu selu swish mish relu6 brelu soft_relu stanh hard_sigmoid hard_swish hard_shrink "
        "softshrink thresholded_relu logsigmoid softsign tanh_shrink sin atan erf cumsum"
    )
    stacked = L.stack([getattr(L, name)(h) for name in names.split()], 1)
    best, _ = L.topk(h, 2)
    best.stop_gradient = False
    features = [
        L.l2_normalize(stacked, 1),
        best,
        L.reduce_prod(L.sigmoid(h), 1, True) + L.reduce_min(h, 1, True) ** 2,
        L.pad(L.expand(L.unsqueeze(L.clip(h, -1, 1), [1]), [1, 2, 1]), [0, 0, 1, 0, 0, 1], 0.5),
        L.reverse(L.sigmoid(h) ** L.exp(L.tanh(h)), 1) * (label + label + label) / 2,
    ]
    return [x, label], classify(fl, features, label), fl.optimizer.SGD(0.05), picture(3)


@model
def many_losses(fl):
    L = fl.layers
    x, y, label = L.data("x", [4]), L.data("y", [1]), ids(fl, "label")
    h, a, b = L.fc(x, 5, act="tanh"), L.fc(x, 1), L.fc(x, 1)
    above = L.cast(y > 0, "float32")
    above.stop_gradient = True
    terms = [
        L.huber_loss(a, y, 0.7),
        L.smooth_l1(h[:, :4], x, sigma=1.5),
        L.log_loss(L.sigmoid(b), above),
        L.rank_loss(above, a, b),
        L.margin_rank_loss(2 * above - 1, a, b),
        L.bpr_loss(h, label),
        L.hsigmoid(h, label, 5),
        L.square_error_cost(L.cos_sim(h, L.fc(x, 5)), y),
    ]
    target = L.softmax(x)
    target.stop_gradient = True
    wholes = [L.kldiv_loss(L.log(L.softmax(h[:, 1:])), target, "batchmean"), L.mse_loss(b, y)]
    loss = L.mean(L.sums(terms)) + L.sums(wholes) + L.dice_loss(L.softmax(h), label)

    def sample(rng):
        return rng.randn(4), rng.randn(1), [rng.randint(5)]

    return [x, y, label], loss, fl.optimizer.SGD(0.1), sample


@model
def branch_on_the_batch(fl):
    L = fl.layers
    x, label = L.data("x", [3]), ids(fl, "label")
    h = L.fc(x, 4)
    chosen = L.cond(L.mean(x) > 0, lambda: L.fc(h, 4, act="tanh"), lambda: h * h)
    return [x, label], classify(fl, chosen, label), fl.optimizer.SGD(0.2), picture(3)


@model
def branch_on_each_row(fl):
    L = fl.layers
    x, label, kind = L.data("x", [3]), ids(fl, "label"), ids(fl, "kind")
    h, choice = L.fc(x, 4), L.IfElse(kind == 1)
    with choice.true_block():
        choice.output(L.fc(choice.input(h), 4, act="tanh"))
    with choice.false_block():
        choice.output(choice.input(h) * 2)
    keep = L.cast(kind != label, "float32")
    keep.stop_gradient = True
    loss = classify(fl, choice()[0] * keep, label)

    def sample(rng):
        return rng.randn(3), [rng.randint(2)], [rng.randint(2)]

    return [x, label, kind], loss, fl.optimizer.SGD(0.2), sample


@model
def sizes_from_the_batch(fl):
    L = fl.layers
    x, label = L.data("x", [3]), ids(fl, "label")
    with fl.name_scope("body"):
        h, rows = L.nn.fc(x, 6, param_attr=fl.param_attr.ParamAttr("w")), L.shape(x)[0]
    token = L.expand(L.create_parameter([1, 1, 2], "float32"), [rows, 1, 1])
    steps = L.tensor.concat([token, L.reshape(h, [rows, 3, 2])], 1)
    steps = L.ops.tanh(steps + L.fill_constant([rows, 4, 2], "float32", 0.5))
    return [x, label], classify(fl, steps, label), fl.optimizer.SGD(0.2), picture(3)
