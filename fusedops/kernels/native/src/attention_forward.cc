// Attention's forward pass. Each query keeps a running softmax, and corrects it whenever a larger score turns up.
#include <cmath>

#include "activations.h"
#include "attention.h"

namespace fusedops {
namespace {

// Turns one query's scores into weights, not yet divided by their total, and brings its sum of values up to date.
void weigh(const Attention& attention, const Head& head, Index query, Range keys, float* scores, Statistics& running,
           float* sum) {
  const Index count = keys.size();
  Vector peaks = broadcast(running.peak);
  for (Index at = 0; at < count; at += kLanes) peaks = max(load(scores + at), peaks);
  const float peak = max_of_lanes(peaks);
  if (peak > running.peak && running.total != 0) {
    const float fade = exp(broadcast(running.peak - peak))[0];
    running.total *= fade;
    scale_row(sum, fade, attention.width);
  }
  running.peak = peak;

  const float shift = peak == -kInfinity ? 0 : peak;
  const bool drops = attention.row_seeds != nullptr;
  Vector totals{};
  for (Index at = 0; at < count; at += kLanes) {
    Vector weights = exp(load(scores + at) - shift);
    totals += weights;
    if (drops) weights = head.keeps(query, keys.begin + at) ? weights : Vector{};
    store(scores + at, weights);
  }
  running.total += sum_of_lanes(totals);
}

// Computes one part of the queries.
void attend(const Attention& attention, const Head& head, Index part, Index parts, Matrix output,
            Statistics* statistics) {
  const Index depth = attention.depth;
  const Index width = attention.width;
  const ConstMatrix query_rows = head.query_rows(attention.query.data, depth);
  const Scratch plain_keys(kBlockKeys * round_up(depth, kLanes));
  const Scratch key_storage(packed_size(depth, kBlockKeys));
  const Scratch values(kBlockKeys * round_up(width, kLanes));
  const Scratch score_storage(kBlockQueries * kScoreStride);
  const Matrix scores{score_storage.data(), kScoreStride};

  const auto clear = [&](Index query) {
    statistics[query] = {-kInfinity, 0};
    zero_row(output.row(query), width);
  };
  if (part == 0) std::for_each(head.skipped().begin(), head.skipped().end(), clear);
  head.for_query_blocks(part, parts,
                        [&](const Queries& queries) { std::for_each_n(queries.indices, queries.count, clear); });

  head.for_key_blocks(0, 1, [&](Range block) {
    const Matrix scaled_keys{plain_keys.data(), round_up(depth, kLanes)};
    head.copy_keys(attention.key, block, attention.scale, scaled_keys);
    head.copy_keys(attention.value, block, 1, {values.data(), round_up(width, kLanes)});
    const Panels key_panels = pack(scaled_keys.transposed(), depth, block.size(), key_storage.data());
    const Panels value_panels{values.data(), round_up(width, kLanes)};

    head.for_query_blocks(part, parts, [&](const Queries& queries) {
      const Range keys = queries.visible(block);
      if (keys.size() == 0) return;
      const Index first = keys.begin - block.begin;
      multiply({queries.count, keys.size(), depth}, queries.rows_of(query_rows), key_panels.from(0, first), scores,
               Write::kOverwrite);
      for (Index row = 0; row < queries.count; ++row) {
        const Index query = queries.indices[row];
        head.score(scores.row(row), query, keys);
        weigh(attention, head, query, keys, scores.row(row), statistics[query], output.row(query));
      }
      multiply({queries.count, width, keys.size()}, scores, value_panels.from(first), queries.rows_of(output),
               Write::kAdd);
    });
  });

  head.for_query_blocks(part, parts, [&](const Queries& queries) {
    std::for_each_n(queries.indices, queries.count, [&](Index query) {
      const float total = statistics[query].total;
      if (total != 0) scale_row(output.row(query), attention.kept_scale / total, width);
    });
  });
}

// Gives the queries that were left out the result of one that was not. Later code could turn zeros into NaN.
void fill_skipped(const Attention& attention, float* output) {
  const Index rows = attention.batch * attention.queries;
  const Index first = std::find(attention.needed, attention.needed + rows, 1) - attention.needed;
  const Matrix results{output, attention.heads * attention.width};
  for (Index row = 0; row < rows && first < rows; ++row) {
    if (attention.needed[row] == 0) copy_row(results.row(first), results.row(row), results.row_stride);
  }
}

void attention(Call& call) {
  const Attention attention(call);
  float* output = call.output(attention.output_shape()).data;
  auto* statistics = reinterpret_cast<Statistics*>(call.opaque_output(attention.statistics_shape()).data);

  const Threads team = call.threads().for_work(attention.multiplications());
  const Index heads = attention.batch * attention.heads;
  const Index parts = std::min(team.parts_for(heads), ceil_div(attention.queries, kBlockQueries));
  team.for_each(heads * parts, [&](Index task) {
    const Index sequence = task / parts / attention.heads;
    const auto is_needed = [&](const Head& /*head*/, Index query) {
      return attention.needed == nullptr || attention.needed[sequence * attention.queries + query] != 0;
    };
    const Head head(attention, sequence, task / parts % attention.heads, is_needed);
    attend(attention, head, task % parts, parts, head.query_rows(output, attention.width),
           statistics + head.row_number(0));
  });
  if (attention.needed != nullptr) fill_skipped(attention, output);
}

}  // namespace

FUSEDOPS_KERNEL(attention)

}  // namespace fusedops
