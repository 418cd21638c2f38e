#include "io/data/tables/csv.h"

#include <csv.h>

#include <exception>
#include <map>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "io/data/tables/cell.h"
#include "io/files/text.h"

namespace flatgrad {
namespace {

constexpr size_t kMaxRowBytes = size_t{64} << 20;
constexpr size_t kMaxRowCells = 4'000'000;

// A line that is whole and has no awkward quotes is split here, several times faster than by
// libcsv, which takes all others.
class RowParser {
 public:
  RowParser(char separator, absl::FunctionRef<bool(int64_t, Cells)> take, bool keeps_spaces = false)
      : separator_(separator),
        joins_separators_(separator == ' '),
        keeps_spaces_(keeps_spaces),
        take_(take) {
    csv_init(&parser_, kOptions);
    if (keeps_spaces) csv_set_space_func(&parser_, [](unsigned char) { return 0; });
    csv_set_delim(&parser_, separator);
    csv_set_blk_size(&parser_, size_t{1} << 20);
  }
  RowParser(const RowParser&) = delete;
  RowParser& operator=(const RowParser&) = delete;
  ~RowParser() { csv_free(&parser_); }

  // Whether more text is wanted.
  bool Parse(absl::string_view piece) {
    size_t feed = piece.find('\n');
    size_t carriage_return = piece.find('\r');
    for (size_t start = 0, end = 0; start < piece.size() && wanted_; start = end + 1) {
      if (feed < start) feed = piece.find('\n', start);
      if (carriage_return < start) carriage_return = piece.find('\r', start);
      end = std::min({feed, carriage_return, piece.size()});
      if (row_bytes_ == 0 && end < piece.size() && Split({piece.data() + start, end - start})) {
        EndRow(piece[end]);
      } else {
        FeedAll(piece.substr(start, end + 1 - start));
      }
    }
    Require(row_bytes_ <= kMaxRowBytes, "row ", row_, " is longer than the limit of ",
            kMaxRowBytes >> 20, " MiB. A closing quote may be missing.");
    return wanted_;
  }

  void Finish() {
    if (!wanted_) return;
    const bool closed = csv_fini(&parser_, OnCell, OnRow, this) == 0;
    if (failure_) std::rethrow_exception(failure_);
    Require(closed, "row ", row_, ", column ", ends_.size() + 1,
            " opens a quote that never closes.");
  }

 private:
  static constexpr int kOptions = CSV_REPALL_NL | CSV_STRICT | CSV_STRICT_FINI;

  // Whether it could. Quotes may only enclose a whole cell that holds none. The standard's view
  // searches inline, unlike Abseil's.
  bool Split(std::string_view line) {
    const auto is_void = [](std::string_view text) {
      return text.find_first_not_of(" \t") == text.npos;
    };
    size_t quote = line.find('"');  // The next one.
    if (quote != line.npos && joins_separators_) return false;
    cells_.clear();
    for (size_t start = 0, end = 0; start <= line.size(); start = end + 1) {
      const bool is_quoted = start == quote;
      if (is_quoted) ++start;
      end = std::min(line.find(is_quoted ? '"' : separator_, start), line.size());
      const std::string_view cell(line.data() + start, end - start);
      if (is_quoted) {
        if (end == line.size()) return false;
        ++end;  // Past the closing quote.
        if (end < line.size() && line[end] != separator_) return false;
        quote = line.find('"', end);
      } else if (quote < end) {
        return false;
      } else if ((joins_separators_ || cell.size() == line.size()) && is_void(cell)) {
        continue;
      }
      cells_.emplace_back(cell.data(), cell.size());
    }
    return true;
  }

  void FeedAll(absl::string_view text) {
    row_bytes_ += text.size();
    while (!text.empty()) {
      text.remove_prefix(Feed(text));
      if (!text.empty()) text.remove_prefix(PassStrayQuote(text.substr(0, 1)));
    }
  }

  // Returns how many bytes it took.
  size_t Feed(absl::string_view piece) {
    const size_t parsed = csv_parse(&parser_, piece.data(), piece.size(), OnCell, OnRow, this);
    if (failure_) std::rethrow_exception(failure_);
    if (parsed != piece.size() && csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
    return parsed;
  }

  // A cell such as `5" disk` or `"Heroes" live` is plain text, which ends at the next separator.
  // Left to itself, libcsv would stay inside the quotes of the second, for any number of rows.
  size_t PassStrayQuote(absl::string_view byte) {
    if (std::exchange(parser_.quoted, 0) != 0) text_ += '"';
    csv_set_opts(&parser_, CSV_REPALL_NL);
    const size_t parsed = Feed(byte);
    csv_set_opts(&parser_, kOptions);
    return parsed;
  }

  // No exception may pass through libcsv.
  template <typename Work>
  static void Shielded(void* self, const Work& work) {
    auto& parser = *static_cast<RowParser*>(self);
    try {
      if (parser.wanted_) work(parser);
    } catch (...) {
      parser.failure_ = std::current_exception();
      parser.wanted_ = false;
    }
  }

  static void OnCell(void* bytes, size_t size, void* self) {
    Shielded(self, [&](RowParser& parser) {
      if (size == 0 && parser.joins_separators_) return;
      if (parser.ends_.size() == kMaxRowCells) {
        Refuse("row ", parser.row_, " has more than the limit of ", kMaxRowCells, " cells");
      }
      parser.text_.append(static_cast<const char*>(bytes), size);
      parser.ends_.push_back(parser.text_.size());
    });
  }

  static void OnRow(int ending, void* self) {
    Shielded(self, [&](RowParser& parser) {
      parser.CutCells();
      parser.EndRow(ending);
    });
  }

  void CutCells() {
    cells_.clear();
    size_t begin = 0;
    for (const size_t end : ends_) {
      cells_.emplace_back(text_.data() + begin, end - begin);
      begin = end;
    }
  }

  void EndRow(int ending) {
    const bool follows_return = std::exchange(last_ending_, ending) == '\r';
    row_bytes_ = 0;
    if (follows_return && ending == '\n' && cells_.empty()) return;
    if (!keeps_spaces_) {
      for (absl::string_view& cell : cells_) cell = Trimmed(cell);
    }
    if (!cells_.empty()) wanted_ = take_(row_, cells_);
    text_.clear();
    ends_.clear();
    ++row_;
  }

  const char separator_;
  const bool joins_separators_;
  const bool keeps_spaces_;
  const absl::FunctionRef<bool(int64_t, Cells)> take_;
  csv_parser parser_{};
  bool wanted_ = true;
  std::exception_ptr failure_;
  int64_t row_ = 1;
  size_t row_bytes_ = 0;  // That libcsv has had of the present row.
  int last_ending_ = 0;
  std::string text_;  // The row's cells, joined.
  std::vector<size_t> ends_;
  std::vector<absl::string_view> cells_;
};

// Whether a row that was split at commas has another separator, and commas only inside numbers.
bool IsCutAtDecimalCommas(Cells cells) {
  const auto is_no_number = [](absl::string_view left, absl::string_view right) {
    return left.empty() || right.empty() || !absl::ascii_isdigit(left.back()) ||
           !absl::ascii_isdigit(right[0]);
  };
  const auto has_separator = [](absl::string_view cell) {
    return cell.find_first_of("\t;|") != absl::string_view::npos;
  };
  return std::ranges::adjacent_find(cells, is_no_number) == cells.end() &&
         std::ranges::any_of(cells, has_separator);
}

// The most rows of `head` that the separator splits into equally many cells, with or without the
// empty ones at their ends.
int64_t EvenRows(absl::string_view head, char separator) {
  std::map<size_t, int64_t> rows_by_width[2];
  int64_t most = 0;
  const auto count = [&](int64_t /*row*/, Cells all) {
    const Cells cells = Written(all);
    // A title has spaces too, and so has a column of names or of numbers such as 1 234.
    if (separator == ' ' &&
        (std::ranges::count_if(cells, IsNumber) < 2 || IsNumber(absl::StrJoin(cells, " ")))) {
      return true;
    }
    if (cells.size() < 2 || (separator == ',' && IsCutAtDecimalCommas(cells))) return true;
    most = std::max({most, ++rows_by_width[0][cells.size()], ++rows_by_width[1][all.size()]});
    return true;
  };
  RowParser parser(separator, count);
  parser.Parse(head);
  parser.Parse("\n");
  return most;
}

void Decode(const CsvText& text, absl::FunctionRef<bool(absl::string_view)> take) {
  const std::string advice = absl::StrCat(
      "Save it as \"CSV UTF-8\", or name ",
      text.encoding.empty() ? "its encoding: --encoding windows-1252 is what Excel writes in "
                              "western Europe and the Americas."
                            : "another --encoding, which holds for all the tables.");
  bool is_first = true;
  DecodeText(text.file, text.encoding, advice, [&](absl::string_view piece) {
    constexpr size_t kSampleBytes = 16;
    Require(!std::exchange(is_first, false) ||
                std::ranges::count(piece.substr(0, kSampleBytes), '\0') < 4,
            "its text is full of zero bytes. Save it as \"CSV UTF-8\", or name its encoding, such "
            "as --encoding utf-16le.");
    return take(piece);
  });
}

}  // namespace

Cells Written(Cells cells) {
  while (!cells.empty() && cells.back().empty()) cells.remove_suffix(1);
  return cells;
}

void ForEachCsvRow(const CsvText& text, absl::FunctionRef<bool(int64_t, Cells)> take) {
  RowParser parser(text.separator, take, text.keeps_spaces);
  Decode(text, [&](absl::string_view piece) { return parser.Parse(piece); });
  parser.Finish();
}

char FindSeparator(const CsvText& text) {
  constexpr size_t kHeadBytes = size_t{1} << 18;
  std::string head;
  Decode(text, [&](absl::string_view piece) {
    absl::StrAppend(&head, piece);
    return head.size() < kHeadBytes;
  });
  if (absl::StartsWithIgnoreCase(head, "sep=") && head.size() > 4) return head[4];
  // Commas in words and numbers can split rows evenly too, so the comma comes last and loses a tie.
  char best = ',';
  int64_t most = 0;
  for (const char separator : {'\t', ';', '|', ','}) {
    const int64_t rows = EvenRows(head, separator);
    if (rows > most) std::tie(best, most) = std::pair(separator, rows);
  }
  // One row is a title, which may well hold a comma.
  return most <= 1 && EvenRows(head, ' ') > most ? ' ' : best;
}

bool LooksLikeText(absl::string_view bytes) {
  const auto is_binary = [](unsigned char byte) { return byte < '\t'; };
  return IsUtf16(bytes) || std::ranges::none_of(bytes.substr(0, 32), is_binary);
}

std::string CsvCell(absl::string_view text) {
  const absl::string_view trimmed = Trimmed(text);
  const bool may_be_formula = !trimmed.empty() && absl::StrContains("=+-@", trimmed[0]) &&
                              !(ParseNumber(trimmed) && absl::ascii_isdigit(trimmed.back()));
  if (may_be_formula) return CsvCell(absl::StrCat("'", text));
  // Where spreadsheets split at semicolons or tabs, a formula could also start after one.
  if (text.find_first_of(",;\t\"\r\n") == absl::string_view::npos) return std::string(text);
  std::string cell(2 * text.size() + 2, '\0');
  cell.resize(csv_write(cell.data(), cell.size(), text.data(), text.size()));
  return cell;
}

}  // namespace flatgrad
