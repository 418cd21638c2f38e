#include "graph/batch_axis.h"
#include "io/models/signature/parts.h"

namespace flatgrad::signature_json {
namespace {

constexpr const char* kKinds[] = {"value", "logits", "probabilities", "label"};
constexpr const char* kReductions[] = {"sum", "mean", "weighted_mean", "shape"};

Json ToJson(OutputKind kind) { return kKinds[static_cast<int>(kind)]; }
Json ToJson(Reduction reduction) { return kReductions[static_cast<int>(reduction)]; }
Json ToJson(const OwnScaling& scaling) { return {scaling.centre, scaling.spread}; }
Json ToJson(const Ints& list) { return std::vector(list.begin(), list.end()); }
Json ToJson(const auto& plain) { return plain; }

void FromJson(const Json& json, OutputKind& kind) { kind = EnumNamed<OutputKind>(json, kKinds); }
void FromJson(const Json& json, Reduction& reduction) {
  reduction = EnumNamed<Reduction>(json, kReductions);
}
void FromJson(const Json& json, OwnScaling& scaling) { scaling = {json.at(0), json.at(1)}; }
void FromJson(const Json& json, int64_t& number) {
  RequireSound(json.is_number_integer(), "an axis, a count or a class number is no integer");
  number = json;
}
void FromJson(const Json& json, Ints& list) {
  for (const Json& number : json) FromJson(number, list.emplace_back());
}
void FromJson(const Json& json, auto& plain) { json.get_to(plain); }

template <typename Value>
Json EntryOf(const Stated<Value>& entry) {
  return WithBasis({{"value", ToJson(entry.value)}}, entry.basis);
}

template <typename Value>
void ReadEntry(const Json& item, Stated<Value>& entry) {
  FromJson(item.at("value"), entry.value);
  entry.basis = BasisIn(item);
}

// Calls `visit` with each field's name in a file, and the field.
template <typename Meaning>
void ForEachField(Meaning& meaning, const auto& visit) {
  if constexpr (std::is_same_v<std::remove_const_t<Meaning>, InputMeaning>) {
    visit("batch_axis", meaning.batch_axis);
    visit("scales_itself", meaning.scales_itself);
    visit("labels_of", meaning.labels_of);
  } else {
    visit("kind", meaning.kind);
    visit("class_axis", meaning.class_axis);
    visit("class_count", meaning.class_count);
    visit("classes", meaning.classes);
  }
  visit("class_numbers", meaning.class_numbers);
}

void WriteMeanings(const auto& meanings, const char* part, Json& root) {
  for (const auto& named : meanings) {
    ForEachField(named.second, [&](const char* field, const auto& entry) {
      if (entry && !entry->from_nodes) root[part][named.first][field] = EntryOf(*entry);
    });
  }
}

void ReadMeanings(const Json& root, const char* part, auto& meanings) {
  const Json items = root.value(part, Json::object());
  for (const auto& named : items.items()) {
    ForEachField(meanings[named.key()], [&](const char* field, auto& entry) {
      if (named.value().contains(field)) ReadEntry(named.value()[field], entry.emplace());
    });
  }
}

}  // namespace

void Write(const Ports& ports, Json& root) {
  WriteMeanings(ports.inputs, "inputs", root);
  WriteMeanings(ports.outputs, "outputs", root);
  for (const auto& [name, entry] : ports.reductions) {
    if (!entry.from_nodes) root["reductions"][name] = EntryOf(entry);
  }
  for (const auto& [name, basis] : ports.switched_off) {
    root["switched_off"][name] = WithBasis(Json::object(), basis);
  }
}

Ports PortsIn(const Json& root) {
  Ports ports;
  ReadMeanings(root, "inputs", ports.inputs);
  ReadMeanings(root, "outputs", ports.outputs);
  for (const auto& [name, input] : ports.inputs) {
    const int64_t axis = ports.BatchAxisOf(name);
    RequireSound(axis >= kNoBatchAxis && axis < kMaxRank, "a batch axis is out of range");
  }
  for (const auto& [name, output] : ports.outputs) {
    const int64_t axis = output.class_axis ? output.class_axis->value : 0;
    RequireSound(axis >= -kMaxRank && axis < kMaxRank, "a class axis is out of range");
  }
  const Json reductions = root.value("reductions", Json::object());
  for (const auto& [name, item] : reductions.items()) ReadEntry(item, ports.reductions[name]);
  const Json switched_off = root.value("switched_off", Json::object());
  for (const auto& [name, item] : switched_off.items()) ports.switched_off[name] = BasisIn(item);
  return ports;
}

}  // namespace flatgrad::signature_json
