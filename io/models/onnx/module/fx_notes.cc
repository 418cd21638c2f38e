#include "io/models/onnx/module/fx_notes.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "io/models/onnx/file/properties.h"
#include "io/models/onnx/module/layers.h"

namespace flatgrad::importers::onnx_format {
namespace {

// A longer call joins hundreds of tensors, and is no layer.
constexpr size_t kMaxCallBytes = 16 << 10;

// What follows the first `opening`, up to any of the characters `ends`; or "".
absl::string_view After(absl::string_view text, absl::string_view opening, absl::string_view ends) {
  const size_t start = text.find(opening);
  if (start == absl::string_view::npos) return "";
  text.remove_prefix(start + opening.size());
  return text.substr(0, text.find_first_of(ends));
}

// The items of a Python list of strings.
std::vector<std::string> ListIn(absl::string_view text) {
  std::vector<std::string> items;
  bool is_inside = false;
  for (const absl::string_view part : absl::StrSplit(text, '\'')) {
    if (is_inside && part.size() <= kMaxPathBytes) items.emplace_back(part);
    is_inside = !is_inside;
  }
  return items;
}

}  // namespace

std::string InnermostScope(absl::string_view name_scopes) {
  const std::vector<std::string> path = ListIn(name_scopes);
  return path.size() > 1 ? path[path.size() - 2] : "";
}

std::vector<std::string> FxCall::Tensors() const {
  std::vector<std::string> tensors;
  for (const Argument& argument : arguments) {
    if (!argument.tensor.empty()) tensors.push_back(argument.tensor);
  }
  return tensors;
}

FxNotes::FxNotes(ModelEditor& editor) {
  ReadList(PropertiesOf(editor.graph())["pkg.torch.export.ExportedProgram.graph_signature"]);
  if (empty()) return;
  for (const std::string& name : order) {
    if (!editor.IsInitializer(name)) unseen.insert(name);
  }
  for (const onnx::ValueInfoProto& info : editor.graph().value_info()) {
    if (!editor.Floats(info.name()) || listed.contains(info.name())) continue;
    const std::string list = PropertiesOf(info)["pkg.onnxscript.optimizer.folded_from"];
    if (list.empty()) continue;
    for (const std::string& name : folded_from[info.name()] = ListIn(list)) unseen.erase(name);
  }
  for (const onnx::NodeProto* node : editor.Nodes()) {
    Properties properties = PropertiesOf(*node);
    const std::string text = properties["pkg.torch.onnx.fx_node"];
    if (text.empty() || text.size() > kMaxCallBytes) continue;
    const FxCall& call = calls[node] = ReadCall(text, properties["pkg.torch.onnx.name_scopes"]);
    for (const std::string& name : call.Tensors()) unseen.erase(name);
  }
}

// A line for each, such as "b_bn_running_var: BUFFER target='bn.running_var' persistent=True".
void FxNotes::ReadList(absl::string_view text) {
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    // Older releases wrote the list as one Python expression, which is not read.
    if (absl::StrContains(line, "InputSpec(")) return;
    has_list_ |= !line.empty();
    const std::string name(After(line, " target='", "'"));
    if (name.empty() || name.size() > kMaxPathBytes || listed.contains(name)) continue;
    const bool is_parameter = absl::StrContains(line, ": PARAMETER ");
    listed[name] = {is_parameter, is_parameter || absl::EndsWith(line, "persistent=True")};
    order.push_back(name);
    by_placeholder_[line.substr(0, line.find(':'))] = name;
  }
}

// "%linear : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args = (%x,
// %p_fc_weight), kwargs = {})", and "['', 'fc', 'linear']".
FxCall FxNotes::ReadCall(absl::string_view text, absl::string_view scopes) const {
  FxCall call{std::string(After(text, "%", " ")), std::string(After(text, "aten.", ".]"))};
  call.scope = InnermostScope(scopes);
  const absl::string_view arguments = After(text, "(args = (", "");
  for (const absl::string_view word : absl::StrSplit(arguments, ", ")) {
    call.words.emplace_back(word.substr(0, word.find(')')));
    const std::string name(After(word, "%", ",])}"));
    if (name.empty()) continue;
    const auto tensor = by_placeholder_.find(name);
    call.arguments.push_back(tensor == by_placeholder_.end()
                                 ? FxCall::Argument{name, ""}
                                 : FxCall::Argument{"", tensor->second});
  }
  return call;
}

const FxCall* FxNotes::CallOf(const onnx::NodeProto& node) const {
  const auto found = calls.find(&node);
  return found == calls.end() ? nullptr : &found->second;
}

std::vector<std::string> FxNotes::SourcesOf(const std::string& name) const {
  if (listed.contains(name)) return {name};
  const auto found = folded_from.find(name);
  std::vector<std::string> sources =
      found == folded_from.end() ? std::vector<std::string>() : found->second;
  std::erase_if(sources, [&](const std::string& source) { return !listed.contains(source); });
  return sources;
}

}  // namespace flatgrad::importers::onnx_format
