// What a model's stored tensors are: which of them train, and what each was in the framework's
// module before an exporter renamed, transposed, cut or folded it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/basis.h"

namespace flatgrad {

struct Adapter;  // adapter.h

// Only a tensor that trains is a parameter of the graph. All but the last are among its weights.
enum class Role : uint8_t {
  kTrains,
  kFrozen,     // Part of the model that stays as it is, such as a buffer or an input's scaling.
  kStatistic,  // A batch norm's running mean or variance.
  kConstant,   // A number from the model's code, a mask or a setting.
};

// One of `count` equal runs of rows in a tensor of the module.
struct ModuleBlock {
  std::string tensor;
  int index = 0;
  int count = 1;
};

// A batch norm that was folded into the layer before it. The layer's weights hold this.
struct FoldedNorm {
  std::string norm;  // Its name in the module, which comes before ".running_mean" and so on.
  double epsilon = 0;
  bool is_affine = true;    // Whether it has a weight and a bias.
  std::string module_bias;  // The name of the layer's own bias, if it had one.
  std::string stored_bias;  // The stored tensor that both biases went into.
  int axis = 0;             // Of the weights, with one entry for each of the norm's channels.
};

// No field holds a size, so a layer keeps its record when a new head resizes it.
struct StoredTensor {
  Role role = Role::kConstant;
  Basis basis;
  bool can_be_fed = false;  // The file lists it among the inputs too.

  // Its elements are those of these blocks, one after another. With none, the module knows it under
  // its own name, or not at all.
  std::vector<ModuleBlock> blocks;
  bool transposed = false;  // It is a matrix, and its transpose is what the blocks make up.
  int module_rank = -1;     // Of the module's tensors, if that is less than its own.

  // The module's tensors that it was computed from, where no blocks can undo that.
  std::vector<std::string> folded_from;
  std::optional<FoldedNorm> folded_norm;

  // The names in `blocks` and `folded_from`, each once.
  std::vector<std::string> ModuleNames() const;
};

struct StoredTensors {
  std::map<std::string, StoredTensor, std::less<>> by_name;
  // Further names that the module has for a tensor, each with the name that is used above.
  std::map<std::string, std::string, std::less<>> tied;
  // If the file lists the module's tensors, those that it holds nothing of.
  std::optional<std::vector<std::string>> absent;
  std::shared_ptr<const Adapter> adapter;  // Null unless some of them are low-rank updates.

  const StoredTensor* Find(const std::string& name) const;  // Null if nothing is known of it.
};

// A line for each tensor that has a role other than kConstant.
std::vector<SignatureLine> Lines(const StoredTensors& tensors);

}  // namespace flatgrad
