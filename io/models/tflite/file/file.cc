#include "io/models/tflite/file/file.h"

#include "absl/strings/str_split.h"
#include "flatbuffers/minireflect.h"
#include "io/files/allowance.h"
#include "io/files/external_data.h"
#include "io/files/raw_tensor.h"
#include "io/models/kit/flatbuffer.h"

namespace flatgrad::importers::tflite {
namespace {

// In the order of their codes.
constexpr char kOperators[] =
    "ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE "  // 0
    "EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED "
    "HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC "  // 10
    "LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU "
    "RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH "  // 20
    "CONCAT_EMBEDDINGS "
    "SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER "  // 30
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE "
    "MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE "  // 40
    "BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT "
    "LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM "  // 50
    "LESS NEG "
    "PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE "  // 60
    "TILE "
    "EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN "                   // 70
    "FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT "  // 80
    "UNPACK REDUCE_MIN "
    "FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR "  // 90
    "LEAKY_RELU SQUARED_DIFFERENCE "
    "MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE "             // 100
    "RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF "  // 110
    "WHILE "
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM "  // 120
    "BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE "
    "BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND "  // 130
    "HASHTABLE_IMPORT HASHTABLE_SIZE "
    "REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS "  // 140
    "RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL "
    "GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX "  // 150
    "UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST "
    "BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE "  // 160
    "STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP "
    "STABLEHLO_CONCATENATE "
    "STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL "  // 170
    "STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL "
    "STABLEHLO_FLOOR "
    "STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER "  // 180
    "STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH "
    "STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE "  // 190
    "STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL "
    "STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT "
    "STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE "  // 200
    "STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT "
    "STABLEHLO_CBRT STABLEHLO_CASE";

using flatbuffers::TypeTable;

// Looks over verified tables before they are unpacked. They may share their contents, so that a
// small file would unfold without bound.
class Survey {
 public:
  explicit Survey(size_t file_bytes) : allowance_((1 << 20) + 16 * file_bytes, RefuseUnfolding) {}

  void Table(const uint8_t* at, const TypeTable* type) {
    constexpr int kUnpackedBytes = 64;  // About those of a table.
    allowance_.Spend(kUnpackedBytes);
    const auto* table = reinterpret_cast<const flatbuffers::Table*>(at);
    const size_t slots = flatbuffers::ReadScalar<uint16_t>(table->GetVTable()) / 2;
    const uint8_t* previous = nullptr;
    for (size_t slot = 0; slot + 2 < slots; ++slot) {
      allowance_.Spend(1);
      const uint8_t* field = table->GetAddressOf(flatbuffers::FieldIndexToOffset(slot));
      if (field != nullptr && slot >= type->num_elems) {
        has_unknown_fields = true;
      } else if (field != nullptr && type != schema::BufferTypeTable()) {
        Field(field, previous, type->type_codes[slot], *type);
      }
      previous = field;
    }
  }

  const flatbuffers::Verifier* verifier = nullptr;
  bool has_unknown_fields = false;

 private:
  static void RefuseUnfolding(uint64_t limit) {
    Refuse("its tables share their contents, and unfold to over the limit of ", limit, " bytes");
  }

  static const uint8_t* Behind(const uint8_t* offset) {
    return offset + flatbuffers::ReadScalar<uint32_t>(offset);
  }

  void Field(const uint8_t* field, const uint8_t* previous, flatbuffers::TypeCode code,
             const TypeTable& table) {
    const TypeTable* inner = code.sequence_ref < 0 ? nullptr : table.type_refs[code.sequence_ref]();
    const auto base = static_cast<flatbuffers::ElementaryType>(code.base_type);
    if (code.is_repeating != 0 || base == flatbuffers::ET_STRING) {
      const uint8_t* list = Behind(field);
      const uint64_t count = flatbuffers::ReadScalar<uint32_t>(list);
      allowance_.Spend(code.is_repeating != 0 ? count * InlineSize(base, inner) : count);
      for (uint64_t i = 1; base == flatbuffers::ET_SEQUENCE && i <= count; ++i) {
        Table(Behind(list + 4 * i), inner);
      }
    } else if (base == flatbuffers::ET_SEQUENCE && inner->st == flatbuffers::ST_TABLE) {
      Table(Behind(field), inner);
    } else if (base == flatbuffers::ET_SEQUENCE && previous != nullptr && *previous != 0) {
      Member(Behind(field), *previous, *inner);
    }
  }

  // One of an unknown kind has not been verified. It can be written again only if it is empty.
  void Member(const uint8_t* at, uint8_t kind, const TypeTable& members) {
    const int64_t place = flatbuffers::LookupEnum(kind, members.values, members.num_elems);
    if (place >= 0 && place < static_cast<int64_t>(members.num_elems)) {
      return Table(at, members.type_refs[members.type_codes[place].sequence_ref]());
    }
    static constexpr TypeTable kNoFields = {flatbuffers::ST_TABLE};
    flatbuffers::Verifier own = *verifier;
    if (!own.VerifyTableStart(at)) RefuseDamaged("an operator's options lie outside the file");
    Table(at, &kNoFields);
  }

  Allowance allowance_;
};

template <typename Object, typename Table>
void Unpack(const flatbuffers::Vector<flatbuffers::Offset<Table>>* tables,
            std::vector<std::unique_ptr<Object>>& objects) {
  for (const Table* table : ListOf(tables)) objects.emplace_back(table->UnPack());
}

template <typename Object>
auto Pack(flatbuffers::FlatBufferBuilder& builder,
          const std::vector<std::unique_ptr<Object>>& objects) {
  std::vector<flatbuffers::Offset<typename Object::TableType>> tables;
  for (const auto& object : objects) tables.push_back(Object::TableType::Pack(builder, &*object));
  return builder.CreateVector(tables);
}

void RequireIndex(int64_t index, size_t count, const char* what) {
  if (index >= 0 && static_cast<size_t>(index) < count) return;
  RefuseDamaged("it refers to ", what, " ", index, ", but has ", count);
}

void CheckLinks(const File& file) {
  for (const auto& subgraph : file.model.subgraphs) {
    const auto check = [&](const std::vector<int32_t>& tensors, bool are_optional = false) {
      for (const int32_t tensor : tensors) {
        if (tensor != -1 || !are_optional) RequireIndex(tensor, subgraph->tensors.size(), "tensor");
      }
    };
    check(subgraph->inputs);
    check(subgraph->outputs);
    for (const auto& op : subgraph->operators) {
      RequireIndex(op->code_index, file.model.codes.size(), "operator code");
      check(op->inputs, /*are_optional=*/true);
      check(op->outputs);
    }
    for (const auto& each : subgraph->tensors) {
      RequireIndex(each->buffer, file.buffers.size(), "buffer");
      Require(each->shape.size() <= kMaxRank, "a tensor has over the limit of ", kMaxRank, " axes");
    }
  }
  for (const auto& each : file.model.metadata)
    RequireIndex(each->buffer, file.buffers.size(), "buffer");
  for (const auto& signature : file.model.signatures) {
    const size_t count = file.Subgraph(signature->subgraph).tensors.size();
    for (const auto& port : signature->inputs) RequireIndex(port->tensor, count, "tensor");
    for (const auto& port : signature->outputs) RequireIndex(port->tensor, count, "tensor");
  }
}

SharedBytes Outside(const SharedBytes& whole, uint64_t offset, uint64_t size) {
  RequireBytes(whole.view, offset, size, "a buffer");
  return whole.Part(offset, size);
}

// Makes them buffers like any other.
void ReadExternalBuffers(const schema::Model& root, const std::string& folder, File& file) {
  ExternalData external(folder);
  const auto names = ListOf(root.external_files());
  std::map<uint32_t, uint32_t> buffer_of;  // By id.
  uint64_t read_bytes = 0;
  for (const schema::ExternalBuffer* buffer : ListOf(root.external_buffers())) {
    RequireIndex(buffer->file(), names.size(), "external file");
    const std::string name(TextOf(names[buffer->file()]->name()));
    About("external file " + Quoted(name), [&] {
      const absl::string_view packing = TextOf(buffer->packing());
      Require(packing.empty() || packing == "unpacked", "its packing ", Quoted(packing),
              " is not supported");
      const InputFile part =
          RequirePart(external.File(name), buffer->offset(), buffer->size(), "a buffer");
      read_bytes += part.size();
      Require(read_bytes <= 4 * external.opened_bytes(), "its buffers overlap over 4 times");
      buffer_of[buffer->id()] = file.AddBuffer(part.Read());
    });
  }
  file.total_bytes += external.opened_bytes();
  for (const auto& subgraph : file.model.subgraphs) {
    for (const auto& tensor : subgraph->tensors) {
      if (tensor->external_buffer == 0) continue;
      const auto found = buffer_of.find(std::exchange(tensor->external_buffer, 0));
      if (found == buffer_of.end()) RefuseDamaged(Quoted(tensor->name), " has no external buffer");
      tensor->buffer = found->second;
    }
  }
}

// Drops the buffers that nothing uses, and keeps one of those that are the same piece of memory.
void CollectBuffers(File& file) {
  std::vector<SharedBytes> kept(1);
  std::map<std::pair<const char*, size_t>, uint32_t> numbers;
  const auto renumber = [&](uint32_t& buffer) {
    const SharedBytes& bytes = file.buffers[buffer];
    buffer = 0;
    if (bytes.view.empty()) return;
    const auto [entry, added] =
        numbers.try_emplace({bytes.view.data(), bytes.view.size()}, kept.size());
    if (added) kept.push_back(bytes);
    buffer = entry->second;
  };
  for (const auto& subgraph : file.model.subgraphs) {
    for (const auto& tensor : subgraph->tensors) renumber(tensor->buffer);
  }
  for (const auto& entry : file.model.metadata) renumber(entry->buffer);
  file.buffers = std::move(kept);
}

constexpr uint64_t kAlignment = 16;  // Of a buffer, in bytes.

uint64_t Padded(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// The buffers lie inside, or else one after another from `outside` on.
flatbuffers::DetachedBuffer Packed(const File& file, std::optional<uint64_t> outside) {
  flatbuffers::FlatBufferBuilder builder;
  std::vector<flatbuffers::Offset<schema::Buffer>> buffers;
  for (const SharedBytes& buffer : file.buffers) {
    const size_t size = buffer.view.size();
    if (size == 0) {
      buffers.push_back(schema::CreateBuffer(builder));
    } else if (outside) {
      buffers.push_back(schema::CreateBuffer(builder, 0, *outside, size));
      *outside += Padded(size);
    } else {
      builder.ForceVectorAlignment(size, 1, kAlignment);
      const auto* data = reinterpret_cast<const uint8_t*>(buffer.view.data());
      buffers.push_back(schema::CreateBuffer(builder, builder.CreateVector(data, size)));
    }
  }
  const schema::ModelT& model = file.model;
  const auto buffer_list = builder.CreateVector(buffers);
  const auto codes = Pack(builder, model.codes);
  const auto subgraphs = Pack(builder, model.subgraphs);
  const auto metadata = Pack(builder, model.metadata);
  const auto signatures = Pack(builder, model.signatures);
  const auto description = builder.CreateString(model.description);
  FinishModelBuffer(builder,
                    schema::CreateModel(builder, model.version, codes, subgraphs, description,
                                        buffer_list, 0, metadata, signatures));
  return builder.Release();
}

}  // namespace

File::File(const SharedBytes& whole, const std::string& folder)
    : bytes(Aligned(whole)), total_bytes(whole.view.size()) {
  const auto* root = Verified<schema::Model>(bytes.view);
  if (root == nullptr) {
    RefuseDamaged("the TFLite model is cut short or damaged. Copy or convert it again.");
  }
  model.version = root->version();
  Require(model.version == 3, "it is of version ", model.version, " of TFLite's format, not 3");
  const flatbuffers::Verifier verifier = VerifierOf(bytes.view);
  Survey survey(total_bytes);
  survey.verifier = &verifier;
  survey.Table(reinterpret_cast<const uint8_t*>(root), schema::ModelTypeTable());
  has_unknown_fields = survey.has_unknown_fields;

  model.description = std::string(TextOf(root->description()));
  Unpack(root->codes(), model.codes);
  Unpack(root->subgraphs(), model.subgraphs);
  Unpack(root->metadata(), model.metadata);
  Unpack(root->signatures(), model.signatures);
  for (const schema::Buffer* buffer : ListOf(root->buffers())) {
    const auto* data = buffer->data();
    AddBuffer(buffer->offset() > 1 ? Outside(bytes, buffer->offset(), buffer->size())
              : data == nullptr
                  ? SharedBytes()
                  : SharedBytes{{reinterpret_cast<const char*>(data->data()), data->size()},
                                bytes.owner});
  }
  buffers.resize(std::max<size_t>(buffers.size(), 1));
  buffers[0] = {};
  CheckLinks(*this);
  ReadExternalBuffers(*root, folder, *this);
  size_t options_bytes = 0;
  for (const auto& subgraph : model.subgraphs) {
    for (const auto& op : subgraph->operators) {
      const uint64_t offset = std::exchange(op->outside_options_offset, 0);
      const uint64_t size = std::exchange(op->outside_options_size, 0);
      if (offset <= 1) continue;
      const absl::string_view options = Outside(bytes, offset, size).view;
      options_bytes += size;
      if (options_bytes > total_bytes) RefuseDamaged("its operators' options overlap");
      op->custom_options.assign(options.begin(), options.end());
    }
  }
}

std::string File::NameOf(const OperatorT& op) const {
  static const auto* const kNames =
      new std::vector<absl::string_view>(absl::StrSplit(kOperators, ' '));
  const schema::OperatorCodeT& entry = *model.codes[op.code_index];
  const int code = std::max<int>(entry.old_code, entry.code);
  if (code < 0 || code >= std::ssize(*kNames)) return absl::StrCat("operator ", code);
  constexpr size_t kLongestName = 256;
  if ((*kNames)[code] == "CUSTOM") return "CUSTOM/" + entry.custom_name.substr(0, kLongestName);
  return std::string((*kNames)[code]);
}

const SubGraphT& File::Subgraph(int64_t index) const {
  RequireIndex(index, model.subgraphs.size(), "subgraph");
  return *model.subgraphs[index];
}

uint32_t File::AddBuffer(SharedBytes added) {
  buffers.push_back(std::move(added));
  return buffers.size() - 1;
}

SharedBytes File::Metadata(absl::string_view name) const {
  for (const auto& entry : model.metadata) {
    if (entry->name == name) return buffers[entry->buffer];
  }
  return {};
}

std::vector<ZipEntry> File::Attachments() const {
  // The last record of an archive takes 22 bytes, and then a comment, whose length it ends with.
  constexpr size_t kRecordBytes = 22;
  const absl::string_view end =
      bytes.view.substr(bytes.view.size() - std::min<size_t>(bytes.view.size(), 1 << 17));
  const size_t record = end.rfind("PK\x05\x06");
  if (record == absl::string_view::npos || end.size() - record < kRecordBytes ||
      ScalarAt<uint16_t>(end, record + kRecordBytes - 2) != end.size() - record - kRecordBytes ||
      ScalarAt<uint16_t>(end, record + 10) == 0) {
    return {};
  }
  // Offsets count from the start of the file, unless the archive was only appended to it.
  const size_t stated =
      size_t{ScalarAt<uint32_t>(end, record + 12)} + ScalarAt<uint32_t>(end, record + 16);
  const size_t found = bytes.view.size() - end.size() + record;
  const bool is_appended = stated < found && LooksLikeZip(bytes.view.substr(found - stated));
  const ZipReader archive(bytes.Part(is_appended ? found - stated : 0));
  const size_t most = (size_t{1} << 26) + bytes.view.size();
  Require(archive.unpacked_bytes() <= most, "its archive unpacks to over the limit of ", most,
          " bytes");
  std::vector<ZipEntry> entries;
  for (size_t index = 0; index < archive.names().size(); ++index) {
    entries.push_back({archive.names()[index], {archive.Read(index)}});
  }
  return entries;
}

void WriteModel(File file, const std::vector<ZipEntry>& attachments, ByteSink sink) {
  CollectBuffers(file);
  // An offset takes 8 bytes whatever it is, so the size is known from a first try.
  const uint64_t tables = Padded(Packed(file, kAlignment).size());
  uint64_t total = tables;
  for (const SharedBytes& buffer : file.buffers) total += Padded(buffer.view.size()) + kAlignment;
  const bool fits = total < FLATBUFFERS_MAX_BUFFER_SIZE;
  const flatbuffers::DetachedBuffer flat =
      Packed(file, fits ? std::nullopt : std::optional(tables));
  uint64_t written = 0;
  const auto write = [&](absl::string_view piece) {
    sink(piece);
    sink(std::string(Padded(piece.size()) - piece.size(), 0));
    written += Padded(piece.size());
  };
  write({reinterpret_cast<const char*>(flat.data()), flat.size()});
  for (const SharedBytes& buffer : file.buffers) {
    if (!fits) write(buffer.view);
  }
  if (!attachments.empty()) WriteZip(attachments, sink, written);
}

}  // namespace flatgrad::importers::tflite
