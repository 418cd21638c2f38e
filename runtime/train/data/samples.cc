#include "runtime/train/data/samples.h"

#include <cstring>

#include "graph/elements.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {
namespace {

class InMemory : public Samples {
 public:
  explicit InMemory(Tensor array) : Samples(array.type()), array_(std::move(array)) {}

  void Read(IntSpan samples, std::byte* rows) const override { CopyRows(array_, samples, rows); }
  bool in_memory() const override { return true; }

 private:
  Tensor array_;
};

class Converted : public Samples {
 public:
  Converted(std::shared_ptr<const Samples> stored, DType dtype, std::string what)
      : Samples({dtype, stored->type().shape}),
        stored_(std::move(stored)),
        what_(std::move(what)) {}

  void Read(IntSpan samples, std::byte* rows) const override {
    const Tensor converted = Convert(stored_->Take(samples), type().dtype, what_);
    std::memcpy(rows, converted.data(), converted.bytes());
  }
  TensorType TypeOf(IntSpan samples) const override {
    return {type().dtype, stored_->TypeOf(samples).shape};
  }
  bool is_ragged() const override { return stored_->is_ragged(); }

 private:
  std::shared_ptr<const Samples> stored_;
  std::string what_;
};

class Chosen : public Samples {
 public:
  Chosen(std::shared_ptr<const Samples> all, IntSpan chosen)
      : Samples(BatchType(all->type(), std::ssize(chosen))),
        all_(std::move(all)),
        chosen_(chosen.begin(), chosen.end()) {}

  void Read(IntSpan samples, std::byte* rows) const override {
    if (is_ragged()) return all_->Read(PlacesOf(samples), rows);
    const int64_t bytes = type().bytes() / std::ssize(chosen_);
    int64_t places[256];  // In pieces, so as to allocate nothing.
    for (size_t begin = 0; begin < samples.size(); begin += std::size(places)) {
      const IntSpan piece = samples.subspan(begin, std::size(places));
      std::ranges::transform(piece, places, [&](int64_t sample) { return chosen_[sample]; });
      all_->Read({places, piece.size()}, rows + begin * bytes);
    }
  }
  bool in_memory() const override { return all_->in_memory(); }
  TensorType TypeOf(IntSpan samples) const override {
    return is_ragged() ? all_->TypeOf(PlacesOf(samples)) : Samples::TypeOf(samples);
  }
  bool is_ragged() const override { return all_->is_ragged(); }

 private:
  Ints PlacesOf(IntSpan samples) const {
    Ints places;
    for (const int64_t sample : samples) places.push_back(chosen_[sample]);
    return places;
  }

  std::shared_ptr<const Samples> all_;
  std::vector<int64_t> chosen_;
};

}  // namespace

TensorType BatchType(TensorType type, int64_t count) {
  if (!type.shape.empty()) type.shape[0] = count;
  return type;
}

Tensor Samples::Take(IntSpan samples) const {
  Tensor batch = Tensor::Uninitialized(TypeOf(samples));
  Read(samples, batch.mutable_data());
  return batch;
}

std::shared_ptr<const Samples> SamplesOf(Tensor array) {
  return std::make_shared<InMemory>(std::move(array));
}

std::shared_ptr<const Samples> ChosenFrom(std::shared_ptr<const Samples> all, IntSpan chosen) {
  return std::make_shared<Chosen>(std::move(all), chosen);
}

std::shared_ptr<const Samples> ConvertedTo(DType dtype, std::shared_ptr<const Samples> stored,
                                           std::string what) {
  return std::make_shared<Converted>(std::move(stored), dtype, std::move(what));
}

}  // namespace flatgrad::runtime
