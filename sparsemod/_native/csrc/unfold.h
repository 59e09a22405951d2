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
    int lane = 0;
    for (int64_t item = 0; item < panel.items.size(); ++item) {
      const int64_t line = panel.columns.begin / w_.counts[2];
      int64_t at[3] = {line / w_.counts[1], line % w_.counts[1],
                       panel.columns.begin % w_.counts[2]};
      for (int64_t i = 0; i < panel.columns.size(); ++i, ++lane) {
        for (int d = 0; d < 3; ++d) corners_[d][lane] = at[d] * w_.stride[d] - w_.padding[d];
        images_[lane] = item * image_size_;
        for (int d = 2; d >= 0 && ++at[d] == w_.counts[d]; --d) at[d] = 0;
      }
    }
    for (; lane < vectors_ * kLanes; ++lane) {  // These windows lie beyond the image.
      corners_[0][lane] = w_.size[0], corners_[1][lane] = corners_[2][lane] = images_[lane] = 0;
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
  // Those under one tap of the windows of one vector, in the first channel.
  struct Pixels {
    IntVec is_inside, offsets;  // One in the padding has the offset 0.
    int64_t first;
    bool is_run;  // Whether they follow `first`, and a whole vector there stays in the channel.
  };

  INLINE Pixels pixels_at(const Int (&shifts)[3], int vector) const {
    IntVec is_inside = ~IntVec{}, offsets{}, lane;
    UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
    UNROLL for (int d = 0; d < 3; ++d) {
      const IntVec along = load_bytes<IntVec>(corners_[d] + vector * kLanes) + shifts[d];
      is_inside &= (along >= 0) & (along < Int(w_.size[d]));
      offsets = offsets * Int(w_.size[d]) + along;
    }
    const bool stays = offsets[0] >= 0 && offsets[0] + kLanes <= w_.pixels();
    offsets += load_bytes<IntVec>(images_ + vector * kLanes);
    const bool is_run = stays && !any(is_inside & (offsets - lane != offsets[0]));
    return {is_inside, offsets & is_inside, offsets[0], is_run};
  }

  // Calls visit(pixels, the channel of a row, the place in the panel) for each vector of `rows`.
  template <class Image, class Number, class Visit>
  INLINE void each_vector(Image* images, Range rows, Number* panel, const Visit& visit) const {
    const int64_t taps = w_.all_taps(), pixels = w_.pixels(), stride = vectors_ * kLanes;
    // While further taps read the same pixels, there is time to fetch the channels that follow.
    const int64_t ahead = taps > 1 ? ceil_div(rows.size(), taps) * pixels : 4 * kLanes;
    for (int64_t start = rows.begin; start < std::min(rows.begin + taps, rows.end); ++start) {
      const int64_t tap = start % taps, line = tap / w_.taps[2];
      const Int shifts[3] = {Int(line / w_.taps[1] * w_.dilation[0]),
                             Int(line % w_.taps[1] * w_.dilation[1]),
                             Int(tap % w_.taps[2] * w_.dilation[2])};
      const int64_t count = ceil_div(rows.end - start, taps);
      Image* const first = images + first_ + start / taps * pixels;
      for (int v = 0; v < vectors_; ++v) {
        const Pixels found = pixels_at(shifts, v);
        const auto each_channel = [&](bool is_run) ALWAYS {  // A constant, in a loop of its own.
          Image* channel = first;
          Number* place = panel + (start - rows.begin) * stride + v * kLanes;
          for (int64_t i = 0; i < count; ++i, channel += pixels, place += taps * stride) {
            __builtin_prefetch(channel + found.first + ahead, 0, 2);
            visit({found.is_inside, found.offsets, found.first, is_run}, channel, place);
          }
        };
        found.is_run ? each_channel(true) : each_channel(false);
      }
    }
  }

  const Windows& w_;
  const int vectors_;
  const int64_t image_size_, first_;
  Int corners_[3][kMostUnfolded * kLanes];  // Where the first tap of each window is.
  Int images_[kMostUnfolded * kLanes];      // The offset of its image, from `first_`.
};

}  // namespace sparsemod::TYPED
