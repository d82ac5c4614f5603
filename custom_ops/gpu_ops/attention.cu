// Paged grouped-query attention on the tensor cores, with an online softmax.
//
// A block of four warps streams a sequence's keys and values through shared memory, 64 tokens at a time.
// The query heads that share a KV head are rows of one product.
//   - Prefill: each warp has 16 of the block's 64 queries, and reads all 64 tokens.
//   - Decode: all warps have the one token's queries, and 16 of the tokens each. The context is also split
//     over blocks, so that a few sequences fill the GPU, and a second kernel merges the splits.
// Launch shapes depend only on the number of rows, so a graph holds for any context length.
#include "kv_cache.cuh"

namespace fd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTileTokens = 64;
constexpr int kWarpQueries = 16;
constexpr int kMostSplits = 32;
constexpr float kNoScore = -1e30f;  // finite, so that no difference of two is NaN

// Dim is the head's size rounded up; the rest is zeros. The padding keeps rows in different banks.
template <int Dim>
struct KvTile {
  Bf16 keys[kTileTokens][Dim + 8];
  Bf16 values[kTileTokens][Dim + 8];
};

struct Context {
  int first_block;
  int kv_head;
  int start;
  int end;
};

template <int Dim>
__device__ __forceinline__ void request_tile(const Attend& op, const Context& context, int start,
                                             KvTile<Dim>& tile) {
  constexpr int kPieces = Dim / 8;
  const int at = threadIdx.x % kPieces * 8;
  FD_UNROLL for (int token = threadIdx.x / kPieces, i = 0; i < kTileTokens * kPieces / kThreads;
                 ++i, token += kThreads / kPieces) {
    // Past the end lie stale values, which a weight of 0 would not hide if they were NaN.
    const bool real = start + token < context.end && at < op.head_dim;
    const Bf16* key =
        real ? key_of(op, context.first_block, context.kv_head, start + token) + at : op.cache.data;
    copy_async(&tile.keys[token][at], key, real);
    copy_async(&tile.values[token][at], key + key_to_value(op), real);
  }
}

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
  __device__ __forceinline__ void absorb(const KvTile<Dim>& tile, int first_token, int position,
                                         float scale) {
    const int lane = threadIdx.x % kWarp;
    float scores[Tokens / 8][4] = {};
    uint32_t words[4];
    FD_UNROLL for (int piece = 0; piece < Dim / 16; ++piece) {
      FD_UNROLL for (int run = 0; run < Tokens / 16; ++run) {
        load_matrices<false>(
            words,
            &tile.keys[first_token + 16 * run + lane / 16 * 8 + lane % 8][16 * piece + lane / 8 % 2 * 8]);
        mma(scores[2 * run], fragments[piece], words[0], words[1]);
        mma(scores[2 * run + 1], fragments[piece], words[2], words[3]);
      }
    }
    FD_UNROLL for (int half = 0; half < 2; ++half) {
      float highest = peak[half];
      FD_UNROLL for (int i = 0; i < Tokens / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = position + i / 2 * 8 + lane % 4 * 2 + i % 2 <= last_seen[half] ? score * scale : -INFINITY;
        highest = fmaxf(highest, score);
      }
      highest = reduce_lanes<4>(highest, Largest());
      const float fade = exp2f(peak[half] - highest);
      peak[half] = highest;
      total[half] *= fade;
      FD_UNROLL for (int i = 0; i < Dim / 4; ++i) values[i / 2][2 * half + i % 2] *= fade;
      FD_UNROLL for (int i = 0; i < Tokens / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = exp2f(score - highest);
        total[half] += score;
      }
    }
    FD_UNROLL for (int run = 0; run < Tokens / 16; ++run) {
      const float (&left)[4] = scores[2 * run], (&right)[4] = scores[2 * run + 1];
      const uint32_t weights[4] = {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]),
                                   pack_bf16(right[0], right[1]), pack_bf16(right[2], right[3])};
      FD_UNROLL for (int piece = 0; piece < Dim / 16; ++piece) {
        load_matrices<true>(words,
                            &tile.values[first_token + 16 * run + lane % 16][16 * piece + lane / 16 * 8]);
        mma(values[2 * piece], weights, words[0], words[1]);
        mma(values[2 * piece + 1], weights, words[2], words[3]);
      }
    }
  }

  // Absorbs `Tokens` tokens of each tile from `first_token` on, while the next tile is on its way.
  template <int Tokens>
  __device__ __forceinline__ void attend_over(const Attend& op, const Context& context, int first_token) {
    KvTile<Dim>* tiles = static_cast<KvTile<Dim>*>(dynamic_shared());
    const float scale = 1.44269504f * rsqrtf(op.head_dim);
    request_tile(op, context, context.start, tiles[0]);
    for (int start = context.start, turn = 0; start < context.end; start += kTileTokens, turn ^= 1) {
      await_copies();
      __syncthreads();
      if (start + kTileTokens < context.end) request_tile(op, context, start + kTileTokens, tiles[turn ^ 1]);
      absorb<Tokens>(tiles[turn], first_token, start + first_token, scale);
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
  int rows = 1;
  while ((row.position + rows) % run && next_row_follows(op.rows, first_row + rows - 1)) ++rows;

  const int first_query = threadIdx.x / kWarp * kWarpQueries + threadIdx.x % kWarp / 4;
  Queries<Dim> queries;
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    const int token = (first_query + 8 * half) / group,
              head = kv_head * group + (first_query + 8 * half) % group;
    const float* query = token < rows ? op.qkv.row(first_row + token) + head * op.head_dim : nullptr;
    queries.load(half, query, op.head_dim, op.causal ? row.position + token : op.rows.count - 1);
  }
  queries.template attend_over<kTileTokens>(
      op, {row.first_block, kv_head, 0, op.causal ? row.position + rows : op.rows.count}, 0);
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
  for (int i = 0; i < count; ++i) merged.peak = fmaxf(merged.peak, partials[i].peak);
  for (int i = 0; i < count; ++i) {
    const float fade = exp2f(partials[i].peak - merged.peak);
    merged.value += partials[i].values[dimension] * fade;
    merged.total += partials[i].total * fade;
  }
  return merged;
}

__device__ __forceinline__ int split_tokens(int length, int splits) {
  return ceil_div(ceil_div(length, kTileTokens), splits) * kTileTokens;
}

// `partials` is [row][head][split].
template <int Dim>
__global__ void __launch_bounds__(kThreads) attend_split(Attend op, Partial<Dim>* partials) {
  const int split = blockIdx.x, splits = gridDim.x, kv_head = blockIdx.y, group = op.heads / op.kv_heads;
  const Row row = op.rows[blockIdx.z];
  const int length = row.position + 1, tokens = split_tokens(length, splits);
  const Context context{row.first_block, kv_head, split * tokens, min(length, (split + 1) * tokens)};
  if (context.start >= length) return;

  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4;
  Queries<Dim> queries;
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    const int query = g + 8 * half;
    const float* values = op.qkv.row(blockIdx.z) + (kv_head * group + query) * op.head_dim;
    queries.load(half, query < group ? values : nullptr, op.head_dim, row.position);
  }
  queries.template attend_over<kTileTokens / kWarps>(op, context, warp * kTileTokens / kWarps);

  __syncthreads();  // the tiles' memory now becomes [query][warp]
  static_assert(kWarpQueries * kWarps * sizeof(Partial<Dim>) <= 2 * sizeof(KvTile<Dim>));
  Partial<Dim>* of_warps = static_cast<Partial<Dim>*>(dynamic_shared());
  FD_UNROLL for (int half = 0; half < 2; ++half) {
    Partial<Dim>& mine = of_warps[(g + 8 * half) * kWarps + warp];
    queries.store(half, mine.values, op.head_dim, 1);
    if (threadIdx.x % 4 == 0) mine.peak = queries.peak[half], mine.total = queries.total[half];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < group * op.head_dim; i += kThreads) {
    const int query = i / op.head_dim, dimension = i % op.head_dim;
    const Merged merged = merge(of_warps + query * kWarps, kWarps, dimension);
    Partial<Dim>& out = partials[(int64_t(blockIdx.z) * op.heads + kv_head * group + query) * splits + split];
    out.values[dimension] = merged.value;
    if (dimension == 0) out.peak = merged.peak, out.total = merged.total;
  }
}

template <int Dim>
__global__ void merge_splits(Attend op, const Partial<Dim>* partials, int splits) {
  const int head = blockIdx.x, row = blockIdx.y, length = op.rows[row].position + 1;
  const int used = ceil_div(length, split_tokens(length, splits));
  const Merged merged = merge(partials + (int64_t(row) * op.heads + head) * splits, used, threadIdx.x);
  op.context.row(row)[head * op.head_dim + threadIdx.x] = merged.value / merged.total;
}

// Returns how many multiprocessors there are.
template <int Dim>
int prepare() {
  const int bytes = 2 * sizeof(KvTile<Dim>);
  check(cudaFuncSetAttribute(attend_runs<Dim>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  check(cudaFuncSetAttribute(attend_split<Dim>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  int device, processors;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  return processors;
}

template <int Dim>
void attend(const Attend& op, cudaStream_t stream) {
  static const int processors = prepare<Dim>();
  const int shared = 2 * sizeof(KvTile<Dim>);
  const int lone_rows = op.heads / op.kv_heads <= kWarpQueries ? op.lone_rows : 0;
  if (lone_rows > 0) {
    static Scratch<Partial<Dim>> scratch;
    const int splits = std::clamp(3 * processors / (lone_rows * op.kv_heads), 1, kMostSplits);
    Partial<Dim>* partials = scratch.get(size_t(lone_rows) * op.heads * splits);
    start_kernel(attend_split<Dim>, dim3(splits, op.kv_heads, lone_rows), kThreads, shared, stream, op,
                 partials);
    launch(merge_splits<Dim>, dim3(op.heads, lone_rows), op.head_dim, stream, op, partials, splits);
  }
  if (op.rows.count > lone_rows) {
    start_kernel(attend_runs<Dim>, dim3(op.kv_heads, op.rows.count - lone_rows), kThreads, shared, stream, op,
                 lone_rows);
    check(cudaGetLastError());
  }
}

}  // namespace

void run(const Attend& op, cudaStream_t stream) {
  require(op.head_dim <= 128, "head_dim", "over 128 is not implemented on the GPU");
  require(op.heads / op.kv_heads <= kWarps * kWarpQueries, "a group",
          "of over 64 heads is not implemented on the GPU");
  op.head_dim <= 64 ? attend<64>(op, stream) : attend<128>(op, stream);
}

}  // namespace fd::cuda
