#pragma once

#include <cstdint>

#include "cc/base/experts.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"

// Operands whose rows are tokens, read in place. TMA cannot gather on Hopper, so two warps copy
// 16 bytes a lane. Such copies cannot be multicast: a gathered operand is always the one that the
// cluster divides.
//
// Eight lanes copy 128 bytes of a row, so the two warps cover an octet of rows at a time. Each
// address serves several copies, which makes ptxas give it registers of its own. A copy that reuses
// the registers of the one before must wait for it, and the loader then falls behind the math.
namespace te_jax::sm90 {

struct Tokens {
  static constexpr bool kGathers = true;
  static constexpr int kOctets = kBlockSize / 8;

  const Vector* data;  // [T, row_vectors]
  RowSlots row_slots;
  int32_t row_vectors;

  void Init(const void* tokens, int64_t columns, const RowSlots& slots) {
    *this = {static_cast<const Vector*>(tokens), slots, int32_t(columns / kVectorSize)};
  }

  __device__ static int OwnRow(int warp) { return 4 * warp + Lane() / 8; }
  __device__ static int OwnVector() { return Lane() % 8; }

  // The eight lanes that copy a row of every octet each look up one of those rows.
  __device__ static int RowToLookUp(int warp) { return Lane() % kOctets * 8 + OwnRow(warp); }

  __device__ uint32_t Token(int32_t slot) const {
    return uint32_t(row_slots.Clamp(slot)) / uint32_t(row_slots.top_k);
  }

  // Turns the tokens that the lanes looked up into the lane's own address in each octet.
  __device__ __forceinline__ void Locate(uint32_t token, int first_vector,
                                         const Vector** addresses) const {
    const Vector* origin = data + first_vector + OwnVector();
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint32_t own = __shfl_sync(kAllLanes, token, octet, /*width=*/kOctets);
      asm("mad.wide.u32 %0, %1, %2, %3;"
          : "=l"(addresses[octet])
          : "r"(own), "r"(uint32_t(row_vectors * sizeof(Vector))), "l"(origin));
    }
  }

  __device__ static uint32_t OwnTarget(const Block* blocks, int warp) {
    return cute::cast_smem_ptr_to_uint(
        &blocks->rows[OwnRow(warp)][Swizzle(OwnRow(warp), OwnVector())]);
  }

  // Copies into the `octet`-th octet from `target` on, or writes zeros there.
  __device__ __forceinline__ static void Copy(const Vector* from, bool wanted, uint32_t target,
                                              int octet) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; "
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(
            target + octet * 8 * kSwizzleBytes),
        "l"(from), "r"(uint32_t{wanted})
        : "memory");
  }
};

// A product's left operand: up to 128 tokens, the same at every step.
struct GatheredRows : Tokens {
  static constexpr Major kMajor = Major::K;

  template <typename Fill>
  __device__ __forceinline__ void Gather(const Share& share, int /*first_column*/, int warp,
                                         Fill fill) const {
    uint32_t tokens[2];
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const int row = block * kBlockSize + RowToLookUp(warp);
      tokens[block] = Token(row < share.rows.size ? row_slots.slots[share.rows.begin + row] : 0);
    }
    constexpr int kVectorsAtOnce = 32;
#pragma unroll 1
    for (int first = 0; first < row_vectors; first += kVectorsAtOnce) {
      const Vector* addresses[2 * kOctets];
      Locate(tokens[0], first, addresses);
      Locate(tokens[1], first, addresses + kOctets);
#pragma unroll
      for (int vector = 0; vector < kVectorsAtOnce; vector += 8) {
        if (first + vector >= row_vectors) break;
        const bool inside = first + vector + OwnVector() < row_vectors;
        const int rows_left = inside ? share.rows.size - OwnRow(warp) : 0;
        fill([&](Block* to) {
          const uint32_t target = OwnTarget(to, warp);
#pragma unroll
          for (int octet = 0; octet < 2 * kOctets; ++octet) {
            Copy(addresses[octet] + vector, 8 * octet < rows_left, target, octet);
          }
        });
      }
    }
  }
};

// Either operand of a weight gradient: 128 columns of the next 64 tokens at each step.
struct GatheredReduction : Tokens {
  static constexpr Major kMajor = Major::MN;

  template <typename Fill>
  __device__ __forceinline__ void Gather(const Share& share, int first_column, int warp,
                                         Fill fill) const {
    const int first_vector = first_column / kVectorSize;
    const int vectors_left = row_vectors - first_vector - OwnVector();

    const Range reduction = share.tile.reduction;
    int first_row = -share.LeadingZeros();
    const auto slot_ahead = [&](int steps) {
      const int row = first_row + steps * kBlockSize + RowToLookUp(warp);
      return row_slots.slots[reduction.begin + Max(0, Min(row, reduction.size - 1))];
    };
    // Slots are loaded two steps ahead, to hide their latency.
    int32_t slot = slot_ahead(0), next_slot = slot_ahead(1);
#pragma unroll 1
    for (; first_row < reduction.size; first_row += kBlockSize) {
      const Vector* addresses[kOctets];
      Locate(Token(slot), first_vector, addresses);
      slot = next_slot;
      next_slot = slot_ahead(2);
      fill([&](Block* to) {
        const uint32_t target = OwnTarget(to, warp);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const bool in_group = first_row + 8 * octet + OwnRow(warp) >= 0;
          Copy(addresses[octet], in_group && vectors_left > 0, target, octet);
          Copy(addresses[octet] + 8, in_group && vectors_left > 8, target, kOctets + octet);
        }
      });
    }
  }
};

}  // namespace te_jax::sm90
