// The gated delta rule and its convolution, in three kernels.
//
//   convolve:      a warp for each head of each row
//   follow_strips: a block for each strip of 32 columns of a matrix, which stays in registers for all of a
//                  sequence's rows. Eight lanes share two columns, and each has four of every 32 keys
//   conclude:      the gated norm, and whatever in the state several blocks had to read first
//
// A matrix is [strip][32 keys][column of the two][thread][4 keys], so a warp moves 512 adjacent bytes. All is
// fp32, and every token takes the same sums however the prompt was chunked.
#include "device.cuh"

namespace fd::cuda {
namespace {

constexpr int kRowWarps = 8;
constexpr int kKeyLanes = 8;
constexpr int kPieceKeys = 4 * kKeyLanes;
constexpr int kStripThreads = kStateColumns / 2 * kKeyLanes;
constexpr int kTileRows = 8;
constexpr int kMostRunsAtOnce = 64;

struct alignas(16) Control {
  float decay, strength;
};

// What the first kernel leaves for the others.
struct Prepared {
  Table<float> convolved;   // [row][channel]
  Table<Control> controls;  // [row][value head]
  int* run_count;
  int* first_rows;  // of each sequence, and then the number of rows

  __device__ __forceinline__ RowRun run(const DeltaRule& op, int index) const {
    const int first = first_rows[index], start = op.rows[first].position;
    return {first, start, start + first_rows[index + 1] - first};
  }
};

__device__ __forceinline__ float4& four(float* at) { return *reinterpret_cast<float4*>(at); }
__device__ __forceinline__ float4 four(const float* at) { return *reinterpret_cast<const float4*>(at); }
__device__ __forceinline__ float4 all_four(float x) { return {x, x, x, x}; }

__device__ __forceinline__ float4 times(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 multiply_add(float4 a, float4 b, float4 c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

__device__ __forceinline__ float sum_of(float4 a) { return (a.x + a.y) + (a.z + a.w); }
__device__ __forceinline__ float4 silu_of(float4 a) { return {silu(a.x), silu(a.y), silu(a.z), silu(a.w)}; }

// The head of queries, keys or values that a warp of the first and last kernels has.
struct Head {
  __device__ __forceinline__ explicit Head(const DeltaRule& op)
      : value_head(blockIdx.y - 2 * op.key_heads),
        channel(value_head < 0 ? blockIdx.y * op.key_dim : op.value_channel(value_head)),
        width(value_head < 0 ? op.key_dim : op.value_dim) {}

  const int value_head, channel, width;
};

// Calls work(n, at) for this lane's nth four of `width` numbers.
constexpr int kMostFours = kMostStateDim / (4 * kWarp);
template <class Work>
__device__ __forceinline__ void for_fours(int width, Work work) {
  FD_UNROLL for (int n = 0; n < kMostFours; ++n) {
    if (const int at = 4 * (n * kWarp + threadIdx.x % kWarp); at < width) work(n, at);
  }
}

__device__ __forceinline__ float4 input_at(const DeltaRule& op, const RowRun& run, int position,
                                           int channel) {
  if (position >= run.start) return four(op.projected.row(run.row(position)) + channel);
  if (position < 0) return {};
  const StateRow& own = op.state_rows[run.first_row];
  if (own.load == kNoSnapshot) return four(op.recent_input(own.state, position) + channel);
  return four(op.saved_input(own.load, position - run.start + op.taps - 1) + channel);
}

__device__ __forceinline__ bool starts_run(const DeltaRule& op, int row) {
  return row == 0 || !next_row_follows(op.rows, row - 1);
}

// By one warp.
__device__ void list_runs(const DeltaRule& op, const Prepared& prepared) {
  const int lane = threadIdx.x % kWarp;
  int count = 0;
  FD_UNROLL_BY(4) for (int first = 0; first <= op.rows.count; first += kWarp) {
    const bool starts = first + lane <= op.rows.count && starts_run(op, first + lane);
    const uint32_t all = __ballot_sync(kAllLanes, starts);
    if (starts) prepared.first_rows[count + __popc(all & ((1u << lane) - 1))] = first + lane;
    count += __popc(all);
  }
  if (lane == 0) *prepared.run_count = count - 1;
}

__global__ void __launch_bounds__(kRowWarps* kWarp) convolve(DeltaRule op, Prepared prepared) {
  const int row = blockIdx.x * kRowWarps + threadIdx.x / kWarp, before = op.taps - 1;
  if (row >= op.rows.count) return;
  const Head head(op);
  const int position = op.rows[row].position, save = op.state_rows[row].save;
  int back = 0;
  while (back < before && !starts_run(op, row - back)) ++back;
  const RowRun window{row - back, position - back, position + 1};
  take_turn();

  float4 results[kMostFours];
  float squares = 0;
  for_fours(head.width, [&](int n, int at) {
    const int channel = head.channel + at;
    float4 sum{};
    FD_UNROLL_BY(4) for (int tap = 0; tap < op.taps; ++tap) {
      const float4 input = input_at(op, window, position - before + tap, channel);
      sum = multiply_add(input, four(op.filter.row(tap) + channel), sum);
    }
    results[n] = silu_of(sum);
    squares += sum_of(times(results[n], results[n]));
    for (int i = 0; save != kNoSnapshot && i < before; ++i)
      four(op.saved_input(save, i) + channel) = input_at(op, window, position + 1 - before + i, channel);
  });
  const float scale =
      head.value_head < 0 ? op.unit_scale(head.channel, reduce_lanes<kWarp>(squares, Sum())) : 1;
  for_fours(head.width, [&](int n, int at) {
    four(prepared.convolved.row(row) + head.channel + at) = times(results[n], all_four(scale));
  });
  if (head.value_head >= 0 && threadIdx.x % kWarp == 0) {
    prepared.controls.row(row)[head.value_head] = {op.decay(row, head.value_head),
                                                   op.strength(row, head.value_head)};
  }
  if (row == 0 && blockIdx.y == 0) list_runs(op, prepared);
}

// A thread's share of a strip. Dim is key_dim rounded up; the rest is zeros.
template <int Dim>
struct Strip {
  static constexpr int kPieces = Dim / kPieceKeys;
  using Keys = float4[kPieces];
  Keys held[2];

  static __device__ __forceinline__ void read_keys(const float* all, int width, Keys& mine) {
    FD_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      const int first = piece * kPieceKeys;
      mine[piece] = first < width ? four(all + first + threadIdx.x % kKeyLanes * 4) : float4{};
    }
  }

  // Calls visit(its numbers, their place in the stored strip) for each piece that is not padding.
  template <class Visit>
  __device__ __forceinline__ void for_pieces(int key_dim, Visit visit) {
    FD_UNROLL for (int i = 0; i < 2 * kPieces; ++i) {
      if (i / 2 * kPieceKeys < key_dim) visit(held[i % 2][i / 2], 4 * (i * kStripThreads + threadIdx.x));
    }
  }

  __device__ __forceinline__ void load(const float* from, int key_dim) {
    for_pieces(key_dim, [&](float4& piece, int at) { piece = four(from + at); });
  }

  __device__ __forceinline__ void store(float* to, int key_dim) {
    for_pieces(key_dim, [&](float4& piece, int at) { four(to + at) = piece; });
  }

  // This thread's part of what its two columns hold under a key.
  __device__ __forceinline__ float2 under(const Keys& key) const {
    float4 sums[2] = {};
    FD_UNROLL for (int i = 0; i < 2 * kPieces; ++i) sums[i % 2] =
        multiply_add(held[i % 2][i / 2], key[i / 2], sums[i % 2]);
    return {sum_of(sums[0]), sum_of(sums[1])};
  }

  __device__ __forceinline__ void update(float decay, const Keys& key, float2 change) {
    FD_UNROLL for (int i = 0; i < 2 * kPieces; ++i) {
      float4& piece = held[i % 2][i / 2];
      piece = multiply_add(key[i / 2], all_four(i % 2 ? change.y : change.x), times(piece, all_four(decay)));
    }
  }
};

// One tile of rows arrives while the last is taken in.
template <int Dim>
struct StripMemory {
  struct Token {
    float query[Dim], key[Dim], value[kStateColumns];
    Control control;
  } tokens[2][kTileRows];
  // Summed once a tile is done, since no later token waits for them. The padding spreads them over the banks.
  float2 outputs[kTileRows][kKeyLanes][kStateColumns / 2 + 2];
};

// For a value head's columns from `column` on. Sixteen threads fetch each row.
template <int Dim>
__device__ __forceinline__ void request_tile(const DeltaRule& op, const Prepared& prepared, const RowRun& run,
                                             int head, int column, int index) {
  constexpr int kLanes = kStripThreads / kTileRows;
  const int position = run.start + index * kTileRows + threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  auto& token = static_cast<StripMemory<Dim>*>(dynamic_shared())->tokens[index % 2][threadIdx.x / kLanes];
  if (position < run.end) {
    const float* row = prepared.convolved.row(run.row(position));
    FD_UNROLL for (int first = 0; first < Dim; first += 4 * kLanes) {
      const int at = first + 4 * lane;
      const bool real = at < op.key_dim;
      copy_async(token.query + at, row + op.query_channel(head) + (real ? at : 0), real);
      copy_async(token.key + at, row + op.key_channel(head) + (real ? at : 0), real);
    }
    if (4 * lane < kStateColumns)
      copy_async(token.value + 4 * lane, row + op.value_channel(head) + column + 4 * lane, true);
    if (lane == 0) copy_async(&token.control, prepared.controls.row(run.row(position)) + head, true);
  }
  end_copy_group();
}

template <int Dim>
__device__ __forceinline__ void follow_strip(const DeltaRule& op, const Prepared& prepared, const RowRun& run,
                                             int head, int column) {
  auto& memory = *static_cast<StripMemory<Dim>*>(dynamic_shared());
  const StateRow own = op.state_rows[run.first_row];
  const int pair = threadIdx.x / kKeyLanes, lane = threadIdx.x % kKeyLanes, offset = column * op.key_dim;
  float* const settled = op.matrix(op.states, own.state, head) + offset;
  const auto change_of = [&](int position) {
    return reinterpret_cast<float2*>(op.pending_update(own.state, head, position).change + column) + pair;
  };
  request_tile<Dim>(op, prepared, run, head, column, 0);
  Strip<Dim> strip{};
  if (own.load != kNoSnapshot) {
    strip.load(op.matrix(op.snapshots, own.load, head) + offset, op.key_dim);
  } else if (run.start > 0) {
    strip.load(settled, op.key_dim);
  }
  const int first = op.first_position(own, head, run.start), stored_at = max(first, own.settled);
  typename Strip<Dim>::Keys key, query;
  for (int position = first; position < run.start; ++position) {
    if (position == stored_at) strip.store(settled, op.key_dim);
    const PendingUpdate pending = op.pending_update(own.state, head, position);
    strip.read_keys(pending.key, op.key_dim, key);
    strip.update(*pending.decay, key, *change_of(position));
  }

  for (int start = run.start, index = 0; start < run.end; start += kTileRows, ++index) {
    const int count = min(kTileRows, run.end - start), warp_lane = threadIdx.x % kWarp;
    const uint32_t saves = __ballot_sync(
        kAllLanes, warp_lane < count && op.state_rows[run.row(start) + warp_lane].save != kNoSnapshot);
    await_copies<0>();
    __syncthreads();
    request_tile<Dim>(op, prepared, run, head, column, index + 1);
    const auto take_in = [&](int i) {
      const auto& token = memory.tokens[index % 2][i];
      const auto [decay, strength] = token.control;
      strip.read_keys(token.key, Dim, key), strip.read_keys(token.query, Dim, query);
      const float2 held = strip.under(key), value = reinterpret_cast<const float2*>(token.value)[pair];
      const float2 change{fmaf(-decay, reduce_lanes<kKeyLanes>(held.x, Sum()), value.x) * strength,
                          fmaf(-decay, reduce_lanes<kKeyLanes>(held.y, Sum()), value.y) * strength};
      strip.update(decay, key, change);
      memory.outputs[i][lane][pair] = strip.under(query);
      return change;
    };
    if (!saves && start + kTileRows <= own.settled) {
      // With no branch between them, one token's loads and outputs fill the waits of the next.
      FD_UNROLL for (int i = 0; i < kTileRows; ++i) take_in(i);
    } else {
      for (int i = 0; i < count; ++i) {
        if (start + i == stored_at) strip.store(settled, op.key_dim);
        const float2 change = take_in(i);
        if (start + i >= own.settled && lane == 0) *change_of(start + i) = change;
        if (saves >> i & 1) {
          const int save = op.state_rows[run.row(start + i)].save;
          strip.store(op.matrix(op.snapshots, save, head) + offset, op.key_dim);
        }
      }
    }
    __syncthreads();
    constexpr int kPairs = kStateColumns / 2;
    static_assert(kTileRows * kPairs == kStripThreads);
    if (const int i = threadIdx.x / kPairs; i < count) {
      float2 sum{};
      FD_UNROLL for (const auto& parts : memory.outputs[i]) sum.x += parts[threadIdx.x % kPairs].x,
          sum.y += parts[threadIdx.x % kPairs].y;
      float* out = op.context.row(run.row(start + i)) + head * op.value_dim + column;
      reinterpret_cast<float2*>(out)[threadIdx.x % kPairs] = sum;
    }
  }
}

template <int Dim>
__global__ void __launch_bounds__(kStripThreads) follow_strips(DeltaRule op, Prepared prepared) {
  const int strips = op.value_dim / kStateColumns;
  take_turn();
  for (int index = blockIdx.y; index < *prepared.run_count; index += gridDim.y) {
    follow_strip<Dim>(op, prepared, prepared.run(op, index), blockIdx.x / strips,
                      blockIdx.x % strips * kStateColumns);
  }
}

__device__ __forceinline__ void gate_output(const DeltaRule& op, int row, int head) {
  float* out = op.context.row(row) + head * op.value_dim;
  const float* gates = op.projected.row(row) + op.channels + head * op.value_dim;
  float4 results[kMostFours];
  float squares = 0;
  for_fours(op.value_dim, [&](int n, int at) {
    const float4 value = four(out + at);
    squares += sum_of(times(value, value));
    results[n] = times(times(value, four(op.norm.data + at)), silu_of(four(gates + at)));
  });
  const float scale = rsqrtf(reduce_lanes<kWarp>(squares, Sum()) / op.value_dim + op.epsilon);
  for_fours(op.value_dim, [&](int n, int at) { four(out + at) = times(results[n], all_four(scale)); });
}

__device__ __forceinline__ void remember(const DeltaRule& op, const Prepared& prepared, const RowRun& run,
                                         const Head& head) {
  const StateRow own = op.state_rows[run.first_row];
  const int oldest = own.load == kNoSnapshot ? run.start : max(run.start - op.taps + 1, 0);
  for (int position = max(oldest, run.end - op.recent_inputs); position < run.end; ++position) {
    for_fours(head.width, [&](int, int at) {
      four(op.recent_input(own.state, position) + head.channel + at) =
          input_at(op, run, position, head.channel + at);
    });
  }
  if (head.value_head < 0) return;
  const bool leads = threadIdx.x % kWarp == 0;
  for (int position = max(run.start, own.settled); position < run.end; ++position) {
    const PendingUpdate pending = op.pending_update(own.state, head.value_head, position);
    float* key = prepared.convolved.row(run.row(position)) + op.key_channel(head.value_head);
    for_fours(op.key_dim, [&](int, int at) { four(pending.key + at) = four(key + at); });
    if (leads) *pending.decay = prepared.controls.row(run.row(position))[head.value_head].decay;
  }
  if (leads) {
    op.matrix_position(own.state, head.value_head) =
        max(op.first_position(own, head.value_head, run.start), own.settled);
  }
}

// The nth warp of a head has the nth row, and the nth sequence if there is one.
__global__ void __launch_bounds__(kRowWarps* kWarp) conclude(DeltaRule op, Prepared prepared) {
  const int index = blockIdx.x * kRowWarps + threadIdx.x / kWarp;
  if (index >= op.rows.count) return;
  const Head head(op);
  take_turn();
  const int runs = *prepared.run_count;
  if (head.value_head >= 0) gate_output(op, index, head.value_head);
  if (index < runs) remember(op, prepared, prepared.run(op, index), head);
}

template <int Dim>
void start_strips(const DeltaRule& op, const Prepared& prepared, cudaStream_t stream) {
  const dim3 grid(op.value_heads * op.value_dim / kStateColumns,
                  std::min({op.rows.count, op.states.count, kMostRunsAtOnce}));
  launch_early(follow_strips<Dim>, grid, kStripThreads, sizeof(StripMemory<Dim>), stream, op, prepared);
}

}  // namespace

void run(const DeltaRule& op, cudaStream_t stream) {
  static Scratch<float> convolved;
  static Scratch<Control> controls;
  static Scratch<int> runs;
  const int rows = op.rows.count;
  int* listed = runs.get(rows + 2);
  const Prepared prepared{{convolved.get(size_t(rows) * op.channels), rows, op.channels},
                          {controls.get(size_t(rows) * op.value_heads), rows, op.value_heads},
                          listed,
                          listed + 1};
  const dim3 heads(ceil_div(rows, kRowWarps), 2 * op.key_heads + op.value_heads);
  launch_early(convolve, heads, kRowWarps * kWarp, 0, stream, op, prepared);
  with_head_size(op.key_dim, [&](auto size) { start_strips<size.value>(op, prepared, stream); });
  launch_early(conclude, heads, kRowWarps * kWarp, 0, stream, op, prepared);
}

}  // namespace fd::cuda
