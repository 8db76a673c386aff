"""A small model with skewed routing, to run on one device and on a mesh."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import te_jax as te
from tests.support import assert_close

CONFIG = te.MoEConfig(
    num_experts=8,
    hidden_size=32,
    expert_size=16,
    router=te.RouterConfig(top_k=2),
    use_router_bias=True,
)


def remat(layer):
    names = "te_jax_routing", "te_jax_preactivation"
    return jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*names))


def make_mesh(axis_type=AxisType.Auto, *, devices=None, **sizes):
    devices = (devices or jax.devices("cpu"))[: math.prod(sizes.values())]
    grid = np.reshape(devices, tuple(sizes.values()))
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=(axis_type,) * len(sizes))


@dataclasses.dataclass(frozen=True)
class Model:
    config: te.MoEConfig = CONFIG
    depth: int = 1
    tokens: tuple[int, ...] = (8, 6)
    dtype: str = "float32"

    def types(self):
        """The types of `inputs`."""
        params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), self.config))
        x = jax.ShapeDtypeStruct((*self.tokens, self.config.hidden_size), self.dtype)
        return x, [params] * self.depth, jax.ShapeDtypeStruct(self.tokens, bool), x

    def inputs(self):
        """x, each layer's parameters, a mask and a cotangent, in NumPy.

        Expert 0 is in most tokens' choice, expert 1 in many and the last expert in none. Masked
        tokens are NaN.
        """
        rng = np.random.default_rng(0)

        def layer(types):
            params = jax.tree.map(lambda t: rng.normal(0, 0.2, t.shape).astype(t.dtype), types)
            params.router_bias[[0, 1, -1]] = 3, 1, -100
            return params

        x, cotangent = rng.normal(size=(2, *self.tokens, self.config.hidden_size))
        mask = rng.random(self.tokens) < 0.9
        x[~mask] = np.nan
        dtype = jax.numpy.dtype(self.dtype)
        return x.astype(dtype), list(map(layer, self.types()[1])), mask, cotangent.astype(dtype)

    def step(self, parallel=None, wrap=lambda layer: layer):
        """A jitted function of `inputs`: the result, the statistics and every gradient."""

        @wrap
        def layer(x, params, mask):
            return te.moe(x, params, self.config, mask=mask, parallel=parallel)

        def run(x, layers, mask, cotangent):
            def forward(x, layers):
                losses, stats = 0.0, []
                for params in layers:
                    x, layer_stats = layer(x, params, mask)
                    losses += layer_stats.balance_loss + 0.1 * layer_stats.z_loss
                    stats.append(layer_stats)
                return (x, losses), stats

            (y, _), pull_back, stats = jax.vjp(forward, x, layers, has_aux=True)
            # As under a real loss, the backward pass cannot begin before the forward pass ends.
            return y, stats, pull_back((cotangent + y / 8, np.float32(1)))

        return jax.jit(run)


def shardings(inputs, mesh, parallel):
    """How `moe` wants `Model.inputs`, so that it need move none of them."""
    tokens = parallel.token_spec or P(parallel.token_axes)
    specs = tokens, te.param_specs(inputs[1], parallel), tokens, tokens
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)


def place(array, sharding):
    """Like `jax.device_put`, with no communication between processes."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def assert_shards_close(actual, expected, dtype):
    """Compares this process's shards of each array with the same parts of `expected`."""

    def local_parts(array, whole):
        return np.stack([np.asarray(whole)[shard.index] for shard in array.addressable_shards])

    def local(array):
        return np.stack([shard.data for shard in array.addressable_shards])

    assert_close(jax.tree.map(local, actual), jax.tree.map(local_parts, actual, expected), dtype)
