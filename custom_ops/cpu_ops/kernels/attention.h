// Paged grouped-query attention.
//
// The query heads that share a KV head, over a few adjacent tokens, are the rows of two small products.
// The context is cut into spans at fixed positions. Each span is reduced on its own and the spans are merged
// in order, so the sums are the same however the prompt was chunked and whichever thread took a span.
#pragma once

#include "kv_page.h"
#include "product.h"

constexpr int kSpanTokens = 256;
constexpr int kSpanPages = kSpanTokens / kPageTokens;
constexpr int kQueriesPerTile = 48;
// With this few rows there may be fewer tiles than threads, so each span becomes an item of its own.
constexpr int kSplitUpToRows = 8;
// More rows are split too if they share spans, while their spans' results take a few tens of megabytes.
constexpr int kMostPartials = 1 << 16;

// Softmax-weighted values of some spans, as [query][values, peak, total], not yet divided by the total.
struct Partials {
  float* data;
  int head_dim;

  int stride() const { return head_dim + kLanes; }
  float* values(int64_t query) const { return data + query * stride(); }
  float& peak(int64_t query) const { return values(query)[head_dim]; }
  float& total(int64_t query) const { return values(query)[head_dim + 1]; }
  Partials from(int64_t query) const { return {values(query), head_dim}; }
};

class QueryTile {
 public:
  QueryTile(const Attend& op, int first_row, int rows, int kv_head)
      : op_(op),
        first_row_(first_row),
        rows_(rows),
        kv_head_(kv_head),
        group_(op.heads / op.kv_heads),
        skipped_spans_(std::max((op.rows[first_row].position - op.window) / kSpanTokens - 1, 0)) {}

  int queries() const { return rows_ * group_; }
  int spans() const { return ceil_div(length(), kSpanTokens) - skipped_spans_; }

  // Equal for tiles that have at least their first span in common.
  const Bf16* ancestor() const { return page_at(kSpanTokens - 1); }

  // The last page stands in past the end.
  void list_pages(int span, const Bf16** pages) const {
    for (int i = 0; i < kSpanPages; ++i) pages[i] = page_at(start_of(span) + i * kPageTokens);
  }

  const Input* stage_queries() const {
    thread_local Scratch<Input> scratch;
    Input* staged = scratch.get(queries() * op_.head_dim);
    const int width = group_ * op_.head_dim;
    for (int row = 0; row < rows_; ++row) {
      const float* from = op_.qkv.row(first_row_ + row) + kv_head_ * width;
      for (int i = 0; i < width; i += kLanes) store_inputs(staged + row * width + i, load_floats(from + i));
    }
    return staged;
  }

  // Meanwhile, it fetches the keys of the span that this thread is likely to take next.
  void reduce_span(const Input* staged, int span, Partials out, const QueryTile& next, int next_span) const {
    thread_local Scratch<float> score_scratch;
    thread_local Scratch<Input> weight_scratch;
    float* scores = score_scratch.get(queries() * kSpanTokens);
    Input* weights = weight_scratch.get(queries() * kSpanTokens);
    const int tokens = std::min(kSpanTokens, length() - start_of(span));
    const Bf16* pages[2 * kSpanPages];
    list_pages(span, pages), next.list_pages(next_span, pages + kSpanPages);
    score_keys(staged, pages, tokens, scores);
    for (int query = 0; query < queries(); ++query) {
      soften(scores + query * kSpanTokens, visible(query, span), tokens, weights + query * kSpanTokens,
             out.from(query));
    }
    int dimension = 0;
    for (; dimension + kTileVectors * kLanes <= op_.head_dim; dimension += kTileVectors * kLanes) {
      weigh_values<kTileVectors>(weights, pages, tokens, dimension, out);
    }
    for (; dimension < op_.head_dim; dimension += kLanes)
      weigh_values<1>(weights, pages, tokens, dimension, out);
  }

  void merge_span(Partials merged, Partials next, int span) const {
    for (int query = 0; query < queries(); ++query) {
      if (visible(query, span) == 0) continue;
      const float peak = std::max(merged.peak(query), next.peak(query));
      const Floats factors = exp(Floats{merged.peak(query) - peak, next.peak(query) - peak});
      float* values = merged.values(query);
      for (int i = 0; i < op_.head_dim; i += kLanes) {
        store(values + i, fma(load_floats(values + i), splat(factors[0]),
                              load_floats(next.values(query) + i) * factors[1]));
      }
      merged.total(query) = merged.total(query) * factors[0] + next.total(query) * factors[1];
      merged.peak(query) = peak;
    }
  }

  void write_context(Partials merged) const {
    for (int query = 0; query < queries(); ++query) {
      float* to =
          op_.context.row(first_row_ + query / group_) + (kv_head_ * group_ + query % group_) * op_.head_dim;
      const float scale = 1 / merged.total(query);
      for (int i = 0; i < op_.head_dim; i += kLanes)
        store(to + i, load_floats(merged.values(query) + i) * scale);
    }
  }

 private:
  int start_of(int span) const { return span ? (span + skipped_spans_) * kSpanTokens : 0; }

  const Bf16* page_at(int position) const {
    return page_of(op_, op_.rows[first_row_], kv_head_, std::min(position, length() - 1));
  }

  int length() const { return op_.causal ? op_.rows[first_row_].position + rows_ : op_.rows.count; }

  int visible(int query, int span) const {
    const int seen = op_.causal ? op_.rows[first_row_].position + query / group_ + 1 : length();
    return std::clamp(seen - start_of(span), 0, kSpanTokens);
  }

  // Reading keys requests the values beside them.
  __attribute__((noinline)) void score_keys(const Input* staged, const Bf16* const* pages, int tokens,
                                            float* scores) const {
    const int head_dim = op_.head_dim;
    for (int first = 0; first < tokens; first += kTileVectors * kLanes) {
      const Bf16* keys[kTileVectors];
      for (int v = 0, token = first; v < kTileVectors; ++v, token += kLanes) {
        keys[v] = pages[token / kPageTokens] + token % kPageTokens * 2;
      }
      for_each_row_tile(0, queries(), [&](int query, auto rows) FD_ALWAYS {
        multiply_tile<rows, kTileVectors>(staged + query * head_dim, head_dim, head_dim / 2,
                                          scores + query * kSpanTokens + first, kSpanTokens, false,
                                          [&](int64_t step, Words* weights) FD_ALWAYS {
                                            FD_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                                              const Bf16* at = keys[v] + step * 2 * kPageTokens;
                                              if (query == 0) prefetch_far(at + kPageTokens * head_dim);
                                              weights[v] = load<Words>(at);
                                            }
                                          });
      });
    }
  }

  // Tokens from `seen` to `tokens` lie in this query's future, and get weight 0.
  void soften(float* scores, int seen, int tokens, Input* weights, Partials out) const {
    const float scale = 1 / std::sqrt(float(op_.head_dim));
    for (int i = seen / kLanes * kLanes; i < tokens; i += kLanes) {
      store(scores + i, lane_numbers() + i < seen ? load_floats(scores + i) : splat(-kInfinity));
    }
    Floats peaks = splat(-kInfinity), totals{};
    for (int i = 0; i < seen; i += kLanes) peaks = larger(peaks, load_floats(scores + i));
    const float peak = max_of(peaks) * scale;
    for (int i = 0; i < tokens; i += kLanes) {
      const Floats weight = exp(fma(load_floats(scores + i), splat(scale), splat(-peak)));
      totals += weight;
      store_inputs(weights + i, weight);
    }
    out.peak(0) = peak;
    out.total(0) = sum_of(totals);
  }

  // Reading values requests the next span's keys.
  template <int Vectors>
  __attribute__((noinline)) void weigh_values(const Input* weights, const Bf16* const* pages, int tokens,
                                              int dimension, Partials out) const {
    constexpr int kPairs = kPageTokens / 2;
    const int head_dim = op_.head_dim;
    for_each_row_tile(0, queries(), [&](int query, auto rows) FD_ALWAYS {
      multiply_tile<rows, Vectors>(
          weights + query * kSpanTokens, kSpanTokens, ceil_div(tokens, 2), out.values(query) + dimension,
          out.stride(), false, [&](uint64_t step, Words* values) FD_ALWAYS {
            const int64_t offset = 2 * (step % kPairs * head_dim + dimension);
            FD_UNROLL for (int v = 0; v < Vectors; ++v) {
              if (query == 0) prefetch_far(pages[kSpanPages + step / kPairs] + offset + 2 * v * kLanes);
              values[v] =
                  load<Words>(pages[step / kPairs] + kPageTokens * head_dim + offset + 2 * v * kLanes);
            }
          });
    });
  }

  const Attend& op_;
  int first_row_, rows_, kv_head_, group_, skipped_spans_;
};

inline std::vector<QueryTile> query_tiles(const Attend& op) {
  const int most_rows = std::max(1, kQueriesPerTile / (op.heads / op.kv_heads));
  std::vector<QueryTile> tiles;
  for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
    for (int first = 0, rows; first < op.rows.count; first += rows) {
      for (rows = 1; rows < most_rows && next_row_follows(op.rows, first + rows - 1);) ++rows;
      tiles.emplace_back(op, first, rows, kv_head);
    }
  }
  return tiles;
}

inline void attend_tile(const QueryTile& tile, const QueryTile& next_tile, int head_dim) {
  thread_local Scratch<float> scratch;
  const Partials merged{scratch.get(2 * tile.queries() * (head_dim + kLanes)), head_dim};
  const Partials next = merged.from(tile.queries());
  const Input* staged = tile.stage_queries();
  for (int span = 0; span < tile.spans(); ++span) {
    const bool last = span + 1 == tile.spans();
    tile.reduce_span(staged, span, span ? next : merged, last ? next_tile : tile, last ? 0 : span + 1);
    if (span) tile.merge_span(merged, next, span);
  }
  tile.write_context(merged);
}

// Sequences with a common start take each span in turn, so that only the first reads it from memory.
inline void attend_span_by_span(const std::vector<QueryTile>& tiles, int head_dim) {
  struct Item {
    const QueryTile* tile;
    int span;
    int first_query;
  };
  std::vector<Item> items;
  std::vector<int> first_queries;
  int queries = 0;
  for (const QueryTile& tile : tiles) {
    first_queries.push_back(queries);
    queries += tile.spans() * tile.queries();
  }
  for (size_t first = 0, end; first < tiles.size(); first = end) {
    int spans = 0;
    for (end = first; end < tiles.size() && tiles[end].ancestor() == tiles[first].ancestor(); ++end) {
      spans = std::max(spans, tiles[end].spans());
    }
    for (int span = 0; span < spans; ++span) {
      for (size_t i = first; i < end; ++i) {
        if (span < tiles[i].spans())
          items.push_back({&tiles[i], span, first_queries[i] + span * tiles[i].queries()});
      }
    }
  }
  static Scratch<float> scratch;
  const Partials partials{scratch.get(size_t(queries) * (head_dim + kLanes)), head_dim};
  parallel_for(items.size(), [&](size_t index) {
    const Item &item = items[index], &next = items[std::min(index + 1, items.size() - 1)];
    item.tile->reduce_span(item.tile->stage_queries(), item.span, partials.from(item.first_query), *next.tile,
                           next.span);
  });
  parallel_for(tiles.size(), [&](int index) {
    const QueryTile& tile = tiles[index];
    const Partials merged = partials.from(first_queries[index]);
    for (int span = 1; span < tile.spans(); ++span)
      tile.merge_span(merged, merged.from(span * tile.queries()), span);
    tile.write_context(merged);
  });
}

inline void run(const Attend& op) {
  const std::vector<QueryTile> tiles = query_tiles(op);
  bool is_long = false, shares = false;
  int64_t partials = 0;
  for (size_t i = 0; i < tiles.size(); ++i) {
    is_long |= tiles[i].spans() > 1;
    shares |= i && tiles[i].spans() > 1 && tiles[i].ancestor() == tiles[i - 1].ancestor();
    partials += tiles[i].spans() * tiles[i].queries();
  }
  const bool decodes = op.lone_rows == op.rows.count && partials <= kMostPartials;
  if (op.rows.count <= kSplitUpToRows ? is_long : shares && decodes) {
    return attend_span_by_span(tiles, op.head_dim);
  }
  parallel_for(tiles.size(), [&](size_t index) {
    attend_tile(tiles[index], tiles[std::min(index + 1, tiles.size() - 1)], op.head_dim);
  });
}
