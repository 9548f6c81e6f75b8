//! The instruction sets, and the choice among them at run time.

#![allow(unsafe_code)]

use std::sync::LazyLock;

/// The floats of the widest vector, which fill a cache line.
pub(crate) const LANES: usize = 16;

/// A value of such a type exists only on a CPU that has its instructions.
pub(crate) trait Simd: Copy {
    const WIDTH: usize;
    /// Whether its registers hold six rows of four vectors.
    const HAS_32_REGISTERS: bool;
    /// Whether one instruction multiplies both halves of a pair of bf16.
    const HAS_BF16: bool = false;
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32]) -> Self::Vector;
    fn store(self, values: &mut [f32], vector: Self::Vector);
    fn multiply_add(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Widens the second bf16 of each pair, or the first.
    fn half(self, pairs: Self::Vector, is_second: bool) -> Self::Vector;

    #[inline(always)]
    fn multiply_add_pairs(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector, is_second: bool) -> Self::Vector {
        self.multiply_add(self.half(a, is_second), self.half(b, is_second), sum)
    }
}

/// Work that is compiled once for each instruction set. `run` and all that it calls must be `#[inline(always)]`.
pub(crate) trait Job {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isa(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Baseline,
}

/// The name of the instructions that the kernels use on this CPU.
pub fn instruction_set() -> &'static str {
    match Isa::best().0 {
        #[cfg(target_arch = "x86_64")]
        Kind::Avx512Bf16 => "AVX-512 BF16",
        #[cfg(target_arch = "x86_64")]
        Kind::Avx512 => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Kind::Avx2 => "AVX2",
        Kind::Baseline if cfg!(target_arch = "aarch64") => "NEON",
        Kind::Baseline => "baseline",
    }
}

/// Whether this CPU multiplies bf16 faster than f32.
pub fn multiplies_bf16() -> bool {
    Isa::best().has_bf16()
}

/// How many rows a product takes in about the time of one, since that time goes into reading the matrix.
pub fn memory_bound_rows() -> usize {
    if Isa::best().has_bf16() { 12 } else { 6 }
}

impl Isa {
    /// The best first.
    pub(crate) fn available() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512Bf16, is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16")),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
            (Kind::Baseline, true),
        ];
        kinds.into_iter().filter_map(|(kind, is_present)| is_present.then_some(Self(kind))).collect()
    }

    pub(crate) fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::available()[0]);
        *BEST
    }

    /// Whether one instruction multiplies both halves of a pair of bf16.
    pub(crate) fn has_bf16(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => true,
            _ => false,
        }
    }

    /// The floats in a vector.
    pub(crate) fn width(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 | Kind::Avx512 => LANES,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => LANES / 2,
            Kind::Baseline => Baseline::WIDTH,
        }
    }

    /// Rounds whole vectors of values to pairs of bf16, if there is an instruction for that. Counts the words that it wrote.
    #[inline(always)]
    pub(crate) fn round_to_pairs(self, values: &[f32], words: &mut [f32]) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.has_bf16() {
            // SAFETY: an `Isa` is made only by `available`, which found these features.
            return unsafe { x86::round_to_pairs(values, words) };
        }
        let _ = (values, words);
        0
    }

    pub(crate) fn run<J: Job>(self, job: J) -> J::Output {
        // SAFETY: an `Isa` is made only by `available`, which found these features.
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bf16 => unsafe { x86::with_avx512_bf16(job) },
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => unsafe { x86::with_avx512(job) },
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { x86::with_avx2(job) },
            Kind::Baseline => job.run(Baseline),
        }
    }
}

/// Lets the compiler vectorise plain loops with the best instructions. Mark the closure `#[inline(always)]`.
pub(crate) fn vectorised<T>(loops: impl FnOnce() -> T) -> T {
    struct Loops<F>(F);
    impl<T, F: FnOnce() -> T> Job for Loops<F> {
        type Output = T;
        #[inline(always)]
        fn run<S: Simd>(self, _: S) -> T {
            self.0()
        }
    }
    Isa::best().run(Loops(loops))
}

/// A buffer whose values mean nothing, for one that will be overwritten. Clearing it first would cost a pass through memory.
pub(crate) fn scratch(count: usize) -> Vec<f32> {
    let mut values = Vec::<f32>::with_capacity(count);
    // SAFETY: the assembly may write through the pointer, so after it the memory counts as initialised, and any bits are an f32.
    unsafe {
        std::arch::asm!("/* {0} */", in(reg) values.as_mut_ptr(), options(nostack, preserves_flags));
        values.set_len(count);
    }
    if cfg!(feature = "poison") {
        values.fill(f32::NAN);
    }
    values
}

/// Asks for the lines of `values`.
#[inline(always)]
pub(crate) fn prefetch_all(values: &[f32]) {
    values.chunks(LANES).for_each(|line| prefetch(line.as_ptr()));
}

/// Asks for the line at `address` to be brought into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    // SAFETY: a prefetch reads nothing, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    let _ = address;
}

/// Arrays that the compiler keeps in the vectors which every CPU of the target has: NEON, or SSE2.
#[derive(Clone, Copy)]
struct Baseline;

impl Simd for Baseline {
    const WIDTH: usize = 4;
    const HAS_32_REGISTERS: bool = cfg!(target_arch = "aarch64");
    type Vector = [f32; 4];

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> [f32; 4] {
        values[..4].as_chunks().0[0]
    }

    #[inline(always)]
    fn store(self, values: &mut [f32], vector: [f32; 4]) {
        values[..4].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn multiply_add(self, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        // Without the instruction, `mul_add` is a slow call.
        let is_fused = cfg!(target_arch = "aarch64");
        std::array::from_fn(|at| if is_fused { a[at].mul_add(b[at], sum[at]) } else { a[at] * b[at] + sum[at] })
    }

    #[inline(always)]
    fn half(self, pairs: [f32; 4], is_second: bool) -> [f32; 4] {
        pairs.map(|pair| crate::packed::half(pair, is_second))
    }
}

/// SAFETY, for every block here: the types are made only inside functions that have their features,
/// and each pointer comes from a slice that was just cut to a vector's width.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Job, Simd};

    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(super) fn with_avx512_bf16<J: Job>(job: J) -> J::Output {
        job.run(Avx512::<true>)
    }

    #[target_feature(enable = "avx512f")]
    pub(super) fn with_avx512<J: Job>(job: J) -> J::Output {
        job.run(Avx512::<false>)
    }

    #[target_feature(enable = "avx2,fma")]
    pub(super) fn with_avx2<J: Job>(job: J) -> J::Output {
        job.run(Avx2)
    }

    /// It stops before a subnormal number or a NaN, which the instruction rounds in a way of its own.
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(super) fn round_to_pairs(values: &[f32], words: &mut [f32]) -> usize {
        let simd = Avx512::<true>;
        let mut done = 0;
        for (values, words) in values.chunks_exact(32).zip(words.chunks_exact_mut(16)) {
            let low = simd.load(values);
            let high = simd.load(&values[16..]);
            if subnormal_lanes(low) | subnormal_lanes(high) | _mm512_cmpunord_ps_mask(low, high) != 0 {
                break;
            }
            let pairs = _mm512_cvtne2ps_pbh(high, low);
            simd.store(words, unsafe { transmute::<__m512bh, __m512>(pairs) });
            done += words.len();
        }
        done
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn subnormal_lanes(values: __m512) -> __mmask16 {
        let bits = _mm512_castps_si512(values);
        let with_no_exponent = _mm512_testn_epi32_mask(bits, _mm512_set1_epi32(0x7f80_0000));
        _mm512_mask_test_epi32_mask(with_no_exponent, bits, _mm512_set1_epi32(0x007f_ffff))
    }

    #[derive(Clone, Copy)]
    struct Avx512<const BF16: bool>;

    impl<const BF16: bool> Simd for Avx512<BF16> {
        const WIDTH: usize = 16;
        const HAS_32_REGISTERS: bool = true;
        const HAS_BF16: bool = BF16;
        type Vector = __m512;

        #[inline(always)]
        fn splat(self, value: f32) -> __m512 {
            unsafe { _mm512_set1_ps(value) }
        }

        #[inline(always)]
        fn load(self, values: &[f32]) -> __m512 {
            unsafe { _mm512_loadu_ps(values[..16].as_ptr()) }
        }

        #[inline(always)]
        fn store(self, values: &mut [f32], vector: __m512) {
            unsafe { _mm512_storeu_ps(values[..16].as_mut_ptr(), vector) }
        }

        #[inline(always)]
        fn multiply_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
            unsafe { _mm512_fmadd_ps(a, b, sum) }
        }

        #[inline(always)]
        fn half(self, pairs: __m512, is_second: bool) -> __m512 {
            unsafe {
                let bits = _mm512_castps_si512(pairs);
                _mm512_castsi512_ps(match is_second {
                    true => _mm512_and_si512(bits, _mm512_set1_epi32(-0x10000)),
                    false => _mm512_slli_epi32(bits, 16),
                })
            }
        }

        #[inline(always)]
        fn multiply_add_pairs(self, a: __m512, b: __m512, sum: __m512, is_second: bool) -> __m512 {
            match BF16 {
                true => unsafe {
                    _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
                },
                false => self.multiply_add(self.half(a, is_second), self.half(b, is_second), sum),
            }
        }
    }

    #[derive(Clone, Copy)]
    struct Avx2;

    impl Simd for Avx2 {
        const WIDTH: usize = 8;
        const HAS_32_REGISTERS: bool = false;
        type Vector = __m256;

        #[inline(always)]
        fn splat(self, value: f32) -> __m256 {
            unsafe { _mm256_set1_ps(value) }
        }

        #[inline(always)]
        fn load(self, values: &[f32]) -> __m256 {
            unsafe { _mm256_loadu_ps(values[..8].as_ptr()) }
        }

        #[inline(always)]
        fn store(self, values: &mut [f32], vector: __m256) {
            unsafe { _mm256_storeu_ps(values[..8].as_mut_ptr(), vector) }
        }

        #[inline(always)]
        fn multiply_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
            unsafe { _mm256_fmadd_ps(a, b, sum) }
        }

        #[inline(always)]
        fn half(self, pairs: __m256, is_second: bool) -> __m256 {
            unsafe {
                let bits = _mm256_castps_si256(pairs);
                _mm256_castsi256_ps(match is_second {
                    true => _mm256_and_si256(bits, _mm256_set1_epi32(-0x10000)),
                    false => _mm256_slli_epi32(bits, 16),
                })
            }
        }
    }
}
