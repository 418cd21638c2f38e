// Windows that slide over images, as ops/primitives/window.h defines them: pooling, and the
// convolutions that cuDNN is not asked for. Pixels and taps count row-major within one image.

struct WindowAxis {
  Divisor input, output, kernel, stride, dilation;
  Index pad;
};

template <int kRank>
struct Window {
  WindowAxis axes[kRank];

  // The pixel that a tap of a pixel meets on the other side, or -1.
  template <bool kFromOutput>
  DEVICE Index Across(Index pixel, Index tap) const {
    Index found = 0;
    Index size = 1;
    bool exists = true;
    UNROLL for (int which = kRank - 1; which >= 0; --which) {
      const WindowAxis& axis = axes[which];
      const Index here = which == 0 ? pixel : (kFromOutput ? axis.output : axis.input).Peel(pixel);
      const Index shift =
          (which == 0 ? tap : axis.kernel.Peel(tap)) * axis.dilation.value - axis.pad;
      const Index limit = (kFromOutput ? axis.input : axis.output).value;
      Index there = kFromOutput ? here * axis.stride.value + shift : here - shift;
      exists &= there >= 0;
      if (!kFromOutput) exists &= axis.stride.Peel(there = Most<Index>(there, 0)) == 0;
      exists &= there < limit;
      found += (exists ? there : 0) * size;
      size *= limit;
    }
    return exists ? found : -1;
  }

  // Calls visit(tap, pixel) for all such pairs, in the order of those pixels.
  template <bool kFromOutput, typename Visit>
  DEVICE void ForEachAcross(Index pixel, const Visit& visit) const {
    Index here[kRank];
    UNROLL for (int which = kRank - 1; which > 0; --which) {
      here[which] = (kFromOutput ? axes[which].output : axes[which].input).Peel(pixel);
    }
    here[0] = pixel;
    Walk<kFromOutput, 0>(here, 0, 0, visit);
  }

  template <bool kFromOutput, int kWhich, typename Visit>
  DEVICE void Walk(const Index (&here)[kRank], Index tap, Index pixel, const Visit& visit) const {
    if constexpr (kWhich == kRank) {
      visit(tap, pixel);
    } else {
      const WindowAxis& axis = axes[kWhich];
      // The i in [0, count) for which first + i * step lies in [0, limit).
      const Divisor& step = kFromOutput ? axis.dilation : axis.stride;
      const Index last_tap = axis.kernel.value - 1;
      const Index first = kFromOutput ? here[kWhich] * axis.stride.value - axis.pad
                                      : last_tap * axis.dilation.value - here[kWhich] - axis.pad;
      const Index limit = kFromOutput ? axis.input.value : last_tap * axis.dilation.value + 1;
      const auto steps_to = [&](Index bound) {
        return step.Into(Most<Index>(bound - first, 0) + step.value - 1);
      };
      const Index end = Least(steps_to(limit), (kFromOutput ? axis.kernel : axis.output).value);
      for (Index i = steps_to(0); i < end; ++i) {
        Index at = first + i * step.value;
        if (!kFromOutput && axis.dilation.Peel(at) != 0) continue;
        Walk<kFromOutput, kWhich + 1>(
            here, tap * axis.kernel.value + (kFromOutput ? i : last_tap - at),
            kFromOutput ? pixel * axis.input.value + at : pixel * axis.output.value + i, visit);
      }
    }
  }
};

// Dense images. Filters are such images too, whose pixels are their taps.
template <bool kChannelsFirst>
struct Images {
  Divisor channels, pixels;

  DEVICE Index At(Index image, Index pixel, Index channel) const {
    return kChannelsFirst ? (image * channels.value + channel) * pixels.value + pixel
                          : (image * pixels.value + pixel) * channels.value + channel;
  }
  // Leaves the image in `at`.
  DEVICE void Split(Index& at, Index& pixel, Index& channel) const {
    if (kChannelsFirst) pixel = pixels.Peel(at);
    channel = channels.Peel(at);
    if (!kChannelsFirst) pixel = pixels.Peel(at);
  }
};

// Each gives the element `at` of its result; see ops/primitives/pooling.h.
template <int kRank, bool kChannelsFirst>
struct Pooling {
  Window<kRank> window;
  Images<kChannelsFirst> x, y;

  template <typename T, typename Winner>
  DEVICE T Max(Index at, const T* from, Winner* winners) const {
    Index image = at, pixel, channel, winner = -1;
    y.Split(image, pixel, channel);
    T most = -Infinity<T>();
    window.template ForEachAcross<true>(pixel, [&](Index, Index input) {
      const T value = from[x.At(image, input, channel)];
      if (winner < 0 || value > most || value != value) most = value, winner = input;
    });
    if (winners != nullptr) winners[at] = winner;
    return most;
  }

  template <typename T, typename Winner>
  DEVICE T Pick(Index at, const T* from, const Winner* winners) const {
    Index image = at, pixel, channel;
    y.Split(image, pixel, channel);
    return winners[at] < 0 ? 0 : from[x.At(image, winners[at], channel)];
  }

  // The sum over a window, or its transpose. With winners, only of those that chose this pixel.
  template <bool kFromOutput, typename T, typename Winner>
  DEVICE T Sum(Index at, const T* from, const Winner* winners) const {
    Index image = at, pixel, channel;
    (kFromOutput ? y : x).Split(image, pixel, channel);
    T sum = 0;
    window.template ForEachAcross<kFromOutput>(pixel, [&](Index, Index other) {
      const Index there = (kFromOutput ? x : y).At(image, other, channel);
      if (winners == nullptr || winners[there] == pixel) sum += from[there];
    });
    return sum;
  }
};

// The forward pass goes from y's side, and the input's gradient from x's. For both, `near` are the
// channels of that side within a group, and `far` those of the other, which are summed.
template <int kRank, bool kChannelsFirst>
struct Convolution {
  Window<kRank> window;
  Images<kChannelsFirst> x, y, w;
  Divisor filters;  // Of a group.

  template <bool kForward>
  DEVICE Index Weight(Index group, Index near, Index far, Index tap) const {
    return w.At(group * filters.value + (kForward ? near : far), tap, kForward ? far : near);
  }
  template <bool kForward>
  DEVICE const Divisor& NearChannels() const {
    return kForward ? filters : w.channels;
  }

  // One element, for groups of so few channels that a tile would be mostly empty.
  template <bool kForward, typename T, typename Stored>
  DEVICE T Direct(Index at, const Stored* images, const Stored* weights) const {
    Index pixel, group;
    (kForward ? y : x).Split(at, pixel, group);
    const Index near = NearChannels<kForward>().Peel(group);
    const Index count = NearChannels<!kForward>().value;
    T sum = 0;
    for (Index far = 0; far < count; ++far) {
      window.template ForEachAcross<kForward>(pixel, [&](Index tap, Index other) {
        sum = MultiplyAdd(Cast<T>(images[(kForward ? x : y).At(at, other, group * count + far)]),
                          Cast<T>(weights[Weight<kForward>(group, near, far, tap)]), sum);
      });
    }
    return sum;
  }

  // What a tap meets. `spot` counts the pixels of all images, and `term` the taps of all channels.
  template <bool kForward, typename Stored>
  DEVICE Pack<Stored, 1> Patch(const Stored* images, Index group, Index spot, Index term) const {
    const Index tap = w.pixels.Peel(term);
    const Index other = window.template Across<kForward>((kForward ? y : x).pixels.Peel(spot), tap);
    if (other < 0) return {};
    return {
        images[(kForward ? x : y).At(spot, other, group * NearChannels<!kForward>().value + term)]};
  }
  template <bool kForward>
  DEVICE Index NearAt(Index group, Index near, Index spot) const {
    const Index pixel = (kForward ? y : x).pixels.Peel(spot);
    return (kForward ? y : x).At(spot, pixel, group * NearChannels<kForward>().value + near);
  }

  // The operands of a tile whose rows are near channels and whose columns are spots.
  template <bool kForward, typename Stored>
  DEVICE auto Filters(const Stored* weights, Index group) const {
    return OperandOf<true, 1>([=, this](Index near, Index term) {
      const Index tap = w.pixels.Peel(term);
      return Load<1>(weights + Weight<kForward>(group, near, term, tap));
    });
  }
  template <bool kForward, typename Stored>
  DEVICE auto Patches(const Stored* images, Index group) const {
    return OperandOf<false, 1>(
        [=, this](Index spot, Index term) { return Patch<kForward>(images, group, spot, term); });
  }

  // Those of the weights' gradient, whose rows are filters and whose columns are terms.
  template <typename Stored>
  DEVICE auto Upstream(const Stored* images, Index group) const {
    return OperandOf<true, 1>([=, this](Index filter, Index spot) {
      return Load<1>(images + NearAt<true>(group, filter, spot));
    });
  }
  template <typename Stored>
  DEVICE auto Terms(const Stored* images, Index group) const {
    return OperandOf<true, 1>(
        [=, this](Index term, Index spot) { return Patch<true>(images, group, spot, term); });
  }
  DEVICE Index WeightAt(Index group, Index filter, Index term) const {
    const Index tap = w.pixels.Peel(term);
    return Weight<true>(group, filter, term, tap);
  }
};
