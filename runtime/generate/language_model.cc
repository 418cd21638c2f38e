#include "runtime/generate/language_model.h"

#include <algorithm>

#include "base/joined.h"
#include "graph/signature.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/transform/values/text_feed.h"

namespace flatgrad::runtime {
namespace {

// For a model that does not say how long a text may be.
constexpr int64_t kLongestText = int64_t{1} << 20;

LanguageModel::Port PortOf(const Graph& graph, const Decoding& decoding, const Leaf& leaf) {
  using Port = LanguageModel::Port;
  const TextInput& text = *graph.signature().preparation.text;
  const std::string& name = graph.NameOf(leaf.value);
  const DType dtype = leaf.dtype.value_or(kInt64);
  if (leaf.value == decoding.last_position) return {Port::kLastPosition, kInt64};
  if (leaf.value == decoding.sharpness) return {Port::kSharpness, kFloat32};
  if (name == text.tokens) return {Port::kTokens, dtype};
  if (name == text.mask) return {Port::kMask, dtype};
  if (name == text.positions) return {Port::kPositions, dtype};
  if (name == text.segments) return {Port::kSegments, dtype};
  const auto cache = std::ranges::find(text.caches, name, &Cache::input);
  if (cache != text.caches.end()) {
    return {Port::kCache, dtype, static_cast<int>(cache - text.caches.begin())};
  }
  Require(static_cast<bool>(leaf.data), "the model needs the input ", Quoted(name),
          ", which does not follow from a prompt. Only a model that reads tokens alone can "
          "generate, and not the decoder of one that has an encoder too.");
  return {Port::kOwnValue, dtype};
}

}  // namespace

LanguageModel::LanguageModel(const Graph& graph, const Backend& backend)
    : text_(graph.signature().preparation.text), backend_(backend) {
  passes_.push_back(MakePass(graph, /*has_past=*/false));
  if (!text_->has_past.empty()) passes_.push_back(MakePass(graph, /*has_past=*/true));
  std::ranges::for_each(text_->caches, RequireKnownSize);
  longest_ = text_->longest > 0 ? std::min(text_->longest, kLongestText) : kLongestText;

  const std::optional<Shape>& shape = graph.FindLeaf(graph.Find(text_->tokens))->shape;
  if (!shape || shape->size() != 2) return;
  fixed_count_ = std::max<int64_t>(shape->back(), 0);
  Require(shape->front() <= 1 && (fixed_count_ <= 1 || caching_ == Caching::kNone), "input ",
          Quoted(text_->tokens), " is ", ToString(*shape),
          ", but generating gives it one token of one text at a time. Export the model with "
          "free axes.");
  if (caching_ == Caching::kNone && fixed_count_ > 0) longest_ = std::min(longest_, fixed_count_);
}

LanguageModel::Pass LanguageModel::MakePass(Graph graph, bool has_past) {
  const Decoding decoding = MakeDecoding(graph, has_past);
  caching_ = decoding.caching;
  turning_points_ = decoding.turning_points;
  const Request request = RequestValues(
      std::move(graph),
      Joined(std::vector<ValueId>{decoding.best, decoding.probabilities, decoding.logits},
             decoding.caches));
  Pass pass = {OrRefuse(Session::Create(request.graph, request.results, {}, 0, backend_))};
  for (const Leaf* leaf : pass.session->inputs()) {
    pass.ports.push_back(PortOf(*request.graph, decoding, *leaf));
  }
  return pass;
}

}  // namespace flatgrad::runtime
