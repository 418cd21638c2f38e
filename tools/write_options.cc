// Writes docs/options.md and Python's typed keywords from the table of options.
//
// usage: write_options [--check]    from the root of the checkout
#include <fstream>
#include <iostream>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "api/command/flags.h"

namespace flatgrad::api {
namespace {

struct Call {
  Takers takers;
  const char* name;
  const char* python_class;  // Null if its keywords are spelt out.
};

// A call stands after those whose options it has too.
constexpr Call kCalls[] = {
    {kLoad, "load", "LoadOptions"},
    {kFromMemory, "load from memory", nullptr},
    {kPredict, "predict", "PredictOptions"},
    {kEvaluate, "evaluate", "EvaluateOptions"},
    {kGenerate, "generate", "GenerateOptions"},
    {kRun, "run", "RunOptions"},
    {kJvp, "jvp", "JvpOptions"},
    {kHvp, "hvp", "HvpOptions"},
    {kJacobian, "jacobian", "JacobianOptions"},
    {kHessian, "hessian", "HessianOptions"},
    {kGrad, "grad", "GradOptions"},
    {kWithGradients, "with gradients", "WithGradientsOptions"},
    {kWithLoss, "with loss", "WithLossOptions"},
    {kCheck, "check", "CheckOptions"},
    {kExplain, "explain", "ExplainOptions"},
    {kTrainer, "trainer", "TrainerOptions"},
    {kStep, "step", nullptr},
    {kTrain, "train", "TrainOptions"},
    {kSave, "save", "SaveOptions"},
};

constexpr char kManualStart[] = R"(# Flags and options

<!-- Generated from api/options/table.cc by tools/write_options.cc. Edit those, and not this page. -->

[The command](command.md) takes flags, and [the C++, C and Python APIs](api.md) take options of the
same names, with `_` for `-`. A flag that ends in `...` may be repeated, and its option takes a list or
one item. The last two columns say which verbs take the flag, and which calls take the option. There,
"trainer" means creating a `Trainer`. A `Builder` takes the options of "load".
)";

constexpr char kPythonStart[] =
    R"("""The keywords of each call, which docs/options.md describes. None leaves one out."""

# Generated from api/options/table.cc by tools/write_options.cc. Edit those, and not this file.
# fmt: off
# ruff: noqa: E501

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from flatgrad._arguments import Inputs, Path, Readable
from flatgrad._batches import Batches
from flatgrad._frames import DataFrame
from flatgrad._native import Cancellation
)";

template <typename Table>
std::string NamesOf(const Table& table, Takers takers) {
  std::vector<std::string> names;
  for (const auto& entry : table) {
    if ((entry.takers & takers) != 0) names.emplace_back(entry.name);
  }
  return absl::StrJoin(names, ", ");
}

std::string OptionCell(const Flag& flag) {
  constexpr const char* kKinds[] = {
      "bool",   "integer",         "number",         "string",  "list",
      "arrays", "arrays or paths", "a cancellation", "numbers", "number, or list"};
  const OptionRow& row = flag.row;
  const Values& values = row.values;
  if ((row.takers & ~kEveryVerb) == 0) return "";
  const bool is_bounded = values.form != Values::kWord && values.most < INT32_MAX;
  return absl::StrCat("`", row.name, "`: ", flag.is_negative() ? "false" : kKinds[row.field.kind],
                      is_bounded ? absl::StrCat(" from ", values.least, " to ", values.most) : "",
                      values.or_zero ? ", or 0 for none" : "");
}

std::string ManualRow(const Flag& flag) {
  const std::string typed = flag.is_switch() ? flag.spelling : flag.spelling + " " + flag.Shown();
  const std::string cells[] = {flag.exists() ? "`" + typed + "`" : "", OptionCell(flag),
                               absl::StrReplaceAll(flag.row.help, {{"*", "\\*"}}),
                               flag.exists() ? NamesOf(kVerbs, flag.row.takers) : "",
                               NamesOf(kCalls, flag.row.takers)};
  std::string line = "|";
  for (const std::string& cell : cells)
    line += " " + absl::StrReplaceAll(cell, {{"|", "\\|"}}) + " |";
  return line + "\n";
}

std::string Manual() {
  std::string text = kManualStart;
  for (const OptionGroup& group : OptionGroups()) {
    absl::StrAppend(&text, "\n## ", group.heading,
                    "\n\n| Flag | Option | Meaning | Verbs | Calls |\n",
                    "| --- | --- | --- | --- | --- |\n");
    for (const OptionRow& row : group.rows) {
      if (const Flag flag(row); !flag.is_positional()) text += ManualRow(flag);
    }
  }
  return text;
}

std::string PythonType(const OptionRow& row) {
  constexpr const char* kTypes[] = {"bool",
                                    "int",
                                    "float",
                                    "$",
                                    "$ | Sequence[$]",
                                    "Inputs",
                                    "Inputs | Path | Sequence[Path]",
                                    "Cancellation",
                                    "Sequence[float]",
                                    "float | Mapping[str, float]"};
  const std::vector<std::string> choices = row.values.Choices();
  if (!choices.empty()) return absl::StrCat("Literal[\"", absl::StrJoin(choices, "\", \""), "\"]");
  if (row.values.or_batches) return absl::StrCat(kTypes[row.field.kind], " | DataFrame | Batches");
  if (row.name == "checkpoint" && row.takers == kTrainer) return "Path | bytes | Readable";
  const absl::string_view shown = row.values.shown;
  if (shown == kNameOrNumber) return "str | int";
  const bool is_path = shown.substr(0, 4) == "FILE" || shown == "PATH" || shown == "DIR";
  return absl::StrReplaceAll(kTypes[row.field.kind], {{"$", is_path ? "Path" : "str"}});
}

std::string Python() {
  std::string text = kPythonStart;
  std::vector<std::pair<const char*, std::set<std::string>>> classes = {{"TypedDict", {}}};
  for (const Call& call : kCalls) {
    if (call.python_class == nullptr) continue;
    std::set<std::string> lines;
    for (const OptionGroup& group : OptionGroups()) {
      for (const OptionRow& row : group.rows) {
        // Model.train and evaluate have the data as their first argument.
        if ((row.takers & call.takers) == 0 || row.name == "data") continue;
        lines.insert(absl::StrCat("    ", row.name, ": ", PythonType(row), " | None\n"));
      }
    }
    const auto [base, inherited] =
        *std::find_if(classes.rbegin(), classes.rend(),
                      [&](auto& other) { return std::ranges::includes(lines, other.second); });
    absl::StrAppend(&text, "\n\nclass ", call.python_class, "(", base, ", total=False):\n");
    for (const std::string& line : lines) text += inherited.contains(line) ? "" : line;
    classes.emplace_back(call.python_class, std::move(lines));
  }
  return text;
}

bool Renew(const char* path, const std::string& text, bool only_checks) {
  if (!only_checks) std::ofstream(path) << text;
  std::ifstream file(path);
  if (std::string(std::istreambuf_iterator<char>(file), {}) == text) return true;
  std::cerr << path << " is stale. Run build/tests/write_options from the root of the checkout.\n";
  return false;
}

}  // namespace
}  // namespace flatgrad::api

int main(int argc, char** /*argv*/) {
  using namespace flatgrad::api;
  const bool manual = Renew("docs/options.md", Manual(), argc > 1);
  const bool python = Renew("api/python/flatgrad/_options.py", Python(), argc > 1);
  return manual && python ? 0 : 1;
}
