#include "graph/adapter.h"
#include "io/models/signature/parts.h"

namespace flatgrad::signature_json {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kRoles[] = {"trains", "frozen", "statistic", "constant"};
constexpr size_t kMaxBlocks = 64;  // Of one tensor. A two-way LSTM's bias has 16.

Json JsonOf(const StoredTensor& tensor) {
  Json json = WithBasis({{"role", kRoles[static_cast<int>(tensor.role)]}}, tensor.basis);
  if (tensor.can_be_fed) json["can_be_fed"] = true;
  for (const ModuleBlock& block : tensor.blocks) {
    json["blocks"].push_back(Json::array({block.tensor, block.index, block.count}));
  }
  if (tensor.transposed) json["transposed"] = true;
  if (tensor.module_rank >= 0) json["module_rank"] = tensor.module_rank;
  if (!tensor.folded_from.empty()) json["folded_from"] = tensor.folded_from;
  if (const auto& folded = tensor.folded_norm) {
    json["folded_norm"] = {{"norm", folded->norm},
                           {"epsilon", folded->epsilon},
                           {"is_affine", folded->is_affine},
                           {"module_bias", folded->module_bias},
                           {"stored_bias", folded->stored_bias},
                           {"axis", folded->axis}};
  }
  return json;
}

StoredTensor TensorIn(const Json& json) {
  StoredTensor tensor{.role = EnumNamed<Role>(json.at("role"), kRoles),
                      .basis = BasisIn(json),
                      .can_be_fed = json.value("can_be_fed", false),
                      .transposed = json.value("transposed", false),
                      .module_rank = IntIn(json.value("module_rank", Json(-1))),
                      .folded_from = json.value("folded_from", Names())};
  if (json.contains("blocks")) {
    RequireSound(json["blocks"].size() <= kMaxBlocks, "a tensor has too many blocks");
    for (const Json& item : json["blocks"]) {
      const ModuleBlock& block =
          tensor.blocks.emplace_back(item.at(0), IntIn(item.at(1)), IntIn(item.at(2)));
      RequireSound(block.index >= 0 && block.index < block.count && block.count <= int{kMaxBlocks},
                   "a block lies outside its tensor");
    }
  }
  if (json.contains("folded_norm")) {
    const Json& folded = json["folded_norm"];
    tensor.folded_norm = {folded.at("norm"),        folded.at("epsilon"),
                          folded.at("is_affine"),   folded.at("module_bias"),
                          folded.at("stored_bias"), IntIn(folded.at("axis"))};
  }
  return tensor;
}

constexpr std::pair<const char*, std::string Adapter::Layer::*> kValuesOfLayer[] = {
    {"function", &Adapter::Layer::function}, {"input", &Adapter::Layer::input},
    {"plain", &Adapter::Layer::plain},       {"result", &Adapter::Layer::result},
    {"down", &Adapter::Layer::down},         {"up", &Adapter::Layer::up},
    {"weights", &Adapter::Layer::weights}};

Json JsonOf(const Adapter& adapter) {
  Json json;
  json["frozen"] = adapter.frozen;
  for (const auto& [name, module] : adapter.modules) {
    json["modules"][name] = {{"a", module.a}, {"b", module.b}, {"alpha", module.alpha}};
  }
  for (const Adapter::Layer& layer : adapter.layers) {
    Json& item = json["layers"].emplace_back();
    for (const auto& [field, member] : kValuesOfLayer) item[field] = layer.*member;
    item["inputs_first"] = layer.inputs_first;
    if (layer.product_of) item["product_of"] = std::string(NameOf(*layer.product_of));
  }
  return json;
}

Adapter AdapterIn(const Json& json) {
  Adapter adapter{.frozen = json.at("frozen")};
  for (const auto& [name, item] : json.at("modules").items()) {
    adapter.modules[name] = {item.at("a"), item.at("b"), item.at("alpha")};
  }
  for (const Json& item : json.at("layers")) {
    Adapter::Layer& layer = adapter.layers.emplace_back();
    for (const auto& [field, member] : kValuesOfLayer) layer.*member = item.at(field);
    layer.inputs_first = item.at("inputs_first");
    layer.product_of = DTypeNamed(item.value("product_of", ""));
  }
  RequireSound(!adapter.modules.empty() && !adapter.layers.empty(), "its adapter is empty");
  return adapter;
}

}  // namespace

void Write(const StoredTensors& tensors, Json& root) {
  for (const auto& [name, tensor] : tensors.by_name) root["tensors"][name] = JsonOf(tensor);
  for (const auto& [alias, name] : tensors.tied) root["tied"][alias] = name;
  if (tensors.absent) root["absent"] = *tensors.absent;
  if (tensors.adapter) root["adapter"] = JsonOf(*tensors.adapter);
}

StoredTensors TensorsIn(const Json& root) {
  StoredTensors tensors;
  if (root.contains("tensors")) {
    for (const auto& [name, item] : root["tensors"].items()) tensors.by_name[name] = TensorIn(item);
  }
  if (root.contains("tied")) {
    for (const auto& [alias, name] : root["tied"].items()) tensors.tied[alias] = name;
  }
  if (root.contains("absent")) tensors.absent = root["absent"].get<Names>();
  if (root.contains("adapter"))
    tensors.adapter = std::make_shared<Adapter>(AdapterIn(root["adapter"]));
  return tensors;
}

}  // namespace flatgrad::signature_json
