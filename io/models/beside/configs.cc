#include "io/models/beside/configs.h"

#include <filesystem>

#include "graph/adapter.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "io/files/json.h"
#include "io/models/beside/config_files.h"
#include "io/models/beside/processors.h"
#include "runtime/transform/signature/from_nodes.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

constexpr char kPreprocessor[] = "preprocessor_config.json";
constexpr char kProcessor[] = "processor_config.json";
constexpr char kModel[] = "config.json";

// The "id2label" of a transformers model, or the "label_names" of a timm one. Empty if neither.
std::vector<std::string> ClassesIn(const Json& config) {
  const char* field = config.contains("id2label") ? "id2label" : "label_names";
  if (!config.contains(field)) return {};
  const Json& listed = config[field];
  std::vector<std::string> classes;
  bool are_placeholders = true;  // As transformers names classes that it knows nothing of.
  for (size_t index = 0; index < listed.size(); ++index) {
    const std::string number = absl::StrCat(index);
    if (!listed.is_array() && !listed.contains(number)) return {};
    const Json& name = listed.is_array() ? listed[index] : listed[number];
    if (!name.is_string() && !name.is_number_integer()) return {};
    classes.push_back(name.is_string() ? name.get<std::string>() : name.dump());
    are_placeholders &= classes.back() == "LABEL_" + number;
  }
  return are_placeholders ? std::vector<std::string>() : classes;
}

// As opposed to sound, whose processors use the same file.
bool IsForPictures(const Json& config) {
  return std::ranges::any_of(
      std::array{"image_processor_type", "image_mean", "size", "do_resize", "do_rescale"},
      [&](const char* field) { return config.contains(field); });
}

// `source` names the file that is being read.
std::optional<PublishedPictures> Find(const fs::path& folder, std::string& source) {
  source = kProcessor;
  Json config = AnyObjectIn(folder / kProcessor).value("image_processor", Json::object());
  if (config.empty()) {
    source = kPreprocessor;
    config = ObjectIn(folder / kPreprocessor);
  }
  const Json model = AnyObjectIn(folder / kModel);
  if (IsForPictures(config)) return FromTransformers(config, model.value("model_type", ""));
  source = kModel;
  if (model.contains("pretrained_cfg")) return FromTimm(model["pretrained_cfg"]);
  // Older files of timm's have the same fields at the top.
  if (model.contains("architecture") && model.contains("input_size") && model.contains("crop_pct"))
    return FromTimm(model);
  return std::nullopt;
}

std::optional<PublishedPictures> PublishedIn(const fs::path& folder) {
  std::string source;
  std::optional<PublishedPictures> published;
  try {
    published = Find(folder, source);
  } catch (const Refusal& refusal) {
    published = {.obstacle = std::string(refusal.status.message())};
  } catch (const Json::exception& error) {
    published = {.obstacle = absl::StrCat("a field has an unknown form: ", error.what())};
  }
  if (published) published->basis = {Authority::kFile, source};
  return published;
}

// ONNX Runtime GenAI's builder writes a configuration of its own.
void NoteModelType(const std::string& folder, const Json& config, Graph& graph) {
  const Json genai = AnyObjectIn(PathBeside(folder, "genai_config.json"));
  const Json& built = FieldOf(genai, "model");
  const Json& type = built.is_object() ? FieldOf(built, "type") : FieldOf(config, "model_type");
  if (type.is_string()) graph.metadata.try_emplace(kModelType, type.get<std::string>());
}

}  // namespace

void DescribePorts(Graph& graph, const std::string& folder) {
  DescribeFromNodes(graph);
  if (folder.empty() || !graph.metadata.contains(metadata::kImportedFrom)) return;
  const Json config = AnyObjectIn(PathBeside(folder, kModel));
  NoteModelType(folder, config, graph);
  const std::vector<std::string> classes = ClassesIn(config);
  if (classes.empty()) return;
  // They are the classes of the first output whose last layer is the file's own, and has as many.
  // Where that layer is hidden, transformers' name for the output decides.
  for (const ValueId value : graph.outputs) {
    OutputMeaning& output = graph.EditSignature().ports.outputs[graph.NameOf(value)];
    const auto& count = output.class_count;
    if (count ? !count->from_nodes || count->value != std::ssize(classes)
              : graph.NameOf(value) != "logits") {
      continue;
    }
    if (!output.classes) output.classes = {classes, {Authority::kFile, kModel}};
    return DescribeFromNodes(graph);
  }
}

void ReadPublishedPictures(const std::string& folder, Graph& graph) {
  const Preparation& known = graph.signature().preparation;
  if (!known.empty() || (known.published && known.published->basis.authority > Authority::kGuess))
    return;
  std::optional<PublishedPictures> published = PublishedIn(folder);
  std::error_code error;
  const fs::path real = fs::canonical(folder, error);
  if (!published && real.filename() == "onnx") published = PublishedIn(real.parent_path());
  if (published) graph.EditSignature().preparation.published = std::move(published);
}

}  // namespace flatgrad
