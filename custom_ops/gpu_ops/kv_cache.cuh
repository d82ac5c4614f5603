// The GPU's cache layout. A block is [kv head][keys, values][token][dimension].
#pragma once

#include "device.cuh"

namespace fd::cuda {

constexpr int kMostGroup = 64;

inline void require_supported(const PagedAttention& op) {
  require(op.heads / op.kv_heads <= kMostGroup, "a group", "of over 64 heads is not implemented on the GPU");
}

__device__ __forceinline__ Bf16* key_of(const PagedAttention& op, int first_block, int kv_head,
                                        int position) {
  const int block = op.blocks[first_block + position / op.block_size];
  return op.cache.row(block) + (2 * kv_head * op.block_size + position % op.block_size) * op.head_dim;
}

__device__ __forceinline__ int key_to_value(const PagedAttention& op) { return op.block_size * op.head_dim; }

}  // namespace fd::cuda
