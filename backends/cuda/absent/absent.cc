// What stands in for the back end in a build that has none.
#include "runtime/compile/backend.h"

namespace flatgrad::runtime {

const Backend& CudaBackend(std::optional<int> /*index*/, Precision /*precision*/) {
  RefuseWith(absl::StatusCode::kUnimplemented,
             "this flatgrad was built without CUDA's headers, and so cannot use a GPU. Install the "
             "CUDA toolkit and cuDNN, set CUDA_HOME if they are not in /usr/local/cuda, and build "
             "it again.");
}

void AddCudaFolder(std::string /*folder*/) {}

}  // namespace flatgrad::runtime
