#include "io/models/beside/text_configs.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "io/files/input_file.h"
#include "io/files/job_files.h"
#include "io/files/json.h"
#include "io/files/paths.h"
#include "io/models/beside/config_files.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad {
namespace {

using Words = std::initializer_list<const char*>;
using runtime::OpKind;
using runtime::Walk;

constexpr int64_t kMostTokens = int64_t{1} << 24;  // transformers writes 1e30 for no limit.

// Of the first of those fields that holds one; else -1.
int64_t CountIn(const Json& object, Words names) {
  for (const char* name : names) {
    const Json& field = FieldOf(object, name);
    if (field.is_number_unsigned() && field.get<uint64_t>() <= kMostTokens) return field;
  }
  return -1;
}

bool HoldsAny(absl::string_view text, Words words) {
  const std::string lower = absl::AsciiStrToLower(text);
  return std::ranges::any_of(words,
                             [&](const char* word) { return absl::StrContains(lower, word); });
}

struct Configs {
  explicit Configs(const std::string& folder) {
    const auto read = [&](const char* name) {
      Json json = folder.empty() ? Json() : AnyObjectIn(PathBeside(folder, name));
      if (!json.empty()) absl::StrAppend(&names, names.empty() ? "" : ", ", name);
      return json;
    };
    const Json built = read("genai_config.json");
    genai = FieldOf(built, "model");
    model = read("config.json");
    if (FieldOf(model, "text_config").is_object()) model.update(Json(model["text_config"]));
    generation = read("generation_config.json");
    if (generation.empty()) generation = built.empty() ? model : FieldOf(built, "search");
    tokenizer = read("tokenizer_config.json");
  }

  Json genai;
  Json model;
  Json generation;  // From the first file that says how to generate.
  Json tokenizer;
  std::string names;  // Of those that exist.
};

// Which of its fields an input is for, by its name. Null for the tokens, or for something else.
std::string TextInput::*RoleOf(const std::string& name) {
  if (name == "use_cache_branch") return &TextInput::has_past;
  if (HoldsAny(name, {"encoder_", "global_", "labels", "pixel"})) return nullptr;
  if (HoldsAny(name, {"attention_mask", "input_mask"}) || name == "mask") return &TextInput::mask;
  if (HoldsAny(name, {"position_ids"}) || name == "positions") return &TextInput::positions;
  return HoldsAny(name, {"token_type_ids", "segment_ids", "input_type_ids"}) ? &TextInput::segments
                                                                             : nullptr;
}

// Without `must_have_tokens`, only an input with the usual name counts as those.
std::optional<TextInput> InputsOf(const Graph& graph, bool must_have_tokens) {
  TextInput text{.basis = {Authority::kFile, "the names of its inputs"}};
  std::vector<std::string> others;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) continue;
    const std::string& name = graph.NameOf(leaf.value);
    const auto role = RoleOf(name);
    // A model that also reads pictures has a position along each of their axes.
    const bool has_axes = role == &TextInput::positions && leaf.shape && leaf.shape->size() == 3 &&
                          leaf.shape->front() > 0;
    if (has_axes) text.position_axes = leaf.shape->front();
    const size_t rank = role == &TextInput::has_past ? 1 : has_axes ? 3 : 2;
    if (leaf.shape && leaf.shape->size() != rank) continue;
    if (role != nullptr && (text.*role).empty()) {
      text.*role = name;
    } else if (IsInteger(leaf.dtype.value_or(kInt64)) && !HoldsAny(name, {"label", "target"})) {
      others.push_back(name);
    }
  }
  if (std::ranges::count(others, "input_ids") > 0) {
    text.tokens = "input_ids";
  } else if (must_have_tokens && others.size() == 1) {
    text.tokens = others[0];
    text.basis = {Authority::kGuess, "the only input that can take tokens"};
  }
  return text.tokens.empty() ? std::nullopt : std::optional(text);
}

// The sizes that a cache's declaration leaves open: its heads, and their width.
std::pair<int64_t, int64_t> HeadsIn(const Configs& configs) {
  const Json& decoder = FieldOf(configs.genai, "decoder");
  const Json& json = decoder.is_object() ? decoder : configs.model;
  const int64_t queries = CountIn(json, {"num_attention_heads", "n_head", "num_heads"});
  const int64_t heads = CountIn(json, {"num_key_value_heads", "num_kv_heads"});
  const int64_t width = CountIn(json, {"head_size", "head_dim", "d_kv"});
  const int64_t all = CountIn(json, {"hidden_size", "n_embd", "d_model"});
  return {heads > 0 ? heads : queries,
          width > 0 || queries <= 0 || all <= 0 ? width : all / queries};
}

// An output is named after its input. Where none is, as torch.onnx.export leaves them, the last
// outputs are in the inputs' order.
std::vector<Cache> CachesOf(const Graph& graph, const Configs& configs) {
  const auto [heads, width] = HeadsIn(configs);
  std::vector<Cache> caches;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput || !leaf.shape || !leaf.dtype) continue;
    const std::string& name = graph.NameOf(leaf.value);
    const bool shares_a_head = leaf.shape->size() == 3 && absl::EndsWith(name, "key_value");
    const bool is_state = HoldsAny(name, {"conv", "recurrent", "ssm"}) && leaf.shape->size() > 1;
    if (!HoldsAny(name, {"past", "cache"})) continue;
    if (leaf.shape->size() != 4 && !shares_a_head && !is_state) continue;
    Cache cache{name,
                absl::StrReplaceAll(name, {{"past_key_values", "present"}, {"past", "present"}}),
                {*leaf.dtype, *leaf.shape},
                is_state        ? Cache::kNoTokenAxis
                : shares_a_head ? 1
                                : 2};
    Shape& shape = cache.empty.shape;
    shape[0] = 1;
    if (!is_state) {
      if (shape[cache.token_axis] != kAnySize) continue;
      shape[cache.token_axis] = 0;
      if (shape[1] == kAnySize) shape[1] = heads;
      if (!shares_a_head && shape[3] == kAnySize) shape[3] = width;
    }
    caches.push_back(std::move(cache));
  }
  const auto has_output = [&](const Cache& cache) {
    return std::ranges::count(graph.outputs, graph.Find(cache.output)) > 0;
  };
  if (graph.outputs.size() == caches.size() + 1 && std::ranges::none_of(caches, has_output)) {
    for (size_t at = 0; at < caches.size(); ++at) {
      caches[at].output = graph.NameOf(graph.outputs[at + 1]);
    }
  }
  std::erase_if(caches, std::not_fn(has_output));
  return caches;
}

// The stored tables whose rows are looked up.
struct Embeddings {
  const Leaf* tokens = nullptr;
  int64_t positions = 0;  // The rows of that table, or 0.
};

Embeddings EmbeddingsOf(const Graph& graph, const TextInput& text) {
  const Walk walk(graph);
  Embeddings found;
  std::vector<const Leaf*> others;
  for (const Node& node : graph.nodes) {
    if (!walk.Is(node, {"gather"}) || OperandOf(node, 1) == kNoValue) continue;
    const Leaf* table = walk.LeafOf(node.inputs[0]);
    if (table == nullptr || !table->data || table->data.rank() != 2) continue;
    const std::string& index = graph.NameOf(walk.Skip(node.inputs[1], {OpKind::kSameOrder}));
    if (index == text.tokens) {
      found.tokens = table;
    } else if (index != text.segments) {
      others.push_back(table);
    }
  }
  constexpr int64_t kFewestPositions = 32;  // Segments have fewer rows.
  for (const Leaf* table : others) {
    const Shape& shape = table->data.shape();
    if (found.tokens != nullptr && shape[1] == found.tokens->data.shape()[1] &&
        shape[0] >= kFewestPositions && found.positions == 0) {
      found.positions = shape[0];
    }
  }
  return found;
}

void FindNextToken(const Graph& graph, const Configs& configs, const Embeddings& embeddings,
                   TextInput& text) {
  if (graph.outputs.empty()) return;
  const ValueId named = graph.Find("logits");
  const ValueId logits = std::ranges::count(graph.outputs, named) > 0 ? named : graph.outputs[0];
  const std::string& name = graph.NameOf(logits);
  if (HoldsAny(name, {"hidden", "present", "embed"})) return;
  const Json& architectures = FieldOf(configs.model, "architectures");
  const auto is_causal = [](const Json& each) {
    return each.is_string() && HoldsAny(each.get<std::string>(), {"forcausallm", "lmheadmodel"});
  };
  if (!text.caches.empty() || FieldOf(configs.genai, "decoder").is_object() ||
      std::ranges::any_of(architectures, is_causal)) {
    text.next_token = name;
  } else if (architectures.empty() && text.segments.empty() && embeddings.tokens != nullptr) {
    const auto count = MeaningOf(graph, logits).class_count;
    if (!count || count->value != embeddings.tokens->data.shape()[0]) return;
    text.next_token = name;
    text.basis = {Authority::kGuess, "it has a score for each token"};
  }
}

Ints StopTokensIn(const Configs& configs) {
  constexpr size_t kMostStops = 64;
  Ints tokens;
  const auto add = [&](const Json& token) {
    if (tokens.size() == kMostStops) return;
    if (!token.is_number_unsigned() || token.get<uint64_t>() > kMostTokens) return;
    if (std::ranges::count(tokens, token.get<int64_t>()) == 0) tokens.push_back(token);
  };
  const Json& last = FieldOf(configs.tokenizer, "eos_token");
  const Json& spelling = last.is_object() ? FieldOf(last, "content") : last;
  for (const auto& [number, added] : FieldOf(configs.tokenizer, "added_tokens_decoder").items()) {
    uint32_t token = 0;
    if (spelling.is_string() && FieldOf(added, "content") == spelling &&
        absl::SimpleAtoi(number, &token)) {
      add(token);
    }
  }
  for (const Json* config : {&configs.generation, &configs.genai, &configs.model}) {
    const Json& stated = FieldOf(*config, "eos_token_id");
    for (const Json& token : stated) add(token);  // A lone number counts as a list of one.
    if (!stated.empty()) break;  // config.json may still have the token of another vocabulary.
  }
  return tokens;
}

// Of what changes the likeliest token. Whether to draw tokens, and how, is left to the user.
void ReadGeneration(const Json& generation, TextInput& text) {
  const Json& penalty = FieldOf(generation, "repetition_penalty");
  if (penalty.is_number() && penalty > 0) text.repetition_penalty = penalty;
  for (const char* name :
       {"bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id",
        "min_length", "min_new_tokens", "no_repeat_ngram_size", "num_beams", "sequence_bias",
        "stop_strings", "suppress_tokens"}) {
    const Json& field = FieldOf(generation, name);
    const int off = absl::string_view(name) == "num_beams" ? 1 : 0;
    if (!field.empty() && field != off) text.unfollowed.emplace_back(name);
  }
}

void FindLengths(const Graph& graph, const Configs& configs, const Embeddings& embeddings,
                 TextInput& text) {
  const Json& type = FieldOf(configs.model, "model_type");
  const bool skips_two = type.is_string()
                             ? HoldsAny(type.get<std::string>(), {"roberta", "camembert", "mpnet"})
                             : embeddings.positions % 8 == 2;
  const int64_t skipped = skips_two ? 2 : 0;
  // OPT has two spare rows too, but adds that offset itself.
  text.first_position = type.is_string() || text.next_token.empty() ? skipped : 0;
  const int64_t context = CountIn(configs.genai, {"context_length"});
  const int64_t stated =
      CountIn(configs.model, {"max_position_embeddings", "n_positions", "n_ctx"});
  const std::optional<Shape>& declared = graph.FindLeaf(graph.Find(text.tokens))->shape;
  for (const int64_t limit :
       {context, stated - skipped, embeddings.positions - skipped,
        // A language model's tokenizer may state the shorter length at which it was last tuned.
        text.next_token.empty() || std::max(stated, context) <= 0
            ? CountIn(configs.tokenizer, {"model_max_length"})
            : 0,
        declared && text.caches.empty() ? (*declared)[1] : 0}) {
    if (limit > 0 && (text.longest == 0 || limit < text.longest)) text.longest = limit;
  }
}

std::optional<TextInput> Found(const Graph& graph, const std::string& folder,
                               bool must_have_tokens) {
  std::optional<TextInput> text = InputsOf(graph, must_have_tokens);
  if (!text) return text;
  const Configs configs(folder);
  if (text->basis.authority == Authority::kFile && !configs.names.empty()) {
    text->basis.evidence = configs.names;
  }
  const Embeddings embeddings = EmbeddingsOf(graph, *text);
  text->caches = CachesOf(graph, configs);
  FindNextToken(graph, configs, embeddings, *text);
  if (!text->next_token.empty()) {
    text->stop_tokens = StopTokensIn(configs);
    ReadGeneration(configs.generation, *text);
  }
  text->pad_token =
      std::max(CountIn(configs.model, {"pad_token_id"}), CountIn(configs.genai, {"pad_token_id"}));
  FindLengths(graph, configs, embeddings, *text);
  return text;
}

// Without what an edit of the graph has taken away.
std::optional<TextInput> StoredIn(const Graph& graph) {
  const TextInput* stated = graph.signature().preparation.text.get();
  const auto is_input = [&](const std::string& name) {
    const Leaf* leaf = graph.FindLeaf(graph.Find(name));
    return leaf != nullptr && leaf->kind == LeafKind::kInput;
  };
  if (stated == nullptr || !is_input(stated->tokens)) return std::nullopt;
  TextInput text = *stated;
  for (std::string* name : {&text.mask, &text.positions, &text.segments, &text.has_past}) {
    if (!is_input(*name)) name->clear();
  }
  std::erase_if(text.caches, [&](const Cache& cache) {
    return !is_input(cache.input) || graph.Find(cache.output) == kNoValue;
  });
  if (graph.Find(text.next_token) == kNoValue) text.next_token.clear();
  return text;
}

bool LiesBeside(const std::string& folder, const char* name) {
  return !folder.empty() && IsFile(PathBeside(folder, name));
}

// tokenizer_config.json may list several, of which the first is the usual one.
std::string ChatTemplateIn(const std::string& folder) {
  if (LiesBeside(folder, "chat_template.jinja")) {
    constexpr size_t kMostBytes = size_t{1} << 20;  // Its control tokens come well before that.
    const std::string path = PathBeside(folder, "chat_template.jinja");
    const auto head = Guarded([&] { return InputFile::Open(path).Part(0, kMostBytes).Read(); });
    if (head.ok()) return std::string(head->view);
  }
  const Json config = AnyObjectIn(PathBeside(folder, "tokenizer_config.json"));
  const Json& stated = FieldOf(config, "chat_template");
  const Json& text = stated.is_array() && !stated.empty() ? FieldOf(stated[0], "template") : stated;
  return text.is_string() ? text.get<std::string>() : "";
}

}  // namespace

void DescribeText(Graph& graph, const std::string& folder) {
  const bool has_tokenizer = LiesBeside(folder, "tokenizer.json");
  std::optional<TextInput> text = StoredIn(graph);
  if (!text) text = Found(graph, folder, has_tokenizer && graph.signature().preparation.empty());
  if (!text) return graph.EditSignature().preparation.text.reset();
  if (text->position_axes > 0 && !text->positions.empty()) {
    graph.EditSignature().ports.inputs[text->positions].batch_axis = {1, text->basis};
  }
  // Transformers.js's files ask for how many of the last tokens to score, and take 0 for all.
  if (Leaf* kept = graph.FindLeaf(graph.Find("num_logits_to_keep"));
      kept != nullptr && !kept->data && kept->shape == Shape()) {
    kept->data = Tensor::Scalar(kept->dtype.value_or(kInt64), 0);
  }
  if (has_tokenizer) {
    text->tokenizer = PathBeside(folder, "tokenizer.json");
    JobFiles::NoteOpened(text->tokenizer);  // It is read later, but no output may replace it.
  }
  if (!text->next_token.empty() && !folder.empty()) text->chat_template = ChatTemplateIn(folder);
  graph.EditSignature().preparation.text = std::make_shared<TextInput>(*std::move(text));
}

void StateTokenizer(Graph& graph, const std::string& path) {
  std::optional<TextInput> text = StoredIn(graph);
  if (!text) text = Found(graph, "", /*must_have_tokens=*/true);
  if (!text) {
    Refuse(
        "--tokenizer is given, but no input is named \"input_ids\", and there is not just one "
        "that takes integers as [batch, length].");
  }
  text->tokenizer = Absolute(path);
  text->tokenizer_is_chosen = true;
  graph.EditSignature().preparation.text = std::make_shared<TextInput>(*std::move(text));
}

}  // namespace flatgrad
