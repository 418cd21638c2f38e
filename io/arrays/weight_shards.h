// Weights that Hugging Face's libraries have saved in several files.
#pragma once

#include <string>
#include <vector>

namespace flatgrad {

// All the shards, if `path` is one, as NAME-00001-of-00003.safetensors, or is their index, as
// NAME.safetensors.index.json. Otherwise `path` alone. Refuses (refusal.h) if a shard is missing.
std::vector<std::string> WeightShards(const std::string& path);

}  // namespace flatgrad
