#include "io/models/tflite/rules/constants.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "graph/stowage.h"
#include "io/files/raw_tensor.h"

namespace flatgrad::importers::tflite {
namespace {

constexpr int64_t kLeastLazyElements = 16 << 10;

void RefuseTensors(uint64_t limit) {
  Refuse("its tensors, with sparse ones made dense, take over the limit of ", limit, " bytes");
}

template <typename T>
absl::string_view BytesOfList(const std::vector<T>& list) {
  return {reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T)};
}

// All that decides its value.
std::string KeyOf(const ArrayT& tensor) {
  std::string key = absl::StrCat(tensor.buffer, " ", static_cast<int>(tensor.type), " ",
                                 absl::StrJoin(tensor.shape, ","), " ");
  const schema::QuantizationT* grid = tensor.quantization.get();
  if (tensor.sparsity != nullptr ||
      (grid != nullptr && grid->scheme.type != schema::Scheme::NONE)) {
    absl::StrAppend(&key, "at ", reinterpret_cast<uintptr_t>(&tensor));
  } else if (grid != nullptr && !grid->scale.empty()) {
    absl::StrAppend(&key, grid->axis, " ", grid->scale.size(), " ", BytesOfList(grid->scale),
                    BytesOfList(grid->zero_point));
  }
  return key;
}

Tensor LazyRealValues(const Tensor& integers, const Grid& grid) {
  if (integers.size() < kLeastLazyElements) return RealValues(integers, grid);
  Tensor real = Tensor::Uninitialized({kFloat32, integers.shape()}).Stowable();
  real.stowage()->Stow([integers, grid] { return RealValues(integers, grid); });
  return real;
}

}  // namespace

std::string NameOf(const ArrayT& tensor) { return tensor.name.empty() ? "tensor" : tensor.name; }

Constants::Constants(Draft& draft, Source& source)
    : draft_(draft),
      source_(source),
      allowance_((uint64_t{1} << 30) + 8 * source.file.total_bytes, RefuseTensors) {}

Slot Constants::SlotOf(const SubGraphT& subgraph, const ArrayT& tensor) {
  // Sizes and indices lie in the body that reads them. Whatever may train lies outside.
  const bool is_local = tensor.type == Type::Int32 || tensor.type == Type::Int64;
  const int body = is_local && !IsQuantized(tensor) ? draft_.open_body : 0;
  const absl::Cleanup reopen = [&, open = std::exchange(draft_.open_body, body)] {
    draft_.open_body = open;
  };
  const std::string key = absl::StrCat(body, " ", KeyOf(tensor));
  draft_.allowance.Spend(key.size());
  if (!known_.contains(key)) {
    const Value leaf = draft_.Fresh(NameOf(tensor));
    Slot slot;
    const std::optional<std::string> feature = About("tensor " + Quoted(leaf.name()), [&] {
      return UnsupportedIn([&] { slot = Add(subgraph, tensor, leaf); });
    });
    if (feature) {
      slot = {draft_.Fresh(leaf.name() + ".unsupported")};
      draft_.AddNode(
          {leaf.name(), UnsupportedOp("tflite", "constant", feature), {}, {slot.real.id}});
    }
    known_[key] = {leaf, slot};
  }
  const Known& known = known_[key];
  source_.names.try_emplace(&tensor, known.leaf.name());
  return known.slot;
}

Tensor Constants::DataOf(Value value) const {
  const auto found = plain_.find(value.id);
  return found == plain_.end() ? Tensor() : found->second;
}

Tensor Constants::Zeros(const TensorType& type) {
  allowance_.Spend(type.bytes());
  return Tensor::Zeros(type);
}

Tensor Constants::Elements(const ArrayT& tensor) {
  const SharedBytes& bytes = source_.file.BytesOf(tensor);
  // A sparse form may name one place again and again.
  allowance_.Spend(std::max(TypeOf(tensor).bytes(), std::ssize(bytes.view)));
  return ElementsOf(tensor, bytes);
}

Slot Constants::Add(const SubGraphT& subgraph, const ArrayT& tensor, Value leaf) {
  TensorWriter writer(draft_, leaf.name());
  if (IsQuantized(tensor)) {
    const bool has_blocks = tensor.quantization->scheme.AsBlocks() != nullptr;
    return {has_blocks ? AddBlocks(subgraph, tensor, leaf) : AddQuantized(tensor, leaf)};
  }
  const Tensor data = Elements(tensor);
  const bool may_train = IsFloat(data.dtype()) && !IsComplex(tensor);
  draft_.AddStored(leaf, may_train ? LeafKind::kParameter : LeafKind::kConstant, data);
  if (IsComplex(tensor)) {
    const Values parts = writer.ApplyAll("unstack", {leaf}, {{"axis", -1}}, 2);
    return {parts[0], parts[1]};
  }
  plain_[leaf.id] = data;
  return {leaf};
}

Value Constants::AddQuantized(const ArrayT& tensor, Value leaf) {
  const Grid grid = GridOf(tensor);
  const Tensor integers = Elements(tensor);
  draft_.AddStored(leaf, LeafKind::kParameter, LazyRealValues(integers, grid));
  if (SizeOf(integers.dtype()) > 2) return leaf;  // Its steps are finer than a float's.
  // LiteRT's kernels count on weights that leave out the lowest integer.
  Ints range = RangeOf(tensor);
  const bool grows = !source_.layers.fixed_scales.contains(tensor.buffer);
  if (grows && integers.dtype() == kInt8 &&
      !absl::StrContains(BytesOf(integers), static_cast<char>(range[0])))
    ++range[0];
  Attrs attrs = {{"range", range}, {"dtype", integers.dtype()}, {"grows", grows}};
  if (grid.axis) attrs.Set("axis", *grid.axis);
  NodeWriter& writer = WriterOf(leaf);
  const Value real = writer.Fresh("dequantized");
  writer.AddNode(
      "round_weights",
      {leaf, writer.Constant(grid.scale, "scale"), writer.Constant(grid.zero_point, "zero_point")},
      {real}, std::move(attrs));
  return real;
}

// They stay integers, and do not train.
Value Constants::AddBlocks(const SubGraphT& subgraph, const ArrayT& tensor, Value leaf) {
  const schema::BlocksT& blocks = *tensor.quantization->scheme.AsBlocks();
  Ints lengths = IntsOf(blocks.block_shape);
  if (lengths.empty()) lengths = {blocks.block_size};
  if (tensor.shape.empty() ||
      std::count(lengths.begin(), lengths.end() - 1, 1) + 1 != std::ssize(lengths)) {
    Unsupported("blocks along several axes");
  }
  const Tensor integers = Elements(tensor);
  Require(lengths.back() > 0, "its blocks are empty");
  Shape shape = integers.shape();
  shape.back() = (shape.back() + lengths.back() - 1) / lengths.back();
  const auto factor = [&](int32_t index, DType dtype, const char* role) {
    if (index < 0 || index >= std::ssize(subgraph.tensors))
      RefuseDamaged("it has no tensor for its ", role);
    const Tensor data = Elements(*subgraph.tensors[index]);
    Require(data.size() == ElementCount(shape), "it needs one ", role, " for each block");
    return WriterOf(leaf).Constant(data.Cast(dtype).Reshaped(shape), role);
  };
  const Value scales = factor(blocks.scales, kFloat32, "scale");
  const Value zeros =
      blocks.zero_points < 0 ? Value() : factor(blocks.zero_points, integers.dtype(), "zero_point");
  return Apply("dequantize", {draft_.AddStored(leaf, LeafKind::kConstant, integers), scales, zeros},
               {{"axis", -1}, {"block_size", lengths.back()}, {"range", RangeOf(tensor)}});
}

}  // namespace flatgrad::importers::tflite
