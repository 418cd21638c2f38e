// Finds the verified FlatGraph in a file, and the values of its variables. Internal.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/os.h"
#include "graph/graph.h"
#include "io/files/allowance.h"
#include "io/models/kit/flatbuffer.h"
#include "io/models/samediff/file/manifest.h"
#include "schema/samediff_generated.h"

namespace flatgrad::importers::samediff {

// Nothing for a code that is unset, or a type that flatgrad lacks. Refuses a code nobody knows.
std::optional<DType> DTypeOfCode(int64_t code);
// "strings", "float8", ... for a type that flatgrad lacks, and else empty.
absl::string_view LackingType(int64_t code);
// The same for a variable, which may also be one of the "sequences".
absl::string_view LackingKind(const schema::FlatVariable& variable);

// Also true for a file that is cut short or from 2018, so that a Container can say so.
bool StartsLikeContainer(absl::string_view bytes);

// Every method refuses (see refusal.h) what is damaged.
class Container {
 public:
  explicit Container(const SharedBytes& bytes);

  const schema::FlatGraph& graph() const { return *shards_.front().graph; }
  // From whichever shard holds them; no tensor if none does.
  Tensor ValuesOf(const schema::FlatVariable& variable);
  Tensor Decode(const schema::FlatArray& array) { return Decode(shards_.front(), array, nullptr); }
  // A variable's state lies in the shard that holds its values.
  using Decoder = absl::FunctionRef<Tensor(const schema::FlatArray&)>;
  void ForEachUpdaterState(absl::FunctionRef<void(const schema::UpdaterState&, Decoder)> visit);

  // Tables may share their parts, so a small file can describe a huge graph. All that is copied out
  // is counted here, and refused once it is out of proportion to the file.
  void CountCopy(size_t bytes) { allowance_.Spend(kCopyCost * bytes); }
  absl::string_view Counted(const flatbuffers::String* text) {
    CountCopy(TextOf(text).size());
    return TextOf(text);
  }
  template <typename T>
  std::vector<T> Counted(const flatbuffers::Vector<T>* list) {
    CountCopy(flatbuffers::VectorLength(list) * sizeof(int64_t));
    return ListOf(list);
  }

  // For a draft's names too.
  Allowance& allowance() { return allowance_; }

 private:
  // Of a byte that is copied. One of a name costs 1, since a rule may need dozens of names.
  static constexpr size_t kCopyCost = 4;

  struct Shard {
    SharedBytes bytes;
    const schema::FlatGraph* graph = nullptr;
    bool has_header = false;
    uint64_t appended_start = 0;
    Manifest manifest;
  };
  struct Holder {
    const Shard* shard;
    const schema::FlatVariable* variable;
  };

  void AddShard(const SharedBytes& bytes);
  void AddArchive(const SharedBytes& bytes);
  Tensor Decode(const Shard& shard, const schema::FlatArray& array,
                const schema::FlatVariable* variable);
  SharedBytes InlineBytes(const Shard& shard, const schema::FlatArray& array);

  std::vector<Shard> shards_;  // The one with the nodes is first.
  absl::flat_hash_map<absl::string_view, Holder> holders_;
  Allowance allowance_;
};

// Stores the file's training configuration and updater's state in `graph` (see stored_training.h),
// if it has any. One that flatgrad cannot follow is stored as unsupported, and the model still
// runs.
void ReadTraining(Container& file, Graph& graph);

}  // namespace flatgrad::importers::samediff
