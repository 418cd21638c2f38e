#include "io/models/signature/signature_text.h"

#include <cmath>

#include "absl/strings/match.h"
#include "io/files/bounded_json.h"
#include "io/models/signature/parts.h"

namespace flatgrad {
namespace signature_json {
namespace {

// As the ONNX reader and writer name the property "flatgrad.data", so that it survives both.
constexpr char kKey[] = "onnx.flatgrad.data";
// The signature states its own version, since an ONNX file has no version of our format.
constexpr int kPlainVersion = 1;
constexpr int kLatestVersion = 2;
constexpr const char* kAuthorities[] = {"guess", "file", "user"};

bool IsOnlyStretched(const PictureInput& picture) {
  const Framing& framing = picture.framing;
  return framing.filter == Filter::kBilinear && framing.resizing == Resizing::kStretch &&
         framing.height == 0 && framing.width == 0 && !picture.blue_first;
}

// A reader of version 1 knows only whole cells and stretched pictures, and skips all other fields.
// It must refuse a signature from which it would prepare other inputs.
int VersionOf(const Preparation& preparation) {
  if (preparation.empty() || preparation.text || preparation.published) return kLatestVersion;
  if (preparation.picture && !IsOnlyStretched(*preparation.picture)) return kLatestVersion;
  for (const auto& [name, input] : preparation.columns) {
    for (const Feature& feature : input.features) {
      if (feature.part != CellPart::kValue) return kLatestVersion;
    }
  }
  return kPlainVersion;
}

}  // namespace

int IntIn(const Json& number) {
  RequireSound(number.is_number_integer() && std::abs(number.get<double>()) <= INT32_MAX,
               "a size, an axis or a token is no integer of 32 bits");
  return number.get<int>();
}

Ints IntsIn(const Json& list) {
  Ints numbers;
  for (const Json& number : list) numbers.push_back(IntIn(number));
  return numbers;
}

Json WithBasis(Json object, const Basis& basis) {
  object["by"] = kAuthorities[static_cast<int>(basis.authority)];
  if (!basis.evidence.empty()) object["evidence"] = basis.evidence;
  return object;
}

Basis BasisIn(const Json& object) {
  return {EnumNamed<Authority>(object.value("by", "file"), kAuthorities),
          object.value("evidence", "")};
}

}  // namespace signature_json

std::string SignatureText(const Signature& signature) {
  Json root = Json::object();
  signature_json::Write(signature.ports, root);
  signature_json::Write(signature.preparation, root);
  signature_json::Write(signature.tensors, root);
  if (root.empty()) return "";
  root["version"] = signature_json::VersionOf(signature.preparation);
  return JsonText(root);
}

Signature SignatureOfText(absl::string_view text) {
  using namespace signature_json;
  const Json root = ParseBoundedJson(text);
  RequireSound(root.is_object(), "it is not a JSON object");
  const Json version = root.value("version", Json(kPlainVersion));
  Require(version == kPlainVersion || version == kLatestVersion,
          "the model's stored signature is not of version ", kPlainVersion, " or ", kLatestVersion,
          ". Use a newer flatgrad.");
  try {
    return {PortsIn(root), PreparationIn(root), TensorsIn(root)};
  } catch (const Json::exception& error) {
    RequireSound(false, error.what());
    return {};
  }
}

Graph::Metadata MetadataToSave(const Graph& graph) {
  Graph::Metadata metadata = graph.metadata;
  if (std::string text = SignatureText(graph.signature()); !text.empty())
    metadata[signature_json::kKey] = std::move(text);
  return metadata;
}

void TakeSignatureFromMetadata(Graph& graph) {
  const auto stored = graph.metadata.extract(signature_json::kKey);
  if (!stored.empty()) graph.EditSignature() = SignatureOfText(stored.mapped());
  // Files of release 1.0 say what a renamed parameter was called, but not how it was laid out.
  constexpr absl::string_view kOldName = "module_name.";
  auto entry = graph.metadata.lower_bound(kOldName);
  for (; entry != graph.metadata.end() && absl::StartsWith(entry->first, kOldName);
       entry = graph.metadata.erase(entry)) {
    graph.EditSignature().tensors.by_name[entry->first.substr(kOldName.size())] = {
        .role = Role::kTrains,
        .basis = {Authority::kFile, "its metadata"},
        .folded_from = {entry->second}};
  }
}

}  // namespace flatgrad
