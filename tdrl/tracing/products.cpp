// The matrix product. It is built once, after maths.h.
//
// In bfloat16, two terms of a sum share the 32 bits of one float. So once both factors are
// converted, such `PAIRS` take the same ways as floats do, in half as many steps.

typedef unsigned long long Mask;

// The weights are read from a panel that fits in L1. Where zeros are skipped, a row of the result
// is summed in eight registers.
constexpr long SUMS = 8, WIDTH = SUMS * LANES, HEIGHT = 256;
// Skipping pays while fewer than SPARSE of 64 entries count.
#if defined(__AVX512VP2INTERSECT__)  // as on Zen 5, whose L1 has 48 kB
constexpr long DEPTH = 64, SPARSE = 40;
#else
constexpr long DEPTH = LANES == 16 ? 32 : 64, SPARSE = LANES == 16 ? 24 : 36;
#endif
// Elsewhere, the sums of several rows of up to VECTORS fill most of 32 or of 16 registers.
constexpr long VECTORS = LANES == 16 ? 4 : 3, STRIP = VECTORS * LANES, STRIP_DEPTH = 128;

// The first `count` entries of a vector, which may be more than it has, or fewer than none.
#if defined(__AVX512F__)
INLINE unsigned short first_lanes(long count) { return (1 << lesser(greater(count, 0L), 16L)) - 1; }
INLINE Vector load(const float* from, long count) {
  return __builtin_ia32_loadups512_mask(from, Vector{}, first_lanes(count));
}
INLINE void store(float* to, Vector values, long count) {
  __builtin_ia32_storeups512_mask(to, values, first_lanes(count));
}
#else
INLINE Vector load(const float* from, long count) {
  if (count >= LANES) return *(const Vector*)from;
  float values[LANES] = {};
  for (long lane = 0; lane < count; lane++) values[lane] = from[unknown(lane)];
  return *(Vector*)values;
}
INLINE void store(float* to, Vector values, long count) {
  if (count >= LANES) *(Vector*)to = values;
  else for (long lane = 0; lane < count; lane++) to[unknown(lane)] = values[lane];
}
#endif

#if defined(__AVX512BF16__)  // in assembly, since the intrinsics' header takes long to compile
INLINE Vector paired(Vector low, Vector high) {
  Integers lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  asm("vcvtne2ps2bf16 %0, %1, %0; vpermw %0, %2, %0"
      : "+&v"(low) : "v"(high), "v"(lanes | (lanes + 16) << 16));
  return low;
}
INLINE Vector add_pairs(Vector sum, Vector a, Vector b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else  // the same arithmetic, but slow: this lets any processor test all the rest
INLINE Integers rounded(Vector x) {
  Integers bits = (Integers)choose(x == x, x, NOT_A_NUMBER - Vector{});
  return (bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff;
}
INLINE Vector paired(Vector low, Vector high) {
  return (Vector)(rounded(high) | (rounded(low) >> 16 & 0xffff));
}
INLINE Vector add_pairs(Vector sum, Vector a, Vector b) {
  sum += (Vector)((Integers)a & ~0xffff) * (Vector)((Integers)b & ~0xffff);
  return sum + (Vector)((Integers)a << 16) * (Vector)((Integers)b << 16);
}
#endif

template <bool PAIRS> INLINE Vector add_term(Vector sum, const float* factor, Vector weights) {
  if (PAIRS) return add_pairs(sum, (Vector)(*(const int*)factor + Integers{}), weights);
  return sum + *factor * weights;
}

// By the bits, since a pair may look like a subnormal number.
INLINE bool is_nonzero(float value) { return same_bits<unsigned>(value) << 1; }

INLINE Mask nonzero(const float* values, long count) {
  Mask mask = 0;
  long k = 0;
#if defined(__AVX__)
  typedef float Eight __attribute__((vector_size(32)));
  typedef unsigned Bits __attribute__((vector_size(32), aligned(4)));
  for (; k + 8 <= count; k += 8)
    mask |= (Mask)__builtin_ia32_movmskps256((Eight)(*(const Bits*)(values + k) << 1 != 0)) << k;
#endif
  for (; k < count; k++) mask |= (Mask)is_nonzero(values[k]) << k;
  return mask;
}

// Copies rows whose entries are not adjacent: read in place, they would evict each other.
KERNEL gather(float (*__restrict tile)[HEIGHT + 16], Mask* __restrict masks,
              const float* __restrict a, long row, long column, long height, long depth) {
  for (long i = 0; i < height; i++) masks[i] = 0;
  for (long k = 0; k < depth; k++)
    for (long i = 0; i < height; i++) {
      tile[k][i] = a[k * column + i * row];
      masks[i] |= is_nonzero(tile[k][i]) ? (Mask)1 << k : 0;
    }
}

// Copies `width` columns into a panel whose rows are `wide`, and fills their last vector with zeros.
KERNEL pack(float* __restrict panel, long wide, const float* __restrict b, long row, long column,
            long depth, long width) {
  if (column == 1) {
    for (long j = 0; j < width; j += LANES)
      for (long k = 0; k < depth; k++)
        *(Vector*)(panel + k * wide + j) = load(b + k * row + j, width - j);
    return;
  }
  for (long k = 0; width % LANES && k < depth; k++)
    *(Vector*)(panel + k * wide + width / LANES * LANES) = Vector{};
  long j = 0;
  if (row == 1 && depth >= 4)
    for (; j + 4 <= width; j += 4)
      for (long next = 0; next < depth; next += 4) {
        long k = lesser(next, depth - 4);  // the last block may overlap the one before
        transpose(panel + k * wide + j, wide, b + k + j * column, column);
      }
  for (; j + 4 <= width; j += 4)
    for (long k = 0; k < depth; k++) {
      const float* at = b + k * row + j * column;
      *(Four*)(panel + k * wide + j) = Four{at[0], at[column], at[2 * column], at[3 * column]};
    }
  for (; j < width; j++)
    for (long k = 0; k < depth; k++) panel[k * wide + j] = b[k * row + j * column];
}

// If it is not, a factor of 0 must not be skipped.
template <bool PAIRS> INLINE bool is_finite(const float (*panel)[WIDTH], long depth) {
  Integers bits = {};  // x - x has no bit set, unless x is infinite or NaN
  for (long k = 0; k < depth; k++)
#pragma GCC unroll 8
    for (long v = 0; v < SUMS; v++) {
      Vector x = ((const Vector*)panel[k])[v], low = PAIRS ? (Vector)((Integers)x << 16) : x;
      bits |= (Integers)(x - x) | (Integers)(low - low);
    }
  int any = 0;
  for (long lane = 0; lane < LANES; lane++) any |= bits[lane];
  return !any;
}

// After a ReLU, most entries of activations and of their gradients are 0, and cost nothing here.
template <bool PAIRS>
KERNEL accumulate(float* c, long c_row, const float* a, long row, long column, const Mask* masks,
                  const float (*panel)[WIDTH], long height, bool first) {
  for (long i = 0; i < height; i++, c += c_row, a += row) {
    Vector sums[SUMS];
#pragma GCC unroll 8
    for (long v = 0; v < SUMS; v++) sums[v] = first ? Vector{} : ((Vector*)c)[v];
    for (Mask left = masks[i]; left; left &= left - 1) {
      unsigned long k = __builtin_ctzll(left);
#pragma GCC unroll 8
      for (long v = 0; v < SUMS; v++)
        sums[v] = add_term<PAIRS>(sums[v], a + k * column, ((const Vector*)panel[k])[v]);
    }
#pragma GCC unroll 8
    for (long v = 0; v < SUMS; v++) ((Vector*)c)[v] = sums[v];
  }
}

// Takes whole panels only. Unless it is the `first` part of the sums, it adds to `c`.
template <bool PAIRS>
static void multiply_sparse(Matrices c, Matrices a, Matrices b, long height, long columns,
                            long inner, bool first) {
  alignas(64) float panel[DEPTH][WIDTH], tile[DEPTH][HEIGHT + 16];
  Mask masks[HEIGHT], all[HEIGHT];
  for (long k = 0; k < inner; k += DEPTH) {
    long depth = lesser(DEPTH, inner - k);
    Matrices left = {a.data + k * a.column, 0, a.row, a.column};
    if (a.column == 1) {
      for (long i = 0; i < height; i++) masks[i] = nonzero(left.data + i * a.row, depth);
    } else {
      gather(tile, masks, left.data, a.row, a.column, height, depth);
      left = {tile[0], 0, 1, HEIGHT + 16};
    }
    for (long i = 0; i < height; i++) all[i] = ~0ULL >> (64 - depth);
    for (long j = 0; j < columns; j += WIDTH) {
      pack(panel[0], WIDTH, b.data + k * b.row + j * b.column, b.row, b.column, depth, WIDTH);
      accumulate<PAIRS>(c.data + j, c.row, left.data, left.row, left.column,
                        is_finite<PAIRS>(panel, depth) ? masks : all, panel, height, first && !k);
    }
  }
}

// The same sums without skipping. A block of them fills the registers, so each term needs few loads.
template <bool PAIRS, long WIDE>
KERNEL accumulate_dense(float* c, long c_row, const float* a, long row, long column, const float* b,
                        long b_row, long height, long width, long depth, bool first) {
  constexpr long ROWS = LANES < 16 ? 4 : WIDE > 3 ? 6 : 8;
  const long last = width - (WIDE - 1) * LANES;
  for (long i = 0; i < height; i += ROWS) {
    Vector sums[ROWS][WIDE] = {};
    const float* rows[ROWS];
#pragma GCC unroll 8
    for (long r = 0; r < ROWS; r++) rows[r] = a + lesser(i + r, height - 1) * row;  // or the last
    if (!first)
#pragma GCC unroll 8
      for (long r = 0; r < ROWS; r++) {
        const float* from = c + lesser(i + r, height - 1) * c_row;
#pragma GCC unroll 4
        for (long v = 0; v < WIDE; v++)
          sums[r][v] = v + 1 < WIDE ? ((const Vector*)from)[v] : load(from + v * LANES, last);
      }
    long k = 0;
    do {
      Vector weights[WIDE];
#pragma GCC unroll 4
      for (long v = 0; v < WIDE; v++)  // volatile, or GCC loads them for each row
        weights[v] = ((const volatile Vector*)(b + k * b_row))[v];
#pragma GCC unroll 8
      for (long r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (long v = 0; v < WIDE; v++)
          sums[r][v] = add_term<PAIRS>(sums[r][v], rows[r] + k * column, weights[v]);
    } while (++k < depth);
    float* to = c + i * c_row;
#pragma GCC unroll 8
    for (long r = 0; r < ROWS; r++, to += c_row) {
      if (i + r >= height) break;
#pragma GCC unroll 4
      for (long v = 0; v + 1 < WIDE; v++) ((Vector*)to)[v] = sums[r][v];
      store(to + (WIDE - 1) * LANES, sums[r][WIDE - 1], last);
    }
  }
}

template <bool PAIRS>
static void multiply_dense(Matrices c, Matrices a, Matrices b, long height, long columns,
                           long inner, bool first) {
  static constexpr decltype(&accumulate_dense<PAIRS, 1>) by_vectors[] = {
      accumulate_dense<PAIRS, 1>, accumulate_dense<PAIRS, 2>, accumulate_dense<PAIRS, 3>,
      accumulate_dense<PAIRS, VECTORS>};
  alignas(64) float panel[STRIP_DEPTH][STRIP];
  // With some strides, rows that are read in place evict each other before they are used again.
  bool stays = b.row % WIDTH || inner <= 32 || height <= 16;
  for (long j = 0, width; j < columns; j += width) {
    long left = (columns - j + LANES - 1) / LANES, strips = (left + VECTORS - 1) / VECTORS;
    long vectors = (left + strips - 1) / strips;  // strips of like widths, since narrow ones are slow
    width = lesser(vectors * LANES, columns - j);
    for (long k = 0; k < inner; k += STRIP_DEPTH) {
      long depth = lesser(STRIP_DEPTH, inner - k);
      Matrices right = {b.data + k * b.row + j * b.column, 0, b.row};
      if (b.column != 1 || width % LANES || !stays) {
        pack(panel[0], STRIP, right.data, b.row, b.column, depth, width);
        right = {panel[0], 0, STRIP};
      }
      by_vectors[vectors - 1](c.data + j, c.row, a.data + k * a.column, a.row, a.column, right.data,
                              right.row, height, width, depth, first && !k);
    }
  }
}

// How many of a sample of 64 entries are not 0. Either way of summing gives the same product.
INLINE long density(Matrices a, long height, long inner) {
  long terms = 0;
  for (unsigned long n = 1; n <= 64; n++) {
    unsigned long i = (n * 49471 & 65535) * height >> 16, k = (n * 37345 & 65535) * inner >> 16;
    terms += is_nonzero(a.data[i * a.row + k * a.column]);
  }
  return terms;
}

// Up to HEIGHT rows of one member. The result's columns are adjacent.
template <bool PAIRS>
static void multiply(Matrices c, Matrices a, Matrices b, long height, long columns, long inner,
                     bool first) {
  long j = columns >= WIDTH && density(a, height, inner) < SPARSE ? columns / WIDTH * WIDTH : 0;
  if (j) multiply_sparse<PAIRS>(c, a, b, height, j, inner, first);
  c.data += j, b.data += j * b.column;
  multiply_dense<PAIRS>(c, a, b, height, columns - j, inner, first);
}

// Converts up to HEIGHT x HEIGHT of a matrix whose rows or columns are adjacent, and keeps that
// order. Each column of the first half is paired with one of the second.
static Matrices in_pairs(float* __restrict to, Matrices from, long rows, long columns) {
  bool by_row = from.column == 1;
  long half = (columns + 1) / 2, lines = by_row ? rows : half, length = by_row ? half : rows;
  long stride = (length + LANES - 1) / LANES * LANES, step = by_row ? from.row : from.column;
  if (stride % WIDTH == 0) stride += LANES;
  for (long line = 0; line < lines; line++) {
    const float *low = from.data + line * step, *high = low + half * from.column;
    long highs = by_row ? columns - half : line + half < columns ? rows : 0, at = 0;
    Vector* pairs = (Vector*)(to + line * stride);
    for (; at + LANES <= highs; at += LANES)
      *pairs++ = paired(*(const Vector*)(low + at), *(const Vector*)(high + at));
    for (; at < length; at += LANES)
      *pairs++ = paired(load(low + at, length - at), load(high + at, highs - at));
  }
  return by_row ? Matrices{to, 0, stride, 1} : Matrices{to, 0, 1, stride};
}

static void multiply_rounded(Matrices c, Matrices a, Matrices b, long height, long columns,
                             long inner) {
  alignas(64) float lefts[HEIGHT * (HEIGHT / 2 + LANES)], rights[HEIGHT * (HEIGHT / 2 + LANES)];
  for (long k = 0; k < inner; k += HEIGHT) {
    long depth = lesser(HEIGHT, inner - k);
    Matrices left = in_pairs(lefts, {a.data + k * a.column, 0, a.row, a.column}, height, depth);
    for (long j = 0; j < columns; j += HEIGHT) {
      long width = lesser(HEIGHT, columns - j);
      Matrices turned = {b.data + k * b.row + j * b.column, 0, b.column, b.row};
      turned = in_pairs(rights, turned, width, depth);
      multiply<true>({c.data + j, 0, c.row, 1}, left, {rights, 0, turned.column, turned.row},
                     height, width, (depth + 1) / 2, k == 0);
    }
  }
}

static thread_local bool is_exact;
extern "C" void keep_exact(bool exact) { is_exact = exact; }

// c = a @ b, of factors `rounded` to bfloat16 or not. Each sum is taken in the same order, however
// many threads share the rows.
extern "C" void multiply_all(Matrices c, Matrices a, Matrices b, long members, long rows,
                             long columns, long inner, bool rounded) {
  rounded = rounded && !is_exact;
  long threads = members * rows * columns * inner < (1 << 20) ? 1 : THREADS;
  long height = lesser(HEIGHT, (rows * members + threads - 1) / threads);
#pragma omp parallel for collapse(2) num_threads(threads)
  for (long m = 0; m < members; m++)
    for (long i = 0; i < rows; i += height) {
      Matrices to = {c.data + m * c.member + i * c.row, 0, c.row, 1};
      Matrices left = {a.data + m * a.member + i * a.row, 0, a.row, a.column};
      Matrices right = {b.data + m * b.member, 0, b.row, b.column};
      if (rounded) multiply_rounded(to, left, right, lesser(height, rows - i), columns, inner);
      else multiply<false>(to, left, right, lesser(height, rows - i), columns, inner, true);
    }
}
