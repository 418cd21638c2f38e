#include "runtime/compile/fold_constants.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/spare_blocks.h"
#include "graph/stowage.h"
#include "runtime/compile/on_host.h"
#include "runtime/compile/stow_weights.h"

namespace flatgrad::runtime {
namespace {

// Values are made about this many bytes at a time, and their weights then stowed. So a model needs
// little more memory than its file, and a batch still outweighs its own compiling a hundredfold.
constexpr int64_t kBatchBytes = int64_t{8} << 20;

// A value grows if it is this many times its sources, as a widened or dequantised weight is. If
// those of one executable would add more than so many bytes, each run computes them instead.
constexpr double kGrowingRatio = 1.5;
constexpr double kMaxGrowthBytes = 1 << 30;

// Winograd's filters, the largest form of a weight, are 4 times a float's and 8 times a half's.
constexpr double kMaxPackingRatio = 9;

bool IsStored(const Program& program, Id root) { return program.FormOf(root) == Form::kConstant; }

double SizeInBytes(const Program& program, Id root) {
  return static_cast<double>(program.values[root].type.bytes());
}

}  // namespace

const ConstantFolder::Facts& ConstantFolder::FactsOf(const Program& program, Id root) {
  if (const auto found = facts_.find(root); found != facts_.end()) return found->second;
  if (IsStored(program, root)) {
    const Tensor& stored = program.ConstantOf(root);
    return facts_[root] = {DigestOf(stored), SizeInBytes(program, root),
                           stored.stowage() != nullptr ? stored.stowage()->serial() : -1};
  }
  const auto is_described = [&](Id each) { return facts_.contains(each); };
  for (const int line : LinesBehind(program, {root}, is_described)) {
    Describe(program, program.lines[line]);
  }
  return facts_.at(root);
}

void ConstantFolder::Describe(const Program& program, const Program::Line& line) {
  const ops::Instruction& instruction = line.instruction;
  Facts facts;
  std::string text = absl::StrCat(typeid(backend_).name(), static_cast<int>(instruction.form), " ",
                                  instruction.code, ToString(instruction.ints));
  if (const auto& primitive = instruction.primitive) {
    absl::StrAppend(&text, primitive->kind().name(), " ", primitive->name(), " ",
                    primitive->Parameters().ToString());
    facts.runs_on_host =
        !backend_.Supports(*primitive, program.values[instruction.inputs[0]].type.dtype);
    // Another graph's custom op may have the same name. Whoever holds the value holds the graph.
    if (facts.runs_on_host) absl::StrAppend(&text, "@", reinterpret_cast<uintptr_t>(graph_.get()));
  }
  for (const Id input : instruction.inputs) {
    const Program::Value& value = program.values[input];
    const Facts& source = FactsOf(program, value.root);
    absl::StrAppend(&text, ";", source.key.first, " ", source.key.second, ToString(value.type),
                    ToString(value.strides), value.offset);
    const double shown =
        SizeInBytes(program, input) / std::max(SizeInBytes(program, value.root), 1.0);
    facts.source_bytes += source.source_bytes * std::min(shown, 1.0);
    if (facts.weight < 0) facts.weight = source.weight;
    facts.runs_on_host |= source.runs_on_host;
  }
  for (const Id result : line.results()) {
    absl::StrAppend(&text, ">", ToString(program.values[result].type));
    facts.key = DigestOf(text);
    facts_[result] = facts;
  }
}

std::vector<Id> ConstantFolder::ConstantsToFold(const Program& program,
                                                absl::Span<const int> lines) {
  absl::flat_hash_set<Id> seen;
  std::vector<Id> roots;
  const auto add_operands = [&](const Program::Line& line) {
    for (const Id input : line.instruction.inputs) {
      const Id root = program.values[input].root;
      if (!program.values[root].constant || known_.contains(root)) continue;
      if (IsStored(program, root)) {
        program.ConstantOf(root).data();  // Runs read it as it is, so it must not be stowed.
      } else if (seen.insert(root).second) {
        roots.push_back(root);
      }
    }
  };
  const auto growth = [&](Id root) {
    const double bytes = SizeInBytes(program, root);
    const double sources = FactsOf(program, root).source_bytes;
    return bytes > kGrowingRatio * sources ? bytes - sources : 0;
  };
  for (const int line : lines) add_operands(program.lines[line]);
  double total_growth = 0;
  for (const Id root : roots) total_growth += growth(root);
  if (total_growth <= kMaxGrowthBytes) return roots;
  // The list grows on the way.
  for (size_t next = 0; next < roots.size(); ++next) {
    if (growth(roots[next]) > 0) add_operands(program.LineOf(roots[next]));
  }
  std::erase_if(roots, [&](Id root) { return growth(root) > 0; });
  return roots;
}

void ConstantFolder::FoldFor(const Program& program, absl::Span<const Id> outputs, AtHand given) {
  const auto at_hand = [&](Id root) { return program.values[root].constant || given(root); };
  Fetch(program, ConstantsToFold(program, LinesBehind(program, outputs, at_hand)));
}

Tensor ConstantFolder::Read(const Program& program, Id root) {
  if (IsStored(program, root)) return program.ConstantOf(root);
  if (!known_.contains(root)) Fetch(program, {root});
  return known_.at(root);
}

// Threads whose first calls race each make the values that no other has begun, and then wait for
// the rest. Nobody waits for what runs on the host, since that may need the store in its turn.
void ConstantFolder::Fetch(const Program& program, std::vector<Id> roots) {
  for (const Id root : roots) FactsOf(program, root);
  // All forms of a weight are made together, before it is stowed.
  std::ranges::sort(roots, {}, [&](Id root) {
    return std::tuple(facts_.at(root).runs_on_host, facts_.at(root).weight, root);
  });
  while (!roots.empty()) SpareBlocks().During([&] { FetchOrAwait(program, roots); });
}

// Leaves the values whose makers gave up.
void ConstantFolder::FetchOrAwait(const Program& program, std::vector<Id>& roots) {
  std::vector<Id> batch;
  std::vector<StoreTicket> tickets;
  std::vector<StoreTicket> awaited;
  int64_t batch_bytes = 0;
  for (const Id root : roots) {
    const Facts& facts = facts_.at(root);
    if (!batch.empty()) {
      const Facts& last = facts_.at(batch.back());
      const bool ends_weight = facts.weight < 0 || facts.weight != last.weight;
      if (facts.runs_on_host != last.runs_on_host ||
          (batch_bytes >= kBatchBytes && ends_weight && !facts.runs_on_host)) {
        Make(program, batch, tickets);
        batch_bytes = 0;
      }
    }
    StoreTicket ticket(facts.key);
    if (Tensor value = ticket.Value()) {
      known_[root] = std::move(value);
    } else if (ticket.is_maker() || facts.runs_on_host) {
      batch.push_back(root);
      tickets.push_back(std::move(ticket));
      batch_bytes += program.values[root].type.bytes();
    } else {
      awaited.push_back(std::move(ticket));
    }
  }
  Make(program, batch, tickets);
  std::erase_if(roots, [&](Id root) { return known_.contains(root); });
  for (size_t index = 0; index < roots.size(); ++index) {
    awaited[index].Wait();
    if (Tensor value = awaited[index].Value()) known_[roots[index]] = std::move(value);
  }
  std::erase_if(roots, [&](Id root) { return known_.contains(root); });
}

// Empties both lists.
void ConstantFolder::Make(const Program& program, std::vector<Id>& roots,
                          std::vector<StoreTicket>& tickets) {
  if (roots.empty()) return;
  Excerpt excerpt = TakeExcerpt(
      program, roots, [](Id) { return false; }, known_);
  for (Tensor& constant : excerpt.program.constants) constant = constant.Resident();
  std::vector<Tensor> values;
  RunMemory memory;
  // A device would first have to compile kernels that it then uses once.
  if (backend_.device() != nullptr && MayChangeBackend(excerpt.program)) {
    const Plan plan = CompileOnHost(excerpt.program, excerpt.outputs, graph_);
    PlanRun(plan).Run(excerpt.program.constants, values, memory, control_);
  } else {
    Plan plan = {.graph = graph_, .backend = &backend_, .output_types = program.TypesOf(roots)};
    try {
      plan.executable = backend_.Compile(excerpt.program, excerpt.outputs, {}, Aim::kLeastTime);
    } catch (const LineRefusal& line) {
      RefuseInUsersNames(plan, line);
    }
    PlanRun(plan).Run({}, values, memory, control_);
  }
  for (size_t index = 0; index < roots.size(); ++index) {
    const Tensor& value = known_[roots[index]] = tickets[index].Deliver(std::move(values[index]));
    if (!facts_.at(roots[index]).runs_on_host) StowSourcesOf(program, roots[index], value);
  }
  roots.clear();
  tickets.clear();
}

std::vector<Burden> ConstantFolder::Burdens(const Program& program) const {
  std::vector<Burden> burdens;
  for (const auto& [root, value] : known_) {
    const auto& primitive = program.LineOf(root).instruction.primitive;
    const bool is_weight =
        primitive && primitive->needs_its_backend() &&
        SizeInBytes(program, root) <= kMaxPackingRatio * facts_.at(root).source_bytes;
    if (!is_weight) burdens.push_back({value.data(), value.bytes()});
  }
  return burdens;
}

}  // namespace flatgrad::runtime
