#include "io/models/tflite/meaning/meaning.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "io/files/allowance.h"
#include "io/files/raw_tensor.h"
#include "io/models/kit/flatbuffer.h"
#include "io/models/signature/signature_text.h"
#include "io/models/tflite/file/elements.h"
#include "schema/tflite_metadata_generated.h"

namespace flatgrad::importers::tflite {
namespace {

constexpr char kNotesKey[] = "TFLITE_METADATA";
constexpr char kOwnKey[] = "flatgrad.data";
constexpr int64_t kUsualSide = 224;  // Of a picture whose size the model leaves free.

Basis FromMetadata() { return {Authority::kFile, "its TFLite metadata"}; }

// The inputs and outputs of subgraph 0 that the metadata speaks of.
class Notes {
 public:
  struct Port {
    const ArrayT& tensor;
    std::string name;  // Of the input, or of the output's real value.
    const notes::Port& notes;
  };

  explicit Notes(const Source& source) : bytes_(Aligned(source.file.Metadata(kNotesKey))) {
    if (bytes_.view.empty()) return;
    const auto* root = Verified<notes::ModelNotes>(bytes_.view);
    if (root == nullptr) RefuseDamaged("it is damaged");
    if (ListOf(root->subgraphs()).empty()) return;
    const SubGraphT& main = source.file.Subgraph(0);
    const auto pair = [&](const std::vector<int32_t>& tensors, const auto* listed,
                          std::vector<Port>& ports) {
      const std::vector<const notes::Port*> each = ListOf(listed);
      for (size_t i = 0; i < std::min(tensors.size(), each.size()); ++i) {
        const auto name = source.ports.find(main.tensors[tensors[i]].get());
        if (name != source.ports.end()) ports.push_back({*name->first, name->second, *each[i]});
      }
    };
    pair(main.inputs, root->subgraphs()->Get(0)->inputs(), inputs);
    pair(main.outputs, root->subgraphs()->Get(0)->outputs(), outputs);
  }

  std::vector<Port> inputs;
  std::vector<Port> outputs;

 private:
  SharedBytes bytes_;
};

bool TakesPictures(const ArrayT& tensor) {
  return tensor.shape.size() == 4 && (tensor.shape[3] == 1 || tensor.shape[3] == 3);
}

// The normalisation gives a real value, so an input of integers has its own scale after that.
std::optional<PictureInput> PictureOf(const Notes::Port& port) {
  const ArrayT& tensor = port.tensor;
  if (!TakesPictures(tensor) ||
      (tensor.type != Type::Float32 && tensor.type != Type::UInt8 && tensor.type != Type::Int8)) {
    return std::nullopt;
  }
  const notes::Normalization* stated = nullptr;
  for (const notes::Processing* each : ListOf(port.notes.processing())) {
    if (each->step_as_Normalization() != nullptr) stated = each->step_as_Normalization();
  }
  if (stated == nullptr) return std::nullopt;
  Shape shape = DeclaredShape(tensor);
  std::ranges::replace(shape, kAnySize, kUsualSide);
  shape[3] = tensor.shape[3];
  Require(shape[1] > 0 && shape[2] > 0 && shape[1] * shape[2] <= kMaxPicturePixels,
          "its pictures have an impossible size");
  PictureInput picture = {.name = port.name,
                          .shape = {shape.begin() + 1, shape.end()},
                          .height = shape[1],
                          .width = shape[2],
                          .channels_last = true,
                          .dtype = DTypeOf(tensor),
                          .basis = FromMetadata()};
  const std::vector<float> means = ListOf(stated->mean());
  const std::vector<float> deviations = ListOf(stated->deviation());
  for (const size_t count : {means.size(), deviations.size()}) {
    Require(count == 1 || static_cast<int64_t>(count) == shape[3],
            "its normalisation does not fit ", shape[3], " channels");
  }
  for (int64_t channel = 0; channel < shape[3]; ++channel) {
    double mean = means[channel % means.size()];
    double deviation = deviations[channel % deviations.size()];
    if (IsQuantized(tensor)) {
      const Grid grid = GridOf(tensor);
      deviation *= grid.scale.DoubleAt(channel % grid.scale.size());
      mean -= grid.zero_point.DoubleAt(channel % grid.zero_point.size()) * deviation;
    }
    Require(std::isfinite(mean + deviation) && deviation > 0, "its normalisation divides by ",
            deviation);
    picture.scaling.mean.push_back(mean);
    picture.scaling.deviation.push_back(deviation);
  }
  return picture;
}

// A float input that is quantised at once shows the range that it was calibrated on.
std::optional<PublishedPictures> PicturesByRange(const File& file) {
  const SubGraphT& main = file.Subgraph(0);
  for (const auto& op : main.operators) {
    if (op->inputs != main.inputs || op->inputs.size() != 1 || op->outputs.size() != 1 ||
        file.NameOf(*op) != "QUANTIZE")
      continue;
    const ArrayT& rounded = *main.tensors[op->outputs[0]];
    if (main.tensors[op->inputs[0]]->type != Type::Float32 || !TakesPictures(rounded) ||
        !IsQuantized(rounded))
      continue;
    const Grid grid = GridOf(rounded);
    const auto end = [&](int side) {
      return (static_cast<double>(RangeOf(rounded)[side]) - grid.zero_point.DoubleAt(0)) *
             grid.scale.DoubleAt(0);
    };
    for (const char* name : {"unit", "signed", "none"}) {
      const LevelScaling scaling = LevelScaling::Named(name, 3).value_or(LevelScaling());
      const auto level = [&](double real) { return real * scaling.deviation[0] + scaling.mean[0]; };
      constexpr double kMostLevelsOff = 8;
      if (std::abs(level(end(0))) > kMostLevelsOff ||
          std::abs(level(end(1)) - 255) > kMostLevelsOff)
        continue;
      return PublishedPictures{
          .height = kUsualSide,
          .width = kUsualSide,
          .scaling = scaling,
          .basis = {Authority::kGuess, "the range in which its input is quantised"}};
    }
  }
  return std::nullopt;
}

// The lists of labels among the files that are attached to a model.
class LabelFiles {
 public:
  explicit LabelFiles(const File& file) : attachments(file.Attachments()) {
    for (ZipEntry& entry : attachments) by_name_.try_emplace(entry.name, &entry);
  }

  // Its files of that kind. The first is in the main language.
  std::vector<ZipEntry*> Of(const Notes::Port& port, notes::FileKind kind) const {
    std::vector<ZipEntry*> entries;
    for (const notes::AttachedFile* file : ListOf(port.notes.files())) {
      const auto found = by_name_.find(TextOf(file->name()));
      if (file->kind() == kind && found != by_name_.end()) entries.push_back(found->second);
    }
    return entries;
  }

  // One to a line. Empty lines at the end are none.
  std::vector<std::string> Read(const ZipEntry& entry) {
    absl::string_view text = absl::StripPrefix(entry.pieces[0].view, "\xEF\xBB\xBF");
    allowance_.Spend(text.size() + kBytesOfALabel * std::ranges::count(text, '\n'));
    text = absl::StripTrailingAsciiWhitespace(text);
    std::vector<std::string> labels = absl::StrSplit(text, '\n');
    for (std::string& label : labels) absl::StripAsciiWhitespace(&label);
    return labels;
  }

  // Classes that have no names are numbered.
  SharedBytes TextFor(int64_t count, const std::vector<std::string>* names) {
    std::string text;
    for (int64_t i = 0; i < count; ++i) {
      allowance_.Spend(kBytesOfALabel);
      absl::StrAppend(
          &text, names ? absl::StrReplaceAll((*names)[i], {{"\n", " "}}) : absl::StrCat(i), "\n");
    }
    return SharedBytes::Own(std::move(text));
  }

  std::vector<ZipEntry> attachments;

 private:
  static constexpr size_t kBytesOfALabel = 32;  // Beside its text.

  static void RefuseLabels(uint64_t limit) {
    Refuse("its outputs' labels take over the limit of ", limit, " bytes");
  }

  absl::flat_hash_map<absl::string_view, ZipEntry*> by_name_;
  Allowance allowance_{uint64_t{1} << 26, RefuseLabels};  // Many outputs may name one long list.
};

void ReadClasses(const Notes::Port& port, LabelFiles& files, OutputMeaning& meaning) {
  if (meaning.classes) return;
  if (const auto along = files.Of(port, notes::FileKind::AxisLabels); !along.empty()) {
    std::vector<std::string> labels = files.Read(*along[0]);
    if (port.tensor.shape.empty() || port.tensor.shape.back() != std::ssize(labels)) return;
    meaning.classes = {std::move(labels), FromMetadata()};
  } else if (const auto named = files.Of(port, notes::FileKind::ValueLabels); !named.empty()) {
    meaning.classes = {files.Read(*named[0]), FromMetadata()};
    meaning.kind = {OutputKind::kLabel, FromMetadata()};
  }
}

}  // namespace

Signature StoredSignature(const File& file) {
  const SharedBytes text = file.Metadata(kOwnKey);
  return text.view.empty() ? Signature() : SignatureOfText(text.view);
}

void ReadMetadata(const Source& source, Graph& graph) {
  Signature& signature = graph.EditSignature();
  Preparation& preparation = signature.preparation;
  const absl::Status status = GuardedStatus([&] {
    const Notes notes(source);
    for (const Notes::Port& port : notes.inputs) {
      if (preparation.empty()) preparation.picture = PictureOf(port);
    }
    if (preparation.empty()) preparation.published = PicturesByRange(source.file);
    if (notes.outputs.empty()) return;
    LabelFiles files(source.file);
    for (const Notes::Port& port : notes.outputs) {
      ReadClasses(port, files, signature.ports.outputs[port.name]);
    }
  });
  if (!status.ok() && preparation.empty()) {
    preparation.published = {.obstacle = std::string(status.message()),
                             .basis = {Authority::kFile, "TFLite metadata"}};
  }
}

std::vector<ZipEntry> WriteMetadata(const Source& source, const Graph& graph, File& file) {
  LabelFiles files = About("its attached files", [&] { return LabelFiles(file); });
  Signature kept = graph.signature();
  const Notes notes = About(kNotesKey, [&] { return Notes(source); });
  for (const Notes::Port& port : notes.outputs) {
    const auto found = kept.ports.outputs.find(port.name);
    if (found == kept.ports.outputs.end()) continue;
    OutputMeaning& meaning = found->second;
    if (meaning.classes && meaning.classes->basis == FromMetadata()) {
      meaning.classes.reset();
      continue;
    }
    if (!meaning.classes && (!meaning.class_count || meaning.class_count->from_nodes)) continue;
    const std::vector<ZipEntry*> lists = files.Of(port, notes::FileKind::AxisLabels);
    if (lists.empty()) continue;
    const SharedBytes text =
        meaning.classes ? files.TextFor(std::ssize(meaning.classes->value), &meaning.classes->value)
                        : files.TextFor(meaning.class_count->value, nullptr);
    for (ZipEntry* list : lists) list->pieces = {text};
  }
  std::erase_if(kept.tensors.by_name, [](const auto& named) {
    return named.second.basis.authority == Authority::kGuess;
  });
  kept.preparation.published.reset();
  if (kept.preparation.columns.empty() && kept.preparation.picture &&
      kept.preparation.picture->basis == FromMetadata()) {
    kept.preparation.picture.reset();
  }
  std::erase_if(file.model.metadata, [](const auto& entry) { return entry->name == kOwnKey; });
  if (std::string text = SignatureText(kept); !text.empty()) {
    auto& entry = *file.model.metadata.emplace_back(std::make_unique<schema::NamedBufferT>());
    entry.name = kOwnKey;
    entry.buffer = file.AddBuffer(SharedBytes::Own(std::move(text)));
  }
  return std::move(files.attachments);
}

}  // namespace flatgrad::importers::tflite
