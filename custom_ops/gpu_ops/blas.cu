// The product of many rows. cuBLASLt is column-major, so out = inputs x weight^T is its weight^T x inputs.
#include <cublasLt.h>

#include <map>
#include <tuple>

#include "product.cuh"

namespace fd::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasLtGetStatusString(status));
}

cublasLtHandle_t handle() {
  static cublasLtHandle_t made = nullptr;
  if (!made) check_blas(cublasLtCreate(&made));
  return made;
}

// Chosen once for each shape, and kept.
struct Plan {
  Plan(int rows, int outputs, int inputs, bool bf16_out) {
    const cublasOperation_t transpose = CUBLAS_OP_T;
    check_blas(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    check_blas(
        cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose));
    check_blas(cublasLtMatrixLayoutCreate(&weight, CUDA_R_16BF, inputs, outputs, inputs));
    check_blas(cublasLtMatrixLayoutCreate(&input, CUDA_R_16BF, inputs, rows, inputs));
    check_blas(cublasLtMatrixLayoutCreate(&out, bf16_out ? CUDA_R_16BF : CUDA_R_32F, outputs, rows, outputs));

    cublasLtMatmulPreference_t wishes;
    const uint32_t fp32_sums = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    check_blas(cublasLtMatmulPreferenceCreate(&wishes));
    check_blas(cublasLtMatmulPreferenceSetAttribute(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                    &kWorkspaceBytes, sizeof kWorkspaceBytes));
    check_blas(cublasLtMatmulPreferenceSetAttribute(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                    &fp32_sums, sizeof fp32_sums));
    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle(), product, weight, input, out, out, wishes, 1, &choice,
                                              &found));
    check_blas(cublasLtMatmulPreferenceDestroy(wishes));
    require(found > 0, "cuBLASLt", "has no kernel for this shape");
  }

  cublasLtMatmulDesc_t product;
  cublasLtMatrixLayout_t weight, input, out;
  cublasLtMatmulHeuristicResult_t choice;
};

}  // namespace

void multiply_many(const Bf16* inputs, int rows, const Matrix& weight, void* out, bool bf16_out, bool add,
                   cudaStream_t stream) {
  static std::map<std::tuple<int, int, int, bool>, Plan> plans;
  static Scratch<char> workspace;
  const Plan& plan = plans
                         .try_emplace({rows, weight.outputs, weight.stride, bf16_out}, rows, weight.outputs,
                                      weight.stride, bf16_out)
                         .first->second;
  const float one = 1, keep = add;
  check_blas(cublasLtMatmul(handle(), plan.product, &one, weight.data, plan.weight, inputs, plan.input, &keep,
                            out, plan.out, out, plan.out, &plan.choice.algo, workspace.get(kWorkspaceBytes),
                            kWorkspaceBytes, stream));
}

}  // namespace fd::cuda
