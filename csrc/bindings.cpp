// The module foredraft._native. Entry points check shapes and bounds. Those that are marked
// WithoutGil release the GIL for the whole call.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace foredraft;

namespace {

using Ids = std::vector<int>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using PackedBytes = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;
using Ints = nb::ndarray<const int, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using LogitRows = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using FloatArray = nb::ndarray<nb::numpy, float>;
using GivenRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using StatePlanFields = std::tuple<int, int, Ids, std::vector<std::pair<int, int>>>;
using SegmentFields = std::tuple<Ids, int, Ids, Ids, int, Ids, StatePlanFields>;
using HistoryFields = std::tuple<Ints, Ints, Ids>;
using SampleRequestFields =
    std::tuple<int, const Sampling*, int, std::optional<HistoryFields>, std::optional<Bytes>>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Moves `value` to the heap, where it lives as long as the capsule. A NumPy array can then own it.
template <class T>
std::pair<T*, nb::capsule> move_to_capsule(T value) {
  T* kept = new T(std::move(value));
  return {kept, nb::capsule(kept, [](void* data) noexcept { delete static_cast<T*>(data); })};
}

void run_program(Program& program, std::vector<SegmentFields> fields,
                 const std::optional<GivenRows>& given_rows) {
  std::vector<Segment> segments;
  for (auto& [pages, start, tokens, parents, num_logits, window_pages, state] : fields) {
    auto& [source, length, log, saves] = state;
    segments.push_back({std::move(pages),
                        start,
                        std::move(tokens),
                        std::move(parents),
                        num_logits,
                        std::move(window_pages),
                        {source, length, std::move(log), std::move(saves)}});
  }
  ForwardBatch batch(std::move(segments));
  if (given_rows) {
    batch.given_rows = given_rows->data();
    batch.given_floats = given_rows->size();
  }
  program.run(batch);
}

FloatArray take_buffer(Program& program, int number) {
  const auto [buffer, owner] = move_to_capsule(program.take(number));
  return FloatArray(buffer->memory.data(), {size_t(buffer->rows), size_t(buffer->width)}, owner,
                    {int64_t(buffer->stride()), 1});
}

const float* row_of(const LogitRows& logits, int row) {
  require(row >= 0 && size_t(row) < logits.shape(0), "no such row of logits");
  require(logits.shape(1) > 0 && logits.stride(1) == 1, "a row of logits must be contiguous");
  return logits.data() + row * logits.stride(0);
}

SampleRequest to_request(SampleRequestFields& fields) {
  auto& [row, sampling, position, history, allowed] = fields;
  require(sampling != nullptr, "a request needs its sampling settings");
  SampleRequest request{row, sampling, position, std::nullopt, std::nullopt};
  if (history) {
    auto& [tokens, counts, path] = *history;
    require(tokens.size() == counts.size(), "a history needs a count for each token");
    request.history = History{tokens.data(), counts.data(), tokens.size(), std::move(path)};
  }
  if (allowed) request.allowed = Mask{allowed->data(), allowed->size()};
  return request;
}

auto rows_top_k(Device& device, const LogitRows& logits, std::vector<SampleRequestFields> requests,
                int count, bool noisy) {
  require(count > 0, "top-k needs a count of at least 1");
  std::vector<std::tuple<Ids, std::vector<double>, int>> results(requests.size());
  device.pool.run(int(requests.size()), [&](int index, int) {
    const SampleRequest request = to_request(requests[index]);
    TopK best = top_k(device.kernels, row_of(logits, request.row), int(logits.shape(1)), request,
                      count, noisy);
    results[index] = {std::move(best.tokens), std::move(best.scores), best.eligible};
  });
  return results;
}

FloatArray row_probabilities(Device& device, const LogitRows& logits, SampleRequestFields fields) {
  const SampleRequest request = to_request(fields);
  const FixedFloatMode mode;
  const auto [values, owner] = move_to_capsule(
      probabilities(device.kernels, row_of(logits, request.row), int(logits.shape(1)), request));
  return FloatArray(values->data(), {values->size()}, owner);
}

auto rows_logprobs(Device& device, const LogitRows& logits, std::vector<std::pair<int, int>> picks,
                   int count) {
  std::vector<std::tuple<double, Ids, std::vector<double>>> results(picks.size());
  device.pool.run(int(picks.size()), [&](int index, int) {
    const auto [row, token] = picks[index];
    const int vocab_size = int(logits.shape(1));
    require(0 <= token && token < vocab_size, "token out of range");
    auto [chosen, top] =
        log_probabilities(device.kernels, row_of(logits, row), vocab_size, token, count);
    results[index] = {chosen, std::move(top.tokens), std::move(top.scores)};
  });
  return results;
}

}  // namespace

NB_MODULE(_native, module) {
  // A daemon thread may still hold a model when the interpreter exits, which is no leak.
  nb::set_leak_warnings(false);

  module.attr("PAGE_SIZE") = kPageSize;
  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.def("instruction_sets", &instruction_sets);

  nb::enum_<Format> formats(module, "Format");
  for (const FormatTraits& each : kFormats) formats.value(each.name, each.format);
  formats.def_prop_ro(
      "stored_type", [](Format format) { return traits(format).stored_type; },
      "The GGUF tensor type whose rows Matrix.fill reads as this format.");
  formats.def_prop_ro(
      "bits", [](Format format) { return traits(format).bits; },
      "The size of one weight, without its block's scale and offset.");
  formats.def_prop_ro("is_quantized", [](Format format) { return is_quantized(format); });
  formats.def("can_fill", &can_pack, "packed"_a,
              "Whether rows stored in this format can fill a matrix of the format `packed`.");

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::Silu)
      .value("gelu", Activation::Gelu)
      .value("sigmoid", Activation::Sigmoid)
      .value("clamped_swiglu", Activation::ClampedSwiglu);

  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<int, uint64_t, double, int, double, double, float, float, float,
                    std::vector<std::pair<int, float>>, Ids, int>(),
           "vocabulary"_a, "seed"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a,
           "repetition_penalty"_a, "presence_penalty"_a, "frequency_penalty"_a, "bias"_a,
           "withheld"_a, "withheld_until"_a);

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("halt", [](Device& device) { device.halted = true; })
      .def("top_k", &rows_top_k, "logits"_a, "requests"_a, "count"_a, "noisy"_a, WithoutGil())
      .def("probabilities", &row_probabilities, "logits"_a, "request"_a)
      .def("logprobs", &rows_logprobs, "logits"_a, "picks"_a, "count"_a, WithoutGil());

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Format, int, int, int>(), "format"_a, "outputs"_a, "inputs"_a, "count"_a = 1)
      .def(
          "__init__",
          [](Matrix* matrix, Format format, int outputs, int inputs, int count,
             const Bytes& packed) {
            new (matrix) Matrix(format, outputs, inputs, count, packed.data(), packed.size());
          },
          "format"_a, "outputs"_a, "inputs"_a, "count"_a, "packed"_a.noconvert(),
          nb::keep_alive<1, 6>(), "Reads another matrix's `packed` bytes in place.")
      .def_prop_ro(
          "packed",
          [](const Matrix& matrix) { return PackedBytes(matrix.data(), {matrix.size()}); },
          nb::rv_policy::reference_internal)
      .def_static("bytes", &Matrix::bytes, "format"_a, "outputs"_a, "inputs"_a, "count"_a = 1)
      .def_ro("format", &Matrix::format)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def(
          "fill",
          [](Matrix& matrix, const Device& device, int first, Format stored, const Bytes& rows,
             const std::optional<Bytes>& codebook) {
            matrix.fill(device, first, stored, rows.data(), rows.size(),
                        codebook ? Codebook{codebook->data(), codebook->size()} : Codebook{});
          },
          "device"_a, "first"_a, "stored"_a, "rows"_a, "codebook"_a.none() = nb::none(),
          WithoutGil());

  using Weights = std::shared_ptr<Matrix>;
  using Vector = std::vector<float>;
  nb::class_<ExpertWeights>(module, "ExpertWeights")
      .def(nb::init<Weights, Weights, Weights, Vector, Vector, Vector, Vector>(), "gate"_a, "up"_a,
           "down"_a, "gate_bias"_a, "up_bias"_a, "down_bias"_a, "scales"_a);

  nb::class_<SparseOutput>(module, "SparseOutput")
      .def(nb::init<Weights, Ids, int>(), "matrix"_a, "tokens"_a, "vocabulary"_a)
      .def("assign", &SparseOutput::assign, "device"_a, "whole"_a, "rows"_a, "tokens"_a,
           WithoutGil());

  nb::class_<StateFloats>(module, "StateFloats")
      .def(nb::init<size_t, size_t>(), "slot"_a, "log_row"_a)
      .def_ro("slot", &StateFloats::slot)
      .def_ro("log_row", &StateFloats::log_row);

  nb::class_<ConvolutionShape>(module, "ConvolutionShape")
      .def(nb::init<int, int>(), "channels"_a, "taps"_a)
      .def_prop_ro("size", &ConvolutionShape::size);

  nb::class_<DeltaShape>(module, "DeltaShape")
      .def(nb::init<int, int, int, int, bool>(), "key_heads"_a, "value_heads"_a, "key_dim"_a,
           "value_dim"_a, "cyclic_heads"_a)
      .def_prop_ro("size", &DeltaShape::size);

  nb::class_<StateCache>(module, "StateCache")
      .def(nb::init<StateFloats, int, int>(), "size"_a, "slots"_a, "log_rows"_a);

  nb::class_<KvShape>(module, "KvShape")
      .def(nb::init<int, int, std::optional<int>, bool>(), "kv_heads"_a, "head_dim"_a,
           "window"_a.none(), "is_int8"_a = false);

  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<std::vector<KvShape>, int>(), "layers"_a, "pages"_a)
      .def_static("page_bytes", &KvCache::page_bytes, "layers"_a)
      .def("move", &KvCache::move, "device"_a, "pages"_a, "moves"_a, WithoutGil());

  nb::class_<Program>(module, "Program")
      .def(nb::init<std::shared_ptr<Device>>(), "device"_a)
      .def("add_buffer", &Program::add_buffer, "width"_a)
      .def("embed", &Program::embed, "table"_a, "by_position"_a, "out"_a)
      .def("given_rows", &Program::given_rows, "out"_a)
      .def("norm", &Program::norm, "x"_a, "weight"_a, "epsilon"_a, "subtract_mean"_a, "out"_a)
      .def("affine", &Program::affine, "x"_a, "factor"_a, "bias"_a, "out"_a)
      .def("add", &Program::add, "x"_a, "other"_a, "out"_a)
      .def("multiply", &Program::multiply, "x"_a, "other"_a, "out"_a)
      .def("soft_cap", &Program::soft_cap, "x"_a, "cap"_a, "out"_a)
      .def("columns", &Program::columns, "x"_a, "first"_a, "out"_a)
      .def("position_factors", &Program::position_factors, "slope"_a, "period"_a, "out"_a)
      .def("linear", &Program::linear, "x"_a, "matrices"_a, "residual"_a.none(), "outs"_a)
      .def("rope_cos_sin", &Program::rope_cos_sin, "frequencies"_a, "offset"_a, "out"_a)
      .def("rotary", &Program::rotary, "x"_a, "cos_sin"_a, "head_dim"_a, "out"_a)
      .def("write_kv", &Program::write_kv, "keys"_a, "values"_a, "cache"_a, "layer"_a)
      .def("attention", &Program::attention, "queries"_a, "cache"_a, "layer"_a, "scale"_a,
           "sinks"_a, "logit_rows_only"_a, "is_causal"_a, "out"_a)
      .def("use_states", &Program::use_states, "cache"_a)
      .def("convolve", &Program::convolve, "x"_a, "shape"_a, "weight"_a, "offset"_a, "out"_a)
      .def("delta_rule", &Program::delta_rule, "queries"_a, "keys"_a, "values"_a, "decays"_a,
           "betas"_a, "shape"_a, "rates"_a, "offset"_a, "out"_a)
      .def("experts", &Program::experts, "x"_a, "router_logits"_a, "weights"_a, "activation"_a,
           "top_k"_a, "renormalize"_a, "out"_a)
      .def("activate", &Program::activate, "kind"_a, "x"_a, "up"_a.none(), "out"_a)
      .def("keep_logit_rows", &Program::keep_logit_rows, "x"_a, "out"_a)
      .def("concat", &Program::concat, "parts"_a, "out"_a)
      .def("block_convolve", &Program::block_convolve, "x"_a, "weight"_a, "deltas"_a, "out"_a)
      .def("sparse_linear", &Program::sparse_linear, "x"_a, "table"_a, "cluster_scores"_a.none(),
           "top_k"_a, "cap"_a.none(), "out"_a)
      .def("run", &run_program, "segments"_a, "given_rows"_a.none() = nb::none(), WithoutGil())
      .def("take", &take_buffer, "buffer"_a);
}
