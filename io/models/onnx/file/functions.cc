#include "io/models/onnx/file/functions.h"

#include <algorithm>

#include "base/refusal.h"
#include "io/models/onnx/file/wire.h"

namespace flatgrad::importers::onnx_format {
namespace {

// Fields that libonnx 1.12 does not know.
constexpr int kNodeOverloadField = 8;
constexpr int kFunctionDefaultsField = 11;
constexpr int kFunctionOverloadField = 13;

std::string Overload(const google::protobuf::MessageLite& message, uint64_t number) {
  const std::vector<std::string> payloads = Payloads(message, number);
  return payloads.empty() ? "" : payloads.back();
}

}  // namespace

LocalFunctions::LocalFunctions(const onnx::ModelProto& model) {
  for (const onnx::FunctionProto& proto : model.functions()) {
    LocalFunction& function =
        functions_[{proto.domain(), proto.name()}][Overload(proto, kFunctionOverloadField)];
    Require(function.proto == nullptr, "function ", Quoted(proto.name()), " is defined twice");
    function.proto = &proto;
    for (const std::string& bytes : Payloads(proto, kFunctionDefaultsField)) {
      MergeInto(function.defaults.emplace_back(), bytes);
    }
  }
  std::map<const LocalFunction*, Extent> measured;
  if (!functions_.empty()) Measure(model.graph().node(), 0, measured);
}

const LocalFunction* LocalFunctions::CalledBy(const onnx::NodeProto& node) const {
  if (functions_.empty()) return nullptr;
  const auto named = functions_.find({node.domain(), node.op_type()});
  if (named == functions_.end()) return nullptr;
  const auto found = named->second.find(Overload(node, kNodeOverloadField));
  return found == named->second.end() ? nullptr : &found->second;
}

// What the calls among `nodes` add. The recursion ends at kMaxFunctionDepth.
LocalFunctions::Extent LocalFunctions::Measure(
    const NodeProtos& nodes, int depth, std::map<const LocalFunction*, Extent>& measured) const {
  Extent total;
  for (const onnx::NodeProto& node : nodes) {
    for (const onnx::AttributeProto& attribute : node.attribute()) {
      if (!attribute.has_g()) continue;
      const Extent inner =
          Measure(attribute.g().node(), std::min(depth + 1, kMaxFunctionDepth), measured);
      total.nodes += inner.nodes + attribute.g().node_size();
      total.depth = std::max(total.depth, inner.depth + 1);
    }
    const LocalFunction* function = CalledBy(node);
    if (function == nullptr) continue;
    if (depth < kMaxFunctionDepth && !measured.contains(function)) {
      const Extent inner = Measure(function->proto->node(), depth + 1, measured);
      measured[function] = {inner.nodes + function->proto->node_size(), inner.depth + 1};
    }
    if (depth == kMaxFunctionDepth || depth + measured[function].depth > kMaxFunctionDepth) {
      Refuse("function ", Quoted(node.op_type()), " calls itself, or calls nest deeper than the ",
             "limit of ", kMaxFunctionDepth);
    }
    total.nodes += measured[function].nodes;
    total.depth = std::max(total.depth, measured[function].depth);
    Require(total.nodes <= kMaxExpandedNodes, "its functions expand to more than the limit of ",
            kMaxExpandedNodes, " nodes");
  }
  return total;
}

}  // namespace flatgrad::importers::onnx_format
