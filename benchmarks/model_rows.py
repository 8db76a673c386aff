"""The rows of model_step.py's table: the same model's training step, in several ways."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks import model_mixtures, timing, training
from benchmarks.timing import Candidate
from examples import granite

LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01


@dataclasses.dataclass(frozen=True)
class Workload:
    config: granite.Config
    batch: int
    length: int

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def flops(self) -> int:
        """Of a step's matrix products, with only the causal half of attention's."""
        config, moe = self.config, self.config.moe
        heads = config.num_attention_heads + config.num_key_value_heads
        experts = 3 * moe.expert_size * moe.router.top_k
        layer = 2 * heads * config.head_size + self.length + moe.num_experts + experts
        columns = config.num_hidden_layers * layer + config.vocab_size
        return 6 * self.tokens * moe.hidden_size * columns


class Trainer(NamedTuple):
    step: Candidate  # A call takes one optimiser step, and returns the loss before it.
    peak_bytes: Callable[[], int]
    device: str
    software: str


def _needs_nothing() -> str | None:
    return None


def _needs_hopper() -> str | None:
    is_hopper = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
    return None if is_hopper else "it needs a Hopper GPU"


def _needs_cudnn_ragged_dot() -> str | None:
    """Elsewhere XLA multiplies every row by every expert."""
    from jax._src.lib import cuda_versions

    has_path = (
        jax.default_backend() == "gpu"
        and jax.__version_info__ >= (0, 12, 2)
        and cuda_versions.cudnn_get_version() >= 92400
        and cuda_versions.cublas_get_version() >= 130500
    )
    return None if has_path else "XLA's cuDNN path needs a GPU, jax 0.12.2, cuDNN 9.24, cuBLAS 13.5"


@dataclasses.dataclass(frozen=True)
class JaxRow:
    title: str
    mixture: granite.Mixture = granite.te_mixture
    quantization: str | None = None
    obstacle: Callable[[], str | None] = _needs_nothing  # Why it cannot run here, if so.

    def functions(self, workload: Workload) -> tuple[Any, Any]:
        """`start()`, which gives a state and a batch, and `step(state, batch)`."""
        moe = dataclasses.replace(workload.config.moe, quantization=self.quantization)
        config = dataclasses.replace(workload.config, moe=moe)
        optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

        @jax.jit
        def start() -> tuple[Any, jax.Array]:
            model_key, batch_key = jax.random.split(jax.random.key(0))
            model = granite.random_model(model_key, config, jnp.bfloat16, stacked=True)
            shape = workload.batch, workload.length + 1
            windows = jax.random.randint(batch_key, shape, 0, config.vocab_size)
            return (model, optimizer.init(model)), windows

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state: Any, windows: jax.Array) -> tuple[Any, jax.Array]:
            model, moments = state
            loss, gradients = jax.value_and_grad(granite.loss)(model, windows, self.mixture)
            updates, moments = optimizer.update(gradients, moments, model)
            return (optax.apply_updates(model, updates), moments), loss

        return start, step

    def compile(self, workload: Workload, profile: bool) -> dict[str, jax.stages.Compiled]:
        start, step = self.functions(workload)
        programs = {"start": start.lower()}
        programs["step"] = step.lower(*programs["start"].out_info)
        return timing.compile_all(programs, training.compiler_options(profile))

    def import_libraries(self) -> None:
        """This module has imported them all."""

    def trainer(self, workload: Workload, profile: bool) -> Trainer:
        programs = self.compile(workload, profile)
        state, windows = programs["start"]()

        def step() -> jax.Array:
            nonlocal state
            state, loss = programs["step"](state, windows)
            return loss

        found = timing.environment()
        software = f"jax {found['jax']}, te_jax {found['te_jax']}"
        candidate = Candidate(step, wait=lambda _: jax.block_until_ready(state))
        return Trainer(candidate, training.peak_bytes, found["device"], software)


@dataclasses.dataclass(frozen=True)
class TransformersRow:
    title: str

    def obstacle(self) -> str | None:
        if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
            return "it needs torch and transformers"
        import torch

        if jax.default_backend() == "gpu" and not torch.cuda.is_available():
            return "this build of torch cannot use the GPU"
        return None

    def compile(self, workload: Workload, profile: bool) -> None:
        """It is eager."""

    def import_libraries(self) -> None:
        if all(map(importlib.util.find_spec, ["torch", "transformers"])):
            importlib.import_module("transformers.models.granitemoe.modeling_granitemoe")

    def trainer(self, workload: Workload, profile: bool) -> Trainer:
        import torch
        import transformers

        on_gpu = torch.cuda.is_available()
        torch.manual_seed(0)
        with torch.device("cuda" if on_gpu else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.GraniteMoeConfig(**_as_config_json(workload.config)),
                dtype=torch.bfloat16,
                attn_implementation="sdpa",
                experts_implementation="grouped_mm",
            ).train()
            tokens = torch.randint(workload.config.vocab_size, (workload.batch, workload.length))
        optimizer = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

        def step() -> Any:
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        software = f"torch {torch.__version__}, transformers {transformers.__version__}"
        if not on_gpu:
            device = timing.environment()["device"]
            return Trainer(Candidate(step), training.peak_bytes, device, software)
        candidate = Candidate(step, wait=lambda _: torch.cuda.synchronize())
        peak = torch.cuda.max_memory_allocated
        return Trainer(candidate, peak, torch.cuda.get_device_name(), software)


def _as_config_json(config: granite.Config) -> dict[str, Any]:
    settings = dict(vars(config))
    moe = settings.pop("moe")
    return settings | {
        "hidden_size": moe.hidden_size,
        "intermediate_size": moe.expert_size,
        "num_local_experts": moe.num_experts,
        "num_experts_per_tok": moe.router.top_k,
        "tie_word_embeddings": True,
    }


ROWS: dict[str, JaxRow | TransformersRow] = {
    "te_jax": JaxRow("te_jax"),
    "fp8": JaxRow("te_jax in FP8", quantization="fp8"),
    "unrouted": JaxRow("No routing, in XLA's products", model_mixtures.unrouted),
    "pallas": JaxRow("JAX's Pallas kernels", model_mixtures.on_pallas, obstacle=_needs_hopper),
    "ragged_dot": JaxRow(
        "`ragged_dot` on cuDNN", model_mixtures.on_ragged_dot, obstacle=_needs_cudnn_ragged_dot
    ),
    "transformers": TransformersRow("transformers, eager, on `grouped_mm`"),
}
