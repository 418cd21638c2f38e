// What each verb of the table of options does on the terminal.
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

ExitStatus Bench(const api::Invocation& invocation);
ExitStatus Train(const api::Invocation& invocation);

}  // namespace flatgrad::cli
