// The one table of options. From it come the command's flags and their help, the options of the
// C++, C and Python APIs, Python's typed keywords and docs/options.md. Internal. It names no type
// of the engine, so that the command can include it.
#pragma once

#include <cstdint>
#include <string>
#include <typeinfo>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace flatgrad::api {

class OptionReader;

// A set of those who take options: the calls of the APIs, and the verbs of the command.
using Takers = uint32_t;
enum Taker : Takers {
  kLoad = 1 << 0,  // And Builder::Build.
  kFromMemory = 1 << 1,
  kRun = 1 << 2,
  kJvp = 1 << 3,
  kHvp = 1 << 4,
  kGrad = 1 << 5,
  kWithGradients = 1 << 6,
  kWithLoss = 1 << 7,
  kCheck = 1 << 8,
  kPredict = 1 << 9,
  kTrainer = 1 << 10,
  kStep = 1 << 11,
  kTrain = 1 << 12,
  kSave = 1 << 13,
  kJacobian = 1 << 14,
  kEvaluate = 1 << 15,
  kHessian = 1 << 16,
  kGenerate = 1 << 17,
  kExplain = 1 << 18,

  kRunVerb = 1 << 20,
  kGradVerb = 1 << 21,
  kCheckVerb = 1 << 22,
  kTrainVerb = 1 << 23,
  kBenchVerb = 1 << 24,
  kConvertVerb = 1 << 25,
  kInspectVerb = 1 << 26,
  kOpsVerb = 1 << 27,
  kEvalVerb = 1 << 28,
  kGenerateVerb = 1 << 29,
  kExplainVerb = 1 << 30,
  kEveryVerb = 0xfff00000,
};

// A verb has a flag for each option of the calls that it stands on, beside its own.
struct Verb {
  const char* name;
  Takers takers;
};
inline constexpr Verb kVerbs[] = {
    {"run", kRunVerb | kLoad | kRun | kPredict},
    {"grad", kGradVerb | kLoad | kGrad},
    {"check", kCheckVerb | kLoad | kCheck},
    {"train", kTrainVerb | kLoad | kTrain},
    {"eval", kEvalVerb | kLoad | kEvaluate},
    {"generate", kGenerateVerb | kLoad | kGenerate},
    {"explain", kExplainVerb | kLoad | kExplain},
    {"bench", kBenchVerb | kLoad | kRun | kGrad},
    {"convert", kConvertVerb | kLoad},
    {"inspect", kInspectVerb | kLoad},
    {"ops", kOpsVerb},
};

// The flags that are the command's alone. A program passes the like as a call's arguments, and
// does what it wants with the results.
struct CommandOptions {
  std::string model;
  std::string written;  // The file of results, or a trace.
  std::string emit;
  std::string op;
  double seconds = 1;
  bool gradients = false;
  bool jacobian = false;
  bool hessian = false;
  bool program = false;
  bool profile = false;
  bool json = false;
  bool markdown = false;
  bool nodes = false;
  bool avx512 = true;
};

// Where an option's value goes: to a member of the struct `owner`, whose type decides the kind.
struct Field {
  enum Kind : uint8_t {
    kSwitch,
    kInteger,
    kNumber,
    kText,
    kTexts,
    kArrays,
    kSupply,
    kCancel,
    kNumbers,
    kByGlob
  };

  const std::type_info* owner;
  Kind kind;
  void (*store)(const OptionReader& value, void* owner);
};

// Shown for a word that a program may also give as an integer.
inline constexpr char kNameOrNumber[] = "CLASS";

// What the value may be.
struct Values {
  enum Form : uint8_t { kWord, kWhole, kNumber, kSize };

  const char* shown = "";  // Stands for it in the help. "a|b" are the only choices.
  Form form = kWord;
  double least = 0;
  double most = 0;
  bool or_zero = false;  // A program may give 0 where the command's user leaves the flag out.
  std::vector<std::string> (*listed)() = nullptr;  // Choices that the engine keeps.

  // What a program may give for data, in place of arrays or paths.
  bool or_frame = false;
  bool or_batches = false;

  std::vector<std::string> Choices() const;  // Empty if any word will do.
  int64_t MostWhole() const { return most < 0x1p63 ? static_cast<int64_t>(most) : INT64_MAX; }
};

struct OptionRow {
  absl::string_view name;
  Field field;
  Values values;
  Takers takers;
  const char* help;
  // Only if it is not "--" and the name with "-" for "_". A switch that starts with "--no-" sets
  // false, a word in capitals is a positional argument, and "" means that there is no flag.
  const char* flag = nullptr;
};

struct OptionGroup {
  const char* heading;
  absl::Span<const OptionRow> rows;
};

// Each of the options in `names`, which spaces part, needs or excludes `other`.
struct OptionRule {
  enum Kind : uint8_t { kNeeds, kExcludes, kIsRequired };

  const char* names;
  Kind kind;
  const char* other;
  Takers binds = ~Takers{0};

  // A verb is bound only as itself, and not through the calls that it stands on.
  bool Binds(Takers takers) const {
    return (binds & ((takers & kEveryVerb) != 0 ? takers & kEveryVerb : takers)) != 0;
  }
};

// How the refusal of one that a call does not take starts.
inline constexpr char kUnknownOption[] = "unknown option ";

// In the order of the help. One name may have several rows, for different takers or flags.
absl::Span<const OptionGroup> OptionGroups();
absl::Span<const OptionRule> OptionRules();

// The first row of that name which one of `takers` takes, or null.
const OptionRow* FindOption(absl::string_view name, Takers takers);

}  // namespace flatgrad::api
