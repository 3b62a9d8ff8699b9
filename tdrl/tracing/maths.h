// What generated loops call. Unlike the C library's functions, these inline and vectorise.
// They are within a few roundings of the true value, from subnormal numbers to infinity; a sine
// only up to about 1e9.

#define KERNEL static __attribute__((noinline)) void
#define INLINE static inline __attribute__((always_inline))
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

#if defined(__AVX512F__)
constexpr long LANES = 16;
#elif defined(__AVX__)
constexpr long LANES = 8;
#else
constexpr long LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int Integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));
typedef int FourIntegers __attribute__((vector_size(16), aligned(4)));
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define UNROLL  // it does that unasked
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, FourIntegers{__VA_ARGS__})
#define UNROLL _Pragma("GCC unroll 4")
#endif

template <class To, class From> INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The upper half of a float, rounded to the nearest, or else to the even one.
struct Bfloat {
  unsigned short bits;
  Bfloat() = default;
  Bfloat(float x) {
    unsigned all = same_bits<unsigned>(x), is_number = -(unsigned)(x == x);
    bits = (((all + 0x7fff + (all >> 16 & 1)) & is_number) | (0x7fc00000 & ~is_number)) >> 16;
  }
  operator float() const { return same_bits<float>((unsigned)bits << 16); }
};

// GCC gives up on vectorising most strides that it knows, and loads those that it does not.
INLINE long unknown(long stride) {
  asm("" : "+r"(stride));
  return stride;
}

// By masks, since a compiler may turn `?:` into branches, and then not vectorise the loop.
template <class T> INLINE T choose(bool first, T a, T b) { return first ? a : b; }
INLINE float choose(bool first, float a, float b) {
  int mask = -(int)first;
  return same_bits<float>((same_bits<int>(a) & mask) | (same_bits<int>(b) & ~mask));
}
INLINE Four choose(FourIntegers first, Four a, Four b) {
  return (Four)(((FourIntegers)a & first) | ((FourIntegers)b & ~first));
}
#if defined(__AVX__)
INLINE Vector choose(Integers first, Vector a, Vector b) {
  return (Vector)(((Integers)a & first) | ((Integers)b & ~first));
}
#endif

// a b + c, with one rounding where the processor can.
INLINE float mad(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// c0 + c1 x + c2 x^2 + ...
INLINE float polynomial(float x, float c0) { return c0; }
template <class... Rest> INLINE float polynomial(float x, float c0, float c1, Rest... rest) {
  return mad(polynomial(x, c1, rest...), x, c0);
}

// As in torch, NaN wins.
template <class T> INLINE T lesser(T a, T b) { return choose((a < b) | (a != a), a, b); }
template <class T> INLINE T greater(T a, T b) { return choose((a > b) | (a != a), a, b); }
template <class T> INLINE T zero_if(bool zero, T value) { return choose(zero, T(0), value); }
template <class T> INLINE T absolute(T x) { return x < 0 ? -x : x; }
INLINE float absolute(float x) { return __builtin_fabsf(x); }

// Weights of 0 and 1 give `start` and `end` exactly.
INLINE float interpolate(float start, float end, float weight) {
  bool near = absolute(weight) < 0.5f;
  return mad(choose(near, weight, weight - 1), end - start, choose(near, start, end));
}

INLINE float power(float x, float p) {
  if (!__builtin_constant_p(p)) return __builtin_powf(x, p);
  return p == 1 ? x : p == 2 ? x * x : p == 3 ? x * x * x : p == -1 ? 1 / x
       : p == -2 ? 1 / (x * x) : p == 0.5f ? __builtin_sqrtf(x)
       : p == -0.5f ? 1 / __builtin_sqrtf(x) : __builtin_powf(x, p);
}

// (e^r - 1) / r, for |r| up to 0.35.
INLINE float growth(float r) {
  return polynomial(r, 1, 0.5f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

INLINE float power_of_two(int n) { return same_bits<float>((unsigned)(n + 127) << 23); }

// 2^n e^r, where r = x - n ln 2 is small. 2^n comes in two factors, to reach both ends of the range.
INLINE float exponential(float x) {
  bool vanishes = x < -104;  // working through subnormal numbers to 0 would be slow
  x = zero_if(vanishes, lesser(x, 89.f));
  float n = __builtin_rintf(x * 1.44269504f);
  float r = mad(n, 2.12194440e-4f, mad(n, -0.693359375f, x));
  int whole = (int)n, half = whole >> 1;
  return zero_if(vanishes, mad(r, growth(r), 1) * power_of_two(half) * power_of_two(whole - half));
}

INLINE float exponential_less_one(float x) {
  return choose(absolute(x) < 0.35f, x * growth(x), exponential(x) - 1);
}

// ln((1 + s) / (1 - s)) / s, for |s| up to 0.18.
INLINE float log_ratio(float s) { return polynomial(s * s, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f); }

// n ln 2 + ln m, where x = 2^n m, and m lies between the roots of 1/2 and 2.
INLINE float logarithm(float x) {
  bool subnormal = x < 0x1p-126f;
  unsigned bits = same_bits<unsigned>(x * choose(subnormal, 0x1p23f, 1.f));
  int n = (int)(bits - same_bits<unsigned>(0.70710678f)) >> 23;
  float m = same_bits<float>(bits - ((unsigned)n << 23)), s = (m - 1) / (m + 1);
  float value = mad(n - choose(subnormal, 23.f, 0.f), 0.693147182f, s * log_ratio(s));
  value = choose(x == INFINITE, x, value);
  return choose(x > 0, value, choose(x == 0, -INFINITE, NOT_A_NUMBER));
}

INLINE float log_one_plus(float x) {
  float inverse = 1 / (2 + x);
  return choose(absolute(x) < 0.29f, x * (inverse * log_ratio(x * inverse)), logarithm(1 + x));
}

// sin(x + pi shift), from the distance to the nearest zero. Doubles keep the digits of a large x.
INLINE float sine(float x, double shift = 0) {
  double halves = x * 0.31830988618379067 + shift, n = __builtin_rint(halves);
  float r = (halves - n) * 3.1415926535897932, odd = n - 2 * __builtin_rint(0.5 * n);
  float series = polynomial(r * r, 1, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f, -1 / 39916800.f);
  return choose(odd != 0, -r, r) * series;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// g / (g + 2), where g = e^(2 |x|) - 1 = 2^n (e^r - 1) + (2^n - 1) keeps its digits near 0.
INLINE float hyperbolic_tangent(float x) {
  constexpr float WHOLE = 0x1.8p23f + 127;  // adding it leaves n + 127 in the lowest bits
  float size = absolute(x), y = 2 * choose(size > 10, 10.f, size);
  float bits = mad(y, 1.44269504f, WHOLE), r = mad(bits - WHOLE, -0.693147182f, y);
  float scale = same_bits<float>(same_bits<unsigned>(bits) << 23), q = r * r;
  float even = polynomial(q, 0.5f, 1 / 24.f, 1 / 720.f);
  float odd = polynomial(q, 1 / 6.f, 1 / 120.f, 1 / 5040.f);
  float g = mad(scale, mad(mad(odd, r, even), q, r), scale - 1);
  return __builtin_copysignf(g / (g + 2), x);
}

// tanh(ln(1 + e^x)), which is 1 within rounding from x = 20 on.
INLINE float mish_gate(float x) {
  float e = exponential(lesser(x, 20.f)), n = e * (e + 2);
  return n / (n + 2);
}

// Taylor's series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
INLINE float error_function(float x) {
  float q = x * x, t = 1 / mad(0.3275911f, absolute(x), 1);
  float small = polynomial(q, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f);
  float tail = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  float large = __builtin_copysignf(1 - t * tail * exponential(-lesser(q, 25.f)), x);
  return choose(q < 0.25f, 1.12837917f * x * small, large);
}

// Joins `terms` to `total`, a vector at a time. This is the only place where a sum is reordered.
#define JOIN(formula) [](auto a, auto b) __attribute__((always_inline)) { return formula; }
template <class Join> INLINE float fold(float total, const float* terms, long count, Join join) {
  const Vector* vectors = (const Vector*)terms;
  long whole = count / LANES;
  if (whole) {
    Vector even = vectors[0];
    if (whole > 1) {
      Vector odd = vectors[1];
#pragma GCC unroll 8
      for (long v = 2; v + 1 < whole; v += 2)
        even = join(even, vectors[v]), odd = join(odd, vectors[v + 1]);
      even = join(whole % 2 ? join(even, vectors[whole - 1]) : even, odd);
    }
    struct Quarters { Four of[LANES / 4]; } parts = same_bits<Quarters>(even);
    Four four = parts.of[0];
#pragma GCC unroll 4
    for (long part = 1; part < LANES / 4; part++) four = join(four, parts.of[part]);
    four = join(four, SHUFFLE(four, four, 2, 3, 2, 3));
    total = join(total, join(four[0], four[1]));
  }
  for (long term = whole * LANES; term < count; term++) total = join(total, terms[term]);
  return total;
}

// Copies a block of 4 x 4, so that the rows of `from` become the columns of `to`.
INLINE void transpose(float* to, long to_row, const float* from, long from_row) {
  Four a = *(const Four*)from, b = *(const Four*)(from + from_row);
  Four c = *(const Four*)(from + 2 * from_row), d = *(const Four*)(from + 3 * from_row);
  Four ab0 = SHUFFLE(a, b, 0, 4, 1, 5), ab1 = SHUFFLE(a, b, 2, 6, 3, 7);
  Four cd0 = SHUFFLE(c, d, 0, 4, 1, 5), cd1 = SHUFFLE(c, d, 2, 6, 3, 7);
  *(Four*)to = SHUFFLE(ab0, cd0, 0, 1, 4, 5);
  *(Four*)(to + to_row) = SHUFFLE(ab0, cd0, 2, 3, 6, 7);
  *(Four*)(to + 2 * to_row) = SHUFFLE(ab1, cd1, 0, 1, 4, 5);
  *(Four*)(to + 3 * to_row) = SHUFFLE(ab1, cd1, 2, 3, 6, 7);
}

// The entries of a tensor along one dimension.
template <class T> struct Lane {
  T* data;
  long stride, size;
  T& operator[](long i) const { return data[i * stride]; }
};
template <class T> struct Repeated {
  T value;
  T operator[](long) const { return value; }
};
template <class T> INLINE Repeated<T> repeated(T value) { return {value}; }

// Copies 16 rows, which start at `to` and lie `row` apart, from a matrix that is stored by column.
INLINE void copy_rows(Lane<float> to, long row, Lane<float> from) {
  long j = 0;
  for (; j + 4 <= to.size; j += 4)
    for (long i = 0; i < 16; i += 4) transpose(&to[j] + i * row, row, &from[j] + i, from.stride);
  for (; j < to.size; j++)
    for (long i = 0; i < 16; i++) (&to[j])[i * row] = (&from[j])[i];
}

// Copies bytes from planes that lie `plane` apart into rows of COUNT, four planes at a time.
template <long COUNT>
INLINE void interleave(Lane<unsigned char> to, Lane<unsigned char> from, long plane) {
  constexpr long GROUP = COUNT < 4 ? COUNT : 4;
  const long row = COUNT <= 4 ? COUNT : unknown(COUNT);
  for (long next = 0; next < COUNT; next += GROUP) {
    long first = lesser(next, COUNT - GROUP);  // the last group may overlap the one before
    for (long i = 0; i < to.size; i++) {
      unsigned char *place = to.data + i * row + first, *byte = from.data + first * plane + i;
      if constexpr (GROUP == 4) {
        *(unsigned*)place = byte[0] | byte[plane] << 8 | byte[2 * plane] << 16 | byte[3 * plane] << 24;
      } else {
#pragma GCC unroll 3
        for (long j = 0; j < GROUP; j++) place[j] = byte[j * plane];
      }
    }
  }
}

// An index out of range does no harm here. The block is done again in torch, which raises.
INLINE long within(long long index, long size, bool& failed) {
  bool outside = (unsigned long long)index >= size;
  failed |= outside;
  return outside ? 0 : index;
}

// The first of equal ones, and the first NaN if there is any.
template <class T> INLINE long position_of_extreme(Lane<T> values, bool greatest) {
  long position = 0;
  T best = values[0];
  for (long i = 1; i < values.size; i++) {
    T value = values[i];
    bool better = (greatest ? value > best : value < best) | ((value != value) & (best == best));
    position ^= (position ^ i) & -(long)better;
    best = choose(better, value, best);
  }
  return position;
}

// An integer that is ordered as torch sorts: both zeros alike, and NaN last.
template <class T> INLINE long long sort_key(T x) { return x; }
INLINE int sort_key(float x) {
  int size = same_bits<int>(absolute(x));
  return x != x ? 0x7fffffff : x < 0 ? -size : size;
}

// Stable. Counting the lesser entries vectorises, and so beats swapping on up to 1024 of them.
template <class T>
INLINE void sort(Lane<T> values, bool descending, Lane<T> sorted, Lane<long long> positions) {
  decltype(sort_key(T())) keys[1024 + LANES];
  int equals[1024];
  long size = values.size, padded = (size + LANES - 1) / LANES * LANES;
  for (long i = 0; i < size; i++) keys[i] = sort_key(values[i]) ^ -descending, equals[i] = 0;
  for (long i = size; i < padded; i++) keys[i] = ~0ULL >> (65 - 8 * sizeof *keys);
  for (long i = 0; i < size; i++) {
    int lesser = 0;
    for (long j = 0; j < padded; j++) lesser += keys[j] < keys[i];
    long place = lesser + equals[lesser]++;
    sorted[place] = values[i], positions[place] = i;
  }
}

// As in torch, floats are added up in double precision.
INLINE double widest(float) { return 0; }
template <class T> INLINE long long widest(T) { return 0; }
template <class From, class To> INLINE void running_sum(Lane<From> values, Lane<To> sums) {
  auto total = widest(To());
  for (long i = 0; i < values.size; i++) sums[i] = total += (To)values[i];
}

struct Matrices {
  float* data;
  long member, row, column;  // strides
};
// Set to products.cpp's `multiply_all` when a library is loaded.
extern "C" { void (*product)(Matrices, Matrices, Matrices, long, long, long, long, bool); }
