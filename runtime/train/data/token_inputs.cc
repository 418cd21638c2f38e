#include "runtime/train/data/token_inputs.h"

#include <cstring>

#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/transform/values/text_feed.h"

namespace flatgrad::runtime {
namespace {

// An input that follows from the tokens, and from their mask if there is one (text_feed.h).
class Following : public Samples {
 public:
  // `one` is the type of its array for one sample.
  Following(std::shared_ptr<const TextInput> text, std::string name, const TensorType& one,
            NamedSamples given)
      : Samples(TypeFor(*text, name, one, given.at(text->tokens)->type().shape)),
        text_(std::move(text)),
        name_(std::move(name)),
        given_(std::move(given)),
        tokens_(*given_.at(text_->tokens)) {}

  void Read(IntSpan samples, std::byte* rows) const override {
    if (type().size() == 0) return;
    const Tensor filled = FilledIn(*text_, name_, type().dtype, [&](const std::string& name) {
      return given_.contains(name) ? given_.at(name)->Take(samples) : Tensor();
    });
    const Tensor moved = WithAxisMoved(filled, SampleAxisOf(*text_, name_), 0);
    std::memcpy(rows, moved.data(), moved.bytes());
  }
  bool in_memory() const override { return true; }
  TensorType TypeOf(IntSpan samples) const override {
    return TypeFor(*text_, name_, type(), tokens_.TypeOf(samples).shape);
  }
  bool is_ragged() const override { return !is_cache_ && tokens_.is_ragged(); }

 private:
  static bool IsCache(const TextInput& text, const std::string& name) {
    return std::ranges::count(text.caches, name, &Cache::input) > 0;
  }

  // All but a cache end in an axis of tokens.
  static TensorType TypeFor(const TextInput& text, const std::string& name, TensorType type,
                            const Shape& tokens) {
    if (!IsCache(text, name)) type.shape.back() = tokens[1];
    return BatchType(std::move(type), tokens[0]);
  }

  const std::shared_ptr<const TextInput> text_;
  const std::string name_;
  const NamedSamples given_;
  const Samples& tokens_;
  const bool is_cache_ = IsCache(*text_, name_);
};

}  // namespace

void AddTokenInputs(const Graph& graph, absl::Span<const Leaf* const> inputs, NamedSamples& samples,
                    NamedTensors& whole) {
  const std::shared_ptr<const TextInput>& text = graph.signature().preparation.text;
  if (!text) return;
  if (whole.contains(text->tokens)) return FillIn(graph, inputs, whole);
  const NamedSamples given = samples;
  NamedTensors first = whole;
  for (const auto& [name, array] : given) first[name] = array->All(1);
  for (const Leaf* leaf : inputs) {
    if (!FollowsFromTokens(graph, *leaf, first)) continue;
    const std::string& name = graph.NameOf(leaf->value);
    const Tensor filled = FilledIn(graph, *leaf, first);
    if (name == text->has_past) {
      whole[name] = filled;
    } else {
      samples[name] = std::make_shared<Following>(
          text, name, WithAxisMoved(filled, SampleAxisOf(*text, name), 0).type(), given);
    }
  }
}

}  // namespace flatgrad::runtime
