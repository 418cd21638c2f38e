#include "cli/command_line.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cmath>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "cli/console.h"

namespace flatgrad::cli {
namespace {

constexpr int64_t kMaxThreads = 1024;

// A flag that takes one word each time it is given, and hands it over as it was typed.
CLI::Option* AddOption(CLI::App& app, const char* names, const std::string& shown, const char* help,
                       const char* group, std::function<void(const std::string&)> take) {
  const auto take_all = [names, take = std::move(take)](const CLI::results_t& words) {
    for (const std::string& word : words) {
      Require(!word.empty(), names, " is given an empty word.");
      take(word);
    }
    return true;
  };
  return app.add_option(names, take_all, help)->option_text(shown)->group(group);
}

[[noreturn]] void RefuseUsage(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& verb = chosen.empty() ? app : *chosen.front();
  const std::string help = absl::StrCat(" `flatgrad ", chosen.empty() ? "" : verb.get_name() + " ",
                                        "--help` shows the usage.");
  const std::vector<std::string> spare = app.remaining(/*recurse=*/true);
  if (spare.empty()) Refuse(error.what(), ".", help);
  std::vector<std::string> known;
  for (const CLI::Option* option : verb.get_options()) known.push_back(option->get_name());
  for (const CLI::App* other : verb.get_subcommands({})) known.push_back(other->get_name());
  Refuse("unexpected ", Quoted(spare.front()), ".", runtime::DidYouMeanOneOf(spare.front(), known),
         help);
}

}  // namespace

void Flags::Switch(const char* names, bool& target, const char* help) {
  app_.add_flag_callback(
          names, [&target] { target = true; }, help)
      ->group(group_);
}

void Flags::Text(const char* names, const char* shown, std::string& target, const char* help) {
  AddOption(app_, names, shown, help, group_,
            [&target](const std::string& word) { target = word; });
}

void Flags::List(const char* names, const char* shown, std::vector<std::string>& target,
                 const char* help) {
  AddOption(app_, names, absl::StrCat(shown, " ..."), help, group_,
            [&target](const std::string& word) { target.push_back(word); })
      ->take_all();
}

void Flags::Rest(const char* name, const char* shown, std::vector<std::string>& target,
                 const char* help) {
  List(name, shown, target, help);
  app_.get_option(name)->expected(0, -1)->allow_extra_args();
}

void Flags::Choice(const char* names, std::vector<std::string> choices, std::string& target,
                   const char* help) {
  const std::string shown = absl::StrJoin(choices, "|");
  AddOption(app_, names, shown, help, group_,
            [names, choices = std::move(choices), &target](const std::string& word) {
              Require(std::ranges::count(choices, word) > 0, names, " is ", Quoted(word),
                      ", but must be one of ", absl::StrJoin(choices, ", "), ".");
              target = word;
            });
}

void Flags::Integer(const char* names, int64_t least, int64_t most, int64_t& target,
                    const char* help) {
  AddOption(app_, names, "N", help, group_, [=, &target](const std::string& word) {
    Require(absl::SimpleAtoi(word, &target) && target >= least && target <= most, names, " is ",
            Quoted(word), ", but must be a whole number from ", least, " to ", most, ".");
  });
}

void Flags::Number(const char* names, double least, double most, std::optional<double>& target,
                   const char* help) {
  AddOption(app_, names, "X", help, group_, [=, &target](const std::string& word) {
    double number = 0;
    Require(absl::SimpleAtod(word, &number) && number >= least && number <= most, names, " is ",
            Quoted(word), ", but must be a number from ", least, " to ", most, ".");
    target = number;
  });
}

void Flags::Size(const char* names, int64_t& target, const char* help) {
  AddOption(app_, names, "SIZE", help, group_, [=, &target](const std::string& word) {
    const std::string upper = absl::AsciiStrToUpper(word);
    absl::string_view digits = upper;
    if (!absl::ConsumeSuffix(&digits, "IB")) absl::ConsumeSuffix(&digits, "B");
    const size_t unit = digits.empty() ? 0 : absl::string_view("KMGT").find(digits.back()) + 1;
    digits.remove_suffix(unit > 0 ? 1 : 0);
    double number = 0;
    const bool parsed = absl::SimpleAtod(digits, &number);
    number = std::ldexp(number, static_cast<int>(10 * unit));
    Require(parsed && number >= 1 && number < 0x1p62, names, " is ", Quoted(word),
            ", but must be a size such as 512M or 2G.");
    target = static_cast<int64_t>(number);
  });
}

void Flags::Required(const char* name) { app_.get_option(name)->required(); }

void Flags::Needs(const char* name, const char* other) {
  app_.get_option(name)->needs(app_.get_option(other));
}

void Flags::Excludes(const char* name, const char* other) {
  app_.get_option(name)->excludes(app_.get_option(other));
}

void Flags::Examples(const char* lines) { app_.footer(absl::StrCat("Examples:", lines)); }

Invocation ParseCommandLine(absl::Span<const Verb> verbs, int argc, const char* const* argv) {
  CLI::App app(
      "Runs, differentiates and trains graph files: .fg, its JSON form, ONNX and SameDiff.",
      "flatgrad");
  app.set_version_flag("--version", "flatgrad " FLATGRAD_VERSION);
  app.require_subcommand(1);
  app.get_formatter()->column_width(32);
  Invocation invocation;
  for (const Verb& verb : verbs) {
    CLI::App* command = app.add_subcommand(verb.name, verb.summary)->group("Verbs");
    Flags flags(*command);
    command->callback([&invocation, action = verb.define(flags)] { invocation.action = action; });
    flags.Group("Options");
    flags.Integer("--threads", 1, kMaxThreads, invocation.threads,
                  "How many threads work (default: one for each core, within any CPU quota)");
    flags.Switch("--no-avx512", invocation.no_avx512,
                 "Keep to AVX2, for the same bits on x86 machines with and without AVX-512");
  }
  app.footer(
      "`flatgrad VERB --help` shows a verb's flags, with examples.\n"
      "Exit status: 0 done, 1 check found a fault, 2 bad usage or input.");
  if (argc <= 1) Refuse("a verb is needed.\n", app.help());
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text, text);
    invocation.action = [shown = text.str()] {
      Print(shown);
      return kDone;
    };
  } catch (const CLI::ParseError& error) {
    RefuseUsage(app, error);
  }
  return invocation;
}

}  // namespace flatgrad::cli
