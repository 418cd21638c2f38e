#include "io/models/onnx/module/origins.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "io/models/onnx/file/properties.h"
#include "io/models/onnx/module/fx_notes.h"
#include "io/models/onnx/module/scopes.h"

namespace flatgrad::importers::onnx_format {
namespace {

struct StackFrame {
  absl::string_view file;
  absl::string_view line;
  absl::string_view code;
};
using CallStack = std::vector<StackFrame>;  // The innermost first.

absl::string_view DigitsAtStart(absl::string_view text) {
  return text.substr(0, text.find_first_not_of("0123456789"));
}

bool PathHas(absl::string_view file, absl::string_view part) {
  const auto same = [](char a, char b) { return (a == '\\' ? '/' : a) == b; };
  return !std::ranges::search(file, part, same).empty();
}

// A user's own folder may be called "torch" too. Tracing also runs code that PyTorch has written.
bool IsInsideTorch(const StackFrame& frame) {
  constexpr const char* kSigns[] = {"-packages/torch/",     "/torch/nn/",     "/torch/_",
                                    "/torch/fx/",           "/torch/utils/",  "/torch/autograd/",
                                    "/torch/functional.py", "<eval_with_key>"};
  return std::ranges::any_of(kSigns, [&](const char* sign) { return PathHas(frame.file, sign); });
}

bool IsMark(absl::string_view line) {
  line = absl::StripSuffix(line, " <--- HERE");
  return !line.empty() && line.find_first_not_of('~') == absl::string_view::npos;
}

// As Python prints it, the outermost first: `File "net.py", line 12, in forward`, and then the
// code. TorchScript prints several lines of a scripted function, and underlines some.
CallStack ReadTraceback(absl::string_view text) {
  constexpr absl::string_view kAfterFile = "\", line ";
  CallStack stack;
  absl::string_view above;
  bool is_marked = false;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    line = absl::StripAsciiWhitespace(line);
    const size_t end = line.rfind(kAfterFile);
    if (end != absl::string_view::npos && absl::StartsWith(line, "File \"")) {
      const absl::string_view number = DigitsAtStart(line.substr(end + kAfterFile.size()));
      if (!number.empty())
        stack.push_back({absl::StripPrefix(line.substr(0, end), "File \""), number});
    } else if (!stack.empty() && !is_marked && IsMark(line)) {
      stack.back().code = above;
      is_marked = true;
    } else if (!stack.empty() && stack.back().code.empty()) {
      stack.back().code = line;
    }
    above = line;
  }
  std::ranges::reverse(stack);
  return stack;
}

// As the tracer prints it: "net.py(12): forward". What lies beyond the tracer only calls for the
// export.
CallStack ReadTracedStack(absl::string_view text) {
  CallStack stack;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const absl::string_view place = line.substr(0, line.rfind("): "));
    const size_t open = place.rfind('(');
    if (place == line || open == absl::string_view::npos) break;
    const StackFrame frame{place.substr(0, open), place.substr(open + 1)};
    if (frame.line.empty() || DigitsAtStart(frame.line) != frame.line) break;
    if (PathHas(frame.file, "/torch/jit/")) break;
    stack.push_back(frame);
  }
  return stack;
}

}  // namespace

std::string NodeOrigins::ModuleInName(const onnx::NodeProto& node) const {
  if (absl::StartsWith(node.name(), "/")) return DottedScopeOf(node);
  if (!from_tensorflow_) return "";
  std::vector<std::string> layers = absl::StrSplit(ScopeOf(node), '/', absl::SkipEmpty());
  std::erase_if(layers, [](const std::string& layer) {
    return absl::StrContains(layer, "PartitionedCall");  // A tf.function, and no layer.
  });
  return absl::StrJoin(layers, ".");
}

std::shared_ptr<const Origin> NodeOrigins::Of(const onnx::NodeProto& node) {
  const Properties properties = PropertiesOf(node);
  const auto property = [&](absl::string_view key) {
    const auto found = properties.find(key);
    return found == properties.end() ? absl::string_view() : found->second;
  };
  if (auto own =
          MakeOrigin(property(kModuleKey), property(kSourceKey), property(kCodeKey), latest_))
    return latest_ = std::move(own);
  std::string module = InnermostScope(property("pkg.torch.onnx.name_scopes"));
  if (module.empty()) module = ModuleInName(node);
  CallStack stack = ReadTraceback(property("pkg.torch.onnx.stack_trace"));
  if (stack.empty()) stack = ReadTracedStack(node.doc_string());
  if (stack.empty()) stack = ReadTraceback(node.doc_string());
  if (stack.empty()) return latest_ = MakeOrigin(module, "", "", latest_);
  const auto own = std::ranges::find_if_not(stack, IsInsideTorch);
  const StackFrame& frame = own == stack.end() ? stack.front() : *own;
  return latest_ =
             MakeOrigin(module, absl::StrCat(frame.file, ":", frame.line), frame.code, latest_);
}

}  // namespace flatgrad::importers::onnx_format
