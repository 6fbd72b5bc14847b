// Complex numbers, as an element type with the operators that elementwise expressions use.
#pragma once

template <class Part> struct Complex {
  Part re, im;

  Complex() = default;
  INLINE Complex(Part re, Part im = 0) : re(re), im(im) {}
  template <class Other> INLINE explicit Complex(Complex<Other> z) : re(z.re), im(z.im) {}
  INLINE explicit operator bool() const { return re != 0 || im != 0; }

  friend INLINE bool operator==(Complex x, Complex y) { return x.re == y.re && x.im == y.im; }
  friend INLINE bool operator!=(Complex x, Complex y) { return !(x == y); }
  friend INLINE Complex operator-(Complex x) { return {-x.re, -x.im}; }
  friend INLINE Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
  friend INLINE Complex operator-(Complex x, Complex y) { return {x.re - y.re, x.im - y.im}; }
  friend INLINE Complex operator*(Complex x, Complex y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
  }

  // Smith's method: squaring the divisor's parts would overflow long before the quotient does.
  friend INLINE Complex operator/(Complex x, Complex y) {
    if (y.im == 0) return {x.re / y.re, x.im / y.re};
    if (fabs(y.re) < fabs(y.im)) x = {x.im, -x.re}, y = {y.im, -y.re};
    const Part ratio = y.im / y.re, size = y.re + y.im * ratio;
    return {(x.re + x.im * ratio) / size, (x.im - x.re * ratio) / size};
  }
};

using complex64 = Complex<float>;
using complex128 = Complex<double>;
template <class Part> constexpr bool is_complex<Complex<Part>> = true;

template <class Part> INLINE Complex<Part> make_complex(Part re, Part im) { return {re, im}; }
template <class Part> INLINE Complex<Part> conjugate(Complex<Part> z) { return {z.re, -z.im}; }

template <class Part> INLINE Complex<Part> exp(Complex<Part> z) {
  const Part size = exp(z.re);
  return {size * cos(z.im), z.im == 0 ? z.im : size * sin(z.im)};
}

template <class Part> INLINE void atomicAdd(Complex<Part>* address, Complex<Part> z) {
  atomicAdd(&address->re, z.re);
  atomicAdd(&address->im, z.im);
}
