#include "io/exports/nodes/lines.h"

#include <algorithm>

#include "graph/signature.h"
#include "io/exports/nodes/elements.h"
#include "io/exports/nodes/primitives.h"
#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::exporting {
namespace {

using ops::Form;

class LineWriter {
 public:
  LineWriter(const Trials& trials, Builder& builder)
      : trials_(trials), graph_(trials.graph()), builder_(builder), sizes_(builder) {}

  void Write(absl::Span<const ValueId> outputs) {
    NameSizes();
    for (ValueId value = graph_.value_count(); value-- > 0;) {
      const Id id = trials_.all()[0].values[value];
      if (id >= 0) names_[id] = value;
    }
    // Every input is declared, since another value's sizes may follow from one that is not read.
    for (size_t index = 0; index < first_.lines.size() && first_.lines[index].node < 0; ++index) {
      if (graph_.leaves[first_.lines[index].instruction.ints[0]].kind == LeafKind::kInput) {
        WriteLeaf(first_.lines[index]);
      }
    }
    for (place_ = 0; place_ < first_.live.size(); ++place_) {
      const int node = LineOf(first_).node;
      try {
        if (node < 0) {
          WriteLine();
          continue;
        }
        builder_.origin = &graph_.nodes[node];
        runtime::InNode(graph_.nodes[node], [&] { WriteLine(); });
      } catch (SizeIsBound& bound) {
        bound.node = node;
        throw;
      }
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      const auto id_in = [&](const Trace& trace) { return trace.outputs[index]; };
      const Dims shape = DimsOf(id_in);
      Value value = sizes_.Reshaped(Written(id_in(first_)), shape);
      if (large_enough_)
        value = Checked(value, large_enough_, "an input is too small for this file");
      AddOutput(graph_.NameOf(outputs[index]), value, shape);
    }
  }

 private:
  const Trace::Line& LineOf(const Trace& trace) const { return trace.lines[trace.live[place_]]; }
  Value Written(Id id) const { return written_[first_[id].root]; }

  Size SizeOf(absl::FunctionRef<int64_t(const Trace&)> in) const {
    std::vector<int64_t> by_trial;
    for (const Trial& trial : trials_.all()) by_trial.push_back(in(*trial.trace));
    return Size(std::move(by_trial));
  }

  Dims DimsOf(absl::FunctionRef<Id(const Trace&)> id_in) const {
    Dims shape(first_.TypeOf(id_in(first_)).shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] =
          SizeOf([&](const Trace& trace) { return trace.TypeOf(id_in(trace)).shape[axis]; });
    }
    return shape;
  }

  // The first group that holds a batch axis is "batch".
  void NameSizes() {
    bool has_batch = false;
    for (const SizeGroup& group : trials_.groups()) {
      const Trace::FreeSize& free = first_.free_sizes[group.members[0]];
      if (free.leaf < 0) continue;
      const std::string& input = graph_.NameOf(graph_.leaves[free.leaf].value);
      const bool is_batch = !has_batch && free.axis == graph_.signature().ports.BatchAxisOf(input);
      has_batch |= is_batch;
      groups_[SizeOf([&](const Trace& trace) { return trace.free_sizes[group.members[0]].size; })] =
          {is_batch ? "batch" : absl::StrCat("size_", groups_.size()), group.least};
    }
  }

  Declared Declare(Value value, const Dims& shape) const {
    Declared declared = {value};
    for (const Size& size : shape) {
      declared.shape.push_back(size.is_fixed() ? size[0] : kAnySize);
      declared.names.push_back(groups_.contains(size) ? groups_.at(size).name : "");
    }
    return declared;
  }

  // Those that were made before any node have the same ids in all trials.
  void WriteLeaf(const Trace::Line& line) {
    const Id id = line.results[0];
    if (written_[id]) return;
    const Leaf& leaf = graph_.leaves[line.instruction.ints[0]];
    const std::string& name = graph_.NameOf(leaf.value);
    const Dims shape =
        DimsOf([&](const Trace& trace) { return line.node < 0 ? id : LineOf(trace).results[0]; });
    Declared declared = Declare({}, shape);
    const StoredTensor* known = graph_.signature().tensors.Find(name);
    Value value = leaf.kind == LeafKind::kInput || (known != nullptr && known->can_be_fed)
                      ? builder_.Input(first_.TypeOf(id).dtype, declared.shape, declared.names)
                      : builder_.Stored(leaf.data.Resident());
    builder_.slots[value.id].name = name;
    if (leaf.data) builder_.slots[value.id].stored = leaf.data.Resident();
    // ONNX Runtime checks fixed sizes, but not that two of one name are equal.
    if (line.node < 0) sizes_.Note(value, shape);
    Value fits;
    const auto require = [](Value& all, Value holds) { all = all ? And(all, holds) : holds; };
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis].is_fixed()) continue;
      const Value size = Op("Shape", {value}, {{"start", axis}, {"end", axis + 1}});
      const auto group = groups_.find(shape[axis]);
      if (group == groups_.end() || std::exchange(group->second.is_seen, true)) {
        require(fits, Equal(size, sizes_.List({shape[axis]})));
      } else if (group->second.least > 1) {
        require(large_enough_, static_cast<double>(group->second.least) <= size);
      }
    }
    if (fits) value = Checked(value, fits, absl::StrCat("input ", name, " has the wrong size"));
    sizes_.Note(value, shape);
    written_[id] = value;
  }

  void WriteLine() {
    const Trace::Line& line = LineOf(first_);
    if (line.instruction.form == Form::kInput) return WriteLeaf(line);
    Use use = {builder_, sizes_};
    use.dtype = first_.TypeOf(line.results[0]).dtype;
    for (size_t index = 0; index < line.results.size(); ++index) {
      use.results.push_back(
          DimsOf([&](const Trace& trace) { return LineOf(trace).results[index]; }));
    }
    const Values results = first_.IsEmpty(line) ? WriteEmpty(use) : WriteWork(use);
    for (size_t index = 0; index < results.size(); ++index) {
      const Id id = line.results[index];
      written_[id] = results[index];
      if (!results[index]) continue;
      sizes_.Note(results[index], use.results[index]);
      std::string& name = builder_.slots[results[index].id].name;
      if (name.empty() && names_.contains(id) && !builder_.slots[results[index].id].stored) {
        name = graph_.NameOf(names_[id]);
      }
    }
  }

  Values WriteEmpty(const Use& use) {
    Values results;
    for (const Id id : LineOf(first_).results) {
      const Dims& shape = use.results[results.size()];
      const TensorType& type = first_.TypeOf(id);
      results.push_back(
          std::ranges::all_of(shape, &Size::is_fixed)
              ? builder_.Constant(Tensor::Zeros(type))
              : sizes_.Reshaped(builder_.Constant(Tensor::Zeros({type.dtype, {0}})), shape));
    }
    return results;
  }

  Values WriteWork(Use& use) {
    const ops::Instruction& work = LineOf(first_).instruction;
    for (size_t index = 0; index < work.inputs.size(); ++index) {
      use.shapes.push_back(
          DimsOf([&](const Trace& trace) { return LineOf(trace).instruction.inputs[index]; }));
      const Value root = Written(work.inputs[index]);
      use.operands.push_back(root ? sizes_.Reshaped(root, use.shapes.back()) : root);
    }
    switch (work.form) {
      case Form::kConstant: {
        std::vector<Tensor> by_trial;
        for (const Trial& trial : trials_.all()) {
          by_trial.push_back((*trial.trace)[LineOf(*trial.trace).results[0]].tensor);
        }
        return {sizes_.Constant(by_trial, use.result())};
      }
      case Form::kElement:
        return {WriteElement(work.element_op(), use.operands)};
      case Form::kCast:
        return {WriteCast(use[0], use.dtype)};
      case Form::kReduce:
        return {WriteReduction(work.reduce_op(), use[0], work.ints)};
      case Form::kBroadcast:
        return {use.shapes[0] == use.result() ? use[0] : sizes_.Expanded(use[0], use.result())};
      case Form::kTranspose:
        return {Transpose(use[0], work.ints)};
      case Form::kSlice:
        return {sizes_.Sliced(use[0], work.ints[0], SizeOf([&](const Trace& trace) {
                                return LineOf(trace).instruction.ints[1];
                              }),
                              use.result()[work.ints[0]], work.ints[2])};
      case Form::kConcat:
        if (use.operands.size() == 1) return use.operands;
        return builder_.Add("Concat", use.operands, {{"axis", work.ints[0]}}, {use.dtype});
      default:
        for (const Trial& trial : trials_.all()) {
          use.by_trial.push_back(LineOf(*trial.trace).instruction.primitive.get());
        }
        return OnnxCallOf(work) != nullptr ? WriteCall(*OnnxCallOf(work), use)
                                           : WritePrimitive(use);
    }
  }

  Values WriteCall(const OnnxCall& call, const Use& use) {
    for (size_t trial = 0; trial < use.by_trial.size(); ++trial) {
      if (use.by_trial[trial]->as<OnnxCall>().attrs != call.attrs) throw SizeIsBound{trial};
    }
    if (call.op == OnnxCall::kBegin) {
      builder_.Begin();
      Values inputs(1);
      for (size_t index = 1; index < call.results.size(); ++index) {
        inputs.push_back(
            builder_.Input(call.results[index].dtype, Declare({}, use.results[index]).shape));
      }
      return inputs;
    }
    if (call.op == OnnxCall::kEnd) {
      std::vector<Declared> outputs;
      for (size_t index = 1; index < use.operands.size(); ++index) {
        outputs.push_back(Declare(use[index], use.shapes[index]));
      }
      return {builder_.End(std::move(outputs))};
    }
    Values inputs(call.places.back() + 1);
    for (size_t index = 0; index < call.places.size(); ++index)
      inputs[call.places[index]] = use[index];
    std::vector<DType> dtypes;
    for (const TensorType& type : call.results) dtypes.push_back(type.dtype);
    Values results = builder_.Add(call.op, inputs, call.attrs, dtypes);
    // After no iteration, ONNX Runtime makes the free sizes of what a loop collects 0.
    for (size_t index = inputs.size() - 3;
         absl::string_view(call.op) == "Loop" && index < results.size(); ++index) {
      const DimSpan row = DimSpan(use.results[index]).subspan(1);
      if (std::ranges::all_of(row, &Size::is_fixed)) continue;
      const Value shape =
          OpAlong("Concat", 0, {Op("Shape", {results[index]}, {{"end", 1}}), sizes_.List(row)});
      results[index] = Op("Reshape", {results[index], shape}, {{"allowzero", 1}});
    }
    return results;
  }

  // A value has one name, so another output that is the same is a copy.
  void AddOutput(const std::string& name, Value value, const Dims& shape) {
    const Builder::Slot& slot = builder_.slots[value.id];
    const Leaf* leaf = graph_.FindLeaf(graph_.Find(name));
    if (leaf != nullptr) {
      value.id = static_cast<int>(std::ranges::find(builder_.slots, name, &Builder::Slot::name) -
                                  builder_.slots.begin());
    } else if (slot.name != name) {
      for (Builder::Slot& other : builder_.slots) {
        if (other.name == name) other.name.clear();
      }
      const bool is_free =
          slot.step >= 0 && std::ranges::none_of(builder_.graphs[0].outputs, [&](auto& output) {
            return output.value.id == value.id;
          });
      if (!is_free) value = builder_.Copy(value);
      builder_.slots[value.id].name = name;
    }
    builder_.graphs[0].outputs.push_back(Declare(value, shape));
  }

  struct Group {
    std::string name;
    int64_t least;
    bool is_seen = false;
  };

  const Trials& trials_;
  const Graph& graph_;
  const Trace& first_ = *trials_.all()[0].trace;
  Builder& builder_;
  Sizes sizes_;
  Values written_ = Values(first_.values.size());  // By the first trial's ids.
  std::map<Id, ValueId> names_;
  std::map<Size, Group> groups_;  // Those of inputs.
  Value large_enough_;            // Whether each group has its least size.
  size_t place_ = 0;              // Among the live lines.
};

}  // namespace

void WriteLines(const Trials& trials, absl::Span<const ValueId> outputs, Builder& builder) {
  LineWriter(trials, builder).Write(outputs);
}

}  // namespace flatgrad::exporting
