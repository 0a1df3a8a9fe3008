// Who last wrote and read each byte of LDS, to find races and reads of what nobody wrote.
#pragma once

#include <vector>

#include "fault.h"

namespace lanes {

// A thread, and how many barriers it has passed. A block barrier is a wave barrier too.
struct Moment {
  int thread = -1;
  int wave = -1;
  int block_barriers = -1;
  int wave_barriers = -1;
};

class LdsHistory {
 public:
  void reset(unsigned bytes) { bytes_.assign(bytes, {}); }

  void read(unsigned offset, const Moment& now) {
    Byte& byte = bytes_[offset];
    if (byte.is_in_flight) fault("LDS race: a read of byte ", offset, ", whose load is in flight");
    if (byte.write.thread < 0) fault("uninitialised LDS: a read of byte ", offset);
    require_order(byte.write, now, offset, "a read", "wrote");

    if (byte.read.wave != now.wave) {
      byte.read_by_other_wave = byte.read;
    } else if (byte.read.thread != now.thread) {
      byte.read_by_other_lane = byte.read;
    }
    byte.read = now;
  }

  void write(unsigned offset, const Moment& now) {
    Byte& byte = bytes_[offset];
    if (byte.is_in_flight) fault("LDS race: a write of byte ", offset, ", whose load is in flight");
    require_order(byte.write, now, offset, "a write", "wrote");
    for (const Moment* read : {&byte.read, &byte.read_by_other_lane, &byte.read_by_other_wave}) {
      require_order(*read, now, offset, "a write", "read");
    }
    byte.write = now;
  }

  // The byte may change at any time from now on, until its write is recorded.
  void start_write(unsigned offset, const Moment& now) {
    write(offset, now);
    bytes_[offset].is_in_flight = true;
  }

  void finish_write(unsigned offset, const Moment& now) {
    bytes_[offset].is_in_flight = false;
    write(offset, now);
  }

 private:
  // If any earlier read races with a write, one of these three does.
  struct Byte {
    Moment write;
    Moment read;
    Moment read_by_other_lane;
    Moment read_by_other_wave;
    bool is_in_flight = false;
  };

  static void require_order(const Moment& then, const Moment& now, unsigned offset,
                            const char* access, const char* did) {
    if (then.block_barriers != now.block_barriers || then.thread == now.thread) return;
    const bool same_wave = then.wave == now.wave;
    if (same_wave && then.wave_barriers != now.wave_barriers) return;
    fault("LDS race: ", access, " of byte ", offset, ", which thread ", then.thread, " ", did,
          " with no ", same_wave ? "wave" : "block", " barrier between");
  }

  std::vector<Byte> bytes_;
};

}  // namespace lanes
