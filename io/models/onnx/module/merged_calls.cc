// When two submodules have equal tensors and get the same input, as copies of one head or two fresh
// norms do, torch.export's optimizer keeps the nodes of just one.
#include <algorithm>

#include "absl/strings/match.h"
#include "io/models/onnx/module/fx_notes.h"
#include "io/models/onnx/module/layers.h"

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::NodeProto;

// Each search walks back over the graph, so all of them together get this many steps.
constexpr int64_t kMaxSteps = 20'000'000;

bool IsInside(absl::string_view name, absl::string_view module) {
  return absl::StartsWith(name, module) &&
         (name.size() == module.size() || name[module.size()] == '.');
}

class CallRepeater {
 public:
  CallRepeater(ModelEditor& editor, FxNotes& notes) : editor_(editor), notes_(notes) {}

  void Run() {
    FindLostModules();
    if (lost_.empty()) return;
    for (const auto& [node, call] : notes_.calls) results_.insert(call.name);
    for (NodeProto* node : editor_.Nodes()) {
      const FxCall* call = notes_.CallOf(*node);
      for (int index = 0; index < node->input_size(); ++index) {
        const std::string result = LostResult({node, index}, call);
        if (result.empty()) continue;
        auto [entry, added] = repeated_.try_emplace(result);
        if (added) entry->second = RepeatModuleBehind(node->input(index));
        if (!entry->second.empty()) editor_.SetInput({node, index}, entry->second);
      }
    }
  }

 private:
  // Modules are alike if their tensors have the same names inside them.
  void FindLostModules() {
    std::vector<std::string> modules;
    absl::flat_hash_set<std::string> seen;
    for (const std::string& name : notes_.order) {
      if (LastPartOf(name) == "num_batches_tracked") continue;  // No node ever reads it.
      for (std::string module = ParentOf(name); !module.empty(); module = ParentOf(module)) {
        if (!Step(name.size())) return;
        auto [entry, added] = contents_.try_emplace(module);
        if (added) modules.push_back(module);
        absl::StrAppend(&entry->second, name.substr(module.size()), " ");
        if (!notes_.unseen.contains(name)) seen.insert(module);
      }
    }
    for (auto module = modules.rbegin(); module != modules.rend(); ++module) {
      if (!seen.contains(*module)) lost_[contents_[*module]].push_back(*module);
    }
  }

  bool Step(size_t steps = 1) { return (steps_ += static_cast<int64_t>(steps)) < kMaxSteps; }

  // The name of a call that no node is left of, if `reading` stands for its result: the reader's
  // call names "linear_3" where it gets "linear". An output that was merged gets an Identity.
  std::string LostResult(Reading reading, const FxCall* call) {
    const NodeProto* producer = editor_.Producer(reading.value());
    const FxCall* made_by = producer == nullptr ? nullptr : notes_.CallOf(*producer);
    if (made_by == nullptr) return "";
    if (call == nullptr) {
      return reading.Is("Identity", 0) ? "output " + reading.node->output(0) : "";
    }
    if (call->name == made_by->name || reading.index >= std::ssize(call->arguments)) return "";
    const std::string& named = call->arguments[reading.index].result;
    const bool is_alike = Unnumbered(named) == Unnumbered(made_by->name);
    return is_alike && !results_.contains(named) ? named : "";
  }

  // The first lost module, in the order of the list, that is like `module`; or "".
  std::string TakeTwinOf(const std::string& module) {
    const auto contents = contents_.find(module);
    const auto twins = contents == contents_.end() ? lost_.end() : lost_.find(contents->second);
    while (twins != lost_.end() && !twins->second.empty()) {
      std::string twin = std::move(twins->second.back());
      twins->second.pop_back();
      const std::string first = twin + contents->second.substr(0, contents->second.find(' '));
      if (notes_.unseen.contains(first)) return twin;
    }
    return "";
  }

  // Walks back to the nearest node of a module with tensors, and finds the outermost module around
  // it that has a lost twin.
  std::string RepeatModuleBehind(const std::string& value) {
    for (const NodeProto* node = editor_.Producer(value); node != nullptr && Step();
         node = node->input().empty() ? nullptr : editor_.Producer(node->input(0))) {
      const FxCall* call = notes_.CallOf(*node);
      if (call == nullptr || call->Tensors().empty()) continue;
      const std::string owner = ParentOf(call->Tensors()[0]);
      for (size_t end = 0; end != std::string::npos;) {
        end = owner.find('.', end + 1);
        const std::string module = owner.substr(0, end);
        const std::string twin = TakeTwinOf(module);
        if (!twin.empty()) return Repeat(value, module, twin);
      }
      break;
    }
    return "";
  }

  // Repeats the nodes that `value` needs, from those that read tensors of `module` onwards.
  std::string Repeat(const std::string& value, const std::string& module, const std::string& twin) {
    const std::vector<NodeProto*> nodes = editor_.Nodes();
    if (!Step(nodes.size())) return "";
    absl::flat_hash_set<std::string> needed = {value};
    std::vector<const NodeProto*> ancestors;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      if (std::ranges::none_of((*node)->output(), [&](auto& x) { return needed.contains(x); }))
        continue;
      ancestors.push_back(*node);
      needed.insert((*node)->input().begin(), (*node)->input().end());
    }
    const auto moved = [&](const std::string& name) {
      return IsInside(name, module) ? twin + name.substr(module.size()) : name;
    };
    absl::flat_hash_map<std::string, std::string> copies;
    for (auto node = ancestors.rbegin(); node != ancestors.rend(); ++node) {
      const FxCall* call = notes_.CallOf(**node);
      const bool reads_module =
          call != nullptr &&
          std::ranges::any_of(call->Tensors(), [&](auto& x) { return IsInside(x, module); });
      if (!reads_module &&
          std::ranges::none_of((*node)->input(), [&](auto& x) { return copies.contains(x); })) {
        continue;
      }
      NodeProto& copy = editor_.Repeat(**node);
      for (int index = 0; index < copy.input_size(); ++index) {
        const auto found = copies.find(copy.input(index));
        if (found != copies.end()) editor_.SetInput({&copy, index}, found->second);
      }
      for (int index = 0; index < copy.output_size(); ++index) {
        if (!copy.output(index).empty()) copies[(*node)->output(index)] = copy.output(index);
      }
      if (call == nullptr) continue;
      FxCall& again = notes_.calls[&copy] = *call;
      absl::StrAppend(&again.name, " in ", twin);
      again.scope = moved(again.scope);
      for (FxCall::Argument& argument : again.arguments) {
        argument.tensor = moved(argument.tensor);
        notes_.unseen.erase(argument.tensor);
      }
    }
    return copies[value];
  }

  ModelEditor& editor_;
  FxNotes& notes_;
  absl::flat_hash_map<std::string, std::string> contents_;  // By module, the names inside it.
  // By those names, the modules that the file has nothing of, the first of them last.
  absl::flat_hash_map<std::string, std::vector<std::string>> lost_;
  absl::flat_hash_set<std::string> results_;                // The names of the calls that are left.
  absl::flat_hash_map<std::string, std::string> repeated_;  // By lost result, its value or "".
  int64_t steps_ = 0;
};

}  // namespace

void RepeatMergedCalls(ModelEditor& editor, FxNotes& notes) {
  if (!notes.unseen.empty()) CallRepeater(editor, notes).Run();
}

}  // namespace flatgrad::importers::onnx_format
