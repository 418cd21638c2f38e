#include "io/models/samediff/file/container.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "io/archives/zip.h"
#include "io/files/raw_tensor.h"
#include "io/models/samediff/file/array_layout.h"

namespace flatgrad::importers::samediff {
namespace {

constexpr absl::string_view kShardMagic = "SDNB";
constexpr size_t kMaxCopiedPerByte = 64;  // A long name is stored once and read many times.

size_t ListedStrings(const schema::FlatVariable& variable) {
  return flatbuffers::VectorLength(variable.control_inputs());
}
size_t ListedStrings(const schema::FlatNode& node) {
  return flatbuffers::VectorLength(node.control_inputs()) +
         flatbuffers::VectorLength(node.variable_control_inputs());
}
size_t ListedStrings(const schema::UpdaterState& state) {
  return flatbuffers::VectorLength(state.keys());
}

// The verifier counts the tables that it visits, but not the strings. Tables that share one long
// list of those would cost it quadratic time, so this goes through a list of the root's first.
template <typename Item>
bool ListsFewStrings(absl::string_view bytes, flatbuffers::voffset_t field) {
  flatbuffers::Verifier verifier = VerifierOf(bytes);
  if (verifier.VerifyOffset(0) == 0) return false;
  const auto* root = flatbuffers::GetRoot<flatbuffers::Table>(bytes.data());
  if (!root->VerifyTableStart(verifier) || !root->VerifyOffset(verifier, field)) return false;
  const auto* items =
      root->GetPointer<const flatbuffers::Vector<flatbuffers::Offset<Item>>*>(field);
  size_t strings = 0;
  return verifier.VerifyVector(items) && std::ranges::all_of(ListOf(items), [&](const Item* item) {
           return item->Verify(verifier) && (strings += ListedStrings(*item)) <= bytes.size();
         });
}

const schema::FlatGraph* VerifiedGraph(absl::string_view bytes) {
  using schema::FlatGraph;
  if (ListsFewStrings<schema::FlatVariable>(bytes, FlatGraph::VT_VARIABLES) &&
      ListsFewStrings<schema::FlatNode>(bytes, FlatGraph::VT_NODES) &&
      ListsFewStrings<schema::UpdaterState>(bytes, FlatGraph::VT_UPDATER_STATES)) {
    if (const auto* graph = Verified<FlatGraph>(bytes)) return graph;
  }
  const auto* old = Verified<schema::OldGraph>(bytes);
  const auto variables = ListOf(old != nullptr ? old->variables() : nullptr);
  if (!variables.empty() &&
      std::ranges::all_of(variables, [](const auto* one) { return one->device() == -1; })) {
    Refuse("it is a SameDiff graph in the layout of 2018 or before, which flatgrad does not read. ",
           "Export the model again with a newer SameDiff.");
  }
  RefuseDamaged("it starts like a SameDiff graph, but fails verification. It is cut short or ",
                "damaged.");
}

// The format has no signature, so this looks for a root table that lists variables.
bool StartsLikeFlatGraph(absl::string_view bytes) {
  const int64_t size = std::ssize(bytes);
  if (size < 16) return false;
  const int64_t root = ScalarAt<uint32_t>(bytes, 0);
  if (root < 4 || root % 4 != 0 || root > size - 4) return false;
  const int64_t slots = root - ScalarAt<int32_t>(bytes, root);
  if (slots < 4 || slots % 2 != 0 || slots > size - 8) return false;
  const int slots_bytes = ScalarAt<uint16_t>(bytes, slots);
  const int table_bytes = ScalarAt<uint16_t>(bytes, slots + 2);
  const int variables = ScalarAt<uint16_t>(bytes, slots + schema::FlatGraph::VT_VARIABLES);
  return slots_bytes >= 8 && slots_bytes <= 64 && slots_bytes % 2 == 0 && table_bytes <= 256 &&
         variables >= 4 && variables < table_bytes;
}

// Any zip archive but NumPy's, going by the name of its first entry.
bool CouldBeArchive(absl::string_view bytes) {
  constexpr size_t kNameSizeAt = 26;
  constexpr size_t kNameAt = 30;
  return absl::StartsWith(bytes, "PK\3\4") && bytes.size() > kNameAt &&
         !absl::EndsWith(bytes.substr(kNameAt, ScalarAt<uint16_t>(bytes, kNameSizeAt)), ".npy");
}

void RefuseCopies(uint64_t /*limit*/) {
  RefuseDamaged("its tables share so much that the graph would be over ", kMaxCopiedPerByte,
                " times the size of the file");
}

bool HoldsBytes(const schema::FlatArray* array) {
  return array != nullptr &&
         (flatbuffers::VectorLength(array->buffer()) > 0 ||
          flatbuffers::VectorLength(array->chunks()) > 0 || array->appended_bytes() > 0);
}

DType RequiredDType(int code) {
  const std::optional<DType> dtype = DTypeOfCode(code);
  Require(dtype.has_value(), "its array has dtype ", code, ", which flatgrad does not have");
  return *dtype;
}

SharedBytes BytesAt(const SharedBytes& bytes, uint64_t offset, uint64_t size) {
  RequireBytes(bytes.view, offset, size, "its array");
  return bytes.Part(offset, size);
}

}  // namespace

absl::string_view LackingType(int64_t code) {
  if (code >= 50 && code <= 52) return "strings";
  if (code == 15 || code == 16) return "quantised integers";
  return code == 2 ? "float8" : code == 4 ? "half2" : "";
}

absl::string_view LackingKind(const schema::FlatVariable& variable) {
  return variable.kind() == schema::VarType::Sequence ? "sequences" : LackingType(variable.dtype());
}

std::optional<DType> DTypeOfCode(int64_t code) {
  constexpr std::pair<int, DType> kCodes[] = {
      {1, kBool},    {3, kFloat16}, {5, kFloat32},  {6, kFloat64}, {7, kInt8},
      {8, kInt16},   {9, kInt32},   {10, kInt64},   {11, kUInt8},  {12, kUInt16},
      {13, kUInt32}, {14, kUInt64}, {17, kBFloat16}};
  for (const auto& [known, dtype] : kCodes) {
    if (code == known) return dtype;
  }
  if (code != 0 && LackingType(code).empty()) Refuse("it has the unknown dtype ", code);
  return std::nullopt;
}

bool StartsLikeContainer(absl::string_view bytes) {
  return absl::StartsWith(bytes, kShardMagic) || CouldBeArchive(bytes) ||
         StartsLikeFlatGraph(bytes);
}

Container::Container(const SharedBytes& bytes) : allowance_(0, RefuseCopies) {
  if (LooksLikeZip(bytes.view)) {
    AddArchive(bytes);
  } else {
    AddShard(bytes);
  }
  const auto with_nodes = std::ranges::find_if(shards_, [](const Shard& shard) {
    return flatbuffers::VectorLength(shard.graph->nodes()) > 0;
  });
  if (with_nodes != shards_.end()) std::rotate(shards_.begin(), with_nodes, with_nodes + 1);
  for (const Shard& shard : shards_) {
    for (const auto* variable : ListOf(shard.graph->variables())) {
      const absl::string_view name = TextOf(variable->name());
      CountCopy(name.size());
      // The first shard may describe an array that another one holds.
      const bool holds =
          &shard == &shards_.front() ? HoldsBytes(variable->array()) : variable->array() != nullptr;
      if (holds || shard.manifest.contains(name))
        holders_.try_emplace(name, Holder{&shard, variable});
    }
  }
}

void Container::AddArchive(const SharedBytes& bytes) {
  const ZipReader archive(bytes.view);
  for (size_t entry = 0; entry < archive.names().size(); ++entry) {
    Locating([&] { return "entry " + Quoted(archive.names()[entry]); },
             [&] {
               const SharedBytes content = archive.Read(entry);
               if (absl::StartsWith(content.view, kShardMagic)) AddShard(content);
             });
  }
  Require(!shards_.empty(), "it is a zip archive, but holds no shard of a SameDiff model. If it ",
          "holds a model in another format, unpack that.");
}

void Container::AddShard(const SharedBytes& bytes) {
  allowance_.Grant(kCopyCost * kMaxCopiedPerByte * bytes.view.size());
  Shard shard = {.bytes = Aligned(bytes), .has_header = absl::StartsWith(bytes.view, kShardMagic)};
  const absl::string_view view = shard.bytes.view;
  if (!shard.has_header) {
    shard.graph = VerifiedGraph(view);
    shards_.push_back(std::move(shard));
    return;
  }
  const uint64_t version = BigEndianAt(view, 4, 4);
  const uint64_t manifest_start = BigEndianAt(view, 8, 8);
  const uint64_t manifest_bytes = BigEndianAt(view, 16, 8);
  const uint64_t graph_start = BigEndianAt(view, 24, 8);
  Require(version == 1, "the shard has version ", version, ", but flatgrad reads version 1");
  RequireBytes(view, manifest_start, manifest_bytes, "the manifest");
  if (graph_start > manifest_start || graph_start % 8 != 0) {
    RefuseDamaged("the shard's graph cannot start at byte ", graph_start);
  }
  shard.graph = VerifiedGraph(view.substr(graph_start, manifest_start - graph_start));
  // Nothing records where the graph ends, but the arrays after it end at the manifest.
  uint64_t appended_bytes = 0;
  for (const auto* variable : ListOf(shard.graph->variables())) {
    const schema::FlatArray* array = variable->array();
    if (array == nullptr || array->appended_bytes() == 0) continue;
    RequireBytes(view.substr(0, manifest_start), array->appended_offset(), array->appended_bytes(),
                 "an array");
    appended_bytes =
        std::max<uint64_t>(appended_bytes, array->appended_offset() + array->appended_bytes());
  }
  shard.appended_start = manifest_start - appended_bytes;
  if (appended_bytes == 0)
    shard.manifest = ReadManifest(view.substr(manifest_start, manifest_bytes));
  shards_.push_back(std::move(shard));
}

Tensor Container::ValuesOf(const schema::FlatVariable& variable) {
  const auto found = holders_.find(TextOf(variable.name()));
  const auto [shard, held] =
      found != holders_.end() ? found->second : Holder{&shards_.front(), &variable};
  if (held->array() != nullptr) return Decode(*shard, *held->array(), held);
  const auto extent = shard->manifest.find(TextOf(variable.name()));
  const std::vector<int64_t> sizes = Counted(held->shape());
  const auto type = [&] {
    return TensorType{RequiredDType(held->dtype()), {sizes.begin(), sizes.end()}};
  };
  if (extent != shard->manifest.end()) {
    CountCopy(extent->second.bytes);
    return TensorFromBytes(type(),
                           BytesAt(shard->bytes, extent->second.offset, extent->second.bytes));
  }
  // The writer puts an array without elements in no shard.
  const bool is_empty =
      held->kind() <= schema::VarType::Constant && std::ranges::count(sizes, 0) > 0;
  return is_empty ? TensorFromBytes(type(), {}) : Tensor();
}

void Container::ForEachUpdaterState(
    absl::FunctionRef<void(const schema::UpdaterState&, Decoder)> visit) {
  for (const Shard& shard : shards_) {
    for (const auto* state : ListOf(shard.graph->updater_states())) {
      visit(*state, [&](const schema::FlatArray& array) { return Decode(shard, array, nullptr); });
    }
  }
}

SharedBytes Container::InlineBytes(const Shard& shard, const schema::FlatArray& array) {
  const auto view_of = [](const flatbuffers::Vector<uint8_t>* data) {
    if (data == nullptr) return absl::string_view("");
    return absl::string_view(reinterpret_cast<const char*>(data->data()), data->size());
  };
  std::vector<const schema::BufferChunk*> chunks = ListOf(array.chunks());
  if (chunks.empty()) return {view_of(array.buffer()), shard.bytes.owner};
  std::ranges::sort(chunks, {}, [](const auto* chunk) { return chunk->index(); });
  std::string joined;
  for (const auto* chunk : chunks) {
    CountCopy(view_of(chunk->data()).size());
    absl::StrAppend(&joined, view_of(chunk->data()));
  }
  return SharedBytes::Own(std::move(joined));
}

Tensor Container::Decode(const Shard& shard, const schema::FlatArray& array,
                         const schema::FlatVariable* variable) {
  Require(!array.is_external(), "its values are in another file, which flatgrad does not read");
  Require(flatbuffers::VectorLength(array.shape()) <= 2 * kMaxRank + 4, "its array has over ",
          kMaxRank, " axes");
  ArrayLayout layout = LayoutOf(ListOf(array.shape()), static_cast<uint8_t>(array.byte_order()),
                                /*may_be_plain=*/shard.has_header);
  const auto extent = shard.manifest.find(TextOf(variable != nullptr ? variable->name() : nullptr));
  // A shard has neither sizes nor bytes for an empty array of rank 0.
  if (flatbuffers::VectorLength(array.shape()) == 0 && !HoldsBytes(&array) &&
      extent == shard.manifest.end()) {
    layout.shape = {0};
  }
  const bool empty = ElementCount(layout.shape) == 0;
  // An empty array's own dtype can be wrong.
  const bool by_variable =
      variable != nullptr && variable->dtype() != 0 && (empty || array.dtype() == 0);
  const DType dtype = RequiredDType(by_variable ? variable->dtype() : array.dtype());
  if (empty) return Tensor::Zeros({dtype, layout.shape});

  SharedBytes bytes;
  if (shard.has_header && array.appended_bytes() != 0) {
    bytes = BytesAt(shard.bytes, shard.appended_start + array.appended_offset(),
                    array.appended_bytes());
    layout.order = std::endian::little;
  } else if (extent != shard.manifest.end() && !HoldsBytes(&array)) {
    bytes = BytesAt(shard.bytes, extent->second.offset, extent->second.bytes);
    layout.order = std::endian::little;
  } else {
    bytes = InlineBytes(shard, array);
  }
  CountCopy(bytes.view.size());
  return ElementsOf(layout, dtype, bytes);
}

}  // namespace flatgrad::importers::samediff
