#include "io/data/text/tokenizer_file.h"

#include "base/about.h"
#include "io/files/bounded_json.h"

namespace flatgrad::text {
namespace {

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxPatternBytes = size_t{1} << 16;

// Takes the parser's events.
class FileReader {
 public:
  explicit FileReader(TokenizerFile& file) : file_(file) {}

  // NOLINTBEGIN(readability-identifier-naming): the JSON library fixes these names.
  bool null() { return Add(nullptr); }
  bool boolean(bool value) { return Add(value); }
  bool number_integer(int64_t value) { return Number(value); }
  bool number_unsigned(uint64_t value) { return Number(value); }
  bool number_float(double value, const std::string& /*text*/) { return Number(value); }
  static bool binary(const Json::binary_t& /*value*/) { return false; }

  bool string(std::string& text) {
    if (list_ == nullptr) return Add(std::move(text));
    // Older files join the two parts of a merge with a space.
    if (list_ == &file_.merges && depth_in_list_ == 1) {
      const size_t space = text.find(' ');
      if (space == std::string::npos) Refuse("the merge ", Quoted(text), " has only one part.");
      list_->Add(absl::string_view(text).substr(0, space));
      list_->Add(absl::string_view(text).substr(space + 1));
    } else {
      list_->Add(text);
    }
    return true;
  }

  bool key(std::string& name) {
    if (list_ != nullptr) return string(name);
    key_ = std::move(name);
    return true;
  }

  bool start_object(size_t /*size*/) { return Open(Json::value_t::object); }
  bool start_array(size_t /*size*/) { return Open(Json::value_t::array); }
  bool end_object() { return end_array(); }
  bool end_array() {
    if (list_ == nullptr) {
      open_.pop_back();
    } else if (--depth_in_list_ == 0) {
      list_ = nullptr;
    }
    return true;
  }

  static bool parse_error(size_t place, const std::string& /*token*/, const Json::exception&) {
    Refuse("it is no tokenizer.json: its JSON breaks off at byte ", place, ".");
  }
  // NOLINTEND(readability-identifier-naming)

 private:
  bool Number(auto value) {
    if (list_ != &file_.spellings) return Add(value);
    Require(std::ssize(file_.numbers) < kMaxTokens, "it has more than the limit of ", kMaxTokens,
            " tokens.");
    file_.numbers.push_back(static_cast<double>(value));
    return true;
  }

  bool Add(Json value) {
    Require(list_ == nullptr, "its vocabulary or its merges hold something that does not belong.");
    Require(++values_ <= kMaxJsonValues, "it has more than the limit of ", kMaxJsonValues,
            " values beside its vocabulary.");
    last_ = open_.empty()              ? &file_.root
            : open_.back()->is_array() ? &open_.back()->emplace_back()
                                       : &(*open_.back())[key_];
    *last_ = std::move(value);
    return true;
  }

  bool Open(Json::value_t kind) {
    const bool is_in_model = list_ == nullptr && open_.size() == 2 && is_in_model_;
    if (is_in_model && key_ == "merges") list_ = &file_.merges;
    if (is_in_model && key_ == "vocab") {
      list_ = &file_.spellings;
      file_.has_scores = kind == Json::value_t::array;
    }
    if (list_ != nullptr) return ++depth_in_list_ > 0;
    if (open_.size() == 1) is_in_model_ = key_ == "model";
    Require(open_.size() < kMaxDepth, "it nests deeper than the limit of ", kMaxDepth, ".");
    Add(kind);
    open_.push_back(last_);
    return true;
  }

  TokenizerFile& file_;
  std::vector<Json*> open_;
  Json* last_ = nullptr;
  std::string key_;
  int64_t values_ = 0;
  bool is_in_model_ = false;
  TextList* list_ = nullptr;  // That which is being read.
  int depth_in_list_ = 0;
};

}  // namespace

void TextList::Add(absl::string_view text) {
  if (std::ssize(text) > kMaxTokenBytes) {
    Refuse("a token is longer than the limit of ", kMaxTokenBytes, " bytes.");
  }
  // A merge has two, and so has an added token, which normalizing may have made much longer.
  if (std::ssize(ends_) > 2 * kMaxTokens || std::ssize(bytes_) > kMaxTokenizerBytes) {
    Refuse("its merges or its added tokens are over the limit of ", kMaxTokens, ", or of ",
           kMaxTokenizerBytes, " bytes.");
  }
  bytes_.insert(bytes_.end(), text.begin(), text.end());
  ends_.push_back(static_cast<uint32_t>(bytes_.size()));
}

TokenizerFile::TokenizerFile(absl::string_view json) {
  Require(std::ssize(json) <= kMaxTokenizerBytes, "it is larger than the limit of ",
          kMaxTokenizerBytes, " bytes for a tokenizer.");
  FileReader reader(*this);
  Json::sax_parse(json.begin(), json.end(), &reader);
  Require(FieldOf(root, "model").is_object() && spellings.size() > 0,
          "it is no tokenizer.json: it has no \"model\" with a vocabulary.");
  Require(numbers.size() == spellings.size() && merges.size() % 2 == 0,
          "its vocabulary or its merges do not come in pairs.");
}

bool SwitchIn(const Json& object, const char* name, bool usual) {
  const Json& field = FieldOf(object, name);
  return field.is_null() ? usual : field.get<bool>();
}

std::string TextIn(const Json& object, const char* name, absl::string_view usual) {
  const Json& field = FieldOf(object, name);
  std::string text = field.is_null() ? std::string(usual) : field.get<std::string>();
  Require(std::ssize(text) <= kMaxTokenBytes, Quoted(name), " is longer than the limit of ",
          kMaxTokenBytes, " bytes.");
  return text;
}

int64_t NumberIn(const Json& object, const char* name, int64_t usual) {
  const Json& field = FieldOf(object, name);
  if (field.is_null()) return usual;
  Require(field.is_number_unsigned(), Quoted(name), " is no count.");
  return static_cast<int64_t>(std::min<uint64_t>(field.get<uint64_t>(), INT32_MAX));
}

Token TokenOf(const Json& number) {
  Require(number.is_number_unsigned() && number.get<uint64_t>() < kMaxTokens,
          "a token's id is not from 0 to the limit of ", kMaxTokens, ".");
  return number.get<Token>();
}

Pattern PatternIn(const Json& step) {
  const Json& pattern = step.at("pattern");
  if (pattern.contains("String")) return Pattern::Literal(TextIn(pattern, "String"));
  const std::string expression = pattern.at("Regex");
  Require(expression.size() <= kMaxPatternBytes, "a pattern is longer than the limit of ",
          kMaxPatternBytes, " bytes.");
  return About("the pattern " + Quoted(expression), [&] { return Pattern::Regex(expression); });
}

void ForEachStep(const Json& root, const char* kind, const char* list,
                 absl::FunctionRef<bool(const std::string&, const Json&)> take) {
  std::vector<const Json*> waiting = {&FieldOf(root, kind)};
  for (int count = 0; !waiting.empty(); ++count) {
    Require(count <= kMaxSteps, "its ", kind, " has more than the limit of ", kMaxSteps, " steps.");
    const Json& step = *waiting.back();
    waiting.pop_back();
    if (step.is_null()) continue;
    const std::string type = TextIn(step, "type");
    if (type == "Sequence") {
      for (size_t left = step.at(list).size(); left > 0; --left) {
        waiting.push_back(&step.at(list).at(left - 1));
      }
    } else if (!take(type, step)) {
      RefuseWith(absl::StatusCode::kUnimplemented,
                 absl::StrCat("its ", kind, " ", Quoted(type), " is not supported."));
    }
  }
}

}  // namespace flatgrad::text
