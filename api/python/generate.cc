// Text from a language model, in flatgrad._native.
#include "api/python/calls.h"
#include "api/python/interludes.h"

namespace flatgrad::python {
namespace {

// `prompt` is a str, or else a list of roles and contents in turn. The result is JSON.
nb::str GenerateText(const Model& model, nb::handle prompt, const nb::dict& options,
                     const std::optional<nb::callable>& on_text) {
  const Options settings = ToOptions(options);
  const bool is_chat = nb::isinstance<nb::list>(prompt);
  const Strings texts = is_chat ? ToTexts(nb::cast<nb::list>(prompt)) : Strings{ToText(prompt)};
  std::vector<Message> messages;
  for (size_t index = 0; index + 1 < texts.size(); index += 2) {
    messages.push_back({texts[index], texts[index + 1]});
  }
  Interludes python;
  const auto take = [&](absl::string_view text) {
    const bool calls = on_text && !text.empty();
    if (!calls && !python.IsDue()) return true;
    bool goes_on = false;
    python.Take([&] { goes_on = !calls || nb::cast<bool>(Call(*on_text, FromText(text))); });
    return goes_on;
  };
  absl::StatusOr<Generation> outcome = Working([&] {
    return is_chat ? Chat(model, messages, settings, take)
                   : Generate(model, texts[0], settings, take);
  });
  python.RaiseAnyFailure();
  Warn(outcome.ok() ? outcome->warnings : model.TakeWarnings());
  return FromText(ValueOrRaise(std::move(outcome)).json);
}

}  // namespace

void DefineGenerating(nb::module_& module) {
  module.def("generate", GenerateText, nb::arg("model"), nb::arg("prompt"), nb::arg("options"),
             nb::arg("on_text").none());
}

}  // namespace flatgrad::python
