#include "io/data/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "absl/strings/match.h"
#include "absl/strings/substitute.h"
#include "base/refusal.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

// A repeated group takes some stack for each repeat. Only what is used is ever touched.
constexpr size_t kMostStackBytes = size_t{256} << 20;

// At one place in a text. A sound pattern takes a few steps for each character that it reads.
// PCRE2's own limit would let a word of a few letters take 10 million at each of them.
uint32_t MostStepsIn(absl::string_view text) {
  return static_cast<uint32_t>(std::min<size_t>(10'000 + 32 * text.size(), UINT32_MAX));
}

// A match's ends are read before anything else runs, so all of a thread's searches can share this.
struct Scratch {
  Scratch() {
    if (data == nullptr || context == nullptr) throw std::bad_alloc();
    pcre2_jit_stack_assign(context, nullptr, stack);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    pcre2_match_data_free(data);
    pcre2_match_context_free(context);
    pcre2_jit_stack_free(stack);
  }

  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);
  pcre2_jit_stack* stack = pcre2_jit_stack_create(size_t{32} << 10, kMostStackBytes, nullptr);
};

std::string Complaint(int error) {
  char words[160] = {};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(words), sizeof words);
  return words;
}

pcre2_code* Compile(absl::string_view expression, uint32_t options, int& error) {
  PCRE2_SIZE offset = 0;
  return pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.empty() ? "" : expression.data()),
                       expression.size(), options, &error, &offset, nullptr);
}

// Oniguruma means a script itself by its name, where PCRE2 adds the marks that it shares.
std::string Property(absl::string_view escape, absl::string_view name) {
  const std::string script = absl::StrCat(escape, "{sc:", name, "}");
  int error = 0;
  pcre2_code* code = name.size() > 2 ? Compile(script, PCRE2_UTF, error) : nullptr;
  const bool is_script = code != nullptr;
  pcre2_code_free(code);
  return is_script ? script : absl::StrCat(escape, "{", name, "}");
}

// Of the escape that starts `rest`, which it consumes.
std::string TranslatedEscape(absl::string_view& rest, bool in_class) {
  const absl::string_view escape = rest.substr(0, 2);
  rest.remove_prefix(escape.size());
  const size_t close = absl::StartsWith(rest, "{") ? rest.find('}') : std::string::npos;
  if (close != std::string::npos && (escape == "\\p" || escape == "\\P" || escape == "\\x")) {
    const absl::string_view name = rest.substr(1, close - 1);
    rest.remove_prefix(close + 1);
    return escape == "\\x" ? absl::StrCat("\\x{", name, "}") : Property(escape, name);
  }
  const auto set = [&](absl::string_view members, bool is_negated) {
    Require(!in_class || !is_negated, escape, " inside brackets is not supported.");
    return in_class ? std::string(members) : absl::StrCat(is_negated ? "[^" : "[", members, "]");
  };
  if (escape == "\\s") return "\\p{White_Space}";  // PCRE2's own also has U+180E.
  if (escape == "\\S") return "\\P{White_Space}";
  // Outside brackets, Oniguruma's words also have Latin-1's superscripts and fractions.
  const std::string word = absl::StrCat(R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})",
                                        in_class ? "" : R"(\xb2\xb3\xb9\xbc-\xbe)");
  if (escape == "\\w" || escape == "\\W") return set(word, escape == "\\W");
  if (!in_class && (escape == "\\b" || escape == "\\B")) {
    return absl::Substitute(escape == "\\b" ? "(?(?<=$0)(?!$0)|(?=$0))" : "(?(?<=$0)(?=$0)|(?!$0))",
                            set(word, /*is_negated=*/false));
  }
  if (escape == "\\h" || escape == "\\H") return set("0-9a-fA-F", escape == "\\H");
  if (escape == "\\v") return "\\x0b";
  if (escape != "\\u") return std::string(escape);
  const absl::string_view digits = rest.substr(0, 4);
  rest.remove_prefix(digits.size());
  return absl::StrCat("\\x{", digits, "}");
}

// Whether it starts with `first`, any number of the characters of `any`, and `last`.
bool StartsWithAll(absl::string_view text, absl::string_view first, absl::string_view any,
                   absl::string_view last) {
  const size_t end =
      absl::StartsWith(text, first) ? text.find_first_not_of(any, first.size()) : std::string::npos;
  return end != std::string::npos && absl::StartsWith(text.substr(end), last);
}

// Into PCRE2's syntax. What would mean something else there is refused.
std::string Translated(absl::string_view rest) {
  std::string result;
  int brackets = 0;
  while (!rest.empty()) {
    if (rest[0] == '\\') {
      result += TranslatedEscape(rest, brackets > 0);
      continue;
    }
    const auto refuse = [&](absl::string_view start, const char* what) {
      Require(!absl::StartsWith(rest, start), what, ", as in ", Quoted(start),
              ", is not supported.");
    };
    if (brackets > 0) {
      refuse("&&", "an intersection of sets");
      refuse("[^", "a negated set inside another");
      refuse("[:", "a named set");
    } else {
      refuse("}+", "a repeat of a counted repeat");
      refuse("{,", "a count with no least");
      // Oniguruma takes these for an optional repeat, and for a dot that matches line breaks.
      if (StartsWithAll(rest, "{", "0123456789", "}?")) refuse("{", "\"?\" after an exact count");
      if (StartsWithAll(rest, "(?", "ix-", "m")) refuse("(?", "the option \"m\"");
    }
    const char next = rest[0];
    rest.remove_prefix(1);
    // A set inside another only adds its members.
    const bool is_inner = (next == '[' && brackets > 0) || (next == ']' && brackets > 1);
    if (!is_inner) result += next;
    if (next == '[') ++brackets;
    if (next == ']' && brackets > 0) --brackets;
  }
  return result;
}

}  // namespace

Pattern::Pattern(absl::string_view expression, uint32_t options) {
  int error = 0;
  pcre2_code* code = Compile(expression, options, error);
  if (code == nullptr) Refuse(Complaint(error), ".");
  code_.reset(code, pcre2_code_free);
  is_compiled_ = pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
}

Pattern Pattern::Literal(absl::string_view text) { return {text, PCRE2_LITERAL | PCRE2_UTF}; }

Pattern Pattern::Regex(absl::string_view expression) {
  return {Translated(expression),
          PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

void Pattern::Cut(absl::string_view text,
                  absl::FunctionRef<void(absl::string_view, bool)> take) const {
  static thread_local const Scratch own;
  const Scratch& scratch = own;
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(scratch.data);
  const auto search = is_compiled_ ? pcre2_jit_match : pcre2_match;
  size_t done = 0;
  for (size_t from = 0; from <= text.size() && done < text.size();) {
    pcre2_set_match_limit(scratch.context, MostStepsIn(text));  // `take` may have changed it.
    const int found = search(static_cast<const pcre2_code*>(code_.get()),
                             reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                             PCRE2_NO_UTF_CHECK, scratch.data, scratch.context);
    if (found == PCRE2_ERROR_NOMATCH) break;
    if (found < 0)
      Refuse("a pattern of the tokenizer gave up on the text: ", Complaint(found), ".");
    const size_t begin = ends[0];
    const size_t end = ends[1];
    const bool adjoins_a_match = end == done && done > 0;
    from = end > begin ? end : end + (end < text.size() ? CharacterSize(text[end]) : 1);
    if (adjoins_a_match) continue;
    if (begin > done) take(text.substr(done, begin - done), false);
    take(text.substr(begin, end - begin), true);
    done = end;
  }
  if (done < text.size()) take(text.substr(done), false);
}

}  // namespace flatgrad::text
