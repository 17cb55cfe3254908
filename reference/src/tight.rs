//! The limit that holds on a tight case, whatever a kernel declares.

use crate::format::power_of_two;
use crate::{Element, Expected, Rule};

/// Every step of a tight case has a result that bf16 holds. An approximate exp or division may leave
/// it just below that value, and a kernel that truncates then loses a whole step of bf16, twice at most.
const LARGEST_ERROR: f64 = power_of_two(-6);
/// What the terms with a negligible weight may add, as a share of the row's largest value.
const NEGLIGIBLE: f64 = power_of_two(-14);

pub(crate) fn limit(expected: &mut Expected) {
    if matches!(expected.rule, Rule::Budget { .. }) {
        let width = expected.elements.ncols().max(1);
        expected.flat_mut().chunks_mut(width).for_each(limit_row);
    }
}

pub(crate) fn limit_row(row: &mut [Element]) {
    let sizes = row.iter().map(|element| element.value.abs());
    let largest = sizes.filter(|size| size.is_finite()).fold(0.0, f64::max);
    for element in row.iter_mut().filter(|element| element.value.is_finite()) {
        let most = (LARGEST_ERROR * element.value.abs() + NEGLIGIBLE * largest) as f32;
        element.bound = element.bound.min(most);
        element.sigma = element.sigma.min(most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_budget_is_cut_and_a_narrow_one_stays() {
        let element = |value, bound| Element { value, bound, sigma: bound };
        let mut row = [element(64.0, 100.0), element(64.0, 0.25), element(0.0, 1.0)];
        limit_row(&mut row);
        let floor = 1.0 / 256.0;
        assert_eq!(row, [element(64.0, 1.0 + floor), element(64.0, 0.25), element(0.0, floor)]);
    }
}
