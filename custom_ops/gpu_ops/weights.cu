// Weights onto the device, and the embedding out of one.
#include "product.cuh"

namespace fd::cuda {

int64_t run(const Pack& op, cudaStream_t stream) {
  const int outputs = op.outputs();
  const size_t width = op.inputs * sizeof(Bf16), pitch = padded(op.inputs) * sizeof(Bf16);
  const int64_t bytes = outputs * pitch;
  if (op.packed.width < bytes) return bytes;
  check(cudaMemsetAsync(op.packed.data, 0, bytes, stream));
  for (int first = 0, end = 1; first < outputs; first = end++) {
    if (!op.row(first)) continue;
    while (end < outputs && op.row(end) == op.row(end - 1) + op.inputs) ++end;
    check(cudaMemcpy2DAsync(op.packed.data + first * pitch, pitch, op.row(first), width, width, end - first,
                            cudaMemcpyHostToDevice, stream));
  }
  check(cudaStreamSynchronize(stream));
  return bytes;
}

static __global__ void embed(Embed op, Matrix table) {
  const Bf16* from = table.row(op.rows[blockIdx.x].token);
  for (int i = threadIdx.x; i < op.hidden.width; i += blockDim.x)
    op.hidden.row(blockIdx.x)[i] = widen(from[i]);
}

void run(const Embed& op, cudaStream_t stream) {
  launch(embed, op.rows.count, 256, stream, op, Matrix(op.embedding));
}

}  // namespace fd::cuda
