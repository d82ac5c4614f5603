// Sampling, post-processing and log-probabilities. A block takes one row of logits, and all its threads
// follow the same decisions, because every reduction gives each of them the result.
#include "../common/post_process.h"
#include "../common/sampling_rules.h"
#include "device.cuh"

namespace fd::cuda {
namespace {

constexpr int kThreads = 1024;

// Orders as the values do, with the earlier token first among equals and NaN last.
__device__ __forceinline__ unsigned long long rank_of(float value, int token) {
  const uint32_t bits = __float_as_uint(value + 0.f);
  const uint32_t order = value != value ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t(order) << 32 | ~uint32_t(token);
}

__device__ __forceinline__ Best from_rank(unsigned long long rank) {
  const uint32_t order = rank >> 32;
  return {int(~uint32_t(rank)), __uint_as_float(order >> 31 ? order & 0x7fffffffu : ~order)};
}

template <class Visit>
__device__ __forceinline__ void for_each_value(const float* values, int size, Visit visit) {
  constexpr int kInFlight = 8;
  for (int first = threadIdx.x; first < size; first += kInFlight * blockDim.x) {
    float loaded[kInFlight];
    FD_UNROLL for (int i = 0; i < kInFlight; ++i) loaded[i] =
        values[min(first + i * int(blockDim.x), size - 1)];
    FD_UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (const int token = first + i * blockDim.x; token < size) visit(loaded[i], token);
    }
  }
}

// The highest rank(value, token).
template <class Rank>
__device__ __forceinline__ unsigned long long best_rank(const float* values, int size, Rank rank) {
  unsigned long long best = 0;
  for_each_value(values, size, [&](float value, int token) { best = Largest()(best, rank(value, token)); });
  return reduce_block(best, Largest());
}

template <class Term>
__device__ __forceinline__ float sum_over(const float* values, int size, Term term) {
  float sum = 0;
  for_each_value(values, size, [&](float value, int) { sum += term(value); });
  return reduce_block(sum, Sum());
}

struct Candidates {
  float* values;
  int size;

  __device__ float operator[](int token) const { return values[token]; }

  __device__ Best highest() const {
    return from_rank(best_rank(values, size, [](float value, int token) { return rank_of(value, token); }));
  }

  __device__ void exponentiate(float peak, float temperature) {
    const float scale = 1 / temperature;
    for (int token = threadIdx.x; token < size; token += blockDim.x) {
      const float exponent = (values[token] - peak) * scale;
      values[token] = exponent >= -87.f ? __expf(exponent) : 0;
    }
  }

  __device__ float mass_from(float floor) const {
    return sum_over(values, size, [&](float value) { return value >= floor ? value : 0.f; });
  }

  __device__ int count_from(float floor) const {
    return sum_over(values, size, [&](float value) { return value >= floor ? 1.f : 0.f; });
  }

  __device__ Best race(float floor, uint64_t key) const {
    return from_rank(best_rank(values, size, [&](float weight, int token) {
      if (weight < floor || weight == 0) return rank_of(0, token);
      uint32_t bits = token;
      token_to_noise(bits, key);
      const float v = (bits + 0.5f) * 0x1p-31f, rest = ((bits ^ 0x7fffffffu) + 0.5f) * 0x1p-31f;
      return rank_of(weight / -(v < 0.5f ? log1pf(-v) : logf(rest)), token);
    }));
  }
};

// `seen` needs no clearing beforehand: only the entries of the history's tokens are used.
__device__ void apply_penalties(float* logits, const Slot& slot, const int32_t* history, int length,
                                int* seen) {
  for (int i = threadIdx.x; i < length; i += blockDim.x) atomicExch(seen + history[i], 1);
  __syncthreads();
  for (int i = slot.prompt_length + threadIdx.x; i < length; i += blockDim.x) atomicAdd(seen + history[i], 1);
  __syncthreads();
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    const int token = history[i], count = atomicExch(seen + token, 0);
    if (count) logits[token] = penalized(logits[token], slot, count - 1);
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) sample(Sample op, float* working, int* seen) {
  const Pick pick = op.picks[blockIdx.x];
  const Slot& slot = op.slots[pick.slot];
  const Reply reply = reply_at(op, pick);
  int chosen = reply.forced_token();
  if (chosen == kNoToken) {
    const int size = op.logits.width;
    const int64_t offset = int64_t(blockIdx.x) * size;
    float* logits = working + offset;
    const uint32_t* mask = mask_of(op, blockIdx.x, reply);
    Candidates candidates{logits, size};
    chosen = draw(candidates, slot, pick.length, [&](bool with_bans) {
      const bool only_visible = with_bans && reply.must_be_visible();
      const int opener = reply.opener();
      for_each_value(op.logits.row(blockIdx.x), size, [&](float logit, int token) {
        const bool allowed = !mask || mask[token / 32] >> token % 32 & 1 || token == opener;
        logits[token] = allowed && (!only_visible || reply.is_visible(token)) ? logit : -INFINITY;
      });
      __syncthreads();
      for (int i = threadIdx.x; i < slot.bias_count; i += blockDim.x)
        logits[slot.bias_ids[i]] += slot.biases[i];
      __syncthreads();
      if (has_penalties(slot))
        apply_penalties(logits, slot, op.history.row(pick.slot), pick.length, seen + offset);
      if (with_bans && threadIdx.x == 0) reply.for_each_banned([&](int token) { logits[token] = -INFINITY; });
      __syncthreads();
    });
  }
  if (threadIdx.x == 0) op.outcomes[blockIdx.x].token = chosen;
}

__global__ void post_process_normal(PostProcessNormal op) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < op.picks.count) commit_slot(op, index);
}

__global__ void __launch_bounds__(kThreads) score(Score op) {
  const float* logits = op.logits.row(blockIdx.x);
  const int size = op.logits.width;
  unsigned long long rank =
      best_rank(logits, size, [](float value, int token) { return rank_of(value, token); });
  const float peak = from_rank(rank).value;
  const float log_total = logf(sum_over(logits, size, [&](float logit) { return __expf(logit - peak); }));
  Scores& scores = op.scores[blockIdx.x];
  if (threadIdx.x == 0) scores.logprob = logits[op.outcomes[blockIdx.x].token] - peak - log_total;
  for (int place = 0; place < op.top; ++place) {
    if (place > 0) {
      rank = best_rank(logits, size, [&](float value, int token) {
        return rank_of(value, token) < rank ? rank_of(value, token) : 0;
      });
    }
    if (threadIdx.x > 0) continue;
    scores.top_ids[place] = from_rank(rank).token;
    scores.top_logprobs[place] = from_rank(rank).value - peak - log_total;
  }
}

int threads_for(int vocabulary) { return std::min(kThreads, ceil_div(vocabulary, 32 * kWarp) * kWarp); }

}  // namespace

void run(const Sample& op, cudaStream_t stream) {
  static Scratch<float> working;
  static Scratch<int> seen;
  const size_t count = op.picks.count * op.logits.width;
  launch(sample, op.picks.count, threads_for(op.logits.width), stream, op, working.get(count),
         seen.get(count));
}

void run(const PostProcessNormal& op, cudaStream_t stream) {
  launch(post_process_normal, ceil_div(op.picks.count, kWarp), kWarp, stream, op);
}

void run(const Score& op, cudaStream_t stream) {
  launch(score, op.outcomes.count, threads_for(op.logits.width), stream, op);
}

}  // namespace fd::cuda
