// What each verb of the table of options does on the terminal, and which one is asked for.
#pragma once

#include "api/command/command.h"
#include "cli/console.h"

namespace flatgrad::cli {

using Action = ExitStatus (*)(const api::Invocation& invocation);

struct Verb {
  std::string_view name;
  const char* summary;
  Action action;
  const char* examples;
};

const Verb& VerbNamed(std::string_view name);

ExitStatus Train(const api::Invocation& invocation);

// Fills in the takers and options of `invocation`, and returns its verb's action. For --help and
// --version, it prints them and returns null. Bad usage unwinds as in api/command/command.h.
Action ParseCommandLine(int argc, const char* const* argv, api::Invocation& invocation);

}  // namespace flatgrad::cli
