/* Python's entry point alone: the static CUDA and C++ runtimes must not meet JAX's copies. */
{
  global: PyInit__native;
  local: *;
};
