// To add an option, add its row here, and use the member that the row names. Then run
// `build/tests/write_options`, which renews docs/options.md and Python's typed keywords.
#include "api/options/table.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "api/options/reader.h"
#include "base/refusal.h"
#include "runtime/transform/heads/loss_options.h"
#include "runtime/transform/training/optimizer.h"

namespace flatgrad::api {
namespace {

using runtime::GenerateOptions;
using runtime::LossOptions;

constexpr Values Whole(double least, double most = INT32_MAX) {
  return {"N", Values::kWhole, least, most};
}
constexpr Values Between(double least, double most) { return {"X", Values::kNumber, least, most}; }
constexpr Values OneOf(Names (*listed)()) { return {.listed = listed}; }

constexpr Values kOnOrOff;
constexpr Values kFile = {"FILE"};
constexpr Values kArrayFile = {"[NAME=]FILE"};
constexpr Values kAnyWhole = Whole(0, 0x1p63);
constexpr Values kCountOrZero = {"N", Values::kWhole, 1, INT32_MAX, true};
constexpr Values kSizeOrZero = {"SIZE", Values::kSize, 1, 0x1p63, true};
constexpr Values kNotNegative = Between(0, 1e30);
constexpr Values kWeights = {"X,X,...", Values::kNumber, 0, 1e30};
constexpr Values kNotNegativeByGlob = {"[GLOB=]X", Values::kNumber, 0, 1e30};
constexpr char kNoFlag[] = "";

constexpr Takers kComputes = kRun | kJvp | kHvp | kGrad | kJacobian | kHessian;
constexpr Takers kTakesInputs = kComputes | kCheck;
constexpr Takers kReadsData = kTakesInputs | kPredict | kExplain | kTrain | kEvaluate;
constexpr Takers kSteps = kTrainer | kTrain;
constexpr Takers kDerives = kJvp | kHvp | kGrad | kHessian | kWithGradients | kCheck;
constexpr Takers kChoosesWrt = kGrad | kJacobian | kHessian | kWithGradients | kCheck;
constexpr Takers kAttaches = kDerives | kWithLoss | kTrain | kEvaluate | kConvertVerb;
constexpr Takers kOnModel = kEveryVerb & ~(kConvertVerb | kOpsVerb | kTrainVerb);

void SetSeparator(CsvOptions& csv, std::string name) {
  if (name == "tab" || name == "\\t") name = "\t";
  if (name == "space") name = " ";
  Require(name.size() == 1 && name != "\"", "--separator is ", Quoted(name),
          ", but must be one character, tab or space.");
  csv.separator = name[0];
}

void SetDecimal(CsvOptions& csv, std::string mark) {
  if (!mark.empty()) csv.decimal = mark == "comma" ? ',' : '.';
}

void SetDateOrder(CsvOptions& csv, std::string order) {
  if (order.empty()) return;
  csv.date_order = order == "day-first" ? DateOrder::kDayFirst : DateOrder::kMonthFirst;
}

void SetPrecision(RequestOptions& request, std::string name) {
  using enum runtime::Precision;
  request.precision = name == "bfloat16" ? kBrainFloat : name == "tf32" ? kTf32 : kFull;
}

void SetDevice(RequestOptions& request, std::string name) {
  if (!name.empty()) request.device = DeviceChoice::Named(name);
}

void SetDecayEpochs(RateSchedule& schedule, double epochs) {
  schedule.period = epochs;
  schedule.counts_epochs = true;
}

void SetRates(OptimizerSettings& settings, ByGlob rates) {
  settings.rate = rates.usual;
  settings.rates = std::move(rates.others);
}

void SetWeightDecays(OptimizerSettings& settings, ByGlob decays) {
  settings.weight_decay = decays.usual;
  settings.weight_decays = std::move(decays.others);
}

void SetBestBy(TrainOptions& train, std::string measure) {
  train.best_by_accuracy = measure == "accuracy";
}

// One option to two lines: its name, member, values and takers, and then its help.
// clang-format off
constexpr OptionRow kGeneral[] = {
    {"model", kInto<&CommandOptions::model>, kFile, kOnModel,
     "A .fg file, its JSON form, ONNX, TFLite, SameDiff or a checkpoint", "MODEL"},
    {"model", kInto<&CommandOptions::model>, kFile, kTrainVerb,
     "A .fg file, its JSON form, ONNX, TFLite or SameDiff (default: a new perceptron, for a table)", "MODEL"},
    {"model", kInto<&CommandOptions::model>, kFile, kConvertVerb,
     "A .fg file, its JSON form, ONNX, TFLite, SameDiff or a checkpoint", "IN"},
    {"o", kInto<&CommandOptions::written>, kFile, kConvertVerb,
     "A .fg, .json, .onnx or .tflite file, or .safetensors or .npz for the parameters alone", "OUT"},
    {"input", kInto<&CallOptions::inputs>, kArrayFile, kConvertVerb,
     "For a new ONNX file: an example of the inputs, for the types and sizes that it must fix", "-i,--input"},
    {"o", kInto<&CommandOptions::written>, kFile, kTrainVerb,
     "The result: .fg, .json, .onnx, .tflite, or .safetensors or .npz for the parameters alone", "-o"},
    {"op", kInto<&CommandOptions::op>, {"OP"}, kOpsVerb,
     "The op to describe (default: list them all)", "NAME"},
    {"nodes", kInto<&CommandOptions::nodes>, kOnOrOff, kInspectVerb,
     "List every value and node, in place of the summary"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kInspectVerb,
     "Print the inputs, outputs, losses, parameters and unsupported ops as JSON"},
    {"input", kInto<&CallOptions::inputs>, kArrayFile, kTakesInputs | kExplainVerb,
     "For the inputs: .npz, .npy, .safetensors, IDX, CSV, pictures or a folder of them", "-i,--input"},
    {"input", kInto<&CallOptions::inputs>, kFile, kRunVerb | kExplainVerb,
     "More inputs, as the shell gives for -i *.jpg", "INPUTS"},
    {"output", kInto<&RequestOptions::outputs>, {"NAME"}, kRun | kDerives | kJacobian | kPredict,
     "Any value's name, or a glob (default: the outputs)"},
    {"max_iterations", kInto<&CallOptions::max_iterations>, kAnyWhole, kReadsData | kTrainer | kGenerate,
     "Fail if a loop takes more iterations (default: 2000000; 0, as in the APIs, is no limit)"},
    {"memory_limit", kInto<&RequestOptions::memory_limit>, kSizeOrZero, kComputes | kPredict | kExplain | kEvaluate | kSteps,
     "Bound a run's or step's tensors, as 512M or 2G, by recomputing what does not fit"},
    {"device", kInto<SetDevice>, {"DEVICE"}, kComputes | kPredict | kExplain | kEvaluate | kSteps | kGenerate | kCheck,
     "cpu, cuda or cuda:N (default: cpu, or the GPU on which a call's arrays lie)"},
    {"precision", kInto<SetPrecision>, {"float32|tf32|bfloat16"}, kComputes | kGenerate | kPredict | kEvaluate | kSteps,
     "Products may round their operands to this, and still sum in float32"},
    {"into", kInto<&CallOptions::into>, {}, kComputes,
     "The caller's buffers for the results of those names", kNoFlag},
    {"cancel", kInto<&CallOptions::cancelled>, {}, kComputes | kGenerate | kTrain,
     "Stops the call from another thread", kNoFlag},
    {"weights", kInto<&ModelOptions::weights>, kFile, kLoad,
     "Weights by name, from a checkpoint, .safetensors or .npz, such as a state_dict or an adapter"},
    {"plugin", kInto<&ModelOptions::plugins>, kFile, kLoad,
     "A shared library of custom ops, which is trusted"},
    {"seed", kInto<&ModelOptions::seed>, kAnyWhole, kLoad | kSteps | kGenerate,
     "Decides initializers, random nodes, the order of samples (default: 0) and sampled text (drawn anew)"},
    {"seed", kInto<&CallOptions::seed>, kAnyWhole, kComputes,
     "Decides what training mode draws (default: each call draws anew)", kNoFlag},
    {"new_head", kInto<&ModelOptions::classes>, Whole(1), kLoad,
     "Replace the last layer by a new one for N classes"},
    {"batch_axis", kInto<&ModelOptions::batch_axes>, {"[INPUT=]AXIS"}, kLoad,
     "The axis along which an input has its samples, or none (default: the model's, or 0)"},
    {"to", kInto<&RequestOptions::head>, {"NAME"}, kLoad | kDerives | kWithLoss | kTrain | kEvaluate,
     "The value that gets a new head or a loss (default: the output)"},
    {"borrow", kInto<&ModelOptions::borrow>, kOnOrOff, kFromMemory,
     "Do not copy the model's bytes, which must then outlive it. Not in Python", kNoFlag},
    {"data", kInto<&JobOptions::data>, {"[NAME=]PATH"}, kTrain | kEvaluate,
     "Arrays or their shards, a CSV table, or a folder with a folder of pictures for each class"},
    {"validate", kInto<&JobOptions::validation>, {"[NAME=]PATH"}, kTrain,
     "Held-out data, for the loss and accuracy after each epoch"},
    {"mpi", kInto<&JobOptions::joins_mpi>, kOnOrOff, kTrain,
     "Train across the ranks that mpirun started, as the command does. Each gets the model", kNoFlag},
    {"example", kInto<&JobOptions::example>, {}, kSave,
     "For a new ONNX file: inputs, for the types and sizes that it must fix", kNoFlag},
    {"only_trained", kInto<&JobOptions::only_trained>, kOnOrOff, kSave,
     "Save only the weights that have changed since loading", kNoFlag},
    {"o", kInto<&CommandOptions::written>, kFile, kRunVerb,
     "Save as .npz, .npy or .safetensors, or answers as .csv (default: print)", "-o"},
    {"o", kInto<&CommandOptions::written>, kFile, kGradVerb,
     "Save one array for each --wrt name (default: print)", "-o"},
    {"emit", kInto<&CommandOptions::emit>, {"GRAPH"}, kGradVerb,
     "Save the graph with its gradients, NAME.grad, as .fg, .json or .onnx; needs no inputs"},
    {"seconds", kInto<&CommandOptions::seconds>, Between(0, 600), kBenchVerb,
     "How long to keep calling (default: 1)"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kBenchVerb,
     "Print median_ms, first_result_ms and calls as JSON"},
    {"profile", kInto<&CommandOptions::profile>, kOnOrOff, kBenchVerb,
     "Also time each step, under the names of its nodes"},
    {"program", kInto<&CommandOptions::program>, kOnOrOff, kBenchVerb,
     "Also print the program of primitives that is timed"},
    {"trace", kInto<&CommandOptions::written>, kFile, kBenchVerb,
     "Write one call's steps as JSON for Perfetto"},
    {"grad", kInto<&CommandOptions::gradients>, kOnOrOff, kBenchVerb,
     "Time the loss with its gradients"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kCheckVerb,
     "Print the faults and warnings as JSON"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kEvalVerb,
     "Print the scores as JSON"},
    {"report", kInto<&JobOptions::page>, {"FILE.html"}, kCheck,
     "Save a page that draws the graph"},
    {"extract", kInto<&JobOptions::extract>, {"DIR"}, kCheck,
     "Save each faulty node with its inputs, as a graph"},
    {"ieee", kInto<&CheckOptions::ieee>, kOnOrOff, kCheck,
     "Make it a fault where plain IEEE rules would give NaN"},
    {"against", kInto<&JobOptions::against>, kArrayFile, kCheck,
     "Compare with another engine's values, and its gradients as NAME.grad"},
    {"tolerance", kInto<&CheckOptions::tolerance>, kNotNegative, kCheck,
     "How far those may be from ours, relatively (default: by dtype)"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kOpsVerb,
     "Print the records as JSON"},
    {"markdown", kInto<&CommandOptions::markdown>, kOnOrOff, kOpsVerb,
     "Print the reference page, docs/ops.md"},
    {"threads", kInto<&CallOptions::threads>, Whole(1, 1024), kReadsData | kTrainer | kGenerate | kEveryVerb,
     "How many threads work (default: one for each core, within any CPU quota)"},
    {"avx512", kInto<&CommandOptions::avx512>, kOnOrOff, kEveryVerb,
     "Keep to AVX2, for the same bits on x86 machines with and without AVX-512", "--no-avx512"},
};

constexpr OptionRow kText[] = {
    {"tokenizer", kInto<&TextOptions::tokenizer>, kFile, kLoad | kReadsData,
     "A tokenizer.json (default: the model's own, or the one beside it)"},
    {"text", kInto<&TextOptions::columns>, {"COLUMN"}, kReadsData,
     "The column or field that holds the text; twice for pairs (default: a likely one)"},
    {"max_length", kInto<&TextOptions::max_length>, Whole(1), kReadsData,
     "Cut texts to so many tokens (default: as in training, or as the tokenizer and the model allow)"},
    {"chat_format", kInto<&TextOptions::chat_format>, {"FORMAT"}, kReadsData | kGenerate,
     "chatml, llama3, gemma, phi3, phi4, or the text around a message: [ROLE=]BEFORE{content}AFTER"},
    {"plain_text", kInto<&TextOptions::is_plain>, kOnOrOff, kReadsData,
     "A special token that is spelt out stays text everywhere, and not only in messages and completions"},
};

constexpr OptionRow kTablesAndPictures[] = {
    {"target", kInto<&DataOptions::targets>, {"COLUMN"}, kReadsData,
     "The labels' column, by name or number (default: a likely one, or the last)"},
    {"ignore", kInto<&DataOptions::ignored>, {"COLUMN"}, kReadsData,
     "A column to leave out"},
    {"id", kInto<&DataOptions::ids>, {"COLUMN"}, kReadsData,
     "A column that is no feature, and that answers repeat (default: those that look like ids)"},
    {"category", kInto<&DataOptions::categories>, {"COLUMN"}, kTrain,
     "A column whose numbers are codes, such as postcodes"},
    {"scaling", kInto<&DataOptions::scaling>, {"standard|none|unit|signed|imagenet"}, kReadsData,
     "Default: the model's own; else standard for columns, imagenet for colour, unit for grey"},
    {"picture_size", kInto<&DataOptions::picture_size>, Whole(1, kMaxPictureSize), kReadsData,
     "Height and width, where the model leaves them open (default: as published, or 224)"},
    {"separator", kInto<SetSeparator>, {"CHARACTER"}, kReadsData,
     "Between cells; also tab or space"},
    {"decimal", kInto<SetDecimal>, {"point|comma"}, kReadsData,
     "The decimal mark"},
    {"dates", kInto<SetDateOrder>, {"day-first|month-first"}, kReadsData,
     "How to read 01/02/2024 (default: as the other dates show)"},
    {"header_row", kInto<&CsvOptions::header_row>, Whole(0), kReadsData,
     "The row that names the columns, or 0 for none"},
    {"encoding", kInto<&CsvOptions::encoding>, {"NAME"}, kReadsData,
     "Of a table, such as windows-1252 (default: UTF-8)"},
};

constexpr OptionRow kGenerating[] = {
    {"prompt", kInto<&GenerateOptions::prompt>, {"TEXT"}, kGenerateVerb,
     "The text to continue or answer"},
    {"prompt_file", kInto<&GenerateOptions::prompt_file>, kFile, kGenerateVerb,
     "The same from a file, or from standard input for -"},
    {"chat", kInto<&GenerateOptions::chat>, kOnOrOff, kGenerate,
     "The prompt is a user's message, to be answered (the default after training on chats)"},
    {"chat", kInto<&GenerateOptions::chat>, kOnOrOff, kGenerate,
     "It is continued as it is, with any control tokens that it spells out", "--no-chat"},
    {"system", kInto<&GenerateOptions::system>, {"TEXT"}, kGenerate,
     "A chat's first message, which says how to answer"},
    {"max_tokens", kInto<&GenerateOptions::max_tokens>, Whole(1), kGenerate,
     "End after so many new tokens, if no stop token has come (default: 4096)"},
    {"temperature", kInto<&GenerateOptions::temperature>, kNotNegative, kGenerate,
     "Divides the logits; 0 takes the likeliest token (default: 0, or 1 with a limit below)"},
    {"top_k", kInto<&GenerateOptions::top_k>, kCountOrZero, kGenerate,
     "Draw from the N likeliest tokens"},
    {"top_p", kInto<&GenerateOptions::top_p>, Between(0, 1), kGenerate,
     "Draw from the fewest likeliest tokens that have this much of the probability"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kGenerateVerb,
     "Print the text, its tokens and the speed as JSON, at the end"},
};

constexpr OptionRow kExplanations[] = {
    {"method", kInto<&ExplainOptions::method>, {"saliency|integrated-gradients|gradcam"}, kExplain,
     "Default: gradcam for pictures in a convolutional network, and else integrated-gradients"},
    {"target_class", kInto<&ExplainOptions::target_class>, {kNameOrNumber}, kExplain,
     "The class to explain, by its name or its place from 0 (default: the predicted one)", "--class,--target-class"},
    {"output", kInto<&RequestOptions::outputs>, {"NAME"}, kExplain,
     "The value that holds the scores (default: the prediction, or the only output)"},
    {"wrt", kInto<&RequestOptions::wrt>, {"NAME"}, kExplain,
     "An input to explain them by, or a glob (default: a text's tokens, or all that have a gradient)"},
    {"layer", kInto<&ExplainOptions::layer>, {"NAME"}, kExplain,
     "For gradcam: a value or a module (default: the last on the last convolution's grid)"},
    {"baseline", kInto<&CallOptions::baselines>, kArrayFile, kExplain,
     "For integrated-gradients: the sample to compare with, or one for each (default: zeros)"},
    {"steps", kInto<&ExplainOptions::steps>, Whole(1, 100'000), kExplain,
     "The steps from the baseline to start with. More follow as they are needed (default: 16)"},
    {"tolerance", kInto<&ExplainOptions::tolerance>, Between(0, 1), kExplain,
     "How far the weights' sum may be from the change in the score, relatively (default: 0.01)"},
    {"top", kInto<&ExplainOptions::top>, Whole(1), kExplain,
     "How many columns or tokens to list for a sample (default: 10, or all in a file or as JSON)"},
    {"save", kInto<&ExplainOptions::saved>, kFile, kExplain,
     "Save the maps as .npy, .npz or .safetensors, over the pictures as .png, or the lists as .csv", "-o,--save"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kExplainVerb,
     "Print each sample's class, score and list as JSON"},
};

constexpr OptionRow kPerceptron[] = {
    {"layers", kInto<&runtime::PerceptronShape::layers>, Whole(0, 100), kTrain,
     "Its hidden layers, or 0 for a linear model (default: 2)"},
    {"width", kInto<&runtime::PerceptronShape::width>, Whole(1, 1 << 16), kTrain,
     "The units in each (default: 64, or 128 from 20,000 rows on)"},
};

constexpr OptionRow kAdapter[] = {
    {"lora", kInto<&runtime::LoraOptions::rank>, {"RANK", Values::kWhole, 1, 4096}, kLoad | kSteps,
     "Freeze the model's weights, and add an update of this rank to its layers"},
    {"lora_layers", kInto<&runtime::LoraOptions::layers>, {"GLOB"}, kLoad | kSteps,
     "Only to these, such as q_proj (default: all products but the last layer)"},
    {"lora_alpha", kInto<&runtime::LoraOptions::alpha>, kNotNegative, kLoad | kSteps,
     "Each update is multiplied by this over the rank (default: 16)"},
    {"merge", kInto<&runtime::LoraOptions::merges>, kOnOrOff, kLoad,
     "Add the adapter that the model has, or gets by --weights, to its float weights"},
};

constexpr OptionRow kStepping[] = {
    {"epochs", kInto<&JobOptions::epochs>, Whole(1), kTrain,
     "Passes over the data (default: 1, or enough for a new perceptron)"},
    {"batch", kInto<&JobOptions::batch>, Whole(1), kTrain,
     "Samples in a batch, over all ranks (default: 32, or 8 to 32 for a pretrained model)"},
    {"accumulate", kInto<&TrainOptions::accumulate>, Whole(1), kSteps,
     "Batches in a step (default: 1)"},
    {"update", kInto<&StepSettings::updates>, kOnOrOff, kStep,
     "Whether this batch ends a step, however many have been gathered", kNoFlag},
    {"shuffle", kInto<&TrainOptions::shuffle>, kOnOrOff, kTrain,
     "Keep the samples in their order", "--no-shuffle"},
    {"training_mode", kInto<&RequestOptions::training_mode>, kOnOrOff, kSteps | kComputes,
     "Dropout and batch norm train (in training, the default unless the model is imported)"},
    {"training_mode", kInto<&RequestOptions::training_mode>, kOnOrOff, kSteps | kComputes,
     "They act as in inference", "--no-training-mode"},
};

constexpr OptionRow kOptimizer[] = {
    {"optimizer", kInto<&OptimizerSettings::name>, OneOf(runtime::OptimizerNames), kSteps,
     "How weights follow their gradients (default: adam)"},
    {"lr", kInto<SetRates>, kNotNegativeByGlob, kSteps,
     "The learning rate (0.001 for adam, 0.01 for sgd; measured for a pretrained model)"},
    {"lr", kInto<&StepSettings::rate>, kNotNegative, kStep,
     "This step's rate, in place of the schedule's. Rates by glob follow in proportion", kNoFlag},
    {"momentum", kInto<&OptimizerSettings::momentum>, Between(0, 1), kSteps,
     "Of sgd (0), momentum and nesterov (0.9)"},
    {"beta1", kInto<&OptimizerSettings::beta1>, Between(0, 1), kSteps,
     "The decay of the gradient's average (0.9)"},
    {"beta2", kInto<&OptimizerSettings::beta2>, Between(0, 1), kSteps,
     "That of its square's (0.999 for adam, 0.99 for rmsprop)"},
    {"epsilon", kInto<&OptimizerSettings::epsilon>, kNotNegative, kSteps,
     "Added to the divisor (1e-8 for adam)"},
    {"weight_decay", kInto<SetWeightDecays>, kNotNegativeByGlob, kSteps,
     "As in PyTorch: decoupled for adamw (0.01), else as --l2"},
    {"l1", kInto<&OptimizerSettings::l1>, kNotNegative, kSteps,
     "Add X * sign(w) to each gradient"},
    {"l2", kInto<&OptimizerSettings::l2>, kNotNegative, kSteps,
     "Add X * w to each gradient"},
    {"clip_value", kInto<&TrainOptions::clip_value>, kNotNegative, kSteps,
     "Bound each element of the gradients"},
    {"clip_norm", kInto<&TrainOptions::clip_norm>, kNotNegative, kSteps,
     "Bound the norm of all gradients together"},
};

constexpr OptionRow kSchedule[] = {
    {"warmup", kInto<&OptimizerSettings::warmup_steps>, Whole(0), kSteps,
     "Steps over which the rate first rises"},
    {"schedule", kInto<&RateSchedule::kind>, {"constant|step|cosine|linear|plateau"}, kSteps,
     "How it then falls"},
    {"decay_steps", kInto<&RateSchedule::period>, Whole(1), kSteps,
     "The length of a stair (default: an epoch) or of a cosine or line (the run)"},
    {"decay_epochs", kInto<SetDecayEpochs>, Whole(1), kSteps,
     "The same in epochs, with one rate for each; or a plateau's length (10)"},
    {"decay_factor", kInto<&RateSchedule::factor>, kNotNegative, kSteps,
     "The part of the rate left after a stair or plateau (0.1), or a cosine or line (0)"},
};

constexpr OptionRow kValidation[] = {
    {"validation_split", kInto<&TrainOptions::validation_split>, Between(0, 1), kTrain,
     "Hold out this part of the data, in place of --validate"},
    {"patience", kInto<&TrainOptions::patience>, kCountOrZero, kTrain,
     "Stop after N epochs without a new best"},
    {"keep_best", kInto<&TrainOptions::keep_best>, kOnOrOff, kTrain,
     "Save the best epoch's weights, not the last's"},
    {"best_by", kInto<SetBestBy>, {"loss|accuracy"}, kTrain,
     "What makes an epoch the best (default: loss)"},
};

constexpr OptionRow kRecords[] = {
    {"metrics", kInto<&runtime::RunPaths::metrics>, kFile, kTrain,
     "JSON Lines, one for each epoch"},
    {"report", kInto<&runtime::RunPaths::report>, kFile, kTrain,
     "An HTML page that plots the losses"},
    {"checkpoint", kInto<&runtime::RunPaths::checkpoint>, {"PATH"}, kTrain,
     "Save after each epoch and on a signal to stop; resume if it exists"},
    {"checkpoint", kInto<&runtime::RunPaths::checkpoint>, {"PATH"}, kTrainer,
     "Go on from this file, which a trainer or a run has saved. Python takes its bytes too", kNoFlag},
    {"checkpoint_steps", kInto<&TrainOptions::checkpoint_steps>, kCountOrZero, kTrain,
     "Also save every N steps"},
    {"checkpoint_seconds", kInto<&TrainOptions::checkpoint_seconds>, kNotNegative, kTrain,
     "Also save every X seconds"},
};

constexpr OptionRow kLossAndParameters[] = {
    {"loss", kInto<&RequestOptions::losses>, {"NAME"}, kDerives | kSteps | kEvaluate,
     "The loss, summed (default: the stored one or only output)"},
    {"attach", kInto<&RequestOptions::attach>, OneOf(runtime::LossKinds), kAttaches & ~kWithLoss,
     "Add this loss between an output and the labels"},
    {"labels", kInto<&RequestOptions::labels>, {"NAME"}, kAttaches,
     "The name of the labels' array (default: labels)"},
    {"loss_name", kInto<&LossOptions::name>, {"NAME"}, kAttaches,
     "The attached loss's name, which its metrics go by (default: loss)"},
    {"loss_weight", kInto<&LossOptions::weight>, kNotNegative, kAttaches,
     "Multiplies it, where several losses add up (default: 1)"},
    {"class_weights", kInto<&LossOptions::class_weights>, kWeights, kAttaches,
     "What the samples of each class count for"},
    {"sample_weights", kInto<&LossOptions::sample_weights>, {"NAME"}, kAttaches,
     "The name of an array that says what each sample counts for"},
    {"label_smoothing", kInto<&LossOptions::label_smoothing>, Between(0, 1), kAttaches,
     "The share of each label's probability that is spread over all classes"},
    {"ignore_index", kInto<&LossOptions::ignore_index>, Whole(INT32_MIN), kAttaches,
     "A label that counts for nothing (default: -100 in sequences and pictures)"},
    {"delta", kInto<&LossOptions::delta>, kNotNegative, kAttaches,
     "The error at which huber turns from a square into a line (default: 1)"},
    {"example", kInto<&JobOptions::example>, {}, kWithLoss,
     "A batch, whose labels decide between class numbers and probabilities", kNoFlag},
    {"train", kInto<&RequestOptions::train>, {"GLOB"}, kChoosesWrt | kSteps,
     "Only these parameters (default: all)"},
    {"freeze", kInto<&RequestOptions::freeze>, {"GLOB"}, kChoosesWrt | kSteps,
     "Not these parameters"},
    {"upstream", kInto<&CallOptions::upstreams>, kArrayFile, kHvp | kGrad | kCheck,
     "In place of a loss, each output's gradient"},
    {"wrt", kInto<&RequestOptions::wrt>, {"NAME"}, kChoosesWrt,
     "Any float value's name, or a glob (default: the parameters)"},
    {"return_loss", kInto<&RequestOptions::return_loss>, kOnOrOff, kHvp | kGrad | kHessian,
     "The results also hold the loss, under its name", kNoFlag},
    {"per_sample", kInto<&RequestOptions::per_sample>, kOnOrOff, kGrad | kJacobian | kHessian,
     "A result for each sample, as if that were a batch of its own"},
    {"jacobian", kInto<&CommandOptions::jacobian>, kOnOrOff, kGradVerb | kBenchVerb,
     "In place of gradients, those of each element of the outputs"},
    {"hessian", kInto<&CommandOptions::hessian>, kOnOrOff, kGradVerb | kBenchVerb,
     "In place of gradients, all of the loss's second derivatives"},
    {"jvp", kInto<&CallOptions::tangents>, kArrayFile, kGradVerb | kBenchVerb,
     "In place of gradients, how each output moves along these directions"},
    {"hvp", kInto<&CallOptions::tangents>, kArrayFile, kGradVerb | kBenchVerb,
     "In place of gradients, the Hessian's product with these directions"},
};
// clang-format on

constexpr OptionGroup kGroups[] = {
    {"Options", kGeneral},
    {"Tables and pictures", kTablesAndPictures},
    {"Text", kText},
    {"Generating text", kGenerating},
    {"Explanations", kExplanations},
    {"The perceptron for a table that has no model", kPerceptron},
    {"Low-rank adapters", kAdapter},
    {"Steps", kStepping},
    {"Optimizer (defaults: the model's stored set-up, or else PyTorch's)", kOptimizer},
    {"Schedule", kSchedule},
    {"Validation", kValidation},
    {"Records", kRecords},
    {"Loss and parameters", kLossAndParameters},
};

using enum OptionRule::Kind;
constexpr OptionRule kRules[] = {
    {"loss", kExcludes, "attach"},
    {"attach", kExcludes, "upstream"},
    // The debugger's calls may name the values that get the upstream gradients as the loss.
    {"loss", kExcludes, "upstream", kEveryVerb | kHvp | kGrad},
    // With them, the command's --freeze makes constants of parameters. The calls' would do nothing.
    {"wrt", kExcludes, "train", kChoosesWrt & ~kCheck},
    {"wrt", kExcludes, "freeze", kChoosesWrt & ~kCheck},
    {"loss attach", kExcludes, "output"},
    {"upstream", kExcludes, "per_sample"},
    // Training on a table attaches a loss by itself, and refuses these if it does not.
    {"loss_name loss_weight class_weights sample_weights label_smoothing ignore_index delta",
     kNeeds, "attach", ~(kWithLoss | kTrain | kTrainVerb | kEvaluate | kEvalVerb)},
    {"lora_layers lora_alpha", kNeeds, "lora"},
    {"decay_steps", kExcludes, "decay_epochs"},
    {"decay_steps decay_epochs decay_factor", kNeeds, "schedule"},

    // A flag that has no effect is a slip, but a program may well pass the same options always.
    {"labels", kNeeds, "attach", kEveryVerb},
    {"tolerance", kNeeds, "against", kCheckVerb},
    {"checkpoint_steps checkpoint_seconds", kNeeds, "checkpoint", kTrainVerb},
    {"validate", kExcludes, "validation_split", kTrainVerb},

    {"model", kIsRequired, "", kEveryVerb & ~kTrainVerb},
    {"weights new_head batch_axis lora merge", kNeeds, "model", kTrainVerb},
    {"o data", kIsRequired, "", kTrainVerb | kEvalVerb | kConvertVerb},
    {"hvp upstream", kExcludes, "jvp", kEveryVerb},
    {"jvp hvp emit", kExcludes, "per_sample", kEveryVerb},
    {"jvp hvp upstream emit loss attach hessian", kExcludes, "jacobian", kEveryVerb},
    {"jvp hvp upstream emit", kExcludes, "hessian", kEveryVerb},
    {"loss attach train freeze upstream wrt jvp hvp jacobian hessian per_sample", kNeeds, "grad",
     kBenchVerb},
    {"prompt", kExcludes, "prompt_file", kGenerateVerb},
    {"json op", kExcludes, "markdown", kOpsVerb},
};

}  // namespace

std::vector<std::string> Values::Choices() const {
  if (listed != nullptr) return listed();
  if (!absl::StrContains(shown, '|')) return {};
  return absl::StrSplit(shown, '|');
}

absl::Span<const OptionGroup> OptionGroups() { return kGroups; }
absl::Span<const OptionRule> OptionRules() { return kRules; }

const OptionRow* FindOption(absl::string_view name, Takers takers) {
  for (const OptionGroup& group : kGroups) {
    for (const OptionRow& row : group.rows) {
      if ((row.takers & takers) != 0 && row.name == name) return &row;
    }
  }
  return nullptr;
}

}  // namespace flatgrad::api
