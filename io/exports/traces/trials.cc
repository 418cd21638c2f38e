#include "io/exports/traces/trials.h"

#include <algorithm>
#include <bit>

#include "base/joined.h"
#include "base/random.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "io/exports/traces/flow.h"
#include "io/exports/traces/layers.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::exporting {
namespace {

// Every small size, the usual strides' remainders, multiples of the usual patches, and two that
// are over any window that a model cuts.
constexpr int64_t kSizes[] = {1,  2,  3,   4,   5,   6,   7,    11,     16,    23,
                              37, 64, 127, 193, 256, 672, 3360, 131101, 134400};
// For the first trial, by preference. Ops take short cuts for a size that is small, as for an image
// of one pixel, or round, as for the whole of a table.
constexpr int64_t kUsualSizes[] = {193, 127, 256, 37, 64, 23, 11, 16, 7, 5, 6, 3};
constexpr int64_t kUsualSize = kUsualSizes[0];
constexpr size_t kLeastTrials = 3;  // Two fix a line, and the third tests it.

bool IsPlain(const SizeGroup& group, int64_t size) {
  return size > 2 && std::ranges::count(group.unlike, size) == 0;
}

}  // namespace

Trials::Trials(const Graph& graph, const std::vector<ValueId>& outputs, const NamedTensors& example)
    : graph_(graph), outputs_(outputs), example_(example), needed_(graph.Ancestors(outputs)) {
  runtime::Vocabulary(graph_).Check(needed_);
  KeepLayersWhole(graph_);
  FindFirstSizes();
}

// Nothing for an input that has no type of its own.
Expr Trials::TraceLeaf(Trace& trace, int index) const {
  using enum Trace::Needs;
  const Leaf& leaf = graph_.leaves[index];
  const std::string& name = graph_.NameOf(leaf.value);
  if (leaf.kind != LeafKind::kInput) {
    Require(static_cast<bool>(leaf.data), "parameter ", Quoted(name), " has no values yet.");
    return trace.Leaf(index, leaf.data.type(),
                      leaf.kind == LeafKind::kConstant ? kNothing : kSizesOrWeights, leaf.data);
  }
  Tensor given = leaf.data;
  if (const auto found = example_.find(name); found != example_.end()) {
    given = runtime::Conform(graph_, leaf, found->second, nullptr);
  }
  if (!given && !(leaf.dtype && leaf.shape)) return {};
  TensorType type = given ? given.type() : TensorType{*leaf.dtype, *leaf.shape};
  const bool is_loose = graph_.metadata.contains(metadata::kLooseShapes) && !leaf.data;
  const bool is_declared = leaf.shape && leaf.shape->size() == type.shape.size();
  for (int axis = 0; axis < std::ssize(type.shape); ++axis) {
    const bool is_batch = axis == graph_.signature().ports.BatchAxisOf(name);
    if ((is_declared && (*leaf.shape)[axis] == kAnySize) ||
        (is_batch && (is_loose || !is_declared))) {
      type.shape[axis] = trace.SizeOfInput(index, axis, type.shape[axis]);
    }
  }
  if (given && given.type() != type) given = {};
  return trace.Leaf(index, type, given && !IsFloat(type.dtype) ? kTheExample : kARun, given);
}

Trial Trials::TraceFor(const Ints& sizes, int64_t usual) const {
  Trial trial = {std::make_unique<Trace>(sizes, usual)};
  Trace& trace = *trial.trace;
  const runtime::Vocabulary vocabulary(graph_, MakeTracedFlow());
  std::vector<Expr> values(graph_.value_count());
  // The input for an upstream or a direction declares nothing, and has the type of its value.
  std::map<ValueId, int> followers;
  for (const Node& node : graph_.nodes) {
    const Leaf* leaf = node.op == "cast_like" ? graph_.FindLeaf(OperandOf(node, 0)) : nullptr;
    if (leaf != nullptr && !leaf->dtype && !leaf->shape && OperandOf(node, 1) != kNoValue &&
        graph_.NameOf(leaf->value).starts_with(graph_.NameOf(node.inputs[1]) + ".")) {
      followers[leaf->value] = static_cast<int>(leaf - graph_.leaves.data());
    }
  }
  for (int index = 0; index < std::ssize(graph_.leaves); ++index) {
    const ValueId value = graph_.leaves[index].value;
    if (needed_[value] && !followers.contains(value)) values[value] = TraceLeaf(trace, index);
  }
  const auto require_types = [&](absl::Span<const ValueId> read) {
    for (const ValueId value : read) {
      if (value == kNoValue || values[value]) continue;
      Refuse("an ONNX file states the dtype and the axes of each input, and the graph lacks those ",
             "of ", Quoted(graph_.NameOf(value)),
             ". Declare them, or give an example of the inputs.");
    }
  };
  for (const Node& node : graph_.nodes) {
    ++trace.node;
    if (!ProducesAny(node, needed_)) continue;
    if (node.op == "cast_like" && followers.contains(node.inputs[0]) && !values[node.inputs[0]]) {
      require_types({node.inputs[1]});
      values[node.inputs[0]] = trace.Leaf(followers[node.inputs[0]], values[node.inputs[1]].type(),
                                          Trace::Needs::kARun, {});
    }
    require_types(node.inputs);
    vocabulary.Expand(node, trace.tracer, values);
  }
  require_types(outputs_);
  Exprs results;
  for (const ValueId output : outputs_) results.push_back(values[output]);
  trace.Finish(results);
  for (const Expr value : values) trial.values.push_back(value ? value.value() : -1);
  return trial;
}

// Without an example, all free sizes are equal. One of them may have to fit a stored tensor.
void Trials::FindFirstSizes() {
  Ints tried;
  for (const Leaf& leaf : graph_.leaves) tried = Joined(tried, leaf.shape.value_or(Shape()));
  tried = Joined(tried, {2, 3, 4, 16, 64, 672});
  SortDistinct(tried);
  tried.erase(tried.begin(), std::ranges::lower_bound(tried, 2));
  std::ranges::reverse(tried);
  absl::Status first;
  for (const int64_t usual : Joined(Joined(Ints{kUsualSize}, tried), {1})) {
    const absl::Status status =
        GuardedStatus([&] { free_ = TraceFor({}, usual).trace->free_sizes; });
    if (status.ok()) return;
    first.Update(status);
  }
  OrRefuse(first);
}

std::optional<Trial> Trials::TryWith(absl::Span<const int> members, int64_t size) const {
  Ints sizes = sizes_;
  for (const int member : members) sizes[member] = size;
  std::optional<Trial> trial;
  GuardedStatus([&] { trial = TraceFor(sizes, size); }).IgnoreError();
  return trial;
}

void Trials::MakeUsual(absl::Span<const int> members) {
  for (const int64_t size : kUsualSizes) {
    if (size != sizes_[members[0]] && !TryWith(members, size)) continue;
    for (const int member : members) sizes_[member] = size;
    return;
  }
}

// A group is a smallest set that can change alone. Sizes that are in none stay as they are.
void Trials::FindGroups(std::vector<int> equal) {
  constexpr size_t kMostForAllSets = 7;
  MakeUsual(equal);  // A size of 1 would broadcast against any.
  std::vector<std::vector<int>> sets;
  for (unsigned bits = 1; equal.size() <= kMostForAllSets && bits < 1U << equal.size(); ++bits) {
    sets.emplace_back();
    for (unsigned left = bits; left != 0; left &= left - 1) {
      sets.back().push_back(equal[std::countr_zero(left)]);
    }
  }
  std::map<int, std::vector<int>> by_axis;
  for (size_t index = 0; equal.size() > kMostForAllSets && index < equal.size(); ++index) {
    sets.push_back({equal[index]});
    by_axis[free_[equal[index]].axis].push_back(equal[index]);
  }
  for (const auto& [axis, members] : by_axis) sets.push_back(members);
  const auto is_left = [&](int member) { return std::ranges::count(equal, member) > 0; };
  const auto try_group = [&](const std::vector<int> members) {
    if (members.empty() || !std::ranges::all_of(members, is_left)) return;
    const int64_t size = sizes_[members[0]];
    if (!TryWith(members, 2 * size) &&
        (size < 3 || !TryWith(members, size % 2 == 0 ? size / 2 : size - 1))) {
      return;
    }
    groups_.push_back({members});
    for (const int member : members) std::erase(equal, member);
  };
  for (size_t count = 1; count <= free_.size(); ++count) {
    for (const std::vector<int>& members : sets) {
      if (members.size() == count) try_group(members);
    }
  }
  try_group(equal);
  for (const int member : equal) {
    Require(free_[member].leaf >= 0, Describe(member), " cannot stay free in an ONNX file.");
  }
}

// Whether the lines of the trials so far give the graph's values the shapes that they have in this
// one. Sizes that were always equal must be so again, and none may have run out.
bool Trials::HasForeseenShapes(const Trial& trial) const {
  std::map<Ints, int64_t> foreseen;
  for (ValueId value = 0; value < graph_.value_count(); ++value) {
    const auto shape_in = [&](const Trial& each) -> const Shape& {
      return each.trace->TypeOf(each.values[value]).shape;
    };
    if (trial.values[value] < 0) continue;
    const Shape& shape = shape_in(trial);
    // Squeezing every axis of size 1 takes a batch of one too, which changes no number.
    if (std::ranges::any_of(trials_,
                            [&](auto& each) { return shape_in(each).size() != shape.size(); }))
      continue;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Ints sizes;
      for (const Trial& each : trials_) {
        if (each.group == -1 || each.group == trial.group) sizes.push_back(shape_in(each)[axis]);
      }
      const bool is_fixed = std::ranges::count(sizes, sizes[0]) == std::ssize(sizes);
      if (foreseen.try_emplace(sizes, is_fixed ? sizes[0] : shape[axis]).first->second !=
              shape[axis] ||
          (shape[axis] == 0 && !is_fixed)) {
        return false;
      }
    }
  }
  return true;
}

// The file will refuse that size, and all below the next that was tried.
void Trials::Exclude(int group, int64_t size) {
  SizeGroup& sizes = groups_[group];
  const Trace::FreeSize& free = free_[sizes.members[0]];
  if (size >= std::min(free.size, sizes_[sizes.members[0]]) || free.leaf < 0) {
    throw SizeIsBound{0, sizes.node, group};
  }
  sizes.least = std::max(sizes.least, *std::ranges::upper_bound(sizes.tried, size));
}

void Trials::Vary(int index) {
  SizeGroup& group = groups_[index];
  const int64_t usual = sizes_[group.members[0]];
  const int64_t given = free_[group.members[0]].size;
  Ints sizes = Joined(Ints{given, 2 * given, 3 * given, usual}, absl::MakeSpan(kSizes));
  SortDistinct(sizes);
  std::vector<Trial> unlike;
  group.tried = {usual};
  const auto add = [&](int64_t size) {
    std::optional<Trial> trial = size == usual ? std::nullopt : TryWith(group.members, size);
    if (!trial) return false;
    trial->group = index;
    group.tried.insert(std::ranges::upper_bound(group.tried, size), size);
    const Trace& first = *trials_[0].trace;
    const auto at = std::ranges::mismatch(first.outline, trial->trace->outline).in1;
    if (at == first.outline.end()) {
      trials_.push_back(*std::move(trial));
      return true;
    }
    const size_t line = std::min<size_t>(at - first.outline.begin(), first.live.size() - 1);
    group.node = first.lines[first.live[line]].node;
    // Only at the limit may a large size differ, where a part of a table is the whole.
    if (size > usual && (TryWith(group.members, size + 1) || TryWith(group.members, 2 * size))) {
      Exclude(index, size);
    }
    group.unlike.push_back(size);
    unlike.push_back(*std::move(trial));
    return true;
  };
  for (const int64_t size : sizes) add(size);
  // A graph that takes no larger size, as with a table of positions, is tried up to its limit.
  const auto* next = std::ranges::upper_bound(sizes, group.tried.back());
  for (int64_t beyond = next == sizes.end() ? 0 : *next; beyond - group.tried.back() > 1;) {
    const int64_t middle = (group.tried.back() + beyond) / 2;
    if (!add(middle)) beyond = middle;
  }
  if (group.tried.size() - unlike.size() < kLeastTrials) Exclude(index, usual);
  for (size_t each = 0; each < unlike.size(); ++each) {
    if (!HasForeseenShapes(unlike[each])) Exclude(index, group.unlike[each]);
  }
}

Ints Trials::SizesFor(const Ints& by_group) const {
  Ints sizes = sizes_;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const int member : groups_[group].members) sizes[member] = by_group[group];
  }
  return sizes;
}

// While sizes change one at a time, their product cannot be told from their sum.
void Trials::VaryTogether() {
  const int last = static_cast<int>(groups_.size()) - 1;
  size_t found = 0;
  for (int attempt = 0; attempt < 16 && found < kLeastTrials; ++attempt) {
    Ints by_group;
    for (const SizeGroup& group : groups_) {
      Ints plain;
      std::ranges::copy_if(group.tried, std::back_inserter(plain), [&](int64_t size) {
        return IsPlain(group, size) && size != sizes_[group.members[0]] && size < 10'000;
      });
      if (plain.empty()) plain = group.tried;
      by_group.push_back(plain[RandomBits(attempt, by_group.size()) % plain.size()]);
    }
    Trial trial;
    if (!GuardedStatus([&] { trial = TraceFor(SizesFor(by_group), kUsualSize); }).ok() ||
        trial.trace->outline != trials_[0].trace->outline) {
      continue;
    }
    trial.group = last;
    trials_.insert(trials_.begin() + 1, std::move(trial));  // Those after it show who is to blame.
    ++found;
  }
  if (found == 0) throw SizeIsBound{0, -1, last};
}

NamedTensors Trials::InputsFor(const Trace& trace, int64_t integer) const {
  NamedTensors fed;
  for (const Trace::Line& line : trace.lines) {
    if (line.instruction.form != ops::Form::kInput) continue;
    const Leaf& leaf = graph_.leaves[line.instruction.ints[0]];
    if (leaf.kind != LeafKind::kInput) continue;
    const Trace::Value& input = trace[line.results[0]];
    Tensor& array = fed[graph_.NameOf(leaf.value)] = input.tensor;
    if (array && trace.fixed_inputs.contains(static_cast<int>(line.instruction.ints[0]))) continue;
    array = Tensor::Uninitialized(input.type);
    for (int64_t index = 0; index < array.size(); ++index) {
      array.Set(index, IsFloat(array.dtype()) ? RandomUnit(leaf.value, index)
                                              : static_cast<double>(integer));
    }
  }
  return fed;
}

bool Trials::TestShortCuts(absl::FunctionRef<std::optional<bool>(const NamedTensors&)> is_right) {
  // Nothing if the graph refuses them.
  const auto holds_for = [&](const Ints& by_group) -> std::optional<bool> {
    Trial trial;
    if (!GuardedStatus([&] { trial = TraceFor(SizesFor(by_group), kUsualSize); }).ok())
      return std::nullopt;
    if (trial.trace->outline == trials_[0].trace->outline) return true;
    const std::optional<bool> answer = is_right(InputsFor(*trial.trace, 1));
    return answer ? answer : is_right(InputsFor(*trial.trace, 0));
  };
  Ints usual;
  Ints small;  // That are plain, and quick to run.
  Ints least;
  for (const SizeGroup& group : groups_) {
    usual.push_back(sizes_[group.members[0]]);
    small.push_back(*std::ranges::find_if(
        group.tried, [&](int64_t size) { return size == usual.back() || IsPlain(group, size); }));
  }
  if (!holds_for(small).has_value()) small = usual;
  bool has_raised = false;
  for (int group = 0; group < std::ssize(groups_); ++group) {
    const bool is_fed = free_[groups_[group].members[0]].leaf >= 0;
    for (size_t index = groups_[group].unlike.size(); is_fed && index-- > 0;) {
      const int64_t size = groups_[group].unlike[index];
      if (size < groups_[group].least ||
          holds_for(primitives::WithSize(small, group, size)) != false)
        continue;
      Exclude(group, size);
      has_raised = true;
    }
    least.push_back(is_fed ? *std::ranges::lower_bound(groups_[group].tried, groups_[group].least)
                           : small[group]);
  }
  // Some short cuts need several sizes to be small. The batch, which comes first, gives way last.
  for (int group = static_cast<int>(groups_.size()) - 1;
       groups_.size() > 1 && holds_for(least) == false;) {
    while (group > 0 && least[group] >= small[group]) --group;
    Exclude(group, least[group]);
    least[group] = groups_[group].least;
    has_raised = true;
  }
  return has_raised;
}

void Trials::Run() {
  groups_.clear();
  trials_.clear();
  sizes_.clear();
  std::map<int64_t, std::vector<int>, std::greater<>> by_size;
  for (int member = 0; member < std::ssize(free_); ++member) {
    sizes_.push_back(free_[member].size);
    if (!fixed_.contains(member) && sizes_.back() > 0) by_size[sizes_.back()].push_back(member);
  }
  for (const auto& [size, members] : by_size) FindGroups(members);
  std::ranges::sort(groups_, {}, &SizeGroup::members);
  for (const SizeGroup& group : groups_) MakeUsual(group.members);
  for (int member = 0; member < std::ssize(free_); ++member) {
    const auto holds = [&](const SizeGroup& group) {
      return std::ranges::count(group.members, member) > 0;
    };
    if (sizes_[member] == free_[member].size || std::ranges::any_of(groups_, holds)) continue;
    fixed_[member] = -1;  // It was changed with others, and must return to the example's size.
    return Run();
  }
  trials_.push_back(TraceFor(sizes_, kUsualSize));
  for (int group = 0; group < std::ssize(groups_); ++group) Vary(group);
  if (groups_.size() > 1) VaryTogether();
}

bool Trials::IsDeclaredFree(int member) const {
  const Shape declared = graph_.leaves[free_[member].leaf].shape.value_or(Shape());
  return free_[member].axis < std::ssize(declared) && declared[free_[member].axis] == kAnySize;
}

std::string Trials::Describe(int member) const {
  const Trace::FreeSize& free = free_[member];
  if (free.leaf < 0) {
    return "the size that the data decides in " + flatgrad::Describe(graph_.nodes[free.node]);
  }
  return absl::StrCat("axis ", free.axis, " of input ",
                      Quoted(graph_.NameOf(graph_.leaves[free.leaf].value)));
}

void Trials::Fix(const SizeIsBound& bound) {
  const std::vector<int>& members =
      groups_[bound.group >= 0 ? bound.group : trials_[bound.trial].group].members;
  const int leaf = free_[members[0]].leaf;
  Require(leaf >= 0 && (!IsDeclaredFree(members[0]) ||
                        example_.contains(graph_.NameOf(graph_.leaves[leaf].value))),
          Describe(members[0]), " cannot stay free in an ONNX file, since ",
          bound.node < 0 ? "the graph" : flatgrad::Describe(graph_.nodes[bound.node]),
          " does different work for different sizes.",
          leaf < 0 ? "" : " Give an example of the inputs, and the file gets its size.");
  for (const int member : members) fixed_[member] = bound.node;
}

std::vector<std::string> Trials::Warnings() const {
  std::vector<std::string> warnings;
  std::vector<bool> is_free(free_.size());
  for (const SizeGroup& group : groups_) {
    for (const int member : group.members) is_free[member] = true;
    if (group.least == 1) continue;
    warnings.push_back(absl::StrCat("in the ONNX file, ", Describe(group.members[0]),
                                    " must be at least ", group.least, "."));
  }
  for (int member = 0; member < std::ssize(free_); ++member) {
    if (is_free[member] || !IsDeclaredFree(member)) continue;
    const auto cause = fixed_.find(member);
    warnings.push_back(absl::StrCat("in the ONNX file, ", Describe(member), " is fixed at ",
                                    sizes_[member], ", since ",
                                    cause == fixed_.end() || cause->second < 0
                                        ? "the graph takes no other size that was tried."
                                        : flatgrad::Describe(graph_.nodes[cause->second]) +
                                              " does different work for different sizes."));
  }
  for (const auto& [leaf, input] : trials_[0].trace->fixed_inputs) {
    warnings.push_back(absl::StrCat("in the ONNX file, input ",
                                    Quoted(graph_.NameOf(graph_.leaves[leaf].value)),
                                    " must have the example's values, which decide a shape."));
  }
  return warnings;
}

}  // namespace flatgrad::exporting
