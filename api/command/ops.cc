#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "api/command/command.h"
#include "base/spelling.h"
#include "io/models/onnx/reader.h"
#include "io/models/samediff/reader.h"
#include "io/models/tflite/reader.h"
#include "ops/language/registry.h"
#include "ops/language/signature.h"
#include "ops/vocabulary/control_ops.h"

namespace flatgrad::api {
namespace {

using ops::Op;
using Families = std::map<absl::string_view, std::vector<const Op*>>;

Families PublicOps() {
  const ops::OpRegistry& registry = ops::BuiltinOps();
  Families families;
  for (size_t index = 0; index < registry.ops().size(); ++index) {
    const Op& op = registry.ops()[index];
    if (!op.internal) families[registry.FamilyOf(index)].push_back(&op);
  }
  for (const Op& op : runtime::ControlOps().ops()) families["control"].push_back(&op);
  for (auto& [family, members] : families) std::ranges::sort(members, {}, &Op::name);
  return families;
}

const Op& FindOp(const std::string& name) {
  const std::optional<ops::OpUse> use = runtime::ControlOps().Resolve(name);
  if (!use) {
    Refuse("no op is named ", Quoted(name), ".",
           DidYouMean(name, runtime::ControlOps().PublicNames()), " `flatgrad ops` lists them.");
  }
  return *use->op;
}

std::string Signature(const Op& op) {
  return absl::StrCat(op.name, "(", ops::DescribePorts(op.inputs), ") -> ",
                      ops::DescribePorts(op.outputs));
}

// "axis=-1", or "shape (a list of integers, optional)". `quote` goes around what is typed.
std::string DescribeAttrs(const Op& op, absl::string_view quote) {
  return absl::StrJoin(op.attrs, ", ", [&](std::string* out, const ops::AttrSpec& spec) {
    if (spec.default_value) {
      absl::StrAppend(out, quote, spec.name, "=", spec.default_value->ToString(), quote);
    } else {
      absl::StrAppend(out, quote, spec.name, quote, " (", NameOf(spec.type),
                      spec.required ? ")" : ", optional)");
    }
  });
}

// The words in indented lines of at most 100 columns.
std::string Wrapped(const std::vector<std::string>& words) {
  constexpr size_t kLineWidth = 100;
  std::string text;
  std::string line = " ";
  for (const std::string& word : words) {
    if (line.size() + 1 + word.size() > kLineWidth) text += std::exchange(line, " ") + "\n";
    absl::StrAppend(&line, " ", word);
  }
  return text + line + "\n";
}

std::string Overview(const Families& families) {
  std::string text;
  for (const auto& [family, members] : families) {
    std::vector<std::string> names;
    for (const Op* op : members) names.push_back(op->name);
    absl::StrAppend(&text, family, "\n", Wrapped(names));
  }
  return text + "\n`flatgrad ops NAME` describes one.\n";
}

std::string Details(const Op& op) {
  std::string text = absl::StrCat(Signature(op), "\n", Wrapped(absl::StrSplit(op.doc, ' ')),
                                  "dtypes      ", ops::DescribeDTypes(op.dtypes), "\n");
  if (!op.attrs.empty()) absl::StrAppend(&text, "attributes  ", DescribeAttrs(op, ""), "\n");
  if (!op.synonyms.empty()) {
    absl::StrAppend(&text, "synonyms    ", absl::StrJoin(op.synonyms, ", "), "\n");
  }
  return absl::StrCat(text, "partner     ", op.no_gradient ? "none" : op.name + "_bp", "\n");
}

using Json = nlohmann::ordered_json;

Json JsonOf(absl::Span<const ops::Port> ports) {
  Json list = Json::array();
  for (const ops::Port& port : ports) {
    list.push_back({{"name", port.name}, {"optional", port.optional}, {"many", port.many}});
  }
  return list;
}

Json JsonOf(const ops::AttrSpec& spec) {
  constexpr const char* kTypes[] = {"bool", "int", "float", "string", "ints", "floats", "strings"};
  Json attr = {{"name", spec.name},
               {"type", kTypes[static_cast<int>(spec.type)]},
               {"required", spec.required}};
  if (spec.default_value) {
    std::visit([&](const auto& value) { attr["default"] = value; }, spec.default_value->variant());
  }
  return attr;
}

Json JsonOf(const Op& op) {
  Json attrs = Json::array();
  for (const ops::AttrSpec& spec : op.attrs) attrs.push_back(JsonOf(spec));
  Json dtypes = Json::array();
  for (int index = 0; index < kDTypeCount; ++index) {
    const auto dtype = static_cast<DType>(index);
    if ((op.dtypes & ops::Only(dtype)) != 0) dtypes.push_back(std::string(NameOf(dtype)));
  }
  return {{"name", op.name},
          {"synonyms", op.synonyms},
          {"doc", op.doc},
          {"inputs", JsonOf(op.inputs)},
          {"outputs", JsonOf(op.outputs)},
          {"attrs", attrs},
          {"dtypes", dtypes},
          {"partner", op.no_gradient ? Json() : Json(op.name + "_bp")}};
}

std::string JsonList(const Families& families) {
  std::vector<std::string> lines;
  for (const auto& [family, members] : families) {
    for (const Op* op : members) lines.push_back(JsonOf(*op).dump());
  }
  return absl::StrCat("[\n", absl::StrJoin(lines, ",\n"), "\n]\n");
}

constexpr char kManualStart[] = R"(# Ops

<!-- Generated from the op records by `flatgrad ops --markdown`. Edit those, and not this page. -->

A node names an op by its name or a synonym. `[x]` may be left out, and `x...` is one or more.
Operands promote to one dtype (bool < integer < float, then the wider), which must be among the
op's dtypes; indices and conditions stay apart from that. An attribute shows its default.

Every op with a gradient has a partner, `NAME_bp`, that any graph may use. It takes the op's inputs
and then one upstream gradient for each output, has the op's attributes, and gives one gradient for
each input. A partner has a partner too, `NAME_bp_bp`.
)";

std::string MarkdownRow(const Op& op) {
  std::string doc = absl::StrReplaceAll(
      op.doc, {{"|", "\\|"}, {"*", "\\*"}, {"<", "\\<"}, {"[", "\\["}, {"\n", " "}});
  if (op.no_gradient) doc += " No gradient.";
  if (!op.synonyms.empty()) {
    absl::StrAppend(&doc, " Also named `", absl::StrJoin(op.synonyms, "`, `"), "`.");
  }
  return absl::StrCat("| `", Signature(op), "` | ", DescribeAttrs(op, "`"), " | ",
                      ops::DescribeDTypes(op.dtypes), " | ", doc, " |\n");
}

std::string ForeignSection(absl::string_view format, const std::vector<std::string>& names) {
  return absl::StrCat("\n## Read from ", format, "\n\nThese ", names.size(),
                      " ops become the ones above.\n\n", absl::StrJoin(names, ", "), ".\n");
}

std::string Manual(const Families& families) {
  std::string text = kManualStart;
  for (const auto& [family, members] : families) {
    std::string heading = absl::StrReplaceAll(family, {{"_", " "}});
    heading[0] = absl::ascii_toupper(heading[0]);
    absl::StrAppend(&text, "\n## ", heading,
                    "\n\n| Op | Attributes | Dtypes | Result |\n| --- | --- | --- | --- |\n");
    for (const Op* op : members) text += MarkdownRow(*op);
  }
  return text + ForeignSection("ONNX", SupportedOnnxOps()) +
         ForeignSection("SameDiff", SupportedSameDiffOps()) +
         ForeignSection("TFLite", SupportedTfliteOps());
}

}  // namespace

std::string DescribeOps(const Invocation& invocation) {
  const CommandOptions own = invocation.own();
  if (!own.op.empty()) {
    const Op& op = FindOp(own.op);
    return own.json ? JsonOf(op).dump(2) + "\n" : Details(op);
  }
  if (own.markdown) return Manual(PublicOps());
  return own.json ? JsonList(PublicOps()) : Overview(PublicOps());
}

}  // namespace flatgrad::api
