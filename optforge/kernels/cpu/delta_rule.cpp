// The gated delta rule in fp32, token by token, forward and backward. delta_rule.py builds this and has the formulas.

#include <xmmintrin.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
constexpr long kTileWidth = 2 * kLanes;
constexpr float kNormEps = 1e-6f;

using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Neighbouring columns of one row of a state. All the rows of such a strip fit in the first-level cache.
struct Tile {
  Vector low = {}, high = {};

  static Tile at(const float* address) {
    return {*reinterpret_cast<const Vector*>(address), *reinterpret_cast<const Vector*>(address + kLanes)};
  }
  void store(float* address) const {
    *reinterpret_cast<Vector*>(address) = low;
    *reinterpret_cast<Vector*>(address + kLanes) = high;
  }
  Tile operator*(float factor) const { return {low * factor, high * factor}; }
  Tile operator+(const Tile& other) const { return {low + other.low, high + other.high}; }
};

float dot(const float* a, const float* b, long size) {
  Tile sums;
  for (long i = 0; i < size; i += kTileWidth) {
    const Tile left = Tile::at(a + i), right = Tile::at(b + i);
    sums = sums + Tile{left.low * right.low, left.high * right.high};
  }
  float sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += sums.low[lane] + sums.high[lane];
  return sum;
}

// A strip is plain floats, since g++ copies a Tile that lies in memory through the stack, at a third of the speed.
struct Strip {
  std::vector<float> memory;
  float *begin, *end;

  explicit Strip(long rows) : memory(rows * kTileWidth + 16) {
    begin = memory.data() + (-reinterpret_cast<size_t>(memory.data()) % 64) / sizeof(float);  // on a cache line
    end = begin + rows * kTileWidth;
  }
};

struct Readings {
  Tile first, second;
};

// strip = decay * strip + outer(x, y). Returns first_reader @ strip and second_reader @ strip.
inline Readings write_once(Strip& strip, float decay, const float* x, Tile y, const float* first_reader,
                           const float* second_reader) {
  Tile first, second;
  float* place = strip.begin;
  for (long i = 0, rows = (strip.end - place) / kTileWidth; i < rows; i++, place += kTileWidth) {
    const Tile row = Tile::at(place) * decay + y * x[i];
    row.store(place);
    first = first + row * first_reader[i];
    second = second + row * second_reader[i];
  }
  return {first, second};
}

// strip = decay * strip + outer(x, y) + outer(z, w). Returns reader @ strip.
inline Tile write_twice(Strip& strip, float decay, const float* x, Tile y, const float* z, Tile w,
                        const float* reader) {
  Tile reading;
  float* place = strip.begin;
  for (long i = 0, rows = (strip.end - place) / kTileWidth; i < rows; i++, place += kTileWidth) {
    const Tile row = Tile::at(place) * decay + y * x[i] + w * z[i];
    row.store(place);
    reading = reading + row * reader[i];
  }
  return reading;
}

struct Sizes {
  long batch, length, key_heads, heads, key_size, value_size;
};

// One head of a contiguous tensor of (batch, length, heads, size).
struct HeadOf {
  float* data;
  long stride;

  HeadOf(float* tensor, long batch, long head, long length, long heads, long size)
      : data(tensor + (batch * length * heads + head) * size), stride(heads * size) {}
  float* operator[](long token) const { return data + token * stride; }
};

// A thread's own row for each token. One more row stays zero, and stands for the token after the last.
struct Rows {
  long length, size;
  std::vector<float> memory;

  Rows(long length, long size) : length(length), size(size), memory((length + 1) * size) {}
  float* operator[](long token) { return memory.data() + token * size; }
  void clear() { std::fill(memory.begin(), memory.end(), 0.0f); }
  void read(const HeadOf& from) {
    for (long token = 0; token < length; token++) std::copy_n(from[token], size, (*this)[token]);
  }
  void write(const HeadOf& to) {
    for (long token = 0; token < length; token++) std::copy_n((*this)[token], size, to[token]);
  }
  void read_scaled_to(float norm, const HeadOf& from) {
    for (long token = 0; token < length; token++) {
      const float factor = norm / std::sqrt(dot(from[token], from[token], size) + kNormEps);
      for (long i = 0; i < size; i++) (*this)[token][i] = from[token][i] * factor;
    }
  }
  // These rows are the gradient of what `read_scaled_to` made of `given`. It writes the gradient of `given`.
  void write_through_scaling(float norm, const HeadOf& given, const HeadOf& to) {
    for (long token = 0; token < length; token++) {
      const float squared = dot(given[token], given[token], size) + kNormEps, factor = norm / std::sqrt(squared);
      const float along = dot((*this)[token], given[token], size) / squared;
      for (long i = 0; i < size; i++) to[token][i] = factor * ((*this)[token][i] - along * given[token][i]);
    }
  }
};

// A decaying state passes through the denormal numbers, which are slow. Within this scope they count as zero.
struct FlushingDenormals {
  const unsigned before = _mm_getcsr();
  FlushingDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushingDenormals() { _mm_setcsr(before); }
};

struct Inputs {
  float *query, *key, *value, *decay, *beta;
};

// The inputs of one head, and what its forward pass makes of them.
struct Head {
  const Sizes sizes;
  const float query_norm = 1 / std::sqrt(float(sizes.key_size));
  Rows query{sizes.length, sizes.key_size}, key{sizes.length, sizes.key_size};
  Rows decay{sizes.length, 1}, beta{sizes.length, 1};
  Rows error{sizes.length, sizes.value_size}, output{sizes.length, sizes.value_size};

  HeadOf keys_in(float* tensor, long batch, long key_head) const {
    return {tensor, batch, key_head, sizes.length, sizes.key_heads, sizes.key_size};
  }
  HeadOf values_in(float* tensor, long batch, long head) const {
    return {tensor, batch, head, sizes.length, sizes.heads, sizes.value_size};
  }
  HeadOf numbers_in(float* tensor, long batch, long head) const {
    return {tensor, batch, head, sizes.length, sizes.heads, 1};
  }

  void read_keys(const Inputs& inputs, long batch, long key_head) {
    query.read_scaled_to(query_norm, keys_in(inputs.query, batch, key_head));
    key.read_scaled_to(1, keys_in(inputs.key, batch, key_head));
  }

  void run(const Inputs& inputs, long batch, long head) {
    decay.read(numbers_in(inputs.decay, batch, head));
    beta.read(numbers_in(inputs.beta, batch, head));
    error.read(values_in(inputs.value, batch, head));
    for (long column = 0; column < sizes.value_size; column += kTileWidth) {
      Strip state(sizes.key_size);
      Tile held;  // what the state holds for this token's key, before its decay
      for (long t = 0; t < sizes.length; t++) {
        const Tile missing = Tile::at(error[t] + column) + held * -*decay[t];
        missing.store(error[t] + column);
        const Readings read = write_once(state, *decay[t], key[t], missing * *beta[t], query[t], key[t + 1]);
        read.first.store(output[t] + column);
        held = read.second;
      }
    }
  }
};

// The backward pass of one head. The gradients of the queries and keys add up over the heads that share them.
struct Gradients {
  Head& head;
  const long length = head.sizes.length, key_size = head.sizes.key_size, value_size = head.sizes.value_size;
  Rows d_output{length, value_size}, d_value{length, value_size}, d_log_decay{length, 1}, d_beta{length, 1};
  Rows by_query{length, key_size}, by_reading{length, key_size}, by_writing{length, key_size};
  Rows d_query{length, key_size}, d_key{length, key_size};

  void run() {
    find_value_gradients();
    for (long column = 0; column < key_size; column += kTileWidth) find_key_gradients(column);
    double d_later = 0;
    for (long t = length - 1; t >= 0; t--) {
      d_later += dot(head.query[t], by_query[t], key_size);
      d_later += dot(head.key[t], by_reading[t], key_size);
      d_later -= dot(head.key[t], by_writing[t], key_size);
      if (*head.decay[t] == 0) d_later = 0;  // It is zero already, but for its rounding errors.
      *d_log_decay[t] = d_later;
      for (long i = 0; i < key_size; i++) {
        d_query[t][i] += by_query[t][i];
        d_key[t][i] += by_reading[t][i] + by_writing[t][i];
      }
    }
  }

  void find_value_gradients() {
    for (long column = 0; column < value_size; column += kTileWidth) {
      Strip d_state(key_size);
      for (long t = length - 1; t >= 0; t--) {
        const float decay = *head.decay[t + 1];
        const Tile read_next = Tile::at(d_value[t + 1] + column) * (-decay * *head.beta[t + 1]);
        const Tile upstream = Tile::at(d_output[t] + column);
        const Tile d_written =
            write_twice(d_state, decay, head.query[t], upstream, head.key[t + 1], read_next, head.key[t]);
        d_written.store(d_value[t] + column);
      }
    }
    for (long t = 0; t < length; t++) {
      *d_beta[t] = dot(d_value[t], head.error[t], value_size);
      for (long i = 0; i < value_size; i++) d_value[t][i] *= *head.beta[t];
    }
  }

  // These sum over the values, so here a strip is of the transposed state.
  void find_key_gradients(long column) {
    Strip state(value_size), d_state(value_size);
    for (long t = 0; t < length; t++) {
      const Tile written = Tile::at(head.key[t] + column) * *head.beta[t];
      const Readings read = write_once(state, *head.decay[t], head.error[t], written, d_output[t], d_value[t + 1]);
      read.first.store(by_query[t] + column);
      (read.second * -*head.decay[t + 1]).store(by_reading[t + 1] + column);
    }
    for (long t = length - 1; t >= 0; t--) {
      const float decay = *head.decay[t + 1];
      const Tile query = Tile::at(head.query[t] + column), next_key = Tile::at(head.key[t + 1] + column) * -decay;
      const Tile read = write_twice(d_state, decay, d_output[t], query, d_value[t + 1], next_key, head.error[t]);
      (read * *head.beta[t]).store(by_writing[t] + column);
    }
  }
};

}  // namespace

struct Forward {
  Inputs inputs;
  float* output;
};

extern "C" void delta_rule(const Forward* tensors, const Sizes* sizes, int threads) {
  const long group = sizes->heads / sizes->key_heads;
#pragma omp parallel num_threads(threads)
  {
    const FlushingDenormals flushing;
    Head head{*sizes};
#pragma omp for schedule(dynamic)
    for (long task = 0; task < sizes->batch * sizes->key_heads; task++) {
      const long batch = task / sizes->key_heads, key_head = task % sizes->key_heads;
      head.read_keys(tensors->inputs, batch, key_head);
      for (long number = key_head * group; number < (key_head + 1) * group; number++) {
        head.run(tensors->inputs, batch, number);
        head.output.write(head.values_in(tensors->output, batch, number));
      }
    }
  }
}

struct Backward {
  Inputs inputs;
  float *d_output, *d_query, *d_key, *d_value, *d_log_decay, *d_beta;
};

extern "C" void delta_rule_backward(const Backward* tensors, const Sizes* sizes, int threads) {
  const long group = sizes->heads / sizes->key_heads;
  const Inputs inputs = tensors->inputs;
#pragma omp parallel num_threads(threads)
  {
    const FlushingDenormals flushing;
    Head head{*sizes};
    Gradients gradients{head};
#pragma omp for schedule(dynamic)
    for (long task = 0; task < sizes->batch * sizes->key_heads; task++) {
      const long batch = task / sizes->key_heads, key_head = task % sizes->key_heads;
      head.read_keys(inputs, batch, key_head);
      gradients.d_query.clear();
      gradients.d_key.clear();
      for (long number = key_head * group; number < (key_head + 1) * group; number++) {
        head.run(inputs, batch, number);
        gradients.d_output.read(head.values_in(tensors->d_output, batch, number));
        gradients.run();
        gradients.d_value.write(head.values_in(tensors->d_value, batch, number));
        gradients.d_log_decay.write(head.numbers_in(tensors->d_log_decay, batch, number));
        gradients.d_beta.write(head.numbers_in(tensors->d_beta, batch, number));
      }
      const auto keys_in = [&](float* tensor) { return head.keys_in(tensor, batch, key_head); };
      gradients.d_query.write_through_scaling(head.query_norm, keys_in(inputs.query), keys_in(tensors->d_query));
      gradients.d_key.write_through_scaling(1, keys_in(inputs.key), keys_in(tensors->d_key));
    }
  }
}
