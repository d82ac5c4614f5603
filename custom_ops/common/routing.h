// How a token chooses its experts, for every device.
#pragma once

#include <float.h>
#include <math.h>

#include "ops.h"

namespace fd {

struct Choice {
  int32_t expert;
  float weight;
};

// The threads that share one row's choice. Each has every kSize-th expert from its rank on.
struct OneThread {
  static constexpr int kSize = 1;

  FD_INLINE int rank() const { return 0; }
  FD_INLINE float largest(float mine) const { return mine; }
  FD_INLINE float sum(float mine) const { return mine; }
  FD_INLINE void synchronize() const {}
};

// Turns one row's router logits into its op.taken choices: the best by probability plus bias, weighted by
// probability alone, and then the shared experts. It overwrites the logits and `scores`.
template <class Team = OneThread>
FD_INLINE void choose_experts(const AddExperts& op, const ExpertBank& bank, float* logits, float* scores,
                              Choice* choices, Team team = {}) {
  const int experts = bank.bias.width, rank = team.rank();
  float peak = -INFINITY, total = 0, taken = 0;
  for (int e = rank; e < experts; e += Team::kSize) peak = fmaxf(peak, logits[e]);
  peak = team.largest(peak);
  for (int e = rank; e < experts; e += Team::kSize) total += logits[e] = expf(logits[e] - peak);
  total = team.sum(total);
  // A NaN must not look like an expert that has been taken.
  for (int e = rank; e < experts; e += Team::kSize)
    scores[e] = fmaxf((logits[e] /= total) + bank.bias.data[e], -FLT_MAX);
  team.synchronize();
  for (int place = 0; place < op.chosen; ++place) {
    int best = 0;
    float best_score = -INFINITY;
    for (int e = rank; e < experts; e += Team::kSize) {
      if (scores[e] > best_score) best = e, best_score = scores[e];
    }
    // Of equals, the first.
    best = -team.largest(best_score == team.largest(best_score) ? -best : -experts);
    if (rank == 0) choices[place] = {bank.first + best, logits[best]};
    taken += logits[best];
    if (rank == best % Team::kSize) scores[best] = -INFINITY;
  }
  if (rank > 0) return;
  for (int place = 0; op.normalize && place < op.chosen; ++place)
    choices[place].weight /= fmaxf(taken, 1e-12f);
  const float shared_weight = bank.gates.count > experts ? 1 / (1 + expf(-logits[experts])) : 1;
  for (int extra = 0; extra < op.shared; ++extra)
    choices[op.chosen + extra] = {int(op.text.bias.width) + extra, shared_weight};
}

}  // namespace fd
