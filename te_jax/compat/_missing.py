"""What a program is told when it asks for a name of TransformerEngine's that is not here."""

import dis
import re
import sys
from collections.abc import Callable
from typing import NoReturn

QUANTIZER_ADVICE = (
    "te_jax.compat has no TransformerEngine quantizers (MXFP8, NVFP4 or per-tensor FP8). Leave "
    "them out to compute in the inputs' dtype, or call te_jax.grouped_gemm or te_jax.moe, which "
    "take `quantization='fp8'`."
)
# The first pattern that is found in a dotted name wins.
_ADVICE = {
    "attention|attn": (
        "Use jax.nn.dot_product_attention(implementation='cudnn'), which in MaxText is "
        "attention=cudnn_flash_jax."
    ),
    "quantiz|recipe|autocast|fp8": QUANTIZER_ADVICE,
    "collective": "Turn collective GEMMs off, and XLA overlaps the dense layers' traffic itself.",
    "pytorch": "te_jax is for JAX alone.",
    r"flax\..*moe": "Use te_jax.linen.MoE.",
    r"moe|\bep\b|ep_|rout|permut|grouped": (
        "Use te_jax.moe, or its parts: te_jax.route, te_jax.experts and te_jax.ep."
    ),
    "": "It has only the MoE functions: for other layers, use JAX's or Flax's own.",
}


def describe(name: str) -> str:
    """The message for a dotted name under `transformer_engine` or `te_jax.compat`."""
    advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, name, re.I))
    return f"te_jax, which stands in for TransformerEngine, does not provide {name}. {advice}"


def error(module: str, name: str) -> Exception:
    """What a module's `__getattr__` raises. `hasattr` still works, as programs probe with it."""
    # `from module import name` would replace an AttributeError's message with its own.
    asker = sys._getframe(2)
    is_import = dis.opname[asker.f_code.co_code[asker.f_lasti]] == "IMPORT_FROM"
    return (ImportError if is_import else AttributeError)(describe(f"{module}.{name}"))


def getattr_of(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise error(module, name)

    return refuse
