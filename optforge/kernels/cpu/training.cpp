// Causal attention and the tanh GELU in fp32, forward and backward. training.py builds this and says why.

#include <algorithm>
#include <cmath>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16, kTileVectors = 4;
#else
constexpr int kLanes = 8, kTileVectors = 2;
#endif
constexpr int kTileRows = 4;
constexpr long kBlock = 64;  // queries that are scored together; a multiple of a tile's width, as is the head size

using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Integers = int __attribute__((vector_size(4 * kLanes)));

Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }
Vector at(const float* address) { return *reinterpret_cast<const Vector*>(address); }

float sum_of(Vector x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += x[lane];
  return sum;
}

// For x up to 88, as 2^n times a Taylor series. Far below zero it gives 0, since denormal numbers are slow.
Vector exponential(Vector x) {
  const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vector shifted = x * float(M_LOG2E) + rounder, n = shifted - rounder;
  const Vector rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vector series = rest * (1.0f / 5040) + 1.0f / 720;
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
  return x < -80 ? Vector{} : series * Vector((Integers(shifted) + 127) << 23);
}

constexpr float kGeluScale = 2 * M_2_SQRTPI * M_SQRT1_2, kGeluCubic = 0.044715f;

// (1 + tanh(u)) / 2, which is 1 / (1 + exp(-2u)).
Vector gelu_gate(Vector x) {
  const Vector exponent = -kGeluScale * (x + kGeluCubic * x * x * x);
  return exponent > 30 ? Vector{} : 1 / (1 + exponential(exponent));
}

// A matrix whose columns lie `step` floats apart, so that it can stand for a transpose.
struct Left {
  const float* data;
  long stride, step;
};

// c = a b, or c += a b. The rows of b and of c are contiguous.
template <bool Adds>
void multiply(Left a, const float* b, long b_stride, float* c, long c_stride, long rows, long columns, long depth) {
  for (long column = 0; column < columns; column += kTileVectors * kLanes) {
    for (long row = 0; row < rows; row += kTileRows) {
      Vector sums[kTileRows][kTileVectors] = {};
      for (long k = 0; k < depth; k++) {
        for (int r = 0; r < kTileRows; r++) {
          const float factor = a.data[(row + r) * a.stride + k * a.step];
          for (int v = 0; v < kTileVectors; v++) sums[r][v] += factor * at(b + k * b_stride + column + v * kLanes);
        }
      }
      for (int r = 0; r < kTileRows; r++) {
        for (int v = 0; v < kTileVectors; v++) {
          Vector& out = at(c + (row + r) * c_stride + column + v * kLanes);
          out = Adds ? out + sums[r][v] : sums[r][v];
        }
      }
    }
  }
}

// A tensor of (batch, heads, length, head size), contiguous in its last dimension.
struct Heads {
  float* data;
  long batch_stride, head_stride, token_stride;
  float* row(long batch, long head, long token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

struct Sizes {
  long batch, heads, key_heads, length, size;
  long padded() const { return (length + kBlock - 1) / kBlock * kBlock; }
  long rows_from(long first) const { return std::min(kBlock, (length - first + kTileRows - 1) / kTileRows * kTileRows); }
};

// A thread's own matrix. Its rows start on cache lines, and not all in one set of the cache.
struct Scratch {
  long rows, stride;
  std::vector<float> memory;
  float* data;

  Scratch(long rows, long columns)
      : rows(rows), stride(columns > kBlock ? columns + 16 : columns), memory(rows * stride + 16) {
    data = memory.data() + (-reinterpret_cast<size_t>(memory.data()) % 64) / sizeof(float);
  }
  float* row(long index) { return data + index * stride; }
  Left plain() const { return {data, stride, 1}; }
  Left transposed() const { return {data, 1, stride}; }
  void clear() { std::fill_n(data, rows * stride, 0.0f); }

  // Tokens from `first` on, and zeros past the end.
  void read(const Heads& from, long batch, long head, long first, const Sizes& sizes) {
    for (long index = 0; index < rows; index++) {
      const float* source = first + index < sizes.length ? from.row(batch, head, first + index) : nullptr;
      for (long i = 0; i < sizes.size; i += kLanes) at(row(index) + i) = source ? at(source + i) : Vector{};
    }
  }
  void write(const Heads& to, long batch, long head, long first, const Sizes& sizes) {
    for (long index = 0; index < std::min(rows, sizes.length - first); index++) {
      for (long i = 0; i < sizes.size; i += kLanes) at(to.row(batch, head, first + index) + i) = at(row(index) + i);
    }
  }
  void transpose(Scratch& from) {
    for (long first = 0; first < from.rows; first += 16) {
      for (long index = 0; index < rows; index++) {
        for (long i = first; i < first + 16; i++) row(index)[i] = from.row(i)[index];
      }
    }
  }
};

// The scores of a block of queries for the keys up to `end`, its last. Those of later keys are -inf.
void score(Scratch& queries, Scratch& keys_t, Scratch& scores, long rows, long end) {
  multiply<false>(queries.plain(), keys_t.data, keys_t.stride, scores.data, scores.stride, rows, end, keys_t.rows);
  for (long row = 0; row < rows; row++) {
    std::fill(scores.row(row) + end - kBlock + row + 1, scores.row(row) + end, -INFINITY);
  }
}

}  // namespace

extern "C" void gelu(const float* x, float* out, long count, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long i = 0; i < count; i += kLanes) at(out + i) = at(x + i) * gelu_gate(at(x + i));
}

extern "C" void gelu_backward(const float* d_out, const float* inputs, float* d_x, long count, int threads) {
#pragma omp parallel for num_threads(threads)
  for (long i = 0; i < count; i += kLanes) {
    const Vector x = at(inputs + i), gate = gelu_gate(x);
    at(d_x + i) = at(d_out + i) * (gate + x * gate * (1 - gate) * kGeluScale * (1 + 3 * kGeluCubic * x * x));
  }
}

struct Forward {
  Heads query, key, value, out, log_sum;
};

extern "C" void attention(const Forward* tensors, const Sizes* shape, float scale, int threads) {
  const Sizes sizes = *shape;
  const long padded = sizes.padded(), size = sizes.size, group = sizes.heads / sizes.key_heads;
  const Forward t = *tensors;
#pragma omp parallel num_threads(threads)
  {
    Scratch keys_t(size, padded), values(padded, size), queries(kBlock, size), mixed(kBlock, size);
    Scratch scores(kBlock, padded);
#pragma omp for schedule(dynamic)
    for (long task = 0; task < sizes.batch * sizes.heads; task++) {
      const long batch = task / sizes.heads, head = task % sizes.heads;
      values.read(t.key, batch, head / group, 0, sizes);
      keys_t.transpose(values);
      values.read(t.value, batch, head / group, 0, sizes);
      for (long first = 0, end = kBlock; first < padded; first = end, end += kBlock) {
        queries.read(t.query, batch, head, first, sizes);
        const long rows = sizes.rows_from(first);
        score(queries, keys_t, scores, rows, end);
        float totals[kBlock];
        for (long row = 0; row < rows; row++) {
          float* line = scores.row(row);
          Vector tops = at(line), sums = {};
          for (long i = kLanes; i < end; i += kLanes) tops = at(line + i) > tops ? at(line + i) : tops;
          float top = tops[0];
          for (int lane = 1; lane < kLanes; lane++) top = std::max(top, float(tops[lane]));
          for (long i = 0; i < end; i += kLanes) sums += at(line + i) = exponential((at(line + i) - top) * scale);
          totals[row] = sum_of(sums);
          const float log_sum = top * scale + std::log(totals[row]);
          if (first + row < sizes.length) *t.log_sum.row(batch, head, first + row) = log_sum;
        }
        multiply<false>(scores.plain(), values.data, values.stride, mixed.data, mixed.stride, rows, size, end);
        for (long row = 0; row < rows; row++) {
          for (long i = 0; i < size; i += kLanes) at(mixed.row(row) + i) *= 1 / totals[row];
        }
        mixed.write(t.out, batch, head, first, sizes);
      }
    }
  }
}

struct Backward : Forward {
  Heads d_out, d_query, d_key, d_value;  // All have one head for each head of the query.
};

extern "C" void attention_backward(const Backward* tensors, const Sizes* shape, float scale, int threads) {
  const Backward t = *tensors;
  const Sizes sizes = *shape;
  const long padded = sizes.padded(), size = sizes.size, group = sizes.heads / sizes.key_heads;
#pragma omp parallel num_threads(threads)
  {
    Scratch keys(padded, size), d_keys(padded, size), d_values(padded, size);
    Scratch keys_t(size, padded), values_t(size, padded), shares(kBlock, padded), d_scores(kBlock, padded);
    Scratch queries(kBlock, size), d_queries(kBlock, size), mixed(kBlock, size), d_mixed(kBlock, size);
    const long stride = keys.stride;  // of every matrix whose rows are tokens
#pragma omp for schedule(dynamic)
    for (long task = 0; task < sizes.batch * sizes.heads; task++) {
      const long batch = task / sizes.heads, head = task % sizes.heads;
      keys.read(t.value, batch, head / group, 0, sizes);
      values_t.transpose(keys);
      keys.read(t.key, batch, head / group, 0, sizes);
      keys_t.transpose(keys);
      d_keys.clear();
      d_values.clear();
      for (long first = 0, end = kBlock; first < padded; first = end, end += kBlock) {
        queries.read(t.query, batch, head, first, sizes);
        mixed.read(t.out, batch, head, first, sizes);
        d_mixed.read(t.d_out, batch, head, first, sizes);
        const long rows = sizes.rows_from(first);
        score(queries, keys_t, shares, rows, end);
        multiply<false>(d_mixed.plain(), values_t.data, values_t.stride, d_scores.data, d_scores.stride, rows, end, size);
        for (long row = 0; row < rows; row++) {
          const float log_sum = first + row < sizes.length ? *t.log_sum.row(batch, head, first + row) : 0;
          Vector products = {};
          for (long i = 0; i < size; i += kLanes) products += at(mixed.row(row) + i) * at(d_mixed.row(row) + i);
          const float mean = sum_of(products);
          float *share = shares.row(row), *d_score = d_scores.row(row);
          for (long i = 0; i < end; i += kLanes) {
            at(share + i) = exponential(at(share + i) * scale - log_sum);
            at(d_score + i) = at(share + i) * (at(d_score + i) - mean) * scale;
          }
        }
        multiply<true>(shares.transposed(), d_mixed.data, stride, d_values.data, stride, end, size, rows);
        multiply<true>(d_scores.transposed(), queries.data, stride, d_keys.data, stride, end, size, rows);
        multiply<false>(d_scores.plain(), keys.data, stride, d_queries.data, stride, rows, size, end);
        d_queries.write(t.d_query, batch, head, first, sizes);
      }
      d_keys.write(t.d_key, batch, head, 0, sizes);
      d_values.write(t.d_value, batch, head, 0, sizes);
    }
  }
}
