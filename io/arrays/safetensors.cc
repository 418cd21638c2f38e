// safetensors: a 64-bit length, a JSON header of that length, then the elements.
#include <algorithm>

#include "base/memory.h"
#include "io/arrays/array_formats.h"
#include "io/files/bounded_json.h"
#include "io/files/json.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr absl::string_view kMetadataKey = "__metadata__";
// By DType.
constexpr absl::string_view kCodes[kDTypeCount] = {"BOOL", "I8",  "I16", "I32",  "I64", "U8", "U16",
                                                   "U32",  "U64", "F16", "BF16", "F32", "F64"};

Ints Sizes(const Json& entry, const char* key) {
  const Json& list = FieldOf(entry, key);
  if (!list.is_array()) RefuseDamaged("it has no list \"", key, "\"");
  Ints sizes;
  for (const Json& item : list) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) {
      RefuseDamaged("its \"", key, "\" holds something other than sizes");
    }
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

DType DTypeOf(const Json& entry) {
  const Json& field = FieldOf(entry, "dtype");
  if (!field.is_string()) RefuseDamaged("it has no \"dtype\"");
  const auto& code = field.get_ref<const std::string&>();
  const auto* found = std::ranges::find(kCodes, absl::string_view(code));
  Require(found != std::end(kCodes), "it has dtype ", Quoted(code),
          ", which flatgrad lacks. Save it as F32, F16 or BF16.");
  return static_cast<DType>(found - std::begin(kCodes));
}

// `unclaimed_bytes` keeps overlapping entries from unfolding a small file into many large copies.
StoredArray OpenEntry(const Json& entry, const InputFile& data, size_t& unclaimed_bytes) {
  const TensorType type{DTypeOf(entry), Sizes(entry, "shape")};
  const Ints range = Sizes(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1]) {
    RefuseDamaged("its \"data_offsets\" are ", ToString(range), ", not a start and an end");
  }
  const size_t size = range[1] - range[0];
  const InputFile elements = RequirePart(data, range[0], size, "the array");
  if (size > unclaimed_bytes) RefuseDamaged("its elements overlap another array's");
  unclaimed_bytes -= size;
  return {type, elements};
}

}  // namespace

bool LooksLikeSafetensors(absl::string_view bytes) {
  return bytes.size() > kLengthBytes && bytes[kLengthBytes] == '{' &&
         ScalarAt<uint64_t>(bytes, 0) <= kMaxHeaderBytes;
}

StoredArrays OpenSafetensors(const InputFile& file, NameFilter wanted) {
  const SharedBytes head = file.Head();
  Require(LooksLikeSafetensors(head.view), "it is not a safetensors file");
  const auto length = ScalarAt<uint64_t>(head.view, 0);
  const Json header =
      ParseBoundedJson(RequirePart(file, kLengthBytes, length, "the header").Read().view);
  if (!header.is_object()) RefuseDamaged("its safetensors header is damaged: it is not valid JSON");

  const InputFile data = file.Part(kLengthBytes + length);
  size_t unclaimed_bytes = data.size();
  StoredArrays arrays;
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() == kMetadataKey || !wanted(entry.key())) continue;
    arrays.emplace(entry.key(), Locating([&] { return "array " + Quoted(entry.key()); },
                                         [&] { return OpenEntry(*entry, data, unclaimed_bytes); }));
  }
  return arrays;
}

void WriteSafetensors(const NamedTensors& arrays, ByteSink sink) {
  Require(!arrays.contains(kMetadataKey), "safetensors reserves the name ", kMetadataKey);
  // The format allows no gaps, so the widest elements go first, which keeps all of them aligned.
  std::vector<absl::string_view> blocks;
  Json header = Json::object();
  int64_t offset = 0;
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : arrays) {
      if (SizeOf(tensor.dtype()) != width) continue;
      Json& entry = header[name];
      entry["dtype"] = std::string(kCodes[static_cast<int>(tensor.dtype())]);
      entry["shape"] = std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end());
      entry["data_offsets"] = std::vector<int64_t>{offset, offset + tensor.bytes()};
      offset += tensor.bytes();
      blocks.push_back(BytesOf(tensor));
    }
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    Refuse("an array's name is not UTF-8, which safetensors requires");
  }
  const uint64_t length =
      RoundUp(int64_t{kLengthBytes} + std::ssize(text), kAlignmentBytes) - kLengthBytes;
  Require(length <= kMaxHeaderBytes, "the arrays' names are too long for safetensors");
  text.resize(length, ' ');
  sink(BytesOfScalar(length));
  sink(text);
  for (const absl::string_view block : blocks) sink(block);
}

}  // namespace flatgrad
