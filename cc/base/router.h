#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "cc/base/host_device.h"
#include "cc/base/routing.h"

// The routing algorithm, for the CPU and the GPU alike. A `Team` of threads works on one token at
// a time, each member on some of the experts. It provides:
//
//   Row<T>, MakeRow(T* memory)   a value for each of the member's experts, maybe kept in `memory`
//   Each(f)                      calls f(index in a row, expert), maybe with experts past E too
//   Each(begin, end, f)          the same for the experts in [begin, end)
//   Max(key), Min(id), Sum(x)    reductions, whose result every member gets
//   Leads()                      true for one member
namespace te_jax::routing {

// Keys order the experts. Below every number's key lie the marks of those out of the running: the
// slot that an expert has been given, or `kClosed`.
inline constexpr uint32_t kClosed = kMaxTopK;
inline constexpr uint32_t kSignBit = 1u << 31;

// NaN ranks as infinity, so that it is chosen and shows in the weights.
TE_HOST_DEVICE uint32_t KeyOf(float value) {
  value = value < INFINITY ? value + 0.0f : INFINITY;  // The sum turns -0 into 0.
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits & kSignBit ? ~bits : bits | kSignBit;
}

TE_HOST_DEVICE float ValueOf(uint32_t key) {
  const uint32_t bits = key & kSignBit ? key ^ kSignBit : ~key;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// Routes the tokens of one share.
template <typename Team>
class Router {
 public:
  TE_HOST_DEVICE Router(const Route& route, Team team, int32_t share)
      : route_(route),
        team_(team),
        share_(share),
        scores_(team.MakeRow(reinterpret_cast<float*>(Scratch(0)))),
        keys_(team.MakeRow(Scratch(1))),
        spare_keys_(team.MakeRow(Scratch(2))),
        counts_(team.MakeRow(RowOf(route.counts, share))),
        probabilities_(team.MakeRow(RowOf(route.probabilities, share))) {}

  TE_HOST_DEVICE void Run() {
    team_.Each([&](int i, int32_t) { counts_[i] = 0, probabilities_[i] = 0; });
    for (int32_t token = share_; token < route_.tokens; token += route_.shares) {
      if (route_.mask && !route_.mask[token]) {
        Skip(token);
        continue;
      }
      logits_ = RowOf(route_.logits, token);
      Score();
      Choose();
      Weigh(token);
    }
    team_.Each(0, route_.num_experts, [&](int i, int32_t expert) {
      RowOf(route_.counts, share_)[expert] = counts_[i];
      RowOf(route_.probabilities, share_)[expert] = probabilities_[i];
    });
    if (team_.Leads()) route_.squared_lse[share_] = squared_lse_;
  }

 private:
  template <typename T>
  using Row = typename Team::template Row<T>;

  // Keeps a token whose sigmoid scores all underflow from dividing by zero.
  static constexpr float kEpsilon = 1e-20f;

  struct Best {
    uint32_t key = 0;
    int32_t expert = INT32_MAX;
  };

  template <typename T>
  TE_HOST_DEVICE T* RowOf(T* matrix, int64_t row) const {
    return matrix + row * route_.num_experts;
  }

  TE_HOST_DEVICE uint32_t* Scratch(int row) const {
    return RowOf(route_.scratch, int64_t{share_} * kRouteScratchRows + row);
  }

  TE_HOST_DEVICE bool LimitsGroups() const { return route_.top_groups < route_.num_groups; }

  // Otherwise the logits decide. They are in the scores' order, and do not saturate.
  TE_HOST_DEVICE bool ChoosesByScore() const { return route_.bias || LimitsGroups(); }

  TE_HOST_DEVICE void Skip(int32_t token) const {
    team_.Each(0, route_.top_k, [&](int, int32_t slot) {
      route_.expert_ids[token * route_.top_k + slot] = -1;
      route_.weights[token * route_.top_k + slot] = 0;
    });
  }

  // Fills `scores_`, fills `keys_` from the logits, and adds the token to the losses' sums.
  TE_HOST_DEVICE void Score() {
    uint32_t top = 0;
    team_.Each([&](int i, int32_t expert) {
      const bool real = expert < route_.num_experts;
      scores_[i] = real ? logits_[expert] : -INFINITY;
      keys_[i] = real ? KeyOf(scores_[i]) : kClosed;
      top = Max(top, keys_[i]);
    });
    const float max = ValueOf(team_.Max(top));

    float exponentials = 0, sigmoids = 0;
    team_.Each([&](int i, int32_t) {
      const float exponential = expf(scores_[i] - max);
      exponentials += exponential;
      if (!route_.sigmoid) scores_[i] = exponential;
    });
    exponentials = team_.Sum(exponentials);
    const float lse = max + logf(exponentials);
    squared_lse_ += lse * lse;

    if (route_.sigmoid) {
      team_.Each([&](int i, int32_t) { sigmoids += scores_[i] = 1 / (1 + expf(-scores_[i])); });
      const float share = 1 / (team_.Sum(sigmoids) + kEpsilon);
      team_.Each([&](int i, int32_t) { probabilities_[i] += scores_[i] * share; });
    } else {
      const float share = 1 / exponentials;
      team_.Each([&](int i, int32_t) { probabilities_[i] += scores_[i] *= share; });
    }
  }

  // Replaces the key of each chosen expert with its slot.
  TE_HOST_DEVICE void Choose() {
    if (ChoosesByScore()) {
      team_.Each(0, route_.num_experts, [&](int i, int32_t expert) {
        keys_[i] = KeyOf(scores_[i] + (route_.bias ? route_.bias[expert] : 0));
      });
    }
    if (LimitsGroups()) CloseGroups();
    team_.Each([&](int i, int32_t) { spare_keys_[i] = keys_[i]; });
    if (ChooseIfDistinct()) return;
    team_.Each([&](int i, int32_t) { keys_[i] = spare_keys_[i]; });
    for (int32_t slot = 0; slot < route_.top_k; ++slot) Take(keys_, slot);
  }

  // Not tracking who holds each key halves the work. It fails, leaving `keys_` spoiled, on a tie.
  TE_HOST_DEVICE bool ChooseIfDistinct() {
    uint32_t best = 0;
    for (int32_t slot = 0; slot < route_.top_k; ++slot) {
      uint32_t own = 0;
      team_.Each([&](int i, int32_t) { own = Max<uint32_t>(own, keys_[i]); });
      best = team_.Max(own);
      team_.Each([&](int i, int32_t) { keys_[i] = keys_[i] == best ? slot : keys_[i]; });
    }
    int32_t chosen = 0;
    EachChosen([&](int, int32_t) { ++chosen; });
    return team_.Sum(chosen) == route_.top_k && best > kClosed;
  }

  // Gives every expert its group's key, takes the best groups, and closes the others.
  TE_HOST_DEVICE void CloseGroups() {
    const int32_t size = route_.num_experts / route_.num_groups;
    const auto fill = [&](int32_t begin, uint32_t key) {
      team_.Each(begin, begin + size, [&](int i, int32_t) { spare_keys_[i] = key; });
    };
    team_.Each([&](int i, int32_t) { spare_keys_[i] = keys_[i]; });
    for (int32_t begin = 0; begin < route_.num_experts; begin += size) {
      float score = 0;
      for (int32_t n = 0; n < route_.top_per_group; ++n) {
        score += ValueOf(Take(spare_keys_, 0, begin, begin + size).key);
      }
      fill(begin, KeyOf(score));
    }
    for (int32_t n = 0; n < route_.top_groups; ++n) {
      fill(Take(spare_keys_, 0).expert, 0);  // Ties go to the first expert of the best group.
    }
    team_.Each([&](int i, int32_t) { keys_[i] = spare_keys_[i] == 0 ? keys_[i] : kClosed; });
  }

  // Finds the greatest key, of a range of experts if one is given, and replaces it with `mark`.
  template <typename... Range>
  TE_HOST_DEVICE Best Take(Row<uint32_t>& keys, uint32_t mark, Range... range) const {
    Best own;
    team_.Each(range..., [&](int i, int32_t expert) {
      if (keys[i] > own.key) own = {keys[i], expert};
    });
    const uint32_t key = team_.Max(own.key);
    const int32_t winner = team_.Min(own.key == key ? own.expert : INT32_MAX);
    team_.Each(range...,
               [&](int i, int32_t expert) { keys[i] = expert == winner ? mark : keys[i]; });
    return {key, winner};
  }

  template <typename Function>
  TE_HOST_DEVICE void EachChosen(Function function) const {
    team_.Each([&](int i, int32_t expert) {
      if (keys_[i] < kClosed) function(i, expert);
    });
  }

  TE_HOST_DEVICE void Weigh(int32_t token) {
    if (route_.normalize && !route_.sigmoid && ChoosesByScore()) {
      // The chosen scores may all have underflowed, so their softmax is taken anew.
      uint32_t top = 0;
      EachChosen([&](int, int32_t expert) { top = Max(top, KeyOf(logits_[expert])); });
      const float max = ValueOf(team_.Max(top));
      EachChosen([&](int i, int32_t expert) { scores_[i] = expf(logits_[expert] - max); });
    }
    float total = 1;
    if (route_.normalize) {
      float own = 0;
      EachChosen([&](int i, int32_t) { own += scores_[i]; });
      total = team_.Sum(own) + kEpsilon;
    }
    const float factor = route_.scale / total;
    EachChosen([&](int i, int32_t expert) {
      const int32_t slot = token * route_.top_k + keys_[i];
      route_.expert_ids[slot] = expert;
      route_.weights[slot] = scores_[i] * factor;
      ++counts_[i];
    });
  }

  const Route& route_;
  const Team team_;
  const int32_t share_;
  const float* logits_ = nullptr;
  Row<float> scores_;
  Row<uint32_t> keys_;
  Row<uint32_t> spare_keys_;
  Row<int32_t> counts_;
  Row<float> probabilities_;
  float squared_lse_ = 0;
};

// The rows and loops of a team of `kSize` members whose rows stay in memory.
template <int kSize>
struct RowsInMemory {
  template <typename T>
  using Row = T*;

  int32_t member;
  int32_t num_experts;

  template <typename T>
  TE_HOST_DEVICE T* MakeRow(T* memory) const {
    return memory;
  }

  template <typename Function>
  TE_HOST_DEVICE void Each(int32_t begin, int32_t end, Function function) const {
    // An expert always belongs to the same member, so members never read each other's writes.
    const int32_t first = begin + (member + kSize - begin % kSize) % kSize;
    for (int32_t expert = first; expert < end; expert += kSize) function(expert, expert);
  }

  template <typename Function>
  TE_HOST_DEVICE void Each(Function function) const {
    Each(0, num_experts, function);
  }
};

}  // namespace te_jax::routing
