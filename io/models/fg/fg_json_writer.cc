// FlatBuffers' own printer rounds floats, so the text is written here, one leaf or node to a line.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "flatbuffers/util.h"
#include "graph/origin.h"
#include "graph/scalar.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "io/models/signature/signature_text.h"

namespace flatgrad {
namespace {

// Whether `element` is a NaN other than the one that "NaN" reads back as.
template <typename T>
bool IsOddNan(T element) {
  const T plain = ConvertScalar<T>(std::numeric_limits<double>::quiet_NaN());
  return std::isnan(ConvertScalar<double>(element)) &&
         BytesOfScalar(element) != BytesOfScalar(plain);
}

template <typename T>
bool SurvivesAsDouble(T element) {
  if constexpr (std::is_integral_v<T>) {
    return std::fabs(static_cast<double>(element)) < kFirstInexactInteger;
  } else {
    return !IsOddNan(element);
  }
}

// The shortest text that gives `value` again when it is read as a double and rounded to a T.
template <typename T>
std::string FloatText(T value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  char digits[32];
  char* end = std::to_chars(std::begin(digits), std::end(digits), value).ptr;
  if constexpr (std::is_same_v<T, float>) {
    double read = 0;
    std::from_chars(digits, end, read);
    if (static_cast<float>(read) != value) return FloatText<double>(value);  // Rounded twice.
  }
  std::string text(digits, end);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";  // Or it would be an integer.
  return text;
}

class JsonWriter {
 public:
  explicit JsonWriter(ByteSink sink) : sink_(sink) {}

  void WriteFile(const Graph& graph) {
    absl::StrAppend(&text_, "{\n  \"version\": ", kFormatVersion);
    first_ = false;
    WriteGraphFields(graph, "\n  ");
    text_ += "\n}\n";
    Flush();
  }

 private:
  static constexpr size_t kFlushBytes = 1 << 20;

  void Flush() {
    written_bytes_ += text_.size();
    Require(written_bytes_ <= kMaxJsonBytes, "the graph takes over ", kMaxJsonBytes >> 20,
            " MiB as JSON, which is the limit. Save it as .fg.");
    sink_(text_);
    text_.clear();
  }

  // Starts an item of the open list or object, on a new line if `line` is one.
  void Next(absl::string_view line = "") {
    if (text_.size() >= kFlushBytes) Flush();
    if (!first_) text_ += line.empty() ? ", " : ",";
    text_.append(line.data(), line.size());
    first_ = false;
  }
  void Open(char bracket) {
    text_ += bracket;
    first_ = true;
  }
  void Close(char bracket, absl::string_view line = "") {
    if (!first_) text_.append(line.data(), line.size());
    text_ += bracket;
    first_ = false;
  }
  void Key(absl::string_view key, absl::string_view line = "") {
    Next(line);
    WriteString(key);
    text_ += ": ";
  }
  void WriteString(absl::string_view text) {
    // With natural_utf8, FlatBuffers also leaves control characters unescaped.
    const bool natural_utf8 = std::ranges::none_of(text, absl::ascii_iscntrl);
    flatbuffers::EscapeString(text.data(), text.size(), &text_, /*allow_non_utf8=*/true,
                              natural_utf8);
  }
  void StringField(absl::string_view key, absl::string_view text, absl::string_view line = "") {
    if (text.empty()) return;
    Key(key, line);
    WriteString(text);
  }

  template <typename List, typename WriteItem>
  void WriteList(const List& list, const WriteItem& write_item) {
    Open('[');
    for (const auto& item : list) {
      Next();
      write_item(item);
    }
    Close(']');
  }

  void WriteValue(bool value) { text_ += value ? "true" : "false"; }
  void WriteValue(int64_t value) { absl::StrAppend(&text_, value); }
  void WriteValue(const std::string& value) { WriteString(value); }
  void WriteValue(double value) {
    if (IsOddNan(value)) {
      absl::StrAppend(&text_, "{\"", kBitsKey, "\": ", std::bit_cast<int64_t>(value), "}");
    } else {
      text_ += FloatText(value);
    }
  }
  template <typename List>
  void WriteValue(const List& list) {
    WriteList(list, [this](const auto& item) { this->WriteValue(item); });
  }
  void WriteValue(const Attr& attr) {
    std::visit([this](const auto& value) { WriteValue(value); }, attr.variant());
  }

  template <typename Entries>
  void MapField(absl::string_view field, const Entries& entries, absl::string_view line = "") {
    if (entries.empty()) return;
    Key(field, line);
    Open('{');
    for (const auto& [key, value] : entries) {
      CheckMapKey(key);
      Key(key);
      WriteValue(value);
    }
    Close('}');
  }

  void NamesField(absl::string_view field, const Graph& graph, absl::Span<const ValueId> values,
                  absl::string_view line = "") {
    Key(field, line);
    WriteList(values, [&](ValueId value) {
      WriteString(value == kNoValue ? absl::string_view() : graph.NameOf(value));
    });
  }

  template <typename T>
  void ElementsField(absl::string_view field, absl::Span<const T> elements) {
    Key(field);
    WriteList(elements, [this](T element) {
      if constexpr (std::is_integral_v<T>) {
        absl::StrAppend(&text_, +element);
      } else if constexpr (kIsHalf<T>) {
        text_ += FloatText(element.ToFloat());
      } else {
        text_ += FloatText(element);
      }
    });
  }

  void WriteElements(const Tensor& tensor) {
    VisitDType(tensor.dtype(), [&]<typename T>(T) {
      const absl::Span<const T> elements(tensor.data<T>(), tensor.size());
      if (std::ranges::all_of(elements, SurvivesAsDouble<T>)) {
        ElementsField("values", elements);
      } else if (std::is_integral_v<T>) {
        ElementsField(std::is_signed_v<T> ? "ints" : "uints", elements);
      } else {
        ElementsField("bytes", absl::MakeConstSpan(tensor.data<uint8_t>(), tensor.bytes()));
      }
    });
  }

  void WriteLeaf(absl::string_view name, const Leaf& leaf) {
    if (leaf.data && !DeclaresItsData(leaf) && leaf.kind != LeafKind::kInput) {
      return WriteLeaf(name, LeafHolding(leaf.data));
    }
    Open('{');
    StringField("name", name);
    if (leaf.dtype) StringField("dtype", NameOf(*leaf.dtype));
    if (leaf.shape) {
      Key("shape");
      WriteValue(*leaf.shape);
    }
    if (!leaf.data) {
      StringField("initializer", leaf.initializer);
    } else if (DeclaresItsData(leaf)) {
      WriteElements(leaf.data);
    } else {
      Key("fallback");
      WriteLeaf("", LeafHolding(leaf.data));
    }
    Close('}');
  }

  void LeavesField(absl::string_view field, const Graph& graph, LeafKind kind,
                   const std::string& line) {
    if (graph.LeavesOf(kind).empty()) return;
    Key(field, line);
    Open('[');
    for (const Leaf& leaf : graph.leaves) {
      if (leaf.kind != kind) continue;
      Next(line + "  ");
      WriteLeaf(graph.NameOf(leaf.value), leaf);
    }
    Close(']', line);
  }

  void OriginField(const Origin& origin) {
    Key("origin");
    Open('{');
    StringField("source", SourceToSave(origin));
    StringField("module", origin.module);
    StringField("code", origin.code);
    Close('}');
  }

  void NodesField(const Graph& graph, const std::string& line) {
    Key("nodes", line);
    Open('[');
    for (const Node& node : graph.nodes) {
      Next(line + "  ");
      Open('{');
      if (!HasDefaultName(graph, node)) StringField("name", node.name);
      StringField("op", node.op);
      NamesField("inputs", graph, node.inputs);
      NamesField("outputs", graph, node.outputs);
      MapField("attrs", node.attrs);
      if (node.origin) OriginField(*node.origin);
      Close('}');
    }
    Close(']', line);
  }

  // `line` is a line break and the indentation of the fields.
  void WriteGraphFields(const Graph& graph, const std::string& line) {
    StringField("name", graph.name, line);
    LeavesField("inputs", graph, LeafKind::kInput, line);
    LeavesField("parameters", graph, LeafKind::kParameter, line);
    LeavesField("constants", graph, LeafKind::kConstant, line);
    NodesField(graph, line);
    NamesField("outputs", graph, graph.outputs, line);
    if (!graph.losses.empty()) NamesField("losses", graph, graph.losses, line);
    MapField("metadata", MetadataToSave(graph), line);
    if (graph.functions.empty()) return;
    Key("functions", line);
    Open('[');
    for (const Graph& function : graph.functions) {
      Next(line + "  ");
      Open('{');
      WriteGraphFields(function, line + "    ");
      Close('}', line + "  ");
    }
    Close(']', line);
  }

  ByteSink sink_;
  std::string text_;
  size_t written_bytes_ = 0;
  bool first_ = true;  // Whether the open list or object is still empty.
};

}  // namespace

void WriteFgJson(const Graph& graph, ByteSink sink) { JsonWriter(sink).WriteFile(graph); }

}  // namespace flatgrad
