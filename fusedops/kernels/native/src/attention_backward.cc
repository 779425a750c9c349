// Attention's backward pass. Every gradient is a sum, which the blocks of scores add to in a fixed order.
#include <numeric>

#include "activations.h"
#include "attention.h"

namespace fusedops {
namespace {

struct Gradients {
  const float* output;
  const Statistics* statistics;
  const float* d_output;
  float* d_query;
  float* d_key;
  float* d_value;
  std::vector<Broadcast<float>> d_biases;  // only those that are wanted
};

// A block of queries, keys or values, whose rows can be read in whole vectors.
class Rows {
 public:
  Rows(Index rows, Index columns) : stride_(round_up(columns, kLanes)), storage_(rows * stride_) {}
  Matrix matrix() const { return {storage_.data(), stride_}; }
  Panels panels() const { return {storage_.data(), stride_}; }

 private:
  Index stride_;
  Scratch storage_;
};

// Works through the scores of one head: for a block of keys, through blocks of queries.
class Backward {
 public:
  Backward(const Attention& attention, const Gradients& gradients, const Head& head)
      : attention_(attention), gradients_(gradients), head_(head) {}

  // Takes every `parts`th block of each, from those two on.
  void run(Index key_part, Index query_part, Index parts) {
    head_.for_key_blocks(key_part, parts, [&](Range block) {
      read_keys(block);
      head_.for_query_blocks(query_part, parts, [&](const Queries& queries) {
        if (const Range keys = queries.visible(block); keys.size() > 0)
          add_block(queries, keys, keys.begin - block.begin);
      });
      write_keys(block);
    });
  }

 private:
  void read_keys(Range keys) {
    head_.copy_keys(attention_.key, keys, attention_.scale, keys_.matrix());
    pack(keys_.matrix().transposed(), depth_, keys.size(), transposed_keys_.data());
    head_.copy_keys(attention_.value, keys, 1, d_values_.matrix());  // borrowed
    pack(d_values_.matrix().transposed(), width_, keys.size(), transposed_values_.data());
    zero_row(d_keys_.matrix().data, keys.size() * d_keys_.matrix().row_stride);
    zero_row(d_values_.matrix().data, keys.size() * d_values_.matrix().row_stride);
  }

  void write_keys(Range keys) const {
    for (Index key = keys.begin; key < keys.end; ++key) {
      float* d_key = d_keys_.matrix().row(key - keys.begin);
      scale_row(d_key, attention_.scale, depth_);
      add_row(d_key, head_.key_rows(gradients_.d_key, depth_).row(key), depth_);
      add_row(d_values_.matrix().row(key - keys.begin), head_.key_rows(gradients_.d_value, width_).row(key), width_);
    }
  }

  // `first` is where `keys` start in the block that has been read.
  void add_block(const Queries& queries, Range keys, Index first) const {
    const Index rows = queries.count;
    const Index columns = keys.size();
    const Matrix weights{weights_.data(), kScoreStride};
    const Matrix d_scores{d_scores_.data(), kScoreStride};
    copy_padded(queries.rows_of(head_.query_rows(attention_.query.data, depth_)), queries_.matrix(), rows, depth_);
    copy_padded(queries.rows_of(head_.query_rows(gradients_.d_output, width_)), d_outputs_.matrix(), rows, width_);
    multiply({rows, columns, depth_}, queries_.matrix(), packed(transposed_keys_.data(), depth_).from(0, first),
             weights, Write::kOverwrite);
    multiply({rows, columns, width_}, d_outputs_.matrix(), packed(transposed_values_.data(), width_).from(0, first),
             d_scores, Write::kOverwrite);
    for (Index row = 0; row < rows; ++row) {
      const Index query = queries.indices[row];
      head_.score(weights.row(row), query, keys, head_.has_slopes() ? &slopes_ : nullptr);
      pull_back_softmax(query, keys, d_outputs_.matrix().row(row), weights.row(row), d_scores.row(row));
      pull_back_scores(query, keys, d_scores.row(row));
    }
    multiply({columns, width_, rows}, weights.transposed(), d_outputs_.panels(), d_values_.matrix().from(first),
             Write::kAdd);
    multiply({columns, depth_, rows}, d_scores.transposed(), queries_.panels(), d_keys_.matrix().from(first),
             Write::kAdd);
    multiply({rows, depth_, columns}, d_scores, keys_.panels().from(first),
             queries.rows_of(head_.query_rows(gradients_.d_query, depth_)), Write::kAdd);
  }

  // Turns one query's scores into its weights after dropout, and those weights' gradient into that of the scores.
  void pull_back_softmax(Index query, Range keys, const float* d_output, float* scores, float* d_weights) const {
    // The weighted mean of the weights' gradients over all keys, which the output gives without visiting them.
    const float* output = head_.query_rows(gradients_.output, width_).row(query);
    Vector products{};
    for (Index at = 0; at < width_; at += kLanes) products += load(d_output + at) * load(output + at, width_ - at);
    const float mean = sum_of_lanes(products);

    const auto [peak, total] = gradients_.statistics[head_.row_number(query)];
    const float shift = peak == -kInfinity ? 0 : peak;
    const float inverse_total = 1 / total;
    const bool drops = attention_.row_seeds != nullptr;
    const Vector kept_scale = broadcast(attention_.kept_scale);
    for (Index at = 0; at < keys.size(); at += kLanes) {
      const Vector weight = exp(load(scores + at) - shift) * inverse_total;
      Vector factor = kept_scale;
      if (drops) factor = head_.keeps(query, keys.begin + at) ? kept_scale : Vector{};
      store(scores + at, weight * factor);
      store(d_weights + at, weight * (load(d_weights + at) * factor - mean));
    }
  }

  // Adds to the biases' gradients, and turns the gradient of one query's scores into that of its products.
  void pull_back_scores(Index query, Range keys, float* d_scores) const {
    const float* d_biases = d_scores;
    if (head_.has_slopes()) {
      for (Index at = 0; at < keys.size(); at += kLanes) {
        const Vector d_score = load(d_scores + at);
        store(slopes_.by_bias + at, d_score * load(slopes_.by_bias + at));
        store(d_scores + at, d_score * load(slopes_.by_product + at));
      }
      d_biases = slopes_.by_bias;
    }
    for (const auto& d_bias : gradients_.d_biases) {
      float* target = head_.mask_row(d_bias, query);
      if (d_bias.varies_by_key()) {
        add_row(d_biases, target + keys.begin, keys.size());
      } else {
        *target += std::accumulate(d_biases, d_biases + keys.size(), 0.0F);
      }
    }
  }

  const Attention& attention_;
  const Gradients& gradients_;
  const Head& head_;
  Index depth_ = attention_.depth;
  Index width_ = attention_.width;
  Rows keys_{kBlockKeys, depth_};
  Rows d_keys_{kBlockKeys, depth_};
  Rows d_values_{kBlockKeys, width_};
  Rows queries_{kBlockQueries, depth_};
  Rows d_outputs_{kBlockQueries, width_};
  Scratch transposed_keys_{packed_size(depth_, kBlockKeys)};
  Scratch transposed_values_{packed_size(width_, kBlockKeys)};
  Scratch weights_{kBlockQueries * kScoreStride};
  Scratch d_scores_{kBlockQueries * kScoreStride};
  Scratch slope_storage_{2 * kScoreStride};
  Slopes slopes_{slope_storage_.data(), slope_storage_.data() + kScoreStride};
};

// Takes the call's arrays, and sets every gradient to zero.
Gradients take_gradients(Call& call, const Attention& attention, const Threads& threads) {
  const auto zeroed = [&](float* data, const Shape& shape) {
    if (data != nullptr) zero(threads, data, shape[0] * shape[1] * shape[2] * shape[3]);
    return data;
  };
  Gradients gradients{};
  gradients.output = call.input(attention.output_shape()).data;
  gradients.statistics = reinterpret_cast<const Statistics*>(call.opaque_input(attention.statistics_shape()).data);
  gradients.d_output = call.input(attention.output_shape()).data;
  gradients.d_query = zeroed(call.output(attention.query.shape).data, attention.query.shape);
  gradients.d_key = zeroed(call.output(attention.key.shape).data, attention.key.shape);
  gradients.d_value = zeroed(call.output(attention.value.shape).data, attention.value.shape);
  for (const auto& bias : attention.biases) {
    float* d_bias = zeroed(call.optional_output(bias.shape), bias.shape);
    // The softmax undoes a term that is the same for every key, unless hidden keys go without it.
    const bool is_undone = !bias.varies_by_key() && (attention.hidden_score == -kInfinity || attention.keeps_biases);
    if (d_bias != nullptr && !is_undone) gradients.d_biases.push_back({d_bias, bias.shape});
  }
  return gradients;
}

// A query adds to no gradient if it saw no key, or if its own gradient is zero, as it is for padding.
bool has_gradient(const Attention& attention, const Gradients& gradients, const Head& head, Index query) {
  const float* d_output = head.query_rows(gradients.d_output, attention.width).row(query);
  return gradients.statistics[head.row_number(query)].total != 0 &&
         std::any_of(d_output, d_output + attention.width, [](float term) { return term != 0; });
}

Index size_of(const Broadcast<float>& bias) { return bias.shape[0] * bias.shape[1] * bias.shape[2] * bias.shape[3]; }

// Lets several teams of heads work on one bias at once. Each but the first adds to a copy of its gradient.
class Copies {
 public:
  Copies(const Attention& attention, const Gradients& gradients, Index count) : gradients_(count, gradients) {
    for (Index copy = 1; copy < count; ++copy) {
      for (Broadcast<float>& d_bias : gradients_[copy].d_biases) {
        if (d_bias.shape[0] == attention.batch && d_bias.shape[1] == attention.heads) continue;  // it is not shared
        sums_.push_back({d_bias.data, std::vector<float>(size_of(d_bias))});
        d_bias.data = sums_.back().copy.data();
      }
    }
  }

  const Gradients& operator[](Index copy) const { return gradients_[copy]; }

  void add_up(const Threads& threads) const {
    threads.for_each(sums_.empty() ? 0 : threads.count(), [&](Index part) {
      for (const Sum& sum : sums_) {
        const Range own = Range{0, static_cast<Index>(sum.copy.size())}.part(part, threads.count());
        add_row(sum.copy.data() + own.begin, sum.total + own.begin, own.size());
      }
    });
  }

 private:
  struct Sum {
    float* total;
    std::vector<float> copy;
  };
  std::vector<Gradients> gradients_;
  std::list<Sum> sums_;
};

void attention_gradients(Call& call) {
  const Attention attention(call);
  const Threads team = call.threads().for_work(2 * attention.multiplications());
  const Gradients gradients = take_gradients(call, attention, team);
  const auto matters = [&](const Head& head, Index query) { return has_gradient(attention, gradients, head, query); };

  // Heads that add to the same gradient, of their keys or of a bias, form a group.
  const Index heads_per_key = attention.heads / attention.key_heads;
  Index sequences_together = 1;
  Index heads_together = heads_per_key;
  for (const auto& d_bias : gradients.d_biases) {
    if (d_bias.shape[0] == 1) sequences_together = attention.batch;
    if (d_bias.shape[1] == 1) heads_together = attention.heads;
  }
  const Index head_groups = attention.heads / heads_together;
  const Index groups = attention.batch / sequences_together * head_groups;
  const Range members{0, sequences_together * heads_together};

  // If that leaves threads idle, each group is cut into shares that have only biases in common.
  const Index shares = std::min(team.parts_for(groups), members.size() / heads_per_key);
  const Copies copies(attention, gradients, shares);

  // If that still does, the queries and the keys are both cut into parts. In each round, every part of the keys meets
  // another part of the queries, so no two tasks add to the same row.
  const auto has_one_column = [](const auto& d_bias) { return !d_bias.varies_by_key(); };
  const bool shares_rows = std::any_of(gradients.d_biases.begin(), gradients.d_biases.end(), has_one_column);
  const Index parts = shares_rows ? 1 : std::min(team.parts_for(groups * shares), ceil_div(attention.keys, kBlockKeys));
  for (Index round = 0; round < parts; ++round) {
    team.for_each(groups * shares * parts, [&](Index task) {
      const Index group = task / parts / shares;
      const Index share = task / parts % shares;
      const Index key_part = task % parts;
      const Range own = members.part(share, shares, heads_per_key);
      for (Index member = own.begin; member < own.end; ++member) {
        const Head head(attention, group / head_groups * sequences_together + member / heads_together,
                        group % head_groups * heads_together + member % heads_together, matters);
        Backward(attention, copies[share], head).run(key_part, (key_part + round) % parts, parts);
      }
    });
  }
  copies.add_up(team);
}

}  // namespace

FUSEDOPS_KERNEL(attention_gradients)

}  // namespace fusedops
