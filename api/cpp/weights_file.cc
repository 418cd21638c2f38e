// A model's weights from a file, as the command's --weights takes them.
#include <filesystem>

#include "api/cpp/model_state.h"
#include "base/about.h"
#include "graph/trimming.h"
#include "io/arrays/weight_shards.h"

namespace flatgrad {

absl::StatusOr<Model> Model::WithWeightsFile(const std::string& path) const {
  return api::Entry([&] {
    if constexpr (!Keeps("arrays")) RefuseLeftOut("the code for files of arrays", "arrays");
    JobFiles files = state_->heritage.files;
    std::vector<std::string> shards;
    Arrays weights;
    files.ReadsAllOpenedBy([&] {
      shards = WeightShards(path);
      for (const std::string& shard : shards) weights.merge(OrRefuse(LoadArrays(shard)));
    });
    const Model changed = About(path, [&] { return OrRefuse(WithWeights(weights)); });
    api::Heritage heritage = changed.state_->heritage;
    heritage.files = std::move(files);
    // Saving over one of several shards would leave the others stale.
    heritage.weights_path = shards.size() == 1 ? std::filesystem::absolute(path) : "";
    Model model = api::MakeModel(changed.state_->graph, std::move(heritage));
    model.state_->warnings.Add(changed.TakeWarnings());
    return model;
  });
}

}  // namespace flatgrad
