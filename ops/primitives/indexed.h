// Reading and writing arrays at listed positions.
//
// A table is [batch, outer, size, inner], and what is read from it or written to it is
// [batch, outer, count, inner]. The indices are int64 [batch, 1, count, inner], or [batch, 1,
// count, 1] where each chooses a whole row.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

[[noreturn, gnu::noinline]] inline void RefuseIndex(int64_t index, int64_t size) {
  Refuse("index ", index, " is out of range for an axis of size ", size);
}

// A negative index counts from the end, and one out of range is refused.
inline int64_t Resolve(int64_t index, int64_t size) {
  if (static_cast<uint64_t>(index) < static_cast<uint64_t>(size)) [[likely]]
    return index;
  if (index >= 0 || index < -size) RefuseIndex(index, size);
  return index + size;
}

struct Indexing {
  static Indexing Of(const TensorType& table, IntSpan indices) {
    const Shape& shape = table.shape;
    return {table.dtype, shape[0], shape[1], shape[2], indices[2], shape[3], indices[3] > 1};
  }

  // Calls visit(i, at) for each element i of what is read or written, and its place in the table.
  template <typename Visit>
  void ForEach(const int64_t* indices, const Visit& visit) const {
    for (int64_t i = 0; i < batch * outer * count * inner; ++i) {
      const int64_t slab = i / inner / count;
      const int64_t row = slab / outer * count + i / inner % count;
      const int64_t index = indices[index_per_element ? row * inner + i % inner : row];
      visit(i, (slab * size + Resolve(index, size)) * inner + i % inner);
    }
  }

  DType dtype;
  int64_t batch;
  int64_t outer;
  int64_t size;
  int64_t count;
  int64_t inner;
  bool index_per_element;
};

// table, indices -> what is read
struct Take {
  const char* name() const { return "take"; }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, WithSize(inputs[0].shape, 2, inputs[1].shape[2])}};
  }

  void Reference(const Arrays& arrays) const {
    const int bytes = SizeOf(arrays.input_types[0].dtype);
    Indexing::Of(arrays.input_types[0], arrays.input_types[1].shape)
        .ForEach(arrays.input<int64_t>(1), [&](int64_t i, int64_t at) {
          std::copy_n(arrays.inputs[0] + at * bytes, bytes, arrays.outputs[0] + i * bytes);
        });
  }
};

// How an update meets what is there. All but kReplace need float32, float64, int64 or uint64.
enum class Combine : uint8_t { kReplace, kAdd, kMaximum, kMinimum, kMultiply };

// indices, updates, [table] -> the table, or else zeros, after each update in order. A NaN wins.
struct Put {
  static constexpr int kUpdatedOperand = 2;
  Combine combine;
  int64_t size;

  const char* name() const { return "put"; }
  Attrs Parameters() const { return {{"combine", static_cast<int>(combine)}, {"size", size}}; }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[1].dtype, WithSize(inputs[1].shape, 2, size)}};
  }

  void Reference(const Arrays& arrays) const {
    const TensorType& table = arrays.output_types[0];
    if (arrays.input_types.size() == 2) {
      std::fill_n(arrays.outputs[0], table.bytes(), std::byte{0});
    } else if (arrays.inputs[2] != arrays.outputs[0]) {
      std::copy_n(arrays.inputs[2], table.bytes(), arrays.outputs[0]);
    }
    const Indexing indexing = Indexing::Of(table, arrays.input_types[0].shape);
    if (combine == Combine::kReplace) {
      const int bytes = SizeOf(table.dtype);
      return indexing.ForEach(arrays.input<int64_t>(0), [&](int64_t i, int64_t at) {
        std::copy_n(arrays.inputs[1] + i * bytes, bytes, arrays.outputs[0] + at * bytes);
      });
    }
    VisitWide(table.dtype, [&]<typename T>(T) {
      indexing.ForEach(arrays.input<int64_t>(0), [&](int64_t i, int64_t at) {
        const T update = arrays.input<T>(1)[i];
        T& held = arrays.output<T>(0)[at];
        if (combine == Combine::kAdd) {
          held = static_cast<T>(static_cast<Wrapping<T>>(held) + update);
        } else if (combine == Combine::kMultiply) {
          held = static_cast<T>(static_cast<Wrapping<T>>(held) * update);
        } else if (update != update ||
                   (combine == Combine::kMaximum ? update > held : update < held)) {
          held = update;
        }
      });
    });
  }
};

// indices, factors, table -> the table after each factor has multiplied its place, in order or from
// the last on; and what each place held before its factor. All are float32, float64, int64 or
// uint64.
struct PutFactors {
  bool reverse;

  const char* name() const { return "put_factors"; }
  Attrs Parameters() const { return {{"reverse", reverse}}; }
  Types Infer(TypeSpan inputs) const { return {inputs[2], inputs[1]}; }

  void Reference(const Arrays& arrays) const {
    const Indexing x = Indexing::Of(arrays.input_types[2], arrays.input_types[0].shape);
    VisitWide(x.dtype, [&]<typename T>(T) {
      for (int64_t slab = 0; slab < x.batch * x.outer; ++slab) {
        T* const table = arrays.output<T>(0) + slab * x.size * x.inner;
        std::copy_n(arrays.input<T>(2) + slab * x.size * x.inner, x.size * x.inner, table);
        const int64_t row_indices = x.index_per_element ? x.inner : 1;
        const int64_t* indices = arrays.input<int64_t>(0) + slab / x.outer * x.count * row_indices;
        const T* const factors = arrays.input<T>(1) + slab * x.count * x.inner;
        T* const before = arrays.output<T>(1) + slab * x.count * x.inner;
        for (int64_t turn = 0; turn < x.count; ++turn) {
          const int64_t row = reverse ? x.count - 1 - turn : turn;
          for (int64_t i = 0, at = row * x.inner; i < x.inner; ++i, ++at) {
            T& held = table[Resolve(indices[x.index_per_element ? at : row], x.size) * x.inner + i];
            before[at] = held;
            held = static_cast<T>(static_cast<Wrapping<T>>(held) * factors[at]);
          }
        }
      }
    });
  }
};

// int64 coordinates [..., rank] -> their row-major positions in an array of `shape`
struct FlattenIndices {
  Shape shape;

  const char* name() const { return "flatten_indices"; }
  Attrs Parameters() const { return {{"shape", shape}}; }
  Types Infer(TypeSpan inputs) const {
    return {{kInt64, {inputs[0].shape.begin(), inputs[0].shape.end() - 1}}};
  }

  void Reference(const Arrays& arrays) const { Fill(arrays, 0, arrays.output_types[0].size()); }
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
    const int64_t* next = arrays.input<int64_t>(0) + begin * std::ssize(shape);
    for (int64_t row = begin; row < end; ++row) {
      int64_t position = 0;
      for (const int64_t size : shape) position = position * size + Resolve(*next++, size);
      arrays.output<int64_t>(0)[row] = position;
    }
  }
};

// bool mask -> the flat positions of its first `count` true elements, and zeros if there are fewer
struct FindTrue {
  int64_t count;

  const char* name() const { return "find_true"; }
  Attrs Parameters() const { return {{"count", count}}; }
  Types Infer(TypeSpan /*inputs*/) const { return {{kInt64, {count}}}; }

  void Reference(const Arrays& arrays) const {
    std::fill_n(arrays.output<int64_t>(0), count, 0);
    for (int64_t at = 0, found = 0, size = arrays.input_types[0].size(); at < size && found < count;
         ++at) {
      if (arrays.input<bool>(0)[at]) arrays.output<int64_t>(0)[found++] = at;
    }
  }
};

}  // namespace flatgrad::primitives
