"""Writes signatures.json from TransformerEngine's source, which it reads and does not run.

pip download --no-deps transformer_engine==2.21.0 && unzip transformer_engine-*.whl -d FOLDER
python tests/compat/make_signatures.py FOLDER
"""

import ast
import json
import pathlib
import sys

# By the file that defines them, under transformer_engine/jax.
NAMES = {
    "checkpoint_policies": ["te_gemms_saveable"],
    "cpp_extensions.ep": [
        "EpConfig",
        "EpLayerConfig",
        "ep_combine_fwd",
        "ep_dispatch_fwd",
        "ep_prepare",
        "ep_prepare_and_dispatch_fwd",
        "get_ep_config",
    ],
    "dense": ["dense", "grouped_dense"],
    "ep": ["ep_bootstrap", "ep_combine", "ep_dispatch", "ep_finalize"],
    "flax.module": ["TransformerEngineBase.generate_quantizer_set"],
    "moe": ["get_moe_recv_capacity_per_rank", "moe", "record_ep_bootstrap_signature_for_moe"],
    "permutation": ["token_combine", "token_dispatch"],
    "quantize.quantizer": ["QuantizerFactory.create_set", "QuantizerSet"],
    "router": ["fused_moe_aux_loss", "fused_topk_with_score_function"],
    "sharding": ["MeshResource", "global_mesh_resource", "global_shard_guard"],
    "version_utils": ["is_collective_stream_supported", "is_xla_ffi_collectives_supported"],
}


def parameters(node):
    """Each as it is written, without its type. A dataclass's are its fields."""
    if isinstance(node, ast.ClassDef):
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        return [f.target.id + (f"={ast.unparse(f.value)}" if f.value else "") for f in fields]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return [ast.unparse(node.args)]


def main(folder):
    signatures = {}
    for module, names in NAMES.items():
        path = pathlib.Path(folder, "transformer_engine/jax", module.replace(".", "/") + ".py")
        for name in names:
            node = ast.parse(path.read_text())
            for part in name.split("."):
                (node,) = (child for child in node.body if getattr(child, "name", None) == part)
            public = module.removesuffix(".quantizer")
            signatures[f"{public}:{name}"] = ", ".join(parameters(node))
    text = json.dumps(signatures, indent=2) + "\n"
    pathlib.Path(__file__).with_name("signatures.json").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
