#include "ops/vocabulary/declined.h"

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace flatgrad::runtime {
namespace {

constexpr struct {
  const char* ops;  // Split by spaces.
  const char* reason;
} kDeclined[] = {
    {"print_variable print_affinity",
     "it only prints, and ops have no side effects. Ask for the value as an output"},
    {"test_output_reshape test_scalar testcustom testop2i2o testreduction firas_sparse",
     "it is one of libnd4j's own tests or samples"},
    {"encode_bitmap decode_bitmap encode_threshold decode_threshold",
     "it packs gradients to send them, which is no part of a graph"},
    {"split_string compat_string_split is_numeric_tensor",
     "it is about strings, which no tensor holds"},
    {"get_seed set_seed", "it uses a global state. A random op takes a key and a seed"},
    {"order hashcode", "it depends on how an array lies in memory, which a graph does not say"},
    {"Conditional Switch While Scope Return expose",
     "it steers libnd4j's own executor. The ops `if` and `while` do that work"},
    {"cbow skipgram barnes_edge_forces barnes_gains barnes_symmetrized cell_contains "
     "knn_mindistance",
     "it is a step of word2vec, t-SNE or a search for neighbours, which run outside any graph"},
};

}  // namespace

absl::string_view WhyDeclined(absl::string_view op) {
  absl::ConsumePrefix(&op, "samediff::");
  for (const auto& [ops, reason] : kDeclined) {
    for (const absl::string_view name : absl::StrSplit(ops, ' ')) {
      if (name == op) return reason;
    }
  }
  return "";
}

}  // namespace flatgrad::runtime
