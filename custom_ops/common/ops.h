// Every op, with its arguments in call order. Activations are fp32; weights and the cache are bf16.
#pragma once

#include <math.h>

#include <variant>

#include "arguments.h"
#include "delta_rule.h"

namespace fd {

constexpr int gated_outputs(int inner) { return ceil_div(inner, kGateRun) * 2 * kGateRun; }

constexpr int stacked_outputs(int outputs) { return ceil_div(outputs, kStackUnit) * kStackUnit; }

FD_INLINE bool next_row_follows(const Table<const Row>& rows, int index) {
  return index + 1 < rows.count && rows[index + 1].first_block == rows[index].first_block &&
         rows[index + 1].position == rows[index].position + 1;
}

// An op that launches no kernel, and that a target may lack.
struct HostOp : Arguments {};

// Ops between these two are recorded, not run. Each must have run before with the same shapes, and its
// buffers must outlive the last replay. The result is the graph's number.
struct BeginCapture : HostOp {
  static constexpr auto kName = "begin_capture";
};
struct EndCapture : HostOp {
  static constexpr auto kName = "end_capture";
};
struct Replay : HostOp {
  static constexpr auto kName = "replay";
  int graph = integer("graph");
};

// The GPU's free bytes, or its total.
struct DeviceMemory : HostOp {
  static constexpr auto kName = "device_memory";
  bool total = integer("total");
};

// Sets how many threads the CPU kernels use.
struct UseThreads : HostOp {
  static constexpr auto kName = "use_threads";
  int threads = integer("threads", 1, 1, 4096);
};

// Prepares a large, untouched buffer for the kernels.
struct Reserve : HostOp {
  static constexpr auto kName = "reserve";
  Table<uint8_t> buffer = table<uint8_t>("buffer");
};

// A GPU's ops cannot look at the indices in its memory. These two check the host's copies before they are
// sent, by the rules that the CPU's ops apply to their own arguments.
struct HostCheck : HostOp {
  int vocabulary = integer("vocabulary", 1);
};

struct CheckStep : HostCheck {
  static constexpr auto kName = "check_step";
  int block_size = integer("block_size", 1);
  int cache_blocks = integer("cache_blocks", 1);
  int slots = integer("slots", 1);
  int max_length = integer("max_length", 1);
  Table<const Pick> picks = records<const Pick>("picks", kHost, 0);
  Table<const Row> rows = records<const Row>("rows", kHost);
  Table<const int32_t> blocks = records<const int32_t>("blocks", kHost);
  // These four are for a model with recurrent layers.
  int states = exhausted() ? 0 : integer("states", 1);
  int snapshots = states ? integer("snapshots", 1) : 0;
  int pending = states ? integer("pending", 1) : 0;
  Table<const StateRow> state_rows =
      states ? table<const StateRow>("state_rows", rows.count, 1, kHost) : Table<const StateRow>{};
};

struct CheckSlot : HostCheck {
  static constexpr auto kName = "check_slot";
  Table<const Markers> markers = table<const Markers>("markers", 1, 1, kHost);
  Table<const Slot> slot = table<const Slot>("slot", 1, 1, kHost);
  Table<const int32_t> history = table<const int32_t>("history", kAny, 1, kHost);
};

// Host array to the start of one row of a buffer, running on into later rows.
struct Upload : Arguments {
  static constexpr auto kName = "upload";
  Table<const uint8_t> source = table<const uint8_t>("source", kAny, kAny, kHost);
  Table<uint8_t> target = table<uint8_t>("target");
  int row = integer("row", 0, 1, target.count);
  int64_t bytes = source.count * source.width;
  bool fits = (require(bytes <= (target.count - row) * target.width, "source", "does not fit"), true);
};

// The start of a buffer to a host array.
struct Download : Arguments {
  static constexpr auto kName = "download";
  Table<const uint8_t> source = table<const uint8_t>("source");
  Table<uint8_t> target = table<uint8_t>("target", kAny, kAny, kHost);
  int64_t bytes = target.count * target.width;
  bool fits = (require(bytes <= source.count * source.width, "target", "is too large"), true);
};

// Joins host matrices along their outputs and lays them out for this target. Its result is the bytes
// needed: if `packed` is smaller than that, call again with a larger one.
struct Pack : Arguments {
  static constexpr auto kName = "pack";
  Table<uint8_t> packed = table<uint8_t>("packed", 1);
  Joint joint = Joint(integer("joint", 0, 1, kStacked));
  int bits = weight_bits("bits");
  // On the calling thread alone, beside other ops. Only for quantized weights on a CPU.
  bool in_background = integer("in_background", 0, 1, bits < 16);
  std::vector<Table<const Bf16>> parts = remaining_tables<const Bf16>("parts", kHost);
  int inputs = parts[0].width;
  int outputs = count_outputs();

  // Gated parts are pairs of gate and up, which alternate in runs of kGateRun. Stacked ones are padded.
  int count_outputs() const {
    int64_t count = 0;
    for (const auto& part : parts) {
      require(joint == kJoined || part.count == parts[0].count, "parts", "must be of one size");
      count += part.count;
    }
    require(parts[0].width <= kLargestSize && count + kStackUnit * parts.size() <= kLargestSize, "parts",
            "are too large");
    require(joint != kGated || parts.size() % 2 == 0, "gated parts", "must come in pairs");
    return joint == kJoined ? count : rows_of_each() * int(parts.size()) / (joint == kGated ? 2 : 1);
  }

  // Null for padding.
  const Bf16* row(int output) const {
    size_t part = 0;
    if (joint == kJoined) {
      for (; part < parts.size() && output >= parts[part].count; ++part) output -= parts[part].count;
    } else {
      part = output / rows_of_each(), output %= rows_of_each();
    }
    if (joint == kGated) {
      part = 2 * part + output / kGateRun % 2;
      output = output / (2 * kGateRun) * kGateRun + output % kGateRun;
    }
    return part < parts.size() && output < parts[part].count ? parts[part].row(output) : nullptr;
  }

  int rows_of_each() const {
    return joint == kGated ? gated_outputs(parts[0].count) : stacked_outputs(parts[0].count);
  }
};

// Cache blocks to or from a host array of [layer][block]. Unlike other ops, it may run beside one.
struct CopyBlocks : Arguments {
  static constexpr auto kName = "copy_blocks";
  Table<const int32_t> blocks = table<const int32_t>("blocks", kAny, 1, kHost);
  Table<const uint8_t> host = table<const uint8_t>("host", kAny, kAny, kHost);
  bool read_only = last_was_read_only();
  bool to_device = integer("to_device");
  std::vector<Table<uint8_t>> caches = remaining_tables<uint8_t>("caches", kDevice);

  // Calls copy(to, from, bytes) for each run of adjacent blocks.
  template <class Copy>
  void for_each_run(Copy copy) const {
    const int64_t bytes = caches[0].width;
    require(size_t(host.count) == caches.size() && host.width == blocks.count * bytes, "host",
            "has the wrong shape");
    require(to_device || !read_only, "host", "is read-only");
    for (const auto& cache : caches) {
      for (int i = 0; i < blocks.count; ++i) require_index(blocks[i], cache.count, "a block");
    }
    for (int layer = 0; layer < host.count; ++layer) {
      for (int first = 0, end = 1; first < blocks.count; first = end++) {
        while (end < blocks.count && blocks[end] == blocks[end - 1] + 1) ++end;
        uint8_t* cached = caches[layer].row(blocks[first]);
        uint8_t* staged = const_cast<uint8_t*>(host.row(layer)) + first * bytes;
        copy(to_device ? cached : staged, to_device ? staged : cached, (end - first) * bytes);
      }
    }
  }
};

struct Embed : Arguments {
  static constexpr auto kName = "embed";
  Table<const Row> rows = records<const Row>("rows");
  Weight embedding = weight("embedding");
  Table<float> hidden = table<float>("hidden", rows.count, embedding.inputs);
};

// Each row's RoPE cosines, then its sines.
struct Rotation : Arguments {
  static constexpr auto kName = "rotation";
  Table<const Row> rows = records<const Row>("rows");
  Table<const float> frequencies = table<const float>("frequencies", 1);
  float magnitude = real("magnitude");
  Table<float> rotation = table<float>("rotation", rows.count, 2 * frequencies.width);
  // With these two, each frequency follows one Axis of the row's place.
  Table<const Place> places =
      exhausted() ? Table<const Place>{} : table<const Place>("places", rows.count, 1);
  const int32_t* axes = places.data ? table<const int32_t>("axes", frequencies.width, 1).data : nullptr;

  // A frequency of 0 stands for dimensions that RoPE leaves alone.
  FD_INLINE float length(int pair) const { return frequencies.data[pair] ? magnitude : 1; }

  FD_INLINE float angle(int row, int pair) const {
    if (!axes) return rows[row].position * frequencies.data[pair];
    const Place& place = places[row];
    const int32_t axis = axes[pair];
    return (axis == kAxisY ? place.y : axis == kAxisX ? place.x : place.time) * frequencies.data[pair];
  }
};

struct PagedAttention : Arguments {
  Table<const Row> rows = records<const Row>("rows");
  Table<const int32_t> blocks = table<const int32_t>("blocks", kAny, 1);
  int kv_heads = integer("kv_heads", 1);
  int heads = integer("heads", 1, kv_heads);
  int head_dim = integer("head_dim", 16, 16, 256);
  int block_size = integer("block_size", 16, 16);
  Table<Bf16> cache = table<Bf16>("cache", kAny, int64_t(2) * kv_heads * block_size * head_dim);
  Table<float> qkv = table<float>("qkv", rows.count, int64_t(heads + 2 * kv_heads) * head_dim);
};

// RMSNorm, the QKV product, any bias and norms of heads, and RoPE. Keys and values go to the cache; queries
// stay in `qkv`.
struct ProjectQkv : PagedAttention {
  static constexpr auto kName = "project_qkv";
  Weight projection = weight("projection", qkv.width);
  Table<const float> hidden = table<const float>("hidden", rows.count, projection.inputs);
  const float* norm = optional_row("norm", hidden.width);
  float epsilon = real("epsilon");
  bool rotate = integer("rotate");
  const float* bias = optional_row("bias", qkv.width);
  const float* head_norms = optional_row("head_norms", 2 * head_dim);  // the queries', then the keys'
  Table<const float> rotation =
      rotate ? table<const float>("rotation", rows.count, head_dim) : Table<const float>{};
};

// Grouped-query attention over the cache.
struct Attend : PagedAttention {
  static constexpr auto kName = "attend";
  bool causal = integer("causal");          // if not, the rows are one whole sequence
  bool skip_first = integer("skip_first");  // position 0 is hidden, and no row is at it
  // A hint: how many rows at the start have few neighbours in their sequence, as when decoding.
  int lone_rows = integer("lone_rows", 0, 1, causal ? rows.count : 0);
  Table<float> context = table<float>("context", rows.count, heads* head_dim);
};

// hidden = (add ? hidden : 0) + input x projection, where the input may pass through RMSNorm
struct Project : Arguments {
  static constexpr auto kName = "project";
  int count = integer("count", 1);
  Weight projection = weight("projection");
  Table<const float> input = table<const float>("input", count, projection.inputs);
  Table<float> hidden = table<float>("hidden", count, projection.outputs);
  bool add = integer("add");
  const float* norm = exhausted() ? nullptr : table<const float>("norm", 1, input.width).data;
  float epsilon = norm ? real("epsilon") : 0;
};

// values *= sigmoid(gates)
struct Gate : Arguments {
  static constexpr auto kName = "gate";
  int count = integer("count", 1);
  Table<float> values = table<float>("values", count);
  Table<const float> gates = table<const float>("gates", count, values.width);
};

// A cache of hidden states, in the same blocks as keys and values.
struct PagedHidden : Arguments {
  Table<const Row> rows = records<const Row>("rows");
  Table<const int32_t> blocks = table<const int32_t>("blocks", kAny, 1);
  int block_size = integer("block_size", 1);
  Table<float> hidden = table<float>("hidden", rows.count);
  Table<Bf16> cache = table<Bf16>("cache", kAny, block_size* hidden.width);

  FD_INLINE Bf16* cached(const Row& row, int position) const {
    return cache.row(blocks[row.first_block + position / block_size]) + position % block_size * hidden.width;
  }
};

// Caches RMSNorm(hidden) at each row's position.
struct KeepHidden : PagedHidden {
  static constexpr auto kName = "keep_hidden";
  Table<const float> norm = table<const float>("norm", 1, hidden.width);
  float epsilon = real("epsilon");
};

// hidden = what is cached at the position before each row's, or zeros at position 0
struct RecallHidden : PagedHidden {
  static constexpr auto kName = "recall_hidden";
};

struct LayerNorm : Arguments {
  static constexpr auto kName = "layer_norm";
  int count = integer("count", 1);
  Table<const float> input = table<const float>("input", count);
  Table<const float> norm = table<const float>("norm", 1, input.width);
  float epsilon = real("epsilon");
  Table<const float> shift = table<const float>("shift", 1, input.width);
  Table<float> out = table<float>("out", count, input.width);
};

// The two approximations are x * sigmoid(linear * x + cubic * x^3).
FD_INLINE float gelu_linear(Gelu form) { return form == Gelu::kQuick ? 1.702f : 1.59576912f; }
FD_INLINE float gelu_cubic(Gelu form) { return form == Gelu::kQuick ? 0 : 1.59576912f * 0.044715f; }

FD_INLINE float erf_gelu(float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); }

// values += bias, and then GELU if asked for
struct AddBias : Arguments {
  static constexpr auto kName = "add_bias";
  int count = integer("count", 1);
  Table<float> values = table<float>("values", count);
  Table<const float> bias = table<const float>("bias", 1, values.width);
  Gelu gelu = Gelu(integer("gelu", 0, 1, int(Gelu::kErf)));
};

// hidden += (silu(gate) * up) x down, where gate and up are products of RMSNorm(hidden)
struct AddGatedMlp : Arguments {
  static constexpr auto kName = "add_gated_mlp";
  int count = integer("count", 1);
  Weight down = weight("down");
  Weight gate_up = weight("gate_up", gated_outputs(down.inputs), down.outputs);
  Table<float> hidden = table<float>("hidden", count, down.outputs);
  Table<const float> norm = table<const float>("norm", 1, hidden.width);
  float epsilon = real("epsilon");
};

// Experts of one size, and the router that chooses among them. Shared experts follow the routed ones.
struct ExpertBank {
  Table<const float> gates, bias;  // a further row of gates weighs the shared experts, through a sigmoid
  Weight down, gate_up;
  int first, experts;  // among the experts of all banks
};

// hidden += the weighted sum of the gated MLPs that the router chooses for each row
struct AddExperts : Arguments {
  static constexpr auto kName = "add_experts";
  int count = integer("count", 1);
  Table<float> hidden = table<float>("hidden", count);
  Table<const float> norm = table<const float>("norm", 1, hidden.width);
  float epsilon = real("epsilon");
  int chosen = integer("chosen", 1);
  int shared = integer("shared", 0, 1, kMaxExperts);
  bool normalize = integer("normalize");
  ExpertBank text = bank(0, shared);
  // With these two, the rows of images choose from their own bank. They still take the shared experts.
  Table<const Place> places = exhausted() ? Table<const Place>{} : table<const Place>("places", count, 1);
  ExpertBank vision = places.data ? bank(text.experts, 0) : ExpertBank{};
  int experts = text.experts + vision.experts, taken = chosen + shared;

  FD_INLINE ExpertBank bank_of(int row) const { return places.data && places[row].vision ? vision : text; }

  ExpertBank bank(int first, int unrouted) {
    const auto gates = table<const float>("gates", kAny, hidden.width);
    const auto bias = table<const float>("bias", 1);
    require(gates.count == bias.width || (unrouted && gates.count == bias.width + 1), "bias",
            "has the wrong width");
    const int size = bias.width + unrouted;
    require(chosen <= bias.width && size <= kMaxExperts, "gates", "has the wrong number of rows");
    const Weight down = weight("down", int64_t(size) * stacked_outputs(hidden.width));
    const Weight gate_up = weight("gate_up", int64_t(size) * gated_outputs(down.inputs), hidden.width);
    return {gates, bias, down, gate_up, first, size};
  }
};

// RMSNorm and the output head, for the picked rows alone.
struct Logits : Arguments {
  static constexpr auto kName = "logits";
  Table<const Pick> picks = records<const Pick>("picks");
  Weight head = weight("head");
  Table<const float> hidden = table<const float>("hidden", kAny, head.inputs);
  Table<const float> norm = table<const float>("norm", 1, hidden.width);
  float epsilon = real("epsilon");
  Table<float> logits = table<float>("logits", picks.count, head.outputs);
  // For a guess: a target may score the likeliest tokens again, with this better copy of the head.
  Weight better_head = exhausted() ? Weight{} : weight("better_head", head.outputs, head.inputs);
};

// Puts each pick's own token into its slot's history, where a later pick of the slot finds it.
struct WriteDrafts : Arguments {
  static constexpr auto kName = "write_drafts";
  Table<const Pick> picks = records<const Pick>("picks");
  Table<const Row> rows = table<const Row>("rows", kAny, 1);
  Table<int32_t> history = table<int32_t>("history");
};

struct Sampling : Arguments {
  Table<const Pick> picks = records<const Pick>("picks");
  Table<const Markers> markers = table<const Markers>("markers", 1, 1);
  Table<const TokenText> texts = table<const TokenText>("texts", kAny, 1);
  Table<Slot> slots = table<Slot>("slots", kAny, 1);
  Table<int32_t> history = table<int32_t>("history", slots.count);
  Table<Outcome> outcomes = table<Outcome>("outcomes", picks.count, 1);
  // For a pick whose answer a grammar holds, its row of `masks`; else a MaskRow.
  Table<const int32_t> mask_rows = table<const int32_t>("mask_rows", picks.count, 1);
};

// Writes each pick's sample to `outcomes`, and leaves the logits as they are.
struct Sample : Sampling {
  static constexpr auto kName = "sample";
  Table<const float> logits = table<const float>("logits", picks.count, texts.count);
  Table<const uint32_t> masks =
      table<const uint32_t>("masks", kAny, ceil_div(texts.count, 32));  // a bit a token
};

// Advances each slot's thinking state over its samples: forces think_end_id when reasoning_index has run
// out, keeps need_think_end, labels the tokens, and applies the end-of-text and length stops.
struct PostProcessNormal : Sampling {
  static constexpr auto kName = "post_process_normal";
};

// The raw model's log-probability of each outcome's token, and its `top` likeliest tokens.
struct Score : Arguments {
  static constexpr auto kName = "score";
  Table<const Outcome> outcomes = records<const Outcome>("outcomes");
  Table<const float> logits = table<const float>("logits", outcomes.count);
  int top = integer("top", 0, 1, logits.width < kMaxTopLogprobs ? logits.width : kMaxTopLogprobs);
  Table<Scores> scores = table<Scores>("scores", outcomes.count, 1);
};

using Op = std::variant<BeginCapture, EndCapture, Replay, DeviceMemory, UseThreads, Reserve, CheckStep,
                        CheckSlot, Upload, Download, Pack, CopyBlocks, Embed, Rotation, ProjectQkv, Attend,
                        DeltaRule, Project, Gate, KeepHidden, RecallHidden, LayerNorm, AddBias, AddGatedMlp,
                        AddExperts, Logits, WriteDrafts, Sample, PostProcessNormal, Score>;

}  // namespace fd
