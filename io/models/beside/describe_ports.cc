#include "io/models/beside/describe_ports.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "io/files/bounded_json.h"
#include "io/files/input_file.h"
#include "runtime/transform/signature/from_nodes.h"

namespace flatgrad {
namespace {

constexpr char kConfig[] = "config.json";

// The "id2label" of a transformers model, or the "label_names" of a timm one. So common a name may
// be another program's, so a file that holds neither is no error.
std::vector<std::string> ClassesInConfig(const std::string& path) {
  const SharedBytes bytes = ReadFile(path);
  const nlohmann::json config = ParseBoundedJson(absl::StripPrefix(bytes.view, "\xEF\xBB\xBF"));
  const char* field = config.contains("id2label") ? "id2label" : "label_names";
  if (!config.contains(field)) return {};
  const nlohmann::json& listed = config[field];
  std::vector<std::string> classes;
  bool are_placeholders = true;  // As transformers names classes that it knows nothing of.
  for (size_t index = 0; index < listed.size(); ++index) {
    const std::string number = absl::StrCat(index);
    if (!listed.is_array() && !listed.contains(number)) return {};
    const nlohmann::json& name = listed.is_array() ? listed[index] : listed[number];
    if (!name.is_string() && !name.is_number_integer()) return {};
    classes.push_back(name.is_string() ? name.get<std::string>() : name.dump());
    are_placeholders &= classes.back() == "LABEL_" + number;
  }
  return are_placeholders ? std::vector<std::string>() : classes;
}

}  // namespace

void DescribePorts(Graph& graph, const std::string& folder) {
  DescribeFromNodes(graph);
  const std::filesystem::path path = std::filesystem::path(folder) / kConfig;
  std::error_code error;
  if (folder.empty() || !graph.metadata.contains(metadata::kImportedFrom) ||
      !std::filesystem::is_regular_file(path, error)) {
    return;
  }
  const auto classes = Guarded([&] { return ClassesInConfig(path); });
  if (!classes.ok() || classes->empty()) return;
  // They are the classes of the first output whose last layer is the file's own, and has as many.
  // Where that layer is hidden, transformers' name for the output decides.
  for (const ValueId value : graph.outputs) {
    OutputMeaning& output = graph.EditSignature().ports.outputs[graph.NameOf(value)];
    const auto& count = output.class_count;
    if (count ? !count->from_nodes || count->value != std::ssize(*classes)
              : graph.NameOf(value) != "logits") {
      continue;
    }
    if (!output.classes) output.classes = {*classes, {Authority::kFile, kConfig}};
    return DescribeFromNodes(graph);
  }
}

}  // namespace flatgrad
