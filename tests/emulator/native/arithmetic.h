// CUDA's integer and floating-point intrinsics, with the results that it defines at the edges.
#pragma once

EMU_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
EMU_INLINE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
EMU_INLINE int __ffs(int x) { return __builtin_ffs(x); }
EMU_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }
EMU_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
EMU_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
EMU_INLINE unsigned __umulhi(unsigned a, unsigned b) { return emu::u64(a) * b >> 32; }
EMU_INLINE int abs(int x) { return x < 0 ? -x : x; }

#define EMU_CAST(To, name, From) \
    EMU_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
EMU_CAST(unsigned, __float_as_uint, float)
EMU_CAST(int, __float_as_int, float)
EMU_CAST(float, __uint_as_float, unsigned)
EMU_CAST(float, __int_as_float, int)
EMU_CAST(long long, __double_as_longlong, double)
EMU_CAST(double, __longlong_as_double, long long)
EMU_INLINE int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
EMU_INLINE int __double2loint(double x) { return __double_as_longlong(x); }
EMU_INLINE double __hiloint2double(int high, int low) {
    return __longlong_as_double(emu::u64(high) << 32 | unsigned(low));
}

// `f` is the C library's suffix for T, and `p` the prefix of CUDA's intrinsics.
#define EMU_FLOAT(T, f, p)                                                             \
    EMU_INLINE T p##add_rn(T a, T b) { return a + b; }                                 \
    EMU_INLINE T p##sub_rn(T a, T b) { return a - b; }                                 \
    EMU_INLINE T p##mul_rn(T a, T b) { return a * b; }                                 \
    EMU_INLINE T p##div_rn(T a, T b) { return a / b; }                                 \
    EMU_INLINE T p##rcp_rn(T a) { return 1 / a; }                                      \
    EMU_INLINE T p##sqrt_rn(T a) { return __builtin_sqrt##f(a); }                      \
    EMU_INLINE T __fma##f##_rn(T a, T b, T c) { return __builtin_fma##f(a, b, c); }    \
    EMU_INLINE T fabs##f(T a) { return __builtin_fabs##f(a); }                         \
    EMU_INLINE T rint##f(T a) { return __builtin_rint##f(a); }                         \
    EMU_INLINE T floor##f(T a) { return __builtin_floor##f(a); }                       \
    EMU_INLINE T ceil##f(T a) { return __builtin_ceil##f(a); }                         \
    EMU_INLINE T trunc##f(T a) { return __builtin_trunc##f(a); }                       \
    EMU_INLINE T ldexp##f(T a, int n) { return __builtin_ldexp##f(a, n); }             \
    EMU_INLINE T copysign##f(T a, T b) { return __builtin_copysign##f(a, b); }         \
    EMU_INLINE bool isnan(T a) { return a != a; }                                      \
    EMU_INLINE bool isinf(T a) { return __builtin_isinf(a); }                          \
    EMU_INLINE bool isfinite(T a) { return __builtin_isfinite(a); }                    \
    EMU_INLINE bool signbit(T a) { return __builtin_signbit(a); }                      \
    EMU_INLINE T fmax##f(T a, T b) { return a > b || b != b || (a == b && signbit(b)) ? a : b; } \
    EMU_INLINE T fmin##f(T a, T b) { return a < b || b != b || (a == b && signbit(a)) ? a : b; } \
    EMU_INLINE T max(T a, T b) { return fmax##f(a, b); }                               \
    EMU_INLINE T min(T a, T b) { return fmin##f(a, b); }
EMU_FLOAT(float, f, __f)
EMU_FLOAT(double, , __d)
EMU_INLINE float fabs(float a) { return fabsf(a); }
EMU_INLINE float rint(float a) { return rintf(a); }
EMU_INLINE float floor(float a) { return floorf(a); }
EMU_INLINE float ldexp(float a, int n) { return ldexpf(a, n); }
EMU_INLINE float copysign(float a, float b) { return copysignf(a, b); }
EMU_INLINE float fmax(float a, float b) { return fmaxf(a, b); }
EMU_INLINE float fmin(float a, float b) { return fminf(a, b); }

EMU_INLINE float __double2float_rn(double x) { return x; }
EMU_INLINE float __int2float_rn(int x) { return x; }
EMU_INLINE float __uint2float_rn(unsigned x) { return x; }
EMU_INLINE int __double2int_rz(double x) {
    return x != x || x <= -0x1p31 ? -__INT_MAX__ - 1 : x >= 0x1p31 ? __INT_MAX__ : int(x);
}
EMU_INLINE int __double2int_rn(double x) { return __double2int_rz(rint(x)); }
EMU_INLINE int __float2int_rz(float x) { return x != x ? 0 : __double2int_rz(x); }
EMU_INLINE int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

#define EMU_MIN_MAX(Result, A, B)                                                  \
    EMU_INLINE Result min(A a, B b) { return (Result)a < (Result)b ? a : b; }      \
    EMU_INLINE Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define EMU_INTEGER(T)                              \
    EMU_MIN_MAX(T, T, T)                            \
    EMU_MIN_MAX(unsigned T, unsigned T, unsigned T) \
    EMU_MIN_MAX(unsigned T, unsigned T, T)          \
    EMU_MIN_MAX(unsigned T, T, unsigned T)
EMU_INTEGER(int)
EMU_INTEGER(long)
EMU_INTEGER(long long)
