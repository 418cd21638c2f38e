// Runs FlatBuffers' verifier on a .fg file, in time that is bounded by the file's size.
//
// The verifier limits how many tables it visits, but not the lists in them. All of them may point
// at one long list, or into it, which would take it quadratic time. So this first counts the items
// that the verifier will meet.
#include "flatbuffers/flexbuffers.h"
#include "io/files/raw_tensor.h"
#include "io/models/fg/fg_layout.h"
#include "schema/graph_generated.h"

namespace flatgrad {
namespace {

void RequireWellFormed(bool well_formed) {
  if (!well_formed) RefuseDamaged("it is not a well-formed .fg file");
}

// A place in a FlexBuffer that is not yet verified, and how many bytes each number there takes.
struct FlexSlot {
  absl::string_view buffer;
  uint64_t at;  // May have wrapped around, and is checked when it is read.
  uint64_t width;

  uint64_t Number() const {
    uint64_t number = 0;
    RequireWellFormed(width >= 1 && width <= sizeof number && at < buffer.size() &&
                      width <= buffer.size() - at);
    std::memcpy(&number, buffer.data() + at, width);
    return number;
  }
  FlexSlot Following(uint64_t slots) const { return {buffer, at + slots * width, width}; }
  FlexSlot Preceding(uint64_t slots) const { return {buffer, at - slots * width, width}; }
  // The number here is an offset, backwards.
  FlexSlot Target(uint64_t target_width) const { return {buffer, at - Number(), target_width}; }
};

class ItemCounter {
 public:
  ItemCounter(flatbuffers::Verifier& verifier, Allowance allowance)
      : verifier_(verifier), allowance_(allowance) {}

  void CountGraph(const schema::Graph& graph) {
    using enum schema::Graph::FlatBuffersVTableOffset;
    StartTable(&graph, {VT_NODES, VT_OUTPUTS, VT_LOSSES, VT_FUNCTIONS, VT_METADATA});
    CountList(graph.outputs());
    CountList(graph.losses());
    CountFlexBuffer(graph.metadata());
    for (uint32_t i = 0, size = CountList(graph.nodes()); i < size; ++i) {
      CountNode(*graph.nodes()->Get(i));
    }
    for (uint32_t i = 0, size = CountList(graph.functions()); i < size; ++i) {
      CountGraph(*graph.functions()->Get(i));
    }
    verifier_.EndTable();
  }

 private:
  void StartTable(const void* start, std::initializer_list<flatbuffers::voffset_t> fields) {
    const auto& table = *static_cast<const flatbuffers::Table*>(start);
    RequireWellFormed(table.VerifyTableStart(verifier_));
    for (const auto field : fields) RequireWellFormed(table.VerifyOffset(verifier_, field));
  }

  template <typename Item>
  uint32_t CountList(const flatbuffers::Vector<Item>* list) {
    RequireWellFormed(verifier_.VerifyVector(list));
    const uint32_t size = list == nullptr ? 0 : list->size();
    allowance_.Spend(size);
    return size;
  }

  void CountNode(const schema::Node& node) {
    using enum schema::Node::FlatBuffersVTableOffset;
    StartTable(&node, {VT_INPUTS, VT_OUTPUTS, VT_ATTRS});
    CountList(node.inputs());
    CountList(node.outputs());
    CountFlexBuffer(node.attrs());
    verifier_.EndTable();
  }

  // It ends with its root value, that value's type, and its width.
  void CountFlexBuffer(const flatbuffers::Vector<uint8_t>* bytes) {
    if (bytes == nullptr) return;
    const uint32_t size = CountList(bytes);
    const absl::string_view buffer(reinterpret_cast<const char*>(bytes->data()), size);
    const FlexSlot type{buffer, buffer.size() - 2, 1};
    CountValue(FlexSlot{buffer, type.at, type.Following(1).Number()}.Preceding(1), type, 0);
  }

  // A list is its size, its values, and a byte for the type of each. Slots point at its values.
  void CountValue(const FlexSlot& value, const FlexSlot& type_slot, int depth) {
    constexpr int kMaxDepth = 8;  // Attributes need 3: a map of lists of {"bits": N}.
    const uint64_t type = type_slot.Number() >> 2;
    RequireWellFormed(depth <= kMaxDepth && type != flexbuffers::FBT_KEY &&
                      type != flexbuffers::FBT_VECTOR_KEY &&
                      type != flexbuffers::FBT_VECTOR_STRING_DEPRECATED);
    if (type != flexbuffers::FBT_VECTOR && type != flexbuffers::FBT_MAP) return;
    const FlexSlot items = value.Target(uint64_t{1} << (type_slot.Number() & 3));
    const uint64_t size = items.Preceding(1).Number();
    allowance_.Spend(size);
    const FlexSlot types{items.buffer, items.Following(size).at, 1};
    for (uint64_t i = 0; i < size; ++i) {
      CountValue(items.Following(i), types.Following(i), depth + 1);
    }
    // A map has two more slots before its size: its list of keys, and the width of that.
    if (type == flexbuffers::FBT_MAP) {
      CountKeys(items.Preceding(3).Target(items.Preceding(2).Number()));
    }
  }

  // The verifier reads a key up to its first byte that is not zero.
  void CountKeys(const FlexSlot& keys) {
    const uint64_t size = keys.Preceding(1).Number();
    allowance_.Spend(size);
    for (uint64_t i = 0; i < size; ++i) {
      for (FlexSlot key = keys.Following(i).Target(1); key.Number() == 0; ++key.at)
        allowance_.Spend(1);
    }
  }

  flatbuffers::Verifier& verifier_;
  Allowance allowance_;
};

}  // namespace

Allowance UnfoldingOf(size_t file_bytes) {
  static constexpr uint64_t kMaxExpansion = 64;
  return {kMaxExpansion * file_bytes, [](uint64_t /*limit*/) {
            RefuseDamaged("it unfolds to over ", kMaxExpansion, " times its size");
          }};
}

void VerifyFg(absl::string_view flatbuffer) {
  // A table takes at least 4 bytes, and is visited twice. The default stops at a million tables.
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(flatbuffer.data()),
                                 flatbuffer.size(), /*max_depth=*/8,
                                 /*max_tables=*/flatbuffer.size() / 2);
  RequireWellFormed(verifier.VerifyOffset(0) != 0);
  ItemCounter(verifier, UnfoldingOf(flatbuffer.size()))
      .CountGraph(*schema::GetGraph(flatbuffer.data()));
  RequireWellFormed(schema::VerifyGraphBuffer(verifier));
}

}  // namespace flatgrad
