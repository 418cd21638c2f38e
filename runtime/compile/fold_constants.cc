#include "runtime/compile/fold_constants.h"

#include <xxhash.h>

#include "absl/strings/str_cat.h"

namespace flatgrad::runtime {

struct ConstantCache::Entry {
  Tensor value;
  std::shared_ptr<const std::vector<Tensor>> sources;
};

namespace {

using Key = ConstantCache::Key;

// A stored tensor up to this size is known by its contents, since an op may make it anew for each
// plan. A larger one is known by its address.
constexpr int64_t kMaxDigestedBytes = 4096;

Key Digest(const std::string& text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return {hash.high64, hash.low64};
}

class Keys {
 public:
  explicit Keys(const Program& program) : program_(program) {}

  // The line's operands must have been added.
  void Add(const Program::Line& line) {
    const ops::Instruction& instruction = line.instruction;
    std::string text = absl::StrCat(static_cast<int>(instruction.form), " ", instruction.code,
                                    ToString(instruction.ints));
    if (const auto& primitive = instruction.primitive) {
      absl::StrAppend(&text, primitive->kind().name(), " ", primitive->name(), " ",
                      primitive->Parameters().ToString());
    }
    for (const Id input : instruction.inputs) {
      const Program::Value& value = program_.values[input];
      const Key key = Of(value.root);
      absl::StrAppend(&text, ";", key.first, " ", key.second, ToString(value.type),
                      ToString(value.strides), value.offset);
    }
    for (const Id result : line.results()) {
      absl::StrAppend(&text, ">", ToString(program_.values[result].type));
      keys_[result] = Digest(text);
    }
  }

  Key Of(Id root) const {
    if (program_.FormOf(root) != Form::kConstant) return keys_.at(root);
    const Tensor& tensor = program_.ConstantOf(root);
    if (tensor.bytes() > kMaxDigestedBytes) return {0, reinterpret_cast<uintptr_t>(tensor.data())};
    return Digest({tensor.data<char>(), static_cast<size_t>(tensor.bytes())});
  }

 private:
  const Program& program_;
  absl::flat_hash_map<Id, Key> keys_;
};

}  // namespace

Tensor ConstantCache::Find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  const std::shared_ptr<const Entry> entry =
      found == entries_.end() ? nullptr : found->second.lock();
  return entry ? Tensor::Borrow(entry->value.type(), entry->value.data(), entry) : Tensor();
}

Tensor ConstantCache::Add(const Key& key, Tensor value,
                          std::shared_ptr<const std::vector<Tensor>> sources) {
  const auto entry = std::make_shared<const Entry>(Entry{std::move(value), std::move(sources)});
  const std::lock_guard lock(mutex_);
  if (entries_.size() >= next_sweep_) {
    absl::erase_if(entries_, [](const auto& item) { return item.second.expired(); });
    next_sweep_ = 2 * entries_.size() + 16;
  }
  entries_[key] = entry;
  return Tensor::Borrow(entry->value.type(), entry->value.data(), entry);
}

KnownValues FoldConstants(const Program& program, absl::Span<const Id> outputs,
                          ConstantCache& cache,
                          absl::FunctionRef<std::vector<Tensor>(absl::Span<const Id>)> evaluate) {
  const Liveness live = FindLive(program, outputs, {});
  Keys keys(program);
  KnownValues known;
  std::vector<Id> missing;
  for (const int index : live.lines) {
    const Program::Line& line = program.lines[index];
    if (program.values[line.first_result].constant) {
      keys.Add(line);
      continue;
    }
    for (const Id input : line.instruction.inputs) {
      const Id root = program.values[input].root;
      if (!program.values[root].constant || !live.computed[root] || known.contains(root)) continue;
      known[root] = cache.Find(keys.Of(root));
      if (!known[root]) missing.push_back(root);
    }
  }
  if (missing.empty()) return known;
  const auto sources = std::make_shared<const std::vector<Tensor>>(program.constants);
  std::vector<Tensor> values = evaluate(missing);
  for (size_t i = 0; i < missing.size(); ++i) {
    known[missing[i]] = cache.Add(keys.Of(missing[i]), std::move(values[i]), sources);
  }
  return known;
}

}  // namespace flatgrad::runtime
