#include "backends/cuda/code/launch_code.h"

#include <algorithm>
#include <bit>
#include <map>

#include "absl/strings/substitute.h"

namespace flatgrad::cuda {
namespace {

// The words start with the count of pieces. Then each has two: the end of its blocks, and where its
// own words lie, which function it calls, and whether another follows it.
constexpr int kFunctionShift = 16;
constexpr uint32_t kIsFollowed = 1U << 31;
constexpr char kDispatch[] = R"(
const unsigned* entry = words.at + 2;
for (unsigned count = words.at[0]; count > 1;) {
  const unsigned half = count / 2;
  const bool later = entry[2 * half - 2] <= blockIdx.x;
  entry += later ? 2 * half : 0;
  count = later ? count - half : half;
}
const Index block = blockIdx.x - (entry == words.at + 2 ? 0 : entry[-2]);
for (;; entry += 2) {
  const unsigned* w = words.at + (entry[1] & 0xffff);
  switch (entry[1] >> 16 & 0x7fff) {
$0  }
  if ($1) break;
  __syncthreads();
}
)";

// Files first and in their order, and then functions in an order that their pieces do not change.
Definitions NeedsOf(absl::Span<const Sequence> sequences, std::map<std::string, int>& functions) {
  std::map<std::pair<size_t, std::string>, std::shared_ptr<const Definition>> needs;
  for (const Sequence& sequence : sequences) {
    for (const Piece* piece : sequence) {
      functions[piece->function()];
      for (size_t index = 0; index < piece->needs.size(); ++index) {
        const auto& need = piece->needs[index];
        needs[{index + 1 == piece->needs.size() ? SIZE_MAX : index, need->fingerprint}] = need;
      }
    }
  }
  Definitions all;
  for (auto& [key, need] : needs) all.push_back(std::move(need));
  return all;
}

}  // namespace

KernelCall WriteLaunch(absl::Span<const Sequence> sequences, KernelSource& source) {
  std::map<std::string, int> functions;
  source.needs = NeedsOf(sequences, functions);
  std::string cases;
  int next = 0;
  for (auto& [name, number] : functions) {
    absl::SubstituteAndAppend(&cases, "    case $0: $1(w, block); break;\n", number = next++, name);
  }

  size_t count = 0;
  for (const Sequence& sequence : sequences) count += sequence.size();
  KernelCall call;
  if (count > 1) call.words.assign(2 + kWordsForEachPiece * count, count);
  size_t entry = 2;
  for (const Sequence& sequence : sequences) {
    call.blocks += sequence.front()->blocks;
    for (const Piece* piece : sequence) {
      const auto first = static_cast<int>(call.words.size());
      if (count > 1) {
        call.words[entry++] = call.blocks;
        call.words[entry++] = first | functions[piece->function()] << kFunctionShift |
                              (piece == sequence.back() ? 0 : kIsFollowed);
      }
      call.words.insert(call.words.end(), piece->words.begin(), piece->words.end());
      for (const Touch& touch : piece->touches) call.touches.emplace_back(touch).word += first;
      call.shared_bytes = std::max(call.shared_bytes, piece->shared_bytes);
    }
  }
  call.words.resize(std::bit_ceil(std::max<size_t>(call.words.size(), count > 1 ? 256 : 2)));
  source.signature_and_body = absl::Substitute(
      "(const __grid_constant__ Words<$0> words) {$1}\n", call.words.size(),
      count == 1 ? absl::StrCat(functions.begin()->first, "(words.at, blockIdx.x);")
                 : absl::Substitute(kDispatch, cases,
                                    count == sequences.size() ? "true" : "entry[1] >> 31 == 0"));
  return call;
}

}  // namespace flatgrad::cuda
