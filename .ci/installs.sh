# The ways that users get te_jax. Each check runs from the checkout's root, in a shell of its own,
# and takes a folder to work in.

# new_environment FOLDER PYTHON: activates an empty virtual environment, in which pip takes the
# locked version of whatever it installs.
new_environment() {
  "$(python3 tools/locks.py "python${2#py}.conda")/bin/python3" -m venv "$1/venv"
  cut -d ' ' -f 1 "third_party/locks/pypi.$2.lock" >"$1/constraints.txt"
  source "$1/venv/bin/activate"
  export PIP_CONSTRAINT=$1/constraints.txt PIP_COMPILE=0
}

# run_outside_checkout FOLDER
run_outside_checkout() {
  cp examples/train_moe.py "$1"
  cd "$1"
  python -m te_jax
  python train_moe.py --steps 3
}

check_wheel_install() {
  ./bazelw build wheel
  local wheel=(bazel-bin/dist/*.whl)
  new_environment "$1" py312
  pip install "$wheel"
  (cd "$1" && python -m te_jax) # With no extra.
  pip install "$wheel[examples]"
  tools/with_wheel python -c \
    'import sys, te_jax, examples.train_moe; assert te_jax.__file__.startswith(sys.prefix)'
  run_outside_checkout "$1"
}

# This installs the last commit, not the working tree.
check_git_install() {
  new_environment "$1" py311
  pip install "git+file://$PWD" matplotlib optax tqdm
  run_outside_checkout "$1"
}

# Names folders for examples/monorepo's own libraries. The locks have them on the disk already.
export_library_folders() {
  installed() { python3 tools/locks.py "$1"; }
  export CUBLAS_INCLUDE=$(installed cublas.conda)/targets/x86_64-linux/include
  export CUDA_HOME=$(installed cuda.py312)/nvidia/cu13
  export CUTLASS_INCLUDE=$(installed cutlass.py312)/cutlass_library/source/include
  export EIGEN_INCLUDE=$(installed eigen.conda)/include/eigen3
  export PYBIND11_INCLUDE=$(installed build.py312)/pybind11/include
  export XLA_FFI_INCLUDE=$(python -c 'import jax; print(jax.ffi.include_dir())')
}

check_monorepo() {
  new_environment "$1" py313
  pip install absl-py jax
  export_library_folders
  cd examples/monorepo
  local bazel=(../../bazelw --max_idle_secs=20 --output_base="$1/base")
  # Optimising only costs time here, except for Eigen, which compiles far slower without it.
  local options=(--noshow_progress --symlink_prefix=/ --per_file_copt=.,-block_product@-O0)

  # te_jax installs its locks with this Python, so here any attempt to fetch one fails.
  local own=("${options[@]}" --config=own_libraries --repo_env=TE_JAX_HOST_PYTHON=/bin/false)
  "${bazel[@]}" build "${own[@]}" --nobuild //...
  # Another compiler shares no object with ours, so compiling every kernel again would cost
  # minutes. One small library shows that nvcc accepts that compiler.
  "${bazel[@]}" build "${own[@]}" --@te_jax//:cuda_archs=sm_90 @te_jax//cuda/ep
  "${bazel[@]}" test "${own[@]}" --@te_jax//:cuda=false //...

  "${bazel[@]}" test "${options[@]}" --@te_jax//:cuda=false --config=workspace //...
  "${bazel[@]}" shutdown
}
