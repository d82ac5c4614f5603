// Attention's two products, over a run of pages that stays in the first-level cache.
#pragma once

#include "kv_page.h"
#include "tile.h"

constexpr int kRunPages = 4;
constexpr int kRunTokens = kRunPages * kPageTokens;
constexpr int kTileColumns = kTileVectors * kLanes;

// The keys or the values of each page.
struct PageRun {
  const Bf16* pages[kRunPages];
};

// Requests a later run evenly over the steps of a product, so that memory is never idle.
class RunFetcher {
 public:
  RunFetcher(const PageRun& run, int queries, int head_dim) : run_(run) {
    const int steps = ceil_div(queries, kTileRows) * kRunTokens * head_dim / 2 / kTileColumns;
    pace_ = ceil_div(kPageTokens * head_dim * int(sizeof(Bf16)), steps);
  }

  FD_INLINE void advance(uint64_t step) {
    constexpr int kPagesInStep = std::max(kTileColumns / kPageTokens, 1);
    FD_UNROLL for (int i = 0; i < kPagesInStep; ++i) {
      prefetch_far(reinterpret_cast<const char*>(run_.pages[(step * kPagesInStep + i) % kRunPages]) +
                   offset_);
    }
    offset_ += pace_;
  }

 private:
  const PageRun& run_;
  int64_t offset_ = 0, pace_;
};

// scores[query][token] = queries x keys
__attribute__((noinline)) inline void score_keys(const Input* queries, int count, int head_dim,
                                                 const PageRun& keys, int tokens, float* scores, int stride,
                                                 const PageRun& later) {
  RunFetcher fetcher(later, count, head_dim);
  for_each_row_tile(0, count, [&](int query, auto rows) FD_ALWAYS {
    for (int first = 0; first < tokens; first += kTileColumns) {
      const Bf16* columns[kTileVectors];
      FD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const unsigned token = first + v * kLanes;
        columns[v] = keys.pages[token / kPageTokens] + token % kPageTokens * 2;
      }
      multiply_tile<rows, kTileVectors>(queries + query * head_dim, head_dim, head_dim / 2,
                                        scores + query * stride + first, stride, false,
                                        [&](int64_t step, Words* weights) FD_ALWAYS {
                                          fetcher.advance(step);
                                          FD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                                            weights[v] = load<Words>(columns[v] + step * 2 * kPageTokens);
                                          }
                                        });
    }
  });
}

// out[query][dimension] = (resume ? out : 0) + weights[query][token] x values
template <int Stride>
__attribute__((noinline)) void weigh_values(const Input* weights, int count, int head_dim,
                                            const PageRun& values, int tokens, float* out, int out_stride,
                                            bool resume, const PageRun& later) {
  constexpr int kPairs = kPageTokens / 2;
  const Bf16* pairs[kRunTokens / 2];
  for (int i = 0; i < kRunTokens / 2; ++i) pairs[i] = values.pages[i / kPairs] + 2 * (i % kPairs) * head_dim;
  RunFetcher fetcher(later, count, head_dim);
  for_each_row_tile(0, count, [&](int query, auto rows) FD_ALWAYS {
    const auto weigh = [&](auto vectors, int64_t dimension) FD_ALWAYS {
      multiply_tile<rows, vectors>(weights + query * Stride, Stride, ceil_div(tokens, 2),
                                   out + query * out_stride + dimension, out_stride, resume,
                                   [&](int64_t step, Words* pair) FD_ALWAYS {
                                     fetcher.advance(step);
                                     FD_UNROLL for (int v = 0; v < decltype(vectors)::value; ++v) {
                                       pair[v] = load<Words>(pairs[step] + 2 * (dimension + v * kLanes));
                                     }
                                   });
    };
    int dimension = 0;
    for (; dimension + kTileColumns <= head_dim; dimension += kTileColumns) {
      weigh(std::integral_constant<int, kTileVectors>(), dimension);
    }
    for (; dimension < head_dim; dimension += kLanes) weigh(std::integral_constant<int, 1>(), dimension);
  });
}
