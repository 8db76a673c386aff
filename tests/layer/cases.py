"""What the layer's tests share: backends, and layers and experts with random parameters."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te
from tests.layer import oracle
from tests.support import assert_close, run_dirty


def backend_fixture(*names):
    """A fixture that runs a test on each backend. On an H100, v2 fuses and v2_portable composes."""
    on_gpu = [name for name in names if name.startswith("v")]

    @pytest.fixture(
        params=[pytest.param(n, marks=[pytest.mark.gpu] if n in on_gpu else []) for n in names]
    )
    def backend(request):
        device = jax.devices("cuda" if request.param in on_gpu else "cpu")[0]
        with te.config.grouped_gemm_backend(request.param), jax.default_device(device):
            yield request.param

    return backend


def each(names="case", **cases):
    return pytest.mark.parametrize(names, cases.values(), ids=cases.keys())


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


PLAIN = te.MoEConfig(num_experts=4, hidden_size=16, expert_size=8, router=te.RouterConfig(top_k=2))
EVERY_OPTION = te.MoEConfig(
    num_experts=8,
    hidden_size=16,
    expert_size=8,
    router=te.RouterConfig(top_k=3, score="sigmoid", scale=2.5, num_groups=4, top_groups=2),
    use_expert_bias=True,
    use_router_bias=True,
    use_selection_bias=True,
    shared_expert_size=24,
    use_shared_gate=True,
)


def random_params(config, dtype="float32", seed=0):
    """Unlike `init_moe`'s, these have biases that are not zero."""
    shapes = jax.eval_shape(functools.partial(te.init_moe, config=config), jax.random.key(0))
    return jax.tree.map(lambda s: (0.3 * normal(*s.shape, seed=seed)).astype(dtype), shapes)


def separated(experts):
    """`experts` with a separate gate."""
    wi, bi = (a if a is None else tuple(np.split(a, 2, axis=-1)) for a in (experts.wi, experts.bi))
    return dataclasses.replace(experts, wi=wi, bi=bi)


def joined(experts):
    wi, bi = (
        np.concatenate(a, -1) if isinstance(a, tuple) else a for a in (experts.wi, experts.bi)
    )
    return dataclasses.replace(experts, wi=wi, bi=bi)


def loss_of(y, stats):
    """A loss that every output reaches."""
    return jnp.sum(jnp.square(y.astype(jnp.float32))) + stats.balance_loss + stats.z_loss


def with_quantized_frozen(params):
    def is_quantized(node):
        return isinstance(node, te.QuantizedWeights)

    def freeze(node):
        return jax.lax.stop_gradient(node) if is_quantized(node) else node

    return jax.tree.map(freeze, params, is_leaf=is_quantized)


def step(x, params, config, mask=None):
    """The output, the statistics, and the gradients of x and the parameters."""

    def loss(x, params):
        y, stats = te.moe(x, with_quantized_frozen(params), config, mask=mask)
        return loss_of(y, stats), (y, stats)

    (dx, dparams), (y, stats) = jax.grad(loss, (0, 1), has_aux=True)(x, params)
    return {"y": y, "stats": stats, "dx": dx, "dparams": dparams}


jitted_step = jax.jit(step, static_argnums=2)


@functools.partial(jax.jit, static_argnames=["activation", "weight_input", "quantization"])
def value_and_grads(x, ids, weights, params, dy, **options):
    y, pull_back = jax.vjp(lambda x, w, p: te.experts(x, ids, w, p, **options), x, weights, params)
    return dict(zip(("y", "dx", "dweights", "dparams"), (y, *pull_back(dy)), strict=True))


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int = 150
    top_k: int = 3
    num_experts: int = 5
    hidden_size: int = 136
    expert_size: int = 72
    dtype: str = "bfloat16"
    activation: str | te.SwiGLU = "swiglu"
    separate_gate: bool = False
    weight_input: bool = False
    bias: bool = False
    quantization: str | None = None

    @property
    def options(self):
        return {"activation": self.activation, "weight_input": self.weight_input}

    def draw_ids(self):
        """Skewed, with repeats. Expert 1 is empty; some slots and all of token 2 are unused."""
        rng = np.random.default_rng(0)
        ids = rng.random((self.tokens, self.top_k)) ** 2 * (self.num_experts + 0.5)
        ids = ids.astype(np.int32)
        ids[ids == 1] = ids[2:3] = -1
        return ids

    def operands(self, ids=None):
        """(x, ids, weights, params, dy). Whatever the contract says is never used is NaN."""
        e, h, f = self.num_experts, self.hidden_size, self.expert_size
        w = 2 * f if oracle.is_gated(self.activation) else f
        clamps = self.activation == "clamped_swiglu" or getattr(self.activation, "limit", None)
        # Large enough for about a tenth of the values to be clamped.
        gain = 4 if clamps else 1
        arrays = [normal(e, h, w) * gain / max(h, 1) ** 0.5, normal(e, f, h) / max(f, 1) ** 0.5]
        arrays += [normal(e, w), normal(e, h, seed=1)] if self.bias else []
        params = te.ExpertParams(*(array.astype(self.dtype) for array in arrays))
        x, dy = (normal(self.tokens, h, dtype=self.dtype, seed=seed) for seed in (1, 2))
        if clamps:
            # The slope jumps at the limit, so the pre-activations are made exact in any rounding
            # order. Some then lie on the limit itself.
            x[:] = np.round(oracle.wide(x))
            for array in [params.wi, params.bi][: 1 + self.bias]:
                array[:] = np.round(oracle.wide(array) * 8) / 8
        ids = self.draw_ids() if ids is None else ids
        weights = normal(*ids.shape, dtype="float64" if self.dtype == "float64" else "float32")
        # One sign a token: the weights of a repeated id must not cancel and leave only rounding.
        weights = np.copysign(weights, weights[:, :1])

        unused = (ids < 0) | (ids >= e)
        weights[unused] = x[unused.all(1)] = dy[unused.all(1)] = np.nan
        for array in jax.tree.leaves(params):
            array[~np.isin(np.arange(e), ids)] = np.nan
        return x, ids, weights, params, dy

    def run(self, x, ids, weights, params, dy):
        """te_jax's results, computed into buffers that were full of NaN."""
        function = functools.partial(
            value_and_grads, quantization=self.quantization, **self.options
        )
        all_used = np.arange(ids.size, dtype=ids.dtype).reshape(ids.shape) % self.num_experts
        rest = weights, separated(params) if self.separate_gate else params, dy
        results = jax.device_get(
            run_dirty(function, x, ids, *rest, dirty_args=(x, all_used, *rest))
        )
        return results | {"dparams": joined(results["dparams"])}

    def check(self, backend, ids=None):
        operands = self.operands(ids)
        actual, expected = self.run(*operands), oracle.experts(*operands, **self.options)
        is_tf32 = self.dtype == "float32" and backend.startswith("v2")
        assert actual["y"].dtype == self.dtype
        assert_close(actual, expected, "tf32" if is_tf32 else self.dtype)
        # Norms would miss a few bad rows, and a value that should be exactly zero.
        for name in "y", "dx":
            error = np.linalg.norm(oracle.wide(actual[name]) - expected[name], axis=1)
            assert (error <= 0.1 * np.linalg.norm(expected[name], axis=1)).all(), name
        empty = ~np.isin(np.arange(self.num_experts), operands[1])
        assert not any(grad[empty].any() for grad in jax.tree.leaves(actual["dparams"]))
        assert not actual["dweights"][np.isnan(operands[2])].any()
