#include "ops/primitives/primitive.h"

#include "graph/scalar.h"

namespace flatgrad::ops {

Types TypesOf(absl::Span<const Tensor> tensors) {
  Types types;
  for (const Tensor& tensor : tensors) types.push_back(tensor.type());
  return types;
}

void RunControl::RefuseIfCancelled() const {
  // Relaxed: the flag publishes nothing.
  if (cancelled != nullptr && cancelled->load(std::memory_order_relaxed)) {
    RefuseWith(absl::StatusCode::kCancelled, "the run was cancelled");
  }
}

double Arrays::Get(int64_t which, int64_t index) const {
  return VisitDType(input_types[which].dtype,
                    [&]<typename T>(T) { return ConvertScalar<double>(input<T>(which)[index]); });
}

void Arrays::Set(int64_t which, int64_t index, double value) const {
  VisitDType(output_types[which].dtype,
             [&]<typename T>(T) { output<T>(which)[index] = ConvertScalar<T>(value); });
}

}  // namespace flatgrad::ops
