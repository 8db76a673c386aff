#pragma once

#include <cuda_runtime_api.h>

#include "cc/base/experts.h"
#include "cc/base/fp8.h"
#include "cc/base/gemm.h"
#include "cc/base/status.h"

// Every product that runs on Hopper. Launches never allocate, synchronise or read device memory.
namespace te_jax::sm90 {

// Where a product runs.
struct Launcher {
  void* scratch;  // Of the size that cc/base/scratch.h gives, with any contents.
  int sm_margin;  // This many SMs stay free.
  cudaStream_t stream;
};

// An error, with the reason, unless the current device is SM90.
Status CheckDevice();

// An error, with the reason, unless the kernel takes the problem's types, shapes and addresses.
Status Check(const GroupedGemm& problem);
Status Check(const GroupedWeightGrad& problem);
Status Check(const Fp8GroupedGemm& problem);
Status Check(const ExpertsUp& problem);
Status Check(const Fp8ExpertsUp& problem);
Status Check(const ExpertsDownGrad& problem);
Status Check(const Fp8ExpertsDownGrad& problem);
Status Check(const ExpertsProduct& problem);
Status Check(const ExpertsWeightGrad& problem);

// Both checks must have passed.
Status Launch(const GroupedGemm& problem, const Launcher& launcher);
Status Launch(const GroupedWeightGrad& problem, const Launcher& launcher);
Status Launch(const Fp8GroupedGemm& problem, const Launcher& launcher);
Status Launch(const ExpertsUp& problem, const Launcher& launcher);
Status Launch(const Fp8ExpertsUp& problem, const Launcher& launcher);
Status Launch(const ExpertsDownGrad& problem, const Launcher& launcher);
Status Launch(const Fp8ExpertsDownGrad& problem, const Launcher& launcher);
Status Launch(const ExpertsProduct& problem, const Launcher& launcher);
Status Launch(const ExpertsWeightGrad& problem, const Launcher& launcher);

}  // namespace te_jax::sm90
