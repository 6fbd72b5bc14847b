// Philox4x32-10, with the counter laid out as in ops/philox.py, and dropout masks drawn from it.
#pragma once

struct Draw {
  const uint64* key;  // the seed, and a base for the call number: a replayed graph reads new ones
  int64 call;
};

struct Philox {
  uint64 seed, call;

  INLINE explicit Philox(Draw draw) : seed(draw.key[0]), call(draw.key[1] + draw.call) {}
  INLINE Philox() : seed(0), call(0) {}

  INLINE Pack<uint32, 4> block(uint64 index) const {
    Pack<uint32, 4> words = {
        {uint32(index), uint32(index >> 32), uint32(call), uint32(call >> 32)}};
    EACH(round, 10) {
      const uint64 p = 0xD2511F53ull * words[0], q = 0xCD9E8D57ull * words[2];
      const uint32 key0 = uint32(seed) + round * 0x9E3779B9u;
      const uint32 key1 = uint32(seed >> 32) + round * 0xBB67AE85u;
      words = {{uint32(q >> 32) ^ words[1] ^ key0, uint32(q), uint32(p >> 32) ^ words[3] ^ key1,
                uint32(p)}};
    }
    return words;
  }
};

struct DropoutArgs {
  Draw draw;
  int64 threshold;  // an element is kept if its 16-bit draw reaches this
  float64 keep_scale;
};

template <class Value, bool ENABLED> struct Dropout {
  Philox philox;
  uint32 threshold;
  Value keep_scale;

  INLINE explicit Dropout(const DropoutArgs& args)
      : philox(ENABLED ? Philox(args.draw) : Philox()),
        threshold(args.threshold),
        keep_scale(args.keep_scale) {}

  // Apply the mask to the N elements from logical index `first`, a multiple of N.
  template <int N> INLINE void apply(Pack<Value, N>& values, int64 first) const {
    if constexpr (ENABLED) {
      const auto words = philox.block(first / 8);
      const uint64 low = words[0] | uint64(words[1]) << 32, high = words[2] | uint64(words[3])
                                                                                  << 32;
      EACH(i, N) {
        const int place = N == 8 ? i : (first & (8 - N)) + i;
        const uint32 draw = (place & 4 ? high : low) >> 16 * (N >= 4 ? i & 3 : place & 3) & 0xffff;
        values[i] *= draw >= threshold ? keep_scale : 0;
      }
    }
  }
};
