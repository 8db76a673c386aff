#include "cc/ffi/experts/decode.h"

#include <cmath>
#include <deque>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace te_jax::experts {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kT = 3, kR = 6, kE = 2, kH = 144, kF = 272;
constexpr int32_t kTopK = 2;

class DecodeTest : public testing::Test {
 protected:
  Buffer Make(ffi::DataType type, std::vector<int64_t> shape) {
    Array& array = arrays_.emplace_back(Array{std::move(shape)});
    array.buffer = {XLA_FFI_Buffer_STRUCT_SIZE,  nullptr,           XLA_FFI_DataType(type), nullptr,
                    int64_t(array.shape.size()), array.shape.data()};
    array.bytes.resize(Buffer(&array.buffer).size_bytes());
    array.buffer.data = array.bytes.data();
    return Buffer(&array.buffer);
  }

  Buffer Bf16(std::vector<int64_t> shape) { return Make(ffi::BF16, std::move(shape)); }

  Status Up(Buffer wi, Buffer wi_up, Buffer bi, Buffer bi_up, const char* activation = "swiglu") {
    up_ = {};
    return DecodeUp(&up_, Bf16({kT, kH}), wi, wi_up, bi, bi_up, sizes_, slots_, absent_, absent_,
                    absent_, absent_, Bf16({kR, kF}), absent_, activation, 1, INFINITY, 0, kTopK);
  }

  Status WeightGrad(Buffer initial, Buffer initial_up, Buffer out, Buffer out_up) {
    return DecodeWeightGrad(&weight_grad_, Bf16({kT, kH}), Bf16({kR, 2 * kF}), sizes_, slots_,
                            initial, initial_up, out, out_up, /*gather_lhs=*/true, kTopK);
  }

  struct Array {
    std::vector<int64_t> shape;
    std::vector<char> bytes;
    XLA_FFI_Buffer buffer;
  };

  std::deque<Array> arrays_;
  const Buffer absent_ = Bf16({0}), sizes_ = Make(ffi::S32, {kE}), slots_ = Make(ffi::S32, {kR});
  ExpertsUp up_{};
  ExpertsWeightGrad weight_grad_{};
};

void ExpectViews(const Halves& halves, const void* gate, const void* up, int64_t stride) {
  EXPECT_EQ(halves.gate, gate);
  EXPECT_EQ(halves.up, up);
  EXPECT_EQ(halves.stride, stride);
}

TEST_F(DecodeTest, EveryLayoutOfWiBecomesTwoViews) {
  const Buffer wi = Bf16({kE, kH, 2 * kF}), bi = Bf16({kE, 2 * kF});
  ASSERT_TRUE(Up(wi, absent_, bi, absent_).ok());
  ExpectViews(up_.wi, Data(wi), Data<uint16_t>(wi) + kF, 2 * kF);
  ExpectViews(up_.bi, Data(bi), Data<uint16_t>(bi) + kF, 2 * kF);

  const Buffer gate = Bf16({kE, kH, kF}), up = Bf16({kE, kH, kF});
  const Buffer gate_bias = Bf16({kE, kF}), up_bias = Bf16({kE, kF});
  ASSERT_TRUE(Up(gate, up, gate_bias, up_bias).ok());
  ExpectViews(up_.wi, Data(gate), Data(up), kF);
  ExpectViews(up_.bi, Data(gate_bias), Data(up_bias), kF);

  ASSERT_TRUE(Up(gate, absent_, absent_, absent_, "relu").ok());
  ExpectViews(up_.wi, Data(gate), Data(gate), kF);
  ExpectViews(up_.bi, nullptr, nullptr, 0);
}

TEST_F(DecodeTest, QuantisedHalvesEachStartTheirOwnBlocks) {
  constexpr int64_t kBlocks = 3, kSteps = 2;
  const auto values = [&](int halves) { return Make(ffi::F8E4M3FN, {kE, halves * kF, kH}); };
  const auto scales = [&](int halves) { return Make(ffi::F32, {kE, halves * kBlocks, kSteps}); };
  Fp8ExpertsUp problem{};
  const auto decode = [&](Buffer wi, Buffer wi_scales, Buffer wi_up, Buffer wi_up_scales) {
    return DecodeFp8Up(&problem, Make(ffi::F8E4M3FN, {kR, kH}), Make(ffi::F32, {kSteps, kR}), wi,
                       wi_scales, wi_up, wi_up_scales, absent_, absent_, sizes_, slots_, absent_,
                       Make(ffi::F8E4M3FN, {kR, kF}), Make(ffi::F32, {kBlocks, kR}), absent_,
                       "geglu", 1, INFINITY, 0, kTopK);
  };

  const Buffer wi = values(2), wi_scales = scales(2);
  ASSERT_TRUE(decode(wi, wi_scales, absent_, absent_).ok());
  ExpectViews(problem.up.wi, Data(wi), Data<char>(wi) + kF * kH, 2 * kF * kH);
  ExpectViews(problem.scales.matrices, Data(wi_scales), Data<float>(wi_scales) + kBlocks * kSteps,
              2 * kBlocks * kSteps);

  const Buffer gate = values(1), gate_scales = scales(1), up = values(1), up_scales = scales(1);
  ASSERT_TRUE(decode(gate, gate_scales, up, up_scales).ok());
  ExpectViews(problem.up.wi, Data(gate), Data(up), kF * kH);
  ExpectViews(problem.scales.matrices, Data(gate_scales), Data(up_scales), kBlocks * kSteps);
  EXPECT_THAT(decode(gate, gate_scales, up, absent_).message(), HasSubstr("wi's scales"));
}

TEST_F(DecodeTest, HalvesThatDoNotMatchAreRefused) {
  const Buffer half = Bf16({kE, kH, kF}), bias = Bf16({kE, kF});
  EXPECT_THAT(Up(half, Bf16({kE, kH, 8}), absent_, absent_).message(), HasSubstr("shape"));
  EXPECT_THAT(Up(half, Make(ffi::F16, {kE, kH, kF}), absent_, absent_).message(), HasSubstr("F16"));
  EXPECT_THAT(Up(half, half, bias, absent_).message(), HasSubstr("bi must have shape"));
  EXPECT_THAT(Up(half, half, absent_, bias).message(), HasSubstr("bi must have shape"));
  EXPECT_THAT(Up(half, half, absent_, absent_, "relu").message(), HasSubstr("gated activation"));
}

TEST_F(DecodeTest, TheInputGradientReducesOverOneHalfAtATime) {
  const Buffer gate = Bf16({kE, kH, kF}), up = Bf16({kE, kH, kF}), out = Bf16({kR, kH});
  ExpertsProduct problem{};
  ASSERT_TRUE(
      DecodeInputGrad(&problem, Bf16({kR, 2 * kF}), gate, up, sizes_, absent_, absent_, out).ok());
  EXPECT_EQ(problem.product.k, kF);
  EXPECT_EQ(problem.product.n, kH);
  EXPECT_EQ(problem.up, Data(up));
  EXPECT_FALSE(
      DecodeInputGrad(&problem, Bf16({kR, kF}), gate, up, sizes_, absent_, absent_, out).ok());
}

TEST_F(DecodeTest, AnUpdatesFactorLiesAsTheMatricesDo) {
  const Buffer rows = Bf16({kR, kF}), thin = Bf16({kR, 8}), out = Bf16({kR, kH});
  const Buffer wide = Bf16({kE, 8, kH}), tall = Bf16({kE, kH, 8});
  const auto down = [&](Buffer factor) {
    ExpertsProduct problem{};
    return DecodeDown(&problem, rows, Bf16({kE, kF, kH}), absent_, sizes_, thin, factor, out).ok();
  };
  const auto input_grad = [&](Buffer factor) {
    ExpertsProduct problem{};
    return DecodeInputGrad(&problem, rows, Bf16({kE, kH, kF}), absent_, sizes_, thin, factor, out)
        .ok();
  };
  EXPECT_TRUE(down(wide) && input_grad(tall));
  EXPECT_FALSE(down(tall) || input_grad(wide) || down(absent_));
}

TEST_F(DecodeTest, TwoWeightGradientsAccumulateTogetherOrNotAtAll) {
  const Buffer gate = Make(ffi::F32, {kE, kH, kF}), up = Make(ffi::F32, {kE, kH, kF});
  ASSERT_TRUE(WeightGrad(gate, up, gate, up).ok());
  EXPECT_EQ(weight_grad_.product.n, kF);
  EXPECT_EQ(weight_grad_.out_up, Data(up));
  EXPECT_TRUE(weight_grad_.product.accumulate);
  EXPECT_THAT(WeightGrad(gate, absent_, gate, up).message(), HasSubstr("or neither"));
  EXPECT_THAT(WeightGrad(gate, gate, gate, up).message(), HasSubstr("aliased"));
  EXPECT_THAT(WeightGrad(absent_, absent_, gate, Bf16({kE, kH, kF})).message(), HasSubstr("F32"));

  ASSERT_TRUE(WeightGrad(absent_, absent_, Bf16({kE, kH, 2 * kF}), absent_).ok());
  EXPECT_EQ(weight_grad_.product.n, 2 * kF);
  EXPECT_EQ(weight_grad_.out_up, nullptr);
}

}  // namespace
}  // namespace te_jax::experts
