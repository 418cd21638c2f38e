// A branch or a loop as one primitive, which runs on the host, with a partner for every order.
// Internal.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/brief_mutex.h"
#include "runtime/execute/flow/machine.h"

namespace flatgrad::runtime {

// Any number of threads may run one at once. It lives as long as some plan uses it.
class Procedure : public std::enable_shared_from_this<Procedure> {
 public:
  // What Apply is told of the results' types.
  struct Results {
    size_t count;
    // Without them, the procedure is a stage of its own, whose guard is the table of the types.
    std::optional<Types> types;
    std::function<TensorType(size_t index)> type_of_null;  // For a result that Run leaves null.
  };

  // The routines hold each operand that has a tensor in `constants`, so a run is not given it.
  Procedure(const char* name, std::vector<std::unique_ptr<Routine>> routines,
            absl::Span<const Tensor> constants);
  virtual ~Procedure() = default;

  Routine& routine(size_t index) const { return *routines_[index]; }

  // Adds it to a program, and to the tracer's tape.
  ops::Exprs Apply(ProgramBuilder& builder, ops::ExprSpan operands, const Results& results) const;

 private:
  struct Launch;

  // A result that is not `wanted` may be null.
  virtual Vars Run(Machine& machine, VarSpan operands, const Mask& wanted) const = 0;
  virtual Vars RunPartner(Machine& machine, VarSpan operands, VarSpan upstreams,
                          const Mask& wanted) const;

  // `counts` has the number of operands of each lower order; its size is the order.
  Vars RunAtOrder(Machine& machine, IntSpan counts, VarSpan operands, const Mask& wanted) const;
  Vars Differentiate(Machine& machine, IntSpan counts, VarSpan operands, VarSpan upstreams,
                     const Mask& wanted) const;
  ops::Exprs Record(ProgramBuilder& builder, ops::ExprSpan operands, const Ints& counts,
                    ops::Exprs results) const;
  ops::Exprs ApplyPartner(ProgramBuilder& builder, const ops::Backward& backward, Ints counts,
                          size_t result_count) const;
  Launch LaunchOf(ops::ExprSpan operands, Types types, Ints counts) const;
  void OnMachine(const ops::RunControl& control, absl::FunctionRef<void(Machine&)> work) const;

  const char* const name_;
  const int64_t serial_;  // Unlike its address, never another procedure's.
  const std::vector<std::unique_ptr<Routine>> routines_;
  Mask bound_;  // The operands that the routines hold.
  mutable BriefMutex mutex_;
  mutable std::vector<std::unique_ptr<Machine>> idle_;
};

// Lets all plans of a graph share a procedure, and so the plans of its routines.
class Procedures {
 public:
  using Make = absl::FunctionRef<std::shared_ptr<const Procedure>()>;

  // `key` and `constants` together say all that `make` builds.
  std::shared_ptr<const Procedure> Intern(std::string key, absl::Span<const Tensor> constants,
                                          Make make);

 private:
  BriefMutex mutex_;
  std::map<std::string, std::weak_ptr<const Procedure>> known_;
  size_t next_sweep_ = 0;  // Expired entries are removed when there are this many in all.
};

}  // namespace flatgrad::runtime
