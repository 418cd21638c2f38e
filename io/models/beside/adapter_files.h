// The two files of one of peft's adapters: its arrays, and the configuration beside them. Internal;
// bad input is refused (refusal.h).
#pragma once

#include <string>

#include "graph/adapter.h"

namespace flatgrad {

// The file of arrays, if `path` is an adapter's folder. Otherwise `path`.
std::string AdapterArraysIn(const std::string& path);

// peft's own name for the file beside adapter_model.safetensors. Any other NAME.safetensors has
// NAME_config.json, so that adapters can share a folder.
std::string AdapterConfigOf(const std::string& path);

// Whether the `arrays` of the file at `path` are an adapter of any of peft's kinds.
bool IsPeftAdapter(const NamedTensors& arrays, const std::string& path);

// `arrays` are those of the file at `path`. Whatever the configuration asks for beyond plain LoRA
// is refused by its name.
PeftAdapter ReadPeftAdapter(NamedTensors arrays, const std::string& path);
// The same from the `text` of the configuration.
PeftAdapter ParsePeftAdapter(NamedTensors arrays, absl::string_view text);

void SavePeftAdapter(const PeftAdapter& adapter, const std::string& path);

}  // namespace flatgrad
