// The arithmetic of sampling that every device must share: penalties and keyed noise.
//
// Each token draws an exponential waiting time, and the one with the highest probability over its time is
// the sample. The time depends on (seed, choice, output position, token) alone, so a reply does not depend
// on what else is in the batch, and a draft that uses the same noise tends to pick the same token.
#pragma once

#include "layout.h"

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

}  // namespace fd
