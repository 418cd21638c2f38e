// A model's local functions, which the reader writes out at each call.
#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <string>
#include <vector>

namespace flatgrad::importers::onnx_format {

inline constexpr int kMaxFunctionDepth = 64;
inline constexpr int64_t kMaxExpandedNodes = 1'000'000;

using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

struct LocalFunction {
  const onnx::FunctionProto* proto = nullptr;
  std::vector<onnx::AttributeProto> defaults;
};

class LocalFunctions {
 public:
  // Refuses recursion, and calls that nest or expand past the limits. `model` must outlive this.
  explicit LocalFunctions(const onnx::ModelProto& model);

  // Null if the node calls none of them.
  const LocalFunction* CalledBy(const onnx::NodeProto& node) const;

 private:
  struct Extent {
    int64_t nodes = 0;
    int depth = 0;
  };
  Extent Measure(const NodeProtos& nodes, int depth,
                 std::map<const LocalFunction*, Extent>& measured) const;

  // By domain and name, then by overload.
  std::map<std::pair<std::string, std::string>, std::map<std::string, LocalFunction>> functions_;
};

}  // namespace flatgrad::importers::onnx_format
