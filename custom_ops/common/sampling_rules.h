// The arithmetic of sampling that every device must share: penalties, keyed noise and the draw.
//
// Each token draws an exponential waiting time, and the one with the highest probability over its time is
// the sample. The time depends on (seed, choice, output position, token) alone, so a reply does not depend
// on what else is in the batch, and a draft that uses the same noise tends to pick the same token.
#pragma once

#include <float.h>
#include <string.h>

#include "base.h"

namespace fd {

constexpr float kGreedyBelow = 1e-5f;

FD_INLINE bool has_penalties(const Slot& slot) {
  return slot.repetition_penalty != 1 || slot.presence_penalty != 0 || slot.frequency_penalty != 0;
}

// For a token that is in the prompt or the output.
FD_INLINE float penalized(float logit, const Slot& slot, int times_in_output) {
  logit = logit > 0 ? logit / slot.repetition_penalty : logit * slot.repetition_penalty;
  return times_in_output ? logit - slot.presence_penalty - slot.frequency_penalty * times_in_output : logit;
}

// The SplitMix64 generator's step.
FD_INLINE uint64_t mix64(uint64_t x) {
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

FD_INLINE uint64_t noise_key(const Slot& slot, int length) {
  return mix64(mix64(slot.seed) ^ (uint64_t(slot.choice) << 32 | uint32_t(length - slot.prompt_length)));
}

// Replaces a token id, or a vector of them, with 31 uniform bits: two keyed rounds of MurmurHash3's
// finalizer. In place, because a wide vector cannot be returned by code built for any processor.
template <class Unsigned>
FD_INLINE void token_to_noise(Unsigned& x, uint64_t key) {
  for (int round = 0; round < 2; ++round, key >>= 32) {
    x ^= uint32_t(key);
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    x ^= x >> 16;
  }
  x >>= 1;
}

struct Best {
  int token;
  float value;
};

// Positive floats order as their bits do.
FD_INLINE float from_bits(int32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FD_INLINE float just_above(float value) {
  int32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return from_bits(bits + 1);
}

// The k-th highest probability, or anything between it and the next.
template <class Candidates>
FD_INLINE float floor_of_top(Candidates& candidates, int k) {
  int32_t low = 0, high = 0x3f800001;  // just above 1
  while (high - low > 1) {
    const int32_t middle = low + (high - low) / 2;
    const int count = candidates.count_from(from_bits(middle));
    (count >= k ? low : high) = middle;
    if (count == k) break;
  }
  return from_bits(low);
}

// Samples without sorting; `Candidates` is a device's passes over one row of logits. Bans give way if they
// would leave nothing that the grammar allows.
//
// If the race's winner is outside the nucleus, so is every token no likelier, and the race is run again
// without them. The times are keyed, so the result is that of one race within the nucleus.
template <class Candidates, class Fill>
FD_INLINE int draw(Candidates& candidates, const Slot& slot, int length, Fill fill) {
  fill(/*with_bans=*/true);
  Best peak = candidates.highest();
  if (!(peak.value >= -FLT_MAX)) {
    fill(/*with_bans=*/false);
    peak = candidates.highest();
  }
  if (slot.temperature < kGreedyBelow) return peak.token;
  candidates.exponentiate(peak.value, slot.temperature);
  float floor = slot.top_k > 0 ? floor_of_top(candidates, slot.top_k) : 0;
  const float nucleus = slot.top_p < 1 ? slot.top_p * candidates.mass_from(floor) : 0;
  if (floor < slot.min_p) floor = slot.min_p;
  for (;;) {
    const Best winner = candidates.race(floor, noise_key(slot, length));
    if (!(winner.value > 0)) return peak.token;
    floor = just_above(candidates[winner.token]);
    if (slot.top_p >= 1 || candidates.mass_from(floor) < nucleus) return winner.token;
  }
}

}  // namespace fd
