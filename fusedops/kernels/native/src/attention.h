// What the forward and the backward pass of attention share: the operands, and one head's masked scores.
//
// Scores exist only as blocks of `kBlockQueries` by `kBlockKeys`, so memory is linear in the lengths. The backward pass
// computes them again (Dao et al., "FlashAttention"). Queries that do not matter are left out of the blocks, and a
// block is cut down to the span of keys that its queries see.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "call.h"
#include "dropout.h"
#include "multiply.h"
#include "scratch.h"

namespace fusedops {

constexpr Index kBlockQueries = 96;
constexpr Index kBlockKeys = 384;
constexpr Index kScoreStride = padded_stride(kBlockKeys);

// An array that broadcasts to `[batch, heads, queries, keys]`.
template <class T>
struct Broadcast {
  T* data;
  Shape shape;

  bool varies_by_query() const { return shape[2] > 1; }
  bool varies_by_key() const { return shape[3] > 1; }

  T* row(Index sequence, Index head, Index query) const {
    const auto along = [&](int axis, Index index) { return shape[axis] > 1 ? index : 0; };
    return data + ((along(0, sequence) * shape[1] + along(1, head)) * shape[2] + along(2, query)) * shape[3];
  }
};

// For each row of a mask, the keys from the first that it keeps to the last.
struct Spans {
  std::vector<Range> ranges;
  Broadcast<const Range> rows;

  explicit Spans(const Shape& shape)
      : ranges(shape[0] * shape[1] * shape[2]), rows{ranges.data(), {shape[0], shape[1], shape[2], 1}} {}
};

struct Attention {
  explicit Attention(Call& call);

  Array<const float> query;  // [batch, queries, heads, depth]
  Array<const float> key;    // [batch, keys, key heads, depth]
  Array<const float> value;  // [batch, keys, key heads, width]
  Index batch = query.shape[0];
  Index queries = query.shape[1];
  Index heads = query.shape[2];
  Index depth = query.shape[3];
  Index keys = key.shape[1];
  Index key_heads = key.shape[2];
  Index width = value.shape[3];
  float scale;
  // Query `i` sees the keys from `i + first_offset` to `i + last_offset`.
  Index first_offset;
  Index last_offset;
  float soft_cap;  // zero for none
  // A hidden key's score is `hidden_score`, plus its product or its biases if it keeps those.
  float hidden_score;
  bool keeps_product;
  bool keeps_biases;
  std::vector<Broadcast<const std::uint8_t>> keep_masks;
  std::vector<Broadcast<const float>> biases;
  // A query sees only the keys of its own segment. Null without segments.
  const std::int32_t* query_segments = nullptr;  // [batch, queries]
  const std::int32_t* key_segments = nullptr;    // [batch, keys]
  std::list<Spans> spans;                        // of the segments and of each keep mask

  // Null without dropout. A row is a query of one head.
  const std::uint32_t* row_seeds = nullptr;
  std::vector<std::uint32_t> key_seeds;  // padded by a vector
  std::uint32_t threshold = 0;
  float kept_scale = 1;

  // The queries whose outputs anything reads, as `[batch, queries]`. Null for all.
  const std::uint8_t* needed = nullptr;

  Shape output_shape() const { return {batch, queries, heads, width}; }
  // For each row, the largest score and the sum of the exponentials. They stay apart: beside a mask of -1e9, their
  // log-sum-exp would round the sum away.
  Shape statistics_shape() const { return {batch, heads, queries, 2}; }
  double multiplications() const { return Sizes{batch * heads * queries, keys, depth + width}.multiplications(); }
};

struct Statistics {
  float peak;
  float total;  // zero for a query that sees no key, or that was skipped
};

// How one query's final scores change with its products and with its biases. Each is a row of `kScoreStride`.
struct Slopes {
  float* by_product;
  float* by_bias;
};

// A block of a head's queries, which need not be neighbours.
struct Queries {
  const Index* indices;
  Index count;
  Range keys;  // they see no others

  template <class T>
  View<T> rows_of(View<T> all) const {
    return {all.data, all.row_stride, 1, indices};
  }

  // The part of a block of keys that may count for them. It starts at one of the block's panels.
  Range visible(Range block) const {
    const Range seen = block.overlap(keys);
    if (seen.size() == 0) return {};
    return {seen.begin - (seen.begin - block.begin) % kPanelWidth, seen.end};
  }
};

// One head of one sequence.
class Head {
 public:
  // It skips the queries that see no key, and those that `matters` rejects.
  using Filter = std::function<bool(const Head& head, Index query)>;
  Head(const Attention& attention, Index sequence, Index head, const Filter& matters);
  Head(const Head&) = delete;
  Head& operator=(const Head&) = delete;

  const std::vector<Index>& skipped() const { return skipped_; }

  // These visit every `parts`th block, so that under a causal mask all parts have about the same work.
  template <class Visit>
  void for_query_blocks(Index part, Index parts, const Visit& visit) const {
    for (Index block = part; block < static_cast<Index>(blocks_.size()); block += parts) visit(blocks_[block]);
  }
  template <class Visit>
  void for_key_blocks(Index part, Index parts, const Visit& visit) const {
    // All heads cut the keys at the same places, so that no two parts add to the gradient of one key.
    for (Index first = part * kBlockKeys; first < seen_keys_.end; first += parts * kBlockKeys) {
      if (const Range block = seen_keys_.overlap({first, first + kBlockKeys}); block.size() > 0) visit(block);
    }
  }

  // Whether any of the `Slopes` can differ from one where it matters.
  bool has_slopes() const { return hides_finitely_ || attention_.soft_cap != 0; }

  // Its part of an array that is laid out as the queries are, or as the keys are.
  template <class T>
  View<T> query_rows(T* data, Index columns) const {
    return {data + (sequence_ * attention_.queries * attention_.heads + head_) * columns, attention_.heads * columns};
  }
  template <class T>
  View<T> key_rows(T* data, Index columns) const {
    const Index key_head = head_ / (attention_.heads / attention_.key_heads);
    return {data + (sequence_ * attention_.keys * attention_.key_heads + key_head) * columns,
            attention_.key_heads * columns};
  }
  template <class T>
  T* mask_row(const Broadcast<T>& mask, Index query) const {
    return mask.row(sequence_, head_, query);
  }
  Index row_number(Index query) const { return (sequence_ * attention_.heads + head_) * attention_.queries + query; }

  // Copies keys or values times `factor`. Those that no query sees become zeros, so that a NaN there does no harm.
  void copy_keys(const Array<const float>& from, Range keys, float factor, Matrix to) const;

  // Turns one query's products into its scores. The rest of the last vector gets minus infinity.
  void score(float* scores, Index query, Range keys, const Slopes* slopes = nullptr) const;

  // Dropout, for the vector of a query's weights that starts at `key`.
  FUSEDOPS_INLINE Integers keeps(Index query, Index key) const {
    Bits seeds;
    std::memcpy(&seeds, attention_.key_seeds.data() + key, sizeof(seeds));
    return is_kept(attention_.row_seeds[row_number(query)], seeds, attention_.threshold);
  }

 private:
  void merge_key_biases();
  void merge_key_masks();
  Range span(Index query) const;
  bool sees_a_real_key(Index query) const;
  void make_blocks();
  void cap(float* scores, Index count, const Slopes* slopes) const;
  void add_biases(float* scores, Index query, Range keys) const;
  void hide(float* scores, Index query, Range keys) const;
  void hide_finitely(float* scores, Index query, Range keys, const Slopes* slopes) const;

  const Attention& attention_;
  Index sequence_;
  Index head_;
  std::vector<Index> queries_;
  std::vector<Index> skipped_;
  std::vector<Queries> blocks_;
  Range real_keys_;  // without the padding at either end
  Range seen_keys_;  // by any of `queries_`
  // All masks that are the same for every query, as one. Empty if there are none.
  std::vector<float> key_bias_;
  // Whether hidden keys may get a weight. Then none is skipped, and `key_bias_` holds only the biases.
  bool hides_finitely_ = false;
};

}  // namespace fusedops
