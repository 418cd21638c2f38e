#include "flatgrad/graph/formats/signature/parts.h"

namespace flatgrad::signature_json {
namespace {

constexpr const char* kKinds[] = {"value", "logits", "probabilities", "label"};

template <typename Value>
void Put(const std::optional<Stated<Value>>& entry, const char* field, Json& object) {
  if (entry) object[field] = WithBasis({{"value", entry->value}}, entry->basis);
}

template <typename Value>
std::optional<Stated<Value>> Get(const Json& object, const char* field) {
  if (!object.contains(field)) return std::nullopt;
  return Stated<Value>{object[field].at("value").template get<Value>(), BasisIn(object[field])};
}

}  // namespace

void Write(const Ports& ports, Json& root) {
  for (const auto& [name, input] : ports.inputs) {
    Json& item = root["inputs"][name] = Json::object();
    Put(input.batch_axis, "batch_axis", item);
    if (input.scales_itself) item["scales_itself"] = WithBasis({}, *input.scales_itself);
  }
  for (const auto& [name, output] : ports.outputs) {
    Json& item = root["outputs"][name] = Json::object();
    if (const auto& kind = output.kind) {
      item["kind"] = WithBasis({{"value", kKinds[static_cast<int>(kind->value)]}}, kind->basis);
    }
    Put(output.class_axis, "class_axis", item);
    Put(output.classes, "classes", item);
  }
}

Ports PortsIn(const Json& root) {
  Ports ports;
  const Json inputs = root.value("inputs", Json::object());
  for (const auto& [name, item] : inputs.items()) {
    InputMeaning& input = ports.inputs[name] = {Get<int64_t>(item, "batch_axis")};
    if (item.contains("scales_itself")) input.scales_itself = BasisIn(item["scales_itself"]);
  }
  const Json outputs = root.value("outputs", Json::object());
  for (const auto& [name, item] : outputs.items()) {
    OutputMeaning& output = ports.outputs[name];
    if (const auto kind = Get<std::string>(item, "kind")) {
      output.kind = {EnumNamed<OutputKind>(kind->value, kKinds), kind->basis};
    }
    output.class_axis = Get<int64_t>(item, "class_axis");
    output.classes = Get<std::vector<std::string>>(item, "classes");
  }
  return ports;
}

}  // namespace flatgrad::signature_json
