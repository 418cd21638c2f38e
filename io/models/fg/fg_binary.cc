// The .fg container, and a Graph's way into the schema's tables.
#include <xxhash.h>

#include "absl/strings/match.h"
#include "base/memory.h"
#include "flatbuffers/flexbuffers.h"
#include "graph/origin.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "io/models/signature/signature_text.h"
#include "schema/graph_generated.h"

namespace flatgrad {
namespace {

using flatbuffers::Offset;
template <typename T>
using ListOffset = Offset<flatbuffers::Vector<Offset<T>>>;
using BytesOffset = Offset<flatbuffers::Vector<uint8_t>>;

// Below this, a block's padding and its record would outweigh what mapping it saves.
constexpr int64_t kMinBlockBytes = 256;
// FlatBuffers aborts at 2 GiB. The rest is room for the lists of tables that are still open.
constexpr size_t kMaxFlatBufferBytes = size_t{3} << 29;

void EncodeValue(bool value, flexbuffers::Builder& flex) { flex.Bool(value); }
void EncodeValue(int64_t value, flexbuffers::Builder& flex) { flex.Int(value); }
void EncodeValue(double value, flexbuffers::Builder& flex) { flex.Double(value); }
void EncodeValue(const std::string& value, flexbuffers::Builder& flex) { flex.String(value); }
template <typename List>
void EncodeValue(const List& list, flexbuffers::Builder& flex) {
  flex.Vector([&] {
    for (const auto& item : list) EncodeValue(item, flex);
  });
}
void EncodeValue(const Attr& attr, flexbuffers::Builder& flex) {
  std::visit([&](const auto& value) { EncodeValue(value, flex); }, attr.variant());
}

class Encoder {
 public:
  explicit Encoder(const Graph& graph) {
    schema::FinishGraphBuffer(out_, EncodeGraph(graph, kFormatVersion));
  }

  absl::string_view flatbuffer() const {
    return {reinterpret_cast<const char*>(out_.GetBufferPointer()), out_.GetSize()};
  }
  const std::vector<absl::string_view>& blocks() const { return blocks_; }

 private:
  void RequireRoom(size_t bytes) const {
    if (out_.GetSize() + bytes <= kMaxFlatBufferBytes) return;
    Refuse("the graph's names, nodes and attributes take over 1.5 GiB, which is the limit");
  }

  Offset<flatbuffers::String> Text(absl::string_view text) {
    RequireRoom(text.size());
    return out_.CreateString(text.data(), text.size());
  }
  Offset<flatbuffers::String> TextIfAny(absl::string_view text) {
    return text.empty() ? 0 : Text(text);
  }

  ListOffset<flatbuffers::String> Names(const Graph& graph, absl::Span<const ValueId> values) {
    absl::InlinedVector<Offset<flatbuffers::String>, 4> names;
    for (const ValueId value : values) {
      names.push_back(Text(value == kNoValue ? absl::string_view() : graph.NameOf(value)));
    }
    return out_.CreateVector(names.data(), names.size());
  }

  template <typename Entries>
  BytesOffset EncodeMap(const Entries& entries) {
    if (entries.empty()) return 0;
    flex_.Clear();
    flex_.Map([&] {
      for (const auto& [key, value] : entries) {
        CheckMapKey(key);
        flex_.Key(key);
        EncodeValue(value, flex_);
      }
    });
    flex_.Finish();
    RequireRoom(flex_.GetSize());
    out_.ForceVectorAlignment(flex_.GetSize(), 1, sizeof(double));
    return out_.CreateVector(flex_.GetBuffer());
  }

  schema::Block AddBlock(absl::string_view bytes) {
    const schema::Block block(next_offset_, bytes.size(), FgChecksum(bytes));
    blocks_.push_back(bytes);
    next_offset_ += RoundUp(static_cast<int64_t>(bytes.size()), kAlignmentBytes);
    return block;
  }

  Offset<schema::Leaf> EncodeLeaf(absl::string_view name, const Leaf& leaf) {
    if (leaf.data && !DeclaresItsData(leaf) && leaf.kind != LeafKind::kInput) {
      return EncodeLeaf(name, LeafHolding(leaf.data));
    }
    Offset<schema::Leaf> fallback;
    BytesOffset bytes;
    std::optional<schema::Block> block;
    if (leaf.data && !DeclaresItsData(leaf)) {
      fallback = EncodeLeaf("", LeafHolding(leaf.data));
    } else if (leaf.data && leaf.data.bytes() >= kMinBlockBytes) {
      block = AddBlock(BytesOf(leaf.data));
    } else if (leaf.data) {
      bytes = out_.CreateVector(leaf.data.data<uint8_t>(), leaf.data.bytes());
    }
    const auto name_text = TextIfAny(name);
    const auto dtype = TextIfAny(leaf.dtype ? NameOf(*leaf.dtype) : "");
    const auto shape = leaf.shape ? out_.CreateVector(leaf.shape->data(), leaf.shape->size()) : 0;
    const auto initializer = leaf.data ? 0 : TextIfAny(leaf.initializer);
    return schema::CreateLeaf(out_, name_text, dtype, shape, /*values=*/0, /*ints=*/0, /*uints=*/0,
                              bytes, block ? &*block : nullptr, initializer, fallback);
  }

  ListOffset<schema::Leaf> EncodeLeaves(const Graph& graph, LeafKind kind) {
    std::vector<Offset<schema::Leaf>> tables;
    for (const Leaf& leaf : graph.leaves) {
      if (leaf.kind == kind) tables.push_back(EncodeLeaf(graph.NameOf(leaf.value), leaf));
    }
    return out_.CreateVector(tables);
  }

  // Each text is stored once, since a model's layers repeat a few lines.
  Offset<schema::Origin> EncodeOrigin(const Origin* origin) {
    if (origin == nullptr) return 0;
    RequireRoom(3 * kMaxOriginBytes);
    const auto shared = [&](const std::string& text) {
      return text.empty() ? 0 : out_.CreateSharedString(text);
    };
    const auto source = shared(SourceToSave(*origin));
    const auto module = shared(origin->module);
    const auto code = shared(origin->code);
    return schema::CreateOrigin(out_, source, module, code);
  }

  ListOffset<schema::Node> EncodeNodes(const Graph& graph) {
    std::vector<Offset<schema::Node>> tables;
    tables.reserve(graph.nodes.size());
    for (const Node& node : graph.nodes) {
      const auto op = Text(node.op);
      const auto inputs = Names(graph, node.inputs);
      const auto outputs = Names(graph, node.outputs);
      const auto attrs = EncodeMap(node.attrs);
      const auto name = HasDefaultName(graph, node) ? 0 : Text(node.name);
      const auto origin = EncodeOrigin(node.origin.get());
      tables.push_back(schema::CreateNode(out_, op, inputs, outputs, attrs, name, origin));
    }
    return out_.CreateVector(tables);
  }

  // Each part gets a statement of its own, so that the bytes do not depend on the order in which a
  // compiler evaluates arguments.
  Offset<schema::Graph> EncodeGraph(const Graph& graph, uint32_t version) {
    const auto name = TextIfAny(graph.name);
    const auto inputs = EncodeLeaves(graph, LeafKind::kInput);
    const auto parameters = EncodeLeaves(graph, LeafKind::kParameter);
    const auto constants = EncodeLeaves(graph, LeafKind::kConstant);
    const auto nodes = EncodeNodes(graph);
    const auto outputs = Names(graph, graph.outputs);
    const auto losses = Names(graph, graph.losses);
    const auto metadata = EncodeMap(MetadataToSave(graph));
    std::vector<Offset<schema::Graph>> functions;
    for (const Graph& function : graph.functions) functions.push_back(EncodeGraph(function, 0));
    return schema::CreateGraph(out_, version, name, inputs, parameters, constants, nodes, outputs,
                               losses, out_.CreateVector(functions), metadata);
  }

  flatbuffers::FlatBufferBuilder out_;
  flexbuffers::Builder flex_;
  std::vector<absl::string_view> blocks_;
  uint64_t next_offset_ = 0;
};

void WritePadded(absl::string_view bytes, ByteSink sink) {
  constexpr char kZeros[kAlignmentBytes] = {};
  sink(bytes);
  sink({kZeros, -bytes.size() % kAlignmentBytes});
}

}  // namespace

uint64_t FgChecksum(absl::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

void CheckMapKey(absl::string_view key) {
  if (absl::StrContains(key, '\0')) Refuse("the name ", Quoted(key), " holds a zero byte");
}

Graph ReadFgFile(const InputFile& file) {
  Require(LooksLikeFg(file.Head().view), "it is not a .fg file");
  const size_t size = file.size();
  const InputFile body = file.Part(0, size - std::min(size, sizeof(FgTrailer)));
  const auto trailer = ScalarAt<FgTrailer>(file.Part(body.size()).Read().view, 0);
  if (trailer.magic != FgTrailer::kMagic) {
    RefuseDamaged("it is cut short: its ", size,
                  " bytes do not end as a .fg file does. Copy or save it again.");
  }
  const SharedBytes graph = Aligned(body.Part(0, trailer.flatbuffer_bytes).Read());
  const absl::string_view flatbuffer = graph.view;
  if (flatbuffer.size() != trailer.flatbuffer_bytes ||
      flatbuffer.size() >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      FgChecksum(flatbuffer) != trailer.flatbuffer_checksum) {
    RefuseDamaged("it is damaged: the graph's checksum does not match");
  }
  VerifyFg(flatbuffer);
  const size_t blocks_start = RoundUp(static_cast<int64_t>(flatbuffer.size()), kAlignmentBytes);
  return DecodeFg(flatbuffer, body.Part(blocks_start));
}

void WriteFg(const Graph& graph, ByteSink sink) {
  const Encoder encoder(graph);
  WritePadded(encoder.flatbuffer(), sink);
  for (const absl::string_view block : encoder.blocks()) WritePadded(block, sink);
  const FgTrailer trailer{encoder.flatbuffer().size(), FgChecksum(encoder.flatbuffer())};
  sink(BytesOfScalar(trailer));
}

}  // namespace flatgrad
