// A stable merge sort of contiguous rows: sort_tiles.cu makes sorted runs, and each launch of
// sort_merge.cu joins them in pairs. For a top k, every run keeps just its first k items.
//
// An item is a value's bits, made to compare as an unsigned number, and then its place in the row.
// No two items are equal, so any sort of them is stable.
#pragma once

constexpr int TILE = THREADS * ITEMS;

template <bool WIDE> struct ItemOf;
template <> struct ItemOf<false> {
  uint64 bits;

  INLINE static ItemOf of(uint64 key, uint32 place) { return {key << 32 | place}; }
  INLINE uint32 place() const { return bits; }
  INLINE bool operator<(ItemOf other) const { return bits < other.bits; }
};
template <> struct alignas(16) ItemOf<true> {
  uint64 key;
  uint32 position;

  INLINE static ItemOf of(uint64 key, uint32 place) { return {key, place}; }
  INLINE uint32 place() const { return position; }
  INLINE bool operator<(ItemOf other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};
using Item = ItemOf<WIDE_KEYS>;

INLINE Item last_item() { return Item::of(~0ull, ~0u); }
INLINE int64 least(int64 x, int64 y) { return x < y ? x : y; }

// Where a launch leaves its runs: as items, or from the last launch as places alone.
struct Runs {
  void* memory;
  int64 pitch, length, is_last;  // the distances between rows and between runs

  INLINE void put(int64 row, int64 run, int64 rank, Item item) const {
    const int64 offset = row * pitch + run * length + rank;
    if (is_last) static_cast<int64*>(memory)[offset] = item.place();
    else static_cast<Item*>(memory)[offset] = item;
  }
};

// In shared memory. A gap after each thread's items keeps neighbours in different banks.
struct Tile {
  Item items[TILE + THREADS + 1];

  INLINE Item& operator[](uint32 i) { return items[i + i / ITEMS]; }

  // The ITEMS items from `rank` on, in the merge of the runs [begin, middle) and [middle, end).
  INLINE void merge(int begin, int middle, int end, int rank, Item (&merged)[ITEMS]) {
    Tile& tile = *this;
    int low = rank > end - middle ? rank - (end - middle) : 0;
    int high = rank < middle - begin ? rank : middle - begin;
    while (low < high) {
      const int taken = (low + high) >> 1;
      if (tile[begin + taken] < tile[middle + rank - 1 - taken]) low = taken + 1;
      else high = taken;
    }
    int left = begin + low, right = middle + rank - low;
    Item a = left < middle ? tile[left] : last_item(), b = right < end ? tile[right] : last_item();
    EACH(i, ITEMS) {
      const bool takes_left = a < b;
      merged[i] = takes_left ? a : b;
      const int next = takes_left ? ++left : ++right;
      const Item item = next < (takes_left ? middle : end) ? tile[next] : last_item();
      if (takes_left) a = item;
      else b = item;
    }
  }

  // Replace the tile by the threads' own items. Every thread must call.
  INLINE void refill(const Item (&own)[ITEMS]) {
    __syncthreads();
    EACH(i, ITEMS) (*this)[threadIdx.x * ITEMS + i] = own[i];
    __syncthreads();
  }
};
