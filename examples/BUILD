load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

py_binary(
    name = "train_moe",
    srcs = ["train_moe.py"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//te_jax",
        "//third_party/pypi:matplotlib",
        "//third_party/pypi:optax",
        "//third_party/pypi:tqdm",
    ],
)

py_library(
    name = "granite",
    srcs = ["granite.py"],
    visibility = [
        "//benchmarks:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = ["//te_jax"],
)

py_library(
    name = "command_line",
    srcs = ["command_line.py"],
    deps = [
        "//third_party/pypi:jax",
        "//third_party/pypi:matplotlib",
    ],
)

py_library(
    name = "checkpoint",
    srcs = ["checkpoint.py"],
    deps = [
        ":command_line",
        ":granite",
        "//te_jax:hf",
        "//third_party/pypi:huggingface_hub",
        "//third_party/pypi:jinja2",
        "//third_party/pypi:safetensors",
        "//third_party/pypi:tokenizers",
        "//third_party/pypi:tqdm",
    ],
)

py_binary(
    name = "generate",
    srcs = ["generate.py"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":checkpoint",
        ":command_line",
        ":granite",
        "//third_party/pypi:matplotlib",
        "//third_party/pypi:tqdm",
    ],
)

py_binary(
    name = "finetune",
    srcs = ["finetune.py"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":checkpoint",
        ":command_line",
        ":granite",
        "//te_jax",
        "//te_jax:hf",
        "//third_party/pypi:matplotlib",
        "//third_party/pypi:optax",
        "//third_party/pypi:tqdm",
    ],
)

# The checks below are outside //..., because they download 2.7 GB into the user's own cache.
DOWNLOADS = [
    "external",
    "local",
    "manual",
]

HUB_VARIABLES = [
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HOME",
    "SSL_CERT_FILE",
]

py_test(
    name = "generate_check",
    size = "large",
    srcs = ["generate_check.py"],
    data = ["generate_oracle.py"],
    env_inherit = HUB_VARIABLES + ["TRANSFORMERS_PYTHON"],
    tags = DOWNLOADS,
    deps = [":generate"],
)

py_test(
    name = "perplexity_check",
    size = "enormous",
    srcs = ["perplexity_check.py"],
    env_inherit = HUB_VARIABLES,
    tags = DOWNLOADS,
    deps = [":generate"],
)
