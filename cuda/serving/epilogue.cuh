#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "cc/base/activations.h"
#include "cc/base/constant.h"
#include "cuda/common/elements.cuh"
#include "cuda/serving/down_grad.cuh"
#include "cuda/serving/ring.cuh"

namespace te_jax::serving {

// One thread's part in finishing a piece of work. Make it before the products: it loads the biases.
template <typename Weights>
class Epilogue {
  using T = typename Weights::Element;
  using S = typename Weights::S;
  using Staged = Staging<S::kRows>;

 public:
  __device__ __forceinline__ Epilogue(const Product& p, const Work& work, int warpgroup, int warp)
      : p_(p), work_(work), warpgroup_(warpgroup), warp_(warp), lane_(Lane()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Matrices& m = p.problem.matrices[i / 2];
      const int column = OwnColumn(i / 2, i % 2);
      const int64_t at = int64_t{work.group} * m.parts * p.width + column;
      biases_[i] = 0;
      if (!m.bias || work.group == RowTile::kNoGroup || column >= p.width) continue;
      biases_[i] = IsWide() ? static_cast<const uint32_t*>(m.bias)[at]
                            : static_cast<const uint16_t*>(m.bias)[at];
    }
    if constexpr (Weights::kIsTransposed) {
      if (p.problem.down_grad.pre) row_weights_ = OwnDownGrad().Start();
    }
  }

  __device__ __forceinline__ void Finish(Sums<S::kRows>& sums, Staged& staged) {
    // What depends on it would otherwise be computed once, and hold the mainloop's registers.
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane_)::"memory");
    __builtin_assume(lane_ >= 0 && lane_ < kWarpSize);
    if (p_.problem.input_weights) Weigh(sums);
    if (p_.problem.matrices[0].bias) AddBiases(sums);
    if (IsWide()) return StoreWide(sums);

    // The last tile's rows must have left.
    if constexpr (S::kIsPersistent) SyncWarpgroup<S>(warpgroup_);
    Stage(sums, staged);
    SyncWarpgroup<S>(warpgroup_);
    if (p_.problem.out) Store(staged);
    if constexpr (Weights::kIsTransposed) {
      if (!p_.problem.down_grad.pre) return;
      Activations::With(p_.problem.down_grad.activation.row, [&](auto function) TE_INLINE {
        OwnDownGrad().template Finish<decltype(function)>(staged, row_weights_);
      });
    } else if (p_.problem.act) {
      Activations::With(p_.problem.activation.row,
                        [&](auto function) TE_INLINE { Activate<decltype(function)>(staged); });
    }
    if (p_.order == Order::kFirst) {
      SyncWarpgroup<S>(warpgroup_);
      if (Thread() == 0) {
        asm volatile(
            "red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&p_.tiles.list[work_.tile].done)
            : "memory");
      }
    }
  }

 private:
  __device__ bool IsWide() const { return p_.problem.out_type == DType::kF32; }
  __device__ int Thread() const { return warp_ * kWarpSize + lane_; }

  // The column, within its half, of one of the warpgroup's 128.
  __device__ int ColumnAt(int offset) const {
    return work_.Column<S>(p_, warpgroup_, offset / kStripColumns) + offset % kStripColumns;
  }
  __device__ int OwnColumn(int strip, int c) const {
    return ColumnAt(Weights::Offset(warp_, strip) + 8 * c + lane_ / 4);
  }
  __device__ DownGrad<T> OwnDownGrad() const {
    return {p_.problem.down_grad, work_, ColumnAt(0), Thread()};
  }
  __device__ int OwnRow(int element) const { return element / 4 * 8 + lane_ % 4 * 2 + element % 2; }

  __device__ __forceinline__ void Weigh(Sums<S::kRows>& sums) const {
    const RowSlots& slots = p_.problem.row_slots;
    float of_lane = 0;  // The weight of one in each 32 rows
#pragma unroll
    for (int i = 0; i < S::kRows / 2; ++i) {
      if (i % (kWarpSize / 2) == 0) {
        const int32_t row = work_.first_row + Min(2 * i + lane_, work_.rows - 1);
        of_lane = __ldcg(p_.problem.input_weights + slots.Clamp(__ldcg(slots.slots + row)));
      }
      if (i & 2) continue;
      const float weight = __shfl_sync(kAllLanes, of_lane, OwnRow(i) % kWarpSize);
#pragma unroll
      for (auto& strip : sums) {
        strip[i] = __fmul_rn(strip[i], weight);
        strip[i + 2] = __fmul_rn(strip[i + 2], weight);
      }
    }
  }

  __device__ __forceinline__ void AddBiases(Sums<S::kRows>& sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = IsWide() ? __uint_as_float(biases_[i]) : Unpack<T>(biases_[i]).x;
#pragma unroll
      for (int j = 0; j < S::kRows / 4; ++j) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += bias;
    }
  }

  __device__ __forceinline__ void StoreWide(const Sums<S::kRows>& sums) const {
    const int columns[] = {OwnColumn(0, 0), OwnColumn(0, 1), OwnColumn(1, 0), OwnColumn(1, 1)};
#pragma unroll
    for (int i = 0; i < S::kRows / 2; ++i) {
      if (i & 2 || OwnRow(i) >= work_.rows) continue;
      float* row =
          static_cast<float*>(p_.problem.out) + int64_t{work_.first_row + OwnRow(i)} * p_.width;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (columns[c] < p_.width) row[columns[c]] = sums[c / 2][i + c % 2 * 2];
      }
    }
  }

  __device__ __forceinline__ void Stage(const Sums<S::kRows>& sums, Staged& staged) const {
#pragma unroll
    for (int top = 0; top < S::kRows; top += 16) {
      if (top >= work_.rows) break;
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        const float* s = sums[strip] + top / 2;
        const int vector = Weights::Offset(warp_, strip) / kVectorSize + lane_ / 8 % 2;
        cute::SM90_U16x8_STSM_T::copy(Pack<T>(s[0], s[1]), Pack<T>(s[2], s[3]), Pack<T>(s[4], s[5]),
                                      Pack<T>(s[6], s[7]),
                                      reinterpret_cast<cute::uint128_t&>(
                                          staged.At(top + lane_ / 16 * 8 + lane_ % 8, vector)));
      }
    }
  }

  __device__ __forceinline__ void Store(Staged& staged) const {
    const int vector = Thread() % Staged::kVectors, column = ColumnAt(vector * kVectorSize);
    if (column >= p_.width) return;
    const int half = p_.is_gated ? vector * kVectorSize / kStripColumns : 0;
    const int64_t stride = (p_.is_gated ? 2 : 1) * p_.width / kVectorSize;
    Vector* out = static_cast<Vector*>(p_.problem.out) + work_.first_row * stride +
                  (half * p_.width + column) / kVectorSize;
#pragma unroll 4
    for (int row = Thread() / Staged::kVectors; row < work_.rows;
         row += kWarpgroupSize / Staged::kVectors) {
      out[row * stride] = staged.At(row, vector);
    }
  }

  template <typename Function>
  __device__ __forceinline__ void Activate(Staged& staged) const {
    constexpr int kLanes = Staged::kVectors / Function::kHalves;
    const int vector = Thread() % kLanes, column = ColumnAt(vector * kVectorSize);
    if (column >= p_.width) return;
    const int64_t stride = p_.width / kVectorSize;
    Vector* act =
        static_cast<Vector*>(p_.problem.act) + work_.first_row * stride + column / kVectorSize;
#pragma unroll 1
    for (int row = Thread() / kLanes; row < work_.rows; row += kWarpgroupSize / kLanes) {
      Floats values = Widen<T>(staged.At(row, vector));
      const Floats ups = Widen<T>(staged.At(row, vector + (Function::kHalves - 1) * kLanes));
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        values[i] = Function::Apply(values[i], ups[i], p_.problem.activation.parameters).value;
      }
      act[row * stride] = Narrow<T>(values);
    }
  }

  const Product& p_;
  const Work work_;
  const int warpgroup_;
  const int warp_;
  int lane_;
  uint32_t biases_[4];  // Their bits, by strip and then by column.
  float row_weights_ = 1;
};

}  // namespace te_jax::serving
