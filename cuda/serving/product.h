#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>

#include "cc/base/serving/problems.h"
#include "cc/base/status.h"

// The host's side of the streaming kernel, which kernel.cuh describes.
namespace te_jax::serving {

inline constexpr int kWarpgroupSize = 128;

// A warpgroup multiplies two strips of this many columns: a gate's and an up half's, or neighbours.
inline constexpr int kStripColumns = 64;

// The heights of the tiles. Only 4-bit weights have the last two, and only tall ones can be
// transposed.
inline constexpr int kShortTile = 16;
inline constexpr int kMediumTile = 48;
inline constexpr int kHighTile = 80;
inline constexpr int kTallTile = 128;

inline constexpr int kMostStages = 16;

// How much of an update's rank one step takes.
inline constexpr int kUpdateDepth = 16;

// How a product learns that its rows have been written.
enum class Order {
  kAlone,   // The kernel before it has finished.
  kFirst,   // The same, and it counts each tile's finished parts for the next.
  kSecond,  // It starts beside the first, loads weights, and waits for each tile's count.
};

// The kernel's parameter.
struct Product {
  CUtensorMap value_maps[2];  // For each strip of a warpgroup
  CUtensorMap scale_maps[2];
  CUtensorMap factor_maps[2];  // Of the update
  StreamedProduct problem;
  RowTiles tiles;
  int32_t depth;
  int32_t update_steps;
  int32_t width;
  int32_t column_tiles;
  int32_t awaited;  // With Order::kSecond, the count at which a tile's rows are whole.
  int32_t stages;
  int32_t teams;  // 2 if the math warps have helpers, or else 1
  Order order;
  bool is_gated;
  bool delays_next;  // Whether the next kernel may start only as this one's loads come to an end.
};

// One instance of the kernel.
struct Kernel {
  void (*function)(Product);
  int threads;
  int warpgroups;
  int depth;  // Of a stage
  int stage_bytes;
  int other_bytes;
  int most_blocks;   // On one SM. With one, the kernel is persistent.
  bool has_helpers;  // Whether it may be launched with them.
};

// Each returns a null function if there is no such instance.
Kernel PlainKernel(DType type, int tile_rows);
Kernel Fp8Kernel(DType type, int tile_rows);
Kernel Mxfp4Kernel(DType type, int tile_rows, bool transposed);
Kernel Int4Kernel(DType type, DType scale_type, int tile_rows, bool transposed);

// A product that has been checked, so that a sequence of launches cannot stop halfway.
class ReadyProduct {
 public:
  // `first` is the product whose activations a Order::kSecond reads.
  Status Prepare(const StreamedProduct& problem, const RowTiles& tiles, int sm_margin, Order order,
                 const ReadyProduct* first = nullptr);
  Status Launch(cudaStream_t stream) const;

 private:
  Product product_;
  Kernel kernel_;
  int blocks_;
  int shared_bytes_;
};

// The height of the tiles for groups of about `mean_rows`, in which all the products can run.
int TileRowsFor(std::initializer_list<const StreamedProduct*> products, int64_t mean_rows);

}  // namespace te_jax::serving
