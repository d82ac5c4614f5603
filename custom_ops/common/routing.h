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

// Turns one row's router logits into its op.taken choices: the best by probability plus bias, weighted by
// probability alone, and then the shared experts. It overwrites the logits and `scores`.
FD_INLINE void choose_experts(const AddExperts& op, const ExpertBank& bank, float* __restrict logits,
                              float* __restrict scores, Choice* choices) {
  const int experts = bank.bias.width;
  float peak = logits[0], total = 0, taken = 0;
  for (int e = 1; e < experts; ++e) peak = fmaxf(peak, logits[e]);
  for (int e = 0; e < experts; ++e) total += logits[e] = expf(logits[e] - peak);
  // A NaN must not look like an expert that has been taken.
  for (int e = 0; e < experts; ++e) scores[e] = fmaxf((logits[e] /= total) + bank.bias.data[e], -FLT_MAX);
  for (int place = 0; place < op.chosen; ++place) {
    int best = 0;
    float best_score = -INFINITY;
    for (int e = 0; e < experts; ++e) {
      if (scores[e] > best_score) best = e, best_score = scores[e];
    }
    choices[place] = {bank.first + best, logits[best]};
    taken += logits[best];
    scores[best] = -INFINITY;
  }
  for (int place = 0; op.normalize && place < op.chosen; ++place)
    choices[place].weight /= fmaxf(taken, 1e-12f);
  const float shared_weight = bank.gates.count > experts ? 1 / (1 + expf(-logits[experts])) : 1;
  for (int extra = 0; extra < op.shared; ++extra)
    choices[op.chosen + extra] = {int(op.text.bias.width) + extra, shared_weight};
}

}  // namespace fd
