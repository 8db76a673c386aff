#include "cuda/v1/grouped_gemm.h"

#include <vector>

#include "cc/base/elements.h"
#include "cc/base/group_bounds.h"
#include "cuda/common/cuda_status.h"
#include "cuda/v1/cublas.h"
#include "cuda/v1/repeat_row.h"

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

// The parts of a group's product that do not depend on the group.
template <typename Problem>
Product CommonPart(const Problem& problem, bool allow_tf32) {
  Product product{};
  product.columns = problem.n;
  product.in_type = problem.in_type;
  product.out_type = problem.out_type;
  product.allow_tf32 = allow_tf32;
  return product;
}

}  // namespace

Status Run(const GroupedGemm& p, bool allow_tf32, cudaStream_t stream) {
  if (p.groups.rows == 0 || p.n == 0) return Status::Ok();
  Cublas cublas;
  TE_RETURN_IF_ERROR(Cublas::ForStream(stream, &cublas));
  std::vector<int32_t> bounds;
  TE_RETURN_IF_ERROR(FetchBounds(p.groups, stream, &bounds));

  const auto out_row = [&](int64_t row) { return ElementAt(p.out, p.out_type, row * p.n); };
  const auto zero_rows = [&](int64_t begin, int64_t end) {
    return Zero(out_row(begin), p.out_type, (end - begin) * p.n, stream);
  };
  if (p.k == 0 && !p.bias) return zero_rows(0, p.groups.rows);
  TE_RETURN_IF_ERROR(zero_rows(0, bounds.front()));
  TE_RETURN_IF_ERROR(zero_rows(bounds.back(), p.groups.rows));

  Product product = CommonPart(p, allow_tf32);
  product.depth = p.k;
  product.transpose_rhs = p.transpose_rhs;
  product.accumulate = p.bias != nullptr;
  for (int64_t group = 0; group < p.groups.count; ++group) {
    product.rows = bounds[group + 1] - bounds[group];
    if (product.rows == 0) continue;
    product.lhs = ElementAt(p.lhs, p.in_type, bounds[group] * p.k);
    product.rhs = ElementAt(p.rhs, p.in_type, group * p.k * p.n);
    product.out = out_row(bounds[group]);
    if (p.bias) {
      const void* bias = ElementAt(p.bias, p.out_type, group * p.n);
      TE_RETURN_IF_ERROR(RepeatRow(bias, product.out, product.rows, p.n, p.out_type, stream));
    }
    if (p.k > 0) TE_RETURN_IF_ERROR(cublas.Multiply(product));
  }
  return Status::Ok();
}

Status Run(const GroupedWeightGrad& p, bool allow_tf32, cudaStream_t stream) {
  if (p.groups.count == 0 || p.k == 0 || p.n == 0) return Status::Ok();
  Cublas cublas;
  TE_RETURN_IF_ERROR(Cublas::ForStream(stream, &cublas));
  std::vector<int32_t> bounds;
  TE_RETURN_IF_ERROR(FetchBounds(p.groups, stream, &bounds));

  Product product = CommonPart(p, allow_tf32);
  product.rows = p.k;
  product.transpose_lhs = true;
  product.accumulate = p.accumulate;
  for (int64_t group = 0; group < p.groups.count; ++group) {
    product.depth = bounds[group + 1] - bounds[group];
    product.lhs = ElementAt(p.lhs, p.in_type, bounds[group] * p.k);
    product.rhs = ElementAt(p.rhs, p.in_type, bounds[group] * p.n);
    product.out = ElementAt(p.out, p.out_type, group * p.k * p.n);
    if (product.depth > 0) {
      TE_RETURN_IF_ERROR(cublas.Multiply(product));
    } else if (!p.accumulate) {
      TE_RETURN_IF_ERROR(Zero(product.out, p.out_type, p.k * p.n, stream));
    }
  }
  return Status::Ok();
}

}  // namespace te_jax::v1
