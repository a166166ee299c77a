// A layer's steps between its products, each in one pass over memory.

#include "avx2.h"
#include "lanes.h"

namespace {

float inverse_rms(const float* row, int64_t width, float epsilon) {
  Lanes squares = {};
  for (int64_t k = 0; k < width; k += LANES) squares += load(row + k) * load(row + k);
  return 1 / __builtin_sqrtf(sum(squares) / width + epsilon);
}

Lanes sigmoid(Lanes x) { return 1 / (1 + exp(-x)); }

}  // namespace

void avx2::rms_norm(const float* input, const float* weight, float* output, int64_t rows,
                    int64_t width, float epsilon) {
  share(rows, width, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin * width; row < end * width; row += width) {
      float scale = inverse_rms(input + row, width, epsilon);
      for (int64_t k = 0; k < width; k += LANES)
        store(output + row + k, load(input + row + k) * scale * load(weight + k));
    }
  });
}

void avx2::rms_norm_backward(const float* gradient, const float* input, const float* weight,
                             float* input_gradient, float* weight_gradients, int64_t rows,
                             int64_t width, float epsilon) {
  share(ceil_div(rows, NORM_BLOCK), NORM_BLOCK * width, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin * NORM_BLOCK; index < min(end * NORM_BLOCK, rows); index++) {
      int64_t row = index * width;
      float* weight_gradient = weight_gradients + index / NORM_BLOCK * width;
      float scale = inverse_rms(input + row, width, epsilon);
      Lanes along = {};
      for (int64_t k = 0; k < width; k += LANES) {
        Lanes product = load(gradient + row + k) * load(input + row + k) * scale;
        store(weight_gradient + k, load(weight_gradient + k) + product);
        along += product * load(weight + k);
      }
      // The part of the gradient along the input changes only its length, which the norm undoes.
      float undone = sum(along) / width * scale;
      for (int64_t k = 0; k < width; k += LANES) {
        Lanes weighted = load(gradient + row + k) * load(weight + k);
        store(input_gradient + row + k, (weighted - load(input + row + k) * undone) * scale);
      }
    }
  });
}

void avx2::rotate(Heads input, Heads cos, Heads sin, Heads output, int64_t tokens, int64_t heads,
                  int64_t width) {
  share(tokens, heads * width, [=](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; token++) {
      const float *cosines = cos.at(token, 0), *sines = sin.at(token, 0);
      for (int64_t index = 0; index < heads; index++) {
        const float* head = input.at(token, index);
        float* __restrict rotated = output.at(token, index);
        for (int64_t low = 0, high = width / 2; high < width; low++, high++) {
          rotated[low] = head[low] * cosines[low] - head[high] * sines[low];
          rotated[high] = head[high] * cosines[low] + head[low] * sines[low];
        }
      }
    }
  });
}

void avx2::swiglu(const float* gate_up, float* output, int64_t rows, int64_t width) {
  share(rows, width, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin * width; row < end * width; row += width) {
      const float *gate = gate_up + 2 * row, *up = gate + width;
      for (int64_t k = 0; k < width; k += LANES)
        store(output + row + k, load(gate + k) * sigmoid(load(gate + k)) * load(up + k));
    }
  });
}

void avx2::swiglu_backward(const float* gradient, const float* gate_up, float* gate_up_gradient,
                           int64_t rows, int64_t width) {
  share(rows, width, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin * width; row < end * width; row += width) {
      const float *gate = gate_up + 2 * row, *up = gate + width;
      float *gate_gradient = gate_up_gradient + 2 * row, *up_gradient = gate_gradient + width;
      for (int64_t k = 0; k < width; k += LANES) {
        Lanes x = load(gate + k), open = sigmoid(x), passed = load(gradient + row + k) * open;
        store(up_gradient + k, passed * x);
        store(gate_gradient + k, passed * load(up + k) * (1 + x * (1 - open)));
      }
    }
  });
}
