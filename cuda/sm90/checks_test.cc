#include <cstdlib>

#include "cuda/sm90/products.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace te_jax::sm90 {
namespace {

using ::testing::HasSubstr;

TEST(CheckDevice, GivesCudasOwnReasonWhenThereIsNoDevice) {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  const Status status = CheckDevice();

  int device;
  const cudaError_t cause = cudaGetDevice(&device);
  ASSERT_NE(cause, cudaSuccess);
  EXPECT_THAT(status.message(), HasSubstr(cudaGetErrorString(cause)));
}

TEST(Check, NamesWhatTheKernelLacks) {
  alignas(16) char memory[32] = {};
  const Groups groups{nullptr, nullptr, 2, 2, 5};
  const GroupedGemm good{memory, memory, nullptr, memory, groups, 8, 24, DType::kBF16, DType::kF32};
  const auto reason = [&](auto spoil) {
    GroupedGemm problem = good;
    spoil(problem);
    return Check(problem).message();
  };
  EXPECT_TRUE(Check(good).ok());
  EXPECT_THAT(reason([](auto& p) { p.k = 12; }), HasSubstr("K to be a positive multiple of 8"));
  EXPECT_THAT(reason([](auto& p) { p.n = 0; }), HasSubstr("N to be a positive multiple of 8"));
  EXPECT_THAT(reason([](auto& p) { p.in_type = DType::kF32; }), HasSubstr("bfloat16"));
  EXPECT_THAT(reason([](auto& p) { p.groups.rows = 0; }), HasSubstr("one row"));
  EXPECT_THAT(reason([&](auto& p) { p.rhs = memory + 8; }), HasSubstr("aligned"));
  EXPECT_THAT(Check(Fp8GroupedGemm{good}).message(), HasSubstr("multiple of 16"));
}

}  // namespace
}  // namespace te_jax::sm90
