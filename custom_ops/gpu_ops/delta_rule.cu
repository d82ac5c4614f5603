// The gated delta rule and its convolution.
#include "device.cuh"

namespace fd::cuda {

void run(const DeltaRule&, cudaStream_t) { throw std::invalid_argument("is not implemented on a GPU"); }

}  // namespace fd::cuda
