#include "cuda/gemm/v1/cublas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "cuda/common/cuda_status.h"

namespace te_jax::v1 {
namespace {

// A copy that is loaded already is the plugin's, so it comes before any that the system has.
void* OpenLibrary() {
  for (int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libcublas.so.13", "libcublas.so.12"}) {
      if (void* library = dlopen(name, mode)) return library;
    }
  }
  return nullptr;
}

struct Library {
  static const Library& Get() {
    static const Library library;
    return library;
  }

  bool loaded() const { return create && set_stream && set_math_mode && gemm && describe; }

  Status Check(cublasStatus_t status, const char* what) const {
    if (status == CUBLAS_STATUS_SUCCESS) return Status::Ok();
    return Status::Internal(std::string(what) + " failed: " + describe(status));
  }

  void* const file = OpenLibrary();
#define TE_SYMBOL(member, name) \
  decltype(&name) member = file ? reinterpret_cast<decltype(&name)>(dlsym(file, #name)) : nullptr
  TE_SYMBOL(create, cublasCreate_v2);
  TE_SYMBOL(set_stream, cublasSetStream_v2);
  TE_SYMBOL(set_math_mode, cublasSetMathMode);
  TE_SYMBOL(gemm, cublasGemmEx_64);
  TE_SYMBOL(describe, cublasGetStatusString);
#undef TE_SYMBOL
};

std::atomic<int64_t> handle_count = 0;

Status CreateHandle(cublasHandle_t* handle) {
  const Library& library = Library::Get();
  if (!library.loaded()) {
    return Status::Internal(
        "the V1 grouped GEMM needs libcublas.so.13 or libcublas.so.12, and neither can be loaded; "
        "`pip install 'jax[cuda13]'` brings one");
  }
  TE_RETURN_IF_ERROR(library.Check(library.create(handle), "cublasCreate"));
  ++handle_count;
  // Otherwise a split reduction may round its partial sums to 16 bits.
  return library.Check(
      library.set_math_mode(*handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
      "cublasSetMathMode");
}

// One device's handles. cuBLAS repeats its bits only if no two streams share one. They are never
// destroyed: at exit the driver may be gone first.
struct Handles {
  Status EnsureSpare() {
    if (spare) return Status::Ok();
    cublasHandle_t handle;
    TE_RETURN_IF_ERROR(CreateHandle(&handle));
    spare = handle;
    return Status::Ok();
  }

  // Creating a handle can wait for a collective, so no other device may need this lock.
  std::mutex mutex;
  std::map<cudaStream_t, cublasHandle_t> by_stream;
  cublasHandle_t spare = nullptr;
};

Status CurrentHandles(Handles** handles) {
  static std::mutex mutex;
  static auto* by_device = new std::map<int, Handles>;
  int device;
  TE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  *handles = &(*by_device)[device];
  return Status::Ok();
}

cudaDataType ToCuda(DType type) {
  switch (type) {
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kBF16:
      return CUDA_R_16BF;
    case DType::kF32:
      return CUDA_R_32F;
    default:
      return CUDA_R_64F;
  }
}

template <typename Scalar>
cublasStatus_t Gemm(cublasHandle_t handle, const Product& p, cublasComputeType_t compute) {
  const Scalar alpha = 1, beta = p.accumulate ? 1 : 0;
  const auto op = [](bool transpose) { return transpose ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const int64_t lhs_stride = p.transpose_lhs ? p.rows : p.depth;
  const int64_t rhs_stride = p.transpose_rhs ? p.depth : p.columns;
  // cuBLAS is column-major, so it computes the transposed product: the operands swap.
  return Library::Get().gemm(handle, op(p.transpose_rhs), op(p.transpose_lhs), p.columns, p.rows,
                             p.depth, &alpha, p.rhs, ToCuda(p.in_type), rhs_stride, p.lhs,
                             ToCuda(p.in_type), lhs_stride, &beta, p.out, ToCuda(p.out_type),
                             p.columns, compute, CUBLAS_GEMM_DEFAULT);
}

}  // namespace

Status Cublas::CreateHandles(cudaStream_t stream) {
  Cublas unused;
  TE_RETURN_IF_ERROR(ForStream(stream, &unused));
  Handles* handles;
  TE_RETURN_IF_ERROR(CurrentHandles(&handles));
  const std::lock_guard lock(handles->mutex);
  return handles->EnsureSpare();
}

int64_t Cublas::HandleCount() { return handle_count; }

Status Cublas::ForStream(cudaStream_t stream, Cublas* cublas) {
  Handles* handles;
  TE_RETURN_IF_ERROR(CurrentHandles(&handles));
  const std::lock_guard lock(handles->mutex);
  cublasHandle_t& handle = handles->by_stream[stream];
  if (!handle) {
    TE_RETURN_IF_ERROR(handles->EnsureSpare());
    const Library& library = Library::Get();
    TE_RETURN_IF_ERROR(
        library.Check(library.set_stream(handles->spare, stream), "cublasSetStream"));
    handle = std::exchange(handles->spare, nullptr);
  }
  cublas->handle_ = handle;
  return Status::Ok();
}

Status Cublas::Multiply(const Product& product) const {
  const bool tf32 = product.allow_tf32 && product.in_type == DType::kF32;
  const cublasStatus_t status =
      product.in_type == DType::kF64
          ? Gemm<double>(handle_, product, CUBLAS_COMPUTE_64F)
          : Gemm<float>(handle_, product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F);
  return Library::Get().Check(status, "cublasGemmEx");
}

}  // namespace te_jax::v1
