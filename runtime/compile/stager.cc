#include "runtime/compile/stager.h"

#include <algorithm>

#include "base/joined.h"
#include "ops/language/tracer.h"
#include "runtime/compile/donations.h"
#include "runtime/compile/memory_limit.h"

namespace flatgrad::runtime {
namespace {

// About what a line takes in an executable and in the tables of one run of it.
constexpr int64_t kBytesPerLine = 512;

// Under a limit on memory a larger value is computed again by each stage that needs it, since the
// limit cannot count what lies between executables.
constexpr int64_t kMaxBytesKeptUnderLimit = 4096;

// Simplifying and rewriting look through so many lines, as from a dequantised value to its
// integers, and then read what they find.
constexpr int kLinesLookedThrough = 3;

bool IsComputed(const Program& program, Id value) {
  return !program.values[value].constant && program.FormOf(value) != Form::kInput;
}

bool MayBeLookedThrough(const Program& program, const ops::Instruction& instruction) {
  if (instruction.form != Form::kElement) {
    return instruction.form == Form::kCast || instruction.form == Form::kConcat;
  }
  return std::ranges::count_if(instruction.inputs, [&](Id operand) {
           return IsComputed(program, operand) && program.ShowsWholeRoot(operand);
         }) == 1;
}

}  // namespace

Stager::Stager(const Recipe& recipe, Inputs inputs, RunMemory& memory,
               absl::Span<const Plan::EarlyStage> done, const ops::RunControl& control)
    : recipe_(recipe),
      inputs_(inputs),
      memory_(memory),
      done_(done),
      control_(control),
      folder_(*recipe.backend, recipe.graph, control) {}

Tensor Stager::Read(const Program& program, Id root) {
  if (program.values[root].constant) return folder_.Read(program, root);
  inputs_();  // It may throw, and then nothing need be compiled.
  if (!IsComputed(program, root)) {
    const int index = SourceOf(program, root).index;
    return input_guards_.emplace_back(index, inputs_()[index].Clone()).second;
  }
  Compute(program, {root}, /*has_guard=*/true);
  return stages_.back().guard;
}

Tensor Stager::Read(const Program& program, Id root, OpenCall call, size_t count) {
  inputs_();
  const Program::Line& line = program.LineOf(root);
  std::vector<Id> operands;
  for (const Id input : line.instruction.inputs) {
    if (IsComputed(program, input)) operands.push_back(program.values[input].root);
  }
  SortDistinct(operands);
  Compute(program, std::move(operands), /*has_guard=*/false);

  Stage stage{.plan = {.backend = recipe_.backend, .output_types = program.TypesOf({root})},
              .call_step = {.work = line.instruction.primitive->name()},
              .values = {root}};
  if (line.origin >= 0) stage.call_step.nodes = {line.origin};
  stage.call = [call = std::move(call), graph = recipe_.graph, origin = line.origin](
                   const std::byte* const* given, ReserveResult reserve,
                   const ops::RunControl& control) {
    if (origin < 0) return call(given, reserve, control);
    InNode(graph->nodes[origin], [&] { call(given, reserve, control); });
  };
  for (const Id input : line.instruction.inputs) {
    const Program::Value& view = program.values[input];
    OperandSource source = {OperandSource::kConstant,
                            static_cast<int>(stage.plan.constants.size())};
    if (view.constant) {
      stage.plan.constants.push_back(folder_.Read(program, view.root));
    } else {
      source = SourceOf(program, view.root);
    }
    source.offset_bytes = view.offset * SizeOf(view.type.dtype);
    stage.plan.sources.push_back(source);
    stage.plan.input_types.push_back(view.type);
  }
  for (size_t result = 0; result < count; ++result) stage.slots.push_back(TakeSlot(0));
  std::vector<int> slots = stage.slots;
  if (!Replays(stage.values)) Run(std::move(stage), /*has_guard=*/true);
  FreeSlot(slots.back());
  slots.pop_back();
  unsupplied_ = std::move(slots);
  return stages_.back().guard;
}

void Stager::Supply(const Program& program, absl::Span<const Id> results) {
  for (size_t index = 0; index < unsupplied_.size(); ++index) {
    const int slot = unsupplied_[index];
    const Program::Value& result = program.values[results[index]];
    if (result.constant || !slots_.emplace(result.root, slot).second) {
      FreeSlot(slot);
      continue;
    }
    slot_bytes_[slot] = std::max(slot_bytes_[slot], result.type.bytes());
    has_run_.insert(result.line);
  }
  unsupplied_.clear();
}

// Those results of `lines` that the rest of the graph will read. `needed` also gets the values at
// hand that it will. A wrong guess costs time, since a missing value is computed again.
std::vector<Id> Stager::ChooseKept(const Program& program, absl::Span<const int> lines,
                                   absl::Span<const Id> wanted,
                                   absl::flat_hash_set<Id>& needed) const {
  std::vector<std::pair<Id, int>> pending;  // With how many more lines to look through.
  const auto need = [&](Id value, int depth = kLinesLookedThrough) {
    if (IsComputed(program, value)) pending.emplace_back(program.values[value].root, depth);
  };
  Id newest = -1;
  tracer_->VisitLive([&](Id value) {
    newest = std::max(newest, value);
    need(value);
  });
  // Newer values are the present op's own, and nothing says which of them it still holds.
  const auto need_if_own = [&](const Program::Line& line) {
    if (line.first_result <= newest || !line.instruction.primitive) return;
    for (const Id result : line.results()) {
      if (program.values[result].type.size() > 0) need(result);
    }
  };
  for (const int line : lines) need_if_own(program.lines[line]);
  for (auto held = slots_.upper_bound(newest); held != slots_.end(); ++held) need(held->first, 0);

  std::vector<Id> kept;
  // Breadth first, so that a value is first met with the most lines left. The list grows on the
  // way.
  for (size_t next = 0; next < pending.size(); ++next) {
    auto [root, depth] = pending[next];
    if (!needed.insert(root).second) continue;
    const Program::Value& value = program.values[root];
    const ops::Instruction& instruction = program.LineOf(root).instruction;
    const bool is_at_hand = slots_.contains(root);
    const bool keeps = !is_at_hand && std::ranges::binary_search(lines, value.line) &&
                       (recipe_.memory_limit == 0 || value.type.bytes() <= kMaxBytesKeptUnderLimit);
    if (keeps && !std::ranges::binary_search(wanted, root)) kept.push_back(root);
    const bool will_be_at_hand = is_at_hand || keeps;
    if (will_be_at_hand && (depth-- == 0 || !MayBeLookedThrough(program, instruction))) continue;
    for (const Id input : instruction.inputs) {
      const Program::Value& operand = program.values[input];
      const bool is_gone = HasRun(operand.line) && !slots_.contains(operand.root);
      if (!will_be_at_hand || !is_gone) need(input, will_be_at_hand ? depth : kLinesLookedThrough);
    }
  }
  std::ranges::sort(kept);
  return kept;
}

// Adds a stage after which the `wanted` values, which are in order, are at hand.
void Stager::Compute(const Program& program, std::vector<Id> wanted, bool has_guard) {
  const auto at_hand = [&](Id root) { return slots_.contains(root); };
  absl::flat_hash_set<Id> needed;
  const std::vector<int> lines = LinesBehind(
      program, wanted, [&](Id root) { return program.values[root].constant || at_hand(root); });
  if (lines.empty() && !has_guard) return;
  std::vector<Id> outputs = ChooseKept(program, lines, wanted, needed);
  needed.insert(wanted.begin(), wanted.end());
  std::erase_if(wanted, at_hand);
  const std::vector<Id> values = Joined(std::move(outputs), wanted);
  std::vector<int> slots;
  slots.reserve(values.size());
  for (const Id value : values) slots.push_back(TakeSlot(program.values[value].type.bytes()));
  if (!Replays(values)) {
    Run({.plan = Compile(program, values, /*is_whole=*/false), .slots = slots, .values = values},
        has_guard);
  }
  for (auto held = slots_.begin(); held != slots_.end();) {
    if (!needed.contains(held->first)) FreeSlot(held->second);
    held = needed.contains(held->first) ? std::next(held) : slots_.erase(held);
  }
  for (size_t index = 0; index < values.size(); ++index) slots_[values[index]] = slots[index];
  has_run_.insert(lines.begin(), lines.end());
}

void Stager::Pause(const Program& program, absl::Span<const Id> early, absl::Span<const Id> late) {
  const auto at_hand = [&](Id root) {
    return program.values[root].constant || slots_.contains(root);
  };
  const std::vector<int> lines = LinesBehind(program, early, at_hand);
  const auto is_early = [&](Id root) {
    return !at_hand(root) && std::ranges::binary_search(lines, program.values[root].line);
  };
  std::vector<Id> values(early.begin(), early.end());
  absl::flat_hash_set<Id> kept;
  for (const Id value : early) kept.insert(program.values[value].root);
  for (const int line :
       LinesBehind(program, late, [&](Id root) { return at_hand(root) || is_early(root); })) {
    for (const Id input : program.lines[line].instruction.inputs) {
      const Id root = program.values[input].root;
      if (is_early(root) && kept.insert(root).second) values.push_back(root);
    }
  }
  std::vector<int> slots;
  slots.reserve(values.size());
  for (const Id value : values) slots.push_back(TakeSlot(program.values[value].type.bytes()));
  Run({.plan = Compile(program, values, /*is_whole=*/false), .slots = slots, .values = values},
      /*has_guard=*/false);
  for (size_t index = 0; index < values.size(); ++index) {
    slots_[program.values[values[index]].root] = slots[index];
  }
}

Plan Stager::Compile(const Program& program, absl::Span<const Id> outputs, bool is_whole) {
  const auto at_hand = [&](Id root) { return slots_.contains(root); };
  folder_.FoldFor(program, outputs, at_hand);
  Plan plan{
      .graph = recipe_.graph, .backend = recipe_.backend, .output_types = program.TypesOf(outputs)};
  const auto compile = [&](const Program& part, absl::Span<const Id> results,
                           const KnownValues& known) {
    try {
      const Backend& backend = *recipe_.backend;

      if (recipe_.memory_limit > 0) {
        plan.executable =
            CompileWithin(recipe_.memory_limit, backend, *recipe_.graph, part, results, known);
      } else if (recipe_.spares_memory) {
        plan.executable = CompileSparingly(backend, *recipe_.graph, part, results, known);
      } else {
        plan.executable = backend.Compile(part, results, known, Aim::kLeastTime);
      }
    } catch (const LineRefusal& line) {
      RefuseInUsersNames(plan, line);
    }
    plan.burdens = {{plan.executable.get(), kBytesPerLine * std::ssize(part.lines)}};
    plan.working_bytes = plan.executable->arena_bytes;
  };
  if (is_whole) {
    compile(program, outputs, folder_.known());
    return plan;
  }
  const Excerpt excerpt = TakeExcerpt(program, outputs, at_hand, folder_.known());
  compile(excerpt.program, excerpt.outputs, {});
  for (const Id input : excerpt.inputs) plan.sources.push_back(SourceOf(program, input));
  return plan;
}

OperandSource Stager::SourceOf(const Program& program, Id root) const {
  if (IsComputed(program, root)) return {OperandSource::kSlot, slots_.at(root)};
  return {OperandSource::kFed, static_cast<int>(program.LineOf(root).instruction.ints[0])};
}

// The smallest free one that is large enough, or else the largest.
int Stager::TakeSlot(int64_t bytes) {
  if (free_slots_.empty()) {
    slot_bytes_.push_back(bytes);
    return static_cast<int>(slot_bytes_.size()) - 1;
  }
  auto fit = free_slots_.lower_bound(bytes);
  if (fit == free_slots_.end()) --fit;
  const int slot = free_slots_.extract(fit).mapped();
  slot_bytes_[slot] = std::max(slot_bytes_[slot], bytes);
  return slot;
}

// Adds the next stage if it is done already.
bool Stager::Replays(absl::Span<const Id> values) {
  if (stages_.size() >= done_.size()) return false;
  if (stages_.emplace_back(done_[stages_.size()]).stage->values != values) throw Diverged();
  return true;
}

void Stager::Run(Stage stage, bool has_guard) {
  memory_.Feed(*recipe_.backend, inputs_());
  for (const OperandSource& source : stage.plan.sources) {
    Require(source.kind != OperandSource::kFed || source.index < std::ssize(memory_.fed),
            "an upstream gradient decides a shape, so the backward pass cannot be run apart.");
  }
  std::unique_ptr<PlanRun> run;
  RunStage(stage, run, memory_, control_);
  run = nullptr;
  Tensor guard = has_guard ? GuardOf(stage, memory_).Clone() : Tensor();
  stages_.push_back({std::make_shared<const Stage>(std::move(stage)), std::move(guard)});
}

Plan Stager::Finish(const Program& program, absl::Span<const Id> outputs) && {
  if (stages_.size() < done_.size()) throw Diverged();
  Plan plan = Compile(program, outputs, /*is_whole=*/stages_.empty());
  plan.donations = FindDonations(program, outputs, [&](Id root) { return slots_.contains(root); });
  plan.burdens = Joined(std::move(plan.burdens), folder_.Burdens(program));
  for (const auto& [root, value] : folder_.known()) plan.constants.push_back(value);
  for (const auto& [stage, guard] : stages_) {
    plan.burdens.insert(plan.burdens.end(), stage->plan.burdens.begin(), stage->plan.burdens.end());
    if (guard) plan.burdens.push_back({guard.data(), guard.bytes()});
    plan.working_bytes = std::max(plan.working_bytes, stage->plan.working_bytes);
  }
  for (const auto& [index, guard] : input_guards_)
    plan.burdens.push_back({guard.data(), guard.bytes()});
  for (const int64_t bytes : slot_bytes_) plan.working_bytes += bytes;
  plan.input_guards = std::move(input_guards_);
  plan.stages = std::move(stages_);
  return plan;
}

}  // namespace flatgrad::runtime
