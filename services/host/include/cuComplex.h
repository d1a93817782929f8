#pragma once

#define GA_COMPLEX(Complex, Real, f)                                                \
  typedef Real##2 Complex;                                                          \
  inline Complex make_##Complex(Real re, Real im) { return {re, im}; }              \
  inline Real cuCreal##f(Complex a) { return a.x; }                                 \
  inline Real cuCimag##f(Complex a) { return a.y; }                                 \
  inline Real cuCabs##f(Complex a) { return hypot##f(a.x, a.y); }                   \
  inline Complex cuConj##f(Complex a) { return {a.x, -a.y}; }                       \
  inline Complex cuCadd##f(Complex a, Complex b) { return {a.x + b.x, a.y + b.y}; } \
  inline Complex cuCsub##f(Complex a, Complex b) { return {a.x - b.x, a.y - b.y}; } \
  inline Complex cuCmul##f(Complex a, Complex b) {                                  \
    return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};                          \
  }                                                                                 \
  inline Complex cuCfma##f(Complex a, Complex b, Complex c) {                       \
    return cuCadd##f(cuCmul##f(a, b), c);                                           \
  }                                                                                 \
  inline Complex cuCdiv##f(Complex a, Complex b) {                                  \
    const Real size = cuCabs##f(b);                                                 \
    return cuCmul##f({a.x / size, a.y / size}, {b.x / size, -b.y / size});          \
  }
GA_COMPLEX(cuFloatComplex, float, f)
GA_COMPLEX(cuDoubleComplex, double, )
#undef GA_COMPLEX

typedef cuFloatComplex cuComplex;
inline cuComplex make_cuComplex(float re, float im) { return {re, im}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex a) { return {a.x, a.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex a) { return make_cuComplex(a.x, a.y); }
