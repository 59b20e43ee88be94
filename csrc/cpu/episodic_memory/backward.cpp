// The backward pass of the episodic memory, in the notation of episodic_memory.h. A group's passes are recomputed, and
// then taken in reverse. Each linear layer follows linear.h, and each GRU cell follows cells/gru.h. Between them:
//
//   d score = d gate * gate * (1 - gate), or for DMN+ the softmax's backward; plus the returned scores' gradient
//   d terms = d hidden * (1 - hidden^2)
//
// With d product, d distance and d match the gradients of those layers' inputs, and sums over a sample's facts:
//
//   dc += d product * p + d distance * sign(c - p) + d match * bilinear(p)
//   dp += sum(d product * c - d distance * sign(c - p)),   d bilinear(p) = sum(d match * c)
//
// The gradients of what no pass changes are summed over the passes first, so they go through their layers only once.
#include <numeric>

#include "cpu/entries.h"
#include "cpu/episodic_memory/episodic_memory.h"
#include "cpu/vector/softmax.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Returns x * sign(y).
FASTMC_INLINE Vec times_sign(Vec x, Vec y) { return y > 0 ? x : y < 0 ? -x : Vec{}; }

// The backward pass of one group. Call backward_pass for each pass, last to first, and then `finish`.
class GroupBackward {
 public:
  GroupBackward(const GroupForward& group_forward, const LinearBackward* layers, int64_t part, Scratch& scratch)
      : forward_(group_forward),
        group_(group_forward.group),
        layers_(layers),
        part_(part),
        sample_count_(group_forward.sample_count),
        rows_(group_forward.rows),
        hidden_size_(group_forward.hidden_size),
        projection_size_(group_forward.problem.scan.projection_size),
        is_dmn_(group_forward.problem.is_dmn),
        facts_grad_(zero_matrix(rows_, hidden_size_, scratch)),
        fixed_terms_grad_(zero_matrix(rows_, hidden_size_, scratch)),
        input_proj_grad_(zero_matrix(rows_, projection_size_, scratch)),
        question_grad_(zero_matrix(sample_count_, hidden_size_, scratch)),
        memory_grad_(zero_matrix(sample_count_, hidden_size_, scratch)) {}

  // Carries the memory's gradient from after the pass to before it. `next` is the memory that the pass produced.
  void backward_pass(int64_t index, const Pass& pass, Matrix next, const EpisodicMemoryOutputs& grad_outputs) {
    Scratch scratch;
    const Matrix episode_grad = new_matrix(sample_count_, hidden_size_, scratch);
    const Matrix gate_grads = zero_matrix(sample_count_, group_.steps, scratch);
    // `episode_grad` first serves as a buffer for the gradient of this pass's returned memory.
    for (int64_t m = 0; m < sample_count_; ++m) {
      read({grad_outputs.memories, group_.samples[m]}, index, hidden_size_, episode_grad[m]);
    }
    add(memory_grad_, episode_grad, sample_count_, hidden_size_);
    is_dmn_ ? backward_update_cell(pass, episode_grad) : backward_update_relu(index, pass, next, episode_grad);
    backward_episode(pass, episode_grad, gate_grads);
    const Matrix terms_grad = backward_gates(index, pass, gate_grads, grad_outputs.logits, scratch);
    add(fixed_terms_grad_, terms_grad, rows_, hidden_size_);
    backward_terms(pass.memory, terms_grad, memory_grad_);
  }

  // Backpropagates through what no pass changes, and writes the gradients of the facts and the question.
  void finish(const EpisodicMemory& grads) {
    add(question_grad_, memory_grad_, sample_count_, hidden_size_);
    backward_terms(forward_.question, fixed_terms_grad_, question_grad_);
    if (is_dmn_) backward_layer(kFacts, rows_, forward_.facts, fixed_terms_grad_, facts_grad_, facts_grad_);
    Scratch scratch;
    const Matrix by_step = forward_.facts_by_step(scratch);  // overwritten with their gradient
    backward_layer(kGruInput, rows_, by_step, input_proj_grad_, by_step);
    forward_.for_each_fact([&](int64_t m, int64_t row) {
      add(facts_grad_.from_row(row), by_step.from_row(group_.first_row[row - forward_.first_fact[m]] + m), 1,
          hidden_size_);
    });
    write(grads.question, group_.samples, hidden_size_, question_grad_);
    for (int64_t m = 0; m < sample_count_; ++m) {
      const int64_t sample = group_.samples[m];
      write_kept({grads.facts, sample}, forward_.problem.scan.layouts[sample], hidden_size_,
                 facts_grad_.from_row(forward_.first_fact[m]));
    }
  }

  double out_bias_grad = 0;  // a double, because this is one sum of many terms that mostly cancel

 private:
  // Accumulates a layer's weight gradients, and writes the gradient of its inputs, plus `addend`, to `to`.
  void backward_layer(int64_t layer, int64_t rows, Matrix inputs, Matrix grads, Matrix to, Matrix addend = {}) const {
    layers_[layer].accumulate(part_, rows, inputs, grads);
    layers_[layer].input_gradient(rows, grads, to, addend);
  }

  void backward_update_cell(const Pass& pass, Matrix episode_grad) {
    Scratch scratch;
    const Matrix dx = new_projections(sample_count_, 3 * hidden_size_, scratch);
    const Matrix du = new_projections(sample_count_, 3 * hidden_size_, scratch);
    find_cell("gru").backward({hidden_size_, pass.update_records, memory_grad_, {}, dx, du}, 0, sample_count_, nullptr);
    backward_layer(kUpdateInput, sample_count_, pass.episode, dx, episode_grad);
    backward_layer(kUpdateHidden, sample_count_, pass.memory.value, du, memory_grad_, memory_grad_);
  }

  void backward_update_relu(int64_t index, const Pass& pass, Matrix next, Matrix episode_grad) {
    Scratch scratch;
    const Matrix relu_grad = new_matrix(sample_count_, hidden_size_, scratch);
    for (int64_t m = 0; m < sample_count_; ++m) {
      for (int64_t i = 0; i < hidden_size_; i += kLanes) {
        store(relu_grad[m] + i, load(next[m] + i) <= 0 ? Vec{} : load(memory_grad_[m] + i));
      }
    }
    backward_layer(relu_layer(index, kOnMemory), sample_count_, pass.memory.value, relu_grad, memory_grad_);
    backward_layer(relu_layer(index, kOnEpisode), sample_count_, pass.episode, relu_grad, episode_grad);
    backward_layer(relu_layer(index, kOnQuestion), sample_count_, forward_.question.value, relu_grad, question_grad_,
                   question_grad_);
  }

  // Backpropagates from the episode to the gates and the projected facts. It overwrites `state_grad`.
  void backward_episode(const Pass& pass, Matrix state_grad, Matrix gate_grads) {
    Scratch scratch;
    const Matrix dx = new_projections(rows_, projection_size_, scratch);
    const Matrix du = new_projections(rows_, projection_size_, scratch);
    run_steps_backward(
        forward_.problem.scan, group_, group_.all_steps(), {layers_[kGruHidden]}, {state_grad, {}}, {},
        {dx, du, pass.records}, [&](int64_t m, int64_t t) { return pass.gates[m][t]; },
        [&](int64_t m, int64_t t, float gate_grad) {
          const int64_t row = group_.first_row[t] + m;
          gate_grads[m][t] = gate_grad;
          add(input_proj_grad_.from_row(row), dx.from_row(row), 1, projection_size_);
        });
    layers_[kGruHidden].accumulate(part_, rows_, pass.records, du);
  }

  // Backpropagates from the gates and the returned scores, and returns d terms.
  Matrix backward_gates(int64_t index, const Pass& pass, Matrix gate_grads, const View& grad_logits, Scratch& scratch) {
    const Matrix score_grads = zero_matrix(rows_, 1, scratch), terms_grad = new_matrix(rows_, hidden_size_, scratch);
    for (int64_t m = 0; m < sample_count_; ++m) {
      const Positions kept = forward_.kept(m);
      const Plane sample_grad_logits(grad_logits, group_.samples[m]);
      if (!is_dmn_) softmax_row_backward(pass.gates[m], gate_grads[m], kept.count, kept.count);
      for (int64_t t = 0; t < kept.count; ++t) {
        const float gate = pass.gates[m][t], grad = is_dmn_ ? gate_grads[m][t] * gate * (1 - gate) : gate_grads[m][t];
        const float logit_grad = sample_grad_logits ? read_one(sample_grad_logits, index, kept[t]) : 0;
        score_grads[forward_.first_fact[m] + t][0] = grad + logit_grad;
        out_bias_grad += double(logit_grad) + (is_dmn_ ? grad : 0);  // a softmax's gradients add up to 0
      }
    }
    backward_layer(kOut, rows_, pass.hidden, score_grads, terms_grad);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t i = 0; i < hidden_size_; i += kLanes) {
        const Vec value = load(pass.hidden[row] + i);
        store(terms_grad[row] + i, load(terms_grad[row] + i) * (1 - value * value));
      }
    }
    return terms_grad;
  }

  // Backpropagates from terms(c, p) to the facts and to p.
  void backward_terms(const Comparand& comparand, Matrix terms_grad, Matrix comparand_grad) {
    const int64_t first_layer = comparand.first_layer, hidden_size = hidden_size_;
    Scratch scratch;
    const Features features = forward_.compute_features(comparand, scratch);  // overwritten with their gradients
    backward_layer(term_layer(first_layer, kProduct), rows_, features.product, terms_grad, features.product);
    backward_layer(term_layer(first_layer, kDistance), rows_, features.distance, terms_grad, features.distance);
    if (is_dmn_) backward_layer(term_layer(first_layer, kMatch), rows_, features.match, terms_grad, features.match);
    const Matrix vector_grad = zero_matrix(sample_count_, hidden_size, scratch);
    const Matrix projected_grad = new_matrix(sample_count_, hidden_size, scratch);
    for (int64_t m = 0; m < sample_count_; ++m) {
      const int64_t first = forward_.first_fact[m], count = forward_.kept(m).count;
      const Matrix facts = forward_.facts.from_row(first), fact_grads = facts_grad_.from_row(first);
      const Matrix product_grads = features.product.from_row(first), distance_grads = features.distance.from_row(first);
      for (int64_t i = 0; i < hidden_size; i += kLanes) {
        const Vec value = load(comparand.value[m] + i);
        add_to(comparand_grad[m] + i, cascade_sum(count, 1, [=](int64_t t) {
                 const Vec fact = load(facts[t] + i), product_grad = load(product_grads[t] + i);
                 const Vec distance_grad = times_sign(load(distance_grads[t] + i), fact - value);
                 add_to(fact_grads[t] + i, product_grad * value + distance_grad);
                 return product_grad * fact - distance_grad;
               }));
      }
      if (!is_dmn_) continue;
      const Matrix match_grads = features.match.from_row(first);
      gemm({count, hidden_size, 1}, match_grads, comparand.projected.from_row(m), fact_grads, fact_grads);
      gemm({1, hidden_size, count}, transposed(match_grads), facts, projected_grad.from_row(m));
      add_column_sums(terms_grad.from_row(first), count, hidden_size, vector_grad[m]);
    }
    if (!is_dmn_) return;
    backward_layer(term_layer(first_layer, kVector), sample_count_, comparand.value, vector_grad, comparand_grad,
                   comparand_grad);
    backward_layer(kBilinear, sample_count_, comparand.value, projected_grad, comparand_grad, comparand_grad);
  }

  const GroupForward& forward_;
  const ScanGroup& group_;
  const LinearBackward* const layers_;
  const int64_t part_, sample_count_, rows_, hidden_size_, projection_size_;
  const bool is_dmn_;
  // These are the gradients of GroupForward's matrices, summed over the passes, and that of the current memory.
  const Matrix facts_grad_, fixed_terms_grad_, input_proj_grad_, question_grad_, memory_grad_;
};

// Returns the group's share of out_bias's gradient.
double run_group(const EpisodicProblem& problem, const ScanGroup& group, const LinearBackward* layers, int64_t part,
                 const EpisodicMemoryOutputs& grad_outputs, const EpisodicMemory& grads) {
  const int64_t count = problem.call.passes;
  Scratch scratch;
  const GroupForward group_forward(problem, group, scratch);
  Pass* passes = scratch.allocate<Pass>(count);
  Matrix* memories = scratch.allocate<Matrix>(count + 1);
  memories[0] = group_forward.question.value;
  for (int64_t index = 0; index < count; ++index) {
    memories[index + 1] = new_matrix(group_forward.sample_count, problem.hidden_size, scratch);
    passes[index] = group_forward.run_pass(index, memories[index], memories[index + 1], true, scratch);
  }
  GroupBackward group_backward(group_forward, layers, part, scratch);
  for (int64_t index = count - 1; index >= 0; --index) {
    group_backward.backward_pass(index, passes[index], memories[index + 1], grad_outputs);
  }
  group_backward.finish(grads);
  return group_backward.out_bias_grad;
}

void run_parts(const EpisodicProblem& problem, const EpisodicMemoryOutputs& grad_outputs, const EpisodicMemory& grads) {
  const EpisodicMemory& call = problem.call;
  const int64_t parts = problem.scan.division.parts;
  Scratch shared_scratch;
  problem.prepare_layers(shared_scratch);
  LinearBackward* layers = shared_scratch.allocate<LinearBackward>(problem.layer_count);
  const auto for_each_layer = [&](auto visit) {
    for (int64_t layer = 0; layer < problem.layer_count; ++layer) {
      if (problem.has(layer)) visit(layer);
    }
  };
  for_each_layer([&](int64_t layer) {
    const auto [weight_grad, bias_grad] = problem.weights(grads, layer);
    layers[layer] = LinearBackward(problem.weights(call, layer).weight, weight_grad, layer == kOut ? View() : bias_grad,
                                   problem.weight_use(layer), parts, shared_scratch);
  });
  double* out_bias_grad = shared_scratch.allocate<double>(parts);
  parallel(parts, problem.scan.division.workers, [&](int64_t part, Scratch&) {
    for_each_layer([&](int64_t layer) { layers[layer].start_part(part); });
    out_bias_grad[part] = 0;
    for_each_group(problem.scan, part, 0, [&](const ScanGroup& group, Matrix) {
      out_bias_grad[part] += run_group(problem, group, layers, part, grad_outputs, grads);
    });
  });
  for_each_layer([&](int64_t layer) { layers[layer].write_gradients(); });
  write_one(grads.out_bias, 0, 0, float(std::accumulate(out_bias_grad, out_bias_grad + parts, 0.)));
}

}  // namespace

template <>
void backward(const EpisodicMemory& call, const Tensors&, const Tensors& grad_outputs, const EpisodicMemory& grads) {
  Scratch shared_scratch;
  const EpisodicProblem problem(call, shared_scratch);
  problem.scan.run([&] { run_parts(problem, EpisodicMemoryOutputs(grad_outputs), grads); });
}

}  // namespace fastmc::FASTMC_ISA
