#include <cooperative_groups.h>

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "cc/base/constant.h"
#include "cc/base/router.h"
#include "cuda/common/elements.cuh"
#include "cuda/router/warp_team.cuh"
#include "cuda/serving/launch.h"
#include "cuda/serving/router.h"

// From a few tokens to their slots in one launch. The blocks of a cluster divide H among them. Each
// then adds up the logits of one of the cluster's tokens, if it has that many, and routes it.
namespace te_jax::serving {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocks = 8;
// An H100 runs a few more clusters than this at once.
constexpr int kMostClusters = 12;
constexpr int kMostExperts = FewTokensRouter::kMostExperts;
// A thread multiplies this many rows of the matrix at a time, by this many columns.
constexpr int kRun = 8;
constexpr int kColumns = FewTokensRouter::kExpertsMultiple;
constexpr int kTokensAtOnce = 2;

struct Routing {
  FewTokensRouter router;
  SlotSort sort;
  int32_t cluster_tokens;
};

struct Memory {
  float4 of_threads[kTokensAtOnce][kThreads];
  float of_blocks[kBlocks][kMostExperts];
  float logits[kMostExperts];
  int32_t expert_ids[kMaxTopK];
};

template <typename M>
__device__ __forceinline__ float4 LoadColumns(const void* matrix, int index) {
  if constexpr (std::is_same_v<M, float>) {
    return __ldg(static_cast<const float4*>(matrix) + index);
  } else {
    const uint2 pairs = __ldg(static_cast<const uint2*>(matrix) + index);
    const float2 low = Unpack<M>(pairs.x), high = Unpack<M>(pairs.y);
    return {low.x, low.y, high.x, high.y};
  }
}

// A thread's terms of its columns' logits, from every `stride`th run of H.
template <typename M, int kTokens>
__device__ __forceinline__ void Multiply(const FewTokensRouter& r, int first_token, int first_run,
                                         int stride, int column, float4 (&sums)[kTokens]) {
  const int runs = r.hidden_size / kRun, width = r.route.num_experts / kColumns;
  // Two runs' loads are in flight together: into registers if there is room, or else into L2.
  constexpr int kTogether = kTokens > 1 ? 1 : 2;
#pragma unroll 1
  for (int first = first_run; first < runs; first += kTogether * stride) {
    float4 rows[kTogether][kRun];
#pragma unroll
    for (int i = 0; i < kTogether * kRun; ++i) {
      const int run = Min(first + i / kRun * stride, runs - 1);
      rows[i / kRun][i % kRun] = LoadColumns<M>(r.matrix, (run * kRun + i % kRun) * width + column);
      if (kTogether == 1 && run + stride < runs) {
        const int next = ((run + stride) * kRun + i) * width + column;
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(static_cast<const M*>(r.matrix) + kColumns * next));
      }
    }
#pragma unroll
    for (int i = 0; i < kTogether * kTokens; ++i) {
      const int run = first + i / kTokens * stride;
      const int64_t token = Min(first_token + i % kTokens, r.route.tokens - 1);
      const uint4 bits = __ldg(static_cast<const uint4*>(r.x) + token * runs + Min(run, runs - 1));
      const Floats x = r.type == DType::kF16 ? Widen<__half>(bits) : Widen<__nv_bfloat16>(bits);
      float4 sum = sums[i % kTokens];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const float4 w = rows[i / kTokens][j];
        sum = {sum.x + x[j] * w.x, sum.y + x[j] * w.y, sum.z + x[j] * w.z, sum.w + x[j] * w.w};
      }
      if (run < runs) sums[i % kTokens] = sum;
    }
  }
}

// Leaves the block's terms of each token's logits with that token's block.
template <int kTokens>
__device__ __forceinline__ void SendTerms(const FewTokensRouter& r, Memory& memory) {
  const auto cluster = cooperative_groups::this_cluster();
  const int experts = r.route.num_experts, width = experts / kColumns, rank = cluster.block_rank();
  const int teams = kThreads / width, team = threadIdx.x / width;
  float4 sums[kTokens] = {};
  const auto multiply = [&](auto element) TE_INLINE {
    Multiply<decltype(element)>(r, blockIdx.x / kBlocks * kTokens, team * kBlocks + rank,
                                teams * kBlocks, threadIdx.x % width, sums);
  };
  if (team < teams) {
    r.matrix_type == DType::kBF16  ? multiply(__nv_bfloat16{})
    : r.matrix_type == DType::kF16 ? multiply(__half{})
                                   : multiply(float{});
  }
  cluster.barrier_wait();
  constexpr int kAtOnce = Min(kTokens, kTokensAtOnce);
#pragma unroll
  for (int first = 0; first < kTokens; first += kAtOnce) {
    if (first > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) memory.of_threads[i][threadIdx.x] = sums[first + i];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kAtOnce * experts; i += kThreads) {
      const int token = i >= experts, expert = i - token * experts;
      const float* terms = &memory.of_threads[token][0].x + expert;
      float sum = 0;
#pragma unroll 8
      for (int other = 0; other < teams; ++other) sum += terms[other * experts];
      cluster.map_shared_rank(&memory, first + token)->of_blocks[rank][expert] = sum;
    }
  }
  cluster.sync();
}

// Run by one warp.
template <typename Score>
__device__ __forceinline__ void RouteToken(const Route& all, int token, const float* logits,
                                           int32_t* expert_ids) {
  Route one = all;
  one.tokens = one.shares = 1;
  one.logits = logits;
  one.mask = all.mask ? all.mask + token : nullptr;
  one.expert_ids = expert_ids;
  one.weights += token * all.top_k;
  one.counts += token * all.num_experts;
  one.probabilities += token * all.num_experts;
  one.squared_lse += token;
  const auto run = [&](auto rows) TE_INLINE {
    using Team = router::Warp<decltype(rows)>;
    router::Router<Score, Team>(one, Team{{Lane(), all.num_experts}}, 0).Run();
  };
  all.num_experts <= kWarpSize       ? run(router::RowsInRegisters<1>())
  : all.num_experts <= 4 * kWarpSize ? run(router::RowsInRegisters<4>())
                                     : run(router::RowsInRegisters<kMostExperts / kWarpSize>());
}

__global__ void __cluster_dims__(kBlocks) __launch_bounds__(kThreads, 1)
    FewTokensRouterKernel(const __grid_constant__ Routing p) {
  __shared__ Memory memory;
  const FewTokensRouter& r = p.router;
  const auto cluster = cooperative_groups::this_cluster();
  // A block's shared memory may be written only once it has started.
  cluster.barrier_arrive();
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();

  const int experts = r.route.num_experts, top_k = r.route.top_k;
  // Their way from memory would otherwise come after the matrix's.
  for (const float* bias : {r.bias, r.route.bias}) {
    if (bias && threadIdx.x < experts)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + threadIdx.x));
  }
  p.cluster_tokens == 1 ? SendTerms<1>(r, memory) : SendTerms<kBlocks>(r, memory);
  const int rank = cluster.block_rank(), token = blockIdx.x / kBlocks * p.cluster_tokens + rank;
  if (rank >= p.cluster_tokens || token >= r.route.tokens) return;
  if (threadIdx.x < experts) {
    float sum = 0;
#pragma unroll
    for (const auto& terms : memory.of_blocks) sum += terms[threadIdx.x];
    if (r.bias) sum += r.bias[threadIdx.x];
    r.logits[token * experts + threadIdx.x] = memory.logits[threadIdx.x] = sum;
  }
  __syncthreads();
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0) > 0) return;
  router::Scores::With(r.route.score, [&](auto score) TE_INLINE {
    RouteToken<decltype(score)>(r.route, token, memory.logits, memory.expert_ids);
  });
  __syncwarp();
  for (int slot = Lane(); slot < top_k; slot += kWarpSize) {
    const int32_t id = r.route.expert_ids[token * top_k + slot] = memory.expert_ids[slot];
    if (r.route.tokens > 1) continue;
    // One token's experts are distinct, or else it is masked and has none.
    const bool is_used = id >= 0;
    p.sort.row_slots[slot] = slot;
    p.sort.slot_rows[slot] = is_used ? slot : -1;
    p.sort.tiles.list[slot] = {id, slot, is_used, 0};
  }
}

}  // namespace

Status LaunchRouter(const FewTokensRouter& router, const SlotSort& sort, cudaStream_t stream) {
  const int32_t cluster_tokens = router.route.tokens <= kMostClusters ? 1 : kBlocks;
  const Grid grid{CeilDiv(router.route.tokens, cluster_tokens) * kBlocks, kThreads};
  return LaunchEarly(FewTokensRouterKernel, grid, Routing{router, sort, cluster_tokens}, stream);
}

}  // namespace te_jax::serving
