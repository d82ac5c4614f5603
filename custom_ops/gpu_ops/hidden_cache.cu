// The hidden states that an MTP head drafts from.
#include "device.cuh"

namespace fd::cuda {

static __global__ void keep_hidden(KeepHidden op) {
  const float* hidden = op.hidden.row(blockIdx.x);
  const int width = op.hidden.width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += hidden[i] * hidden[i];
  const float scale = rsqrtf(reduce_block(squares, Sum()) / width + op.epsilon);
  Bf16* cached = op.cached(op.rows[blockIdx.x], op.rows[blockIdx.x].position);
  for (int i = threadIdx.x; i < width; i += blockDim.x)
    cached[i] = narrow(hidden[i] * scale * op.norm.data[i]);
}

void run(const KeepHidden& op, cudaStream_t stream) { launch(keep_hidden, op.rows.count, 256, stream, op); }

static __global__ void recall_hidden(RecallHidden op) {
  const Row row = op.rows[blockIdx.x];
  const Bf16* cached = row.position ? op.cached(row, row.position - 1) : nullptr;
  for (int i = threadIdx.x; i < op.hidden.width; i += blockDim.x) {
    op.hidden.row(blockIdx.x)[i] = cached ? widen(cached[i]) : 0;
  }
}

void run(const RecallHidden& op, cudaStream_t stream) {
  launch(recall_hidden, op.rows.count, 256, stream, op);
}

}  // namespace fd::cuda
