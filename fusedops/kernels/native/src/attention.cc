#include "attention.h"

#include <array>
#include <unordered_map>

#include "activations.h"

namespace fusedops {
namespace {

// Beside any real score, one that is this low gets a weight of exactly zero.
constexpr float kNegligible = -1e9F;

template <class T>
std::vector<Broadcast<const T>> take_masks(Call& call, Index count, const Shape& full) {
  std::vector<Broadcast<const T>> masks;
  for (Index index = 0; index < count; ++index) {
    const Array<const T> mask = call.input<T>({kAny, kAny, kAny, kAny});
    for (int axis = 0; axis < 4; ++axis) {
      require(mask.shape[axis] == 1 || mask.shape[axis] == full[axis], "a mask must broadcast to the scores");
    }
    masks.push_back({mask.data, mask.shape});
  }
  return masks;
}

// Drops the hidden keys from both ends.
template <class IsHidden>
Range trimmed(Range keys, const IsHidden& is_hidden) {
  while (keys.size() > 0 && is_hidden(keys.begin)) ++keys.begin;
  while (keys.size() > 0 && is_hidden(keys.end - 1)) --keys.end;
  return keys;
}

void find_spans(const Threads& threads, const Broadcast<const std::uint8_t>& mask, Index keys, Spans& spans) {
  const auto count = static_cast<Index>(spans.ranges.size());
  const Index columns = mask.shape[3];
  threads.for_pass(count * columns).for_parts(count, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Range kept = trimmed({0, columns}, [&](Index key) { return mask.data[row * columns + key] == 0; });
      spans.ranges[row] = mask.varies_by_key() ? kept : Range{0, kept.size() * keys};
    }
  });
}

void find_segments(const Attention& attention, Spans& spans) {
  for (Index sequence = 0; sequence < attention.batch; ++sequence) {
    std::unordered_map<std::int32_t, Range> segments;
    for (Index key = 0; key < attention.keys; ++key) {
      Range& segment = segments[attention.key_segments[sequence * attention.keys + key]];
      segment = segment.hull({key, key + 1});
    }
    for (Index row = sequence * attention.queries; row < (sequence + 1) * attention.queries; ++row) {
      spans.ranges[row] = segments[attention.query_segments[row]];
    }
  }
}

}  // namespace

Attention::Attention(Call& call)
    : query(call.input({kAny, kAny, kAny, kAny})),
      key(call.input({query.shape[0], kAny, kAny, query.shape[3]})),
      value(call.input({key.shape[0], key.shape[1], key.shape[2], kAny})),
      scale(call.real("scale")),
      first_offset(std::clamp(call.integer("first_offset"), -queries, keys)),
      last_offset(std::clamp(call.integer("last_offset"), -queries, keys)),
      soft_cap(call.real("soft_cap")),
      hidden_score(call.real("hidden_score")),
      keeps_product(call.integer("keeps_product") != 0),
      keeps_biases(call.integer("keeps_biases") != 0) {
  require(heads % key_heads == 0, "the heads of the keys must divide those of the queries");
  const Shape scores{batch, heads, queries, keys};
  keep_masks = take_masks<std::uint8_t>(call, call.integer("keep_masks"), scores);
  biases = take_masks<float>(call, call.integer("biases"), scores);
  for (const auto& mask : keep_masks) find_spans(call.threads(), mask, keys, spans.emplace_back(mask.shape));
  if (call.integer("segments") != 0) {
    query_segments = call.input<std::int32_t>({batch, 1, queries, 1}).data;
    key_segments = call.input<std::int32_t>({batch, 1, 1, keys}).data;
    find_segments(*this, spans.emplace_back(Shape{batch, 1, queries}));
  }
  if (call.integer("dropout") != 0) {
    row_seeds = call.input<std::uint32_t>({batch, heads, queries, 1}).data;
    const std::uint32_t* seeds = call.input<std::uint32_t>({1, 1, 1, keys}).data;
    key_seeds.assign(seeds, seeds + keys);
    key_seeds.resize(keys + kLanes);
    threshold = static_cast<std::uint32_t>(call.integer("threshold"));
    kept_scale = call.real("kept_scale");
  }
  if (call.integer("needed") != 0) needed = call.input<std::uint8_t>({batch, queries}).data;
}

Head::Head(const Attention& attention, Index sequence, Index head, const Filter& matters)
    : attention_(attention), sequence_(sequence), head_(head), real_keys_{0, attention.keys} {
  for (Index query = 0; query < attention.queries; ++query) {
    (matters(*this, query) ? queries_ : skipped_).push_back(query);
  }
  merge_key_biases();
  merge_key_masks();

  // A very low score acts as minus infinity, unless some query has no other.
  if (attention.hidden_score != -kInfinity) {
    hides_finitely_ =
        attention.hidden_score > kNegligible ||
        !std::all_of(queries_.begin(), queries_.end(), [&](Index query) { return sees_a_real_key(query); });
  }
  if (hides_finitely_) {
    key_bias_.clear();
    merge_key_biases();
  } else if (!key_bias_.empty()) {
    real_keys_ = trimmed(real_keys_, [&](Index key) { return key_bias_[key] == -kInfinity; });
    // A mask that only marked the padding has nothing left to do.
    const auto first = key_bias_.begin() + real_keys_.begin;
    if (std::all_of(first, first + real_keys_.size(), [](float term) { return term == 0; })) key_bias_.clear();
  }
  make_blocks();
}

// The keys outside it get no weight from the query.
Range Head::span(Index query) const {
  if (hides_finitely_) return real_keys_;
  Range keys = real_keys_.overlap({query + attention_.first_offset, query + attention_.last_offset + 1});
  for (const Spans& spans : attention_.spans) keys = keys.overlap(*mask_row(spans.rows, query));
  return keys;
}

bool Head::sees_a_real_key(Index query) const {
  const Range keys = span(query);
  for (Index key = keys.begin; key < keys.end; ++key) {
    std::array<float, kLanes> scores{};
    add_biases(scores.data(), query, {key, key + 1});
    hide(scores.data(), query, {key, key + 1});
    if (scores[0] > kNegligible / 2) return true;
  }
  return false;
}

void Head::make_blocks() {
  std::vector<Range> spans;
  spans.reserve(queries_.size());
  Index count = 0;
  for (const Index query : queries_) {
    if (const Range keys = span(query); keys.size() > 0) {
      queries_[count++] = query;
      spans.push_back(keys);
      seen_keys_ = seen_keys_.hull(keys);
    } else {
      skipped_.push_back(query);
    }
  }
  queries_.resize(count);

  // Large blocks multiply a little faster, but small ones follow the edge of a mask more closely.
  const auto is_narrow = [&](Range keys) { return keys.size() < seen_keys_.size(); };
  const Index most = std::any_of(spans.begin(), spans.end(), is_narrow) ? kBlockQueries / 2 : kBlockQueries;
  const Index size = even_block(count, most, kTileRows);
  for (Index first = 0; first < count; first += size) {
    Queries block{queries_.data() + first, std::min(size, count - first), {}};
    for (Index row = first; row < first + block.count; ++row) block.keys = block.keys.hull(spans[row]);
    blocks_.push_back(block);
  }
}

void Head::merge_key_biases() {
  const Index keys = attention_.keys;
  for (const auto& bias : attention_.biases) {
    if (bias.varies_by_query()) continue;
    key_bias_.resize(round_up(keys, kLanes));
    const float* terms = mask_row(bias, 0);
    for (Index key = 0; key < keys; ++key) key_bias_[key] += terms[bias.varies_by_key() ? key : 0];
  }
}

void Head::merge_key_masks() {
  const Index keys = attention_.keys;
  for (const auto& mask : attention_.keep_masks) {
    if (mask.varies_by_query()) continue;
    key_bias_.resize(round_up(keys, kLanes));
    const std::uint8_t* keep = mask_row(mask, 0);
    for (Index key = 0; key < keys; ++key) {
      if (keep[mask.varies_by_key() ? key : 0] == 0) key_bias_[key] = -kInfinity;
    }
  }
}

void Head::copy_keys(const Array<const float>& from, Range keys, float factor, Matrix to) const {
  const Index columns = from.shape[3];
  const ConstMatrix rows = key_rows(from.data, columns);
  for (Index key = keys.begin; key < keys.end; ++key) {
    const bool is_hidden = !key_bias_.empty() && key_bias_[key] == -kInfinity;
    if (key + kRowsAhead < keys.end) prefetch_row(rows.row(key + kRowsAhead), columns);
    const float* source = rows.row(key);
    float* target = to.row(key - keys.begin);
    for (Index at = 0; at < columns; at += kLanes) {
      store(target + at, is_hidden ? Vector{} : load(source + at, columns - at) * factor);
    }
  }
}

void Head::add_biases(float* scores, Index query, Range keys) const {
  const Index count = keys.size();
  if (!key_bias_.empty()) add_row(key_bias_.data() + keys.begin, scores, count);
  for (const auto& bias : attention_.biases) {
    if (!bias.varies_by_query()) continue;
    const float* terms = mask_row(bias, query);
    if (bias.varies_by_key()) {
      add_row(terms + keys.begin, scores, count);
    } else {
      for (Index at = 0; at < count; ++at) scores[at] += *terms;
    }
  }
}

void Head::score(float* scores, Index query, Range keys, const Slopes* slopes) const {
  if (slopes != nullptr) {
    std::fill_n(slopes->by_product, round_up(keys.size(), kLanes), 1.0F);
    std::fill_n(slopes->by_bias, round_up(keys.size(), kLanes), 1.0F);
  }
  if (attention_.soft_cap != 0) cap(scores, keys.size(), slopes);
  if (hides_finitely_) {
    hide_finitely(scores, query, keys, slopes);
  } else {
    add_biases(scores, query, keys);
    hide(scores, query, keys);
  }
}

void Head::cap(float* scores, Index count, const Slopes* slopes) const {
  const float inverse = 1 / attention_.soft_cap;
  for (Index at = 0; at < count; at += kLanes) {
    const Vector squashed = tanh(load(scores + at, count - at) * inverse);
    store(scores + at, squashed * attention_.soft_cap);
    if (slopes != nullptr) store(slopes->by_product + at, 1.0F - squashed * squashed);
  }
}

void Head::hide_finitely(float* scores, Index query, Range keys, const Slopes* slopes) const {
  std::array<float, kBlockKeys> biases{};
  std::array<float, kBlockKeys> marks{};
  add_biases(biases.data(), query, keys);
  hide(marks.data(), query, keys);
  const Vector zeros{};
  for (Index at = 0; at < keys.size(); at += kLanes) {
    const Integers is_seen = load(marks.data() + at) == zeros;
    const Vector product = load(scores + at);
    const Vector bias = load(biases.data() + at);
    const Vector kept = (attention_.keeps_product ? product : zeros) + (attention_.keeps_biases ? bias : zeros);
    const Vector score = is_seen ? product + bias : kept + attention_.hidden_score;
    store(scores + at, first_lanes(keys.size() - at) ? score : broadcast(-kInfinity));
    if (slopes == nullptr) continue;
    if (!attention_.keeps_product) store(slopes->by_product + at, is_seen ? load(slopes->by_product + at) : zeros);
    if (!attention_.keeps_biases) store(slopes->by_bias + at, is_seen ? broadcast(1) : zeros);
  }
}

// Sets the hidden keys, and the rest of the last vector, to minus infinity.
void Head::hide(float* scores, Index query, Range keys) const {
  const Index count = keys.size();
  std::fill_n(scores, std::clamp<Index>(query + attention_.first_offset - keys.begin, 0, count), -kInfinity);
  Index seen = std::clamp<Index>(query + attention_.last_offset + 1 - keys.begin, 0, count);
  for (const auto& mask : attention_.keep_masks) {
    if (!mask.varies_by_query() && !hides_finitely_) continue;  // it is in `key_bias_`
    const std::uint8_t* keep = mask_row(mask, query);
    if (mask.varies_by_key()) {
      for (Index at = 0; at < count; ++at) scores[at] = keep[keys.begin + at] != 0 ? scores[at] : -kInfinity;
    } else if (*keep == 0) {
      seen = 0;
    }
  }
  if (attention_.key_segments != nullptr) {
    const std::int32_t own = attention_.query_segments[sequence_ * attention_.queries + query];
    const std::int32_t* segments = attention_.key_segments + sequence_ * attention_.keys + keys.begin;
    for (Index at = 0; at < count; ++at) scores[at] = segments[at] == own ? scores[at] : -kInfinity;
  }

  for (Index at = seen / kLanes * kLanes; at < count; at += kLanes) {
    store(scores + at, first_lanes(seen - at) ? load(scores + at) : broadcast(-kInfinity));
  }
}

}  // namespace fusedops
