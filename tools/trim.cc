// Works out what a trimmed library keeps, for cmake/trim.cmake.
//
//   flatgrad_trim SOURCE_FOLDER FAMILY_LIST OUTPUT_FOLDER WORD...
//
// A word is an op, a dtype, a part or a model file. It writes kept.h and op_families.inc.
#include <cstring>
#include <filesystem>
#include <iostream>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/spelling.h"
#include "io/files/input_file.h"
#include "io/files/output_file.h"
#include "io/models/formats/formats.h"
#include "io/models/model_file.h"
#include "ops/language/registry.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;
using Words = std::set<std::string, std::less<>>;

// Each part, with the folder whose code names ops if there is one. The control ops are parts too.
const std::map<std::string, std::string> kParts = {{"json", ""},
                                                   {"onnx", ""},
                                                   {"samediff", ""},
                                                   {"arrays", ""},
                                                   {"data", "runtime/data"},
                                                   {"check", "runtime/debug"},
                                                   {"patterns", "runtime/recognise"},
                                                   {"if", "runtime/flow"},
                                                   {"while", "runtime/flow"},
                                                   {"scan", "runtime/flow"}};

// Every library differentiates and trains, and so adds the ops that these name to graphs.
constexpr const char* kEngineSources[] = {"runtime/autodiff", "runtime/train",
                                          "runtime/transform/values/feed.cc",
                                          "runtime/execute/sessions/request.cc"};
// The Expr language is written in the ops that this names.
constexpr char kLanguageSource[] = "ops/language/expr.cc";

std::string ReadText(const fs::path& path) {
  const SharedBytes bytes = ReadFile(path);
  return std::string(bytes.view);
}

class Trimmer {
 public:
  explicit Trimmer(fs::path sources) : sources_(std::move(sources)) {
    for (size_t index = 0; index < all_.ops().size(); ++index) {
      family_of_[&all_.ops()[index]] = std::string(all_.FamilyOf(index));
    }
  }

  void Keep(const std::string& word) {
    if (const std::optional<DType> dtype = DTypeNamed(word)) {
      dtypes_.insert(*dtype);
    } else if (!KeepOpOrPart(word)) {
      Require(fs::exists(word), Quoted(word), " is no op, dtype, part or model file.",
              DidYouMean(word, all_.PublicNames()));
      KeepModel(word);
    }
  }

  // Adds what the engine needs, and the families that the kept ops expand into.
  void Close() {
    for (const char* path : kEngineSources) OfferOpsIn(path);
    for (const std::string& part : parts_) {
      if (!kParts.at(part).empty()) OfferOpsIn(kParts.at(part));
    }
    for (const ops::Op& op : all_.ops()) {
      const std::string& family = family_of_.at(&op);
      if (family == "optimizers" || family == "losses") offered_.insert(&op);
    }
    for (const ops::Op* op : offered_) Link(op);
    Scan(kLanguageSource);
  }

  std::string Header() const {
    std::string left_out;
    const auto leave_out = [&](absl::string_view word) {
      absl::StrAppend(&left_out, Quoted(word), ", ");
    };
    for (const auto& [part, folder] : kParts) {
      if (!parts_.contains(part)) leave_out(part);
    }
    for (const absl::string_view name : all_.PublicNames()) {
      if (!offered_.contains(all_.Find(name))) leave_out(name);
    }
    uint32_t dtypes = ops::kAllTypes;
    for (const DType dtype : dtypes_) dtypes &= ~ops::Only(dtype);
    return absl::StrReplaceAll(
        ReadText(sources_ / "cmake/kept.h.in"),
        {{"@left_out@", left_out}, {"@left_out_dtypes@", absl::StrCat(dtypes)}});
  }

  // The lines of the full list that stay.
  std::string Families(const std::string& full_list) const {
    std::string kept;
    for (const absl::string_view line : absl::StrSplit(full_list, '\n', absl::SkipEmpty())) {
      const std::vector<std::string> words = absl::StrSplit(line, absl::ByAnyChar("(,"));
      if (scanned_.contains(FileOf(words[1]))) absl::StrAppend(&kept, line, "\n");
    }
    return kept;
  }

 private:
  static std::string FileOf(const std::string& family) { return "ops/families/" + family + ".cc"; }

  bool KeepOpOrPart(absl::string_view name) {
    if (const std::optional<ops::OpUse> use = all_.Resolve(name)) {
      offered_.insert(use->op);
      return true;
    }
    while (absl::ConsumeSuffix(&name, ops::kPartnerSuffix)) continue;
    return kParts.contains(std::string(name)) && (parts_.emplace(name), true);
  }

  void KeepModel(const std::string& path) {
    const Graph model = OrRefuse(LoadGraph(path));
    const SharedBytes file = ReadFile(path);
    if (!LooksLikeFg(file.view)) {
      const bool is_json = LooksLikeJson(file.view);
      parts_.insert(is_json ? "json" : LooksLikeSameDiff(file.view) ? "samediff" : "onnx");
    }
    KeepGraph(model);
    for (const Graph& function : model.functions) KeepGraph(function);
  }

  // A node that names nothing known calls a function or a custom op.
  void KeepGraph(const Graph& graph) {
    for (const Leaf& leaf : graph.leaves) {
      if (leaf.dtype) dtypes_.insert(*leaf.dtype);
    }
    for (const Node& node : graph.nodes) {
      KeepOpOrPart(node.op);
      for (const auto& [name, value] : node.attrs) {
        if (value.type() != AttrType::kString) continue;
        if (const std::optional<DType> dtype = DTypeNamed(value.AsString())) dtypes_.insert(*dtype);
      }
    }
  }

  // The ops whose names are quoted in `text`.
  void AddQuotedOps(absl::string_view text, std::vector<const ops::Op*>& named) const {
    for (const absl::string_view piece : absl::StrSplit(text, '"')) {
      const ops::Op* op = all_.Find(absl::StripSuffix(piece, ops::kPartnerSuffix));
      if (op != nullptr) named.push_back(op);
    }
  }

  // The ops that a source file names in calls of Apply, ApplyAll or Append and in a list kAddedOps,
  // or else `anywhere`. An op that this misses is refused by name when it is needed.
  std::vector<const ops::Op*> OpsNamedIn(absl::string_view text, bool anywhere) const {
    std::vector<const ops::Op*> named;
    if (anywhere) AddQuotedOps(text, named);
    for (const char* call : {"Apply", "Append(", "kAddedOps[] = {"}) {
      for (size_t at = text.find(call); at != text.npos; at = text.find(call, at + 1)) {
        // Attributes' names, which some ops share, come after a brace.
        const size_t end = text.find_first_of("{;", at + std::strlen(call));
        AddQuotedOps(text.substr(at, end - at), named);
      }
    }
    return named;
  }

  void OfferOpsIn(const fs::path& path) {
    if (fs::is_directory(sources_ / path)) {
      for (const auto& entry : fs::directory_iterator(sources_ / path)) OfferOpsIn(entry.path());
      return;
    }
    for (const ops::Op* op : OpsNamedIn(ReadText(sources_ / path), false)) offered_.insert(op);
  }

  void Link(const ops::Op* op) { Scan(FileOf(family_of_.at(op))); }

  // The recursion is no deeper than there are files.
  void Scan(const std::string& file) {
    if (!scanned_.insert(file).second) return;
    const std::string text = ReadText(sources_ / file);
    for (const ops::Op* op : OpsNamedIn(text, file == kLanguageSource)) Link(op);
    for (const auto& entry : fs::directory_iterator(sources_ / "ops/support")) {
      const std::string stem = entry.path().stem();
      const std::string header = "ops/support/" + stem.substr(0, stem.find('_'));
      if (absl::StrContains(text, header)) Scan("ops/support/" + entry.path().filename().string());
    }
  }

  const fs::path sources_;
  const ops::OpRegistry& all_ = ops::BuiltinOps();
  std::map<const ops::Op*, std::string> family_of_;

  std::set<const ops::Op*> offered_;  // To graphs. The rest of their families serve expansions.
  Words parts_;
  Words scanned_;
  // Shapes, labels and masks need these, whatever the model declares.
  std::set<DType> dtypes_ = {kBool, kInt64, kFloat32};
};

void Write(const fs::path& path, const std::string& text) {
  WriteFile(path, {}, [&](ByteSink sink) { sink(text); });
}

void Trim(absl::Span<char* const> arguments) {
  Require(arguments.size() > 3, "usage: flatgrad_trim SOURCES FAMILY_LIST OUTPUT_FOLDER WORD...");
  Trimmer trimmer(arguments[0]);
  for (const char* word : arguments.subspan(3)) trimmer.Keep(word);
  trimmer.Close();
  const fs::path output = arguments[2];
  Write(output / "kept.h", trimmer.Header());
  Write(output / "op_families.inc", trimmer.Families(ReadText(arguments[1])));
}

}  // namespace
}  // namespace flatgrad

int main(int argc, char** argv) {
  const absl::Status status =
      flatgrad::Guarded([&] { flatgrad::Trim(absl::MakeSpan(argv + 1, argc - 1)); });
  if (!status.ok()) std::cerr << "FLATGRAD_KEEP: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
