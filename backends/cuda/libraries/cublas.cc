// cuBLASLt is column-major, where a row-major matrix is its own transpose. So it is asked for
// result' = b' a', and the bias then runs down its columns, as its epilogue wants.
#include "backends/cuda/libraries/cublas.h"

#include <cublasLt.h>

#include "base/refusal.h"

namespace flatgrad::cuda {
namespace {

// With none, a deep product of a small result is up to ten times slower.
constexpr uint64_t kWorkspaceBytes = 32 << 20;
constexpr uint32_t kResultAlignment = 16;

struct CublasCalls {
  SharedLibrary library;
  // NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.
  FLATGRAD_CALL(cublasLtGetStatusName);
  FLATGRAD_CALL(cublasLtCreate);
  FLATGRAD_CALL(cublasLtMatmulDescCreate);
  FLATGRAD_CALL(cublasLtMatmulDescSetAttribute);
  FLATGRAD_CALL(cublasLtMatmulDescDestroy);
  FLATGRAD_CALL(cublasLtMatrixLayoutCreate);
  FLATGRAD_CALL(cublasLtMatrixLayoutSetAttribute);
  FLATGRAD_CALL(cublasLtMatrixLayoutDestroy);
  FLATGRAD_CALL(cublasLtMatmulPreferenceCreate);
  FLATGRAD_CALL(cublasLtMatmulPreferenceSetAttribute);
  FLATGRAD_CALL(cublasLtMatmulPreferenceDestroy);
  FLATGRAD_CALL(cublasLtMatmulAlgoGetHeuristic);
  FLATGRAD_CALL(cublasLtMatmul);
  // NOLINTEND(readability-identifier-naming)
};

const CublasCalls& Cublas() {
  static const auto& calls = *new CublasCalls{SharedLibrary::OfToolkit("libcublasLt")};
  return calls;
}

void Must(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  RefuseWith(status == CUBLAS_STATUS_ALLOC_FAILED ? absl::StatusCode::kResourceExhausted
                                                  : absl::StatusCode::kInternal,
             absl::StrCat("cuBLASLt failed with ", Cublas().cublasLtGetStatusName(status), "."));
}

// The value's size must be exactly the attribute's.
void Set(auto setter, const auto& descriptor, auto attribute, auto value) {
  Must(setter(descriptor.get(), attribute, static_cast<const void*>(&value), sizeof value));
}

// Under the lock of Remembered.
cublasLtHandle_t HandleOf(const Gpu& gpu) {
  static auto& handles = *new std::map<const Gpu*, cublasLtHandle_t>;
  cublasLtHandle_t& handle = handles[&gpu];
  if (handle == nullptr) Must(Cublas().cublasLtCreate(&handle));
  return handle;
}

using MatrixLayout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

MatrixLayout LayoutOf(const ProductSpec::Operand& matrix, int64_t rows, int64_t columns,
                      DType dtype, int64_t batch) {
  if (matrix.transposed) std::swap(rows, columns);
  const cudaDataType type = dtype == kFloat64   ? CUDA_R_64F
                            : dtype == kFloat32 ? CUDA_R_32F
                                                : CUDA_R_16BF;
  cublasLtMatrixLayout_t made = nullptr;
  Must(Cublas().cublasLtMatrixLayoutCreate(&made, type, columns, rows, matrix.leading));
  MatrixLayout layout(made, Cublas().cublasLtMatrixLayoutDestroy);
  const auto setter = Cublas().cublasLtMatrixLayoutSetAttribute;
  Set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  Set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return layout;
}

class PlannedProduct {
 public:
  PlannedProduct(const Gpu& gpu, const ProductSpec& spec)
      : spec_(spec),
        handle_(HandleOf(gpu)),
        a_(LayoutOf(spec.a, spec.m, spec.k, spec.operands, spec.batch)),
        b_(LayoutOf(spec.b, spec.k, spec.n, spec.operands, spec.batch)),
        result_(
            LayoutOf({false, spec.n, spec.m * spec.n}, spec.m, spec.n, spec.result, spec.batch)) {
    const cublasComputeType_t compute = is_wide()   ? CUBLAS_COMPUTE_64F
                                        : spec.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                    : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t made = nullptr;
    Must(Cublas().cublasLtMatmulDescCreate(&made, compute, is_wide() ? CUDA_R_64F : CUDA_R_32F));
    operation_.reset(made, Cublas().cublasLtMatmulDescDestroy);
    Describe(CUBLASLT_MATMUL_DESC_TRANSA, spec.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    Describe(CUBLASLT_MATMUL_DESC_TRANSB, spec.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (spec.bias || spec.relu) {
      Describe(CUBLASLT_MATMUL_DESC_EPILOGUE, !spec.relu  ? CUBLASLT_EPILOGUE_BIAS
                                              : spec.bias ? CUBLASLT_EPILOGUE_RELU_BIAS
                                                          : CUBLASLT_EPILOGUE_RELU);
    }
    // The heuristic takes the bias's alignment from its address.
    if (spec.bias) Describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t{kResultAlignment});
  }

  // The bytes of workspace that the algorithm needs, if there is one.
  std::optional<int64_t> Choose() {
    cublasLtMatmulPreference_t made = nullptr;
    Must(Cublas().cublasLtMatmulPreferenceCreate(&made));
    const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> preference(
        made, Cublas().cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      Set(Cublas().cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, spec_.b.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, spec_.a.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, kResultAlignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, kResultAlignment);
    // The other schemes add the parts of a long sum in the result's memory.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    int found = 0;
    const cublasStatus_t status = Cublas().cublasLtMatmulAlgoGetHeuristic(
        handle_, operation_.get(), b_.get(), a_.get(), result_.get(), result_.get(), made, 1,
        &choice_, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) return std::nullopt;
    return static_cast<int64_t>(choice_.workspaceSize);
  }

  void Enqueue(absl::Span<std::byte* const> addresses, CUstream stream) {
    const std::lock_guard lock(mutex_);
    if (spec_.bias) Describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, static_cast<void*>(addresses[3]));
    const double wide[] = {spec_.scale, spec_.addend ? 1.0 : 0.0};
    const float narrow[] = {static_cast<float>(wide[0]), static_cast<float>(wide[1])};
    const auto factor = [&](int which) {
      return is_wide() ? static_cast<const void*>(&wide[which]) : &narrow[which];
    };
    Must(Cublas().cublasLtMatmul(handle_, operation_.get(), factor(0), addresses[1], b_.get(),
                                 addresses[0], a_.get(), factor(1),
                                 addresses[!spec_.addend ? 2
                                           : spec_.bias  ? 4
                                                         : 3],
                                 result_.get(), addresses[2], result_.get(), &choice_.algo,
                                 choice_.workspaceSize > 0 ? addresses.back() : nullptr,
                                 choice_.workspaceSize, stream));
  }

 private:
  bool is_wide() const { return spec_.result == kFloat64; }
  void Describe(cublasLtMatmulDescAttributes_t attribute, auto value) {
    Set(Cublas().cublasLtMatmulDescSetAttribute, operation_, attribute, value);
  }

  const ProductSpec spec_;
  cublasLtHandle_t handle_;
  const MatrixLayout a_;
  const MatrixLayout b_;
  const MatrixLayout result_;
  std::mutex mutex_;  // The operation holds the bias's address.
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

std::optional<LibraryPlan> Plan(const Gpu& gpu, const ProductSpec& spec) {
  if (std::max({spec.batch, spec.m, spec.n, spec.k, spec.a.leading, spec.b.leading}) > INT32_MAX) {
    return std::nullopt;
  }
  const auto product = std::make_shared<PlannedProduct>(gpu, spec);
  const std::optional<int64_t> workspace_bytes = product->Choose();
  if (!workspace_bytes) return std::nullopt;
  return LibraryPlan{*workspace_bytes, std::bind_front(&PlannedProduct::Enqueue, product)};
}

}  // namespace

std::optional<LibraryPlan> PlanProduct(const Gpu& gpu, const ProductSpec& spec) {
  return Remembered(gpu, spec, Plan);
}

}  // namespace flatgrad::cuda
