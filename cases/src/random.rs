//! Counter-based random numbers: any value follows from its index, with the same bits everywhere.

use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Quantiles of the standard normal distribution, one for each 16-bit draw.
static NORMAL: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut x = 0.0;
    let upper = (0..1 << 15).map(|at| {
        let target = (f64::from(at) + 0.5) / f64::from(1 << 15);
        // Newton's method, from the previous quantile.
        loop {
            let slope = libm::exp(-x * x / 2.0) * libm::sqrt(std::f64::consts::FRAC_2_PI);
            let step = (target - libm::erf(x * std::f64::consts::FRAC_1_SQRT_2)) / slope;
            x += step;
            if step.abs() < 1e-4 {
                return x as f32;
            }
        }
    });
    upper.flat_map(|x| [x, -x]).collect()
});

#[derive(Clone, Copy, Debug)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// An independent stream for a name.
    pub fn named(self, name: &str) -> Self {
        Self(xxh3_64_with_seed(name.as_bytes(), self.0))
    }

    /// An independent stream for a number.
    pub fn at(self, index: usize) -> Self {
        Self(self.bits(index))
    }

    /// SplitMix64.
    #[inline]
    fn bits(self, index: usize) -> u64 {
        let mut z = self.0.wrapping_add((index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ (z >> 31)
    }

    pub fn below(self, index: usize, limit: usize) -> usize {
        ((u128::from(self.bits(index)) * limit as u128) >> 64) as usize
    }

    /// In [0, 1).
    pub fn uniform(self, index: usize) -> f64 {
        (self.bits(index) >> 11) as f64 / (1_u64 << 53) as f64
    }

    pub fn normal(self, index: usize) -> f64 {
        NORMAL[usize::from(self.bits(index) as u16)].into()
    }

    /// Normal values with this standard deviation.
    pub fn fill(self, deviation: f64, into: &mut [f64]) {
        let quantiles = &NORMAL[..1 << 16];
        let draw = |index: usize| {
            let bits = self.bits(index);
            let quantile = |shift: u32| quantiles[usize::from((bits >> shift) as u16)];
            [0, 16, 32, 48].map(|shift| f64::from(quantile(shift)) * deviation)
        };
        let (fours, rest) = into.as_chunks_mut();
        fours.iter_mut().enumerate().for_each(|(index, four)| *four = draw(index));
        rest.copy_from_slice(&draw(fours.len())[..rest.len()]);
    }

    pub fn shuffle<T>(self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last, last + 1)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_normal_moments() {
        let mut values = vec![0.0; 1 << 20];
        Random::new(0).fill(1.0, &mut values);
        for (power, moment) in [(1, 0.0), (2, 1.0), (4, 3.0)] {
            let mean = values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64;
            assert!((mean - moment).abs() < 0.01 * f64::from(power), "moment {power} is {mean}");
        }
    }
}
