"""IBM's Granite MoE language model, which the examples and the model benchmark share.

T is a number of tokens, B of sequences, S their length, V the vocabulary and D a head's size.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import te_jax as te


@dataclasses.dataclass(frozen=True)
class Config:
    """What the model needs of config.json, under the names it has there."""

    moe: te.MoEConfig
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 49152
    attention_multiplier: float = 1 / 64
    embedding_multiplier: float = 12.0
    residual_multiplier: float = 0.22
    logits_scaling: float = 6.0
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1.5e6
    eos_token_id: int = 0

    @property
    def head_size(self) -> int:
        return self.moe.hidden_size // self.num_attention_heads


def _shape(*, layers: int, heads: int, hidden: int, experts: int) -> Config:
    router = te.RouterConfig(top_k=8)
    moe = te.MoEConfig(num_experts=experts, hidden_size=hidden, expert_size=512, router=router)
    return Config(moe, layers, heads, num_key_value_heads=8)


# The released shapes, for runs on random weights.
SHAPES = {
    "1b": _shape(layers=24, heads=16, hidden=1024, experts=32),
    "3b": _shape(layers=32, heads=24, hidden=1536, experts=40),
}


class Layer(NamedTuple):
    attention_norm: jax.Array  # [H]
    qkv: jax.Array  # [H, (query heads + 2 key heads) D]
    attention_out: jax.Array  # [H,H]
    moe_norm: jax.Array  # [H]
    moe: te.MoEParams
    lora: te.LoRA | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Granite:
    config: Config = dataclasses.field(metadata={"static": True})
    embedding: jax.Array  # [V,H], also the output head
    layers: list[Layer] | Layer  # One `Layer` is all of them, stacked along a leading axis.
    norm: jax.Array  # [H]


class Rotation(NamedTuple):
    """Rotary position embeddings, each [S,1,D/2]."""

    cos: jax.Array
    sin: jax.Array


# Maps a layer's normed tokens [...,H] to its MoE block's output, and to whatever else it reports.
Mixture = Callable[[jax.Array, Layer, te.MoEConfig], tuple[jax.Array, Any]]


def te_mixture(x: jax.Array, layer: Layer, config: te.MoEConfig) -> tuple[jax.Array, te.MoEStats]:
    return te.moe(x, layer.moe, config, lora=layer.lora)


def with_format(layer: Layer, config: te.MoEConfig, quantization: str | None) -> Layer:
    """The layer with its experts quantised: once, and not at every token."""
    if quantization is None:
        return layer
    return layer._replace(moe=te.quantize_experts(layer.moe, config, format=quantization))


# Random weights


@functools.partial(jax.jit, static_argnames=("config", "dtype", "quantization"))
def random_layer(
    key: jax.Array, config: Config, dtype: DTypeLike, quantization: str | None = None
) -> Layer:
    hidden = config.moe.hidden_size
    width = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_size
    qkv_key, out_key, moe_key = jax.random.split(key, 3)
    layer = Layer(
        attention_norm=jnp.ones(hidden, dtype),
        qkv=_normal(qkv_key, (hidden, width), hidden**-0.5, dtype),
        attention_out=_normal(out_key, (hidden, hidden), hidden**-0.5, dtype),
        moe_norm=jnp.ones(hidden, dtype),
        moe=te.init_moe(moe_key, config.moe, dtype),
    )
    return with_format(layer, config.moe, quantization)


def random_model(
    key: jax.Array,
    config: Config,
    dtype: DTypeLike,
    quantization: str | None = None,
    *,
    stacked: bool = False,
) -> Granite:
    embedding_key, layers_key = jax.random.split(key)
    keys = jax.random.split(layers_key, config.num_hidden_layers)
    make = functools.partial(random_layer, config=config, dtype=dtype, quantization=quantization)
    layers = jax.lax.map(make, keys) if stacked else [make(key) for key in keys]
    hidden = config.moe.hidden_size
    embedding = _normal(embedding_key, (config.vocab_size, hidden), 0.02, dtype)
    return Granite(config, embedding, layers, jnp.ones(hidden, dtype))


def _normal(key: jax.Array, shape: tuple[int, ...], deviation: float, dtype: Any) -> jax.Array:
    return (deviation * jax.random.normal(key, shape)).astype(dtype)


# The parts of a layer


# Like a fused norm kernel, it keeps only its input for the backward pass, not float32 copies.
@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + epsilon)
    return scale * wide.astype(x.dtype)


def rotation_at(positions: jax.Array, config: Config) -> Rotation:
    frequencies = config.rope_theta ** (-jnp.arange(0, config.head_size, 2) / config.head_size)
    angles = positions[:, None, None] * frequencies
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def _rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    (a, b), (cos, sin) = jnp.split(x, 2, axis=-1), rotation
    halves = a * cos - b * sin, b * cos + a * sin
    return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)


def before_attention(
    layer: Layer, x: jax.Array, rotation: Rotation, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries, keys and values [...,S,heads,D] of x [...,S,H]."""
    joined = rms_norm(x, layer.attention_norm, config.rms_norm_eps) @ layer.qkv
    heads = joined.reshape(*x.shape[:-1], -1, config.head_size)
    ends = config.num_attention_heads, config.num_attention_heads + config.num_key_value_heads
    q, k, v = jnp.split(heads, ends, axis=-2)
    return _rotate(q, rotation), _rotate(k, rotation), v


def after_attention(
    layer: Layer, x: jax.Array, attended: jax.Array, config: Config, mixture: Mixture = te_mixture
) -> tuple[jax.Array, Any]:
    """The layer's output, and what `mixture` reports."""
    x += config.residual_multiplier * (attended.reshape(x.shape) @ layer.attention_out)
    y, report = mixture(rms_norm(x, layer.moe_norm, config.rms_norm_eps), layer, config.moe)
    return x + config.residual_multiplier * y, report


# Whole sequences


@functools.partial(jax.jit, static_argnames=("config", "mixture"))
def _run_layer(
    layer: Layer, x: jax.Array, rotation: Rotation, config: Config, mixture: Mixture
) -> jax.Array:
    has_cudnn = jax.default_backend() == "gpu" and x.dtype.itemsize == 2
    attended = jax.nn.dot_product_attention(
        *before_attention(layer, x, rotation, config),
        scale=config.attention_multiplier,
        is_causal=True,
        implementation="cudnn" if has_cudnn else "xla",
    )
    return after_attention(layer, x, attended, config, mixture)[0]


def embed(model: Granite, tokens: jax.Array) -> jax.Array:
    return model.embedding[tokens] * model.config.embedding_multiplier


def run_layers(model: Granite, tokens: jax.Array, mixture: Mixture = te_mixture) -> jax.Array:
    """Maps tokens [B,S] to the last layer's output [B,S,H]."""
    rotation = rotation_at(jnp.arange(tokens.shape[-1]), model.config)
    run = functools.partial(_run_layer, rotation=rotation, config=model.config, mixture=mixture)
    x = embed(model, tokens)
    if isinstance(model.layers, Layer):
        return jax.lax.scan(lambda x, layer: (run(layer, x), None), x, model.layers)[0]
    for layer in model.layers:
        x = run(layer, x)
    return x


@functools.partial(jax.jit, static_argnames="config")
def to_logits(x: jax.Array, norm: jax.Array, embedding: jax.Array, config: Config) -> jax.Array:
    normed = rms_norm(x, norm, config.rms_norm_eps)
    return jnp.einsum("...h,vh->...v", normed, embedding) / config.logits_scaling


@jax.jit
def _cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    # A gather's gradient would be a scatter into an array of the logits' size.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target))


def loss(model: Granite, windows: jax.Array, mixture: Mixture = te_mixture) -> jax.Array:
    """Nats per token, in predicting all but the first token of each of `windows` [B,S+1]."""
    x = run_layers(model, windows[:, :-1], mixture)
    return _cross_entropy(to_logits(x, model.norm, model.embedding, model.config), windows[:, 1:])
