// Copies that change an array's layout or dtype, or come from a launch's own arguments. A thread
// owns one vector, or one element.
#include "floats.cuh"
#include "ids.cuh"
#include "vectors.cuh"

constexpr int MAX_AXES = 64;
constexpr int INLINE_WORDS = 512;

// Innermost axis first. Extents count vectors, and strides bytes.
struct Layout {
  i64 extents[MAX_AXES];
  i64 strides[MAX_AXES];
};

__global__ void copy_strided(u8* strided, void* packed, i64 size, i64 vector_width, i64 unpack,
                             i64 num_axes, const Layout layout) {
  for (i64 i = first_item(); i < size; i += item_stride()) {
    i64 offset = 0, rest = i;
    for (int axis = 0; axis < num_axes - 1; ++axis) {
      offset += rest % layout.extents[axis] * layout.strides[axis];
      rest /= layout.extents[axis];
    }
    offset += rest * layout.strides[num_axes - 1];
    with_width<1>(vector_width, [&](auto width) {
      using V = Bytes<decltype(width)::bytes>;
      V* there = reinterpret_cast<V*>(strided + offset);
      if (unpack) *there = static_cast<V*>(packed)[i];
      else static_cast<V*>(packed)[i] = *there;
    });
  }
}

struct Words {
  int at[INLINE_WORDS];
};

__global__ void write_words(int* out, i64 size, const Words words) {
  for (i64 i = first_item(); i < size; i += item_stride()) out[i] = words.at[i];
}

template <class Format>
__global__ void convert(const typename Format::Stored* source, i64 size, void* out, i64 words) {
  for (i64 i = first_item(); i < size; i += item_stride()) {
    const auto value = Format::widen(source[i]);
    if (words == 2) static_cast<double*>(out)[i] = value;
    else static_cast<float*>(out)[i] = float(value);
  }
}

__global__ void convert_ids(const int* source, i64 size, void* out, i64 id_bytes) {
  for (i64 i = first_item(); i < size; i += item_stride()) {
    store_signed(out, -id_bytes, i, source[i]);
  }
}
