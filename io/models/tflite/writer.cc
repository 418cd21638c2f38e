#include "io/models/tflite/writer.h"

#include <cmath>

#include "graph/elements.h"
#include "io/files/raw_tensor.h"
#include "io/models/tflite/file/elements.h"
#include "io/models/tflite/meaning/meaning.h"
#include "runtime/transform/heads/example.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad {
namespace importers::tflite {
namespace {

std::vector<int32_t> SizesOf(IntSpan shape) { return {shape.begin(), shape.end()}; }

// A free axis stays free.
void Resize(IntSpan shape, ArrayT& tensor) {
  tensor.shape = SizesOf(shape);
  if (tensor.shape_signature.size() != shape.size()) return tensor.shape_signature.clear();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (tensor.shape_signature[axis] >= 0) tensor.shape_signature[axis] = tensor.shape[axis];
  }
}

// DENSIFY takes only a sparse tensor, so this is one that keeps all of its values.
std::unique_ptr<schema::SparsityT> AllKept(IntSpan shape) {
  auto sparsity = std::make_unique<schema::SparsityT>();
  sparsity->order = SizesOf(Iota(std::ssize(shape)));
  for (const int32_t size : SizesOf(shape)) {
    sparsity->levels.emplace_back(std::make_unique<schema::SparseLevelT>())->dense_size = size;
  }
  return sparsity;
}

const Source& SourceOf(const Graph& graph) {
  Require(WasReadFrom(graph, ".tflite"),
          "flatgrad writes a .tflite file only with new weights for the one that it has read. Name "
          "a .fg, .json or .onnx file.");
  const auto& source = static_cast<const Source&>(*graph.source);
  Require(!source.file.has_unknown_fields,
          "the TFLite model has fields or options that flatgrad does not know, and would lose. "
          "Name a .fg, .json or .onnx file.");
  return source;
}

class Writer {
 public:
  Writer(const Graph& trained, const runtime::Evaluator& evaluator)
      : source_(SourceOf(trained)),
        trained_(trained),
        evaluator_(evaluator),
        leaves_(runtime::IndexLeaves(trained)),
        file_(source_.file) {
    for (size_t index = 0; index < file_.model.subgraphs.size(); ++index) {
      const auto& old = source_.file.model.subgraphs[index]->tensors;
      for (size_t i = 0; i < old.size(); ++i)
        tensors_.emplace_back(old[i].get(), file_.model.subgraphs[index]->tensors[i].get());
      for (const auto& op : file_.model.subgraphs[index]->operators) {
        if (file_.NameOf(*op) == "DENSIFY")
          densified_.insert(OperandOf(*file_.model.subgraphs[index], *op, 0));
      }
    }
    copies_.insert(tensors_.begin(), tensors_.end());
    for (const Node& node : trained.nodes) {
      if (node.op == "round_weights") roundings_[trained.NameOf(node.inputs[0])] = &node;
      if (node.op == "fake_quantize") results_[trained.NameOf(node.outputs[0])] = &node;
    }
  }

  void Write(const std::string& path, const WriteOptions& options) && {
    const std::vector<ZipEntry> attachments = Update();
    WriteFile(path, options,
              [&](ByteSink sink) { WriteModel(std::move(file_), attachments, sink); });
  }

  // Brings its copy of the file up to date, and returns the files that are to be attached.
  std::vector<ZipEntry> Update() {
    FindChanges();
    for (const auto& [bias, layer] : source_.layers.integer_biases) MakeRoom(*bias, layer);
    for (const auto& [old, tensor] : tensors_) {
      if (changed_.contains(NameOf(*old)) && !source_.layers.integer_biases.contains(old))
        Store(*old, *tensor);
    }
    for (const auto& [old, tensor] : tensors_) {
      const auto layer = source_.layers.integer_biases.find(old);
      if (layer == source_.layers.integer_biases.end() || LeafOf(*old) == nullptr) continue;
      FollowWeights({copies_.at(layer->second.weights), layer->second.factor}, *tensor);
      if (changed_.contains(NameOf(*old)) ||
          tensor->quantization->scale != old->quantization->scale)
        Store(*old, *tensor);
    }
    if (is_resized_) CorrectShapes();
    return WriteMetadata(source_, trained_, file_);
  }

 private:
  std::string NameOf(const ArrayT& old) const {
    const auto name = source_.names.find(&old);
    return name == source_.names.end() ? "" : name->second;
  }

  const Leaf* LeafOf(const ArrayT& old) const {
    const ValueId value = trained_.Find(NameOf(old));
    return value == kNoValue ? nullptr : leaves_[value];
  }

  void FindChanges() {
    absl::flat_hash_set<std::string> placed;
    for (const auto& [tensor, name] : source_.names) {
      placed.insert(name);
      const auto rounding = results_.find(name);
      if (rounding == results_.end() || !IsQuantized(*tensor)) continue;
      // A new head's logits have a new range.
      const Grid old = GridOf(*tensor);
      const Leaf& scale = *leaves_[rounding->second->inputs[1]];
      const Leaf& zero = *leaves_[rounding->second->inputs[2]];
      if (scale.data.Identical(old.scale) && zero.data.Identical(old.zero_point)) continue;
      if (scale.kind != LeafKind::kConstant || old.axis) continue;  // It has been trained.
      SetGrid({scale.data, zero.data}, *copies_.at(tensor));
      placed.insert({trained_.NameOf(scale.value), trained_.NameOf(zero.value)});
    }
    for (const Leaf& leaf : trained_.leaves) {
      const std::string& name = trained_.NameOf(leaf.value);
      const auto old = source_.as_read.find(name);
      const bool is_new = old == source_.as_read.end();
      if (is_new ? leaf.kind != LeafKind::kParameter
                 : leaf.data.Resident().Identical(old->second.Resident()))
        continue;
      Require(!is_new && placed.contains(name), "the TFLite model has no place for ", Quoted(name),
              ". Save the graph as .fg or .onnx.");
      Require(AllFinite(leaf.data), Quoted(name), " holds a number that is not finite.");
      changed_.insert(name);
      is_resized_ |= leaf.data.shape() != old->second.shape();
    }
  }

  // An integer bias must fit its type in the steps that its weights' scales give it.
  void MakeRoom(const ArrayT& bias, const Layers::Bias& layer) {
    const std::string weights = NameOf(*layer.weights);
    if (LeafOf(bias) == nullptr || !roundings_.contains(weights)) return;
    if (!changed_.contains(NameOf(bias)) && !changed_.contains(weights)) return;
    const std::vector<double> values = LeafOf(bias)->data.ToDoubles();
    std::vector<double>& least = least_scales_[weights];
    least.resize(roundings_[weights]->attrs.Find("axis") != nullptr ? values.size() : 1);
    const double most = static_cast<double>(RangeOf(bias)[1]) / 2;
    for (size_t i = 0; i < values.size(); ++i) {
      least[i % least.size()] =
          std::max(least[i % least.size()], std::abs(values[i]) / layer.factor / most);
    }
    changed_.insert(weights);
  }

  // Runs the graph's own node.
  Tensor RoundedAsByTheGraph(const std::string& name, Grid& grid) const {
    Node node = *roundings_.at(name);
    Graph graph;
    for (ValueId& input : node.inputs)
      input = graph.AppendLeaf(LeafKind::kConstant, "operand", leaves_[input]->data);
    if (const auto least = least_scales_.find(name); least != least_scales_.end()) {
      const ValueId scales = graph.AppendLeaf(
          LeafKind::kConstant, "least",
          Tensor::FromDoubles({kFloat32, {std::ssize(least->second)}}, least->second));
      if (node.inputs.size() == 1) node.inputs.push_back(scales);
      node.inputs[1] = graph.Append("maximum", {node.inputs[1], scales}, "scales");
    }
    node.outputs.resize(4);
    for (ValueId& output : node.outputs) output = graph.AddUnique("result");
    graph.nodes.push_back(node);
    const std::vector<Tensor> results =
        evaluator_.Prepare(std::move(graph), {node.outputs.begin() + 1, node.outputs.end()})({});
    const Attr* axis = node.attrs.Find("axis");
    grid = {results[1], results[2], axis == nullptr ? std::nullopt : std::optional(axis->AsInt())};
    return results[0];
  }

  // For integers whose steps are finer than a float's.
  static Tensor Nearest(const Tensor& real, const Grid& grid) {
    Tensor integers = Tensor::Uninitialized({grid.zero_point.dtype(), real.shape()});
    const int64_t run = ElementCount(IntSpan(real.shape()).subspan(grid.axis.value_or(-1) + 1));
    for (int64_t i = 0; i < real.size(); ++i) {
      const double scale = grid.scale.DoubleAt(i / run % grid.scale.size());
      const double steps = scale > 0 ? std::nearbyint(real.DoubleAt(i) / scale) : 0;
      integers.Set(i, steps + grid.zero_point.DoubleAt(i / run % grid.zero_point.size()));
    }
    return integers;
  }

  void Store(const ArrayT& old, ArrayT& tensor) {
    const std::string name = NameOf(old);
    Tensor elements = LeafOf(old)->data;
    if (elements.shape() != TypeOf(old).shape) Resize(elements.shape(), tensor);
    if (tensor.sparsity != nullptr)
      tensor.sparsity = densified_.contains(&tensor) ? AllKept(elements.shape()) : nullptr;
    // Tensors that are one leaf are rounded once.
    const auto [stored, is_first] = stored_.try_emplace(name);
    auto& [buffer, grid] = stored->second;
    if (is_first) {
      if (roundings_.contains(name)) {
        elements = RoundedAsByTheGraph(name, grid);
      } else if (IsFloat(elements.dtype()) && IsQuantized(tensor)) {
        elements = Nearest(elements, GridOf(tensor));
      }
      buffer = file_.AddBuffer(EncodedAs(tensor, elements));
    }
    tensor.buffer = buffer;
    if (grid.scale) SetGrid(grid, tensor);
  }

  // Of the tensors that follow from a new head. They are worked out for the file's own example.
  void CorrectShapes() {
    std::vector<ValueId> resized;
    for (const std::string& name : changed_) {
      const ValueId value = trained_.Find(name);
      if (leaves_[value]->data.shape() != source_.as_read.at(name).shape())
        resized.push_back(value);
    }
    const std::vector<bool> follows = runtime::Descendants(trained_, resized);
    std::vector<ValueId> values;
    std::vector<ArrayT*> tensors;
    NamedTensors example;
    for (const auto& [old, tensor] : tensors_) {
      const auto port = source_.ports.find(old);
      if (const Leaf* input = port == source_.ports.end()
                                  ? nullptr
                                  : trained_.FindLeaf(trained_.Find(port->second))) {
        example[port->second] =
            Tensor::Zeros({input->dtype.value_or(kFloat32), TypeOf(*old).shape});
      }
      const ValueId value = trained_.Find(NameOf(*old));
      if (value == kNoValue || !follows[value] || leaves_[value] != nullptr) continue;
      values.push_back(value);
      tensors.push_back(tensor);
    }
    const std::vector<TensorType> types = TypesOf(values, example);
    absl::flat_hash_set<const ArrayT*> corrected;
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (IntsOf(tensors[i]->shape) == types[i].shape) continue;
      Resize(types[i].shape, *tensors[i]);
      corrected.insert(tensors[i]);
    }
    for (const auto& subgraph : file_.model.subgraphs) {
      for (const auto& op : subgraph->operators) {
        if (op->outputs.size() == 1 &&
            corrected.contains(subgraph->tensors[op->outputs[0]].get()) &&
            file_.NameOf(*op) == "RESHAPE") {
          CorrectReshape(*subgraph, *op);
        }
      }
    }
  }

  // A model with a free picture may not take the example's 1 pixel.
  std::vector<TensorType> TypesOf(absl::Span<const ValueId> values,
                                  const NamedTensors& example) const {
    const auto types = Guarded([&] { return evaluator_.TypesOf(trained_, values, example); });
    if (types.ok()) return *types;
    std::vector<TensorType> found;
    for (const ValueId value : values)
      found.push_back(runtime::Example(trained_, value, evaluator_).type());
    return found;
  }

  // Its sizes may lie in its options, or in a constant that others share.
  void CorrectReshape(SubGraphT& subgraph, OperatorT& op) {
    const Shape sizes = DeclaredShape(*subgraph.tensors[op.outputs[0]]);
    const ArrayT* old = OperandOf(subgraph, op, 1);
    if (std::ranges::count(sizes, kAnySize) > 1) {
      Require(old != nullptr && file_.BytesOf(*old).view.empty(),
              "a reshape after the new head has several free sizes.");
      return;
    }
    if (schema::NewShapeT* options = op.options.AsNewShape()) options->sizes = SizesOf(sizes);
    if (old == nullptr) return;
    auto tensor = std::make_unique<ArrayT>();
    tensor->name = old->name + ".head";
    tensor->type = Type::Int32;
    tensor->shape = {static_cast<int32_t>(sizes.size())};
    tensor->buffer = file_.AddBuffer(EncodedAs(*tensor, Tensor::FromInts(TypeOf(*tensor), sizes)));
    op.inputs[1] = static_cast<int32_t>(subgraph.tensors.size());
    subgraph.tensors.push_back(std::move(tensor));
  }

  const Source& source_;
  const Graph& trained_;
  const runtime::Evaluator& evaluator_;
  const std::vector<const Leaf*> leaves_;
  File file_;
  std::vector<std::pair<const ArrayT*, ArrayT*>> tensors_;  // The source's, and their copies.
  absl::flat_hash_map<const ArrayT*, ArrayT*> copies_;
  absl::flat_hash_set<const ArrayT*> densified_;
  // By the names of values.
  absl::flat_hash_set<std::string> changed_;
  absl::flat_hash_map<std::string, const Node*> roundings_;
  absl::flat_hash_map<std::string, const Node*> results_;  // By the values that they round to.
  absl::flat_hash_map<std::string, std::vector<double>> least_scales_;
  absl::flat_hash_map<std::string, std::pair<uint32_t, Grid>> stored_;
  bool is_resized_ = false;
};

}  // namespace
}  // namespace importers::tflite

void RequireTfliteWritable(const Graph& graph, const runtime::Evaluator& evaluator) {
  importers::tflite::Writer(graph, evaluator).Update();
}

void WriteTfliteWeights(const Graph& trained, const runtime::Evaluator& evaluator,
                        const std::string& path, const WriteOptions& options) {
  importers::tflite::Writer(trained, evaluator).Write(path, options);
}

}  // namespace flatgrad
