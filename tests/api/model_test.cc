#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <fstream>
#include <thread>

#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using enum ElementType;

TEST(Model, DescribesItself) {
  const Model model = Line();
  EXPECT_EQ(model.inputs()[0].name, "x");
  EXPECT_EQ(model.inputs()[0].dtype, kFloat32);
  EXPECT_EQ(model.inputs()[0].shape, (Sizes{-1, 2}));
  EXPECT_THAT(model.outputs(), ElementsAre("y"));
  EXPECT_THAT(FloatsOf(model.parameters().at("w")), ElementsAre(0.5, -1));
  EXPECT_EQ(model.parameters().at("w").mutable_data(), nullptr);
}

TEST(Model, LoadsFromMemoryAndKeepsItsOwnCopy) {
  const std::string path = testing::TempDir() + "api-memory.fg";
  ASSERT_TRUE(Must(Line().WithWeights({{"w", Vector({1, 1})}})).Save(path).ok());
  std::ifstream file(path);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  EXPECT_ERROR(Model::LoadFromMemory({bytes.data(), bytes.size() - 9}), "DATA_LOSS");
  EXPECT_ERROR(Model::LoadFromMemory({}), "null pointer");
  const Model model = Must(Model::LoadFromMemory(bytes));
  std::ranges::fill(bytes, 0);
  EXPECT_THAT(FloatsOf(Must(model.Run(LineInputs())).at("y")), ElementsAre(3, 7));
}

TEST(Model, GivesAnyValueAndTakesParametersAsInputs) {
  const Model model = Line();
  Arrays inputs = LineInputs();
  EXPECT_THAT(FloatsOf(Must(model.Run(inputs, {{"output", "err*"}})).at("errors")),
              ElementsAre(2.25, 6.25));
  inputs["w"] = Vector({1, 0});
  EXPECT_THAT(FloatsOf(Must(model.Run(inputs)).at("y")), ElementsAre(1, 3));
  EXPECT_THAT(FloatsOf(Must(model.Grad(inputs)).at("w")), ElementsAre(10, 14));
  EXPECT_THAT(FloatsOf(Must(model.Run(LineInputs())).at("y")), ElementsAre(-1.5, -2.5));
}

TEST(Model, WritesIntoTheCallersBuffers) {
  Floats dx(4);
  float loss[1];
  const Arrays into = {{"x", {dx, {2, 2}}}, {"loss", {loss, {}}}};
  const Arrays results = Must(Line().Grad(LineInputs(), {{"into", into}, {"return_loss", true}}));
  EXPECT_EQ(results.at("x").data(), dx.data());
  EXPECT_THAT(dx, ElementsAre(-0.75, 1.5, -1.25, 2.5));
  EXPECT_EQ(loss[0], 4.25);
}

TEST(Model, TakesDerivativesOfEveryKind) {
  const Model model = Line();
  const Arrays inputs = LineInputs();
  const Arrays upstream = {{"y", Vector({1, 10})}};
  EXPECT_THAT(FloatsOf(Must(model.Grad(inputs, {{"upstream", upstream}})).at("w")),
              ElementsAre(31, 42));
  const Arrays tangent = {{"w", Vector({1, 0})}};
  EXPECT_THAT(FloatsOf(Must(model.Jvp(inputs, tangent)).at("y")), ElementsAre(1, 3));
  // The Hessian is x'x.
  EXPECT_THAT(FloatsOf(Must(model.Hvp(inputs, tangent)).at("w")), ElementsAre(10, 14));
  const Model gradient = Must(model.WithGradients());
  EXPECT_THAT(FloatsOf(Must(gradient.Grad(inputs, {{"loss", "w.grad"}})).at("w")),
              ElementsAre(24, 34));
  EXPECT_ERROR(model.Grad(inputs, {{"upstream", Arrays{{"y", Vector({1})}}}}), "shape");
  EXPECT_ERROR(model.Jvp(inputs, {{"w", Vector({1})}}), "shape");
}

TEST(Model, RefusesBadArraysAndStaysUsable) {
  const Model model = Line();
  Floats x = {1, 2, 3, 4};
  const std::vector<double> doubles(4);
  const Floats constant(2);
  const auto run = [&](const Array& input, const Options& options = {}) {
    return model.Run({{"x", input}}, options);
  };
  const auto into = [&](const Array& y) { return run({x, {2, 2}}, {{"into", Arrays{{"y", y}}}}); };
  EXPECT_ERROR(run({kFloat32, {2, 2}, static_cast<void*>(nullptr), 16}), "null pointer");
  EXPECT_ERROR(run({doubles, {2, 2}}), "declared as float32[-1,2], but its array is float64");
  EXPECT_ERROR(run({x, {3, 2}}), "needs 24 bytes, but its buffer holds 16");
  EXPECT_ERROR(run({x, {1, 4}}), "declared as");
  EXPECT_ERROR(run({x, {-2, 2}}), "input \"x\"");
  EXPECT_ERROR(run({kFloat32, {1, 2}, reinterpret_cast<char*>(x.data()) + 1, 8}), "address");
  EXPECT_ERROR(into(Vector({0})), "is float32[2], but its buffer is float32[1]");
  EXPECT_ERROR(into({constant, {2}}), "read-only");
  EXPECT_ERROR(into({x, {2}}), "overlaps");
  EXPECT_ERROR(model.Run({}), "no array is given for input \"x\"");
  EXPECT_ERROR(model.Run({{"targte", {x, {4}}}}), "Did you mean \"target\"?");
  EXPECT_ERROR(run({x, {2, 2}}, {{"outputs", "y"}}), "Did you mean \"output\"?");
  EXPECT_ERROR(run({x, {2, 2}}, {{"memory_limit", "much"}}), "must be an integer");
  EXPECT_THAT(FloatsOf(Must(run({x, {2, 2}})).at("y")), ElementsAre(-1.5, -2.5));
}

// x times two square matrices, and then the op `last`.
Model Products(const std::string& last) {
  Builder net;
  std::string value = net.Input("x", kFloat32, {-1, 64});
  for (const char* name : {"a", "b"}) {
    value = net.Apply("matmul", {value, net.NewParameter(name, kFloat32, {64, 64}, "uniform")});
    value = net.Apply(last, {value});
  }
  net.Output(value);
  return Must(net.Build());
}

TEST(Model, KeepsToAMemoryLimit) {
  const Model model = Products("tanh");
  const Arrays inputs = {{"x", {Floats(size_t{4096} * 64), {4096, 64}}}};
  EXPECT_ERROR(model.Run(inputs, {{"memory_limit", 1000}}), "RESOURCE_EXHAUSTED");
  EXPECT_TRUE(model.Run(inputs, {{"memory_limit", 1 << 26}}).ok());
}

TEST(Model, StopsInTheMiddleOfARunInTheCallersArena) {
  const Cancellation stop;
  std::vector<int> arena_sizes;
  const Model model =
      Must(Products("spy").WithOp({.name = "spy", .forward = [&](const OpCall&) {
                                     arena_sizes.push_back(tbb::this_task_arena::max_concurrency());
                                     stop.Cancel();
                                     return absl::OkStatus();
                                   }}));
  const Arrays inputs = {{"x", {Floats(64), {1, 64}}}};
  const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, 5);
  tbb::task_arena(5).execute([&] {
    EXPECT_ERROR(model.Run(inputs, {{"cancel", stop}}), "CANCELLED");
  });
  EXPECT_THAT(arena_sizes, ElementsAre(5));
  EXPECT_TRUE(model.Run(inputs).ok());
}

TEST(Model, AnswersEightThreadsRightWhileACopyTrains) {
  const Model model = Line();
  Trainer trainer = Must(Trainer::Create(model, {{"lr", 0.1}}));
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int call = 0; call < 10'000; ++call) {
        // Each thread has its own numbers, and calls differ in their shapes and their kind.
        const int64_t rows = 1 + call % 2;
        const auto a = static_cast<float>(call % 128);
        const auto b = static_cast<float>(thread);
        const float x[] = {a, b, a, b};
        const float target[] = {0, 0};
        const Arrays inputs = {{"x", {x, {rows, 2}}}, {"target", {target, {rows}}}};
        const bool values = call % 3 != 0;
        const absl::StatusOr<Arrays> got = values ? model.Run(inputs) : model.Grad(inputs);
        const float y = a / 2 - b;
        if (got.ok() && got->begin()->second.values<float>()[0] == (values ? y : 2 * y * a))
          ++right;
      }
    });
  }
  for (int step = 0; step < 1000; ++step) ASSERT_TRUE(trainer.Step(LineInputs()).ok());
  threads.clear();
  EXPECT_EQ(right, 80'000);
  EXPECT_NEAR(FloatsOf(Must(trainer.model()).parameters().at("w"))[0], 0, 0.01);
}

TEST(Builder, ReportsItsFirstMistake) {
  Builder net;
  net.Constant("short", {Floats(1), {2}});
  net.Output("undefined");
  EXPECT_ERROR(net.Build(), "constant \"short\": float32[2] needs 8 bytes");
}

TEST(Model, CallsAnotherAsAFunction) {
  Builder body;
  body.Output(body.Apply("square", {body.Input("a")}));
  Builder net;
  net.Output(net.Apply("f", {net.Input("x")}, {}, "y"));
  const Model model = Must(Must(net.Build()).WithFunction("f", Must(body.Build())));
  EXPECT_THAT(FloatsOf(Must(model.Grad({{"x", Vector({3})}}, {{"wrt", "x"}})).at("x")),
              ElementsAre(6));
  EXPECT_ERROR(model.WithFunction("f", model), "defined twice");
}

}  // namespace
}  // namespace flatgrad
