#pragma once

#include <vector>

#include "cc/cpu/gemm/block_product.h"

namespace te_jax::cpu {

struct InstructionSet {
  const char* name;
  void (*multiply)(const BlockProduct&);
};

// Those that this processor runs, the fastest last. The features match the flags in BUILD.
inline std::vector<InstructionSet> SupportedInstructionSets() {
  std::vector<InstructionSet> sets = {{"baseline", baseline::Multiply}};
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", avx2::Multiply});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::Multiply});
  }
#endif
  return sets;
}

}  // namespace te_jax::cpu
