/// The instructions that a kernel may use. Only [`Isa::available`] vouches for a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Isa {
    #[strum(to_string = "portable")]
    Portable,
    #[cfg(target_arch = "x86_64")]
    #[strum(to_string = "AVX2")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    #[strum(to_string = "AVX-512")]
    Avx512,
}

impl Isa {
    /// What this processor runs, from slowest to fastest.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            let avx512 =
                has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [avx2.then_some(Self::Avx2), (avx2 && avx512).then_some(Self::Avx512)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let vector: [Option<Self>; 0] = [];
        [Self::Portable].into_iter().chain(vector.into_iter().flatten())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }
}
