// SameDiff graphs, shards and .sdz archives. The mutator unpacks a graph into FlatBuffers' objects,
// changes one of them and packs it again, so that the result passes the verifier.
#include <algorithm>

#include "absl/strings/str_split.h"
#include "io/files/raw_tensor.h"
#include "io/models/samediff/file/container.h"
#include "io/models/samediff/reader.h"
#include "samediff_objects_generated.h"
#include "tests/fuzz/changes.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

using namespace importers::samediff::objects;  // NOLINT(*using-namespace): the generated classes.

class GraphChanger {
 public:
  GraphChanger(Changes& changes, FlatGraphT& graph) : changes_(changes), graph_(graph) {
    Require(!graph.variables.empty(), "it has no variables");
  }

  void Run() {
    switch (changes_.Below(24)) {
      case 0:
        return Change(changes_.OneIn(2) ? graph_.losses : graph_.placeholders);
      case 1:
        return Change(graph_.outputs);
      case 2:
        graph_.training_config = changes_.Bytes(graph_.training_config);
        return;
      case 3:
        return Change(graph_.updater_states);
      default:
        return changes_.OneIn(2) ? Change(graph_.nodes) : Change(graph_.variables);
    }
  }

 private:
  FlatVariableT& AnyVariable() { return *changes_.OneOf(graph_.variables); }

  template <typename T>
  void Change(std::vector<T>& list) {
    if (list.empty() || changes_.OneIn(12)) return Change(list.emplace_back());
    if (changes_.OneIn(12)) {
      list.erase(list.begin() + static_cast<int64_t>(changes_.Below(list.size())));
    } else {
      Change(changes_.OneOf(list));
    }
  }

  template <typename T>
  void Change(std::unique_ptr<T>& table) {
    if (table == nullptr) table = std::make_unique<T>();
    Change(*table);
  }

  template <std::integral T>
  void Change(T& number) {
    number = static_cast<T>(changes_.Integer(number));
  }
  void Change(double& number) { number = changes_.Real(number); }
  void Change(std::string& name) { name = AnyVariable().name; }
  void Change(BufferChunkT& chunk) { chunk.data.resize(changes_.Below(17)); }

  void Change(IntPairT& id) {
    if (const auto& other = AnyVariable().id) id = *other;
    if (changes_.OneIn(8)) Change(id.second);
  }

  void Change(UpdaterStateT& state) {
    changes_.OneIn(2) ? Change(state.parameter) : Change(state.arrays);
  }

  void Change(FlatArrayT& array) {
    if (changes_.OneIn(16)) return Change(array.chunks);
    if (changes_.OneIn(16)) return Change(array.appended_offset);
    if (changes_.OneIn(16)) return Change(array.shape);
    // A full record holds the rank, the sizes, their strides and three more words.
    const bool is_full = array.shape.size() >= 4 && array.shape.back() >= 'c';
    std::vector<int64_t> sizes = array.shape;
    if (is_full) sizes = {&array.shape[1], &array.shape[array.shape.size() / 2 - 1]};
    if (changes_.OneIn(2)) Change(sizes);
    if (changes_.OneIn(6)) array.dtype = static_cast<int8_t>(changes_.Below(18));
    const DType dtype = importers::samediff::DTypeOfCode(array.dtype).value_or(kFloat32);

    std::string bytes(array.buffer.begin(), array.buffer.end());
    for (size_t at = SizeOf(dtype); array.byte_order == 1 && at <= bytes.size();
         at += SizeOf(dtype)) {
      std::reverse(&bytes[at - SizeOf(dtype)], &bytes[at]);
    }
    bytes = changes_.Elements(bytes, {dtype, {sizes.begin(), sizes.end()}});
    array.buffer.assign(bytes.begin(), bytes.end());
    array.byte_order = 0;
    array.shape = {std::ssize(sizes)};
    array.shape.insert(array.shape.end(), sizes.begin(), sizes.end());
    array.shape.resize(2 * sizes.size() + 3);
    array.shape.push_back(changes_.OneIn(8) ? 'f' : 'c');
  }

  void Change(FlatVariableT& variable) {
    if (variable.name.empty()) {
      variable.name = absl::StrCat("v", changes_.Below(1000));
      variable.kind = VarType::Array;
      variable.dtype = AnyVariable().dtype;
      return Change(variable.id);
    }
    switch (changes_.Below(variable.array ? 16 : 4)) {
      case 0:
        variable.dtype = static_cast<int8_t>(changes_.OneIn(8) ? 50 : changes_.Below(18));
        return;
      case 1:
        variable.kind = static_cast<VarType>(changes_.Below(5));
        return;
      case 2:
        return Change(variable.shape);
      case 3:
        return Change(variable.control_inputs);
      default:
        return Change(variable.array);
    }
  }

  // The list has "name" for a custom op, and "name (Type)" for any other.
  void ChangeOp(FlatNodeT& node) {
    static const std::vector<std::string> kOps = SupportedSameDiffOps();
    const std::vector<std::string> words =
        absl::StrSplit(changes_.OneOf(kOps), absl::ByAnyChar(" ()"), absl::SkipEmpty());
    node.op_name = words[0];
    node.op_type = OpType::Custom;
    for (const OpType type : EnumValuesOpType()) {
      if (words.back() == EnumNameOpType(type) && !changes_.OneIn(16)) node.op_type = type;
    }
  }

  // A new node reads any value, and gives a new one.
  void Complete(FlatNodeT& node) {
    node.id = static_cast<int>(1000 + changes_.Below(1000));
    node.name = absl::StrCat("n", node.id);
    Change(node.inputs);
    ChangeOp(node);
    FlatVariableT output;
    output.name = node.name;
    output.kind = VarType::Array;
    output.id = std::make_unique<IntPairT>();
    output.id->first = node.id;
    graph_.variables.push_back(std::make_unique<FlatVariableT>(std::move(output)));
  }

  void Change(FlatNodeT& node) {
    if (node.name.empty()) return Complete(node);
    switch (changes_.Below(16)) {
      case 0:
      case 1:
        return ChangeOp(node);
      case 2:
        return Change(node.reals);
      case 3:
        return Change(node.bools);
      case 4:
        return Change(node.dimensions);
      case 5:
        return changes_.OneIn(2) ? Change(node.scalar) : Change(node.output_types);
      case 6:
        return Change(changes_.OneIn(2) ? node.control_inputs : node.variable_control_inputs);
      default:
        return changes_.OneIn(2) ? Change(node.inputs) : Change(node.integers);
    }
  }

  Changes& changes_;
  FlatGraphT& graph_;
};

std::string ChangedGraph(Changes& changes, const std::string& bytes) {
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  Require(VerifyFlatGraphBuffer(verifier), "it is no graph");
  const std::unique_ptr<FlatGraphT> graph = UnPackFlatGraph(bytes.data());
  GraphChanger(changes, *graph).Run();
  flatbuffers::FlatBufferBuilder out;
  out.Finish(FlatGraph::Pack(out, graph.get()));
  return {reinterpret_cast<const char*>(out.GetBufferPointer()), out.GetSize()};
}

// A shard has a header, a graph with any arrays after it, and a manifest. The header gives the
// manifest's start and size, big-endian.
std::string Changed(Changes& changes, const std::string& file) {
  constexpr size_t kHeaderBytes = 32;
  if (!file.starts_with("SDNB")) return ChangedGraph(changes, file);
  if (changes.OneIn(4)) return changes.Bytes(file);
  const uint64_t end = importers::samediff::BigEndianAt(file, 8, 8);
  RequireBytes(file, kHeaderBytes, end - kHeaderBytes, "the graph");
  std::string graph = file.substr(kHeaderBytes, end - kHeaderBytes);
  std::string manifest = file.substr(end);
  if (changes.OneIn(2)) {
    graph = ChangedGraph(changes, graph);
  } else {
    manifest = changes.Bytes(manifest);
  }
  return absl::StrCat(
      file.substr(0, 8), BytesOfScalar(__builtin_bswap64(kHeaderBytes + graph.size())),
      BytesOfScalar(__builtin_bswap64(manifest.size())), file.substr(24, 8), graph, manifest);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return Changes::Apply(data, size, most, seed, Changed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { Exercise(ReadSameDiff(FileOf(data, size))); });
  return 0;
}

}  // namespace flatgrad::testing
