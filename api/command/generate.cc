// `flatgrad generate`.
#include "api/command/verb_job.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "io/files/text.h"

namespace flatgrad::api {
namespace {

// A file that is too long is read only far enough to show that.
std::string PromptIn(const std::string& path) {
  return ReadText(InputFile::Open(path == "-" ? "/dev/stdin" : path), "", "Save it as UTF-8.",
                  Prompt::kMostBytes);
}

}  // namespace

void GenerateText(const Invocation& invocation, const TextCallback& print) {
  const bool has_file = invocation.options.contains("prompt_file");
  Require(has_file || invocation.options.contains("prompt"),
          "generate needs --prompt or --prompt-file.");
  VerbJob job(invocation);
  const runtime::GenerateOptions& options = job.settings.generate;
  const std::string& path = options.prompt_file;
  const std::string text = has_file ? About(path, [&] { return PromptIn(path); }) : options.prompt;
  const bool streams = !job.settings.command.json;
  LanguageModels models;
  const Generation result =
      GenerateJob(job, job.settings, {.text = text}, models, streams ? print : nullptr);
  print(streams ? "\n" : result.json);
  job.ShowWarnings();
}

}  // namespace flatgrad::api
