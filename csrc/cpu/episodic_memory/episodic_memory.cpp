#include "cpu/episodic_memory/episodic_memory.h"

#include "cpu/vector/softmax.h"

namespace fastmc::FASTMC_ISA {
namespace {

// The column blocks of the DMN's gate weight, each hidden_size wide. The last has only two columns, the matches with q
// and with m. DMN+ has just the four blocks from kFactTimesQuestion.
enum GateBlock {
  kFactBlock,
  kMemoryBlock,
  kQuestionBlock,
  kFactTimesQuestion,
  kFactTimesMemory,
  kDistanceToQuestion,
  kDistanceToMemory,
  kMatchColumns,
};

ScanInputs episode_inputs(const EpisodicMemory& call) {
  ScanInputs inputs{find_cell(call.variant == MemoryVariant::kDmn ? "dmn" : "agru"), "EpisodicMemory: mask", call.facts,
                    call.mask};
  inputs.weights[0] = cell_weights(call);
  inputs.precision = call.precision;
  return inputs;
}

}  // namespace

EpisodicProblem::EpisodicProblem(const EpisodicMemory& call, Scratch& scratch)
    : call(call),
      is_dmn(call.variant == MemoryVariant::kDmn),
      inputs(episode_inputs(call)),
      scan(inputs, View(), false, scratch),
      hidden_size(scan.hidden_size),
      layer_count(kUpdate + (is_dmn ? 2 : kUpdateOperands * call.passes)),
      layers(scratch.allocate<Linear>(layer_count)) {}

void EpisodicProblem::prepare_layers(Scratch& scratch) const {
  for (int64_t layer = 0; layer < layer_count; ++layer) {
    const auto [weight, bias] = weights(call, layer);
    if (weight.present()) layers[layer] = Linear(weight, bias, weight_use(layer), scratch);
  }
}

EpisodicProblem::Weights EpisodicProblem::weights(const EpisodicMemory& tensors, int64_t layer) const {
  const auto block = [&](int64_t index) {
    index -= is_dmn ? 0 : kFactTimesQuestion;
    return index < 0 ? View() : narrow(tensors.gate_weight, 1, index * hidden_size, hidden_size);
  };
  if (layer < kFacts) {
    const int64_t on_memory = layer / kTermCount, term = layer % kTermCount;  // on_memory is 0 for q and 1 for m
    if (term == kProduct) return {block(kFactTimesQuestion + on_memory), on_memory ? View() : tensors.gate_bias};
    if (term == kDistance) return {block(kDistanceToQuestion + on_memory), {}};
    if (term == kVector) return {block(kQuestionBlock - on_memory), {}};
    return {is_dmn ? narrow(tensors.gate_weight, 1, kMatchColumns * hidden_size + on_memory, 1) : View(), {}};
  }
  if (layer == kFacts) return {block(kFactBlock), {}};
  if (layer == kBilinear) return {tensors.bilinear, {}};
  if (layer == kOut) return {tensors.out_weight, tensors.out_bias};
  const CellWeights cell = layer < kUpdate ? cell_weights(tensors) : update_weights(tensors);
  if (layer < kUpdate || is_dmn) {
    return layer == kGruInput || layer == kUpdateInput ? Weights{cell.weight_ih, cell.bias_ih}
                                                       : Weights{cell.weight_hh, cell.bias_hh};
  }
  const int64_t first_row = (layer - kUpdate) / kUpdateOperands * hidden_size;
  const int64_t operand = (layer - kUpdate) % kUpdateOperands;
  return {narrow(narrow(cell.weight_ih, 0, first_row, hidden_size), 1, operand * hidden_size, hidden_size),
          operand == kOnMemory ? narrow(cell.bias_ih, 0, first_row, hidden_size) : View()};
}

WeightUse EpisodicProblem::weight_use(int64_t layer) const {
  const bool per_sample = layer >= kUpdate || layer == kBilinear || layer == term_layer(kQuestion, kVector) ||
                          layer == term_layer(kMemory, kVector);
  if (layer == kGruHidden) return {call.passes * scan.rows, call.passes * scan.longest, scan.terms};
  // A layer runs once if its input is the same in every pass, or if it belongs to a single pass.
  const int64_t uses =
      layer < kMemory || layer == kFacts || layer == kGruInput || (layer >= kUpdate && !is_dmn) ? 1 : call.passes;
  return {uses * (per_sample ? scan.batch : scan.rows), uses, scan.terms};
}

GroupForward::GroupForward(const EpisodicProblem& problem, const ScanGroup& group, Scratch& scratch)
    : problem(problem),
      group(group),
      sample_count(group.samples.count),
      rows(group.first_row[group.steps]),
      hidden_size(problem.hidden_size),
      first_fact(scratch.allocate<int64_t>(sample_count + 1)),
      facts(new_matrix(rows, hidden_size, scratch)),
      question(make_comparand(kQuestion, gather(problem.call.question, group.samples, hidden_size, scratch), scratch)),
      fixed_terms_(new_matrix(rows, hidden_size, scratch)),
      input_proj_(new_projections(rows, problem.scan.projection_size, scratch)) {
  first_fact[0] = 0;
  for (int64_t member = 0; member < sample_count; ++member) {
    read({problem.call.facts, group.samples[member]}, kept(member), hidden_size, facts.from_row(first_fact[member]));
    first_fact[member + 1] = first_fact[member] + kept(member).count;
  }
  add_terms(question, problem.layers[term_layer(kQuestion, kProduct)].bias, fixed_terms_);
  if (problem.is_dmn) problem.layers[kFacts].apply(rows, facts, fixed_terms_, fixed_terms_);
  Scratch facts_scratch;
  problem.layers[kGruInput].apply(rows, facts_by_step(facts_scratch), input_proj_, problem.layers[kGruInput].bias);
}

Matrix GroupForward::facts_by_step(Scratch& scratch) const {
  const Matrix copy = new_matrix(rows, hidden_size, scratch);
  group.read_rows(group.all_steps(), problem.call.facts, 0, hidden_size, copy);
  return copy;
}

Comparand GroupForward::make_comparand(Layer first_layer, Matrix value, Scratch& scratch) const {
  const Comparand comparand{first_layer, value, new_matrix(sample_count, hidden_size, scratch)};
  if (problem.is_dmn) problem.layers[kBilinear].apply(sample_count, value, comparand.projected, {});
  return comparand;
}

Features GroupForward::compute_features(const Comparand& comparand, Scratch& scratch) const {
  const Features features{new_matrix(rows, hidden_size, scratch), new_matrix(rows, hidden_size, scratch),
                          new_matrix(rows, 1, scratch)};
  for_each_fact([&, hidden_size = hidden_size](int64_t member, int64_t row) {
    const float *fact = facts[row], *value = comparand.value[member];
    float *product = features.product[row], *distance = features.distance[row];
    for (int64_t i = 0; i < hidden_size; i += kLanes) {
      const Vec c = load(fact + i), p = load(value + i);
      store(product + i, c * p);
      store(distance + i, abs(c - p));
    }
    if (problem.is_dmn) features.match[row][0] = dot(fact, comparand.projected[member], hidden_size);
  });
  return features;
}

void GroupForward::add_terms(const Comparand& comparand, Matrix addend, Matrix to) const {
  const Linear* layers = problem.layers + comparand.first_layer;
  Scratch scratch;
  const Features features = compute_features(comparand, scratch);
  layers[kProduct].apply(rows, features.product, to, addend);
  layers[kDistance].apply(rows, features.distance, to, to);
  if (!problem.is_dmn) return;
  layers[kMatch].apply(rows, features.match, to, to);
  const Matrix vector_terms = new_matrix(sample_count, hidden_size, scratch);
  layers[kVector].apply(sample_count, comparand.value, vector_terms, {});
  for (int64_t member = 0; member < sample_count; ++member) {
    add(to.from_row(first_fact[member]), {vector_terms[member], 0}, kept(member).count, hidden_size);
  }
}

void GroupForward::compute_fact_gates(const Pass& pass) const {
  add_terms(pass.memory, fixed_terms_, pass.hidden);
  for (int64_t row = 0; row < rows; ++row) {
    float* hidden = pass.hidden[row];
    for (int64_t i = 0; i < hidden_size; i += kLanes) store(hidden + i, tanh(load(hidden + i)));
  }
  Scratch scratch;
  const Matrix score_column = new_matrix(rows, 1, scratch);
  problem.layers[kOut].apply(rows, pass.hidden, score_column, problem.layers[kOut].bias);
  for (int64_t member = 0; member < sample_count; ++member) {
    const int64_t count = kept(member).count;
    float *scores = pass.scores[member], *gates = pass.gates[member];
    for (int64_t t = 0; t < count; ++t) scores[t] = score_column[first_fact[member] + t][0];
    for (int64_t t = 0; t < count; t += kLanes) {
      store(gates + t, problem.is_dmn ? sigmoid(load(scores + t)) : load(scores + t));
    }
    if (!problem.is_dmn) softmax_row(gates, count, count);
  }
}

void GroupForward::compute_episode(const Pass& pass, bool for_backward) const {
  Scratch scratch;
  const ChunkBuffers buffers{input_proj_, new_projections(sample_count, problem.scan.projection_size, scratch),
                             pass.records, for_backward};
  run_steps(
      problem.scan, group, group.all_steps(), {problem.layers[kGruHidden]}, {pass.episode, {}}, buffers,
      [&](int64_t m, int64_t t) { return pass.gates[m][t]; }, [](int64_t, int64_t) {});
}

void GroupForward::update_memory(int64_t index, const Pass& pass, Matrix next) const {
  const Matrix memory = pass.memory.value;
  if (!problem.is_dmn) {
    const Linear* layers = problem.layers + kUpdate + kUpdateOperands * index;
    layers[kOnMemory].apply(sample_count, memory, next, layers[kOnMemory].bias);
    layers[kOnEpisode].apply(sample_count, pass.episode, next, next);
    layers[kOnQuestion].apply(sample_count, question.value, next, next);
    for (int64_t m = 0; m < sample_count; ++m) {
      for (int64_t i = 0; i < hidden_size; i += kLanes) store(next[m] + i, max(Vec{}, load(next[m] + i)));
    }
    return;
  }
  const Linear &input_layer = problem.layers[kUpdateInput], &hidden_layer = problem.layers[kUpdateHidden];
  Scratch scratch;
  const Matrix input_proj = new_projections(sample_count, 3 * hidden_size, scratch);
  const Matrix hidden_proj = new_projections(sample_count, 3 * hidden_size, scratch);
  input_layer.apply(sample_count, pass.episode, input_proj, input_layer.bias);
  hidden_layer.apply(sample_count, memory, hidden_proj, hidden_layer.bias);
  read(memory, first_rows(sample_count), hidden_size, next);
  find_cell("gru").forward({hidden_size, pass.update_records, next, {}, input_proj, hidden_proj}, 0, sample_count);
}

Pass GroupForward::run_pass(int64_t index, Matrix memory, Matrix next, bool for_backward, Scratch& scratch) const {
  const Pass pass{make_comparand(kMemory, memory, scratch),
                  new_matrix(rows, hidden_size, scratch),
                  zero_matrix(sample_count, group.steps, scratch),
                  new_matrix(sample_count, group.steps, scratch),
                  new_matrix(for_backward ? rows : sample_count, problem.scan.record_size, scratch),
                  zero_matrix(sample_count, hidden_size, scratch),
                  new_matrix(sample_count, problem.scan.record_size, scratch)};
  compute_fact_gates(pass);
  compute_episode(pass, for_backward);
  update_memory(index, pass, next);
  return pass;
}

}  // namespace fastmc::FASTMC_ISA
