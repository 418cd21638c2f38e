#include "io/data/inputs/explain.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/wording.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "graph/trimming.h"
#include "io/data/inputs/predict.h"
#include "io/data/text/model_tokenizer.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// The elements of a plain array of rows count as its columns, up to so many.
constexpr int64_t kMaxUnnamedColumns = 4096;

// A regression learns its labels scaled.
void InLabelsUnits(absl::Span<const Feature> targets, DataExplanation& found) {
  for (int64_t sample = 0; sample < std::ssize(found.outcomes); ++sample) {
    explaining::Outcome& outcome = found.outcomes[sample];
    if (outcome.target >= std::ssize(targets)) continue;
    const Feature& target = targets[outcome.target];
    for (double* score : {&outcome.score, &outcome.baseline_score})
      *score = *score * target.deviation + target.mean;
    for (auto& [name, map] : found.maps) {
      const int64_t size = map.size() / map.shape()[0];
      for (float& weight : absl::MakeSpan(map.mutable_data<float>() + sample * size, size))
        weight *= static_cast<float>(target.deviation);
    }
  }
}

// A column may have become several features, as a category or a date does.
void AddColumns(const Preparation& preparation, DataExplanation& found) {
  const bool adds = found.method == ExplainOptions::kIntegrated;
  absl::flat_hash_map<std::string, size_t> places;
  for (const auto& [name, map] : found.maps) {
    std::vector<size_t> place_of;
    const auto add = [&](const std::string& column, int64_t width) {
      const auto [place, is_new] = places.try_emplace(column, found.columns.size());
      if (is_new) found.columns.push_back(column);
      place_of.insert(place_of.end(), width, place->second);
    };
    const int64_t size = map.size() / map.shape()[0];
    if (const auto input = preparation.columns.find(name); input != preparation.columns.end()) {
      for (const Feature& feature : input->second.features) add(feature.column, feature.width());
    } else if (preparation.text && preparation.text->tokens == name) {
      continue;
    } else if (map.rank() <= 2 && size <= kMaxUnnamedColumns) {
      for (int64_t at = 0; at < size; ++at) add(absl::StrCat(name, "[", at, "]"), 1);
    }
    if (std::ssize(place_of) != size) continue;
    const float* next = map.data<float>();
    for (WeightedParts& parts : found.parts) {
      parts.weights.resize(found.columns.size());
      for (const size_t place : place_of) {
        double& weight = parts.weights[place];
        weight = adds ? weight + *next : std::hypot(weight, *next);
        ++next;
      }
    }
  }
  for (WeightedParts& parts : found.parts) parts.weights.resize(found.columns.size());
}

// As it reads. One that has no text of its own is spelt out, and without a tokenizer it is a
// number.
std::string NameOfToken(const text::Tokenizer* tokenizer, int64_t number) {
  if (!Keeps("text") || tokenizer == nullptr) return absl::StrCat(number);
  const auto token = static_cast<text::Token>(number);
  const std::string read = tokenizer->Decode({token});
  const bool is_whole = !read.empty() && !absl::StrContains(read, "\uFFFD");
  return is_whole ? read : std::string(tokenizer->SpellingOf(token));
}

void AddTokens(const TextInput& text, const text::Tokenizer* tokenizer, const Dataset& data,
               DataExplanation& found) {
  const auto map = found.maps.find(text.tokens);
  if (map == found.maps.end() || data.is_one_batch()) return;
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    NamedTensors arrays = data.Take({sample});
    const Tensor& tokens = arrays[text.tokens];
    const Tensor& mask = arrays[text.mask];
    const Tensor weights = map->second.Rows(sample, 1);
    for (int64_t at = 0; at < tokens.size(); ++at) {
      if (mask && mask.size() == tokens.size() && mask.DoubleAt(at) == 0) continue;
      found.parts[sample].tokens.push_back(NameOfToken(tokenizer, tokens.IntAt(at)));
      found.parts[sample].weights.push_back(weights.DoubleAt(at));
    }
  }
}

// A language model's classes are its tokens, so --class may give one's text.
std::string NumberOfToken(const text::Tokenizer& tokenizer, const std::string& asked) {
  if (std::ranges::all_of(asked, absl::ascii_isdigit)) return asked;
  const text::Tokens tokens = tokenizer.Encode(asked, text::Specials::kRecognised);
  const std::optional<text::Token> token = tokens.size() == 1 ? tokens[0] : tokenizer.Find(asked);
  Require(token.has_value(), "--class is ", Quoted(asked), ", which is ",
          Counted(std::ssize(tokens), "token"), ". Give the text of one, or its number.");
  return absl::StrCat(*token);
}

void NameNextTokens(const text::Tokenizer& tokenizer, DataExplanation& found) {
  for (const explaining::Outcome& outcome : found.outcomes) {
    if (outcome.target >= std::ssize(found.classes)) found.classes.resize(outcome.target + 1);
    found.classes[outcome.target] = NameOfToken(&tokenizer, outcome.target);
  }
}

}  // namespace

ValueId ChooseScores(const Graph& graph, absl::Span<const std::string> patterns,
                     const Evaluator& evaluator) {
  if (patterns.empty()) {
    const Preparation preparation = PreparationForAnswers(graph);
    const ValueId known =
        graph.Find(preparation.prediction.empty() && preparation.text ? preparation.text->next_token
                                                                      : preparation.prediction);
    if (known != kNoValue) return known;
    const auto only = Guarded([&] { return ChooseOneOutput(graph, "", evaluator); });
    if (only.ok()) return *only;
  }
  const std::vector<ValueId> values = ChooseOutputs(graph, patterns);
  Require(values.size() == 1, "there are ", values.size(),
          " values to choose from: ", QuotedList(NamesOf(graph, values)),
          ". Name one with --output.");
  return values[0];
}

DataExplanation ExplainData(const Graph& graph, const Opened& opened, const Dataset& data,
                            explaining::Question question, const DataContext& context) {
  const Preparation known = PreparationForAnswers(graph);
  const bool predicts =
      graph.NameOf(question.output) == known.prediction && !known.targets().empty();
  const bool regresses = predicts && known.targets()[0].words.empty();
  if (regresses) {
    for (const Feature& target : known.targets()) question.classes.push_back(target.column);
  } else if (predicts) {
    question.classes = known.targets()[0].words;
    question.are_classes = true;
    question.are_probabilities = known.gives_probabilities;
  }
  question.is_of_pictures = !opened.pictures.empty();
  std::shared_ptr<const text::Tokenizer> tokenizer;
  const std::string& chosen = context.options.text.tokenizer;
  if (Keeps("text") && known.text && text::HasTokenizer(graph, chosen)) {
    tokenizer = text::TokenizerOf(graph, chosen);
    question.is_special = [&](int64_t token) {
      return tokenizer->IsSpecial(static_cast<text::Token>(token));
    };
  }
  const bool scores_tokens =
      Keeps("text") && tokenizer && graph.NameOf(question.output) == known.text->next_token;
  std::string& asked = question.options.target_class;
  if (scores_tokens) asked = NumberOfToken(*tokenizer, asked);

  DataExplanation found{
      explaining::Explain(graph, data, question, context.evaluator, context.warnings),
      question.classes};
  if (regresses) InLabelsUnits(known.targets(), found);
  if (scores_tokens) NameNextTokens(*tokenizer, found);
  found.parts.resize(data.size());
  if (!found.layer.empty()) return found;
  const Preparation& preparation = opened.preparation.empty() ? known : opened.preparation;
  AddColumns(preparation, found);
  if (known.text) AddTokens(*known.text, tokenizer.get(), data, found);
  return found;
}

}  // namespace flatgrad::runtime
