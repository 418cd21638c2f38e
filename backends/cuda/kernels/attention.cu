// Attention in bfloat16 on tensor cores, which stores no scores and needs no atomics. A block owns
// 128 rows of one head, 16 for each warp, and walks over the other side's rows a few at a time. The
// rows that it owns are queries for the result and the queries' gradient, and keys for the other
// two.
//
// A warp's matrices are cut into fragments of 16 x 8. Lane l holds the columns 2 (l % 4) and the
// next, first of row l / 4 and then of the row 8 below.

constexpr int kOwnRows = 16 * kThreads / 32;

// One head's rows, each of which starts at a multiple of 16 bytes.
struct HeadRows {
  const BFloat* first;
  Index stride;

  DEVICE float At(Index row, int column) const { return Cast<float>(first[row * stride + column]); }
};

template <int kColumns>
struct Fragments {
  DEVICE static int ColumnOf(int group, int i) { return 8 * group + threadIdx.x % 4 * 2 + i % 2; }

  // Calls visit(element, half, column) for this lane's elements. Half 1 is the lower row.
  template <typename Visit>
  DEVICE void ForEach(const Visit& visit) {
    UNROLL for (int group = 0; group < kColumns / 8; ++group) {
      UNROLL for (int i = 0; i < 4; ++i) visit(at[group][i], i / 2, ColumnOf(group, i));
    }
  }

  float at[kColumns / 8][4] = {};
};

// The left operand of a product, as pairs of bfloat16.
template <int kColumns>
struct Narrow {
  DEVICE explicit Narrow(const Fragments<kColumns>& wide) {
    UNROLL for (int pair = 0; pair < kColumns / 4; ++pair) {
      const float* two = wide.at[pair / 2] + pair % 2 * 2;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(at[pair]) : "f"(two[1]), "f"(two[0]));
    }
  }
  DEVICE Narrow(const HeadRows& rows, Index upper_row, Index count, int depth) {
    UNROLL for (int pair = 0; pair < kColumns / 4; ++pair) {
      const Index row = upper_row + pair % 2 * 8;
      const int column = pair / 2 * 8 + threadIdx.x % 4 * 2;
      at[pair] = row < count && column < depth
                     ? *reinterpret_cast<const unsigned*>(rows.first + (row * rows.stride + column))
                     : 0;
    }
  }

  unsigned at[kColumns / 4];
};

// kRows rows of the other side in shared memory, and the next ones on their way there.
template <int kRows, int kDepth>
struct Passing {
  static constexpr int kPitch =
      kDepth + 8;  // With it, the rows of a fragment lie in different banks.
  static constexpr int kLoads = kRows * kDepth / 8 / kThreads;

  DEVICE void Fetch(const HeadRows& rows, Index first, Index count, int depth) {
    UNROLL for (int load = 0; load < kLoads; ++load) {
      const unsigned at = (load * kThreads + threadIdx.x) * 8;
      const Index row = first + at / kDepth;
      next[load] = {};
      if (row < count && at % kDepth < depth) {
        next[load] = Load<4>(
            reinterpret_cast<const unsigned*>(rows.first + (row * rows.stride + at % kDepth)));
      }
    }
  }
  DEVICE void Put() const {
    UNROLL for (int load = 0; load < kLoads; ++load) {
      const unsigned at = (load * kThreads + threadIdx.x) * 8;
      Store(reinterpret_cast<unsigned*>(shared + at / kDepth * kPitch + at % kDepth), next[load]);
    }
  }

  // sums += left * these rows, or with kTransposed, left * their transpose.
  template <bool kTransposed, int kSteps, int kColumns>
  DEVICE void Multiply(const Narrow<kSteps>& left, Fragments<kColumns>& sums) const {
    const int lane = threadIdx.x % 32;
    UNROLL for (int step = 0; step < kSteps; step += 16) {
      const unsigned* a = left.at + step / 4;
      UNROLL for (int column = 0; column < kColumns; column += 16) {
        // Each eight lanes point to a square of 8 x 8: two along the steps, for each of two
        // fragments.
        const int along = step + lane / 8 % 2 * 8, across = column + lane / 16 * 8;
        const unsigned from =
            __cvta_generic_to_shared(shared + (kTransposed ? (across + lane % 8) * kPitch + along
                                                           : (along + lane % 8) * kPitch + across));
        unsigned b[4];
        // clang-format off
        if constexpr (kTransposed) {
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(from) : "memory");
        } else {
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(from) : "memory");
        }
        UNROLL for (int half = 0; half < 2; ++half) {
          float* c = sums.at[column / 8 + half];
          asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                       "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                       : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                       : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
        }
        // clang-format on
      }
    }
  }

  BFloat* shared;
  Pack<unsigned, 4> next[kLoads];
};

DEVICE float FastExp(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f));
  return y;
}

template <typename Score, typename Hides, typename Fills>
struct Masks {
  Score score;  // (query, key, their product)
  Hides hides;  // (query, key), for both.
  Fills fills;
};
template <typename Score, typename Hides, typename Fills>
DEVICE Masks<Score, Hides, Fills> MasksOf(Score score, Hides hides, Fills fills) {
  return {score, hides, fills};
}

// `depth` is up to kDepth. What is kept for a query is its largest score and the inverse of its
// sum.
template <int kDepth, bool kCausal, typename Rules>
struct FusedAttention {
  static constexpr int kPassing = kDepth > 64 ? 32 : 64;
  using Scores = Fragments<kPassing>;
  using Rows = Passing<kPassing, kDepth>;

  Rules masks;
  Index head, first_row, queries, keys;
  int depth;
  float scale;
  HeadRows q, k, v, upstream;
  const float *kept, *means;  // For the gradients. A mean is that of a query's gains, by weight.

  DEVICE Index OwnRow(int half) const {
    return first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  DEVICE bool Sees(Index query, Index key) const {
    return query < queries && key < keys && !(kCausal && key > query) && !masks.hides(query, key);
  }

  // Calls visit(first, a, b) for the passing rows of two operands.
  template <bool kOwnsKeys, typename Visit>
  DEVICE void Walk(const HeadRows& of_a, const HeadRows& of_b, const Visit& visit) const {
    const Index count = kOwnsKeys ? queries : kCausal ? Least(keys, first_row + kOwnRows) : keys;
    Rows a = {Shared<BFloat>()}, b = {a.shared + kPassing * Rows::kPitch};
    Index first = kOwnsKeys && kCausal ? first_row : 0;
    a.Fetch(of_a, first, count, depth);
    b.Fetch(of_b, first, count, depth);
    for (; first < count; first += kPassing) {
      a.Put();
      b.Put();
      __syncthreads();
      a.Fetch(of_a, first + kPassing, count, depth);
      b.Fetch(of_b, first + kPassing, count, depth);
      visit(first, a, b);
      __syncthreads();
    }
  }

  DEVICE float WeightOf(float product, Index query, Index key) const {
    const Pack<float, 2> terms = Load<2>(kept + 2 * (head * queries + query));
    return FastExp(masks.score(query, key, product) - terms.at[0]) * terms.at[1];
  }
  DEVICE float GradientOf(float weight, float gain, Index query, Index key) const {
    return masks.fills(query, key) ? 0
                                   : ChainOf(gain - means[head * queries + query], weight) * scale;
  }
  DEVICE float Dot(const HeadRows& a, Index i, const HeadRows& b, Index j) const {
    float sum = 0;
    _Pragma("unroll 1") for (int column = 0; column < depth; ++column) sum =
        fma(a.At(i, column), b.At(j, column), sum);
    return sum;
  }

  // Hands the block's rows to finish(at, pack), through shared memory so that a warp writes whole
  // rows. A hidden row that is not finite spoils a sum, though its weight is 0. So such a sum is
  // made again from the rows that are seen: those of `mixed`, by their weights or by those weights'
  // gradients.
  template <bool kOwnsKeys, bool kByGradients, typename Finish>
  DEVICE void Give(Fragments<kDepth>& sums, const HeadRows& mixed, const Finish& finish) const {
    constexpr int kRun = 32, kPitch = kRun + 8;
    const Index count = kOwnsKeys ? keys : queries;
    float* const shared = Shared<float>();
    _Pragma("unroll 1") for (int run = 0; run < depth; run += kRun) {
      sums.ForEach([&](float sum, int half, int column) {
        if (column / kRun * kRun == run)
          shared[(OwnRow(half) - first_row) * kPitch + column % kRun] = sum;
      });
      __syncthreads();
      _Pragma("unroll 1") for (int at = 4 * threadIdx.x; at < kOwnRows * kRun; at += 4 * kThreads) {
        const Index own = first_row + at / kRun;
        const int column = run + at % kRun;
        if (own >= count || column >= depth) continue;
        Pack<float, 4> pack = Load<4>(shared + at / kRun * kPitch + at % kRun);
        if (!isfinite(pack.at[0] + pack.at[1] + pack.at[2] + pack.at[3]))
          pack = SumAgain<kOwnsKeys, kByGradients>(own, mixed, column);
        finish((head * count + own) * depth + column, pack);
      }
      __syncthreads();
    }
  }

  template <bool kOwnsKeys, bool kByGradients>
  DEVICE Pack<float, 4> SumAgain(Index own, const HeadRows& mixed, int column) const {
    Pack<float, 4> sums = {};
    _Pragma("unroll 1") for (Index other = 0; other < (kOwnsKeys ? queries : keys); ++other) {
      const Index query = kOwnsKeys ? other : own, key = kOwnsKeys ? own : other;
      if (!Sees(query, key)) continue;
      float factor = WeightOf(Dot(q, query, k, key), query, key);
      if (kByGradients) factor = GradientOf(factor, Dot(upstream, query, v, key), query, key);
      bool all_lost = true;
      UNROLL for (int j = 0; j < 4; ++j) all_lost &=
          isnan(sums.at[j] += ChainOf(factor, mixed.At(other, column + j)));
      if (all_lost) break;
    }
    return sums;
  }

  template <bool kZeroIfBlind, typename Finish>
  DEVICE void Forward(float* to_keep, const Finish& finish) const {
    const Narrow<kDepth> own(q, OwnRow(0), queries, depth);
    Fragments<kDepth> sums;
    float largest[2] = {-Infinity<float>(), -Infinity<float>()}, base[2] = {}, total[2] = {};
    Walk<false>(k, v, [&](Index first, const Rows& of_k, const Rows& of_v) {
      Scores scores;
      of_k.template Multiply<true>(own, scores);
      const float before[2] = {largest[0], largest[1]};
      scores.ForEach([&](float& score, int half, int column) {
        score = Sees(OwnRow(half), first + column)
                    ? masks.score(OwnRow(half), first + column, score)
                    : -Infinity<float>();
        largest[half] = fmax(largest[half], score);
      });
      float shrink[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        largest[half] = Fold<1, 4>(largest[half], [](float a, float b) { return fmax(a, b); });
        base[half] = largest[half] == -Infinity<float>() ? 0 : largest[half];
        total[half] *= shrink[half] = FastExp(before[half] - base[half]);
      }
      sums.ForEach([&](float& sum, int half, int) { sum *= shrink[half]; });
      scores.ForEach(
          [&](float& score, int half, int) { total[half] += score = FastExp(score - base[half]); });
      of_v.template Multiply<false>(Narrow<kPassing>(scores), sums);
    });
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = SumOf<4>(total[half]);
      total[half] = kZeroIfBlind && sum == 0 ? 0 : 1 / sum;
      if (OwnRow(half) < queries && threadIdx.x % 4 == 0) {
        Store(to_keep + 2 * (head * queries + OwnRow(half)),
              Pack<float, 2>{base[half], total[half]});
      }
    }
    sums.ForEach([&](float& sum, int half, int) { sum *= total[half]; });
    Give<false, false>(sums, v, finish);
  }

  // Turns products into weights, and gains into the gradients of the products.
  template <bool kOwnsKeys>
  DEVICE void Weigh(Index first, Scores& products, Scores& gains) const {
    UNROLL for (int at = 0; at < kPassing / 2; ++at) {
      const Index own = OwnRow(at % 4 / 2), other = first + Scores::ColumnOf(at / 4, at % 4);
      const Index query = kOwnsKeys ? other : own, key = kOwnsKeys ? own : other;
      float &product = products.at[at / 4][at % 4], &gain = gains.at[at / 4][at % 4];
      // Rows past the last read the last one's terms, so that no load waits behind a branch.
      const Index near_query = Least(query, queries - 1), near_key = Least(key, keys - 1);
      const float weight = WeightOf(product, near_query, near_key);
      const float gradient = GradientOf(weight, gain, near_query, near_key);
      const bool sees = Sees(query, key);
      product = sees ? weight : 0;
      gain = sees ? gradient : 0;
    }
  }

  template <typename Finish>
  DEVICE void QueriesBp(const Finish& finish) const {
    const Narrow<kDepth> own_q(q, OwnRow(0), queries, depth),
        own_upstream(upstream, OwnRow(0), queries, depth);
    Fragments<kDepth> sums;
    Walk<false>(k, v, [&](Index first, const Rows& of_k, const Rows& of_v) {
      Scores products, gains;
      of_k.template Multiply<true>(own_q, products);
      of_v.template Multiply<true>(own_upstream, gains);
      Weigh<false>(first, products, gains);
      of_k.template Multiply<false>(Narrow<kPassing>(gains), sums);
    });
    Give<false, true>(sums, k, finish);
  }

  template <typename Finish>
  DEVICE void KeysBp(float* d_values, const Finish& finish) const {
    const Narrow<kDepth> own_k(k, OwnRow(0), keys, depth), own_v(v, OwnRow(0), keys, depth);
    Fragments<kDepth> of_keys, of_values;
    Walk<true>(q, upstream, [&](Index first, const Rows& of_q, const Rows& of_upstream) {
      Scores products, gains;
      of_q.template Multiply<true>(own_k, products);
      of_upstream.template Multiply<true>(own_v, gains);
      Weigh<true>(first, products, gains);
      of_upstream.template Multiply<false>(Narrow<kPassing>(products), of_values);
      of_q.template Multiply<false>(Narrow<kPassing>(gains), of_keys);
    });
    Give<true, true>(of_keys, q, finish);
    Give<true, false>(of_values, upstream,
                      [&](Index at, const Pack<float, 4>& pack) { Store(d_values + at, pack); });
  }
};
