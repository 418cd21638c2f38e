#include "runtime/transform/weights/module_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/refusal.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

Tensor Transposed(const Tensor& matrix) { return Permuted(matrix, {1, 0}); }

// How a stored tensor is cut into the blocks of the module's tensors.
class Layout {
 public:
  Layout(const std::string& name, const StoredTensor& record, const Shape& stored)
      : shape_(stored) {
    const int64_t blocks = std::ssize(record.blocks);
    const int64_t rank = record.module_rank < 0 ? std::ssize(stored) : record.module_rank;
    const int64_t size = ElementCount(stored);
    if (record.transposed) std::ranges::reverse(shape_);
    const bool fits = size > 0 && size % blocks == 0 && rank <= std::ssize(stored) &&
                      (!record.transposed || stored.size() == 2) && (rank > 0 || size == 1);
    if (fits && rank > 0) row_.assign(shape_.end() - (rank - 1), shape_.end());
    block_size_ = size / blocks;
    Require(fits && block_size_ % ElementCount(row_) == 0, "the model's signature does not fit ",
            Quoted(name), ", whose shape is ", ToString(stored), ".");
    has_rows_ = rank > 0;
  }

  const Shape& shape() const { return shape_; }  // Before any transposition.
  int64_t block_size() const { return block_size_; }

  Shape ShapeOf(const ModuleBlock& block) const {
    Shape shape = row_;
    if (has_rows_) shape.insert(shape.begin(), block.count * block_size_ / ElementCount(row_));
    return shape;
  }

 private:
  Shape shape_;
  Shape row_;
  bool has_rows_ = false;
  int64_t block_size_ = 0;
};

std::string Member(const FoldedNorm& folded, absl::string_view name) {
  return absl::StrCat(folded.norm, ".", name);
}

// All the tensors that went into a folded layer's two, but for its weights.
std::vector<std::string> OperandsOf(const FoldedNorm& folded) {
  std::vector<std::string> names = {Member(folded, "running_mean"), Member(folded, "running_var")};
  if (folded.is_affine)
    names.insert(names.end(), {Member(folded, "weight"), Member(folded, "bias")});
  if (!folded.module_bias.empty()) names.push_back(folded.module_bias);
  return names;
}

const Leaf& BiasOf(const Graph& graph, const FoldedNorm& folded, const Leaf& weights) {
  const ValueId value = graph.Find(folded.stored_bias);
  const Leaf* bias = value == kNoValue ? nullptr : graph.FindLeaf(value);
  Require(bias != nullptr && bias->data && folded.axis >= 0 && folded.axis < weights.data.rank() &&
              bias->data.shape() == Shape{weights.data.shape()[folded.axis]},
          "the model's signature does not fit the bias ", Quoted(folded.stored_bias), ".");
  return *bias;
}

class Gatherer {
 public:
  explicit Gatherer(const Graph& graph) : graph_(graph), tensors_(graph.signature().tensors) {}

  NamedTensors Gather(const std::set<std::string>* only) && {
    const std::vector<bool> is_statistic = Marked(graph_, BatchNormStatistics(graph_));
    for (const Leaf& leaf : graph_.leaves) {
      const std::string& name = graph_.NameOf(leaf.value);
      const StoredTensor* record = tensors_.Find(name);
      const bool is_chosen = only != nullptr && only->contains(name);
      const bool is_weight = leaf.kind == LeafKind::kParameter || is_statistic[leaf.value] ||
                             (record != nullptr && record->role != Role::kConstant);
      if (!leaf.data || (!is_weight && !is_chosen)) continue;
      if (record != nullptr && !record->blocks.empty()) {
        Scatter(name, *record, leaf.data);
      } else {
        Add(name, leaf.data, name);
      }
    }
    KeepWhatIsNotWhole();
    for (const Leaf& leaf : graph_.leaves) {
      const StoredTensor* record = tensors_.Find(graph_.NameOf(leaf.value));
      if (record != nullptr && record->folded_norm && leaf.data) Unfold(leaf, *record);
    }
    for (const auto& [alias, name] : tensors_.tied) {
      if (arrays_.contains(name)) arrays_.emplace(alias, Array(arrays_[name]));
    }
    NamedTensors weights;
    for (const auto& [name, array] : arrays_) {
      const auto is_chosen = [&](const std::string& holder) { return only->contains(holder); };
      if (only == nullptr || std::ranges::any_of(array.holders, is_chosen))
        weights[name] = array.data;
    }
    return weights;
  }

 private:
  struct Array {
    Tensor data;
    std::set<std::string> holders;  // The stored tensors that it is made of.
    int missing_blocks = 0;
  };

  void Add(const std::string& name, Tensor data, const std::string& holder) {
    arrays_[name] = {std::move(data), {holder}};
  }

  void Scatter(const std::string& name, const StoredTensor& record, const Tensor& stored) {
    const Layout layout(name, record, stored.shape());
    const Tensor rows = record.transposed ? Transposed(stored) : stored;
    const int64_t bytes = layout.block_size() * SizeOf(rows.dtype());
    for (size_t place = 0; place < record.blocks.size(); ++place) {
      const ModuleBlock& block = record.blocks[place];
      const TensorType type{rows.dtype(), layout.ShapeOf(block)};
      Array& array = arrays_[block.tensor];
      if (array.data) {  // Two tensors of the graph hold the same rows, and have drifted apart.
        array.missing_blocks =
            array.data.type() == type && array.missing_blocks > 0 ? array.missing_blocks : -1;
      } else {
        array = {Tensor::Zeros(type), {}, block.count};
      }
      array.holders.insert(name);
      if (array.missing_blocks-- <= 0) continue;
      std::memcpy(array.data.mutable_data() + block.index * bytes, rows.data() + place * bytes,
                  bytes);
    }
  }

  void KeepWhatIsNotWhole() {
    std::set<std::string> holders;
    std::erase_if(arrays_, [&](const auto& entry) {
      if (entry.second.missing_blocks != 0)
        holders.insert(entry.second.holders.begin(), entry.second.holders.end());
      return entry.second.missing_blocks != 0;
    });
    for (const std::string& name : holders)
      Add(name, graph_.FindLeaf(graph_.Find(name))->data, name);
  }

  // The layer keeps the folded weights, and the norm does nothing but add the bias.
  void Unfold(const Leaf& leaf, const StoredTensor& record) {
    const FoldedNorm& folded = *record.folded_norm;
    const std::string& name = graph_.NameOf(leaf.value);
    const Tensor& bias = BiasOf(graph_, folded, leaf).data;
    const auto filled = [&](double value) {
      return Tensor::FromDoubles(bias.type(), std::vector<double>(bias.size(), value));
    };
    std::vector<double> means = bias.ToDoubles();
    for (double& mean : means) mean = folded.is_affine ? 0 : -mean;
    arrays_.erase(folded.stored_bias);
    for (const std::string& operand : OperandsOf(folded)) Add(operand, filled(0), name);
    arrays_[Member(folded, "running_mean")].data = Tensor::FromDoubles(bias.type(), means);
    arrays_[Member(folded, "running_var")].data = filled(1 - folded.epsilon);
    if (folded.is_affine) {
      arrays_[Member(folded, "weight")].data = filled(1);
      arrays_[Member(folded, "bias")].data = bias;
    }
    // They make sense only together.
    for (const std::string& operand : OperandsOf(folded))
      arrays_[operand].holders.insert(folded.stored_bias);
    const auto weights = arrays_.find(record.blocks.empty() ? name : record.blocks[0].tensor);
    if (weights != arrays_.end()) weights->second.holders.insert(folded.stored_bias);
  }

  const Graph& graph_;
  const StoredTensors& tensors_;
  std::map<std::string, Array> arrays_;
};

class Placer {
 public:
  Placer(const Graph& graph, const NamedTensors& arrays, absl::Span<const ValueId> new_head)
      : graph_(graph),
        tensors_(graph.signature().tensors),
        arrays_(arrays),
        is_new_(Marked(graph, new_head)) {}

  PlacedWeights Place() && {
    JoinTiedArrays();
    for (const Leaf& leaf : graph_.leaves) {
      if (leaf.kind == LeafKind::kInput) continue;
      const std::string& name = graph_.NameOf(leaf.value);
      const StoredTensor* record = tensors_.Find(name);
      Tensor data =
          record != nullptr && !record->blocks.empty() ? Assemble(leaf, *record) : Tensor();
      if (!data) data = Take(name);
      if (data && (!is_new_[leaf.value] || data.shape() == leaf.shape)) placed_.values[name] = data;
    }
    for (const Leaf& leaf : graph_.leaves) {
      const StoredTensor* record = tensors_.Find(graph_.NameOf(leaf.value));
      if (record != nullptr && record->folded_norm && leaf.data) Fold(leaf, *record->folded_norm);
    }
    for (const auto& [name, array] : arrays_) {
      if (!used_.contains(name)) placed_.spare.push_back(name);
    }
    return std::move(placed_);
  }

 private:
  void JoinTiedArrays() {
    for (const auto& [alias, name] : tensors_.tied) {
      const auto entry = arrays_.extract(alias);
      if (entry.empty()) continue;
      const auto [other, added] = arrays_.emplace(name, entry.mapped());
      if (added) used_.insert(name);  // A spare array goes by a name that was given.
      Require(added || other->second.Identical(entry.mapped()), Quoted(alias), " and ",
              Quoted(name), " are one tensor in the model, but their arrays differ.");
    }
  }

  Tensor Take(const std::string& name) {
    const auto found = arrays_.find(name);
    if (found == arrays_.end()) return {};
    used_.insert(name);
    return found->second;
  }

  // Blocks whose arrays are not given stay as they are. False if none is given.
  Tensor Assemble(const Leaf& leaf, const StoredTensor& record) {
    const std::string& name = graph_.NameOf(leaf.value);
    const auto is_given = [&](const ModuleBlock& block) { return arrays_.contains(block.tensor); };
    if (!leaf.data || std::ranges::none_of(record.blocks, is_given)) return {};
    const Layout layout(name, record, leaf.data.shape());
    const bool keeps_some = !std::ranges::all_of(record.blocks, is_given);
    Tensor rows = !keeps_some         ? Tensor::Uninitialized({leaf.data.dtype(), layout.shape()})
                  : record.transposed ? Transposed(leaf.data)
                                      : leaf.data.Clone();
    const int64_t bytes = layout.block_size() * SizeOf(rows.dtype());
    for (size_t place = 0; place < record.blocks.size(); ++place) {
      const ModuleBlock& block = record.blocks[place];
      const Tensor array = Take(block.tensor);
      if (!array) continue;
      // Exporters add and drop axes of size 1 without a trace.
      if (WithoutOnes(array.shape()) != WithoutOnes(layout.ShapeOf(block))) {
        if (is_new_[leaf.value]) return {};
        Refuse("the model has ", Quoted(block.tensor), " as ", ToString(layout.ShapeOf(block)),
               ", but its array is ", ToString(array.type()), ".");
      }
      std::memcpy(rows.mutable_data() + place * bytes,
                  array.Cast(rows.dtype()).data() + block.index * bytes, bytes);
    }
    return record.transposed ? Transposed(rows) : rows;
  }

  // With none of the norm's arrays, those of the layer are the folded ones.
  void Fold(const Leaf& leaf, const FoldedNorm& folded) {
    const std::string& name = graph_.NameOf(leaf.value);
    const std::vector<std::string> operands = OperandsOf(folded);
    if (std::ranges::none_of(
            operands, [&](auto& x) { return x != folded.module_bias && arrays_.contains(x); }))
      return;
    const Tensor& old_bias = BiasOf(graph_, folded, leaf).data;
    for (const std::string& operand : operands) {
      const Tensor array = Take(operand);
      Require(array && array.size() == old_bias.size(), "the exporter folded the batch norm ",
              Quoted(folded.norm), " into ", Quoted(name), ", so ", Quoted(operand),
              " is needed too, with ", old_bias.size(), " elements.");
    }
    const auto given = placed_.values.find(name);
    Require(given != placed_.values.end() && given->second.shape() == leaf.shape,
            "the exporter folded the batch norm ", Quoted(folded.norm), " into ", Quoted(name),
            ", so that is needed too, as ", ToString(*leaf.shape), ".");
    const auto at = [&](const std::string& operand, int64_t channel, double otherwise) {
      return std::ranges::count(operands, operand) > 0 ? arrays_[operand].DoubleAt(channel)
                                                       : otherwise;
    };
    std::vector<double> scales(old_bias.size());
    std::vector<double> bias(old_bias.size());
    for (int64_t channel = 0; channel < old_bias.size(); ++channel) {
      scales[channel] = at(Member(folded, "weight"), channel, 1) /
                        std::sqrt(at(Member(folded, "running_var"), channel, 1) + folded.epsilon);
      bias[channel] =
          (at(folded.module_bias, channel, 0) - at(Member(folded, "running_mean"), channel, 0)) *
              scales[channel] +
          at(Member(folded, "bias"), channel, 0);
    }
    std::vector<double> weights = given->second.ToDoubles();
    const int64_t run = DenseStrides(*leaf.shape)[folded.axis];
    for (int64_t index = 0; index < std::ssize(weights); ++index)
      weights[index] *= scales[index / run % old_bias.size()];
    given->second = Tensor::FromDoubles(leaf.data.type(), weights);
    placed_.values[folded.stored_bias] = Tensor::FromDoubles(old_bias.type(), bias);
  }

  const Graph& graph_;
  const StoredTensors& tensors_;
  NamedTensors arrays_;
  const std::vector<bool> is_new_;
  std::set<std::string> used_;
  PlacedWeights placed_;
};

}  // namespace

NamedTensors ModuleWeightsOf(const Graph& graph, const std::set<std::string>* only) {
  return Gatherer(graph).Gather(only);
}

PlacedWeights PlaceModuleWeights(const Graph& graph, const NamedTensors& arrays,
                                 absl::Span<const ValueId> new_head) {
  return Placer(graph, arrays, new_head).Place();
}

std::vector<std::string> WeightNames(const Graph& graph) {
  const StoredTensors& tensors = graph.signature().tensors;
  std::set<std::string> names;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) names.insert(graph.NameOf(leaf.value));
  }
  for (const auto& [name, record] : tensors.by_name) {
    for (const ModuleBlock& block : record.blocks) names.insert(block.tensor);
    if (record.folded_norm)
      std::ranges::copy(OperandsOf(*record.folded_norm), std::inserter(names, names.end()));
  }
  for (const auto& [alias, name] : tensors.tied) names.insert(alias);
  return {names.begin(), names.end()};
}

}  // namespace flatgrad::runtime
