// The debugger on a run that Python has recorded. flatgrad/_recorded.py has the records.
#include "runtime/debug/recorded.h"

#include "api/python/calls.h"
#include "io/files/text.h"

namespace flatgrad::python {
namespace {

using debug::RecordedRun;

template <typename T>
T Field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

std::string Text(nb::handle record, const char* name) {
  return ToText(record.attr(name).attr("encode")("utf-8", "backslashreplace"));
}

ValueIds Ids(nb::handle record, const char* name) {
  const auto ids = Field<std::vector<ValueId>>(record, name);
  return {ids.begin(), ids.end()};
}

RecordedRun::Array ToRecordedArray(nb::handle array) {
  const auto shape = Field<std::vector<int64_t>>(array, "shape");
  const nb::object summary = array.attr("summary");
  return {Text(array, "name"),
          {api::ToDType(ToElementType(Text(array, "dtype"))), {shape.begin(), shape.end()}},
          {Field<double>(summary, "least"), Field<double>(summary, "most"),
           Field<double>(summary, "norm"), Field<int64_t>(summary, "zeros"),
           Field<int64_t>(summary, "non_finite")},
          Field<ValueId>(array, "gradient_of"),
          Field<ValueId>(array, "gradient")};
}

RecordedRun::Call ToRecordedCall(nb::handle call) {
  const nb::object origin = call.attr("origin");
  RecordedRun::Call made{Text(call, "name"),
                         Text(call, "op"),
                         {Text(origin, "module"), Text(origin, "source"), Text(origin, "code")},
                         Ids(call, "inputs"),
                         Ids(call, "outputs"),
                         Field<std::vector<bool>>(call, "carries"),
                         static_cast<ops::Flat>(Field<int>(call, "flat")),
                         Field<bool>(call, "writes_infinity"),
                         Field<bool>(call, "is_judged"),
                         Field<std::vector<int>>(call, "right")};
  for (const nb::handle departure : call.attr("departures")) {
    made.departures.push_back(
        {Field<int>(departure, "input"), Text(departure, "words"), Text(departure, "pattern"),
         Field<std::optional<int64_t>>(departure, "element"), Field<double>(departure, "got"),
         Field<double>(departure, "expected")});
  }
  return made;
}

// A copy, since only the GIL's holder may let go of Python's array.
Tensor ToTensor(nb::handle array) {
  if (array.is_none()) return {};
  return api::Borrowed(ToArray(array, "result"), "array", "result").Clone();
}

debug::Tensors RunAgain(nb::handle run, int call, const std::vector<bool>& gradients,
                        absl::Span<const Tensor> operands) {
  std::vector<std::optional<Array>> copies;  // They may have to be fetched.
  for (const Tensor& operand : operands) {
    copies.push_back(operand ? std::optional(api::WritableArray(operand.Resident().Clone()))
                             : std::nullopt);
  }
  debug::Tensors results;
  OrRefuse(InPython([&] {
    nb::list arrays;
    for (const std::optional<Array>& copy : copies)
      arrays.append(copy ? Exported(*copy) : nb::none());
    for (const nb::handle result : Call(run.attr("run"), call, gradients, arrays)) {
      results.push_back(ToTensor(result));
    }
  }));
  return results;
}

RecordedRun ToRecordedRun(nb::handle run) {
  RecordedRun made{.inputs = Ids(run, "inputs"),
                   .ends = Ids(run, "ends"),
                   .wrt = Ids(run, "wrt"),
                   .is_whole = Field<bool>(run, "is_whole")};
  for (const nb::handle array : run.attr("arrays")) made.arrays.push_back(ToRecordedArray(array));
  for (const nb::handle call : run.attr("calls")) made.calls.push_back(ToRecordedCall(call));
  for (const nb::handle step : run.attr("backward")) {
    made.backward.push_back({Field<int>(step, "call"), Field<bool>(step, "is_sum"),
                             Ids(step, "inputs"), Ids(step, "outputs")});
  }
  // The debugger reads a large array piece by piece, so the latest one is kept.
  made.fetch = [run, latest = kNoValue, fetched = Tensor()](ValueId array) mutable {
    if (array == latest) return fetched;
    OrRefuse(InPython([&] { fetched = ToTensor(Call(run.attr("fetch"), array)); }));
    latest = array;
    return fetched;
  };
  made.run = std::bind_front(RunAgain, run);
  return made;
}

// On one thread, which is the caller's, since the engine keeps its modes for each thread.
nb::tuple CheckRecorded(nb::handle run, nb::handle title, nb::handle page) {
  const RecordedRun recorded = ToRecordedRun(run);
  const std::string heading = ToText(title);
  const std::string path = ToText(page);
  const CheckResult result = ValueOrRaise(WithoutGil([&] {
    return api::Entry([&] {
      CheckResult found = api::OnThreads(1, [&] { return debug::CheckRecorded(recorded); });
      if (!path.empty()) SaveText(found.Html(heading), path);
      return found;
    });
  }));
  return nb::make_tuple(FromText(result.Text()), FromText(result.Json()));
}

}  // namespace

void DefineRecorded(nb::module_& module) { module.def("check_recorded", CheckRecorded); }

}  // namespace flatgrad::python
