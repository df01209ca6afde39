// The update, for vectors of any width. See Note [The same bits everywhere].
//
// adam_kernels.cpp includes this once for each instruction set, because a template cannot take a
// target attribute as an argument. Each time it has defined ADAM_INLINE, the vectors Floats, Words and
// Halves, and multiply_add, square_root, from_float16, to_float16, to_upper_halves and upper_halves.

constexpr size_t kLanes = sizeof(Floats) / sizeof(float);

template <typename To, typename From>
ADAM_INLINE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <typename Vector>
ADAM_INLINE Vector load(uintptr_t array, size_t index) {
  const uintptr_t address = array + index * (sizeof(Vector) / kLanes);
  // The CPU's own prefetcher stops at each page's end, and keeps too few lines of five arrays in flight.
  __builtin_prefetch(reinterpret_cast<const void*>(address + kPrefetchBytes));
  Vector vector;
  std::memcpy(&vector, reinterpret_cast<const void*>(address), sizeof vector);
  return vector;
}

template <typename Vector>
ADAM_INLINE void store(uintptr_t array, size_t index, Vector vector) {
  std::memcpy(reinterpret_cast<void*>(array + index * (sizeof(Vector) / kLanes)), &vector, sizeof vector);
}

// Subtracting zero, unlike adding it, keeps the sign of a zero.
ADAM_INLINE Floats in_every_lane(float value) { return value - Floats{}; }

ADAM_INLINE Floats with_one_nan(Floats values) {
  return values == values ? values : same_bits<Floats>(Words{} + kQuietNanBits);
}

ADAM_INLINE Floats larger_or_nan(Floats a, Floats b) { return a == a ? (a > b ? a : b) : a; }

ADAM_INLINE Floats widen(Halves halves, FloatFormat format) {
  return format == FloatFormat::kFloat16 ? from_float16(halves) : same_bits<Floats>(to_upper_halves(halves));
}

// To nearest, ties to even. Any NaN must be the one NaN, whose low bits cannot carry.
ADAM_INLINE Halves narrow(Floats values, FloatFormat format) {
  if (format == FloatFormat::kFloat16) return to_float16(values);
  const Words bits = same_bits<Words>(values);
  return upper_halves(bits + 0x7FFF + ((bits >> 16) & 1));
}

ADAM_INLINE Floats load_gradient(const AdamSlice& slice, float factor, size_t index) {
  const FloatFormat format = slice.gradient_format;
  if (format == FloatFormat::kFloat32) return load<Floats>(slice.gradient, index) * factor;
  const Floats gradient = widen(load<Halves>(slice.gradient, index), format);
  return factor == 1 ? gradient : widen(narrow(with_one_nan(gradient * factor), format), format);
}

ADAM_INLINE Floats load_moment(const AdamSlice& slice, uintptr_t moment, size_t index) {
  return slice.moments_are_new ? Floats{} : load<Floats>(moment, index);
}

template <FloatFormat format>
ADAM_INLINE Floats load_value(const AdamSlice& slice, size_t index) {
  if (format == FloatFormat::kFloat32) return load<Floats>(slice.weight, index);
  const Floats weight = widen(load<Halves>(slice.weight, index), format);
  if (slice.master_is_new) return weight;
  // A weight that is no longer the rounded master was changed by the user, and replaces it.
  const Floats master = with_one_nan(load<Floats>(slice.master, index));
  const Floats rounded = widen(narrow(master, format), format);
  return same_bits<Words>(rounded) == same_bits<Words>(weight) ? master : weight;
}

template <FloatFormat format>
ADAM_INLINE void store_value(const AdamSlice& slice, size_t index, Floats value) {
  if (format == FloatFormat::kFloat32) return store(slice.weight, index, value);
  store(slice.master, index, value);
  store(slice.weight, index, narrow(value, format));
}

template <FloatFormat format>
ADAM_INLINE void update_lanes(const AdamSlice& slice, const AdamFactors& factors, size_t index) {
  const Floats value = load_value<format>(slice, index);
  Floats gradient = load_gradient(slice, factors.gradient_factor, index);
  if (factors.gradient_divisor != 1) gradient /= factors.gradient_divisor;
  if (factors.l2_decay != 0) gradient = multiply_add(in_every_lane(factors.l2_decay), value, gradient);

  const Floats mean = multiply_add(in_every_lane(factors.beta1), load_moment(slice, slice.exp_avg, index),
                                   factors.one_minus_beta1 * gradient);
  Floats square = multiply_add(in_every_lane(factors.beta2), load_moment(slice, slice.exp_avg_sq, index),
                               factors.one_minus_beta2 * gradient * gradient);
  store(slice.exp_avg, index, with_one_nan(mean));
  store(slice.exp_avg_sq, index, with_one_nan(square));
  if (slice.max_exp_avg_sq != 0) {
    square = larger_or_nan(load_moment(slice, slice.max_exp_avg_sq, index), square);
    store(slice.max_exp_avg_sq, index, with_one_nan(square));
  }

  const Floats denominator = multiply_add(square_root(square), in_every_lane(factors.root_correction),
                                          in_every_lane(factors.epsilon));
  const Floats updated = multiply_add(in_every_lane(factors.negative_step_size), mean / denominator,
                                      factors.decoupled_shrink * value);
  store_value<format>(slice, index, with_one_nan(updated));
}

// The arguments are copies, so that the compiler knows that no store changes them.
template <FloatFormat format>
ADAM_INLINE size_t update_vectors_of(AdamSlice slice, AdamFactors factors, size_t index, size_t end) {
  for (; index + kLanes <= end; index += kLanes) update_lanes<format>(slice, factors, index);
  return index;
}

// Returns where the elements begin that are too few to fill a vector.
ADAM_INLINE size_t update_vectors(const AdamSlice& slice, const AdamFactors& factors, size_t begin,
                                  size_t end) {
  switch (slice.weight_format) {
    case FloatFormat::kBFloat16:
      return update_vectors_of<FloatFormat::kBFloat16>(slice, factors, begin, end);
    case FloatFormat::kFloat16:
      return update_vectors_of<FloatFormat::kFloat16>(slice, factors, begin, end);
    default:
      return update_vectors_of<FloatFormat::kFloat32>(slice, factors, begin, end);
  }
}
