#include "flatgrad/cli/files.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "flatgrad/cli/console.h"
#include "flatgrad/graph/formats/array_file.h"
#include "flatgrad/runtime/listing.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::cli {
namespace {

namespace fs = std::filesystem;
using runtime::QuotedList;

constexpr char kUnnamedByNumPy[] = "arr_0";  // What numpy.savez calls an array with no keyword.

struct Source {
  std::string path;
  std::string name;   // Empty if the file's arrays go by their own names.
  std::string array;  // Empty unless it picks one from an archive.
};

bool Exists(const std::string& path) {
  std::error_code error;
  return fs::exists(path, error);
}

Source NamedSource(std::string name, const std::string& rest) {
  if (!Exists(rest)) {
    for (size_t at = rest.find(':'); at != std::string::npos; at = rest.find(':', at + 1)) {
      std::string path = rest.substr(0, at);
      if (Exists(path)) return {std::move(path), std::move(name), rest.substr(at + 1)};
    }
  }
  return {rest, std::move(name)};
}

// Of the ways to read the text, takes the first whose name is known and whose file exists.
Source ParseSource(const std::string& text, const Receivers& receivers) {
  if (Exists(text)) return {text};
  std::optional<Source> without_file;
  std::optional<std::string> unknown_name;
  for (size_t at = text.find('='); at != std::string::npos; at = text.find('=', at + 1)) {
    Source source = NamedSource(text.substr(0, at), text.substr(at + 1));
    const bool known = std::ranges::count(receivers.known, source.name) > 0;
    if (known && Exists(source.path)) return source;
    if (known) without_file = source;
    if (Exists(source.path)) unknown_name = source.name;
  }
  if (unknown_name) {
    Refuse(text, ": no ", receivers.noun, " is named ", Quoted(*unknown_name), ".",
           runtime::DidYouMeanOneOf(*unknown_name, receivers.known),
           receivers.known.empty() ? "" : " The model has ", QuotedList(receivers.known),
           receivers.known.empty() ? "" : ".");
  }
  return without_file.value_or(Source{text});
}

// The array that the source picks, or the one of its name, or the only one.
Tensor LoadOne(const Source& source) {
  const SharedBytes bytes = MapFile(source.path);
  const std::string& wanted = source.array.empty() ? source.name : source.array;
  std::vector<std::string> held;
  NamedTensors arrays = OrRefuse(ReadArrays(bytes, [&](absl::string_view name) {
    held.emplace_back(name);
    return name == wanted;
  }));
  if (arrays.empty() && held.size() == 1 && source.array.empty()) {
    arrays = OrRefuse(ReadArrays(bytes, [](absl::string_view) { return true; }));
  }
  Require(!arrays.empty(), "it holds no array named ", Quoted(wanted), held.empty() ? "" : ", but ",
          QuotedList(held), ". Choose one as NAME=FILE:ARRAY.");
  return arrays.begin()->second;
}

// The wanted arrays, with a nameless one as "".
NamedTensors LoadWanted(const std::string& path, const std::set<std::string, std::less<>>& wanted,
                        std::vector<std::string>& spare) {
  const SharedBytes bytes = MapFile(path);
  const size_t spare_before = spare.size();
  NamedTensors arrays = OrRefuse(ReadArrays(bytes, [&](absl::string_view name) {
    const bool is_wanted = wanted.contains(name);
    if (!is_wanted && !name.empty()) spare.emplace_back(name);
    return is_wanted;
  }));
  if (arrays.empty() && spare.size() == spare_before + 1 && spare.back() == kUnnamedByNumPy) {
    spare.pop_back();
    const auto all = [](absl::string_view) { return true; };
    return {{"", OrRefuse(ReadArrays(bytes, all)).begin()->second}};
  }
  return arrays;
}

std::string ReceiverOfNameless(const Receivers& receivers, const NamedTensors& arrays) {
  std::vector<std::string> open =
      receivers.required.empty() ? receivers.wanted : receivers.required;
  std::erase_if(open, [&](const std::string& name) { return arrays.contains(name); });
  Require(!open.empty(), "its array has no name, and no ", receivers.noun, " is left to take it.");
  Require(open.size() == 1, "its array has no name, and could be for any ", receivers.noun, " of ",
          QuotedList(open), ". Say which, as NAME=FILE.");
  return open.front();
}

}  // namespace

LoadedArrays LoadSources(absl::Span<const std::string> sources, const Receivers& receivers) {
  const std::set<std::string, std::less<>> wanted(receivers.wanted.begin(), receivers.wanted.end());
  LoadedArrays loaded;
  const auto keep = [&](const std::string& name, const Tensor& array, const std::string& path) {
    loaded.arrays[name] = array;
    loaded.paths[name] = path;
  };
  std::vector<std::pair<std::string, Tensor>> nameless;
  for (const std::string& text : sources) {
    const Source source = ParseSource(text, receivers);
    About(source.path, [&] {
      if (!source.name.empty()) {
        const Tensor array = LoadOne(source);
        if (wanted.contains(source.name)) keep(source.name, array, source.path);
        return;
      }
      for (const auto& [name, array] : LoadWanted(source.path, wanted, loaded.spare)) {
        if (name.empty()) {
          nameless.emplace_back(source.path, array);
        } else {
          keep(name, array, source.path);
        }
      }
    });
  }
  for (const auto& [path, array] : nameless) {
    if (wanted.empty()) break;
    keep(About(path, [&] { return ReceiverOfNameless(receivers, loaded.arrays); }), array, path);
  }
  return loaded;
}

void CheckWritable(const std::string& path) {
  std::error_code error;
  // Opening a pipe would end its reader's wait.
  if (path.empty() || fs::is_other(path, error)) return;
  const absl::Status status = Guarded([&] {
    WriteFileAtomically(path, [](ByteSink) { RefuseWith(absl::StatusCode::kCancelled, ""); });
  });
  if (!absl::IsCancelled(status)) OrRefuse(Within(path, status));
}

void CheckGraphWritable(const std::string& path) {
  for (const char* extension : {".onnx", ".fb", ".sdz", ".npy", ".npz", ".safetensors"}) {
    Require(!absl::EndsWithIgnoreCase(path, extension), path, ": flatgrad cannot save a graph as ",
            extension, ". Name a .fg or .json file.");
  }
  CheckWritable(path);
}

void Deliver(const NamedTensors& results, absl::Span<const std::string> names,
             const std::string& path) {
  if (!path.empty()) return OrRefuse(SaveArrays(results, path));
  for (const std::string& name : names) {
    const Tensor& result = results.at(name);
    Print(absl::StrCat(runtime::Printable(name), ": ", ToString(result.type()),
                       result.rank() == 0 ? " " : "\n", runtime::ListElements(result), "\n"));
  }
}

}  // namespace flatgrad::cli
