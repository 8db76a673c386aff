#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cc/base/host_device.h"
#include "cc/base/permute.h"
#include "cc/base/route.h"
#include "cc/base/scores.h"

// The routing algorithm, for the CPU and the GPU alike. A `Team` of threads works on one token at
// a time, each member on some of the experts. It provides:
//
//   Row<T>, MakeRow(T* memory)   a value for each of the member's experts, maybe kept in `memory`
//   Each(f)                      calls f(index in a row, expert), maybe with experts past E too
//   Each(begin, end, f)          the same for the experts in [begin, end)
//   Max(key), Min(id), Sum(x)    reductions, whose result every member gets
//   Leads()                      true for one member
namespace te_jax::router {

// Keys order the experts. Below every number's key lie the marks of those out of the running: the
// slot that an expert has been given, or `kClosed`.
inline constexpr uint32_t kClosed = kMaxTopK;
inline constexpr uint32_t kSignBit = 1u << 31;
inline constexpr uint32_t kNanKey = 0xFFC00000;

// NaN ranks above infinity, so that it is chosen and shows in the weights.
TE_HOST_DEVICE uint32_t KeyOf(float value) {
  value += 0.0f;  // Turns -0 into 0.
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return value != value ? kNanKey : bits & kSignBit ? ~bits : bits | kSignBit;
}

TE_HOST_DEVICE float ValueOf(uint32_t key) {
  const uint32_t bits = key & kSignBit ? key ^ kSignBit : ~key;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// Routes the tokens of one share.
template <typename Score, typename Team>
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
      ScoreExperts();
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

  // The marks of groups whose fate is decided. Every other group has a key between them.
  static constexpr uint32_t kGroupClosed = 0;
  static constexpr uint32_t kGroupOpen = UINT32_MAX;
  // A smaller sum of scores may have lost terms to underflow, so it counts as zero.
  static constexpr float kLeastGroupScore = 1e-30f;

  // What ranks the groups. Each criterion settles the ties of the one before.
  enum Criterion { kScore, kLogit, kIndex };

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

  // Fills `scores_` with relative scores and `keys_` from the logits, and adds the token to the
  // losses' sums.
  TE_HOST_DEVICE void ScoreExperts() {
    uint32_t top = 0;
    team_.Each([&](int i, int32_t expert) {
      const bool real = expert < route_.num_experts;
      scores_[i] = real ? logits_[expert] : -INFINITY;
      keys_[i] = real ? KeyOf(scores_[i]) : kClosed;
      top = Max(top, keys_[i]);
    });
    const float max = ValueOf(team_.Max(top));

    // The z loss needs the softmax's scores whatever the router's are.
    constexpr bool kIsSoftmax = std::is_same_v<Score, Softmax>;
    float total = 0;
    team_.Each([&](int i, int32_t) {
      const float exponential = Softmax::Relative(scores_[i], max);
      total += exponential;
      if (kIsSoftmax) scores_[i] = exponential;
    });
    total = team_.Sum(total);
    const float lse = max + logf(total);
    squared_lse_ += lse * lse;

    if constexpr (!kIsSoftmax) {
      float own = 0;
      team_.Each([&](int i, int32_t) { own += scores_[i] = Score::Relative(scores_[i], max); });
      total = team_.Sum(own);
    }
    const float share = 1 / total;
    team_.Each([&](int i, int32_t) { probabilities_[i] += scores_[i] * share; });
    unit_ = Score::Unit(max, total);
  }

  TE_HOST_DEVICE float Bias(int32_t expert) const { return route_.bias ? route_.bias[expert] : 0; }

  // Replaces the key of each chosen expert with its slot.
  TE_HOST_DEVICE void Choose() {
    if (ChoosesByScore()) {
      team_.Each(0, route_.num_experts, [&](int i, int32_t expert) {
        keys_[i] = KeyOf(scores_[i] * unit_ + Bias(expert));
      });
    }
    if (LimitsGroups()) CloseGroups();
    team_.Each([&](int i, int32_t) { spare_keys_[i] = keys_[i]; });
    if (ChooseIfDistinct()) return;
    team_.Each([&](int i, int32_t) { keys_[i] = spare_keys_[i]; });
    for (int32_t slot = 0; slot < route_.top_k; ++slot) Take(keys_, slot, ChoosesByScore());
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

  // Closes the experts outside the best groups. Meanwhile `spare_keys_` has each one's group's key.
  TE_HOST_DEVICE void CloseGroups() {
    const int32_t size = route_.num_experts / route_.num_groups;
    bool is_tied = true;
    for (int criterion = kScore; is_tied; ++criterion) {
      for (int32_t begin = 0; begin < route_.num_experts; begin += size) {
        if (criterion != kScore && IsDecided(begin)) continue;
        const uint32_t key = GroupKey(Criterion(criterion), begin, begin + size);
        team_.Each(begin, begin + size, [&](int i, int32_t) { spare_keys_[i] = key; });
      }
      is_tied = DecideGroups(route_.top_groups * size);
    }
    team_.Each(0, route_.num_experts, [&](int i, int32_t) {
      keys_[i] = spare_keys_[i] == kGroupOpen ? keys_[i] : kClosed;
    });
  }

  TE_HOST_DEVICE bool IsDecided(int32_t expert) const {
    uint32_t own = 0;
    team_.Each(expert, expert + 1, [&](int i, int32_t) { own = spare_keys_[i]; });
    const uint32_t key = team_.Max(own);
    return key == kGroupClosed || key == kGroupOpen;
  }

  // Ranks the group of the experts [begin, end), whose `spare_keys_` it spoils.
  TE_HOST_DEVICE uint32_t GroupKey(Criterion criterion, int32_t begin, int32_t end) {
    if (criterion == kIndex) return route_.num_experts - begin;
    team_.Each(begin, end, [&](int i, int32_t) { spare_keys_[i] = keys_[i]; });
    // The log of the sum of the scores stands for the group's logit, since it does not underflow.
    // Taking off the log of the sum of their complements keeps it from saturating.
    float score = 0, log_score = -INFINITY, log_complement = Score::kSaturates ? -INFINITY : 0;
    for (int32_t n = 0; n < route_.top_per_group; ++n) {
      const Best best = Take(spare_keys_, 0, criterion == kLogit, begin, end);
      score += ValueOf(best.key);
      if (criterion == kScore) continue;
      const float logit = logits_[best.expert];
      log_score = LogAddExp(log_score, Score::Log(logit));
      if constexpr (Score::kSaturates) {
        log_complement = LogAddExp(log_complement, Score::LogComplement(logit));
      }
    }
    if (criterion == kLogit) return KeyOf(log_score - log_complement);
    return KeyOf(fabsf(score) < kLeastGroupScore ? 0 : score);
  }

  // Opens the groups of the `wanted` experts with the greatest `spare_keys_`, and closes the
  // others. If groups tie for the last place, it leaves those undecided and returns true. It finds
  // the lowest key to let in bit by bit, so its time does not grow with `wanted`.
  TE_HOST_DEVICE bool DecideGroups(int32_t wanted) {
    uint32_t lowest = 0;
    int32_t admitted = route_.num_experts;
    for (uint32_t bit = kSignBit; bit && admitted > wanted; bit >>= 1) {
      int32_t own = 0;
      team_.Each(0, route_.num_experts,
                 [&](int i, int32_t) { own += spare_keys_[i] >= (lowest | bit); });
      if (const int32_t count = team_.Sum(own); count >= wanted) lowest |= bit, admitted = count;
    }
    const bool is_tied = admitted > wanted;
    team_.Each(0, route_.num_experts, [&](int i, int32_t) {
      const uint32_t key = spare_keys_[i];
      spare_keys_[i] = key < lowest ? kGroupClosed : key > lowest || !is_tied ? kGroupOpen : key;
    });
    return is_tied;
  }

  // Finds the greatest key, of a range of experts if one is given, and replaces it with `mark`.
  // Keys that are rounded scores may hide a difference, so `look_closer` settles their ties by the
  // bias and then by the logit. The last resort is the lower id.
  template <typename... Range>
  TE_HOST_DEVICE Best Take(Row<uint32_t>& keys, uint32_t mark, bool look_closer,
                           Range... range) const {
    Best own;
    team_.Each(range..., [&](int i, int32_t expert) {
      if (keys[i] > own.key) own = {keys[i], expert};
    });
    const uint32_t key = team_.Max(own.key);
    bool contends = own.key == key;
    if (look_closer) {
      uint64_t detail = 0;
      team_.Each(range..., [&](int i, int32_t expert) {
        if (keys[i] != key) return;
        const uint64_t its = uint64_t{KeyOf(Bias(expert))} << 32 | KeyOf(logits_[expert]);
        if (its > detail) detail = its, own.expert = expert;
      });
      const uint32_t bias = detail >> 32, logit = detail;
      contends = team_.Max(bias) == bias;
      contends &= team_.Max(contends ? logit : 0) == logit;
    }
    const int32_t winner = team_.Min(contends ? own.expert : INT32_MAX);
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
    if (ChoosesByScore()) {
      // The chosen scores may all have underflowed, so they are normalised among themselves.
      uint32_t top = 0;
      EachChosen([&](int, int32_t expert) { top = Max(top, KeyOf(logits_[expert])); });
      const float max = ValueOf(team_.Max(top));
      EachChosen([&](int i, int32_t expert) {
        if (route_.normalize) scores_[i] = Score::Relative(logits_[expert], max);
        // A NaN that steered the choice must not pass unseen, even if its own expert was left out.
        if (KeyOf(unit_ + Bias(expert)) == kNanKey) scores_[i] = NAN;
      });
    }
    float factor = route_.scale * unit_;
    if (route_.normalize) {
      float own = 0;
      EachChosen([&](int i, int32_t) { own += scores_[i]; });
      factor = route_.scale / team_.Sum(own);
    }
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
  float unit_ = 0;  // The score for which 1 stands in `scores_`.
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

}  // namespace te_jax::router
