// The steps that split a text into words, which a tokenizer's file calls pre-tokenizers.
#include "absl/strings/match.h"
#include "base/refusal.h"
#include "io/data/text/parts.h"
#include "io/data/text/ranges.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

// What becomes of a pattern's matches.
enum class Matches : uint8_t { kRemoved, kIsolated, kEndWords, kStartWords, kContiguous };
constexpr const char* kBehaviours[] = {"Removed", "Isolated", "MergedWithPrevious",
                                       "MergedWithNext", "Contiguous"};

// GPT-2's words: the ends of contractions, and runs of one kind with the space before them.
constexpr char kByteLevelWords[] =
    R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// As the inside of a pattern's brackets, with all of ASCII's signs.
std::string Punctuation() {
  std::string members = R"(!-/:-@\[-`{-~)";
  for (const Range range : kPunctuation) {
    absl::StrAppend(&members, "\\x{", absl::Hex(range.first), "}-\\x{", absl::Hex(range.last), "}");
  }
  return members;
}

Matches BehaviourIn(const Json& step) {
  const std::string word = TextIn(step, "behavior", "Isolated");
  const auto* found = std::ranges::find(kBehaviours, word);
  Require(found != std::end(kBehaviours), "the behavior ", Quoted(word), " is not supported.");
  return static_cast<Matches>(found - kBehaviours);
}

// Whether a part belongs to the same word as the one before it.
bool Joins(Matches behaviour, bool last_matches, bool matches) {
  return behaviour == Matches::kEndWords ? matches && !last_matches
         : behaviour == Matches::kStartWords
             ? last_matches && !matches
             : behaviour == Matches::kContiguous && matches == last_matches;
}

Splitter SplitAt(Pattern pattern, Matches behaviour, bool inverts = false) {
  return [=, pattern = std::move(pattern)](absl::string_view text, bool is_first, TakeWord take) {
    absl::string_view word = text.substr(0, 0);
    bool last_matches = false;
    const auto finish = [&] {
      if (!word.empty()) take(word, is_first && word.data() == text.data());
    };
    pattern.Cut(text, [&](absl::string_view part, bool matches) {
      matches = matches != inverts;
      if (Joins(behaviour, std::exchange(last_matches, matches), matches)) {
        word = {word.data(), word.size() + part.size()};
        return;
      }
      finish();
      word = matches && behaviour == Matches::kRemoved ? part.substr(0, 0) : part;
    });
    finish();
  };
}

// The words are the matches.
Splitter Keep(absl::string_view words) {
  return SplitAt(Pattern::Regex(words), Matches::kRemoved, /*inverts=*/true);
}

void AddByteLevelSteps(const Json& step, std::vector<Splitter>& steps) {
  if (SwitchIn(step, "add_prefix_space", true)) {
    steps.emplace_back([](absl::string_view text, bool is_first, TakeWord take) {
      take(absl::StrCat(text[0] == ' ' ? "" : " ", text), is_first);
    });
  }
  if (SwitchIn(step, "use_regex", true)) steps.push_back(Keep(kByteLevelWords));
  steps.emplace_back([](absl::string_view text, bool is_first, TakeWord take) {
    std::string word;
    AppendBytesAsCharacters(text, word);
    take(word, is_first);
  });
}

// Spaces become a visible mark, with which words start.
Splitter Metaspace(const Json& step) {
  const std::string mark = TextIn(step, "replacement");
  Require(!mark.empty() && mark.size() == CharacterSize(mark[0]),
          "the replacement of its \"Metaspace\" is not one character.");
  const std::string scheme = PrependScheme(step);
  return [mark, always = scheme == "always", at_first = scheme == "first",
          splits = SwitchIn(step, "split", true)](absl::string_view text, bool is_first,
                                                  TakeWord take) {
    const bool has_mark = text[0] == ' ' || absl::StartsWith(text, mark);
    std::string marked = !has_mark && (always || (at_first && is_first)) ? mark : "";
    for (const char byte : text) {
      if (byte == ' ') {
        marked += mark;
      } else {
        marked += byte;
      }
    }
    for (absl::string_view rest = marked; !rest.empty(); is_first = false) {
      const absl::string_view word = rest.substr(0, splits ? rest.find(mark, 1) : rest.size());
      take(word, is_first);
      rest.remove_prefix(word.size());
    }
  };
}

// Null for an unknown type.
Splitter SplitterOf(const std::string& type, const Json& step) {
  if (type == "Metaspace") return Metaspace(step);
  if (type == "WhitespaceSplit") return Keep(R"(\S+)");
  if (type == "Whitespace") {
    return Keep(absl::StrCat("[", kWordCharacters, "]+|[^\\s", kWordCharacters, "]+"));
  }
  if (type == "BertPreTokenizer") {
    return Keep(absl::StrCat("[^\\s", Punctuation(), "]+|[", Punctuation(), "]"));
  }
  if (type == "Punctuation") {
    return SplitAt(Pattern::Regex(absl::StrCat("[", Punctuation(), "]")), BehaviourIn(step));
  }
  if (type == "Digits") {
    const bool each = SwitchIn(step, "individual_digits", false);
    return SplitAt(Pattern::Regex(each ? R"(\p{N})" : R"(\p{N}+)"), Matches::kIsolated);
  }
  if (type == "CharDelimiterSplit") {
    return SplitAt(Pattern::Literal(TextIn(step, "delimiter")), Matches::kRemoved);
  }
  if (type != "Split") return nullptr;
  return SplitAt(PatternIn(step), BehaviourIn(step), SwitchIn(step, "invert", false));
}

}  // namespace

std::string PrependScheme(const Json& metaspace) {
  if (!SwitchIn(metaspace, "add_prefix_space", true)) return "never";
  std::string scheme = TextIn(metaspace, "prepend_scheme", "always");
  Require(scheme == "always" || scheme == "first" || scheme == "never", "the prepend_scheme ",
          Quoted(scheme), " is not supported.");
  return scheme;
}

std::vector<Splitter> SplittersIn(const Json& root) {
  std::vector<Splitter> steps;
  int lengthening = 0;
  ForEachStep(
      root, "pre_tokenizer", "pretokenizers", [&](const std::string& type, const Json& step) {
        lengthening += type == "ByteLevel" || type == "Metaspace" ? 1 : 0;
        Require(lengthening <= 2,
                "more than two steps of \"ByteLevel\" and \"Metaspace\" are not supported.");
        if (type != "ByteLevel") return steps.emplace_back(SplitterOf(type, step)) != nullptr;
        AddByteLevelSteps(step, steps);
        return true;
      });
  return steps;
}

}  // namespace flatgrad::text
