#include "io/models/samediff/rules/native_call.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace flatgrad::importers::samediff {
namespace {

using Words = std::vector<absl::string_view>;

Words WordsOf(absl::string_view text, char separator = ' ') {
  return absl::StrSplit(text, separator, absl::SkipEmpty());
}

// Takes the text before `end`, and that too.
absl::string_view TakeUpTo(absl::string_view& text, char end) {
  const absl::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

std::optional<Attr> AttrAt(absl::string_view place, const Translation& t) {
  const Arguments& given = t.arguments();
  if (place == "seed") return given.id;
  const bool is_flag = absl::ConsumePrefix(&place, "?");
  const char list = place[0];
  const size_t index = place[1] - '0';
  place.remove_prefix(2);
  if (place == "...") {
    Ints values = t.IntsFrom(index);
    if (values == Ints{std::numeric_limits<int32_t>::max()}) values.clear();  // It means all axes.
    return values;
  }
  if (index >= (list == 'I'   ? given.integers.size()
                : list == 'T' ? given.reals.size()
                              : given.bools.size()))
    return std::nullopt;
  if (list == 'B') return t.Bool(index);
  const double number = list == 'I' ? static_cast<double>(t.Int(index)) : t.Real(index);
  if (is_flag) return number != 0;
  if (!absl::ConsumePrefix(&place, ":")) return list == 'I' ? Attr(t.Int(index)) : Attr(number);
  const Words choices = WordsOf(place, '|');
  if (number != std::floor(number) || number < 0 || number >= static_cast<double>(choices.size()))
    Unsupported("with ", number, list == 'I' ? " as integer argument " : " as real argument ",
                index);
  return std::string(choices[static_cast<size_t>(number)]);
}

}  // namespace

Values SpellCall(absl::string_view line, Translation& t) {
  const absl::string_view op = TakeUpTo(line, '(');
  Values operands;
  for (absl::string_view word : WordsOf(TakeUpTo(line, ')'))) {
    const bool optional = absl::ConsumePrefix(&word, "[");
    do {
      const size_t input = operands.size();
      if (absl::EndsWith(word, "=I")) {
        operands.push_back(t.ListFrom(input));
      } else if (!optional || t.Has(input)) {
        operands.push_back(word[0] == '#' ? t.Index(input) : t.Data(input));
      }
    } while (absl::EndsWith(word, "...") && t.Has(operands.size()));
  }
  const Words results = WordsOf(TakeUpTo(line, ';'));  // After the arrow, if there are several.
  size_t count = std::max<size_t>(results.size(), 2) - 1;
  if (!results.empty() && absl::EndsWith(results.back(), "...")) count = t.output_count();
  Attrs attrs;
  for (absl::string_view word : WordsOf(line)) {
    if (absl::ConsumePrefix(&word, "!B")) {
      if (t.Bool(word[0] - '0')) Unsupported("with bool argument ", word);
      continue;
    }
    const absl::string_view name = TakeUpTo(word, '=');
    if (std::optional<Attr> value = AttrAt(word, t)) attrs.Set(name, *std::move(value));
  }
  return t.ApplyAll(op, operands, std::move(attrs), std::min(count, t.output_count()));
}

}  // namespace flatgrad::importers::samediff
