// How a verb declares its flags. CLI11 does the parsing behind this, in one file, since its header
// takes longer to compile than all the verbs together.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"

namespace CLI {
class App;
}

namespace flatgrad::cli {

enum ExitStatus : uint8_t { kDone = 0, kFoundFault = 1, kBadInput = 2 };

// `names` reads "-i,--input" for a flag and "MODEL" for a positional word. `shown` stands for the
// value in the help. Each target must outlive the parse, and keeps its value if its flag is absent.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void Switch(const char* names, bool& target, const char* help);
  void Text(const char* names, const char* shown, std::string& target, const char* help);
  void List(const char* names, const char* shown, std::vector<std::string>& target,
            const char* help);
  // The positional words that are left over.
  void Rest(const char* name, const char* shown, std::vector<std::string>& target,
            const char* help);
  void Choice(const char* names, std::vector<std::string> choices, std::string& target,
              const char* help);
  void Integer(const char* names, int64_t least, int64_t most, int64_t& target, const char* help);
  void Number(const char* names, double least, double most, std::optional<double>& target,
              const char* help);
  // In bytes, or with K, M, G or T for powers of 1024.
  void Size(const char* names, int64_t& target, const char* help);

  // Rules among flags that are already declared, each by one of its names.
  void Required(const char* name);
  void Needs(const char* name, const char* other);
  void Excludes(const char* name, const char* other);

  void Group(const char* heading) { group_ = heading; }  // For the flags that follow.
  void Examples(const char* lines);

 private:
  CLI::App& app_;
  const char* group_ = "Options";
};

// Does a verb's work once its flags are parsed. It may refuse (refusal.h).
using Action = std::function<ExitStatus()>;

struct Verb {
  const char* name;
  const char* summary;
  Action (*define)(Flags& flags);
};

struct Invocation {
  Action action;
  int64_t threads = 0;  // 0 if the machine decides.
  bool no_avx512 = false;
};

// Refuses bad usage. For --help and --version, the action prints them.
Invocation ParseCommandLine(absl::Span<const Verb> verbs, int argc, const char* const* argv);

}  // namespace flatgrad::cli
