// Paged grouped-query attention on the tensor cores, with an online softmax.
//
// A block streams a sequence's keys and values through shared memory, in tiles of four pages of 16 tokens, or
// of two where heads are too wide for that. Each warp fetches its share.
// The query heads that share a KV head are rows of one product.
//   - Prefill: each of four warps has 16 of the block's 64 queries, and reads the whole tile.
//   - Decode: all warps have the one token's queries, and each reads its own page. The context is also split
//     over blocks, so that a few sequences fill the GPU, and a second kernel merges the splits.
// Launch shapes depend only on the number of rows, so a graph holds for any context length.
#include "kv_cache.cuh"

namespace fd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kPageTokens = 16;
constexpr int kWarpQueries = 16;
constexpr int kRunStages = 2;
constexpr int kSplitStages = 3;
constexpr int kMostSplits = 32;
constexpr float kNoScore = -1e30f;  // finite, so that no difference of two is NaN

// Dim is the head's size rounded up; the rest is zeros.
template <int Dim>
struct KvTile {
  static constexpr int kPages = Dim > 128 ? 2 : 4, kTokens = kPages * kPageTokens;
  uint4 pieces[2][kTokens][Dim / 8];

  // Eight dimensions of a key or a value. Tokens that are read together lie in different banks.
  __device__ __forceinline__ uint4* at(bool value, int token, int piece) {
    return &pieces[value][token][piece ^ token % 8];
  }
};

// A warp's share of some of a sequence's tokens, on their way to shared memory.
template <int Dim, int Stages, int Warps>
class PageStream {
 public:
  static constexpr int kTileTokens = KvTile<Dim>::kTokens, kShare = kTileTokens / Warps;

  __device__ __forceinline__ PageStream(const Attend& op, int first_block, int kv_head, int start, int end)
      : start(start), end(end), op_(op), first_block_(first_block), kv_head_(kv_head) {
    look_up(0);
  }

  __device__ __forceinline__ KvTile<Dim>& tile(int index) const {
    return static_cast<KvTile<Dim>*>(dynamic_shared())[index % Stages];
  }

  __device__ __forceinline__ void request(int index, bool once) {
    constexpr int kPieces = Dim / 8;
    const int lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * kShare, piece = lane % kPieces;
    if (start + index * kTileTokens < end) {
      if (index && index % kWarp == 0) look_up(index);
      const Bf16* page = op_.cache.data + __shfl_sync(kAllLanes, offset_, index % kWarp);
      FD_UNROLL for (int i = 0; i < kShare; i += kWarp / kPieces) {
        // Past the end lie stale values, which a weight of 0 would not hide if they were NaN.
        const int token = i + lane / kPieces;
        const bool real = start + index * kTileTokens + first + token < end && 8 * piece < op_.head_dim;
        const Bf16* key = page + (real ? token * op_.head_dim + 8 * piece : 0);
        copy_async(tile(index).at(false, first + token, piece), key, real, once);
        copy_async(tile(index).at(true, first + token, piece), key + key_to_value(op_), real, once);
      }
    }
    end_copy_group();
  }

  const int start, end;

 private:
  // Each lane finds the page of one of the next 32 tiles, so that a request waits for no load.
  __device__ __forceinline__ void look_up(int first_index) {
    const int position =
        start + (first_index + threadIdx.x % kWarp) * kTileTokens + threadIdx.x / kWarp * kShare;
    offset_ = position < end ? key_of(op_, first_block_, kv_head_, position) - op_.cache.data : 0;
  }

  const Attend& op_;
  const int first_block_, kv_head_;
  long long offset_;
};

// A warp's 16 queries. A lane has queries g and g + 8, which `half` chooses between; see mma().
template <int Dim>
struct Queries {
  uint32_t fragments[Dim / 16][4];
  int last_seen[2];
  float peak[2] = {kNoScore, kNoScore};  // in units of log 2
  float total[2] = {};                   // this lane's share, until attend_over() ends
  float values[Dim / 8][4] = {};

  // A null query is padding.
  __device__ __forceinline__ void load(int half, const float* query, int head_dim, int position) {
    last_seen[half] = position;
    FD_UNROLL for (int piece = 0; piece < Dim / 8; ++piece) {
      const int at = 8 * piece + threadIdx.x % 4 * 2;
      const float2 pair = query && at < head_dim ? *reinterpret_cast<const float2*>(query + at) : float2{};
      fragments[piece / 2][half + piece % 2 * 2] = pack_bf16(pair.x, pair.y);
    }
  }

  template <int Tokens>
  __device__ __forceinline__ void absorb(KvTile<Dim>& tile, int first_token, int position, float scale,
                                         bool skip_first) {
    const int lane = threadIdx.x % kWarp;
    float scores[Tokens / 8][4] = {};
    uint32_t words[4];
    FD_UNROLL for (int piece = 0; piece < Dim / 16; ++piece) {
      FD_UNROLL for (int run = 0; run < Tokens / 16; ++run) {
        load_matrices<false>(words, tile.at(false, first_token + 16 * run + lane / 16 * 8 + lane % 8,
                                            2 * piece + lane / 8 % 2));
        mma(scores[2 * run], fragments[piece], words[0], words[1]);
        mma(scores[2 * run + 1], fragments[piece], words[2], words[3]);
      }
    }
    if (skip_first && position == 0 && lane % 4 == 0) scores[0][0] = scores[0][2] = -INFINITY;
    FD_UNROLL for (int half = 0; half < 2; ++half) {
      if (position + Tokens - 1 > last_seen[half]) {
        FD_UNROLL for (int i = 0; i < Tokens / 4; ++i) {
          if (position + i / 2 * 8 + lane % 4 * 2 + i % 2 > last_seen[half])
            scores[i / 2][2 * half + i % 2] = -INFINITY;
        }
      }
      float highest = -INFINITY;
      FD_UNROLL for (int i = 0; i < Tokens / 4; ++i) highest =
          fmaxf(highest, scores[i / 2][2 * half + i % 2]);
      highest = fmaxf(peak[half], scale * reduce_lanes<4>(highest, Largest()));
      const float fade = fast_exp2(peak[half] - highest);
      peak[half] = highest;
      total[half] *= fade;
      FD_UNROLL for (int i = 0; i < Dim / 4; ++i) values[i / 2][2 * half + i % 2] *= fade;
      FD_UNROLL for (int i = 0; i < Tokens / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(score * scale - highest);
        total[half] += score;
      }
    }
    FD_UNROLL for (int run = 0; run < Tokens / 16; ++run) {
      const float (&left)[4] = scores[2 * run], (&right)[4] = scores[2 * run + 1];
      const uint32_t weights[4] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                                   pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
      FD_UNROLL for (int piece = 0; piece < Dim / 16; ++piece) {
        load_matrices<true>(words, tile.at(true, first_token + 16 * run + lane % 16, 2 * piece + lane / 16));
        mma(values[2 * piece], weights, words[0], words[1]);
        mma(values[2 * piece + 1], weights, words[2], words[3]);
      }
    }
  }

  // Absorbs whole tiles, or the warp's own pages, while the next are on their way. The first must be
  // requested.
  template <int Tokens, int Stages, int Warps>
  __device__ __forceinline__ void attend_over(PageStream<Dim, Stages, Warps>& pages, const Attend& op) {
    constexpr bool kAlone = Tokens == kPageTokens;
    const int first_token = kAlone ? threadIdx.x / kWarp * kPageTokens : 0;
    const float scale = 1.44269504f * rsqrtf(op.head_dim);
    for (int start = pages.start, index = 0; start < pages.end; start += KvTile<Dim>::kTokens, ++index) {
      await_copies<Stages - 2>();
      kAlone ? __syncwarp() : __syncthreads();
      pages.request(index + Stages - 1, /*once=*/kAlone);
      absorb<Tokens>(pages.tile(index), first_token, start + first_token, scale, op.skip_first);
    }
    FD_UNROLL for (int half = 0; half < 2; ++half) total[half] = reduce_lanes<4>(total[half], Sum());
  }

  __device__ __forceinline__ void store(int half, float* to, int head_dim, float factor) const {
    FD_UNROLL for (int piece = 0; piece < Dim / 8; ++piece) {
      const int at = 8 * piece + threadIdx.x % 4 * 2;
      if (at < head_dim) {
        *reinterpret_cast<float2*>(to + at) = {values[piece][2 * half] * factor,
                                               values[piece][2 * half + 1] * factor};
      }
    }
  }
};

// There is a block for every row, and the first row of each run of a sequence does the run's work. That
// needs no plan from the host. Late rows have the most to do, so they start first.
template <int Dim>
__global__ void __launch_bounds__(kThreads) attend_runs(Attend op, int lone_rows) {
  const int first_row = op.rows.count - 1 - blockIdx.y, kv_head = blockIdx.x, group = op.heads / op.kv_heads;
  const int run = kWarps * kWarpQueries / group;
  const Row row = op.rows[first_row];
  if (row.position % run && first_row > lone_rows && next_row_follows(op.rows, first_row - 1)) return;
  int rows = 0;
  for (uint32_t lasts = 0; !lasts; rows += lasts ? __ffs(lasts) : kWarp) {
    const int index = rows + threadIdx.x % kWarp;
    lasts = __ballot_sync(
        kAllLanes, (row.position + index + 1) % run == 0 || !next_row_follows(op.rows, first_row + index));
  }
  PageStream<Dim, kRunStages, kWarps> pages(op, row.first_block, kv_head, 0,
                                            op.causal ? row.position + rows : op.rows.count);
  take_turn();
  for (int index = 0; index < kRunStages - 1; ++index) pages.request(index, /*once=*/false);

  const int first_query = threadIdx.x / kWarp * kWarpQueries + threadIdx.x % kWarp / 4;
  Queries<Dim> queries;
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    const int token = (first_query + 8 * half) / group,
              head = kv_head * group + (first_query + 8 * half) % group;
    const float* query = token < rows ? op.qkv.row(first_row + token) + head * op.head_dim : nullptr;
    queries.load(half, query, op.head_dim, op.causal ? row.position + token : op.rows.count - 1);
  }
  queries.template attend_over<KvTile<Dim>::kTokens>(pages, op);
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    const int token = (first_query + 8 * half) / group,
              head = kv_head * group + (first_query + 8 * half) % group;
    if (token >= rows) continue;
    queries.store(half, op.context.row(first_row + token) + head * op.head_dim, op.head_dim,
                  1 / queries.total[half]);
  }
}

// Softmax-weighted values over part of a context, not yet divided by the total.
template <int Dim>
struct alignas(8) Partial {
  float values[Dim];
  float peak;
  float total;
};

struct Merged {
  float value;
  float peak;
  float total;
};

template <int Dim>
__device__ __forceinline__ Merged merge(const Partial<Dim>* partials, int count, int dimension) {
  Merged merged{0, kNoScore, 0};
  FD_UNROLL_BY(8) for (int i = 0; i < count; ++i) merged.peak = fmaxf(merged.peak, partials[i].peak);
  FD_UNROLL_BY(8) for (int i = 0; i < count; ++i) {
    const float fade = fast_exp2(partials[i].peak - merged.peak);
    merged.value += partials[i].values[dimension] * fade;
    merged.total += partials[i].total * fade;
  }
  return merged;
}

template <int Dim>
__device__ __forceinline__ int split_tokens(int length, int splits) {
  return ceil_div(ceil_div(length, KvTile<Dim>::kTokens), splits) * KvTile<Dim>::kTokens;
}

// `partials` is [row][head][split].
template <int Dim>
__global__ void __launch_bounds__(kThreads) attend_split(Attend op, Partial<Dim>* partials) {
  constexpr int kPages = KvTile<Dim>::kPages;
  const int split = blockIdx.x, splits = gridDim.x, kv_head = blockIdx.y, group = op.heads / op.kv_heads;
  const Row row = op.rows[blockIdx.z];
  const int length = row.position + 1, tokens = split_tokens<Dim>(length, splits);
  if (split * tokens >= length) return;
  PageStream<Dim, kSplitStages, kPages> pages(op, row.first_block, kv_head, split * tokens,
                                              min(length, (split + 1) * tokens));
  take_turn();
  for (int index = 0; index < kSplitStages - 1; ++index) pages.request(index, /*once=*/true);

  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4;
  Queries<Dim> queries;
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    const int query = g + 8 * half;
    const float* values = op.qkv.row(blockIdx.z) + (kv_head * group + query) * op.head_dim;
    queries.load(half, query < group ? values : nullptr, op.head_dim, row.position);
  }
  queries.template attend_over<kPageTokens>(pages, op);

  __syncthreads();  // the tiles' memory now becomes [query][warp]
  static_assert(kWarpQueries * kPages * sizeof(Partial<Dim>) <= 2 * sizeof(KvTile<Dim>));
  Partial<Dim>* of_warps = static_cast<Partial<Dim>*>(dynamic_shared());
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    Partial<Dim>& mine = of_warps[(g + 8 * half) * kPages + warp];
    queries.store(half, mine.values, op.head_dim, 1);
    if (threadIdx.x % 4 == 0) mine.peak = queries.peak[half], mine.total = queries.total[half];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < group * op.head_dim; i += kPages * kWarp) {
    const int query = i / op.head_dim, dimension = i % op.head_dim;
    const Merged merged = merge(of_warps + query * kPages, kPages, dimension);
    if (splits == 1) {
      op.context.row(blockIdx.z)[kv_head * group * op.head_dim + i] = merged.value / merged.total;
      continue;
    }
    Partial<Dim>& out = partials[(int64_t(blockIdx.z) * op.heads + kv_head * group + query) * splits + split];
    out.values[dimension] = merged.value;
    if (dimension == 0) out.peak = merged.peak, out.total = merged.total;
  }
}

template <int Dim>
__global__ void merge_splits(Attend op, const Partial<Dim>* partials, int splits) {
  const int head = blockIdx.x, row = blockIdx.y, length = op.rows[row].position + 1;
  const int used = ceil_div(length, split_tokens<Dim>(length, splits));
  take_turn();
  const Merged merged = merge(partials + (int64_t(row) * op.heads + head) * splits, used, threadIdx.x);
  op.context.row(row)[head * op.head_dim + threadIdx.x] = merged.value / merged.total;
}

template <int Dim>
void attend(const Attend& op, cudaStream_t stream) {
  const int lone_rows = op.heads / op.kv_heads <= kWarpQueries ? op.lone_rows : 0;
  if (lone_rows > 0) {
    static Scratch<Partial<Dim>> scratch;
    const int splits = std::clamp(2 * multiprocessors() / (lone_rows * op.kv_heads), 1, kMostSplits);
    Partial<Dim>* partials = scratch.get(size_t(lone_rows) * op.heads * splits);
    launch_early(attend_split<Dim>, dim3(splits, op.kv_heads, lone_rows), KvTile<Dim>::kPages * kWarp,
                 kSplitStages * sizeof(KvTile<Dim>), stream, op, partials);
    if (splits > 1)
      launch_early(merge_splits<Dim>, dim3(op.heads, lone_rows), op.head_dim, 0, stream, op, partials,
                   splits);
  }
  if (op.rows.count > lone_rows) {
    launch_early(attend_runs<Dim>, dim3(op.kv_heads, op.rows.count - lone_rows), kThreads,
                 kRunStages * sizeof(KvTile<Dim>), stream, op, lone_rows);
  }
}

}  // namespace

void run(const Attend& op, cudaStream_t stream) {
  static_assert(kWarps * kWarpQueries == kMostGroup);
  require_supported(op);
  with_head_size(op.head_dim, [&](auto size) { attend<size.value>(op, stream); });
}

}  // namespace fd::cuda
