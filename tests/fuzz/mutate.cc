#include "tests/fuzz/mutate.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "io/models/fg/fg_layout.h"
#include "ops/language/registry.h"
#include "ops/vocabulary/control_ops.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

constexpr int64_t kMaxStoredElements = 1024;
constexpr size_t kMaxNodes = 24;  // A graph grows no further, since small ones run more often.

constexpr int64_t Power(int exponent) { return int64_t{1} << exponent; }
constexpr int64_t kSmallSizes[] = {0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 131};
constexpr int64_t kHugeSizes[] = {Power(12), Power(16),     Power(20) + 1, Power(24), Power(31) - 1,
                                  Power(31), Power(32) + 1, Power(40),     Power(44), Power(47)};
constexpr int64_t kExtremes[] = {INT64_MIN, INT64_MIN + 1, INT64_MAX, Power(62),
                                 Power(53), Power(48),     INT32_MIN, INT32_MAX};
constexpr double kFloats[] = {0,    -0.0,  0.5,    1,      -1,    2,        0.999,     1e-9, 1e9,
                              3e38, 1e300, 1e-320, 0x1p63, -1e30, INFINITY, -INFINITY, NAN};

// All that a node may call, except a graph's own functions.
const std::vector<ops::Op>& PublicOps() {
  static const std::vector<ops::Op> all = [] {
    const auto& control = runtime::ControlOps().ops();
    std::vector<ops::Op> list(control.begin(), control.end());
    std::ranges::copy_if(ops::BuiltinOps().ops(), std::back_inserter(list),
                         [](const ops::Op& op) { return !op.internal; });
    return list;
  }();
  return all;
}

// The strings that an op's samples give to attributes.
std::vector<std::string> WordsOf(const ops::Op& op) {
  std::vector<std::string> words;
  for (const char* sample : op.samples) {
    const std::vector<std::string> parts = absl::StrSplit(sample, '"');
    for (size_t i = 1; i < parts.size(); i += 2) words.push_back(parts[i]);
  }
  return words;
}

// `data` in another shape, with its elements repeated as needed.
Tensor Refilled(const Tensor& data, const Shape& shape) {
  CheckShape(shape);
  Require(ElementCount(shape) <= kMaxStoredElements, "too large to store");
  Tensor result = Tensor::Zeros({data.dtype(), shape});
  for (int64_t i = 0; i < result.bytes() && data.size() > 0; ++i) {
    result.mutable_data()[i] = data.data()[i % data.bytes()];
  }
  return result;
}

void Store(Leaf& leaf, Tensor data) {
  if (leaf.dtype) leaf.dtype = data.dtype();
  if (leaf.shape) leaf.shape = data.shape();
  leaf.data = std::move(data);
}

// Each change may refuse, where the graph offers it nothing to work on.
class Mutator {
 public:
  Mutator(Graph& graph, unsigned seed) : graph_(graph), random_(seed) {}

  void Change() {
    scope_ = graph_.functions.empty() || OneIn(2) ? &graph_ : &Pick(graph_.functions);
    constexpr std::pair<int, void (Mutator::*)()> kWeightedChanges[] = {
        {10, &Mutator::ChangeAttr},     {6, &Mutator::ChangeElement}, {4, &Mutator::ChangeShape},
        {6, &Mutator::ReplaceSize},     {3, &Mutator::ChangeDType},   {2, &Mutator::ChangeKind},
        {1, &Mutator::ChangeOp},        {3, &Mutator::ChangeOperand}, {2, &Mutator::ChangeResults},
        {2, &Mutator::AppendNode},      {2, &Mutator::ChangeOutputs}, {1, &Mutator::Differentiate},
        {1, &Mutator::MoveIntoFunction}};
    std::vector<void (Mutator::*)()> changes;
    for (const auto& [weight, change] : kWeightedChanges)
      changes.insert(changes.end(), weight, change);
    const absl::Cleanup changed = [&] { is_as_read_ = false; };
    (this->*Pick(changes))();
  }

  // Appends `other`, with one of its leaves replaced by a value of the graph.
  void Splice(const Graph& other) {
    Require(graph_.nodes.size() + other.nodes.size() <= kMaxNodes, "too large");
    scope_ = graph_.functions.empty() || OneIn(2) ? &graph_ : &Pick(graph_.functions);
    const ValueId joint = Pick(other.leaves).value;
    const ValueId output = Pick(scope_->outputs);
    std::vector<ValueId> ids;
    for (ValueId value = 0; value < other.value_count(); ++value) {
      ids.push_back(value == joint ? output : scope_->AddUnique("s"));
    }
    for (Leaf leaf : other.leaves) {
      if (leaf.value == joint) continue;
      leaf.value = ids[leaf.value];
      if (scope_ != &graph_) leaf.kind = LeafKind::kConstant;
      if (leaf.data) Store(leaf, leaf.data);
      scope_->leaves.push_back(leaf);
    }
    for (Node node : other.nodes) {
      for (ValueIds* values : {&node.inputs, &node.outputs}) {
        for (ValueId& value : *values) value = value == kNoValue ? value : ids[value];
      }
      scope_->nodes.push_back(node);
    }
    *std::ranges::find(scope_->outputs, output) = ids[Pick(other.outputs)];
    for (const Graph& function : other.functions) {
      if (graph_.FindFunction(function.name) == nullptr) graph_.functions.push_back(function);
    }
  }

  bool OneIn(size_t count) { return random_() % count == 0; }

 private:
  template <typename List>
  auto Pick(List&& list) -> decltype(list[0]) {
    Require(std::size(list) > 0, "nothing to pick");
    return list[random_() % std::size(list)];
  }

  int64_t Integer() {
    if (!OneIn(3)) return static_cast<int64_t>(random_() % 11) - 4;
    return OneIn(2) ? Pick(kExtremes) : OneIn(4) ? -Pick(kHugeSizes) : Pick(kHugeSizes);
  }
  DType AnyDType() { return static_cast<DType>(random_() % kDTypeCount); }
  ValueId AnyValue() {
    Require(scope_->value_count() > 0, "nothing to pick");
    return static_cast<ValueId>(random_() % scope_->value_count());
  }

  Leaf& StoredLeaf() {
    Leaf& leaf = Pick(scope_->leaves);
    Require(static_cast<bool>(leaf.data), "nothing is stored");
    return leaf;
  }

  template <typename List, typename Item>
  void Edit(List& list, const Item& item) {
    if (list.empty() || OneIn(6)) {
      list.insert(list.begin() + random_() % (list.size() + 1), OneIn(16) ? 30 : 1, item);
    } else if (OneIn(6)) {
      list.erase(list.begin() + random_() % list.size());
    } else if (OneIn(6)) {
      std::ranges::fill(list, item);
    } else {
      Pick(list) = item;
    }
  }

  std::string Word(const ops::Op& op, absl::string_view attr) {
    if (!graph_.functions.empty() && op.samples.empty()) return Pick(graph_.functions).name;
    if (attr == "dtype" || OneIn(8)) return std::string(NameOf(AnyDType()));
    const std::vector<std::string> words = WordsOf(op);
    std::string word = Pick(words);
    if (OneIn(4)) Edit(word, Pick("ijk.,->"));
    return word;
  }

  void SetAttr(const ops::Op& op, const ops::AttrSpec& spec, Attrs& attrs) {
    const Attr* given = attrs.Find(spec.name);
    const Attr old = given != nullptr ? *given : Attr(Ints());
    const auto edited = [&](auto list, const auto& item) {
      Edit(list, item);
      return Attr(list);
    };
    const auto value = [&]() -> Attr {
      switch (spec.type) {
        case AttrType::kBool:
          return OneIn(2);
        case AttrType::kInt:
          return Integer();
        case AttrType::kFloat:
          return Pick(kFloats);
        case AttrType::kString:
          return Word(op, spec.name);
        case AttrType::kInts:
          return edited(old.AsInts(), Integer());
        case AttrType::kFloats:
          return edited(old.AsFloats(), Pick(kFloats));
        default:
          return edited(old.AsStrings(), Word(op, spec.name));
      }
    };
    attrs.Set(spec.name, value());
  }

  void ChangeAttr() {
    Node& node = Pick(scope_->nodes);
    absl::string_view name = node.op;
    while (absl::ConsumeSuffix(&name, ops::kPartnerSuffix)) continue;
    const auto op = std::ranges::find(PublicOps(), name, &ops::Op::name);
    Require(op != PublicOps().end(), "no such op");
    const ops::AttrSpec& spec = Pick(op->attrs);
    OneIn(10) ? node.attrs.Erase(spec.name) : SetAttr(*op, spec, node.attrs);
  }

  void ChangeElement() {
    Leaf& leaf = StoredLeaf();
    Tensor data = leaf.data.Clone();
    Require(data.size() > 0, "no elements");
    const Tensor element = IsFloat(data.dtype()) && !OneIn(4)
                               ? Tensor::Scalar(data.dtype(), Pick(kFloats))
                               : Tensor::FromInts({data.dtype(), {}}, {Integer()});
    std::copy_n(element.data(), element.bytes(),
                data.mutable_data() + random_() % data.size() * element.bytes());
    leaf.data = OneIn(4) ? Refilled(element, data.shape()) : data;
  }

  // A shape that is too large to store becomes a broadcast, which costs the planner nothing.
  void Reshape(Leaf& leaf, const Shape& shape) {
    CheckShape(shape);
    if (ElementCount(shape) <= kMaxStoredElements && !OneIn(16)) {
      return Store(leaf, Refilled(leaf.data, shape));
    }
    Shape stored = shape;
    std::ranges::replace_if(
        stored, [&](int64_t size) { return size > 8 || OneIn(4); }, 1);
    Store(leaf, Refilled(leaf.data, stored));
    const ValueId wide = std::exchange(leaf.value, scope_->AddUnique("b"));
    scope_->nodes.push_back({"", "broadcast_to", {leaf.value}, {wide}, {{"shape", shape}}});
  }

  int64_t AnySize() { return OneIn(3) ? Pick(kHugeSizes) : Pick(kSmallSizes); }

  void ChangeShape() {
    Leaf& leaf = StoredLeaf();
    Shape shape = leaf.data.shape();
    Edit(shape, OneIn(3) ? 1 : AnySize());
    Reshape(leaf, OneIn(16) ? Shape() : shape);
  }

  // In all leaves at once, so that operands still fit each other.
  void ReplaceSize() {
    const int64_t from = Pick(StoredLeaf().data.shape());
    const int64_t to = AnySize();
    for (Leaf& leaf : scope_->leaves) {
      Shape shape = leaf.data.shape();
      std::ranges::replace(shape, from, to);
      if (shape != leaf.data.shape()) Reshape(leaf, shape);
    }
  }

  void ChangeDType() {
    Leaf& chosen = StoredLeaf();
    const DType from = chosen.data.dtype();
    const DType to = AnyDType();
    const bool all = OneIn(2);
    for (Leaf& leaf : scope_->leaves) {
      if (&leaf == &chosen || (all && leaf.data && leaf.data.dtype() == from)) {
        Store(leaf, leaf.data.Cast(to));
      }
    }
  }

  void ChangeKind() { StoredLeaf().kind = static_cast<LeafKind>(random_() % 3); }

  void ChangeOp() {
    Node& node = Pick(scope_->nodes);
    if (OneIn(2)) {
      absl::StrAppend(&node.op, ops::kPartnerSuffix);
      const size_t count = node.inputs.size();
      for (size_t i = 0; i < node.outputs.size(); ++i) node.inputs.push_back(AnyValue());
      while (node.outputs.size() < count) node.outputs.push_back(scope_->AddUnique("d"));
    } else if (!graph_.functions.empty() && OneIn(2)) {
      (OneIn(2) ? node.op : Pick(graph_.functions).name) =
          Pick(graph_.functions).name + (OneIn(2) ? "" : "_bp");
    } else {
      node.op = Pick(PublicOps()).name;
      node.attrs = {};
    }
  }

  ValueId AnyOperand() {
    if (!OneIn(3)) return OneIn(5) ? kNoValue : AnyValue();
    const Ints values(random_() % 4, Integer());
    const Shape shape = values.size() == 1 && OneIn(2) ? Shape() : Shape{std::ssize(values)};
    return scope_->AppendLeaf(LeafKind::kConstant, "c", Tensor::FromInts({kInt64, shape}, values));
  }

  void ChangeOperand() {
    const ValueId operand = AnyOperand();
    ValueIds& inputs = Pick(scope_->nodes).inputs;
    OneIn(3) ? inputs.push_back(operand) : Edit(inputs, operand);
  }

  void ChangeResults() {
    ValueIds& outputs = Pick(scope_->nodes).outputs;
    if (OneIn(2)) {
      outputs.push_back(scope_->AddUnique("r"));
      scope_->outputs.push_back(outputs.back());
    } else {
      std::erase(scope_->outputs, std::exchange(Pick(outputs), kNoValue));
      if (outputs.back() == kNoValue && OneIn(2)) outputs.pop_back();
    }
  }

  void AppendNode() {
    Require(scope_->nodes.size() < kMaxNodes, "too large");
    const ops::Op& op = Pick(PublicOps());
    ValueId& output = Pick(scope_->outputs);
    ValueIds inputs;
    for (const ops::Port& port : op.inputs) {
      if (port.optional && OneIn(2)) break;
      inputs.push_back(inputs.empty() || OneIn(2) ? output : AnyOperand());
    }
    Attrs attrs;
    for (const ops::AttrSpec& spec : op.attrs) {
      if (spec.required || OneIn(6)) SetAttr(op, spec, attrs);
    }
    output = scope_->Append(op.name, inputs, "n", attrs);
  }

  void ChangeOutputs() { Edit(OneIn(8) ? scope_->losses : scope_->outputs, AnyValue()); }

  void Differentiate() {
    Require(graph_.nodes.size() < kMaxNodes && is_as_read_, "too large, or perhaps broken");
    graph_.outputs = runtime::AppendGradients(graph_, runtime::SeedsFor({Pick(graph_.outputs)}),
                                              {Pick(graph_.leaves).value});
  }

  // The graph's nodes become a function of its leaves, which is called or is a body.
  void MoveIntoFunction() {
    Require(graph_.functions.size() < 4 && !graph_.outputs.empty(), "too large");
    Graph function = graph_;
    function.name = absl::StrCat("f", graph_.functions.size());
    function.functions.clear();
    Node call{.op = function.name, .outputs = {graph_.AddUnique("m")}};
    for (Leaf& leaf : function.leaves) {
      call.inputs.push_back(leaf.value);
      leaf = {.value = leaf.value};
    }
    const int64_t others = std::ssize(call.inputs) - 1;
    const auto first_operand = [&](Tensor value) {
      const LeafKind kind = OneIn(4) ? LeafKind::kConstant : LeafKind::kInput;
      call.inputs.insert(call.inputs.begin(), graph_.AppendLeaf(kind, "t", std::move(value)));
    };
    if (OneIn(4)) {
      call = {"", "if", call.inputs, call.outputs, {{"then", call.op}, {"else", call.op}}};
      first_operand(Tensor::Scalar(kBool, 1));
    } else if (OneIn(3)) {
      call.attrs = {{"body", call.op}, {"captured", others + (OneIn(2) ? 1 : 0)}};
      call.op = "while";
      first_operand(Tensor::Scalar(kInt64, 2));
    } else if (OneIn(2)) {
      call = {"", "scan", call.inputs, call.outputs, {{"body", call.op}, {"captured", others}}};
    }
    graph_.nodes = {call};
    graph_.outputs = {call.outputs[0]};
    graph_.losses.clear();
    graph_.functions.push_back(std::move(function));
  }

  Graph& graph_;
  Graph* scope_ = nullptr;  // The graph, or one of its functions.
  bool is_as_read_ = true;
  std::mt19937_64 random_;
};

// The size of the file that `change` makes of `file`, or 0 if there is none.
size_t Rewrite(const GraphFormat& format, absl::Span<const uint8_t> file,
               absl::Span<uint8_t> result, absl::FunctionRef<void(Graph&)> change) {
  std::string bytes;
  const absl::Status status = Guarded([&] {
    Graph graph = format.read(FileOf(file.data(), file.size()));
    change(graph);
    format.write(graph, [&](absl::string_view piece) { absl::StrAppend(&bytes, piece); });
  });
  if (!status.ok() || bytes.size() > result.size()) return 0;
  std::ranges::copy(bytes, result.begin());
  return bytes.size();
}

}  // namespace

size_t MutateFile(const GraphFormat& format, uint8_t* data, size_t size, size_t max_size,
                  unsigned seed) {
  const auto change = [&](Graph& graph) {
    Mutator mutator(graph, seed);
    for (int tries = 0; tries < 8; ++tries) {
      if (Guarded([&] { mutator.Change(); }).ok() && !mutator.OneIn(4)) break;
    }
  };
  const size_t changed = seed % 100 < format.bytewise_percent
                             ? 0
                             : Rewrite(format, {data, size}, {data, max_size}, change);
  return changed > 0 ? changed : LLVMFuzzerMutate(data, size, max_size);
}

size_t CrossFiles(const GraphFormat& format, absl::Span<const uint8_t> first,
                  absl::Span<const uint8_t> second, absl::Span<uint8_t> result, unsigned seed) {
  if (seed % 6 != 0) return 0;  // libFuzzer asks as often as for a mutation, and takes one for 0.
  return Rewrite(format, first, result, [&](Graph& graph) {
    Mutator(graph, seed).Splice(format.read(FileOf(second.data(), second.size())));
  });
}

void RepairFgChecksum(absl::Span<uint8_t> file) {
  FgTrailer trailer;
  if (file.size() < sizeof trailer) return;
  const size_t body = file.size() - sizeof trailer;
  std::memcpy(&trailer, &file[body], sizeof trailer);
  if (trailer.flatbuffer_bytes > body) return;
  trailer.flatbuffer_checksum =
      FgChecksum({reinterpret_cast<const char*>(file.data()), trailer.flatbuffer_bytes});
  std::memcpy(&file[body], &trailer, sizeof trailer);
}

}  // namespace flatgrad::testing
