// The Python module `te_jax._native`: the only file that depends on the Python version.
#include <pybind11/pybind11.h>

#include "cc/base/scratch.h"
#include "cc/ffi/registry.h"

namespace te_jax {
namespace {

namespace py = pybind11;

py::list ListHandlers() {
  py::list handlers;
  for (const auto& [name, platform, function] : Handlers()) {
    handlers.append(py::make_tuple(name, platform, py::capsule(reinterpret_cast<void*>(function))));
  }
  return handlers;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.doc() = "The XLA FFI handlers of te_jax.";
  module.attr("built_with_cuda") = bool{TE_JAX_WITH_CUDA};
  module.def("handlers", ListHandlers, "Every FFI target, as (name, platform, capsule).");
  module.def("grouped_gemm_scratch_bytes", GroupedGemmScratchBytes, py::arg("groups"));
  module.def("weight_grad_scratch_bytes", WeightGradScratchBytes, py::arg("groups"), py::arg("m"),
             py::arg("k"), py::arg("n"));
}

}  // namespace te_jax
