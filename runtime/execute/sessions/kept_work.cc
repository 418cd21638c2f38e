#include "runtime/execute/sessions/kept_work.h"

#include <algorithm>

namespace flatgrad::runtime {
namespace {

constexpr size_t kMaxEntries = 16;
// The default of an input may be a caller's array, which is therefore copied. A graph with more
// than this in those is not kept.
constexpr int64_t kMaxBytesOfDefaults = 1 << 20;

bool HasDefault(const Leaf& leaf) { return leaf.kind == LeafKind::kInput && leaf.data; }

bool IsSameLeaf(const Leaf& a, const Leaf& b) {
  return a.kind == b.kind && a.value == b.value && a.dtype == b.dtype && a.shape == b.shape &&
         a.data.Identical(b.data);
}

bool IsSameNode(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs && a.outputs == b.outputs && a.attrs == b.attrs;
}

// NOLINTNEXTLINE(misc-no-recursion): functions have no functions.
bool IsSameGraph(const Graph& a, const Graph& b) {
  if (a.value_count() != b.value_count() || a.custom_ops != b.custom_ops) return false;
  for (ValueId value = 0; value < a.value_count(); ++value) {
    if (a.NameOf(value) != b.NameOf(value)) return false;
  }
  return a.name == b.name && a.outputs == b.outputs &&
         std::ranges::equal(a.nodes, b.nodes, IsSameNode) &&
         std::ranges::equal(a.leaves, b.leaves, IsSameLeaf) &&
         std::ranges::equal(a.functions, b.functions, IsSameGraph);
}

}  // namespace

std::shared_ptr<const void> KeptWork::Recall(const Graph& graph, const std::string& question,
                                             Evaluator::Maker make) {
  int64_t bytes_of_defaults = 0;
  for (const Leaf& leaf : graph.leaves)
    bytes_of_defaults += HasDefault(leaf) ? leaf.data.bytes() : 0;
  if (bytes_of_defaults > kMaxBytesOfDefaults) return make(Unowned(graph));

  // Comparing, making and freeing all happen without the lock.
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<const Entry>> known = latest_first_;
  lock.unlock();
  const auto found = std::ranges::find_if(known, [&](const std::shared_ptr<const Entry>& entry) {
    return entry->question == question && IsSameGraph(*entry->graph, graph);
  });
  std::shared_ptr<const Entry> entry = found != known.end() ? *found : nullptr;
  if (entry == nullptr) {
    const auto own = std::make_shared<Graph>(graph);
    own->metadata.clear();  // It may hold a whole tokenizer.
    for (Leaf& leaf : own->leaves) {
      if (HasDefault(leaf)) leaf.data = leaf.data.Clone();
    }
    entry = std::make_shared<Entry>(Entry{question, own, make(own)});
  }
  std::shared_ptr<const Entry> oldest;
  const std::lock_guard relock(mutex_);
  std::erase(latest_first_, entry);
  latest_first_.insert(latest_first_.begin(), entry);
  if (latest_first_.size() > kMaxEntries) {
    oldest = std::move(latest_first_.back());
    latest_first_.pop_back();
  }
  return entry->made;
}

}  // namespace flatgrad::runtime
