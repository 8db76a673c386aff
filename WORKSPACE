# Read under --config=workspace; otherwise MODULE.bazel does the same job.
workspace(name = "te_jax")

load("//third_party:repositories.bzl", "te_jax_repositories")

te_jax_repositories()

register_toolchains("//third_party/toolchains:all")
