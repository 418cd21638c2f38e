// From the schema's tables to a Graph, for both the binary and the JSON form.
#include <algorithm>
#include <cmath>

#include "base/spelling.h"
#include "flatbuffers/flexbuffers.h"
#include "graph/graph_builder.h"
#include "graph/node_limit.h"
#include "graph/origin.h"
#include "graph/scalar.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "io/models/signature/signature_text.h"
#include "schema/graph_generated.h"

namespace flatgrad {
namespace {

template <typename T>
using List = flatbuffers::Vector<flatbuffers::Offset<T>>;
using FlexValue = flexbuffers::Reference;

DType DecodeDType(absl::string_view name) {
  if (const std::optional<DType> dtype = DTypeNamed(name)) return *dtype;
  std::vector<absl::string_view> known(kDTypeCount);
  for (int i = 0; i < kDTypeCount; ++i) known[i] = NameOf(static_cast<DType>(i));
  Refuse("unknown dtype ", Quoted(name), ". Dtypes have NumPy's names.", DidYouMean(name, known));
}

// Whether `element` is what the file meant by `number`. Floats may round, but not overflow.
template <typename Element, typename Number>
bool Represents(Element element, Number number) {
  if constexpr (std::is_integral_v<Element>) {
    return ConvertScalar<Number>(element) == number &&
           (ConvertScalar<double>(element) < 0) == (ConvertScalar<double>(number) < 0);
  } else {
    return std::isinf(ConvertScalar<double>(element)) == std::isinf(ConvertScalar<double>(number));
  }
}

template <typename Number>
Tensor TensorFromNumbers(const TensorType& type, const flatbuffers::Vector<Number>& numbers) {
  Require(type.size() == numbers.size(), ToString(type), " needs ", type.size(),
          " values, but has ", numbers.size());
  Tensor tensor = Tensor::Uninitialized(type);
  VisitDType(type.dtype, [&]<typename Element>(Element) {
    for (uint32_t i = 0; i < numbers.size(); ++i) {
      const Number number = numbers[i];
      const auto element = ConvertScalar<Element>(number);
      if (!Represents(element, number)) {
        Refuse("element ", i, " is ", number, ", which ", NameOf(type.dtype), " cannot hold");
      }
      if constexpr (std::is_integral_v<Element> && std::is_same_v<Number, double>) {
        if (std::fabs(number) >= kFirstInexactInteger) {
          Refuse("element ", i, " is about ", number, ", too large to be exact among \"values\", ",
                 "which are doubles. List the elements under \"ints\" or \"uints\".");
        }
      }
      tensor.mutable_data<Element>()[i] = element;
    }
  });
  return tensor;
}

int CountElementFields(const schema::Leaf& leaf) {
  const void* const fields[] = {leaf.values(), leaf.ints(), leaf.uints(), leaf.bytes(),
                                leaf.block()};
  return static_cast<int>(std::size(fields) - std::ranges::count(fields, nullptr));
}

bool IsInteger(FlexValue value) { return value.IsIntOrUint() || value.IsBool(); }

int64_t DecodeInteger(FlexValue value) {
  if (value.IsUInt() && value.AsInt64() < 0) Refuse(value.AsUInt64(), " does not fit in int64");
  return value.AsInt64();
}

double DecodeFloat(FlexValue value) {
  if (value.IsNumeric()) return value.AsDouble();
  if (value.IsMap() && value.AsMap().size() == 1 && value.AsMap()[kBitsKey].IsInt()) {
    return std::bit_cast<double>(value.AsMap()[kBitsKey].AsInt64());
  }
  Refuse("expected true, false, a number, a string, or a flat list of numbers or of strings");
}

class Decoder {
 public:
  Decoder(size_t flatbuffer_bytes, const InputFile& blocks)
      : blocks_(blocks), allowance_(UnfoldingOf(flatbuffer_bytes + blocks.size())) {}

  Graph DecodeGraph(const schema::Graph& table, absl::string_view function_name) {
    GraphBuilder builder{std::string(function_name)};
    const auto add_contents = [&] {
      AddLeaves(table.inputs(), LeafKind::kInput, builder);
      AddLeaves(table.parameters(), LeafKind::kParameter, builder);
      AddLeaves(table.constants(), LeafKind::kConstant, builder);
      if (table.nodes() != nullptr) {
        CheckNodeCount(table.nodes()->size());
        for (uint32_t i = 0; i < table.nodes()->size(); ++i) {
          AddNode(*table.nodes()->Get(i), i, builder);
        }
      }
      for (const absl::string_view name : Names(table.outputs())) builder.Output(name);
      for (const absl::string_view name : Names(table.losses())) builder.Loss(name);
      AddMetadata(table.metadata(), builder);
    };
    if (function_name.empty()) {
      add_contents();
    } else {
      Locating([&] { return "function " + Quoted(function_name); }, add_contents);
    }
    if (table.functions() != nullptr) {
      for (const schema::Graph* function : *table.functions()) {
        builder.AddFunction(DecodeGraph(*function, Text(function->name())));
      }
    }
    return OrRefuse(std::move(builder).Build());
  }

 private:
  absl::string_view Text(const char* start, size_t size) {
    allowance_.Spend(size + 1);
    return {start, size};
  }
  absl::string_view Text(const flatbuffers::String* text) {
    return text == nullptr ? "" : Text(text->c_str(), text->size());
  }
  std::string Text(FlexValue value) {
    Require(value.IsString(), "expected a string");
    return std::string(Text(value.AsString().c_str(), value.AsString().size()));
  }

  absl::InlinedVector<absl::string_view, 4> Names(const List<flatbuffers::String>* list) {
    absl::InlinedVector<absl::string_view, 4> names;
    if (list == nullptr) return names;
    for (const flatbuffers::String* name : *list) names.push_back(Text(name));
    return names;
  }

  TensorType DecodeType(const schema::Leaf& leaf) {
    Require(leaf.dtype() != nullptr, "it has no \"dtype\"");
    Require(leaf.shape() != nullptr, "it has no \"shape\". A scalar's is [].");
    TensorType type{DecodeDType(Text(leaf.dtype())), DecodeShape(leaf)};
    CheckShape(type.shape);
    return type;
  }

  Shape DecodeShape(const schema::Leaf& leaf) {
    allowance_.Spend(leaf.shape()->size());
    return {leaf.shape()->data(), leaf.shape()->data() + leaf.shape()->size()};
  }

  Tensor DecodeBlock(const TensorType& type, const schema::Block& block) const {
    const SharedBytes bytes =
        RequirePart(blocks_, block.offset(), block.size(), "its block").Read();
    if (FgChecksum(bytes.view) != block.checksum()) {
      RefuseDamaged("its elements are damaged: their checksum does not match");
    }
    return TensorFromBytes(type, bytes);
  }

  Tensor DecodeElements(const schema::Leaf& leaf, const TensorType& type) const {
    if (leaf.values() != nullptr) return TensorFromNumbers(type, *leaf.values());
    if (leaf.ints() != nullptr) return TensorFromNumbers(type, *leaf.ints());
    if (leaf.uints() != nullptr) return TensorFromNumbers(type, *leaf.uints());
    if (leaf.block() != nullptr) return DecodeBlock(type, *leaf.block());
    const auto* start = reinterpret_cast<const char*>(leaf.bytes()->data());
    return TensorFromBytes(type, {{start, leaf.bytes()->size()}}).Clone();
  }

  Tensor DecodeTensor(const schema::Leaf& leaf) {
    const TensorType type = DecodeType(leaf);
    const int fields = CountElementFields(leaf);
    if (fields == 0 && type.size() == 0) return Tensor::Uninitialized(type);
    Require(fields > 0, "it has no \"values\"");
    Require(fields == 1, "it has more than one of values, ints, uints, bytes and block");
    Tensor tensor = DecodeElements(leaf, type);
    allowance_.Spend(tensor.bytes());
    return tensor;
  }

  void AddInput(const schema::Leaf& leaf, absl::string_view name, GraphBuilder& builder) {
    std::optional<DType> dtype;
    std::optional<Shape> shape;
    if (leaf.dtype() != nullptr) dtype = DecodeDType(Text(leaf.dtype()));
    if (leaf.shape() != nullptr) shape = DecodeShape(leaf);
    Tensor default_value;
    if (CountElementFields(leaf) > 0) {
      Require(leaf.fallback() == nullptr, "it has both elements and a \"fallback\". Keep one.");
      default_value = DecodeTensor(leaf);
    } else if (leaf.fallback() != nullptr) {
      default_value = DecodeTensor(*leaf.fallback());
    }
    builder.Input(name, dtype, std::move(shape), std::move(default_value));
  }

  void AddLeaf(const schema::Leaf& leaf, LeafKind kind, GraphBuilder& builder) {
    const absl::string_view name = Text(leaf.name());
    Require(leaf.fallback() == nullptr || kind == LeafKind::kInput,
            "only an input may have a \"fallback\"");
    if (leaf.initializer() != nullptr) {
      Require(kind == LeafKind::kParameter, "only a parameter may have an \"initializer\"");
      Require(CountElementFields(leaf) == 0, "it has both values and an initializer. Keep one.");
      builder.Parameter(name, DecodeType(leaf), std::string(Text(leaf.initializer())));
    } else if (kind == LeafKind::kInput) {
      AddInput(leaf, name, builder);
    } else if (kind == LeafKind::kParameter) {
      builder.Parameter(name, DecodeTensor(leaf));
    } else {
      builder.Constant(name, DecodeTensor(leaf));
    }
  }

  void AddLeaves(const List<schema::Leaf>* leaves, LeafKind kind, GraphBuilder& builder) {
    constexpr const char* kKindNames[] = {"input ", "parameter ", "constant "};
    if (leaves == nullptr) return;
    for (const schema::Leaf* leaf : *leaves) {
      Locating([&] { return kKindNames[static_cast<int>(kind)] + Quoted(Text(leaf->name())); },
               [&] { AddLeaf(*leaf, kind, builder); });
    }
  }

  // Calls `visit` with each entry of a FlexBuffer map that is not null.
  void ForEachEntry(const flatbuffers::Vector<uint8_t>* buffer, absl::string_view field,
                    absl::FunctionRef<void(absl::string_view, FlexValue)> visit) {
    if (buffer == nullptr) return;
    allowance_.Spend(buffer->size());
    const FlexValue root = flexbuffers::GetRoot(buffer->data(), buffer->size());
    Require(root.IsMap(), field, " must be an object, as in {\"name\": value}");
    const flexbuffers::TypedVector keys = root.AsMap().Keys();
    const flexbuffers::Vector values = root.AsMap().Values();
    if (keys.size() != values.size()) RefuseDamaged(field, " is damaged");
    const char* end = reinterpret_cast<const char*>(buffer->data()) + buffer->size();
    absl::string_view previous;
    for (size_t i = 0; i < keys.size(); ++i) {
      // FlexBuffers' verifier checks where a key starts, but not that it ends.
      const char* start = keys[i].AsKey();
      const absl::string_view key = Text(start, std::find(start, end, '\0') - start);
      // Keys are sorted. In another order, each would have to be inserted among the others.
      if (key < std::exchange(previous, key)) RefuseDamaged(field, " is damaged");
      if (values[i].IsNull()) continue;
      Locating([&] { return absl::StrCat(Quoted(key), " in ", field); },
               [&] { visit(key, values[i]); });
    }
  }

  Attr DecodeList(const flexbuffers::Vector& list) {
    allowance_.Spend(list.size());
    std::vector<FlexValue> items;
    for (size_t i = 0; i < list.size(); ++i) items.push_back(list[i]);
    if (std::ranges::all_of(items, IsInteger)) {
      Ints integers;
      for (const FlexValue item : items) integers.push_back(DecodeInteger(item));
      return integers;
    }
    if (std::ranges::all_of(items, &FlexValue::IsString)) {
      std::vector<std::string> strings;
      for (const FlexValue item : items) strings.push_back(Text(item));
      return strings;
    }
    std::vector<double> floats(items.size());
    std::ranges::transform(items, floats.begin(), DecodeFloat);
    return floats;
  }

  Attr DecodeAttr(FlexValue value) {
    if (value.IsBool()) return value.AsBool();
    if (value.IsIntOrUint()) return DecodeInteger(value);
    if (value.IsString()) return Text(value);
    if (value.IsUntypedVector()) return DecodeList(value.AsVector());
    return DecodeFloat(value);
  }

  std::shared_ptr<const Origin> DecodeOrigin(const schema::Origin* table) {
    if (table == nullptr) return nullptr;
    origin_ =
        MakeOrigin(Text(table->module_()), Text(table->source()), Text(table->code()), origin_);
    return origin_;
  }

  void AddNode(const schema::Node& node, uint32_t index, GraphBuilder& builder) {
    const auto outputs = Names(node.outputs());
    const absl::string_view name = Text(node.name());
    const auto where = [&] {
      if (name.empty() && outputs.empty()) return absl::StrCat("nodes[", index, "]");
      return "node " + Quoted(name.empty() ? outputs[0] : name);
    };
    Locating(where, [&] {
      const absl::string_view op = Text(node.op());
      Require(!op.empty(), "it has no \"op\"");
      Require(!outputs.empty(), "it has no \"outputs\"");
      Attrs attrs;
      ForEachEntry(node.attrs(), "attrs", [&](absl::string_view key, FlexValue value) {
        attrs.Set(key, DecodeAttr(value));
      });
      builder.SetOrigin(DecodeOrigin(node.origin()));
      builder.AddNode(op, Names(node.inputs()), outputs, std::move(attrs), name);
    });
  }

  void AddMetadata(const flatbuffers::Vector<uint8_t>* buffer, GraphBuilder& builder) {
    ForEachEntry(buffer, "metadata", [&](absl::string_view key, FlexValue value) {
      builder.SetMetadata(std::string(key),
                          value.IsString() ? Text(value) : DecodeAttr(value).ToString());
    });
  }

  const InputFile& blocks_;
  Allowance allowance_;
  std::shared_ptr<const Origin> origin_;  // The latest.
};

}  // namespace

Graph DecodeFg(absl::string_view flatbuffer, const InputFile& blocks) {
  const schema::Graph& root = *schema::GetGraph(flatbuffer.data());
  Require(root.version() <= kFormatVersion, "it has format version ", root.version(),
          ", and this flatgrad reads up to version ", kFormatVersion, ". Use a newer flatgrad.");
  Graph graph = Decoder(flatbuffer.size(), blocks).DecodeGraph(root, "");
  graph.name = flatbuffers::GetString(root.name());
  TakeSignatureFromMetadata(graph);
  return graph;
}

}  // namespace flatgrad
