#include "cpu/kernels/episodic_memory.h"

#include "cpu/kernels/strip.h"

namespace fastmc::FASTMC_ISA {

EpisodesPlan::EpisodesPlan(const EpisodicMemory& call, Scratch& scratch)
    : call(call),
      original(call.variant == MemoryVariant::kDmn),
      inputs(call),
      scan(inputs, View(), false, scratch),
      size(scan.size),
      layer_count(kUpdate + (original ? 2 : 3 * call.passes)),
      layers(scratch.take<Linear>(layer_count)) {}

void EpisodesPlan::prepare_layers(Scratch& scratch) const {
  for (int64_t layer = 0; layer < layer_count; ++layer) {
    const auto [weight, bias] = weights(call, layer);
    if (weight.present()) layers[layer] = Linear(weight, bias, use_of(layer), scratch);
  }
}

EpisodesPlan::Weights EpisodesPlan::weights(const EpisodicMemory& holder, int64_t layer) const {
  // The gate's columns are c, m, q, c*q, c*m, |c-q|, |c-m| and the two matches. DMN+ has the middle four.
  const auto block = [&](int64_t index) {
    index -= original ? 0 : 3;
    return index < 0 ? View() : narrow(holder.gate_weight, 1, index * size, size);
  };
  if (layer < kFacts) {
    const int64_t on_memory = layer / kTerms, term = layer % kTerms;
    if (term == kProduct) return {block(3 + on_memory), on_memory ? View() : holder.gate_bias};
    if (term == kDistance) return {block(5 + on_memory), {}};
    if (term == kOwn) return {block(2 - on_memory), {}};
    return {original ? narrow(holder.gate_weight, 1, 7 * size + on_memory, 1) : View(), {}};
  }
  if (layer == kFacts) return {block(0), {}};
  if (layer == kBilinear) return {holder.bilinear, {}};
  if (layer == kOut) return {holder.out_weight, holder.out_bias};
  const CellWeights cell = layer < kUpdate ? cell_weights(holder) : update_weights(holder);
  if (layer < kUpdate || original) {
    return layer == kInput || layer == kUpdate ? Weights{cell.weight_ih, cell.bias_ih}
                                               : Weights{cell.weight_hh, cell.bias_hh};
  }
  const int64_t first_row = (layer - kUpdate) / 3 * size, operand = (layer - kUpdate) % 3;
  return {narrow(narrow(cell.weight_ih, 0, first_row, size), 1, operand * size, size),
          operand == 0 ? narrow(cell.bias_ih, 0, first_row, size) : View()};
}

WeightUse EpisodesPlan::use_of(int64_t layer) const {
  const bool per_story =
      layer >= kUpdate || layer == kBilinear || layer == kQuestion + int(kOwn) || layer == kMemory + int(kOwn);
  if (layer == kState) return {call.passes * scan.rows, call.passes * scan.longest};
  const int64_t uses =
      layer < kMemory || layer == kFacts || layer == kInput || (layer >= kUpdate && !original) ? 1 : call.passes;
  return {uses * (per_story ? scan.batch : scan.rows), uses};
}

Episodes::Episodes(const EpisodesPlan& plan, const ScanGroup& group, Scratch& scratch)
    : plan(plan),
      group(group),
      stories(group.samples.count),
      rows(group.first_row[group.steps]),
      size(plan.size),
      first_fact(scratch.take<int64_t>(stories + 1)),
      facts(new_matrix(rows, size, scratch)),
      question(probe_of(kQuestion, gather(plan.call.question, group.samples, size, scratch), scratch)),
      fixed_terms_(new_matrix(rows, size, scratch)),
      projected_(new_projections(rows, plan.scan.projection, scratch)) {
  first_fact[0] = 0;
  for (int64_t story = 0; story < stories; ++story) {
    read({plan.call.facts, group.samples[story]}, kept(story), size, facts.from_row(first_fact[story]));
    first_fact[story + 1] = first_fact[story] + kept(story).count;
  }
  add_terms(question, plan.layers[kQuestion + int(kProduct)].bias, fixed_terms_);
  if (plan.original) plan.layers[kFacts].apply(rows, facts, fixed_terms_, fixed_terms_);
  Scratch temporary;
  plan.layers[kInput].apply(rows, facts_by_step(temporary), projected_, plan.layers[kInput].bias);
}

Matrix Episodes::facts_by_step(Scratch& scratch) const {
  const Matrix copy = new_matrix(rows, size, scratch);
  group.read_inputs(group.all_steps(), copy);
  return copy;
}

Probe Episodes::probe_of(Layer layers, Matrix value, Scratch& scratch) const {
  const Probe probe{layers, value, new_matrix(stories, size, scratch)};
  if (plan.original) plan.layers[kBilinear].apply(stories, value, probe.key, {});
  return probe;
}

Features Episodes::features_of(const Probe& probe, Scratch& scratch) const {
  const Features features{new_matrix(rows, size, scratch), new_matrix(rows, size, scratch),
                          new_matrix(rows, 1, scratch)};
  for_each_fact([&, size = size](int64_t story, int64_t row) {
    const float *fact = facts[row], *value = probe.value[story];
    float *product = features.product[row], *distance = features.distance[row];
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec c = load(fact + i), p = load(value + i);
      store(product + i, c * p);
      store(distance + i, abs(c - p));
    }
    if (plan.original) features.match[row][0] = dot(fact, probe.key[story], size);
  });
  return features;
}

void Episodes::add_terms(const Probe& probe, Matrix addend, Matrix to) const {
  const Linear* layers = plan.layers + probe.layers;
  Scratch scratch;
  const Features features = features_of(probe, scratch);
  layers[kProduct].apply(rows, features.product, to, addend);
  layers[kDistance].apply(rows, features.distance, to, to);
  if (!plan.original) return;
  layers[kMatch].apply(rows, features.match, to, to);
  const Matrix own = new_matrix(stories, size, scratch);
  layers[kOwn].apply(stories, probe.value, own, {});
  for (int64_t story = 0; story < stories; ++story) {
    add(to.from_row(first_fact[story]), {own[story], 0}, kept(story).count, size);
  }
}

void Episodes::find_gates(const Pass& pass) const {
  add_terms(pass.memory, fixed_terms_, pass.hidden);
  for (int64_t row = 0; row < rows; ++row) {
    float* hidden = pass.hidden[row];
    for (int64_t i = 0; i < size; i += kLanes) store(hidden + i, tanh(load(hidden + i)));
  }
  Scratch scratch;
  const Matrix column = new_matrix(rows, 1, scratch);
  plan.layers[kOut].apply(rows, pass.hidden, column, plan.layers[kOut].bias);
  for (int64_t story = 0; story < stories; ++story) {
    const int64_t count = kept(story).count;
    float *scores = pass.scores[story], *gates = pass.gates[story];
    for (int64_t t = 0; t < count; ++t) scores[t] = column[first_fact[story] + t][0];
    for (int64_t t = 0; t < count; t += kLanes)
      store(gates + t, plan.original ? sigmoid(load(scores + t)) : load(scores + t));
    if (!plan.original) softmax_along(gates, count, count);
  }
}

template <class CellType>
void Episodes::find_episode(const Pass& pass, bool for_backward) const {
  Scratch scratch;
  const StepRows step_rows{projected_, new_projections(stories, plan.scan.projection, scratch), pass.records,
                           for_backward};
  run_steps<CellType>(
      group, group.all_steps(), plan.layers[kState], {pass.episode, {}}, step_rows,
      [&](int64_t m, int64_t t) { return pass.gates[m][t]; }, [](int64_t, int64_t) {});
}

void Episodes::update(int64_t index, const Pass& pass, Matrix next) const {
  const Matrix memory = pass.memory.value;
  if (!plan.original) {
    const Linear* layers = plan.layers + kUpdate + 3 * index;
    layers[0].apply(stories, memory, next, layers[0].bias);
    layers[1].apply(stories, pass.episode, next, next);
    layers[2].apply(stories, question.value, next, next);
    for (int64_t m = 0; m < stories; ++m) {
      for (int64_t i = 0; i < size; i += kLanes) store(next[m] + i, max(Vec{}, load(next[m] + i)));
    }
    return;
  }
  const Linear &of_input = plan.layers[kUpdate], &of_state = plan.layers[kUpdate + 1];
  Scratch scratch;
  const Matrix from_input = new_projections(stories, 3 * size, scratch);
  const Matrix from_state = new_projections(stories, 3 * size, scratch);
  of_input.apply(stories, pass.episode, from_input, of_input.bias);
  of_state.apply(stories, memory, from_state, of_state.bias);
  read(memory, first_rows(stories), size, next);
  for (int64_t m = 0; m < stories; ++m) {
    const Step step{size,    whole_vectors(size), pass.update_records[m], next[m],
                    nullptr, from_input[m],       from_state[m],          1};
    GruCell<Cell::kDmn>::open_gates(step);
    GruCell<Cell::kDmn>::advance(step);
  }
}

Pass Episodes::run_pass(int64_t index, Matrix memory, Matrix next, bool for_backward, Scratch& scratch) const {
  const Pass pass{probe_of(kMemory, memory, scratch),
                  new_matrix(rows, size, scratch),
                  zero_matrix(stories, group.steps, scratch),
                  new_matrix(stories, group.steps, scratch),
                  new_matrix(for_backward ? rows : stories, plan.scan.record_size, scratch),
                  zero_matrix(stories, size, scratch),
                  new_matrix(stories, plan.scan.record_size, scratch)};
  find_gates(pass);
  plan.original ? find_episode<GruCell<Cell::kDmn>>(pass, for_backward)
                : find_episode<GruCell<Cell::kAgru>>(pass, for_backward);
  update(index, pass, next);
  return pass;
}

}  // namespace fastmc::FASTMC_ISA
