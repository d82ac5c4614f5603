// The ops that work a row at a time.
#include "device.cuh"

namespace fd::cuda {

static __global__ void layer_norm(LayerNorm op) {
  const float* input = op.input.row(blockIdx.x);
  const int width = op.input.width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += input[i];
  const float mean = reduce_block(sum, Sum()) / width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += (input[i] - mean) * (input[i] - mean);
  const float scale = rsqrtf(reduce_block(squares, Sum()) / width + op.epsilon);
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    op.out.row(blockIdx.x)[i] = (input[i] - mean) * scale * op.norm.data[i] + op.shift.data[i];
  }
}

void run(const LayerNorm& op, cudaStream_t stream) { launch(layer_norm, op.count, 256, stream, op); }

static __global__ void gate(Gate op) {
  const int row = blockIdx.x, i = blockIdx.y * blockDim.x + threadIdx.x;
  take_turn();
  if (i < op.values.width) op.values.row(row)[i] /= 1 + __expf(-op.gates.row(row)[i]);
}

void run(const Gate& op, cudaStream_t stream) {
  launch_early(gate, dim3(op.count, ceil_div(op.values.width, 256)), 256, 0, stream, op);
}

static __device__ float gelu(Gelu form, float x) {
  if (form == Gelu::kNone) return x;
  if (form == Gelu::kErf) return erf_gelu(x);
  return x / (1 + __expf(-x * (gelu_linear(form) + gelu_cubic(form) * x * x)));
}

static __global__ void add_bias(AddBias op) {
  float* values = op.values.row(blockIdx.x);
  for (int i = threadIdx.x; i < op.values.width; i += blockDim.x) {
    values[i] = gelu(op.gelu, values[i] + op.bias.data[i]);
  }
}

void run(const AddBias& op, cudaStream_t stream) { launch(add_bias, op.count, 256, stream, op); }

}  // namespace fd::cuda
