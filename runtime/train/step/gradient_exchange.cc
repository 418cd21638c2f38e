#include "runtime/train/step/gradient_exchange.h"

#include <algorithm>
#include <cstring>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/training/step.h"

namespace flatgrad::runtime {
namespace {

// About a millisecond at 10 Gbit/s, some ten times a sum's latency on a local network.
constexpr int64_t kBucketBytes = int64_t{1} << 20;
}  // namespace

// The primitive, which runs on the host.
struct GradientExchange::Offering {
  GradientExchange* exchange;
  int64_t index;

  const char* name() const { return "offer_gradient"; }
  Attrs Parameters() const { return {{"index", index}}; }
  ops::Types Infer(ops::TypeSpan /*inputs*/) const { return {{kBool, {}}}; }
  void Reference(const ops::Arrays& arrays) const {
    exchange->Offer(index, arrays.inputs[0]);
    *arrays.output<bool>(0) = true;
  }
};

GradientExchange::GradientExchange(Peers& peers, Graph& graph, absl::Span<const size_t> order,
                                   absl::Span<const TensorType> types)
    : peers_(peers), slots_(types.size()) {
  ExtendCustomOps(graph).Add({
      .name = kOfferOp,
      // `fed` keeps the offer of a constant gradient from being folded away.
      .inputs = {ops::Untyped("gradient"), ops::Untyped("fed"),
                 ops::Optional(ops::Untyped("earlier"))},
      .attrs = {{"index", 0}},
      .no_gradient = true,
      .expand =
          ops::Expansion(std::function<ops::Exprs(const ops::Call&)>([this](const ops::Call& call) {
            return ops::Emit(Offering{this, call.Int("index")},
                             {call[2] ? call[2] + call[0] : call[0], call[1]});
          })),
  });

  FillBuckets(order, types);
  thread_ = std::thread([this] { SumBuckets(); });
}

GradientExchange::~GradientExchange() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void GradientExchange::FillBuckets(absl::Span<const size_t> order,
                                   absl::Span<const TensorType> types) {
  while (!order.empty()) {
    const DType dtype = types[order[0]].dtype;
    size_t count = 0;
    int64_t size = 0;
    while (count < order.size() && types[order[count]].dtype == dtype &&
           size * SizeOf(dtype) < kBucketBytes) {
      size += types[order[count++]].size();
    }
    const Tensor values = Tensor::Zeros({dtype, {size}});
    int64_t offset = 0;
    for (const size_t index : order.first(count)) {
      const TensorType& type = types[index];
      slots_[index] = {values.Rows(offset, type.size()).Reshaped(type.shape), buckets_.size()};
      offset += type.size();
    }
    buckets_.push_back({values, static_cast<int>(count)});
    order.remove_prefix(count);
  }
  summed_ = buckets_.size();
}

void GradientExchange::Offer(size_t index, const std::byte* gradient) {
  Slot& slot = slots_[index];
  std::copy_n(gradient, slot.view.bytes(), slot.view.mutable_data());
  const std::lock_guard lock(mutex_);
  if (overlap_ && --buckets_[slot.bucket].missing == 0) changed_.notify_all();
}

void GradientExchange::Start(bool overlap) {
  const std::lock_guard lock(mutex_);
  overlap_ = overlap;
  summed_ = 0;
  for (Bucket& bucket : buckets_) bucket.missing = bucket.slots;
}

void GradientExchange::OfferZeros() {
  Start(/*overlap=*/false);
  for (Bucket& bucket : buckets_)
    std::memset(bucket.values.mutable_data(), 0, bucket.values.bytes());
}

void GradientExchange::Finish() {
  std::unique_lock lock(mutex_);
  for (Bucket& bucket : buckets_) bucket.missing = 0;
  changed_.notify_all();
  changed_.wait(lock, [&] { return summed_ == buckets_.size() || !status_.ok(); });
  OrRefuse(status_);
}

void GradientExchange::SumBuckets() {
  std::unique_lock lock(mutex_);
  while (status_.ok()) {
    changed_.wait(lock, [&] {
      return closing_ || (summed_ < buckets_.size() && buckets_[summed_].missing == 0);
    });
    if (closing_) return;
    Tensor& values = buckets_[summed_].values;
    lock.unlock();
    const absl::Status status = peers_.Sum(values);
    lock.lock();
    status_ = status;
    if (++summed_ == buckets_.size() || !status_.ok()) changed_.notify_all();
  }
}

}  // namespace flatgrad::runtime
