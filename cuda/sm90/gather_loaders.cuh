#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cstdint>

#include "cc/base/experts.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

// Operands whose rows are tokens, read in place. TMA cannot gather on Hopper, so two warps copy
// 16 bytes a lane. Such copies cannot be multicast: a gathered operand is always the one that the
// cluster splits. `Gather` calls `fill(copy)` once a step, and that calls `copy(blocks)`.
namespace te_jax::sm90 {

struct Tokens {
  static constexpr bool kGathers = true;

  const Vector* data;  // [T, row_vectors]
  RowSlots row_slots;
  int32_t row_vectors;

  void Init(const void* tokens, int64_t columns, const RowSlots& slots) {
    *this = {static_cast<const Vector*>(tokens), slots, int32_t(columns / kVectorSize)};
  }

  // Where a token starts, in vectors. The launcher has checked that this fits.
  __device__ uint32_t Offset(int32_t slot) const {
    return uint32_t(slot) / uint32_t(row_slots.top_k) * row_vectors;
  }

  __device__ void Copy(uint32_t offset, bool wanted, Vector* to) const {
    cutlass::arch::cp_async_zfill<sizeof(Vector), cutlass::arch::CacheOperation::Global>(
        to, data + offset, wanted);
  }
};

// A product's left operand: each warp takes 64 rows, eight lanes to a row.
struct GatheredRows : Tokens {
  static constexpr Major kMajor = Major::K;

  template <typename Fill>
  __device__ void Gather(const Share& share, int /*first_column*/, int warp, Fill fill) const {
    const int rows = share.rows.size - warp * kBlockSize;
    uint32_t offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * kWarpSize + Lane();
      offsets[half] = row < rows ? Offset(row_slots.Slot(share.rows.begin + warp * kBlockSize + row)) : 0;
    }
    const int vector = Lane() % 8;
    for (int step = 0; step < share.Blocks(); ++step) {
      const bool inside = step * 8 + vector < row_vectors;
      const int column = inside ? step * 8 + vector : 0;
      fill([&](Block* to) {
#pragma unroll
        for (int first = 0; first < kBlockSize; first += 4) {
          if (first % 16 == 0 && first >= rows) break;
          const int row = first + Lane() / 8;
          Copy(__shfl_sync(kAllLanes, offsets[first / kWarpSize], row) + column, inside,
               &to[warp].rows[row][Swizzle(row, vector)]);
        }
      });
    }
  }
};

// Either operand of a weight gradient: 128 columns of 64 tokens a step, 32 tokens to a warp.
struct GatheredReduction : Tokens {
  static constexpr Major kMajor = Major::MN;

  template <typename Fill>
  __device__ void Gather(const Share& share, int first_column, int warp, Fill fill) const {
    const int vector = Lane() % 16;
    const bool inside = first_column / kVectorSize + vector < row_vectors;
    const int column = inside ? first_column / kVectorSize + vector : 0;
    const Range reduction = share.tile.reduction;
    int first_row = warp * kWarpSize - share.LeadingZeros();
    const auto slot_ahead = [&](int steps) {
      const int row = first_row + steps * kBlockSize + Lane();
      return row_slots.slots[reduction.begin + Max(0, Min(row, reduction.size - 1))];
    };
    // Slots are loaded two steps ahead, to hide their latency.
    int32_t slot = slot_ahead(0), next_slot = slot_ahead(1);
    for (int step = 0; step < share.Blocks(); ++step, first_row += kBlockSize) {
      const uint32_t offset = Offset(row_slots.Clamp(slot));
      slot = next_slot;
      next_slot = slot_ahead(2);
      fill([&](Block* to) {
#pragma unroll
        for (int first = 0; first < kWarpSize; first += 2) {
          const int own = first + Lane() / 16, row = warp * kWarpSize + own;
          Copy(__shfl_sync(kAllLanes, offset, own) + column, inside && first_row + own >= 0,
               &to[vector / 8].rows[row][Swizzle(row, vector % 8)]);
        }
      });
    }
  }
};

}  // namespace te_jax::sm90
