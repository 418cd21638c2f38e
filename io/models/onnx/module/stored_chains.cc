#include "io/models/onnx/module/stored_chains.h"

#include <algorithm>

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::NodeProto;

// Exporters put a few nodes between a weight and its layer, such as a split and a transpose.
constexpr int kMaxChain = 16;

}  // namespace

std::optional<StoredChains::Chain> StoredChains::ChainOf(const std::string& value) const {
  if (value.empty() || editor_.IsInitializer(value))
    return Chain{editor_.Floats(value) ? value : ""};
  const auto found = chains_.find(value);
  return found == chains_.end() ? std::nullopt : std::optional(found->second);
}

std::string StoredChains::RootOf(const std::string& value) const {
  const std::optional<Chain> chain = ChainOf(value);
  return chain && chain->length <= kMaxChain ? chain->root : "";
}

bool StoredChains::Extend(const NodeProto& node) {
  Chain chain;
  for (const std::string& input : node.input()) {
    const std::optional<Chain> before = ChainOf(input);
    if (!before) return false;
    if (before->root.empty()) continue;
    const bool is_second = !chain.root.empty() && chain.root != before->root;
    chain = {before->root,
             std::max({chain.length, before->length + 1, is_second ? kMaxChain + 1 : 0})};
  }
  for (const std::string& output : node.output()) chains_[output] = chain;
  return true;
}

std::string StoredChains::Rerooted(const std::string& value, const std::string& root) {
  const Chain chain = *ChainOf(value);
  if (chain.root.empty() || chain.root == root) return value;
  if (chain.length == 0) return root;
  if (const auto known = rerooted_.find({value, root}); known != rerooted_.end())
    return known->second;
  const NodeProto& original = *editor_.Producer(value);
  std::vector<std::string> inputs;
  for (const std::string& input : original.input()) inputs.push_back(Rerooted(input, root));
  NodeProto& copy = editor_.Repeat(original);
  for (int index = 0; index < copy.input_size(); ++index)
    editor_.SetInput({&copy, index}, inputs[index]);
  for (int index = 0; index < copy.output_size(); ++index) {
    rerooted_[{original.output(index), root}] = copy.output(index);
    chains_[copy.output(index)] = {root, chain.length};
  }
  return rerooted_[{value, root}];
}

}  // namespace flatgrad::importers::onnx_format
