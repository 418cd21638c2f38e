// Softmax, cross-entropy and norms. kLanes threads share a row, and read it once for each pass over
// it: all but the first find it in the cache. Results go to finish(at, pack).

template <typename T, int kLanes, int kWidth>
struct Row {
  using Values = Pack<T, kWidth>;

  // A row past the last is empty, since its threads must still take part in each Fold.
  DEVICE Row(Index block, Index rows, Index all_columns)
      : index(block * (kThreads / kLanes) + threadIdx.x / kLanes),
        columns(index < rows ? all_columns : 0),
        first(index * columns) {}

  DEVICE bool Leads() const { return columns > 0 && threadIdx.x % kLanes == 0; }

  // Calls visit(column) for this thread's packs.
  template <typename Visit>
  DEVICE void ForEachPack(const Visit& visit) const {
    _Pragma("unroll 2") for (Index at = threadIdx.x % kLanes * kWidth; at < columns;
                             at += kLanes * kWidth) visit(at);
  }
  template <typename Visit>
  DEVICE void ForEach(const T* x, const Visit& visit) const {
    ForEachPack([&](Index at) {
      const Values values = Load<kWidth>(x + first + at);
      UNROLL for (int j = 0; j < kWidth; ++j) visit(values.at[j]);
    });
  }

  // The softmax is exp(x - largest) / sum.
  DEVICE void SoftmaxTerms(const T* x, T& largest, T& sum) const {
    largest = -Infinity<T>();
    ForEach(x, [&](T value) { largest = fmax(largest, value); });
    largest = Fold<1, kLanes>(largest, [](T a, T b) { return fmax(a, b); });
    sum = 0;
    ForEach(x, [&](T value) { sum += exp(value - largest); });
    sum = SumOf<kLanes>(sum);
  }

  template <bool kLogarithm, typename Finish>
  DEVICE void Softmax(const T* x, const Finish& finish) const {
    T largest, sum;
    SoftmaxTerms(x, largest, sum);
    const T term = kLogarithm ? log(sum) : 1 / sum;
    ForEachPack([&](Index at) {
      Values y = Load<kWidth>(x + first + at);
      UNROLL for (T& value : y.at) value =
          kLogarithm ? value - largest - term : exp(value - largest) * term;
      finish(first + at, y);
    });
  }

  // The softmax of score(column, x), but 0 wherever hides(column).
  template <bool kZeroIfBlind, typename Score, typename Hides, typename Finish>
  DEVICE void AttentionWeights(const T* x, const Score& score, const Hides& hides,
                               const Finish& finish) const {
    const auto read = [&](Index at) {
      Values scores = Load<kWidth>(x + first + at);
      UNROLL for (int j = 0; j < kWidth; ++j) scores.at[j] =
          hides(at + j) ? -Infinity<T>() : score(at + j, scores.at[j]);
      return scores;
    };
    T largest = -Infinity<T>(), sum = 0;
    ForEachPack([&](Index at) {
      const Values scores = read(at);
      UNROLL for (const T each : scores.at) largest = fmax(largest, each);
    });
    largest = Fold<1, kLanes>(largest, [](T a, T b) { return fmax(a, b); });
    if (largest == -Infinity<T>()) largest = 0;
    ForEachPack([&](Index at) {
      const Values scores = read(at);
      UNROLL for (const T each : scores.at) sum += exp(each - largest);
    });
    sum = SumOf<kLanes>(sum);
    const T factor = kZeroIfBlind && sum == 0 ? 0 : 1 / sum;
    ForEachPack([&](Index at) {
      Values y = read(at);
      UNROLL for (int j = 0; j < kWidth; ++j) y.at[j] =
          hides(at + j) ? 0 : exp(y.at[j] - largest) * factor;
      finish(first + at, y);
    });
  }

  template <bool kLogarithm, typename Finish>
  DEVICE void SoftmaxBp(const T* ys, const T* upstreams, const Finish& finish) const {
    T sum = 0;
    ForEachPack([&](Index at) {
      const Values y = Load<kWidth>(ys + first + at), d = Load<kWidth>(upstreams + first + at);
      UNROLL for (int j = 0; j < kWidth; ++j) sum +=
          kLogarithm ? d.at[j] : ChainOf(d.at[j], y.at[j]);
    });
    sum = SumOf<kLanes>(sum);
    ForEachPack([&](Index at) {
      const Values y = Load<kWidth>(ys + first + at);
      Values d = Load<kWidth>(upstreams + first + at);
      UNROLL for (int j = 0; j < kWidth; ++j) {
        d.at[j] =
            kLogarithm ? d.at[j] - ChainOf(sum, exp(y.at[j])) : ChainOf(d.at[j] - sum, y.at[j]);
      }
      finish(first + at, d);
    });
  }

  template <typename Finish>
  DEVICE void CrossEntropy(const T* x, const Int64* labels, T* kept, const Finish& finish) const {
    T largest, sum;
    SoftmaxTerms(x, largest, sum);
    if (!Leads()) return;
    Store(kept + 2 * index, Pack<T, 2>{largest, 1 / sum});
    const Int64 label = labels[index];
    finish(index,
           Pack<T, 1>{label >= 0 && label < columns ? log(sum) - (x[first + label] - largest) : 0});
  }

  template <typename Finish>
  DEVICE void CrossEntropyBp(const T* x, const Int64* labels, const T* kept, const T* upstreams,
                             const Finish& finish) const {
    if (columns == 0) return;
    const Int64 label = labels[index];
    const T upstream = label >= 0 && label < columns ? upstreams[index] : 0;
    const T largest = kept[2 * index], factor = kept[2 * index + 1];
    ForEachPack([&](Index at) {
      Values d = Load<kWidth>(x + first + at);
      UNROLL for (int j = 0; j < kWidth; ++j) {
        d.at[j] = ChainOf(upstream, exp(d.at[j] - largest) * factor - (at + j == label ? 1 : 0));
      }
      finish(first + at, d);
    });
  }

  // `scale` and `bias` are both there, or both null.
  template <bool kCentred, typename Finish>
  DEVICE void Norm(const T* x, const T* scale, const T* bias, double epsilon, T* moments,
                   const Finish& finish) const {
    double mean = 0, squares = 0;
    if constexpr (kCentred) {
      ForEach(x, [&](T value) { mean += value; });
      mean = SumOf<kLanes>(mean) / columns;
    }
    ForEach(x, [&](T value) { squares = fma(value - mean, value - mean, squares); });
    const T inverse = rsqrt(SumOf<kLanes>(squares) / columns + epsilon);
    const T high = mean, low = mean - high;
    if (Leads())
      moments[3 * index] = high, moments[3 * index + 1] = low, moments[3 * index + 2] = inverse;
    ForEachPack([&](Index at) {
      Values y = Load<kWidth>(x + first + at);
      UNROLL for (T& value : y.at) value = (value - high - low) * inverse;
      if (scale != nullptr) {
        const Values gain = Load<kWidth>(scale + at), shift = Load<kWidth>(bias + at);
        UNROLL for (int j = 0; j < kWidth; ++j) y.at[j] = fma(y.at[j], gain.at[j], shift.at[j]);
      }
      finish(first + at, y);
    });
  }

  // With n the normalised row and g its gradient, dx = (g - mean(g) - n mean(g n)) / deviation.
  template <bool kCentred, typename Finish>
  DEVICE void NormBp(const T* x, const T* moments, const T* upstreams, const T* scale,
                     const Finish& finish) const {
    T high = 0, low = 0, inverse = 0;
    if (columns > 0)
      high = moments[3 * index], low = moments[3 * index + 1], inverse = moments[3 * index + 2];
    const auto read = [&](Index at, Values& n, Values& g) {
      n = Load<kWidth>(x + first + at);
      g = Load<kWidth>(upstreams + first + at);
      UNROLL for (T& value : n.at) value = (value - high - low) * inverse;
      if (scale == nullptr) return;
      const Values gain = Load<kWidth>(scale + at);
      UNROLL for (int j = 0; j < kWidth; ++j) g.at[j] = ChainOf(g.at[j], gain.at[j]);
    };
    T mean_g = 0, mean_gn = 0;
    ForEachPack([&](Index at) {
      Values n, g;
      read(at, n, g);
      UNROLL for (int j = 0; j < kWidth; ++j) mean_g += g.at[j],
          mean_gn += ChainOf(g.at[j], n.at[j]);
    });
    mean_g = kCentred ? SumOf<kLanes>(mean_g) / columns : 0;
    mean_gn = SumOf<kLanes>(mean_gn) / columns;
    ForEachPack([&](Index at) {
      Values n, g;
      read(at, n, g);
      UNROLL for (int j = 0; j < kWidth; ++j) {
        g.at[j] = ChainOf(g.at[j] - mean_g - ChainOf(mean_gn, n.at[j]), inverse);
      }
      finish(first + at, g);
    });
  }

  Index index, columns, first;
};
