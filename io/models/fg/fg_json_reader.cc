// JSON goes through FlatBuffers' own parser, and from there the way of a .fg file.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/spelling.h"
#include "flatbuffers/idl.h"
#include "graph/node_limit.h"
#include "io/files/text.h"
#include "io/models/fg/fg.h"
#include "io/models/fg/fg_layout.h"
#include "schema/graph_text.h"

namespace flatgrad {
namespace {

constexpr size_t kNowhere = absl::string_view::npos;

// The parser would take a zero byte for the end. It must allow \x escapes, for names that are not
// UTF-8, and so would also take another encoding's bytes as they are.
std::string Decoded(absl::string_view bytes) {
  constexpr char kAdvice[] = "Save it as UTF-8.";
  std::string text = ReadText(SharedBytes{bytes}, "", kAdvice);
  const size_t zero = text.find('\0');
  if (zero == kNowhere) return text;
  Refuse("line ", 1 + std::count(text.data(), &text[zero], '\n'), " is not UTF-8. ", kAdvice);
}

bool IsInWord(char letter) {
  return absl::ascii_isalnum(letter) || letter == '_' || letter == '.' || letter == '-' ||
         letter == '+';
}

// The length of the string, comment, word, number or single character that starts `text`.
size_t TokenLength(absl::string_view text) {
  if (text[0] == '"' || text[0] == '\'') {
    size_t at = 1;
    while (at < text.size() && text[at] != text[0]) at += text[at] == '\\' ? 2 : 1;
    return std::min(at + 1, text.size());
  }
  if (IsInWord(text[0])) return std::ranges::find_if_not(text, IsInWord) - text.begin();
  if (text[0] != '/') return 1;
  if (absl::StartsWith(text, "//")) return std::min(text.find('\n'), text.size());
  return absl::StartsWith(text, "/*") ? std::min(text.find("*/", 2), text.size() - 2) + 2 : 1;
}

bool IsIntegerPastInt64(absl::string_view token) {
  int64_t value = 0;
  return token.size() >= 19 && token.find_first_not_of("-0123456789") == kNowhere &&
         !absl::SimpleAtoi(token, &value);
}

// Rewrites in place what Python's json module writes and FlatBuffers 2.0.8 does not read: NaN and
// Infinity in a FlexBuffer, and bools among doubles. Lines and columns stay as they are.
void Respell(std::string& text) {
  absl::string_view last_string;
  int attrs_depth = 0;  // Of braces, counted from an "attrs" object.
  for (size_t at = 0; at < text.size();) {
    absl::string_view token = absl::string_view(text).substr(at);
    token = token.substr(0, TokenLength(token));
    const auto replace = [&](absl::string_view spelling) {
      std::fill_n(&text[at], token.size(), ' ');
      std::ranges::copy(spelling, &text[at]);
    };
    if (token[0] == '"') {
      last_string = token;
    } else if (token == "{" && (attrs_depth > 0 || last_string == "\"attrs\"")) {
      ++attrs_depth;
    } else if (token == "}") {
      attrs_depth = std::max(attrs_depth - 1, 0);
      last_string = {};
    } else if (token == "NaN" || token == "Infinity") {
      replace(token == "NaN" ? "nan" : "inf");
    } else if (attrs_depth == 0 && (token == "true" || token == "false")) {
      if (last_string == "\"values\"") replace(token == "true" ? "1" : "0");
    } else if (attrs_depth > 0 && IsIntegerPastInt64(token)) {  // The parser would make it 0.
      Refuse("line ", 1 + std::count(text.data(), &text[at], '\n'), ": attribute ", last_string,
             " holds ", token, ", which does not fit in int64");
    }
    at += token.size();
  }
}

std::string Advice(absl::string_view cause, const flatbuffers::Parser& parser) {
  if (absl::StrContains(cause, "'end of file'") || absl::EndsWith(cause, "got: end of file")) {
    return " The file is cut short, or lacks a closing bracket.";
  }
  if (absl::StrContains(cause, "illegal character in string")) {
    return " A closing quote is missing, or the file is cut short.";
  }
  if (absl::StrContains(cause, "illegal character: code:")) {
    return " Look there for a curly quote, a no-break space or an invisible character.";
  }
  if (absl::StrContains(cause, "parsing depth")) return " The limit is 64 levels.";
  if (absl::StrContains(cause, "enum values")) return " A number is needed here.";
  if (absl::StrContains(cause, "'float constant' to value")) {
    return " Write a whole number here, with no point.";
  }
  if (absl::StrContains(cause, "'[' to value")) return " List the elements flat, in row order.";
  if (!absl::ConsumePrefix(&cause, "unknown field: ")) return "";
  std::vector<absl::string_view> known;
  for (const flatbuffers::StructDef* table : parser.structs_.vec) {
    for (const flatbuffers::FieldDef* field : table->fields.vec) known.emplace_back(field->name);
  }
  if (std::ranges::count(known, cause) > 0) return " That field belongs in another kind of object.";
  const std::string guess = DidYouMean(cause, known);
  return guess.empty() ? " If a newer flatgrad wrote the file, use that." : guess;
}

// The parser says "LINE: COLUMN: error: CAUSE".
[[noreturn]] void RefuseParse(const flatbuffers::Parser& parser) {
  constexpr size_t kMaxCauseBytes = 200;
  const std::pair<absl::string_view, absl::string_view> halves =
      absl::StrSplit(parser.error_, absl::MaxSplits(": error: ", 1));
  const std::pair<absl::string_view, absl::string_view> place = absl::StrSplit(halves.first, ": ");
  const absl::string_view cause = halves.second.substr(0, kMaxCauseBytes);
  Refuse("line ", place.first, ", column ", place.second, ": ", absl::StripSuffix(cause, "."), ".",
         Advice(cause, parser));
}

flatbuffers::DetachedBuffer Parse(std::string text) {
  Respell(text);
  flatbuffers::IDLOptions options;
  options.allow_non_utf8 = true;
  options.no_warnings = true;
  flatbuffers::Parser parser(options);
  FLATGRAD_CHECK(parser.Parse(schema::kGraphText));
  // Unlike Parse, this takes no declarations, so a model cannot `include` other files.
  if (!parser.ParseJson(text.c_str())) RefuseParse(parser);
  return parser.builder_.Release();
}

}  // namespace

void CheckJsonSize(size_t bytes) {
  Require(bytes <= kMaxJsonBytes, "it holds ", bytes, " bytes of JSON; the limit is ",
          kMaxJsonBytes >> 20, " MiB. The .fg form has no such limit.");
}

Graph ReadFgJson(absl::string_view text) {
  CheckJsonSize(text.size());
  constexpr absl::string_view kNodeKey = "\"op\"";
  size_t nodes = 0;
  for (size_t at = 0; (at = text.find(kNodeKey, at)) != kNowhere; ++at) CheckNodeCount(++nodes);
  const flatbuffers::DetachedBuffer buffer = Parse(Decoded(text));
  return DecodeFg({reinterpret_cast<const char*>(buffer.data()), buffer.size()}, {});
}

}  // namespace flatgrad
