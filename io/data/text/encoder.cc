// Takes a text through a tokenizer's steps.
#include "base/refusal.h"
#include "io/data/text/parts.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 26;  // Its longest word's places then fit in 32 bits.
// Longer words seldom come again. So many words take about 20 MB, and cover any language.
constexpr size_t kMaxKnownBytes = 64;
constexpr size_t kMaxKnownWords = size_t{1} << 18;

bool IsWordCharacter(absl::string_view character) {
  static const Pattern word = Pattern::Regex(absl::StrCat("[", kWordCharacters, "]"));
  bool found = false;
  word.Cut(character, [&](absl::string_view /*part*/, bool matches) { found = matches; });
  return found;
}

void RequireText(absl::string_view text) {
  if (text.size() > kMaxTextBytes) {
    Refuse("the text is longer than the limit of ", kMaxTextBytes, " bytes. Split it.");
  }
  const size_t sound = SoundSize(text);
  if (sound < text.size()) Refuse("the text is not UTF-8 at its byte ", sound + 1, ".");
}

}  // namespace

void AddedTokens::Add(absl::string_view spelling, Entry entry) {
  if (spelling.empty()) return;
  entries_[spelling] = entry;
  std::vector<size_t>& sizes = sizes_[static_cast<uint8_t>(spelling[0])];
  const auto place = std::ranges::lower_bound(sizes, spelling.size(), std::greater());
  if (place == sizes.end() || *place != spelling.size()) sizes.insert(place, spelling.size());
}

AddedTokens::Match AddedTokens::Next(absl::string_view text, size_t from, Trusts trusts) const {
  for (size_t begin = from; !entries_.empty() && begin < text.size(); ++begin) {
    for (const size_t size : sizes_[static_cast<uint8_t>(text[begin])]) {
      const size_t end = begin + size;
      const auto found =
          end > text.size() ? entries_.end() : entries_.find(text.substr(begin, size));
      if (found == entries_.end()) continue;
      const Entry& entry = found->second;
      const absl::string_view after = text.substr(end);
      const bool is_inside_a_word =
          entry.is_a_word &&
          (IsWordCharacter(LastCharacter(text.substr(0, begin))) ||
           (!after.empty() && IsWordCharacter(after.substr(0, CharacterSize(after[0])))));
      if (is_inside_a_word || (entry.is_special && !trusts(begin, end))) {
        // It hides any other that starts inside it, but for a special one that is to be trusted.
        if (is_inside_a_word || !trusts(end - 1, end)) begin = end - 1;
        break;
      }
      const absl::string_view before = text.substr(from, begin - from);
      return {entry.takes_space_before ? from + WithoutTrailingSpace(before).size() : begin,
              entry.takes_space_after ? text.size() - WithoutLeadingSpace(after).size() : end,
              entry.token};
    }
  }
  return {text.size(), text.size(), kUnknown};
}

class Encoder::Work {
 public:
  explicit Work(const Tokenizer::Parts& parts) : parts_(parts) {}

  Tokens Encode(absl::string_view text, Specials specials) {
    Start(text, specials);
    const auto trusts = [&](size_t, size_t) { return specials == Specials::kRecognised; };
    Cut(text, parts_.written, trusts, [&](size_t begin, size_t end) {
      AppendStretch(text.substr(begin, end - begin), begin == 0);
    });
    return std::move(tokens_);
  }

  Tokens Encode(absl::Span<const Piece> pieces, std::vector<size_t>* starts) {
    std::string joined;
    std::vector<size_t> begins;
    std::vector<bool> is_trusted;  // By byte.
    for (const Piece& piece : pieces) {
      RequireText(piece.text);
      begins.push_back(joined.size());
      joined += piece.text;
      is_trusted.resize(joined.size(), piece.specials == Specials::kRecognised);
    }
    const absl::string_view text = joined;
    Start(text, Specials::kPlainText);
    const auto trusts = [&](size_t begin, size_t end) {
      while (begin < end && is_trusted[begin]) ++begin;
      return begin == end;
    };
    std::vector<size_t> places;
    Cut(text, parts_.written_in_pieces, trusts, [&](size_t begin, size_t end) {
      const size_t first = tokens_.size();
      AppendStretch(text.substr(begin, end - begin), begin == 0);
      while (starts != nullptr && places.size() < begins.size() && begins[places.size()] <= end) {
        const size_t size = std::max(begins[places.size()], begin) - begin;
        places.push_back(size == end - begin
                             ? tokens_.size()
                             : EndOfShared(text.substr(begin, size), begin == 0, first));
      }
    });
    if (starts != nullptr) *starts = std::move(places);
    return std::move(tokens_);
  }

 private:
  struct Known {
    uint32_t begin;
    uint32_t count;
  };
  struct Memory {
    absl::flat_hash_map<std::string, Known> words;
    Tokens tokens;
  };

  void Start(absl::string_view text, Specials specials) {
    RequireText(text);
    specials_ = specials;
    tokens_.clear();
    tokens_.reserve(text.size() / 3);
  }

  // Appends the added tokens, and has `between` append each stretch around them, empty or not.
  void Cut(absl::string_view text, const AddedTokens& added, AddedTokens::Trusts trusts,
           absl::FunctionRef<void(size_t begin, size_t end)> between) {
    for (size_t from = 0;;) {
      const AddedTokens::Match match = added.Next(text, from, trusts);
      between(from, match.begin);
      if (match.token == kUnknown) return;
      tokens_.push_back(match.token);
      from = match.end;
    }
  }

  // Where the tokens from `first` on part from those that `start` has on its own.
  size_t EndOfShared(absl::string_view start, bool is_first, size_t first) {
    const size_t end = tokens_.size();
    AppendStretch(start, is_first);
    const TokenSpan whole = TokenSpan(tokens_).subspan(first, end - first);
    const size_t shared =
        std::ranges::mismatch(whole, TokenSpan(tokens_).subspan(end)).in1 - whole.begin();
    tokens_.resize(end);
    return first + shared;
  }

  void AppendStretch(absl::string_view written, bool is_first) {
    if (written.empty()) return;
    const bool is_normal = parts_.normalizers.empty();
    const std::string normalized = is_normal ? "" : Normalized(parts_.normalizers, written);
    const absl::string_view text = is_normal ? written : normalized;
    const auto trusts = [&](size_t, size_t) { return specials_ == Specials::kRecognised; };
    Cut(text, parts_.normalized, trusts, [&](size_t begin, size_t end) {
      if (end > begin) Split(text.substr(begin, end - begin), is_first && begin == 0, 0);
    });
  }

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than there are steps.
  void Split(absl::string_view text, bool is_first, size_t step) {
    if (step < parts_.splitters.size()) {
      return parts_.splitters[step](text, is_first, [&](absl::string_view word, bool starts) {
        Split(word, starts, step + 1);
      });
    }
    while (!text.empty()) {
      const size_t size = parts_.model->FirstPart(text);
      AppendWord(text.substr(0, size));
      text.remove_prefix(size);
    }
  }

  void AppendWord(absl::string_view word) {
    if (word.size() > kMaxKnownBytes) return parts_.model->Append(word, specials_, tokens_);
    Memory& memory = memories_[static_cast<int>(specials_)];
    if (const auto found = memory.words.find(word); found != memory.words.end()) {
      const auto [begin, count] = found->second;
      for (const Token token : TokenSpan(memory.tokens).subspan(begin, count))
        tokens_.push_back(token);
      return;
    }
    const size_t first = tokens_.size();
    parts_.model->Append(word, specials_, tokens_);
    if (memory.words.size() == kMaxKnownWords) return;
    const TokenSpan found = TokenSpan(tokens_).subspan(first);
    memory.words[word] = {static_cast<uint32_t>(memory.tokens.size()),
                          static_cast<uint32_t>(found.size())};
    memory.tokens.insert(memory.tokens.end(), found.begin(), found.end());
  }

  const Tokenizer::Parts& parts_;
  Specials specials_ = Specials::kPlainText;
  Tokens tokens_;
  Memory memories_[2];  // By Specials.
};

Encoder::Encoder(const Tokenizer& tokenizer) : work_(std::make_unique<Work>(tokenizer.parts())) {}
Encoder::~Encoder() = default;

Tokens Encoder::Encode(absl::string_view text, Specials specials) {
  return work_->Encode(text, specials);
}

Tokens Encoder::Encode(absl::Span<const Piece> pieces, std::vector<size_t>* starts) {
  return work_->Encode(pieces, starts);
}

}  // namespace flatgrad::text
