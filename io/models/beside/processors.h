// What the configurations of transformers' and timm's picture processors mean. Internal; one that
// cannot be followed is refused (refusal.h), or throws the JSON library's exceptions.
#pragma once

#include <string>

#include "graph/preparation.h"
#include "io/files/json.h"

namespace flatgrad {

// `model_type`, which may be "", picks the processor if the configuration names none.
PublishedPictures FromTransformers(Json config, const std::string& model_type);

PublishedPictures FromTimm(const Json& pretrained_cfg);

}  // namespace flatgrad
