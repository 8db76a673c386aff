"""Routing and the experts in float64 NumPy, written apart from the library."""

import functools

import numpy as np

import te_jax as te


def wide(array):
    return None if array is None else np.asarray(array, np.float64)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _best(values, count):
    """The indices of the `count` greatest of the last axis; ties go to the lower index."""
    return np.argsort(-values, axis=-1, kind="stable")[..., :count]


def route(logits, router, bias=None, mask=None):
    logits = wide(logits)
    tokens, num_experts = logits.shape
    real = np.ones(tokens, bool) if mask is None else mask
    logits = logits[real]
    lse = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores = {
        "softmax": lambda: np.exp(logits - lse),
        "sigmoid": lambda: 1 / (1 + np.exp(-logits)),
        "sqrtsoftplus": lambda: np.sqrt(np.logaddexp(0, logits)),
    }[router.score]()

    merits = scores + (0 if bias is None else wide(bias))
    if router.top_groups < router.num_groups:
        groups = merits.reshape(len(merits), router.num_groups, num_experts // router.num_groups)
        group_scores = np.sort(groups)[..., -router.top_per_group :].sum(-1)
        closed = _best(group_scores, router.num_groups)[:, router.top_groups :]
        np.put_along_axis(groups, closed[..., None], -np.inf, axis=1)
    chosen = _best(merits, router.top_k)
    picked = np.take_along_axis(scores, chosen, axis=1)
    if router.normalize:
        picked /= picked.sum(1, keepdims=True)

    ids, weights = np.full((tokens, router.top_k), -1), np.zeros((tokens, router.top_k))
    ids[real], weights[real] = chosen, picked * router.scale
    counts = np.bincount(chosen.ravel(), minlength=num_experts)
    count = max(len(logits), 1)
    probabilities = (scores / scores.sum(1, keepdims=True)).sum(0) / count
    balance_loss = num_experts * (counts / count * probabilities).sum()
    return te.Routing(ids, weights, counts, balance_loss, np.square(lse).sum() / count)


def sorted_slots(ids, num_experts):
    """The used slots in row order, and the group sizes."""
    groups = [np.flatnonzero(ids.ravel() == expert) for expert in range(num_experts)]
    return np.concatenate(groups), np.array([len(group) for group in groups])


def _gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))) / 2


def _relu(x):
    return np.where(x.real > 0, x, 0)


def _swiglu(gate, up, alpha, limit, up_bias):
    limit = limit or np.finfo(float).max
    gate = np.where(gate.real > limit, limit, gate)
    up = np.where(np.abs(up.real) > limit, limit * np.sign(up.real), up)
    return (up + up_bias) * gate * sigmoid(alpha * gate)


# These take complex numbers too, which is how their slopes are found.
GATED = {
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "clamped_swiglu": lambda gate, up: _swiglu(gate, up, 1.702, 7, 1),
}
UNGATED = {"gelu": _gelu, "relu": _relu, "squared_relu": lambda x: _relu(x) ** 2}


def is_gated(activation):
    return activation not in UNGATED


def _activation_and_slopes(name, pre):
    function = (GATED | UNGATED).get(name) or functools.partial(_swiglu, **vars(name))
    parts, step = np.split(pre, 2 if is_gated(name) else 1, axis=1), 1e-30
    slopes = [
        function(*(part + 1j * step * (part is moved) for part in parts)).imag / step
        for moved in parts
    ]
    return function(*parts), slopes


def _round_blocks(matrix, height):
    """Rounds to e4m3 in blocks of `height` x 128, each scaled to fill its range."""
    matrix = np.array(matrix, np.float64)
    for left in range(0, matrix.shape[1], 128):
        strip = matrix[:, left : left + 128]
        largest = np.maximum.reduceat(np.abs(strip).max(1), range(0, len(strip), height))
        scale = np.repeat(np.maximum(largest, 2.0**-100) / 448, height)[: len(strip), None]
        strip[:] = wide((strip / scale).astype("float8_e4m3fn")) * scale
    return matrix


def round_rows(rows):
    return _round_blocks(rows, 1)


def round_weights(weights, gated=False):
    parts = np.split(weights, 2 if gated else 1, axis=2)
    return np.concatenate([[_round_blocks(w, 128) for w in part] for part in parts], axis=2)


def experts(x, ids, weights, params, dy, activation="swiglu", weight_input=False, round_rows=wide):
    """y and, for the cotangent `dy`, the gradients of x, the weights and the parameters.

    `round_rows` is applied to the rows that enter each forward product.
    """
    dtype = x.dtype
    x, weights, dy, wi, wo, bi, bo = map(wide, (x, weights, dy, *vars(params).values()))
    y, dx, dweights, dwi, dwo = (np.zeros(a.shape) for a in (x, x, weights, wi, wo))
    dbi, dbo = np.zeros(wi.shape[::2]), np.zeros(wo.shape[::2])
    for e in range(len(wi)):
        tokens, slots = np.nonzero(ids == e)
        if not len(tokens):
            continue
        weight = weights[tokens, slots, None]
        before, after = (weight, 1) if weight_input else (1, weight)
        rows = before * round_rows(x[tokens])
        # The pre-activations are stored, so which side of a kink they lie on follows the rounding.
        pre = wide((rows @ wi[e] + (0 if bi is None else bi[e])).astype(dtype))
        act, slopes = _activation_and_slopes(activation, pre)
        out = (act if round_rows is wide else round_rows(act.astype(dtype))) @ wo[e] + (
            0 if bo is None else bo[e]
        )
        np.add.at(y, tokens, after * out)

        dout = after * dy[tokens]
        dact = dout @ wo[e].T
        dpre = np.concatenate([dact * slope for slope in slopes], axis=1)
        drows = dpre @ wi[e].T
        np.add.at(dx, tokens, before * drows)
        dweights[tokens, slots] = (drows * x[tokens] if weight_input else out * dy[tokens]).sum(1)
        dwi[e], dwo[e], dbi[e], dbo[e] = rows.T @ dpre, act.T @ dout, dpre.sum(0), dout.sum(0)
    biases = None if bi is None else dbi, None if bo is None else dbo
    return {"y": y, "dx": dx, "dweights": dweights, "dparams": te.ExpertParams(dwi, dwo, *biases)}
