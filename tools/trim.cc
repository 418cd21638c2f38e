// flatgrad_trim SOURCE_FOLDER WORD...: prints what a trimmed library leaves out, for
// graph/trimming.h. A word is an op, a dtype, a part or a model file.
#include <filesystem>
#include <iostream>
#include <map>
#include <regex>
#include <set>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/spelling.h"
#include "io/models/formats/formats.h"
#include "ops/language/registry.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;
using Words = std::set<std::string>;

// The folders that only some parts need. The readers and the control ops are parts too.
const Words kControl = {"if", "while", "scan"};
const std::map<std::string, Words> kPartsOf = {{"io/arrays", {"arrays"}},
                                               {"io/data", {"data"}},
                                               {"runtime/debug", {"check"}},
                                               {"runtime/transform/recognise", {"patterns"}},
                                               {"ops/vocabulary", kControl},
                                               {"runtime/transform/loops", kControl},
                                               {"runtime/execute/flow", kControl},
                                               {"runtime/execute/mapping", {"jacobians"}},
                                               {"runtime/generate", {"generate"}},
                                               {"runtime/transform/decoding", {"generate"}},
                                               {"io/exports", {"export"}},
                                               {"io/data/text", {"text"}},
                                               {"runtime/transform/adapters", {"lora"}},
                                               {"runtime/explain", {"explain"}}};

// An include of ops' shared code, or a call that names ops. It ends before any attributes, whose
// names some ops share.
const std::regex kMention(R"re(#include "(ops/(?:support|primitives)/\w+)\.h|)re"
                          R"re(\b(?:Apply|Append\(|Binary\(|Reduce\(|kAddedOps\[\] = \{)[^{;]*)re");

class Trimmer {
 public:
  explicit Trimmer(fs::path root) : root_(std::move(root)) {
    for (const auto& [folder, parts] : kPartsOf) parts_.insert(parts.begin(), parts.end());
    parts_.insert("cuda");
    for (const ModelFormat& format : kModelFormats) parts_.insert(format.part);
    for (size_t index = 0; index < all_.ops().size(); ++index) {
      family_of_[&all_.ops()[index]] = absl::StrCat("ops/families/", all_.FamilyOf(index), ".cc");
    }
  }

  void Keep(const std::string& word) {
    if (KeepDType(word) || KeepOpOrPart(word)) return;
    Require(fs::is_regular_file(word), Quoted(word), " is no op, dtype, part or model file.",
            DidYouMean(word, all_.PublicNames()));
    const SharedBytes bytes = ReadFile(word);
    const auto* format = std::ranges::find_if(
        kModelFormats, [&](const ModelFormat& each) { return each.recognises(bytes.view); });
    Require(format != kModelFormats.end(), Quoted(word), " is no model that flatgrad reads.");
    kept_.insert(format->part);
    KeepGraph(format->read(bytes, fs::absolute(word).parent_path()));
  }

  // Every library differentiates and trains, and so keeps the ops that its code adds to graphs.
  void KeepEngine() {
    Words files = FilesIn("runtime");
    files.merge(FilesIn("ops/language"));
    for (const auto& [folder, parts] : kPartsOf) {
      for (const std::string& file : FilesIn(folder)) files.erase(file);
      const auto is_kept = [&](const std::string& part) { return kept_.contains(part); };
      if (std::ranges::any_of(parts, is_kept)) files.merge(FilesIn(folder));
    }
    for (const std::string& file : files) Reach(file);
    for (const auto& [op, family] : family_of_) {
      const fs::path name = fs::path(family).stem();
      if (name == "optimizers" || name == "losses") KeepOpOrPart(op->name);
    }
    // Layers of bytes have sums in int32, and dynamic quantisation gives uint8.
    if (kept_.contains("ops/primitives/byte_layers.h"))
      dtypes_ |= ops::Only(kInt32) | ops::Only(kUInt8);
    // These ops read fields of many widths out of bytes.
    if (kept_.contains("dequantize_gguf") || kept_.contains("pack_codes") ||
        kept_.contains("unpack_codes"))
      dtypes_ |= ops::kIntegers | ops::Only(kFloat16);
  }

  void Print() const {
    Words words = parts_;
    for (const char* folder : {"ops/families", "ops/primitives"}) words.merge(FilesIn(folder));
    for (const absl::string_view name : all_.PublicNames()) {
      if (!kept_.contains(std::string(all_.Find(name)->name))) words.emplace(name);
    }
    std::cout << "constexpr std::string_view kLeftOut[] = {\n";
    for (const std::string& word : words) {
      if (!kept_.contains(word)) std::cout << Quoted(word) << ",\n";
    }
    std::cout << "\"(none)\"};\nconstexpr uint32_t kLeftOutDTypes = " << ~dtypes_ << ";\n";
  }

 private:
  Words FilesIn(const fs::path& folder) const {
    Words files;
    for (const auto& entry : fs::recursive_directory_iterator(root_ / folder)) {
      if (entry.is_regular_file()) files.insert(entry.path().lexically_relative(root_));
    }
    return files;
  }

  bool KeepDType(absl::string_view name) {
    const std::optional<DType> dtype = DTypeNamed(name);
    if (dtype) dtypes_ |= ops::Only(*dtype);
    return dtype.has_value();
  }

  bool KeepOpOrPart(absl::string_view name) {
    while (absl::ConsumeSuffix(&name, ops::kPartnerSuffix)) continue;
    const ops::Op* op = all_.Find(name);
    if (op == nullptr && !parts_.contains(std::string(name))) return false;
    kept_.emplace(op != nullptr ? op->name : name);
    if (op != nullptr) Reach(family_of_.at(op));
    return true;
  }

  // A node that names nothing known calls a function or a custom op.
  void KeepGraph(const Graph& graph) {
    for (const Leaf& leaf : graph.leaves) dtypes_ |= ops::Only(leaf.dtype.value_or(kFloat32));
    for (const Node& node : graph.nodes) {
      KeepOpOrPart(node.op);
      for (const auto& [name, value] : node.attrs) {
        if (value.type() == AttrType::kString) KeepDType(value.AsString());
      }
    }
    for (const Graph& function : graph.functions) KeepGraph(function);
  }

  // Keeps a source file and all that it mentions. An op that this misses is refused by name when it
  // is needed. The recursion is no deeper than there are files.
  void Reach(const std::string& file) {
    if (!kept_.insert(file).second) return;
    const std::string text(ReadFile(root_ / file).view);
    for (std::sregex_iterator at(text.begin(), text.end(), kMention), end; at != end; ++at) {
      if (const fs::path stem = at->str(1); !stem.empty()) {
        for (const std::string& beside : FilesIn(stem.parent_path())) {
          if (beside.starts_with(stem.string())) Reach(beside);
        }
      }
      for (const absl::string_view piece : absl::StrSplit(at->str(), '"')) {
        const ops::Op* op = all_.Find(absl::StripSuffix(piece, ops::kPartnerSuffix));
        if (op == nullptr) continue;
        Reach(family_of_.at(op));
        // An expansion needs only the op's code, but a graph may not hold an op that is left out.
        if (!file.starts_with("ops/")) kept_.emplace(op->name);
      }
    }
  }

  const fs::path root_;
  const ops::OpRegistry& all_ = ops::BuiltinOps();
  std::map<const ops::Op*, std::string> family_of_;
  Words parts_;
  Words kept_ = {""};  // Parts, ops and source files. The part of .fg has no name.
  // Shapes, labels and masks need these, whatever the model declares.
  ops::DTypes dtypes_ = ops::Only(kBool) | ops::Only(kInt64) | ops::Only(kFloat32);
};

}  // namespace
}  // namespace flatgrad

int main(int argc, char** argv) {
  const absl::Status status = flatgrad::GuardedStatus([&] {
    flatgrad::Require(argc > 2, "usage: flatgrad_trim SOURCE_FOLDER WORD...");
    flatgrad::Trimmer trimmer(argv[1]);
    for (int index = 2; index < argc; ++index) trimmer.Keep(argv[index]);
    trimmer.KeepEngine();
    trimmer.Print();
  });
  if (!status.ok()) std::cerr << "FLATGRAD_KEEP: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
