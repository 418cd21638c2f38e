// A batch in parts, by accumulation or over peers, trains as the whole does.
#include <barrier>
#include <cstring>
#include <thread>

#include "graph/metadata.h"
#include "runtime/peers/peers.h"
#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

struct Meeting {
  explicit Meeting(int size) : tensors(size), barrier(size) {}
  std::vector<Tensor> tensors;
  std::barrier<> barrier;
};

class ThreadPeers final : public Peers {
 public:
  ThreadPeers(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(meeting_.tensors.size()); }
  absl::Status Sum(Tensor& values) override {
    const std::vector<Tensor> all = Gather(values);
    for (int64_t i = 0; i < values.size(); ++i) {
      double sum = 0;
      for (const Tensor& tensor : all) sum += tensor.DoubleAt(i);
      values.Set(i, sum);
    }
    return absl::OkStatus();
  }
  absl::Status Broadcast(Tensor& values) override {
    std::memcpy(values.mutable_data(), Gather(values)[0].data(), values.bytes());
    return absl::OkStatus();
  }

 private:
  std::vector<Tensor> Gather(const Tensor& values) {
    meeting_.tensors[rank_] = values.Clone();
    meeting_.barrier.arrive_and_wait();
    std::vector<Tensor> all = meeting_.tensors;
    meeting_.barrier.arrive_and_wait();
    return all;
  }

  Meeting& meeting_;
  int rank_;
};

// Each rank's result. `adjust` may change one's options.
std::vector<absl::StatusOr<TrainOutcome>> TrainOnPeers(
    const Training& training, int ranks, const TrainOptions& options,
    const std::function<void(int, TrainOptions&)>& adjust = [](int, TrainOptions&) {}) {
  Meeting meeting(ranks);
  std::vector<absl::StatusOr<TrainOutcome>> results(ranks);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadPeers peers(meeting, rank);
      TrainOptions own = options;
      own.peers = &peers;
      adjust(rank, own);
      RunPaths paths = training.paths;  // Only rank 0 has the file.
      if (rank > 0 && !paths.checkpoint.empty()) paths.checkpoint += ".elsewhere";
      results[rank] = TrainOn(training.graph, training.data, training.data, own, paths);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return results;
}

// The last step has one sample, which leaves two of three peers without any.
constexpr int64_t kSamples = 21;
const TrainOptions kWhole = {
    .epochs = 2, .batch = 10, .optimizer = {"momentum", 0.02}, .clip_norm = 3};

void ExpectPartsMatchTheWhole(const Graph& graph, const NamedTensors& data) {
  Training training(graph, data);
  const TrainOutcome whole = ValueOrFail(training.Try(kWhole, data));
  const auto expect_whole = [&](const TrainOutcome& result) {
    ExpectNear(WeightsOf(result.graph), WeightsOf(whole.graph), 1e-11);
    EXPECT_NEAR(result.epochs[1].loss, whole.epochs[1].loss, 1e-11);
  };
  TrainOptions halves = kWhole;
  halves.batch = 5;
  halves.accumulate = 2;
  expect_whole(ValueOrFail(training.Try(halves)));
  EXPECT_THAT(training.warnings, IsEmpty());
  for (const auto& result : TrainOnPeers(training, 2, halves)) expect_whole(ValueOrFail(result));
  for (const auto& result : TrainOnPeers(training, 3, kWhole)) {
    expect_whole(ValueOrFail(result));
    EXPECT_NEAR(*result->epochs[1].validation_loss, *whole.epochs[1].validation_loss, 1e-11);
    EXPECT_EQ(result->epochs[1].accuracy, whole.epochs[1].accuracy);
  }
}

TEST(Parts, MatchTheWholeForAMeanAndForASum) {
  Graph graph = Network().Build();
  ExpectPartsMatchTheWhole(graph, Network().Data(kSamples));
  graph.nodes.back().attrs.Set("reduction", "sum");
  ExpectPartsMatchTheWhole(graph, Network().Data(kSamples));
}

TEST(Parts, MatchTheWholeForIgnoredLabelsAndClassWeights) {
  Graph graph = Network().Build();
  NamedTensors data = Network().Data(kSamples + 9);
  graph.nodes.back().attrs.Set("ignore_index", 1);
  graph.nodes.back().inputs.push_back(graph.AppendLeaf(
      LeafKind::kConstant, "classes", Tensor::FromDoubles({kFloat64, {3}}, {1, 2, 5})));
  ExpectPartsMatchTheWhole(graph, data);
}

TEST(Parts, MatchTheWholeForAMaskedMean) {
  Graph graph = Network().Build();
  graph.nodes.back().attrs.Set("reduction", "none");
  const ValueId mask = graph.Append(
      "exp", {graph.Append("reduce_sum", {graph.Find("x")}, "row", {{"axes", 1}})}, "mask");
  const ValueId total = graph.Append(
      "reduce_sum", {graph.Append("multiply", {graph.losses[0], mask}, "masked")}, "total");
  graph.losses = {
      graph.Append("divide", {total, graph.Append("reduce_sum", {mask}, "count")}, "mean")};
  ExpectPartsMatchTheWhole(graph, Network().Data(kSamples));
}

TEST(Parts, DrawTheDropoutOfTheWhole) {
  const auto dropout = [](GraphBuilder& builder, const std::string& h) {
    return builder.Apply("dropout", {h});
  };
  ExpectPartsMatchTheWhole(Network{.between = dropout}.Build(), Network().Data(kSamples));
}

TEST(Parts, MatchTheWholeInSlicesAndInSeveralBuckets) {
  ExpectPartsMatchTheWhole(Network{.batch = 17}.Build(), Network().Data(kSamples));
  const Network wide = {.features = 1, .hidden = 400, .classes = 330};
  ExpectPartsMatchTheWhole(wide.Build(), wide.Data(10));
}

TEST(Peers, NormalizeByTheWholeBatch) {
  const auto side_by_side = [](GraphBuilder& builder, const std::string& h) {
    const auto norm = [&](const std::string& x, const std::string& name) {
      return builder.Apply("batch_norm",
                           {x, builder.Parameter(name + "/scale", Random(kFloat64, {7}, 8)), "",
                            builder.Parameter(name + "/mean", {kFloat64, {7}}, "zeros"),
                            builder.Parameter(name + "/variance", {kFloat64, {7}}, "ones")});
    };
    const std::string first = norm(h, "a");
    return norm(builder.Apply("multiply", {first, norm(builder.Apply("exp", {h}), "b")}), "c");
  };
  Training training(Network{.between = side_by_side}.Build(), Network().Data(22));
  TrainOptions options = kWhole;
  for (const int64_t accumulate : {1, 3}) {
    options.accumulate = accumulate;
    for (const auto& result : TrainOnPeers(training, 3, options)) {
      ExpectNear(WeightsOf(ValueOrFail(result).graph), training.WeightsAfter(options), 1e-9);
    }
  }
}

// Gives the network the loss that `write` makes of the labels' losses, which are [samples].
Graph WithLoss(const std::function<ValueId(Graph&, ValueId each)>& write) {
  Graph graph = Network().Build();
  graph.nodes.back().attrs.Set("reduction", "none");
  graph.losses = {write(graph, graph.losses[0])};
  return graph;
}

ValueId Of(Graph& graph, const char* op, ValueIds operands, Attrs attrs = {}) {
  return graph.Append(op, std::move(operands), op, std::move(attrs));
}

TEST(Parts, MatchTheWholeForSeveralTermsAndAPenalty) {
  const Graph graph = WithLoss([](Graph& g, ValueId each) {
    const ValueId skipping =
        Of(g, "softmax_cross_entropy", {g.Find("logits"), g.Find("labels")}, {{"ignore_index", 0}});
    return Of(g, "mergeadd",
              {Of(g, "reduce_sum", {each}), skipping, Of(g, "reduce_sqnorm", {g.Find("w2")}),
               Of(g, "reduce_mean", {Of(g, "square", {g.Find("logits")})})});
  });
  ExpectPartsMatchTheWhole(graph, Network().Data(kSamples));
}

TEST(Parts, MatchTheWholeForAnyFunctionOfSumsAndMeans) {
  const Graph graph = WithLoss([](Graph& g, ValueId each) {
    const ValueId scores = Of(g, "exp", {g.Find("logits")});
    const ValueId by_class = Of(g, "log", {Of(g, "reduce_sum", {scores}, {{"axes", 0}})});
    return Of(g, "multiply",
              {Of(g, "sqrt", {Of(g, "reduce_mean", {each})}), Of(g, "reduce_mean", {by_class})});
  });
  ExpectPartsMatchTheWhole(graph, Network().Data(kSamples));
}

TEST(Parts, MatchTheWholeForASumOverTheSizeOfTheBatch) {
  const Graph graph = WithLoss([](Graph& g, ValueId each) {
    const ValueId samples = Of(g, "narrow", {Of(g, "shape_of", {g.Find("x")})}, {{"count", 1}});
    return Of(g, "divide", {Of(g, "reduce_sum", {each}), samples});
  });
  ExpectPartsMatchTheWhole(graph, Network().Data(kSamples));
}

TEST(Parts, GiveWayToTheWholeWhereSamplesSeeEachOther) {
  Training training(
      WithLoss([](Graph& g, ValueId each) {
        const ValueId centred = Of(g, "subtract", {each, Of(g, "reduce_mean", {each})});
        return Of(g, "reduce_mean", {Of(g, "square", {centred})});
      }),
      Network().Data(kSamples));
  const NamedTensors whole = training.WeightsAfter(kWhole);
  TrainOptions halves = kWhole;
  halves.batch = 5;
  halves.accumulate = 2;
  ExpectNear(training.WeightsAfter(halves), whole, 0);
  EXPECT_THAT(training.warnings, ElementsAre(HasSubstr("cannot be computed in parts")));
  for (const auto& result : TrainOnPeers(training, 2, kWhole)) {
    ExpectNear(WeightsOf(ValueOrFail(result).graph), whole, 0);
  }
}

TEST(Peers, StopTogetherAndResumeInAnyNumber) {
  const ScratchFolder folder;
  Training training(Network().Build(), Network().Data(kSamples));
  const NamedTensors at_once = training.WeightsAfter(kWhole);
  training.paths.checkpoint = folder.Path("run");
  const auto last_one_stops = [](int rank, TrainOptions& own) {
    own.on_step = [rank](const TrainProgress& now) { return rank < 2 || now.step != 4; };
  };
  for (const auto& result : TrainOnPeers(training, 3, kWhole, last_one_stops)) {
    EXPECT_EQ(ValueOrFail(result).end, TrainEnd::kStopped);
    EXPECT_EQ(result->steps, 4);
  }

  for (const auto& result : TrainOnPeers(training, 2, kWhole)) {
    ExpectNear(WeightsOf(ValueOrFail(result).graph), at_once, 1e-11);
  }
  EXPECT_THAT(folder.List(), ElementsAre("run"));
}

TEST(Peers, AllStartFromTheHeadAndTheRateOfRankZero) {
  const Network network{.features = 32, .hidden = 48};
  Training training(network.Build(), network.Data(kSamples));
  training.graph.metadata[metadata::kImportedFrom] = "ONNX";
  Tensor& first = training.graph.FindLeaf(training.graph.Find("w1"))->data;
  for (int64_t i = 3 * 48; i < first.size(); ++i)
    first.Set(i, first.DoubleAt(i) / 50);  // As if learnt.
  const TrainOptions options{.batch_is_default = true};
  const TrainOutcome alone = ValueOrFail(training.Try(options));
  ASSERT_THAT(training.start.fine_tuning, HasSubstr("fitted first"));
  for (const auto& result : TrainOnPeers(training, 2, options)) {
    ExpectNear(WeightsOf(ValueOrFail(result).graph), WeightsOf(alone.graph), 1e-9);
    EXPECT_EQ(result->epochs[0].rate, alone.epochs[0].rate);
  }
}

TEST(Peers, AllRefuseWhenOneDiffersOrMeetsANan) {
  Training training(Network().Build(), Network().Data(kSamples));
  const auto own_seed = [](int rank, TrainOptions& own) { own.seed = rank; };
  for (const auto& result : TrainOnPeers(training, 2, kWhole, own_seed)) {
    ExpectRefusal(result.status(), {"1 of the 2 ranks"});
  }
  training.data["x"].Set(40, NAN);
  for (const auto& result : TrainOnPeers(training, 2, kWhole)) {
    ExpectRefusal(result.status(), {"is NaN", "\"x\" holds"});
  }
}

}  // namespace
}  // namespace flatgrad::runtime
