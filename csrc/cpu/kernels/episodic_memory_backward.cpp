// A group's passes, replayed and then taken in reverse. The gradients of what no pass changes are
// summed over the passes, and go through their layers once.
#include <numeric>

#include "cpu/kernels/entries.h"
#include "cpu/kernels/episodic_memory.h"
#include "cpu/kernels/strip.h"

namespace fastmc::FASTMC_ISA {
namespace {

FASTMC_INLINE Vec times_sign(Vec x, Vec of) { return of > 0 ? x : of < 0 ? -x : Vec{}; }

class Backward {
 public:
  Backward(const Episodes& episodes, const LinearBackward* layers, int64_t part, Scratch& scratch)
      : episodes_(episodes),
        group_(episodes.group),
        layers_(layers),
        part_(part),
        stories_(episodes.stories),
        rows_(episodes.rows),
        size_(episodes.size),
        projection_(episodes.plan.scan.projection),
        original_(episodes.plan.original),
        facts_(zero_matrix(rows_, size_, scratch)),
        fixed_terms_(zero_matrix(rows_, size_, scratch)),
        projected_(zero_matrix(rows_, projection_, scratch)),
        question_(zero_matrix(stories_, size_, scratch)),
        memory_(zero_matrix(stories_, size_, scratch)) {}

  // Takes the memory's gradient from after the pass, where the memory is `next`, to before it.
  void through_pass(int64_t index, const Pass& pass, Matrix next, const EpisodicMemoryOutputs& grad_outputs) {
    Scratch scratch;
    const Matrix episode = new_matrix(stories_, size_, scratch), gates = zero_matrix(stories_, group_.steps, scratch);
    for (int64_t m = 0; m < stories_; ++m) read({grad_outputs.memories, group_.samples[m]}, index, size_, episode[m]);
    add(memory_, episode, stories_, size_);
    if (original_) {
      through_update_cell(pass, episode);
      through_episode<GruCell<Cell::kDmn>>(pass, episode, gates);
    } else {
      through_update_layer(index, pass, next, episode);
      through_episode<GruCell<Cell::kAgru>>(pass, episode, gates);
    }
    const Matrix terms = through_gates(index, pass, gates, grad_outputs.logits, scratch);
    add(fixed_terms_, terms, rows_, size_);
    through_terms(pass.memory, terms, memory_);
  }

  void finish(const EpisodicMemory& grads) {
    add(question_, memory_, stories_, size_);
    through_terms(episodes_.question, fixed_terms_, question_);
    if (original_) through(kFacts, rows_, episodes_.facts, fixed_terms_, facts_, facts_);
    Scratch scratch;
    const Matrix by_step = episodes_.facts_by_step(scratch);  // and then their gradient
    through(kInput, rows_, by_step, projected_, by_step);
    episodes_.for_each_fact([&](int64_t m, int64_t row) {
      add(facts_.from_row(row), by_step.from_row(group_.first_row[row - episodes_.first_fact[m]] + m), 1, size_);
    });
    write(grads.question, group_.samples, size_, question_);
    for (int64_t m = 0; m < stories_; ++m) {
      const int64_t sample = group_.samples[m];
      write_kept({grads.facts, sample}, episodes_.plan.scan.orders[sample], size_,
                 facts_.from_row(episodes_.first_fact[m]));
    }
  }

  double out_bias = 0;  // its gradient: one sum of many terms that mostly cancel

 private:
  // From the gradient of a layer's results to those of its weights and, in `to`, its inputs.
  void through(int64_t layer, int64_t rows, Matrix inputs, Matrix grads, Matrix to, Matrix addend = {}) const {
    layers_[layer].accumulate(part_, rows, inputs, grads);
    layers_[layer].to_inputs(rows, grads, to, addend);
  }

  void through_update_cell(const Pass& pass, Matrix episode) {
    Scratch scratch;
    const Matrix from_input = new_projections(stories_, 3 * size_, scratch);
    const Matrix from_state = new_projections(stories_, 3 * size_, scratch);
    for (int64_t m = 0; m < stories_; ++m) {
      GruCell<Cell::kDmn>::backward(
          {size_, whole_vectors(size_), pass.update_records[m], memory_[m], nullptr, from_input[m], from_state[m], 1});
    }
    through(kUpdate, stories_, pass.episode, from_input, episode);
    through(kUpdate + 1, stories_, pass.memory.value, from_state, memory_, memory_);
  }

  void through_update_layer(int64_t index, const Pass& pass, Matrix next, Matrix episode) {
    Scratch scratch;
    const Matrix sums = new_matrix(stories_, size_, scratch);
    for (int64_t m = 0; m < stories_; ++m) {
      for (int64_t i = 0; i < size_; i += kLanes) {
        store(sums[m] + i, load(next[m] + i) <= 0 ? Vec{} : load(memory_[m] + i));
      }
    }
    through(kUpdate + 3 * index, stories_, pass.memory.value, sums, memory_);
    through(kUpdate + 3 * index + 1, stories_, pass.episode, sums, episode);
    through(kUpdate + 3 * index + 2, stories_, episodes_.question.value, sums, question_, question_);
  }

  // From the last state's gradient, which is overwritten, to those of the gates and the projected facts.
  template <class CellType>
  void through_episode(const Pass& pass, Matrix state, Matrix gates) {
    Scratch scratch;
    const Matrix from_input = new_projections(rows_, projection_, scratch);
    const Matrix from_state = new_projections(rows_, projection_, scratch);
    run_steps_backward<CellType>(
        group_, group_.all_steps(), layers_[kState], {state, {}}, {}, {from_input, from_state, pass.records},
        [&](int64_t m, int64_t t) { return pass.gates[m][t]; },
        [&](int64_t m, int64_t t, Vec terms) {
          const int64_t row = group_.first_row[t] + m;
          gates[m][t] = sum_of(terms);
          add(projected_.from_row(row), from_input.from_row(row), 1, projection_);
        });
    layers_[kState].accumulate(part_, rows_, pass.records, from_state);
  }

  // From the gradients of the gates and of the returned scores to that of the terms' sum.
  Matrix through_gates(int64_t index, const Pass& pass, Matrix gates, const View& returned, Scratch& scratch) {
    const Matrix column = zero_matrix(rows_, 1, scratch), terms = new_matrix(rows_, size_, scratch);
    for (int64_t m = 0; m < stories_; ++m) {
      const Positions kept = episodes_.kept(m);
      const Plane direct(returned, group_.samples[m]);
      if (!original_) softmax_along_backward(pass.gates[m], gates[m], kept.count, kept.count);
      for (int64_t t = 0; t < kept.count; ++t) {
        const float gate = pass.gates[m][t], grad = original_ ? gates[m][t] * gate * (1 - gate) : gates[m][t];
        const float logit_grad = direct ? read_one(direct, index, kept[t]) : 0;
        column[episodes_.first_fact[m] + t][0] = grad + logit_grad;
        out_bias += double(logit_grad) + (original_ ? grad : 0);  // a softmax's gradients cancel
      }
    }
    through(kOut, rows_, pass.hidden, column, terms);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t i = 0; i < size_; i += kLanes) {
        const Vec value = load(pass.hidden[row] + i);
        store(terms[row] + i, load(terms[row] + i) * (1 - value * value));
      }
    }
    return terms;
  }

  // From the gradient of a probe's terms to those of the facts and the probe.
  void through_terms(const Probe& probe, Matrix terms, Matrix probe_grad) {
    const int64_t first_layer = probe.layers, size = size_;
    Scratch scratch;
    const Features features = episodes_.features_of(probe, scratch);  // and then their gradients
    through(first_layer + kProduct, rows_, features.product, terms, features.product);
    through(first_layer + kDistance, rows_, features.distance, terms, features.distance);
    if (original_) through(first_layer + kMatch, rows_, features.match, terms, features.match);
    const Matrix own = zero_matrix(stories_, size, scratch), key = new_matrix(stories_, size, scratch);
    for (int64_t m = 0; m < stories_; ++m) {
      const int64_t first = episodes_.first_fact[m], count = episodes_.kept(m).count;
      const Matrix facts = episodes_.facts.from_row(first), to_facts = facts_.from_row(first);
      const Matrix products = features.product.from_row(first), distances = features.distance.from_row(first);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vec value = load(probe.value[m] + i);
        add_to(probe_grad[m] + i, sum_in_runs(count, 1, [=](int64_t t) {
                 const Vec fact = load(facts[t] + i), by_product = load(products[t] + i);
                 const Vec by_distance = times_sign(load(distances[t] + i), fact - value);
                 add_to(to_facts[t] + i, by_product * value + by_distance);
                 return by_product * fact - by_distance;
               }));
      }
      if (!original_) continue;
      const Matrix matches = features.match.from_row(first);
      gemm({count, size, 1}, matches, probe.key.from_row(m), to_facts, to_facts);
      gemm({1, size, count}, transposed(matches), facts, key.from_row(m));
      add_column_sums(terms.from_row(first), count, size, own[m]);
    }
    if (!original_) return;
    through(first_layer + kOwn, stories_, probe.value, own, probe_grad, probe_grad);
    through(kBilinear, stories_, probe.value, key, probe_grad, probe_grad);
  }

  const Episodes& episodes_;
  const ScanGroup& group_;
  const LinearBackward* const layers_;
  const int64_t part_, stories_, rows_, size_, projection_;
  const bool original_;
  // Gradients, shaped as what Episodes holds.
  const Matrix facts_, fixed_terms_, projected_, question_, memory_;
};

// Returns the group's share of out_bias's gradient.
double run_group(const EpisodesPlan& plan, const ScanGroup& group, const LinearBackward* layers, int64_t part,
                 const EpisodicMemoryOutputs& grad_outputs, const EpisodicMemory& grads) {
  const int64_t count = plan.call.passes;
  Scratch scratch;
  const Episodes episodes(plan, group, scratch);
  Pass* passes = scratch.take<Pass>(count);
  Matrix* memories = scratch.take<Matrix>(count + 1);
  memories[0] = episodes.question.value;
  for (int64_t index = 0; index < count; ++index) {
    memories[index + 1] = new_matrix(episodes.stories, plan.size, scratch);
    passes[index] = episodes.run_pass(index, memories[index], memories[index + 1], true, scratch);
  }
  Backward reverse(episodes, layers, part, scratch);
  for (int64_t index = count - 1; index >= 0; --index) {
    reverse.through_pass(index, passes[index], memories[index + 1], grad_outputs);
  }
  reverse.finish(grads);
  return reverse.out_bias;
}

void run_parts(const EpisodesPlan& plan, const EpisodicMemoryOutputs& grad_outputs, const EpisodicMemory& grads) {
  const EpisodicMemory& call = plan.call;
  const int64_t parts = plan.scan.division.parts;
  Scratch shared;
  plan.prepare_layers(shared);
  LinearBackward* layers = shared.take<LinearBackward>(plan.layer_count);
  const auto for_each_layer = [&](auto visit) {
    for (int64_t layer = 0; layer < plan.layer_count; ++layer) {
      if (plan.has(layer)) visit(layer);
    }
  };
  for_each_layer([&](int64_t layer) {
    const auto [weight_grad, bias_grad] = plan.weights(grads, layer);
    layers[layer] = LinearBackward(plan.weights(call, layer).weight, weight_grad, layer == kOut ? View() : bias_grad,
                                   plan.use_of(layer), parts, shared);
  });
  double* out_bias = shared.take<double>(parts);
  parallel(parts, plan.scan.division.workers, [&](int64_t part, Scratch&) {
    for_each_layer([&](int64_t layer) { layers[layer].start(part); });
    out_bias[part] = 0;
    for_each_group(plan.scan, part, 0, [&](const ScanGroup& group, Matrix) {
      out_bias[part] += run_group(plan, group, layers, part, grad_outputs, grads);
    });
  });
  for_each_layer([&](int64_t layer) { layers[layer].write_gradients(); });
  write_one(grads.out_bias, 0, 0, float(std::accumulate(out_bias, out_bias + parts, 0.)));
}

}  // namespace

template <>
void backward(const EpisodicMemory& call, const Tensors&, const Tensors& output_grads, const EpisodicMemory& grads) {
  Scratch shared;
  const EpisodesPlan plan(call, shared);
  plan.scan.run([&] { run_parts(plan, EpisodicMemoryOutputs(output_grads), grads); });
}

}  // namespace fastmc::FASTMC_ISA
