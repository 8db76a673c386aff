load("@rules_python//python:defs.bzl", "py_binary", "py_test")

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

py_binary(
    name = "generate",
    srcs = ["generate.py"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//te_jax",
        "//te_jax:hf",
        "//third_party/pypi:huggingface_hub",
        "//third_party/pypi:jinja2",
        "//third_party/pypi:matplotlib",
        "//third_party/pypi:safetensors",
        "//third_party/pypi:tokenizers",
        "//third_party/pypi:tqdm",
    ],
)

# Outside //..., because it downloads 2.7 GB and needs a Python with torch and transformers.
py_test(
    name = "generate_check",
    size = "large",
    srcs = ["generate_check.py"],
    data = ["generate_oracle.py"],
    env_inherit = [
        "HF_ENDPOINT",
        "HF_HOME",
        "HF_HUB_DISABLE_XET",
        "HF_HUB_DOWNLOAD_TIMEOUT",
        "HF_HUB_ETAG_TIMEOUT",
        "HOME",
        "SSL_CERT_FILE",
        "TRANSFORMERS_PYTHON",
    ],
    tags = [
        "external",
        "local",
        "manual",
    ],
    deps = [":generate"],
)
