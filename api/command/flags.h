// The rows of the table of options as flags. Internal; errors unwind as in command.h.
#pragma once

#include "api/options/table.h"
#include "flatgrad/options.h"

namespace flatgrad::api {

struct Flag {
  explicit Flag(const OptionRow& of);

  bool exists() const { return !spelling.empty(); }
  bool is_positional() const { return exists() && spelling[0] != '-'; }
  bool is_switch() const { return row.field.kind == Field::kSwitch; }
  bool is_list() const {
    return row.field.kind == Field::kTexts || row.field.kind == Field::kSupply ||
           row.field.kind == Field::kByGlob;
  }
  bool is_negative() const { return spelling.starts_with("--no-"); }
  std::string Shown() const;  // Stands for its value: "FILE ...", "N" or "a|b".

  // Sets its option from the words that were typed, or adds them to its list.
  void Take(const std::vector<std::string>& words, Options& options) const;

  const OptionRow& row;
  std::string spelling;  // "--new-head", "-i,--input" or "MODEL".
};

// `unexpected "--outptu". Did you mean "--output"?`
std::string DescribeUnexpected(const std::string& word, absl::Span<const std::string> known);

}  // namespace flatgrad::api
