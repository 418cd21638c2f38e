// A model's stored signature and the files beside it, and the calls that rely on what they say.
//
// An input is an object: the number of a "model" that is made here, its "signature", the "files"
// beside it by name, and the number of one "use" of it.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "api/cpp/model_state.h"
#include "flatgrad/flatgrad.h"
#include "graph/metadata.h"
#include "io/files/bounded_json.h"
#include "io/models/fg/fg.h"
#include "io/models/model_file.h"
#include "io/models/signature/signature_text.h"
#include "runtime/transform/values/first_weights.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/seeds.h"

namespace flatgrad::testing {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr char kSignatureKey[] = "onnx.flatgrad.data";
constexpr char kIndex[] = "model.safetensors.index.json";
constexpr const char* kFileNames[] = {"config.json",
                                      "genai_config.json",
                                      "generation_config.json",
                                      "preprocessor_config.json",
                                      "processor_config.json",
                                      "tokenizer.json",
                                      "tokenizer_config.json",
                                      kIndex};

constexpr char kTable[] =
    "id,price,town,day,label\n1,$3.5,Ayr,2020-01-31,yes\n2,,Ely,2020-02-01,no\n"
    "3,$1,Ayr,2021-07-04,no\n4,$8,Rye,2019-12-24,yes\n";
constexpr char kTexts[] = "text,label\nthe cat,yes\nsat,no\ncat sat the,no\nthe the,yes\n";
constexpr char kChats[] =
    R"({"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "cat"}]})"
    "\n"
    R"({"text": "the cat sat"})"
    "\n";

constexpr char kPictureModel[] = R"({
  "inputs": [{"name": "x", "dtype": "float32", "shape": [-1, 3, -1, -1]}],
  "parameters": [{"name": "fc.weight", "dtype": "float32", "shape": [3, 2], "initializer": "normal"},
                 {"name": "fc.bias", "dtype": "float32", "shape": [2], "initializer": "zeros"}],
  "nodes": [{"op": "reduce_mean", "inputs": ["x"], "outputs": ["h"], "attrs": {"axes": [2, 3]}},
            {"op": "gemm", "inputs": ["h", "fc.weight", "fc.bias"], "outputs": ["logits"]}],
  "outputs": ["logits"]})";

constexpr char kEncoder[] = R"({
  "inputs": [{"name": "input_ids", "dtype": "int64", "shape": [-1, -1]},
             {"name": "token_type_ids", "dtype": "int64", "shape": [-1, -1]}],
  "parameters": [{"name": "words", "dtype": "float32", "shape": [6, 4], "initializer": "normal"},
                 {"name": "fc.weight", "dtype": "float32", "shape": [4, 2], "initializer": "normal"}],
  "nodes": [{"op": "add", "inputs": ["input_ids", "token_type_ids"], "outputs": ["ids"]},
            {"op": "gather", "inputs": ["words", "ids"], "outputs": ["x"]},
            {"op": "reduce_mean", "inputs": ["x"], "outputs": ["h"], "attrs": {"axes": [1]}},
            {"op": "matmul", "inputs": ["h", "fc.weight"], "outputs": ["logits"]}],
  "outputs": ["logits"]})";

constexpr char kLanguageModel[] = R"({
  "inputs": [{"name": "input_ids", "dtype": "int64", "shape": [-1, -1]},
             {"name": "attention_mask", "dtype": "int64", "shape": [-1, -1]},
             {"name": "position_ids", "dtype": "int64", "shape": [-1, -1]},
             {"name": "past.key", "dtype": "float32", "shape": [-1, -1, -1, 4]},
             {"name": "past.value", "dtype": "float32", "shape": [-1, 1, -1, -1]}],
  "parameters": [{"name": "words", "dtype": "float32", "shape": [6, 4], "initializer": "normal"},
                 {"name": "places", "dtype": "float32", "shape": [32, 4], "initializer": "normal"},
                 {"name": "q.weight", "dtype": "float32", "shape": [4, 4], "initializer": "normal"},
                 {"name": "head.weight", "dtype": "float32", "shape": [4, 6], "initializer": "normal"}],
  "nodes": [{"op": "gather", "inputs": ["words", "input_ids"], "outputs": ["w"]},
            {"op": "gather", "inputs": ["places", "position_ids"], "outputs": ["p"]},
            {"op": "add", "inputs": ["w", "p"], "outputs": ["x"]},
            {"op": "matmul", "inputs": ["x", "q.weight"], "outputs": ["q"]},
            {"op": "cast", "inputs": ["attention_mask"], "outputs": ["seen"], "attrs": {"dtype": "bool"}},
            {"op": "expand_dims", "inputs": ["seen"], "outputs": ["mask"], "attrs": {"axes": [1, 2]}},
            {"op": "multi_head_attention", "inputs": ["q", "x", "x", "mask", "past.key", "past.value"],
             "outputs": ["h", "present.key", "present.value"],
             "attrs": {"q_num_heads": 1, "kv_num_heads": 1, "causal": true}},
            {"op": "matmul", "inputs": ["h", "head.weight"], "outputs": ["logits"]}],
  "outputs": ["logits", "present.key", "present.value"]})";

constexpr char kTextFiles[] = R"({
  "config.json": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 4,
                  "num_attention_heads": 1, "max_position_embeddings": 32, "pad_token_id": 2,
                  "text_config": {"head_dim": 4}},
  "generation_config.json": {"eos_token_id": [1]},
  "genai_config.json": {"model": {"type": "llama", "context_length": 30}},
  "tokenizer_config.json": {"eos_token": "<|im_end|>", "model_max_length": 16, "chat_template": "",
                            "added_tokens_decoder": {"1": {"content": "<|im_end|>"}}},
  "tokenizer.json": {
    "added_tokens": [{"id": 0, "content": "<|im_start|>", "special": true},
                     {"id": 1, "content": "<|im_end|>", "special": true}],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"unk_token": "?", "vocab": {"?": 2, "the": 3, "cat": 4, "sat": 5}}}})";

constexpr const char* kPictureFiles[] = {
    R"({"preprocessor_config.json": {"image_processor_type": "CLIPImageProcessor", "resample": 2,
          "size": {"shortest_edge": 6, "longest_edge": 9}, "crop_size": {"height": 4, "width": 5},
          "image_mean": [0.5, 0.4, 0.3], "image_std": 0.2, "do_flip_channel_order": false},
        "config.json": {"id2label": {"0": "a", "1": "b"}},
        "model.safetensors.index.json": {"weight_map": {"fc.weight": "weights.safetensors"}}})",
    R"({"processor_config.json": {"image_processor": {"size": 5, "crop_pct": 0.9,
          "include_top": true, "rescale_offset": true, "rescale_factor": 0.01}}})",
    R"({"config.json": {"label_names": ["a", "b"], "pretrained_cfg": {"input_size": [3, 4, 5],
          "crop_pct": 0.8, "crop_mode": "squash", "mean": [0, 0, 0], "std": [1, 1, 1]}}})"};

// What only the readers of other formats state.
constexpr char kExported[] = R"({
  "tensors": {
    "fc.weight": {"role": "trains", "transposed": true, "module_rank": 2, "blocks": [["l.weight", 0, 1]],
                  "folded_norm": {"norm": "n", "epsilon": 0.01, "is_affine": true, "axis": 1,
                                  "module_bias": "l.bias", "stored_bias": "fc.bias"}},
    "fc.bias": {"role": "frozen", "blocks": [["m.bias", 1, 2], ["m.bias", 0, 2]], "can_be_fed": true}},
  "tied": {"k.weight": "l.weight"}, "absent": ["gone"],
  "inputs": {"x": {"batch_axis": {"value": 0}, "scales_itself": {"value": [127, 64]}}},
  "outputs": {"logits": {"kind": {"value": "logits"}, "class_axis": {"value": 1},
                         "class_count": {"value": 2}, "class_numbers": {"value": [3, 7]}}},
  "reductions": {"loss": {"value": "mean"}}, "switched_off": {"h": {"by": "user"}}})";

struct Subject {
  Graph graph;  // With no signature.
  std::string data;
};

// It lasts as long as the process.
class Workshop {
 public:
  Workshop() {
    for (const char* name : {"a/1.png", "b/2.png"}) {
      fs::create_directories((folder_ / "pictures" / name).parent_path());
      fs::copy_file("tests/io/fixtures/pictures/colour.png", folder_ / "pictures" / name);
    }
    std::ofstream(folder_ / "table.csv") << kTable;
    std::ofstream(folder_ / "texts.csv") << kTexts;
    std::ofstream(folder_ / "chats.jsonl") << kChats;
  }
  Workshop(const Workshop&) = delete;
  ~Workshop() { fs::remove_all(folder_); }

  void MakeSeeds() {
    const Json text_files = Json::parse(kTextFiles);
    Json encoder_files = text_files;
    encoder_files["config.json"] = {{"model_type", "roberta"}};
    const std::string table = Path("table.csv");
    const Options small = {{"data", table}, {"epochs", 1}, {"layers", 0}, {"weight_decay", 0.0}};
    AddTrained(OrRefuse(TrainPerceptron(small)).model, table);
    AddPublished(kEncoder, Path("texts.csv"), encoder_files, {});
    AddPublished(kLanguageModel, Path("chats.jsonl"), text_files, {{"lora", 1}});
    for (const char* files : kPictureFiles) {
      AddPublished(kPictureModel, Path("pictures"), Json::parse(files), {});
    }
    KeepSeeds({{"model", subjects_.size() - 2},
               {"signature", Json::parse(kExported)},
               {"files", Json::parse(kPictureFiles[0])}});
  }

  void Try(const Json& input) const {
    const Json model = input.value("model", Json());
    const Json use = input.value("use", Json());
    if (!model.is_number_unsigned() || !use.is_number_unsigned()) return;
    const Subject& subject = subjects_[model.get<size_t>() % subjects_.size()];
    Use(use.get<size_t>() % kUses, Write(subject.graph, input), subject.data);
  }

 private:
  static constexpr size_t kUses = 9;

  std::string Path(const char* name) const { return folder_ / name; }

  std::string Write(Graph graph, const Json& input) const {
    const Json files = input.value("files", Json());
    for (const char* name : kFileNames) {
      fs::remove(Path(name));
      if (files.contains(name)) std::ofstream(Path(name)) << files[name];
    }
    if (input.contains("signature")) graph.metadata[kSignatureKey] = input["signature"].dump();
    std::ofstream file(Path("model.fg"), std::ios::binary);
    WriteFg(graph, [&](absl::string_view piece) { file << piece; });
    return Path("model.fg");
  }

  // What was saved must open again.
  static void SaveAndLoad(const Model& model) {
    const absl::Status status = Model::LoadFromMemory(OrRefuse(model.SaveToMemory())).status();
    if (!absl::IsResourceExhausted(status)) RequireOk(status);
  }

  void Use(size_t use, const std::string& path, const std::string& data) const {
    if (use == 0) return Exercise(OrRefuse(LoadGraph(path)));
    const Model model = OrRefuse(Model::Load(path));
    const Options training = {{"data", data}, {"epochs", 1}};
    const Options brief = {{"max_tokens", 3}, {"seed", 1}};
    switch (use) {
      case 1:
        return OrRefuse(Predict(model, {data}).status());
      case 2:
        return OrRefuse(Evaluate(model, {}, {{"data", data}}).status());
      case 3:
        return SaveAndLoad(OrRefuse(Train(model, {}, training)).model);
      case 4:
        if (model.outputs().size() == 1) return OrRefuse(ExplainFiles(model, {data}).status());
        OrRefuse(Chat(model, {{"user", "the cat"}}, brief).status());
        return OrRefuse(Generate(model, "the cat", brief).status());
      case 5:
        OrRefuse(model.Save(Path("weights.safetensors")));
        return SaveAndLoad(OrRefuse(model.WithWeightsFile(
            fs::exists(Path(kIndex)) ? Path(kIndex) : Path("weights.safetensors"))));
      case 6:
        return SaveAndLoad(OrRefuse(Model::Load(path, {{"new_head", 3}})));
      case 7:
        return SaveAndLoad(OrRefuse(Model::Load(path, {{"lora", 1}, {"merge", true}})));
      default:
        return SaveAndLoad(model);
    }
  }

  void KeepSeeds(Json input) const {
    for (size_t use = 0; use < kUses; ++use) {
      input["use"] = use;
      KeepSeed("signature", input.dump());
    }
  }

  void AddTrained(const Model& model, const std::string& data) {
    Graph graph = api::ModelState::Of(model).graph;
    const Json signature = Json::parse(MetadataToSave(graph).at(kSignatureKey));
    graph.EditSignature() = {};
    KeepSeeds({{"model", subjects_.size()}, {"signature", signature}});
    subjects_.push_back({std::move(graph), data});
  }

  // Adds it as it comes, and then as it has been trained.
  void AddPublished(const char* json, const std::string& data, const Json& files, Options options) {
    Graph graph = ReadFgJson(json);
    InitializeParameters(graph, /*seed=*/0);
    graph.metadata[metadata::kImportedFrom] = "ONNX";
    const Json input = {{"model", subjects_.size()}, {"files", files}};
    KeepSeeds(input);
    subjects_.push_back({graph, data});
    options.insert({{"data", data}, {"epochs", 1}});
    const Model model = OrRefuse(Model::Load(Write(graph, input)));
    AddTrained(OrRefuse(Train(model, {}, options)).model, data);
  }

  const fs::path folder_ = fs::temp_directory_path() / absl::StrCat("flatgrad-fuzz-", getpid());
  std::vector<Subject> subjects_;
};

Workshop& TheWorkshop() {
  static Workshop workshop;
  return workshop;
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  Attempt([] { RequireOk(Guarded([] { TheWorkshop().MakeSeeds(); })); });
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] {
    const Json input = ParseBoundedJson(FileOf(data, size).view);
    if (input.is_object()) TheWorkshop().Try(input);
  });
  return 0;
}

}  // namespace flatgrad::testing
