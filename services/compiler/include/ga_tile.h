// ga::Tile<T>: a kernel's share of its block's dynamic shared memory. Every kernel sees this file.
#ifndef GA_TILE_H_
#define GA_TILE_H_

#ifdef GA_HOST
#define GA_TILE_METHOD
#else
#define GA_TILE_METHOD __device__ __forceinline__
extern __shared__ __align__(16) unsigned char ga_tile_memory[];
#endif

namespace ga {

// Filled in by the launch from a TileMem. The elements start uninitialised.
template <class T>
struct Tile {
#ifndef GA_DESCRIBE
  unsigned offset;  // In bytes, from the start of the block's dynamic shared memory.
  unsigned count;
#else
  // NVRTC's debug information has no template arguments. So the build that only describes kernels
  // lays a pointer over the same eight bytes, to show T. That build never runs, so `offset` and
  // `count` may overlap: NVRTC before 12.8 cannot see them inside an anonymous struct.
#pragma pack(push, 4)
  union {
    unsigned offset, count;
    T* ga_element;
  };
#pragma pack(pop)
  static_assert(sizeof(T*) == 2 * sizeof(unsigned), "the pointer must not change the layout");
#endif

  GA_TILE_METHOD T* data() const {
#ifdef GA_HOST
    return reinterpret_cast<T*>(::ga::host::dynamic_shared() + offset);
#else
    return reinterpret_cast<T*>(::ga_tile_memory + offset);
#endif
  }
  GA_TILE_METHOD unsigned size() const { return count; }
  GA_TILE_METHOD T* begin() const { return data(); }
  GA_TILE_METHOD T* end() const { return data() + count; }
  GA_TILE_METHOD T& operator[](long long index) const { return data()[index]; }
};

}  // namespace ga

#undef GA_TILE_METHOD
#endif  // GA_TILE_H_
