#include "cuda/portable/kernels.cuh"

template struct te_jax::portable::Kernels<float>;
