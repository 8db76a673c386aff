#include "cuda/serving/product.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <string>

#include "cc/base/fp8.h"
#include "cc/base/serving/four_bit.h"
#include "cuda/common/device.h"
#include "cuda/common/tensor_map.h"
#include "cuda/serving/launch.h"

namespace te_jax::serving {
namespace {

Status Needs(const std::string& what) {
  return Status::InvalidArgument("The streaming kernel needs " + what);
}

bool IsAligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

Status Encode(Boxes b, CUtensorMap* map) {
  const int64_t row_bytes = b.row_stride * b.element_bytes;
  if (!IsAligned(b.data) || row_bytes % 16) {
    return Needs("weights and scales whose rows are aligned to 16 bytes");
  }
  // A swizzled box's row is one line of L2, unless it straddles two. The other boxes' are longer.
  if (b.is_swizzled && row_bytes % 128 == 0) b.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return EncodeTensorMap(b, map);
}

// `box_k` is how much of K one copy takes.
Status Describe(const Matrices& m, int box_k, CUtensorMap* values, CUtensorMap* scales) {
  const int64_t stored = m.parts * m.n;
  if (m.format == WeightFormat::kPlain) {
    return Encode(
        {m.values, 2, m.n, m.k, m.groups, stored, m.k * stored, kStripColumns, box_k, true},
        values);
  }
  if (m.format == WeightFormat::kFp8) {
    const int64_t k = Fp8Padded(m.k);
    return Encode({m.values, 1, k, m.n, m.groups, k, stored * k, box_k, kStripColumns, true},
                  values);
  }
  using four_bit::kGroup, four_bit::kWords;
  const int64_t rows = m.k / kGroup;
  TE_RETURN_IF_ERROR(Encode({m.values, 4, kWords * m.n, rows, m.groups, kWords * stored,
                             rows * kWords * stored, kWords * kStripColumns, box_k / kGroup, false},
                            values));
  return Encode({m.scales, m.ScaleBytes(), m.n, rows, m.groups, stored, rows * stored,
                 kStripColumns, box_k / kGroup, false},
                scales);
}

// The update's factors for one of a warpgroup's strips, or transposed, for both.
Status DescribeFactors(const StreamedProduct& p, int strip, CUtensorMap* map) {
  const Halves& factors = p.update.matrices;
  const int64_t groups = p.matrices[0].groups, rank = p.update.rank, stride = factors.stride;
  if (p.transposed) {
    return Encode({factors.gate, 2, rank, p.Width(), groups, stride, p.Width() * stride,
                   kUpdateDepth, 2 * kStripColumns, false},
                  map);
  }
  return Encode({factors[strip], 2, p.Width(), rank, groups, stride, rank * stride, kStripColumns,
                 kUpdateDepth, true},
                map);
}

Kernel KernelFor(const StreamedProduct& p, int tile_rows) {
  const Matrices& m = p.matrices[0];
  if (SizeOf(p.type) != 2 || ((p.transposed || p.update.rows) && !m.IsFourBit())) return {};
  if (m.format == WeightFormat::kPlain) return PlainKernel(p.type, tile_rows);
  if (m.format == WeightFormat::kFp8) return Fp8Kernel(p.type, tile_rows);
  if (m.format == WeightFormat::kMxfp4) return Mxfp4Kernel(p.type, tile_rows, p.transposed);
  return Int4Kernel(p.type, m.scale_type, tile_rows, p.transposed);
}

bool AreFew(int64_t work, int sm_count) { return work <= 2 * sm_count; }

// A block's shared memory, which decides how many share an SM.
int SharedBytesFor(const Kernel& kernel, int64_t work, int sm_count, Order order) {
  if (kernel.most_blocks == 1 || !AreFew(work, sm_count)) {
    return kSharedBytes / kernel.most_blocks - kSystemBytes;
  }
  // Where blocks are few, each must keep more loads in flight. Those of a second product take just
  // over half if there is an SM for each, or they would crowd onto the first that come free.
  const bool spreads = order == Order::kSecond && work <= sm_count;
  return kSharedBytes / 2 - kSystemBytes + (spreads ? 1024 : -1024);
}

Status Check(const StreamedProduct& p) {
  for (const int64_t size : {p.Depth(), p.Width()}) {
    if (size < 1 || size % 8 || size >= kMaxRows / four_bit::kWords) {
      return Needs("K and N to be multiples of 8 below 2^28, not " + std::to_string(size));
    }
  }
  if (p.update.rows && (p.update.rank % 8 || p.update.rank >= kMaxRows)) {
    return Needs("a rank that is a multiple of 8, not " + std::to_string(p.update.rank));
  }
  const ExpertsDownGrad& g = p.down_grad;
  const void* arrays[] = {p.in, p.out, p.act, p.update.rows, g.pre, g.dpre, g.weighted_act};
  if (!std::all_of(std::begin(arrays), std::end(arrays), IsAligned)) {
    return Needs("rows that are aligned to 16 bytes");
  }
  return Status::Ok();
}

}  // namespace

int TileRowsFor(std::initializer_list<const StreamedProduct*> products, int64_t mean_rows) {
  int tallest = kShortTile;
  for (const int rows : {kShortTile, kMediumTile, kHighTile, kTallTile}) {
    const auto has_kernel = [&](const StreamedProduct* p) { return KernelFor(*p, rows).function; };
    if (!std::all_of(products.begin(), products.end(), has_kernel)) continue;
    tallest = rows;
    // Groups vary, and one that takes a second tile reads its weights again.
    if (mean_rows + 2 * std::sqrt(mean_rows) <= rows) break;
  }
  return tallest;
}

Status ReadyProduct::Prepare(const StreamedProduct& problem, const RowTiles& tiles, int sm_margin,
                             Order order, const ReadyProduct* first) {
  TE_RETURN_IF_ERROR(Check(problem));
  kernel_ = KernelFor(problem, tiles.rows);
  if (!kernel_.function) {
    return Needs("16-bit rows, and other weights for tiles of " + std::to_string(tiles.rows));
  }
  Product& p = product_;
  p = {};
  p.problem = problem;
  p.tiles = tiles;
  p.order = order;
  p.is_gated = problem.Halves() == 2;
  if (!p.is_gated) p.problem.matrices[1] = problem.matrices[0];
  p.depth = problem.Depth();
  p.update_steps = problem.update.rows ? CeilDiv<int64_t>(problem.update.rank, kUpdateDepth) : 0;
  p.width = problem.Width();
  p.column_tiles = CeilDiv(p.width, kernel_.warpgroups * 2 * kStripColumns / problem.Halves());
  if (first) p.awaited = first->product_.column_tiles * first->kernel_.warpgroups;
  for (int strip = 0; strip < 2; ++strip) {
    TE_RETURN_IF_ERROR(Describe(p.problem.matrices[strip],
                                problem.transposed ? 2 * kStripColumns : kernel_.depth,
                                &p.value_maps[strip], &p.scale_maps[strip]));
    if (p.update_steps) TE_RETURN_IF_ERROR(DescribeFactors(problem, strip, &p.factor_maps[strip]));
  }

  DeviceInfo device;
  TE_RETURN_IF_ERROR(CurrentDevice(&device));
  const int64_t work = int64_t{tiles.capacity} * p.column_tiles;
  if (work > kMaxRows) return Needs("at most 2^30 tiles");
  const bool is_persistent = kernel_.most_blocks == 1;
  blocks_ = is_persistent ? Min<int64_t>(work, Max(1, device.sm_count - Max(0, sm_margin))) : work;
  // The next kernel's blocks would fill the SMs that a margin leaves. And where blocks are few, the
  // second product's loads should fill the pause between the two, and not hold up the first.
  p.delays_next =
      is_persistent ? sm_margin > 0 : order == Order::kFirst && AreFew(work, device.sm_count);
  shared_bytes_ = SharedBytesFor(kernel_, work, device.sm_count, order);
  p.stages = Min(kMostStages, (shared_bytes_ - kernel_.other_bytes) / kernel_.stage_bytes);
  // A product on its own may be batch invariant, and so must not split its reduction.
  const bool is_helped =
      kernel_.has_helpers && order != Order::kAlone && AreFew(work, device.sm_count);
  p.teams = 1 + is_helped;
  if (is_helped) {
    kernel_.threads += kWarpgroupSize;
    // A second product will be busy widening, so what it loads early only holds up the first.
    p.stages = order == Order::kSecond ? Min(p.stages, 4) : p.stages / 2 * 2;
  }
  return Status::Ok();
}

Status ReadyProduct::Launch(cudaStream_t stream) const {
  return LaunchEarly(kernel_.function, {blocks_, kernel_.threads, shared_bytes_}, product_, stream);
}

}  // namespace te_jax::serving
