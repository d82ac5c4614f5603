// Each row's RoPE angles, which every layer shares.
#include "device.cuh"

namespace fd::cuda {

static __global__ void make_rotation(Rotation op) {
  float* cosines = op.rotation.row(blockIdx.x);
  for (int i = threadIdx.x; i < op.frequencies.width; i += blockDim.x) {
    float sine, cosine;
    sincosf(op.angle(blockIdx.x, i), &sine, &cosine);
    cosines[i] = op.length(i) * cosine, cosines[op.frequencies.width + i] = op.length(i) * sine;
  }
}

void run(const Rotation& op, cudaStream_t stream) { launch(make_rotation, op.rows.count, 64, stream, op); }

}  // namespace fd::cuda
