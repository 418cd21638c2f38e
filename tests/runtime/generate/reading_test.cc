#include "runtime/generate/reading.h"

#include <cmath>
#include <random>

#include "gmock/gmock.h"
#include "graph/graph_builder.h"
#include "graph/signature.h"
#include "runtime/generate/generate.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;
using Row = std::vector<double>;

constexpr int64_t kWords = 11;
constexpr int64_t kHeads = 2;
constexpr int64_t kDepth = 4;
constexpr int64_t kWidth = kHeads * kDepth;
constexpr int64_t kLayers = 2;
constexpr int64_t kLongest = 700;

Tensor RandomTable(int64_t rows, int seed) {
  std::mt19937 random(seed);
  Tensor table = Tensor::Uninitialized({kFloat32, {rows, kWidth}});
  for (int64_t i = 0; i < table.size(); ++i) table.Set(i, std::normal_distribution()(random) / 2);
  return table;
}

// Its layers attend with their input as query, key and value. Places count double in a text that is
// longer than `turning_point`. With `sums`, each token also gets a hundredth of the sum of all so
// far.
struct Toy {
  Caching caching;
  int64_t turning_point = 0;
  bool sums = false;
  Tensor words = RandomTable(kWords, 1);
  Tensor places = RandomTable(kLongest, 2);

  Row Probabilities(IntSpan text) const {
    const double factor = turning_point > 0 && std::ssize(text) > turning_point ? 2 : 1;
    const float* word = words.data<float>();
    std::vector<Row> x(text.size(), Row(kWidth));
    for (size_t i = 0; i < text.size() * kWidth; ++i) {
      x[i / kWidth][i % kWidth] =
          word[text[i / kWidth] * kWidth + i % kWidth] + factor * places.data<float>()[i];
    }
    Row total(kWidth);
    for (size_t i = 0; sums && i < text.size() * kWidth; ++i) {
      total[i % kWidth] += x[i / kWidth][i % kWidth];
      x[i / kWidth][i % kWidth] += total[i % kWidth] / 100;
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::vector<Row> before = x;
      for (size_t query = layer + 1 < kLayers ? 0 : x.size() - 1; query < x.size(); ++query) {
        for (int head = 0; head < kHeads; ++head) Attend(before, query, head * kDepth, x[query]);
      }
    }
    Row weights;
    for (int64_t token = 0; token < kWords; ++token) {
      weights.push_back(std::exp(
          std::inner_product(x.back().begin(), x.back().end(), word + token * kWidth, 0.0)));
    }
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight /= sum;
    return weights;
  }

  static void Attend(const std::vector<Row>& x, size_t query, int64_t first, Row& to) {
    const double* q = x[query].data() + first;
    double sums[kDepth + 1] = {};
    for (size_t key = 0; key <= query; ++key) {
      const double* k = x[key].data() + first;
      const double weight = std::exp(std::inner_product(q, q + kDepth, k, 0.0) / 2);
      for (int i = 0; i < kDepth; ++i) sums[i] += weight * k[i];
      sums[kDepth] += weight;
    }
    for (int i = 0; i < kDepth; ++i) to[first + i] += sums[i] / sums[kDepth];
  }

  Graph Build() const {
    GraphBuilder b;
    TextInput text = {.tokens = b.Input("ids", kInt64, Shape{-1, -1}),
                      .mask = b.Input("mask", kInt64, Shape{-1, -1}),
                      .next_token = "logits",
                      .longest = kLongest};
    const auto integer = [&](const char* name, int64_t value) {
      return b.Constant(name, Tensor::FromInts({kInt64, {}}, {value}));
    };
    const auto length_of = [&](const std::string& x) {
      return b.Apply("squeeze", {b.Apply("shape_of", {x}, "", {{"start", 1}})});
    };
    const std::string one = integer("one", 1);
    const std::string total = length_of("mask");
    std::string positions =
        b.Apply("range", {b.Apply("subtract", {total, length_of("ids")}), total, one});
    if (caching != Caching::kExact) positions = text.positions = b.Input("positions", kInt32);
    std::string placed = b.Apply("gather", {b.Constant("places", places), positions});
    if (turning_point > 0) {
      for (const auto& [name, op] : {std::pair("long", "add"), std::pair("short", "maximum")}) {
        GraphBuilder side(name);
        side.Output(side.Apply(op, {side.Input("x"), "x"}));
        b.AddFunction(OrRefuse(std::move(side).Build()));
      }
      placed = b.Apply("if", {b.Apply("greater", {total, integer("point", turning_point)}), placed},
                       "", {{"then", "long"}, {"else", "short"}});
    }
    std::string x =
        b.Apply("add", {b.Apply("gather", {b.Constant("words", words), "ids"}), placed});
    if (sums) {
      text.caches.push_back(
          {b.Input("sum"), "next_sum", {kFloat32, {1, 1, kWidth}}, Cache::kNoTokenAxis});
      const std::string all = b.Apply("add", {b.Apply("cumsum", {x, one}), "sum"});
      b.Apply("slice", {all}, "next_sum", {{"starts", Ints{0, -1}}, {"ends", Ints{1, kLongest}}});
      x = b.Apply("add", {x, b.Apply("divide", {all, integer("hundred", 100)})});
    }
    for (int layer = 0; layer < kLayers; ++layer) {
      x = b.Apply("add", {x, AddAttention(b, absl::StrCat(layer), x, total, text)});
    }
    b.Output(b.Apply("matmul", {x, "words"}, "logits", {{"transpose_b", true}}));
    Graph graph = OrRefuse(std::move(b).Build());
    graph.EditSignature().preparation.text = std::make_shared<TextInput>(text);
    return graph;
  }

  std::string AddAttention(GraphBuilder& b, const std::string& y, const std::string& x,
                           const std::string& total, TextInput& text) const {
    std::string caches[4];
    for (int index = 0; index < 2 && caching != Caching::kNone; ++index) {
      caches[index] = b.Input(absl::StrCat(y, ".past", index), kFloat32);
      caches[index + 2] = absl::StrCat(y, ".present", index);
      text.caches.push_back({caches[index], caches[index + 2], {kFloat32, {1, kHeads, 0, kDepth}}});
    }
    const auto& [k, v, new_k, new_v] = caches;
    if (caching == Caching::kInPlace) {
      const std::string last = b.Apply("subtract", {b.Apply("reduce_sum", {"mask"}), "one"});
      b.AddNode("grouped_query_attention", {x, x, x, k, v, last, total}, {y, new_k, new_v},
                {{"num_heads", kHeads}, {"kv_num_heads", kHeads}});
    } else {
      b.AddNode("multi_head_attention",
                {x, x, x, b.Apply("cast", {"mask"}, "", {{"dtype", kBool}}), k, v},
                {y, new_k, new_v},
                {{"q_num_heads", kHeads}, {"kv_num_heads", kHeads}, {"causal", true}});
    }
    return y;
  }
};

// It reads the first `prompt` tokens at once, and the others one by one.
void ExpectWholeTextsAnswers(const Toy& toy, int64_t prompt, int64_t length) {
  const LanguageModel model(toy.Build(), HostBackend());
  ASSERT_EQ(model.caching(), toy.caching);
  std::mt19937 random(3);
  std::vector<int64_t> text(length);
  for (int64_t& token : text) token = static_cast<int64_t>(random() % kWords);
  Reading reading(model, prompt, 1, {});
  for (int64_t read = 0, end = prompt; end <= length; read = end++) {
    reading.Read(IntSpan(text).subspan(read, end - read));
    if (end > prompt + 2 && end < length - 2 && std::abs(end - toy.turning_point) > 1) continue;
    const Row expected = toy.Probabilities(IntSpan(text).first(end));
    for (int64_t token = 0; token < kWords; ++token) {
      ASSERT_NEAR(reading.probabilities()[token], expected[token], 1e-5) << end << " tokens";
    }
    EXPECT_EQ(reading.best(), std::ranges::max_element(expected) - expected.begin());
  }
}

TEST(Reading, EachKindOfCacheGivesWhatTheWholeTextDoes) {
  for (const Caching caching : {Caching::kNone, Caching::kExact}) {
    ExpectWholeTextsAnswers({caching}, 14, 20);
  }
  for (const Caching caching : {Caching::kInPlace, Caching::kPadded}) {
    ExpectWholeTextsAnswers({caching}, 1, 270);  // The room doubles twice.
    ExpectWholeTextsAnswers({caching}, 128, 131);
    ExpectWholeTextsAnswers({caching}, kLongest - 3, kLongest);
  }
}

TEST(Reading, AModelThatTreatsLongTextsOtherwiseSeesTheTrueLength) {
  for (const Caching caching : {Caching::kInPlace, Caching::kPadded}) {
    ExpectWholeTextsAnswers({caching, /*turning_point=*/21}, 17, 26);
  }
}

TEST(Reading, ARecurrentStatePassesFromRunToRun) {
  for (const Caching caching : {Caching::kInPlace, Caching::kPadded}) {
    ExpectWholeTextsAnswers({.caching = caching, .sums = true}, 5, 12);
  }
}

TEST(Reading, OnePlanServesAllTokensAndWritesTheCachesInPlace) {
  const LanguageModel model(Toy{Caching::kInPlace}.Build(), HostBackend());
  const auto& [session, ports] = model.PassFor(true);
  const auto plan_at = [&](int64_t position) {
    std::vector<Tensor> inputs;
    for (const LanguageModel::Port& port : ports) {
      using enum LanguageModel::Port::Kind;
      const Shape shape = port.kind == kCache ? Shape{1, kHeads, 128, kDepth} : Shape{1, 1};
      inputs.push_back(port.kind == kSharpness ? Tensor::Scalar(kFloat32, 1)
                                               : Tensor::Zeros({port.dtype, shape}));
      if (port.kind == kLastPosition) inputs.back().Set(0, static_cast<double>(position));
    }
    return OrRefuse(session->PlanFor(inputs));
  };
  const std::shared_ptr<const Plan> plan = plan_at(5);
  EXPECT_EQ(plan_at(77), plan);
  EXPECT_TRUE(plan->stages.empty());
  EXPECT_EQ(plan->donations.size(), 2 * kLayers);
}

TEST(Generate, EndsAtAStopTokenOrALimitAndRefusesAPromptThatIsTooLong) {
  const Toy toy = {Caching::kInPlace};
  const LanguageModel model(toy.Build(), HostBackend());
  const auto generate = [&](const Beginning& beginning, bool goes_on = true) {
    return Generate(model, beginning, {.max_tokens = 9}, {}, [&](int64_t) { return goes_on; });
  };
  std::vector<int64_t> text = {3, 1, 4};
  for (int step = 0; step < 9; ++step) {
    const Row next = toy.Probabilities(text);
    text.push_back(std::ranges::max_element(next) - next.begin());
  }
  const Continuation whole = generate({{3, 1, 4}});
  EXPECT_EQ(whole.tokens, std::vector(text.begin() + 3, text.end()));
  EXPECT_EQ(whole.end, Continuation::kMaxTokens);

  const Continuation stopped = generate({{3, 1, 4}, {text.back()}});
  EXPECT_EQ(stopped.tokens,
            std::vector(text.begin() + 3, std::find(text.begin() + 3, text.end(), text.back())));
  EXPECT_EQ(stopped.end, Continuation::kStopToken);
  EXPECT_EQ(generate({{3}}, /*goes_on=*/false).tokens.size(), 1);

  const Continuation full = generate({std::vector<int64_t>(kLongest - 2)});
  EXPECT_EQ(full.tokens.size(), 2);
  EXPECT_EQ(full.end, Continuation::kModelLength);
  EXPECT_THAT(
      Guarded([&] { return generate({std::vector<int64_t>(kLongest)}); }).status().message(),
      HasSubstr("the prompt has 700 tokens"));
}

}  // namespace
}  // namespace flatgrad::runtime
