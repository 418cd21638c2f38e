// The three passes of convolution on layers of common networks, packing included unless the pass is
// "constant". GFLOP counts the work of direct convolution, so Winograd's method can pass the peak.
#include <benchmark/benchmark.h>
#include <oneapi/tbb/task_arena.h>

#include <string>
#include <thread>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/pool.h"

namespace flatgrad::kernels {
namespace {

std::shared_ptr<float> Filled(int64_t count) {
  auto data = std::reinterpret_pointer_cast<float>(AllocateAligned(count * sizeof(float)));
  for (int64_t i = 0; i < count; ++i) data.get()[i] = static_cast<float>(i * i % 1021 - 510) / 511;
  return data;
}

struct Layer {
  const char* name;
  int64_t batch, groups, in_channels, out_channels, image, kernel, stride, pad;

  ConvShape shape() const {
    const WindowAxis axis = {image, (image + 2 * pad - kernel) / stride + 1, kernel, stride, 1,
                             pad};
    return {batch, groups, in_channels, out_channels, {{{{}, axis, axis}}}};
  }
};

void Convolution(benchmark::State& state, const ConvShape& shape, ConvPass pass, bool constant) {
  const int threads = static_cast<int>(state.range(0));
  const auto conv = MakeConv<float>(shape, pass);
  const ConvNeeds& needs = conv->needs();
  const auto x = Filled(shape.batch * shape.window.inputs() * shape.groups * shape.in_channels);
  const auto y = Filled(shape.batch * shape.window.outputs() * shape.groups * shape.out_channels);
  const auto w = Filled(shape.weights());
  const auto packed = Filled(conv->packed_elements());
  const auto scratch = AllocateAligned(needs.scratch_bytes);
  const auto thread_scratch = AllocateAligned(threads * needs.thread_scratch_bytes);
  const Workers workers(threads, thread_scratch.get(), needs.thread_scratch_bytes);
  const bool packs = conv->packed_elements() > 0 && (constant || needs.prefers_packed);
  ConvCall<float> call = {
      x.get(), packs ? packed.get() : w.get(), y.get(), packs, scratch.get(), workers, nullptr};
  if (pass == ConvPass::kInputGradient) {
    call.first = y.get();
    call.result = x.get();
  } else if (pass == ConvPass::kWeightGradient) {
    call.second = y.get();
    call.result = w.get();
  }
  tbb::task_arena(threads).execute([&] {
    while (state.KeepRunning()) {
      if (packs && !constant) conv->Pack(w.get(), packed.get(), workers);
      conv->Run(call);
    }
  });
  state.counters["GFLOP"] = {shape.flops() / 1e9, benchmark::Counter::kIsIterationInvariantRate};
  state.counters["scratch_MB"] =
      static_cast<double>(needs.scratch_bytes + needs.thread_scratch_bytes) / 1e6;
}

void MaxPooling(benchmark::State& state, const ConvShape& shape, const std::string& step) {
  const Pool<float> pool({shape.batch, shape.groups, shape.window});
  const int64_t inputs = shape.batch * shape.window.inputs() * shape.groups;
  const int64_t outputs = shape.batch * shape.window.outputs() * shape.groups;
  const auto x = Filled(inputs);
  const auto y = Filled(outputs);
  const auto winners = std::reinterpret_pointer_cast<int32_t>(Filled(outputs));
  const Workers workers(1, nullptr, 0);
  pool.Max(x.get(), y.get(), winners.get(), workers);
  while (state.KeepRunning()) {
    if (step == "route") {
      pool.Route(y.get(), winners.get(), x.get(), workers, nullptr);
    } else {
      pool.Max(x.get(), y.get(), step == "winners" ? winners.get() : nullptr, workers);
    }
  }
  state.SetBytesProcessed(state.iterations() * (inputs + outputs) * int64_t{sizeof(float)});
}

constexpr Layer kLayers[] = {
    {"lenet1", 64, 1, 1, 6, 28, 5, 1, 2},       {"lenet2", 64, 1, 6, 16, 14, 5, 1, 0},
    {"stem", 4, 1, 3, 64, 224, 7, 2, 3},        {"res56", 4, 1, 64, 64, 56, 3, 1, 1},
    {"res28", 4, 1, 128, 128, 28, 3, 1, 1},     {"res14", 4, 1, 256, 256, 14, 3, 1, 1},
    {"res7", 4, 1, 512, 512, 7, 3, 1, 1},       {"down56", 4, 1, 64, 128, 56, 3, 2, 1},
    {"down14", 4, 1, 256, 512, 14, 3, 2, 1},    {"skip28", 4, 1, 128, 256, 28, 1, 2, 0},
    {"single56", 1, 1, 64, 64, 56, 3, 1, 1},    {"single14", 1, 1, 256, 256, 14, 3, 1, 1},
    {"single7", 1, 1, 512, 512, 7, 3, 1, 1},    {"single4", 1, 1, 512, 512, 4, 3, 1, 1},
    {"thin16", 32, 1, 16, 16, 32, 3, 1, 1},     {"thin32", 32, 1, 32, 32, 16, 3, 1, 1},
    {"odd", 3, 1, 45, 77, 37, 3, 1, 1},         {"depthwise56", 4, 144, 1, 1, 56, 3, 1, 1},
    {"depthwise28", 4, 240, 1, 1, 28, 5, 2, 2}, {"to_rgb", 4, 1, 64, 3, 64, 3, 1, 1},
    {"from_rgb", 32, 1, 3, 16, 32, 3, 1, 1},    {"grouped", 4, 32, 8, 8, 28, 3, 1, 1},
};

// Their groups are their channels.
constexpr Layer kPools[] = {{"pool_lenet1", 64, 6, 1, 1, 28, 2, 2, 0},
                            {"pool_lenet2", 64, 16, 1, 1, 10, 2, 2, 0},
                            {"pool_stem", 4, 64, 1, 1, 112, 3, 2, 1}};

void Register(const Layer& layer, const std::string& step, ConvPass pass) {
  const std::string name = layer.name + ("/" + step);
  const auto add = [&] {
    return benchmark::RegisterBenchmark(name.c_str(), Convolution, layer.shape(), pass,
                                        step == "constant")
        ->Unit(benchmark::kMicrosecond);
  };
  add()->Arg(1);
  add()->Arg(std::thread::hardware_concurrency())->UseRealTime();
}

[[maybe_unused]] const bool kRegistered = [] {
  for (const Layer& layer : kLayers) {
    Register(layer, "constant", ConvPass::kForward);
    Register(layer, "forward", ConvPass::kForward);
    Register(layer, "dx", ConvPass::kInputGradient);
    Register(layer, "dw", ConvPass::kWeightGradient);
  }
  for (const Layer& layer : kPools) {
    for (const std::string step : {"max", "winners", "route"}) {
      benchmark::RegisterBenchmark((layer.name + ("/" + step)).c_str(), MaxPooling, layer.shape(),
                                   step)
          ->Unit(benchmark::kMicrosecond);
    }
  }
  return true;
}();

}  // namespace
}  // namespace flatgrad::kernels
