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
constexpr Values kInputs = {.shown = kArrayFile.shown, .or_frame = true};
constexpr Values kLabelledData = {.shown = "[NAME=]PATH", .or_frame = true, .or_batches = true};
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
     "A .fg, .json, .onnx or .tflite file, or .safetensors or .npz for the parameters alone", "OUT,-o"},
    {"input", kInto<&CallOptions::inputs>, kArrayFile, kConvertVerb,
     "An example of the inputs. A new ONNX file takes from it any types and sizes that it must fix", "-i,--input"},
    {"o", kInto<&CommandOptions::written>, kFile, kTrainVerb,
     "Save the model as .fg, .json, .onnx or .tflite, or only its weights as .safetensors or .npz", "-o"},
    {"op", kInto<&CommandOptions::op>, {"OP"}, kOpsVerb,
     "The op to describe (default: list them all)", "NAME"},
    {"nodes", kInto<&CommandOptions::nodes>, kOnOrOff, kInspectVerb,
     "List every value and node, in place of the summary"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kInspectVerb,
     "Print the inputs, outputs, losses, parameters and unsupported ops as JSON"},
    {"input", kInto<&CallOptions::inputs>, kInputs, kTakesInputs | kExplainVerb,
     "Read the inputs from arrays (.npz, .npy, .safetensors, IDX), a table, text or pictures", "-i,--input"},
    {"input", kInto<&CallOptions::inputs>, kFile, kRunVerb | kExplainVerb,
     "More inputs, as the shell gives for -i *.jpg", "INPUTS"},
    {"output", kInto<&RequestOptions::outputs>, {"NAME"}, kRun | kDerives | kJacobian | kPredict,
     "The value to compute: any name in the graph, or a glob (default: the model's outputs)"},
    {"max_iterations", kInto<&CallOptions::max_iterations>, kAnyWhole, kReadsData | kTrainer | kGenerate,
     "Fail if a loop takes more iterations; 0 is no limit (default: 2000000, but 0 in the APIs)"},
    {"memory_limit", kInto<&RequestOptions::memory_limit>, kSizeOrZero, kComputes | kPredict | kExplain | kEvaluate | kSteps,
     "Keep all tensors within this size, such as 512M or 2G, by recomputing what does not fit"},
    {"device", kInto<SetDevice>, {"DEVICE"}, kComputes | kPredict | kExplain | kEvaluate | kSteps | kGenerate | kCheck,
     "Where to compute: cpu, cuda or cuda:N (default: cpu, or the GPU that holds the inputs)"},
    {"precision", kInto<SetPrecision>, {"float32|tf32|bfloat16"}, kComputes | kGenerate | kPredict | kEvaluate | kSteps,
     "Let large products round their operands to this type. Sums stay in float32 (default: float32)"},
    {"into", kInto<&CallOptions::into>, {}, kComputes,
     "Your own buffers to write the results into, by name", kNoFlag},
    {"cancel", kInto<&CallOptions::cancelled>, {}, kComputes | kGenerate | kTrain,
     "Stops the call from another thread", kNoFlag},
    {"weights", kInto<&ModelOptions::weights>, kFile, kLoad,
     "Replace weights by those in a checkpoint, an adapter, or a .safetensors or .npz file"},
    {"plugin", kInto<&ModelOptions::plugins>, kFile, kLoad,
     "Load a shared library of custom ops. Its code runs with your rights"},
    {"seed", kInto<&ModelOptions::seed>, kAnyWhole, kLoad | kSteps | kGenerate,
     "Seed for new weights, random ops, shuffling and sampled text (default: 0, but random for text)"},
    {"seed", kInto<&CallOptions::seed>, kAnyWhole, kComputes,
     "Seed for this call's dropout masks in training mode (default: new masks for each call)", kNoFlag},
    {"new_head", kInto<&ModelOptions::classes>, Whole(1), kLoad,
     "Replace the last layer by a new one for N classes"},
    {"batch_axis", kInto<&ModelOptions::batch_axes>, {"[INPUT=]AXIS"}, kLoad,
     "The axis along which an input has its samples, or none (default: the model's, or 0)"},
    {"to", kInto<&RequestOptions::head>, {"NAME"}, kLoad | kDerives | kWithLoss | kTrain | kEvaluate,
     "The value that gets a new head or a loss (default: the output)"},
    {"borrow", kInto<&ModelOptions::borrow>, kOnOrOff, kFromMemory,
     "Do not copy the model's bytes, which must then outlive it. Not in Python", kNoFlag},
    {"data", kInto<&JobOptions::data>, kLabelledData, kTrain | kEvaluate,
     "The samples: arrays, a table, text, or a folder with a subfolder of pictures for each class"},
    {"validate", kInto<&JobOptions::validation>, kLabelledData, kTrain,
     "Held-out data, for the loss and accuracy after each epoch"},
    {"mpi", kInto<&JobOptions::joins_mpi>, kOnOrOff, kTrain,
     "Train across the processes that mpirun started. Each of them gets the trained model", kNoFlag},
    {"example", kInto<&JobOptions::example>, {}, kSave,
     "An example of the inputs. A new ONNX file takes from it any types and sizes that it must fix", kNoFlag},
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
     "Also print the simple instructions that the graph is compiled to"},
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
     "Report a fault where another engine would get NaN from a zero gradient times an infinite slope"},
    {"against", kInto<&JobOptions::against>, kArrayFile, kCheck,
     "Compare with another engine's values, and its gradients as NAME.grad"},
    {"tolerance", kInto<&CheckOptions::tolerance>, kNotNegative, kCheck,
     "The relative difference allowed with --against (default: 0.001, or 0.05 for 16-bit floats)"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kOpsVerb,
     "Print the ops' descriptions as JSON"},
    {"markdown", kInto<&CommandOptions::markdown>, kOnOrOff, kOpsVerb,
     "Print the reference page, docs/ops.md"},
    {"threads", kInto<&CallOptions::threads>, Whole(1, 1024), kReadsData | kTrainer | kGenerate | kEveryVerb,
     "The number of threads (default: one for each core, within any CPU quota)"},
    {"avx512", kInto<&CommandOptions::avx512>, kOnOrOff, kEveryVerb,
     "Keep to AVX2, for the same bits on x86 machines with and without AVX-512", "--no-avx512"},
};

constexpr OptionRow kText[] = {
    {"tokenizer", kInto<&TextOptions::tokenizer>, kFile, kLoad | kReadsData,
     "A tokenizer.json (default: the model's own, or the one beside it)"},
    {"text", kInto<&TextOptions::columns>, {"COLUMN"}, kReadsData,
     "The column or field that holds the text. Give it twice for pairs of texts (default: a guess)"},
    {"max_length", kInto<&TextOptions::max_length>, Whole(1), kReadsData,
     "Cut each text to N tokens (default: as in training, or as the tokenizer and the model allow)"},
    {"chat_format", kInto<&TextOptions::chat_format>, {"FORMAT"}, kReadsData | kGenerate,
     "How to lay out messages: chatml, llama3, gemma, phi3, phi4, or [ROLE=]BEFORE{content}AFTER"},
    {"plain_text", kInto<&TextOptions::is_plain>, kOnOrOff, kReadsData,
     "Read a special token such as [SEP] as plain characters in all text, as is always done in messages"},
};

constexpr OptionRow kTablesAndPictures[] = {
    {"target", kInto<&DataOptions::targets>, {"COLUMN"}, kReadsData,
     "The column of labels, by name or number (default: a guess, such as \"label\" or the last one)"},
    {"ignore", kInto<&DataOptions::ignored>, {"COLUMN"}, kReadsData,
     "A column to leave out"},
    {"id", kInto<&DataOptions::ids>, {"COLUMN"}, kReadsData,
     "A column to copy into the answers, and not to learn from (default: those that look like ids)"},
    {"category", kInto<&DataOptions::categories>, {"COLUMN"}, kTrain,
     "Treat this column's numbers as categories, as for postcodes"},
    {"scaling", kInto<&DataOptions::scaling>, {"standard|none|unit|signed|imagenet"}, kReadsData,
     "How to scale data (default: the model's way, or standard for tables, imagenet for colour, unit for grey)"},
    {"picture_size", kInto<&DataOptions::picture_size>, Whole(1, kMaxPictureSize), kReadsData,
     "The pictures' height and width, if the model takes any (default: from its configuration, or 224)"},
    {"separator", kInto<SetSeparator>, {"CHARACTER"}, kReadsData,
     "The character between a table's cells, or the word tab or space (default: detected)"},
    {"decimal", kInto<SetDecimal>, {"point|comma"}, kReadsData,
     "The decimal mark in a table's numbers (default: detected)"},
    {"dates", kInto<SetDateOrder>, {"day-first|month-first"}, kReadsData,
     "How to read 01/02/2024 (default: as the other dates show)"},
    {"header_row", kInto<&CsvOptions::header_row>, Whole(0), kReadsData,
     "The row that names the columns, or 0 for none"},
    {"encoding", kInto<&CsvOptions::encoding>, {"NAME"}, kReadsData,
     "A table's text encoding, such as windows-1252 (default: UTF-8)"},
};

constexpr OptionRow kGenerating[] = {
    {"prompt", kInto<&GenerateOptions::prompt>, {"TEXT"}, kGenerateVerb,
     "The text to continue or answer"},
    {"prompt_file", kInto<&GenerateOptions::prompt_file>, kFile, kGenerateVerb,
     "Read the prompt from this file, or from standard input if it is -"},
    {"chat", kInto<&GenerateOptions::chat>, kOnOrOff, kGenerate,
     "Answer the prompt as a user's message (the default for a model that flatgrad trained on chats)"},
    {"chat", kInto<&GenerateOptions::chat>, kOnOrOff, kGenerate,
     "Continue the prompt as it is, with any special tokens that it spells out", "--no-chat"},
    {"system", kInto<&GenerateOptions::system>, {"TEXT"}, kGenerate,
     "The system message, which opens a chat and tells the model how to answer"},
    {"max_tokens", kInto<&GenerateOptions::max_tokens>, Whole(1), kGenerate,
     "End after N new tokens, if no stop token has come (default: 4096)"},
    {"temperature", kInto<&GenerateOptions::temperature>, kNotNegative, kGenerate,
     "Divide the logits by X; 0 takes the likeliest token (default: 0, or 1 with --top-k or --top-p)"},
    {"top_k", kInto<&GenerateOptions::top_k>, kCountOrZero, kGenerate,
     "Draw from the N likeliest tokens"},
    {"top_p", kInto<&GenerateOptions::top_p>, Between(0, 1), kGenerate,
     "Draw from the likeliest tokens whose probabilities add up to X"},
    {"repetition_penalty", kInto<&GenerateOptions::repetition_penalty>, Between(0.01, 100), kGenerate,
     "Make the tokens that the text has already X times less attractive; 1 is none (default: the model's)"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kGenerateVerb,
     "Print the text, its tokens and the speed as JSON, at the end"},
};

constexpr OptionRow kExplanations[] = {
    {"method", kInto<&ExplainOptions::method>, {"saliency|integrated-gradients|gradcam"}, kExplain,
     "How to explain (default: gradcam for pictures in a convolutional network, or integrated-gradients)"},
    {"target_class", kInto<&ExplainOptions::target_class>, {kNameOrNumber}, kExplain,
     "The class to explain, by its name or its index from 0 (default: the predicted one)", "--class,--target-class"},
    {"output", kInto<&RequestOptions::outputs>, {"NAME"}, kExplain,
     "The value that holds the scores (default: the prediction, or the only output)"},
    {"wrt", kInto<&RequestOptions::wrt>, {"NAME"}, kExplain,
     "The input to explain the score by, or a glob (default: a text's tokens, or all with a gradient)"},
    {"layer", kInto<&ExplainOptions::layer>, {"NAME"}, kExplain,
     "For gradcam: the value or module to map (default: the result of the last convolutional block)"},
    {"baseline", kInto<&CallOptions::baselines>, kArrayFile, kExplain,
     "For integrated-gradients: the sample to compare with, or one for each (default: zeros)"},
    {"steps", kInto<&ExplainOptions::steps>, Whole(1, 100'000), kExplain,
     "For integrated-gradients: the number of steps to start with. More are added as needed (default: 16)"},
    {"tolerance", kInto<&ExplainOptions::tolerance>, Between(0, 1), kExplain,
     "Add steps until the weights add up to the change in the score within this fraction (default: 0.01)"},
    {"top", kInto<&ExplainOptions::top>, Whole(1), kExplain,
     "How many columns or tokens to list for a sample (default: 10, or all in a file or as JSON)"},
    {"save", kInto<&ExplainOptions::saved>, kFile, kExplain,
     "Save the weights as arrays (.npy, .npz, .safetensors), heat maps (.png) or ranked lists (.csv)", "-o,--save"},
    {"json", kInto<&CommandOptions::json>, kOnOrOff, kExplainVerb,
     "Print each sample's class, score and ranked weights as JSON"},
};

constexpr OptionRow kPerceptron[] = {
    {"layers", kInto<&runtime::PerceptronShape::layers>, Whole(0, 100), kTrain,
     "The number of hidden layers, or 0 for a linear model (default: 2)"},
    {"width", kInto<&runtime::PerceptronShape::width>, Whole(1, 1 << 16), kTrain,
     "The number of units in each hidden layer (default: 64, or 128 for 20,000 rows or more)"},
};

constexpr OptionRow kAdapter[] = {
    {"lora", kInto<&runtime::LoraOptions::rank>, {"RANK", Values::kWhole, 1, 4096}, kLoad | kSteps,
     "Freeze the model's weights, and add an update of this rank to its layers"},
    {"lora_layers", kInto<&runtime::LoraOptions::layers>, {"GLOB"}, kLoad | kSteps,
     "The layers that get an update, such as q_proj (default: all matrix products but the last layer)"},
    {"lora_alpha", kInto<&runtime::LoraOptions::alpha>, kNotNegative, kLoad | kSteps,
     "Multiply each update by X divided by the rank (default: 16)"},
    {"merge", kInto<&runtime::LoraOptions::merges>, kOnOrOff, kLoad,
     "Merge the model's adapter, or the one from --weights, into its float weights"},
};

constexpr OptionRow kStepping[] = {
    {"epochs", kInto<&JobOptions::epochs>, Whole(1), kTrain,
     "Passes over the data (default: 1, or enough for a new perceptron)"},
    {"batch", kInto<&JobOptions::batch>, Whole(1), kTrain,
     "Samples in a batch, over all MPI processes (default: 32, or 8 to 32 for a pretrained model)"},
    {"accumulate", kInto<&TrainOptions::accumulate>, Whole(1), kSteps,
     "Add up the gradients of N batches for each update of the weights (default: 1)"},
    {"update", kInto<&StepSettings::updates>, kOnOrOff, kStep,
     "Whether to update the weights after this batch, however many batches have been accumulated", kNoFlag},
    {"shuffle", kInto<&TrainOptions::shuffle>, kOnOrOff, kTrain,
     "Keep the samples in their order", "--no-shuffle"},
    {"training_mode", kInto<&RequestOptions::training_mode>, kOnOrOff, kSteps | kComputes,
     "Put dropout and batch norm in training mode (the default when training, except for imported models)"},
    {"training_mode", kInto<&RequestOptions::training_mode>, kOnOrOff, kSteps | kComputes,
     "Put dropout and batch norm in inference mode", "--no-training-mode"},
};

constexpr OptionRow kOptimizer[] = {
    {"optimizer", kInto<&OptimizerSettings::name>, OneOf(runtime::OptimizerNames), kSteps,
     "The rule that updates the weights (default: adam)"},
    {"lr", kInto<SetRates>, kNotNegativeByGlob, kSteps,
     "The learning rate (default: 0.001 for adam, 0.01 for sgd, or measured for a pretrained model)"},
    {"lr", kInto<&StepSettings::rate>, kNotNegative, kStep,
     "This step's learning rate, in place of the schedule's. Rates given by glob are scaled with it", kNoFlag},
    {"momentum", kInto<&OptimizerSettings::momentum>, Between(0, 1), kSteps,
     "The momentum (default: 0 for sgd, and 0.9 for momentum and nesterov)"},
    {"beta1", kInto<&OptimizerSettings::beta1>, Between(0, 1), kSteps,
     "The decay of the running mean of the gradient (default: 0.9)"},
    {"beta2", kInto<&OptimizerSettings::beta2>, Between(0, 1), kSteps,
     "The decay of the running mean of the squared gradient (default: 0.999 for adam, 0.99 for rmsprop)"},
    {"epsilon", kInto<&OptimizerSettings::epsilon>, kNotNegative, kSteps,
     "A small number that keeps the update from dividing by 0 (default: 1e-8 for adam)"},
    {"weight_decay", kInto<SetWeightDecays>, kNotNegativeByGlob, kSteps,
     "Weight decay as in PyTorch: decoupled for adamw (default: 0.01), and like --l2 for the others"},
    {"l1", kInto<&OptimizerSettings::l1>, kNotNegative, kSteps,
     "Add X * sign(w) to each gradient"},
    {"l2", kInto<&OptimizerSettings::l2>, kNotNegative, kSteps,
     "Add X * w to each gradient"},
    {"clip_value", kInto<&TrainOptions::clip_value>, kNotNegative, kSteps,
     "Clip each element of the gradients to between -X and X"},
    {"clip_norm", kInto<&TrainOptions::clip_norm>, kNotNegative, kSteps,
     "Scale all gradients down together, until their 2-norm is at most X"},
};

constexpr OptionRow kSchedule[] = {
    {"warmup", kInto<&OptimizerSettings::warmup_steps>, Whole(0), kSteps,
     "Raise the learning rate linearly over the first N steps"},
    {"schedule", kInto<&RateSchedule::kind>, {"constant|step|cosine|linear|plateau"}, kSteps,
     "How the learning rate falls after the warm-up"},
    {"decay_steps", kInto<&RateSchedule::period>, Whole(1), kSteps,
     "The schedule's period in steps (default: an epoch for step, and the run for cosine and linear)"},
    {"decay_epochs", kInto<SetDecayEpochs>, Whole(1), kSteps,
     "The schedule's period in epochs. For plateau, how many epochs to wait for a new best (default: 10)"},
    {"decay_factor", kInto<&RateSchedule::factor>, kNotNegative, kSteps,
     "The fraction of the rate left after a period (default: 0.1 for step and plateau, and otherwise 0)"},
};

constexpr OptionRow kValidation[] = {
    {"validation_split", kInto<&TrainOptions::validation_split>, Between(0, 1), kTrain,
     "Hold out this fraction of the data, in place of --validate"},
    {"patience", kInto<&TrainOptions::patience>, kCountOrZero, kTrain,
     "Stop after N epochs without a new best"},
    {"keep_best", kInto<&TrainOptions::keep_best>, kOnOrOff, kTrain,
     "Save the best epoch's weights, not the last's"},
    {"best_by", kInto<SetBestBy>, {"loss|accuracy"}, kTrain,
     "What makes an epoch the best (default: loss)"},
};

constexpr OptionRow kRecords[] = {
    {"metrics", kInto<&runtime::RunPaths::metrics>, kFile, kTrain,
     "Write a line of JSON for each epoch, with its loss, accuracy and learning rate"},
    {"report", kInto<&runtime::RunPaths::report>, kFile, kTrain,
     "Write an HTML page that plots the losses"},
    {"checkpoint", kInto<&runtime::RunPaths::checkpoint>, {"PATH"}, kTrain,
     "Save the run here after each epoch and when a signal stops it. If the file exists, resume from it"},
    {"checkpoint", kInto<&runtime::RunPaths::checkpoint>, {"PATH"}, kTrainer,
     "Continue from this checkpoint of a trainer or a training run. Python also takes its bytes", kNoFlag},
    {"checkpoint_steps", kInto<&TrainOptions::checkpoint_steps>, kCountOrZero, kTrain,
     "Also save every N steps"},
    {"checkpoint_seconds", kInto<&TrainOptions::checkpoint_seconds>, kNotNegative, kTrain,
     "Also save every X seconds"},
};

constexpr OptionRow kLossAndParameters[] = {
    {"loss", kInto<&RequestOptions::losses>, {"NAME"}, kDerives | kSteps | kEvaluate,
     "The value whose elements add up to the loss (default: the stored loss, or the only output)"},
    {"attach", kInto<&RequestOptions::attach>, OneOf(runtime::LossKinds), kAttaches & ~kWithLoss,
     "Add this loss between an output and the labels"},
    {"labels", kInto<&RequestOptions::labels>, {"NAME"}, kAttaches,
     "The name of the labels' array (default: labels)"},
    {"loss_name", kInto<&LossOptions::name>, {"NAME"}, kAttaches,
     "The name of the attached loss and of its metrics (default: loss)"},
    {"loss_weight", kInto<&LossOptions::weight>, kNotNegative, kAttaches,
     "Multiply the attached loss by X, to weigh it against other losses (default: 1)"},
    {"class_weights", kInto<&LossOptions::class_weights>, kWeights, kAttaches,
     "The weight of each class in the loss"},
    {"sample_weights", kInto<&LossOptions::sample_weights>, {"NAME"}, kAttaches,
     "The name of an array that holds each sample's weight in the loss"},
    {"label_smoothing", kInto<&LossOptions::label_smoothing>, Between(0, 1), kAttaches,
     "The share of each label's probability that is spread over all classes"},
    {"ignore_index", kInto<&LossOptions::ignore_index>, Whole(INT32_MIN), kAttaches,
     "A label to leave out of the loss (default: -100 for the labels of tokens and pixels)"},
    {"delta", kInto<&LossOptions::delta>, kNotNegative, kAttaches,
     "The error at which the huber loss turns from quadratic to linear (default: 1)"},
    {"example", kInto<&JobOptions::example>, {}, kWithLoss,
     "An example batch, which shows whether the labels are class numbers or probabilities", kNoFlag},
    {"train", kInto<&RequestOptions::train>, {"GLOB"}, kChoosesWrt | kSteps,
     "Train or differentiate only the tensors that match (default: all parameters)"},
    {"freeze", kInto<&RequestOptions::freeze>, {"GLOB"}, kChoosesWrt | kSteps,
     "Leave the parameters that match as they are"},
    {"upstream", kInto<&CallOptions::upstreams>, kArrayFile, kHvp | kGrad | kCheck,
     "Start the backward pass from these gradients of the outputs, in place of a loss"},
    {"wrt", kInto<&RequestOptions::wrt>, {"NAME"}, kChoosesWrt,
     "Differentiate with respect to this float value, or those that match a glob (default: the parameters)"},
    {"return_loss", kInto<&RequestOptions::return_loss>, kOnOrOff, kHvp | kGrad | kHessian,
     "Also return the loss, under its name", kNoFlag},
    {"per_sample", kInto<&RequestOptions::per_sample>, kOnOrOff, kGrad | kJacobian | kHessian,
     "Give a result for each sample, as if it were alone in its batch"},
    {"jacobian", kInto<&CommandOptions::jacobian>, kOnOrOff, kGradVerb | kBenchVerb,
     "Compute the Jacobian: a gradient for each element of the outputs"},
    {"hessian", kInto<&CommandOptions::hessian>, kOnOrOff, kGradVerb | kBenchVerb,
     "Compute the Hessian: all second derivatives of the loss"},
    {"jvp", kInto<&CallOptions::tangents>, kArrayFile, kGradVerb | kBenchVerb,
     "Compute the Jacobian-vector product: how each output moves along these directions"},
    {"hvp", kInto<&CallOptions::tangents>, kArrayFile, kGradVerb | kBenchVerb,
     "Compute the Hessian-vector product of the loss with these directions"},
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
