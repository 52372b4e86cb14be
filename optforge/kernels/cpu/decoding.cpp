// Decoding one fp32 sequence on a CPU, where the time goes to reading each weight once. decoding.py builds this.

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace {

using Vector = float __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int kLanes = 8;
// The hardware prefetches within a page only, so a core that reads one stream waits at the start of each page.
constexpr int kStreams = 8;
constexpr int kAhead = 256;  // floats

struct Layer {
  const float *weight, *bias;
};

// In the order of Block.parameters(), followed by the block's cache.
struct Block {
  Layer ln_1, c_attn, attn_proj, ln_2, c_fc, mlp_proj;
  float *keys, *values;  // (heads, capacity, head size)
};

Vector load(const float* from) { return *reinterpret_cast<const Vector*>(from); }

// The products of x with `Rows` rows that lie `apart` floats from each other.
template <int Rows>
void dots(const float* rows, long apart, const float* x, long size, float* products) {
  Vector sums[Rows] = {};
  long at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    for (int row = 0; row < Rows; row++) {
      const float* line = rows + row * apart + at;
      __builtin_prefetch(line + kAhead, 0, 2);
      sums[row] += load(line) * load(x + at) + load(line + kLanes) * load(x + at + kLanes);
    }
  }
  for (int row = 0; row < Rows; row++) {
    float sum = 0;
    for (int lane = 0; lane < kLanes; lane++) sum += sums[row][lane];
    for (long rest = at; rest < size; rest++) sum += rows[row * apart + rest] * x[rest];
    products[row] = sum;
  }
}

// Calls deliver(row, output) for this thread's share of a linear layer's rows, and waits for the other threads.
template <typename Deliver>
void linear(Layer layer, const float* x, long outputs, long inputs, Deliver deliver) {
  const long threads = omp_get_num_threads(), thread = omp_get_thread_num();
  const long first = outputs * thread / threads, end = outputs * (thread + 1) / threads;
  const long length = (end - first) / kStreams;
  float products[kStreams];
  auto finish = [&](long row, float product) { deliver(row, layer.bias ? product + layer.bias[row] : product); };
  for (long row = first; row < first + length; row++) {
    dots<kStreams>(layer.weight + row * inputs, length * inputs, x, inputs, products);
    for (int stream = 0; stream < kStreams; stream++) finish(row + stream * length, products[stream]);
  }
  for (long row = first + kStreams * length; row < end; row++) {
    dots<1>(layer.weight + row * inputs, 0, x, inputs, products);
    finish(row, products[0]);
  }
#pragma omp barrier
}

void layer_norm(Layer layer, const float* x, long width, float eps, float* out) {
  float mean = 0, variance = 0;
#pragma omp simd reduction(+ : mean)
  for (long at = 0; at < width; at++) mean += x[at];
  mean /= width;
#pragma omp simd reduction(+ : variance)
  for (long at = 0; at < width; at++) variance += (x[at] - mean) * (x[at] - mean);
  const float scale = 1 / std::sqrt(variance / width + eps);
  for (long at = 0; at < width; at++) out[at] = (x[at] - mean) * scale * layer.weight[at] + layer.bias[at];
}

// The tanh form, since (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)).
float gelu(float x) { return x / (1 + std::exp(-2 * std::sqrt(2 / float(M_PI)) * (x + 0.044715f * x * x * x))); }

void attend(const float* query, const float* keys, const float* values, long tokens, long size, float* scores,
            float* out) {
  for (long token = 0; token < tokens; token++) dots<1>(keys + token * size, 0, query, size, scores + token);
  const float largest = *std::max_element(scores, scores + tokens), scale = 1 / std::sqrt(float(size));
  float total = 0;
  std::fill_n(out, size, 0.0f);
  for (long token = 0; token < tokens; token++) {
    const float share = std::exp((scores[token] - largest) * scale);
    total += share;
    for (long at = 0; at < size; at++) out[at] += share * values[token * size + at];
  }
  for (long at = 0; at < size; at++) out[at] /= total;
}

}  // namespace

extern "C" void linear_of_row(const float* weight, const float* bias, const float* x, float* out, long outputs,
                              long inputs, int threads) {
#pragma omp parallel num_threads(threads)
  linear({weight, bias}, x, outputs, inputs, [=](long row, float value) { out[row] = value; });
}

// Takes the token at `slot` through all of GPT-2's blocks, changing x in place.
extern "C" void gpt_blocks(const Block* blocks, float* x, long layers, long width, long heads, long capacity, long slot,
                           float eps, int threads) {
  const long size = width / heads;
  std::vector<float> parts(3 * width), mixed(width), wide(4 * width);
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> normed(width), scores(slot + 1);  // each thread's own
    auto add_to_x = [=](long row, float value) { x[row] += value; };
    for (const Block* block = blocks; block < blocks + layers; block++) {
      layer_norm(block->ln_1, x, width, eps, normed.data());
      linear(block->c_attn, normed.data(), 3 * width, width, [&](long row, float value) { parts[row] = value; });
#pragma omp for
      for (long head = 0; head < heads; head++) {
        const float* query = &parts[head * size];
        float *keys = block->keys + head * capacity * size, *values = block->values + head * capacity * size;
        std::copy_n(query + width, size, keys + slot * size);
        std::copy_n(query + 2 * width, size, values + slot * size);
        attend(query, keys, values, slot + 1, size, scores.data(), &mixed[head * size]);
      }
      linear(block->attn_proj, mixed.data(), width, width, add_to_x);
      layer_norm(block->ln_2, x, width, eps, normed.data());
      linear(block->c_fc, normed.data(), 4 * width, width, [&](long row, float value) { wide[row] = gelu(value); });
      linear(block->mlp_proj, wide.data(), width, 4 * width, add_to_x);
    }
  }
}
