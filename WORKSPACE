# Read under --config=workspace; otherwise MODULE.bazel does the same job.
workspace(name = "te_jax")

load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")

# It declares rules_cc too. bazelw replaces both.
http_archive(
    name = "rules_python",
    sha256 = "8964aa1e7525fea5244ba737458694a057ada1be96a92998a41caa1983562d00",
    strip_prefix = "rules_python-1.8.5",
    url = "https://github.com/bazel-contrib/rules_python/releases/download/1.8.5/rules_python-1.8.5.tar.gz",
)

load("@rules_python//python:repositories.bzl", "py_repositories")

py_repositories()

load("//third_party:repositories.bzl", "te_jax_repositories")

te_jax_repositories()

register_toolchains("//third_party/toolchains:all")
