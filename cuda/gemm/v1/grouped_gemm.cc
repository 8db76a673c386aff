#include "cuda/gemm/v1/grouped_gemm.h"

#include <string>
#include <vector>

#include "cc/base/elements.h"
#include "cc/base/group_bounds.h"
#include "cuda/common/cuda_status.h"
#include "cuda/gemm/v1/add.h"
#include "cuda/gemm/v1/cublas.h"

namespace te_jax::v1 {
namespace {

Status FetchBounds(Groups groups, cudaStream_t stream, std::vector<int32_t>* bounds) {
  const auto fetch = [&](int32_t* host, const int32_t* device, int32_t count) {
    return cudaMemcpyAsync(host, device, count * sizeof(int32_t), cudaMemcpyDeviceToHost, stream);
  };
  std::vector<int32_t> sizes(groups.num_sizes);
  int32_t offset = 0;
  if (!sizes.empty()) TE_RETURN_IF_CUDA_ERROR(fetch(sizes.data(), groups.sizes, groups.num_sizes));
  if (groups.offset) TE_RETURN_IF_CUDA_ERROR(fetch(&offset, groups.offset, 1));
  TE_RETURN_IF_CUDA_ERROR(cudaStreamSynchronize(stream));
  groups.sizes = sizes.data();
  groups.offset = &offset;
  *bounds = GroupBounds(groups);
  return Status::Ok();
}

Status Zero(void* out, DType type, int64_t elements, cudaStream_t stream) {
  if (elements == 0) return Status::Ok();
  return ToStatus(cudaMemsetAsync(out, 0, elements * SizeOf(type), stream), "cudaMemsetAsync");
}

// Runs the products of one call, each with an optional addend.
class Multiplier {
 public:
  explicit Multiplier(const Context& context) : context_(context) {}

  // No product will have more than `max_elements` in its result.
  Status Prepare(DType out_type, bool has_addend, int64_t max_elements) {
    // Asked to add to a 16-bit result, cuBLAS may round the product first and the sum again.
    if (has_addend && SizeOf(out_type) == 2 && max_elements > 0) {
      const int64_t bytes = max_elements * sizeof(float);
      sums_ = static_cast<float*>(context_.allocate(bytes));
      if (!sums_) {
        return Status::Internal("the V1 grouped GEMM cannot allocate " + std::to_string(bytes) +
                                " bytes of GPU memory");
      }
    }
    return Cublas::ForStream(context_.stream, &cublas_);
  }

  Status Multiply(const Product& product, Addend addend) const {
    if (product.rows == 0) return Status::Ok();
    const auto add = [&](const float* sums) {
      return Add(sums, addend, product.out, product.rows, product.columns, product.out_type,
                 context_.stream);
    };
    Product call = product;
    call.allow_tf32 = context_.allow_tf32;
    if (!addend.data) {
      if (product.depth > 0) return cublas_.Multiply(call);
      return Zero(product.out, product.out_type, product.rows * product.columns, context_.stream);
    }
    if (sums_ && product.depth > 0) {
      call.out = sums_;
      call.out_type = DType::kF32;
      TE_RETURN_IF_ERROR(cublas_.Multiply(call));
      return add(sums_);
    }
    if (addend.data != product.out) TE_RETURN_IF_ERROR(add(nullptr));
    call.accumulate = true;
    return product.depth > 0 ? cublas_.Multiply(call) : Status::Ok();
  }

 private:
  const Context& context_;
  Cublas cublas_;
  float* sums_ = nullptr;
};

// The parts of a group's product that do not depend on the group.
template <typename Problem>
Product CommonPart(const Problem& problem) {
  Product product{};
  product.columns = problem.n;
  product.in_type = problem.in_type;
  product.out_type = problem.out_type;
  return product;
}

int64_t LongestGroup(const std::vector<int32_t>& bounds) {
  int32_t longest = 0;
  for (size_t i = 1; i < bounds.size(); ++i) longest = Max(longest, bounds[i] - bounds[i - 1]);
  return longest;
}

}  // namespace

Status Initialize(cudaStream_t stream) { return Cublas::CreateHandles(stream); }

int64_t CublasHandleCount() { return Cublas::HandleCount(); }

Status Run(const GroupedGemm& p, const Context& context) {
  if (p.groups.rows == 0 || p.n == 0) return Status::Ok();
  std::vector<int32_t> bounds;
  TE_RETURN_IF_ERROR(FetchBounds(p.groups, context.stream, &bounds));
  Multiplier multiplier(context);
  TE_RETURN_IF_ERROR(multiplier.Prepare(p.out_type, p.bias != nullptr, LongestGroup(bounds) * p.n));

  const auto out_row = [&](int64_t row) { return ElementAt(p.out, p.out_type, row * p.n); };
  const auto zero_rows = [&](int64_t begin, int64_t end) {
    return Zero(out_row(begin), p.out_type, (end - begin) * p.n, context.stream);
  };
  TE_RETURN_IF_ERROR(zero_rows(0, bounds.front()));
  TE_RETURN_IF_ERROR(zero_rows(bounds.back(), p.groups.rows));

  Product product = CommonPart(p);
  product.depth = p.k;
  product.transpose_rhs = p.transpose_rhs;
  for (int64_t group = 0; group < p.groups.count; ++group) {
    product.rows = bounds[group + 1] - bounds[group];
    product.lhs = ElementAt(p.lhs, p.in_type, bounds[group] * p.k);
    product.rhs = ElementAt(p.rhs, p.in_type, group * p.k * p.n);
    product.out = out_row(bounds[group]);
    const void* bias = p.bias ? ElementAt(p.bias, p.out_type, group * p.n) : nullptr;
    TE_RETURN_IF_ERROR(multiplier.Multiply(product, {bias, 0}));
  }
  return Status::Ok();
}

Status Run(const GroupedWeightGrad& p, const Context& context) {
  if (p.groups.count == 0 || p.k == 0 || p.n == 0) return Status::Ok();
  std::vector<int32_t> bounds;
  TE_RETURN_IF_ERROR(FetchBounds(p.groups, context.stream, &bounds));
  Multiplier multiplier(context);
  TE_RETURN_IF_ERROR(multiplier.Prepare(p.out_type, p.accumulate, p.k * p.n));

  Product product = CommonPart(p);
  product.rows = p.k;
  product.transpose_lhs = true;
  for (int64_t group = 0; group < p.groups.count; ++group) {
    product.depth = bounds[group + 1] - bounds[group];
    product.lhs = ElementAt(p.lhs, p.in_type, bounds[group] * p.k);
    product.rhs = ElementAt(p.rhs, p.in_type, bounds[group] * p.n);
    product.out = ElementAt(p.out, p.out_type, group * p.k * p.n);
    TE_RETURN_IF_ERROR(multiplier.Multiply(product, {p.accumulate ? product.out : nullptr, p.n}));
  }
  return Status::Ok();
}

}  // namespace te_jax::v1
