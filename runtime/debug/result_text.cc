// The summary for a terminal.
#include <map>

#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "runtime/debug/check.h"

namespace flatgrad {
namespace {

constexpr int kMaxFaultsOfAKind = 10;
constexpr int kMaxWarningsOfAKind = 3;
constexpr size_t kPathEnds = 4;  // How many nodes of a long path are shown at each end.

std::string Named(const std::string& node, const std::string& op, const Origin& origin) {
  return Describe({.name = node, .op = op, .origin = std::make_shared<Origin>(origin)});
}

std::string CodeLine(const Origin& origin) {
  return origin.code.empty() ? "" : absl::StrCat("  > ", Harmless(origin.code), "\n");
}

std::string Where(const Finding& finding) {
  if (finding.op.empty()) return "";
  std::string where = " at " + Named(finding.node, finding.op, finding.origin);
  for (auto caller = finding.within.rbegin(); caller != finding.within.rend(); ++caller) {
    absl::StrAppend(&where, ", in ",
                    caller->iteration ? absl::StrCat("iteration ", *caller->iteration)
                                      : "function " + Quoted(caller->function),
                    " of ", Named(caller->node, caller->op, caller->origin));
  }
  return where;
}

std::string PathLine(std::vector<std::string> path) {
  if (path.size() < 2) return "";
  if (path.size() > 2 * kPathEnds + 1) {
    path[kPathEnds] = absl::StrCat("(", path.size() - 2 * kPathEnds, " more)");
    path.erase(path.begin() + kPathEnds + 1, path.end() - kPathEnds);
  }
  const std::string quoted = Quoted(absl::StrJoin(path, " -> "));
  return absl::StrCat("  Path: ", quoted.substr(1, quoted.size() - 2), "\n");
}

std::string List(absl::Span<const Finding> findings, const char* heading, int most) {
  std::string text;
  std::map<std::string, int> counts;
  for (const Finding& finding : findings) {
    if (++counts[finding.kind] > most) continue;
    absl::StrAppend(&text, heading, finding.kind, Where(finding), "\n", CodeLine(finding.origin),
                    "  ", finding.message, "\n", PathLine(finding.path));
  }
  for (const auto& [kind, count] : counts) {
    if (count > most)
      absl::StrAppend(&text, heading, kind, " at ", Counted(count - most, "more node"), "\n");
  }
  return text;
}

}  // namespace

std::string CheckResult::Text() const {
  return absl::StrCat(
      List(faults, "FAULT ", kMaxFaultsOfAKind), List(warnings, "warning ", kMaxWarningsOfAKind),
      Counted(std::ssize(faults), "fault"), ", ", Counted(std::ssize(warnings), "warning"),
      ". Gradients: ", verdicts.right, " right, ", verdicts.wrong, " wrong, ", verdicts.at_kink,
      " at a kink, ", verdicts.cannot_tell, " cannot tell.\n");
}

}  // namespace flatgrad
