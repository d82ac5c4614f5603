// Paged grouped-query attention.
//
// The query heads that share a KV head, over a few adjacent tokens, are the rows of two small products.
// The context is cut into spans at fixed positions. Each span is reduced on its own and the spans are merged
// in order, so the sums are the same however the prompt was chunked and whichever thread took a span.
#pragma once

#include "page_run.h"

constexpr int kSpanTokens = 256;
constexpr int kScoreStride = kSpanTokens + 32;  // so that queries do not crowd the same sets of the cache
constexpr int kRunsAhead = 2;                   // that are being fetched; even the shortest span has as many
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
      : op_(op), first_row_(first_row), rows_(rows), kv_head_(kv_head), group_(op.heads / op.kv_heads) {}

  int queries() const { return rows_ * group_; }
  int spans() const { return ceil_div(length(), kSpanTokens); }

  // Equal for tiles that have at least their first span in common.
  const Bf16* ancestor() const { return page_at(kSpanTokens - 1); }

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

  // Meanwhile, it begins to fetch the span that this thread is likely to take next.
  void reduce_span(const Input* staged, int span, Partials out, const QueryTile& next, int next_span) const {
    thread_local Scratch<float> score_scratch;
    thread_local Scratch<Input> weight_scratch;
    float* scores = score_scratch.get(queries() * kScoreStride);
    Input* weights = weight_scratch.get(queries() * kScoreStride);
    PageRun runs[4 * kSpanTokens / kRunTokens];
    const int count = list_runs(span, runs), tokens = tokens_in(span);
    next.list_runs(next_span, runs + 2 * count);
    const PageRun* run = runs;
    for (int first = 0; first < tokens; first += kRunTokens, ++run) {
      score_keys(staged, queries(), op_.head_dim, *run, std::min(kRunTokens, tokens - first), scores + first,
                 kScoreStride, run[kRunsAhead]);
    }
    for (int query = 0; query < queries(); ++query) {
      if (op_.skip_first && span == 0) scores[query * kScoreStride] = -kInfinity;
      soften(scores + query * kScoreStride, visible(query, span), tokens, weights + query * kScoreStride,
             out.from(query));
    }
    for (int first = 0; first < tokens; first += kRunTokens, ++run) {
      weigh_values<kScoreStride>(weights + first, queries(), op_.head_dim, *run,
                                 std::min(kRunTokens, tokens - first), out.data, out.stride(), first > 0,
                                 run[kRunsAhead]);
    }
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
  // The last page stands in past the end.
  const Bf16* page_at(int position) const {
    return page_of(op_, op_.rows[first_row_], kv_head_, std::min(position, length() - 1));
  }

  // Lists a span's runs of keys and then of values, and returns how many there are of each.
  int list_runs(int span, PageRun* runs) const {
    const int count = ceil_div(tokens_in(span), kRunTokens);
    for (int page = 0; page < count * kRunPages; ++page) {
      const Bf16* keys = page_at(span * kSpanTokens + page * kPageTokens);
      runs[page / kRunPages].pages[page % kRunPages] = keys;
      runs[count + page / kRunPages].pages[page % kRunPages] = keys + kPageTokens * op_.head_dim;
    }
    return count;
  }

  int tokens_in(int span) const { return std::min(kSpanTokens, length() - span * kSpanTokens); }

  int length() const { return op_.causal ? op_.rows[first_row_].position + rows_ : op_.rows.count; }

  int visible(int query, int span) const {
    const int seen = op_.causal ? op_.rows[first_row_].position + query / group_ + 1 : length();
    return std::clamp(seen - span * kSpanTokens, 0, kSpanTokens);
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

  const Attend& op_;
  int first_row_, rows_, kv_head_, group_;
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
