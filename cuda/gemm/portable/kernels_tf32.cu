#include "cuda/gemm/portable/kernels.cuh"

template struct te_jax::portable::Kernels<float>;
