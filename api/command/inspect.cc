#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "api/command/listing.h"
#include "api/command/verb_job.h"
#include "base/joined.h"
#include "base/wording.h"
#include "graph/signature.h"
#include "io/files/input_file.h"
#include "io/files/json.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::api {
namespace {

using Rows = std::vector<std::pair<std::string, std::string>>;

// A heading over two columns, or nothing if there are no rows.
std::string Section(absl::string_view heading, const Rows& rows) {
  constexpr size_t kWidestColumn = 60;
  if (rows.empty()) return "";
  size_t width = 0;
  for (const auto& [name, detail] : rows) width = std::max(width, name.size());
  width = std::min(width, kWidestColumn);
  std::string text = absl::StrCat(heading, "\n");
  for (const auto& [name, detail] : rows) {
    absl::StrAppendFormat(&text, "  %-*s%s\n", detail.empty() ? 0 : static_cast<int>(width), name,
                          detail.empty() ? "" : "  " + detail);
  }
  return text;
}

Rows LeafRows(const Graph& graph, LeafKind kind) {
  Rows rows;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != kind) continue;
    std::string detail = runtime::DeclaredType(leaf);
    if (kind == LeafKind::kInput && leaf.data) detail += ", with a default";
    if (!leaf.initializer.empty()) absl::StrAppend(&detail, ", from ", leaf.initializer);
    rows.emplace_back(Printable(graph.NameOf(leaf.value)), detail);
  }
  return rows;
}

// "6 arrays, 535,818 elements, 2.0 MiB"
std::string SizeOfLeaves(const Graph& graph, LeafKind kind) {
  int64_t arrays = 0;
  double elements = 0;  // Declared sizes may add up past any integer.
  double bytes = 0;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != kind || !leaf.dtype || !leaf.shape) continue;
    ++arrays;
    elements += static_cast<double>(ElementCount(*leaf.shape));
    bytes += static_cast<double>(ElementCount(*leaf.shape) * SizeOf(*leaf.dtype));
  }
  return absl::StrFormat(
      "%s array%s, %s elements, %.1f MiB", WithCommas(arrays), arrays == 1 ? "" : "s",
      WithCommas(static_cast<int64_t>(std::min(elements, 0x1p62))), bytes / (1 << 20));
}

Rows ValueRows(const Graph& graph, absl::Span<const ValueId> values) {
  const std::vector<int> producers = graph.Producers();
  Rows rows;
  for (const ValueId value : values) {
    const int node = producers[value];
    rows.emplace_back(Printable(graph.NameOf(value)),
                      node < 0 ? "" : "from " + Printable(graph.nodes[node].op));
  }
  return rows;
}

Rows SignatureRows(const Graph& graph) {
  const Signature& signature = graph.signature();
  Rows rows;
  for (const SignatureLine& line :
       Joined(Joined(Lines(signature.ports), Lines(signature.preparation)),
              Lines(signature.tensors))) {
    std::string text = absl::StrCat(line.statement, " (", Describe(line.basis), ")");
    std::ranges::replace_if(text, absl::ascii_iscntrl, '?');  // A file may have supplied it.
    rows.emplace_back(Printable(line.subject), std::move(text));
  }
  return rows;
}

Rows FunctionRows(const Graph& graph) {
  Rows rows;
  for (const Graph& function : graph.functions) {
    rows.emplace_back(
        Printable(function.name),
        absl::StrCat(function.LeavesOf(LeafKind::kInput).size(), " in, ", function.outputs.size(),
                     " out, ", Counted(std::ssize(function.nodes), "node")));
  }
  return rows;
}

// The counts of ops in the graph and its functions, the commonest first, and the unsupported ones.
std::string OpSections(const Graph& graph) {
  std::map<std::string, int64_t> counts;
  int64_t total = 0;
  const auto count_in = [&](const Graph& body) {
    for (const Node& node : body.nodes) ++counts[node.op];
    total += std::ssize(body.nodes);
  };
  count_in(graph);
  for (const Graph& function : graph.functions) count_in(function);
  std::vector<std::pair<int64_t, std::string>> ranked;
  ranked.reserve(counts.size());
  for (const auto& [op, count] : counts) ranked.emplace_back(-count, op);
  std::ranges::sort(ranked);

  const runtime::Vocabulary vocabulary(graph);
  Rows supported;
  Rows unsupported;
  for (const auto& [negated_count, op] : ranked) {
    Rows& rows = vocabulary.Resolve(op) ? supported : unsupported;
    rows.emplace_back(Printable(op), WithCommas(-negated_count));
  }
  return Section(absl::StrCat("ops, in ", WithCommas(total), " nodes"), supported) +
         Section("unsupported ops: only values that do not depend on them can be computed",
                 unsupported);
}

std::string Summary(const Graph& graph) {
  std::string text =
      absl::StrCat(Section("inputs", LeafRows(graph, LeafKind::kInput)),
                   Section("outputs", ValueRows(graph, graph.outputs)),
                   Section("stored loss", ValueRows(graph, graph.losses)),
                   Section("parameters: " + SizeOfLeaves(graph, LeafKind::kParameter),
                           LeafRows(graph, LeafKind::kParameter)));
  if (!graph.LeavesOf(LeafKind::kConstant).empty()) {
    absl::StrAppend(&text, "constants: ", SizeOfLeaves(graph, LeafKind::kConstant), "\n");
  }
  return absl::StrCat(text, Section("signature", SignatureRows(graph)),
                      Section("functions", FunctionRows(graph)), OpSections(graph));
}

// Each value has its name, and a leaf has what it declares.
std::string SummaryAsJson(const Graph& graph) {
  using Json = nlohmann::ordered_json;
  const std::vector<const Leaf*> leaves = runtime::IndexLeaves(graph);
  const auto list = [&](absl::Span<const ValueId> values) {
    Json entries = Json::array();
    for (const ValueId value : values) {
      Json& entry = entries.emplace_back(Json{{"name", graph.NameOf(value)}});
      const Leaf* leaf = leaves[value];
      if (leaf != nullptr && leaf->dtype) entry["dtype"] = std::string(NameOf(*leaf->dtype));
      if (leaf != nullptr && leaf->shape) entry["shape"] = *leaf->shape;
    }
    return entries;
  };
  const Json root = {{"inputs", list(graph.LeavesOf(LeafKind::kInput))},
                     {"outputs", list(graph.outputs)},
                     {"losses", list(graph.losses)},
                     {"parameters", list(graph.LeavesOf(LeafKind::kParameter))},
                     {"unsupported_ops", runtime::Vocabulary(graph).UnknownOps(
                                             std::vector<bool>(graph.value_count(), true))}};
  return JsonText(root) + "\n";
}

}  // namespace

std::string InspectModel(const Invocation& invocation) {
  // A model may be larger than the memory, and its description needs few of its weights.
  InputFile::MapElements();
  const VerbJob job(invocation, /*initializes=*/false);
  const CommandOptions& own = job.settings.command;
  Require(
      !own.nodes || !own.json,
      "--json has no form of --nodes. For the whole graph as JSON, convert it to a .json file.");
  if (own.json) return job.OnModel([&] { return SummaryAsJson(job.graph); });
  if (!own.nodes) {
    Rows run = job.checkpoint;
    for (auto& [subject, text] : run) std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
    return Section("checkpoint", run) + job.OnModel([&] { return Summary(job.graph); });
  }
  std::string text = ListGraph(job.graph);
  for (const Graph& function : job.graph.functions) {
    absl::StrAppend(&text, "\nfunction ", Printable(function.name), "\n", ListGraph(function));
  }
  return text;
}

}  // namespace flatgrad::api
