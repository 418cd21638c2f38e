#include "io/models/tflite/file/elements.h"

#include <cmath>

#include "io/files/raw_tensor.h"
#include "io/models/kit/packed_integers.h"
#include "io/models/kit/unsupported.h"

namespace flatgrad::importers::tflite {
namespace {

int BitsOf(const ArrayT& tensor) {
  if (tensor.type == Type::Int4 || tensor.type == Type::UInt4) return 4;
  return tensor.type == Type::Int2 ? 2 : 8 * SizeOf(DTypeOf(tensor));
}

Tensor Decoded(const ArrayT& tensor, const TensorType& type, const SharedBytes& bytes) {
  const int bits = BitsOf(tensor);
  if (bits >= 8) return TensorFromBytes(type, bytes);
  return UnpackIntegers(bytes.view, bits, /*is_signed=*/type.dtype == kInt8, type);
}

Ints ListIn(const schema::IndicesUnion& list) {
  const auto copy = [](const auto* table) {
    return Ints(table->values.begin(), table->values.end());
  };
  if (list.AsIndices32() != nullptr) return copy(list.AsIndices32());
  if (list.AsIndices16() != nullptr) return copy(list.AsIndices16());
  return list.AsIndices8() != nullptr ? copy(list.AsIndices8()) : Ints();
}

void RequireSoundSparsity(bool is_sound) {
  if (!is_sound) RefuseDamaged("its sparse form does not fit its shape");
}

// Where each kept value of a sparse tensor lies among the dense ones. They are the leaves of a tree
// with one level for each axis, where a block's axes follow the tensor's own.
std::vector<int64_t> PlacesOfValues(const schema::SparsityT& sparsity, Shape sizes, size_t most) {
  const size_t rank = sizes.size();
  Ints sorted = IntsOf(sparsity.order);
  std::ranges::sort(sorted);
  RequireSoundSparsity(sparsity.levels.size() == rank + sparsity.block_map.size() &&
                       sparsity.block_map.size() <= rank &&
                       sorted == Iota(std::ssize(sparsity.levels)));
  const Ints level_of = InversePermutation(IntsOf(sparsity.order));
  Ints strides = DenseStrides(sizes);
  for (const int32_t axis : sparsity.block_map) {
    const int64_t block = sparsity.levels[level_of[sizes.size()]]->dense_size;
    RequireSoundSparsity(axis >= 0 && static_cast<size_t>(axis) < rank && block > 0 &&
                         sizes[axis] % block == 0 && sizes[axis] > 0);
    sizes.push_back(block);
    strides.push_back(int64_t{strides[axis]});
    sizes[axis] /= block;
    strides[axis] *= block;
  }
  std::vector<int64_t> places = {0};
  for (size_t depth = 0; depth < sizes.size(); ++depth) {
    const schema::SparseLevelT& level = *sparsity.levels[depth];
    const int64_t size = sizes[sparsity.order[depth]];
    const int64_t stride = strides[sparsity.order[depth]];
    const Ints segments = ListIn(level.segments);
    const Ints indices = ListIn(level.indices);
    RequireSoundSparsity(
        level.is_compressed
            ? segments.size() > places.size() && segments[0] == 0 &&
                  std::ranges::is_sorted(segments) && segments.back() <= std::ssize(indices)
            : level.dense_size == size &&
                  static_cast<size_t>(size) <= most / std::max<size_t>(places.size(), 1));
    std::vector<int64_t> children;
    for (size_t node = 0; node < places.size(); ++node) {
      const int64_t end = level.is_compressed ? segments[node + 1] : size;
      for (int64_t child = level.is_compressed ? segments[node] : 0; child < end; ++child) {
        const int64_t index = level.is_compressed ? indices[child] : child;
        RequireSoundSparsity(index >= 0 && index < size);
        children.push_back(places[node] + index * stride);
      }
    }
    places = std::move(children);
  }
  return places;
}

template <typename Integer>
void Dequantize(const Tensor& integers, const Grid& grid, float* real) {
  const Integer* next = integers.data<Integer>();
  const int64_t run = ElementCount(IntSpan(integers.shape()).subspan(grid.axis.value_or(-1) + 1));
  const float* scales = grid.scale.data<float>();
  const Integer* zeros = grid.zero_point.data<Integer>();
  const int64_t channels = grid.scale.size();
  const bool shares_zero = grid.zero_point.size() == 1;
  int64_t channel = 0;
  for (const Integer* end = next + integers.size(); next < end; next += run, real += run) {
    const auto zero = static_cast<float>(zeros[shares_zero ? 0 : channel]);
    const float scale = scales[channel];
    for (int64_t i = 0; i < run; ++i) real[i] = (static_cast<float>(next[i]) - zero) * scale;
    if (++channel == channels) channel = 0;
  }
}

}  // namespace

DType DTypeOf(const ArrayT& tensor) {
  constexpr std::pair<Type, DType> kTypes[] = {
      {Type::Float32, kFloat32},   {Type::Int8, kInt8},          {Type::Int32, kInt32},
      {Type::Float16, kFloat16},   {Type::BFloat16, kBFloat16},  {Type::Float64, kFloat64},
      {Type::Complex64, kFloat32}, {Type::Complex128, kFloat64}, {Type::Bool, kBool},
      {Type::Int2, kInt8},         {Type::Int4, kInt8},          {Type::Int16, kInt16},
      {Type::Int64, kInt64},       {Type::UInt4, kUInt8},        {Type::UInt8, kUInt8},
      {Type::UInt16, kUInt16},     {Type::UInt32, kUInt32},      {Type::UInt64, kUInt64}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == tensor.type) return ours;
  }
  const absl::string_view name = EnumNameType(tensor.type);
  Unsupported("type ", name.empty() ? absl::StrCat(static_cast<int>(tensor.type)) : name);
}

Shape DeclaredShape(const ArrayT& tensor) {
  const bool has_signature = tensor.shape_signature.size() == tensor.shape.size();
  Shape shape = IntsOf(has_signature ? tensor.shape_signature : tensor.shape);
  for (int64_t& size : shape) size = std::max(size, kAnySize);
  return shape;
}

TensorType TypeOf(const ArrayT& tensor) {
  TensorType type = {DTypeOf(tensor), IntsOf(tensor.shape)};
  if (IsComplex(tensor)) type.shape.push_back(2);
  CheckShape(type.shape);
  return type;
}

Ints RangeOf(const ArrayT& tensor) {
  const int64_t count = int64_t{1} << std::min(BitsOf(tensor), 62);
  return IsUnsigned(DTypeOf(tensor)) ? Ints{0, count - 1} : Ints{-count / 2, count / 2 - 1};
}

bool IsQuantized(const ArrayT& tensor) {
  if (tensor.quantization == nullptr || !IsInteger(DTypeOf(tensor))) return false;
  const schema::QuantizationT& stated = *tensor.quantization;
  return stated.scheme.type != schema::Scheme::NONE || stated.scale.size() > 1 ||
         (stated.scale.size() == 1 && stated.scale[0] != 0);
}

Grid GridOf(const ArrayT& tensor) {
  const schema::QuantizationT& stated = *tensor.quantization;
  if (stated.scheme.type != schema::Scheme::NONE) Unsupported("this scheme of quantisation");
  const int64_t count = std::ssize(stated.scale);
  Grid grid;
  if (count > 1) {
    // Old files give a bias the axis of its weights.
    grid.axis = tensor.shape.size() == 1 ? 0 : stated.axis;
    if (grid.axis < 0 || grid.axis >= std::ssize(tensor.shape) ||
        tensor.shape[*grid.axis] != count) {
      RefuseDamaged("it has ", count, " scales for axis ", *grid.axis, " of ",
                    ToString(IntsOf(tensor.shape)));
    }
  }
  grid.scale = Tensor::Uninitialized({kFloat32, Shape(count > 1 ? 1 : 0, count)});
  std::ranges::copy(stated.scale, grid.scale.mutable_data<float>());
  for (const float scale : stated.scale) {
    if (!std::isfinite(scale) || scale < 0) RefuseDamaged("it has the scale ", scale);
  }
  Ints zeros(stated.zero_point.begin(), stated.zero_point.end());
  if (std::ranges::adjacent_find(zeros, std::not_equal_to()) == zeros.end()) zeros.resize(1);
  const Ints range = RangeOf(tensor);
  if ((zeros.size() > 1 && std::ssize(zeros) != count) || std::ranges::min(zeros) < range[0] ||
      std::ranges::max(zeros) > range[1]) {
    RefuseDamaged("its zero points do not fit its scales or its type");
  }
  grid.zero_point =
      Tensor::FromInts({DTypeOf(tensor), Shape(zeros.size() > 1 ? 1 : 0, count)}, zeros);
  return grid;
}

void SetGrid(const Grid& grid, ArrayT& tensor) {
  if (tensor.quantization == nullptr)
    tensor.quantization = std::make_unique<schema::QuantizationT>();
  schema::QuantizationT& stated = *tensor.quantization;
  stated.scale.assign(grid.scale.data<float>(), grid.scale.data<float>() + grid.scale.size());
  stated.zero_point.resize(stated.scale.size());
  for (int64_t i = 0; i < grid.scale.size(); ++i) {
    stated.zero_point[i] = grid.zero_point.IntAt(i % grid.zero_point.size());
  }
  stated.axis = static_cast<int32_t>(grid.axis.value_or(0));
  stated.min = stated.max = {};
}

Tensor ElementsOf(const ArrayT& tensor, const SharedBytes& bytes) {
  const TensorType type = TypeOf(tensor);
  if (tensor.sparsity == nullptr) return Decoded(tensor, type, bytes);
  // A dense level has no more nodes than the file has values or segments to show for them.
  size_t most = 4 * bytes.view.size();
  for (const auto& level : tensor.sparsity->levels) most += ListIn(level->segments).size();
  const std::vector<int64_t> places = PlacesOfValues(*tensor.sparsity, type.shape, most);
  const Tensor kept = Decoded(tensor, {type.dtype, {std::ssize(places)}}, bytes);
  Tensor dense = Tensor::Zeros(type);
  const int size = SizeOf(type.dtype);
  for (size_t i = 0; i < places.size(); ++i) {
    std::memcpy(dense.mutable_data() + places[i] * size, kept.data() + i * size, size);
  }
  return dense;
}

SharedBytes EncodedAs(const ArrayT& tensor, const Tensor& elements) {
  const int bits = BitsOf(tensor);
  const auto held = std::make_shared<const Tensor>(elements.Resident());
  if (bits >= 8) return {BytesOf(*held), held};
  return SharedBytes::Own(PackIntegers(*held, bits));
}

Tensor RealValues(const Tensor& integers, const Grid& grid) {
  Tensor real = Tensor::Uninitialized({kFloat32, integers.shape()});
  if (integers.dtype() == kInt8) {
    Dequantize<int8_t>(integers, grid, real.mutable_data<float>());
  } else if (integers.dtype() == kUInt8) {
    Dequantize<uint8_t>(integers, grid, real.mutable_data<float>());
  } else {
    Dequantize<int64_t>(integers.Cast(kInt64),
                        {grid.scale, grid.zero_point.Cast(kInt64), grid.axis},
                        real.mutable_data<float>());
  }
  return real;
}

}  // namespace flatgrad::importers::tflite
