// Parses the flags that the table of options gives each verb. Only this file includes CLI11,
// since its header takes longer to compile than all the rest of the command.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "api/command/flags.h"
#include "cli/verbs.h"

namespace flatgrad::cli {
namespace {

CLI::Option* Declare(CLI::App& verb, const api::Flag& flag, Options& options) {
  if (flag.is_switch()) {
    const auto set = [&options, flag] { options.emplace(flag.row.name, !flag.is_negative()); };
    return verb.add_flag_callback(flag.spelling, set, flag.row.help);
  }
  const auto take = [&options, flag](const CLI::results_t& words) {
    flag.Take(words, options);
    return true;
  };
  // It takes one word each time it is given, unless it is for the words that are left over.
  CLI::Option* declared = verb.add_option(flag.spelling, take, flag.row.help);
  if (flag.is_list()) declared->take_all();
  if (flag.is_list() && flag.is_positional()) declared->expected(0, -1)->allow_extra_args();
  return declared->option_text(flag.Shown());
}

void DeclareFlags(CLI::App& verb, api::Takers takers, Options& options) {
  std::map<absl::string_view, CLI::Option*> by_name;
  for (const api::OptionGroup& group : api::OptionGroups()) {
    for (const api::OptionRow& row : group.rows) {
      if ((row.takers & takers) == 0) continue;
      const api::Flag flag(row);
      if (!flag.exists()) continue;
      CLI::Option* declared = Declare(verb, flag, options)->group(group.heading);
      const auto [first, is_new] = by_name.emplace(row.name, declared);
      if (!is_new && flag.is_negative()) declared->excludes(first->second);
    }
  }
  for (const api::OptionRule& rule : api::OptionRules()) {
    if (!rule.Binds(takers)) continue;
    const auto other = by_name.find(rule.other);
    for (const absl::string_view name : absl::StrSplit(rule.names, ' ')) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) continue;
      if (rule.kind == api::OptionRule::kIsRequired) found->second->required();
      if (other == by_name.end()) continue;
      if (rule.kind == api::OptionRule::kNeeds) found->second->needs(other->second);
      if (rule.kind == api::OptionRule::kExcludes) found->second->excludes(other->second);
    }
  }
}

template <typename... Pieces>
[[noreturn]] void RefuseUsage(const Pieces&... pieces) {
  api::Fail(absl::InvalidArgumentError(absl::StrCat(pieces...)));
}

[[noreturn]] void RefuseParsing(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& verb = chosen.empty() ? app : *chosen.front();
  const std::string help = absl::StrCat(" `flatgrad ", chosen.empty() ? "" : verb.get_name() + " ",
                                        "--help` shows the usage.");
  const std::vector<std::string> spare = app.remaining(/*recurse=*/true);
  if (spare.empty()) RefuseUsage(error.what(), ".", help);
  std::vector<std::string> known;
  for (const CLI::Option* option : verb.get_options()) known.push_back(option->get_name());
  for (const CLI::App* other : verb.get_subcommands({})) known.push_back(other->get_name());
  RefuseUsage(api::DescribeUnexpected(spare.front(), known), help);
}

}  // namespace

Action ParseCommandLine(int argc, const char* const* argv, api::Invocation& invocation) {
  CLI::App app(
      "Runs, differentiates and trains graph files: .fg, its JSON form, ONNX, TFLite and SameDiff.",
      "flatgrad");
  app.set_version_flag("--version", "flatgrad " FLATGRAD_VERSION);
  app.require_subcommand(1);
  app.get_formatter()->column_width(32);
  Action action = nullptr;
  for (const api::Verb& listed : api::kVerbs) {
    const Verb& verb = VerbNamed(listed.name);
    CLI::App* command = app.add_subcommand(listed.name, verb.summary)->group("Verbs");
    DeclareFlags(*command, listed.takers, invocation.options);
    command->footer(absl::StrCat("Examples:", verb.examples));
    command->callback([&] {
      invocation.takers = listed.takers;
      action = verb.action;
    });
  }
  app.footer(
      "`flatgrad VERB --help` shows a verb's flags, with examples.\n"
      "Exit status: 0 done, 1 check found a fault, 2 bad usage or input.");
  if (argc <= 1) RefuseUsage("a verb is needed.\n", app.help());
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text, text);
    Print(text.str());
    return nullptr;
  } catch (const CLI::ParseError& error) {
    RefuseParsing(app, error);
  }
  return action;
}

}  // namespace flatgrad::cli
