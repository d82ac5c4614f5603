// Sampling, post-processing and log-probabilities. Nothing sorts the vocabulary.
#pragma once

#include "vector_math.h"

// -log(1 - v) for a uniform v. Winners have small v, so that end is computed without cancellation.
FD_INLINE Floats waiting_times(int first_token, uint64_t key) {
  Words bits = Words(lane_numbers() + first_token);
  token_to_noise(bits, key);
  const Floats v = (to_floats(Ints(bits)) + 0.5f) * 0x1p-31f;
  const Floats rest = (to_floats(Ints(bits ^ 0x7fffffffu)) + 0.5f) * 0x1p-31f;
  const Ints power = (Ints(rest) - 0x3f3504f3) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  const Floats mantissa = Floats(Words(rest) - (Words(power) << 23));
  const Floats below_one = power == 0 ? v : 1.f - mantissa;
  const Floats ratio = below_one / (2.f - below_one), square = ratio * ratio;
  Floats series = splat(2.f / 9);
  for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, square, splat(term));
  return fma(to_floats(power), splat(-0.693147181f), series * ratio);
}

// A working copy of one row of logits, padded with impossible tokens to whole vectors.
class Candidates {
 public:
  explicit Candidates(int count) : count_(count), size_(ceil_div(count, kLanes) * kLanes) {
    thread_local Scratch<float> scratch;
    values_ = scratch.get(size_);
  }

  void copy(const float* logits) {
    std::fill(std::copy_n(logits, count_, values_), values_ + size_, -kInfinity);
  }

  void keep_only(const uint32_t* mask) {
    for (int i = 0; i < size_; i += kLanes) {
      const Words bits = (mask[i / 32] >> i % 32) & (1u + Words{}) << Words(lane_numbers());
      store(values_ + i, bits != 0 ? load_floats(values_ + i) : splat(-kInfinity));
    }
  }

  float& operator[](int token) { return values_[token]; }

  // The first token with the highest rate(values, first token of the vector).
  template <class Rate>
  FD_INLINE Best best(Rate rate) const {
    Floats peaks = splat(-kInfinity);
    Ints firsts{};
    for (int i = 0; i < size_; i += kLanes) {
      const Floats rates = rate(load_floats(values_ + i), i);
      firsts = rates > peaks ? i + Ints{} : firsts;
      peaks = larger(peaks, rates);
    }
    Best best{firsts[0], peaks[0]};
    for (int lane = 1; lane < kLanes; ++lane) {
      const int token = firsts[lane] + lane;
      if (peaks[lane] > best.value || (peaks[lane] == best.value && token < best.token))
        best = {token, peaks[lane]};
    }
    return best;
  }

  Best highest() const {
    return best([&](Floats values, int) FD_ALWAYS { return values; });
  }

  // From logits to unnormalized probabilities, of which the highest is 1.
  void exponentiate(float peak, float temperature) {
    const float scale = 1 / temperature;
    for (int i = 0; i < size_; i += kLanes)
      store(values_ + i, exp((load_floats(values_ + i) - peak) * scale));
  }

  // In two levels, so that the long tail is not rounded away against the head.
  float mass_from(float floor) const {
    constexpr int kRun = 64 * kLanes;
    double mass = 0;
    for (int first = 0; first < size_; first += kRun) {
      Floats sums{};
      for (int i = first; i < std::min(size_, first + kRun); i += kLanes) {
        const Floats values = load_floats(values_ + i);
        sums += values >= floor ? values : Floats{};
      }
      mass += sum_of(sums);
    }
    return mass;
  }

  int count_from(float floor) const {
    Ints counts{};
    for (int i = 0; i < size_; i += kLanes) counts = load_floats(values_ + i) >= floor ? counts + 1 : counts;
    return sum_of(to_floats(counts));
  }

  Best race(float floor, uint64_t key) const {
    return best([&](Floats weights, int first)
                    FD_ALWAYS { return weights >= floor ? weights / waiting_times(first, key) : Floats{}; });
  }

 private:
  int count_, size_;
  float* values_;
};

inline void apply_penalties(Candidates& logits, const Slot& slot, const int32_t* history, int length,
                            int vocabulary) {
  thread_local std::vector<int32_t> seen;  // 1 + times in the output; all 0 between calls
  seen.resize(vocabulary);
  for (int i = 0; i < length; ++i)
    seen[history[i]] = std::max(seen[history[i]], 1) + (i >= slot.prompt_length);
  for (int i = 0; i < length; ++i) {
    const int token = history[i];
    if (seen[token]) logits[token] = penalized(logits[token], slot, seen[token] - 1);
    seen[token] = 0;
  }
}

inline int sample(const Sample& op, int index) {
  const Pick& pick = op.picks[index];
  const Slot& slot = op.slots[pick.slot];
  const Reply reply = reply_at(op, pick);
  if (reply.forced_token() != kNoToken) return reply.forced_token();

  const int vocabulary = op.logits.width;
  Candidates logits(vocabulary);
  return draw(logits, slot, pick.length, [&](bool with_bans) {
    logits.copy(op.logits.row(index));
    if (const uint32_t* mask = mask_of(op, index, reply)) {
      logits.keep_only(mask);
      const int marker = reply.optional_marker();
      if (marker != kNoToken) logits[marker] = op.logits.row(index)[marker];
    }
    for (int i = 0; i < slot.bias_count; ++i) logits[slot.bias_ids[i]] += slot.biases[i];
    if (has_penalties(slot))
      apply_penalties(logits, slot, op.history.row(pick.slot), pick.length, vocabulary);
    if (!with_bans) return;
    const auto ban = [&](int token) { logits[token] = -kInfinity; };
    reply.for_each_banned(ban);
    reply.for_each_hidden(0, 1, ban);
    for (int token = 0; reply.must_be_visible() && token < vocabulary; ++token) {
      if (!reply.is_visible(token)) logits[token] = -kInfinity;
    }
  });
}

inline void run(const Sample& op) {
  parallel_for(op.picks.count, [&](int index) {
    if (op.mask_rows[index] != kSettled) op.outcomes[index].token = sample(op, index);
  });
}

inline void run(const WriteDrafts& op) {
  for (int index = 0; index < op.picks.count; ++index) write_draft(op, index);
}

inline void run(const PostProcessNormal& op) {
  for (int index = 0; index < op.picks.count; ++index) commit_slot(op, index);
}

inline void run(const Score& op) {
  parallel_for(op.outcomes.count, [&](int index) {
    const float* logits = op.logits.row(index);
    Candidates candidates(op.logits.width);
    candidates.copy(logits);
    const float peak = candidates.highest().value;
    candidates.exponentiate(peak, 1);
    const float log_total = std::log(candidates.mass_from(0));
    Scores& scores = op.scores[index];
    scores.logprob = logits[op.outcomes[index].token] - peak - log_total;

    int32_t* top = scores.top_ids;
    float worst = -kInfinity;
    for (int token = 0; op.top > 0 && token < op.logits.width; ++token) {
      if (token >= op.top && !(logits[token] > worst)) continue;
      int place = std::min(token, op.top - 1);
      for (; place > 0 && logits[top[place - 1]] < logits[token]; --place) top[place] = top[place - 1];
      top[place] = token;
      worst = logits[top[std::min(token, op.top - 1)]];
    }
    for (int i = 0; i < op.top; ++i) scores.top_logprobs[i] = logits[top[i]] - peak - log_total;
  });
}
