// What the configurations of transformers' and timm's picture processors mean. Internal; one that
// cannot be followed is refused (refusal.h), or throws the JSON library's exceptions.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "graph/preparation.h"

namespace flatgrad {

// `model_type`, which may be "", picks the processor if the configuration names none.
PublishedPictures FromTransformers(nlohmann::json config, const std::string& model_type);

PublishedPictures FromTimm(const nlohmann::json& pretrained_cfg);

}  // namespace flatgrad
