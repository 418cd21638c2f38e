#include "io/data/text/tokenizer.h"

#include <cmath>

#include "base/refusal.h"
#include "io/data/text/parts.h"

namespace flatgrad::text {
namespace {

using Parts = Tokenizer::Parts;

void Spell(Token token, absl::string_view spelling, Vocabulary& vocabulary) {
  if (token >= std::ssize(vocabulary.spellings)) vocabulary.spellings.resize(token + 1);
  vocabulary.spellings[token] = spelling;
}

void ReadVocabulary(const TokenizerFile& file, Parts& parts) {
  parts.vocabulary.tokens.reserve(parts.spellings.size());
  for (size_t index = 0; index < parts.spellings.size(); ++index) {
    const double number = file.has_scores ? static_cast<double>(index) : file.numbers[index];
    if (number < 0 || number >= kMaxTokens || number != std::floor(number)) TokenOf(number);
    parts.vocabulary.tokens[parts.spellings[index]] = static_cast<Token>(number);
    Spell(static_cast<Token>(number), parts.spellings[index], parts.vocabulary);
  }
}

// Each has two spellings: as it is written, and as it is sought and decoded.
void ReadAddedTokens(const Json& list, Parts& parts) {
  const auto is_normalized = [](const Json& added) {
    return SwitchIn(added, "normalized", !SwitchIn(added, "special", false));
  };
  for (const Json& added : list) {
    const std::string written = TextIn(added, "content");
    parts.added_spellings.Add(written);
    parts.added_spellings.Add(is_normalized(added) ? Normalized(parts.normalizers, written)
                                                   : written);
  }
  Vocabulary& vocabulary = parts.vocabulary;
  size_t index = 0;
  for (const Json& added : list) {
    const absl::string_view written = parts.added_spellings[index++];
    const absl::string_view sought = parts.added_spellings[index++];
    const Token known = vocabulary.Find(written);
    const AddedTokens::Entry entry = {
        known != kUnknown ? known : TokenOf(added.at("id")), SwitchIn(added, "special", false),
        SwitchIn(added, "single_word", false), SwitchIn(added, "lstrip", false),
        SwitchIn(added, "rstrip", false)};
    (is_normalized(added) ? parts.normalized : parts.written).Add(sought, entry);
    if (!is_normalized(added) || entry.is_special) parts.written_in_pieces.Add(written, entry);
    parts.added_by_spelling[written] = entry.token;
    Spell(entry.token, sought, vocabulary);
    vocabulary.is_special.resize(vocabulary.spellings.size());
    vocabulary.is_special[entry.token] = entry.is_special;
  }
  vocabulary.is_special.resize(vocabulary.spellings.size());
}

std::vector<FramePart> TemplateIn(const Json& step, const char* field, int texts) {
  std::vector<FramePart> frame;
  Require(step.at(field).size() <= kMaxSteps, "its template has more than the limit of ", kMaxSteps,
          " parts.");
  for (const Json& part : step.at(field)) {
    const bool is_text = part.contains("Sequence");
    const Json& fields = part.at(is_text ? "Sequence" : "SpecialToken");
    const std::string name = TextIn(fields, "id");
    const int64_t segment = NumberIn(fields, "type_id", 0);
    frame.push_back({!is_text ? -1 : name == "A" ? 0 : 1, static_cast<uint8_t>(segment)});
    Require(frame.back().text < texts && segment <= UINT8_MAX, "its template ", Quoted(field),
            " is damaged.");
    if (is_text) continue;
    const Json& tokens = step.at("special_tokens").at(name).at("ids");
    Require(tokens.size() <= kMaxSteps, "a part of its template has more than the limit of ",
            kMaxSteps, " tokens.");
    for (const Json& token : tokens) frame.back().tokens.push_back(TokenOf(token));
  }
  return frame;
}

void ReadTemplates(const Json& root, Parts& parts) {
  int templates = 0;
  ForEachStep(root, "post_processor", "processors", [&](const std::string& type, const Json& step) {
    if (type == "ByteLevel") return true;  // It only moves the tokens' offsets.
    Require(++templates == 1, "several templates in its post_processor are not supported.");
    if (type == "TemplateProcessing") {
      parts.single = TemplateIn(step, "single", 1);
      parts.pair = TemplateIn(step, "pair", 2);
      return true;
    }
    if (type != "BertProcessing" && type != "RobertaProcessing") return false;
    const Token start = TokenOf(step.at("cls").at(1));
    const Token end = TokenOf(step.at("sep").at(1));
    parts.pair = parts.single = {{-1, 0, {start}}, {0}, {-1, 0, {end}}};
    if (type == "BertProcessing") {
      parts.pair.insert(parts.pair.end(), {{1, 1}, {-1, 1, {end}}});
    } else {
      parts.pair.insert(parts.pair.end(), {{-1, 0, {end}}, {1}, {-1, 0, {end}}});
    }
    return true;
  });
}

std::unique_ptr<const Parts> PartsOf(TokenizerFile file) {
  auto parts = std::make_unique<Parts>();
  const Json& root = file.root;
  parts->spellings = std::move(file.spellings);
  parts->normalizers = NormalizersIn(root);
  parts->splitters = SplittersIn(root);
  ReadVocabulary(file, *parts);
  ReadAddedTokens(FieldOf(root, "added_tokens"), *parts);
  parts->model = WordModel::Of(file, parts->vocabulary);
  ReadTemplates(root, *parts);
  const Json& truncation = FieldOf(root, "truncation");
  const std::string strategy = TextIn(truncation, "strategy");
  parts->longest = NumberIn(truncation, "max_length", 0);
  parts->cuts_start = TextIn(truncation, "direction") == "Left";
  parts->only_cut = strategy == "OnlyFirst" ? 0 : strategy == "OnlySecond" ? 1 : -1;
  const Json& padding = FieldOf(FieldOf(root, "padding"), "pad_id");
  if (!padding.is_null()) parts->padding = TokenOf(padding);
  parts->undecodable = Guarded([&] { parts->decoding = DecodingStepsIn(root); });
  return parts;
}

// How many tokens each of two texts keeps, of `room`. The shorter gets up to half.
std::array<int64_t, 2> Shares(std::array<int64_t, 2> sizes, int64_t room, int only_cut) {
  if (sizes[0] + sizes[1] <= room) return sizes;
  int longer = sizes[0] > sizes[1] ? 0 : 1;
  if (only_cut >= 0 && sizes[1 - only_cut] < room) {
    longer = only_cut;
  } else {
    sizes[1 - longer] = std::min(sizes[1 - longer], room / 2);
  }
  sizes[longer] = room - sizes[1 - longer];
  return sizes;
}

}  // namespace

Tokenizer::Tokenizer(absl::string_view json) {
  try {
    parts_ = PartsOf(TokenizerFile(json));
  } catch (const Json::exception& error) {
    Refuse("a field of the tokenizer has an unknown form: ", error.what());
  }
}

Tokenizer::~Tokenizer() = default;

Tokens Tokenizer::Encode(absl::string_view text, Specials specials) const {
  return Encoder(*this).Encode(text, specials);
}

Framed Tokenizer::Frame(TokenSpan first, std::optional<TokenSpan> second, int64_t longest) const {
  const std::vector<FramePart>& frame = second ? parts_->pair : parts_->single;
  TokenSpan texts[] = {first, second.value_or(TokenSpan())};
  int64_t added = 0;
  for (const FramePart& part : frame) added += std::ssize(part.tokens);
  Framed framed;
  if (longest > 0) {
    if (longest <= added) {
      Refuse("a length of ", longest, " leaves no room for text beside the tokenizer's own ", added,
             " tokens.");
    }
    const auto kept =
        Shares({std::ssize(texts[0]), std::ssize(texts[1])}, longest - added, parts_->only_cut);
    for (const int text : {0, 1}) {
      framed.cut += std::ssize(texts[text]) - kept[text];
      texts[text] =
          parts_->cuts_start ? texts[text].last(kept[text]) : texts[text].first(kept[text]);
    }
  }
  framed.tokens.reserve(texts[0].size() + texts[1].size() + added);
  framed.segments.reserve(framed.tokens.capacity());
  for (const FramePart& part : frame) {
    const TokenSpan tokens = part.text < 0 ? part.tokens : texts[part.text];
    framed.tokens.insert(framed.tokens.end(), tokens.begin(), tokens.end());
    framed.segments.resize(framed.tokens.size(), part.segment);
  }
  return framed;
}

Tokens Tokenizer::Started(TokenSpan tokens) const {
  Tokens started;
  for (const FramePart& part : parts_->single) {
    if (part.text == 0) break;
    started.insert(started.end(), part.tokens.begin(), part.tokens.end());
  }
  started.insert(started.end(), tokens.begin(), tokens.end());
  return started;
}

std::string Tokenizer::Decode(TokenSpan tokens) const {
  Decoder decoder(*this);
  std::string text;
  for (const Token token : tokens) text += decoder.Next(token);
  return text + decoder.Finish();
}

int64_t Tokenizer::size() const { return std::ssize(parts_->vocabulary.spellings); }

std::optional<Token> Tokenizer::Find(absl::string_view spelling) const {
  const auto added = parts_->added_by_spelling.find(spelling);
  if (added != parts_->added_by_spelling.end()) return added->second;
  const Token token = parts_->vocabulary.Find(spelling);
  return token == kUnknown ? std::nullopt : std::optional(token);
}

absl::string_view Tokenizer::SpellingOf(Token token) const {
  return token >= 0 && token < size() ? parts_->vocabulary.spellings[token] : "";
}

bool Tokenizer::IsSpecial(Token token) const {
  return token >= 0 && token < size() && parts_->vocabulary.is_special[token];
}

int64_t Tokenizer::longest() const { return parts_->longest; }

std::optional<Token> Tokenizer::padding() const {
  if (parts_->padding) return parts_->padding;
  for (const char* spelling : {"<pad>", "[PAD]", "<|pad|>"}) {
    if (const std::optional<Token> token = Find(spelling)) return token;
  }
  return std::nullopt;
}

}  // namespace flatgrad::text
