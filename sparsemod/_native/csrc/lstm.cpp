// What an LSTM does between its products. With sparse weights, a dozen operators would take longer
// for it than the products do.

#define DTYPE float32

#include "parallel.h"
#include "simd.h"

namespace sparsemod::TYPED {

// exp(x) = scale * (1 + rest), with x held to [-87, 88].
struct Exponential {
  INLINE explicit Exponential(Vec x) {
    x = x < -87 ? Vec{} - 87 : x > 88 ? Vec{} + 88 : x;
    constexpr Real kRounds = 0x1.8p23;  // Adding it leaves the nearest integer in the last bits.
    const Vec shifted = x * Real(1.44269504) + kRounds, power = shifted - kRounds;
    const Vec r = x - power * Real(0.693359375) + power * Real(2.12194440e-4);  // ln 2 in two parts
    const Vec square = r * r;  // Taylor's series, in parts that do not wait for each other.
    const Vec low = r * Real(1.0 / 6) + Real(0.5), middle = r * Real(1.0 / 120) + Real(1.0 / 24);
    const Vec high = r * Real(1.0 / 5040) + Real(1.0 / 720);
    rest = r + square * (low + square * (middle + square * high));
    using Bits = VectorOf<std::make_unsigned_t<Int>, kLanes>::Type;
    scale = Vec((Bits(shifted) + 127) << 23);
  }

  Vec scale, rest;
};

INLINE Vec sigmoid(Vec x) {
  const Exponential e(-x);
  return x < -88 ? Vec{} : 1 / (e.scale * e.rest + e.scale + 1);
}

INLINE Vec tanh(Vec x) {
  const Exponential e(2 * x);
  const Vec less_one = e.scale * e.rest + (e.scale - 1);  // Accurate near zero, unlike exp(2x) - 1.
  return less_one / (less_one + 2);
}

// One step of some sequences. Gates are (batch, 4, size), in PyTorch's order, and all else is
// (batch, size).
struct Step {
  Pool pool;
  int64_t batch, size;
  float *hidden, *cell;  // The state, or on the way back its gradient, which the step updates.
  float *gates, *cell_before;  // Written on the way forward, and read on the way back.
  float* output;               // Likewise, but then it is the gradient.
};

struct Forward {
  Step step;
  const float *from_input, *from_hidden;  // Their sum is the gates.
  float* hidden_before;
};

// The gradient of the hidden state before the step is the product of `of_gates` with the weight.
struct Backward {
  Step step;
  float* of_gates;
};

struct Activations {
  INLINE Activations(const Vec (&gates)[4], Vec before)
      : admit(sigmoid(gates[0])),
        forget(sigmoid(gates[1])),
        candidate(tanh(gates[2])),
        emit(sigmoid(gates[3])),
        cell(forget * before + admit * candidate),
        squashed(tanh(cell)) {}

  Vec admit, forget, candidate, emit, cell, squashed;
};

// Calls body(lanes, the offset in the state, that in the first gate) for each vector.
template <class Body>
void each_vector(const Step& s, const Body& body) {
  const Pool pool = s.pool.sized_for(100.0 * s.batch * s.size / kLanes);
  pool.run(pool.threads, [&](int64_t i) {
    const Range items = Range{0, s.batch}.part(i, pool.threads);
    for (int64_t item = items.begin; item < items.end; ++item) {
      for (int64_t first = 0; first < s.size; first += kLanes) {
        const Prefix lanes(std::min<int64_t>(kLanes, s.size - first));
        body(lanes, item * s.size + first, 4 * item * s.size + first);
      }
    }
  });
}

void lstm_forward(const Forward& f) {
  each_vector(f.step, [f, s = f.step](const Prefix& lanes, int64_t at, int64_t gate) ALWAYS {
    Vec gates[4];
    UNROLL for (int i = 0; i < 4; ++i, gate += s.size) {
      gates[i] = lanes.load(f.from_input + gate) + lanes.load(f.from_hidden + gate);
      lanes.store(s.gates + gate, gates[i]);
    }
    const Vec before = lanes.load(s.cell + at);
    lanes.store(s.cell_before + at, before);
    lanes.store(f.hidden_before + at, lanes.load(s.hidden + at));
    const Activations a(gates, before);
    lanes.store(s.cell + at, a.cell);
    lanes.store(s.hidden + at, a.emit * a.squashed);
    lanes.store(s.output + at, a.emit * a.squashed);
  });
}

void lstm_backward(const Backward& b) {
  each_vector(b.step, [b, s = b.step](const Prefix& lanes, int64_t at, int64_t gate) ALWAYS {
    Vec gates[4];
    UNROLL for (int i = 0; i < 4; ++i) gates[i] = lanes.load(s.gates + gate + i * s.size);
    const Vec before = lanes.load(s.cell_before + at);
    const Activations a(gates, before);
    const Vec of_hidden = lanes.load(s.hidden + at) + lanes.load(s.output + at);
    const Vec of_cell =
        lanes.load(s.cell + at) + of_hidden * a.emit * (1 - a.squashed * a.squashed);
    const Vec of_gates[] = {of_cell * a.candidate * (1 - a.admit) * a.admit,
                            of_cell * before * (1 - a.forget) * a.forget,
                            of_cell * a.admit * (1 - a.candidate * a.candidate),
                            of_hidden * a.squashed * (1 - a.emit) * a.emit};
    UNROLL for (int i = 0; i < 4; ++i) lanes.store(b.of_gates + gate + i * s.size, of_gates[i]);
    lanes.store(s.cell + at, of_cell * a.forget);
  });
}

ENTRY_POINT(sparsemod_lstm_forward, Forward, lstm_forward)
ENTRY_POINT(sparsemod_lstm_backward, Backward, lstm_backward)

}  // namespace sparsemod::TYPED
