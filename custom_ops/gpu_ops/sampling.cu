// Sampling, post-processing and log-probabilities. A block takes one row of logits, and all its threads
// follow the same decisions, because every reduction gives each of them the result.
#include "../common/post_process.h"
#include "../common/sampling_rules.h"
#include "device.cuh"

namespace fd::cuda {
namespace {

constexpr int kThreads = 1024;

// Orders as the values do, with the earlier token first among equals.
__device__ __forceinline__ unsigned long long rank_of(float value, int token) {
  const uint32_t bits = __float_as_uint(value + 0.f);
  const uint32_t order = bits >> 31 ? ~bits : bits | 0x80000000u;
  return uint64_t(order) << 32 | ~uint32_t(token);
}

__device__ __forceinline__ Best from_rank(unsigned long long rank) {
  const uint32_t order = rank >> 32;
  return {int(~uint32_t(rank)), __uint_as_float(order >> 31 ? order & 0x7fffffffu : ~order)};
}

// One multiprocessor passes over a whole row several times, so it takes four values at once, and rows of
// working values are padded to spare it a test for their end.
constexpr int kFoursInFlight = 4;

FD_INLINE int padded_size(int size, int threads) {
  return ceil_div(size, 4 * kFoursInFlight * threads) * 4 * kFoursInFlight * threads;
}

// Calls visit(value, token), which may change the value if `to` is given. Past `size`, values are -infinity.
template <bool Padded, class Visit>
__device__ __forceinline__ void for_each_value(const float* from, int size, float* to, Visit visit) {
  const int lap = 4 * blockDim.x;
  for (int first = 4 * threadIdx.x; first < padded_size(size, blockDim.x); first += kFoursInFlight * lap) {
    float4 fours[kFoursInFlight];
    FD_UNROLL for (int i = 0; i < kFoursInFlight; ++i) {
      const int token = first + i * lap;
      const auto at = [&](int next) { return token + next < size ? from[token + next] : -INFINITY; };
      fours[i] = Padded || (size % 4 == 0 && token < size) ? *reinterpret_cast<const float4*>(from + token)
                                                           : float4{at(0), at(1), at(2), at(3)};
    }
    FD_UNROLL for (int i = 0; i < kFoursInFlight; ++i) {
      const int token = first + i * lap;
      visit(fours[i].x, token), visit(fours[i].y, token + 1), visit(fours[i].z, token + 2),
          visit(fours[i].w, token + 3);
      if (to) *reinterpret_cast<float4*>(to + token) = fours[i];
    }
  }
}

// The first token with the highest rate(value, token).
template <bool Padded, class Rate>
__device__ __forceinline__ Best best_of(const float* values, int size, Rate rate) {
  Best best{0, -INFINITY};
  for_each_value<Padded>(values, size, nullptr, [&](float value, int token) {
    if (const float rated = rate(value, token); rated > best.value) best = {token, rated};
  });
  return from_rank(reduce_block(rank_of(best.value, best.token), Largest()));
}

template <bool Padded, class Term>
__device__ __forceinline__ float sum_over(const float* values, int size, Term term) {
  float sum = 0;
  for_each_value<Padded>(values, size, nullptr, [&](float value, int) { sum += term(value); });
  return reduce_block(sum, Sum());
}

__device__ __forceinline__ uint32_t noise_of(uint32_t token, uint64_t key) {
  return token_to_noise(token, key), token;
}

__device__ __forceinline__ float uniform(uint32_t bits) { return (bits + 0.5f) * 0x1p-31f; }

__device__ FD_OUT_OF_LINE float waiting_time(uint32_t bits) {
  return -(uniform(bits) < 0.5f ? log1pf(-uniform(bits)) : logf(uniform(bits ^ 0x7fffffffu)));
}

struct Candidates {
  float* values;
  int size;
  int likeliest = 0;

  __device__ float operator[](int token) const { return values[token]; }

  __device__ Best highest() {
    const Best best = best_of<true>(values, size, [](float value, int) { return value; });
    likeliest = best.token;
    return best;
  }

  __device__ void exponentiate(float peak, float temperature) {
    const float scale = 1 / temperature;
    for_each_value<true>(values, size, values, [&](float& value, int) {
      const float exponent = (value - peak) * scale;
      value = exponent >= -87.f ? fast_exp2(exponent * 1.44269504f) : 0;
    });
    __syncthreads();
  }

  __device__ float mass_from(float floor) const {
    return sum_over<true>(values, size, [&](float value) { return value >= floor ? value : 0.f; });
  }

  __device__ int count_from(float floor) const {
    return sum_over<true>(values, size, [&](float value) { return value >= floor ? 1.f : 0.f; });
  }

  // A time is never less than its uniform draw, so few tokens need a logarithm to lose to the likeliest.
  __device__ Best race(float floor, uint64_t key) const {
    const float bar = 0.999f / waiting_time(noise_of(likeliest, key));
    return best_of<true>(values, size, [&](float weight, int token) {
      const uint32_t bits = noise_of(token, key);
      return weight >= floor && weight > bar * uniform(bits) ? weight / waiting_time(bits) : 0;
    });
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
  if (op.mask_rows[blockIdx.x] == kSettled) return;
  const Pick pick = op.picks[blockIdx.x];
  const Slot& slot = op.slots[pick.slot];
  const Reply reply = reply_at(op, pick);
  int chosen = reply.forced_token();
  if (chosen == kNoToken) {
    const int size = op.logits.width;
    const int64_t offset = int64_t(blockIdx.x) * padded_size(size, blockDim.x);
    float* logits = working + offset;
    const uint32_t* mask = mask_of(op, blockIdx.x, reply);
    Candidates candidates{logits, size};
    chosen = draw(candidates, slot, pick.length, [&](bool with_bans) {
      const bool only_visible = with_bans && reply.must_be_visible();
      const int marker = reply.optional_marker();
      for_each_value<false>(op.logits.row(blockIdx.x), size, logits, [](float&, int) {});
      if (mask || only_visible) {
        for_each_value<true>(logits, size, logits, [&](float& logit, int token) {
          if (token >= size) return;
          const bool allowed = !mask || mask[token / 32] >> token % 32 & 1 || token == marker;
          if (!allowed || (only_visible && !reply.is_visible(token))) logit = -INFINITY;
        });
      }
      __syncthreads();
      for (int i = threadIdx.x; i < slot.bias_count; i += blockDim.x)
        logits[slot.bias_ids[i]] += slot.biases[i];
      __syncthreads();
      if (has_penalties(slot))
        apply_penalties(logits, slot, op.history.row(pick.slot), pick.length, seen + offset);
      const auto ban = [&](int token) { logits[token] = -INFINITY; };
      if (with_bans && threadIdx.x == 0) reply.for_each_banned(ban);
      if (with_bans) reply.for_each_hidden(threadIdx.x, blockDim.x, ban);
      __syncthreads();
    });
  }
  if (threadIdx.x == 0) op.outcomes[blockIdx.x].token = chosen;
}

__global__ void write_drafts(WriteDrafts op) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < op.picks.count) write_draft(op, index);
}

__global__ void post_process_normal(PostProcessNormal op) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < op.picks.count) commit_slot(op, index);
}

__global__ void __launch_bounds__(kThreads) score(Score op) {
  const float* logits = op.logits.row(blockIdx.x);
  const int size = op.logits.width;
  Best best = best_of<false>(logits, size, [](float value, int) { return value; });
  const float peak = best.value;
  const float log_total =
      logf(sum_over<false>(logits, size, [&](float logit) { return __expf(logit - peak); }));
  Scores& scores = op.scores[blockIdx.x];
  if (threadIdx.x == 0) scores.logprob = logits[op.outcomes[blockIdx.x].token] - peak - log_total;
  for (int place = 0; place < op.top; ++place) {
    if (place > 0) {
      best = best_of<false>(logits, size, [last = best](float value, int token) {
        return value < last.value || (value == last.value && token > last.token) ? value : -INFINITY;
      });
    }
    if (threadIdx.x == 0)
      scores.top_ids[place] = best.token, scores.top_logprobs[place] = best.value - peak - log_total;
  }
}

int threads_for(int vocabulary) { return std::min(kThreads, ceil_div(vocabulary, 32 * kWarp) * kWarp); }

}  // namespace

void run(const Sample& op, cudaStream_t stream) {
  static Scratch<float> working;
  static Scratch<int> seen;
  const size_t count = size_t(op.picks.count) * padded_size(op.logits.width, threads_for(op.logits.width));
  launch(sample, op.picks.count, threads_for(op.logits.width), stream, op, working.get(count),
         seen.get(count));
}

void run(const WriteDrafts& op, cudaStream_t stream) {
  launch(write_drafts, ceil_div(op.picks.count, kWarp), kWarp, stream, op);
}

void run(const PostProcessNormal& op, cudaStream_t stream) {
  launch(post_process_normal, ceil_div(op.picks.count, kWarp), kWarp, stream, op);
}

void run(const Score& op, cudaStream_t stream) {
  launch(score, op.outcomes.count, threads_for(op.logits.width), stream, op);
}

}  // namespace fd::cuda
