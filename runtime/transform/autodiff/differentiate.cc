#include "runtime/transform/autodiff/differentiate.h"

#include <algorithm>

#include "ops/language/signature.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

class Differentiation {
 public:
  Differentiation(Graph& graph, absl::Span<const Seed> seeds, absl::Span<const ValueId> wrt)
      : graph_(graph), vocabulary_(graph), seeds_(seeds), wrt_(wrt), terms_(graph.value_count()) {
    needed_ = graph.Ancestors(ValuesOf(seeds));
    vocabulary_.Check(needed_);
    MarkVarying();
    AppendPartners();
  }

  // The gradient of each `wrt`, named after the value at its place in `namesakes`.
  std::vector<ValueId> Gradients(absl::Span<const ValueId> namesakes, absl::string_view suffix) {
    std::vector<ValueId> gradients;
    std::vector<ValueId> named(terms_.size(), kNoValue);
    for (size_t index = 0; index < wrt_.size(); ++index) {
      const ValueId value = wrt_[index];
      if (named[value] == kNoValue) {
        const ValueId total = Total(value);
        named[value] =
            graph_.Append(total == kNoValue ? "zeros_like" : "identity",
                          {total == kNoValue ? value : total}, NameFor(namesakes[index], suffix));
      }
      gradients.push_back(named[value]);
    }
    return gradients;
  }

  void ReportCutPaths(std::vector<std::string>* warnings) const;

 private:
  void AppendPartners() {
    for (const Seed& seed : seeds_) {
      if (!varying_[seed.value]) continue;
      terms_[seed.value].push_back(
          seed.upstream != kNoValue
              ? seed.upstream
              : graph_.Append("ones_like", {seed.value}, NameFor(seed.value, ".seed")));
    }
    for (size_t index = forward_nodes_; index-- > 0;) AppendPartner(index);
  }

  std::string NameFor(ValueId value, absl::string_view suffix) const {
    return absl::StrCat(graph_.NameOf(value), suffix);
  }

  ops::OpUse UseOf(const Node& node) const { return vocabulary_.Resolve(node.op).value(); }

  // Marks the values that change smoothly with some `wrt`.
  void MarkVarying() {
    varying_ = Marked(graph_, wrt_);
    for (const Node& node : graph_.nodes) {
      if (!ProducesAny(node, needed_)) continue;
      const ops::OpUse use = UseOf(node);
      bool varies = false;
      for (size_t index = 0; index < node.inputs.size(); ++index) varies |= Flows(node, use, index);
      if (varies) MarkOutputs(node, varying_);
    }
  }

  bool Flows(const Node& node, ops::OpUse use, size_t index) const {
    return node.inputs[index] != kNoValue && varying_[node.inputs[index]] && Carries(use, index);
  }

  // The sum of all that has flowed into a value, or kNoValue.
  ValueId Total(ValueId value) {
    if (value == kNoValue || terms_[value].empty()) return kNoValue;
    ValueIds& terms = terms_[value];
    if (terms.size() > 1) terms = {graph_.Append("sum_gradients", terms, NameFor(value, ".sum"))};
    return terms.front();
  }

  void AppendPartner(size_t index) {
    const auto reached = [&](ValueId value) { return value != kNoValue && !terms_[value].empty(); };
    if (std::ranges::none_of(graph_.nodes[index].outputs, reached)) return;
    const Node node = graph_.nodes[index];  // A copy, since the list grows.
    const ops::OpUse use = UseOf(node);
    Node partner{node.name,   absl::StrCat(node.op, ops::kPartnerSuffix),
                 node.inputs, {},
                 node.attrs,  node.origin};
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const ValueId value = node.inputs[input];
      partner.outputs.push_back(kNoValue);
      if (!Flows(node, use, input)) continue;
      partner.outputs.back() =
          graph_.AddUnique(NameFor(value, absl::StrCat(".d", terms_[value].size())));
      terms_[value].push_back(partner.outputs.back());
    }
    if (std::ranges::count(partner.outputs, kNoValue) == std::ssize(partner.outputs)) return;
    for (const ValueId output : node.outputs) partner.inputs.push_back(Total(output));
    graph_.nodes.push_back(std::move(partner));
  }

  Graph& graph_;
  const Vocabulary vocabulary_;
  absl::Span<const Seed> seeds_;
  absl::Span<const ValueId> wrt_;
  const size_t forward_nodes_ = graph_.nodes.size();
  std::vector<bool> needed_;
  std::vector<bool> varying_;
  std::vector<ValueIds> terms_;  // For each forward value, the gradients that have reached it.
};

// Finds each `wrt` that the seeds depend on, but only through an op without a gradient.
void Differentiation::ReportCutPaths(std::vector<std::string>* warnings) const {
  const auto is_cut = [&](ValueId value) { return needed_[value] && terms_[value].empty(); };
  if (std::ranges::none_of(wrt_, is_cut)) return;
  std::vector<const Node*> barrier(needed_.size());  // The first one on some path from a value.
  for (size_t index = forward_nodes_; index-- > 0;) {
    const Node& node = graph_.nodes[index];
    if (!ProducesAny(node, needed_)) continue;
    const Node* beyond = nullptr;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue && barrier[output] != nullptr) beyond = barrier[output];
    }
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      const Node* found = Carries(UseOf(node), input) ? beyond : &node;
      if (node.inputs[input] != kNoValue && found != nullptr) barrier[node.inputs[input]] = found;
    }
  }
  const bool any_reached =
      std::ranges::any_of(wrt_, [&](ValueId value) { return !terms_[value].empty(); });
  for (const ValueId value : wrt_) {
    if (!is_cut(value) || barrier[value] == nullptr) continue;
    const std::string cause = absl::StrCat(Quoted(graph_.NameOf(seeds_.front().value)),
                                           " with respect to ", Quoted(graph_.NameOf(value)),
                                           ": every path between them crosses a node "
                                           "that has no gradient, such as ",
                                           Describe(*barrier[value]), ".");
    if (!any_reached) {
      RefuseWith(absl::StatusCode::kFailedPrecondition,
                 absl::StrCat("cannot differentiate ", cause,
                              " Compute the loss from that node's input."));
    }
    if (warnings != nullptr) warnings->push_back("zero gradient of " + cause);
  }
}

// Seeds for the sum of each tangent's direction times the gradient of its value.
std::vector<Seed> DirectedGradients(Graph& graph, absl::Span<const Seed> seeds,
                                    absl::Span<const Tangent> tangents,
                                    std::vector<std::string>* warnings) {
  const std::vector<ValueId> gradients =
      AppendGradients(graph, seeds, ValuesOf(tangents), warnings);
  std::vector<Seed> directed;
  for (size_t index = 0; index < tangents.size(); ++index) {
    directed.push_back({gradients[index], tangents[index].direction});
  }
  return directed;
}

}  // namespace

bool Carries(ops::OpUse use, size_t input) {
  if (use.order > 0) return true;
  const ops::Port::Role role = ops::InputPort(*use.op, input).role;
  return !use.op->no_gradient && role != ops::Port::kIndex && role != ops::Port::kCondition;
}

std::vector<ValueId> AppendGradients(Graph& graph, absl::Span<const Seed> seeds,
                                     absl::Span<const ValueId> wrt,
                                     std::vector<std::string>* warnings) {
  Differentiation differentiation(graph, seeds, wrt);
  differentiation.ReportCutPaths(warnings);
  return differentiation.Gradients(wrt, ".grad");
}

// The gradient J'u is linear in the upstream u, so that of v'J'u for u is Jv, whatever u is.
// Nothing then reads the first backward pass, and the compiler drops it.
std::vector<ValueId> AppendJvp(Graph& graph, absl::Span<const ValueId> outputs,
                               absl::Span<const Tangent> tangents,
                               std::vector<std::string>* warnings) {
  std::vector<Seed> seeds;
  std::vector<ValueId> probes;
  for (const ValueId output : outputs) {
    probes.push_back(graph.Append("ones_like", {output}, graph.NameOf(output) + ".probe"));
    seeds.push_back({output, probes.back()});
  }
  const std::vector<Seed> directed = DirectedGradients(graph, seeds, tangents, warnings);
  return Differentiation(graph, directed, probes).Gradients(outputs, ".jvp");
}

// The Hessian is symmetric, so Hv is the gradient of v'g.
std::vector<ValueId> AppendHvp(Graph& graph, absl::Span<const Seed> seeds,
                               absl::Span<const Tangent> tangents,
                               std::vector<std::string>* warnings) {
  const std::vector<Seed> directed = DirectedGradients(graph, seeds, tangents, warnings);
  const std::vector<ValueId> wrt = ValuesOf(tangents);
  return Differentiation(graph, directed, wrt).Gradients(wrt, ".hvp");
}

std::vector<Seed> SeedsFor(absl::Span<const ValueId> losses) {
  std::vector<Seed> seeds;
  for (const ValueId loss : losses) seeds.push_back({loss});
  return seeds;
}

}  // namespace flatgrad::runtime
