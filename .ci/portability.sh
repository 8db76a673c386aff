# Guards for the builds that CI has no time or no rules for. Each runs from the checkout's root.

# check_later_bazel FOLDER
check_later_bazel() {
  TE_JAX_BAZEL=8 ./bazelw --batch --output_base="$1" build --noshow_progress --nobuild //...
  # Bazel 9 has lost this global, and neither Bazel 8 nor buildifier objects to it.
  ! git grep CcToolchainConfigInfo -- '*.bzl'
}

# To save time the compilers generate next to no code. They find nothing on the PATH.
check_strict_toolchain() {
  ./bazelw build --noshow_progress --keep_going --config=clang --output_groups=compilation_outputs \
    --per_file_copt=.@-O0,-flto,-Xclang,-disable-llvm-passes \
    --//:nvcc_copt=--fdevice-syntax-only --//:nvcc_copt=--compiler-options=-O0 \
    --action_env=PATH=/nonexistent --repo_env=PATH="$PATH" --//:cuda_archs=sm_90 //cc/... //cuda/...
}

check_other_wheels() {
  for config in cuda12 aarch64; do
    local options=(--noshow_progress --config=$config --//:cuda_archs=sm_90)
    ./bazelw build "${options[@]}" --nobuild //:wheel
    ./bazelw build "${options[@]}" //cuda/gemm/v1:v1_objects
  done
}

# Remote execution has neither this checkout nor this cache.
check_no_local_paths() {
  local actions
  actions=$(./bazelw aquery --include_file_write_contents 'deps(//:wheel + //tests:docs_test)')
  grep -q 'Mnemonic: Nvcc' <<<"$actions"
  ! grep -F -e "$PWD" -e "$(dirname "$(python3 tools/locks.py gcc.conda)")" <<<"$actions"
}
