"""What the layer's tests share: backends, and layers with random parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_jax as te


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


def loss_of(y, stats):
    """A loss that every output reaches."""
    return jnp.sum(jnp.square(y.astype(jnp.float32))) + stats.balance_loss + stats.z_loss


def step(x, params, config, mask=None):
    """The output, the statistics, and the gradients of x and the parameters."""

    def loss(x, params):
        y, stats = te.moe(x, params, config, mask=mask)
        return loss_of(y, stats), (y, stats)

    (dx, dparams), (y, stats) = jax.grad(loss, (0, 1), has_aux=True)(x, params)
    return {"y": y, "stats": stats, "dx": dx, "dparams": dparams}


jitted_step = jax.jit(step, static_argnums=2)
