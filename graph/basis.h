// On whose word an entry of a signature stands.
#pragma once

#include <cstdint>
#include <string>

namespace flatgrad {

// In rising order: the user's word beats the file's, and the file's beats a guess.
enum class Authority : uint8_t { kGuess, kFile, kUser };

struct Basis {
  Authority authority = Authority::kGuess;
  std::string evidence;  // A few words for `inspect`, such as "preprocessor_config.json".

  bool operator==(const Basis&) const = default;
};

// "from the file: preprocessor_config.json", "a guess: ..." or "from the user: ...".
std::string Describe(const Basis& basis);

// One entry of a signature, as `inspect` shows it.
struct SignatureLine {
  std::string subject;  // The name of a value.
  std::string statement;
  Basis basis;
};

}  // namespace flatgrad
