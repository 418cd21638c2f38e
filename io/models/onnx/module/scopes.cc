#include "io/models/onnx/module/scopes.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "io/models/onnx/module/copies.h"
#include "io/models/onnx/module/layers.h"
#include "runtime/transform/weights/module_path.h"

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::NodeProto;
using Parts = std::vector<std::string>;

constexpr size_t kComparedBytes = 256;  // Enough to tell two layers' weights apart.
constexpr size_t kMaxDepth = 32;        // Of modules inside modules.

Parts PathOf(const NodeProto& node) {
  const Parts path = runtime::ModulePathOf(ScopeOf(node) + "/");
  return path.size() <= kMaxDepth ? path : Parts();
}

std::string Dotted(const Parts& parts, size_t count) {
  return absl::StrJoin(parts.begin(), parts.begin() + count, ".");
}

// For each part of `path`, how many parts of the tensor's name lead up to it. Empty unless the name
// has them all, in order.
std::vector<size_t> FindPath(const Parts& path, const Parts& name) {
  std::vector<size_t> ends;
  for (size_t at = 0; at + 1 < name.size() && ends.size() < path.size(); ++at) {
    const std::string& part = path[ends.size()];
    if (name[at] == part || name[at] == Unnumbered(part)) ends.push_back(at + 1);
  }
  return ends.size() == path.size() ? ends : std::vector<size_t>();
}

}  // namespace

std::string ScopeOf(const NodeProto& node) {
  const size_t slash = node.name().rfind('/');
  return slash > kMaxPathBytes ? "" : node.name().substr(0, slash);
}

std::string DottedScopeOf(const NodeProto& node) { return absl::StrJoin(PathOf(node), "."); }

Scopes::Scopes(ModelEditor& editor) {
  // By the unnumbered path and the first elements of a renamed tensor, the first path that read
  // them.
  absl::flat_hash_map<std::pair<std::string, std::string>, std::string> first_calls;
  std::vector<std::pair<std::string, const NodeProto*>> repeats;
  absl::flat_hash_map<std::string, const NodeProto*> nodes;
  for (const NodeProto* node : editor.Nodes()) {
    for (const std::string& input : node->input()) {
      const Tensor data = editor.Floats(input);
      const Parts path = data && input.size() <= kMaxPathBytes ? PathOf(*node) : Parts();
      if (path.empty()) continue;
      const std::string dotted = Dotted(path, path.size());
      if (!IsMadeUp(input)) {
        const Parts name = absl::StrSplit(input, '.');
        const std::vector<size_t> ends = FindPath(path, name);
        for (size_t depth = 0; depth < ends.size(); ++depth) {
          modules_.try_emplace(Dotted(path, depth + 1), Dotted(name, ends[depth]));
        }
      } else if (!IsFilled(data) || data.rank() != 2 || !IsRecurrent(*node)) {
        Parts plain;
        for (const std::string& part : path) plain.emplace_back(Unnumbered(part));
        const auto [first, added] = first_calls.try_emplace(
            {Dotted(plain, plain.size()), std::string(BytesOf(data).substr(0, kComparedBytes))},
            dotted);
        nodes.try_emplace(dotted, node);
        if (!added && first->second == first->first.first && first->second != dotted) {
          repeats.emplace_back(dotted, nodes[first->second]);
        }
      }
    }
  }
  for (const auto& [path, first] : repeats) modules_.try_emplace(path, ModuleOf(*first));
}

std::string Scopes::ModuleOf(const NodeProto& node) const {
  const Parts path = PathOf(node);
  std::string module;
  for (size_t depth = 0; depth < path.size(); ++depth) {
    const auto known = modules_.find(Dotted(path, depth + 1));
    module = known == modules_.end() ? MemberName(module, path[depth]) : known->second;
  }
  return module;
}

bool Scopes::Owns(const NodeProto& node, absl::string_view tensor) {
  const Parts path = PathOf(node);
  return path.empty() || !FindPath(path, absl::StrSplit(tensor, '.')).empty();
}

}  // namespace flatgrad::importers::onnx_format
