load("@rules_python//python:defs.bzl", "py_binary", "py_library")
load("//cuda:defs.bzl", "NEEDS_CUDA")

package(default_visibility = ["//tests:__subpackages__"])

py_library(
    name = "tables",
    srcs = ["tables.py"],
)

py_library(
    name = "timing",
    srcs = ["timing.py"],
    deps = ["//te_jax"],
)

py_library(
    name = "grouped_gemm_lib",
    srcs = glob(["gemm_*.py"]) + ["grouped_gemm.py"],
    deps = [
        ":tables",
        ":timing",
        "//te_jax",
        "//third_party/pypi:matplotlib",
        "//third_party/pypi:tqdm",
    ],
)

py_binary(
    name = "grouped_gemm",
    srcs = ["grouped_gemm.py"],
    deps = [":grouped_gemm_lib"],
)

py_library(
    name = "moe_layer_lib",
    srcs = glob(["moe_*.py"]),
    deps = [
        ":tables",
        ":timing",
        "//te_jax",
    ],
)

py_binary(
    name = "moe_layer",
    srcs = ["moe_layer.py"],
    deps = [":moe_layer_lib"],
)

py_library(
    name = "training",
    srcs = ["training.py"],
    deps = [
        ":tables",
        ":timing",
    ],
)

py_binary(
    name = "lora_step",
    srcs = ["lora_step.py"],
    deps = [
        ":moe_layer_lib",
        ":tables",
        ":timing",
        ":training",
        "//examples:granite",
        "//te_jax",
        "//third_party/pypi:optax",
    ],
)

py_library(
    name = "serving_lib",
    srcs = glob(["serving*.py"]),
    deps = [
        ":moe_layer_lib",
        ":tables",
        ":timing",
        "//te_jax",
    ],
)

py_binary(
    name = "serving",
    srcs = ["serving.py"],
    deps = [":serving_lib"],
)

py_library(
    name = "model_step_lib",
    srcs = glob(["model_*.py"]),
    deps = [
        ":grouped_gemm_lib",
        ":tables",
        ":timing",
        ":training",
        "//examples:granite",
        "//te_jax",
        "//third_party/pypi:optax",
    ],
)

py_binary(
    name = "model_step",
    srcs = ["model_step.py"],
    deps = [":model_step_lib"],
)

py_binary(
    name = "ep_pack",
    srcs = ["ep_pack.py"],
    deps = [
        ":tables",
        ":timing",
        "//te_jax",
    ],
)

py_library(
    name = "ep_memory_lib",
    srcs = [
        "ep_memory.py",
        "virtual_h100.py",
    ],
    target_compatible_with = NEEDS_CUDA,
    deps = [
        ":tables",
        ":timing",
        "//te_jax",
        "//third_party/pypi:gpu_compiler",
    ],
)

py_binary(
    name = "ep_memory",
    srcs = ["ep_memory.py"],
    env = {"JAX_PLATFORMS": "cpu"},
    deps = [":ep_memory_lib"],
)

py_binary(
    name = "overheads",
    srcs = ["overheads.py"],
    deps = [
        ":grouped_gemm_lib",
        ":timing",
        "//te_jax",
    ],
)

py_binary(
    name = "load_memory",
    testonly = True,
    srcs = ["load_memory.py"],
    deps = [
        "//te_jax:hf",
        "//tests/ep:support",
    ],
)
