// Between images and a panel of their unfolded form, which turns a convolution into a product.
//
// That form has a row for each tap of each channel, and a column for each window. It never exists
// as a whole: a task unfolds the rows that it is about to use.
#pragma once

#include "panel.h"

namespace sparsemod::TYPED {

// Fewer than three dimensions have ones in front. The offsets of a panel's pixels fit in int32.
struct Windows {
  int64_t size[3], taps[3], stride[3], padding[3], dilation[3], counts[3];

  int64_t pixels() const { return size[0] * size[1] * size[2]; }
  int64_t all_taps() const { return taps[0] * taps[1] * taps[2]; }
};

constexpr int kMostUnfolded = 8 * kAbreast;  // Vectors in a panel.

class Unfolding {
 public:
  // For contiguous images, whose unfolded form has so many `rows`.
  Unfolding(const Windows& windows, int64_t rows, Panel panel)
      : w_(windows),
        vectors_(ceil_div(panel.width(), kLanes)),
        image_size_(rows / w_.all_taps() * w_.pixels()),
        first_(panel.items.begin * image_size_) {
    Int corners[3][kMostUnfolded * kLanes], starts[kMostUnfolded * kLanes];
    int lane = 0;
    for (int64_t item = 0; item < panel.items.size(); ++item) {
      for (int64_t column = panel.columns.begin; column < panel.columns.end;) {
        const int64_t line = column / w_.counts[2];
        const Int outer = line / w_.counts[1] * w_.stride[0] - w_.padding[0];
        const Int middle = line % w_.counts[1] * w_.stride[1] - w_.padding[1];
        Int inner = column % w_.counts[2] * w_.stride[2] - w_.padding[2];
        const int64_t end = std::min((line + 1) * w_.counts[2], panel.columns.end);
        for (; column < end; ++column, ++lane, inner += w_.stride[2]) {
          corners[0][lane] = outer, corners[1][lane] = middle, corners[2][lane] = inner;
          starts[lane] = item * image_size_;
        }
      }
    }
    for (; lane < vectors_ * kLanes; ++lane) {  // These windows lie beyond the image.
      corners[0][lane] = w_.size[0], corners[1][lane] = corners[2][lane] = starts[lane] = 0;
    }
    for (int v = 0; v < vectors_; ++v) {
      Lanes& own = lanes_[v];
      IntVec offsets{}, leaves{}, ramp;
      UNROLL for (int i = 0; i < kLanes; ++i) ramp[i] = i;
      UNROLL for (int d = 0; d < 3; ++d) {
        const IntVec corner = own.corners[d] = load_bytes<IntVec>(corners[d] + v * kLanes);
        leaves |= (corner < 0) | (corner >= Int(w_.size[d] - (w_.taps[d] - 1) * w_.dilation[d]));
        offsets = offsets * Int(w_.size[d]) + corner;
      }
      own.in_channel = offsets[0];
      own.offsets = offsets + load_bytes<IntVec>(starts + v * kLanes);
      own.are_inside = !any(leaves), own.are_adjacent = !any(own.offsets - ramp != own.offsets[0]);
      is_one_run_ &= own.are_inside && own.are_adjacent &&
                     own.offsets[0] == lanes_[0].offsets[0] + v * kLanes;
    }
  }

  template <class From, class To>
  void unfold(const From* images, Range rows, To* panel) const {
    each_vector(images, rows, panel, [](Pixels pixels, const From* from, To* to) ALWAYS {
      Vec found;
      if (pixels.is_run) {
        found = load(from + pixels.first);
      } else {
        UNROLL for (int i = 0; i < kLanes; ++i) found[i] = from[pixels.offsets[i]];
      }
      store(to, Vec(IntVec(found) & pixels.is_inside));
    });
  }

  // Adds each number of the panel to its pixel. It touches no other channel or image.
  template <class From, class To>
  void fold(const From* panel, Range rows, To* images) const {
    each_vector(images, rows, panel, [](Pixels pixels, To* to, const From* from) ALWAYS {
      const Vec terms = Vec(IntVec(load(from)) & pixels.is_inside);
      if (pixels.is_run) return store(to + pixels.first, load(to + pixels.first) + terms);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        if (pixels.is_inside[i]) to[pixels.offsets[i]] = to[pixels.offsets[i]] + terms[i];
      }
    });
  }

 private:
  // The windows of one vector. Their pixels are those under the first tap, in the first channel.
  struct Lanes {
    IntVec corners[3], offsets;
    int64_t in_channel;  // The first offset, from the start of its own image.
    bool are_inside;     // Under every tap.
    bool are_adjacent;
  };

  // Their pixels under another tap.
  struct Pixels {
    IntVec is_inside, offsets;  // One in the padding has the offset 0.
    int64_t first;
    bool is_run;  // Whether they follow `first`, and a whole vector there stays in the channel.
  };

  // Calls visit(pixels, the channel of a row, the place in the panel) for each vector of `rows`.
  template <class Image, class Number, class Visit>
  INLINE void each_vector(Image* images, Range rows, Number* panel, const Visit& visit) const {
    const Windows w = w_;  // A copy, which no store can alias.
    const int64_t taps = w.all_taps(), pixels = w.pixels(), stride = vectors_ * kLanes;
    // While further taps read the same pixels, there is time to fetch the channels that follow.
    const int64_t ahead = taps > 1 ? ceil_div(rows.size(), taps) * pixels : 4 * kLanes;
    const int64_t line = rows.begin % taps / w.taps[2];
    int64_t tap[3] = {line / w.taps[1], line % w.taps[1], rows.begin % w.taps[2]};
    Image* first = images + first_ + rows.begin / taps * pixels;
    for (int64_t start = rows.begin; start < std::min(rows.begin + taps, rows.end); ++start) {
      int64_t shift = 0;
      UNROLL for (int d = 0; d < 3; ++d) shift = shift * w.size[d] + tap[d] * w.dilation[d];
      Number* const first_place = panel + (start - rows.begin) * stride;
      for (int64_t i = 0; is_one_run_ && start + i * taps < rows.end; ++i) {
        const int64_t run = lanes_[0].offsets[0] + shift;
        prefetch_run(first + i * pixels + run + ahead);
        for (int64_t k = 0; k < stride; k += kLanes) {
          const Pixels found{~IntVec{}, {}, run + k, true};
          visit(found, first + i * pixels, first_place + i * taps * stride + k);
        }
      }
      for (int v = 0; !is_one_run_ && v < vectors_; ++v) {
        const Lanes& own = lanes_[v];
        IntVec is_inside = ~IntVec{};
        UNROLL for (int d = 0; d < 3; ++d) {
          if (own.are_inside) break;
          const IntVec along = own.corners[d] + Int(tap[d] * w.dilation[d]);
          is_inside &= (along >= 0) & (along < Int(w.size[d]));
        }
        const auto each_channel = [&](bool is_run) ALWAYS {  // A constant, in a loop of its own.
          const IntVec offsets = (own.offsets + Int(shift)) & is_inside;
          const Pixels found{is_inside, offsets, own.offsets[0] + shift, is_run};
          Image* channel = first;
          Number* place = first_place + v * kLanes;
          for (int64_t row = start; row < rows.end; row += taps) {
            __builtin_prefetch(channel + found.first + ahead, 0, 2);
            visit(found, channel, place);
            channel += pixels, place += taps * stride;
          }
        };
        const int64_t at = own.in_channel + shift;
        const bool is_run = own.are_adjacent && at >= 0 && at + kLanes <= pixels;
        is_run ? each_channel(true) : each_channel(false);
      }
      int d = 2;
      for (; d >= 0 && ++tap[d] == w.taps[d]; --d) tap[d] = 0;
      if (d < 0) first += pixels;
    }
  }

  const Windows& w_;
  const int vectors_;
  const int64_t image_size_, first_;  // Offsets count from the panel's first image.
  Lanes lanes_[kMostUnfolded];
  bool is_one_run_ = true;  // Of pixels, for all windows, as in most of a signal or a large image.
};

}  // namespace sparsemod::TYPED
