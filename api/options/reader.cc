#include "api/cpp/option_reader.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/spelling.h"

namespace flatgrad::api {

const Option* OptionReader::Find(const char* name) {
  if (options_.empty()) return nullptr;
  known_.emplace_back(name);
  const auto found = options_.find(known_.back());
  return found == options_.end() ? nullptr : &found->second;
}

std::optional<Attr> OptionReader::FindAttr(const char* name, AttrType type) {
  const Option* option = Find(name);
  if (option == nullptr) return std::nullopt;
  std::optional<Attr> attr = ToAttr(*option);
  if (attr && attr->ConvertsTo(type)) return attr;
  Refuse("option ", Quoted(name), " must be ", NameOf(type), attr ? ", but is " : "",
         attr ? attr->ToString() : "", ".");
}

bool OptionReader::Read(const char* name, bool& target) {
  const std::optional<Attr> attr = FindAttr(name, AttrType::kBool);
  if (attr) target = attr->AsBool();
  return attr.has_value();
}

bool OptionReader::Read(const char* name, int64_t& target, int64_t least, int64_t most) {
  const std::optional<Attr> attr = FindAttr(name, AttrType::kInt);
  if (!attr) return false;
  target = attr->AsInt();
  if (target >= least && target <= most) return true;
  Refuse("option ", Quoted(name), " is ", target, ", but must be ",
         target < least ? "at least " : "at most ", target < least ? least : most, ".");
}

bool OptionReader::Read(const char* name, uint64_t& target) {
  int64_t value = 0;
  if (!Read(name, value)) return false;
  target = value;
  return true;
}

bool OptionReader::Read(const char* name, double& target, double least, double most) {
  const std::optional<Attr> attr = FindAttr(name, AttrType::kFloat);
  if (!attr) return false;
  target = attr->AsFloat();
  if (target >= least && target <= most) return true;
  Refuse("option ", Quoted(name), " is ", target, ", but must be from ", least, " to ", most, ".");
}

bool OptionReader::Read(const char* name, std::string& target) {
  const std::optional<Attr> attr = FindAttr(name, AttrType::kString);
  if (attr) target = attr->AsString();
  return attr.has_value();
}

bool OptionReader::Read(const char* name, std::vector<std::string>& target) {
  const std::optional<Attr> attr = FindAttr(name, AttrType::kStrings);
  if (attr) target = attr->AsStrings();
  return attr.has_value();
}

bool OptionReader::Read(const char* name, const Arrays*& target) {
  const Option* option = Find(name);
  if (option == nullptr) return false;
  target = option->get<Arrays>();
  if (target == nullptr) Refuse("option ", Quoted(name), " must be arrays by name.");
  return true;
}

bool OptionReader::Read(const char* name, const std::atomic<bool>*& target) {
  const Option* option = Find(name);
  if (option == nullptr) return false;
  const auto* cancellation = option->get<Cancellation>();
  if (cancellation == nullptr) Refuse("option ", Quoted(name), " must be a cancellation.");
  target = cancellation->flag_.get();
  return true;
}

void OptionReader::Finish() const {
  for (const auto& [name, option] : options_) {
    if (std::ranges::count(known_, absl::string_view(name)) > 0) continue;
    Refuse("unknown option ", Quoted(name), ".", DidYouMean(name, known_), " This call takes ",
           absl::StrJoin(known_, ", "), ".");
  }
}

}  // namespace flatgrad::api
