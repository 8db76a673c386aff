// The Python module `te_jax._native`: the only file that depends on the Python version.
#include <pybind11/pybind11.h>

#include <string_view>

#include "cc/base/scratch.h"
#include "cc/ffi/registry.h"
#include "cc/ffi/stages.h"

#if TE_JAX_WITH_CUDA
#include <cuda_runtime_api.h>

#include "cuda/common/loading.h"
#include "cuda/gemm/v1/grouped_gemm.h"
#endif

namespace te_jax {
namespace {

namespace py = pybind11;

py::capsule Capsule(XLA_FFI_Handler* function) {
  return py::capsule(reinterpret_cast<void*>(function));
}

py::dict Stages(const Handler& handler) {
  py::dict stages;
  stages["execute"] = Capsule(handler.execute);
#if TE_JAX_WITH_CUDA
  if (handler.platform == std::string_view("CUDA")) {
    stages["initialize"] = Capsule(handler.initialize ? handler.initialize : InitializeCuda);
  }
#endif
  return stages;
}

py::list ListHandlers() {
  py::list handlers;
  for (const Handler& handler : Handlers()) {
    handlers.append(py::make_tuple(handler.name, handler.platform, Stages(handler)));
  }
  return handlers;
}

py::dict Refusal() {
  py::dict stages;
  stages["instantiate"] = Capsule(RefuseToInstantiate);
  stages["execute"] = Capsule(RefuseToExecute);
  return stages;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.doc() = "The XLA FFI handlers of te_jax.";
  module.attr("built_with_cuda") = bool{TE_JAX_WITH_CUDA};
  module.def("handlers", ListHandlers, "Every FFI target, as (name, platform, stages).");
  module.def("refusal", Refusal, "The stages of a target that belongs to another version.");
  module.def("grouped_gemm_scratch_bytes", GroupedGemmScratchBytes, py::arg("groups"));
  module.def("weight_grad_scratch_bytes", WeightGradScratchBytes, py::arg("groups"), py::arg("m"),
             py::arg("k"), py::arg("n"));
#if TE_JAX_WITH_CUDA
  module.attr("cuda_major_version") = CUDART_VERSION / 1000;
  module.def("kernel_count", KernelCount);
  module.def("loaded_kernel_count", LoadedKernelCount);
  module.def("cublas_handle_count", v1::CublasHandleCount);
#else
  module.attr("cuda_major_version") = 0;
#endif
}

}  // namespace te_jax
