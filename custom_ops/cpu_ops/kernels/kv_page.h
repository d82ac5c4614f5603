// The CPU's cache layout. A block is [kv head][page], and a page holds 16 tokens as the weights of
// attention's two products:
//
//   | keys: [pair of dimensions][token][2] | values: [pair of tokens][dimension][2] |
#pragma once

constexpr int kPageTokens = 16;

// The keys of the page that holds `position` of this row's sequence; its values follow.
FD_INLINE Bf16* page_of(const PagedAttention& op, const Row& row, int kv_head, int position) {
  const int block = op.blocks[row.first_block + position / op.block_size];
  const int first_token = kv_head * op.block_size + position % op.block_size / kPageTokens * kPageTokens;
  return op.cache.row(block) + int64_t(2) * first_token * op.head_dim;
}
