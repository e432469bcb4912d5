// Division by a number that the host knows. A GPU takes some twenty instructions to divide, and two for this.
#pragma once

#include <algorithm>
#include <climits>

#include "../job.h"

namespace structdrop {

inline int ceil_log2(int64_t value) {
  int log2 = 0;
  while (int64_t{1} << log2 < value) ++log2;
  return log2;
}

// Exact where both numbers are under 2^31, and the divisor is positive.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor)
      : value(static_cast<int>(std::clamp<int64_t>(divisor, 1, INT_MAX))),
        shift_(31 + ceil_log2(value)),
        factor_(static_cast<uint32_t>(((uint64_t{1} << shift_) - 1) / value + 1)) {}

  SD_INLINE int quotient(uint32_t number) const {
    return static_cast<int>(uint64_t{number} * factor_ >> shift_);
  }

  int value;

 private:
  int shift_;
  uint32_t factor_;
};

SD_INLINE int operator%(int number, const Divisor& divisor) {
  return number - divisor.quotient(number) * divisor.value;
}

}  // namespace structdrop
